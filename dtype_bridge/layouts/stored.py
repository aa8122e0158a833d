"""The tensors of a checkpoint as a layout sees them, and as it gives them."""

import math
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dtype_bridge.tensors.quantized import QuantizedTensor

Value = Tensor | QuantizedTensor


def dequantized(value: Value, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Returns a quantized tensor's values in `dtype`, and any other tensor as it is."""
    return value.dequantize(dtype) if isinstance(value, QuantizedTensor) else value


class Header(NamedTuple):
    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    from_end: int = 0  # The bytes of the file that follow it.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class RawTensors(Protocol):
    """The tensors of some safetensors files, as they are stored."""

    headers: dict[str, Header]
    metadata: dict[str, str]

    def read(self, name: str) -> Tensor: ...
