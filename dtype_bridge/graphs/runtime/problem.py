"""A problem: an operator, its options and its operands' specs. It hashes, and holds no tensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops.operator import Operands, Operator, Output, name_of
from dtype_bridge.tensors.layout import layout_of
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled
from dtype_bridge.tensors.storage import format_of, holder

ALIGNMENT = 16  # In bytes. cuDNN assumes it of every buffer, and does not look.
Spec = tuple[Any, ...] | None


def spec_of(x: Any) -> Spec:
    """All that a kernel depends on in an operand. Every call pays for this, so it is kept flat."""
    if x is None:
        return None
    if type(x) is not QuantizedTensor:
        if x.is_neg():
            raise ArgumentError("This view's memory does not hold its values. Call resolve_neg().")
        return x.dtype, x.shape, x.stride(), x.data_ptr() % ALIGNMENT != 0
    data, scale, second, zero_point = x.data, x.scale, x.global_scale, x.zero_point
    return (
        x.scheme, x.shape, x.axis, x.dtype, x.swizzled,
        data.stride(), data.data_ptr() % ALIGNMENT != 0,
        scale.shape, scale.stride(), scale.data_ptr() % ALIGNMENT != 0,
        None if second is None else spec_of(second),
        None if zero_point is None else spec_of(zero_point),
    )  # fmt: skip


def span_of(shape: Any, strides: Any) -> int:
    """How many elements of memory a tensor reaches over."""
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))


def sample_of(spec: Spec) -> Any:
    """An operand with this spec on the meta device."""
    if spec is None:
        return None
    if isinstance(spec[0], torch.dtype):
        dtype, shape, strides, misaligned = spec
        with torch.inference_mode(False):
            room = torch.empty(misaligned + span_of(shape, strides), dtype=dtype, device="meta")
            return room.as_strided(shape, strides, int(misaligned))
    scheme, shape, axis = spec[:3]
    codes, scales = holder(format_of(scheme.element)), holder(format_of(scheme.scale))
    data = codes, layout_of(shape, scheme, axis).data, *spec[5:7]
    return assembled(*map(sample_of, (data, (scales, *spec[7:10]), *spec[10:])), *spec[:5])


def summary(x: Any) -> str:
    if x is None:
        return "nothing"
    along = f" along axis {x.axis}" if isinstance(x, QuantizedTensor) and x.scheme.block else ""
    return f"{name_of(x)}{list(x.shape)}{along}"


def checked_outputs(operator: Operator, options: Any, operands: Operands) -> list[Output]:
    device = operands[0].device
    for name, operand in zip(operator.operands, operands, strict=True):
        if operand is not None and operand.device != device:
            raise ArgumentError(f"{name} is on {operand.device}, but the input is on {device}.")
    return operator.outputs(options, operands)


_Value = TypeVar("_Value")


class _cached(Generic[_Value]):
    """`functools.cached_property` without Python 3.11's lock, on which a forked process hangs."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> _Value:
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


@dataclass(frozen=True)
class Problem:
    operator: Operator
    options: Any
    specs: tuple[Spec, ...]

    @classmethod
    def of(cls, operator: Operator, options: Any, operands: Operands) -> "Problem":
        return cls(operator, options, tuple(map(spec_of, operands)))

    @_cached
    def samples(self) -> Operands:
        return tuple(map(sample_of, self.specs))

    @_cached
    def outputs(self) -> list[Output]:
        return self.operator.outputs(self.options, self.samples)

    @property
    def is_empty(self) -> bool:
        """An empty axis must never reach cuDNN, which would divide by it and kill the process."""
        shapes = [x.shape for x in (self.outputs[0], *self.operator.factors(self.samples))]
        return any(math.prod(shape) == 0 for shape in shapes)

    @_cached
    def bucketed(self) -> "Problem":
        """The problem that stands for all those of about this size, and is chosen a kernel."""
        if self.is_empty:
            return self
        return self.with_operands(self.operator.padded(self.options, self.samples))

    def with_operands(self, operands: Operands) -> "Problem":
        return Problem.of(self.operator, self.options, operands)

    @property
    def key(self) -> str:
        """Equal in every process."""
        return repr((self.operator.name, self.options, self.specs))

    @_cached
    def family(self) -> str:
        """Equal for problems that differ only in their rows, batches, sequences or images."""
        types = [x is not None and (name_of(x), x.dtype, x.ndim) for x in self.samples]
        layouts = [(x.axis, x.swizzled) for x in self.samples if isinstance(x, QuantizedTensor)]
        sizes = self.operator.fixed_sizes(self.samples)
        return repr((self.operator.name, self.options, types, layouts, sizes))

    def __str__(self) -> str:
        shown = [
            summary(x) for x in self.samples if isinstance(x, Tensor | QuantizedTensor) and x.ndim
        ]
        shown += [self.options.activation] if getattr(self.options, "activation", None) else []
        output = self.outputs[0]
        kind = output.scheme or format_of(output.dtype).name
        return f"{self.operator.name}({', '.join(shown)}) -> {kind}{list(output.shape)}"
