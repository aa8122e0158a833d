"""What is read from cuDNN's undocumented text: names of plans and kernels, refusals, and JSON."""

import json
import re
from typing import Any, NamedTuple

# It matches a name such as cudnn_generated_..._sm90_..._128x64x32: architecture, then tile.
_KERNEL_NAME = re.compile(rb"cudnn_generated\w*?_sm(\d+)_\w*?(\d+)x(\d+)x\d+")
_BACKEND_PLAN = re.compile(r"eng(\d+)")  # A backend plan's name starts like "eng7".
_REFUSALS = "NOT_SUPPORTED", "COMPILATION_FAILED", "No valid engine", "No suitable implementation"
OPAQUE_PLAN = "backend_heuristics"  # Stands for plans whose engines and knobs are not told.


class KernelName(NamedTuple):
    """What a kernel was written for. Engine numbers would not do: they move between versions."""

    architecture: int  # 90 for Hopper.
    tile: tuple[int, int]


def kernel_name_in(serialized_plan: bytes) -> KernelName | None:
    """Returns the architecture and tile in the name of a plan's generated kernel, if it has one."""
    match = _KERNEL_NAME.search(serialized_plan)
    if match is None:
        return None
    architecture, height, width = map(int, match.groups())
    return KernelName(architecture, (height, width))


def engine_of(plan_name: str) -> int | None:
    """Returns the number of a backend plan's engine, or None for a plan of the frontend's own."""
    match = _BACKEND_PLAN.match(plan_name)
    return int(match[1]) if match else None


def is_refusal(error: RuntimeError) -> bool:
    """Returns whether the error's text says that cuDNN has no kernel, or could not compile one."""
    return any(word in str(error) for word in _REFUSALS)


def is_compile_failure(error: Exception) -> bool:
    return "COMPILATION" in str(error)


def is_for_backend(graph: Any) -> bool:
    """Returns False for a graph that only the frontend's own Python engines can run."""
    return bool(graph._backend_lowerable())


def has_plans(graph: Any) -> bool:
    """Returns whether the frontend has already made the graph's list of execution plans."""
    return bool(graph._planning_done)


def hand_to_backend(graph: Any) -> None:
    """Has the frontend hand the graph to cuDNN's backend now, if it can.

    Until something needs it, the frontend does not do so for attention.
    """
    if is_for_backend(graph):
        graph.key()  # A key needs the backend's graph.


def description_of(graph: Any) -> object:
    """Returns all that the plans of a built graph depend on, in JSON's types."""
    if not is_for_backend(graph):
        return [repr(graph.inspect())]
    content = json.loads(repr(graph))
    return [content["tensors"], content["nodes"], content["context"]]


def infer_dims(graph: Any, tensor: Any) -> list[int]:
    """Returns a result's dims while nodes may still be added, or [] if they are not known.

    It has every node infer the properties of its results, but leaves their data types open.
    """
    untyped_results = [
        each for node in graph.nodes for each in node.outputs.values() if each.data_type is None
    ]
    for node in graph.nodes:
        node.infer_properties(graph.context)
    # Inference also gave them a default type. That is undone, because the right default depends
    # on whether they later become outputs.
    for each in untyped_results:
        each.data_type = None
    return list(tensor.dim)
