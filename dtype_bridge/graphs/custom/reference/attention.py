"""Attention, forward and backward. A row past its sequence is NaN, as cuDNN leaves it undefined."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.custom.reference.block_scales import descaled
from dtype_bridge.graphs.custom.reference.graph import NodeCall

# These choose a kernel or size a workspace, and change no value.
_HINTS = (
    "implementation", "is_inference", "generate_stats", "unfuse_fma", "use_deterministic_algorithm",
    "max_total_seq_len_q", "max_total_seq_len_kv",
)  # fmt: skip
# Each bound of the mask's band has several spellings.
_LEFT_BOUND = "diagonal_band_left_bound", "left_bound", "sliding_window_length", "sliding_window"
_RIGHT_BOUND = "diagonal_band_right_bound", "right_bound"
_MX_BLOCK = 32


def _number(call: NodeCall, port: str) -> Tensor | float:
    """Returns the one number at a port, or 1 if the node has none there."""
    value = call.optional(port)
    return 1.0 if value is None else value.reshape(())


def _lengths(call: NodeCall, side: str, batch: int, longest: int) -> list[int]:
    """Returns how many queries or keys each sequence has. `side` is "q" or "kv".

    Without a padding mask, all have `longest`. Raises for a length that is out of range.
    """
    lengths = call.optional(f"seq_len_{side}")
    cumulative = call.optional(f"cu_seq_len_{side}")
    if cumulative is not None:
        lengths = cumulative.flatten().diff()
    if not call.attribute("use_padding_mask") or lengths is None:
        return [longest] * batch
    if lengths.min() < 0 or lengths.max() > longest:
        raise ArgumentError(f"A length in seq_len_{side} is outside 0 to {longest}.")
    return lengths.flatten().long().tolist()


def _capacity(call: NodeCall, name: str) -> int:
    """Returns how many positions one sequence has room for in "k" or "v"."""
    table = call.optional(f"paged_attention_{name}_table")
    page_size = call.tensor(name).shape[2]
    if table is None:  # Each sequence is one page.
        return page_size
    return call.attribute("paged_attention_max_seq_len_kv", default=table.shape[2] * page_size)


def _sequence(call: NodeCall, name: str, head: Tensor, entry: int, length: int) -> Tensor:
    """Returns the valid keys or values of one sequence, [length, size].

    `head` is one head of "k" or "v": [sequences or pages, positions, size].
    """
    table = call.optional(f"paged_attention_{name}_table")
    if table is None:
        return head[entry, :length]
    page_count, page_size, _ = head.shape
    pages = table[entry, 0, : math.ceil(length / page_size), 0]
    if not ((pages >= 0) & (pages < page_count)).all():
        raise ArgumentError(f"A page of sequence {entry} is outside the {page_count} of {name}.")
    return head[pages.long()].flatten(0, 1)[:length]


def _operand(call: NodeCall, name: str) -> Tensor:
    """Returns the values at a port, times their scale or their block scales."""
    if call.node.kind != "SDPA_MXFP8":
        return call.tensor(name) * _number(call, f"descale_{name}")
    block = (_MX_BLOCK, 1) if name == "v" else (1, _MX_BLOCK)
    return descaled(call.tensor(name), call.tensor(f"descale_{name}"), block)


def _alibi_slope(head: int, heads: int) -> float:
    """Returns how much a head's scores fall with each key further back.

    The heads past the last power of two take every other slope of the next power's.
    """
    power_of_two = 2 ** (heads.bit_length() - 1)
    if head < power_of_two:
        return 2 ** (-8 * (head + 1) / power_of_two)
    return _alibi_slope(2 * (head - power_of_two), 2 * power_of_two)


def _is_seen(call: NodeCall, queries: int, keys: int) -> Tensor:
    """Returns [queries, keys]: whether a key lies within the band around a query's diagonal."""
    has_bottom_right_mask = call.attribute("use_causal_mask_bottom_right", default=False)
    is_causal = call.attribute("use_causal_mask", default=False) or has_bottom_right_mask
    is_from_bottom = call.attribute("diagonal_alignment") == "BOTTOM_RIGHT" or has_bottom_right_mask
    keys_ahead = call.attribute(*_RIGHT_BOUND, default=0 if is_causal else math.inf)
    window = call.attribute(*_LEFT_BOUND, default=math.inf)  # It counts the diagonal's own key.

    diagonal = torch.arange(queries, device=call.device)[:, None]
    if is_from_bottom:
        diagonal += keys - queries
    distance = torch.arange(keys, device=call.device) - diagonal
    return (distance <= keys_ahead) & (distance > -window)


class _Head(NamedTuple):
    """One query head of one sequence, without its padding."""

    # Each is an index of [batch, heads, tokens].
    rows: tuple[int, int, slice]  # Where its queries are.
    key_rows: tuple[int, int, slice]
    value_rows: tuple[int, int, slice]
    q: Tensor
    k: Tensor
    v: Tensor
    scores: Tensor  # After the scale, the bias and the masks.
    sink: Tensor  # [1], or empty.


def _score_scale(call: NodeCall) -> Tensor | float:
    """Returns the scale of the scores, which is a tensor or an attribute."""
    return _number(call, "attn_scale") * call.attribute("attn_scale", default=1.0)


def _heads(call: NodeCall) -> Iterator[_Head]:
    """Yields each query head of each sequence, with its scores."""
    call.attribute(*_HINTS)  # This only notes them as read.
    q, k, v = (_operand(call, name) for name in "qkv")
    batch, heads, most_queries, _ = q.shape
    bias = call.optional("bias")
    sinks = call.optional("sink_token")
    has_alibi = call.attribute("use_alibi_mask")
    capacity = min(_capacity(call, "k"), _capacity(call, "v"))
    query_counts = _lengths(call, "q", batch, most_queries)
    key_counts = _lengths(call, "kv", batch, capacity)

    sequences = enumerate(zip(query_counts, key_counts, strict=True))
    for (entry, (query_count, key_count)), head in itertools.product(sequences, range(heads)):
        # Several query heads may share one head of keys or of values.
        key_head = head * k.shape[1] // heads
        value_head = head * v.shape[1] // heads
        own_q = q[entry, head, :query_count]
        own_k = _sequence(call, "k", k[:, key_head], entry, key_count)
        own_v = _sequence(call, "v", v[:, value_head], entry, key_count)
        scores = own_q @ own_k.mT * _score_scale(call)
        if bias is not None:
            scores = (
                scores + bias.expand(batch, heads, -1, -1)[entry, head, :query_count, :key_count]
            )
        if has_alibi:
            rows = torch.arange(query_count, device=q.device)[:, None]
            distance = torch.arange(key_count, device=q.device) - rows
            scores = scores + _alibi_slope(head, heads) * distance.double()
        yield _Head(
            rows=(entry, head, slice(query_count)),
            key_rows=(entry, key_head, slice(key_count)),
            value_rows=(entry, value_head, slice(key_count)),
            q=own_q,
            k=own_k,
            v=own_v,
            scores=scores.masked_fill(~_is_seen(call, query_count, key_count), -math.inf),
            sink=q.new_empty(0) if sinks is None else sinks.flatten()[head, None],
        )


def _probabilities(logits: Tensor, log_total: Tensor) -> Tensor:
    """Returns the softmax, given its log-sum-exp. A row that sees no key has only zeros."""
    return torch.where(logits == -math.inf, 0, (logits - log_total).exp())


def _amax(x: Tensor) -> Tensor:
    """Returns the largest magnitude that is not NaN, in the dims that cuDNN gives it."""
    return x.nan_to_num(0).abs().max().reshape(1, 1, 1, 1)


def forward(call: NodeCall) -> dict[str, Tensor]:
    """Returns the attention, the statistics of each row's softmax, and the amaxes of FP8."""
    q = call.tensor("q")
    rows_shape = q.shape[:3]
    y = q.new_full((*rows_shape, call.tensor("v").shape[3]), math.nan)
    log_totals = q.new_full((*rows_shape, 1), math.nan)
    top_logits = log_totals.clone()
    largest_probability = q.new_zeros(1, 1, 1, 1)
    for head in _heads(call):
        # A last logit of minus infinity lets a row have no key.
        extra_logits = torch.cat([head.sink, q.new_full((1,), -math.inf)])
        logits = torch.cat([head.scores, extra_logits.expand(len(head.q), -1)], 1)
        log_totals[head.rows] = logits.logsumexp(1, keepdim=True)
        top_logits[head.rows] = logits.amax(1, keepdim=True)
        probabilities = _probabilities(head.scores, log_totals[head.rows])
        y[head.rows] = probabilities @ head.v
        if probabilities.numel():
            largest_probability = largest_probability.maximum(_amax(probabilities))
    # In FP8 the probabilities are rounded under a scale, which is then taken off again.
    y *= _number(call, "scale_s") * _number(call, "descale_s")
    return {
        "O": y * _number(call, "scale_o"),
        "Stats": log_totals / math.log(2) if call.attribute("stats_use_log2") else log_totals,
        "score_max": top_logits,
        "score_sum_exp": (log_totals - top_logits).exp(),
        "Amax_S": largest_probability,
        "Amax_O": _amax(y),
    }


def _add_to_bias_gradient(grad_bias: Tensor, head: _Head, grad_scores: Tensor) -> None:
    """Adds one head's share. Any axis of the bias may have size 1, and is then summed over."""
    entry, head_number, queries = head.rows
    _, _, keys = head.key_rows
    entries, heads, _, _ = grad_bias.shape
    # The remainder is 0 along an axis of size 1. `share` is a view, which is added to in place.
    share = grad_bias[entry % entries, head_number % heads, queries, keys]
    share += grad_scores.sum_to_size(share.shape)


def backward(call: NodeCall) -> dict[str, Tensor]:
    """Returns the gradients. It uses the output and statistics that it is given, as cuDNN does."""
    y = _operand(call, "o")
    grad_y = _operand(call, "dO")
    log_totals = call.tensor("stats")
    bias = call.optional("bias")
    grad_q, grad_k, grad_v = (torch.zeros_like(call.tensor(name)) for name in "qkv")
    grad_bias = y.new_zeros(()) if bias is None else torch.zeros_like(bias)
    grad_sinks = y.new_zeros(1, y.shape[1], 1, 1)
    amax_of_scores = y.new_zeros(1, 1, 1, 1)
    # In FP8 the probabilities and the scores' gradients are scaled for rounding, and then descaled.
    probability_gain = _number(call, "scale_s") * _number(call, "descale_s")
    score_gain = _number(call, "scale_dP") * _number(call, "descale_dP") * _score_scale(call)

    for head in _heads(call):
        own_grad = grad_y[head.rows]
        log_total = log_totals[head.rows]
        probabilities = _probabilities(head.scores, log_total)
        # The softmax subtracts from each probability's gradient their mean under it.
        mean_grad = (own_grad * y[head.rows]).sum(1, keepdim=True)
        grad_scores = probabilities * (own_grad @ head.v.mT - mean_grad)
        grad_q[head.rows] = grad_scores @ head.k * score_gain
        grad_k[head.key_rows] += grad_scores.mT @ head.q * score_gain
        grad_v[head.value_rows] += probabilities.mT @ own_grad * probability_gain
        _, head_number, _ = head.rows
        grad_sinks[0, head_number] -= (_probabilities(head.sink, log_total) * mean_grad).sum()
        if bias is not None:
            _add_to_bias_gradient(grad_bias, head, grad_scores)
        if grad_scores.numel():
            amax_of_scores = amax_of_scores.maximum(_amax(grad_scores * _score_scale(call)))

    results = {"dBias": grad_bias, "dSink_token": grad_sinks, "amax_dP": amax_of_scores}
    for name, gradient in ("dQ", grad_q), ("dK", grad_k), ("dV", grad_v):
        results[name] = gradient * _number(call, f"scale_{name}")
        results[f"amax_{name}"] = _amax(gradient)
    return results
