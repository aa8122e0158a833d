"""What a route is: a way to run, which makes offers for a problem and builds their kernels."""

import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from dtype_bridge.graphs.gpus import Target
from dtype_bridge.graphs.ops.operator import (
    Arithmetic,
    Operand,
    Operands,
    compute_dtype,
    is_wide,
    name_of,
)
from dtype_bridge.graphs.runtime.problem import Problem

# (operands, out) -> results. `out` is None, or dense room that the first result may be written to.
Run = Callable[[Operands, Tensor | None], list[Operand]]


class Widening(enum.IntEnum):
    """Where narrow operands are widened. Offers are ranked by this first."""

    NONE = 0
    IN_REGISTERS = 1
    IN_MEMORY = 2


class Fusion(enum.IntEnum):
    """And then by this. Among equals, the order of the routes decides."""

    WHOLE = 0  # One kernel does the operator.
    PRODUCTS = 1  # torch does what follows the products.
    LAST_RESORT = 2  # torch does it all, in float32.


class Kernel(NamedTuple):
    name: str  # Unique within its offer, and the same in every process.
    # From any problem of the bucket that the offer was made for. On meta operands the result
    # launches nothing, and tells `cost.count_launch` instead.
    prepare: Callable[[Problem], Run]
    engine: int | None = None  # cuDNN's.
    key: str | None = None  # What tells compiled kernels apart. None if nothing is compiled.


class Offer(NamedTuple):
    name: str  # Unique among its route's offers for the problem.
    widening: Widening
    fusion: Fusion
    reason: str
    kernels: Callable[[], Iterator[Kernel]]  # Best first, each compiled when it is asked for.
    needs_card: bool = False  # Only the real card can tell whether there is a kernel.
    is_proven: bool = False  # The tests run it on this kind of device, so it needs no probe.


class Route(Protocol):
    """A module of routes/ is one."""

    NAME: str

    def offers(self, problem: Problem, target: Target) -> Iterator[Offer]:
        """Those for a bucketed problem. Nothing is compiled yet."""


def computed_with(arithmetic: Callable[[Problem], Arithmetic]) -> Callable[[Problem], Run]:
    """`prepare` for a route that supplies the products, and leaves the rest to the operator."""

    def prepare(problem: Problem) -> Run:
        compute, options, chosen = problem.operator.compute, problem.options, arithmetic(problem)
        return lambda operands, out: compute(options, operands, chosen)

    return prepare


def fusion_of(problem: Problem) -> Fusion:
    is_bare = problem.operator.is_bare(problem.options, problem.samples)
    return Fusion.WHOLE if is_bare else Fusion.PRODUCTS


def why_emulated(factors: list[Operand]) -> str:
    names = " by ".join(dict.fromkeys(map(name_of, factors[:2]))) if len(factors) > 1 else ""
    cause = f"This card has no kernel that multiplies {names} as this problem lays them out"
    if any(map(is_wide, factors)):
        cause = f"No tensor core multiplies {names}"
    return f"{cause}, so narrow operands are widened to {str(compute_dtype(factors))[6:]}."
