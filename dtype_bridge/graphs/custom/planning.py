"""Reads a user's graph, and has cuDNN find its kernels.

The frontend is cuDNN's Python package. It hands most graphs to the backend, cuDNN's C library,
which can compile for a GPU that is only described. The frontend's own engines need the real GPU.
A plan is one compiled kernel. `record` holds what we know of the graph: its `target` GPU, the
`products` that our helpers have added, and the results of reading and planning it.
"""

import functools
import json
from collections.abc import Iterator
from typing import Any

from dtype_bridge._compat import cudnn as compat
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.custom import hazards
from dtype_bridge.graphs.custom.record import GraphKernel, GraphRecord
from dtype_bridge.graphs.custom.reference.graph import CudnnGraph, read_graph
from dtype_bridge.graphs.routes.cudnn import library, plans
from dtype_bridge.graphs.routes.cudnn.known_faults import has_fp8_kernels_that_upcast
from dtype_bridge.graphs.runtime.route import Upcast
from dtype_bridge.graphs.support import Support

_FP8 = "float8_e4m3fn", "float8_e5m2"
_MOST_REASONS = 3  # Of cuDNN's, in one message.


def read_once(pygraph: Any, record: GraphRecord) -> CudnnGraph:
    """Returns the graph as plain records. The first call builds it, and raises if it is invalid.

    That call stores the result in `record.graph`. If cuDNN refuses the graph or would crash on it,
    the reasons go into `record.refusals`. Otherwise cuDNN fills in the layouts that are not set.
    """
    if record.graph is not None:
        return record.graph
    try:
        # An error by which cuDNN only declines the graph ends this block, and is put in the list.
        with plans.unless_refused() as cudnn_errors:
            pygraph.validate()
            if reason := hazards.too_many_branches(pygraph):
                record.refusals.append(reason)
            else:
                pygraph.build_operation_graph()
                compat.hand_to_backend(pygraph)
    except (ValueError, RuntimeError) as error:
        raise ArgumentError(f"The graph is not valid: {error}") from error
    graph = read_graph(pygraph)
    hazards.check_tensors(graph)
    record.graph = graph
    record.refusals += map(plans.reason_of, cudnn_errors)
    if crash := hazards.crash_in(graph):
        record.refusals.append(crash)
    # A refused graph counts as planned, with no kernel, so that `best_kernel` does not try it.
    record.is_planned = bool(record.refusals)
    return graph


def _cublas_rule(graph: CudnnGraph, record: GraphRecord) -> bool | None:
    """Returns True if cuBLASLt is required, False if it is forbidden, and None if optional."""
    if record.products.cublas_only:
        return True
    if any(node.attributes.get("mode") == "gelu" for node in graph.nodes):
        return False  # cuBLASLt would compute the tanh form.
    return None


def _plan_request(pygraph: Any, graph: CudnnGraph, record: GraphRecord) -> plans.PlanRequest:
    """Returns what `plans.plans` needs to find, filter and cache this graph's plans."""
    graph_json = json.dumps(compat.description_of(pygraph))
    return plans.PlanRequest(
        build=functools.partial(_planned_once, pygraph),
        text=graph_json,  # All that cuDNN is told of the graph.
        family=graph_json,  # Graphs whose plans have the same tiles. Here that is this one alone.
        product=record.products.product,  # (batch, M, N) of the last `cudnn_matmul`, or None.
        cublas=_cublas_rule(graph, record),
        full_float32="float32" in hazards.multiplied_types(graph),
        features=hazards.features_of(graph),
    )


def kernels(pygraph: Any, record: GraphRecord) -> Iterator[GraphKernel]:
    """Yields the graph's kernels, the best first. Each is compiled when it is asked for."""
    graph = read_once(pygraph, record)
    target = record.target
    request = _plan_request(pygraph, graph, record)
    # Whether our helpers' products dequantize their operands before multiplying, and why.
    upcast = record.products.upcast
    reason = record.products.reason
    multiplies_fp8 = any(name in _FP8 for name in hazards.multiplied_types(graph))
    if multiplies_fp8 and upcast == Upcast.NONE and has_fp8_kernels_that_upcast(target.nvidia_gpu):
        # Here some of cuDNN's FP8 kernels upcast their operands. Those written for this GPU's own
        # architecture come first and count as native. The loop at the end then goes through all
        # plans, and reports each as upcasting, since it does not tell the two kinds apart.
        native_request = request._replace(own_architecture=True)
        for plan in plans.plans(native_request, target):
            yield GraphKernel(plan, upcast, reason)
        upcast = Upcast.IN_REGISTERS
        reason = "No kernel for it is known to multiply in FP8."
    # cuDNN's reasons for refusing plans are added to the record's.
    for plan in plans.plans(request, target, record.refusals):
        yield GraphKernel(plan, upcast, reason)


def _planned_once(pygraph: Any) -> Any:
    """Returns the graph with its list of plans, which the frontend makes only once."""
    return pygraph if compat.has_plans(pygraph) else library.planned(pygraph)


def best_kernel(pygraph: Any, record: GraphRecord) -> GraphKernel | None:
    """Returns the graph's best kernel, or None if cuDNN has none.

    The first call compiles it, and keeps it in `record.kernel` for later ones. It is None too if
    only the frontend's own engines may take the graph, since they need a GPU that is present.
    """
    read_once(pygraph, record)  # It marks a graph that is refused as planned.
    can_be_planned = compat.is_for_backend(pygraph) or record.target.is_real_gpu
    if can_be_planned and not record.is_planned:
        library.require_compiler()
        try:
            record.kernel = next(kernels(pygraph, record), None)
        except (ValueError, RuntimeError) as error:
            raise ArgumentError(f"The graph is not valid: {error}") from error
        record.is_planned = True
    return record.kernel


def without_kernel(pygraph: Any, record: GraphRecord) -> Support:
    """Returns what `check` says of a graph that has no kernel, with the reason.

    The status is "unknown" if the GPU is absent and an engine that needs it may take the graph.
    Otherwise it is "unsupported".
    """
    if not record.target.is_real_gpu:
        if not compat.is_for_backend(pygraph):
            reason = "Only the frontend's own engines may take it, which need the real GPU."
            return Support("unknown", engine=None, reason=reason, route="cudnn")
        multiplies_float32 = "float32" in hazards.multiplied_types(read_once(pygraph, record))
        if record.products.cublas_only or multiplies_float32:
            reason = "Only cuBLASLt may take it, which needs the real GPU."
            return Support("unknown", engine=None, reason=reason, route="cudnn")
    distinct_refusals = list(dict.fromkeys(record.refusals))[:_MOST_REASONS]
    reason = " ".join(["cuDNN has no kernel for this graph on this GPU.", *distinct_refusals])
    return Support("unsupported", engine=None, reason=reason)
