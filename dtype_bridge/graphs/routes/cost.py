"""What a call costs, counted by running it on meta tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from dtype_bridge._compat import torch as compat
from dtype_bridge.tensors import two_way
from dtype_bridge.tensors.kernels.job import Buffers, Job


class Cost(NamedTuple):
    launches: int
    staged_bytes: int  # What is written besides the results.


def _storages(tree: object) -> dict[int, UntypedStorage]:
    """Returns the memory of every tensor in a pytree, by its id."""
    tensors = [leaf for leaf in compat.tree_leaves(tree) if isinstance(leaf, Tensor)]
    storages = [tensor.untyped_storage() for tensor in tensors]
    return {id(storage): storage for storage in storages}


def _amax_launches(operator: object, arguments: Sequence[Any]) -> int:
    """Returns the extra launches in which a quantizing operator finds its input's largest values.

    That is 0 for any other operator.
    """
    if operator is two_way.OPERATOR:  # It quantizes a matrix along its rows and its columns.
        _x, _seeds, schemes, swizzled, hadamard_size, _wants_columns = arguments
        # `measured` is "row" or "tensor" if a scale needs a first pass over that much, or else "".
        needs_maxima = bool(two_way.job_of(schemes, swizzled, hadamard_size).measured)
        # One launch clears a buffer, and another reduces the maxima into it.
        return 2 if needs_maxima else 0
    if operator is torch.ops.dtype_bridge.quantize.default:
        # Its tensors come first, one for each field of `Buffers`. Its options follow, as a `Job`.
        job = Job(*arguments[len(Buffers._fields) :])
        return 1 if job.is_measured_first else 0
    return 0


class _CostMeter(compat.TorchDispatchMode):
    """Counts the kernels that torch's operators would launch, and the memory that they allocate."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = 0
        self.allocated: dict[int, UntypedStorage] = {}

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        """Runs one operator, records its launches and new memory, and returns its result."""
        # torch may not run its scaled products on meta tensors. Any other operator gives None.
        result: object = compat.scaled_product_on_meta(func, args)
        if result is None:
            result = func(*args, **(kwargs or {}))
        # Memory is new if a result has it and no argument does. The keys are the storages' ids.
        argument_storages = _storages((args, kwargs))
        new_storages = {
            key: storage
            for key, storage in _storages(result).items()
            if key not in argument_storages
        }
        self.allocated |= new_storages
        # A view launches nothing, and nor does `empty`, which leaves its memory unwritten.
        fills_new_memory = bool(new_storages) and "empty" not in func.__name__
        if fills_new_memory or compat.writes_to_an_argument(func):
            self.launches += 1
        self.launches += _amax_launches(func, args)
        return result


def count_launch() -> None:
    """Stands in for the launch of a route's own kernel, which no dispatch mode would see."""
    if isinstance(meter := compat.current_dispatch_mode(), _CostMeter):
        meter.launches += 1


def cost_of(call: Callable[[], object]) -> Cost:
    """Returns what `call`, which runs on meta tensors and returns its results, would cost."""
    with torch.no_grad(), _CostMeter() as meter:
        result_storages = _storages(call())
    temporaries = [
        storage for key, storage in meter.allocated.items() if key not in result_storages
    ]
    return Cost(meter.launches, sum(storage.nbytes() for storage in temporaries))
