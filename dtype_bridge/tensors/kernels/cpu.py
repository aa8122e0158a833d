"""Hands CPU tensors to the native kernels."""

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from dtype_bridge.dtypes.formats import FORMATS
from dtype_bridge.dtypes.native import extension
from dtype_bridge.tensors.kernels.job import Buffers, Job
from dtype_bridge.tensors.storage import WIDE_FLOATS, ceil_div, format_of
from dtype_bridge.tensors.swizzle import swizzle_scales, unswizzle_scales

instruction_set = extension.instruction_sets()[0]

# The number that the extension knows a format by, from its name or its 16- to 64-bit float dtype.
NUMBERS: dict[object, int] = {
    key: format_of(key).data_type.value for key in (*FORMATS, *WIDE_FLOATS)
}


def _type_numbers(values: Tensor, job: Job) -> tuple[int, int, int]:
    return NUMBERS[values.dtype], NUMBERS[job.element], NUMBERS[job.scale]


def _scale_grid(job: Job) -> tuple[int, int, int]:
    return job.batch, ceil_div(job.rows, job.block_rows), ceil_div(job.columns, job.block_columns)


def _with_unswizzled_scales(buffers: Buffers, job: Job) -> Buffers:
    """Returns buffers for the native kernels, which read and write only row-major scales."""
    assert buffers.scale is not None
    if job.rule == "given":
        return buffers._replace(scale=unswizzle_scales(buffers.scale, _scale_grid(job)))
    return buffers._replace(scale=buffers.scale.new_empty(_scale_grid(job)))


def quantize(buffers: Buffers, job: Job) -> None:
    unswizzled = _with_unswizzled_scales(buffers, job) if job.swizzled else buffers
    values, data, scale, zero_point, global_scale, seed = unswizzled
    # A hot path, so the arguments go by position. _C.pyi names them.
    extension.quantize(
        to_dlpack(values),
        to_dlpack(data),
        None if scale is None else to_dlpack(scale),
        None if zero_point is None else to_dlpack(zero_point),
        None if global_scale is None else to_dlpack(global_scale),
        None if seed is None else to_dlpack(seed),
        _type_numbers(values, job),
        (job.batch, job.rows, job.columns),
        (job.block_rows, job.block_columns),
        job.bits,
        job.rule,
        job.find_global,
        job.saturate,
        torch.get_num_threads(),
        instruction_set,
    )
    if job.swizzled and buffers.scale is not None and scale is not None:
        buffers.scale.copy_(swizzle_scales(scale).view(buffers.scale.shape))


def dequantize(buffers: Buffers, job: Job) -> None:
    unswizzled = _with_unswizzled_scales(buffers, job) if job.swizzled else buffers
    values, data, scale, zero_point, global_scale, _ = unswizzled
    extension.dequantize(
        to_dlpack(values),
        to_dlpack(data),
        None if scale is None else to_dlpack(scale),
        None if zero_point is None else to_dlpack(zero_point),
        None if global_scale is None else to_dlpack(global_scale),
        _type_numbers(values, job),
        (job.batch, job.rows, job.columns),
        (job.block_rows, job.block_columns),
        job.bits,
        torch.get_num_threads(),
        instruction_set,
    )


def repack(codes: Tensor, data: Tensor, bits: int, unpack: bool) -> None:
    """Packs `codes` into `data`, or with `unpack` does the reverse."""
    rows, columns = codes.shape
    threads = torch.get_num_threads()
    extension.repack(
        to_dlpack(codes), to_dlpack(data), rows, columns, bits, unpack, threads, instruction_set
    )
