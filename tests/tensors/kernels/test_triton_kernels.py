"""The Triton kernels against the native ones: interpreted, compiled, and on a GPU."""

import math
import re

import dry_run
import pytest
import torch
from helpers import SCHEMES, WIDE, assert_same_quantized, assert_same_values
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_jobs import (
    assert_dequantizes_as_reference,
    assert_quantizes_as_reference,
    buffers_for,
    extreme,
    interpreted,
    job_for,
    varied,
)
from strategies import quantize_calls, repeatably

import dtype_bridge as db
from dtype_bridge.tensors.kernels.job import Buffers
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 2)
@given(quantize_calls(most=20_000), st.sampled_from(WIDE))
def test_quantizing_equals_the_native_kernels(triton_device, call, dtype):
    x, scheme, options = call
    expected = repeatably(x, scheme, options)
    with dry_run.triton_on(triton_device):
        q = repeatably(x.to(triton_device), scheme, options)
        values = q.dequantize(dtype)
    assert_same_quantized(q, expected)
    assert_same_values(values, expected.dequantize(dtype))


def every_kind_of_job(gpu_name):
    """Every preset and the rarer paths on one GPU, and what differs on the others."""
    x = torch.ones(128, 256, dtype=torch.bfloat16)
    db.quantize(x, "nvfp4", swizzle=True).dequantize()
    db.quantize(x, "fp8_row")
    db.cast(x.float(), "e5m2"), db.cast(x.float(), "fp4"), db.encode(x, "e2m3")
    if gpu_name != "h100":
        return
    for scheme in [*PRESETS, *SCHEMES[-6:-1]]:
        db.quantize(x, scheme).dequantize()
    db.quantize(x.view(1, -1), "fp8_row"), db.quantize(x.double(), "uint8")
    db.quantize(x[:, :40].half(), "mxfp4", scale_rule="search")
    db.quantize(x, "mxfp8", rounding="stochastic"), db.quantize(x, "fp8", scale=0.5)
    db.cast(db.cast(x.float(), "fp8"), "fp32")


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("gpu_name", ["a100", "h100", "b200", "rtx5090"])
def test_the_kernels_compile_and_keep_every_bit(gpu_name):
    with dry_run.on(gpu_name) as launches:
        every_kind_of_job(gpu_name)
    assert {kernel.name for kernel in launches.triton} == {"measure", "quantize", "dequantize"}
    listings = {kernel.asm["ptx"] for kernel in launches.triton}
    assert any("cvt.rn.satfinite" in ptx for ptx in listings) == (gpu_name != "a100")
    for ptx in listings:
        assert not re.findall(r"\S+\.ftz\S*|div\.(?:full|approx)\S*", ptx)


BF16, F16, F64 = torch.bfloat16, torch.float16, torch.float64
AFFINE = {"affine": True}
# A job, the dtype of its values, and what else its buffers hold. Most take several programs.
CASES = {
    "cast": (job_for("e4m3", (1, 1, 20003)), BF16, {}),
    "cast in rows": (job_for("e2m3", (1, 37, 75)), F16, {"seed": 2**40 + 1}),
    "cast to bytes": (job_for("fp4", (1, 1, 700), bits=8), F64, {}),
    "flat": (job_for("e4m3", (3, 37, 160), (1, 32), "e8m0"), BF16, {}),
    "flat packs": (job_for("int3", (3, 37, 40), (1, 8)), F16, {"seed": 5}),
    "runs of 16": (job_for("fp4", (3, 37, 112), (1, 16), "e4m3", find_global=True), BF16, {}),
    "runs of 32": (job_for("e2m3", (3, 37, 160), (1, 32), "e8m0"), F16, {}),
    "four runs": (job_for("int8", (3, 11, 384), (1, 128)), BF16, AFFINE),
    "one program": (job_for("fp4", (1, 3, 20), (1, 16), "e4m3", find_global=True), F64, {}),
    "two measurers": (job_for("fp4", (1, 37, 480), (1, 16), "e4m3", find_global=True), BF16, {}),
    "one column": (job_for("int8", (3, 5, 1), (1, 1)), F16, {}),
    "ragged": (job_for("fp4", (3, 37, 81), (1, 16), "e4m3"), BF16, {}),
    "ragged packs": (job_for("uint5", (3, 11, 75), (1, 24)), F16, AFFINE),
    "ragged nibbles": (job_for("uint4", (3, 11, 77), (1, 6)), BF16, AFFINE | {"seed": 5}),
    "whole vectors": (job_for("e2m3", (3, 37, 112), (1, 48), "e8m0"), BF16, {}),
    "whole vectors of bytes": (job_for("e5m2", (3, 37, 80), (1, 32), "e8m0"), F16, {}),
    "odd tiles": (job_for("e4m3fnuz", (3, 22, 36), (3, 5)), F64, {}),
    "exact tiles": (job_for("int4", (5, 21, 70), (7, 10)), BF16, {}),
    "tall tiles": (job_for("e4m3", (3, 5, 300), (128, 128), "e8m0"), BF16, {}),
    "long rows": (job_for("uint8", (1, 3, 17000), (1, 17000)), BF16, AFFINE),
    "long blocks": (job_for("fp4", (2, 9, 4100), (3, 4100), "e8m0"), F16, {}),
    "given": (job_for("int4", (3, 11, 77), (2, 6), rule="given"), BF16, AFFINE),
    "given long": (job_for("e4m3", (1, 3, 24600), (2, 24576), rule="given"), F16, {}),
    "given e8m0": (job_for("e5m2", (3, 11, 77), (1, 32), "e8m0", "given"), BF16, {}),
    "given levels": (
        job_for("fp4", (3, 11, 80), (1, 16), "e4m3", "given"),
        F64,
        {"global_scale": 0.7},
    ),
    "given global": (job_for("fp4", (3, 11, 77), (1, 16), "e4m3"), BF16, {"global_scale": 0.03}),
    "swizzled flat": (job_for("fp4", (1, 261, 80), (1, 16), "e4m3", swizzled=True), BF16, {}),
    "swizzled bands": (job_for("e4m3", (3, 128, 48), (1, 8), "e8m0", swizzled=True), F16, {}),
    "swizzled batch": (job_for("e4m3", (3, 129, 37), (1, 4), "e8m0", swizzled=True), BF16, {}),
    "swizzled ragged bands": (
        job_for("e4m3", (3, 128, 25), (1, 3), "e8m0", swizzled=True),
        BF16,
        {},
    ),
    "swizzled whole tiles": (
        job_for("e4m3", (3, 131, 24), (1, 3), "e8m0", swizzled=True),
        BF16,
        {},
    ),
    "swizzled one spare": (job_for("e4m3", (3, 255, 21), (1, 3), "e8m0", swizzled=True), BF16, {}),
    "swizzled last value": (job_for("e4m3", (2, 5, 33), (1, 8), "e8m0", swizzled=True), BF16, {}),
    "swizzled given": (
        job_for("e4m3", (3, 5, 37), (1, 4), "e8m0", "given", swizzled=True),
        F16,
        {},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_way_through_a_tensor_equals_the_reference(case):
    job, dtype, options = CASES[case]
    buffers = buffers_for(varied(job.shape, dtype), job, **options)
    assert_quantizes_as_reference(interpreted(), buffers, job)
    assert_dequantizes_as_reference(interpreted(), buffers, job)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "options"),
    [
        (job_for("e4m3", (1, 290, 24), (1, 8)), {}),
        (job_for("int6", (1, 290, 24), (1, 8)), AFFINE),
        (job_for("int4", (1, 290, 24), (1, 8)), AFFINE),
        (job_for("e2m3", (1, 290, 24), (1, 8), "e8m0"), {}),
        (job_for("int2", (1, 290, 24), (1, 8), "e8m0"), {}),
        (job_for("e2m1", (1, 290, 24), (1, 8), "e4m3"), {"global_scale": math.nan}),
        (job_for("e2m1", (1, 290, 24), (1, 8), "e4m3"), {"global_scale": 1e-41}),
        (job_for("e2m1", (1, 290, 24), (1, 8), "e4m3", find_global=True), {}),
        (job_for("e5m2", (1, 290, 24), (1, 8), rule="given"), {}),
    ],
)
def test_special_values_and_scales_give_the_references_codes(job, options):
    assert_quantizes_as_reference(interpreted(), buffers_for(extreme(24), job, **options), job)


@pytest.mark.slow
@pytest.mark.parametrize(("element", "dtype"), [("e5m2", F16), ("e4m3", BF16), ("int8", F64)])
def test_every_code_under_huge_and_special_scales_decodes_as_in_the_reference(element, dtype):
    scales = torch.tensor([1e-44, 3.0, 500.0, 3e38, math.inf, math.nan, -7.0])
    job = job_for(element, (1, 7, 256), (1, 256), rule="given")
    codes = torch.arange(256, dtype=torch.uint8).repeat(7)
    buffers = Buffers(torch.empty(job.shape, dtype=dtype), codes, scales)
    assert_dequantizes_as_reference(interpreted(), buffers, job)
