"""How the buffers that cuDNN reads come from a call's operands.

Lowering works on meta tensors and records its steps. cuDNN takes only an address, so a call
replays the steps that copy or move that address, and skips the views after them. A step must not
depend on the number of rows, since one lowering serves them all where cuDNN takes shape overrides.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.graphs.ops.operator import Operands
from dtype_bridge.graphs.runtime.problem import ALIGNMENT

Fetch = Callable[[Operands], Any]


def _offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset() * tensor.dtype.itemsize)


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

    def then(self, step: Callable[..., Any], *others: "Staged") -> "Staged":
        old, new = self.sample, step(self.sample, *[other.sample for other in others])
        if new is old:
            return self
        inputs = [staged.value for staged in (self, *others)]

        def fetch(operands: Operands) -> Any:
            return step(*[get(operands) for get in inputs])

        tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
        if tensors and old.untyped_storage() is new.untyped_storage():
            return Staged(
                new, fetch, self.buffer if _offset(old) == _offset(new) else fetch, self.copied
            )
        return Staged(new, fetch, fetch, True)

    def aligned(self) -> "Staged":
        return self.then(torch.clone) if _offset(self.sample) % ALIGNMENT else self


def staged_operands(samples: Operands) -> list[Staged]:
    getters = map(operator.itemgetter, range(len(samples)))
    return [Staged(sample, get, get) for sample, get in zip(samples, getters, strict=True)]


def constant(value: float) -> Staged:
    """It is made at each call. torch's CUDA graphs refuse memory that outlives a first call."""

    def fetch(operands: Operands) -> Tensor:
        return torch.full((), value, dtype=torch.float32, device=operands[0].device)

    return Staged(torch.empty((), dtype=torch.float32, device="meta"), fetch, fetch)
