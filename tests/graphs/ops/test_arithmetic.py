"""The reference way to multiply."""

import pytest
import torch

import dtype_bridge as db


@pytest.mark.slow
def test_the_experts_gradient_takes_memory_for_the_stack_a_few_times():
    w, x, offsets = torch.randn(300, 8, 8), torch.randn(300, 8), torch.arange(1, 301)
    with torch.profiler.profile(profile_memory=True) as profile:
        grad = torch.func.grad(lambda w: db.grouped_linear(x, w, offsets).sum())(w)
    torch.testing.assert_close(grad, x[:, None].expand(-1, 8, -1))
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated < 20 * w.nbytes
