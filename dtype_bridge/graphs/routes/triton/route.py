"""Triton's offer: a weight-only product that stages no weight, with tiles for decoding and prefill."""

import functools
import importlib
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.registry import is_available
from dtype_bridge.graphs.cards import Target
from dtype_bridge.graphs.operator import Arithmetic, compute_dtype, widened
from dtype_bridge.graphs.problem import Problem, spec_of
from dtype_bridge.graphs.routes.cost import count_launch
from dtype_bridge.graphs.routes.route import (
    Kernel,
    Offer,
    Widening,
    computed_with,
    fusion_of,
    why_emulated,
)
from dtype_bridge.graphs.routes.stored import StoredMatrix, stored_matrix
from dtype_bridge.tensors.storage import as_bytes, ceil_div, pack_size, packed_bytes
from dtype_bridge.tensors.swizzle import padded_grid

NAME = "triton"


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# Up to so many rows for each expert -> the tiles to try. Decoding needs many small programs, to keep
# enough loads in flight.
_TILES = {
    16: [Tile(16, 32, 256, 2, 3), Tile(16, 16, 256, 1, 3), Tile(16, 64, 128, 4, 4)],
    64: [Tile(64, 64, 128, 4, 3), Tile(32, 64, 128, 4, 4)],
    math.inf: [Tile(128, 128, 64, 8, 3), Tile(64, 128, 64, 8, 4)],
}
_FLOAT32_TILES = [Tile(16, 64, 16, 4, 2)]  # Full float32 has no tensor cores.


def _modules() -> tuple[Any, Any]:
    """Triton is slow to import, and absent beside torch's CPU build."""
    names = "graphs.routes.triton.kernel", "tensors.kernels.triton_launch"
    kernel, launch = (importlib.import_module(f"dtype_bridge.{name}") for name in names)
    return kernel, launch


def _recipe(w: StoredMatrix, tile: Tile) -> Any:
    kernel, launch = _modules()
    height, width = w.block
    grid = ceil_div(w.rows, height), ceil_div(w.depth, width)
    return kernel.Recipe(
        element=launch.codec_of(w.element),
        scale=None if w.scale.bits == 32 else launch.codec_of(w.scale),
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
        levels=int(w.levels > 1),
        swizzled=w.swizzled,
        tile_rows=tile.rows,
        tile_columns=tile.columns,
        # A float32 scale is applied to the sums, so a tile stays within its block.
        tile_depth=min(tile.depth, width)
        if w.scale.bits == 32 and grid[1] > 1 and width >= 32
        else tile.depth,
    )


def _arithmetic(tile: Tile, dtype: torch.dtype, card: int | None, problem: Problem) -> Arithmetic:
    """With a `card`, a launch on meta tensors compiles the kernel for it."""
    kernel, launch = _modules()
    products = problem.operator.products(problem.options, problem.samples)
    recipes = {spec_of(w): _recipe(stored_matrix(w), tile) for _, w, _ in products}  # type: ignore[arg-type]
    only = next(iter(recipes.values())) if len(recipes) == 1 else None
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    leading = products[0].x.shape[:-1]
    rows, shape = math.prod(leading), (*leading, products[0].w.shape[-2])

    def multiply(x: Any, w: Any, offsets: Any, bias: Any, out_dtype: torch.dtype) -> Tensor:
        recipe, x = only or recipes[spec_of(w)], widened(x, dtype).contiguous()
        kind = torch.float32 if x.is_cpu else out_dtype  # The interpreter truncates to bfloat16.
        out = (torch.empty if offsets is None else torch.zeros)(
            size=shape, dtype=kind, device=x.device
        )
        tensors = [None if t is None else as_bytes(t) for t in (w.data, w.scale, w.zero_point)]
        added = None if bias is None else (bias.float() if x.is_cpu else bias).contiguous()
        arguments = (
            x,
            *tensors,
            w.global_scale,
            offsets if offsets is None else offsets.contiguous(),
            added,
            out,
            rows,
            recipe,
        )
        if x.is_meta:
            count_launch()
            if card is not None:
                launch.compile_for(card, kernel.multiply, arguments, options)
        else:
            # Each expert may end in a tile that it does not fill.
            tiles = ceil_div(rows, tile.rows) + (
                0 if offsets is None else min(recipe.experts, rows)
            )
            launch.launch(
                kernel.multiply, (tiles, ceil_div(shape[-1], tile.columns)), arguments, options
            )
        return widened(out, out_dtype)

    return Arithmetic(dtype, multiply)


def _takes(w: StoredMatrix | None) -> bool:
    if w is None:
        return False
    width = w.block[1]
    whole_blocks = width >= w.depth or (width >= 16 and width & (width - 1) == 0)
    return (
        w.element.bits in (2, 4, 6, 8)
        and whole_blocks
        and w.rows < 2**20
        and w.rows * w.depth < 2**31
    )


def _kernels(problem: Problem, target: Target, dtype: torch.dtype) -> Iterator[Kernel]:
    x, w, offsets = problem.operator.products(problem.options, problem.samples)[0]
    rows = ceil_div(math.prod(x.shape[:-1]), 1 if offsets is None else w.shape[0])
    tiles = next(tiles for most, tiles in _TILES.items() if rows <= most)
    for tile in _FLOAT32_TILES if dtype == torch.float32 and target.card else tiles:
        if target.card is not None and not target.is_real_card:
            computed_with(functools.partial(_arithmetic, tile, dtype, target.card.version))(
                problem
            )(problem.samples, None)
        name = "x".join(map(str, tile[:3]))
        key = repr((name, dtype, spec_of(w), problem.operator.name, problem.options))
        yield Kernel(
            name, computed_with(functools.partial(_arithmetic, tile, dtype, None)), None, key
        )


def offers(problem: Problem, target: Target) -> Iterator[Offer]:
    interpreted = target.card is None and os.environ.get("TRITON_INTERPRET") == "1"
    if not (interpreted or (target.card is not None and target.card.version >= 800)):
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
        yield Offer(
            "weight-only", Widening.IN_REGISTERS, fusion_of(problem), why_emulated(factors), kernels
        )
