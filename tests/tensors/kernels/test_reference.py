"""The kernels in torch operations, against the rules of docs/schemes.md in a plain loop."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import assert_same_values
from kernel_jobs import (
    assert_dequantizes_as_reference,
    assert_quantizes_as_reference,
    buffers_for,
    extreme,
    job_for,
    varied,
)

import dtype_bridge as db
from dtype_bridge.tensors.kernels import (
    cpu,
    reference,
)
from dtype_bridge.tensors.kernels.job import Buffers

F32 = np.float32
LARGEST, SMALLEST = float(np.finfo(F32).max), 2.0**-149


def limits(name):
    return (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(getattr(ml_dtypes, name, name))


def nearest(x, name):
    inside = np.clip(x, F32(limits(name).min), F32(limits(name).max))
    return np.rint(inside) if "int" in name else inside.astype(getattr(ml_dtypes, name)).astype(F32)


def positive_values(name):
    values = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name)).astype(F32)
    return np.unique(values[np.isfinite(values) & (values > 0)])


def elements_under(block, scale, outer, job):
    scaled = block / scale if job.scale == "float32" else block * (F32(1) / outer / scale)
    return nearest(scaled, job.element)


def scale_of(block, outer, job):
    amax, top = np.abs(block).max(), F32(limits(job.element).max)
    if job.scale == "float32":
        return amax / top
    if job.rule in ("floor", "even"):
        fraction, exponent = math.frexp(amax)
        precision = 2 ** (limits(job.element).nmant + 1)
        exponent += job.rule == "even" and fraction * precision + 0.5 >= precision
        return F32(2.0 ** (exponent - math.frexp(top)[1]))
    choices, wanted = positive_values(job.scale), amax / top / outer
    is_e8m0 = job.scale == "float8_e8m0fnu"
    if not is_e8m0 and job.rule != "up":
        wanted = nearest(wanted, job.scale)
    usual = min(np.searchsorted(choices, wanted), len(choices) - 1)
    best = choices[usual]
    if job.rule == "search":

        def error(scale):
            restored = elements_under(block, scale, outer, job) * scale * outer
            return np.square((restored - block).astype(np.float64)).sum()

        for scale in (
            choices[usual - 1 : usual] if is_e8m0 else choices[max(usual - 2, 0) : usual + 7]
        ):
            if error(scale) < error(best) * (1 - 2.0**-16):
                best = scale
    return best


def round_trip(values, job, **options):
    """Returns the buffers after quantizing, with the values that their codes then give."""
    buffers = buffers_for(values.view(job.shape).clone(), job, **options)
    reference.quantize(buffers, job)
    reference.dequantize(buffers, job)
    return buffers


@pytest.mark.parametrize(
    "job",
    [
        job_for("e4m3", (3, 7, 23), (3, 5)),
        job_for("int4", (2, 5, 7), (9, 99)),
        job_for("e2m3", (2, 5, 70), (1, 32), "e8m0"),
        job_for("e5m2", (1, 9, 70), (1, 4), "e8m0", "floor"),
        job_for("e2m1", (1, 9, 70), (1, 4), "e8m0", "even"),
        job_for("e4m3", (1, 19, 70), (1, 4), "e8m0", "even"),
        job_for("e2m1", (1, 9, 70), (2, 8), "e8m0", "search"),
        job_for("e4m3", (1, 19, 70), (1, 4), "e8m0", "search"),
        job_for("e2m1", (3, 5, 41), (1, 16), "e4m3", find_global=True),
        job_for("e2m1", (1, 9, 70), (1, 8), "e4m3", "up", find_global=True),
        job_for("int4", (1, 9, 70), (1, 8), "e5m2"),
        job_for("e2m1", (1, 19, 70), (1, 4), "e4m3", "search", find_global=True),
    ],
    ids=lambda job: f"{job.element}-{job.scale}-{job.rule}",
)
def test_each_block_follows_its_rule(job):
    x = varied(job.shape)
    result = round_trip(x, job)
    x, outer = x.numpy(), F32(1)
    if job.find_global:
        outer = np.abs(x).max() / F32(6 * 448)
        assert result.global_scale.item() == outer
    scales, expected = [], np.empty_like(x)
    for entry in range(job.batch):
        for top in range(0, job.rows, job.block_rows):
            for left in range(0, job.columns, job.block_columns):
                place = np.s_[entry, top : top + job.block_rows, left : left + job.block_columns]
                scales.append(scale_of(x[place], outer, job))
                expected[place] = (
                    elements_under(x[place], scales[-1], outer, job) * scales[-1] * outer
                )
    found = result.scale if job.scale == "float32" else db.decode(result.scale, job.scale)
    assert found.tolist() == scales
    assert result.values.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("job", "options"),
    [
        (job_for("e4m3", (1, 290, 20), (1, 8)), {}),
        (job_for("int4", (1, 290, 20), (1, 8)), {"affine": True}),
        (job_for("uint8", (1, 290, 20), (1, 8), rule="up"), {"affine": True, "seed": 3}),
        (job_for("e5m2", (1, 290, 20), (1, 8), "e8m0", "floor"), {}),
        (job_for("e2m1", (1, 290, 20), (1, 8), "e8m0", "even"), {}),
        (job_for("e2m1", (1, 290, 20), (1, 8), "e8m0", "search"), {}),
        (job_for("e2m1", (1, 290, 20), (1, 8), "e4m3", "search"), {"global_scale": 1e-41}),
        (job_for("e2m1", (1, 290, 20), (1, 8), "e4m3", "search", find_global=True), {}),
        (job_for("e2m1", (1, 290, 20), (1, 8), "e4m3", "up"), {"global_scale": 0.3, "seed": 3}),
        (
            job_for("e2m1", (2, 145, 20), (1, 4), "e4m3", "given", swizzled=True),
            {"global_scale": 3.0},
        ),
        (job_for("e2m1", (2, 145, 20), (1, 4), "e8m0", swizzled=True), {}),
        (job_for("e5m2", (1, 290, 20), saturate=False), {}),
        (job_for("e2m3", (1, 290, 20)), {"seed": 3}),
    ],
)
def test_the_ends_of_float32_come_out_as_in_the_native_kernels(job, options):
    buffers = buffers_for(extreme(20).view(job.shape), job, **options)
    assert_quantizes_as_reference(cpu, buffers, job)
    assert_dequantizes_as_reference(cpu, buffers, job)


def test_blocks_are_padded_with_zeros_and_never_exceed_the_matrix():
    x = torch.arange(1, 16).view(1, 3, 5)
    blocks = reference.in_blocks(x, job_for("int8", (1, 3, 5), (2, 3)))
    assert blocks.shape == (1, 2, 2, 2, 3)
    assert blocks[0, 1, :, 1].tolist() == [[14, 15, 0], [0, 0, 0]]
    assert reference.in_blocks(x, job_for("int8", (1, 3, 5), (9, 9))).shape == (1, 1, 3, 1, 5)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1.0, -5376.0], 2),
        ([math.nan, -math.inf, 1.0 / 8 * 2.625], 2.0**-13),
        ([0.0, math.inf], 1),
        ([SMALLEST], SMALLEST),
    ],
)
def test_the_global_scale_is_that_of_the_largest_finite_value(values, expected):
    job = job_for("fp4", (1, 1, 2), (1, 16), "e4m3")
    assert reference.find_global_scale(torch.tensor(values), job) == expected


@pytest.mark.parametrize(
    ("name", "rule", "spare"),
    [("uint8", "up", 1), ("int2", "up", 1), ("uint1", "up", 0), ("uint8", "nearest", 0)],
)
def test_rounding_up_spares_a_step_if_there_is_another(name, rule, spare):
    assert reference.spare_steps(db.info(name), rule) == spare


@pytest.mark.parametrize(
    ("name", "affine", "rule", "low", "high", "scale", "zero_point"),
    [
        ("uint4", True, "nearest", -10, 20, 2, 5),
        ("int4", True, "nearest", -10, 20, 2, 13),  # The code of -3.
        ("uint4", True, "up", -8.5, 19.5, 2, 5),
        ("uint4", True, "up", -9.5, 18.5, 2, 5),
        ("uint4", True, "nearest", 0, 0, 1, 0),
        ("uint4", True, "nearest", 0, SMALLEST, SMALLEST, 0),
        ("uint2", True, "nearest", -1.5 * 2.0**127, 1.5 * 2.0**127, 2.0**127, 2),
        ("int4", False, "nearest", -21, 3, 3, 8),
        ("int4", False, "up", -3, 21, 3, 8),
    ],
)
def test_float32_scales_and_zero_points(name, affine, rule, low, high, scale, zero_point):
    ends = torch.tensor([low, high], dtype=torch.float32)
    found = reference.wide_scale(*ends, db.info(name), affine, rule)
    assert (found[0].item(), found[1].item()) == (scale, zero_point)


def test_an_affine_range_includes_zero():
    x = torch.tensor([[6.0, 30.0], [-30.0, -6.0], [-10.0, 20.0]])
    result = round_trip(x, job_for("uint4", (1, 3, 2), (1, 2)), affine=True)
    assert (result.scale.tolist(), result.zero_point.tolist()) == ([2, 2, 2], [0, 15, 5])
    assert result.data.tolist() == [0xF3, 0xC0, 0xF0]
    assert torch.equal(result.values[0], x)


@pytest.mark.parametrize(("scale", "of_zeros"), [("float32", 1), ("e8m0", 0), ("e4m3", 8)])
def test_nan_and_infinity_spoil_their_own_blocks_and_zeros_stay(scale, of_zeros):
    x = torch.tensor([[1, math.nan], [-math.inf, 1], [0, 0], [448, -224]])
    result = round_trip(x, job_for("e4m3", (1, 4, 2), (1, 2), scale))
    assert result.data.tolist() == [0, 0, 0, 0, 0, 0, 0x7E, 0xF6]
    assert result.scale[2] == of_zeros
    x[:2] = math.nan
    assert_same_values(result.values[0], x)


def test_only_finite_codes_and_scales_are_kept_within_the_output_dtype():
    codes = torch.tensor([57344, -57344, math.inf, 1, -1, 0]).to(torch.float8_e5m2)
    values = torch.empty(6, dtype=torch.float16)
    job = job_for("e5m2", (1, 2, 3), (1, 3), rule="given")
    reference.dequantize(Buffers(values, codes, torch.tensor([4, math.inf])), job)
    expected = [65504, -65504, math.inf, math.inf, -math.inf, math.nan]
    assert_same_values(values, torch.tensor(expected, dtype=torch.float16))


def test_a_scaled_element_saturates_whatever_the_job_says():
    job = job_for("e5m2", (1, 1, 2), (1, 2), rule="given", saturate=False)
    buffers = buffers_for(torch.tensor([1e30, -math.inf]), job)
    reference.quantize(buffers, job)
    assert buffers.data.tolist() == [0x7B, 0xFB]


def test_repacking_goes_both_ways():
    codes = torch.tensor([[1, 2, 3, 4, 5, 6]], dtype=torch.uint8)
    data, back = torch.zeros(1, 3, dtype=torch.uint8), torch.zeros_like(codes)
    reference.repack(codes, data, 4, unpack=False)
    reference.repack(back, data, 4, unpack=True)
    assert (data.tolist(), back.tolist()) == ([[0x21, 0x43, 0x65]], [[1, 2, 3, 4, 5, 6]])
