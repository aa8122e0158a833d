"""What the matmul and convolution lowerings both ask of an operand."""

from collections.abc import Sequence

import torch

from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.graphs.ops.epilogue import widened
from dtype_bridge.graphs.problem import Operand, element_of, is_wide
from dtype_bridge.graphs.routes.cudnn.staging import Staged
from dtype_bridge.tensors.layout import block_extents
from dtype_bridge.tensors.quantized import QuantizedTensor

# An element that tensor cores multiply -> the family that it pairs with.
FAMILIES = {"float8_e4m3fn": "FP8", "float8_e5m2": "FP8", "int8": "int8", "uint8": "int8"}
# family -> the least compute capability, as cuDNN counts it
FIRST_CARD = {"FP8": 890, "int8": 750, "block-scaled": 1000}


def name_of(operand: Operand) -> str:
    return str(operand.scheme) if isinstance(operand, QuantizedTensor) else element_of(operand).name


def extents_of(q: QuantizedTensor) -> list[int]:
    return block_extents(q.shape, q.scheme, q.axis)


def has_zero_point(operand: Operand) -> bool:
    return isinstance(operand, QuantizedTensor) and operand.scheme.zero_point


def is_per_row(operand: Operand) -> bool:
    return isinstance(operand, QuantizedTensor) and operand.scheme.block == (-1,)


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


def scale_of(operand: Staged) -> Staged | None:
    return operand.field("scale") if isinstance(operand.sample, QuantizedTensor) else None


def widen(operand: Staged, dtype: torch.dtype) -> Staged:
    return operand.then(lambda x: widened(x, dtype))


def why_emulated(a: Operand, b: Operand, needs: str | None, dtype: torch.dtype) -> str:
    cause = f"cuDNN cannot multiply {name_of(a)} by {name_of(b)}, scaled along these axes"
    if is_wide(a) or is_wide(b):
        cause = f"No tensor core multiplies {name_of(a)} by {name_of(b)}"
    elif needs:
        cause = f"cuDNN has no {needs} kernel for this problem on this card"
    return f"{cause}, so narrow operands are widened to {str(dtype).removeprefix('torch.')}."
