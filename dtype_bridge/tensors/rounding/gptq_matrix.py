"""GPTQ on one matrix whose columns are already in the order of rounding.

The matrix is held transposed, as [columns, rows], so that each column is contiguous.

A block is the columns that share a scale in each row. It is rounded in panels of up to 32 columns,
under several candidate scales, of which each row keeps the best. U, or `upper`, is the upper
triangular Cholesky factor of the inverse Hessian: U[i, j] weights column i's error in column j.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.tensors.kernels import codec
from dtype_bridge.tensors.kernels.reference import wide_scale
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import format_of

_DAMPING = 0.01, 0.1, 1.0  # Of the mean diagonal. Each is tried until the Hessian factorizes.
_TINY = torch.finfo(torch.float32).tiny
# torch wraps a Python number at each call, which takes as long as the operation on a column.
_as_tensor = functools.cache(functools.partial(torch.tensor, dtype=torch.float32, device="cpu"))
_EXPONENT_BITS = torch.tensor(0x7F800000, dtype=torch.int32, device="cpu")
_LAZY_COLUMNS = 128  # The columns that take the errors of all earlier ones in one matmul.
_PANEL_COLUMNS = 32  # Rounded under all candidate scales at once. Wider blocks choose beforehand.

# The candidate scales. The usual one comes first, so that it wins a tie.
_CODE_OFFSETS = 0, -3, -2, -1, 1, 2, 3, 4, 5, 6, 7  # From the usual code of an 8-bit float.
_EXPONENT_OFFSETS = 0, -1  # From the usual power of two.
_SHRINK_FACTORS = 1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 0.7  # Of the usual float32 scale.


class BlockScales(NamedTuple):
    """The scales of one block of columns. Each field has the shape [candidates, rows]."""

    step: Tensor  # What a code of 1 is worth.
    stored: Tensor  # The scale as it is stored.
    zero_point: Tensor  # Its value, not its code.

    def picked(self, best: Tensor) -> "BlockScales":
        """Returns one candidate for each row: the one whose index is in `best`."""
        return BlockScales(*[part.gather(0, best[None]) for part in self])


def round_to_nearest(x: Tensor, scales: BlockScales, element: Format) -> Tensor:
    """Returns the values that `x` would be quantized to, without the trip through codes.

    `scales.step` is what a code of 1 is worth, and broadcasts against `x`. This runs for every
    column, so it works in place on one temporary.
    """
    x = x / scales.step
    if element.kind == "int":
        codes = x.round_().add_(scales.zero_point).clamp_(element.min, element.max)
        return codes.sub_(scales.zero_point).mul_(scales.step)
    x = x.clamp_(-element.max, element.max)
    # Without its sign and mantissa, a float is the power of two at or below its magnitude.
    power_of_two = x.view(torch.int32).bitwise_and(_EXPONENT_BITS).view(torch.float32)
    # Times eps, that is the gap between neighbouring values of the element. Subnormals have the
    # gap of the smallest normal value.
    spacing = power_of_two.clamp_(min=element.smallest_normal).mul_(_as_tensor(element.eps))
    return x.div_(spacing).round_().mul_(spacing).mul_(scales.step)


def _float32_candidates(low: Tensor, high: Tensor, scheme: Scheme) -> BlockScales:
    """Returns float32 scales to try, for rows whose values lie from `low` to `high`, both [rows].

    Each candidate is the usual scale of that range once it is shrunk by one of `_SHRINK_FACTORS`. A
    smaller range clips the extremes, but rounds the other values more finely.
    """
    element = format_of(scheme.element)
    factors = low.new_tensor(_SHRINK_FACTORS)[:, None]
    # `wide_scale` gives the float32 scale of a range, and the code of its zero point.
    step, zero_codes = wide_scale(
        low * factors, high * factors, element, affine=scheme.zero_point, rule="nearest"
    )
    if scheme.zero_point:
        return BlockScales(step, stored=step, zero_point=codec.decode(zero_codes, element))
    return BlockScales(step, stored=step, zero_point=torch.zeros_like(step))


def _8_bit_candidates(largest: Tensor, scheme: Scheme, global_scale: Tensor) -> BlockScales:
    """Returns 8-bit scales to try: the usual one for each row, and those with neighbouring codes.

    The usual scale maps the row's `largest` magnitude to the element's largest value, under
    `global_scale`. Both arguments are [rows], and the fields of the result are [candidates, rows].
    """
    element = format_of(scheme.element)
    scale_format = format_of(scheme.scale)
    usual_codes = codec.encode(largest / element.max / global_scale, scale_format)
    # The format with no zero is E8M0, in which the next code down is half the scale.
    offsets = _CODE_OFFSETS if scale_format.has_zero else _EXPONENT_OFFSETS
    codes = usual_codes + usual_codes.new_tensor(offsets, dtype=torch.int32)[:, None]
    # Code 0 is left out, since in most formats it is a scale of 0.
    codes = codes.clamp(1, codec.max_code(scale_format)).to(torch.uint8)
    step = (codec.decode(codes, scale_format) * global_scale).clamp(min=_TINY)
    return BlockScales(step, stored=codes, zero_point=torch.zeros_like(step))


def candidate_scales(
    low: Tensor, high: Tensor, scheme: Scheme, global_scale: Tensor
) -> BlockScales:
    """Returns the scales to try for one block, as [candidates, rows], with the usual one first.

    `low` is each row's least value in the block or 0, and `high` its largest or 0. They and
    `global_scale` are [rows]. Only 8-bit scales use the global scale.
    """
    if format_of(scheme.scale).name == "float32":
        return _float32_candidates(low, high, scheme)
    return _8_bit_candidates(torch.maximum(-low, high), scheme, global_scale)


def normalized(hessian: Tensor, device: torch.device) -> Tensor:
    """Returns the Hessian in float32, scaled so that its largest magnitude is 1."""
    dtype = torch.float64 if hessian.dtype == torch.float64 else torch.float32
    hessian = hessian.to(device, dtype)
    largest = hessian.abs().amax().clamp(min=_TINY)
    return (hessian / largest).float()


def damped_and_factored(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the damped Hessian, and the upper triangular U whose U^T U is its inverse.

    The Hessian is divided by the mean of its diagonal, and damped by adding a multiple of the
    identity: the least of `_DAMPING` that lets it factorize. It raises if none does. A Hessian of
    zeros gives the identity for both.
    """
    identity = torch.eye(len(hessian), dtype=hessian.dtype, device=hessian.device)
    if not hessian.any():  # No input was seen, so every column counts the same.
        return identity, identity
    mean_diagonal = hessian.diagonal().mean()
    for damping in _DAMPING:
        damped = hessian / mean_diagonal + damping * identity
        # Factoring with both axes reversed gives H = R R^T for an upper triangular R, so U = R^-1.
        lower, failed = torch.linalg.cholesky_ex(damped.flip(0, 1))
        if mean_diagonal > 0 and not failed:
            return damped, torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
    raise ArgumentError("hessian is not positive semi-definite, so it is not X^T X for any X.")


def reduce_in_groups(values: Tensor, groups: Tensor | None, reduction: str) -> Tensor:
    """Replaces each entry of the last axis by the "sum", "amin" or "amax" of its group.

    `groups` has each entry's group, numbered from 0. With None, each entry is alone.
    """
    if groups is None:
        return values
    index = groups.expand(values.shape)
    totals = torch.zeros_like(values)
    totals.scatter_reduce_(-1, index, values, reduction, include_self=False)
    return totals.gather(-1, index)


def _round_panel(trials: Tensor, upper: Tensor, scales: BlockScales, element: Format) -> Tensor:
    """Rounds `trials` [columns, candidates, rows] in place, and returns their weighted errors.

    `trials` has a copy of the panel for each candidate in `scales`, and `upper` is the panel's
    square of U. Before a column is rounded, it takes the errors of those before it, weighted by its
    part of U. The errors have the shape of `trials`: column j's is (value - rounded) / U[j, j].
    """
    errors = torch.empty_like(trials)
    flat_errors = errors.flatten(1).mT  # A view, as [candidates x rows, columns].
    # Each iteration is short, so its views are made beforehand, several in one call.
    views = zip(trials, trials.flatten(1), errors, upper.mT, upper.diagonal(), strict=True)
    for done_count, (column, flat_column, error, coupling, pivot) in enumerate(views):
        # `coupling` is this column of U, and `pivot` is its entry on the diagonal.
        if done_count:  # column -= errors of the earlier columns @ coupling
            flat_column.addmv_(flat_errors[:, :done_count], coupling[:done_count], alpha=-1)
        rounded = round_to_nearest(column, scales, element)
        torch.sub(column, rounded, out=error).div_(pivot)
        column.copy_(rounded)
    return errors


class MatrixRounder:
    """Rounds `weight` [columns, rows] in place: `round_block` on each block in turn, then `refine`.

    `row_groups` numbers the rows that share their scales, or is None if each row has its own.
    """

    def __init__(
        self,
        weight: Tensor,
        hessian: Tensor,
        scheme: Scheme,
        global_scale: Tensor,
        row_groups: Tensor | None,
    ) -> None:
        """Factors `hessian` [columns, columns]. `global_scale` and `row_groups` are [rows]."""
        self.weight = weight
        self.original = weight.clone()
        self.hessian, self.upper = damped_and_factored(hessian)
        self.scheme = scheme
        self.element = format_of(scheme.element)
        self.global_scale = global_scale
        self.row_groups = row_groups
        self.column_scales: list[BlockScales] = []  # Of each column that has been rounded.
        self.errors = torch.empty_like(weight)  # Each rounded value's, as [columns, rows].
        self.updated_end = 0  # The columns before this one have taken every error so far.

    def _carry_errors(self, source: slice, target: slice) -> None:
        """Moves the `target` columns to make up for the errors of the `source` columns."""
        self.weight[target].addmm_(self.upper[source, target].mT, self.errors[source], alpha=-1)

    def _apply_earlier_errors(self, start: int, end: int) -> None:
        """Applies the errors of all columns before `start` to the columns from `start` to `end`.

        Columns before `self.updated_end` have them already, and are skipped.
        """
        if end > self.updated_end:
            # It may reach past `end`, so that the next few blocks need no matmul of their own.
            pending_columns = slice(max(self.updated_end, start), max(end, start + _LAZY_COLUMNS))
            self._carry_errors(slice(0, start), pending_columns)
            self.updated_end = pending_columns.stop

    def _best_candidates(self, losses: Tensor) -> Tensor:
        """Returns the index of each row's best candidate scale, given `losses` [candidates, rows].

        Rows that share a scale have to agree, so their losses are summed. NaN counts as the worst.
        """
        totals = reduce_in_groups(losses, self.row_groups, "sum")
        return totals.nan_to_num(math.inf).argmin(0)

    def _scales_to_try(self, start: int, end: int) -> BlockScales:
        """Returns the candidate scales of the block of columns from `start` to `end`.

        All panels of a block need the same scale. So if it has several, only each row's best
        candidate is returned, as judged by plain rounding.
        """
        block = self.weight[start:end]
        # Each row's range, which rows that share a scale take together.
        low = reduce_in_groups(block.amin(0).clamp(max=0), self.row_groups, "amin")
        high = reduce_in_groups(block.amax(0).clamp(min=0), self.row_groups, "amax")
        candidates = candidate_scales(low, high, self.scheme, self.global_scale)
        if end - start <= _PANEL_COLUMNS:
            return candidates
        # An error e in column j costs (e / U[j, j])^2.
        column_costs = self.upper.diagonal()[start:end].pow(-2)
        losses = []
        for candidate in zip(*candidates, strict=True):  # One entry of each field at a time.
            rounded = round_to_nearest(block, BlockScales(*candidate), self.element)
            losses.append(column_costs @ (block - rounded).square_())
        return candidates.picked(self._best_candidates(torch.stack(losses)))

    def round_block(self, start: int, end: int, fixed: BlockScales | None) -> BlockScales:
        """Rounds the block of columns `start` to `end`, and returns the scale that each row took.

        `fixed` holds scales that the rows must take, or is None to choose. Its fields, like those
        of the result, are [1, rows].
        """
        # The block first takes the errors of all earlier columns.
        self._apply_earlier_errors(start, end)
        scales = self._scales_to_try(start, end) if fixed is None else fixed
        for panel_start in range(start, end, _PANEL_COLUMNS):
            panel = slice(panel_start, min(panel_start + _PANEL_COLUMNS, end))
            # The panel is rounded under every candidate, as [columns, candidates, rows].
            trials = self.weight[panel, None].repeat(1, len(scales.step), 1)
            errors = _round_panel(trials, self.upper[panel, panel], scales, self.element)
            best = self._best_candidates(errors.square().sum(0))
            # `best` is [rows]. Each row keeps the values and the errors of that candidate.
            best_index = best.expand(len(trials), 1, -1)
            self.weight[panel] = trials.gather(1, best_index)[:, 0]
            self.errors[panel] = errors.gather(1, best_index)[:, 0]
            scales = scales.picked(best)
            # Later columns make up for the panel's errors. Those from `updated_end` on do so only
            # later, in `_apply_earlier_errors`.
            self._carry_errors(panel, slice(panel.stop, self.updated_end))
        # One candidate is left, so its axis is dropped. `refine` looks the scales up by column.
        by_row = BlockScales(*[part[0] for part in scales])
        self.column_scales += [by_row] * (end - start)
        return scales

    def refine(self) -> None:
        """Runs a sweep of coordinate descent: each value takes the best code, given the others.

        A value's optimum is what would make its row's loss least, e^T H e for the row's errors e.
        Column by column, each value becomes its optimum, rounded under the scale that it already
        has.
        """
        # An error in column j shifts the optimum of column i by -coupling[i, j] times as much.
        coupling = self.hessian / self.hessian.diagonal()[:, None]
        errors = torch.sub(self.weight, self.original, out=self.errors)
        for chunk_start in range(0, len(self.weight), _LAZY_COLUMNS):
            chunk = slice(chunk_start, chunk_start + _LAZY_COLUMNS)
            optima = torch.addmm(self.weight[chunk], coupling[chunk], errors, alpha=-1)
            errors[chunk] += self._move_to_optima(chunk, optima, coupling[chunk, chunk])

    def _move_to_optima(self, chunk: slice, optima: Tensor, coupling: Tensor) -> Tensor:
        """Sets each column of a chunk to its rounded optimum, and returns how far each value moved.

        `optima` [columns, rows] hold only while no other column moves, so each is first corrected
        for the moves before it. `coupling` is [columns, columns], within the chunk.
        """
        scales = self.column_scales[chunk]
        moves = torch.empty_like(optima)
        moves_by_row = moves.mT
        views = zip(optima, self.weight[chunk], moves, coupling, strict=True)
        for index, (optimum, column, move, column_coupling) in enumerate(views):
            if index > 0:  # optimum -= moves of the earlier columns @ coupling
                optimum.addmv_(moves_by_row[:, :index], column_coupling[:index], alpha=-1)
            rounded = round_to_nearest(optimum, scales[index], self.element)
            torch.sub(rounded, column, out=move)
            column.copy_(rounded)
        return moves
