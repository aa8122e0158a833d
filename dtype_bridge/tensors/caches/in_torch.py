"""Writes into a cache with torch's operations, which on a GPU wait for nothing.

A cache is [pages, heads, slots, head size], and a slot holds one token. A block table lists the
pages of each sequence. `job.codes` is the cache, `job.values` is the new tokens as [batch, heads,
tokens, head size], and `job.positions` has the place of each sequence's first new token.
"""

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


def _check_room(starts: list[int], tokens: int, capacity: int) -> None:
    """Refuses a write of `tokens` new tokens that would take a sequence past `capacity`.

    `starts` has the position of each sequence's first new token. A negative one skips its sequence.
    """
    last_start = max(starts)
    if last_start >= 0 and last_start + tokens > capacity:
        raise ArgumentError(
            f"The cache has room for {capacity} keys in a sequence, so {tokens} more do not fit at "
            f"position {last_start}."
        )


def _slots(job: CacheWrite, is_checked: bool) -> _Slots:
    """Returns the page and the slot of each new token.

    If `is_checked`, a place outside the cache is an error. If not, its token is dropped.

    A dropped token is false in the result's `is_kept`, as are those of a sequence whose position is
    negative. Checking reads the positions, which on a GPU would force a sync.
    """
    page_count, _, page_size, _ = job.codes.shape
    batch, _, tokens, _ = job.values.shape
    capacity = capacity_of(job.codes.shape, job.block_table)
    device = job.codes.device
    may_drop_tokens = True
    if is_checked:
        starts = job.positions.tolist()
        _check_room(starts, tokens, capacity)
        may_drop_tokens = min(starts) < 0
    # Each new token's position in its sequence, as [batch, tokens].
    token_position = job.positions[:, None] + torch.arange(tokens, device=device)
    is_kept = None
    if may_drop_tokens:
        is_active = job.positions[:, None] >= 0  # A negative start skips its sequence.
        # The lower bound catches a start so large that adding the token's index overflowed.
        is_kept = is_active & (token_position >= 0) & (token_position < capacity)
        token_position = token_position.clamp(0, capacity - 1)
    if job.block_table is None:  # Each sequence has one page, at its own index.
        own_page = torch.arange(batch, device=device)[:, None]
        return _Slots(own_page.expand(batch, tokens), token_position, is_kept)
    page = job.block_table.gather(1, token_position // page_size).long()
    if is_checked:
        pages_in_use = page if is_kept is None else page[is_kept]
        check_pages(pages_in_use, page_count)
    if is_kept is not None:
        is_kept &= (page >= 0) & (page < page_count)
    # A dropped token still gets a place inside the cache, so that indexing with it is safe.
    return _Slots(page.clamp(0, page_count - 1), token_position % page_size, is_kept)


def _quantized_tokens(job: CacheWrite, scheme: Scheme | None, page: Tensor) -> list[Tensor]:
    """Quantizes `job.values`, and returns their codes and any block scales and zero points.

    Each result is [batch, tokens, heads, ...]. `page` is the page that each token goes to, as
    [batch, tokens], and matters only if each page has its own scale.
    """
    values = job.values.transpose(1, 2).contiguous()
    if scheme is None:  # The cache has no scales.
        return [as_bytes(cast(values, job.codes.dtype))]
    # The tensor-level scale and zero point are the cache's own, and are not found anew.
    static = [as_bytes(x) for x in (job.tensor_scale, job.tensor_zero_point) if x is not None]
    has_scale_per_page = bool(static) and static[0].dim() > 0  # [pages] or [pages, heads]
    if has_scale_per_page:
        # The quantizer takes one scale, so the values are divided here and it is given 1.
        page_scales = with_trailing_axes(static[0], rank=3)  # [pages, heads or 1, 1]
        values = values.float() / page_scales[page]
        static = [values.new_ones(())]
    row_format = InputFormat(scheme, axis=-1, swizzled=False)
    quantizer = quantizer_for(values, row_format, is_static=bool(static))
    # `found` quantizes, and returns the codes and then whichever scales it had to compute.
    return quantizer.found(values, static)


def _store_kept(target: Tensor, rows: Tensor, slots: _Slots, is_kept: Tensor) -> None:
    """Stores the `rows` [batch, tokens, heads, ...] for which `is_kept`, with no device sync.

    Selecting by the mask would sync, so every token writes something. A dropped token repeats the
    write of the first kept one. If none is kept, the old contents are written back.
    """
    is_kept = is_kept.flatten()
    token_index = torch.arange(len(is_kept), device=is_kept.device)
    first_kept = is_kept.int().argmax()
    source_token = torch.where(is_kept, token_index, first_kept)
    page = slots.page.flatten()[source_token]
    slot = slots.slot.flatten()[source_token]
    new_rows = rows.flatten(0, 1)[source_token]
    target[page, :, slot] = torch.where(is_kept.any(), new_rows, target[page, :, slot])


def write(job: CacheWrite, scheme: Scheme | None) -> None:
    """Quantizes and stores the new values. `scheme` is None for a cache with no scales."""
    # Only on the CPU can the positions be checked without waiting.
    slots = _slots(job, is_checked=job.codes.is_cpu)
    targets = [as_bytes(x) for x in (job.codes, job.scales, job.zero_points) if x is not None]
    for target, rows in zip(targets, _quantized_tokens(job, scheme, slots.page), strict=True):
        if slots.is_kept is None:
            target[slots.page, :, slots.slot] = rows
        else:
            _store_kept(target, rows, slots, slots.is_kept)
