"""Reads a user's graph, and has cuDNN find its kernels."""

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


def read_once(pygraph: Any, record: GraphRecord) -> CudnnGraph:
    """The layouts that the user has left open are cuDNN's, unless it refuses the graph."""
    if record.graph is not None:
        return record.graph
    try:
        with plans.unless_refused() as refusals:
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
    record.refusals += filter(None, [*map(plans.reason_of, refusals), hazards.crash_in(graph)])
    record.is_planned = bool(record.refusals)
    return graph


def kernels(pygraph: Any, record: GraphRecord) -> Iterator[GraphKernel]:
    """Yields the best first. Each is compiled when it is asked for."""
    graph, products, target = read_once(pygraph, record), record.products, record.target
    multiplied, cublas = hazards.multiplied_types(graph), None
    if products.cublas_only:
        cublas = True
    elif any(node.attributes.get("mode") == "gelu" for node in graph.nodes):
        cublas = False  # cuBLASLt would compute the tanh form.
    text = json.dumps(compat.description_of(pygraph))
    request = plans.PlanRequest(
        build=functools.partial(_planned_once, pygraph),
        text=text,
        family=text,
        product=products.product,
        cublas=cublas,
        full_float32="float32" in multiplied,
        features=hazards.features_of(graph),
    )
    upcast, reason = products.upcast, products.reason
    multiplies_fp8 = not multiplied.isdisjoint(_FP8)
    if multiplies_fp8 and not upcast and has_fp8_kernels_that_upcast(target.nvidia_gpu):
        for plan in plans.plans(request._replace(own_architecture=True), target):
            yield GraphKernel(plan, upcast, reason)
        upcast, reason = Upcast.IN_REGISTERS, "No kernel for it is known to multiply in FP8."
    for plan in plans.plans(request, target, record.refusals):
        yield GraphKernel(plan, upcast, reason)


def _planned_once(pygraph: Any) -> Any:
    return pygraph if compat.has_plans(pygraph) else library.planned(pygraph)


def best_kernel(pygraph: Any, record: GraphRecord) -> GraphKernel | None:
    read_once(pygraph, record)
    needs_real_gpu = not (compat.is_for_backend(pygraph) or record.target.is_real_gpu)
    if not record.is_planned and not needs_real_gpu:
        library.require_compiler()
        try:
            record.kernel = next(kernels(pygraph, record), None)
        except (ValueError, RuntimeError) as error:
            raise ArgumentError(f"The graph is not valid: {error}") from error
        record.is_planned = True
    return record.kernel


def without_kernel(pygraph: Any, record: GraphRecord) -> Support:
    """Says why there is no kernel."""
    if not record.target.is_real_gpu:
        if not compat.is_for_backend(pygraph):
            reason = "Only the frontend's own engines may take it, which need the real GPU."
            return Support("unknown", None, reason, "cudnn")
        multiplies_float32 = "float32" in hazards.multiplied_types(read_once(pygraph, record))
        if record.products.cublas_only or multiplies_float32:
            return Support(
                "unknown", None, "Only cuBLASLt may take it, which needs the real GPU.", "cudnn"
            )
    reasons = list(dict.fromkeys(record.refusals))[:3]
    return Support(
        "unsupported", None, " ".join(["cuDNN has no kernel for this graph on this GPU.", *reasons])
    )
