"""A write takes effect on what it names and nothing else, or is an error."""

from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map

import dtype_bridge as db
from dtype_bridge import testing
from dtype_bridge.tensors.views import shapes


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


CUTS = {
    "tree_map": lambda q: tree_map(lambda t: t[:64] if t.dim() else t, q),
    "tree_map of a view": lambda q: tree_map(lambda t: t, q[:64]),
    "torchao": lambda q: db.from_torchao(db.to_torchao(q[:64])),
}


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8", "int8", "mxfp8", "fp8_row"])
@pytest.mark.parametrize("cut", CUTS)
def test_a_view_that_another_library_made_leaves_the_rest_alone(scheme, cut):
    x = torch.randn(128, 64)
    q = db.quantize(x, scheme)
    rest = q.dequantize()[64:]
    CUTS[cut](q).copy_(x[:64] * 0.5)
    assert torch.equal(q.dequantize()[64:], rest)
    assert (q.dequantize()[:64] - x[:64] * 0.5).norm() < 0.12 * (x[:64] * 0.5).norm()


def test_a_whole_tensor_from_torchao_gets_a_new_scale():
    q = db.from_torchao(db.to_torchao(db.quantize(torch.randn(128, 64), "nvfp4")))
    x = torch.randn(128, 64) * 100
    testing.assert_quantized(q.copy_(x), x)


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


@pytest.mark.parametrize(("size", "dim"), [(64, 0), (32, 1)])
def test_a_split_unswizzles_the_scales_once(size, dim):
    q = db.quantize(torch.randn(1024, 512), "nvfp4", swizzle=True)
    with mock.patch.object(shapes, "unswizzle_scales", wraps=shapes.unswizzle_scales) as unswizzle:
        parts = q.split(size, dim)
    assert unswizzle.call_count == 1
    assert torch.equal(torch.cat([part.dequantize() for part in parts], dim), q.dequantize())
