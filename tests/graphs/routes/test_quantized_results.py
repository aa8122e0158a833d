"""The layout of a result that a kernel quantizes itself."""

import pytest
import torch
from helpers import assert_same_quantized
from route_problems import problem_of, varied

import dtype_bridge as db
from dtype_bridge.graphs.routes.quantized_results import quantizer_of
from dtype_bridge.tensors.leaves import from_leaves


@pytest.mark.parametrize(("scheme", "swizzle"), [("mxfp8", "rows"), ("fp8_row", False)])
def test_a_result_is_quantized_along_its_rows_as_the_next_product_reads_it(scheme, swizzle):
    y = varied(torch.float32, 3, 5, 64)
    quantizer = quantizer_of(problem_of(db.rms_norm, y, out_scheme=scheme))
    result = from_leaves(quantizer.request.spec, iter(quantizer.found(y, [])))
    assert_same_quantized(result, db.quantize(y, scheme, swizzle=swizzle))


@pytest.mark.parametrize(("out_scale", "finds_scales"), [(None, True), (0.5, False)])
def test_a_scale_is_found_unless_it_is_given(out_scale, finds_scales):
    problem = problem_of(db.rms_norm, torch.ones(3, 8), out_scheme="fp8", out_scale=out_scale)
    assert quantizer_of(problem).finds_scales == finds_scales
