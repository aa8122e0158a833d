"""Small caches, and a check of a write against quantizing the same values alone."""

import contextlib

import torch

import dtype_bridge as db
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
