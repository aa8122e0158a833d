"""The tensors of a checkpoint as a layout sees them, and as it gives them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.tensors.quantized import QuantizedTensor

Value = Tensor | QuantizedTensor


CACHE_SCALES = "k_scale", "v_scale"  # Of an attention whose KV cache is quantized.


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


def check_fits(name: str, value: Value, dtype: torch.dtype) -> None:
    """Raises if casting the tensor called `name` to `dtype` would make a finite value infinite."""
    if not (dtype.is_floating_point and value.dtype.is_floating_point):
        return
    if not value.shape.numel():
        return
    source_dtype = torch.float32 if isinstance(value, QuantizedTensor) else value.dtype
    # The values are scanned only if `dtype` has much less range. The factor of 2 exempts float32 to
    # bfloat16, whose ranges are nearly the same.
    may_overflow = torch.finfo(source_dtype).max > 2 * torch.finfo(dtype).max
    if may_overflow:
        largest = dequantized(value, torch.float32).nan_to_num(0, posinf=0, neginf=0).abs().max()
        if largest.to(dtype).float().isinf():
            raise CheckpointError(
                f"{name} holds {largest:g}, which overflows {dtype}. Use a wider dtype."
            )


def meta_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
