"""Hands CPU tensors to the native kernels."""

import torch
from torch import Tensor

from dtype_bridge.dtypes.formats import FORMATS
from dtype_bridge.dtypes.native import extension
from dtype_bridge.tensors.kernels.job import Buffers, Job
from dtype_bridge.tensors.storage import WIDE_FLOATS, format_of

instruction_set = extension.instruction_sets()[0]

# The number that the extension knows a format by, from its name or its 16- to 64-bit float dtype.
NUMBERS: dict[object, int] = {
    key: format_of(key).data_type.value for key in (*FORMATS, *WIDE_FLOATS)
}


def _type_numbers(values: Tensor, job: Job) -> tuple[int, int, int]:
    """Returns the extension's numbers for the types of the values, the elements and the scales."""
    return NUMBERS[values.dtype], NUMBERS[job.element], NUMBERS[job.scale]


def quantize(buffers: Buffers, job: Job) -> None:
    """Writes the codes of `buffers.values`, and the scales unless they are given."""
    # A hot path, so the arguments go by position. _C.pyi names them.
    extension.quantize(
        *buffers,
        _type_numbers(buffers.values, job),
        (job.batch, job.rows, job.columns),
        (job.block_rows, job.block_columns),
        job.bits,
        job.rule,
        job.find_global,
        job.saturate,
        job.swizzled,
        torch.get_num_threads(),
        instruction_set,
    )


def dequantize(buffers: Buffers, job: Job) -> None:
    """Writes `buffers.values` from the codes and scales."""
    extension.dequantize(
        buffers.values,
        buffers.data,
        buffers.scale,
        buffers.zero_point,
        buffers.global_scale,
        _type_numbers(buffers.values, job),
        (job.batch, job.rows, job.columns),
        (job.block_rows, job.block_columns),
        job.bits,
        job.swizzled,
        torch.get_num_threads(),
        instruction_set,
    )


def repack(codes: Tensor, data: Tensor, bits: int, unpack: bool) -> None:
    """Packs `codes` into `data`, or with `unpack` does the reverse."""
    rows, columns = codes.shape
    threads = torch.get_num_threads()
    extension.repack(codes, data, rows, columns, bits, unpack, threads, instruction_set)
