"""What the tests of dtype_bridge.testing share."""

import pytest
import torch

from dtype_bridge import testing


def product(a, w, dtype=torch.bfloat16):
    return (a.dequantize(torch.float32) @ w.dequantize(torch.float32).mT).to(dtype)


def cause_of(check, *arguments):
    with pytest.raises(testing.Mismatch, match=r"The first is at \(\d+, \d+") as caught:
        check(*arguments)
    return caught.value.cause


def spread(*shape):
    return (
        torch.randn(shape) * torch.randn(shape[0], 1).mul(2).exp2() * torch.randn(shape[1]).exp2()
    )
