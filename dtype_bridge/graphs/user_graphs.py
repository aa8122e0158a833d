"""A user's own cudnn.pygraph, with the products, the cache and the guards of our operators."""

import functools
import json
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, UnsupportedGraphError
from dtype_bridge.graphs.gpus import Target, target_for, target_on
from dtype_bridge.graphs.graph import Support
from dtype_bridge.graphs.ops.epilogue import check_factors
from dtype_bridge.graphs.ops.matmul import MATMUL
from dtype_bridge.graphs.ops.operator import Operand
from dtype_bridge.graphs.routes.cost import cost_of
from dtype_bridge.graphs.routes.cudnn import graph_json, launch, library, plans
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.routes.cudnn.lowering.products import Products, methods
from dtype_bridge.graphs.routes.cudnn.staging import Staged
from dtype_bridge.graphs.runtime.problem import Spec, sample_of, spec_of, summary
from dtype_bridge.graphs.runtime.route import Widening
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import check_tensor


@dataclass
class _Record:
    """What we know of a graph beyond what cuDNN does."""

    target: Target
    specs: dict[str, Spec] = field(default_factory=dict)  # Of the products' operands, by name.
    form: Description = field(default_factory=lambda: Description("", Widening.NONE, ""))
    values: dict[str, Any] = field(default_factory=dict)
    outcome: tuple[Any, ...] | None = None  # Of `_planned`. cuDNN plans a graph only once.


_records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()


def pygraph(gpu: object = None, **options: Any) -> Any:
    """A `cudnn.pygraph` that computes in float32, for a described card or for the one at hand."""
    target = target_for(gpu, MATMUL.backend)
    graph = library.blank_graph(target, **options)
    _records[graph] = _Record(target)
    return graph


def _record_of(graph: Any) -> _Record:
    try:
        return _records[graph]
    except (KeyError, TypeError):
        raise ArgumentError(
            "This is not a graph from dtype_bridge.pygraph, which knows its card."
        ) from None


def cudnn_matmul(graph: Any, a: Operand, b: Operand, names: Sequence[str] = ("a", "b")) -> Any:
    """Adds a @ b with its operands and their scales, and gives the float32 result [batch, M, N].

    The operands may be meta tensors. `names` are theirs when the graph runs, and an operand that
    two products share has the same name in both.
    """
    record = _record_of(graph)
    if record.outcome is not None:
        raise ArgumentError("This graph has been checked or compiled, so it takes no more nodes.")
    if (
        not isinstance(names, tuple | list)
        or not all(isinstance(n, str) and n for n in names)
        or not len(names) == len(set(names)) == 2
    ):
        raise ArgumentError(f"names are two different strings, not {names!r}.")
    if record.specs.keys() >= set(names):
        raise ArgumentError(
            f"{names[0]} and {names[1]} are multiplied already. Pass names= for new ones."
        )
    for name, x in zip(names, (a, b), strict=True):
        if not isinstance(x, QuantizedTensor):
            check_tensor(x, name)
        if record.specs.get(name, spec_of(x)) != spec_of(x):
            raise ArgumentError(f"The graph has another operand named {name}. Pass names=.")
    check_factors([a, b])
    if 0 in (*MATMUL.shape(a.shape, b.shape), *a.shape):
        raise ArgumentError("An axis is empty, and cuDNN takes no empty tensor.")
    record.specs |= dict(zip(names, map(spec_of, (a, b)), strict=True))
    getters = [operator.itemgetter(list(record.specs).index(name)) for name in names]
    left, right, shape = MATMUL.sides(
        *[
            Staged(sample_of(record.specs[n]), get, get)
            for n, get in zip(names, getters, strict=True)
        ],
        names,
    )
    assert record.target.card is not None
    method, form = next(methods(left, [right], record.target.card.version)), record.form
    if form.name and record.values.keys() & set(names) and form.name != method.name:
        raise ArgumentError("Products that share an operand need weights of one scheme.")
    if method.widening >= form.widening:
        form.widening, form.reason = method.widening, method.reason
    form.name, form.cublas_only = method.name, method.cublas_only
    value = Products(form, shape).multiply(left, right)
    library.add_to(graph, form, record.values, numbered=False)
    return record.values[value]


def _first_plan(
    graph: Any, text: str, found: graph_json.Declared, record: _Record
) -> Iterator[Any]:
    form, card = record.form, record.target.card
    assert card is not None
    request = plans.Request(
        build=functools.cache(lambda: library.planned(graph)),
        text=text,
        family=text,
        product=form.product,
        cublas=form.cublas_only or (False if found.has_gelu else None),
        full_float32=found.multiplies_float32,
        features=found.features,
    )
    if found.multiplies_fp8 and not form.widening and card.version // 100 in (9, 10):
        for plan in plans.plans(request._replace(own_architecture=True), record.target):
            yield plan, Widening.NONE, form.reason
        for plan in plans.plans(request, record.target):
            yield plan, Widening.IN_REGISTERS, "No kernel for it is known to multiply in FP8."
    for plan in plans.plans(request, record.target):
        yield plan, form.widening, form.reason


def _planned(graph: Any, record: _Record) -> tuple[Any, ...]:
    """The graph's tensors, plan, widening and reason. The plan is None if cuDNN has none."""
    if record.outcome is None:
        library.require_compiler()
        outcome: tuple[Any, ...] = None, None, Widening.NONE, ""
        try:
            with plans.unless_refused():
                graph.validate()
                graph.build_operation_graph()
                # Until something needs it, the frontend does not hand attention to cuDNN.
                graph.key()
                content = json.loads(repr(graph))
                found = graph_json.read(content)
                text = json.dumps([content["tensors"], content["nodes"], content["context"]])
                outcome = found, *next(_first_plan(graph, text, found, record), outcome[1:])
        except (ValueError, RuntimeError) as error:
            raise ArgumentError(f"The graph is not valid: {error}") from error
        record.outcome = outcome
    return record.outcome


def _runner(
    record: _Record, found: graph_json.Declared, plan: plans.Plan
) -> Callable[..., dict[str, Tensor]]:
    ours = {port.name: source for port, source in record.form.inputs}
    theirs = [tensor for tensor in found.inputs if tensor.name not in ours]
    wanted = [*record.specs, *[tensor.name for tensor in theirs]]

    @functools.cache
    def plan_on(device: torch.device) -> plans.Plan:
        if device.type == "meta" or device == record.target.device:
            return plan
        target = target_on(device, MATMUL.backend)
        graph = target.card and plans.loaded(plan.blob, target)
        if graph is None:
            name = record.target.card and record.target.card.name
            raise UnsupportedGraphError(
                f"This graph was compiled for {name}, and does not load on {device}."
            )
        return plan._replace(execute=graph.execute)

    def run(**tensors: Operand) -> dict[str, Tensor]:
        """Takes the operands and other inputs by name, and gives the graph's outputs by name."""
        if tensors.keys() != set(wanted):
            raise ArgumentError(
                f"The graph takes {', '.join(wanted)}, but got {', '.join(tensors) or 'nothing'}."
            )
        for name, x in tensors.items():
            if not isinstance(x, QuantizedTensor):
                check_tensor(x, name)
            if (
                x._proxy is not None if isinstance(x, QuantizedTensor) else x.requires_grad
            ) and torch.is_grad_enabled():
                raise ArgumentError(
                    f"{name} requires a gradient, and this graph has none. "
                    "Call it under torch.no_grad()."
                )
        for name, spec in record.specs.items():
            if spec_of(tensors[name]) != spec:
                raise ArgumentError(
                    f"The graph was built for {summary(sample_of(spec))} as {name}. It got "
                    f"{summary(tensors[name])}, or the same with other strides or alignment."
                )
        by_value = {tensor.name for tensor in theirs if tensor.by_value}
        device, *others = {x.device for name, x in tensors.items() if name not in by_value}
        if others:
            raise ArgumentError(f"The tensors are on both {device} and {others[0]}.")
        operands = tuple(tensors[name] for name in record.specs)
        bound = {t.uid: ours[t.name].buffer(operands) for t in found.inputs if t.name in ours}
        bound |= {tensor.uid: tensor.checked(tensors[tensor.name]) for tensor in theirs}
        results = {tensor.name: tensor.allocate(device) for tensor in found.outputs}
        bound |= {tensor.uid: results[tensor.name] for tensor in found.outputs}
        launch.execute(plan_on(device), bound, launch.workspace_for(plan, device), {})
        return results

    return run


def check(graph: Any) -> Support:
    """Compiles a graph from `pygraph` for its card, present or not, and says how it would run."""
    record = _record_of(graph)
    found, plan, widening, reason = _planned(graph, record)
    if plan is None:
        if (
            record.form.cublas_only or (found and found.multiplies_float32)
        ) and not record.target.is_real_card:
            return Support(
                "unknown", None, "Only cuBLASLt may take it, which needs the real card.", "cudnn"
            )
        return Support("unsupported", None, "cuDNN has no kernel for this graph on this card.")
    ours = {port.name for port, _ in record.form.inputs}
    samples = {t.name: t.allocate(torch.device("meta")) for t in found.inputs if t.name not in ours}
    samples |= {name: sample_of(spec) for name, spec in record.specs.items()}
    cost = cost_of(functools.partial(_runner(record, found, plan), **samples))
    status = "emulated" if widening else "native"
    return Support(status, plan.engine, reason or "cuDNN compiled a kernel for it.", "cudnn", *cost)


def compile(graph: Any) -> Callable[..., dict[str, Tensor]]:
    """Compiles a graph from `pygraph`. The result takes and gives tensors by name."""
    record = _record_of(graph)
    found, plan, _, _ = _planned(graph, record)
    if plan is None:
        raise UnsupportedGraphError(check(graph).reason)
    return _runner(record, found, plan)
