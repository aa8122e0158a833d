import pytest
import torch
from quantized_samples import can_swizzle, varied
from torch.utils._pytree import tree_map

import dtype_bridge as db
from dtype_bridge import testing
from dtype_bridge.tensors.schemes import PRESETS

every_preset = pytest.mark.parametrize("scheme", PRESETS)


@every_preset
def test_copy_keeps_the_addresses_in_and_out_of_inference_mode(scheme):
    with torch.inference_mode():
        frozen = db.quantize(varied(130, 256), scheme)
    for q in (frozen, db.quantize(varied(130, 256), scheme, swizzle=can_swizzle(scheme))):
        addresses, x = tree_map(torch.Tensor.data_ptr, q), varied(130, 256)
        assert q.copy_(x) is q
        assert vars(tree_map(torch.Tensor.data_ptr, q)) == vars(addresses)
        assert torch.equal(q.dequantize(), db.quantize(x, scheme).dequantize())


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4", "uint8", "fp8_block"])
def test_a_write_to_a_view_leaves_the_rest_alone(scheme):
    q = db.quantize(torch.randn(64, 64), scheme)
    before = q.dequantize()
    with pytest.raises(db.ArgumentError, match="shares its .*scale"):
        q[:32].copy_(db.quantize(torch.randn(32, 64) * 9, scheme))
    assert torch.equal(q.dequantize(), before)
    q[:32].copy_(before[32:])
    assert torch.equal(q.dequantize()[32:], before[32:])
    torch.testing.assert_close(q.dequantize()[:32], before[32:])


def test_values_that_vanish_under_a_shared_scale_give_a_warning():
    q = db.quantize(torch.randn(64, 64), "nvfp4")
    with pytest.warns(UserWarning, match="keeps the global_scale"):
        q[:32].copy_(torch.randn(32, 64) * 1e-9)


@every_preset
def test_a_write_never_sends_the_gradient_to_values_that_are_gone(scheme):
    old, new = (torch.randn(256, 128, requires_grad=True) for _ in range(2))
    q = db.quantize(old, scheme)
    with pytest.raises(db.ArgumentError, match="gradient"):
        q[:128].copy_(new[:128])
    q.copy_(new)
    with torch.no_grad():  # As after an optimizer's step.
        q.copy_(new)
    q.dequantize().sum().backward()
    assert old.grad is None and torch.equal(new.grad, torch.ones(256, 128))


def test_a_write_is_never_lost_and_never_reaches_half_of_a_tensor():
    q = db.quantize(varied(256, 64), "mxfp8")
    tiled, before = q.swizzle(), q.dequantize()
    with pytest.raises(db.ArgumentError, match="This is a copy"):
        tiled[5:9].copy_(q[:4])
    q.copy_(varied(256, 64))
    assert torch.equal(tiled.dequantize(), before)
    assert torch.equal(tiled.unswizzle().dequantize(), before)


@pytest.mark.parametrize(
    "scheme",
    ["fp8_group", "fp8_block", "fp8_row", "uint8", db.Scheme("int8", 128, zero_point=True)],
    ids=str,
)
@pytest.mark.parametrize(
    "index", [(slice(None), slice(None, None, 2)), slice(None, None, 2)], ids=str
)
def test_a_strided_write_leaves_the_values_in_between(scheme, index):
    x = torch.randn(128, 128)
    q = db.quantize(x, scheme)
    expected = q.dequantize()
    q[index] = x[index] * 0.5
    expected[index] = q.dequantize()[index]
    assert torch.equal(q.dequantize(), expected)
    torch.testing.assert_close(q.dequantize()[index], x[index] * 0.5, rtol=0.07, atol=0.03)


@pytest.mark.parametrize("scheme", ["int8", "uint8", "fp8", "nvfp4", "fp8_block"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_write_that_would_be_clipped_is_refused(scheme, sign):
    x = torch.randn(128, 64).clamp(-3, 3)
    x[0, :2] = torch.tensor([4.0, -4.0])
    q = db.quantize(x, scheme)
    before = q.clone()
    q[:1] = x[:1]
    larger = x[:1].clone()
    larger[0, 5] = 5.0 * sign
    with pytest.raises(db.ArgumentError, match="would be clipped"):
        q[:1] = larger
    testing.assert_equal(q, before)


def test_clipping_on_purpose():
    q = db.quantize(torch.ones(4, 8), "fp8")
    q[:1] = db.quantize(torch.full((1, 8), 9.0), q.scheme, q.axis, scale=q[:1].scale)
    assert torch.equal(q.dequantize(), torch.ones(4, 8))


def total(q):
    return q.dequantize().sum()


@pytest.mark.parametrize("view", [lambda q: q.mT, lambda q: q.reshape(2, 2, 64), lambda q: q[None]])
@pytest.mark.parametrize("writes_to_view", [True, False])
def test_no_gradient_reaches_overwritten_values(view, writes_to_view):
    old = torch.randn(4, 64, requires_grad=True)
    q = db.quantize(old, "mxfp8")
    copy = q.clone()
    written, other = (view(q), q) if writes_to_view else (q, view(q))
    new = torch.randn(written.shape, requires_grad=True)
    written.copy_(new)
    with pytest.raises(db.ArgumentError, match="overwritten through another view"):
        total(other)
    total(written).backward()
    assert old.grad is None and torch.equal(new.grad, torch.ones_like(new))
    total(copy).backward()
    assert torch.equal(old.grad, torch.ones_like(old))


def test_a_source_keeps_its_gradient_when_its_copy_is_overwritten():
    x = torch.randn(4, 64, requires_grad=True)
    source, q = db.quantize(x, "mxfp8"), db.quantize(torch.zeros(4, 64), "mxfp8")
    q.copy_(source).copy_(torch.ones(4, 64))
    total(source).backward()
    assert torch.equal(x.grad, torch.ones_like(x))


Q = db.quantize(torch.ones(8, 64), "mxfp4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Q.copy_(Q[:4]), "shape"),
        (lambda: Q.copy_(db.quantize(Q, "nvfp4")), "Convert it first"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.ArgumentError, match=message):
        call()
