"""Triton's candidate for attention: reading a cache, with no copy of it.

q is [batch, heads, queries, head size]. k and v are [batch, key heads, keys, head size], or with a
block table [pages, key heads, slots, head size]. A row is one query of one head, and the `group`
heads that share a key head share a program. A split is one program's share of the keys. A span is
a head size that is padded to a power of two. The operands are q, k, v, lengths, block_table and
sinks, and `problem.samples` has them as meta tensors.
"""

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
from dtype_bridge.tensors.storage import (
    as_bytes,
    ceil_div,
    format_of,
    next_power_of_two,
    with_trailing_axes,
)
from dtype_bridge.tensors.views import shapes

_TILE_ROWS = 64  # Rows are the queries of all the heads that share a key head.
_MOST_ROW_TILES = 2**16 - 1
_LARGEST_HEAD = 256
_MOST_SPLITS = 32
_KEYS_PER_SPLIT = 512  # The fewest that are worth a program of their own.


def _cache_config(x: Operand, gpu: Gpu) -> CacheConfig | None:
    """Returns how the kernel reads k or v, or None for a layout that it does not read.

    It reads 16-bit floats, and codes of 4 or 8 bits with no zero point.
    """
    element = element_of(x)
    head_size = x.shape[3]
    is_plain_half = is_high_precision(x) and element.bits == 16
    has_known_type = is_plain_half or element.bits in (4, 8)
    if not has_known_type or has_zero_point(x):
        return None
    if head_size > _LARGEST_HEAD:
        return None
    span = max(next_power_of_two(head_size), 32)  # The head size, as padded in the kernel.
    # A codec has the constants by which the kernel decodes a format. The scales are filled in by
    # `_with_scales`.
    unscaled = CacheConfig(
        element=None if is_plain_half else codec_of(element),
        is_converted=element.name == "float8_e4m3fn" and gpu.has(Ability.FP8),
        scale=None,
        size=head_size,
        span=span,
        block=span,
        keys_per_scale=1,
    )
    return _with_scales(unscaled, x) if isinstance(x, QuantizedTensor) else unscaled


def _with_scales(unscaled: CacheConfig, x: QuantizedTensor) -> CacheConfig | None:
    """Returns the config with the blocks of x, or None if the kernel cannot address them.

    x is k or v, and a block is the values that share one scale. `unscaled` is its config so far.
    """
    # The kernel takes 4-bit codes only two to a byte along axis 3, the head size.
    is_packed_along_head = shapes.pack_size_along(x, 3) > 1
    has_whole_pairs = is_packed_along_head and unscaled.size % 2 == 0
    if element_of(x).bits == 4 and not has_whole_pairs:
        return None
    # How far one block reaches along each axis, where -1 is all the way.
    block_entries, block_heads, block_keys, block_values = shapes.block_extents_of(x)
    # The kernel takes a block of one batch entry or head, or of all of them, but not of a few. Nor
    # does it take blocks under `batch_dims`, where leading entries are quantized separately.
    spans_some_entries_or_heads = not {block_entries, block_heads} <= {1, -1}
    if x.scheme.block and (x.batch_dims or spans_some_entries_or_heads):
        return None
    values_per_scale = unscaled.span if block_values == -1 else min(block_values, unscaled.span)
    blocks_divide_span = unscaled.span % values_per_scale == 0
    if not blocks_divide_span:
        return None
    scale_format = format_of(x.scheme.scale)
    return unscaled._replace(
        scale=None if scale_format.bits == 32 else codec_of(scale_format),
        block=values_per_scale,
        # -1 becomes 1. The keys then share one scale, whose stride along them is 0.
        keys_per_scale=max(block_keys, 1),
    )


def _with_dense_rows(tensor: Tensor) -> Tensor:
    """Returns a tensor whose last axis has unit stride, which is a copy only if it must be."""
    if tensor.stride(3) == 1 or tensor.shape[3] == 1:
        return tensor
    return as_bytes(tensor).contiguous()


def _parts_of(x: Operand) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the codes, the scales with all four axes, and the scale of the whole tensor.

    Either kind of scale is None if the operand has none.
    """
    if not isinstance(x, QuantizedTensor):
        return _with_dense_rows(x), None, None
    has_one_scale = not x.scheme.block and not x.batch_dims
    if has_one_scale:
        return _with_dense_rows(x.data), None, x.scale
    scales = with_trailing_axes(shapes.with_plain_scales(x).scale, 4)
    return _with_dense_rows(x.data), _with_dense_rows(scales), x.global_scale


def _strides_of(cache: Operand) -> list[int]:
    """Returns six strides of k or v: of pages, heads and keys in the codes, then in the scales.

    A stride is 0 along an axis of size 1, and the last three are 0 if there are no block scales.
    """
    codes, scales, _ = _parts_of(cache)
    return [*page_strides(codes), *page_strides(scales)]


def _splits(problem: Problem, gpu: Gpu) -> int:
    """Returns among how many programs the keys of one head are divided.

    It is a power of two, so that few kernels serve every batch size and capacity.
    """
    q, k, _, _, block_table, _ = typing.cast(AttentionOperands, problem.samples)
    batch, heads, queries, _ = q.shape
    key_heads = k.shape[1]
    rows = heads // key_heads * queries
    if rows > _TILE_ROWS:  # The kernel splits the keys only under a single tile of rows.
        return 1
    most_keys = capacity_of(k.shape, block_table)
    if problem.options.window:
        most_keys = min(most_keys, problem.options.window)
    # Enough splits to give each multiprocessor two programs, if each split then has enough keys.
    wanted_programs = 2 * gpu.processors
    wanted_splits = next_power_of_two(ceil_div(wanted_programs, batch * key_heads))
    affordable_splits = next_power_of_two(max(most_keys // _KEYS_PER_SPLIT, 1))
    return min(wanted_splits, affordable_splits, _MOST_SPLITS)


def _prepare(
    config: AttentionConfig, dtype: torch.dtype, compile_for: Gpu | None, problem: Problem
) -> Run:
    """Returns the function that launches the kernel on this problem's operands.

    Unless the products run in FP8, q is converted to `dtype` first. With `compile_for`, a run on
    meta tensors compiles the kernel for that GPU.
    """
    q, k, v, _, block_table, _ = typing.cast(AttentionOperands, problem.samples)
    batch, _, queries, head_size = q.shape
    options = problem.options
    output = problem.outputs[0]
    rows = config.group * queries
    row_tiles = ceil_div(rows, config.tile_rows)
    assert config.splits == 1 or row_tiles == 1
    sequence_heads = batch * config.key_heads  # One for each key head of each sequence.
    grid = sequence_heads, config.splits, row_tiles
    launch = Launcher(attend, grid, warps=4, stages=2, compile_for=compile_for)

    # The workspace counts float32 words. Each head has a counter of two words. Each row of each of
    # its splits has `span` sums of values, its largest score, and the sum of its softmax weights.
    words_per_head = 2 + config.splits * rows * (config.v.span + 2)
    workspace_size = (sequence_heads * words_per_head,)
    score_options = options.scale or head_size**-0.5, options.softcap, options.window
    page_count = k.shape[0]
    sizes = queries, capacity_of(k.shape, block_table), page_count
    # These are the last arguments of `attend`, in its order.
    constants = *score_options, *sizes, *_strides_of(k), *_strides_of(v), config

    def run(operands: Operands, out: Tensor | None) -> list[Operand]:
        # `out` is ignored. `extras` are the lengths, block table and sinks, and any may be None.
        q, k, v, *extras = typing.cast(AttentionOperands, operands)
        if config.in_fp8:
            q_parts = as_bytes(data_of(q)).contiguous(), getattr(q, "scale", None)
        else:
            q_parts = values_of(q, dtype).contiguous(), None
        y = torch.empty(size=output.shape, dtype=output.dtype, device=q.device)
        workspace = None
        if config.splits > 1:
            workspace = torch.empty(size=workspace_size, dtype=torch.float32, device=q.device)
        dense_extras = [None if x is None else x.contiguous() for x in extras]
        # `_parts_of` gives the codes, the scales of blocks, and the scale of the whole tensor.
        launch((*q_parts, *_parts_of(k), *_parts_of(v), *dense_extras, y, workspace, *constants))
        return [y]

    return run


def _kernels(
    config: AttentionConfig, dtype: torch.dtype, problem: Problem, target: Target
) -> Iterator[Kernel]:
    """Yields the one kernel. For a GPU that is only described, it is compiled first."""
    if target.device is None:  # A run on the meta samples compiles it, or raises.
        compiling_run = _prepare(config, dtype, target.gpu, problem)
        compiling_run(problem.samples, None)
    prepare = functools.partial(_prepare, config, dtype, None)
    key = repr((config, dtype, problem.outputs[0].dtype))
    yield Kernel(f"{config.splits} splits", prepare, key=key)


def _attention_config(problem: Problem, gpu: Gpu) -> AttentionConfig | None:
    """Returns the kernel's constants, or None for a cache or a prompt that it does not take."""
    q, k, v = problem.factors
    k_config = _cache_config(k, gpu)
    v_config = _cache_config(v, gpu)
    if k_config is None or v_config is None:
        return None
    _, heads, queries, _ = q.shape
    key_heads = k.shape[1]
    group = heads // key_heads
    rows = group * queries
    # Plain attention is taken only up to one tile of rows. For a longer prompt, dequantizing once
    # and torch's kernel do better.
    is_plain_attention = fusion_of(problem) == Fusion.WHOLE  # No cache, window, softcap or sinks.
    most_row_tiles = 1 if is_plain_attention else _MOST_ROW_TILES
    if rows > most_row_tiles * _TILE_ROWS:
        return None
    # `Precision.FP8` says that q, k and v have one FP8 dtype, and at most one scale each.
    is_e4m3 = precision_of(q, k, v) is Precision.FP8 and data_of(q).dtype == torch.float8_e4m3fn
    in_fp8 = is_e4m3 and gpu.has(Ability.FP8)
    # With fewer than 64 rows, Hopper and Blackwell (the GPUs with ASYNC_MMA) upcast FP8 to float16.
    # Otherwise a tile needs only the 16 rows of one tensor-core instruction.
    least_rows = 64 if in_fp8 and gpu.has(Ability.ASYNC_MMA) else 16
    is_paged = problem.sample_named("block_table") is not None
    return AttentionConfig(
        k=k_config,
        v=v_config,
        key_heads=key_heads,
        group=group,
        page_size=k.shape[2] if is_paged else 0,  # Only a block table makes the kernel read it.
        causal=problem.options.causal or "",
        in_fp8=in_fp8,
        tile_rows=min(max(next_power_of_two(rows), least_rows), _TILE_ROWS),
        tile_keys=64 if max(k_config.span, v_config.span) <= 128 else 32,
        splits=_splits(problem, gpu),
    )


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    """Yields the candidate, if the problem computes in 16 bits or fewer and the kernel takes it."""
    dtype = compute_dtype(problem.factors)
    if dtype.itemsize > 2 or problem.outputs[0].dtype == torch.float64 or not problem.fits_32_bits:
        return
    config = _attention_config(problem, target.nvidia_gpu)
    if config is None:
        return
    if config.in_fp8 or all(map(is_high_precision, problem.factors)):
        upcast = Upcast.NONE
        reason = why_native("FP8" if config.in_fp8 else format_of(dtype).name)
    else:
        upcast = Upcast.IN_REGISTERS
        reason = why_emulated(problem.factors)
    kernels = functools.partial(_kernels, config, dtype, problem, target)
    yield Candidate("decoding", upcast, Fusion.WHOLE, reason, kernels)
