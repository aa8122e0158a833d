"""The element codec in Triton, interpreted, against the codec in torch operations."""

import dry_run
import pytest
import torch
from helpers import NARROW, WIDE, assert_same_values

import dtype_bridge as db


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
