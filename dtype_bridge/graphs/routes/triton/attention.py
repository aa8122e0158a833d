"""Triton's candidate for attention: reading a cache, with no copy of it."""

import functools
import typing
from collections.abc import Iterator

import torch
from torch import Tensor

from dtype_bridge.graphs.gpus import Ability, Gpu, Target
from dtype_bridge.graphs.ops.attention import AttentionOperands, Precision, precision_of
from dtype_bridge.graphs.ops.operands import (
    Operand,
    Operands,
    compute_dtype,
    data_of,
    element_of,
    has_zero_point,
    is_high_precision,
    values_of,
)
from dtype_bridge.graphs.routes.triton.attention_kernel import AttentionConfig, CacheConfig, attend
from dtype_bridge.graphs.routes.triton.launcher import Launcher
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import (
    Candidate,
    Fusion,
    Kernel,
    Run,
    Upcast,
    fusion_of,
    why_emulated,
    why_native,
)
from dtype_bridge.tensors.kernels.triton_codec import codec_of
from dtype_bridge.tensors.pages import capacity_of, page_strides
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of, with_trailing_axes
from dtype_bridge.tensors.views import shapes

_TILE_ROWS = 64  # Rows are the queries of all the heads that share a key head.
_MOST_ROW_TILES = 2**16 - 1
_LARGEST_HEAD = 256
_MOST_SPLITS = 32
_KEYS_PER_SPLIT = 512  # The fewest that are worth a program of their own.


def _power_of_two_from(size: int, least: int) -> int:
    return max(1 << (size - 1).bit_length(), least)


def _cache_config(x: Operand, gpu: Gpu) -> CacheConfig | None:
    """Returns None for a layout that the kernel does not read."""
    element, size = element_of(x), x.shape[3]
    is_plain_half = is_high_precision(x) and element.bits == 16
    if not (is_plain_half or element.bits in (4, 8)) or has_zero_point(x) or size > _LARGEST_HEAD:
        return None
    span = _power_of_two_from(size, 32)
    config = CacheConfig(
        element=None if is_plain_half else codec_of(element),
        is_converted=element.name == "float8_e4m3fn" and gpu.has(Ability.FP8),
        scale=None,
        size=size,
        span=span,
        block=span,
        keys_per_scale=1,
    )
    if not isinstance(x, QuantizedTensor):
        return config
    if element.bits == 4 and (shapes.pack_along(x, 3) == 1 or size % 2):
        return None
    if x.batch_dims and x.scheme.block:
        return None
    entries, heads, keys, block = shapes.extents_of(x)
    block = span if block == -1 else min(block, span)
    if span % block or (x.scheme.block and not {entries, heads} <= {1, -1}):
        return None
    scale = format_of(x.scheme.scale)
    return config._replace(
        scale=None if scale.bits == 32 else codec_of(scale),
        block=block,
        keys_per_scale=max(keys, 1),
    )


def _in_rows(tensor: Tensor) -> Tensor:
    return (
        tensor if tensor.stride(3) == 1 or tensor.shape[3] == 1 else as_bytes(tensor).contiguous()
    )


def _parts_of(x: Operand) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the codes, the scales with all four axes, and the scale of the whole tensor."""
    if not isinstance(x, QuantizedTensor):
        return _in_rows(x), None, None
    if not x.scheme.block and not x.batch_dims:
        return _in_rows(x.data), None, x.scale
    scales = with_trailing_axes(shapes.retiled(x, None).scale, 4)
    return _in_rows(x.data), _in_rows(scales), x.global_scale


def _splits(problem: Problem, gpu: Gpu) -> int:
    """A power of two, so that few kernels serve every batch size and capacity."""
    q, k, _, _, block_table, _ = typing.cast(AttentionOperands, problem.samples)
    batch, heads, queries, _ = q.shape
    key_heads, capacity = k.shape[1], capacity_of(k.shape, block_table)
    if heads // key_heads * queries > _TILE_ROWS:
        return 1
    capacity = min(capacity, problem.options.window or capacity)
    wanted = _power_of_two_from(ceil_div(2 * gpu.processors, batch * key_heads), 1)
    affordable = _power_of_two_from(max(capacity // _KEYS_PER_SPLIT, 1), 1)
    return min(wanted, affordable, _MOST_SPLITS)


def _prepare(
    config: AttentionConfig, dtype: torch.dtype, compile_for: Gpu | None, problem: Problem
) -> Run:
    q, k, v, _, table, _ = typing.cast(AttentionOperands, problem.samples)
    batch, _, queries, head_size = q.shape
    rows, options, output = config.group * queries, problem.options, problem.outputs[0]
    pairs = batch * config.key_heads
    grid = pairs, config.splits, ceil_div(rows, config.tile_rows)
    assert config.splits == 1 or grid[2] == 1
    launch = Launcher(attend, grid, warps=4, stages=2, compile_for=compile_for)
    workspace_size = (pairs * (2 + config.splits * rows * (config.v.span + 2)),)
    score_rule = options.scale or head_size**-0.5, options.softcap, options.window
    sizes = queries, capacity_of(k.shape, table), k.shape[0]
    strides = [stride for x in (k, v) for part in _parts_of(x)[:2] for stride in page_strides(part)]
    constants = *score_rule, *sizes, *strides, config

    def run(operands: Operands, out: Tensor | None) -> list[Operand]:
        q, k, v, *extras = typing.cast(AttentionOperands, operands)
        if config.in_fp8:
            of_q = as_bytes(data_of(q)).contiguous(), getattr(q, "scale", None)
        else:
            of_q = values_of(q, dtype).contiguous(), None
        y = torch.empty(size=output.shape, dtype=output.dtype, device=q.device)
        workspace = None
        if config.splits > 1:
            workspace = torch.empty(size=workspace_size, dtype=torch.float32, device=q.device)
        dense = [None if x is None else x.contiguous() for x in extras]
        launch((*of_q, *_parts_of(k), *_parts_of(v), *dense, y, workspace, *constants))
        return [y]

    return run


def _kernels(
    config: AttentionConfig, dtype: torch.dtype, problem: Problem, target: Target
) -> Iterator[Kernel]:
    if target.device is None:
        _prepare(config, dtype, target.gpu, problem)(problem.samples, None)
    key = repr((config, dtype, problem.outputs[0].dtype))
    yield Kernel(
        f"{config.splits} splits", functools.partial(_prepare, config, dtype, None), key=key
    )


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    q, k, v = problem.factors
    gpu, dtype = target.nvidia_gpu, compute_dtype(problem.factors)
    k_config, v_config = _cache_config(k, gpu), _cache_config(v, gpu)
    if k_config is None or v_config is None or not problem.fits_32_bits:
        return
    group = q.shape[1] // k.shape[1]
    rows = group * q.shape[2]
    # For a whole prompt with no cache, dequantizing once and torch's kernel do better.
    most_rows = _TILE_ROWS * (1 if fusion_of(problem) == Fusion.WHOLE else _MOST_ROW_TILES)
    if rows > most_rows:
        return
    if dtype.itemsize > 2 or problem.outputs[0].dtype == torch.float64:
        return
    is_e4m3 = precision_of(q, k, v) is Precision.FP8 and data_of(q).dtype == torch.float8_e4m3fn
    in_fp8 = is_e4m3 and gpu.has(Ability.FP8)
    # With a shorter tile, Hopper and Blackwell upcast FP8 to float16.
    least_rows = 64 if in_fp8 and gpu.has(Ability.ASYNC_MMA) else 16
    config = AttentionConfig(
        k=k_config,
        v=v_config,
        key_heads=k.shape[1],
        group=group,
        page_size=0 if problem.sample_named("block_table") is None else k.shape[2],
        causal=problem.options.causal or "",
        in_fp8=in_fp8,
        tile_rows=min(_power_of_two_from(rows, least_rows), _TILE_ROWS),
        tile_keys=64 if max(k_config.span, v_config.span) <= 128 else 32,
        splits=_splits(problem, gpu),
    )
    kernels = functools.partial(_kernels, config, dtype, problem, target)
    upcast, reason = Upcast.IN_REGISTERS, why_emulated(problem.factors)
    if in_fp8 or all(map(is_high_precision, problem.factors)):
        upcast, reason = Upcast.NONE, why_native("FP8" if in_fp8 else format_of(dtype).name)
    yield Candidate("decoding", upcast, Fusion.WHOLE, reason, kernels)
