"""Checks of the codes, scales and zero points that users hand to QuantizedTensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import holder


def batch_dims_of(level: object, shape: Sequence[int]) -> int:
    """From the shape of the tensor-level scale, which may end in axes of size 1."""
    if not isinstance(level, Tensor):
        return 0
    if level.numel() == 1 and tuple(level.shape) != tuple(shape[: len(shape) - 2]):
        return 0
    rank = level.dim()
    while rank and (rank >= len(shape) or level.shape[rank - 1] == 1 != shape[rank - 1]):
        rank -= 1
    return rank if tuple(level.shape[:rank]) == tuple(shape[:rank]) else 0


def as_codes(tensor: Tensor, record: Format, role: str) -> Tensor:
    """A user's tensor in the dtype that we hold this format in."""
    wanted = holder(record)
    if wanted == torch.float32 and tensor.dtype in (torch.float16, torch.bfloat16):
        return tensor.detach().float()
    if tensor.dtype != wanted and (tensor.dtype != torch.uint8 or wanted == torch.float32):
        carrier = " or uint8" * (wanted not in (torch.float32, torch.uint8))
        raise ArgumentError(
            f"{role} holds {record.name}, so it must be {wanted}{carrier}, not {tensor.dtype}."
        )
    return tensor.detach().view(wanted)


def from_number(value: float, record: Format, role: str, device: torch.device) -> Tensor:
    if record.name == "float32":
        return torch.full((), value, dtype=torch.float32, device=device)
    if record.kind == "int" and record.min <= value <= record.max and value == int(value):
        return torch.full((), int(value) % 2**record.bits, dtype=torch.uint8, device=device)
    raise ArgumentError(f"{role} must be a tensor of {record.name}, but is {value!r}.")


def lacks_axes(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether only axes of size 1 can be missing or extra: [N] fits [N, 1], but [1, N] does not."""
    return tensor.dim() != len(shape)


def check_shape(tensor: Tensor, wanted: tuple[int, ...], role: str, owner: str) -> None:
    if tuple(tensor.shape) != wanted:
        raise ArgumentError(f"For {owner}, {role} has shape {wanted}, not {tuple(tensor.shape)}.")


def check_optional(scheme: Scheme, name: str, value: object, required: bool) -> None:
    if value is not None and not getattr(scheme, name):
        raise ArgumentError(f"{scheme} has no {name}, but one was given.")
    if value is None and required and getattr(scheme, name):
        raise ArgumentError(f"{scheme} needs a {name} as well.")
