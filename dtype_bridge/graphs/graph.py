"""Graph: a problem that can be run, printed, lowered to cuDNN, and checked against a card."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch

from dtype_bridge.dtypes.errors import ArgumentError, UnsupportedGraphError
from dtype_bridge.graphs.gpus import USUAL_CARDS, Target, target_for, target_on
from dtype_bridge.graphs.ops import buckets
from dtype_bridge.graphs.ops.epilogue import as_scale
from dtype_bridge.graphs.ops.operator import Operands
from dtype_bridge.graphs.routes.cost import cost_of
from dtype_bridge.graphs.routes.cudnn import library
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.runtime import selection
from dtype_bridge.graphs.runtime.dispatch import Call, check_out, check_types, dispatch, is_direct
from dtype_bridge.graphs.runtime.problem import (
    Problem,
    checked_outputs,
    sample_of,
    spec_of,
    summary,
)
from dtype_bridge.graphs.runtime.selection import Policy
from dtype_bridge.tensors.quantized import QuantizedTensor

_EMPTY = "An axis is empty, so no kernel runs."
_MOST_ROWS = 2**24


class _Verdict(NamedTuple):
    status: str  # "native", "emulated", "unsupported", or "unknown": only the real card can tell.
    engine: int | None  # The cuDNN engine whose kernel was built.
    reason: str


class Support(_Verdict):
    """What a card does with a graph. It unpacks as (status, engine, reason)."""

    route: str | None = None
    launches: int = 0  # The kernels launched at each call.
    staged_bytes: int = 0  # The bytes written at each call, besides the outputs.

    def __new__(
        cls, status: str, engine: int | None, reason: str,
        route: str | None = None, launches: int = 0, staged_bytes: int = 0,
    ) -> Self:  # fmt: skip
        support = super().__new__(cls, status, engine, reason)
        vars(support).update(route=route, launches=launches, staged_bytes=staged_bytes)
        return support

    def _asdict(self) -> dict[str, Any]:
        return super()._asdict() | vars(self)

    def __repr__(self) -> str:
        return f"Support({', '.join(f'{key}={value!r}' for key, value in self._asdict().items())})"


def _identity(x: Any) -> tuple[Any, ...]:
    if x is None:
        return ()
    facts = (x.scheme, x.scheme.block and x.axis) if isinstance(x, QuantizedTensor) else ()
    return tuple(x.shape), x.dtype, *facts


class Graph:
    """Made by `graph`, `matmul_graph` and `conv_graph`. It keeps no tensor's memory alive."""

    def __init__(self, call: Call) -> None:
        operator, options, operands, route, strict, out = call
        check_types(operator, operands)
        output = checked_outputs(operator, options, operands)[0]
        if out is not None:
            check_out(out, output, operands[0].device)
        self._problem = Problem.of(operator, options, operands)
        self._samples = self._problem.samples  # torch.compile cannot follow a cached property.
        self._policy = Policy(route, bool(strict))
        selection.check_policy(self._policy)
        self._out = sample_of(spec_of(out))

    def _operands(self, given: tuple[Any, ...], named: dict[str, Any]) -> Operands:
        operator = self._problem.operator
        aliases = dict(zip("ab", operator.operands, strict=False))
        found = dict(zip(operator.operands, given, strict=False))
        for key, value in named.items():
            name = key if key in operator.operands else aliases.get(key)
            if name is None or name in found:
                raise ArgumentError(
                    f"This graph takes {', '.join(operator.operands)}, each once, not {key}."
                )
            found[name] = value
        if len(given) > len(operator.operands):
            raise ArgumentError(f"This graph takes {len(operator.operands)} operands at most.")
        found["out_scale"] = as_scale(found.get("out_scale"), found.get(operator.operands[0]))
        operands = tuple([found.get(name) for name in operator.operands])
        check_types(operator, operands)
        for name, x, built in zip(operator.operands, operands, self._samples, strict=True):
            if _identity(x) != _identity(built):
                raise ArgumentError(
                    f"This graph was built for {summary(built)} as {name}, not {summary(x)}"
                    + (f" from {x.dtype}." if isinstance(x, QuantizedTensor) else ".")
                )
        return operands

    def __call__(self, *operands: Any, out: Any = None, **named: Any) -> Any:
        """Runs on operands like those that it was built for, with any strides, on any device."""
        problem, given = self._problem, self._operands(operands, named)
        return dispatch(Call(problem.operator, problem.options, given, *self._policy, out))

    def _target(self, gpu: object) -> Target:
        return target_for(gpu, self._problem.operator.backend)

    def _descriptions(self, card: int) -> list[Description]:
        """cuDNN's forms of the problem at its own sizes, best first."""
        problem = self._problem
        found = (
            []
            if problem.is_empty
            else problem.operator.lower(problem.options, problem.samples, card)
        )
        return sorted(found, key=lambda form: (form.widening, form.fusion))

    def to_cudnn(self, gpu: object = None) -> Any:
        """The first `cudnn.pygraph` that the cuDNN route would try, at these very sizes, validated.

        `gpu` is a name or an exported description, and by default the current CUDA device.
        """
        target = self._target(gpu)
        if self._problem.is_empty:
            raise UnsupportedGraphError(f"{_EMPTY} cuDNN takes no empty tensor.")
        assert target.card is not None
        found = self._descriptions(target.card.version)
        if not found:
            raise UnsupportedGraphError(selection.no_kernel(self._problem, target, "cudnn"))
        if self._policy.strict and found[0].widening:
            raise UnsupportedGraphError(found[0].reason)
        return library.to_pygraph(found[0], target)

    def check(self, gpu: object = None) -> Support:
        """Says how a card would run this, and compiles the kernel. The card need not be here."""
        problem, target = self._problem, self._target(gpu)
        library.require_compiler()
        if problem.is_empty:
            return Support("native", None, _EMPTY, "torch")
        choice, doubt = selection.verdict(problem, target, self._policy.route)
        if doubt:
            reason = "It is native if cuBLASLt takes it, which only the real card can tell."
            return Support("unknown", None, reason, "cudnn")
        if choice is None:
            return Support(
                "unsupported", None, selection.no_kernel(problem, target, self._policy.route)
            )
        run, out = choice.kernel.prepare(problem), self._out

        def call() -> Any:
            results = run(problem.samples, out if is_direct(out, problem.samples) else None)
            return (
                results
                if out is None or results[0] is out
                else [out.copy_(results[0]), *results[1:]]
            )

        status = "emulated" if choice.offer.widening else "native"
        return Support(
            status, choice.kernel.engine, choice.offer.reason, choice.route, *cost_of(call)
        )

    def precompile(self, gpu: object = None, max_rows: int | None = None) -> int:
        """Fills the disk cache for every number of rows up to `max_rows`, or else for this one.

        Where torch's operator would run, the kernel that stands behind it is compiled. Returns how
        many kernels serve those sizes.
        """
        problem, target = self._problem, self._target(gpu)
        library.require_compiler()
        problems = [problem]
        if max_rows is not None:
            if type(max_rows) is not int or not 1 <= max_rows <= _MOST_ROWS:
                raise ArgumentError(f"max_rows is from 1 to {_MOST_ROWS}, not {max_rows!r}.")
            places = problem.operator.row_operands(problem.options, problem.samples)
            if not places or problem.is_empty:
                raise ArgumentError(f"{problem} has no rows that can vary. Leave max_rows out.")
            sizes = buckets.buckets_up_to(max_rows)
            problems = [
                problem.with_operands(buckets.with_rows(problem.samples, places, n)) for n in sizes
            ]
        found = [selection.standby(sized, target, self._policy.route) for sized in problems]
        if not all(found):
            raise UnsupportedGraphError(selection.no_kernel(problem, target, self._policy.route))
        widened = [choices[0].offer for choices in found if choices[0].offer.widening]
        if self._policy.strict and widened:
            raise UnsupportedGraphError(f"{widened[0].reason} strict=True refuses that.")
        return len({choice.kernel.key for choices in found for choice in choices} - {None})

    def autotune(self, *operands: Any, plans: int = 8, repeats: int = 20, **named: Any) -> "Graph":
        """Times each route's offers, up to `plans` kernels each, and keeps the fastest.

        Every later call of about this size uses it, in this process and in later ones.
        """
        operator, options = self._problem.operator, self._problem.options
        given = self._operands(operands, named)
        checked_outputs(operator, options, given)
        if given[0].device.type == "meta":
            raise ArgumentError(
                "Kernels are timed on a GPU or the CPU, but the operands are on meta."
            )
        if plans < 1 or repeats < 1:
            raise ArgumentError(f"plans and repeats are at least 1, not {plans} and {repeats}.")
        problem, target = (
            Problem.of(operator, options, given),
            target_on(given[0].device, operator.backend),
        )
        with torch.no_grad():
            self(*given)
        selection.Search(problem, target, self._policy, given).tune(plans, repeats)
        return self

    def __repr__(self) -> str:
        return str(self._problem)

    def __str__(self) -> str:
        """Shows cuDNN's graph for the card at hand, or else those for the usual cards."""
        cards: dict[str, list[str]] = {}
        for name in [None] if torch.cuda.is_available() and not torch.version.hip else USUAL_CARDS:
            card: Any = self._target(name).card
            for form in self._descriptions(card.version)[:1]:
                cards.setdefault(str(form), []).append(card.name)
        lines = [repr(self)]
        for text, names in cards.items():
            lines += [
                f"In cuDNN, on {', '.join(names)}:",
                *[f"  {line}" for line in text.splitlines()],
            ]
        return "\n".join(lines)


def graph(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The Graph of `operator(*args, **kwargs)`, for any operator. Meta tensors are enough."""
    arguments = getattr(operator, "__wrapped__", None)
    if arguments is None or inspect.signature(arguments).return_annotation is not Call:
        raise ArgumentError(
            f"graph takes an operator such as dtype_bridge.linear, not {operator!r:.80}."
        )
    return Graph(arguments(*args, **kwargs))
