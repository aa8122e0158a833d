"""The kernels' arithmetic, interpreted, on values at the ends of float32."""

import warnings
from unittest import mock

import dry_run
import pytest
import torch
from helpers import assert_same_quantized, assert_same_values

import dtype_bridge as db
from dtype_bridge.tensors.kernels import gpu
from dtype_bridge.tensors.schemes import PRESETS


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
