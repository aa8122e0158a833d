"""Launches the Triton kernels that quantize a matrix in both directions.

One pass writes the matrix with blocks along its rows, and its transpose likewise. Each program
takes a square tile. Scales are found for the blocks of `job.scheme`, and written for those of
`job.stored`, which has the same values in a form that tensor cores take.
"""

import functools

import torch
from torch import Tensor

from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.tensors.kernels import gpu, triton_two_way
from dtype_bridge.tensors.kernels.job import SIGN_BITS, WIDEST_PIECE, Job, OneWay, TwoWayJob
from dtype_bridge.tensors.kernels.triton_launch import Launch
from dtype_bridge.tensors.kernels.triton_two_way import TileConfig
from dtype_bridge.tensors.schemes import Scheme, scale_rule_for
from dtype_bridge.tensors.storage import ceil_div, format_of

_WHOLE_AXIS = 2**30  # The size of a block that spans a whole axis.


def _block_of(scheme: Scheme) -> tuple[int, int]:
    """Returns the height and the width of a scheme's block: (1, 32) for the block (32,)."""
    if not scheme.block:
        return _WHOLE_AXIS, _WHOLE_AXIS
    height = scheme.block[0] if len(scheme.block) == 2 else 1
    width = scheme.block[-1]
    return height, _WHOLE_AXIS if width == -1 else width


@functools.lru_cache(maxsize=256)
def _job_of_tile(job: TwoWayJob, is_stochastic: bool) -> Job:
    """Describes one square tile as a Job, so that the one-way kernel's config can be reused.

    That Job's block is the run of values that one thread holds, and not the scheme's block.
    """
    scheme = job.scheme
    element = format_of(scheme.element)
    tile = 128 if 128 in scheme.block else 64  # Its side. A block of 128 has to fit in one tile.
    _, stored_width = _block_of(job.stored)
    return Job(
        element.name,
        element.bits,
        batch=1,
        rows=tile,
        columns=tile,
        block_rows=1,
        block_columns=min(stored_width, WIDEST_PIECE),
        scale=format_of(scheme.scale).name,
        rule=scale_rule_for(scheme, rule=None, stochastic=is_stochastic),  # The default rule.
        find_global=scheme.global_scale,
        swizzled=job.swizzled,
    )


@functools.lru_cache(maxsize=256)
def _config(job: TwoWayJob, tile_job: Job, convert: str) -> TileConfig:
    """Returns what the kernels of a job are specialised on.

    `tile_job` describes one square tile. `convert` is the PTX of the GPU's own conversion to the
    element, or "" to convert in software.
    """
    codes_config = gpu.config_for(tile_job, torch.float32, convert)
    assert codes_config is not None
    tile = tile_job.rows
    block_height, block_width = _block_of(job.scheme)
    stored_height, stored_width = _block_of(job.stored)
    return TileConfig(
        # A program takes the whole tile, as runs of `width` values.
        codes=codes_config._replace(pieces=tile * tile // codes_config.width),
        tile=tile,
        block_height=min(block_height, tile),
        block_width=min(block_width, tile),
        stored_height=stored_height,
        stored_width=stored_width,
        measured=job.measured,
        stores_float32=job.stored.scale == DataType.FLOAT32,
        # The base-2 logarithm of the size, which is a power of two.
        hadamard_stages=job.hadamard.bit_length() - 1,
        sign_bits=SIGN_BITS,
    )


def _direction_arguments(
    way: OneWay | None, maxima: Tensor | None
) -> tuple[Tensor | int | None, ...]:
    """Returns the kernel's arguments for one direction, which is skipped if `way` is None.

    They are the codes, the scales, the global scale, the maxima from the first pass, the seed, and
    the scales' strides to the next row and to the next column.
    """
    if way is None:
        return None, None, None, None, None, 0, 0
    # Only a plain grid of scales has strides that the kernel uses.
    scale_strides = way.scale.stride() if way.scale.dim() == 2 else (0, 0)
    return way.data, way.scale, way.global_scale, maxima, way.seed, *scale_strides


def _zeroed_maxima(x: Tensor, config: TileConfig) -> tuple[Tensor, Tensor]:
    """Returns the zeroed maxima that `measure` fills in: those of the rows, and of the columns.

    Where the whole tensor is measured, each holds one value, and both may be the same tensor.
    """
    counts = list(x.shape) if config.measured == "row" else [1, 1]
    row_maxima, column_maxima = x.new_zeros(sum(counts), dtype=torch.int32).split(counts)
    if config.measured == "tensor" and not config.hadamard_stages:
        return row_maxima, row_maxima  # A matrix and its transpose have the same largest value.
    return row_maxima, column_maxima


def _launches(
    x: Tensor, by_rows: OneWay, by_columns: OneWay | None, config: TileConfig
) -> list[Launch]:
    """Returns, in order, the launches that quantize the matrix `x` in one or both directions.

    `by_rows` has the tensors that take the codes and scales of `x`, and `by_columns` those of its
    transpose, or is None to leave that out.
    """
    rows, columns = x.shape
    # The kernels convert bfloat16 from its bits.
    values = x.view(torch.int16) if x.dtype == torch.bfloat16 else x
    geometry = rows, columns, *x.stride(), config  # The last arguments of both kernels.
    # There is one program for each tile, whose side is 64 or 128. Tiles cover whole squares of 128,
    # so that they reach the padding of swizzled scales.
    square_count = ceil_div(rows, 128) * ceil_div(columns, 128)
    tiles_per_square = (128 // config.tile) ** 2
    grid = (square_count * tiles_per_square,)
    options = {"num_warps": 16 if config.tile == 128 else 4, **gpu.OPTIONS}
    steps = []
    row_maxima = column_maxima = None
    if config.measured:  # The scale of a row or of the tensor needs a first pass for its maximum.
        row_maxima, column_maxima = _zeroed_maxima(x, config)
        # If both directions share one maximum, measuring the rows is enough.
        measures_columns = by_columns is not None and column_maxima is not row_maxima
        wanted_column_maxima = column_maxima if measures_columns else None
        measure_arguments = values, row_maxima, wanted_column_maxima, *geometry
        steps.append(Launch(triton_two_way.measure, grid, measure_arguments, options))
    row_arguments = _direction_arguments(by_rows, row_maxima)
    column_arguments = _direction_arguments(by_columns, column_maxima)
    quantize_arguments = values, *row_arguments, *column_arguments, *geometry
    steps.append(Launch(triton_two_way.quantize, grid, quantize_arguments, options))
    return steps


def try_quantizing(x: Tensor, by_rows: OneWay, by_columns: OneWay | None, job: TwoWayJob) -> bool:
    """Quantizes x into `by_rows` and any `by_columns`. Returns False if Triton could not."""
    tile_job = _job_of_tile(job, is_stochastic=by_rows.seed is not None)
    convert = gpu.conversion(tile_job, x.device)
    config = _config(job, tile_job, convert)
    steps = _launches(x, by_rows, by_columns, config)
    return gpu.try_launching("two-way quantize", config, steps)
