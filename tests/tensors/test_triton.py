"""The Triton kernels against the native ones: interpreted, compiled, and on a GPU."""

import re
import subprocess
import warnings
from unittest import mock

import dry_run
import pytest
import torch
from helpers import NARROW, NVDISASM, SCHEMES, WIDE, assert_same_quantized, assert_same_values
from hypothesis import given
from hypothesis import strategies as st
from strategies import quantize_calls, repeatably

import dtype_bridge as db
from dtype_bridge.tensors.kernels import gpu
from dtype_bridge.tensors.kernels.triton_launch import Launch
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


@pytest.mark.slow
@pytest.mark.parametrize("name", NARROW)
def test_every_bfloat16_and_every_code_is_cast_as_natively(triton_device, name):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    codes = torch.arange(256, dtype=torch.uint8)

    def casts(device):
        saturations = [True, False] if db.info(name).has_nan else [True]
        encoded = [db.encode(x.to(device), name, saturate) for saturate in saturations]
        return encoded + [db.decode(codes.to(device), name, dtype) for dtype in WIDE]

    with dry_run.triton_on(triton_device):
        results = casts(triton_device)
    for actual, expected in zip(results, casts("cpu"), strict=True):
        assert_same_values(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [800, 1000], ids=["in software", "by instruction"])
@pytest.mark.parametrize("scheme", PRESETS)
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


def test_an_instruction_that_rounds_differently_is_not_used():
    def through_float16(launch):
        values, *rest = launch.arguments
        if rest[-1].convert:
            launch = launch._replace(arguments=(values.half().float(), *rest))
        dry_run.triton_interpreter.interpret(launch)

    with dry_run.triton_on("cpu", 900), mock.patch.object(Launch, "run", through_float16):
        gpu._conversions.clear()
        with pytest.warns(UserWarning, match="done in software"):
            assert db.cast(torch.tensor([1.0625 + 2**-20]), "fp8").item() == 1.125
        gpu._conversions.clear()


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", PRESETS)
def test_nothing_waits_for_the_gpu(scheme):
    x = torch.randn(256, 256, device="cuda")
    db.quantize(x, scheme)  # The first use of a conversion instruction checks it, which waits.
    torch.cuda.set_sync_debug_mode("error")
    try:
        back = db.quantize(x, scheme).dequantize()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(back.cpu(), db.quantize(x.cpu(), scheme).dequantize())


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


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("gpu_name", ["a100", "h100"])
@pytest.mark.parametrize(
    ("scheme", "columns"), [("fp8_row", 147), ("int8_row", 27), ("fp8_row", 4099)]
)
def test_rows_that_do_not_fill_a_tile_spill_no_registers(gpu_name, scheme, columns, tmp_path):
    with dry_run.on(gpu_name) as launches:
        db.quantize(torch.ones(64, columns, dtype=torch.bfloat16), scheme)
    assert launches.triton
    for kernel in launches.triton:
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        listing = subprocess.check_output([NVDISASM, "-c", tmp_path / "kernel.cubin"], text=True)
        assert not re.search(r"\bSTL\b", listing)
