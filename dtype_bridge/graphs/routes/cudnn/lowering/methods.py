"""The methods by which cuDNN can multiply two operands, and which of them a GPU has for a pair."""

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
    method: Method
    upcast: Upcast
    reason: str

    @property
    def cublas_only(self) -> bool:
        return self.method is Method.FP8_BLOCKS

    def blank_description(self) -> Description:
        name = self.method.name.lower()
        return Description(name, self.upcast, self.reason, cublas_only=self.cublas_only)


def _block_family(side: Side) -> str | None:
    """A block that is a whole number of the hardware's own counts too: its scale is repeated."""
    q = side.operand.sample
    if not isinstance(q, QuantizedTensor) or not q.scheme.block:
        return None
    hardware = HARDWARE_BLOCKS.get((q.scheme.element, q.scheme.scale))
    if hardware is None:
        return None
    axes, (rows, depth) = axes_of(q.axis), side.block()
    runs_along_k = axes[-1] == side.k_axis % q.ndim and (len(axes) == 1 or len(q.scheme.block) == 2)
    is_whole = depth == -1 or depth % hardware.size == 0
    return hardware.family if runs_along_k and rows and is_whole else None


def _float32_block(side: Side) -> tuple[int, int] | None:
    q = side.operand.sample
    has_float32_scales = isinstance(q, QuantizedTensor) and q.scheme.scale == DataType.FLOAT32
    return side.block() if has_float32_scales and not q.scheme.zero_point else None


def is_int4_groups(side: Side) -> bool:
    is_int4_weight = element_of(side.operand.sample).name == "int4" and side.is_weight
    has_whole_groups = side.depth % 128 == 0 and _float32_block(side) == (1, 128)
    return is_int4_weight and not side.is_batched and has_whole_groups


def _are_fp8_blocks(x: Side, w: Side) -> bool:
    elements = [element_of(side.operand.sample).name for side in (x, w)]
    are_fp8 = all(TENSOR_CORES.get(element) is Ability.FP8 for element in elements)
    blocks_fit = _float32_block(x) in ((1, 128), (128, 128)) and _float32_block(w) == (128, 128)
    weight = w.operand.sample
    is_matrix = weight.ndim > 1 and not w.is_batched
    return are_fp8 and blocks_fit and is_matrix and all(n % 128 == 0 for n in weight.shape[-2:])


def _native(x: Side, w: Side, gpu: Gpu) -> Multiplication | None:
    def native(method: Method, type_name: str, needs: Ability) -> Multiplication | None:
        return (
            Multiplication(method, Upcast.NONE, why_native(type_name)) if gpu.has(needs) else None
        )

    if is_high_precision(x.operand.sample) and is_high_precision(w.operand.sample):
        reason = why_native(element_of(x.operand.sample).name)
        return Multiplication(Method.DENSE, Upcast.NONE, reason)
    cores = tensor_cores_for(x.operand.sample, [x.k_axis])
    if cores is not None and cores is tensor_cores_for(w.operand.sample, [w.k_axis]):
        return native(Method.FP8 if cores is Ability.FP8 else Method.INT8, TYPE_NAMES[cores], cores)
    family = _block_family(x)
    if family is not None and family == _block_family(w):
        return native(Method.BLOCK_SCALED, family, Ability.BLOCK_SCALED)
    if _are_fp8_blocks(x, w):
        return native(Method.FP8_BLOCKS, "block FP8", Ability.FP8_BLOCKS)
    return None


def _can_upcast_on_load(side: Side) -> bool:
    operand = side.operand.sample
    if is_high_precision(operand) or is_int4_groups(side):
        return True
    is_scaled_outside = tensor_cores_for(operand, [side.k_axis]) is not None
    return is_scaled_outside and side.depth % 16 == 0 and not has_zero_point(operand)


def multiplications(x: Side, weights: Sequence[Side], gpu: Gpu) -> Iterator[Multiplication]:
    """Yields each way to multiply x with all these weights, best first."""
    factors = [side.operand.sample for side in (x, *weights)]
    native, *others = {_native(x, w, gpu) for w in weights}
    if native is not None and not others:
        yield native
    if all(map(is_high_precision, factors)):
        return
    if all(map(_can_upcast_on_load, (x, *weights))) and compute_dtype(factors).itemsize == 2:
        yield Multiplication(Method.UPCAST_ON_LOAD, Upcast.IN_REGISTERS, why_emulated(factors))
    yield Multiplication(Method.DENSE, Upcast.IN_MEMORY, why_emulated(factors))
