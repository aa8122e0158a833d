"""Attention through torch's scaled_dot_product_attention, without a mask of queries x keys."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge._compat import torch as compat
from dtype_bridge.tensors.kernels.backends import is_eager

# The corner of a causal mask that its diagonal starts from, as cuDNN names it.
TOP_LEFT, BOTTOM_RIGHT = "TOP_LEFT", "BOTTOM_RIGHT"
_MASKED_QUERIES = 128  # A mask is built for so many queries at a time.


class ScoreRule(NamedTuple):
    """How a query's products with the keys become their weights."""

    scale: float
    causal: str | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None


def _arranged_for_fused_kernel(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns q, k and v with contiguous last axes, and on the CPU, zero-padded to one head size.

    For any other operands, torch falls back to holding all the scores in memory.
    """
    if q.is_cpu and q.shape[3] != v.shape[3]:
        head_size = max(q.shape[3], v.shape[3])
        q = functional.pad(q, (0, head_size - q.shape[3]))
        k = functional.pad(k, (0, head_size - k.shape[3]))
        v = functional.pad(v, (0, head_size - v.shape[3]))
    if q.stride(3) != 1:
        q = q.contiguous()
    if k.stride(3) != 1:
        k = k.contiguous()
    if v.stride(3) != 1:
        v = v.contiguous()
    return q, k, v


def _torch_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    """Returns torch's attention, with the operands arranged so that it takes a fused kernel.

    All are [batch, heads, sequence, head size]. On meta tensors it only gives the result's shape.
    """
    value_size = v.shape[3]
    q, k, v = _arranged_for_fused_kernel(q, k, v)
    # `Graph.check` counts kernel launches on meta tensors. There torch splits its attention into
    # many operators, so `new_ones` stands in for the one kernel that a GPU runs.
    if q.is_meta:
        return q.new_ones(*q.shape[:3], value_size)

    batch, heads, queries, head_size = q.shape
    key_heads = k.shape[1]
    if queries == 1 and q.is_cpu and not is_causal:
        # The query heads that share a key head become the queries of one head, so that its keys
        # are read once: [batch, 8, 1, size] with 2 key heads becomes [batch, 2, 4, size].
        q = q.reshape(batch, key_heads, heads // key_heads, head_size)
    # Some of cuDNN's kernels, which torch may pick on a GPU, are wrong for a single query.
    elif queries == 1 and compat.may_get_one_query_wrong(q):
        q = torch.cat([q, q], 2)  # The second query avoids the faulty kernel, and is cut off below.
    y = functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=q.shape[1] != key_heads
    )

    y = y[..., :value_size]  # Without any padding of the head size.
    were_heads_regrouped = q.shape[1] != heads
    if were_heads_regrouped:
        return y.reshape(batch, heads, 1, value_size)
    return y[:, :, :queries]  # Without any second query.


def _bottom_right_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Returns causal attention for queries that are the last of the sequence.

    All are [batch, heads, sequence, head size], with fewer queries than keys. The last query sees
    every key, and each one before it sees one fewer.
    """
    queries = q.shape[2]
    keys = k.shape[2]
    if q.is_meta:  # With no values, no mask is needed.
        return _torch_attention(q, k, v, scale)
    if q.is_cuda and is_eager(q):  # No tracer is recording, so torch's own mask object will do.
        from torch.nn.attention.bias import causal_lower_right  # It imports all of torch.compile.

        return _torch_attention(q, k, v, scale, causal_lower_right(queries, keys))
    # With the queries reversed, row i sees the keys j with i + j < keys. So each row of the mask is
    # the one before it moved by one, and all are views of one vector. For 2 queries and 3 keys,
    # the vector is [0, 0, 0, -inf, -inf], and the rows are [0, 0, 0] and [0, 0, -inf].
    i_plus_j = torch.arange(queries + keys, device=q.device)
    vector = q.new_zeros(queries + keys).masked_fill(i_plus_j >= keys, -math.inf)
    mask = vector.as_strided((1, 1, queries, keys), (0, 0, 1, 1))
    return _torch_attention(q.flip(2), k, v, scale, mask).flip(2)


def _softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Returns the keys' weights, for scores [batch, heads, queries, keys] and any sinks [heads].

    A sink is one more key, whose value is zero. So it takes weight from the others, and its own
    weight is not returned.
    """
    batch, heads, queries, keys = scores.shape
    lowest_score = torch.finfo(scores.dtype).min
    if sinks is None:  # A sink of the lowest score takes the weight of a query that sees no key.
        sinks = scores.new_full((heads,), lowest_score)
    sink_scores = sinks.to(scores.dtype).clamp(min=lowest_score).view(heads, 1, 1)
    with_sinks = torch.cat([scores, sink_scores.expand(batch, heads, queries, 1)], 3)
    return with_sinks.softmax(3)[..., :keys]


def _unfused_attention(q: Tensor, k: Tensor, v: Tensor, rule: ScoreRule, mask: Tensor) -> Tensor:
    """Returns attention by products and a softmax, for the softcap and sinks that torch's lacks.

    q is [batch, heads, queries, head size], and k and v may have fewer heads. `mask` broadcasts to
    [batch, heads, queries, keys], and is true where a query sees a key.
    """
    batch, heads, queries, head_size = q.shape
    _, key_heads, keys, value_size = v.shape
    rows = heads // key_heads * queries  # All the queries that share a key head.
    products = q.reshape(batch, key_heads, rows, head_size) @ k.mT
    scores = products.view(batch, heads, queries, keys) * rule.scale
    if rule.softcap is not None:
        scores = rule.softcap * torch.tanh(scores / rule.softcap)
    scores = scores.masked_fill(~mask, -math.inf)
    weights = _softmax_with_sinks(scores, rule.sinks)
    y = weights.reshape(batch, key_heads, rows, keys) @ v
    return y.view(batch, heads, queries, value_size)


def _mask_of(key_index: Tensor, diagonal: Tensor, key_counts: Tensor, rule: ScoreRule) -> Tensor:
    """Returns true where a query sees a key.

    `diagonal` has the index of each query's own key. `key_counts` has each sequence's number of
    valid keys.
    """
    mask = key_index < key_counts
    if rule.causal is not None:
        mask = mask & (key_index <= diagonal)
    if rule.window is not None:
        mask = mask & (key_index > diagonal - rule.window)
    return mask


def _masked_attention(
    q: Tensor, k: Tensor, v: Tensor, rule: ScoreRule, lengths: Tensor | None
) -> Tensor:
    """Returns attention under a mask, some queries at a time. One that sees no key gives zeros.

    q, k and v are [batch, heads, sequence, head size]. `lengths` is [batch], and counts each
    sequence's valid keys.
    """
    queries = q.shape[2]
    keys = k.shape[2]
    key_index = torch.arange(keys, device=q.device)
    # Each sequence's number of valid keys, shaped to broadcast to [batch, heads, queries, keys].
    if lengths is None:
        key_counts = key_index.new_full((1, 1, 1, 1), keys)
    else:
        key_counts = lengths.clamp(max=keys).view(-1, 1, 1, 1)
        # A mask alone would let NaN through from the unused part of the cache.
        is_unused = (key_index >= key_counts).mT  # [batch, 1, keys, 1]
        k = k.masked_fill(is_unused, 0)
        v = v.masked_fill(is_unused, 0)

    y = q.new_empty(*q.shape[:3], v.shape[3])
    # It runs once even with no queries, so that autograd links y to the operands.
    for start in range(0, max(queries, 1), _MASKED_QUERIES):
        rows = slice(start, start + _MASKED_QUERIES)
        chunk_q = q[:, :, rows]
        query_index = torch.arange(start, start + chunk_q.shape[2], device=q.device)[:, None]
        diagonal = query_index  # The index of each query's own key.
        if rule.causal == BOTTOM_RIGHT:  # The last query has the last valid key.
            diagonal = query_index + key_counts - queries
        mask = _mask_of(key_index, diagonal, key_counts, rule)
        if rule.softcap is None and rule.sinks is None:
            y[:, :, rows] = _torch_attention(chunk_q, k, v, rule.scale, mask)
        else:
            y[:, :, rows] = _unfused_attention(chunk_q, k, v, rule, mask)
    return y


def attend(q: Tensor, k: Tensor, v: Tensor, rule: ScoreRule, lengths: Tensor | None) -> Tensor:
    """Returns attention on plain tensors, in the cheapest way that the rule allows.

    All are [batch, heads, sequence, head size]. `lengths` counts each sequence's valid keys.
    """
    queries = q.shape[2]
    keys = k.shape[2]
    needs_mask = lengths is not None or rule.window or rule.softcap or rule.sinks is not None
    if needs_mask:
        return _masked_attention(q, k, v, rule, lengths)
    if rule.causal == BOTTOM_RIGHT and 1 < queries < keys:
        return _bottom_right_attention(q, k, v, rule.scale)
    # Two cases of BOTTOM_RIGHT get here. With as many queries as keys, it is the same mask as
    # TOP_LEFT. With one query, that query sees every key, and needs no mask.
    is_causal = rule.causal == TOP_LEFT or (rule.causal == BOTTOM_RIGHT and queries == keys)
    return _torch_attention(q, k, v, rule.scale, is_causal=bool(is_causal))
