"""Launches the Triton kernels that quantize a matrix in both directions."""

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

_ALL = 2**30  # The size of a block that spans a whole axis.


def _block_of(scheme: Scheme) -> tuple[int, int]:
    """Returns the rows and the columns that share a scale."""
    if not scheme.block:
        return _ALL, _ALL
    height = scheme.block[0] if len(scheme.block) == 2 else 1
    width = scheme.block[-1]
    return height, _ALL if width == -1 else width


@functools.lru_cache(maxsize=256)
def _job_of_tile(job: TwoWayJob, is_stochastic: bool) -> Job:
    """Returns one tile as a job of the ordinary kernel, whose blocks are the tile's pieces."""
    scheme = job.scheme
    element = format_of(scheme.element)
    tile = 128 if 128 in scheme.block else 64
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
        rule=scale_rule_for(scheme, None, is_stochastic),
        find_global=scheme.global_scale,
        swizzled=job.swizzled,
    )


@functools.lru_cache(maxsize=256)
def _config(job: TwoWayJob, of_tile: Job, convert: str) -> TileConfig:
    """Returns what the kernels of a job are specialised on.

    `of_tile` is what `_job_of_tile` returns, and `convert` what `gpu.conversion` does.
    """
    codes_config = gpu.config_for(of_tile, torch.float32, convert)
    assert codes_config is not None
    tile = of_tile.rows
    # A scale is found for each block of the scheme, and stored for each block of `job.stored`.
    block_height, block_width = _block_of(job.scheme)
    stored_height, stored_width = _block_of(job.stored)
    return TileConfig(
        codes=codes_config._replace(pieces=tile * tile // codes_config.width),
        tile=tile,
        block_height=min(block_height, tile),
        block_width=min(block_width, tile),
        stored_height=stored_height,
        stored_width=stored_width,
        measured=job.measured,
        stores_float32=job.stored.scale == DataType.FLOAT32,
        hadamard_stages=job.hadamard.bit_length() - 1,
        sign_bits=SIGN_BITS,
    )


def _arguments(way: OneWay | None, maxima: Tensor | None) -> tuple[Tensor | int | None, ...]:
    """Returns the kernel's seven arguments for one direction. A `way` of None has no outputs."""
    if way is None:
        return None, None, None, None, None, 0, 0
    # Only a plain grid of scales has strides that the kernel uses.
    scale_strides = way.scale.stride() if way.scale.dim() == 2 else (0, 0)
    return way.data, way.scale, way.global_scale, maxima, way.seed, *scale_strides


def _maxima(x: Tensor, config: TileConfig) -> tuple[Tensor, Tensor]:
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
    """Returns the kernel launches that fill the outputs, in order."""
    rows, columns = x.shape
    # The kernels convert bfloat16 from its bits.
    values = x.view(torch.int16) if x.dtype == torch.bfloat16 else x
    geometry = rows, columns, *x.stride(), config
    # Tiles cover whole squares of 128, so that they reach the padding of swizzled scales.
    squares = ceil_div(rows, 128) * ceil_div(columns, 128)
    grid = (squares * (128 // config.tile) ** 2,)
    options = {"num_warps": 16 if config.tile == 128 else 4, **gpu.OPTIONS}
    steps = []
    row_maxima = column_maxima = None
    if config.measured:
        row_maxima, column_maxima = _maxima(x, config)
        measures_columns = by_columns is not None and column_maxima is not row_maxima
        measuring = values, row_maxima, column_maxima if measures_columns else None, *geometry
        steps.append(Launch(triton_two_way.measure, grid, measuring, options))
    outputs = *_arguments(by_rows, row_maxima), *_arguments(by_columns, column_maxima)
    steps.append(Launch(triton_two_way.quantize, grid, (values, *outputs, *geometry), options))
    return steps


def try_quantizing(x: Tensor, by_rows: OneWay, by_columns: OneWay | None, job: TwoWayJob) -> bool:
    """Quantizes x into `by_rows` and any `by_columns`. Returns False if Triton could not."""
    of_tile = _job_of_tile(job, is_stochastic=by_rows.seed is not None)
    config = _config(job, of_tile, gpu.conversion(of_tile, x.device))
    return gpu.try_launching("two-way quantize", config, _launches(x, by_rows, by_columns, config))
