"""How a call reaches its kernel, and how its result reaches `out`."""

from unittest import mock

import pytest
import torch
from operator_calls import DEVICES, blank, refusal
from torch.fx.experimental.proxy_tensor import make_fx

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.runtime import eager, torch_operators
from dtype_bridge.graphs.runtime.dispatch import directly_writable, dispatch

X, W = torch.arange(24.0).view(3, 8), torch.arange(40.0).view(5, 8) % 7


def test_one_result_comes_alone_and_two_as_a_tuple():
    assert torch.equal(dispatch(call_of(db.linear, X, W)), X @ W.mT)
    result = dispatch(call_of(db.linear, X, W, return_amax=True, route="torch"))
    assert type(result) is tuple and result[1] == (X @ W.mT).max()


def test_only_calls_that_something_records_go_through_a_torch_operator():
    with mock.patch.object(torch_operators, "recorded", wraps=torch_operators.recorded) as spy:
        db.linear(X, W)
        assert spy.call_count == 0
        assert db.linear(X.clone().requires_grad_(), W).requires_grad
        assert db.linear(X.to("meta"), W.to("meta")).is_meta
        out = torch.zeros(3, 5)
        traced = make_fx(lambda x, out: db.linear(x, W, out=out))(X, out)
    assert spy.call_count == 3
    assert torch.equal(traced(2 * X, out), 2 * X @ W.mT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"route": 3}, "route is a name or None, not 3."),
        ({"w": W.numpy()}, "w must be a torch.Tensor"),
        ({"w": None, "out": torch.ones(3, 5)}, "w must be a torch.Tensor"),
        ({"out": [1]}, "out must be a torch.Tensor"),
        ({"out": X}, "The result is torch.float32[3, 5] on cpu, but out is float32[3, 8] on cpu."),
        ({"out": torch.ones(3, 4)}, "but out is float32[3, 4]"),
        ({"out": torch.ones(3, 5).half()}, "but out is float16[3, 5]"),
        ({"out": blank(3, 5)}, "on meta"),
        ({"out": torch.ones(3, 5), "out_scheme": "fp8"}, "The result is fp8[3, 5]"),
        ({"out": db.quantize(torch.ones(3, 5), "fp8")}, "but out is fp8[3, 5]"),
        ({"out": torch.ones(3, 5, requires_grad=True)}, "No gradient flows through out="),
        ({"out": torch.ones(3, 5), "w": W.clone().requires_grad_()}, "through out="),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with refusal(message):
        db.linear(**{"x": X, "w": W} | options)


def test_forward_mode_is_refused():
    with torch.autograd.forward_ad.dual_level(), refusal("Forward-mode gradients"):
        db.linear(torch.autograd.forward_ad.make_dual(X, X), W)


def test_a_kernel_may_write_only_to_dense_aligned_memory_that_no_operand_shares():
    memory, operands = torch.zeros(40), (X, None, db.quantize(W, "fp8"))
    for out in memory[:15], memory[4:19]:
        assert directly_writable(out, operands) is out
    subclass = memory.as_subclass(type("Other", (torch.Tensor,), {}))
    shared = X[1], operands[2].data
    for out in None, memory[1:], memory[::2], memory._neg_view(), subclass, operands[2], *shared:
        assert directly_writable(out, operands) is None


@pytest.mark.parametrize("writes_itself", [False, True])
def test_out_is_copied_to_only_if_the_kernel_wrote_elsewhere_and_autograd_hears(writes_itself):
    def run(operator, options, operands, route, strict, out):
        return [out.fill_(7) if writes_itself else torch.full((3, 5), 7.0), "amax"]

    for start in 0, 16:
        out = torch.zeros(40)[start : start + 15].view(3, 5)
        with (
            mock.patch.object(eager, "run", run),
            mock.patch.object(torch.autograd.graph, "increment_version") as increment,
        ):
            y, amax = db.linear(X, W, return_amax=True, out=out)
        assert y is out and amax == "amax" and (out == 7).all()
        assert increment.called == writes_itself


@pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")
@pytest.mark.parametrize("device", DEVICES)
def test_out_is_written_in_place_even_where_it_is_an_operand(device):
    x, w = (torch.randint(-2, 3, (32, 32), device=device).float() for _ in "xw")
    expected, address = x @ w.mT + x, x.data_ptr()
    assert db.linear(x, w, residual=x, out=x) is x
    assert torch.equal(x, expected) and x.data_ptr() == address
    room = db.quantize(torch.zeros_like(x), "mxfp8")
    assert db.linear(x, w, out_scheme="mxfp8", out=room) is room
    assert torch.equal(room.dequantize(), db.quantize(x @ w.mT, "mxfp8").dequantize())
