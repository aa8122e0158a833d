"""Finds the gross faults of a product that the bound on each value is too loose to show.

That bound is for the worst case, and grows faster with K than a sum does. So this file fits the
error to what a fault would leave: a multiple of the product for a wrong gain, or minus one tile's
terms for a missing tile. Rounding errors correlate with neither, so a clear fit shows a fault.

`c` is the kernel's result, `exact` is a @ b in float64, and the error is their difference. Weighted
values are divided by the typical size of their sums, so that all count alike. A share is the
multiple of a fault's pattern that best fits the error. `nan_to_num(0, 0, 0)` zeroes NaN and both
infinities.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_GAIN = 0.1  # A result that is this fraction too large or too small has to be detected.
_TILE_DEPTH = 32  # The terms in a tile of K.
_TILE_SIDE = 16  # The rows and columns in a tile of the result.
_MOST_SIDE = 256  # The rows and columns on which each tile of K is tried.
_FEWEST_VALUES = 32  # From which the size of the noise can be told.
_SURE_DEVIATIONS = 6  # The standard deviations from which a fit counts as real.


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
    """The multiple of a fault's pattern that best fits the error."""

    value: float
    deviation: float  # Its standard deviation.


def _share(error: Tensor, suspect: Tensor) -> _Share:
    """Fits error = multiple * suspect by least squares. Returns the multiple and its deviation.

    `suspect` is the pattern that a fault would leave in the error. The standard deviation is
    infinite if it has too few nonzero values to tell.
    """
    energy = float(suspect.square().sum())
    is_too_sparse_to_fit = not energy or int(suspect.count_nonzero()) < _FEWEST_VALUES
    if is_too_sparse_to_fit:
        return _Share(0, math.inf)
    multiple = float((error * suspect).sum()) / energy
    # Each residual is weighted as its value is in the fit, which gives the robust standard error.
    unexplained = (error - multiple * suspect) * suspect
    return _Share(multiple, float(unexplained.norm()) / energy)


def typical_sums(a: Tensor, b: Tensor) -> Tensor:
    """Returns the size that each sum of a @ b has if the signs of its terms are random."""
    return (a.square() @ b.square()).sqrt()


def _weights(product: BoundedResult) -> Tensor:
    """Returns 1 / the typical size of each value of a @ b, so that all count alike in a fit.

    It is 0 for a value that saturates or underflows, or whose terms are all zero.
    """
    sizes = typical_sums(product.a, product.b)
    return torch.where(product.is_usable & (sizes > 0), sizes.reciprocal(), 0)


def _would_show(change: Tensor, bound: Tensor) -> bool:
    """Returns whether adding `change` to a right result would put some value outside its bound.

    It has to exceed twice the bound, since rounding may move the value one bound the other way.
    """
    return bool((change.abs() > 2 * bound).any())


def _wrong_gain(
    product: BoundedResult, weighted_error: Tensor, weighted_exact: Tensor
) -> Iterator[GrossFault]:
    """Yields a certain fault if c is a wrong multiple of the product, such as 0.9 times it.

    Yields an uncertain one if neither this fit nor the bounds could detect an error of a tenth.
    """
    # The fit is error = share.value * exact, so a result that is 0.9 times the product gives -0.1.
    share = _share(weighted_error, suspect=weighted_exact)
    # A right kernel may shrink its sums by truncating them, and the fit itself is noisy.
    allowed = product.shrinkage + _SURE_DEVIATIONS * share.deviation
    if abs(share.value) > max(allowed, _GAIN / 2):
        yield GrossFault(f"it is {1 + share.value:.2f} times the product", is_certain=True)
    elif allowed >= _GAIN and not _would_show(_GAIN * product.exact, product.bound):
        yield GrossFault("it is off by a tenth", is_certain=False)


def _missing_outputs(weighted_error: Tensor, weighted_exact: Tensor) -> Iterator[GrossFault]:
    """Yields a fault if some 16 x 16 tile of the result is nearer to zeros than to the product.

    Both arguments are divided by the typical size of each sum. The error is c - exact.
    """

    def tile_sums(values: Tensor) -> Tensor:
        """Returns the sum of each tile."""
        matrices = values.reshape(-1, 1, *values.shape[-2:])
        # With a divisor of 1, pooling sums. `ceil_mode` keeps the partial tiles at the edges.
        return functional.avg_pool2d(matrices, _TILE_SIDE, ceil_mode=True, divisor_override=1)

    energy = tile_sums(weighted_exact.square())
    # Each weighted sum has a size of about 1, so a tile's energy roughly counts its usable values.
    has_enough_values = energy > _FEWEST_VALUES
    # In a tile of zeros the error is -exact, so this sum would be -energy.
    correlation = tile_sums(weighted_error * weighted_exact)
    is_missing = (correlation < -energy / 2) & has_enough_values
    if is_missing.any():
        yield GrossFault("a tile of the result is missing", is_certain=True)


class _TileOfK(NamedTuple):
    size: float  # The norm of its part of the product.
    share: _Share  # Of that part in the error: -1 if it is missing.
    would_show: bool  # Whether the bounds alone would reject a result without it.


def _tiles_of_k(
    product: BoundedResult, weighted_error: Tensor, weights: Tensor
) -> Iterator[_TileOfK]:
    """Yields, for each tile of K in order, the evidence of whether the sums lack its terms.

    A tile of K is 32 consecutive terms of every sum. Its part of the product is fitted to the
    error, under the same `weights`. Only evenly spaced rows and columns are used, up to 256 each.
    """
    rows = slice(None, None, math.ceil(weighted_error.shape[-2] / _MOST_SIDE))
    columns = slice(None, None, math.ceil(weighted_error.shape[-1] / _MOST_SIDE))
    lefts = product.a[..., rows, :].split(_TILE_DEPTH, -1)
    rights = product.b[..., columns].split(_TILE_DEPTH, -2)
    for left, right in zip(lefts, rights, strict=True):
        terms = (left @ right).nan_to_num(0, 0, 0)
        yield _TileOfK(
            size=float(terms.norm()),
            share=_share(weighted_error[..., rows, columns], terms * weights[..., rows, columns]),
            would_show=_would_show(terms, product.bound[..., rows, columns]),
        )


def _missing_terms(
    product: BoundedResult, weighted_error: Tensor, weights: Tensor
) -> Iterator[GrossFault]:
    """Yields a certain fault for each tile of K whose terms the sums lack.

    A tile of K is 32 consecutive terms of every sum. `weights` are the factors that made
    `weighted_error`. Yields an uncertain fault if neither the fit nor the bounds could detect that
    the tile of median size is missing.
    """
    tiles = list(_tiles_of_k(product, weighted_error, weights))
    median = sorted(tiles)[len(tiles) // 2]  # By size, which is their first field.
    for number, tile in enumerate(tiles):
        # The sum may rightly swallow terms that are far smaller than the rest.
        matters = tile.size > median.size / 4
        # The share is 0 if the terms are there and -1 if not. It must pass -0.5 and the noise.
        is_missing = tile.share.value < -max(0.5, _SURE_DEVIATIONS * tile.share.deviation)
        if matters and is_missing:
            start = number * _TILE_DEPTH
            yield GrossFault(f"the terms from K = {start} are missing", is_certain=True)
    # A missing tile has a share of -1, which noise of that size would hide.
    is_hidden_by_noise = _SURE_DEVIATIONS * median.share.deviation >= 1
    if median.size and is_hidden_by_noise and not median.would_show:
        yield GrossFault("a tile of K is missing", is_certain=False)


def gross_faults(product: BoundedResult) -> list[GrossFault]:
    """Returns the faults that the result has or may have, those that are certain first."""
    # A product with no finite value but zero has nothing that could be missing.
    if not product.exact.nan_to_num(0, 0, 0).any():
        return []
    weights = _weights(product)
    weighted_error = ((product.c - product.exact) * weights).nan_to_num(0, 0, 0)
    weighted_exact = (product.exact * weights).nan_to_num(0, 0, 0)
    faults = [
        *_wrong_gain(product, weighted_error, weighted_exact),
        *_missing_outputs(weighted_error, weighted_exact),
        *_missing_terms(product, weighted_error, weights),
    ]
    return sorted(faults, key=lambda fault: not fault.is_certain)
