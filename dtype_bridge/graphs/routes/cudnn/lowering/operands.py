"""What every operator's cuDNN graph asks of an operand."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.graphs.gpus import Ability
from dtype_bridge.graphs.ops.operands import Operand, element_of, is_high_precision, values_of
from dtype_bridge.graphs.routes.cudnn.staging import Staged
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import with_trailing_axes
from dtype_bridge.tensors.views.shapes import block_extents_of

# An element -> the tensor cores that multiply it with others of its kind.
TENSOR_CORES = {
    "float8_e4m3fn": Ability.FP8,
    "float8_e5m2": Ability.FP8,
    "int8": Ability.INT8,
    "uint8": Ability.INT8,
}
TYPE_NAMES = {Ability.FP8: "FP8", Ability.INT8: "int8"}


def tensor_cores_for(operand: Operand, summed_axes: Sequence[int]) -> Ability | None:
    """Returns the tensor cores that multiply the operand's codes, FP8 or int8.

    It returns None for any other element, or unless the scales are float32 and can be applied after
    the sum along `summed_axes`.
    """
    if isinstance(operand, QuantizedTensor):
        extents = block_extents_of(operand)  # -1 where one scale covers a whole axis.
        one_scale_per_sum = all(extents[axis] == -1 for axis in summed_axes)
        has_no_blocks = set(extents) <= {1, -1}  # Each axis has a scale per index, or just one.
        can_scale_after_sum = one_scale_per_sum and has_no_blocks
        if not can_scale_after_sum:
            return None
        if operand.scheme.scale != DataType.FLOAT32:
            return None
    return TENSOR_CORES.get(element_of(operand).name)


def codes_of(operand: Staged) -> Staged:
    """Returns the values of a high-precision operand, or the bytes of any other."""
    if is_high_precision(operand.sample):
        return operand
    data = operand.field("data") if isinstance(operand.sample, QuantizedTensor) else operand
    return data.then(lambda tensor: tensor.view(torch.uint8))


def grid_of(operand: Staged, name: str = "scale") -> Staged | None:
    """Returns the operand's "scale", "global_scale" or "zero_point", or None if it has none.

    A single number keeps its shape []. Any other gets axes of size 1 at its end, up to the
    operand's rank: for an operand [4, 8, K], scales [4] become [4, 1, 1].
    """
    if getattr(operand.sample, name, None) is None:
        return None
    rank = operand.sample.ndim

    def with_all_axes(grid: Tensor) -> Tensor:
        return grid if grid.dim() == 0 else with_trailing_axes(grid, rank)

    return operand.field(name).then(with_all_axes)


def upcast(operand: Staged, dtype: torch.dtype) -> Staged:
    """Returns the operand's values in `dtype`, which torch computes before the graph runs."""
    return operand.then(lambda x: values_of(x, dtype))
