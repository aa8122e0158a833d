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
        """Yields a few small regions of the first output, each with the operands that give it.

        The first-use check compares only these with the reference, to keep it cheap.
        """
        raise NotImplementedError

    def products(self, options: OptionsT, operands: OperandsT) -> list[Product]:
        """Returns each x @ w^T that `compute` leaves to a back end's `arithmetic.multiply`."""
        return []

    def is_bare(self, options: OptionsT, operands: OperandsT) -> bool:
        """Returns whether `compute` is just one call of torch's operator or of `multiply`."""
        return False

    def factors(self, operands: OperandsT) -> list[Operand]:
        """Returns the operands that are multiplied: the input, and then the weights."""
        weights = [operands[self.operand_names.index(name)] for name in self.weight_names]
        return [operands[0], *typing.cast(list[Operand], weights)]

    def depth(self, options: OptionsT, operands: OperandsT) -> int:
        """Returns how many terms are summed for each value of the output: K, for a matmul."""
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
        """Raises ArgumentError for invalid values in an operand, such as falling offsets.

        It runs at every call on CPU tensors, and never on others, where reading them would wait.
        """

    def row_operands(self, options: OptionsT, operands: OperandsT) -> tuple[int, ...]:
        """Returns the indexes of the operands [..., width] that have a row for each output row.

        For `linear` with a residual, they are those of x and the residual. The tuple is empty if
        rows cannot be added or cut off without changing the other rows of the output.
        """
        return ()

    def padded(self, options: OptionsT, operands: OperandsT) -> OperandsT:
        """Returns the operands padded to rounded-up sizes, so that many sizes share one kernel."""
        raise NotImplementedError

    def trimmed(self, result: Operand, output: Output) -> Operand:
        """Cuts the padding off a result of `padded` operands. `output` has its unpadded shape."""
        raise NotImplementedError

    def fixed_sizes(self, operands: OperandsT) -> list[tuple[int, ...]]:
        """Returns the sizes that all calls of one layer share: by default, its weights' shapes."""
        return [tuple(weight.shape) for weight in self.factors(operands)[1:]]

    def probe_operand(self, name: str, operands: OperandsT, device: torch.device) -> Tensor | None:
        """Returns the first-use check's value for the operand `name`, or None if it may be random.

        Offsets, for example, have to be valid.
        """
        return None

    def fill_unused_with_nan(self, operands: OperandsT) -> None:
        """Writes NaN where a kernel must not look, such as past the end of a cached sequence.

        The first-use check does this to its own operands, to catch a kernel that uses those values.
        """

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
