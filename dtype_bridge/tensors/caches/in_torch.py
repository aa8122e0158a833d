"""Writes into a cache with torch's operations, which on a GPU wait for nothing."""

from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.caches.job import CacheWrite
from dtype_bridge.tensors.casts import cast
from dtype_bridge.tensors.inputs import InputFormat, quantizer_for
from dtype_bridge.tensors.pages import capacity_of, check_pages
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes, with_trailing_axes


class _Slots(NamedTuple):
    """Where each token goes, as [batch, tokens]. All lie inside the cache."""

    page: Tensor
    slot: Tensor
    is_kept: Tensor | None  # None if it is known that all are.


def _slots(job: CacheWrite, is_checked: bool) -> _Slots:
    """If `is_checked`, a place outside the cache is an error. If not, its token is dropped."""
    page_count, _, page_size, _ = job.codes.shape
    batch, _, tokens, _ = job.values.shape
    capacity, device = capacity_of(job.codes.shape, job.block_table), job.codes.device
    starts = job.positions.tolist() if is_checked else [-1]
    if is_checked and max(starts) >= 0 and max(starts) + tokens > capacity:
        raise ArgumentError(
            f"The cache has room for {capacity} keys in a sequence, so {tokens} more do not fit at "
            f"position {max(starts)}."
        )
    position = job.positions[:, None] + torch.arange(tokens, device=device)
    is_kept = None
    if min(starts) < 0:
        is_kept = (job.positions[:, None] >= 0) & (position >= 0) & (position < capacity)
        position = position.clamp(0, capacity - 1)
    if job.block_table is None:
        entry = torch.arange(batch, device=device)[:, None]
        return _Slots(entry.expand(batch, tokens), position, is_kept)
    page = job.block_table.gather(1, position // page_size).long()
    if is_checked:
        check_pages(page if is_kept is None else page[is_kept], page_count)
    if is_kept is not None:
        is_kept &= (page >= 0) & (page < page_count)
    return _Slots(page.clamp(0, page_count - 1), position % page_size, is_kept)


def _new_rows(job: CacheWrite, scheme: Scheme | None, page: Tensor) -> list[Tensor]:
    """Returns the codes, and any scales and zero points, as [batch, tokens, heads, ...]."""
    values = job.values.transpose(1, 2).contiguous()
    if scheme is None:
        return [as_bytes(cast(values, job.codes.dtype))]
    shared = [as_bytes(x) for x in (job.tensor_scale, job.tensor_zero_point) if x is not None]
    if shared and shared[0].dim():
        values = values.float() / with_trailing_axes(shared[0], 3)[page]
        shared = [values.new_ones(())]
    how = InputFormat(scheme, axis=-1, swizzled=False)
    return quantizer_for(values, how, is_static=bool(shared)).found(values, shared)


def _store_kept(target: Tensor, rows: Tensor, slots: _Slots, is_kept: Tensor) -> None:
    """A dropped token repeats a kept one, or if there is none, writes back what it finds."""
    is_kept = is_kept.flatten()
    token = torch.arange(len(is_kept), device=is_kept.device)
    token = torch.where(is_kept, token, is_kept.int().argmax())
    page, slot = slots.page.flatten()[token], slots.slot.flatten()[token]
    new_rows = rows.flatten(0, 1)[token]
    target[page, :, slot] = torch.where(is_kept.any(), new_rows, target[page, :, slot])


def write(job: CacheWrite, scheme: Scheme | None) -> None:
    slots = _slots(job, is_checked=job.codes.is_cpu)
    targets = [as_bytes(x) for x in (job.codes, job.scales, job.zero_points) if x is not None]
    for target, rows in zip(targets, _new_rows(job, scheme, slots.page), strict=True):
        if slots.is_kept is None:
            target[slots.page, :, slots.slot] = rows
        else:
            _store_kept(target, rows, slots, slots.is_kept)
