"""What a call costs, counted by running it on meta tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from dtype_bridge.tensors.kernels.job import Job


def _storages(tree: Any) -> dict[int, Any]:
    found = [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
    return {id(storage): storage for storage in found}


class _Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches = 0
        self.allocated: dict[int, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        new = {key: storage for key, storage in _storages(result).items() if key not in given}
        self.allocated |= new
        self.launches += func._schema.is_mutable or (bool(new) and "empty" not in func.__name__)
        if func is torch.ops.dtype_bridge.quantize.default:
            job = Job(*args[6:])
            one_block = (job.block_rows, job.block_columns) == (
                job.rows,
                job.columns,
            ) and job.batch == 1
            # A scale for the whole tensor takes a reduction first, into a buffer of zeros.
            self.launches += 2 * (
                job.find_global or (one_block and job.rule not in ("none", "given"))
            )
        return result


def count_launch() -> None:
    """Stands in for the launch of a route's own kernel, which no dispatch mode would see."""
    if isinstance(meter := _get_current_dispatch_mode(), _Meter):
        meter.launches += 1


def cost_of(call: Callable[[], Any]) -> tuple[int, int]:
    """The kernels that a call launches, and the bytes that it writes besides its results."""
    with torch.no_grad():
        call()  # What is made once for each weight does not count.
        with _Meter() as meter:
            results = _storages(call())
    written = sum(storage.nbytes() for storage in meter.allocated.values())
    return meter.launches, written - sum(
        s.nbytes() for key, s in results.items() if key in meter.allocated
    )
