"""Graph: a problem that can be run, printed, lowered to cuDNN, and checked against a GPU.

A problem is an operator with its options and its operands' types, shapes and strides. A route is a
back end, such as "cudnn" or "torch". A candidate is one of a route's methods for the problem, and
has kernels. To upcast is to turn quantized operands into floats before they are multiplied. A
bucket is a rounded-up number of rows: all sizes that round to it share a kernel.
"""

import textwrap
import typing
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import torch

from dtype_bridge.dtypes.errors import ArgumentError, UnsupportedGraphError
from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.gpus import Gpu, Target
from dtype_bridge.graphs.ops import buckets
from dtype_bridge.graphs.ops.epilogue import as_scale
from dtype_bridge.graphs.ops.operands import Operand, Operands
from dtype_bridge.graphs.ops.operator import Call
from dtype_bridge.graphs.routes.cost import Cost, cost_of
from dtype_bridge.graphs.routes.cudnn import library, lowering
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.runtime import selection
from dtype_bridge.graphs.runtime.dispatch import (
    Result,
    check_out,
    copied_into,
    directly_writable,
    dispatch,
)
from dtype_bridge.graphs.runtime.problem import Problem, checked_outputs, spec_of, summary
from dtype_bridge.graphs.runtime.route import Kernel
from dtype_bridge.graphs.runtime.selection import Policy
from dtype_bridge.graphs.support import Support
from dtype_bridge.tensors.quantized import QuantizedTensor

_EMPTY = "An axis is empty, so no kernel runs."
_MOST_ROWS = 2**24


def _shape_and_type(x: Operand | None) -> tuple[object, ...]:
    """Returns what an operand has to share with the one that a graph was built for."""
    if x is None:
        return ()
    if isinstance(x, QuantizedTensor):
        block_axis = x.axis if x.scheme.block else None
        return tuple(x.shape), x.dtype, x.scheme, block_axis
    return tuple(x.shape), x.dtype


def _arguments_by_name(
    names: Sequence[str], positional: Sequence[object], named: Mapping[str, object]
) -> dict[str, object]:
    """Returns a call's arguments by name, or raises if they do not fit the operator's `names`."""
    if len(positional) > len(names):
        raise ArgumentError(f"This graph takes {len(names)} operands at most.")
    given = dict(zip(names, positional, strict=False))
    for name, value in named.items():
        if name not in names or name in given:
            raise ArgumentError(f"This graph takes {', '.join(names)}, each once, not {name}.")
        given[name] = value
    return given


class Graph:
    """Made by `graph`, `matmul_graph` and `conv_graph`. It keeps no tensor's memory alive."""

    def __init__(self, call: Call) -> None:
        """Checks the call as running it would, and keeps meta tensors in place of its operands."""
        operator, options, operands, route, strict, out = call
        operator.check_types(operands)
        first_output = checked_outputs(operator, options, operands)[0]  # Its shape and type.
        if out is not None:
            check_out(out, first_output, operands[0].device)
        self._problem = Problem.of(operator, options, operands)
        # A caller's own meta tensors are kept as they are. Their storage may have room for more
        # rows, and `check` then reports that padding the rows needs no copy.
        are_meta = operands[0].device.type == "meta"
        # `_samples` has a meta tensor for each operand, or None for an absent one.
        self._samples = operands if are_meta else self._problem.samples
        # The route that the caller insists on, if any, and whether upcasting is refused.
        self._policy = Policy(route, bool(strict))
        selection.check_policy(self._policy)
        self._out = None if out is None else spec_of(out).sample()  # A meta tensor like `out`.

    def _checked_operands(
        self, positional: Sequence[object], named: Mapping[str, object]
    ) -> Operands:
        """Returns a caller's operands in the operator's order, with None for each absent one.

        Raises ArgumentError unless they have the shapes and types that the graph was built for.
        """
        operator = self._problem.operator
        names = operator.operand_names
        given = _arguments_by_name(names, positional, named)
        # A number given as `out_scale` becomes a tensor on the first operand's device.
        first_operand = given.get(names[0])
        given["out_scale"] = as_scale(given.get("out_scale"), first_operand)
        operands = typing.cast(Operands, tuple([given.get(name) for name in names]))
        operator.check_types(operands)
        for name, x, sample in zip(names, operands, self._samples, strict=True):
            if _shape_and_type(x) != _shape_and_type(sample):
                origin = f" from {x.dtype}" if isinstance(x, QuantizedTensor) else ""
                raise ArgumentError(
                    f"This graph was built for {summary(sample)} as {name}, "
                    f"not {summary(x)}{origin}."
                )
        return operands

    def __call__(
        self,
        *operands: Operand | float | None,
        out: Operand | None = None,
        **named: Operand | float | None,
    ) -> Result:
        """Runs on operands like those that it was built for, with any strides, on any device."""
        given = self._checked_operands(operands, named)
        route, strict = self._policy
        call = Call(self._problem.operator, self._problem.options, given, route, strict, out)
        return dispatch(call)

    def _target(self, gpu: object) -> Target:
        """Returns the target for a user's `gpu`, under torch's settings for this operator."""
        return gpus.target_for(gpu, self._problem.operator.tf32_switch)

    def _best_description(self, gpu: Gpu) -> Description | None:
        """Returns the first graph that the cuDNN route would try, at the problem's own sizes.

        Returns None if the problem is empty, or if cuDNN has no graph for it on this GPU.
        """
        if self._problem.is_empty:
            return None
        descriptions = lowering.descriptions(self._problem, gpu)
        # The least upcasting wins, and then the most fusion. Both enums put their best first.
        return min(descriptions, key=lambda each: (each.upcast, each.fusion), default=None)

    def to_cudnn(self, gpu: object = None) -> Any:
        """The first `cudnn.pygraph` that the cuDNN route would try, at these very sizes, validated.

        `gpu` is a name or an exported description, and by default the current CUDA device.
        Raises UnsupportedGraphError if there is no such graph, or if `strict` refuses its upcast.
        """
        target = self._target(gpu)
        if self._problem.is_empty:
            raise UnsupportedGraphError(f"{_EMPTY} cuDNN takes no empty tensor.")
        description = self._best_description(target.nvidia_gpu)
        if description is None:
            raise UnsupportedGraphError(selection.no_kernel(self._problem, target, "cudnn"))
        if self._policy.strict and description.upcast:  # Upcast.NONE is 0.
            raise UnsupportedGraphError(description.reason)
        return library.to_pygraph(description, target)

    def check(self, gpu: object = None) -> Support:
        """Says how a GPU would run this, and compiles the kernel. The GPU need not be here.

        An empty problem needs no kernel, and counts as native. The status is "unknown" if the GPU
        is absent, and a better kernel than any that could be built may exist on the real one.
        """
        problem = self._problem
        target = self._target(gpu)
        route = self._policy.route
        library.require_compiler()
        if problem.is_empty:
            return Support("native", engine=None, reason=_EMPTY, route="torch")
        # `choice` has the kernel that a run would try first, with its candidate and its route.
        choice, real_gpu_may_do_better = selection.forecast(problem, target, route)
        if real_gpu_may_do_better:
            reason = "It is native if cuBLASLt takes it, which only the real GPU can tell."
            return Support("unknown", engine=None, reason=reason, route="cudnn")
        if choice is None:
            reason = selection.no_kernel(problem, target, route)
            return Support("unsupported", engine=None, reason=reason)
        cost = self._cost_with(choice.kernel)
        return Support(
            status="emulated" if choice.candidate.upcast else "native",
            engine=choice.kernel.engine,
            reason=choice.candidate.reason,
            route=choice.route,
            launches=cost.launches,
            staged_bytes=cost.staged_bytes,
        )

    def _cost_with(self, kernel: Kernel) -> Cost:
        """Returns what one call costs with this kernel, with any copy into `out`."""
        run = kernel.prepare(self._problem)  # A function: (operands, out or None) -> results.
        out = self._out

        def call() -> list[Operand]:
            # The kernel gets `out` only if it is dense, aligned and apart from the operands.
            y, *other_results = run(self._samples, directly_writable(out, self._samples))
            if out is not None and y is not out:  # The kernel did not write to `out` itself.
                y = copied_into(out, y)
            return [y, *other_results]

        # On meta tensors nothing is computed. Launches and temporary bytes are only counted.
        return cost_of(call)

    def _problems_up_to(self, max_rows: int) -> list[Problem]:
        """Returns this problem at each number of rows that a kernel is built for, to `max_rows`.

        Sizes are rounded up, so `max_rows=5` gives the problems with 1, 4 and 8 rows.

        Raises ArgumentError if `max_rows` is out of range, or if the problem's rows cannot vary.
        """
        problem = self._problem
        if type(max_rows) is not int or not 1 <= max_rows <= _MOST_ROWS:
            raise ArgumentError(f"max_rows is from 1 to {_MOST_ROWS}, not {max_rows!r}.")
        # `row_operands` lists the operands whose rows can be padded, such as the input of `linear`.
        if not problem.row_operands or problem.is_empty:
            raise ArgumentError(f"{problem} has no rows that can vary. Leave max_rows out.")
        return [problem.resized_to_rows(rows) for rows in buckets.buckets_up_to(max_rows)]

    def _compiled_keys(self, problem: Problem, target: Target) -> set[Hashable]:
        """Compiles the kernels that serve one problem, and returns their keys.

        Raises UnsupportedGraphError if it has no kernel, or only one that `strict` refuses.
        """
        route = self._policy.route
        choices = selection.choice_and_fallbacks(problem, target, route)
        if not choices:
            raise UnsupportedGraphError(selection.no_kernel(problem, target, route))
        tried_first = choices[0].candidate
        if self._policy.strict and tried_first.upcast:
            raise UnsupportedGraphError(f"{tried_first.reason} strict=True refuses that.")
        # torch's own operators need no compiling, and have no key.
        return {choice.kernel.key for choice in choices if choice.kernel.key is not None}

    def precompile(self, gpu: object = None, max_rows: int | None = None) -> int:
        """Fills the disk cache for every number of rows up to `max_rows`, or else for this one.

        If torch's operator would take the call, this compiles the kernel that serves as its
        fallback. Returns how many kernels serve those sizes. Raises UnsupportedGraphError if a size
        has no kernel, or only one that `strict` refuses.
        """
        target = self._target(gpu)
        library.require_compiler()
        problems = [self._problem] if max_rows is None else self._problems_up_to(max_rows)
        compiled_keys: set[Hashable] = set()  # Several sizes may share a kernel.
        for problem in problems:
            compiled_keys |= self._compiled_keys(problem, target)
        return len(compiled_keys)

    def autotune(
        self,
        *operands: Operand | float | None,
        plans: int = 8,
        repeats: int = 20,
        **named: Operand | float | None,
    ) -> Self:
        """Times every route's candidates, up to `plans` kernels of each, and keeps the fastest.

        Every later call of about this size uses it, in this process and in later ones. Returns
        this graph.

        Each kernel is timed in laps of `repeats` calls on these operands. A call that needs no
        upcast only tries kernels that need none.
        """
        operator = self._problem.operator
        options = self._problem.options
        given = self._checked_operands(operands, named)
        checked_outputs(operator, options, given)  # Raises if they are on several devices.
        device = given[0].device
        if device.type == "meta":
            raise ArgumentError(
                "Kernels are timed on a GPU or the CPU, but the operands are on meta."
            )
        if plans < 1 or repeats < 1:
            raise ArgumentError(f"plans and repeats are at least 1, not {plans} and {repeats}.")
        with torch.no_grad():
            self(*given)  # One ordinary call first, which raises if the call cannot run.
        problem = Problem.of(operator, options, given)
        target = gpus.target_for_device(device, operator.tf32_switch)
        selection.Search(problem, target, self._policy, given).tune(plans, repeats)
        return self

    def __repr__(self) -> str:
        return str(self._problem)

    def __str__(self) -> str:
        """Shows cuDNN's graph for the GPU at hand, or else those for the usual GPUs."""
        # GPUs that get the same graph share one listing. One that has no graph is left out.
        names_by_text = defaultdict(list)
        # To `_target`, None is the current GPU.
        gpu_names = [None] if gpus.is_gpu_present() else gpus.USUAL_GPUS
        for name in gpu_names:
            gpu = self._target(name).nvidia_gpu
            if (description := self._best_description(gpu)) is not None:
                names_by_text[str(description)].append(gpu.name)
        lines = [repr(self)]
        for text, names in names_by_text.items():
            lines += [f"In cuDNN, on {', '.join(names)}:", textwrap.indent(text, "  ")]
        return "\n".join(lines)
