"""GPTQ (Frantar et al., 2022): each column's error is carried into the columns still to come.

There are three changes to the paper's method. Whole blocks, and the columns inside each,
are taken in falling order of the Hessian's diagonal, so no permutation has to be stored. A block
is rounded under several scales, of which each row keeps the one that moves the output least. Last,
coordinate descent revisits each code, now that the columns after it are rounded too.
"""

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
from dtype_bridge.tensors.storage import as_bytes, check_tensor, format_of, inverse
from dtype_bridge.tensors.views.shapes import extents_of

_DAMPING = 0.01, 0.1, 1.0  # Of the mean diagonal. Each is tried until the Hessian factorizes.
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
    """The values that `x` decodes to, without the trip through codes."""
    x = x / scales.step
    if element.kind == "int":
        x = x.round_().add_(scales.zero).clamp_(element.min, element.max).sub_(scales.zero)
        return x.mul_(scales.step)
    x = x.clamp_(-element.max, element.max)
    binade = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = binade.clamp_(min=element.smallest_normal).mul_(element.eps)
    return x.div_(spacing).round_().mul_(spacing).mul_(scales.step)


def _candidates(low: Tensor, high: Tensor, scheme: Scheme, level: Tensor) -> _Scales:
    element, record = format_of(scheme.element), format_of(scheme.scale)
    if record.name == "float32":
        shares = low.new_tensor(_SHARES)[:, None]
        step, zero = wide_scale(low * shares, high * shares, element, scheme.zero_point, "nearest")
        return _Scales(step, step, codec.decode(zero, element) * scheme.zero_point)
    usual = codec.encode(torch.maximum(-low, high) / element.max / level, record)
    steps = usual.new_tensor(_STEPS if record.has_zero else _POWERS, dtype=torch.int32)[:, None]
    codes = (usual + steps).clamp(1, codec.max_code(record)).to(torch.uint8)
    step = (codec.decode(codes, record) * level).clamp(min=torch.finfo().tiny)
    return _Scales(step, codes, torch.zeros_like(step))


def _damped(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """The damped Hessian, and the upper triangular U whose U^T U is its inverse."""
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
    """Rounds w [columns, candidates, rows] in place, and gives each column's weighted error."""
    errors = torch.empty_like(w)
    flat, flat_errors = w.flatten(1), errors.flatten(1)
    for column in range(len(w)):
        if column:
            flat[column].addmv_(flat_errors[:column].mT, upper[:column, column], alpha=-1)
        rounded = _nearest(w[column], scales, element)
        torch.sub(w[column], rounded, out=errors[column]).div_(upper[column, column])
        w[column] = rounded
    return errors


def _over_blocks(values: Tensor, owners: Tensor | None, how: str) -> Tensor:
    """Gives each row the sum or the extreme of all the rows that share its scale."""
    if owners is None:
        return values
    index = owners.expand(values.shape)
    totals = torch.zeros_like(values).scatter_reduce_(-1, index, values, how, include_self=False)
    return totals.gather(-1, index)


class _Rounder:
    """Rounds one matrix [columns, rows] in place. Its columns are in the order of their turns."""

    def __init__(
        self, w: Tensor, hessian: Tensor, scheme: Scheme, level: Tensor, owners: Tensor | None
    ) -> None:
        self.w, self.wide = w, w.clone()
        self.hessian, self.upper = _damped(hessian)
        self.scales: list[_Scales] = []  # Of each column that has been rounded.
        self.scheme, self.element = scheme, format_of(scheme.element)
        self.level, self.owners = level, owners
        self.errors = torch.empty_like(w)
        self.reached = 0  # The columns before `reached` have every error so far.

    def _reach(self, start: int, end: int) -> None:
        """Brings the errors of all the columns before `start` into those up to `end`."""
        if end > self.reached:
            ahead = slice(max(self.reached, start), max(end, start + _PANEL))
            self.w[ahead].addmm_(self.upper[:start, ahead].mT, self.errors[:start], alpha=-1)
            self.reached = ahead.stop

    def _best(self, losses: Tensor) -> Tensor:
        return _over_blocks(losses, self.owners, "sum").nan_to_num(math.inf).argmin(0)

    def _scales(self, start: int, end: int) -> _Scales:
        block = self.w[start:end]
        low = _over_blocks(block.amin(0).clamp(max=0), self.owners, "amin")
        high = _over_blocks(block.amax(0).clamp(min=0), self.owners, "amax")
        scales = _candidates(low, high, self.scheme, self.level)
        if end - start <= _TRIED_IN_FULL:
            return scales
        weights = self.upper.diagonal()[start:end].pow(-2)
        losses = [
            weights @ (block - _nearest(block, _Scales(*one), self.element)).square_()
            for one in zip(*scales, strict=True)
        ]
        return scales.picked(self._best(torch.stack(losses)))

    def block(self, start: int, end: int, fixed: _Scales | None) -> _Scales:
        """Rounds the columns that share a scale, and gives the scale that each row took."""
        self._reach(start, end)
        scales = fixed or self._scales(start, end)
        for first in range(start, end, _TRIED_IN_FULL):
            panel = slice(first, min(first + _TRIED_IN_FULL, end))
            trials = self.w[panel, None].repeat(1, len(scales.step), 1)
            errors = _round_panel(trials, self.upper[panel, panel], scales, self.element)
            best = self._best(errors.square().sum(0))
            index = best.expand(len(trials), 1, -1)
            self.w[panel], self.errors[panel] = (t.gather(1, index)[:, 0] for t in (trials, errors))
            scales, ahead = scales.picked(best), slice(panel.stop, self.reached)
            self.w[ahead].addmm_(self.upper[panel, ahead].mT, self.errors[panel], alpha=-1)
        self.scales += [scales] * (end - start)
        return scales

    def refine(self) -> None:
        """Moves each value in turn to the code that is best given all the others."""
        w, diagonal = self.w, self.hessian.diagonal()[:, None]
        coupling, errors = self.hessian / diagonal, torch.sub(w, self.wide, out=self.errors)
        for first in range(0, len(w), _PANEL):
            panel = slice(first, first + _PANEL)
            targets = torch.addmm(w[panel], coupling[panel], errors, alpha=-1)
            moves = torch.empty_like(targets)
            for done, target in enumerate(targets):
                column = first + done
                if done:
                    target.addmv_(moves[:done].mT, coupling[column, first:column], alpha=-1)
                rounded = _nearest(target, self.scales[column], self.element)[0]
                torch.sub(rounded, w[column], out=moves[done])
                w[column] = rounded
            errors[panel] += moves


def _column_axes(q: QuantizedTensor, hessian: Tensor) -> list[int]:
    """The axes that the inputs run along: the quantized one, or all but those of the outputs."""
    axes, size = axes_of(q.axis), hessian.shape[-1] if hessian.dim() in (2, 3) else None
    # A transposed convolution's weight is [inputs, outputs, taps...], and a row of it has a gap.
    last = 0 if axes[:2] == (0, 2) else axes[-1]
    options = [[last], list(range(q.batch_dims + 1, q.ndim))]
    matching = [axes for axes in options if axes and math.prod(q.shape[n] for n in axes) == size]
    stacked = hessian.dim() == 3 and bool(matching)
    if (
        not matching
        or hessian.shape[-2] != size
        or (stacked and (0 in matching[0] or not len(hessian) or q.shape[0] % len(hessian)))
    ):
        raise ArgumentError(
            f"For a weight of shape {tuple(q.shape)}, hessian is X^T X, of shape "
            f"{(q.shape[last],) * 2}, or one of those for each expert, not {tuple(hessian.shape)}."
        )
    return matching[0]


def _cells(q: QuantizedTensor, axes: Sequence[int]) -> Tensor:
    """For each index of these axes, how far it moves a value's scale in the flat grid."""
    extents, steps = extents_of(q), torch.zeros((), dtype=torch.int64, device="cpu")
    counts = [1 if e == -1 else -(-n // e) for n, e in zip(q.shape, extents, strict=True)]
    for axis in axes:
        size, extent = q.shape[axis], extents[axis]
        along = torch.arange(size, device="cpu") // (size if extent == -1 else extent)
        steps = steps[..., None] + along * math.prod(counts[axis + 1 :])
    return steps.reshape(-1)


def _turns(cells: Tensor, diagonal: Tensor) -> tuple[Tensor, list[int], list[int]]:
    """The order of the columns, and the cell and the size of each block in that order."""
    blocks = torch.unique(cells, return_inverse=True)[1]
    order = diagonal.argsort(descending=True, stable=True)
    order = order[blocks[order].argsort(stable=True)]
    peaks = _over_blocks(diagonal, blocks, "amax")
    order = order[peaks[order].argsort(descending=True, stable=True)]
    block_cells, sizes = cells[order].unique_consecutive(return_counts=True)
    return order, block_cells.tolist(), sizes.tolist()


def _scales_of(q: QuantizedTensor, cells: Tensor, level: Tensor) -> _Scales:
    record, stored = format_of(q.scheme.scale), as_bytes(q.scale).reshape(-1)[cells][None]
    step = stored if record.name == "float32" else codec.decode(stored, record) * level
    if q.zero_point is None:
        return _Scales(step, stored, torch.zeros_like(step))
    zero = as_bytes(q.zero_point).reshape(-1)[cells][None]
    return _Scales(step, stored, codec.decode(zero, format_of(q.scheme.element)))


def _compensated(x: Tensor, hessian: Tensor, q: QuantizedTensor, keep: bool) -> QuantizedTensor:
    """`q` is the usual result, whose global scale stays. With `keep`, all its scales do."""
    columns = _column_axes(q, hessian)
    rows = [axis for axis in range(q.ndim) if axis not in columns]
    hessians, arranged = hessian.reshape(-1, *hessian.shape[-2:]), x.permute(*rows, *columns)
    matrices = arranged.reshape(len(hessians), -1, hessians.shape[-1]).clone()
    row_cells, column_cells = _cells(q, rows).view(len(hessians), -1), _cells(q, columns)
    level = x.new_ones(()) if q.global_scale is None else q.global_scale
    levels = level.reshape(*level.shape, *[1] * (len(rows) - level.dim()))
    levels = levels.expand(arranged.shape[: len(rows)]).reshape(row_cells.shape)
    # The groups of a convolution are rounded one by one, and cannot each choose a common scale.
    keep |= len(row_cells.unique()) < sum(len(cells.unique()) for cells in row_cells)
    stored = as_bytes(q.scale).clone(memory_format=torch.contiguous_format)
    zero = torch.zeros_like(stored, dtype=torch.float32)
    for matrix, h, cells, level in zip(matrices, hessians, row_cells, levels, strict=True):
        h = h.to(x.device, torch.float64 if h.dtype == torch.float64 else torch.float32)
        h = (h / h.abs().amax().clamp(min=torch.finfo().tiny)).float()
        order, blocks, sizes = _turns(column_cells, h.diagonal().cpu())
        distinct, owners = torch.unique(cells, return_inverse=True)
        order, cells, owners = (t.to(x.device) for t in (order, cells, owners))
        shared = owners if len(distinct) < len(cells) else None
        rounder, start = _Rounder(matrix.mT[order], h[order][:, order], q.scheme, level, shared), 0
        for block, size in zip(blocks, sizes, strict=True):
            fixed = _scales_of(q, cells + block, level) if keep else None
            scales, start = rounder.block(start, start + size, fixed), start + size
            stored.view(-1)[cells + block], zero.view(-1)[cells + block] = (
                scales.stored[0],
                scales.zero[0],
            )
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
    check_tensor(hessian, "hessian")
    if options.is_stochastic:
        raise ArgumentError("hessian= chooses each code, so the rounding cannot be stochastic too.")
    x = x.dequantize() if isinstance(x, QuantizedTensor) else x
    usual = scaled_and_rounded(QuantizedTensor, x, scheme, axis, batch_dims, options)
    if x.is_meta or x.numel() == 0 or x.dim() == 0:
        return usual
    values, hessian = x.detach().float(), hessian.detach()
    if not hessian.isfinite().all():
        raise ArgumentError(
            "hessian holds NaN or infinity. Sum X^T X in float32, on finite inputs."
        )
    if not values.isfinite().all():
        raise ArgumentError("x holds NaN or infinity, which hessian= would spread along its row.")
    q = usual
    if q.global_scale is not None and not options.fixes_scales:
        roomy = ScaleOptions(global_scale=q.global_scale * HEADROOM)
        q = scaled_and_rounded(QuantizedTensor, values, scheme, axis, batch_dims, roomy)
    keep = options.scale is not None and (
        not scheme.global_scale or options.global_scale is not None
    )
    with torch.autocast(x.device.type, enabled=False):
        result = _compensated(values, hessian, q, keep)
    return result._with(dtype=usual.dtype, _links=usual._links)
