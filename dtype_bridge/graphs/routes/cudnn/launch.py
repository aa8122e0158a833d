"""The only code that needs a GPU: the handle, the stream, the workspace and the launch."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import UnsupportedGraphError
from dtype_bridge.graphs.routes.cudnn.plans import Plan, frontend

_local = threading.local()  # A cuDNN handle serves one thread.
_captured: dict[int, Any] = {}  # A CUDA graph replays a plan's kernel long after the cache is done.


def card(device: int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 100 * major + 10 * minor


def handle(device: int) -> Any:
    """This thread's handle for the current device, on torch's current stream."""
    handles: Any = vars(_local)
    if device not in handles:
        refuse_capture()
        cudnn = frontend()
        handles[device] = cudnn.create_handle(), cudnn.set_stream
    found, set_stream = handles[device]
    set_stream(found, torch._C._cuda_getCurrentRawStream(device))
    return found


def refuse_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise UnsupportedGraphError("Run this call once, on this thread, before capturing it.")


def execute(plan: Plan, buffers: list[Tensor], device: torch.device) -> None:
    if device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return execute(plan, buffers, device)
    if torch.cuda.is_current_stream_capturing():
        _captured[id(plan.graph)] = plan.graph
    workspace = torch.empty(plan.workspace or 1, dtype=torch.uint8, device=device)
    bound = dict(enumerate(buffers, 1))
    plan.graph.execute_plan_at_index(bound, workspace, plan.number, handle(device.index))
    return None


def milliseconds(run: Callable[[], object], repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / repeats
