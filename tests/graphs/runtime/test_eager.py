"""Calls on plain tensors, and the key that finds their prepared kernel."""

import gc
import weakref

import pytest
import torch

import dtype_bridge as db
from dtype_bridge.graphs.runtime.cache import CACHE


def test_the_cache_tells_apart_what_a_kernel_depends_on(empty_cache):
    x, room = torch.ones(8, 8), torch.ones(65)
    for a in (
        x,
        x.clone(),
        x.mT,
        room[1:].view(8, 8),
        db.quantize(x, "fp8"),
        db.quantize(x, "fp8_row"),
    ):
        db.matmul(a, x)
    assert len(CACHE.calls[False]) == 5


@pytest.mark.parametrize("scheme", ["fp8_group", "int4_group", "mxfp4"])
def test_the_cache_tells_apart_weights_that_differ_only_in_their_scales_strides(
    scheme, empty_cache
):
    x, w = torch.randn(2, 256), db.quantize(torch.randn(8, 256), scheme)
    by_columns = db.QuantizedTensor(w.data, w.scale.mT.contiguous().mT, scheme)
    assert by_columns.scale.stride() != w.scale.stride()
    for weight in w, by_columns:
        torch.testing.assert_close(db.linear(x, weight), x @ w.dequantize().mT)


def test_a_call_keeps_no_operand_alive():
    w = db.quantize(torch.ones(8, 32), "nvfp4")
    db.linear(torch.ones(32), w)
    kept, w = weakref.ref(w.data), None
    gc.collect()
    assert kept() is None


def test_autocast_does_not_narrow_the_accumulator():
    x = torch.randn(8, 64)
    with torch.autocast("cpu"):
        y = db.linear(x, x)
    assert torch.equal(y, x @ x.mT)
