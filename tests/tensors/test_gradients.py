import pytest
import torch
from helpers import assert_same_values

import dtype_bridge as db


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4", "int4_group"])
def test_the_gradient_passes_straight_through(scheme):
    x = torch.randn(4, 256, requires_grad=True)
    weights = torch.randn(2, 256, 2)
    for module, t in ((db, db.quantize(x, scheme)), (torch, x)):
        y = module.stack([t[:2], t.reshape(2, 2, 256)[1]]).mT.clone()
        y = y.dequantize() if module is db else y
        (x.grad,) = torch.autograd.grad((y * weights).sum(), x)
        assert torch.equal(x.grad, weights.mT.reshape(4, 256))
    with torch.no_grad():
        plain = db.quantize(x, scheme)
    assert not plain.dequantize().requires_grad
    assert_same_values(db.quantize(x, scheme).dequantize().detach(), plain.dequantize())
