"""How the buffers that cuDNN reads come from a call's operands.

Lowering works on meta tensors and records its steps. cuDNN takes only an address, so a call
replays the steps that copy or move that address, and skips the views after them. A step must not
depend on the number of rows, since one lowering serves them all where cuDNN takes shape overrides.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.graphs.ops.operands import Operands
from dtype_bridge.graphs.runtime.problem import ALIGNMENT

# A call's operands, and then the values that its description shares -> a staged value.
Fetch = Callable[[Sequence[Any]], Any]


def _byte_offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset() * tensor.dtype.itemsize)


@dataclass(frozen=True)
class Staged:
    """A tensor, a QuantizedTensor, a tuple of tensors or None, and the steps that make it."""

    sample: Any  # The value on the meta device, with the same strides and alignment.
    value: Fetch  # Makes the value from a call's operands.
    buffer: Fetch  # Gives something that starts at the value's address, for less work.
    is_copied: bool = False  # Whether some step makes new memory at each call.

    def field(self, name: str) -> "Staged":
        """Returns an attribute of the value, such as a QuantizedTensor's scale."""
        get_field = operator.attrgetter(name)
        get_value = self.value

        def fetch(operands: Sequence[Any]) -> Any:
            return get_field(get_value(operands))

        return Staged(get_field(self.sample), fetch, fetch, self.is_copied)

    def then(self, step: Callable[..., Any], *others: "Staged") -> "Staged":
        """Returns `step(value, *others)`. It runs now on the samples, and later at each call.

        The samples are meta tensors. If `step` returns the same object for them, as `contiguous`
        does for a contiguous tensor, this returns `self`, and calls skip the step.
        """
        old_sample = self.sample
        new_sample = step(old_sample, *[other.sample for other in others])
        if new_sample is old_sample:
            return self
        argument_fetches = [staged.value for staged in (self, *others)]

        def fetch(operands: Sequence[Any]) -> Any:
            return step(*[get(operands) for get in argument_fetches])

        are_tensors = isinstance(old_sample, Tensor) and isinstance(new_sample, Tensor)
        is_view = are_tensors and old_sample.untyped_storage() is new_sample.untyped_storage()
        if not is_view:
            return Staged(new_sample, value=fetch, buffer=fetch, is_copied=True)
        # `value` always makes the view. `buffer` is for cuDNN, which takes only an address, so it
        # skips a view that starts at the same one.
        keeps_address = _byte_offset(old_sample) == _byte_offset(new_sample)
        buffer = self.buffer if keeps_address else fetch
        return Staged(new_sample, value=fetch, buffer=buffer, is_copied=self.is_copied)

    def aligned(self) -> "Staged":
        """Returns the tensor at an address that cuDNN can read, which may take a copy."""
        return self.then(torch.clone) if _byte_offset(self.sample) % ALIGNMENT else self


def staged_at(place: int, sample: object, is_copied: bool = False) -> Staged:
    """Returns a staged value that each call reads as `operands[place]`.

    The values that a description shares follow the operator's own operands, so `place` may be one
    of those.
    """
    fetch = operator.itemgetter(place)
    return Staged(sample, fetch, fetch, is_copied)


def staged_operands(samples: Operands) -> list[Staged]:
    """Returns each of a call's operands as a staged value. An absent one's `sample` is None."""
    return [staged_at(place, sample) for place, sample in enumerate(samples)]


def constant(value: float) -> Staged:
    """Returns a float32 number on the operands' device.

    It is made at each call, since torch's CUDA graphs refuse memory that outlives a first call.
    """

    def fetch(operands: Sequence[Any]) -> Tensor:
        return torch.full((), value, dtype=torch.float32, device=operands[0].device)

    return Staged(torch.empty((), dtype=torch.float32, device="meta"), fetch, fetch)
