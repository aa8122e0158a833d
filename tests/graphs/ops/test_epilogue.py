"""What follows a product: its activation, residual, amax and output type."""

import math

import pytest
import torch
from cases import ACTIVATIONS, BF16, E4M3, meta
from operator_calls import ask, blank, refusal

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.ops import epilogue
from dtype_bridge.graphs.ops.epilogue import NO_EPILOGUE
from dtype_bridge.graphs.ops.matmul import LINEAR
from dtype_bridge.graphs.ops.operator import Output

F16, F32, F64 = torch.float16, torch.float32, torch.float64
E5M2, INT8, INT32 = torch.float8_e5m2, torch.int8, torch.int32
SCALE = torch.tensor(0.5)
FP8, NVFP4 = db.Scheme("e4m3"), db.Scheme("fp4", 16, "e4m3", global_scale=True)


def fused(activation=None, out_dtype=None, out_scheme=None, amax=False):
    return epilogue.epilogue_of(activation, out_dtype, out_scheme, amax)


def outputs(kinds, out_scale=None, bias=None, **options):
    factors = [meta(kind, 3, 32) for kind in kinds]
    return epilogue.outputs(fused(**options), factors, {"bias": bias}, out_scale, (3, 5))


def test_arguments_are_taken_as_users_write_them():
    assert fused() is NO_EPILOGUE and NO_EPILOGUE == (None, None, None, False)
    assert fused(activation=" ReLU ") == ("relu", None, None, False)
    assert fused(out_dtype="bf16") == (None, "bfloat16", None, False)
    assert fused(out_scheme="nvfp4") == (None, None, NVFP4, False)
    assert fused(amax=1).amax is True
    for activation in "tanh", torch.relu:
        with refusal("activation is one of ['relu', 'gelu', 'gelu_tanh', 'silu'], not"):
            fused(activation)


@pytest.mark.parametrize(
    ("out_dtype", "x", "w", "out_scale", "expected"),
    [
        (None, E4M3, F16, None, F16),
        (None, E5M2, E4M3, None, BF16),
        (F32, E4M3, F16, None, F32),
        (None, E4M3, F16, 2.0, None),
        (None, INT8, F16, None, None),
    ],
)
def test_only_a_plain_fp8_input_changes_the_default_dtype(out_dtype, x, w, out_scale, expected):
    x, w = blank(dtype=x), blank(dtype=w)
    assert epilogue.unclipped_dtype(out_dtype, x, w, out_scale) == expected


def test_a_number_becomes_a_float32_scale_beside_the_input():
    assert epilogue.as_scale(None, blank()) is None and epilogue.as_scale(SCALE, blank()) is SCALE
    torch.testing.assert_close(epilogue.as_scale(0.25, SCALE), torch.tensor(0.25))
    assert epilogue.as_scale(3, blank()).is_meta


@pytest.mark.parametrize("scale", [0, -0.5, math.inf, math.nan, "2"])
def test_a_scale_is_a_positive_finite_number(scale):
    with refusal(f"out_scale must be positive and finite, but is {scale!r}."):
        epilogue.as_scale(scale, SCALE)


@pytest.mark.parametrize(
    ("kinds", "options", "dtype", "scheme"),
    [
        ((F16, "fp8"), {}, F16, None),
        (("fp8", "fp8"), {"out_dtype": F64, "bias": blank(5)}, F64, None),
        ((INT8, INT8), {}, INT32, None),
        ((INT8, INT8), {"out_dtype": F16, "activation": "relu"}, F16, None),
        ((F16, F16), {"out_dtype": E5M2}, E5M2, None),
        ((F16, F16), {"out_dtype": E5M2, "out_scale": SCALE}, F16, db.Scheme("e5m2")),
        ((E4M3, F16), {"out_scale": SCALE}, F32, FP8),
        ((F16, F16), {"out_scheme": "nvfp4", "out_scale": SCALE[None]}, F16, NVFP4),
        ((INT8, INT8), {"out_scheme": "nvfp4"}, F32, NVFP4),
        ((F16, F16), {"out_scheme": "fp8", "out_dtype": BF16}, BF16, FP8),
    ],
)
def test_the_output_has_the_type_that_was_asked_for_or_the_inputs(kinds, options, dtype, scheme):
    assert outputs(kinds, **options) == [Output((3, 5), dtype, scheme=scheme)]


def test_an_amax_is_a_second_output():
    assert outputs((F16, F16), amax=True) == [Output((3, 5), F16), Output((), F32)]


@pytest.mark.parametrize(
    ("kinds", "options", "message"),
    [
        ((F16, F32), {}, "Cast one to the other"),
        ((F16, F16), {"bias": blank(5, dtype=E4M3)}, "bias must be a float tensor of 16 bits"),
        ((F16, F16), {"out_dtype": "e3m2"}, "The output cannot be float6_e3m2fn."),
        ((F16, F16), {"out_dtype": INT32}, "The output cannot be int32."),
        ((INT8, F16), {}, "The output cannot be torch.int8."),
        ((INT8,), {}, "two plain int8"),
        ((INT8, INT8, INT8), {}, "two plain int8"),
        ((INT8, INT8), {"out_dtype": INT8}, "The output cannot be int8."),
        ((INT8, INT8), {"activation": "relu"}, "with nothing fused"),
        ((INT8, INT8), {"amax": True}, "with nothing fused"),
        ((INT8, INT8), {"bias": blank(5)}, "with nothing fused"),
        ((F16, F16), {"out_dtype": E4M3, "out_scheme": "fp8"}, "The output cannot be float8"),
        ((F16, F16), {"out_scale": SCALE}, "out_scale goes with an FP8 out_dtype"),
        ((F16, F16), {"out_scale": SCALE, "out_scheme": "mxfp8"}, "out_scale goes with"),
        ((F16, F16), {"out_scale": SCALE, "out_scheme": "uint8"}, "out_scale goes with"),
        ((E4M3, F16), {"out_scale": SCALE.half()}, "one float32, not torch.float16 of shape ()"),
        ((E4M3, F16), {"out_scale": torch.ones(2)}, "one float32, not torch.float32 of shape (2,)"),
        ((E4M3, F16), {"out_scale": torch.ones(0)}, "of shape (0,)"),
    ],
)
def test_an_output_that_cannot_be_written_is_refused(kinds, options, message):
    with refusal(message):
        outputs(kinds, **options)


def test_an_epilogue_is_plain_if_it_only_rounds_to_16_bits_or_more():
    assert epilogue.is_plain(fused(out_dtype=BF16), blank())
    for options in {"activation": "relu"}, {"amax": 1}, {"out_scheme": "fp8"}, {"out_dtype": E4M3}:
        assert not epilogue.is_plain(fused(**options), blank())


def test_only_tiles_mix_rows():
    schemes = None, "fp8", "mxfp8", "fp8_block"
    found = [epilogue.keeps_rows_apart(fused(out_scheme=scheme)) for scheme in schemes]
    assert found == [True, True, True, False]


@pytest.mark.parametrize(
    ("factor", "output", "expected"),
    [(F16, F16, F32), (F64, F16, F64), (F16, F64, F64), (INT8, INT32, F64)],
)
def test_sums_are_float32_unless_that_would_lose_bits(factor, output, expected):
    assert epilogue.sum_dtype([blank(dtype=factor)], output) == expected


@pytest.mark.parametrize(
    ("options", "needs_copies"),
    [
        ({}, False),
        ({"out_scheme": "mxfp8"}, False),
        ({"out_scheme": "nvfp4"}, True),
        ({"out_scheme": "fp8"}, True),
        ({"return_amax": True}, True),
    ],
)
def test_padding_repeats_a_row_where_it_could_change_a_maximum(options, needs_copies):
    memory = torch.randn(8, 32)
    padded, *_ = ask("padded", call_of(db.linear, memory[:5], memory, **options))
    assert torch.equal(padded, memory[[0, 1, 2, 3, 4, 4, 4, 4]] if needs_copies else memory)
    assert torch.equal(LINEAR.trimmed(padded, Output((1, 5, 32), F32)), memory[None, :5])


@pytest.mark.parametrize("name", list(ACTIVATIONS))
def test_the_residual_follows_the_activation_and_the_amax_follows_both(name):
    y, residual = torch.randn(2, 3, 5, dtype=F64)
    residual[0, 0] = -9
    expected = ACTIVATIONS[name](y) + residual
    output, amax = epilogue.finished(fused(name, amax=True), y, blank(dtype=F64), None, residual)
    assert torch.equal(output, expected)
    torch.testing.assert_close(amax, expected.abs().max().float())


def test_the_amax_of_nothing_is_zero():
    _, amax = epilogue.finished(fused(amax=True), torch.ones(0, 3), blank(), None)
    torch.testing.assert_close(amax, torch.tensor(0.0))


def test_an_fp8_output_is_divided_by_a_copy_of_its_scale_and_saturates():
    y, scale = torch.tensor([[[3.0, -500, 0.75]]], requires_grad=True), torch.tensor([0.25])
    (q,) = epilogue.finished(fused(out_dtype=E4M3), y, blank(dtype=F16), scale)
    scale.zero_()
    assert q.data.float().tolist() == [[[12, -448, 3]]] and q.scale.tolist() == 0.25
    assert (q.scheme, q.dtype, q.axis) == (FP8, F16, 2)
    assert torch.autograd.grad(q.dequantize().sum(), y)[0].tolist() == [[[1, 1, 1]]]


@pytest.mark.parametrize(("shape", "axis"), [((), 0), ((3,), 0), ((3, 5), 1), ((2, 2, 3, 5), 3)])
def test_codes_under_one_scale_lie_along_the_last_axis(shape, axis):
    q = epilogue.with_fixed_scale(torch.ones(shape).to(E5M2), SCALE, BF16)
    assert q.axis == axis and torch.equal(q.dequantize(), torch.full(shape, 0.5, dtype=BF16))


@pytest.mark.parametrize("scale", [0.0, -1.0, math.inf])
def test_a_scale_in_a_tensor_is_checked_on_the_cpu_alone(scale):
    options, scale = fused(out_dtype=E4M3), torch.tensor(scale)
    with refusal(f"out_scale must be positive and finite, not {scale.item()}."):
        epilogue.finished(options, torch.ones(3), blank(), scale)
    assert epilogue.finished(options, blank(3), blank(), scale.to("meta"))[0].shape == (3,)


@pytest.mark.parametrize(
    ("scheme", "scale", "swizzle"),
    [("nvfp4", SCALE, "rows"), ("fp8", None, False), ("int8", SCALE, False)],
)
def test_a_quantized_output_is_laid_out_for_the_next_product(scheme, scale, swizzle):
    y = torch.randn(2, 3, 32)
    (q,) = epilogue.finished(fused(out_scheme=scheme), y, blank(dtype=F16), scale)
    expected = db.quantize(y, scheme, scale=scale, swizzle=swizzle)
    assert (q.dtype, q.swizzled, q.scale.shape) == (F16, bool(swizzle), expected.scale.shape)
    assert torch.equal(q.dequantize(F32), expected.dequantize())


@pytest.mark.parametrize("name", list(ACTIVATIONS)[1:])
def test_an_activations_gradient_is_autograds(name):
    x = torch.tensor([-2.5, -0.5, 0, 0.5, 1, 3], dtype=F64, requires_grad=True)
    grad = torch.randn(6, dtype=F64)
    (expected,) = torch.autograd.grad(ACTIVATIONS[name](x), x, grad)
    torch.testing.assert_close(epilogue.through_activation(name, grad, x), expected)


@pytest.mark.parametrize("operator", [db.linear, db.gated_linear, db.matmul, db.conv])
@pytest.mark.parametrize(
    ("weight", "dtype"),
    [
        (torch.Tensor.half, torch.float16),
        (lambda w: db.quantize(w, "fp8_row"), torch.float32),
        (lambda w: db.cast(w, "fp8"), torch.bfloat16),
    ],
)
def test_a_plain_fp8_input_does_not_clip_the_result_to_fp8(operator, weight, dtype):
    shape = (8, 8, 1) if operator is db.conv else (8, 8)
    x, w = db.cast(torch.full(shape, 64.0), "fp8"), weight(torch.ones(shape))
    if operator is db.gated_linear:
        y = operator(x, w, weight(torch.full(shape, 1 / 512)), "relu")
    else:
        y = operator(x, w)
    assert y.dtype == dtype and y.flatten().tolist() == pytest.approx([512] * 64)
