"""GPTQ (Frantar et al., 2022): each column's error is carried into the columns still to come.

There are three changes to the paper's method. Whole blocks, and the columns inside each,
are taken in falling order of the Hessian's diagonal, so no permutation has to be stored. A block
is rounded under several scales, of which each row keeps the one that moves the output least. Last,
coordinate descent revisits each code, now that the columns after it are rounded too.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.tensors.kernels import codec
from dtype_bridge.tensors.kernels.reference import wide_scale
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.scaling import ScaleOptions, scaled_and_rounded
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import (
    as_bytes,
    ceil_div,
    check_tensor,
    format_of,
    inverse,
    with_trailing_axes,
)
from dtype_bridge.tensors.views.shapes import extents_of

_DAMPING = 0.01, 0.1, 1.0  # Of the mean diagonal. Each is tried until the Hessian factorizes.
_TINY = torch.finfo(torch.float32).tiny
# torch wraps a Python number at each call, which takes as long as the operation on a column.
_as_tensor = functools.cache(functools.partial(torch.tensor, dtype=torch.float32, device="cpu"))
_EXPONENT_BITS = torch.tensor(0x7F800000, dtype=torch.int32, device="cpu")
_PANEL = 128  # The columns whose errors reach the rest of the weight in one matmul.
_TRIED_IN_FULL = 32  # Wider blocks choose their scale before they are rounded.
_SWEEPS = 2  # Of coordinate descent. The first gains the most, and a third next to nothing.
HEADROOM = 1.5  # The global scale is this much larger, so that the largest block's scale can grow.
# The scales that are tried: steps from the usual code, or shares of the usual float32 scale.
_STEPS = 0, -3, -2, -1, 1, 2, 3, 4, 5, 6, 7
_POWERS = 0, -1
_SHARES = 1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 0.7


class _Scales(NamedTuple):
    """Each has the shape [candidates, rows]."""

    step: Tensor  # What a code of 1 is worth.
    stored: Tensor  # The scale as it is stored.
    zero: Tensor  # The zero point's value.

    def picked(self, best: Tensor) -> "_Scales":
        return _Scales(*[part.gather(0, best[None]) for part in self])


def _nearest(x: Tensor, scales: _Scales, element: Format) -> Tensor:
    """Returns the values that `x` decodes to, without the trip through codes."""
    x = x / scales.step
    if element.kind == "int":
        x = x.round_().add_(scales.zero).clamp_(element.min, element.max).sub_(scales.zero)
        return x.mul_(scales.step)
    x = x.clamp_(-element.max, element.max)
    binade = x.view(torch.int32).bitwise_and(_EXPONENT_BITS).view(torch.float32)
    spacing = binade.clamp_(min=element.smallest_normal).mul_(_as_tensor(element.eps))
    return x.div_(spacing).round_().mul_(spacing).mul_(scales.step)


def _candidates(low: Tensor, high: Tensor, scheme: Scheme, global_scale: Tensor) -> _Scales:
    element, record = format_of(scheme.element), format_of(scheme.scale)
    if record.name == "float32":
        shares = low.new_tensor(_SHARES)[:, None]
        step, zero = wide_scale(low * shares, high * shares, element, scheme.zero_point, "nearest")
        zero = codec.decode(zero, element) if scheme.zero_point else torch.zeros_like(step)
        return _Scales(step=step, stored=step, zero=zero)
    usual = codec.encode(torch.maximum(-low, high) / element.max / global_scale, record)
    steps = usual.new_tensor(_STEPS if record.has_zero else _POWERS, dtype=torch.int32)[:, None]
    codes = (usual + steps).clamp(1, codec.max_code(record)).to(torch.uint8)
    step = (codec.decode(codes, record) * global_scale).clamp(min=_TINY)
    return _Scales(step, codes, torch.zeros_like(step))


def _normalized(hessian: Tensor, device: torch.device) -> Tensor:
    """Returns the Hessian in float32, scaled so that its largest magnitude is 1."""
    dtype = torch.float64 if hessian.dtype == torch.float64 else torch.float32
    hessian = hessian.to(device, dtype)
    largest = hessian.abs().amax().clamp(min=_TINY)
    return (hessian / largest).float()


def _damped(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the damped Hessian, and the upper triangular U whose U^T U is its inverse."""
    identity = torch.eye(len(hessian), dtype=hessian.dtype, device=hessian.device)
    mean = hessian.diagonal().mean()
    if not hessian.any():  # No input was seen, so every column counts the same.
        return identity, identity
    for damping in _DAMPING:
        damped = hessian / mean + damping * identity
        lower, failed = torch.linalg.cholesky_ex(damped.flip(0, 1))
        if mean > 0 and not failed:
            return damped, torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
    raise ArgumentError("hessian is not positive semi-definite, so it is not X^T X for any X.")


def _round_panel(w: Tensor, upper: Tensor, scales: _Scales, element: Format) -> Tensor:
    """Rounds w [columns, candidates, rows] in place, and returns each column's weighted error."""
    errors = torch.empty_like(w)
    flat_errors = errors.flatten(1).mT
    # Each step is short, so the views are made beforehand, several in one call.
    steps = zip(w, w.flatten(1), errors, upper.mT, upper.diagonal(), strict=True)
    for done, (column, flat_column, error, coupling, pivot) in enumerate(steps):
        if done:
            flat_column.addmv_(flat_errors[:, :done], coupling[:done], alpha=-1)
        rounded = _nearest(column, scales, element)
        torch.sub(column, rounded, out=error).div_(pivot)
        column.copy_(rounded)
    return errors


def _reduce_over_blocks(values: Tensor, row_blocks: Tensor | None, reduction: str) -> Tensor:
    """Gives each row the sum or the extreme of all the rows that share its scale."""
    if row_blocks is None:
        return values
    index = row_blocks.expand(values.shape)
    totals = torch.zeros_like(values).scatter_reduce_(
        -1, index, values, reduction, include_self=False
    )
    return totals.gather(-1, index)


class _Rounder:
    """Rounds one matrix [columns, rows] in place. Its columns are in the order of rounding."""

    def __init__(
        self,
        w: Tensor,
        hessian: Tensor,
        scheme: Scheme,
        global_scale: Tensor,
        row_blocks: Tensor | None,
    ) -> None:
        self.w = w
        self.original = w.clone()
        self.hessian, self.upper = _damped(hessian)
        self.scales: list[_Scales] = []  # Of each column that has been rounded.
        self.scheme, self.element = scheme, format_of(scheme.element)
        self.global_scale, self.row_blocks = global_scale, row_blocks
        self.errors = torch.empty_like(w)
        self.reached = 0  # The columns before `reached` have every error so far.

    def _reach(self, start: int, end: int) -> None:
        """Brings the errors of all the columns before `start` into those up to `end`."""
        if end > self.reached:
            ahead = slice(max(self.reached, start), max(end, start + _PANEL))
            self.w[ahead].addmm_(self.upper[:start, ahead].mT, self.errors[:start], alpha=-1)
            self.reached = ahead.stop

    def _best(self, losses: Tensor) -> Tensor:
        return _reduce_over_blocks(losses, self.row_blocks, "sum").nan_to_num(math.inf).argmin(0)

    def _scales(self, start: int, end: int) -> _Scales:
        block = self.w[start:end]
        low = _reduce_over_blocks(block.amin(0).clamp(max=0), self.row_blocks, "amin")
        high = _reduce_over_blocks(block.amax(0).clamp(min=0), self.row_blocks, "amax")
        scales = _candidates(low, high, self.scheme, self.global_scale)
        if end - start <= _TRIED_IN_FULL:
            return scales
        weights = self.upper.diagonal()[start:end].pow(-2)
        losses = [
            weights @ (block - _nearest(block, _Scales(*one), self.element)).square_()
            for one in zip(*scales, strict=True)
        ]
        return scales.picked(self._best(torch.stack(losses)))

    def block(self, start: int, end: int, fixed: _Scales | None) -> _Scales:
        """Rounds the columns that share a scale, and returns the scale that each row took."""
        self._reach(start, end)
        scales = fixed or self._scales(start, end)
        for first in range(start, end, _TRIED_IN_FULL):
            panel = slice(first, min(first + _TRIED_IN_FULL, end))
            trials = self.w[panel, None].repeat(1, len(scales.step), 1)
            errors = _round_panel(trials, self.upper[panel, panel], scales, self.element)
            best = self._best(errors.square().sum(0))
            index = best.expand(len(trials), 1, -1)
            self.w[panel] = trials.gather(1, index)[:, 0]
            self.errors[panel] = errors.gather(1, index)[:, 0]
            scales = scales.picked(best)
            ahead = slice(panel.stop, self.reached)
            self.w[ahead].addmm_(self.upper[panel, ahead].mT, self.errors[panel], alpha=-1)
        self.scales += [_Scales(*[part[0] for part in scales])] * (end - start)
        return scales

    def refine(self) -> None:
        """Moves each value in turn to the code that is best given all the others."""
        w, diagonal = self.w, self.hessian.diagonal()[:, None]
        coupling = self.hessian / diagonal
        errors = torch.sub(w, self.original, out=self.errors)
        for first in range(0, len(w), _PANEL):
            panel = slice(first, first + _PANEL)
            targets = torch.addmm(w[panel], coupling[panel], errors, alpha=-1)
            moves = torch.empty_like(targets)
            moves_by_row = moves.mT
            steps = zip(targets, w[panel], moves, coupling[panel, panel], strict=True)
            for done, (target, column, move, weights) in enumerate(steps):
                if done:
                    target.addmv_(moves_by_row[:, :done], weights[:done], alpha=-1)
                rounded = _nearest(target, self.scales[first + done], self.element)
                torch.sub(rounded, column, out=move)
                column.copy_(rounded)
            errors[panel] += moves


def _column_axes(q: QuantizedTensor, hessian: Tensor) -> list[int]:
    """Returns the input axes: the quantized one, or all but those of the outputs."""
    axes = axes_of(q.axis)
    size = hessian.shape[-1] if hessian.dim() in (2, 3) else None
    # A transposed convolution's weight is [inputs, outputs, taps...], and a row of it has a gap.
    last = 0 if axes[:2] == (0, 2) else axes[-1]
    options = [[last], list(range(q.batch_dims + 1, q.ndim))]
    matching = [axes for axes in options if axes and math.prod(q.shape[n] for n in axes) == size]
    fits = bool(matching) and hessian.shape[-2] == size
    if fits and hessian.dim() == 3:  # Each Hessian serves an equal part of axis 0.
        fits = 0 not in matching[0] and len(hessian) > 0 and q.shape[0] % len(hessian) == 0
    if not fits:
        raise ArgumentError(
            f"For a weight of shape {tuple(q.shape)}, hessian is X^T X, of shape "
            f"{(q.shape[last],) * 2}, or one of those for each expert, not {tuple(hessian.shape)}."
        )
    return matching[0]


def _scale_offsets(q: QuantizedTensor, axes: Sequence[int]) -> Tensor:
    """Returns, for each index over these axes, the offset of its scale in the flat grid."""
    extents = extents_of(q)
    steps = torch.zeros((), dtype=torch.int64, device="cpu")
    counts = [1 if e == -1 else ceil_div(n, e) for n, e in zip(q.shape, extents, strict=True)]
    for axis in axes:
        size, extent = q.shape[axis], extents[axis]
        along = torch.arange(size, device="cpu") // (size if extent == -1 else extent)
        steps = steps[..., None] + along * math.prod(counts[axis + 1 :])
    return steps.reshape(-1)


def _column_order(cells: Tensor, diagonal: Tensor) -> tuple[Tensor, list[int], list[int]]:
    """Returns the order of the columns, and each block's scale offset and size in that order."""
    blocks = torch.unique(cells, return_inverse=True)[1]
    order = diagonal.argsort(descending=True, stable=True)
    order = order[blocks[order].argsort(stable=True)]
    peaks = _reduce_over_blocks(diagonal, blocks, "amax")
    order = order[peaks[order].argsort(descending=True, stable=True)]
    block_cells, sizes = cells[order].unique_consecutive(return_counts=True)
    return order, block_cells.tolist(), sizes.tolist()


def _scales_of(q: QuantizedTensor, cells: Tensor, global_scale: Tensor) -> _Scales:
    record = format_of(q.scheme.scale)
    stored = as_bytes(q.scale).reshape(-1)[cells][None]
    step = stored if record.name == "float32" else codec.decode(stored, record) * global_scale
    if q.zero_point is None:
        return _Scales(step, stored, torch.zeros_like(step))
    zero = as_bytes(q.zero_point).reshape(-1)[cells][None]
    return _Scales(step, stored, codec.decode(zero, format_of(q.scheme.element)))


def _compensated(
    x: Tensor, hessian: Tensor, q: QuantizedTensor, keep_scales: bool
) -> QuantizedTensor:
    """Runs GPTQ from `q`, the usual result. Its global scale stays, or with `keep_scales` all."""
    columns = _column_axes(q, hessian)
    rows = [axis for axis in range(q.ndim) if axis not in columns]
    hessians = hessian.reshape(-1, *hessian.shape[-2:])
    arranged = x.permute(*rows, *columns)
    matrices = arranged.reshape(len(hessians), -1, hessians.shape[-1]).clone()
    # A cell is a place in the flat grid of scales: a row's offset plus a column's.
    row_cells = _scale_offsets(q, rows).view(len(hessians), -1)
    column_cells = _scale_offsets(q, columns)
    global_scale = x.new_ones(()) if q.global_scale is None else q.global_scale
    global_scales = with_trailing_axes(global_scale, len(rows))
    global_scales = global_scales.expand(arranged.shape[: len(rows)]).reshape(row_cells.shape)
    # The groups of a convolution are rounded one by one, and cannot each choose a common scale.
    keep_scales |= len(row_cells.unique()) < sum(len(cells.unique()) for cells in row_cells)
    stored = as_bytes(q.scale).clone(memory_format=torch.contiguous_format)
    zero = torch.zeros_like(stored, dtype=torch.float32)
    for matrix, matrix_hessian, cells, global_scale in zip(
        matrices, hessians, row_cells, global_scales, strict=True
    ):
        matrix_hessian = _normalized(matrix_hessian, x.device)
        order, blocks, sizes = _column_order(column_cells, matrix_hessian.diagonal().cpu())
        distinct, row_blocks = torch.unique(cells, return_inverse=True)
        order, cells, row_blocks = (t.to(x.device) for t in (order, cells, row_blocks))
        shared = row_blocks if len(distinct) < len(cells) else None
        with torch.inference_mode():  # It makes each of the many small operations quicker.
            ordered_hessian = matrix_hessian[order].index_select(1, order)
            rounder = _Rounder(matrix.mT[order], ordered_hessian, q.scheme, global_scale, shared)
            start = 0
            for block, size in zip(blocks, sizes, strict=True):
                fixed = _scales_of(q, cells + block, global_scale) if keep_scales else None
                scales = rounder.block(start, start + size, fixed)
                stored.view(-1)[cells + block] = scales.stored[0]
                zero.view(-1)[cells + block] = scales.zero[0]
                start += size
            for _ in range(_SWEEPS):
                rounder.refine()
        matrix[:, order] = rounder.w.mT
    values = matrices.view(arranged.shape).permute(inverse([*rows, *columns]))
    zero_point = zero if q.scheme.zero_point else None
    chosen = ScaleOptions(scale=stored, global_scale=q.global_scale, zero_point=zero_point)
    return scaled_and_rounded(QuantizedTensor, values, q.scheme, q.axis, q.batch_dims, chosen)


def quantize_with_gptq(
    hessian: Tensor,
    x: Tensor | QuantizedTensor,
    scheme: Scheme,
    axis: int | Sequence[int],
    batch_dims: int,
    options: ScaleOptions,
) -> QuantizedTensor:
    """Quantizes a weight so that its layer's output changes least. `hessian` is X^T X."""
    check_tensor(hessian, "hessian")
    if options.is_stochastic:
        raise ArgumentError("hessian= chooses each code, so the rounding cannot be stochastic too.")
    x = x.dequantize() if isinstance(x, QuantizedTensor) else x
    usual = scaled_and_rounded(QuantizedTensor, x, scheme, axis, batch_dims, options)
    if x.is_meta or x.numel() == 0 or x.dim() == 0:
        return usual
    values, hessian = x.detach().float(), hessian.detach()
    if hessian.numel() and not torch.stack(hessian.aminmax()).isfinite().all():  # It makes no copy.
        raise ArgumentError(
            "hessian holds NaN or infinity. Sum X^T X in float32, on finite inputs."
        )
    if not values.isfinite().all():
        raise ArgumentError("x holds NaN or infinity, which hessian= would spread along its row.")
    q = usual
    if q.global_scale is not None and not options.fixes_scales:
        with_headroom = ScaleOptions(global_scale=q.global_scale * HEADROOM)
        q = scaled_and_rounded(QuantizedTensor, values, scheme, axis, batch_dims, with_headroom)
    # Without global_scale=, a two-level scheme takes scale= as its global scale.
    scale_is_global = scheme.global_scale and options.global_scale is None
    keep_scales = options.scale is not None and not scale_is_global
    with torch.autocast(x.device.type, enabled=False):
        result = _compensated(values, hessian, q, keep_scales)
    return result._with(dtype=usual.dtype, _links=usual._links)
