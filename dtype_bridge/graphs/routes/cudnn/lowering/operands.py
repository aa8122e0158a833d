"""What every operator's cuDNN form asks of an operand."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.graphs.ops.operator import Operand, element_of, is_wide, widened
from dtype_bridge.graphs.routes.cudnn.staging import Staged
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.views.shapes import extents_of

# An element that tensor cores multiply -> the family that it pairs with.
FAMILIES = {"float8_e4m3fn": "FP8", "float8_e5m2": "FP8", "int8": "int8", "uint8": "int8"}
# family -> the least compute capability, as cuDNN counts it
FIRST_CARD = {"FP8": 890, "int8": 750, "block-scaled": 1000}


def has_zero_point(operand: Operand) -> bool:
    return isinstance(operand, QuantizedTensor) and operand.scheme.zero_point


def family_of(operand: Operand, summed: Sequence[int]) -> str | None:
    """Its family, if its codes can be multiplied as they are, and the scales applied to the sum."""
    if isinstance(operand, QuantizedTensor):
        extents = extents_of(operand)
        outside = all(extents[axis] == -1 for axis in summed) and set(extents) <= {1, -1}
        if not outside or operand.scheme.scale != DataType.FLOAT32:
            return None
    return FAMILIES.get(element_of(operand).name)


def codes_of(operand: Staged) -> Staged:
    """The values of a wide operand, or the bytes of a narrow one."""
    if is_wide(operand.sample):
        return operand
    data = operand.field("data") if isinstance(operand.sample, QuantizedTensor) else operand
    return data.then(lambda tensor: tensor.view(torch.uint8))


def grid_of(operand: Staged, name: str = "scale") -> Staged | None:
    """A field of scales or zero points, as one number or with all the operand's axes."""
    if getattr(operand.sample, name, None) is None:
        return None
    rank = operand.sample.ndim

    def aligned(grid: Tensor) -> Tensor:
        return grid[(..., *[None] * (rank - grid.dim()))] if 0 < grid.dim() < rank else grid

    return operand.field(name).then(aligned)


def widen(operand: Staged, dtype: torch.dtype) -> Staged:
    return operand.then(lambda x: widened(x, dtype))
