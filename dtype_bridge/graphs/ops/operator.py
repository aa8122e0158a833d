"""What the runtime needs to know about an operator. Each operator's file fills one in.

The factors are the operands that are multiplied: the input and the weights. An operand's place is
its index in `operand_names`. The reference computes the operator in plain torch operations, on
dequantized values. The first-use check compares a new kernel with it.
"""

import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from dtype_bridge.graphs.ops.arithmetic import Arithmetic, Product, reference_arithmetic
from dtype_bridge.graphs.ops.operands import (
    Operand,
    Operands,
    empty_in_format,
    gradient_dtype,
    values_of,
)
from dtype_bridge.graphs.ops.parts import Part
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import check_tensor

OptionsT = TypeVar("OptionsT")
OperandsT = TypeVar("OperandsT", bound=Operands)
# Runs another call, in a way that autograd and tracers see, and returns its one result.
RunCall = Callable[["Call"], Tensor]


class Output(NamedTuple):
    """The shape, type and layout of one of an operator's results."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # With a scheme, that of the dequantized values.
    memory_format: torch.memory_format = torch.contiguous_format
    scheme: Scheme | None = None

    def empty(self, device: torch.device) -> Tensor:
        """Returns an uninitialized plain tensor with this shape, dtype and memory format."""
        return empty_in_format(self.shape, self.dtype, device, self.memory_format)


class Operator(Generic[OptionsT, OperandsT]):
    """The base class of operators, which hold no state.

    An operator's options are a NamedTuple of plain values. Its methods are given those options and
    the operands.
    """

    name: ClassVar[str]
    options_type: ClassVar[type]
    operand_names: ClassVar[tuple[str, ...]]
    weight_names: ClassVar[tuple[str, ...]]  # The operands that are summed against the first.
    # If all of these operands are given, the last output is their total, and has a gradient too.
    summands: ClassVar[tuple[int, ...]] = ()
    tf32_switch: ClassVar[tuple[str, str]] = "cuda", "matmul"  # Which of torch's applies.

    def outputs(self, options: OptionsT, operands: OperandsT) -> list[Output]:
        """Checks all that a kernel would not, and returns the shape and type of each result."""
        raise NotImplementedError

    def compute(
        self, options: OptionsT, operands: OperandsT, arithmetic: Arithmetic
    ) -> list[Operand]:
        """Returns the results, from torch operations.

        With `reference_arithmetic`, this is the reference.
        """
        raise NotImplementedError

    def parts(self, options: OptionsT, operands: OperandsT) -> Iterator[Part]:
        """Yields a sample of the first output, for the first-use check."""
        raise NotImplementedError

    def products(self, options: OptionsT, operands: OperandsT) -> list[Product]:
        """Returns the products that `compute` asks of `arithmetic.multiply`."""
        return []

    def is_bare(self, options: OptionsT, operands: OperandsT) -> bool:
        """Returns whether `compute` is just one call of torch's operator or of `multiply`."""
        return False

    def factors(self, operands: OperandsT) -> list[Operand]:
        """Returns the operands that are multiplied."""
        weights = [operands[self.operand_names.index(name)] for name in self.weight_names]
        return [operands[0], *typing.cast(list[Operand], weights)]

    def depth(self, options: OptionsT, operands: OperandsT) -> int:
        """Returns how many terms each sum has."""
        return int(operands[0].shape[-1])

    def check_types(self, operands: OperandsT) -> None:
        """Checks that each factor is a Tensor or QuantizedTensor, and the rest tensors or None."""
        for name, operand in zip(self.operand_names, operands, strict=True):
            is_factor = name == self.operand_names[0] or name in self.weight_names
            is_quantized_factor = is_factor and isinstance(operand, QuantizedTensor)
            is_left_out = not is_factor and operand is None
            if not is_quantized_factor and not is_left_out:
                check_tensor(operand, name)

    def check_values(self, options: OptionsT, operands: OperandsT) -> None:
        """Checks operands whose values can be wrong. It runs on the CPU alone, at every call."""

    def row_operands(self, options: OptionsT, operands: OperandsT) -> tuple[int, ...]:
        """Returns the places of the operands [..., width] whose rows are the output's.

        For `linear` with a residual, they are those of x and the residual. The tuple is empty if
        rows cannot be added or cut off without changing the other rows of the output.
        """
        return ()

    def padded(self, options: OptionsT, operands: OperandsT) -> OperandsT:
        """Returns the operands at the sizes that kernels are built for, so that few serve all."""
        raise NotImplementedError

    def trimmed(self, result: Operand, output: Output) -> Operand:
        """Turns a result of the `padded` operands into that of the operands themselves."""
        raise NotImplementedError

    def fixed_sizes(self, operands: OperandsT) -> list[tuple[int, ...]]:
        """Returns the sizes that stay the same from one call of a layer to the next."""
        return [tuple(weight.shape) for weight in self.factors(operands)[1:]]

    def probe_operand(self, name: str, operands: OperandsT, device: torch.device) -> Tensor | None:
        """Returns a value for the first-use check, if this operand cannot be random."""
        return None

    def fill_unused_with_nan(self, operands: OperandsT) -> None:
        """Fills what a kernel must not use of the first-use check's operands with NaN."""

    def tolerance(self, options: OptionsT, operands: OperandsT) -> float:
        """Returns the relative error that this operator's own roundings may add."""
        return 0.0

    def gradients(
        self,
        options: OptionsT,
        operands: OperandsT,
        grad: Tensor,
        wanted: Sequence[bool],
        run: RunCall,
    ) -> list[Tensor | None]:
        """Returns a gradient or None for each operand, given `grad`, that of the first output.

        `wanted` says which operands need one. By default, torch differentiates the reference.
        `run` is unused here: it lets a subclass run a step of its backward pass on a kernel.
        """
        dtype = gradient_dtype(self.factors(operands), grad)
        # The operands that need a gradient, dequantized or cast to `dtype`.
        inputs_by_place = {
            place: values_of(operand, dtype)
            for place, operand in enumerate(operands)
            if operand is not None and wanted[place]
        }

        def forward(traced_by_place: dict[int, Tensor]) -> Tensor:
            """Returns the reference's output, with vjp's tensors in place of those operands."""
            replaced = [
                traced_by_place.get(place, operand) for place, operand in enumerate(operands)
            ]
            given = typing.cast(OperandsT, tuple(replaced))
            y, *_ = self.compute(options, given, reference_arithmetic(dtype))
            return values_of(y, grad.dtype)

        backward = torch.func.vjp(forward, inputs_by_place)[1]  # [0] is the output of `forward`.
        (gradient_by_place,) = backward(grad)
        return [gradient_by_place.get(place) for place in range(len(operands))]


AnyOperator = Operator[Any, Any]


class Call(NamedTuple):
    """A user's arguments, sorted into the operator, its options, its operands and how to run."""

    operator: AnyOperator
    options: Any  # Of the operator's `options_type`.
    operands: Operands
    route: str | None = None
    strict: bool = False
    out: Operand | None = None
