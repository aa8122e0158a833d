"""The Triton kernels against the native ones: interpreted, compiled, and on a GPU."""

import re

import dry_run
import pytest
import torch
from helpers import SCHEMES, WIDE, assert_same_quantized, assert_same_values
from hypothesis import given
from hypothesis import strategies as st
from strategies import quantize_calls, repeatably

import dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.slow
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
    x = torch.ones(256, 512, dtype=torch.bfloat16)
    db.quantize(x, "nvfp4", swizzle=True).dequantize()
    db.quantize(x, "fp8_row")
    db.cast(x.float(), "e5m2"), db.cast(x.float(), "fp4"), db.encode(x, "e2m3")
    if gpu_name != "h100":
        return
    for scheme in [*PRESETS, *SCHEMES[-6:-1]]:
        db.quantize(x, scheme).dequantize()
    db.quantize(x.view(4, -1), "fp8_row"), db.quantize(x.double(), "uint8")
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
