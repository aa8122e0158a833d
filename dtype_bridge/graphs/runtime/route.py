"""What a route is: a way to run, which lists candidates for a problem and builds their kernels."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from dtype_bridge.graphs.gpus import Target
from dtype_bridge.graphs.ops.arithmetic import Arithmetic
from dtype_bridge.graphs.ops.operands import (
    Operand,
    Operands,
    compute_dtype,
    is_high_precision,
    name_of,
)
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.tensors.storage import format_of

# (operands, out) -> results. `out` is None, or dense room that the first result may be written to.
Run = Callable[[Operands, Tensor | None], list[Operand]]


# The leaves of a call's operands, in order -> those of its results. See tensors/leaves.py.
LeafRun = Callable[[list[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class RunWithShortcut:
    """A Run whose kernel can also take its operands' leaves, which spares assembling them."""

    run: Run
    on_leaves: Callable[[list[Tensor]], list[Tensor] | None]  # None leaves the call to `run`.

    def __call__(self, operands: Operands, out: Tensor | None) -> list[Operand]:
        return self.run(operands, out)


class Upcast(enum.IntEnum):
    """Where quantized operands become high-precision ones. `selection` ranks candidates by it."""

    NONE = 0
    IN_REGISTERS = 1
    IN_MEMORY = 2


class Fusion(enum.IntEnum):
    """How much one kernel does. Of candidates that are otherwise alike, more is better."""

    WHOLE = 0  # One kernel does the operator.
    PRODUCTS = 1  # torch does what follows the products.
    LAST_RESORT = 2  # torch does it all, in float32.


class Kernel(NamedTuple):
    """One way to run a candidate, such as one tile size or one cuDNN engine."""

    name: str  # Unique within its candidate, and the same in every process.
    # Takes any problem of the candidate's bucket. On meta operands the result launches nothing,
    # and tells `cost.count_launch` instead.
    prepare: Callable[[Problem], Run]
    engine: int | None = None  # cuDNN's.
    key: str | None = None  # What tells compiled kernels apart. None if nothing is compiled.


class Candidate(NamedTuple):
    """One method for a problem, whose kernels differ in their tiles or engines."""

    name: str  # Unique among its route's candidates for the problem.
    upcast: Upcast
    fusion: Fusion
    reason: str
    kernels: Callable[[], Iterator[Kernel]]  # Best first, each compiled when it is asked for.
    needs_real_gpu: bool = False  # Only the real GPU can tell whether there is a kernel.
    is_proven: bool = False  # The tests run it on this kind of device, so it needs no probe.
    leaves_gpu_idle: bool = False  # Its tiles are far fewer than the multiprocessors.


class Route(Protocol):
    """A back end. Each route's module in routes/ has these two names."""

    NAME: str

    def candidates(self, problem: Problem, target: Target) -> Iterator[Candidate]:
        """Yields the candidates for a bucketed problem. Nothing is compiled yet."""


# routes/ fills this in. Running, `check` and `autotune` all read it.
ROUTES: list[Route] = []


def computed_with(arithmetic_for: Callable[[Problem], Arithmetic]) -> Callable[[Problem], Run]:
    """Returns a Kernel's `prepare`, for a back end that supplies only the matrix products.

    `arithmetic_for(problem)` says how that back end multiplies. The function that `prepare` returns
    does the rest of the operator in torch operations, and ignores `out`.
    """

    def prepare(problem: Problem) -> Run:
        compute = problem.operator.compute
        options = problem.options
        arithmetic = arithmetic_for(problem)
        return lambda operands, out: compute(options, operands, arithmetic)

    return prepare


def fusion_of(problem: Problem) -> Fusion:
    """Returns the Fusion of a kernel that computes only a product and its bias.

    That is WHOLE if the problem asks for no more, and PRODUCTS if torch has to finish it.
    """
    is_bare = problem.operator.is_bare(problem.options, problem.samples)
    return Fusion.WHOLE if is_bare else Fusion.PRODUCTS


def why_native(type_name: str) -> str:
    """Returns the reason that `check` gives for multiplying operands as they are stored."""
    return f"The GPU multiplies in {type_name}."


def why_emulated(factors: Sequence[Operand]) -> str:
    """Returns the reason that `check` and warnings give for upcasting these operands."""
    input_and_weight = factors[:2]
    distinct_names = dict.fromkeys(name_of(x) for x in input_and_weight)
    names = " by ".join(distinct_names)
    if any(map(is_high_precision, factors)):
        cause = f"No tensor core multiplies {names}"
    else:
        cause = f"This GPU has no kernel for this product of {names}"
    return f"{cause}, so quantized operands are upcast to {format_of(compute_dtype(factors)).name}."
