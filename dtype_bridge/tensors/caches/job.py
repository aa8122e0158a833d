"""One write into a cache, on plain tensors."""

from typing import NamedTuple

from torch import Tensor


class CacheWrite(NamedTuple):
    """The tensors of a write. The first three are written, and are [pages, heads, slots, ...]."""

    codes: Tensor
    scales: Tensor | None
    zero_points: Tensor | None
    # What the new values share with the old. The scale may be one for each page, or page and head.
    tensor_scale: Tensor | None
    tensor_zero_point: Tensor | None
    values: Tensor  # [batch, heads, new tokens, size]
    positions: Tensor  # Where each sequence's first new token goes.
    block_table: Tensor | None  # The pages of each sequence.
