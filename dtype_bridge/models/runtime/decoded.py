"""What reading a quantized weight gives: a decoded copy, on which a write is an error."""

from typing import Any

import torch
from torch import Tensor

from dtype_bridge._compat.torch import (
    get_base_of_view,
    is_called_by_fused_layer,
    is_marked_as_parameter,
    subclasses_disabled,
    tree_leaves,
    tree_map_only,
    version_of,
)
from dtype_bridge.dtypes.errors import ArgumentError

_LOST = (
    "The weight is quantized, and this is a decoded copy, so the write would be lost. TracedCall "
    "models.restore first, change the weight, and convert again. For a copy to keep, call clone()."
)


def _versioned(tensor: Tensor) -> Tensor:
    """Returns the same memory as a tensor that counts its changes, as inference tensors do not."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(*place)


class DecodedWeight(torch.nn.Parameter):
    """Its views are guarded too. Everything else that is made from it is an ordinary tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with subclasses_disabled():
            # One that was wrapped in a Parameter is somebody's own weight by now.
            copies = [x for x in tree_leaves((args, kwargs)) if type(x) is cls]
            copies = [x for x in copies if not is_marked_as_parameter(x)]
            if func == Tensor.data.__set__ and any(x is args[0] for x in copies):  # type: ignore[attr-defined]
                raise ArgumentError(_LOST)
            versions = [version_of(x) for x in copies]
            result = func(*args, **kwargs or {})
            if versions != [version_of(x) for x in copies]:
                raise ArgumentError(_LOST)
            memory = [x.untyped_storage() for x in copies]

            def guarded_view(y: Tensor) -> Tensor:
                plain = type(y) is Tensor and y.layout == torch.strided and func != get_base_of_view
                return (
                    _versioned(y).as_subclass(cls)
                    if plain and any(y.untyped_storage() is m for m in memory)
                    else y
                )

            is_container = type(result) in (list, tuple) or isinstance(result, Tensor)
            return tree_map_only(Tensor, guarded_view, result) if is_container else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        copy = self.detach().clone()
        return (
            torch.nn.Parameter(copy, self.requires_grad) if is_marked_as_parameter(self) else copy
        )

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self.clone())


def guarded(values: Tensor) -> Tensor:
    """For the property through which a weight is read."""
    if torch.compiler.is_compiling() or type(values) is not Tensor:
        return values
    if is_called_by_fused_layer(frames_up=2):
        return values
    return _versioned(values).as_subclass(DecodedWeight)
