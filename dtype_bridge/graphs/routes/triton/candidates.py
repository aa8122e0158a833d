"""Triton's candidate: a fused weight-only product, with tiles for decoding and for prefill."""

import functools
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.registry import is_available
from dtype_bridge.graphs.gpus import Target
from dtype_bridge.graphs.ops.arithmetic import Arithmetic
from dtype_bridge.graphs.ops.operands import compute_dtype, values_of
from dtype_bridge.graphs.routes.cost import count_launch
from dtype_bridge.graphs.routes.stored_matrix import StoredMatrix, stored_matrix
from dtype_bridge.graphs.runtime.problem import Problem, spec_of
from dtype_bridge.graphs.runtime.route import (
    Candidate,
    Kernel,
    Upcast,
    computed_with,
    fusion_of,
    why_emulated,
)
from dtype_bridge.tensors.storage import as_bytes, ceil_div, pack_size, packed_bytes
from dtype_bridge.tensors.swizzle import padded_grid

NAME = "triton"


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# The tiles to try, by the most rows an expert has. Decoding needs many small programs, to keep
# enough loads in flight.
_TILES = {
    16: [Tile(16, 32, 256, 2, 3), Tile(16, 16, 256, 1, 3), Tile(16, 64, 128, 4, 4)],
    64: [Tile(64, 64, 128, 4, 3), Tile(32, 64, 128, 4, 4)],
    math.inf: [Tile(128, 128, 64, 8, 3), Tile(64, 128, 64, 8, 4)],
}
# With mma.sync, the warps that share a column each decode it, so there are fewer of them.
_OLDER_PREFILL_TILES = [Tile(64, 128, 32, 4, 4), Tile(128, 128, 64, 8, 3)]
_FLOAT32_TILES = [Tile(16, 64, 16, 4, 2)]  # Full float32 has no tensor cores.


def _decoder(w: StoredMatrix, dtype: torch.dtype, capability: int) -> str:
    if dtype.itemsize > 2 or w.zero_point:
        return ""
    if w.element.name == "float8_e4m3fn" and capability >= 890:
        return "card"
    return "pairs" if w.element.name in ("float4_e2m1fn", "int4", "float8_e4m3fn") else ""


def _config(w: Any, tile: Tile, dtype: torch.dtype, capability: int) -> Any:
    from dtype_bridge.graphs.routes.triton.kernel import ProductConfig
    from dtype_bridge.tensors.kernels.triton_codec import codec_of

    height, width = w.block_rows, w.block_depth
    grid = ceil_div(w.rows, height), ceil_div(w.depth, width)
    # A float32 scale is applied to the sums, so a tile stays within its block.
    within_block = w.scale.bits == 32 and grid[1] > 1 and width >= 32
    depth = min(tile.depth, width if within_block else 64 if w.element.bits == 6 else 256)
    scaled_early = width < depth and grid[1] > 1
    fits_half = w.element.max * w.scale.max <= 65504
    return ProductConfig(
        element=codec_of(w.element),
        scale=None if w.scale.bits == 32 else codec_of(w.scale),
        pack=pack_size(w.element.bits),
        pack_bytes=packed_bytes(pack_size(w.element.bits), w.element.bits),
        experts=w.experts,
        expert_span=max(1 << (w.experts - 1).bit_length(), 2),
        columns=w.rows,
        depth=w.depth,
        row_bytes=packed_bytes(w.depth, w.element.bits),
        block_rows=height,
        block_depth=width,
        grid_columns=grid[1],
        cells=0 if w.one_scale else math.prod(padded_grid(*grid) if w.swizzled else grid),
        levels=int(w.global_scales > 1),
        overflows_half=bool(w.global_scales) and scaled_early and not fits_half,
        scales_in_half=w.scale.bits == 8 and (dtype == torch.bfloat16 or fits_half),
        decoder=_decoder(w, dtype, capability),
        swizzled=w.swizzled,
        tile_rows=tile.rows,
        tile_columns=tile.columns,
        tile_depth=depth,
    )


def _arithmetic(
    tile: Tile, dtype: torch.dtype, capability: int, problem: Problem, compiles: bool = False
) -> Arithmetic:
    """If it `compiles`, a launch on meta tensors compiles the kernel for the GPU."""
    # Triton is slow to import, and absent beside torch's CPU build.
    from dtype_bridge.graphs.routes.triton import kernel
    from dtype_bridge.tensors.kernels.triton_launch import Launch

    products = problem.operator.products(problem.options, problem.samples)
    configs = {spec_of(p.w): _config(stored_matrix(p.w), tile, dtype, capability) for p in products}
    only = next(iter(configs.values())) if len(configs) == 1 else None
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    x, w, offsets, _ = products[0]
    rows, shape = math.prod(x.shape[:-1]), (*x.shape[:-1], w.shape[-2])
    ragged = 0 if offsets is None else min(w.shape[0], rows)  # Each expert may end inside a tile.
    grid = ceil_div(rows, tile.rows) + ragged, ceil_div(shape[-1], tile.columns)
    allocate = torch.empty if offsets is None else torch.zeros

    def multiply(x: Any, w: Any, offsets: Any, bias: Any, out_dtype: torch.dtype) -> Tensor:
        x, kind = values_of(x, dtype).contiguous(), out_dtype
        if not capability:  # The interpreter truncates to bfloat16.
            kind, bias = torch.float32, None if bias is None else bias.float()
        out = allocate(size=shape, dtype=kind, device=x.device)
        stored = [None if t is None else as_bytes(t) for t in (w.data, w.scale, w.zero_point)]
        others = [None if t is None else t.contiguous() for t in (offsets, bias)]
        arguments = x, *stored, w.global_scale, *others, out, rows, only or configs[spec_of(w)]
        launch = Launch(kernel.multiply, grid, arguments, options)
        if not x.is_meta:
            launch.run()
        elif compiles:
            launch.compile_for(capability)
        else:
            count_launch()
        return values_of(out, out_dtype)

    return Arithmetic(dtype, multiply)


def _takes(w: StoredMatrix | None) -> bool:
    if w is None:
        return False
    width = w.block_depth
    whole_blocks = width >= w.depth or (width >= 16 and width & (width - 1) == 0)
    return (
        w.element.bits in (2, 4, 6, 8)
        and whole_blocks
        and w.rows < 2**20
        and w.rows * w.depth < 2**31
    )


def _kernels(problem: Problem, target: Target, dtype: torch.dtype) -> Iterator[Kernel]:
    x, w, offsets, _ = problem.operator.products(problem.options, problem.samples)[0]
    rows = ceil_div(math.prod(x.shape[:-1]), 1 if offsets is None else w.shape[0])
    tiles = next(tiles for most, tiles in _TILES.items() if rows <= most)
    capability = target.gpu.capability if target.gpu else 0
    if rows > 64 and capability // 100 not in (9, 10):
        tiles = _OLDER_PREFILL_TILES
    for tile in _FLOAT32_TILES if dtype == torch.float32 and capability else tiles:
        arithmetic = functools.partial(_arithmetic, tile, dtype, capability)
        if target.device is None:
            compiling = arithmetic(problem, compiles=True)
            problem.operator.compute(problem.options, problem.samples, compiling)
        name = "x".join(map(str, tile[:3]))
        key = repr((name, dtype, spec_of(w), problem.operator.name, problem.options))
        yield Kernel(name, computed_with(arithmetic), None, key)


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    interpreted = target.gpu is None and os.environ.get("TRITON_INTERPRET") == "1"
    if not (interpreted or (target.gpu is not None and target.gpu.capability >= 800)):
        return
    operator, samples = problem.operator, problem.samples
    products, factors = operator.products(problem.options, samples), operator.factors(samples)
    dtype = compute_dtype(factors)
    if (
        not products
        or torch.float64 in (dtype, problem.outputs[0].dtype)
        or math.prod(samples[0].shape[:-1]) >= 2**31
    ):
        return
    if all(_takes(stored_matrix(product.w)) for product in products) and is_available("triton"):
        dtype = (
            torch.float32 if interpreted and dtype == torch.bfloat16 else dtype
        )  # It has no bfloat16 arithmetic.
        kernels = functools.partial(_kernels, problem, target, dtype)
        yield Candidate(
            "weight-only", Upcast.IN_REGISTERS, fusion_of(problem), why_emulated(factors), kernels
        )
