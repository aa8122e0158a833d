"""Graph: a problem that can be run, printed, lowered to cuDNN, and checked against a card."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, UnsupportedGraphError
from dtype_bridge.graphs.arguments import operands_of
from dtype_bridge.graphs.cards import Gpu, find_gpu
from dtype_bridge.graphs.dispatch import call
from dtype_bridge.graphs.lowering import descriptions, is_empty
from dtype_bridge.graphs.problem import Operand, Operands, Options, compute_dtype, output_of
from dtype_bridge.graphs.routes.cudnn import launch as cuda
from dtype_bridge.graphs.routes.cudnn import plans as backend
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.routes.cudnn.operands import name_of
from dtype_bridge.graphs.selection import NO_PLAN, runner_for
from dtype_bridge.graphs.signature import sample, signature
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import format_of

_EMPTY = "An axis is empty, so no kernel runs."


class Support(NamedTuple):
    """What a card does with a graph."""

    status: str  # "native", "emulated", "unsupported", or "unknown": only the real card can tell.
    engine: int | None  # The cuDNN engine whose kernel was built.
    reason: str


def _summary(x: Operand | None) -> str:
    if x is None:
        return "nothing"
    along = f" along axis {x.axis}" if isinstance(x, QuantizedTensor) and x.scheme.block else ""
    return f"{name_of(x)}{list(x.shape)}{along}"


def _identity(x: Operand | None) -> tuple[Any, ...]:
    if x is None:
        return ()
    facts = (x.scheme, x.scheme.block and x.axis) if isinstance(x, QuantizedTensor) else ()
    return tuple(x.shape), x.dtype, *facts


class Graph:
    """Made by `matmul_graph` and `conv_graph`. It keeps no tensor's memory alive."""

    def __init__(self, options: Options, operands: Operands) -> None:
        self._options = options
        self._output = output_of(options, operands)
        self._samples = Operands(*[sample(signature(x)) for x in operands])

    def _operands(self, *given: Any) -> Operands:
        operands = operands_of(*given)
        for name, x, built in zip(operands._fields, operands, self._samples, strict=True):
            if _identity(x) != _identity(built):
                raise ArgumentError(
                    f"This graph was built for {_summary(built)} as {name}, not {_summary(x)}"
                    + (f" from {x.dtype}." if isinstance(x, QuantizedTensor) else ".")
                )
        return operands

    def __call__(
        self,
        a: Operand,
        b: Operand,
        bias: Tensor | None = None,
        *,
        out_scale: Tensor | float | None = None,
    ) -> Any:
        """Runs on operands like those that it was built for, with any strides, on any device."""
        return call(self._options, self._operands(a, b, bias, out_scale))

    def _descriptions(self, card: int) -> list[Description]:
        if is_empty(self._samples, self._output):
            raise UnsupportedGraphError(f"{_EMPTY} cuDNN takes no empty tensor.")
        return descriptions(self._options, self._samples, self._output, card)

    def to_cudnn(self, gpu: object = None) -> Any:
        """The first `cudnn.pygraph` that a run would try, validated.

        `gpu` is a name or an exported description, and by default the current CUDA device.
        """
        if gpu is not None:
            target: Any = find_gpu(gpu)
        elif torch.cuda.is_available():
            target = cuda.handle(torch.cuda.current_device())
        else:
            raise ArgumentError('There is no CUDA device here. Name a card: to_cudnn("h100").')
        card = target.card if isinstance(target, Gpu) else cuda.card(torch.cuda.current_device())
        found = self._descriptions(card)
        if not found or (self._options.strict and found[0].status != "native"):
            raise UnsupportedGraphError(found[0].reason if found else NO_PLAN)
        return backend.to_pygraph(found[0], target)

    def check(self, gpu: object) -> Support:
        """Compiles the kernel for a card, which need not be here, and says how it would run."""
        target = find_gpu(gpu)
        backend.frontend()
        backend.require_driver()
        if is_empty(self._samples, self._output):
            return Support("native", None, _EMPTY)
        settings = backend.current_settings(self._options.is_conv)
        for graph in self._descriptions(target.card):
            if graph.cublas_only:
                reason = (
                    "It is native if cuBLASLt takes it, which needs a real card; else emulated."
                )
                return Support("unknown", None, reason)
            for plan in backend.plans(graph, target, settings):
                return Support(graph.status, plan.engine, graph.reason)
        dtype = compute_dtype(self._samples)
        if dtype.itemsize < 4:
            return Support("unsupported", None, NO_PLAN)
        return Support(
            "unknown",
            None,
            f"Only cuBLASLt, which needs a real card, may multiply in full "
            f"{format_of(dtype).name}; if it does not, torch's operator runs.",
        )

    def autotune(
        self,
        a: Operand,
        b: Operand,
        bias: Tensor | None = None,
        *,
        out_scale: Tensor | float | None = None,
        plans: int = 8,
        repeats: int = 20,
    ) -> "Graph":
        """Times up to `plans` plans of each lowering on these CUDA operands, and keeps the best.

        Every later call with such operands uses it, `db.matmul` and `db.conv` included.
        """
        operands = self._operands(a, b, bias, out_scale)
        if a.device.type != "cuda":
            raise ArgumentError(f"Plans are timed on a GPU, but the operands are on {a.device}.")
        if plans < 1 or repeats < 1:
            raise ArgumentError(f"plans and repeats are at least 1, not {plans} and {repeats}.")
        with torch.no_grad():
            runner_for(self._options, operands).autotune(operands, plans, repeats)
        return self

    def __repr__(self) -> str:
        operands = ", ".join(_summary(x) for x in self._samples[:3] if x is not None)
        output = f"{format_of(self._output.dtype).name}{list(self._output.shape)}"
        activation = f", {self._options.activation}" if self._options.activation else ""
        return f"{self._options.kind}({operands}{activation}) -> {output}"

    def __str__(self) -> str:
        found = [] if is_empty(self._samples, self._output) else self._descriptions(1000)[:1]
        lines = [f"  {line}" for graph in found for line in str(graph).splitlines()]
        return "\n".join([repr(self) + ", on a b200:" * bool(lines), *lines])
