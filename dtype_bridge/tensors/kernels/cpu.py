"""Hands CPU tensors to the native kernels."""

from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.formats import FORMATS
from dtype_bridge.dtypes.native import extension
from dtype_bridge.tensors.kernels.job import Buffers, Job
from dtype_bridge.tensors.storage import ceil_div, format_of
from dtype_bridge.tensors.swizzle import swizzle_scales, unswizzle_scales

instruction_set = extension.instruction_sets()[0]


def _array(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _arguments(buffers: Buffers, job: Job, *options: object) -> tuple[Any, ...]:
    records = format_of(buffers.values.dtype), FORMATS[job.element], FORMATS[job.scale]
    types = [record.data_type.value for record in records]
    block = job.block_rows, job.block_columns
    machine = torch.get_num_threads(), instruction_set
    return *map(_array, buffers), types, buffers.values.shape, block, job.bits, *options, *machine


def _with_plain_scales(buffers: Buffers, job: Job) -> Buffers:
    if not job.swizzled or buffers.scale is None:
        return buffers
    batch, rows, columns = buffers.values.shape
    grid = batch, ceil_div(rows, job.block_rows), ceil_div(columns, job.block_columns)
    given = job.rule == "given"
    plain = unswizzle_scales(buffers.scale, grid) if given else buffers.scale.new_empty(grid)
    return buffers._replace(scale=plain)


def quantize(buffers: Buffers, job: Job) -> None:
    plain = _with_plain_scales(buffers, job)
    extension.quantize(*_arguments(plain, job, job.rule, job.find_global, job.saturate))
    if job.swizzled and buffers.scale is not None and plain.scale is not None:
        buffers.scale.copy_(swizzle_scales(plain.scale).view(buffers.scale.shape))


def dequantize(buffers: Buffers, job: Job) -> None:
    extension.dequantize(*_arguments(_with_plain_scales(buffers, job), job))


def repack(codes: Tensor, data: Tensor, bits: int, unpack: bool) -> None:
    rows, columns = codes.shape
    arguments = _array(codes), _array(data), rows, columns, bits, unpack
    extension.repack(*arguments, torch.get_num_threads(), instruction_set)
