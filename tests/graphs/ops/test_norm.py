"""rms_norm and layer_norm, against their definitions in float64."""

import contextlib
import math

import dry_run
import pytest
import torch
from helpers import sqnr
from operator_calls import FLOAT64, ask, assert_parts_match, blank, refusal, regions_of
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge import testing
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.ops.norm import RMS_NORM, is_quantized_by_rows
from dtype_bridge.graphs.ops.operator import Output


@pytest.mark.parametrize(
    ("scheme", "without_scale", "with_scale"),
    [
        (db.Scheme("fp8"), False, True),
        (db.Scheme("fp8", -1), True, False),
        (db.Scheme("fp4", 32, "e8m0"), True, False),
        (db.Scheme("fp4", 16, "e4m3", global_scale=True), False, True),
        (db.Scheme("e2m3", 32, "e8m0"), False, False),
        (db.Scheme("fp8", (128, 128)), False, False),
        (db.Scheme("uint8", -1, zero_point=True), False, False),
    ],
)
def test_a_row_is_quantized_alone_if_any_tensor_scale_is_given(scheme, without_scale, with_scale):
    assert is_quantized_by_rows(scheme, has_out_scale=False) == without_scale
    assert is_quantized_by_rows(scheme, has_out_scale=True) == with_scale


@pytest.mark.parametrize("has_residual", [False, True])
def test_parts_are_runs_of_whole_rows(has_residual):
    (x, residual), (weight, bias) = torch.randn(2, 3, 130, 200), torch.randn(2, 200)
    call = call_of(db.layer_norm, x, weight, bias, residual=residual if has_residual else None)
    entries, rows = [(0, 1), (1, 2), (2, 3)], [(0, 128), (1, 129), (2, 130)]
    assert regions_of(call) == [(entry, run, (0, 200)) for entry in entries for run in rows]
    total = x + residual if has_residual else x
    assert_parts_match(call, functional.layer_norm(total, [200], weight, bias))


def test_a_part_may_ask_for_another_dtype():
    operator, options, operands, *_ = call_of(db.rms_norm, torch.tensor([1.0, -7]), eps=0)
    (y,) = operator.compute(options._replace(out_dtype="float16"), operands, FLOAT64)
    torch.testing.assert_close(y, torch.tensor([0.2, -1.4]).half(), rtol=0, atol=0)


def test_the_input_and_the_residual_are_padded_alike_and_only_the_width_is_fixed():
    x, weight = blank(2, 3, 7), blank(7)
    call = call_of(db.rms_norm, x, weight, residual=x)
    shapes = [getattr(x, "shape", None) for x in ask("padded", call)]
    assert shapes == [(8, 7), (7,), None, (8, 7), None]
    assert ask("row_operands", call_of(db.rms_norm, x)) == (0,)
    assert RMS_NORM.fixed_sizes(call.operands) == [(7,)]
    assert ask("outputs", call) == [Output((2, 3, 7), torch.float32)] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": torch.ones(2, 8).int()}, "with an axis to normalize, not int32[2, 8]."),
        ({"x": torch.ones(())}, "with an axis to normalize, not float32[]."),
        ({"x": db.quantize(torch.ones(2, 8), "fp8")}, "x must be a torch.Tensor"),
        ({"weight": [1] * 8}, "weight must be a torch.Tensor"),
        ({"weight": torch.ones(4)}, "weight has shape (4,), not (8,)."),
        ({"bias": torch.ones(9)}, "bias has shape (9,), not (8,)."),
        ({"bias": torch.ones(8).int()}, "bias must be a float tensor"),
        ({"residual": torch.ones(8)}, "residual is float32[8], and has to be float32[3, 2, 8]"),
        ({"residual": torch.ones(1, 2, 8)}, "residual is"),
        ({"residual": torch.ones(3, 2, 8).half()}, "residual is float16[3, 2, 8]"),
        ({"eps": -0.5}, "eps is a finite number from 0 up, not -0.5."),
        ({"eps": math.inf}, "eps is"),
        ({"eps": "1"}, "eps is"),
        ({"out_scale": 2.0}, "out_scale goes with"),
        ({"out_scheme": "fp8", "out_scale": torch.zeros(())}, "positive"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with refusal(message):
        db.layer_norm(**{"x": torch.ones(3, 2, 8)} | options)


SCHEMES = [("nvfp4", 0.01), ("nvfp4", None), ("mxfp8", None), ("mxfp4", None), ("mxfp6", None),
           ("fp8", 0.02), ("fp8", None), ("fp8_row", None), ("fp8_group", None), ("int8", 0.05),
           ("int8_row", None), ("uint8", None)]  # fmt: skip
PLACES = ["cpu", "torch", pytest.param("b200", marks=[pytest.mark.slow, pytest.mark.driver])]


def normalized(operator, x, weight, bias=None):
    x = x.double()
    if operator is db.layer_norm:
        x = x - x.mean(-1, keepdim=True)
    y = x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt() * weight.double()
    return y if bias is None else y + bias.double()


def called(place, operator, *arguments, **options):
    is_gpu = place in dry_run.GPUS
    with dry_run.on(place) if is_gpu else contextlib.nullcontext():
        return operator(*arguments, eps=1e-3, route="triton" if is_gpu else place, **options)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("operator", [db.rms_norm, db.layer_norm])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 3, 100), torch.float32), ((5, 64), torch.bfloat16), ((7,), torch.float16)],
)
def test_the_norm_is_that_of_the_rounded_total(place, operator, shape, dtype):
    x, residual = (torch.randn(2, *shape) + 1).to(dtype)
    vectors = torch.randn(1 + (operator is db.layer_norm), shape[-1]).to(dtype)
    y, total = called(place, operator, x, *vectors, residual=residual)
    assert torch.equal(total, x + residual)
    torch.testing.assert_close(y, normalized(operator, total, *vectors).to(dtype))
    torch.testing.assert_close(
        called(place, operator, x), normalized(operator, x, torch.ones(1)).to(dtype)
    )


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("scheme", "scale"), SCHEMES)
def test_a_quantized_result_is_laid_out_for_the_next_product(place, scheme, scale):
    x, weight = torch.randn(2, 3, 176), torch.randn(176)
    x[1, 1, 5] = torch.inf if scheme not in ("fp8", "int8", "uint8") else 9
    y = called(place, db.rms_norm, x, weight, out_scheme=scheme, out_scale=scale)
    swizzle = "rows" if scheme.startswith(("mx", "nv")) else False
    expected = db.quantize(
        called(place, db.rms_norm, x, weight), scheme, scale=scale, swizzle=swizzle
    )
    testing.assert_equal(y, expected)
    assert y.swizzled == bool(swizzle)
    assert torch.equal(*[q.scale.reshape(-1).view(torch.uint8) for q in (y, expected)])


@pytest.mark.native
@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    ("scheme", "scale"), [(None, None), ("nvfp4", 0.01), ("int8", 0.05), ("int8_row", None)]
)
def test_many_rows_may_have_any_strides(scheme, scale):
    x, weight, bias = torch.randn(1001, 300).T, torch.randn(2002)[::2], torch.randn(1001).bfloat16()
    y = db.layer_norm(x, weight, bias, 1e-3, scheme, scale)
    if scheme is None:
        torch.testing.assert_close(y, normalized(db.layer_norm, x, weight, bias).float())
    else:
        testing.assert_equal(
            y, db.quantize(db.layer_norm(x, weight, bias, 1e-3), scheme, scale=scale)
        )


@pytest.mark.parametrize("scheme", [None, "mxfp8"])
def test_both_results_pass_their_gradients_on(scheme):
    x, residual, weight, bias = tensors = [
        torch.randn(size, requires_grad=True) for size in ((4, 32), (4, 32), 32, 32)
    ]
    of_norm, of_total = torch.randn(2, 4, 32)
    y, total = db.layer_norm(x, weight, bias, out_scheme=scheme, residual=residual)
    values = y if scheme is None else y.dequantize()
    found = torch.autograd.grad((values * of_norm + total * of_total).sum(), tensors)
    plain = functional.layer_norm(x + residual, [32], weight, bias)
    expected = torch.autograd.grad((plain * of_norm + (x + residual) * of_total).sum(), tensors)
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
@torch.no_grad()
def test_it_compiles_with_any_number_of_rows():
    def block(x, residual):
        y, total = db.rms_norm(x, None, 1e-6, "mxfp4", residual=residual)
        return db.linear(y, w), total

    w, compiled = (
        db.quantize(torch.randn(8, 64), "mxfp4"),
        torch.compile(block, fullgraph=True, dynamic=True),
    )
    for rows in 3, 200:
        x, residual = torch.randn(2, rows, 64)
        assert min(map(sqnr, block(x, residual), compiled(x, residual))) > 100


@pytest.mark.driver
@pytest.mark.parametrize(
    ("gpu", "scheme", "scale"), [("b200", "nvfp4", 0.01), ("h100", "fp8_row", None)]
)
def test_a_gpu_takes_one_launch_and_stages_nothing(gpu, scheme, scale):
    x = torch.empty(3, 4096, dtype=torch.bfloat16, device="meta")
    support = db.graph(db.rms_norm, x, x[0], 1e-6, scheme, scale, residual=x).check(gpu)
    assert (support.status, support.launches, support.staged_bytes) == ("native", 1, 0)


def test_an_empty_batch_gives_an_empty_result():
    assert db.rms_norm(torch.ones(0, 32), out_scheme="mxfp8").shape == (0, 32)
