"""How torch holds each format: its dtype, its packing, and the order of its axes in memory."""

from collections.abc import Sequence

import torch

from dtype_bridge._compat.torch import is_exporting, untraced_view
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import FORMATS, DataType, Format
from dtype_bridge.dtypes.registry import info, named, table

TORCH_DTYPES: dict[str, torch.dtype] = table("torch")
WIDE_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
FP4_PAIRS = torch.float4_e2m1fn_x2

_UNEXPORTABLE_FORMATS = "float4_e2m1fn", "float8_e8m0fnu"  # torch.export cannot save these.
_UNEXPORTABLE_DTYPES = tuple(TORCH_DTYPES[name] for name in _UNEXPORTABLE_FORMATS)
_FORMAT_BY_TORCH_DTYPE = {dtype: FORMATS[name] for name, dtype in TORCH_DTYPES.items()}
_FORMAT_BY_DATA_TYPE = {record.data_type: record for record in FORMATS.values()}


def format_of(dtype: object) -> Format:
    """Returns the Format, with the bit fields and limits, of a dtype in any spelling.

    `info` gives the same, but torch.compile can follow the plain lookups that are tried first here.
    """
    if isinstance(dtype, DataType):
        return _FORMAT_BY_DATA_TYPE[dtype]
    if isinstance(dtype, torch.dtype) and dtype in _FORMAT_BY_TORCH_DTYPE:
        return _FORMAT_BY_TORCH_DTYPE[dtype]
    record = named(dtype) if isinstance(dtype, str) else None
    return info(dtype) if record is None else record


def is_low_precision(record: Format) -> bool:
    """Returns whether this is a format for numbers of 8 bits or fewer."""
    return record.bits <= 8 and record.kind != "bool"


def next_power_of_two(size: int) -> int:
    """Returns the least power of two that is not below `size`."""
    return 1 << (size - 1).bit_length()


def holder(record: Format) -> torch.dtype:
    """Returns the torch dtype that codes or scales of this format are stored in.

    That is torch's own dtype for the format where it can be used, and otherwise uint8.
    """
    if record.name in _UNEXPORTABLE_FORMATS and is_exporting():
        return torch.uint8
    if record.kind == "int" and record.bits < 8:  # torch's own take a byte for each value.
        return torch.uint8
    return TORCH_DTYPES.get(record.name, torch.uint8)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns codes as uint8, which every operator takes. Larger types stay as they are."""
    dtype = tensor.dtype
    if dtype == torch.uint8 or dtype.itemsize > 1:
        return tensor
    # An exported program cannot save these dtypes, so it must see only a constant's bytes.
    if dtype in _UNEXPORTABLE_DTYPES and is_exporting() and _is_constant(tensor):
        return untraced_view(tensor, torch.uint8)
    return tensor.view(torch.uint8)


def as_saved(tensor: torch.Tensor) -> torch.Tensor:
    """Returns FP4 or E8M0, which torch.export cannot save, as uint8, and other tensors as given."""
    return as_bytes(tensor) if tensor.dtype in _UNEXPORTABLE_DTYPES else tensor


def from_saved(tensor: torch.Tensor, record: Format) -> torch.Tensor:
    """Undoes `as_saved`: views uint8 as FP4 or E8M0 again, if `record` is one of those formats.

    Any other tensor is returned as it is, and so is one within a graph that is being exported.
    """
    if record.name not in _UNEXPORTABLE_FORMATS or tensor.dtype != torch.uint8:
        return tensor
    if not is_exporting():
        return tensor.view(TORCH_DTYPES[record.name])
    # A tensor of the graph stays bytes. A constant is viewed without the graph recording it.
    return untraced_view(tensor, TORCH_DTYPES[record.name]) if _is_constant(tensor) else tensor


def _is_constant(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor holds real data, as a constant does under torch.export.

    Inputs and intermediate results are fake tensors there. Under Dynamo it is always False.
    """
    return not torch.compiler.is_dynamo_compiling() and type(tensor) is torch.Tensor


def high_precision_dtype(dtype: object, role: str) -> torch.dtype:
    """Returns torch's dtype for a float type of 16 bits or more, and refuses any other."""
    in_torch = TORCH_DTYPES.get(format_of(dtype).name)
    if in_torch is None or in_torch not in WIDE_FLOATS:
        raise ArgumentError(
            f"{role} must be float16, bfloat16, float32 or float64, but is {format_of(dtype).name}."
        )
    return in_torch


def check_tensor(tensor: object, role: str) -> None:
    """Refuses anything but a dense tensor whose memory holds its values. `role` names it."""
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentError(f"{role} must be a torch.Tensor, but is a {type(tensor).__name__}.")
    # torch.compile takes no sparse tensor, and does not let a backward pass read the layout.
    is_strided = torch.compiler.is_dynamo_compiling() or tensor.layout == torch.strided
    if not is_strided or tensor.is_nested:
        raise ArgumentError(f"{role} is sparse or nested. Only dense tensors are supported.")
    # A wrapper is a subclass that overrides torch's operators. The fake tensors of tracing pass.
    if type(tensor) is not torch.Tensor and _is_wrapper(type(tensor)):
        raise ArgumentError(
            f"{role} is a {type(tensor).__name__}, a tensor subclass whose dtype need not be that "
            "of its memory. Use from_torchao() for torchao's, and to_local() for a DTensor."
        )


def _is_wrapper(cls: type[torch.Tensor]) -> bool:
    """Returns whether a subclass overrides torch's operators, as torchao's tensors and DTensor do.

    Subclasses that only stand in for a plain tensor, such as those of tracing, do not count.
    """
    overrides = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    stand_ins_for_plain_tensors = "FakeTensor", "FunctionalTensor", "LazyWeight"
    return overrides and cls.__name__ not in stand_ins_for_plain_tensors


def with_trailing_axes(tensor: torch.Tensor, rank: int) -> torch.Tensor:
    """Returns the tensor with axes of size 1 appended, until it has `rank` axes."""
    while tensor.dim() < rank:
        tensor = tensor.unsqueeze(-1)
    return tensor


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def pack_size(bits: int) -> int:
    """Returns the fewest codes of `bits` bits that fill whole bytes: 2 for 4 bits, and 4 for 6."""
    lowest_set_bit = bits & -bits  # Up to 8 bits, this is the greatest common divisor with 8.
    return 8 // lowest_set_bit


def packed_bytes(count: int, bits: int) -> int:
    """Returns the bytes that `count` codes of `bits` bits take, padded to whole packs.

    A pack is the fewest codes that fill whole bytes. Five 6-bit codes take two packs of 3 bytes.
    """
    codes_per_pack = pack_size(bits)
    bytes_per_pack = codes_per_pack * bits // 8
    return ceil_div(count, codes_per_pack) * bytes_per_pack


def inverse(order: Sequence[int]) -> list[int]:
    """Returns the permutation that undoes `order`."""
    return [order.index(axis) for axis in range(len(order))]


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Returns the permutation that makes a tensor contiguous, if any does, else the identity."""
    identity = list(range(tensor.dim()))
    if tensor.is_contiguous():
        return identity
    order: list[int] = []
    for axis in identity:  # An insertion sort: torch.compile cannot sort symbolic strides.
        # `order` runs from the largest stride to the smallest, so these are its first entries.
        outer_axes = [other for other in order if tensor.stride(other) >= tensor.stride(axis)]
        order.insert(len(outer_axes), axis)
    return order if tensor.permute(order).is_contiguous() else identity


def paired_axis(tensor: torch.Tensor, named: int | None = None) -> int:
    """Returns the axis along which a tensor of FP4 pairs holds them: the one with unit stride.

    `named` is a user's choice, which is only checked for its range. Without it, this raises if no
    axis has unit stride, or if several do and the tensor is not empty.
    """
    rank = tensor.dim()
    if named is not None:
        if type(named) is not int or not -rank <= named < rank:
            raise ArgumentError(f"packed_axis={named!r} is not an axis of a {rank}-D tensor.")
        return named % rank
    unit_axes = [axis for axis in range(rank) if tensor.stride(axis) == 1]
    if not unit_axes:
        raise ArgumentError(
            f"FP4 pairs lie along the axis with unit stride, and a tensor with shape "
            f"{tuple(tensor.shape)} and strides {tensor.stride()} has none. Slice it in steps of 1."
        )
    if len(unit_axes) > 1 and tensor.numel():
        raise ArgumentError(
            f"FP4 pairs lie along the axis with unit stride, and in shape {tuple(tensor.shape)} "
            f"the axes {unit_axes} all have it. Say which with packed_axis=."
        )
    return unit_axes[-1]
