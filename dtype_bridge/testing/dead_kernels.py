"""Finds the gross faults of a product that the bound on each value is too loose to show.

That bound is for the worst case, and grows faster with K than a sum. But rounding errors hardly
follow the result or a part of its sum, so the share of either in the error tells them from a fault.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_GAIN = 0.1  # The least wrong gain that has to show.
_TILE_DEPTH, _TILE_SIDE = 32, 16
_MOST_SIDE = 256  # The rows and columns on which each tile of K is tried.
_FEWEST_VALUES = 32  # From which the size of the noise can be told.
_SURE = 6  # In standard deviations.


class BoundedResult(NamedTuple):
    """A result whose values are all within their bounds, in float64."""

    c: Tensor
    a: Tensor
    b: Tensor
    exact: Tensor
    bound: Tensor
    is_usable: Tensor  # The values that neither saturate nor underflow.
    shrinkage: float  # The most that truncated sums may lose of their size.


class GrossFault(NamedTuple):
    description: str
    is_certain: bool  # If not, it could be there, and nothing would show it.


class _Share(NamedTuple):
    value: float
    deviation: float


def _share(error: Tensor, suspect: Tensor) -> _Share:
    """Returns the multiple of `suspect` that best explains the error, by least squares."""
    energy = float(suspect.square().sum())
    if not energy or int(suspect.count_nonzero()) < _FEWEST_VALUES:
        return _Share(0, math.inf)
    value = float((error * suspect).sum()) / energy
    unexplained = (error - value * suspect) * suspect
    return _Share(value, float(unexplained.norm()) / energy)


def _weights(found: BoundedResult) -> Tensor:
    """Makes the sums of all values about the same size."""
    sizes = (found.a.square() @ found.b.square()).sqrt()
    return torch.where(found.is_usable & (sizes > 0), sizes.reciprocal(), 0)


def _would_show(change: Tensor, bound: Tensor) -> bool:
    """Whether the bound on some value rejects this change, whatever the rounding has done."""
    return bool((change.abs() > 2 * bound).any())


def _wrong_gain(found: BoundedResult, error: Tensor, result: Tensor) -> Iterator[GrossFault]:
    share = _share(error, result)
    allowed = found.shrinkage + _SURE * share.deviation
    if abs(share.value) > max(allowed, _GAIN / 2):
        yield GrossFault(f"it is {1 + share.value:.2f} times the product", is_certain=True)
    elif allowed >= _GAIN and not _would_show(_GAIN * found.exact, found.bound):
        yield GrossFault("it is off by a tenth", is_certain=False)


def _missing_outputs(error: Tensor, result: Tensor) -> Iterator[GrossFault]:
    def by_tiles(values: Tensor) -> Tensor:
        matrices = values.reshape(-1, 1, *values.shape[-2:])
        return functional.avg_pool2d(matrices, _TILE_SIDE, ceil_mode=True, divisor_override=1)

    energy = by_tiles(result.square())
    is_missing = (by_tiles(error * result) < -energy / 2) & (energy > _FEWEST_VALUES)
    if is_missing.any():
        yield GrossFault("a tile of the result is missing", is_certain=True)


def _missing_terms(found: BoundedResult, error: Tensor, weights: Tensor) -> Iterator[GrossFault]:
    rows, columns = (slice(None, None, math.ceil(size / _MOST_SIDE)) for size in error.shape[-2:])
    error, weights, bound = (each[..., rows, columns] for each in (error, weights, found.bound))
    lefts = found.a[..., rows, :].split(_TILE_DEPTH, -1)
    rights = found.b[..., columns].split(_TILE_DEPTH, -2)
    tiles = []
    for left, right in zip(lefts, rights, strict=True):
        terms = (left @ right).nan_to_num(0, 0, 0)
        weighted = terms * weights
        tiles.append((float(terms.norm()), _share(error, weighted), _would_show(terms, bound)))
    usual_size, usual_share, usual_would_show = sorted(tiles)[len(tiles) // 2]
    for number, (size, share, _) in enumerate(tiles):
        # The sum may rightly swallow terms that are far smaller than the rest.
        if size > usual_size / 4 and share.value < -max(0.5, _SURE * share.deviation):
            yield GrossFault(
                f"the terms from K = {number * _TILE_DEPTH} are missing", is_certain=True
            )
    if usual_size and not usual_would_show and _SURE * usual_share.deviation >= 1:
        yield GrossFault("a tile of K is missing", is_certain=False)


def gross_faults(found: BoundedResult) -> list[GrossFault]:
    """Returns those that are certain first."""
    if not found.exact.nan_to_num(0, 0, 0).any():
        return []
    weights = _weights(found)
    error, result = (
        (each * weights).nan_to_num(0, 0, 0) for each in (found.c - found.exact, found.exact)
    )
    faults = [
        *_wrong_gain(found, error, result),
        *_missing_outputs(error, result),
        *_missing_terms(found, error, weights),
    ]
    return sorted(faults, key=lambda fault: not fault.is_certain)
