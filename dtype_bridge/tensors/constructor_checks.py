"""Checks of the codes, scales and zero points that users hand to QuantizedTensor."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.tensors.layout import Axis, Layout, layout_of
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes, check_tensor, holder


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
        carrier = "" if wanted in (torch.float32, torch.uint8) else " or uint8"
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


def layout_of_tiles(
    scale: Tensor, shape: Sequence[int], scheme: Scheme, axis: Axis, batch_dims: int
) -> Layout:
    """Returns the layout of swizzled scales, whose shape says which matrices share tiles."""
    usual = layout_of(shape, scheme, axis, batch_dims)
    most_apart_first = range(len(usual.matrices), -1, -1)
    layouts = [layout_of(shape, scheme, axis, batch_dims, apart) for apart in most_apart_first]
    for layout in layouts:
        if layout.scale_shape(True) == scale.shape:
            return layout
    for layout in layouts:
        if math.prod(layout.scale_shape(True)) == scale.numel():
            return layout
    return usual


def fitted_part(
    value: Tensor | float,
    role: str,
    record: Format,
    wanted: tuple[int, ...],
    *,
    device: torch.device,
    owner: str,
    any_shape: bool = False,
) -> Tensor:
    """Returns a user's scales or zero points in the dtype and shape that we hold them in."""
    if isinstance(value, Real):
        value = from_number(float(value), record, role, device)
    check_tensor(value, role)
    assert isinstance(value, Tensor)
    if value.device != device:
        raise ArgumentError(f"{role} is on {value.device}, but data is on {device}.")
    value = as_codes(value, record, role)
    # Axes of size 1 may be missing or extra: [N] fits [N, 1], but [1, N] does not.
    same_sizes = [n for n in value.shape if n != 1] == [n for n in wanted if n != 1]
    may_reshape = any_shape or (same_sizes and value.dim() != len(wanted))
    if may_reshape and value.numel() == math.prod(wanted):
        value = as_bytes(value).reshape(wanted).view(value.dtype)
    check_shape(value, wanted, role, owner)
    return value


def check_shape(tensor: Tensor, wanted: tuple[int, ...], role: str, owner: str) -> None:
    if tuple(tensor.shape) != wanted:
        raise ArgumentError(f"For {owner}, {role} has shape {wanted}, not {tuple(tensor.shape)}.")


def check_optional(scheme: Scheme, name: str, value: object, required: bool) -> None:
    if value is not None and not getattr(scheme, name):
        raise ArgumentError(f"{scheme} has no {name}, but one was given.")
    if value is None and required and getattr(scheme, name):
        raise ArgumentError(f"{scheme} needs a {name} as well.")
