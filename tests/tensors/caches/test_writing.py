"""write_cache: its checks and its operator, against quantizing the same values alone."""

from unittest import mock

import pytest
import torch
from cache_writes import TABLE, assert_written, new_cache, read

import dtype_bridge as db
from dtype_bridge.tensors.caches import in_triton, writing
from dtype_bridge.tensors.kernels import backends, gpu


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    ["nvfp4", pytest.param("mxfp8", marks=pytest.mark.newest_torch), "fp8", torch.bfloat16],
    ids=str,
)
def test_it_compiles(kind):
    compiled = torch.compile(db.write_cache, fullgraph=True)
    assert_written(new_cache(kind, 6, 4, 32), [3, 1, -1], TABLE, write=compiled)


X, START = torch.ones(3, 2, 2, 32), torch.tensor([0, 0, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, torch.tensor([0, 3, 0])), "room for 4 keys"),
        ((X, torch.tensor([0, 3, 0]), TABLE), "names the page"),
        ((X, START, TABLE[0]), "lists the pages"),
        ((X, START.float()), "int32 or int64"),
        ((X[:, :1], START), "do not fit"),
        ((X[0], START), "floats"),
        ((X[None], START), "floats"),
        ((X, START.to("meta")), "positions is on meta"),
        ((X, START, TABLE.to("meta")), "block_table is on meta"),
        ((X.int(), START), "floats"),
        ((X.to("meta"), START), "is on meta"),
        ((X.clone().requires_grad_(), START), "no_grad"),
    ],
)
def test_a_wrong_write_changes_nothing(arguments, message):
    cache = new_cache("mxfp8", 3, 4, 32)
    before = read(cache)
    with pytest.raises(db.ArgumentError, match=message):
        db.write_cache(cache, *arguments)
    assert torch.equal(read(cache), before)


@pytest.mark.parametrize(
    "options",
    [{"scheme": "fp8_block"}, {"scheme": "mxfp8", "axis": 2}, {"scheme": "mxfp8", "swizzle": True}],
)
def test_keys_that_share_scales_are_refused(options):
    with pytest.raises(db.ArgumentError, match="shares blocks"):
        db.write_cache(db.quantize(X, **options), X, START)


@pytest.mark.parametrize(
    "kind",
    [
        "uint8",
        "fp8_row",
        "nvfp4",
        "mxfp8",
        db.Scheme("uint4", 8, zero_point=True),
        torch.float64,
        torch.float8_e5m2,
    ],
    ids=str,
)
def test_a_write_is_the_same_directly_and_through_the_operator(kind):
    assert_written(new_cache(kind, 3, 8, 32), [5, 0, -1])
    traced = mock.patch.object(backends, "is_eager", lambda tensor: False)
    with mock.patch.object(writing, "_OPERATOR", wraps=writing._OPERATOR) as operator:
        assert_written(new_cache(kind, 6, 4, 32), [3, 1, -1], TABLE)
        assert operator.call_count == 0
        assert_written(new_cache(kind, 6, 4, 32), [3, 1, -1], TABLE, traced)
        assert operator.call_count == 1


def test_a_device_with_triton_writes_with_its_kernel():
    with backends.using(gpu), mock.patch.object(in_triton, "write") as write:
        db.write_cache(X.clone(), X, START)
    assert write.call_count == 1


def test_a_write_counts_as_a_change_and_an_empty_one_does_not():
    cache = torch.zeros(3, 2, 4, 32)
    db.write_cache(cache, X[:, :, :0], START + 99)
    db.write_cache(cache[:, :, :0], X[:, :, :0], START)
    assert cache._version == 0
    db.write_cache(cache, X, START)
    assert cache._version > 0


def test_without_gradients_any_values_and_any_cache_will_do():
    with torch.inference_mode():
        of_inference = torch.zeros(3, 2, 2, 32)
    for cache in of_inference, torch.zeros(3, 2, 2, 32, requires_grad=True):
        with torch.no_grad():
            db.write_cache(cache, torch._neg_view(X.clone().requires_grad_()), START)
        assert torch.equal(cache, -X)


def test_one_scale_and_byte_codes_make_the_axis_irrelevant():
    for options in {"axis": 2}, {"batch_dims": 2}:
        cache = db.quantize(-448 * X, "fp8", **options)
        db.write_cache(cache, X, START)
        assert torch.equal(cache.dequantize(), X)


WIDER = torch.ones(3, 2, 2, 64)


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        (lambda: [1.0], "cache must be a torch.Tensor"),
        (lambda: X[0], "The cache is .batch, heads"),
        (lambda: X[None], "The cache is .batch, heads"),
        (lambda: X[:2], "do not fit"),
        (lambda: torch.ones(4, 2, 2, 32), "do not fit"),
        (lambda: WIDER, "do not fit"),
        (lambda: X[..., :16], "do not fit"),
        (lambda: X[:, :, :0], "has no room"),
        (lambda: X.to(torch.int8), "int8 needs scales"),
        (lambda: X[:1].expand(3, 2, 2, 32), "is expanded"),
        (lambda: X.clone().requires_grad_(), "no_grad"),
        (lambda: db.quantize(X.clone().requires_grad_(), "fp8"), "no_grad"),
        (lambda: db.quantize(X, "int4", axis=2), "shares blocks or bytes"),
        (lambda: db.quantize(X, "int7", axis=2), "shares blocks or bytes"),
        (lambda: db.quantize(X, "fp8", batch_dims=3), "cannot have batch_dims=3"),
        (lambda: db.quantize(X, "uint8", batch_dims=1), "cannot have batch_dims=1"),
        (lambda: db.quantize(X, "nvfp4", batch_dims=1), "cannot have batch_dims=1"),
        (lambda: db.quantize(WIDER, "fp8_row")[..., :32], "a cut inside a block"),
        (lambda: db.quantize(X, "fp8")._linked(is_copy=True), "This is a copy"),
    ],
)
def test_a_cache_that_cannot_take_the_write_is_refused(cache, message):
    with pytest.raises(db.ArgumentError, match=message):
        db.write_cache(cache(), X, START)


def test_a_block_table_needs_pages():
    with pytest.raises(db.ArgumentError, match="has no room"):
        db.write_cache(X[:0], X, START, TABLE)


def test_a_slice_of_a_cache_with_one_scale_is_written_in_place():
    cache = db.quantize(-448 * WIDER, "fp8")
    db.write_cache(cache[..., :32], X, START)
    assert torch.equal(cache.dequantize(), torch.cat([X, -448 * X], -1))
