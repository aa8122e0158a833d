"""A user's own cudnn.pygraph, with the products, the cache and the guards of our operators."""

import functools
import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge._compat.cudnn import graph_as_json
from dtype_bridge.dtypes.errors import ArgumentError, UnsupportedGraphError
from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.gpus import Target
from dtype_bridge.graphs.graph import Graph
from dtype_bridge.graphs.ops.matmul import MATMUL
from dtype_bridge.graphs.ops.operands import Operand, check_factors
from dtype_bridge.graphs.routes.cost import cost_of
from dtype_bridge.graphs.routes.cudnn import graph_json, launch, library, plans
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.routes.cudnn.graph_json import Declared
from dtype_bridge.graphs.routes.cudnn.known_faults import has_fp8_kernels_that_upcast
from dtype_bridge.graphs.routes.cudnn.lowering.matmul import sides
from dtype_bridge.graphs.routes.cudnn.lowering.methods import multiplications
from dtype_bridge.graphs.routes.cudnn.lowering.products import Products
from dtype_bridge.graphs.routes.cudnn.plans import ExecutionPlan
from dtype_bridge.graphs.routes.cudnn.staging import staged_at
from dtype_bridge.graphs.runtime.problem import OperandSpec, spec_of, summary
from dtype_bridge.graphs.runtime.route import Upcast
from dtype_bridge.graphs.runtime.torch_operators import wants_gradient
from dtype_bridge.graphs.support import Support
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import check_tensor


class _Compiled(NamedTuple):
    plan: ExecutionPlan
    upcast: Upcast
    reason: str


@dataclass
class _Record:
    """What we know of a graph beyond what cuDNN does."""

    target: Target
    specs: dict[str, OperandSpec] = field(default_factory=dict)  # The products' operands, by name.
    products: Description = field(default_factory=lambda: Description("", Upcast.NONE, ""))
    values: dict[str, Any] = field(default_factory=dict)  # cuDNN's tensors, by the products' names.
    is_planned: bool = False  # cuDNN plans a graph only once. That sets the next two.
    declared: Declared | None = None
    compiled: _Compiled | None = None


_records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()


def pygraph(gpu: object = None, **options: Any) -> Any:
    """A `cudnn.pygraph` that computes in float32, for a described GPU or for the one at hand."""
    target = gpus.target_for(gpu, MATMUL.tf32_switch)
    graph = library.blank_graph(target, **options)
    _records[graph] = _Record(target)
    return graph


def _record_of(graph: object, gpu: object = None) -> _Record:
    try:
        record = _records[graph]
    except (KeyError, TypeError):
        raise ArgumentError(
            "This is not a graph from dtype_bridge.pygraph, which knows its GPU."
        ) from None
    own_gpu = record.target.nvidia_gpu
    if gpu is not None and gpus.find_gpu(gpu).key != own_gpu.key:
        raise ArgumentError(
            f"This graph was made for {own_gpu.name}. For another GPU, start from pygraph(gpu)."
        )
    return record


def _check_operands(record: _Record, a: Operand, b: Operand, names: Sequence[str]) -> None:
    are_names = isinstance(names, tuple | list) and all(isinstance(n, str) and n for n in names)
    if not are_names or len(names) != 2 or names[0] == names[1]:
        raise ArgumentError(f"names are two different strings, not {names!r}.")
    if record.specs.keys() >= set(names):
        raise ArgumentError(
            f"{names[0]} and {names[1]} are multiplied already. Pass names= for new ones."
        )
    for name, x in zip(names, (a, b), strict=True):
        if not isinstance(x, QuantizedTensor):
            check_tensor(x, name)
        if name in record.specs and record.specs[name] != spec_of(x):
            raise ArgumentError(f"The graph has another operand named {name}. Pass names=.")
    check_factors([a, b])
    if 0 in (*MATMUL.shape(a.shape, b.shape), *a.shape):
        raise ArgumentError("An axis is empty, and cuDNN takes no empty tensor.")


def cudnn_matmul(graph: Any, a: Operand, b: Operand, names: Sequence[str] = ("a", "b")) -> Any:
    """Adds a @ b with its operands and their scales, and gives the float32 result [batch, M, N].

    The operands may be meta tensors. `names` are theirs when the graph runs, and an operand that
    two products share has the same name in both.
    """
    record = _record_of(graph)
    if record.is_planned:
        raise ArgumentError("This graph has been checked or compiled, so it takes no more nodes.")
    _check_operands(record, a, b, names)
    specs = record.specs | {names[0]: spec_of(a), names[1]: spec_of(b)}
    staged_a, staged_b = (
        staged_at(list(specs).index(name), specs[name].sample()) for name in names
    )
    left, right, shape = sides(MATMUL, staged_a, staged_b, names)
    multiplication = next(multiplications(left, [right], record.target.nvidia_gpu))
    description, method_name = record.products, multiplication.method.name
    shares_an_operand = not record.specs.keys().isdisjoint(names)
    if shares_an_operand and description.name != method_name:
        raise ArgumentError("Products that share an operand need weights of one scheme.")

    record.specs = specs
    if multiplication.upcast >= description.upcast:
        description.upcast, description.reason = multiplication.upcast, multiplication.reason
    description.name, description.cublas_only = method_name, multiplication.cublas_only
    value = Products(description, shape).multiply(multiplication.method, left, right)
    library.add_to(graph, description, record.values, numbered=False)
    return record.values[value]


def _plans(graph: Any, text: str, declared: Declared, record: _Record) -> Iterator[_Compiled]:
    products, target = record.products, record.target
    cublas = None
    if products.cublas_only:
        cublas = True
    elif declared.has_gelu:  # cuBLASLt would compute the tanh form.
        cublas = False
    request = plans.PlanRequest(
        build=functools.cache(lambda: library.planned(graph)),
        text=text,
        family=text,
        product=products.product,
        cublas=cublas,
        full_float32=declared.multiplies_float32,
        features=declared.features,
    )
    upcast, reason = products.upcast, products.reason
    if declared.multiplies_fp8 and not upcast and has_fp8_kernels_that_upcast(target.nvidia_gpu):
        for plan in plans.plans(request._replace(own_architecture=True), target):
            yield _Compiled(plan, upcast, reason)
        upcast, reason = Upcast.IN_REGISTERS, "No kernel for it is known to multiply in FP8."
    for plan in plans.plans(request, target):
        yield _Compiled(plan, upcast, reason)


def _plan_once(graph: Any, record: _Record) -> None:
    if record.is_planned:
        return
    library.require_compiler()
    try:
        with plans.unless_refused():
            graph.validate()
            graph.build_operation_graph()
            content = graph_as_json(graph)
            record.declared = graph_json.read(content)
            text = json.dumps([content["tensors"], content["nodes"], content["context"]])
            record.compiled = next(_plans(graph, text, record.declared, record), None)
    except (ValueError, RuntimeError) as error:
        raise ArgumentError(f"The graph is not valid: {error}") from error
    record.is_planned = True


class _CompiledGraph:
    def __init__(self, record: _Record, declared: Declared, plan: ExecutionPlan) -> None:
        self._specs, self._target, self._declared = record.specs, record.target, declared
        self._sources = {port.name: source for port, source in record.products.inputs}
        self._users_inputs = [each for each in declared.inputs if each.name not in self._sources]
        self._plan = plan
        self._loaded_plans: dict[torch.device, ExecutionPlan] = {}

    def samples(self) -> dict[str, Operand]:
        meta = torch.device("meta")
        samples: dict[str, Operand] = {name: spec.sample() for name, spec in self._specs.items()}
        return samples | {each.name: each.allocate(meta) for each in self._users_inputs}

    def _plan_on(self, device: torch.device) -> ExecutionPlan:
        if device.type == "meta" or device == self._target.device:
            return self._plan
        if device not in self._loaded_plans:
            target = gpus.target_on(device, MATMUL.tf32_switch)
            graph = None if target.gpu is None else plans.loaded(self._plan.blob, target)
            if graph is None:
                raise UnsupportedGraphError(
                    f"This graph was compiled for {self._target.nvidia_gpu.name}, and does not "
                    f"load on {device}."
                )
            self._loaded_plans[device] = self._plan._replace(execute=graph.execute)
        return self._loaded_plans[device]

    def _check(self, tensors: dict[str, Operand]) -> None:
        wanted = [*self._specs, *[each.name for each in self._users_inputs]]
        if tensors.keys() != set(wanted):
            raise ArgumentError(
                f"The graph takes {', '.join(wanted)}, but got {', '.join(tensors) or 'nothing'}."
            )
        for name, x in tensors.items():
            if not isinstance(x, QuantizedTensor):
                check_tensor(x, name)
            if wants_gradient(x):
                raise ArgumentError(
                    f"{name} requires a gradient, and this graph has none. "
                    "Call it under torch.no_grad()."
                )
        for name, spec in self._specs.items():
            if spec_of(tensors[name]) != spec:
                raise ArgumentError(
                    f"The graph was built for {summary(spec.sample())} as {name}. It got "
                    f"{summary(tensors[name])}, or the same with other strides or alignment."
                )

    def __call__(self, /, **tensors: Operand) -> dict[str, Tensor]:
        """Takes the operands and other inputs by name, and gives the graph's outputs by name."""
        self._check(tensors)
        on_host = {each.name for each in self._users_inputs if each.by_value}
        device, *others = {x.device for name, x in tensors.items() if name not in on_host}
        if others:
            raise ArgumentError(f"The tensors are on both {device} and {others[0]}.")
        operands = [tensors[name] for name in self._specs]
        bound = {}
        for each in self._declared.inputs:
            source = self._sources.get(each.name)
            bound[each.uid] = (
                source.buffer(operands) if source else each.checked(tensors[each.name])
            )
        results = {}
        for each in self._declared.outputs:
            results[each.name] = bound[each.uid] = each.allocate(device)
        launch.execute(self._plan_on(device), bound, launch.workspace_for(self._plan, device), {})
        return results


def check(graph: Any, gpu: object = None) -> Support:
    """Compiles a graph for a GPU, present or not, and says how it would run there.

    It takes a `Graph`, or a graph from `pygraph`, which knows its GPU already.
    """
    if isinstance(graph, Graph):
        return graph.check(gpu)
    record = _record_of(graph, gpu)
    _plan_once(graph, record)
    if record.declared is None or record.compiled is None:
        multiplies_float32 = record.declared is not None and record.declared.multiplies_float32
        if (record.products.cublas_only or multiplies_float32) and not record.target.is_real_gpu:
            reason = "Only cuBLASLt may take it, which needs the real GPU."
            return Support("unknown", None, reason, "cudnn")
        return Support("unsupported", None, "cuDNN has no kernel for this graph on this GPU.")
    plan, upcast, reason = record.compiled
    run = _CompiledGraph(record, record.declared, plan)
    cost = cost_of(functools.partial(run, **run.samples()))
    status = "emulated" if upcast else "native"
    return Support(status, plan.engine, reason or "cuDNN compiled a kernel for it.", "cudnn", *cost)


def compile(graph: Any, gpu: object = None) -> Callable[..., Any]:
    """Compiles a graph, and returns what runs it.

    A `Graph` is compiled for `gpu`, or else for the GPU at hand if there is one, and is called as
    before. A graph from `pygraph` gives a function that takes and gives tensors by name.
    """
    if isinstance(graph, Graph):
        if gpu is not None or gpus.is_gpu_present():
            graph.precompile(gpu)
        return graph
    record = _record_of(graph, gpu)
    _plan_once(graph, record)
    if record.declared is None or record.compiled is None:
        raise UnsupportedGraphError(check(graph).reason)
    return _CompiledGraph(record, record.declared, record.compiled.plan)
