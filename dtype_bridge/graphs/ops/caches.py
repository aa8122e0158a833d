"""What attention needs of a cache besides its kernels: the reference's view, and hard inputs.

A cache of keys or values is [batch, heads, capacity, head size]. A paged one is [pages, heads, page
size, head size], and its block table [batch, pages a sequence] lists each sequence's pages. A slot
is the room for one key. The first-use check tries a new kernel once on hard inputs.
"""

import math

import torch
from torch import Tensor

from dtype_bridge.graphs.ops.operands import Operand, data_of, element_of, values_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import ceil_div, format_of
from dtype_bridge.tensors.views import shapes


def unpaged(cache: Operand, block_table: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns each sequence's pages joined, as values [batch, heads, capacity, head size].

    Page numbers that are out of range are clamped.
    """
    pages = block_table.clamp(0, cache.shape[0] - 1)
    values = values_of(cache[pages.flatten()], dtype)
    by_sequence = values.unflatten(0, pages.shape)  # [batch, pages, heads, page size, head size]
    return by_sequence.transpose(1, 2).flatten(2, 3)


def first_keys(k: Operand, v: Operand, count: int) -> tuple[Operand, Operand]:
    """Returns at least the first `count` keys and values of each sequence, with no copy."""
    # Codes of under 8 bits may share bytes along axis 2, the keys. A cut cannot split a byte.
    is_packed_along_keys = any(
        isinstance(x, QuantizedTensor) and shapes.pack_size_along(x, 2) > 1 for x in (k, v)
    )
    if is_packed_along_keys:
        count = ceil_div(count, 8) * 8  # Eight codes of any width fill whole bytes.
    return k[:, :, :count], v[:, :, :count]


def hard_lengths(batch: int, capacity: int) -> Tensor:
    """Returns uneven sequence lengths for the first-use check, such as [67, 23, 13, 0] of 100.

    They are odd, so that each ends inside a kernel's tile. In a batch of several, the last is 0.
    """
    longest = capacity - capacity // 3  # About a third of the cache stays unused.
    entry = torch.arange(batch, device="cpu")
    divisors = 1 + 2 * (entry % 4)  # 1, 3, 5, 7, and again.
    odd_lengths = (longest // divisors) | 1
    lengths = odd_lengths.clamp(max=capacity)
    if batch > 1:
        lengths[-1] = 0
    return lengths


def hard_block_table(shape: torch.Size, page_count: int) -> Tensor:
    """Returns a block table in which each sequence's pages lie apart, and in falling order.

    For two sequences of two pages, out of four pages, it is [[3, 1], [2, 0]].
    """
    batch, pages_per_sequence = shape
    numbers = torch.arange(batch * pages_per_sequence, device="cpu")
    interleaved = numbers.view(pages_per_sequence, batch).T  # The sequences take pages in turn.
    last_page = page_count - 1
    return last_page - interleaved % page_count


def _used_slots(cache: Operand, lengths: Tensor, block_table: Tensor | None) -> Tensor:
    """Returns [pages, 1, page size, 1], true where some sequence has a valid key.

    `lengths` is [batch], and counts each sequence's valid keys. With no `block_table`, the result
    is [batch, 1, capacity, 1].
    """
    page_count, _, page_size, _ = cache.shape
    if block_table is None:  # Each sequence is then one page.
        block_table = torch.arange(page_count, device=lengths.device)[:, None]
    page_starts = torch.arange(block_table.shape[1], device=lengths.device) * page_size
    # For each entry of the table, how many of its sequence's keys lie in that page or later ones.
    keys_from_page_on = (lengths[:, None] - page_starts).flatten()
    keys_by_page = keys_from_page_on.new_zeros(page_count)
    # Of sequences that share a page, the one that uses the most of it decides.
    keys_by_page.scatter_reduce_(0, block_table.flatten().long(), keys_from_page_on, "amax")
    slot = torch.arange(page_size, device=lengths.device)
    return (slot < keys_by_page[:, None])[:, None, :, None]


def _fill_unused_with_nan(stored: Tensor, is_used: Tensor) -> None:
    """Writes NaN, in place, to a cache's codes or scales wherever `is_used` is false.

    `is_used` broadcasts to `stored`.
    """
    for axis, stride in enumerate(stored.stride()):
        # All indexes of an expanded axis share their memory, which is in use if any of them is.
        if stride == 0:
            stored = stored.narrow(axis, 0, 1)
            is_used = is_used.any(axis, keepdim=True)
    nan = torch.full((), math.nan, device=stored.device).to(stored.dtype)
    # torch cannot fill every low-precision dtype, so this writes integers of the same size.
    integer_by_itemsize = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    integer_dtype = integer_by_itemsize[stored.itemsize]
    stored.view(integer_dtype).masked_fill_(~is_used, nan.view(integer_dtype))


def fill_unused_with_nan(cache: Operand, lengths: Tensor, block_table: Tensor | None) -> None:
    """Puts NaN in the codes and scales past each sequence's own length.

    It skips a format that has no NaN, and scales that are swizzled or shared by several keys.
    """
    is_used = _used_slots(cache, lengths, block_table)
    if element_of(cache).has_nan:
        _fill_unused_with_nan(data_of(cache), is_used)
    if isinstance(cache, QuantizedTensor) and cache.scheme.block and not cache.swizzled:
        has_scales_by_key = cache.scale.shape[:3] == cache.shape[:3]
        if has_scales_by_key and format_of(cache.scheme.scale).has_nan:
            _fill_unused_with_nan(cache.scale, is_used)
