"""Attention over a cache, which is read where it lies.

A program takes one key head, a tile of rows, and one share of the keys that those see. The rows are
the queries of all the heads that share the key head. Nothing past a sequence's length is loaded.

The softmax is online, in base 2. Each row keeps `top`, its largest score so far, `weight`, the sum
of 2 ** (score - top), and `total`, the sum of the values under those weights.

A split is one program's share of the keys. A `span` is a head size, padded to a power of two.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dtype_bridge.graphs.routes.triton import arrivals
from dtype_bridge.tensors.kernels.triton_codec import Codec, decode, decode_quickly

_NO_SCORE = tl.constexpr(-1e38)  # Finite, so that a row that has seen no key gives no NaN.
_LOG2_E = tl.constexpr(1.4426950408889634)
# Weights are 2 ** 8 times too large, so that FP8 keeps small ones.
_WEIGHT_EXPONENT = tl.constexpr(8.0)


class CacheConfig(NamedTuple):
    """Of k or v. One scale serves `keys_per_scale` keys and `block` values of each."""

    element: Codec | None  # None for 16-bit floats.
    is_converted: bool  # Whether the GPU has an instruction that decodes it.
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
    page_size: int  # 0 without a block table.
    causal: str  # "TOP_LEFT", "BOTTOM_RIGHT", or "" for no mask.
    in_fp8: bool  # Whether both products run on FP8 tensor cores.
    tile_rows: int
    tile_keys: int
    splits: int


@triton.jit
def _slots(
    key: tl.tensor,
    is_valid: tl.tensor,
    entry: tl.tensor,
    block_table: tl.tensor,
    capacity: tl.tensor,
    page_count: tl.tensor,
    config: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns each key's page, its slot there, and whether it may be loaded.

    `key` [tile_keys, 1] has positions in a sequence, and `is_valid` says which lie within its
    length. `entry` is the sequence's index in the batch. With no block table, it is the page too.

    `block_table` [batch, capacity / page size] lists each sequence's pages. A page number outside
    the cache's `page_count` makes its keys invalid.
    """
    page = entry
    slot = key
    if block_table is not None:
        own_table = block_table + entry * (capacity // config.page_size)
        page = tl.load(own_table + key // config.page_size, is_valid, other=0).to(tl.int64)
        slot = key % config.page_size
        is_valid &= (page >= 0) & (page < page_count)
    return page, slot.to(tl.int64), is_valid


@triton.jit
def _load_codes(key_pointers: tl.tensor, is_valid: tl.tensor, cache: tl.constexpr) -> tl.tensor:
    """Loads a tile of k or v as [keys, span], with 4-bit codes unpacked to one for each value.

    `key_pointers` [keys, 1] points to each key's codes. Keys that are not `is_valid`, and places
    past the head size, give zeros. `cache.element` is None for 16-bit floats.
    """
    element: tl.constexpr = cache.element
    # The codes in one stored element.
    pack: tl.constexpr = 2 if cache.element is not None and element.bits == 4 else 1
    place = tl.arange(0, cache.span // pack)[None, :]
    codes = tl.load(key_pointers + place, is_valid & (place < cache.size // pack), other=0)
    if pack == 2:  # Each byte gives two codes, its low nibble first.
        codes = tl.reshape(tl.join(codes & 15, codes >> 4), (key_pointers.shape[0], cache.span))
    return codes


@triton.jit
def _scales(key_pointers: tl.tensor, is_valid: tl.tensor, cache: tl.constexpr) -> tl.tensor:
    """Returns the scales [keys, blocks], with zeros for what is not there.

    `key_pointers` points to each key's scales. They are decoded unless they are float32 already.
    """
    codec: tl.constexpr = cache.scale
    block = tl.arange(0, cache.span // cache.block)[None, :]
    values = tl.load(key_pointers + block, is_valid & (block * cache.block < cache.size), other=0)
    if cache.scale is not None:
        values = decode(values.to(tl.int32), codec)
    return values


@triton.jit
def _dequantized(
    codes: tl.tensor,
    scales: tl.tensor,
    scale_offsets: tl.tensor,
    is_valid: tl.tensor,
    cache: tl.constexpr,
) -> tl.tensor:
    """Returns the values of `codes` [keys, span], without any scale of the whole tensor.

    Each key's block scales start at `scales + scale_offsets`. `scales` is None if there are none.
    `is_valid` [keys, 1] says whose may be loaded, and `cache` is the CacheConfig of k or v.
    """
    element: tl.constexpr = cache.element
    if cache.element is None:  # They are 16-bit floats already.
        values = codes
    elif cache.is_converted:  # E4M3, which the GPU's own instruction turns into float16.
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        values = decode_quickly(codes.to(tl.int32), element)
    if scales is not None:
        factors = _scales(scales + scale_offsets, is_valid, cache)
        by_block = tl.reshape(values, (codes.shape[0], cache.span // cache.block, cache.block))
        values = tl.reshape(by_block * factors[:, :, None], (codes.shape[0], cache.span))
    return values


@triton.jit
def _seen_keys(
    row: tl.tensor, queries: tl.tensor, length: tl.tensor, window: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns where the keys that each row sees start and end, of a sequence with `length` keys.

    Under a TOP_LEFT mask, query i sees keys 0 to i. BOTTOM_RIGHT shifts that so that the last query
    sees the last key. A `window` keeps only that many of a row's latest keys.
    """
    query = row % queries  # The rows are all the queries of one head, and then of the next.
    end = query + 1  # As under a TOP_LEFT mask.
    if config.causal == "BOTTOM_RIGHT":
        end += length - queries
    elif config.causal == "":  # There is no mask.
        end = tl.zeros_like(row) + length
    start = tl.zeros_like(row)
    if window is not None:
        start = tl.maximum(end, window) - window
    return start, tl.minimum(end, length)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Returns tanh(x).

    Near zero, the exponential would lose the digits that a large softcap brings back.
    """
    is_near_zero = tl.abs(x) < 0.03
    by_series = x - x * x * x / 3
    by_exponential = 1 - 2 / (tl.exp(2 * x) + 1)
    return tl.where(is_near_zero, by_series, by_exponential)


@triton.jit
def _scale_or_one(pointer: tl.tensor) -> tl.tensor:
    return 1.0 if pointer is None else tl.load(pointer)


@triton.jit
def _store_split(
    part: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    top: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    cache: tl.constexpr,
) -> None:
    """Stores one split's softmax state at `part`, for `_merge_splits` to read.

    Each row takes `span` + 2 words: its weighted sum of values `total`, its largest score `top`,
    and its sum of weights `weight`. Rows from `rows` on only pad the tile, and are left out.
    """
    along_head = tl.arange(0, cache.span)[None, :]
    own_rows = part + row * (cache.span + 2)
    tl.store(own_rows + along_head, total, row < rows)
    tl.store(own_rows + cache.span, top, row < rows)
    tl.store(own_rows + cache.span + 1, weight, row < rows)


@triton.jit
def _load_past_l1(pointers: tl.tensor, is_valid: tl.tensor) -> tl.tensor:
    """Loads what other programs have written, which the L1 cache does not see."""
    return tl.load(pointers, is_valid, other=0.0, cache_modifier=".cg")


@triton.jit
def _merge_splits(
    parts: tl.tensor, part_size: tl.tensor, rows: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns the total, weight and top of all the splits, which it adds up in a fixed order.

    Split i has stored its rows at `parts + i * part_size`. Each row is `span` words of its total,
    and then one word each for its top and its weight.
    """
    cache: tl.constexpr = config.v
    row = tl.arange(0, config.tile_rows)[:, None]
    along_head = tl.arange(0, cache.span)[None, :]
    top = tl.full((config.tile_rows, 1), _NO_SCORE, tl.float32)
    weight = tl.full((config.tile_rows, 1), 0, tl.float32)
    total = tl.full((config.tile_rows, cache.span), 0, tl.float32)
    for split in range(config.splits):
        split_rows = parts + split * part_size + row * (cache.span + 2)
        split_top = _load_past_l1(split_rows + cache.span, row < rows)
        split_weight = _load_past_l1(split_rows + cache.span + 1, row < rows)
        split_total = _load_past_l1(split_rows + along_head, row < rows)
        new_top = tl.maximum(top, split_top)
        old_share = tl.exp2(top - new_top)
        split_share = tl.exp2(split_top - new_top)
        weight = weight * old_share + split_weight * split_share
        total = total * old_share + split_total * split_share
        top = new_top
    return total, weight, top


@triton.jit
def _keys_of_split(
    seen_start: tl.tensor, seen_end: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns where this program's keys start and end. The splits share out whole tiles of keys.

    They divide the keys that any row sees, from the least `seen_start` to the greatest `seen_end`.
    A split with no keys gets an end that is not after its start.
    """
    first_tile = tl.min(seen_start) // config.tile_keys
    end = tl.maximum(tl.max(seen_end), first_tile * config.tile_keys)
    tiles_per_split = tl.cdiv(tl.cdiv(end, config.tile_keys) - first_tile, config.splits)
    own_start = (first_tile + tl.program_id(1) * tiles_per_split) * config.tile_keys
    return own_start, tl.minimum(own_start + tiles_per_split * config.tile_keys, end)


@triton.jit
def _with_more_keys(
    total: tl.tensor, weight: tl.tensor, top: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Returns the total, weight and top after one more tile of keys.

    The earlier sums are rescaled to the new top. Every key's weight is 2 ** 8 times too large,
    which cancels in total / weight, and is rounded to the type of `values` for the dot.
    """
    new_top = tl.maximum(top, tl.max(scores, 1)[:, None])
    key_weights = tl.exp2(scores - new_top + _WEIGHT_EXPONENT).to(values.dtype)
    old_share = tl.exp2(top - new_top)
    weight = weight * old_share + tl.sum(key_weights.to(tl.float32), 1)[:, None]
    total = total * old_share + tl.dot(key_weights, values)
    return total, weight, new_top


@triton.jit
def _load_queries(
    q: tl.tensor, sequence_head: tl.tensor, row: tl.tensor, rows: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Returns one key head's queries [tile_rows, span], with zeros past `rows` and the head."""
    cache: tl.constexpr = config.k
    along_head = tl.arange(0, cache.span)[None, :]
    is_query = (row < rows) & (along_head < cache.size)
    q_tile = tl.load(q + (sequence_head * rows + row) * cache.size + along_head, is_query, other=0)
    if config.in_fp8:
        q_tile = q_tile.to(tl.float8e4nv, bitcast=True)
    return q_tile


@triton.jit
def _base_2_scores(
    q_tile: tl.tensor, k_tile: tl.tensor, score_scale: tl.tensor, softcap: tl.tensor
) -> tl.tensor:
    """Returns the scaled and capped scores times log2(e), so that exp2 can stand in for exp."""
    scores = tl.dot(q_tile, tl.trans(k_tile))
    if softcap is None:
        scores *= score_scale * _LOG2_E
    else:
        scores = _tanh(scores * (score_scale / softcap)) * softcap * _LOG2_E
    return scores


@triton.jit
def _store_result(
    out: tl.tensor,
    y: tl.tensor,
    sequence_head: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    cache: tl.constexpr,
) -> None:
    """Stores one key head's result [tile_rows, span], but nothing past `rows` or the head."""
    along_head = tl.arange(0, cache.span)[None, :]
    place = (sequence_head * rows + row) * cache.size + along_head
    tl.store(out + place, y.to(out.dtype.element_ty), (row < rows) & (along_head < cache.size))


@triton.jit(do_not_specialize=["window", "queries", "capacity", "page_count"])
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
    block_table: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    workspace: tl.tensor,
    score_scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    queries: tl.tensor,
    capacity: tl.tensor,
    page_count: tl.tensor,
    k_page_stride: tl.tensor,
    k_head_stride: tl.tensor,
    k_key_stride: tl.tensor,
    k_scales_page_stride: tl.tensor,
    k_scales_head_stride: tl.tensor,
    k_scales_key_stride: tl.tensor,
    v_page_stride: tl.tensor,
    v_head_stride: tl.tensor,
    v_key_stride: tl.tensor,
    v_scales_page_stride: tl.tensor,
    v_scales_head_stride: tl.tensor,
    v_scales_key_stride: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Writes softmax(q @ k^T) @ v for one tile of rows.

    The grid is [batch x key heads, splits, tiles of rows]. There are several splits only if there
    is one tile of rows, and then they meet in `workspace`.

    q and `out` are contiguous [batch, heads, queries, head size]. k and v are [pages, key heads,
    slots, head size], with `page_count` pages. A sequence has room for `capacity` keys, and
    `lengths` has how many it holds. `sinks` has one more score for each head.

    `q_scale`, `k_scale` and `v_scale` are for whole tensors, and the `_scales` for their blocks.
    Whatever the call lacks is None.
    """
    k_cache: tl.constexpr = config.k
    v_cache: tl.constexpr = config.v
    sequence_head = tl.program_id(0).to(tl.int64)  # One key head of one batch entry.
    entry = sequence_head // config.key_heads
    head = sequence_head % config.key_heads
    k += head * k_head_stride
    v += head * v_head_stride
    if k_scales is not None:
        k_scales += head * k_scales_head_stride
    if v_scales is not None:
        v_scales += head * v_scales_head_stride
    length = capacity
    if lengths is not None:
        length = tl.minimum(tl.maximum(tl.load(lengths + entry), 0), capacity).to(tl.int32)

    # Load this program's queries, and find the keys that they see.
    rows = config.group * queries
    row = tl.program_id(2) * config.tile_rows + tl.arange(0, config.tile_rows)[:, None]
    q_tile = _load_queries(q, sequence_head, row, rows, config)
    # The tile's rows past the last one see what that one does.
    seen_start, seen_end = _seen_keys(tl.minimum(row, rows - 1), queries, length, window, config)
    split_start, split_end = _keys_of_split(seen_start, seen_end, config)

    # The online softmax, over one tile of keys at a time.
    score_scale *= _scale_or_one(q_scale) * _scale_or_one(k_scale)
    top = tl.full((config.tile_rows, 1), _NO_SCORE, tl.float32)
    weight = tl.full((config.tile_rows, 1), 0, tl.float32)
    total = tl.full((config.tile_rows, v_cache.span), 0, tl.float32)
    for start in range(split_start, split_end, config.tile_keys):
        key = start + tl.arange(0, config.tile_keys)
        page, slot, is_valid = _slots(
            key[:, None], key[:, None] < length, entry, block_table, capacity, page_count, config
        )
        k_codes = _load_codes(k + page * k_page_stride + slot * k_key_stride, is_valid, k_cache)
        v_codes = _load_codes(v + page * v_page_stride + slot * v_key_stride, is_valid, v_cache)
        if config.in_fp8:
            k_tile = k_codes.to(tl.float8e4nv, bitcast=True)
            v_tile = v_codes.to(tl.float8e4nv, bitcast=True)
        else:
            k_scale_slot = slot // k_cache.keys_per_scale
            v_scale_slot = slot // v_cache.keys_per_scale
            k_scale_offsets = page * k_scales_page_stride + k_scale_slot * k_scales_key_stride
            v_scale_offsets = page * v_scales_page_stride + v_scale_slot * v_scales_key_stride
            k_values = _dequantized(k_codes, k_scales, k_scale_offsets, is_valid, k_cache)
            k_tile = k_values.to(q_tile.dtype)
            v_values = _dequantized(v_codes, v_scales, v_scale_offsets, is_valid, v_cache)
            v_tile = v_values.to(q_tile.dtype)
        scores = _base_2_scores(q_tile, k_tile, score_scale, softcap)
        is_seen = key[None, :] < seen_end
        if window is not None:
            is_seen &= key[None, :] >= seen_start
        scores = tl.where(is_seen, scores, -float("inf"))
        total, weight, top = _with_more_keys(total, weight, top, scores, v_tile)

    # With several splits, each stores its part, and only the last to arrive writes the result.
    is_complete = True
    if config.splits > 1:
        # The workspace starts with a counter of two words for each `sequence_head`. Then comes a
        # part for each of their splits, whose rows are `span` words of total, a top and a weight.
        part_size = rows * (v_cache.span + 2)
        parts = workspace + 2 * tl.num_programs(0) + sequence_head * config.splits * part_size
        own_part = parts + tl.program_id(1) * part_size
        _store_split(own_part, total, weight, top, row, rows, v_cache)
        is_complete = arrivals.is_last(workspace + 2 * sequence_head, config.splits)
    if is_complete:
        if config.splits > 1:
            total, weight, top = _merge_splits(parts, part_size, rows, config)
        if sinks is not None:  # A sink takes weight, and adds no value.
            sink = tl.load(sinks + head * config.group + row // queries, row < rows, other=0)
            weight += tl.exp2(sink.to(tl.float32) * _LOG2_E - top + _WEIGHT_EXPONENT)
        # A row that has seen no key has a weight of 0, and gives zeros.
        y = tl.where(weight == 0, 0.0, total / weight * _scale_or_one(v_scale))
        _store_result(out, y, sequence_head, row, rows, v_cache)
