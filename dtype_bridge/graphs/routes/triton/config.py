"""All that the product's kernel is specialised on, and how that follows from a problem.

A weight is [experts, rows, depth]. Its rows are the result's columns, and the sums run along its
depth, K. Its grid is its matrix of scales, one for each block. A program sums one tile of the
result in steps along K, and several programs may each take a split, which is a share of the steps.
"""

import math
from typing import NamedTuple

import torch

from dtype_bridge._compat.triton import can_convert_fp4_to_bfloat16
from dtype_bridge.graphs.gpus import Ability, Gpu
from dtype_bridge.graphs.routes.stored_matrix import StoredMatrix
from dtype_bridge.tensors.interop.triton import DOT_SCALED_FORMATS
from dtype_bridge.tensors.kernels.triton_codec import Codec, codec_of
from dtype_bridge.tensors.storage import ceil_div, next_power_of_two, pack_size, packed_bytes
from dtype_bridge.tensors.swizzle import padded_grid

# The methods of steps.py. Triton takes a string as a constant, but no enum.
GENERAL = "general"
PACKED = "packed"
FP8_BLOCKS = "fp8_blocks"
DOT_SCALED = "dot_scaled"
WHOLE_ROWS = "whole_rows"

_FP4 = "float4_e2m1fn"
_E4M3 = "float8_e4m3fn"
_E8M0 = "float8_e8m0fnu"
_WARPS_PER_PROCESSOR = 6  # With fewer, too few loads are in flight to use the memory's bandwidth.
_MOST_SPLITS = 16
_BYTES_PER_PARTIAL_SUM = 8  # A float32 is written, and read back.


class Tile(NamedTuple):
    """One program's share of the output, its step along K, and its launch options."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


class MatrixConfig(NamedTuple):
    """A quantized operand [experts, rows, depth], as the kernel addresses it."""

    element: Codec
    scale: Codec | None  # None for float32.
    format: str  # The element's name in `tl.dot_scaled`, if it has one.
    pack: int  # The codes that fill whole bytes.
    pack_bytes: int
    row_bytes: int
    block_rows: int
    block_depth: int
    grid_columns: int
    swizzled: bool
    scales_per_expert: int
    global_scales_per_expert: int


class ProductConfig(NamedTuple):
    """The constants of one compiled product kernel."""

    method: str
    w: MatrixConfig
    x: MatrixConfig | None  # None if the input is high-precision.
    experts: int
    expert_span: int  # A power of two above that.
    columns: int
    depth: int
    activation: str
    # How codes become 16-bit floats: "gpu" is its own instruction, "pairs" is bit work on two codes
    # at once, and "" takes any format.
    decoder: str
    # A code times its scale may overflow float16, so the global scale is applied before the sum.
    overflows_half: bool
    scales_in_half: bool  # A code times its scale is exact in the 16-bit type of x.
    rows_first: bool  # The loop keeps its sums transposed, so that a thread needs few scales of x.
    tile_rows: int
    tile_columns: int
    tile_depth: int
    steps_per_split: int
    splits: int


def matrix_config(matrix: StoredMatrix) -> MatrixConfig:
    """Returns the constants by which the kernel finds a matrix's codes and scales.

    A codec has the constants that decode a format. A pack is the fewest codes that fill whole
    bytes: two 4-bit codes in one byte, or four 6-bit codes in three.
    """
    bits = matrix.element.bits
    grid_rows = ceil_div(matrix.rows, matrix.block_rows)
    grid_columns = ceil_div(matrix.depth, matrix.block_depth)
    if matrix.one_scale or matrix.experts == 1:
        scales_per_expert = 0  # It is a stride, and every expert starts at the same scale.
    elif matrix.swizzled:
        # Swizzled scales are padded to whole tiles of 128 rows by 4 blocks.
        scales_per_expert = math.prod(padded_grid(grid_rows, grid_columns))
    else:
        scales_per_expert = grid_rows * grid_columns
    return MatrixConfig(
        element=codec_of(matrix.element),
        scale=None if matrix.scale.bits == 32 else codec_of(matrix.scale),
        format=DOT_SCALED_FORMATS.get(matrix.element.data_type, ""),
        pack=pack_size(bits),
        pack_bytes=packed_bytes(pack_size(bits), bits),
        row_bytes=packed_bytes(matrix.depth, bits),
        block_rows=matrix.block_rows,
        block_depth=matrix.block_depth,
        grid_columns=grid_columns,
        swizzled=matrix.swizzled,
        scales_per_expert=scales_per_expert,
        global_scales_per_expert=1 if matrix.global_scales > 1 else 0,  # A stride too.
    )


def has_packed_decoder(w: StoredMatrix, dtype: torch.dtype) -> bool:
    """Returns whether ptx.py decodes this weight, four bytes at a time.

    It decodes to bfloat16 alone, and takes no zero point. The weight is NVFP4 or MXFP4, or else
    int4 or E4M3 with blocks so deep that each step along K has just one scale for a row.
    """
    fills_whole_tiles = w.depth % 64 == 0
    if dtype != torch.bfloat16 or w.zero_point or not fills_whole_tiles:
        return False
    if w.element.name == _FP4:
        return (w.scale.name, w.block_depth) in ((_E4M3, 16), (_E8M0, 32))  # NVFP4 or MXFP4.
    has_one_block = w.block_depth >= w.depth
    has_deep_float32_blocks = w.block_depth >= 64 and w.scale.bits == 32
    is_scaled_after_sum = has_one_block or has_deep_float32_blocks
    return w.element.name in ("int4", _E4M3) and is_scaled_after_sum


def _decoder(method: str, w: StoredMatrix, dtype: torch.dtype, gpu: Gpu | None) -> str:
    """Returns the quickest way from the weight's codes to `dtype`.

    That is "gpu" for the GPU's own instruction, "pairs" for bit work on two codes at once, or ""
    for the decoder that takes any format.
    """
    if gpu is None:  # Triton's interpreter runs the kernel.
        return ""
    if dtype.itemsize > 2 or w.zero_point:  # The quick ways give 16 bits, with no zero point.
        return ""
    if w.element.name == _E4M3 and gpu.has(Ability.FP8):
        return "gpu"
    converts_fp4 = gpu.has(Ability.BLOCK_SCALED) and can_convert_fp4_to_bfloat16()
    if method == PACKED and w.element.name == _FP4 and converts_fp4:
        return "gpu"
    return "pairs" if w.element.name in (_FP4, "int4", _E4M3) else ""


def _tile_depth(method: str, w: StoredMatrix, tile: Tile) -> int:
    """Returns the tile's depth, cut down to what the weight's blocks and the method allow.

    It stays within a block of 32 values or more that has a float32 scale. Shallower blocks are
    scaled before the dot, so a tile may hold several. 6-bit codes are limited to a depth of 64.
    """
    depth = tile.depth
    has_several_blocks = w.block_depth < w.depth
    is_scaled_after_each_step = w.scale.bits == 32 and has_several_blocks and w.block_depth >= 32
    if is_scaled_after_each_step:  # A step's sums take one scale, so it may cover only one block.
        depth = min(depth, w.block_depth)
    if w.element.bits == 6:
        depth = min(depth, 64)
    if method == PACKED:  # It loads with no mask, so its tiles have to end with the row.
        depth = math.gcd(depth, w.depth)
    return depth


def _splits(w: StoredMatrix, rows: int, row_tiles: int, tile: Tile, gpu: Gpu | None) -> int:
    """Returns among how many programs each sum should be divided, to fill the GPU.

    `rows` are those of x, which take `row_tiles` tiles. `w.rows` are the result's columns.
    """
    if gpu is None:
        return 1
    # The warps that would run with one program for each tile of the result.
    unsplit_warps = row_tiles * ceil_div(w.rows, tile.columns) * tile.warps
    wanted_splits = next_power_of_two(
        ceil_div(_WARPS_PER_PROCESSOR * gpu.processors, unsplit_warps)
    )
    # Each split writes and reads a partial sum for every row. In one column, those must take no
    # more bytes than the weight's codes. A row has one expert, so few rows read few experts.
    used_experts = min(w.experts, rows)
    code_bytes_per_column = packed_bytes(w.depth, w.element.bits) * used_experts
    affordable_splits = code_bytes_per_column // (_BYTES_PER_PARTIAL_SUM * rows)
    return max(min(wanted_splits, affordable_splits, _MOST_SPLITS), 1)


def row_tiles_of(rows: int, experts: int | None, tile_rows: int) -> int:
    """Returns a number of row tiles that is enough, however the rows are divided among the experts.

    Experts share no tile, so each may add one: 40 rows take 2 tiles of 32, but 3 if an expert ends
    at row 3. `experts` is None for a product that is not grouped.
    """
    ungrouped_tiles = ceil_div(rows, tile_rows)
    if experts is None:
        return ungrouped_tiles
    return min(ungrouped_tiles + experts, rows)  # A tile has at least one row.


def _fits_float16(w: StoredMatrix) -> bool:
    """Returns whether the largest code times the largest scale is finite in float16."""
    return w.element.max * w.scale.max <= torch.finfo(torch.float16).max


def _needs_global_scale_early(w: StoredMatrix, tile_depth: int) -> bool:
    """Returns whether a step's scaled codes could overflow float16 without the global scale."""
    # If a step covers several blocks, their scales go on the codes, and not on the step's sums.
    is_scaled_before_sum = w.block_depth < min(tile_depth, w.depth)
    has_global_scale = w.global_scales > 0
    return has_global_scale and is_scaled_before_sum and not _fits_float16(w)


def _scales_exactly_in(dtype: torch.dtype, w: StoredMatrix) -> bool:
    """Returns whether a code times its scale is exact in this 16-bit type."""
    has_few_digits = w.scale.bits == 8  # Such as E8M0 or E4M3, and not float32.
    is_in_range = dtype == torch.bfloat16 or _fits_float16(w)
    return has_few_digits and is_in_range


def product_config(
    method: str,
    w: StoredMatrix,
    x: StoredMatrix | None,
    rows: int,
    dtype: torch.dtype,
    activation: str | None,
    tile: Tile,
    gpu: Gpu | None,
) -> ProductConfig:
    """Returns the kernel's constants for one tile.

    `method` names the kernel's inner loop, such as GENERAL. `rows` counts the rows of the input.
    `dtype` is what the weight is upcast to, and `x` is given if both stay quantized. `gpu` is None
    under Triton's interpreter.
    """
    tile_depth = _tile_depth(method, w, tile)
    step_count = ceil_div(w.depth, tile_depth)
    experts_if_grouped = w.experts if w.experts > 1 else None
    row_tiles = row_tiles_of(rows, experts_if_grouped, tile.rows)
    wanted_splits = _splits(w, rows, row_tiles, tile, gpu)  # Programs that share one tile's steps.
    steps_per_split = ceil_div(step_count, wanted_splits)
    return ProductConfig(
        method=method,
        w=matrix_config(w),
        x=None if x is None else matrix_config(x),
        experts=w.experts,
        expert_span=1 << w.experts.bit_length(),  # The least power of two above `experts`.
        columns=w.rows,
        depth=w.depth,
        activation=activation or "",
        decoder=_decoder(method, w, dtype, gpu),
        overflows_half=method == GENERAL and _needs_global_scale_early(w, tile_depth),
        scales_in_half=_scales_exactly_in(dtype, w),
        rows_first=method == FP8_BLOCKS and tile.rows >= 64,
        tile_rows=tile.rows,
        tile_columns=tile.columns,
        tile_depth=tile_depth,
        steps_per_split=steps_per_split,
        # Counted again, since rounding the steps up may have left the last splits with none.
        splits=ceil_div(step_count, steps_per_split),
    )


def _dot_scaled_tiles(rows: int, has_async_mma: bool, is_gated: bool) -> list[Tile]:
    """Returns the one tile for MX or NVFP4 operands, whose scales the tensor cores apply."""
    if has_async_mma:  # tcgen05 scales tiles of no other size.
        warps = 8 if is_gated else 4
        return [Tile(128, 128, 128, warps=warps, stages=3)]
    height = 32 if rows <= 32 else 64
    return [Tile(height, 128, 128, warps=4, stages=3)]


def _eight_bit_tiles(rows: int, has_async_mma: bool, is_gated: bool) -> list[Tile]:
    """Returns the tiles for FP8 or int8 operands that are multiplied as they are."""
    if rows <= 16:  # With fewer than 4 warps, Hopper and Blackwell upcast FP8 to float16.
        return [Tile(16, 64, 128, warps=4, stages=4), Tile(16, 128, 128, warps=4, stages=4)]
    width = 64 if is_gated else 128
    warps = 4 if has_async_mma else 8  # mma.sync keeps its operands in registers too.
    return [Tile(64, width, 128, warps=warps, stages=3), Tile(128, 128, 128, warps=8, stages=3)]


def _tiles_for_few_rows(method: str, w: StoredMatrix, rows: int) -> list[Tile]:
    """Returns the tiles for up to 16 rows, where reading the weight takes all the time.

    A Tile's first three numbers are its rows of x, its output columns, and its depth along K.
    """
    if method != PACKED:
        return [
            Tile(16, 32, 256, warps=2, stages=3),
            Tile(16, 16, 256, warps=1, stages=3),
            Tile(16, 64, 128, warps=4, stages=4),
        ]
    height = 8 if rows <= 8 else 16
    if w.element.name == "int4":
        return [Tile(height, 128, 128, warps=2, stages=3), Tile(height, 64, 128, warps=2, stages=4)]
    return [Tile(height, 64, 256, warps=2, stages=3), Tile(height, 32, 256, warps=2, stages=4)]


def _tiles_for_many_rows(rows: int, has_async_mma: bool, is_gated: bool) -> list[Tile]:
    """Returns the tiles for more than 16 rows, by a weight that is upcast to 16 bits.

    A Tile's first three numbers are its rows of x, its output columns, and its depth along K.
    A GPU with no asynchronous MMA uses mma.sync, which holds both operands in registers.
    """
    if rows <= 64 and (has_async_mma or is_gated):
        return [Tile(64, 64, 128, warps=4, stages=3), Tile(32, 64, 128, warps=4, stages=4)]
    if rows <= 64:  # With mma.sync, a deeper tile spills registers on some versions of Triton.
        return [Tile(64, 128, 32, warps=4, stages=4), Tile(32, 64, 128, warps=4, stages=4)]
    if is_gated:  # Two tiles of sums have to fit in the registers.
        return [Tile(64, 128, 64, warps=8, stages=3)]
    if has_async_mma:
        return [Tile(128, 128, 64, warps=8, stages=3), Tile(64, 128, 64, warps=8, stages=4)]
    # With mma.sync, the warps that share a column each decode it, so there are fewer of them.
    return [Tile(64, 128, 32, warps=4, stages=4), Tile(128, 128, 64, warps=8, stages=3)]


def tiles_for(
    method: str, w: StoredMatrix, rows: int, dtype: torch.dtype, gpu: Gpu | None, is_gated: bool
) -> list[Tile]:
    """Returns the tiles to try, in the order of their kernels' instruction counts, best first.

    `rows` is the number of input rows, or for a stack of experts the average number for each.
    """
    has_async_mma = gpu is not None and gpu.has(Ability.ASYNC_MMA)
    if method == DOT_SCALED:
        return _dot_scaled_tiles(rows, has_async_mma, is_gated)
    if method in (FP8_BLOCKS, WHOLE_ROWS):
        return _eight_bit_tiles(rows, has_async_mma, is_gated)
    if dtype == torch.float32 and gpu is not None:  # Full float32 has no tensor cores.
        return [Tile(16, 64, 16, warps=4, stages=2)]
    if rows <= 16:
        return _tiles_for_few_rows(method, w, rows)
    return _tiles_for_many_rows(rows, has_async_mma, is_gated)
