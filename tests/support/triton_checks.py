"""The Triton kernels against the native ones, on a card or under Triton's interpreter."""

import torch
from helpers import NARROW, WIDE, assert_same_quantized, assert_same_values, using
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import quantize_calls, repeatably

import dtype_bridge as db
from dtype_bridge.tensors.kernels import gpu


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
