"""What the runtime needs to know about an operator. Each file of ops/ fills one in."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.formats import Format
from dtype_bridge.graphs.ops import buckets
from dtype_bridge.graphs.ops.parts import Part
from dtype_bridge.tensors.casts import cast
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import WIDE_FLOATS, format_of

if TYPE_CHECKING:
    from dtype_bridge.graphs.routes.cudnn.description import Description

Operand = Tensor | QuantizedTensor
Operands = tuple[Any, ...]  # In the order of `Operator.operands`. An absent one is None.


class Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype  # With a scheme, that of the decoded values.
    memory_format: torch.memory_format = torch.contiguous_format
    scheme: Scheme | None = None

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(
            self.shape, dtype=self.dtype, device=device, memory_format=self.memory_format
        )


class Product(NamedTuple):
    """x @ w^T + bias. With offsets, w is a stack of experts and each takes its own rows of x."""

    x: Operand
    w: Operand
    offsets: Tensor | None = None
    bias: Tensor | None = None  # [N], if nothing else comes between the product and the output.


class Arithmetic(NamedTuple):
    """How a route multiplies."""

    dtype: torch.dtype  # What operands are widened to, where torch's own operator takes them.
    # (x, w, offsets, bias, dtype) -> a Product plus a bias [N] or None, in that dtype.
    multiply: Callable[..., Tensor]


class Operator:
    """Its options are a NamedTuple of plain values, and each method takes them and the operands."""

    name: ClassVar[str]
    options: ClassVar[type]
    operands: ClassVar[tuple[str, ...]]
    weights: ClassVar[tuple[str, ...]] = ()  # The operands that are summed against the first.
    backend: ClassVar[tuple[str, str]] = "cuda", "matmul"  # Whose TF32 switch in torch applies.
    recorded: Any  # The torch operator that `register` makes of it.

    def outputs(self, options: Any, operands: Operands) -> list[Output]:
        """Checks all that a kernel would not. Only the first output has a gradient."""
        raise NotImplementedError

    def compute(self, options: Any, operands: Operands, arithmetic: Arithmetic) -> list[Operand]:
        """The operator in torch operations. With `reference_arithmetic`, this is the reference."""
        raise NotImplementedError

    def lower(self, options: Any, samples: Operands, card: int) -> Iterator["Description"]:
        """Its forms in cuDNN, best first. `card` is a compute capability, such as 900."""
        return iter(())

    def products(self, options: Any, operands: Operands) -> list[Product]:
        """Those that `compute` hands to `arithmetic.multiply`, so that any route can take them."""
        return []

    def is_bare(self, options: Any, operands: Operands) -> bool:
        """Whether `compute` is just one call of torch's operator or of `multiply`."""
        return False

    def factors(self, operands: Operands) -> list[Operand]:
        """The operands that are multiplied."""
        names = (self.operands[0], *self.weights)
        return [operands[self.operands.index(name)] for name in names]

    def depth(self, options: Any, operands: Operands) -> int:
        """How many terms each sum has."""
        return int(operands[0].shape[-1])

    def check_values(self, options: Any, operands: Operands) -> None:
        """For operands whose values can be wrong. It runs on the CPU alone, at every call."""

    def row_operands(self, options: Any, operands: Operands) -> tuple[int, ...]:
        """The operands [..., width] whose rows are the output's, if each row is computed alone."""
        return ()

    def padded(self, options: Any, operands: Operands) -> Operands:
        """The operands at the sizes that kernels are built for, so that few kernels serve all."""
        # Any padding but copies of a row could raise the amax, or the scale of the whole output.
        scheme = options.out_scheme
        repeat = options.amax or (scheme is not None and (scheme.global_scale or not scheme.block))
        return buckets.with_rows(operands, self.row_operands(options, operands), repeat=repeat)

    def trimmed(self, result: Any, output: Output) -> Any:
        """A result of the `padded` operands as that of the operands themselves."""
        return buckets.first_rows(result, output.shape)

    def fixed_sizes(self, operands: Operands) -> list[tuple[int, ...]]:
        """The sizes that stay the same from one call of a layer to the next."""
        return [tuple(weight.shape) for weight in self.factors(operands)[1:]]

    def parts(self, options: Any, operands: Operands) -> Iterator[Part]:
        """A sample of the first output, for the first-use check."""
        raise NotImplementedError

    def probe_operand(self, name: str, operands: Operands, device: torch.device) -> Tensor | None:
        """A value for an operand that cannot be random."""
        return None

    def tolerance(self, options: Any, operands: Operands) -> float:
        """The relative error that this operator's own roundings may add."""
        return 0.0

    def gradients(
        self, options: Any, operands: Operands, grad: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """One for each operand. By default, those of the reference."""
        dtype = gradient_dtype(self.factors(operands), grad)
        places = [n for n, is_wanted in enumerate(wanted) if is_wanted]

        def forward(*leaves: Tensor) -> Tensor:
            given = dict(zip(places, leaves, strict=True))
            chosen = tuple(given.get(n, x) for n, x in enumerate(operands))
            return widened(
                self.compute(options, chosen, reference_arithmetic(dtype))[0], grad.dtype
            )

        pull = torch.func.vjp(forward, *[widened(operands[n], dtype) for n in places])[1]
        found = dict(zip(places, pull(grad), strict=True))
        return [found.get(n) for n in range(len(operands))]


def element_of(operand: Operand) -> Format:
    quantized = isinstance(operand, QuantizedTensor)
    return format_of(operand.element_type if quantized else operand.dtype)  # type: ignore[union-attr]


def name_of(operand: Operand) -> str:
    return str(operand.scheme) if isinstance(operand, QuantizedTensor) else element_of(operand).name


def is_wide(operand: Operand) -> bool:
    return isinstance(operand, Tensor) and operand.dtype in WIDE_FLOATS


def widened(operand: Operand, dtype: torch.dtype) -> Tensor:
    if isinstance(operand, QuantizedTensor):
        return operand.dequantize(dtype)
    return operand if operand.dtype == dtype else cast(operand, dtype)


def compute_dtype(factors: Sequence[Operand]) -> torch.dtype:
    """What narrow operands are widened to on a card that cannot multiply them as they are."""
    return next((x.dtype for x in factors if is_wide(x)), torch.bfloat16)


def accumulator(factors: Sequence[Operand]) -> torch.dtype:
    exact = compute_dtype(factors) == torch.float64 or factors[0].dtype == torch.int8
    return torch.float64 if exact else torch.float32


def gradient_dtype(factors: Sequence[Operand], grad: Tensor) -> torch.dtype:
    on_card = grad.is_cuda and compute_dtype(factors) == grad.dtype
    return grad.dtype if on_card else accumulator(factors)


def expert_ends(offsets: Tensor, rows: int) -> Tensor:
    """Returns where each expert's rows end. Whatever a GPU is given, these rise and stay in x."""
    return offsets.clamp(0, rows).cummax(0).values.int()


def zero_unrouted_rows(y: Tensor, ends: Tensor) -> Tensor:
    """Clears the rows past the last expert's, which kernels leave unwritten or give to it."""
    return y.masked_fill_(torch.arange(len(y), device=y.device)[:, None] >= ends[-1], 0)


def each_expert(offsets: Tensor, rows: int) -> Iterator[tuple[int, int, int]]:
    """Each expert that has rows, with their start and end. It waits for the device."""
    start = 0
    for expert, end in enumerate(offsets.tolist()):
        if min(end, rows) > start:
            yield expert, start, min(end, rows)
            start = min(end, rows)


def reference_arithmetic(dtype: torch.dtype) -> Arithmetic:
    """Operands are decoded to `dtype`, and torch multiplies them."""

    def multiply(x: Operand, w: Operand, offsets: Any, bias: Any, out_dtype: torch.dtype) -> Tensor:
        x = widened(x, dtype)
        if offsets is None:
            y = torch.nn.functional.linear(x, widened(w, dtype))
        else:
            # A block that spans experts is the one thing that cannot be taken apart.
            w = (
                widened(w, dtype)
                if isinstance(w, QuantizedTensor) and w.scheme.block and w.axis == 0
                else w
            )
            spans = [] if x.is_meta else list(each_expert(offsets, len(x)))
            parts = [x[start:end] @ widened(w[expert], dtype).mT for expert, start, end in spans]
            y = torch.cat([*parts, x.new_zeros(len(x) - sum(map(len, parts)), w.shape[1])])
        return widened(y if bias is None else y + bias, out_dtype)

    return Arithmetic(dtype, multiply)
