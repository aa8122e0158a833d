"""What we know of a user's graph beyond what cuDNN does."""

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.custom.reference.graph import CudnnGraph
from dtype_bridge.graphs.gpus import Target
from dtype_bridge.graphs.ops.matmul import MATMUL
from dtype_bridge.graphs.routes.cudnn import library
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.routes.cudnn.plans import ExecutionPlan
from dtype_bridge.graphs.runtime.problem import OperandSpec
from dtype_bridge.graphs.runtime.route import Upcast
from dtype_bridge.tensors.spec import QuantizedSpec


class QuantizedOutput(NamedTuple):
    """An output that `cudnn_output` has declared with a scheme."""

    spec: QuantizedSpec
    scale: Tensor | float | None  # For the whole tensor.


class GraphKernel(NamedTuple):
    """A compiled plan, with where it upcasts and what `check` says of it."""

    plan: ExecutionPlan
    upcast: Upcast
    reason: str


@dataclass
class GraphRecord:
    """One graph's GPU, what our helpers have added to it, and its kernel once it has one."""

    target: Target
    specs: dict[str, OperandSpec] = field(default_factory=dict)  # The products' operands, by name.
    methods: dict[str, str] = field(default_factory=dict)  # How each of those is multiplied.
    products: Description = field(default_factory=lambda: Description("", Upcast.NONE, ""))
    values: dict[str, Any] = field(default_factory=dict)  # cuDNN's tensors, by the products' names.
    quantized_outputs: dict[str, QuantizedOutput] = field(default_factory=dict)

    # The graph is read and planned only once, and takes no nodes after that.
    graph: CudnnGraph | None = None
    refusals: list[str] = field(default_factory=list)  # cuDNN's reasons.
    is_planned: bool = False
    kernel: GraphKernel | None = None


_records: weakref.WeakKeyDictionary[Any, GraphRecord] = weakref.WeakKeyDictionary()


def pygraph(gpu: object = None, **options: Any) -> Any:
    """Returns a `cudnn.pygraph` that computes in float32, for a described GPU or this one."""
    target = gpus.target_for(gpu, MATMUL.tf32_switch)
    graph = library.blank_graph(target, **options)
    _records[graph] = GraphRecord(target)
    return graph


def record_of(graph: object, gpu: object = None) -> GraphRecord:
    """Returns the record of a graph from `pygraph`.

    Raises for any other graph, and for a `gpu` that is not the one that it was made for.
    """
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


def open_record_of(graph: object) -> GraphRecord:
    """Returns the record of a graph that still takes nodes, and raises for any other."""
    record = record_of(graph)
    has_been_read = record.graph is not None
    if has_been_read:
        raise ArgumentError("This graph has been checked or compiled, so it takes no more nodes.")
    return record
