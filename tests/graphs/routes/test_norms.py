"""The buffers that a norm's kernel is given, and the results that are made of them."""

from unittest import mock

import pytest
import torch
from cases import BF16
from route_problems import problem_and_operands

import dtype_bridge as db
from dtype_bridge.graphs.routes.norms import norm_run


def launched(x, quantizes, write=lambda buffers: None, **options):
    """Returns the buffers of a layer_norm's one launch, and its results."""
    problem, operands = problem_and_operands(db.layer_norm, x, **options)
    launch = mock.Mock(side_effect=write)
    results = norm_run(problem, quantizes, launch)(operands, None)
    launch.assert_called_once()
    return launch.call_args.args[0], results


def test_a_kernel_reads_contiguous_operands_and_writes_both_results():
    x, residual = torch.randn(2, 8, 3, dtype=BF16).mT
    weight, bias = torch.randn(8, 2).mT
    given = {"weight": weight, "bias": bias, "residual": residual}
    buffers, (y, total) = launched(x, quantizes=False, **given)
    for name, operand in (given | {"x": x}).items():
        assert getattr(buffers, name).is_contiguous() and torch.equal(
            getattr(buffers, name), operand
        )
    assert y is buffers.out and total is buffers.total
    assert (y.dtype, y.shape, total.dtype, total.shape) == (BF16, (3, 8), BF16, (3, 8))


def test_what_a_kernel_does_not_quantize_is_written_in_float32_and_quantized_after_it():
    values = torch.randn(3, 8)
    x = torch.ones(3, 8, dtype=BF16)
    buffers, (y,) = launched(x, False, lambda buffers: buffers.out.copy_(values), out_scheme="fp8")
    assert buffers.out.dtype == torch.float32 and y.dtype == BF16
    assert (buffers.residual, buffers.weight, buffers.total, buffers.scales) == (None,) * 4
    assert torch.equal(y.dequantize(torch.float32), db.quantize(values, "fp8").dequantize())


@pytest.mark.parametrize(
    ("scheme", "out_scale", "owners"),
    [
        ("fp8_row", None, {"data": "out", "scale": "scales"}),
        ("fp8", 0.5, {"data": "out", "scale": "own_scale"}),
        ("nvfp4", 0.5, {"data": "out", "scale": "scales", "global_scale": "own_scale"}),
    ],
)
def test_a_quantized_result_is_the_memory_that_the_kernel_wrote(scheme, out_scale, owners):
    buffers, (y,) = launched(torch.ones(3, 32), True, out_scheme=scheme, out_scale=out_scale)
    for field, buffer in owners.items():
        assert getattr(y, field).data_ptr() == getattr(buffers, buffer).data_ptr()
    assert buffers.given_scale == out_scale


def test_a_given_scale_of_zero_is_refused():
    with pytest.raises(db.ArgumentError, match="positive and finite, not 0.0"):
        launched(torch.ones(3, 8), True, out_scheme="fp8", out_scale=torch.tensor(0.0))
