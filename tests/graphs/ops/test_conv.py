"""conv and conv_transpose, against torch's."""

import pytest
import torch
from operator_calls import DEVICES

import dtype_bridge as db


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("x_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("w_format", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_has_torchs_memory_format(device, x_format, w_format):
    x = torch.randn(2, 16, 6, 6, device=device).contiguous(memory_format=x_format)
    w = torch.randn(16, 16, 3, 3, device=device).contiguous(memory_format=w_format)
    for ours, theirs in ((db.conv, torch.conv2d), (db.conv_transpose, torch.conv_transpose2d)):
        assert ours(x, w).stride() == theirs(x, w).stride()
        assert ours(db.quantize(x, "fp8"), db.quantize(w, "fp8")).stride() == theirs(x, w).stride()
    assert db.conv(x, db.quantize(w, "nvfp4", axis=1)).stride() == torch.conv2d(x, w).stride()
