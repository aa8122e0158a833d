"""GPTQ (Frantar et al., 2022): each column's error is carried into the columns still to come.

There are three changes to the paper's method. Whole blocks, and the columns inside each,
are taken in falling order of the Hessian's diagonal, so no permutation has to be stored. A block
is rounded under several scales, of which each row keeps the one that moves the output least. Last,
coordinate descent revisits each code, now that the columns after it are rounded too.

This file turns a weight of any shape into the matrices that `gptq_matrix.py` rounds. A value's
scale lies in the flattened grid of scales at its row's offset plus its column's.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.kernels import codec
from dtype_bridge.tensors.layout import axes_of, block_counts
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.rounding.gptq_matrix import (
    BlockScales,
    MatrixRounder,
    normalized,
    reduce_in_groups,
)
from dtype_bridge.tensors.scaling import ScaleOptions, scaled_and_rounded
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import (
    as_bytes,
    check_tensor,
    format_of,
    inverse,
    with_trailing_axes,
)
from dtype_bridge.tensors.views.shapes import block_extents_of

_SWEEPS = 2  # Of coordinate descent. The first gains the most, and a third next to nothing.
HEADROOM = 1.5  # The global scale is this much larger, so that the largest block's scale can grow.


class _Block(NamedTuple):
    """Columns that share their scales: those from `start` to `end` in the order of rounding."""

    start: int
    end: int
    scale_offset: int


class _ColumnOrder(NamedTuple):
    columns: Tensor  # Their indexes, in the order of rounding.
    blocks: list[_Block]


def _input_axis(q: QuantizedTensor) -> int:
    """Returns the axis of the weight `q` that counts its input features or channels."""
    quantized_axes = axes_of(q.axis)
    # A transposed convolution's weight [inputs, outputs, taps...] is quantized along (0, 2, ...).
    is_transposed_convolution = quantized_axes[:2] == (0, 2)
    return 0 if is_transposed_convolution else quantized_axes[-1]


def _axes_holding(q: QuantizedTensor, column_count: int) -> list[int]:
    """Returns the axes of the weight `q` whose sizes multiply to a Hessian's `column_count`.

    That is the input axis alone, as K in [N, K], or else all axes after the output axis, as C, H
    and W in [N, C, H, W]. The result is [] if neither fits.
    """
    input_axis = _input_axis(q)
    if q.shape[input_axis] == column_count:
        return [input_axis]
    output_axis = q.batch_dims  # It follows the batch axes, such as that of experts.
    if math.prod(q.shape[output_axis + 1 :]) == column_count:
        return list(range(output_axis + 1, q.ndim))
    return []


def _column_axes(q: QuantizedTensor, hessian: Tensor) -> list[int]:
    """Returns the axes of the weight `q` that the Hessian's columns stand for.

    `hessian` is [columns, columns], or has a leading axis of experts or groups. It raises if that
    shape does not fit the weight.
    """
    is_square = hessian.dim() in (2, 3) and hessian.shape[-2] == hessian.shape[-1]
    axes = _axes_holding(q, column_count=hessian.shape[-1]) if is_square else []
    if axes and hessian.dim() == 2:
        return axes
    # Each of several Hessians serves an equal part of axis 0, so that axis must not hold columns.
    if axes and 0 not in axes:
        hessian_count = len(hessian)
        if hessian_count > 0 and q.shape[0] % hessian_count == 0:
            return axes
    size = q.shape[_input_axis(q)]
    raise ArgumentError(
        f"For a weight of shape {tuple(q.shape)}, hessian is X^T X, of shape "
        f"{(size, size)}, or one of those for each expert, not {tuple(hessian.shape)}."
    )


def _scale_offsets(q: QuantizedTensor, axes: Sequence[int]) -> Tensor:
    """Returns what each position along `axes` adds to its scale's index in the flattened grid.

    For [2, 4] in blocks of 2 along axis 1, `axes` [0] gives [0, 2] and `axes` [1] gives
    [0, 0, 1, 1]. Several axes are flattened into one result.
    """
    extents = block_extents_of(q)  # How many values share a scale on each axis. -1 is all of them.
    grid = block_counts(q.shape, extents)  # The shape of the scales.
    offsets = torch.zeros((), dtype=torch.int64, device="cpu")
    for axis in axes:
        size = q.shape[axis]
        block_size = size if extents[axis] == -1 else extents[axis]
        block_indexes = torch.arange(size, device="cpu") // block_size
        grid_stride = math.prod(grid[axis + 1 :])
        # Each axis adds a dimension, so the result has every combination of indexes.
        offsets = offsets[..., None] + block_indexes * grid_stride
    return offsets.reshape(-1)


def _column_order(column_offsets: Tensor, diagonal: Tensor) -> _ColumnOrder:
    """Sorts the blocks by their largest diagonal entry, and each block's columns by their own.

    Columns with the same entry in `column_offsets` share their scales, and so form a block.
    """
    _, block_of_column = torch.unique(column_offsets, return_inverse=True)
    peak_of_block = reduce_in_groups(diagonal, block_of_column, "amax")  # One for each column.
    # Three stable sorts order the columns by their block's peak, then by block, so that blocks
    # with equal peaks do not interleave, and then by their own diagonal entry.
    order = diagonal.argsort(descending=True, stable=True)
    order = order[block_of_column[order].argsort(stable=True)]
    order = order[peak_of_block[order].argsort(descending=True, stable=True)]
    block_offsets, block_sizes = column_offsets[order].unique_consecutive(return_counts=True)
    blocks = []
    start = 0
    for offset, size in zip(block_offsets.tolist(), block_sizes.tolist(), strict=True):
        blocks.append(_Block(start, end=start + size, scale_offset=offset))
        start += size
    return _ColumnOrder(order, blocks)


def _row_groups(row_offsets: Tensor, device: torch.device) -> Tensor | None:
    """Returns a group number for each row, which is equal for rows that share their scales.

    Rows do so in 128 x 128 blocks, and then have the same offset into the scales: the offsets
    [0, 0, 4, 4] give [0, 0, 1, 1]. The result is None if each row has its own scales.
    """
    distinct_offsets, group_of_row = torch.unique(row_offsets, return_inverse=True)
    rows_share_scales = len(distinct_offsets) < len(row_offsets)
    return group_of_row.to(device) if rows_share_scales else None


def _scales_at(q: QuantizedTensor, offsets: Tensor, global_scale: Tensor) -> BlockScales:
    """Returns the scales that `q` has at these offsets, as the only candidate.

    `offsets` [rows] index its flattened grid of scales, and `global_scale` is [rows] too. Each
    field of the result is [1, rows].
    """
    scale_format = format_of(q.scheme.scale)
    stored_scales = as_bytes(q.scale).reshape(-1)[offsets][None]  # The new axis counts candidates.
    step = stored_scales  # What a code of 1 is worth.
    if scale_format.name != "float32":  # Then the scales are 8-bit codes.
        step = codec.decode(stored_scales, scale_format) * global_scale
    if q.zero_point is None:
        return BlockScales(step, stored_scales, torch.zeros_like(step))
    zero_codes = as_bytes(q.zero_point).reshape(-1)[offsets][None]
    return BlockScales(step, stored_scales, codec.decode(zero_codes, format_of(q.scheme.element)))


class _WeightRounder:
    """Rounds the matrices of one weight, and gathers the scales that they take."""

    def __init__(self, start: QuantizedTensor, column_offsets: Tensor, keep_scales: bool) -> None:
        """Starts from the scales of `start`, which is the weight rounded to the nearest.

        With `keep_scales`, GPTQ rounds under those, and does not choose its own. `column_offsets`
        has what each column adds to the index of its scale in the flattened grid.
        """
        self.start = start
        self.column_offsets = column_offsets
        self.keep_scales = keep_scales
        self.scales = as_bytes(start.scale).clone(memory_format=torch.contiguous_format)
        self.zero_points = torch.zeros_like(self.scales, dtype=torch.float32)

    def round_matrix(
        self, matrix: Tensor, hessian: Tensor, row_offsets: Tensor, global_scale: Tensor
    ) -> None:
        """Rounds `matrix` [rows, columns] in place, and writes to `scales` and `zero_points`.

        `hessian` is [columns, columns]. `row_offsets` and `global_scale` are [rows]. A row's offset
        plus a block's is the index of their scale in the flattened `self.scales`.
        """
        device = matrix.device
        hessian = normalized(hessian, device)
        # The blocks, and the columns in each, go in falling order of the Hessian's diagonal.
        order = _column_order(self.column_offsets, hessian.diagonal().cpu())
        columns = order.columns.to(device)
        row_groups = _row_groups(row_offsets, device)
        row_offsets = row_offsets.to(device)

        with torch.inference_mode():  # It makes each of the many small operations quicker.
            ordered_hessian = hessian[columns].index_select(1, columns)
            # The rounder takes a copy as [columns, rows], with the columns in rounding order.
            rounder = MatrixRounder(
                matrix.mT[columns], ordered_hessian, self.start.scheme, global_scale, row_groups
            )
            for block in order.blocks:
                self._round_block(rounder, block, offsets=row_offsets + block.scale_offset)
            # Coordinate descent then improves the codes under those scales.
            for _ in range(_SWEEPS):
                rounder.refine()
        matrix[:, columns] = rounder.weight.mT

    def _round_block(self, rounder: MatrixRounder, block: _Block, offsets: Tensor) -> None:
        """Rounds a block of columns, and stores the scale and zero point that each row took.

        `offsets` [rows] has the index of each row's scale for this block, in the flattened grid.
        """
        fixed = _scales_at(self.start, offsets, rounder.global_scale) if self.keep_scales else None
        chosen = rounder.round_block(block.start, block.end, fixed)
        # The fields of `chosen` are [1, rows]: one scale is left of each row's candidates.
        self.scales.view(-1)[offsets] = chosen.stored[0]
        self.zero_points.view(-1)[offsets] = chosen.zero_point[0]

    def chosen_scales(self) -> ScaleOptions:
        """Returns the scales that the matrices took, as arguments for `quantize`."""
        return ScaleOptions(
            scale=self.scales,
            global_scale=self.start.global_scale,
            zero_point=self.zero_points if self.start.scheme.zero_point else None,
        )


def _matrices_share_a_scale(row_offsets: Tensor) -> bool:
    """Returns whether rows of two different matrices use the same scales.

    `row_offsets` [matrices, rows] has each row's offset into the flattened grid of scales.
    """
    # An offset that two matrices have in common counts twice here, but only once over all of them.
    distinct_within_matrices = sum(len(offsets.unique()) for offsets in row_offsets)
    return len(row_offsets.unique()) < distinct_within_matrices


def _global_scale_of_rows(q: QuantizedTensor, row_axes: list[int]) -> Tensor:
    """Returns each row's global scale, or 1 if the scheme has none, in the shape of `row_axes`."""
    global_scale = q.global_scale
    if global_scale is None:
        global_scale = torch.ones((), dtype=torch.float32, device=q.device)
    row_shape = [q.shape[axis] for axis in row_axes]
    return with_trailing_axes(global_scale, len(row_axes)).expand(row_shape)


def _run_gptq(
    x: Tensor, hessian: Tensor, start: QuantizedTensor, keep_scales: bool
) -> QuantizedTensor:
    """Returns the weight `x` rounded with GPTQ, in the scheme and layout of `start`.

    `start` is `x` rounded to the nearest. Its global scale is kept, and with `keep_scales` so are
    all its other scales. `hessian` is [columns, columns], or has a leading axis of experts or
    groups.
    """
    column_axes = _column_axes(start, hessian)
    row_axes = [axis for axis in range(start.ndim) if axis not in column_axes]
    # The weight becomes [matrices, rows, columns], with one matrix for each Hessian.
    hessians = hessian.reshape(-1, *hessian.shape[-2:])
    rows_first = x.permute(*row_axes, *column_axes)
    matrices = rows_first.reshape(len(hessians), -1, hessians.shape[-1]).clone()
    # These two are [matrices, rows].
    row_offsets = _scale_offsets(start, row_axes).view(len(hessians), -1)
    global_scales = _global_scale_of_rows(start, row_axes).reshape(row_offsets.shape)

    # The groups of a convolution are rounded one by one, and cannot each choose a common scale.
    keep_scales = keep_scales or _matrices_share_a_scale(row_offsets)
    rounder = _WeightRounder(start, _scale_offsets(start, column_axes), keep_scales)
    for index, matrix in enumerate(matrices):
        rounder.round_matrix(matrix, hessians[index], row_offsets[index], global_scales[index])

    # The matrices go back to the shape and the order of axes of `x`.
    values = matrices.view(rows_first.shape).permute(inverse([*row_axes, *column_axes]))
    # They now lie on the grids of the chosen scales, so plain rounding finds their codes.
    return scaled_and_rounded(
        QuantizedTensor, values, start.scheme, start.axis, start.batch_dims, rounder.chosen_scales()
    )


def _check_finite(values: Tensor, hessian: Tensor) -> None:
    """Refuses NaN or infinity in the weight or in the Hessian."""
    # Unlike isfinite(), aminmax() makes no copy of the Hessian.
    if hessian.numel() and not torch.stack(hessian.aminmax()).isfinite().all():
        raise ArgumentError(
            "hessian holds NaN or infinity. Sum X^T X in float32, on finite inputs."
        )
    if not values.isfinite().all():
        raise ArgumentError("x holds NaN or infinity, which hessian= would spread along its row.")


def _keeps_given_scale(scheme: Scheme, options: ScaleOptions) -> bool:
    """Returns whether `options` fix the scales that GPTQ would otherwise choose."""
    # Without global_scale=, a two-level scheme takes scale= as its global scale.
    scale_is_global = scheme.global_scale and options.global_scale is None
    return options.scale is not None and not scale_is_global


def quantize_with_gptq(
    hessian: Tensor,
    x: Tensor | QuantizedTensor,
    scheme: Scheme,
    axis: int | Sequence[int],
    batch_dims: int,
    options: ScaleOptions,
) -> QuantizedTensor:
    """Quantizes the weight `x` so that its layer's output changes least.

    `hessian` is X^T X for the layer's inputs X. The other arguments are those of `quantize`, and
    scales that `options` fix are kept. A meta, empty or scalar weight is only rounded to the
    nearest. NaN, infinity and stochastic rounding are refused.
    """
    check_tensor(hessian, "hessian")
    if options.is_stochastic:
        raise ArgumentError("hessian= chooses each code, so the rounding cannot be stochastic too.")
    if isinstance(x, QuantizedTensor):
        x = x.dequantize()
    without_gptq = scaled_and_rounded(QuantizedTensor, x, scheme, axis, batch_dims, options)
    if x.is_meta or x.numel() == 0 or x.dim() == 0:
        return without_gptq
    values = x.detach().float()
    hessian = hessian.detach()
    _check_finite(values, hessian)

    start = without_gptq  # GPTQ keeps the layout and the global scale of this tensor.
    if without_gptq.global_scale is not None and not options.fixes_scales:
        # A larger global scale leaves room for GPTQ to choose larger block scales.
        with_headroom = ScaleOptions(global_scale=without_gptq.global_scale * HEADROOM)
        start = scaled_and_rounded(QuantizedTensor, values, scheme, axis, batch_dims, with_headroom)
    with torch.autocast(x.device.type, enabled=False):
        result = _run_gptq(values, hessian, start, keep_scales=_keeps_given_scale(scheme, options))
    # The result stands for `x`, so it takes its dtype and its gradient, not those of `values`.
    return result._with(dtype=without_gptq.dtype, _links=without_gptq._links)
