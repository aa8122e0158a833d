"""Checks of the codes, scales and zero points that users hand to QuantizedTensor.

A tensor-level scale covers a whole tensor: it is the global scale, or the only scale of a scheme
with no blocks. Swizzled scales are stored in 128 x 4 tiles, with one set of tiles for each matrix.
"""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.tensors.layout import Axis, Layout, layout_of
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import FP4_PAIRS, as_bytes, check_tensor, holder


def batch_dims_of(tensor_scale: object, shape: Sequence[int]) -> int:
    """Returns how many leading axes of `shape` a user's tensor-level scale varies along.

    For values [8, N, K], a scale of shape [8] or [8, 1, 1] gives 1. A single number gives 0. So
    does a scale that matches no leading axes, which the caller's check of shapes then refuses.
    """
    if not isinstance(tensor_scale, Tensor):
        return 0
    scale_shape = tuple(tensor_scale.shape)
    # A scale [1] for values [1, N, K] is a batch of one, and not a single number.
    is_one_for_each_matrix = scale_shape == tuple(shape[: len(shape) - 2])
    if tensor_scale.numel() == 1 and not is_one_for_each_matrix:
        return 0
    # The last axis of the values is never a batch axis.
    batch_rank = min(len(scale_shape), max(len(shape) - 1, 0))
    # Drop the scale's trailing axes of size 1 that only broadcast, as in [8, 1] for [8, N, K].
    while batch_rank and scale_shape[batch_rank - 1] == 1 and shape[batch_rank - 1] != 1:
        batch_rank -= 1
    # What is left of the scale's shape has to be the leading axes of the values.
    return batch_rank if scale_shape[:batch_rank] == tuple(shape[:batch_rank]) else 0


def checked_codes(data: Tensor, element: Format) -> Tensor:
    """Returns a user's codes in the dtype that we hold them in, with one axis at least."""
    check_tensor(data, "data")
    if element.bits < 8 and element.kind == "float" and data.dtype == torch.int8:
        data = data.view(torch.uint8)  # DeepGEMM holds packed FP4 so.
    return torch.atleast_1d(as_codes(data, element, "data"))


def shape_of_values(
    data: Tensor, shape: Sequence[int] | None, packed_axis: int, bits: int
) -> Sequence[int]:
    """Returns the shape of the values whose codes, of `bits` bits, are packed in `data`.

    A user's `shape` is returned as it is, unless its rank is wrong or a size is negative. With
    None, no code counts as padding: 4-bit `data` [N, 16] holds values [N, 32].
    """
    if shape is None:
        sizes = list(data.shape)
        sizes[packed_axis] = sizes[packed_axis] * 8 // bits
        return sizes
    if max(len(shape), 1) != data.dim() or any(size < 0 for size in shape):
        raise ArgumentError(f"data of shape {tuple(data.shape)} cannot hold {tuple(shape)}.")
    return shape


def check_pairs_are_adjacent(data: Tensor, packed_axis: int) -> None:
    """Refuses FP4 pairs whose `packed_axis` does not have unit stride."""
    if data.dtype == FP4_PAIRS and data.numel() and data.stride(packed_axis) != 1:
        raise ArgumentError(
            f"FP4 pairs lie along the axis with unit stride, but axis is {packed_axis}, "
            f"and the strides of data are {data.stride()}."
        )


def as_codes(tensor: Tensor, record: Format, role: str) -> Tensor:
    """Returns a user's tensor in the dtype that we hold the format `record` in.

    Besides that dtype, it accepts uint8 for a one-byte format, and float16 or bfloat16 for float32.
    Any other raises, and `role` names the tensor in the error.
    """
    wanted = holder(record)  # torch's own dtype for the format, or else uint8.
    if wanted == torch.float32 and tensor.dtype in (torch.float16, torch.bfloat16):
        return tensor.detach().float()
    may_be_bytes = wanted not in (torch.float32, torch.uint8)
    if tensor.dtype != wanted and not (may_be_bytes and tensor.dtype == torch.uint8):
        alternative = " or uint8" if may_be_bytes else ""
        raise ArgumentError(
            f"{role} holds {record.name}, so it must be {wanted}{alternative}, not {tensor.dtype}."
        )
    return tensor.detach().view(wanted)


def from_number(value: float, record: Format, role: str, device: torch.device) -> Tensor:
    """Returns a number as a scalar tensor: a float32 scale, or the code of an integer zero point.

    A code is in two's complement, so -1 in int4 becomes 15. It raises, naming the argument `role`,
    if the format `record` is neither float32 nor an integer type that holds the number.
    """
    if record.name == "float32":
        return torch.full((), value, dtype=torch.float32, device=device)
    if record.kind == "int" and record.min <= value <= record.max and value == int(value):
        return torch.full((), int(value) % 2**record.bits, dtype=torch.uint8, device=device)
    raise ArgumentError(f"{role} must be a tensor of {record.name}, but is {value!r}.")


def layout_of_tiles(
    scale: Tensor, shape: Sequence[int], scheme: Scheme, axis: Axis, batch_dims: int
) -> Layout:
    """Returns the layout that a user's swizzled scales have, judging by their shape.

    It prefers a layout whose scales have exactly this shape, and then one with as many bytes. If
    none fits, it returns the default, against which the caller's check of shapes fails.

    `shape`, `scheme` and `axis` are those of the values, and `batch_dims` counts their leading axes
    that have separate global scales.
    """
    default_layout = layout_of(shape, scheme, axis, batch_dims)
    # Values [A, B, N, K] may be tiled as A x B matrices, as A, or as one: batch ranks 2, 1 and 0.
    # `matrices` is (A, B) here, so the ranks count down from its length.
    batch_ranks = range(len(default_layout.matrices), -1, -1)
    layouts = [
        layout_of(shape, scheme, axis, batch_dims, tile_batch_dims=rank) for rank in batch_ranks
    ]
    for layout in layouts:
        if layout.scale_shape(swizzled=True) == scale.shape:
            return layout
    for layout in layouts:
        if math.prod(layout.scale_shape(swizzled=True)) == scale.numel():
            return layout
    return default_layout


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
    """Returns a user's scales or zero points in the format `record` and the shape `wanted`.

    It raises for a wrong dtype, shape or device. With `any_shape`, only the number of entries has
    to be right. In errors, `role` is the argument, such as "scale", and `owner` describes the
    values, such as "nvfp4 values of shape (4, 32)".
    """
    if isinstance(value, Real):
        value = from_number(float(value), record, role, device)
    check_tensor(value, role)
    assert isinstance(value, Tensor)
    if value.device != device:
        raise ArgumentError(f"{role} is on {value.device}, but data is on {device}.")
    value = as_codes(value, record, role)  # It gives the format's dtype, or raises.
    # Axes of size 1 may be missing or extra: [N] fits [N, 1], but [1, N] does not.
    same_sizes = [n for n in value.shape if n != 1] == [n for n in wanted if n != 1]
    may_reshape = any_shape or (same_sizes and value.dim() != len(wanted))
    if may_reshape and value.numel() == math.prod(wanted):
        value = as_bytes(value).reshape(wanted).view(value.dtype)
    check_shape(value, wanted, role, owner)
    return value


def check_shape(tensor: Tensor, wanted: tuple[int, ...], role: str, owner: str) -> None:
    """Refuses any shape but `wanted`. In the error, `role` names it and `owner` its values."""
    if tuple(tensor.shape) != wanted:
        raise ArgumentError(f"For {owner}, {role} has shape {wanted}, not {tuple(tensor.shape)}.")


def check_optional(scheme: Scheme, name: str, value: object, required: bool) -> None:
    """Checks a user's `value` for the field `name`, which is "global_scale" or "zero_point".

    It raises if a value is given and the scheme has no such field. With `required`, it also raises
    if the scheme has the field and `value` is None.
    """
    if value is not None and not getattr(scheme, name):
        raise ArgumentError(f"{scheme} has no {name}, but one was given.")
    if value is None and required and getattr(scheme, name):
        raise ArgumentError(f"{scheme} needs a {name} as well.")
