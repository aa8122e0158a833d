"""Between a model's stacks of experts and the matrices that a checkpoint has for each expert."""

import contextlib
import typing
import warnings
from collections.abc import Callable, Sequence

import torch

from dtype_bridge.dtypes.errors import ArgumentError, CheckpointError
from dtype_bridge.layouts.stored import Value, dequantized
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import with_block
from dtype_bridge.tensors.views.joining import cat, stack
from dtype_bridge.tensors.views.shapes import block_extents_of, with_row_scales

# For each name that publishers give an expert's matrix, the stacks that it may be in, and as which
# part of them.
PARTS = {
    "gate_proj": (("gate_up_proj", 0),),
    "w1": (("gate_up_proj", 0),),
    "up_proj": (("gate_up_proj", 1), ("up_proj", 0)),
    "w3": (("gate_up_proj", 1), ("up_proj", 0)),
    "down_proj": (("down_proj", 0),),
    "w2": (("down_proj", 0),),
}


def _tensor_scale(q: QuantizedTensor) -> torch.Tensor | None:
    """Returns the scale that covers the whole tensor, if the scheme has one."""
    has_block_scales = bool(q.scheme.block)  # Without blocks, `scale` is the whole tensor's.
    return q.global_scale if has_block_scales else q.scale


def _with_tensor_scale_per_row(q: QuantizedTensor) -> QuantizedTensor:
    """Repeats the tensor-level scale for each row, so that `q` can be joined to another."""
    rows = q.shape[0]
    if q.global_scale is not None:
        return q._with(global_scale=q.global_scale.expand(rows))
    # Its one plain scale becomes a scale for each row, which is a block of -1.
    scale = q.scale.expand(rows, 1)
    zero_point = None if q.zero_point is None else q.zero_point.expand(rows, 1)
    return q._with(scheme=with_block(q.scheme, -1), scale=scale, zero_point=zero_point)


def _share_tensor_scale(parts: Sequence[QuantizedTensor]) -> bool:
    """Returns whether an expert's gate and up have the same tensor-level scale."""
    return not any(_tensor_scale(q) != _tensor_scale(parts[0]) for q in parts)


def _ends_inside_block(matrix: QuantizedTensor) -> bool:
    """Returns whether the matrix has 2D blocks, and its rows do not fill the last of them."""
    if len(matrix.scheme.block) != 2:
        return False
    block_rows = block_extents_of(matrix)[0]
    return matrix.shape[0] % block_rows != 0


def _map_matrices(
    function: Callable[[QuantizedTensor], QuantizedTensor],
    experts: Sequence[Sequence[QuantizedTensor]],
) -> list[list[QuantizedTensor]]:
    """Returns the experts, with the function applied to each matrix of each."""
    return [list(map(function, parts)) for parts in experts]


def _quantized_stack(experts: Sequence[Sequence[QuantizedTensor]]) -> QuantizedTensor:
    """Joins each expert's matrices along N, and stacks the experts as [E, N, K].

    Each expert is [gate, up], or a single matrix. Scales are repeated for each row if a 2D block
    would span the gate and up, or if those two have different tensor-level scales.

    E counts the experts, N an expert's outputs, and K its inputs. Each matrix is [outputs, K], and
    all have the same shape and scheme.
    """
    first = experts[0][0]
    has_gate = len(experts[0]) > 1
    if has_gate and _ends_inside_block(first):  # A block would span the gate and the up.
        experts = _map_matrices(with_row_scales, experts)
    # Scales on the meta device have no values to compare.
    has_tensor_scales = _tensor_scale(first) is not None and not first.data.is_meta
    if has_tensor_scales and not all(map(_share_tensor_scale, experts)):
        experts = _map_matrices(_with_tensor_scale_per_row, experts)
    return stack([cat(parts) for parts in experts])


def _dequantized_stack(experts: Sequence[Sequence[Value]]) -> torch.Tensor:
    """Joins each expert's matrices along N in float32, and stacks the experts as [E, N, K]."""
    joined = []
    for parts in experts:
        float32_parts = [dequantized(part, torch.float32) for part in parts]
        joined.append(torch.cat(float32_parts))
    return torch.stack(joined)


def stacked(name: str, experts: Sequence[Sequence[Value]], transposed: bool) -> Value:
    """Stacks each expert's [N, K] matrices, the gate's first. Codes and scales move unchanged.

    The result is [E, N, K], or [E, K, N] if `transposed`. Experts that cannot be joined quantized
    come as float32, with a warning. Raises if their shapes differ.

    `experts` has, for each expert, [gate, up] or a single matrix, which are joined along N, the
    outputs. `name` is the stack's, for messages.
    """
    matrices = [part for parts in experts for part in parts]
    shapes = {tuple(matrix.shape) for matrix in matrices}
    if len(shapes) > 1 or matrices[0].ndim != 2:
        raise CheckpointError(f"The experts of {name} are not matrices of one shape.")

    quantized = [matrix for matrix in matrices if isinstance(matrix, QuantizedTensor)]
    schemes = {matrix.scheme for matrix in quantized}
    if len(quantized) == len(matrices) and len(schemes) == 1:
        quantized_experts = typing.cast(Sequence[Sequence[QuantizedTensor]], experts)
        with contextlib.suppress(ArgumentError):  # Codes that cannot be joined are dequantized.
            whole = _quantized_stack(quantized_experts)
            return whole.mT if transposed else whole

    if quantized and not quantized[0].data.is_meta:  # Only real values warn, and no dry run.
        message = f"The experts of {name} do not share one scheme, so they are dequantized."
        warnings.warn(message, stacklevel=2)
    unquantized = _dequantized_stack(experts)
    return unquantized.mT.contiguous() if transposed else unquantized


def part_of(whole: Value, expert: int, part: int, parts: int, transposed: bool) -> Value:
    """Returns one expert's gate, up or down matrix, as [N, K].

    `whole` is the stack of all experts: [experts, parts x N, K], or with the last two axes swapped
    if `transposed`. `part` picks one of the `parts` matrices. In a gate_up_proj, `parts` is 2, the
    gate is part 0 and the up part 1.
    """
    if isinstance(whole, QuantizedTensor) and len(whole.scheme.block) == 2:
        out_axis = 2 if transposed else 1
        part_rows = whole.shape[out_axis] // parts
        block_rows = whole.scheme.block[0]
        if parts > 1 and part_rows % block_rows != 0:  # A block spans the gate and up.
            # Each row gets a copy of its block's scale, so that the cut can fall anywhere.
            whole = with_row_scales(whole[expert : expert + 1])
            expert = 0  # It is the only one left in `whole`.
    all_parts = whole[expert].mT if transposed else whole[expert]  # [parts x N, K]
    rows = all_parts.shape[0] // parts
    matrix = all_parts[part * rows : (part + 1) * rows]
    if isinstance(matrix, QuantizedTensor) and matrix.global_scale is not None:
        # A stack may repeat the global scale for each row, and a stored matrix has just one.
        return matrix._with(global_scale=matrix.global_scale.reshape(-1)[0])
    return matrix
