"""How the buffers that cuDNN reads come from a call's operands.

Lowering works on meta tensors and records its steps. cuDNN takes only an address, so a call
replays those that copy, and skips the views after them.
"""

import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.graphs.problem import Operands

Fetch = Callable[[Operands], Any]
ALIGNMENT = 16  # In bytes. cuDNN assumes it of every buffer, and does not look.

_remembered: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Staged:
    sample: Any  # The value, as a meta tensor with the same strides and alignment.
    value: Fetch
    buffer: Fetch  # Something that starts at the value's address, for less work.
    copied: bool = False

    def field(self, name: str) -> "Staged":
        get, value = operator.attrgetter(name), self.value

        def fetch(operands: Operands) -> Any:
            return get(value(operands))

        return Staged(get(self.sample), fetch, fetch, self.copied)

    def then(self, step: Callable[..., Tensor], *others: "Staged") -> "Staged":
        old, new = self.sample, step(self.sample, *[other.sample for other in others])
        if new is old:
            return self
        inputs = [staged.value for staged in (self, *others)]

        def fetch(operands: Operands) -> Any:
            return step(*[get(operands) for get in inputs])

        if isinstance(old, Tensor) and old.untyped_storage() is new.untyped_storage():
            return Staged(new, fetch, self.buffer, self.copied)
        return Staged(new, fetch, fetch, True)

    def once(self, step: Callable[[Tensor], Tensor], purpose: object) -> "Staged":
        """`then`, with the result kept for as long as the tensor lives unchanged."""
        staged = self.then(step)
        if staged.buffer is self.buffer:
            return staged

        def fetch(operands: Operands) -> Any:
            source = self.value(operands)
            # Changes to an inference tensor, or between replays of a capture, cannot be seen.
            if source.is_inference() or (
                source.is_cuda and torch.cuda.is_current_stream_capturing()
            ):
                return step(source)
            stream = torch.cuda.current_stream(source.device) if source.is_cuda else None
            key = purpose, source.storage_offset(), source.shape, source.stride(), stream
            results = _remembered.setdefault(source.untyped_storage(), {})
            version, result = results.get(key, (None, None))
            if version != source._version:
                results[key] = version, result = source._version, step(source)
            return result

        return Staged(staged.sample, fetch, fetch, True)

    def aligned(self) -> "Staged":
        offset = self.sample.storage_offset() * self.sample.dtype.itemsize
        return self.then(torch.clone) if offset % ALIGNMENT else self


def staged_operands(samples: Operands) -> list[Staged]:
    getters = map(operator.itemgetter, range(len(samples)))
    return [Staged(sample, get, get) for sample, get in zip(samples, getters, strict=True)]


def constant_one() -> Staged:
    ones: dict[torch.device, Tensor] = {}

    def fetch(operands: Operands) -> Tensor:
        device = operands.a.device
        if device not in ones:
            ones[device] = torch.tensor(1.0, dtype=torch.float32, device=device)
        return ones[device]

    return Staged(torch.empty((), dtype=torch.float32, device="meta"), fetch, fetch)
