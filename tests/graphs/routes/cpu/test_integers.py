"""The CPU's integer product, on every instruction set, against int64."""

from unittest import mock

import pytest
import torch
from cases import BF16, meta
from helpers import threads
from hypothesis import given, settings
from hypothesis import strategies as st
from integer_operands import powers_of_two, random_input
from route_problems import assert_near, problem_and_operands, problem_of, varied
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.routes.cpu import integers, weight_only
from dtype_bridge.graphs.runtime.route import Fusion, Upcast

FEW = settings(max_examples=1 + settings().max_examples // 3)


def in_integers_alone():
    """Makes the float32 kernels fail."""
    refuse = mock.Mock(side_effect=AssertionError("It multiplied in float32."))
    return mock.patch.object(torch.Tensor, "__matmul__", refuse), mock.patch.object(
        weight_only._NativeProduct, "multiply_into", refuse
    )


def random_weight(bits, block, rows, depth):
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (rows, depth), dtype=torch.int8)
    width = block if block and block > 0 else depth
    scale = powers_of_two(rows, -(-depth // width)) if block else torch.tensor(0.25)
    spread = scale.repeat_interleave(width, 1)[:, :depth] if block else scale
    padded = functional.pad(codes, (0, depth % 2)).view(torch.uint8)
    data = codes if bits == 8 else db.pack(padded & 15, 4)
    scheme = db.Scheme(f"int{bits}", block)
    return db.QuantizedTensor(data, scale, scheme, shape=(rows, depth)), codes.double() * spread


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.usefixtures("instruction_set")
@FEW
@given(st.data())
def test_any_shape_and_any_codes(data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    rows, columns = one_of(1, 70, 2, 5, 9, 17, 130, 600), one_of(25, 1, 7, 8, 70)
    depth = one_of(128, 1, 7, 36, 200, 300)
    x, inputs = random_input(one_of("int8_row", "int8", "uint8"), rows, depth)
    w, weights = random_weight(one_of(8, 4), one_of(-1, (), 8, 24, 32, 64, 128), columns, depth)
    bias, dtype = torch.randint(-9, 9, (columns,)).bfloat16(), one_of(torch.float32, torch.bfloat16)
    in_torch, in_float32 = in_integers_alone()
    with threads(one_of(1, 3)), in_torch, in_float32:
        y = db.linear(x, w, bias, out_dtype=dtype)
    assert torch.equal(y, (inputs @ weights.T + bias).to(dtype))


@pytest.mark.native
@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(("low", "zero"), [(-128, None), (255, 0), (0, 255)])
def test_the_largest_sums_neither_saturate_nor_overflow(rows, low, zero):
    """A float32 sum would also lose the last product, which is 1."""
    depth = 2**16
    codes = torch.full((rows, depth), low, dtype=torch.int8 if zero is None else torch.uint8)
    zero_point = None if zero is None else torch.tensor(zero, dtype=torch.uint8)
    x = db.QuantizedTensor(codes, 1.0, "int8" if zero is None else "uint8", zero_point=zero_point)
    weights = torch.full((3, depth), -128, dtype=torch.int8)
    weights[1] = 127
    weights[2, : depth // 2], weights[2, depth // 2 :], weights[2, -1] = 127, -127, -126
    y = db.linear(x, db.QuantizedTensor(weights, 1.0, "int8"))
    assert torch.equal(y, ((codes.long() - (zero or 0)) @ weights.long().T).float())


@pytest.mark.native
@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("rows", [2, 20])
def test_what_is_not_finite_stays_in_its_row_and_scales_may_cancel(rows):
    x, w = torch.randn(rows, 64) * 1e-36, db.quantize(torch.randn(8, 64) * 1e37, "int8_row")
    x[0, 3] = torch.inf
    q = db.quantize(x, "int8_row")
    expected = q.dequantize(torch.float64) @ w.dequantize(torch.float64).T
    torch.testing.assert_close(
        db.linear(q, w), expected.float(), equal_nan=True, rtol=1e-4, atol=1e-3
    )


@pytest.mark.native
@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("scheme", ["int8_row", "uint8"])
def test_experts(scheme):
    x, inputs = random_input(scheme, 30, 64)
    w = db.quantize(torch.randn(3, 10, 64), "int4_group", batch_dims=1)
    with mock.patch.object(integers, "by_slices", None), in_integers_alone()[1]:
        y = db.grouped_linear(x, w, torch.tensor([2, 2, 28], dtype=torch.int32))
    weights = w.dequantize(torch.float64)
    expected = torch.cat(
        [inputs[:2] @ weights[0].T, inputs[2:28] @ weights[2].T, torch.zeros(2, 10)]
    )
    torch.testing.assert_close(y, expected.float(), rtol=1e-5, atol=1e-3)


def run(function, *arguments, **options):
    problem, operands = problem_and_operands(function, *arguments, **options)
    (candidate,) = integers.candidates(problem)
    return next(candidate.kernels()).prepare(problem)(operands, None)[0]


@pytest.mark.parametrize(
    ("x_scheme", "bits", "block", "has_bias"),
    [
        ("int8_row", 8, -1, True),
        ("int8", 4, 24, False),
        ("uint8", 8, (), True),
        ("int8_row", 4, (), False),
    ],
)
def test_each_kind_of_scale_gives_the_exact_product(x_scheme, bits, block, has_bias):
    x, inputs = random_input(x_scheme, 6, 60)
    w, weights = random_weight(bits, block, 7, 60)
    bias = torch.arange(14.0)[::2] if has_bias else None
    with mock.patch.object(integers, "by_slices", None):
        y = run(db.linear, x[::2], w, bias)
    assert torch.equal(y, (inputs[::2] @ weights.T + (bias if has_bias else 0)).float())


def test_a_gate_and_an_up_weight_of_different_schemes_each_have_their_kernel():
    x, inputs = random_input("int8_row", 3, 32)
    (gate, gates), (up, ups) = random_weight(8, -1, 5, 32), random_weight(4, 8, 5, 32)
    assert_near(run(db.gated_linear, x, gate, up, None), (inputs @ gates.T) * (inputs @ ups.T))


def test_sums_that_overflow_on_the_way_are_computed_again_in_float32():
    codes = torch.full((3, 2, 64), 100, dtype=torch.int8)
    codes[2] = 50
    x = db.QuantizedTensor(torch.full((5, 64), 100, dtype=torch.int8), 2.0**-120, "int8")
    w = db.QuantizedTensor(codes, 2.0**120, "int8")
    with mock.patch.object(integers.extension, "IntegerMultiplier") as multiplier:
        multiplier().multiply.return_value = False
        y = run(db.grouped_linear, x, w, torch.tensor([1, 1, 4]))
        biased = run(db.linear, x, w[2], torch.ones(2))
    assert y[:, 1].tolist() == [640000, 320000, 320000, 320000, 0]
    assert biased.tolist() == [[320001, 320001]] * 5


@pytest.mark.parametrize(
    ("x_scheme", "x_options", "w_scheme", "depth", "is_taken"),
    [
        ("int8_row", {}, "int8_row", 7, True),
        ("uint8", {}, "int4_group", 300, True),
        ("int8", {}, db.Scheme("int8", 8), 30, True),
        ("int8", {}, db.Scheme("int8", 12), 7, True),
        ("int8", {}, db.Scheme("int8", 12), 30, False),
        ("int8", {}, db.Scheme("int8", 9), 30, False),
        ("int8", {}, db.Scheme("int8", 4), 30, False),
        ("int8", {}, db.Scheme("int8", (5, 32)), 30, True),
        ("int8", {}, db.Scheme("int8", (8, 32)), 30, True),
        ("int8", {}, db.Scheme("int8", (2, 32)), 30, False),
        ("int8", {}, db.Scheme("int8", (8, 8)), 30, False),
        ("int8", {}, db.Scheme("int8", 32, "e8m0"), 32, False),
        ("int8", {}, "int8", 2**16, True),
        ("int8", {}, "int8", 2**16 + 1, False),
        ("int8", {}, "uint8", 8, False),
        ("int8", {}, db.Scheme("int8", -1, zero_point=True), 8, False),
        ("int8", {}, "fp8_row", 8, False),
        ("int8", {}, BF16, 8, False),
        ("int8", {"batch_dims": 1}, "int8", 8, False),
        ("int8_row", {"axis": 0}, "int8", 8, False),
        ("fp8_row", {}, "int8", 8, False),
        (BF16, {}, "int8", 8, False),
    ],
    ids=str,
)
def test_it_takes_integers_whose_scales_follow_whole_sums(
    x_scheme, x_options, w_scheme, depth, is_taken
):
    problem = problem_of(db.linear, meta(x_scheme, 3, depth, **x_options), meta(w_scheme, 5, depth))
    found = [(each.upcast, each.fusion, each.is_proven) for each in integers.candidates(problem)]
    assert found == ([(Upcast.NONE, Fusion.WHOLE, True)] if is_taken else [])


@pytest.mark.native
@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("zero_point", [0, 117, 128, 255])
@pytest.mark.parametrize(
    ("function", "x_shape", "w_shape", "w_scheme", "options"),
    [
        (db.linear, (1, 256), (9, 256), "int4_group", {}),
        (db.linear, (40, 256), (9, 256), "int8_row", {}),
        (db.conv, (2, 3, 6, 7), (5, 3, 3, 3), "int8", {"padding": 1}),
    ],
)
def test_int8_with_a_zero_point_gives_the_bits_that_the_same_values_in_uint8_do(
    function, x_shape, w_shape, w_scheme, options, zero_point
):
    def quantized(codes, scheme, dtype):
        zero = torch.tensor(zero_point + torch.iinfo(dtype).min, dtype=dtype)
        return db.QuantizedTensor(codes.to(dtype), 0.3, scheme, zero_point=zero)

    codes, w = torch.randint(256, x_shape), varied(w_scheme, *w_shape)
    unsigned = quantized(codes, "uint8", torch.uint8)
    signed = quantized(codes - 128, db.Scheme("int8", zero_point=True), torch.int8)
    assert torch.equal(function(signed, w, **options), function(unsigned, w, **options))
