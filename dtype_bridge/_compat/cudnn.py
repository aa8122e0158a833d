"""What is read from cuDNN's undocumented text: names of plans and kernels, refusals, and JSON."""

import json
import re
from typing import Any, NamedTuple

_KERNEL_NAME = re.compile(rb"cudnn_generated\w*?_sm(\d+)_\w*?(\d+)x(\d+)x\d+")
_BACKEND_PLAN = re.compile(r"eng(\d+)")
_REFUSALS = "NOT_SUPPORTED", "COMPILATION_FAILED", "No valid engine configs"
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


def graph_as_json(graph: Any) -> dict[str, Any]:
    """Returns the tensors, nodes and context of a graph whose operation graph is built."""
    graph.key()  # Until something needs it, the frontend does not hand attention to cuDNN.
    return json.loads(repr(graph))
