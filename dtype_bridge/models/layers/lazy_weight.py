"""What reading a quantized weight gives: a dequantized copy, on which a write is an error."""

from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy
import torch
from torch import Tensor

from dtype_bridge._compat.torch import (
    get_base_of_view,
    is_called_by_fused_layer,
    is_marked_as_parameter,
    subclasses_disabled,
    tree_leaves,
    tree_map_only,
    unwritable_when_compiled,
    version_of,
)
from dtype_bridge.dtypes.errors import ArgumentError

_WRITE_WOULD_BE_LOST = (
    "The weight is quantized, and this is a dequantized copy, so the write would be lost. Call "
    "models.restore first, change the weight, and convert again. For a copy to keep, call clone()."
)


def _versioned(tensor: Tensor) -> Tensor:
    """Returns the same memory as a tensor that counts its changes, as inference tensors do not."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        storage = tensor.untyped_storage()
        return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class DecodedWeight(torch.nn.Parameter):
    """A dequantized copy of a weight, which refuses writes.

    Its views refuse them too. Everything else that is made from it is an ordinary tensor.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        with subclasses_disabled():
            # One that was wrapped in a Parameter is somebody's own weight by now.
            copies = [x for x in tree_leaves((args, kwargs)) if type(x) is cls]
            copies = [x for x in copies if not is_marked_as_parameter(x)]
            if func == Tensor.data.__set__ and any(x is args[0] for x in copies):  # type: ignore[attr-defined]
                raise ArgumentError(_WRITE_WOULD_BE_LOST)
            versions = [version_of(x) for x in copies]
            result = func(*args, **kwargs or {})
            if versions != [version_of(x) for x in copies]:
                raise ArgumentError(_WRITE_WOULD_BE_LOST)
            if isinstance(result, numpy.ndarray) and copies and not result.flags.owndata:
                result.flags.writeable = False
            storages = [x.untyped_storage() for x in copies]

            def guarded_view(y: Tensor) -> Tensor:
                if type(y) is not Tensor or y.layout != torch.strided or func == get_base_of_view:
                    return y
                is_view = any(y.untyped_storage() is storage for storage in storages)
                return _versioned(y).as_subclass(cls) if is_view else y

            is_container = type(result) in (list, tuple) or isinstance(result, Tensor)
            return tree_map_only(Tensor, guarded_view, result) if is_container else result

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        copy = self.detach().clone()
        if is_marked_as_parameter(self):
            return torch.nn.Parameter(copy, self.requires_grad)
        return copy

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self.clone())


def guarded(values: Tensor) -> Tensor:
    """Returns the values as a DecodedWeight. Only a weight's property may call this."""
    if torch.compiler.is_dynamo_compiling():
        return unwritable_when_compiled(values, _WRITE_WOULD_BE_LOST)
    if torch.compiler.is_compiling() or type(values) is not Tensor:
        return values
    if is_called_by_fused_layer(frames_up=2):
        return values
    return _versioned(values).as_subclass(DecodedWeight)
