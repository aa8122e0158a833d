"""Adds a residual, normalizes and quantizes. Each program takes one row."""

from typing import NamedTuple

import triton
import triton.language as tl

from dtype_bridge.tensors.kernels.triton_kernels import (
    QuantizeConfig,
    clear_padding,
    swizzled_index,
)
from dtype_bridge.tensors.kernels.triton_rows import codes_and_scales


class NormConfig(NamedTuple):
    columns: int
    span: int  # The next power of two.
    centers: bool  # Whether the mean is subtracted first, as in layer_norm.
    quantizing: QuantizeConfig | None  # Its `swizzled` and `pads_scales` apply.


@triton.jit
def _store_codes(out: tl.tensor, codes: tl.tensor, row: tl.tensor, config: tl.constexpr) -> None:
    """Stores a row's packed codes [blocks, bytes], without the padding past its columns."""
    quantizing: tl.constexpr = config.quantizing
    codes_per_byte: tl.constexpr = quantizing.pack
    block_bytes: tl.constexpr = quantizing.size // codes_per_byte
    row_bytes: tl.constexpr = (config.columns + codes_per_byte - 1) // codes_per_byte
    block = tl.arange(0, quantizing.pieces)[:, None]
    byte = block * block_bytes + tl.arange(0, block_bytes)[None, :]
    tl.store(out + row * row_bytes + byte, codes.to(tl.uint8), byte < row_bytes)


@triton.jit
def _store_scales(
    scales: tl.tensor, block_scales: tl.tensor, row: tl.tensor, config: tl.constexpr
) -> None:
    """Stores a row's scales [blocks, 1], without those of the blocks past its columns."""
    quantizing: tl.constexpr = config.quantizing
    block_count: tl.constexpr = (config.columns + quantizing.size - 1) // quantizing.size
    block = tl.arange(0, quantizing.pieces)[:, None]
    if quantizing.swizzled:
        band = row // 128  # Swizzled scales lie in tiles of 128 rows.
        index = swizzled_index(band, row, block, block_count)
    else:
        index = row * block_count + block
    tl.store(scales + index, block_scales, block < block_count)
    if quantizing.pads_scales:
        # This zeroes the unused part of the tiles, for 1 matrix with a row for each program.
        clear_padding(scales, 1, tl.num_programs(0), block_count)


@triton.jit
def _store_quantized(
    y: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    given_scale: tl.tensor,
    own_scale: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Quantizes this program's row `y`, and stores its codes in `out` and its scales in `scales`.

    `y` is float32 [span], padded with zeros past the columns. If the whole tensor has a
    `given_scale`, the program of row 0 copies it to `own_scale`.
    """
    quantizing: tl.constexpr = config.quantizing
    row = tl.program_id(0).to(tl.int64)
    tensor_scale = tl.full((), 1.0, tl.float32)
    if given_scale is not None:
        tensor_scale = tl.load(given_scale)
        tl.store(own_scale, tensor_scale, row == 0)
    # The padded row is `pieces` blocks of `size` values. The 0.0 below is the zero point.
    blocks = tl.reshape(y, (quantizing.pieces, quantizing.size))
    codes, block_scales = codes_and_scales(blocks, tensor_scale, 0.0, quantizing)
    _store_codes(out, codes, row, config)
    if scales is not None:  # It is None if `given_scale` is the only scale.
        _store_scales(scales, block_scales, row, config)


@triton.jit
def normalize(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    given_scale: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    own_scale: tl.tensor,
    eps: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Writes one row of x + residual to `total`, and the norm of that row to `out`.

    x is [rows, columns], and `weight` and `bias` are [columns]. Without a residual, `total` is
    None. If the result is quantized, `out` gets its codes and `scales` its scales. `given_scale` is
    the caller's scale for the whole result, and `own_scale` gets a copy of it.
    """
    column = tl.arange(0, config.span)
    is_inside = column < config.columns
    place = tl.program_id(0).to(tl.int64) * config.columns + column
    values = tl.load(x + place, is_inside, other=0).to(tl.float32)
    if residual is not None:
        summed = values + tl.load(residual + place, is_inside, other=0).to(tl.float32)
        # The norm is of the sum as it is stored, and not of the float32 one.
        rounded = summed.to(total.dtype.element_ty)
        tl.store(total + place, rounded, is_inside)
        values = rounded.to(tl.float32)
    if config.centers:
        mean = tl.sum(values) / config.columns
        values = tl.where(is_inside, values - mean, 0.0)
    mean_square = tl.sum(values * values) / config.columns
    y = values * tl.rsqrt(mean_square + eps)
    if weight is not None:
        y *= tl.load(weight + column, is_inside, other=0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + column, is_inside, other=0).to(tl.float32)
    if config.quantizing is None:
        tl.store(out + place, y.to(out.dtype.element_ty), is_inside)
    else:
        _store_quantized(tl.where(is_inside, y, 0.0), out, scales, given_scale, own_scale, config)
