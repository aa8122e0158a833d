"""Triton's candidates for matmul, linear, gated_linear and grouped_linear.

A `StoredMatrix` is the layout of a quantized operand [experts, rows, depth], where the sums run
along the depth. A method is one of the kernel's inner loops, which steps.py holds. A described GPU
is absent, so kernels are only compiled for it, on `problem.samples`: the operands as meta tensors.
"""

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

_ABSENT_WEIGHT = None, None, None, None  # Its codes, scales, global scale and zero points.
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
    """Returns whether the kernel can add this bias and write this output by itself."""
    output = problem.outputs[0]
    if output.scheme is not None or output.dtype not in WIDE_FLOATS or problem.options.amax:
        return False
    bias = problem.sample_named("bias")
    *experts, columns, _depth = problem.products[0].w.shape  # A single matrix has no experts.
    return bias is None or tuple(bias.shape) == (*experts, columns)


def _as_stored_rows(x: QuantizedTensor) -> QuantizedTensor:
    """Returns the input [..., K] as the contiguous matrix [rows, K] that the kernel reads.

    The scale of a 2-D block is repeated for each of its rows: blocks of 128 x 128 become 1 x 128.
    """
    return shapes.with_row_scales(buckets.as_matrix(x)).contiguous()


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _grid(config: ProductConfig, rows: int, is_grouped: bool) -> tuple[int, int, int]:
    """Returns the kernel's grid: tiles of rows, tiles of columns, and splits of K."""
    experts = config.experts if is_grouped else None
    row_tiles = configs.row_tiles_of(rows, experts, config.tile_rows)
    column_tiles = ceil_div(config.columns, config.tile_columns)
    return row_tiles, column_tiles, config.splits


def _workspace_size(grid: tuple[int, int, int], sum_count: int) -> tuple[int] | None:
    """Returns the size, in float32 words, of the workspace in which the splits of the sums meet.

    Each split stores `sum_count` partial sums there. It is None if the sums are not split among
    programs.
    """
    row_tiles, column_tiles, splits = grid
    if splits == 1:
        return None
    counter_words = 2 * row_tiles * column_tiles  # Each tile has a counter of 8 bytes.
    return (counter_words + splits * sum_count,)


def _prepare(
    approach: _Approach,
    config: ProductConfig,
    tile: Tile,
    compile_for: Gpu | None,
    problem: Problem,
) -> Run:
    """Returns the function that launches the kernel on this problem's operands.

    If the approach is fused, the kernel writes the result, into `out` if that is given. Otherwise
    it writes float32 sums, and torch finishes them. With `compile_for`, a run on meta tensors
    compiles the kernel for that GPU.
    """
    operator = problem.operator
    assert isinstance(operator, epilogue.ProductOperator)
    options = problem.options
    output = problem.outputs[0]
    keeps_x_quantized = approach.x is not None
    dtype = approach.dtype
    is_fused = approach.is_fused

    # The index of each optional operand in a call, or None if the kernel does not read it. `up` is
    # a gated layer's second weight, and `offsets` has the row at which each expert ends.
    places = {name: place for place, name in enumerate(operator.operand_names)}
    up_place = places.get("up")
    offsets_place = places.get("offsets")
    bias_place = places.get("bias") if is_fused else None
    residual_place = places.get("residual") if is_fused else None

    rows = math.prod(output.shape[:-1])
    grid = _grid(config, rows, is_grouped=offsets_place is not None)
    launch = Launcher(kernel.multiply, grid, tile.warps, tile.stages, compile_for)
    workspace_size = _workspace_size(grid, sum_count=len(problem.products) * rows * config.columns)
    shape = output.shape
    out_dtype = output.dtype if is_fused else torch.float32

    # This is a hot path, so it makes no view and calls few functions. The kernel takes a weight as
    # (codes, scales, global scale, zero points), and x as the first three of those.
    def run(operands: Operands, out: Tensor | None) -> list[Operand]:
        untyped: Any = operands  # Narrowing each operand's type would take a call.
        x = untyped[0]
        x_args: tuple[Tensor | None, ...]
        if keeps_x_quantized:
            x = _as_stored_rows(x)
            x_args = x.data, x.scale, x.global_scale
        else:
            x_args = values_of(x, dtype).contiguous(), None, None
        w = untyped[1]
        w_args = w.data, w.scale, w.global_scale, w.zero_point
        up_args: tuple[Tensor | None, ...] = _ABSENT_WEIGHT
        if up_place is not None:
            up = untyped[up_place]
            up_args = up.data, up.scale, up.global_scale, up.zero_point

        device = x_args[0].device
        if out is None or not is_fused:
            out = torch.empty(size=shape, dtype=out_dtype, device=device)
        workspace = None
        if workspace_size is not None:
            workspace = torch.empty(size=workspace_size, dtype=torch.float32, device=device)

        offsets = None if offsets_place is None else untyped[offsets_place].contiguous()
        bias = None if bias_place is None else _contiguous(untyped[bias_place])
        residual = None if residual_place is None else _contiguous(untyped[residual_place])
        launch((*x_args, *w_args, *up_args, offsets, bias, residual, out, workspace, rows, config))
        return [out] if is_fused else operator.finish(options, out, operands)

    return run


def _kernels(approach: _Approach, problem: Problem, target: Target) -> Iterator[Kernel]:
    """Yields a kernel for each tile. For a GPU that is only described, each is compiled first."""
    method, w_layout, x_layout, dtype, is_fused = approach
    rows = math.prod(problem.outputs[0].shape[:-1])
    is_gated = len(problem.products) > 1
    # The gate's activation comes before the other product, so it is always in the kernel.
    activation = problem.options.activation if is_fused or is_gated else None
    rows_per_expert = ceil_div(rows, w_layout.experts)
    for tile in configs.tiles_for(method, w_layout, rows_per_expert, dtype, target.gpu, is_gated):
        config = configs.product_config(
            method, w_layout, x_layout, rows, dtype, activation, tile, target.gpu
        )
        if target.device is None:  # A run on the meta samples compiles it, or raises.
            compiling_run = _prepare(
                approach, config, tile, compile_for=target.gpu, problem=problem
            )
            compiling_run(problem.samples, None)  # The None is for `out`.
        name = f"{tile.rows}x{tile.columns}x{config.tile_depth}"
        # The key tells compiled kernels apart, so that each gets its own check on first use.
        key = repr((config, tile, dtype, problem.operator.name, problem.options))
        compile_for = None  # A real launch compiles for the GPU that it runs on.
        prepare = functools.partial(_prepare, approach, config, tile, compile_for)
        yield Kernel(name, prepare, key=key)


def _can_read(w: StoredMatrix) -> bool:
    """Returns whether the kernel can address this weight, and its tiles hold whole blocks.

    A tile's depth is a power of two, so a block's has to be one too, unless it spans the row.
    """
    has_one_block = w.block_depth >= w.depth
    is_power_of_two = w.block_depth.bit_count() == 1
    blocks_divide_tiles = w.block_depth >= 16 and is_power_of_two
    fits_32_bit_indexes = w.rows < 2**20 and w.rows * w.depth < 2**31
    has_known_packing = w.element.bits in (2, 4, 6, 8)
    return has_known_packing and (has_one_block or blocks_divide_tiles) and fits_32_bit_indexes


def _is_scaled_by_whole_rows(matrix: StoredMatrix) -> bool:
    """Returns whether it has at most one float32 scale for each row, and no zero point."""
    has_one_block = matrix.block_depth >= matrix.depth
    return has_one_block and matrix.scale.bits == 32 and not matrix.zero_point


def _suits_whole_rows_method(x: StoredMatrix, w: StoredMatrix, gpu: Gpu) -> bool:
    """Returns whether these are a few rows of FP8 or int8, with a scale for each row at most.

    The WHOLE_ROWS method multiplies such codes in place, and scales the finished sums. Other
    routes would have to copy x, to pad its rows or to repeat a per-tensor scale for each.
    """
    if not (_is_scaled_by_whole_rows(x) and _is_scaled_by_whole_rows(w)):
        return False
    ability = _TENSOR_CORES.get(x.element.name)
    if ability is None or x.element != w.element or not gpu.has(ability):
        return False
    # A product of two int8 codes is at most 2 ** 14, so 2 ** 16 of them sum to at most 2 ** 30.
    sums_fit_int32 = w.depth <= 2**16
    fills_whole_tiles = w.depth % 128 == 0  # This method's steps along K are 128 deep.
    return x.rows <= _FEW_ROWS and fills_whole_tiles and sums_fit_int32


def _are_both_mx_or_both_nvfp4(x: StoredMatrix, w: StoredMatrix) -> bool:
    """Returns whether both have the blocks of the MX formats, or both are NVFP4."""
    blocks = {(x.scale.name, x.block_depth), (w.scale.name, w.block_depth)}
    is_mx = blocks == {("float8_e8m0fnu", 32)}
    are_fp4 = x.element.name == w.element.name == "float4_e2m1fn"
    is_nvfp4 = are_fp4 and blocks == {("float8_e4m3fn", 16)}
    return is_mx or is_nvfp4


def _suits_block_methods(x: StoredMatrix, w: StoredMatrix) -> bool:
    """Returns whether x and w meet the needs that FP8_BLOCKS and DOT_SCALED have in common.

    Both methods multiply FP8 or FP4 codes as stored, in blocks of the same depth on both sides.
    """
    # Only an element that `tl.dot_scaled` takes has a `format`.
    are_tensor_core_floats = all(configs.matrix_config(matrix).format for matrix in (x, w))
    fills_whole_tiles = w.depth % 128 == 0
    # The scales of x are indexed in int32. With blocks of 16, 2 ** 35 values have 2 ** 31 of them.
    scale_indexes_fit_int32 = x.rows * x.depth < 2**35
    return (
        are_tensor_core_floats
        and fills_whole_tiles
        and x.block_depth == w.block_depth
        and scale_indexes_fit_int32
        and x.global_scales <= 1  # The kernel reads one global scale of x.
    )


def _native_method(x: StoredMatrix, w: StoredMatrix, is_grouped: bool, gpu: Gpu) -> str | None:
    """Returns the method by which this GPU's tensor cores take both as stored, or None.

    WHOLE_ROWS is for a few rows of FP8 or int8, FP8_BLOCKS for FP8 in blocks of 128, and DOT_SCALED
    for MX formats or NVFP4. The last is offered only for experts, or for FP8 mixed with FP4.
    """
    if not is_grouped and _suits_whole_rows_method(x, w, gpu):
        return configs.WHOLE_ROWS
    if not _suits_block_methods(x, w):
        return None
    are_fp8_in_blocks_of_128 = x.element.bits == w.element.bits == 8 and w.block_depth == 128
    if are_fp8_in_blocks_of_128:
        return configs.FP8_BLOCKS if gpu.has(Ability.FP8) else None
    if not _are_both_mx_or_both_nvfp4(x, w) or not gpu.has(Ability.BLOCK_SCALED):
        return None
    if x.element.bits != w.element.bits:
        # Triton multiplies FP8 by FP4 natively only with asynchronous MMA, and else upcasts them.
        return configs.DOT_SCALED if gpu.has(Ability.ASYNC_MMA) else None
    # For dense operands, cuBLASLt and cuDNN have tuned kernels that read them in place.
    return configs.DOT_SCALED if is_grouped else None


def _native_approach(problem: Problem, w: StoredMatrix, gpu: Gpu | None) -> _Approach | None:
    """Returns how to multiply with no upcast, or None if the input or the GPU rules that out."""
    x = problem.factors[0]
    if gpu is None:  # Triton's interpreter has no tensor cores.
        return None
    # The input has to be quantized too, in a way that lets it be flattened to [rows, K].
    if not isinstance(x, QuantizedTensor) or not buckets.is_matrix_of_rows(x):
        return None
    stored_x = stored_matrix(_as_stored_rows(x))
    if stored_x is None:  # The kernel cannot read its layout.
        return None
    is_grouped = problem.products[0].offsets is not None
    method = _native_method(stored_x, w, is_grouped, gpu)
    if method is None:
        return None
    return _Approach(method, w, stored_x, compute_dtype(problem.factors), _is_fusible(problem))


def _upcast_approach(problem: Problem, w: StoredMatrix, gpu: Gpu | None) -> _Approach:
    """Returns how to multiply a high-precision input by a weight that is decoded in registers."""
    dtype = compute_dtype(problem.factors)
    is_fused = _is_fusible(problem)
    if gpu is None:  # Triton's interpreter has no 16-bit arithmetic to rely on.
        dtype = torch.float32
        is_fused = is_fused and problem.outputs[0].dtype == torch.float32
    method = configs.PACKED if configs.has_packed_decoder(w, dtype) else configs.GENERAL
    return _Approach(method, w, x=None, dtype=dtype, is_fused=is_fused)


def _has_float64(problem: Problem) -> bool:
    """Returns whether the output, or any operand but the first weight, is float64."""
    x, _first_weight, *others = list(problem.samples)
    dtypes = [operand.dtype for operand in (x, *others) if operand is not None]
    return torch.float64 in (*dtypes, problem.outputs[0].dtype)


def _candidate(
    approach: _Approach, upcast: Upcast, reason: str, problem: Problem, target: Target
) -> Candidate:
    fusion = Fusion.WHOLE if approach.is_fused else Fusion.PRODUCTS
    kernels = functools.partial(_kernels, approach, problem, target)
    return Candidate(approach.method, upcast, fusion, reason, kernels)


def _readable_weight(problem: Problem) -> StoredMatrix | None:
    """Returns the layout of the problem's weights, or None if the kernel cannot read them."""
    weight_layouts = {stored_matrix(product.w) for product in problem.products}
    if len(weight_layouts) > 1:  # A gate and its up projection have to be stored alike.
        return None
    (w,) = weight_layouts
    return w if w is not None and _can_read(w) else None


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    """Yields the native candidate if the GPU has one, and then the one that upcasts.

    It yields none for a weight that the kernel cannot read, for 2 ** 31 rows, or for float64.
    """
    w = _readable_weight(problem)
    if w is None:
        return
    rows = math.prod(problem.factors[0].shape[:-1])
    rows_fit_int32 = rows < 2**31
    if not rows_fit_int32 or _has_float64(problem):
        return
    native_approach = _native_approach(problem, w, target.gpu)
    if native_approach is not None:
        type_names = dict.fromkeys(map(name_of, problem.factors))  # In order, each once.
        reason = why_native(" by ".join(type_names))
        yield _candidate(native_approach, Upcast.NONE, reason, problem, target)
    upcast_approach = _upcast_approach(problem, w, target.gpu)
    reason = why_emulated(problem.factors)
    yield _candidate(upcast_approach, Upcast.IN_REGISTERS, reason, problem, target)
