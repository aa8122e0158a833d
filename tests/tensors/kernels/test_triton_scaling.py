"""The kernels' arithmetic, interpreted, on values at the ends of float32."""

import math
import warnings
from unittest import mock

import dry_run
import kernel_probes
import pytest
import torch
from helpers import assert_same_quantized, assert_same_values
from kernel_jobs import (
    assert_quantizes_as_reference,
    buffers_for,
    extreme,
    interpret,
    interpreted,
    job_for,
    varied,
)

import dtype_bridge as db
from dtype_bridge.tensors.kernels import (
    gpu,
)
from dtype_bridge.tensors.kernels.job import Job


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "capability"),
    [
        *[(name, 800) for name in ("fp8", "int8_row", "uint8", "int4_group", "mxfp8", "nvfp4")],
        *[
            (name, 1000)
            for name in ("fp8_row", "fp8_block", "fp8_group", "mxfp6", "mxfp4", "nvfp4")
        ],
    ],
)
def test_the_quick_paths_at_every_magnitude_and_next_to_each_tie(triton_device, scheme, capability):
    x = torch.randn(128, 256).bfloat16().float() * torch.linspace(-148, 124, 128).exp2()[:, None]
    x[::3] = (torch.arange(256) - 127.5) / 127.5 * x[::3, :1]
    x[5, 7], x[9, 200], x[11], x[12, :40] = torch.nan, -torch.inf, 0, -0.0
    calls = [(x, {}), (x[40:90].bfloat16(), {}), (x[60:62].repeat(1, 72), {})]
    if scheme in ("fp8", "int8_row", "nvfp4"):
        calls.append((x, {"scale": 3.1e-30}))
    if scheme.startswith(("mx", "nv")):
        calls.append((x, {"swizzle": True}))
    for values, options in calls:
        expected = db.quantize(values, scheme, **options)
        with dry_run.triton_on(triton_device, capability), warnings.catch_warnings(action="error"):
            db.quantize(values[:1].to(triton_device), scheme)  # This checks the instruction.
            with mock.patch.object(gpu, "reference", None):
                q = db.quantize(values.to(triton_device), scheme, **options)
                decoded = q.dequantize()
        assert_same_quantized(q, expected)
        assert_same_values(decoded, expected.dequantize())


def quotients(x, scale, may_overflow):
    result = torch.empty_like(x)
    interpret(kernel_probes.divide_many, x, scale, result, may_overflow, *x.shape)
    return result


@pytest.mark.slow
@pytest.mark.parametrize("may_overflow", [False, True])
def test_many_values_over_one_scale_are_rounded_as_true_quotients(may_overflow):
    exponents = torch.linspace(-149, 127, 512, dtype=torch.float64)[:, None]
    scale = exponents.exp2().float()
    sizes = torch.randn(512, 64).sign() * (torch.rand(512, 64) * 34 - 18).exp2()
    x = (sizes * scale).nan_to_num()
    x[:, 0], x[:, 1] = 0.0, -0.0
    assert_same_values(quotients(x, scale, may_overflow), x / scale)


@pytest.mark.slow
def test_a_quotient_that_may_overflow_stops_at_2_to_the_20():
    x = torch.tensor([[3e38, -math.inf, math.nan, 3e7]] * 2)
    expected = torch.tensor([[2.0**20, -(2.0**20), math.nan, 2.0**20]] * 2)
    assert_same_values(quotients(x, torch.tensor([[1e-40], [3.0]]), True), expected)


def of_rows(element, width, *scale_and_rule, **fields):
    return job_for(element, (1, 290, 24), (1, width), *scale_and_rule, **fields)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "options"),
    [
        (of_rows("e4m3", 8), {}),
        (of_rows("int8", 8), {}),
        (of_rows("int4", 8), {"affine": True}),
        (of_rows("uint8", 8, rule="up"), {"affine": True}),
        (of_rows("int3", 16, rule="up"), {"affine": True}),
        (of_rows("e4m3", 8, rule="given"), {}),
        (of_rows("uint7", 16, rule="given"), {"affine": True}),
        (of_rows("e5m2", 8, "e8m0"), {}),
        (of_rows("int2", 8, "e8m0"), {}),
        (of_rows("e5m2", 8, "e8m0", "floor"), {}),
        (of_rows("int2", 8, "e8m0", "floor"), {}),
        (of_rows("e2m1", 8, "e8m0", "even"), {}),
        (of_rows("e2m3", 8, "e8m0", "even"), {}),
        (of_rows("e2m1", 8, "e8m0", "search"), {}),
        (of_rows("e4m3", 4, "e8m0", "search"), {}),
        (of_rows("e2m1", 8, "e4m3"), {}),
        (of_rows("e2m1", 8, "e4m3", "up"), {"global_scale": 0.3}),
        (of_rows("e2m1", 8, "e4m3", "search"), {"global_scale": 1e-41}),
        (of_rows("int5", 8, "e5m2", "search", find_global=True), {}),
        (of_rows("e2m1", 8, "e4m3", "search", find_global=True), {}),
        (of_rows("e4m3", 8, rule="none"), {}),
    ],
    ids=lambda job: f"{job.element}-{job.scale}-{job.rule}" if isinstance(job, Job) else "",
)
def test_each_rule_at_every_exponent_and_on_special_values(job, options):
    assert_quantizes_as_reference(interpreted(), buffers_for(extreme(24), job, **options), job)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("element", "rule"), [("e2m1", "search"), ("int4", "search"), ("e2m1", "up")]
)
def test_scales_that_are_searched_for_or_exact_on_ordinary_values(element, rule):
    job = job_for(element, (1, 256, 32), (1, 4), "e4m3", rule)
    x = varied(job.shape)
    x[0, :32] = x[0, :32].clamp(-1, 1) * 6  # Many of these blocks want a scale of just 1.
    assert_quantizes_as_reference(interpreted(), buffers_for(x, job, global_scale=0.25), job)


@pytest.mark.slow
@pytest.mark.parametrize(("value", "expected"), [(0.0, 1), (2.0**-149, 2.0**-149), (-5376.0, 2)])
def test_the_global_scale_is_positive(value, expected):
    job = job_for("fp4", (1, 1, 16), (1, 16), "e4m3", find_global=True)
    buffers = buffers_for(torch.full(job.shape, value), job)
    assert_quantizes_as_reference(interpreted(), buffers, job)
    assert buffers.global_scale == expected


@pytest.mark.slow
@pytest.mark.parametrize("element", ["e2m1", "e3m2", "e4m3"])
def test_a_gpus_instruction_packs_ragged_rows_as_software_does(element):
    job = job_for(element, (1, 290, 21), (1, 16), "e8m0")
    assert_quantizes_as_reference(interpreted(1000), buffers_for(extreme(21), job), job)
