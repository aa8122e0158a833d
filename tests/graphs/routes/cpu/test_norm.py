"""The CPU's kernel for norms, against torch's in float64."""

import pytest
import torch
from cases import BF16
from helpers import assert_same_quantized
from route_problems import assert_near, problem_and_operands
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.routes.cpu import norm
from dtype_bridge.graphs.runtime.route import Fusion, Upcast

pytestmark = [pytest.mark.native, pytest.mark.usefixtures("instruction_set")]


def run(function, *arguments, **options):
    problem, operands = problem_and_operands(function, *arguments, **options)
    (candidate,) = norm.candidates(problem)
    assert candidate.is_proven and candidate.upcast == Upcast.NONE
    return candidate.fusion, *next(candidate.kernels()).prepare(problem)(operands, None)


def test_a_layer_norm_takes_a_weight_and_a_bias_of_other_dtypes():
    x, weight, bias = torch.randn(3, 5, 40) + 1, torch.randn(40).half(), torch.randn(40).to(BF16)
    fusion, y = run(db.layer_norm, x, weight, bias, eps=0.5)
    assert fusion == Fusion.WHOLE
    assert_near(y, functional.layer_norm(x.double(), (40,), weight.double(), bias.double(), 0.5))


def test_an_rms_norm_does_not_center_and_returns_the_total_with_its_residual():
    x, residual = torch.randn(2, 7, 40, dtype=BF16) + 1
    _, y, total = run(db.rms_norm, x, residual=residual)
    assert torch.equal(total, x + residual) and y.dtype == BF16
    assert_near(y, functional.rms_norm(total.double(), (40,)), 2**-8)


@pytest.mark.parametrize(
    ("scheme", "out_scale", "swizzle", "fusion"),
    [
        ("int8_row", None, False, Fusion.WHOLE),
        ("mxfp8", None, "rows", Fusion.WHOLE),
        ("fp8", 0.25, False, Fusion.WHOLE),
        ("nvfp4", 0.25, "rows", Fusion.WHOLE),
        ("fp8", None, False, Fusion.PRODUCTS),
        ("nvfp4", None, "rows", Fusion.PRODUCTS),
    ],
)
def test_a_quantized_result_is_that_of_quantizing_the_norm(scheme, out_scale, swizzle, fusion):
    x, weight = torch.randn(3, 5, 96), torch.randn(96)
    _, values = run(db.rms_norm, x, weight)
    found, y = run(db.rms_norm, x, weight, out_scheme=scheme, out_scale=out_scale)
    assert found == fusion
    assert_same_quantized(y, db.quantize(values, scheme, scale=out_scale, swizzle=swizzle))
