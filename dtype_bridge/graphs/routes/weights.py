"""Tensors that calls share: constants, and what is made from a weight that has not changed."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_derived: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


@functools.cache
def constant(value: float, device: torch.device) -> Tensor:
    """A float32 that is never freed, because a captured CUDA graph may hold its address."""
    return torch.tensor(value, dtype=torch.float32, device=device)


def kept(source: Tensor, purpose: object, make: Callable[[], Tensor]) -> Tensor:
    """What `make` gives, kept for as long as `source` lives unchanged."""
    # Inference tensors do not count their changes, and a replay must see those after capture.
    if source.is_inference() or (source.is_cuda and torch.cuda.is_current_stream_capturing()):
        return make()
    stream = torch._C._cuda_getCurrentRawStream(source.get_device()) if source.is_cuda else None
    key = purpose, source.storage_offset(), source.shape, source.stride(), stream
    results = _derived.setdefault(source.untyped_storage(), {})
    version, result = results.get(key, (None, None))
    if version != source._version:
        result = make()
        if result.untyped_storage() is not source.untyped_storage():  # A view would keep it alive.
            results[key] = source._version, result
    return result
