"""Attention through torch's scaled_dot_product_attention, without a mask of queries x keys."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.tensors.kernels.backends import is_eager

# The corner of a causal mask that its diagonal starts from, as cuDNN names it.
TOP_LEFT, BOTTOM_RIGHT = "TOP_LEFT", "BOTTOM_RIGHT"
_MASKED_QUERIES = 128  # With lengths, a causal mask is built for so many queries at a time.


def _fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    """torch holds all the scores unless each head is contiguous, and on the CPU of one size."""
    value_size = v.shape[3]
    if q.is_cpu and q.shape[3] != value_size:
        size = max(q.shape[3], value_size)
        q, k, v = (functional.pad(x, (0, size - x.shape[3])) for x in (q, k, v))
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    if q.is_meta:  # There torch would spell it out, where a GPU runs one kernel.
        return q.new_ones(*q.shape[:3], value_size)
    y = functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return y[..., :value_size]


def _bottom_right(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if q.is_meta:
        return _fused(q, k, v, scale)
    if q.is_cuda and is_eager(q):
        from torch.nn.attention.bias import causal_lower_right  # It imports all of torch.compile.

        return _fused(q, k, v, scale, causal_lower_right(queries, keys))
    # With the queries reversed, row i sees the keys j with i + j < keys. So each row of the mask is
    # the one before it moved by one, and all are views of one vector.
    sums = torch.arange(queries + keys, device=q.device)
    vector = q.new_zeros(queries + keys).masked_fill(sums >= keys, -math.inf)
    mask = vector.as_strided((1, 1, queries, keys), (0, 0, 1, 1))
    return _fused(q.flip(2), k, v, scale, mask).flip(2)


def _with_lengths(
    q: Tensor, k: Tensor, v: Tensor, causal: str | None, scale: float, lengths: Tensor
) -> Tensor:
    """A query that sees no key gives zeros."""
    queries, key = q.shape[2], torch.arange(k.shape[2], device=q.device)
    lengths = lengths.clamp(max=k.shape[2]).view(-1, 1, 1, 1)
    is_valid = key < lengths
    # A mask alone would let NaN through from the unused part of the cache.
    k, v = k.masked_fill(~is_valid.mT, 0), v.masked_fill(~is_valid.mT, 0)
    if causal is None:
        return _fused(q, k, v, scale, is_valid)
    results = q.new_empty(*q.shape[:3], v.shape[3])
    for start in range(0, max(queries, 1), _MASKED_QUERIES):
        own = q[:, :, start : start + _MASKED_QUERIES]
        query = torch.arange(start, start + own.shape[2], device=q.device)[:, None]
        last_seen = query + lengths - queries if causal == BOTTOM_RIGHT else query
        mask = key <= last_seen.minimum(lengths - 1)
        results[:, :, start : start + _MASKED_QUERIES] = _fused(own, k, v, scale, mask)
    return results


def attend(
    q: Tensor, k: Tensor, v: Tensor, causal: str | None, scale: float | None, lengths: Tensor | None
) -> Tensor:
    scale = scale or q.shape[3] ** -0.5
    queries, keys = q.shape[2], k.shape[2]
    if lengths is not None:
        return _with_lengths(q, k, v, causal, scale, lengths)
    if causal == BOTTOM_RIGHT and 1 < queries < keys:
        return _bottom_right(q, k, v, scale)
    is_causal = causal == TOP_LEFT or (causal == BOTTOM_RIGHT and queries == keys)
    return _fused(q, k, v, scale, is_causal=bool(is_causal))
