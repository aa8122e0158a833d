"""The launch of a plan: the only cuDNN code that needs a GPU."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dtype_bridge._compat.torch import current_cuda_device, is_capturing
from dtype_bridge.graphs.routes.cost import count_launch
from dtype_bridge.graphs.routes.cudnn.handles import handle_on
from dtype_bridge.graphs.routes.cudnn.plans import ExecutionPlan

# A CUDA graph replays a plan's kernel long after the cache has let the plan go.
_captured: dict[int, ExecutionPlan] = {}


def workspace_for(plan: ExecutionPlan, device: torch.device) -> Tensor:
    """Returns new scratch memory of the size that the plan needs."""
    return torch.empty(size=(plan.workspace,), dtype=torch.uint8, device=device)


def execute(
    plan: ExecutionPlan,
    bound: dict[int, Tensor],
    workspace: Tensor,
    overrides: Mapping[str, object],
) -> None:
    """Launches a plan on the workspace's device. `bound` has the buffers by their uids.

    A plan that is launched during a CUDA graph's capture is kept alive from then on.

    A uid is cuDNN's number for a tensor. `overrides` has the keywords that give this call's shapes,
    and is empty for a plan of fixed size.
    """
    device = workspace.get_device()
    if device < 0:  # Meta tensors, on which `check` counts the launches.
        count_launch()
    elif device != current_cuda_device():
        with torch.cuda.device(device):
            execute(plan, bound, workspace, overrides)
    else:
        if is_capturing():
            _captured[id(plan)] = plan
        plan.execute(bound, workspace, handle=handle_on(device), **overrides)
