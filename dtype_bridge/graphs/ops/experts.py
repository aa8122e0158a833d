"""Which rows belong to which expert, from the offsets at which each expert's rows end."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.tensors.storage import ceil_div

_TILE_ROWS = 128  # Of swizzled scales.


class ExpertRows(NamedTuple):
    """An expert's index, and the rows `start:end` that it takes."""

    expert: int
    start: int
    end: int


def expert_ends(offsets: Tensor, rows: int) -> Tensor:
    """Returns where each expert's rows end, as int32.

    Offsets on a GPU are not checked, so these are made to lie within `rows` and never to fall:
    [3, 2, 9] for 5 rows gives [3, 3, 5].
    """
    return offsets.clamp(0, rows).cummax(0).values.int()


def expert_edges(offsets: Tensor, rows: int) -> Tensor:
    """Returns 0, and then where each expert ends. Expert e has the rows edges[e]:edges[e + 1]."""
    return functional.pad(expert_ends(offsets, rows), (1, 0))


def places_on_tiles(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Returns where the rows go if each expert's first row is moved to the start of a 128-row tile.

    The first tensor has each expert's new first row, and then the end of the last tile. The second
    has every row's new index. Offsets [2, 3] for 3 rows give [0, 128, 256] and [0, 1, 128].
    """
    edges = expert_edges(offsets, rows)  # 0, and then where each expert ends: [0, 2, 3].
    tiles_by_expert = (edges.diff() + _TILE_ROWS - 1) // _TILE_ROWS
    tiled_ends = tiles_by_expert.cumsum(0, dtype=torch.int32) * _TILE_ROWS  # [128, 256]
    starts = functional.pad(tiled_ends, (1, 0))
    row = torch.arange(rows, dtype=torch.int32, device=offsets.device)
    # Rows past the last offset get the number of experts, and so go after the last tile.
    expert = torch.searchsorted(edges[1:], row, right=True)
    shifts = starts - edges  # How far each expert's rows move.
    return starts, row + shifts[expert]


def tiled_height(rows: int, experts: int) -> int:
    """Returns how many rows suffice once each expert's rows start on a new 128-row tile.

    It is an upper bound for any offsets, so they need not be read from the device.
    """
    partial_tiles = min(experts, rows)  # Each expert that has rows may leave a tile part empty.
    return (ceil_div(rows, _TILE_ROWS) + partial_tiles) * _TILE_ROWS


def expert_of_each_row(offsets: Tensor, rows: int) -> Tensor:
    """Returns each row's expert. Rows past the last offset get the number of experts."""
    row = torch.arange(rows, dtype=torch.int32, device=offsets.device)
    return torch.searchsorted(expert_ends(offsets, rows), row, right=True)


def zero_unrouted_rows(y: Tensor, ends: Tensor) -> Tensor:
    """Zeroes, in place, the rows of y [rows, out] that no expert takes, and returns y.

    `ends` has the row at which each expert ends. A kernel leaves the rows after the last end
    unwritten, or computes them with the last expert.
    """
    row = torch.arange(len(y), device=y.device)
    return y.masked_fill_(row[:, None] >= ends[-1], 0)


def each_expert(offsets: Tensor, rows: int) -> Iterator[ExpertRows]:
    """Yields the experts that have rows. It waits for the device.

    An offset past `rows` is cut to it, and one below an earlier offset gives its expert no rows.
    """
    start = 0
    for expert, offset in enumerate(offsets.tolist()):
        end = min(offset, rows)
        if end > start:
            yield ExpertRows(expert, start, end)
            start = end
