"""The decoders in PTX, on every code, against ml_dtypes."""

import itertools

import ml_dtypes
import numpy
import pytest
import torch
import triton_probes
from cases import exact, meta
from triton_route import interpret, launch_of, on_device

import dtype_bridge as db
from dtype_bridge._compat.triton import can_convert_fp4_to_bfloat16
from dtype_bridge.graphs.routes.triton import ptx

BF16 = torch.bfloat16
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")]
# Every byte lies at each of the four places of a word, among neighbours that differ from it.
BYTES = ((torch.arange(256)[:, None] + 37 * torch.arange(32)) % 256).to(torch.uint8)


def values_of(codes, dtype):
    return torch.from_numpy(codes.numpy().view(dtype).astype(numpy.float64))


def nibbles_of(codes):
    return torch.stack([codes & 15, codes >> 4], -1).flatten(1)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_every_int4_code_has_its_value():
    y = torch.zeros(256, 64, dtype=BF16)
    interpret(triton_probes.decode_int4, (1,), BYTES, y, 256, 32)
    assert_equal(y.double(), values_of(nibbles_of(BYTES), ml_dtypes.int4))


def test_every_e4m3_code_has_its_value_and_nan_stays():
    y = torch.zeros(256, 32, dtype=BF16)
    interpret(triton_probes.decode_e4m3, (1,), BYTES, y, 256, 32)
    assert_equal(y.double(), values_of(BYTES, ml_dtypes.float8_e4m3fn))


@pytest.mark.parametrize("has_conversions", [False, True])
@pytest.mark.parametrize("is_e8m0", [False, True])
def test_fp4_codes_take_the_scale_of_their_block(is_e8m0, has_conversions):
    blocks = 2 if is_e8m0 else 4
    scales = BYTES.flip(0)[:, :blocks].contiguous()
    y = torch.zeros(256, 64, dtype=BF16)
    constants = 256, 32, blocks, is_e8m0, has_conversions
    interpret(triton_probes.decode_fp4, (1,), BYTES, scales, y, *constants)
    factors = values_of(scales, ml_dtypes.float8_e8m0fnu if is_e8m0 else ml_dtypes.float8_e4m3fn)
    values = values_of(nibbles_of(BYTES), ml_dtypes.float4_e2m1fn)
    expected = values * factors.repeat_interleave(64 // blocks, 1)
    gain = 1 if is_e8m0 or has_conversions else ptx.NVFP4_GAIN.value
    assert_equal(y.double() * gain, expected.bfloat16().double())


@pytest.mark.compiles
def test_each_decoder_assembles():
    codes, y = meta(torch.uint8, 16, 32), meta(BF16, 16, 64)
    launches = [
        (800, launch_of(triton_probes.decode_int4, (1,), codes, y, 16, 32)),
        (800, launch_of(triton_probes.decode_e4m3, (1,), codes, y, 16, 32)),
    ]
    conversions = [(800, False), (1000, can_convert_fp4_to_bfloat16())]
    for (capability, converts), is_e8m0 in itertools.product(conversions, (False, True)):
        arguments = codes, codes, y, 16, 32, 2, is_e8m0, converts
        launches.append((capability, launch_of(triton_probes.decode_fp4, (1,), *arguments)))
    for capability, launch in launches:
        assert launch.compile_for(capability).asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.parametrize("gpu", ["a100", "b200"])
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_every_fp4_code_has_its_value_under_every_scale(triton_device, scheme, gpu):
    """Each row of x picks one place of a word, in a weight whose rows have all codes and scales."""
    codes = (torch.arange(16).repeat(256)[:, None] + torch.arange(64)).remainder(16).to(torch.uint8)
    scales = torch.arange(256, dtype=torch.uint8).repeat_interleave(16)[:, None]
    is_nvfp4 = scheme == "nvfp4"
    scales = scales.expand(-1, 4 if is_nvfp4 else 2).contiguous()
    w = db.QuantizedTensor(
        db.pack(codes, 4), scales, scheme, global_scale=1.0 if is_nvfp4 else None
    )
    x = torch.eye(64, dtype=BF16)[40:48]
    expected = exact(w)[:, 40:48].mT
    is_in_range = ~exact(w).bfloat16().isinf().any(1)
    with on_device(triton_device, gpu):
        y = db.linear(
            x.to(triton_device), w.to(triton_device), out_dtype=torch.float32, route="triton"
        )
    torch.testing.assert_close(
        y.cpu().double()[:, is_in_range], expected[:, is_in_range], rtol=0, atol=0, equal_nan=True
    )
