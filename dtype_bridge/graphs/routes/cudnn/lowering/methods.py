"""The methods by which cuDNN can multiply two operands, and which of them a GPU has for a pair.

A side is one operand, seen as [batch, rows, K], where K is the axis of the sums. Its
`operand.sample` is that operand on the meta device. Its `block()` is the rows and the K that one
scale covers, such as (1, 128), where -1 is all of them.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.graphs.gpus import Ability, Gpu
from dtype_bridge.graphs.ops.operands import (
    compute_dtype,
    element_of,
    has_zero_point,
    is_high_precision,
)
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.routes.cudnn.lowering.matrices import Side
from dtype_bridge.graphs.routes.cudnn.lowering.operands import (
    TENSOR_CORES,
    TYPE_NAMES,
    tensor_cores_for,
)
from dtype_bridge.graphs.runtime.route import Upcast, why_emulated, why_native
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.views.restating import HARDWARE_BLOCKS


class Method(enum.Enum):
    DENSE = enum.auto()
    FP8 = enum.auto()
    INT8 = enum.auto()
    BLOCK_SCALED = enum.auto()
    FP8_BLOCKS = enum.auto()
    UPCAST_ON_LOAD = enum.auto()


class Multiplication(NamedTuple):
    """One way to multiply a pair of operands."""

    method: Method
    upcast: Upcast
    reason: str

    @property
    def cublas_only(self) -> bool:
        return self.method is Method.FP8_BLOCKS

    def blank_description(self) -> Description:
        """Returns a graph with no nodes yet, which is named after the method."""
        name = self.method.name.lower()
        return Description(name, self.upcast, self.reason, cublas_only=self.cublas_only)


def _block_family(side: Side) -> str | None:
    """Returns MXFP8, MXFP4 or NVFP4 if Blackwell's tensor cores take the side's blocks as such.

    A longer block counts too if it is a multiple of the hardware's: a block of 64 runs as two of 32
    with the same scale. For any other side, it returns None.
    """
    q = side.operand.sample
    if not isinstance(q, QuantizedTensor) or not q.scheme.block:
        return None
    hardware_block = HARDWARE_BLOCKS.get((q.scheme.element, q.scheme.scale))
    if hardware_block is None:
        return None
    quantized_axes = axes_of(q.axis)
    # Codes are packed along the last quantized axis. `% q.ndim` makes `k_axis` non-negative.
    is_packed_along_k = quantized_axes[-1] == side.k_axis % q.ndim
    is_1d_or_2d_block = len(quantized_axes) == 1 or len(q.scheme.block) == 2
    if not is_packed_along_k or not is_1d_or_2d_block:
        return None
    block_rows, block_depth = side.block()
    spans_batch = block_rows == 0  # That is how `Side.block` says so.
    if spans_batch:
        return None
    spans_all_of_k = block_depth == -1
    has_whole_hardware_blocks = spans_all_of_k or block_depth % hardware_block.size == 0
    return hardware_block.family if has_whole_hardware_blocks else None


def _block_if_float32_scaled(side: Side) -> tuple[int, int] | None:
    """Returns the rows and the K that one scale covers, such as (1, 128).

    It returns None unless the side has float32 scales and no zero point.
    """
    q = side.operand.sample
    has_float32_scales = isinstance(q, QuantizedTensor) and q.scheme.scale == DataType.FLOAT32
    return side.block() if has_float32_scales and not q.scheme.zero_point else None


def is_int4_groups(side: Side) -> bool:
    """Returns whether it is one int4 weight in whole groups of 128, which cuDNN dequantizes."""
    is_int4_weight = element_of(side.operand.sample).name == "int4" and side.is_weight
    has_whole_groups = side.depth % 128 == 0 and _block_if_float32_scaled(side) == (1, 128)
    return is_int4_weight and not side.is_batched and has_whole_groups


def _are_fp8_blocks(x: Side, w: Side) -> bool:
    """Returns whether they are FP8 in blocks of 128, with one weight of whole 128 x 128 blocks."""
    elements = [element_of(side.operand.sample).name for side in (x, w)]
    are_fp8 = all(TENSOR_CORES.get(element) is Ability.FP8 for element in elements)
    x_blocks_fit = _block_if_float32_scaled(x) in ((1, 128), (128, 128))
    blocks_fit = x_blocks_fit and _block_if_float32_scaled(w) == (128, 128)
    weight = w.operand.sample
    is_matrix = weight.ndim > 1 and not w.is_batched
    has_whole_blocks = all(size % 128 == 0 for size in weight.shape[-2:])
    return are_fp8 and blocks_fit and is_matrix and has_whole_blocks


def _native_multiplication(x: Side, w: Side, gpu: Gpu) -> Multiplication | None:
    """Returns the way in which this GPU multiplies both sides as they are stored, or None.

    Both have to be of one kind. The kinds are, in order: high-precision, FP8 or int8 with no blocks
    along K, one of MXFP8, MXFP4 and NVFP4, and FP8 in blocks of 128.
    """

    def if_gpu_has(ability: Ability, method: Method, type_name: str) -> Multiplication | None:
        if not gpu.has(ability):
            return None
        return Multiplication(method, Upcast.NONE, why_native(type_name))

    if is_high_precision(x.operand.sample) and is_high_precision(w.operand.sample):
        reason = why_native(element_of(x.operand.sample).name)
        return Multiplication(Method.DENSE, Upcast.NONE, reason)
    # This is FP8 or INT8 for 8-bit codes whose scales can wait until after the sum, or else None.
    cores = tensor_cores_for(x.operand.sample, [x.k_axis])
    if cores is not None and cores is tensor_cores_for(w.operand.sample, [w.k_axis]):
        method = Method.FP8 if cores is Ability.FP8 else Method.INT8
        return if_gpu_has(cores, method, TYPE_NAMES[cores])
    family = _block_family(x)
    if family is not None and family == _block_family(w):
        return if_gpu_has(Ability.BLOCK_SCALED, Method.BLOCK_SCALED, family)
    if _are_fp8_blocks(x, w):
        return if_gpu_has(Ability.FP8_BLOCKS, Method.FP8_BLOCKS, "block FP8")
    return None


def _can_upcast_on_load(side: Side) -> bool:
    """Returns whether a 16-bit kernel can read the side as it is stored.

    For FP8 and int8, a scale has to cover all of K, K has to divide by 16, and there may be no
    zero point.
    """
    operand = side.operand.sample
    if is_high_precision(operand) or is_int4_groups(side):
        return True
    is_scaled_after_sum = tensor_cores_for(operand, [side.k_axis]) is not None
    return is_scaled_after_sum and side.depth % 16 == 0 and not has_zero_point(operand)


def multiplications(x: Side, weights: Sequence[Side], gpu: Gpu) -> Iterator[Multiplication]:
    """Yields each way to multiply x with all these weights, best first.

    Those are: as stored, upcast as the kernel loads them, and dequantized in memory beforehand.
    The last two are only for problems with a quantized operand.
    """
    factors = [side.operand.sample for side in (x, *weights)]
    # The weights share a graph, so all need the same native way. None stands for having none.
    native_ways = {_native_multiplication(x, w, gpu) for w in weights}
    native = native_ways.pop() if len(native_ways) == 1 else None
    if native is not None:
        yield native
    if all(map(is_high_precision, factors)):
        return
    # Operands are upcast to the first high-precision one's dtype, or else to bfloat16.
    is_in_16_bits = compute_dtype(factors).itemsize == 2
    if is_in_16_bits and all(map(_can_upcast_on_load, (x, *weights))):
        yield Multiplication(Method.UPCAST_ON_LOAD, Upcast.IN_REGISTERS, why_emulated(factors))
    yield Multiplication(Method.DENSE, Upcast.IN_MEMORY, why_emulated(factors))
