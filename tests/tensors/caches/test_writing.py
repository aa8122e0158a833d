"""write_cache and writes at indices, against quantizing the same values alone."""

import pytest
import torch
from cache_writes import TABLE, assert_written, new_cache, read, rounded

import dtype_bridge as db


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


ROWS = torch.tensor([2, 0])
INDICES = [
    ROWS, [-1], (ROWS, slice(None), torch.tensor([3, 1])), (slice(1, 3), 1, ROWS[:, None], ...),
    (..., ROWS, slice(None)), torch.tensor([[True, False]] * 3),
]  # fmt: skip


@pytest.mark.parametrize("scheme", ["fp8", "uint8", "fp8_row", "nvfp4", "mxfp6"])
@pytest.mark.parametrize("index", INDICES)
def test_a_write_at_indices_is_torchs(scheme, index):
    q = new_cache(scheme, 3, 4, 32)
    expected = read(q)
    values = torch.rand(expected[index].shape)
    expected[index] = rounded(values, q)
    q[index] = values
    assert torch.equal(read(q), expected)
    expected[index] = rounded(torch.ones(32), q)
    q[index] = torch.ones(32)
    assert torch.equal(read(q), expected)


@pytest.mark.parametrize(
    ("scheme", "index", "value", "message"),
    [
        ("mxfp8", (..., ROWS), torch.ones(2), "split blocks"),
        ("mxfp8", torch.tensor([3]), torch.ones(32), "out of bounds"),
        ("mxfp8", ROWS, torch.ones(5), "shape"),
        ("fp8", ROWS, torch.full((32,), 99.0), "clipped"),
    ],
)
def test_a_wrong_write_at_indices_changes_nothing(scheme, index, value, message):
    q = new_cache(scheme, 3, 4, 32)
    before = read(q)
    with pytest.raises(db.ArgumentError, match=message):
        q[index] = value
    assert torch.equal(read(q), before)
