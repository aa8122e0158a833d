"""The launches and the staged bytes of calls on meta tensors, counted by hand."""

import pytest
import torch
from cases import BF16, meta
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.routes.cost import cost_of, count_launch
from dtype_bridge.tensors import two_way
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.parametrize(
    ("call", "launches", "staged_bytes"),
    [
        (lambda x: x.mT[1:], 0, 0),
        (lambda x: x + 1, 1, 0),
        (lambda x: x.add_(1), 1, 0),
        (lambda x: torch.add(x, 1, out=x), 1, 0),
        (lambda x: (x + 1).mT, 1, 0),
        (lambda x: (x + 1).half().sum(), 3, 60 + 30),
        (lambda x: {"results": [x + 1, x * 2, None]}, 2, 0),
        (lambda x: x.new_empty(7), 0, 0),
        (lambda x: x.new_empty(7).sum(dtype=torch.float64), 1, 28),
    ],
)
def test_a_kernel_is_a_launch_and_any_memory_but_the_results_is_staged(
    call, launches, staged_bytes
):
    x = torch.empty(3, 5, device="meta")
    assert cost_of(lambda: call(x)) == (launches, staged_bytes)


def test_a_routes_own_launches_are_counted_only_while_a_call_is_measured():
    count_launch()
    assert cost_of(lambda: [count_launch() for _ in range(3)]) == (3, 0)


def test_no_gradient_is_recorded():
    modes = []
    cost_of(lambda: modes.append(torch.is_grad_enabled()))
    assert modes == [False]


@pytest.mark.parametrize(("scheme", "launches"), [("mxfp8", 1), ("fp8_row", 1), ("fp8", 2)])
def test_a_scale_for_a_large_tensor_takes_a_launch_to_find(scheme, launches):
    x = meta(BF16, 256, 256)
    assert cost_of(lambda: db.quantize(x, scheme).data).launches == launches


@pytest.mark.parametrize(("scheme", "launches"), [("mxfp8", 1), ("nvfp4", 3)])
def test_a_global_scale_for_both_directions_takes_two_launches_to_find(scheme, launches):
    x = meta(BF16, 128, 128)
    job = two_way.TwoWayJob(PRESETS[scheme], PRESETS[scheme], False, 1)
    assert cost_of(lambda: two_way.in_one_pass(x, job, None, True)).launches == launches


def test_scaled_mm_is_one_launch():
    arguments = db.scaled_mm_args(meta("fp8", 32, 64), meta("fp8", 48, 64).mT)
    assert cost_of(lambda: functional.scaled_mm(**arguments).sum()) == (2, 32 * 48 * 2)
