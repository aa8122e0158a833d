"""write_cache and writes at indices, against quantizing the same values alone."""

import contextlib
from unittest import mock

import dry_run
import pytest
import torch

import dtype_bridge as db
from dtype_bridge.tensors.caches import in_torch
from dtype_bridge.tensors.schemes import PRESETS

SCHEMES = [name for name, scheme in PRESETS.items() if len(scheme.block) < 2]
TABLE = torch.tensor([[5, 0], [2, 9], [1, 3]], dtype=torch.int32)  # The cache has no page 9.


def rounded(x, cache):
    if isinstance(cache, torch.Tensor):
        return db.cast(x, cache.dtype).float()
    shared = {"global_scale": cache.global_scale}
    if not cache.scheme.block:
        shared = {"scale": cache.scale, "zero_point": cache.zero_point}
    return db.quantize(x, cache.scheme, **shared).dequantize(torch.float32)


def read(cache):
    return (
        cache.float().clone()
        if isinstance(cache, torch.Tensor)
        else cache.dequantize(torch.float32)
    )


def new_cache(kind, pages, page_size, size):
    old = torch.randn(pages, 2, page_size, size)
    return old.to(kind) if isinstance(kind, torch.dtype) else db.quantize(old, kind)


def assert_written(cache, positions, table=None, context=None, device="cpu", write=db.write_cache):
    page_count, _, page_size, size = cache.shape
    values = 3 * torch.randn(3, 3, 2, size).bfloat16().transpose(1, 2)
    expected, new = read(cache), rounded(values, cache)
    for entry, start in enumerate(positions):
        pages = [entry] if table is None else table[entry].tolist()
        for token in range(3 if start >= 0 else 0):
            column, slot = divmod(start + token, page_size)
            if column < len(pages) and 0 <= pages[column] < page_count:
                expected[pages[column], :, slot] = new[entry, :, token]
    given = [
        x if x is None else x.to(device) for x in (cache, values, torch.tensor(positions), table)
    ]
    with context or contextlib.nullcontext():
        assert write(*given) is None
    assert torch.equal(read(given[0]).cpu(), expected)


@pytest.mark.parametrize(
    "kind",
    [*SCHEMES, torch.bfloat16, torch.float8_e4m3fn, db.Scheme("uint4", 24, zero_point=True)],
    ids=str,
)
def test_on_the_cpu(kind):
    assert_written(new_cache(kind, 3, 8, 64), [5, 0, 2])
    assert_written(new_cache(kind, 6, 4, 80), [3, 1, -1], TABLE)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*SCHEMES, torch.float16, torch.float8_e4m3fn], ids=str)
def test_the_kernel_writes_nothing_outside_the_cache(triton_device, kind):
    for size, positions, table in (64, [6, -2, 2**40], None), (80, [3, 2, 7], TABLE):
        cache = new_cache(kind, *((3, 8) if table is None else (6, 4)), size)
        with mock.patch.object(in_torch, "write", None):
            assert_written(cache, positions, table, dry_run.triton_on(triton_device), triton_device)


@pytest.mark.parametrize("positions", [[3, 2, 7], [-1, 5, 2**63 - 1]])
def test_nor_do_torchs_operations_where_they_cannot_check(positions):
    slots = in_torch._slots
    unchecked = mock.patch.object(in_torch, "_slots", lambda job, is_checked: slots(job, False))
    assert_written(new_cache("nvfp4", 6, 4, 32), positions, TABLE, unchecked)


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("gpu", ["a100", "h100", "b200"])
@pytest.mark.parametrize("kind", [*SCHEMES, torch.bfloat16], ids=str)
def test_it_is_one_launch(gpu, kind):
    cache, values = new_cache(kind, 1, 4, 128), torch.randn(1, 2, 1, 128).bfloat16()
    with dry_run.on(gpu) as launches:
        db.write_cache(cache, values, torch.tensor([1]))  # It checks the GPU's conversion first.
        launches.triton.clear()
        with torch.profiler.profile() as profile, mock.patch("triton_interpreter.interpret"):
            db.write_cache(cache, values, torch.tensor([2]))
    assert [kernel.name for kernel in launches.triton] == ["write_rows"]
    assert "aten::copy_" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("is_interpreted", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_scale_for_each_page_and_head(is_interpreted):
    cache = db.quantize(torch.randn(6, 2, 4, 32), "fp8", batch_dims=2)
    values = torch.randn(1, 2, 2, 32)
    with dry_run.triton_on("cpu") if is_interpreted else contextlib.nullcontext():
        db.write_cache(cache, values, torch.tensor([3]), TABLE[:1])
    for token, (page, slot) in enumerate([(5, 3), (0, 0)]):
        scale = cache.scale[page, :, None]
        expected = (values[0, :, token] / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        assert torch.equal(cache.data[page, :, slot].float(), expected.float())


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
