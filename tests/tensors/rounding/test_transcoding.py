import pytest
import torch
from helpers import (
    SCHEMES,
    assert_same_quantized,
    raw,
    sqnr,
)
from quantized_samples import (
    assert_holds,
    sample,
    shares_memory,
)

import dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.parametrize(
    ("source", "target"),
    [
        *[(scheme, scheme) for scheme in SCHEMES],
        ("mxfp4", "nvfp4"), ("mxfp4", "mxfp6"), ("mxfp4", "mxfp8"), ("mxfp6", "mxfp8"),
        ("mxfp4", "fp8_row"), ("mxfp4", "fp8_block"), ("fp8", "fp8_row"), ("fp8", "fp8_block"),
        ("fp8_block", "fp8_group"), ("fp8_row", "fp8_group"), ("int8", "int8_row"),
        ("int8", "uint8"), ("int4_group", db.Scheme("int8", 64)),
        (db.Scheme("fp4", (16, 16), "e4m3", True), "nvfp4"),
        (db.Scheme("e4m3", (128, 128), "e8m0"), "mxfp8"),
    ],
    ids=str,
)  # fmt: skip
def test_a_scheme_that_can_hold_the_values_gets_them_exactly(source, target):
    q = db.quantize(torch.randn(130, 256) * 2 ** torch.randn(130, 1) * 0.013, source)
    converted = db.quantize(q, target)
    assert converted.scheme == PRESETS.get(target, target)
    assert torch.equal(converted.dequantize(), q.dequantize())


def test_any_other_scheme_gets_them_rounded_once():
    q = db.quantize(torch.randn(3, 8, 256, dtype=torch.bfloat16), "fp8", batch_dims=1)
    converted = db.quantize(q, "nvfp4", swizzle=True)
    expected = db.quantize(q.dequantize(torch.float32), "nvfp4", batch_dims=1)
    assert converted.dtype == torch.bfloat16 and converted.swizzled
    assert torch.equal(converted.dequantize(torch.float32), expected.dequantize())


def wrapped(codes, scale, scheme, **options):
    return db.QuantizedTensor(torch.tensor(codes, dtype=torch.int8), scale, scheme, **options)


@pytest.mark.parametrize(
    ("codes", "factor"),
    [
        ([7, -8, 1], 1),
        ([8, 0, 2], 2),
        ([2, -10, 4], 2),
        ([28, -32, 4], 4),
        ([3, -4, 1], 0.5),
        ([1, -1, 0], 0.25),
    ],
)
def test_the_scale_is_the_sources_times_the_least_power_of_two_that_fits(codes, factor):
    # The second row is one that the usual scale, a seventh of the largest, would not hold.
    source = wrapped([codes, [5, 3, 1]], torch.tensor([0.3, 0.7]), "int8_row")
    q = db.quantize(source, db.Scheme("int4", -1))
    assert torch.equal(q.scale[:, 0], torch.tensor([0.3 * factor, 0.7]))
    assert torch.equal(q.dequantize(), source.dequantize())


@pytest.mark.parametrize(
    ("element", "codes", "factor", "zero_point"),
    [
        ("uint4", [-5, 10, 1], 1, 5),
        ("uint4", [-6, 10, 2], 2, 3),
        ("uint4", [3, 7, 1], 0.5, 0),
        ("int4", [-11, 4, 1], 1, 3),
        ("int4", [-12, 4, 2], 2, -2),
    ],
)
def test_a_zero_point_puts_the_least_value_at_the_lowest_code(element, codes, factor, zero_point):
    source = wrapped([codes, [7, -6, 1]], torch.tensor([0.3, 0.7]), "int8_row")
    q = db.quantize(source, db.Scheme(element, -1, zero_point=True))
    assert q.scale[0, 0] == torch.tensor(0.3 * factor)
    assert db.decode(q.zero_point, element)[0, 0] == zero_point
    assert torch.equal(q.dequantize(), source.dequantize())


def test_a_new_global_scale_puts_the_largest_block_scale_at_256():
    x = torch.tensor([[[3.25, 1, 0.5]], [[40, 8, 0]], [[0, 0, 0]]]).repeat(1, 2, 1)
    x[:, 1] /= 4
    q = db.quantize(db.quantize(x, "mxfp8"), db.Scheme("e2m3", 3, "e4m3", True), batch_dims=1)
    # 3.25 and 40 fit under the 7.5 of e2m3 with scales of 0.5 and 8.
    assert q.global_scale.tolist() == [0.5 / 256, 8 / 256, 1]
    assert q.scale.float()[:2, :, 0].tolist() == [[256, 64], [256, 64]]
    assert torch.equal(q.dequantize(), x)


@pytest.mark.parametrize(("source_dims", "target_dims"), [(0, 0), (0, 1), (1, 1), (1, 2)])
def test_a_global_scale_moves_by_a_power_of_two(source_dims, target_dims):
    source = sample("nvfp4", 3, 2, 5, 32, batch_dims=source_dims)
    q = db.quantize(source, db.Scheme("e2m3", 8, "e4m3", True), batch_dims=target_dims)
    assert q.batch_dims == target_dims
    assert sqnr(source.dequantize(), q.dequantize()) > 120
    ratios = q.global_scale.view(*q.global_scale.shape, -1).movedim(0, -1) / source.global_scale
    assert (torch.frexp(ratios).mantissa == 0.5).all()
    assert 224 < q.scale.float().max() <= 448


@pytest.mark.parametrize(("odd_codes", "inherits"), [(1, True), (3, False)])
def test_the_sources_scales_are_kept_only_for_an_eighth_of_the_error(odd_codes, inherits):
    # Under a scale of 2, each odd code is off by 1. Under the usual 10 / 7, each 2 is off by 4 / 7,
    # and each 1 by 3 / 7. So the errors are as 1 to 8.1, or as 1.7 to 8.1.
    source = wrapped([10] + [2] * 200 + [1] * odd_codes, 1, "int8")
    assert db.quantize(source, "int4").scale == torch.tensor(2 if inherits else 10 / 7)


def test_the_usual_scales_are_kept_where_the_gain_is_just_short():
    source = wrapped([10] + [2] * 190 + [1], 1, "int8")  # The errors are as 1 to 7.9.
    assert db.quantize(source, "int4").scale == torch.tensor(10 / 7)


@pytest.mark.parametrize("magnitude", [2.0**-120, 2.0**100])
def test_very_small_and_large_values_stay_exact(magnitude):
    source = wrapped([5, 3, 1], magnitude, "int8")
    assert torch.equal(db.quantize(source, "int4").dequantize(), source.dequantize())


def test_the_scale_of_a_block_of_zeros_has_no_say():
    source = wrapped([[5, 3, 1], [0, 0, 0]], torch.tensor([0.3, 0.7]), "int8_row")
    assert torch.equal(db.quantize(source, "int4").dequantize(), source.dequantize())
    assert db.quantize(source, db.Scheme("int4", -1)).scale[1] == 2.0**-126


def test_a_block_with_nan_stays_nan_as_a_whole():
    x = torch.randn(3, 64)
    x[0, 0] = torch.nan
    is_nan = db.quantize(db.quantize(x, "mxfp4"), "fp8_row").dequantize().isnan()
    assert is_nan.sum(1).tolist() == [64, 0, 0]


@pytest.mark.parametrize("axis", [0, 1])
def test_tiles_are_cut_into_rows_or_columns_with_their_own_scales(axis):
    source = sample(db.Scheme("fp4", (8, 8), "e4m3", True), 11, 21)
    q = db.quantize(source, db.Scheme("fp4", 4, "e4m3", True), axis)
    assert_holds(q, source.dequantize())
    assert q.axis == axis and not shares_memory(q, source)
    assert set(raw(q.scale).flatten().tolist()) == set(raw(source.scale).flatten().tolist())


@pytest.mark.parametrize(("source_dims", "target_dims"), [(1, 0), (1, 1), (0, 1), (2, 1)])
def test_cut_tiles_keep_their_batch_unless_another_is_named(source_dims, target_dims):
    source = sample(db.Scheme("fp4", (8, 8), "e4m3", True), 3, 2, 8, 8, batch_dims=source_dims)
    q = db.quantize(source, db.Scheme("fp4", 4, "e4m3", True), batch_dims=target_dims)
    assert q.batch_dims == (target_dims or source_dims)


@pytest.mark.parametrize(
    ("block", "axis", "batch_dims"),
    [(16, -1, 1), (16, 3, 1), ((), -1, 1), (16, 2, 0), (16, 1, 0), (16, -2, 0), ((4, 4), -1, 0)],
)
def test_a_batch_is_inherited_by_blocks_along_the_last_axis(block, axis, batch_dims):
    source = sample("fp8", 3, 2, 5, 16, batch_dims=1)
    assert db.quantize(source, db.Scheme("fp4", block, "e4m3", True), axis).batch_dims == batch_dims


@pytest.mark.parametrize(
    "options", [{"scale_rule": "floor"}, {"scale": 4.0}, {"rounding": "stochastic"}], ids=str
)
def test_options_for_scales_or_rounding_apply_to_the_values(options):
    source = sample(db.Scheme("e4m3", (32, 32), "e8m0"), 5, 64)
    torch.manual_seed(1)
    expected = db.quantize(source.dequantize(), "mxfp8", **options)
    torch.manual_seed(1)
    assert_same_quantized(db.quantize(source, "mxfp8", **options), expected)


@pytest.mark.parametrize(
    ("source_scheme", "axis"),
    [("mxfp4", 0), ("mxfp6", 1), (db.Scheme("uint4", 7, zero_point=True), 1)],
    ids=str,
)
def test_any_axis_of_the_source_is_read(source_scheme, axis):
    source = sample(source_scheme, 5, 35, 3, axis=axis)
    assert_holds(db.quantize(source, source_scheme, axis), source.dequantize())


@pytest.mark.parametrize("shape", [(), (0, 5)])
def test_scalars_and_empty_tensors_are_converted(shape):
    source = db.quantize(torch.full(shape, 3.0), "mxfp8")
    assert_holds(db.quantize(source, "mxfp4"), torch.full(shape, 3.0))
