"""The launch of a plan: the only cuDNN code that needs a card."""

from typing import Any

import torch
from torch import Tensor

from dtype_bridge.graphs.routes.cost import count_launch
from dtype_bridge.graphs.routes.cudnn.handles import handle_on
from dtype_bridge.graphs.routes.cudnn.plans import Plan

_captured: dict[
    int, Plan
] = {}  # A CUDA graph replays a plan's kernel long after the cache is done.


def workspace_for(plan: Plan, device: torch.device) -> Tensor:
    return torch.empty(size=(plan.workspace,), dtype=torch.uint8, device=device)


def execute(
    plan: Plan, bound: dict[int, Tensor], workspace: Tensor, overrides: dict[str, Any]
) -> None:
    """`bound` has the buffers by their uids."""
    device = workspace.get_device()
    if device < 0:
        return count_launch()
    if device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return execute(plan, bound, workspace, overrides)
    if torch._C._cuda_isCurrentStreamCapturing():
        _captured[id(plan)] = plan
    return plan.execute(bound, workspace, handle=handle_on(device), **overrides)
