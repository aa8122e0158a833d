"""The Triton kernels against the native ones, on a card or under Triton's interpreter."""

import re
import warnings
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from helpers import NARROW, SCHEMES, WIDE, assert_same_quantized, assert_same_values, using
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import quantize_calls, repeatably
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

import dtype_bridge as db
from dtype_bridge.graphs.routes.triton import kernel
from dtype_bridge.tensors.kernels import gpu
from dtype_bridge.tensors.kernels.triton_codec import codec_of
from dtype_bridge.tensors.schemes import PRESETS


def check_quantizing(device, examples):
    @settings(max_examples=examples, derandomize=True, database=None, deadline=None)
    @given(quantize_calls(most=20_000), st.sampled_from(WIDE))
    def check(call, dtype):
        x, scheme, options = call
        expected = repeatably(x, scheme, options)
        values = expected.dequantize(dtype)
        with using(gpu):
            q = repeatably(x.to(device), scheme, options)
            assert_same_quantized(q, expected)
            assert_same_values(q.dequantize(dtype), values)

    check()


def check_casts(device):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    codes = torch.arange(256, dtype=torch.uint8)
    for name in NARROW:
        saturations = (True, False)[: 1 + db.info(name).has_nan]
        encoded = [db.encode(x, name, saturate) for saturate in saturations]
        decoded = [db.decode(codes, name, dtype) for dtype in WIDE]
        with using(gpu):
            for saturate, expected in zip(saturations, encoded, strict=True):
                assert_same_values(db.encode(x.to(device), name, saturate), expected)
            for expected in decoded:
                assert_same_values(db.decode(codes.to(device), name, expected.dtype), expected)


def check_whole_blocks(device, schemes=PRESETS):
    """The shapes that the quick paths take, at every magnitude, with values next to each tie."""
    torch.manual_seed(0)
    x = torch.randn(128, 256).bfloat16().float() * torch.linspace(-148, 124, 128).exp2()[:, None]
    x[::3] = (torch.arange(256) - 127.5) / 127.5 * x[::3, :1]
    x[5, 7], x[9, 200], x[11], x[12, :40] = torch.nan, -torch.inf, 0, -0.0
    calls = [(x, {}), (x[40:90].bfloat16(), {}), (x[60:62].repeat(1, 72), {})]
    for scheme in schemes:
        given = [(x, {"scale": 3.1e-30})] * (scheme in ("fp8", "int8_row", "nvfp4"))
        for values, options in calls + given + [(x, {"swizzle": True})] * (scheme[:2] in "mx nv"):
            expected = db.quantize(values, scheme, **options)
            decoded = expected.dequantize()
            with using(gpu), mock.patch.object(gpu, "reference", None):
                q = db.quantize(values.to(device), scheme, **options)
                assert_same_quantized(q, expected)
                assert_same_values(q.dequantize(), decoded)


def run_ptx(text, constraints, arguments, dtype, is_pure, pack, rounding=lambda x: x):
    """Reads the conversions as PTX's manual defines them. The first value takes the high bits."""

    registers = [x.handle.data.reshape(-1, pack)[:, n] for x in arguments for n in range(pack)]
    found = []
    for kind, high, low in re.findall(r"cvt.rn.satfinite.(\w+)x2.f32 \w+, \$(\d), \$(\d)", text):
        narrow = getattr(
            ml_dtypes,
            {
                "e4m3": "float8_e4m3fn",
                "e5m2": "float8_e5m2",
                "e2m3": "float6_e2m3fn",
                "e2m1": "float4_e2m1fn",
            }[kind],
        )
        record = ml_dtypes.finfo(narrow)
        values = [
            rounding(registers[int(n) - 1]).clip(-float(record.max), float(record.max))
            for n in (low, high)
        ]
        codes = [
            np.where(np.isnan(x), 2 ** (record.bits - 1) - 1, x.astype(narrow).view(np.uint8))
            for x in values
        ]
        found += [codes[0] | codes[1] << 4] if record.bits == 4 else codes
    data = np.stack(found, 1).astype(np.uint8).reshape(arguments[0].handle.data.shape)
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def check_conversions():
    """The operands of the cards' own instructions, and the check that guards them."""

    def through_float16(*arguments):
        return run_ptx(*arguments, lambda x: x.astype(np.float16).astype(np.float32))

    with mock.patch.object(gpu, "capability_of", lambda device: 1000):
        with mock.patch.object(tl, "inline_asm_elementwise", run_ptx), using(gpu):
            with warnings.catch_warnings(action="error", category=UserWarning):
                for scheme in "fp8", "e5m2", "mxfp6", "mxfp4":
                    db.quantize(torch.ones(32), scheme)
            assert all(gpu._conversions.values())
        with mock.patch.object(tl, "inline_asm_elementwise", run_ptx):
            check_whole_blocks("cpu", ["fp8_row", "mxfp6", "nvfp4"])
        gpu._conversions.clear()
        wrong = mock.patch.object(tl, "inline_asm_elementwise", through_float16)
        with wrong, using(gpu), pytest.warns(UserWarning, match="done in software"):
            assert db.cast(torch.tensor([1.0625 + 2**-20]), "fp8").item() == 1.125


def check_products(device):
    """The weight-only product against float64, with both kinds of tile and with experts."""
    torch.manual_seed(0)
    taken = [s for s in SCHEMES if db.info(s.element).bits != 3 and s.block not in ((24,), (3, 5))]
    for scheme, rows in zip(taken, [1, 70, 3] * len(taken), strict=False):
        x = torch.randn(rows, 300, device=device).half()
        values = torch.randn(3, 70, 300, device=device) * torch.rand(3, 70, 1, device=device)
        w = db.quantize(values, scheme, swizzle=scheme.name == "mxfp4", batch_dims=1)
        exact, bias = w.dequantize(torch.float64), torch.randn(70, device=device).half()
        offsets = torch.tensor([rows // 3, rows // 3, rows], device=device)
        options = {"route": "triton", "out_dtype": torch.float32}
        with warnings.catch_warnings(action="ignore", category=db.EmulationWarning):
            results = (
                db.linear(x, w[1], bias, **options),
                db.grouped_linear(x, w, offsets, **options),
            )
        first, last = x.double().split([rows // 3, rows - rows // 3])
        expected = (
            x.double() @ exact[1].mT + bias,
            torch.cat([first @ exact[0].mT, last @ exact[2].mT]),
        )
        torch.testing.assert_close([y.double() for y in results], expected, atol=0.03, rtol=0)


def check_pairs_in_bfloat16():
    """The interpreter has no bfloat16 arithmetic, so ml_dtypes supplies the two operations."""

    def handle(x):
        return TensorHandle(np.asarray(x, ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)

    def operation(function):
        return lambda self, *pair: handle(
            function(*[x.data.view(ml_dtypes.bfloat16) for x in pair])
        )

    methods = {"create_fmul": operation(np.multiply), "create_fsub": operation(np.subtract)}
    methods["get_bf16"] = lambda self, value: handle([value])
    for name in "fp4", "int4", "e4m3":
        bits = db.info(name).bits
        codes = torch.arange(2**bits, dtype=torch.int32)
        out = torch.empty(len(codes), 2, dtype=torch.int16)
        recipe = SimpleNamespace(element=codec_of(db.info(name)))
        with mock.patch.multiple(InterpreterBuilder, create=True, **methods):
            _decode_pairs[(1,)](codes | codes.flip(0) << 16, out, len(codes), recipe)
        expected = db.decode(torch.stack([codes, codes.flip(0)], 1).byte(), name, torch.bfloat16)
        assert_same_values(out.view(torch.bfloat16), expected)


@triton.jit
def _decode_pairs(pairs, out, count: tl.constexpr, r: tl.constexpr):
    values = kernel._from_pairs(tl.load(pairs + tl.arange(0, count)).to(tl.uint32), tl.bfloat16, r)
    tl.store(
        out + tl.arange(0, 2 * count), tl.reshape(values.to(tl.int16, bitcast=True), [2 * count])
    )
