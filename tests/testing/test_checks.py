"""The checks pass right results, and refuse those just outside their bounds."""

import math

import pytest
import torch
from mismatches import cause_of, product, spread

import dtype_bridge as db
from dtype_bridge import testing
from dtype_bridge.tensors.schemes import PRESETS

K = 544


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme", [*PRESETS, ("mxfp8", "mxfp4"), db.Scheme("e5m2", 32, "e8m0")], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_right_product_passes_and_one_that_is_a_little_off_does_not(scheme, dtype):
    a, b = testing.operands(scheme, 37, 130, K)
    c = db.matmul(a, b, out_dtype=dtype)
    testing.assert_product(c, a, b)
    testing.assert_product(product(a, b.mT, dtype), a, b)
    for wrong in (
        torch.zeros_like(c),
        c * (1 + 3 * db.info(dtype).eps + 1e-3),
        c.masked_fill(c == c.max(), torch.nan),
    ):
        assert cause_of(testing.assert_product, wrong, a, b) is None


def test_a_kernel_may_declare_coarser_arithmetic():
    a, b = testing.operands("nvfp4", 64, 64, K)
    c = a.dequantize(torch.bfloat16).float() @ b.dequantize(torch.bfloat16).float()
    testing.assert_product(c, a, b, upcast="bf16")
    testing.assert_product(c, a, b, accumulator_bits=14)
    assert cause_of(testing.assert_product, c, a, b) is None


@pytest.mark.parametrize("factor", [0.5, 1e5])
def test_a_scale_that_does_not_suit_its_values_is_refused(factor):
    x = spread(8, 64)
    q = db.quantize(x, "fp8", scale=x.abs().max() / 448 * factor)
    testing.assert_quantized(q, x, check_scales=False)
    with pytest.raises(testing.Mismatch, match="scale that clips"):
        testing.assert_quantized(q, x)


def test_equality_looks_past_layouts_and_sees_one_code():
    q = db.quantize(spread(200, 96), "nvfp4")
    testing.assert_equal(q, q.swizzle())
    other = q.clone()
    other.data.view(torch.uint8)[7, 3] ^= 0x10
    with pytest.raises(
        testing.Mismatch, match=r"1 of 19200 values differ. The first is at \(7, 7\)"
    ):
        testing.assert_equal(q, other)
    with pytest.raises(testing.Mismatch, match="another scheme"):
        testing.assert_equal(q, db.quantize(q, "mxfp8"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b: testing.assert_product(torch.ones(4, 8), a, b.mT), "w.mT"),
        (lambda a, b: testing.assert_product(torch.ones(4, 8, device="meta"), a, b), "no values"),
        (lambda a, b: testing.assert_product(a, a, b), "assert_quantized"),
        (lambda a, b: testing.assert_equal(a, a.dequantize()), "must be a QuantizedTensor"),
        (lambda a, b: testing.operands("nvfp4", -1, 2, 3), "whole numbers"),
    ],
)
def test_bad_input_is_no_mismatch(call, message):
    with pytest.raises(db.ArgumentError, match=message):
        call(*testing.operands("mxfp8", 4, 8, 32))


@pytest.mark.parametrize("check_scales", [True, False])
@pytest.mark.parametrize("global_scale", [3e4, 1e-9])
def test_a_global_scale_that_loses_every_value(global_scale, check_scales):
    x = torch.randn(64, 256) * 0.02
    with pytest.raises(testing.Mismatch):
        testing.assert_quantized(
            db.quantize(x, "nvfp4", global_scale=global_scale), x, check_scales=check_scales
        )


def passes(c, a, b, **options):
    try:
        testing.assert_product(c, a, b, **options)
    except testing.Mismatch:
        return False
    return True


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("options", "bound"),
    [
        # 80 terms of 1.5: a truncation for each 16, the root of their number, and four to spare.
        ({}, (5 + math.sqrt(80) + 4) * 2**-23 * 120),
        ({"accumulator_bits": 14}, (5 + math.sqrt(80) + 4) * 2**-13 * 120),
        ({"accumulator_bits": 53, "upcast": "fp16"}, 2**-10 * (3 * 1.5 * math.sqrt(80) + 120)),
    ],
)
def test_the_bound_on_a_sum(options, bound, sign):
    a, b = torch.full((1, 80), 0.5), torch.full((80, 1), 3.0)
    for share in 0.99, 1.01:
        c = torch.tensor([[120 + sign * share * bound]], dtype=torch.float64)
        assert passes(c, a, b, **options) == (share < 1)


@pytest.mark.parametrize(
    ("exact", "found", "dtype", "is_right"),
    [
        (257.0, 256.0, torch.bfloat16, True),
        (257.1, 256.0, torch.bfloat16, False),
        (100.49 * 2**-24, 100 * 2**-24, torch.float16, True),
        (100.6 * 2**-24, 100 * 2**-24, torch.float16, False),
        (-1e5, -65504.0, torch.float16, True),
        (1e5, math.inf, torch.float16, True),
        (1e5, -math.inf, torch.float16, False),
        (math.inf, math.nan, torch.float32, True),
        (3.0, math.nan, torch.float32, False),
        (2.0**24, 2**24, torch.int32, True),
        (2.0**24, 2**24 + 1, torch.int32, False),
    ],
)
def test_the_output_is_rounded_once_and_may_saturate(exact, found, dtype, is_right):
    c = torch.tensor([[found]], dtype=dtype)
    assert passes(c, torch.tensor([[exact]]), torch.ones(1, 1)) == is_right


def test_a_mismatch_counts_the_wrong_values_and_shows_the_first():
    c = torch.full((2, 3, 4), 5.0)
    c[1, 0, 2] = c[1, 2, 1] = 7
    message = r"2 of 24 values .* at \(1, 0, 2\): it is 7, and should be 5. None of the usual"
    with pytest.raises(testing.Mismatch, match=message):
        testing.assert_product(c, torch.ones(2, 3, 5), torch.ones(5, 4))


@pytest.mark.parametrize("wrong_in", ["a", "b", "ab"])
def test_a_cause_comes_with_its_advice(wrong_in):
    a, b = testing.operands("nvfp4", 20, 24, 64)
    gain = math.prod(
        float(q.global_scale) for name, q in zip("ab", (a, b), strict=True) if name in wrong_in
    )
    with pytest.raises(testing.Mismatch, match="global_scale_dropped: .* as alpha"):
        testing.assert_product(product(a, b.mT, torch.float32) / gain, a, b)


def test_a_cause_has_to_explain_every_value():
    a, b = testing.operands("nvfp4", 40, 24, 64)
    c = product(a, b.mT, torch.float32) / a.global_scale
    c[-1] = 0
    assert cause_of(testing.assert_product, c, a, b) is None


def test_the_end_of_k_and_exchanged_scales_are_among_the_suspects():
    a, b = testing.operands("mxfp8", 8, 8, 96)
    assert (
        cause_of(testing.assert_product, product(a[:, :64], b.mT[:, :64]), a, b) == "k_tail_dropped"
    )
    with_other_scales = db.QuantizedTensor(a.data, b.mT.scale, "mxfp8")
    assert (
        cause_of(testing.assert_product, product(with_other_scales, b.mT), a, b)
        == "scales_exchanged"
    )


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        ([(2,), (3,), (3, 2)], {}, db.ArgumentError, "the shapes are"),
        ([(2,), (2, 3), (3,)], {}, db.ArgumentError, "the shapes are"),
        ([(2, 5), (2, 3), (4, 5)], {}, db.ArgumentError, "the shapes are"),
        ([(2, 5), (2, 2, 3), (3, 3, 5)], {}, db.ArgumentError, "do not broadcast"),
        ([(2, 5), (4, 2, 3), (3, 5)], {}, testing.Mismatch, r"product has \(4, 2, 5\)"),
        ([(5, 2), (2, 3), (3, 5)], {}, testing.Mismatch, r"product has \(2, 5\)"),
        *[
            ([(2, 5), (2, 3), (3, 5)], {"accumulator_bits": bits}, db.ArgumentError, "1 to 53")
            for bits in (0, 54, 14.0)
        ],
    ],
)
def test_shapes_and_options_that_do_not_fit(shapes, options, error, message):
    with pytest.raises(error, match=message):
        testing.assert_product(*map(torch.ones, shapes), **options)


def test_packed_codes_are_not_taken_for_values():
    codes = db.cast(torch.ones(2, 4), "fp4")
    with pytest.raises(db.ArgumentError, match="a holds packed codes"):
        testing.assert_product(torch.ones(2, 2), codes, codes.mT)


def test_a_gross_fault_within_the_bounds_is_a_mismatch_or_an_error():
    a, b = torch.randn(32, 4096), torch.randn(4096, 32)
    with pytest.raises(testing.Mismatch, match="could be right alone, but it is 1.20 times"):
        testing.assert_product(1.2 * a @ b, a, b, accumulator_bits=14)
    with pytest.raises(db.ArgumentError, match="K = 4096, 8 bits and 1024 values of float32"):
        testing.assert_product(a @ b, a, b, accumulator_bits=8)


def test_a_quantized_tensor_has_the_shape_of_its_source_and_may_be_empty():
    q = db.quantize(torch.ones(0, 32), "mxfp4")
    testing.assert_quantized(q, torch.ones(0, 32))
    with pytest.raises(testing.Mismatch, match=r"x has \(1, 32\)"):
        testing.assert_quantized(q, torch.ones(1, 32))


def test_a_quantizers_wrong_exponent_is_named():
    x = spread(4, 64)
    right = db.quantize(x, "mxfp4")
    wrong = db.QuantizedTensor(right.data, right.scale.view(torch.uint8) + 1, "mxfp4")
    assert cause_of(testing.assert_quantized, wrong, x) == "e8m0_bias"
    assert cause_of(testing.assert_equal, wrong, right) == "e8m0_bias"


def test_equality_sees_the_last_bit_of_a_scale_and_takes_nan_for_nan():
    q = db.quantize(torch.tensor([[1.0, 2.0], [torch.nan, 1.0]]), "fp8_row")
    testing.assert_equal(q, q.clone())
    other = db.QuantizedTensor(q.data, q.scale.nextafter(torch.ones(1)), "fp8_row")
    assert cause_of(testing.assert_equal, q, other) is None


def test_the_axis_counts_only_where_there_are_blocks():
    x = torch.ones(4, 4)
    testing.assert_equal(db.quantize(x, "fp8", 0), db.quantize(x, "fp8", 1))
    for other in db.quantize(x, "fp8_row", 1), db.quantize(x[:3], "fp8_row", 0):
        with pytest.raises(testing.Mismatch, match="shape or axis"):
            testing.assert_equal(db.quantize(x, "fp8_row", 0), other)


def test_values_that_saturate_are_not_taken_for_a_wrong_gain():
    a, b = 100 * torch.randn(32, 64), 100 * torch.randn(64, 32)
    assert passes((a @ b).clamp(-65504, 65504).half(), a, b)
