"""Triton's candidates for matmul, linear, gated_linear and grouped_linear."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.graphs.gpus import Ability, Gpu, Target
from dtype_bridge.graphs.ops import buckets, epilogue
from dtype_bridge.graphs.ops.operands import Operand, Operands, compute_dtype, name_of, values_of
from dtype_bridge.graphs.routes.stored_matrix import StoredMatrix, stored_matrix
from dtype_bridge.graphs.routes.triton import config as configs
from dtype_bridge.graphs.routes.triton import kernel
from dtype_bridge.graphs.routes.triton.config import ProductConfig, Tile
from dtype_bridge.graphs.routes.triton.launcher import Launcher
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import (
    Candidate,
    Fusion,
    Kernel,
    Run,
    Upcast,
    why_emulated,
    why_native,
)
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import WIDE_FLOATS, ceil_div
from dtype_bridge.tensors.views import shapes

_ABSENT_WEIGHT = None, None, None, None
_FEW_ROWS = 16
_TENSOR_CORES = {"int8": Ability.INT8, "float8_e4m3fn": Ability.FP8}


class _Approach(NamedTuple):
    """What a candidate's kernels have in common."""

    method: str
    w: StoredMatrix
    x: StoredMatrix | None  # None if the input is upcast, or is high-precision already.
    dtype: torch.dtype  # What the operands are upcast to.
    is_fused: bool  # If not, the kernel writes float32 sums and torch finishes them.


def _is_fusible(problem: Problem) -> bool:
    output, bias = problem.outputs[0], problem.sample_named("bias")
    has_plain_output = (
        output.scheme is None and output.dtype in WIDE_FLOATS and not problem.options.amax
    )
    *experts, columns, _ = problem.products[0].w.shape
    return has_plain_output and (bias is None or tuple(bias.shape) == (*experts, columns))


def _as_stored_rows(x: QuantizedTensor) -> QuantizedTensor:
    """Returns an input as one contiguous matrix, with a scale for each row of each block."""
    return shapes.with_row_scales(buckets.as_matrix(x)).contiguous()


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _prepare(
    approach: _Approach,
    config: ProductConfig,
    tile: Tile,
    compile_for: Gpu | None,
    problem: Problem,
) -> Run:
    operator, options, output = problem.operator, problem.options, problem.outputs[0]
    assert isinstance(operator, epilogue.ProductOperator)
    places = {name: place for place, name in enumerate(operator.operand_names)}
    up_place, offsets_place = places.get("up"), places.get("offsets")
    bias_place = places.get("bias") if approach.is_fused else None
    residual_place = places.get("residual") if approach.is_fused else None
    keeps_x, dtype, is_fused = approach.x is not None, approach.dtype, approach.is_fused

    rows = math.prod(output.shape[:-1])
    experts = None if offsets_place is None else config.experts
    row_tiles = configs.row_tiles_of(rows, experts, config.tile_rows)
    column_tiles = ceil_div(config.columns, config.tile_columns)
    launch = Launcher(
        kernel.multiply,
        (row_tiles, column_tiles, config.splits),
        tile.warps,
        tile.stages,
        compile_for,
    )
    partial_sums = len(problem.products) * config.splits * rows * config.columns
    workspace_size = (2 * row_tiles * column_tiles + partial_sums,) if config.splits > 1 else None
    shape, out_dtype = output.shape, output.dtype if is_fused else torch.float32

    # Every token of every layer comes this way, so it makes no view and calls few functions.
    def run(operands: Operands, out: Tensor | None) -> list[Operand]:
        given: Any = operands
        x, w = given[0], given[1]
        of_x: tuple[Tensor | None, ...]
        if keeps_x:
            x = _as_stored_rows(x)
            of_x = x.data, x.scale, x.global_scale
        else:
            of_x = values_of(x, dtype).contiguous(), None, None
        of_up: tuple[Tensor | None, ...] = _ABSENT_WEIGHT
        if up_place is not None:
            up = given[up_place]
            of_up = up.data, up.scale, up.global_scale, up.zero_point
        device = of_x[0].device
        if out is None or not is_fused:
            out = torch.empty(size=shape, dtype=out_dtype, device=device)
        workspace = None
        if workspace_size is not None:
            workspace = torch.empty(size=workspace_size, dtype=torch.float32, device=device)
        offsets = None if offsets_place is None else given[offsets_place].contiguous()
        bias = None if bias_place is None else _contiguous(given[bias_place])
        residual = None if residual_place is None else _contiguous(given[residual_place])
        of_w = w.data, w.scale, w.global_scale, w.zero_point
        launch((*of_x, *of_w, *of_up, offsets, bias, residual, out, workspace, rows, config))
        return [out] if is_fused else operator.finish(options, out, operands)

    return run


def _kernels(approach: _Approach, problem: Problem, target: Target) -> Iterator[Kernel]:
    method, w, x, dtype, is_fused = approach
    rows = math.prod(problem.outputs[0].shape[:-1])
    # The gate's activation comes before the other product, so it is always in the kernel.
    is_gated = len(problem.products) > 1
    activation = problem.options.activation if is_fused or is_gated else None
    tile_rows = ceil_div(rows, w.experts)
    for tile in configs.tiles_for(method, w, tile_rows, dtype, target.gpu, is_gated):
        config = configs.product_config(method, w, x, rows, dtype, activation, tile, target.gpu)
        if target.device is None:
            _prepare(approach, config, tile, target.gpu, problem)(problem.samples, None)
        name = f"{tile.rows}x{tile.columns}x{config.tile_depth}"
        key = repr((config, tile, dtype, problem.operator.name, problem.options))
        yield Kernel(name, functools.partial(_prepare, approach, config, tile, None), key=key)


def _takes(w: StoredMatrix) -> bool:
    is_power_of_two = w.block_depth & (w.block_depth - 1) == 0
    has_whole_blocks = w.block_depth >= w.depth or (w.block_depth >= 16 and is_power_of_two)
    is_small_enough = w.rows < 2**20 and w.rows * w.depth < 2**31
    return w.element.bits in (2, 4, 6, 8) and has_whole_blocks and is_small_enough


def _multiplies_whole_rows(x: StoredMatrix, w: StoredMatrix, gpu: Gpu) -> bool:
    """For a few rows, which other routes would pad, or whose one scale they would repeat."""
    for matrix in x, w:
        if matrix.block_depth < matrix.depth or matrix.zero_point or matrix.scale.bits != 32:
            return False
    ability = _TENSOR_CORES.get(x.element.name) if x.element == w.element else None
    sizes_fit = x.rows <= _FEW_ROWS and w.depth % 128 == 0 and w.depth <= 2**16
    return ability is not None and gpu.has(ability) and sizes_fit


def _native_method(x: StoredMatrix, w: StoredMatrix, is_grouped: bool, gpu: Gpu) -> str | None:
    if not is_grouped and _multiplies_whole_rows(x, w, gpu):
        return configs.WHOLE_ROWS
    x_format, w_format = configs.matrix_config(x).format, configs.matrix_config(w).format
    if not x_format or not w_format or w.depth % 128 or x.block_depth != w.block_depth:
        return None
    if x.global_scales > 1 or x.rows * x.depth >= 2**35:
        return None
    if x.element.bits == w.element.bits == 8 and w.block_depth == 128:
        return configs.FP8_BLOCKS if gpu.has(Ability.FP8) else None
    blocks = {(x.scale.name, x.block_depth), (w.scale.name, w.block_depth)}
    is_mx = blocks == {("float8_e8m0fnu", 32)}
    is_nvfp4 = blocks == {("float8_e4m3fn", 16)} and x_format == w_format == "e2m1"
    if not (is_mx or is_nvfp4) or not gpu.has(Ability.BLOCK_SCALED):
        return None
    if x.element.bits != w.element.bits:  # With mma.sync, Triton would upcast a mixed pair.
        return configs.DOT_SCALED if gpu.has(Ability.ASYNC_MMA) else None
    # For dense operands, cuBLASLt and cuDNN have tuned kernels that read them in place.
    return configs.DOT_SCALED if is_grouped else None


def _candidate(
    approach: _Approach, upcast: Upcast, reason: str, problem: Problem, target: Target
) -> Candidate:
    fusion = Fusion.WHOLE if approach.is_fused else Fusion.PRODUCTS
    kernels = functools.partial(_kernels, approach, problem, target)
    return Candidate(approach.method, upcast, fusion, reason, kernels)


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    w, *others = {stored_matrix(product.w) for product in problem.products}
    x, dtype = problem.factors[0], compute_dtype(problem.factors)
    if w is None or others or not _takes(w) or math.prod(x.shape[:-1]) >= 2**31:
        return
    after_weight = list(problem.samples)[2:]
    dtypes = [each.dtype for each in (x, *after_weight) if each is not None]
    if torch.float64 in (*dtypes, problem.outputs[0].dtype):
        return
    is_fused = _is_fusible(problem)
    if target.gpu is not None and isinstance(x, QuantizedTensor) and buckets.has_rows(x):
        stored_x = stored_matrix(_as_stored_rows(x))
        is_grouped = problem.products[0].offsets is not None
        if stored_x is not None and (method := _native_method(stored_x, w, is_grouped, target.gpu)):
            reason = why_native(" by ".join(dict.fromkeys(map(name_of, problem.factors))))
            yield _candidate(
                _Approach(method, w, stored_x, dtype, is_fused),
                Upcast.NONE,
                reason,
                problem,
                target,
            )
    if target.gpu is None:  # Triton's interpreter has no 16-bit arithmetic to rely on.
        dtype, is_fused = torch.float32, is_fused and problem.outputs[0].dtype == torch.float32
    method = configs.PACKED if configs.has_packed_decoder(w, dtype) else configs.GENERAL
    reason = why_emulated(problem.factors)
    yield _candidate(
        _Approach(method, w, None, dtype, is_fused), Upcast.IN_REGISTERS, reason, problem, target
    )
