"""What is read from cuDNN's undocumented text: names of plans and kernels, refusals, and JSON."""

import json
import re
from typing import Any, NamedTuple

_KERNEL_NAME = re.compile(rb"cudnn_generated\w*?_sm(\d+)_\w*?(\d+)x(\d+)x\d+")
_BACKEND_PLAN = re.compile(r"eng(\d+)")
_REFUSALS = "NOT_SUPPORTED", "COMPILATION_FAILED", "No valid engine", "No suitable implementation"
OPAQUE_PLAN = "backend_heuristics"  # Stands for plans whose engines and knobs are not told.


class KernelName(NamedTuple):
    """What a kernel was written for. Engine numbers would not do: they move between versions."""

    architecture: int  # 90 for Hopper.
    tile: tuple[int, int]


def kernel_name_in(serialized_plan: bytes) -> KernelName | None:
    match = _KERNEL_NAME.search(serialized_plan)
    if match is None:
        return None
    architecture, height, width = map(int, match.groups())
    return KernelName(architecture, (height, width))


def engine_of(plan_name: str) -> int | None:
    """Returns None for a plan of the frontend's own, as opposed to one of the backend's."""
    match = _BACKEND_PLAN.match(plan_name)
    return int(match[1]) if match else None


def is_refusal(error: RuntimeError) -> bool:
    return any(word in str(error) for word in _REFUSALS)


def is_compile_failure(error: Exception) -> bool:
    return "COMPILATION" in str(error)


def is_for_backend(graph: Any) -> bool:
    """Returns False for a graph that only the frontend's own Python engines can run."""
    return bool(graph._backend_lowerable())


def has_plans(graph: Any) -> bool:
    return bool(graph._planning_done)


def hand_to_backend(graph: Any) -> None:
    """Until something needs it, the frontend does not hand attention to cuDNN."""
    if is_for_backend(graph):
        graph.key()


def description_of(graph: Any) -> object:
    """Returns all that the plans of a built graph depend on, in JSON's types."""
    if not is_for_backend(graph):
        return [repr(graph.inspect())]
    content = json.loads(repr(graph))
    return [content["tensors"], content["nodes"], content["context"]]


def infer_dims(graph: Any, tensor: Any) -> list[int]:
    """Returns a result's dims while nodes may still be added, or [] if they are not known."""
    unset = [
        each for node in graph.nodes for each in node.outputs.values() if each.data_type is None
    ]
    for node in graph.nodes:
        node.infer_properties(graph.context)
    for each in unset:  # Whether it is an output, and so its default type, is still open.
        each.data_type = None
    return list(tensor.dim)
