"""Attention of a few queries over a quantized cache, which is read once and where it lies.

A program takes one key head, with all the queries of the heads that share it as its rows, and one
share of the valid keys. Nothing past a sequence's length is loaded.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dtype_bridge.graphs.routes.triton import arrivals
from dtype_bridge.tensors.kernels.triton_codec import Codec, decode, decode_quickly

_NO_SCORE = tl.constexpr(-1e38)  # Finite, so that a row that has seen no key gives no NaN.


class CacheConfig(NamedTuple):
    """Of k or v. One scale serves `keys_per_scale` keys and `block` values of each."""

    element: Codec
    scale: Codec | None  # None for float32.
    size: int  # Of a head.
    span: int  # The next power of two.
    block: int
    keys_per_scale: int


class AttentionConfig(NamedTuple):
    k: CacheConfig
    v: CacheConfig
    key_heads: int
    group: int  # The query heads for each of those.
    queries: int
    causal: str
    in_fp8: bool  # Whether both products run on FP8 tensor cores.
    tile_rows: int
    tile_keys: int
    splits: int


@triton.jit
def _codes(rows: tl.tensor, is_valid: tl.tensor, cache: tl.constexpr) -> tl.tensor:
    """Returns one code for each value. `rows` points to each key's codes."""
    element: tl.constexpr = cache.element
    byte = tl.arange(0, cache.span * element.bits // 8)[None, :]
    codes = tl.load(rows + byte, is_valid & (byte < cache.size * element.bits // 8), other=0)
    if element.bits == 4:
        codes = tl.reshape(tl.join(codes & 15, codes >> 4), (rows.shape[0], cache.span))
    return codes


@triton.jit
def _scales(
    scales: tl.tensor,
    key_stride: tl.tensor,
    key: tl.tensor,
    is_valid: tl.tensor,
    cache: tl.constexpr,
) -> tl.tensor:
    """Returns [keys, blocks], with zeros for what is not there."""
    codec: tl.constexpr = cache.scale
    block = tl.arange(0, cache.span // cache.block)[None, :]
    is_there = is_valid & (block * cache.block < cache.size)
    values = tl.load(scales + key // cache.keys_per_scale * key_stride + block, is_there, other=0)
    if cache.scale is not None:
        values = decode(values.to(tl.int32), codec)
    return values


@triton.jit
def _values(
    codes: tl.tensor,
    scales: tl.tensor,
    key_stride: tl.tensor,
    key: tl.tensor,
    is_valid: tl.tensor,
    dtype: tl.constexpr,
    cache: tl.constexpr,
) -> tl.tensor:
    """Returns [keys, head size], without the scale that the whole tensor may have."""
    element: tl.constexpr = cache.element
    values = decode_quickly(codes.to(tl.int32), element)
    if scales is not None:
        by_block = tl.reshape(values, (codes.shape[0], cache.span // cache.block, cache.block))
        factors = _scales(scales, key_stride, key, is_valid, cache)
        values = tl.reshape(by_block * factors[:, :, None], (codes.shape[0], cache.span))
    return values.to(dtype)


@triton.jit
def _number(pointer: tl.tensor) -> tl.tensor:
    return 1.0 if pointer is None else tl.load(pointer)


@triton.jit
def _joined(
    parts: tl.tensor, part_size: tl.constexpr, config: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Adds up every split's weighted values and weights, in a fixed order."""
    cache: tl.constexpr = config.v
    row, value = tl.arange(0, config.tile_rows)[:, None], tl.arange(0, cache.span)[None, :]
    rows: tl.constexpr = config.group * config.queries
    top = tl.full((config.tile_rows, 1), _NO_SCORE, tl.float32)
    weight = tl.full((config.tile_rows, 1), 0, tl.float32)
    total = tl.full((config.tile_rows, cache.span), 0, tl.float32)
    for split in range(config.splits):
        own = parts + split * part_size + row * (cache.span + 2)
        own_top = tl.load(own + cache.span, row < rows, other=0.0, cache_modifier=".cg")
        own_weight = tl.load(own + cache.span + 1, row < rows, other=0.0, cache_modifier=".cg")
        own_total = tl.load(own + value, row < rows, other=0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, own_top)
        old_share, own_share = tl.exp2(top - new_top), tl.exp2(own_top - new_top)
        weight = weight * old_share + own_weight * own_share
        total = total * old_share + own_total * own_share
        top = new_top
    return total, weight


@triton.jit(do_not_specialize=["capacity"])
def attend(
    q: tl.tensor,
    q_scale: tl.tensor,
    k: tl.tensor,
    k_scales: tl.tensor,
    k_scale: tl.tensor,
    v: tl.tensor,
    v_scales: tl.tensor,
    v_scale: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    workspace: tl.tensor,
    score_scale: tl.tensor,
    capacity: tl.tensor,
    k_batch: tl.tensor,
    k_head: tl.tensor,
    k_key: tl.tensor,
    k_scales_batch: tl.tensor,
    k_scales_head: tl.tensor,
    k_scales_key: tl.tensor,
    v_batch: tl.tensor,
    v_head: tl.tensor,
    v_key: tl.tensor,
    v_scales_batch: tl.tensor,
    v_scales_head: tl.tensor,
    v_scales_key: tl.tensor,
    config: tl.constexpr,
) -> None:
    """The grid is [batch x key heads, splits]. The last twelve numbers are strides.

    `q_scale`, `k_scale` and `v_scale` are for whole tensors, and the `_scales` for their blocks.
    """
    k_cache: tl.constexpr = config.k
    v_cache: tl.constexpr = config.v
    rows: tl.constexpr = config.group * config.queries
    pair = tl.program_id(0).to(tl.int64)
    entry, head = pair // config.key_heads, pair % config.key_heads
    k += entry * k_batch + head * k_head
    v += entry * v_batch + head * v_head
    if k_scales is not None:
        k_scales += entry * k_scales_batch + head * k_scales_head
    if v_scales is not None:
        v_scales += entry * v_scales_batch + head * v_scales_head
    length = capacity
    if lengths is not None:
        length = tl.minimum(tl.maximum(tl.load(lengths + entry), 0), capacity).to(tl.int32)

    row, along_head = tl.arange(0, config.tile_rows)[:, None], tl.arange(0, k_cache.span)[None, :]
    is_query = (row < rows) & (along_head < k_cache.size)
    queries = tl.load(q + (pair * rows + row) * k_cache.size + along_head, is_query, other=0)
    if config.in_fp8:
        queries = queries.to(tl.float8e4nv, bitcast=True)
    seen = tl.full((config.tile_rows, 1), 0, tl.int32) + length
    if config.causal == "BOTTOM_RIGHT":
        seen -= config.queries - 1 - row % config.queries
    elif config.causal == "TOP_LEFT":
        seen = tl.minimum(seen, row % config.queries + 1)

    score_scale *= 1.4426950408889634 * _number(q_scale) * _number(k_scale)  # For exp2.
    share = tl.cdiv(tl.cdiv(length, config.tile_keys), config.splits) * config.tile_keys
    first = tl.program_id(1) * share
    top = tl.full((config.tile_rows, 1), _NO_SCORE, tl.float32)
    weight = tl.full((config.tile_rows, 1), 0, tl.float32)
    total = tl.full((config.tile_rows, v_cache.span), 0, tl.float32)
    for start in range(first, tl.minimum(first + share, length), config.tile_keys):
        key = start + tl.arange(0, config.tile_keys)
        key_row, is_valid = key[:, None].to(tl.int64), key[:, None] < length
        keys = _codes(k + key_row * k_key, is_valid, k_cache)
        values = _codes(v + key_row * v_key, is_valid, v_cache)
        if config.in_fp8:
            keys, values = (
                keys.to(tl.float8e4nv, bitcast=True),
                values.to(tl.float8e4nv, bitcast=True),
            )
        else:
            keys = _values(keys, k_scales, k_scales_key, key_row, is_valid, queries.dtype, k_cache)
            values = _values(
                values, v_scales, v_scales_key, key_row, is_valid, queries.dtype, v_cache
            )
        scores = tl.dot(queries, tl.trans(keys)) * score_scale
        scores = tl.where(key[None, :] < seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1)[:, None])
        # Times 256, so that FP8 keeps small probabilities.
        chances = tl.exp2(scores - new_top + 8).to(values.dtype)
        old_share = tl.exp2(top - new_top)
        weight = weight * old_share + tl.sum(chances.to(tl.float32), 1)[:, None]
        total = total * old_share + tl.dot(chances, values)
        top = new_top

    value = tl.arange(0, v_cache.span)[None, :]
    is_complete = True
    if config.splits > 1:
        part_size: tl.constexpr = rows * (v_cache.span + 2)
        parts = workspace + 2 * tl.num_programs(0) + pair * config.splits * part_size
        own = parts + tl.program_id(1) * part_size + row * (v_cache.span + 2)
        tl.store(own + value, total, row < rows)
        tl.store(own + v_cache.span, top, row < rows)
        tl.store(own + v_cache.span + 1, weight, row < rows)
        is_complete = arrivals.is_last(workspace + 2 * pair, config.splits)
    if is_complete:
        if config.splits > 1:
            total, weight = _joined(parts, part_size, config)
        y = tl.where(weight == 0, 0.0, total / weight * _number(v_scale))
        place = (pair * rows + row) * v_cache.size + value
        tl.store(out + place, y.to(out.dtype.element_ty), (row < rows) & (value < v_cache.size))
