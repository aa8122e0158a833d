"""Which writes go to the Triton kernel, and with which arguments."""

from unittest import mock

import dry_run
import pytest
import torch
from cache_writes import SCHEMES, new_cache

import dtype_bridge as db


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("gpu", ["a100", "h100", "b200"])
@pytest.mark.parametrize("kind", [*SCHEMES, torch.bfloat16], ids=str)
def test_it_is_one_launch(gpu, kind):
    cache, values = new_cache(kind, 1, 4, 128), torch.randn(1, 2, 1, 128).bfloat16()
    with dry_run.on(gpu) as launches:
        db.write_cache(cache, values, torch.tensor([1]))  # It checks the GPU's conversion first.
        launches.triton.clear()
        with torch.profiler.profile() as profile, mock.patch("triton_interpreter.interpret"):
            db.write_cache(cache, values, torch.tensor([2]))
    assert [kernel.name for kernel in launches.triton] == ["write_rows"]
    assert "aten::copy_" not in {event.name for event in profile.events()}
