"""Launches the Triton kernels on CUDA tensors. Nothing here waits for the device."""

import functools
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.formats import FORMATS
from dtype_bridge.tensors.kernels import reference, triton_kernels
from dtype_bridge.tensors.kernels.codec import float_bits
from dtype_bridge.tensors.kernels.job import Buffers, Job
from dtype_bridge.tensors.kernels.triton_codec import codec_of
from dtype_bridge.tensors.kernels.triton_kernels import Recipe
from dtype_bridge.tensors.storage import ceil_div, pack_size, packed_bytes

# In values: the usual tile, the largest block that one program holds, and a piece of a larger one.
_TILE, _LARGEST_BLOCK, _PIECE = 4096, 16384, 1024
# Each of these would change the last bit: a fused multiply-add, and subnormals flushed to zero.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


@functools.lru_cache(maxsize=1024)
def recipe_for(job: Job, shape: tuple[int, ...], dtype: torch.dtype) -> Recipe | None:
    """None for the rare jobs that are left to torch's operations."""
    batch, rows, columns = shape
    element, scale, pack = FORMATS[job.element], FORMATS[job.scale], pack_size(job.bits)
    height, width = min(job.block_rows, rows), min(job.block_columns, columns)
    finding, one_block = job.rule not in ("none", "given"), (1, height, width) == shape
    measured = finding and one_block and job.rule != "search" and not job.find_global
    if width == columns:  # Any wider piece will do, and fewer widths mean fewer kernels.
        width = _power_of_two(max(width, pack))
    if (measured or not finding) and (width >= columns or width % _PIECE == 0):
        height, width = 1, min(width, _PIECE)
    size = _power_of_two(height) * _power_of_two(width)
    pieces = batch * ceil_div(rows, height) * ceil_div(columns, width)
    if size > _LARGEST_BLOCK or width % pack or max(pieces, rows) >= 2**31 - _TILE:
        return None
    return Recipe(
        element=codec_of(element, job.saturate),
        scale=None if scale.bits == 32 else codec_of(scale),
        rule=job.rule,
        spare=int(job.rule == "up" and element.max - element.min > 1),
        swizzled=job.swizzled,
        find_global=job.find_global,
        measured=measured,
        reach=float(element.max * scale.max) if job.find_global else 1.0,
        limit=float_bits(min(torch.finfo(dtype).max, FORMATS["float32"].max)),
        bits=job.bits,
        pack=pack,
        pack_bytes=packed_bytes(pack, job.bits),
        height=height,
        width=width,
        span=_power_of_two(width),
        size=size,
        pieces=max(_TILE // size, 1),
    )


def _launch(kernel: Any, programs: int, values: Tensor, *arguments: Any, warps: int = 8) -> None:
    values = values.view(torch.int16) if values.dtype == torch.bfloat16 else values
    # AMD's back end lacks the second option, and does not flush.
    options = dict([*OPTIONS.items()][: 1 if torch.version.hip else None])
    with torch.cuda.device(values.get_device()):
        kernel[(programs,)](values, *arguments, num_warps=warps, **options)


def _run(name: str, buffers: Buffers, job: Job) -> None:
    buffers = buffers.shaped(job)
    values = buffers.values
    batch, rows, columns = shape = tuple(values.shape)
    recipe = recipe_for(job, shape, values.dtype)
    if recipe is None:
        getattr(reference, name)(buffers, job)
        return
    ends = None
    if recipe.measured or recipe.find_global:
        ends, count = values.new_zeros(2, dtype=torch.int32), values.numel()
        programs, arguments = ceil_div(count, _LARGEST_BLOCK), (recipe.find_global, _LARGEST_BLOCK)
        _launch(triton_kernels.measure, programs, values, ends, count, *arguments)
    pieces = batch * ceil_div(rows, recipe.height) * ceil_div(columns, recipe.width)
    sizes = *shape, packed_bytes(columns, job.bits), job.block_rows, job.block_columns
    programs, warps = ceil_div(pieces, recipe.pieces), 16 if recipe.size > _TILE else 8
    _launch(getattr(triton_kernels, name), programs, *buffers, ends, *sizes, recipe, warps=warps)


quantize = functools.partial(_run, "quantize")
dequantize = functools.partial(_run, "dequantize")
