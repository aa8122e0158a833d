"""A cache's pages. Without a block table, each sequence has one page, which is its entry."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.storage import check_tensor


def check_integers(tensor: Tensor, name: str, meaning: str, batch: int, rank: int = 1) -> None:
    """Refuses all but int32 or int64 of shape [batch], or with `rank=2` of [batch, pages].

    In the error, `meaning` follows `name` and says what they are, as in "lists the pages".
    """
    check_tensor(tensor, name)
    has_shape = tensor.dim() == rank and tensor.shape[0] == batch
    if tensor.dtype not in (torch.int32, torch.int64) or not has_shape:
        wanted = f"[{batch}]" if rank == 1 else f"[{batch}, pages]"
        raise ArgumentError(
            f"{name} {meaning} of each sequence, as int32 or int64 of shape {wanted}, but is "
            f"{tensor.dtype}{list(tensor.shape)}."
        )


def check_block_table(block_table: Tensor, batch: int) -> None:
    check_integers(block_table, "block_table", "lists the pages", batch, rank=2)


def capacity_of(cache_shape: Sequence[int], block_table: Tensor | None) -> int:
    """Returns how many keys a sequence has room for, in a cache [pages, heads, slots, size].

    `block_table` [batch, pages] lists each sequence's pages. With None, each has a single page.
    """
    page_size = cache_shape[2]
    pages_per_sequence = 1 if block_table is None else block_table.shape[1]
    return page_size * pages_per_sequence


def page_strides(tensor: Tensor | None) -> list[int]:
    """Returns the strides of the first three axes, [pages, heads, slots], for a kernel.

    An axis that is missing or has size 1 gets the stride 0, so that the kernel broadcasts it.
    """
    if tensor is None:
        return [0, 0, 0]
    sizes = tensor.shape
    strides = tensor.stride()
    return [strides[axis] if axis < len(sizes) and sizes[axis] > 1 else 0 for axis in range(3)]


def check_pages(pages: Tensor, page_count: int) -> None:
    """Refuses pages outside the cache. It takes the used entries of a block table, on the CPU."""
    wrong = pages[(pages < 0) | (pages >= page_count)]
    if wrong.numel():
        raise ArgumentError(
            f"block_table names the page {int(wrong[0])}, but the cache has {page_count} pages."
        )
