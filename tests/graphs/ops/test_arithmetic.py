"""The reference way to multiply."""

from unittest import mock

import pytest
import torch
from cases import BF16, exact
from operator_calls import FLOAT64, blank
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.ops.arithmetic import reference_arithmetic

OFFSETS, EXPERT_OF_ROW = torch.tensor([3, 3, 4, 9]), [0, 0, 0, 2, 3, 3, 3, 3, 3]


def row_by_row(x, w):
    routed = [w[expert] @ row for row, expert in zip(x, EXPERT_OF_ROW, strict=False)]
    return functional.pad(torch.stack(routed), (0, 0, 0, len(x) - len(routed)))


def test_operands_are_multiplied_in_one_dtype_and_returned_in_another():
    x, w = torch.tensor([[1, 2.0**-12]]), db.quantize(torch.ones(3, 2), "fp8", scale=1.0)
    bias = torch.tensor([0.0, 2, 5])
    y = FLOAT64.multiply(x, w, None, bias, torch.float32)
    assert y.dtype == torch.float32 and torch.equal(y[0], 1 + 2.0**-12 + bias)
    in_bfloat16 = reference_arithmetic(BF16)
    assert in_bfloat16.dtype == BF16
    assert in_bfloat16.multiply(x, w, None, None, torch.float32).tolist() == [[1, 1, 1]]


@pytest.mark.parametrize("rows", [9, 20])
@pytest.mark.parametrize(
    "stored",
    [
        torch.clone,
        lambda w: db.quantize(w, "nvfp4", batch_dims=1),
        lambda w: db.quantize(w, "mxfp8", axis=0),
    ],
)
def test_each_expert_multiplies_its_own_rows_and_the_rest_are_zeros(stored, rows):
    x, w = torch.randn(rows, 32).double(), stored(torch.randn(4, 5, 32))
    y = FLOAT64.multiply(x, w, OFFSETS, None, torch.float64)
    torch.testing.assert_close(y, row_by_row(x, exact(w)))


@pytest.mark.parametrize(("scheme", "axis"), [("fp8", 0), ("fp8_row", 2), ("fp8_row", 1)])
def test_only_the_experts_that_have_rows_are_dequantized(scheme, axis):
    w, real = db.quantize(torch.randn(4, 5, 8), scheme, axis), db.QuantizedTensor.dequantize
    with mock.patch.object(db.QuantizedTensor, "dequantize", autospec=True) as spy:
        spy.side_effect = real
        FLOAT64.multiply(torch.ones(9, 8), w, OFFSETS, None, torch.float32)
    assert [call.args[0].shape for call in spy.call_args_list] == [(5, 8)] * 3


def test_a_gradient_reaches_the_source_of_quantized_experts():
    x, w = torch.randn(11, 8), torch.randn(4, 5, 8, requires_grad=True)
    y = FLOAT64.multiply(x, db.quantize(w, "fp8_row"), OFFSETS, None, torch.float32)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), w) for z in (y, row_by_row(x, w))))


def test_offsets_on_meta_are_not_read():
    y = FLOAT64.multiply(blank(9, 8), blank(4, 5, 8), OFFSETS.to("meta"), None, BF16)
    assert (y.shape, y.dtype) == ((9, 5), BF16)


@pytest.mark.slow
def test_the_experts_gradient_takes_memory_for_the_stack_a_few_times():
    w, x, offsets = torch.randn(300, 8, 8), torch.randn(300, 8), torch.arange(1, 301)
    with torch.profiler.profile(profile_memory=True) as profile:
        grad = torch.func.grad(lambda w: db.grouped_linear(x, w, offsets).sum())(w)
    torch.testing.assert_close(grad, x[:, None].expand(-1, 8, -1))
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated < 20 * w.nbytes
