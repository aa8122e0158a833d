import pytest
import torch
from helpers import (
    assert_same_values,
)

import dtype_bridge as db
from dtype_bridge.tensors import gradients
from dtype_bridge.tensors.gradients import (
    check_is_current,
    is_recording,
    proxy_for,
    refusing_gradient,
    retire,
)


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


def test_a_proxy_takes_no_memory_and_changes_no_value():
    x = torch.tensor([0.0, -0.0, 3.0], dtype=torch.float16, requires_grad=True)
    proxy = proxy_for(x)
    assert proxy.untyped_storage().nbytes() == 2
    assert_same_values((x + proxy).detach(), x.detach())


def test_there_is_a_proxy_only_where_a_gradient_is_recorded():
    x = torch.ones(3, requires_grad=True)
    assert is_recording() and proxy_for(x.detach()) is None
    with torch.no_grad():
        assert not is_recording() and proxy_for(x) is None


def test_an_export_always_has_a_proxy_and_makes_it_with_an_operator(monkeypatch):
    monkeypatch.setattr(gradients, "is_exporting", lambda: True)
    x = torch.ones(3, requires_grad=True)
    with torch.no_grad():
        assert is_recording() and proxy_for(x.detach()).signbit().all()
    proxy = proxy_for(x)
    assert "gradient_proxy" in proxy.grad_fn.name()
    assert torch.autograd.grad(proxy, x, torch.arange(3.0))[0].tolist() == [0, 1, 2]


def test_each_entry_of_a_vmap_gets_its_gradient():
    weights = torch.arange(6.0).view(2, 3)
    each_gradient = torch.func.vmap(torch.func.grad(lambda x, w: (proxy_for(x) * w).sum()))
    assert torch.equal(each_gradient(torch.ones(2, 3), weights), weights)


def test_a_retired_proxy_and_its_views_are_refused():
    proxy = proxy_for(torch.ones(3, requires_grad=True))
    view = proxy[1:]
    check_is_current(view)
    with torch.inference_mode():
        check_is_current(torch.ones(3))
    for _ in range(2):
        retire(proxy)
        with pytest.raises(db.ArgumentError, match="overwritten through another view"):
            check_is_current(view)


def test_a_refused_gradient_gives_its_reason_only_when_it_is_asked_for():
    y = refusing_gradient(torch.arange(3.0), [torch.ones(2, requires_grad=True)], "Not this way.")
    assert y.tolist() == [0, 1, 2]
    with pytest.raises(db.ArgumentError, match="Not this way"):
        y.sum().backward()
