"""Hands CPU tensors to the native kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from dtype_bridge.dtypes.formats import FORMATS
from dtype_bridge.dtypes.native import extension
from dtype_bridge.tensors.kernels.job import Buffers, Job
from dtype_bridge.tensors.storage import WIDE_FLOATS, ceil_div, format_of
from dtype_bridge.tensors.swizzle import swizzle_scales, unswizzle_scales

instruction_set = extension.instruction_sets()[0]

# The number that the extension knows a format by, from its name or its wide dtype.
NUMBERS: dict[object, int] = {
    key: format_of(key).data_type.value for key in (*FORMATS, *WIDE_FLOATS)
}


def _arguments(tensors: tuple[Any, ...], job: Job) -> list[Any]:
    types = NUMBERS[tensors[0].dtype], NUMBERS[job.element], NUMBERS[job.scale]
    capsules = [None if tensor is None else to_dlpack(tensor) for tensor in tensors]
    return [*capsules, types, job[2:5], job[5:7], job.bits]


def _grid(job: Job) -> tuple[int, int, int]:
    return job.batch, ceil_div(job.rows, job.block_rows), ceil_div(job.columns, job.block_columns)


def _with_plain_scales(buffers: Buffers, job: Job) -> Buffers:
    assert buffers.scale is not None
    if job.rule == "given":
        return buffers._replace(scale=unswizzle_scales(buffers.scale, _grid(job)))
    return buffers._replace(scale=buffers.scale.new_empty(_grid(job)))


def quantize(buffers: Buffers, job: Job) -> None:
    plain = _with_plain_scales(buffers, job) if job.swizzled else buffers
    options = job.rule, job.find_global, job.saturate, torch.get_num_threads(), instruction_set
    extension.quantize(*_arguments(plain, job), *options)  # type: ignore[call-arg]
    if job.swizzled and buffers.scale is not None and plain.scale is not None:
        buffers.scale.copy_(swizzle_scales(plain.scale).view(buffers.scale.shape))


def dequantize(buffers: Buffers, job: Job) -> None:
    plain = _with_plain_scales(buffers, job) if job.swizzled else buffers
    extension.dequantize(*_arguments(plain[:5], job), torch.get_num_threads(), instruction_set)  # type: ignore[call-arg]


def repack(codes: Tensor, data: Tensor, bits: int, unpack: bool) -> None:
    rows, columns = codes.shape
    arguments = to_dlpack(codes), to_dlpack(data), rows, columns, bits, unpack
    extension.repack(*arguments, torch.get_num_threads(), instruction_set)
