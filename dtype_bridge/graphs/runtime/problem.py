"""A problem: an operator, its options and its operands' specs. It hashes, and holds no tensor."""

import math
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops import buckets
from dtype_bridge.graphs.ops.arithmetic import Product
from dtype_bridge.graphs.ops.operands import Operand, Operands, name_of
from dtype_bridge.graphs.ops.operator import AnyOperator, Output
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled
from dtype_bridge.tensors.spec import QuantizedSpec
from dtype_bridge.tensors.storage import format_of

ALIGNMENT = 16  # In bytes. cuDNN assumes it of every buffer, and does not look.


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns how many elements of memory lie from a tensor's first to its last, with any gaps.

    The shape [2, 3] with strides [4, 1] gives 7.
    """
    axes = zip(shape, strides, strict=True)
    last_offset = sum(max(size - 1, 0) * stride for size, stride in axes)
    return last_offset + 1


class PlainOperandSpec(NamedTuple):
    """All that a kernel depends on in a tensor."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    is_misaligned: bool

    def sample(self) -> Tensor:
        """Returns a meta tensor with this spec."""
        offset = 1 if self.is_misaligned else 0  # One element off is enough to misalign it.
        size = offset + span_of(self.shape, self.strides)
        with torch.inference_mode(False):  # Samples are cached, and used outside that mode too.
            memory = torch.empty(size, dtype=self.dtype, device="meta")
            return memory.as_strided(self.shape, self.strides, offset)


class QuantizedOperandSpec(NamedTuple):
    """All that a kernel depends on in a QuantizedTensor."""

    spec: QuantizedSpec
    data: PlainOperandSpec
    scale: PlainOperandSpec
    global_scale: PlainOperandSpec | None
    zero_point: PlainOperandSpec | None

    def sample(self) -> QuantizedTensor:
        """Returns a QuantizedTensor on meta with this spec."""
        return assembled(
            self.spec,
            data=self.data.sample(),
            scale=self.scale.sample(),
            global_scale=None if self.global_scale is None else self.global_scale.sample(),
            zero_point=None if self.zero_point is None else self.zero_point.sample(),
        )


OperandSpec = PlainOperandSpec | QuantizedOperandSpec


def _plain_spec(x: Tensor) -> PlainOperandSpec:
    """Returns a tensor's spec. Raises ArgumentError for a lazily negated view."""
    if x.is_neg():
        raise ArgumentError("This view's memory does not hold its values. Call resolve_neg().")
    return PlainOperandSpec(x.dtype, x.shape, x.stride(), x.data_ptr() % ALIGNMENT != 0)


def spec_of(x: Operand) -> OperandSpec:
    """Returns an operand's type, shape, strides and alignment: all that a kernel depends on."""
    if not isinstance(x, QuantizedTensor):
        return _plain_spec(x)
    return QuantizedOperandSpec(
        x._spec,
        data=_plain_spec(x.data),
        scale=_plain_spec(x.scale),
        global_scale=None if x.global_scale is None else _plain_spec(x.global_scale),
        zero_point=None if x.zero_point is None else _plain_spec(x.zero_point),
    )


def summary(x: Operand | None) -> str:
    """Returns an operand's type and shape, for a message."""
    if x is None:
        return "nothing"
    along = f" along axis {x.axis}" if isinstance(x, QuantizedTensor) and x.scheme.block else ""
    return f"{name_of(x)}{list(x.shape)}{along}"


def checked_outputs(operator: AnyOperator, options: object, operands: Operands) -> list[Output]:
    """Returns the shape and type of each result, without computing it.

    Raises ArgumentError if the operands are on several devices, or do not fit each other.
    """
    device = operands[0].device
    for name, operand in zip(operator.operand_names, operands, strict=True):
        if operand is not None and operand.device != device:
            raise ArgumentError(f"{name} is on {operand.device}, but the input is on {device}.")
    return operator.outputs(options, operands)


_Value = TypeVar("_Value")


class _cached(Generic[_Value]):
    """`functools.cached_property` without Python 3.11's lock, on which a forked process hangs."""

    def __init__(self, compute: Callable[["Problem"], _Value]) -> None:
        self._compute = compute

    def __get__(self, instance: "Problem", owner: type | None = None) -> _Value:
        value = self._compute(instance)
        # The instance's own entry hides this descriptor from then on.
        vars(instance)[self._compute.__name__] = value
        return value


@dataclass(frozen=True)
class Problem:
    """A call with no tensors: `specs` has each operand's spec, or None for an absent one."""

    operator: AnyOperator
    options: Any  # Of the operator's `options_type`.
    specs: tuple[OperandSpec | None, ...]

    @classmethod
    def of(cls, operator: AnyOperator, options: object, operands: Operands) -> "Problem":
        """Returns the problem of a call on these operands."""
        return cls(operator, options, tuple(None if x is None else spec_of(x) for x in operands))

    def with_operands(self, operands: Operands) -> "Problem":
        """Returns the problem of the same operator and options on other operands."""
        return Problem.of(self.operator, self.options, operands)

    def resized_to_rows(self, rows: int) -> "Problem":
        """Returns the problem for an input of [rows, width], with any residual resized to match."""
        return self.with_operands(buckets.all_with_rows(self.samples, self.row_operands, rows))

    @_cached
    def samples(self) -> Operands:
        """The operands as meta tensors."""
        samples = tuple(None if spec is None else spec.sample() for spec in self.specs)
        return typing.cast(Operands, samples)

    def sample_named(self, name: str) -> Operand | None:
        """Returns an operand as a meta tensor, or None if it is absent or not the operator's."""
        return dict(zip(self.operator.operand_names, self.samples, strict=True)).get(name)

    @_cached
    def outputs(self) -> list[Output]:
        """The shape and type of each result."""
        return self.operator.outputs(self.options, self.samples)

    @_cached
    def factors(self) -> list[Operand]:
        """The samples that are multiplied: the input, and then the weights."""
        return self.operator.factors(self.samples)

    @_cached
    def products(self) -> list[Product]:
        """The matrix products that the operator leaves to a route, on the samples."""
        return self.operator.products(self.options, self.samples)

    @_cached
    def row_operands(self) -> tuple[int, ...]:
        """The indexes of the operands whose rows can be padded. Empty if there are none."""
        return self.operator.row_operands(self.options, self.samples)

    @property
    def is_empty(self) -> bool:
        """Whether an axis is empty. cuDNN would divide by it, and kill the process."""
        shapes = [self.outputs[0].shape, *[factor.shape for factor in self.factors]]
        return any(math.prod(shape) == 0 for shape in shapes)

    @property
    def fits_32_bits(self) -> bool:
        """Whether each axis can be counted in 32 bits, as cuBLAS and cuDNN count it."""
        return all(size < 2**31 for factor in self.factors for size in factor.shape)

    @_cached
    def bucketed(self) -> "Problem":
        """This problem with its sizes rounded up. Problems that round alike share one kernel."""
        if self.is_empty:
            return self
        return self.with_operands(self.operator.padded(self.options, self.samples))

    @property
    def key(self) -> str:
        """A text that tells this problem from any other, and is equal in every process."""
        return repr((self.operator.name, self.options, self.specs))

    @_cached
    def family(self) -> str:
        """A text shared by problems that differ only in rows, batches, sequences or images."""
        types = [None if x is None else (name_of(x), x.dtype, x.ndim) for x in self.samples]
        layouts = [(x.axis, x.swizzled) for x in self.samples if isinstance(x, QuantizedTensor)]
        sizes = self.operator.fixed_sizes(self.samples)
        return repr((self.operator.name, self.options, types, layouts, sizes))

    def __str__(self) -> str:
        """Returns the operator with its operands' and output's types and shapes, for a message."""
        # Scalars, such as `out_scale`, are left out.
        arguments = [summary(x) for x in self.samples if x is not None and x.ndim]
        if activation := getattr(self.options, "activation", None):
            arguments.append(activation)
        output = self.outputs[0]
        kind = output.scheme or format_of(output.dtype).name
        return f"{self.operator.name}({', '.join(arguments)}) -> {kind}{list(output.shape)}"
