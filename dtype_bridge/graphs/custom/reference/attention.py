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
_MX_BLOCK = 32


def _number(call: NodeCall, port: str) -> Tensor | float:
    value = call.optional(port)
    return 1.0 if value is None else value.reshape(())


def _lengths(call: NodeCall, side: str, batch: int, longest: int) -> list[int]:
    lengths, cumulative = call.optional(f"seq_len_{side}"), call.optional(f"cu_seq_len_{side}")
    if cumulative is not None:
        lengths = cumulative.flatten().diff()
    if not call.attribute("use_padding_mask") or lengths is None:
        return [longest] * batch
    if lengths.min() < 0 or lengths.max() > longest:
        raise ArgumentError(f"A length in seq_len_{side} is outside 0 to {longest}.")
    return lengths.flatten().long().tolist()


def _capacity(call: NodeCall, name: str) -> int:
    table, positions = call.optional(f"paged_attention_{name}_table"), call.tensor(name).shape[2]
    if table is None:
        return positions
    return call.attribute("paged_attention_max_seq_len_kv", default=table.shape[2] * positions)


def _sequence(call: NodeCall, name: str, values: Tensor, entry: int, length: int) -> Tensor:
    """Returns the valid keys or values of one sequence, [heads, length, size]."""
    table = call.optional(f"paged_attention_{name}_table")
    if table is None:
        return values[entry, :, :length]
    pages = table[entry, 0, : math.ceil(length / values.shape[2]), 0]
    if not ((pages >= 0) & (pages < len(values))).all():
        raise ArgumentError(f"A page of sequence {entry} is outside the {len(values)} of {name}.")
    return values[pages.long()].transpose(0, 1).flatten(1, 2)[:, :length]


def _operand(call: NodeCall, name: str) -> Tensor:
    if call.node.kind != "SDPA_MXFP8":
        return call.tensor(name) * _number(call, f"descale_{name}")
    block = (_MX_BLOCK, 1) if name == "v" else (1, _MX_BLOCK)
    return descaled(call.tensor(name), call.tensor(f"descale_{name}"), block)


def _alibi_slope(head: int, heads: int) -> float:
    """The heads past the last power of two take every other slope of the next one."""
    whole = 1 << heads.bit_length() - 1
    exponent = (head + 1) / whole if head < whole else (2 * (head - whole) + 1) / (2 * whole)
    return 2 ** (-8 * exponent)


def _is_seen(call: NodeCall, queries: int, keys: int) -> Tensor:
    is_from_bottom = call.attribute("use_causal_mask_bottom_right", default=False)
    is_causal = call.attribute("use_causal_mask", default=False) or is_from_bottom
    is_from_bottom |= call.attribute("diagonal_alignment") == "BOTTOM_RIGHT"
    ahead = call.attribute(
        "diagonal_band_right_bound", "right_bound", default=0 if is_causal else math.inf
    )
    spellings = "diagonal_band_left_bound", "left_bound", "sliding_window_length", "sliding_window"
    behind = call.attribute(*spellings, default=math.inf)
    diagonal = (
        torch.arange(queries, device=call.device)[:, None] + (keys - queries) * is_from_bottom
    )
    distance = torch.arange(keys, device=call.device) - diagonal
    return (distance <= ahead) & (distance > -behind)


class _Head(NamedTuple):
    """One query head of one sequence, without its padding."""

    rows: tuple[int, int, slice]  # Where its queries are.
    key_rows: tuple[int, int, slice]
    value_rows: tuple[int, int, slice]
    q: Tensor
    k: Tensor
    v: Tensor
    scores: Tensor  # After the scale, the bias and the masks.
    sink: Tensor  # [1], or empty.


def _score_scale(call: NodeCall) -> Tensor | float:
    return _number(call, "attn_scale") * call.attribute("attn_scale", default=1.0)


def _heads(call: NodeCall) -> Iterator[_Head]:
    call.attribute(*_HINTS)
    q, k, v = (_operand(call, name) for name in "qkv")
    batch, heads, longest, _ = q.shape
    bias, sinks, has_alibi = (
        call.optional("bias"),
        call.optional("sink_token"),
        call.attribute("use_alibi_mask"),
    )
    capacity = min(_capacity(call, "k"), _capacity(call, "v"))
    lengths = zip(
        _lengths(call, "q", batch, longest), _lengths(call, "kv", batch, capacity), strict=True
    )
    for (entry, (queries, keys)), head in itertools.product(enumerate(lengths), range(heads)):
        key_head, value_head = (head * each.shape[1] // heads for each in (k, v))
        own_k = _sequence(call, "k", k[:, key_head, None], entry, keys)[0]
        own_v = _sequence(call, "v", v[:, value_head, None], entry, keys)[0]
        own_q = q[entry, head, :queries]
        scores = own_q @ own_k.mT * _score_scale(call)
        if bias is not None:
            scores = scores + bias.expand(batch, heads, -1, -1)[entry, head, :queries, :keys]
        if has_alibi:
            rows, columns = (torch.arange(size, device=q.device) for size in (queries, keys))
            scores = scores + _alibi_slope(head, heads) * (columns - rows[:, None]).double()
        yield _Head(
            rows=(entry, head, slice(queries)),
            key_rows=(entry, key_head, slice(keys)),
            value_rows=(entry, value_head, slice(keys)),
            q=own_q,
            k=own_k,
            v=own_v,
            scores=scores.masked_fill(~_is_seen(call, queries, keys), -math.inf),
            sink=q.new_empty(0) if sinks is None else sinks.flatten()[head, None],
        )


def _probabilities(logits: Tensor, log_total: Tensor) -> Tensor:
    """A row that sees no key has none."""
    return torch.where(logits == -math.inf, 0, (logits - log_total).exp())


def _amax(x: Tensor) -> Tensor:
    return x.nan_to_num(0).abs().max().reshape(1, 1, 1, 1)


def forward(call: NodeCall) -> dict[str, Tensor]:
    q = call.tensor("q")
    y = q.new_full((*q.shape[:3], call.tensor("v").shape[3]), math.nan)
    log_totals, tops = q.new_full((2, *q.shape[:3], 1), math.nan)
    largest_probability = q.new_zeros(1, 1, 1, 1)
    for head in _heads(call):
        # A last logit of minus infinity lets a row have no key.
        extra = torch.cat([head.sink, q.new_full((1,), -math.inf)])
        logits = torch.cat([head.scores, extra.expand(len(head.q), -1)], 1)
        log_totals[head.rows] = logits.logsumexp(1, keepdim=True)
        tops[head.rows] = logits.amax(1, keepdim=True)
        probabilities = _probabilities(head.scores, log_totals[head.rows])
        y[head.rows] = probabilities @ head.v
        if probabilities.numel():
            largest_probability = largest_probability.maximum(_amax(probabilities))
    y *= _number(call, "scale_s") * _number(call, "descale_s")
    return {
        "O": y * _number(call, "scale_o"),
        "Stats": log_totals / math.log(2) if call.attribute("stats_use_log2") else log_totals,
        "score_max": tops,
        "score_sum_exp": (log_totals - tops).exp(),
        "Amax_S": largest_probability,
        "Amax_O": _amax(y),
    }


def backward(call: NodeCall) -> dict[str, Tensor]:
    """It uses the output and the statistics that it is given, as cuDNN does."""
    y, grad, log_totals = _operand(call, "o"), _operand(call, "dO"), call.tensor("stats")
    of_q, of_k, of_v = (torch.zeros_like(call.tensor(name)) for name in "qkv")
    of_sinks, largest_of_scores = y.new_zeros(1, y.shape[1], 1, 1), y.new_zeros(1, 1, 1, 1)
    bias = call.optional("bias")
    of_bias = y.new_zeros(()) if bias is None else torch.zeros_like(bias)
    # In FP8 these two are rounded under scales, which are then taken off again.
    probability_gain = _number(call, "scale_s") * _number(call, "descale_s")
    score_gain = _number(call, "scale_dP") * _number(call, "descale_dP") * _score_scale(call)
    for head in _heads(call):
        entry, number, rows = head.rows
        own_grad, log_total = grad[head.rows], log_totals[head.rows]
        probabilities = _probabilities(head.scores, log_total)
        mean_slope = (own_grad * y[head.rows]).sum(1, keepdim=True)
        of_scores = probabilities * (own_grad @ head.v.mT - mean_slope)
        of_q[head.rows] = of_scores @ head.k * score_gain
        of_k[head.key_rows] += of_scores.mT @ head.q * score_gain
        of_v[head.value_rows] += probabilities.mT @ own_grad * probability_gain
        of_sinks[0, number] -= (_probabilities(head.sink, log_total) * mean_slope).sum()
        if bias is not None:
            own = of_bias[entry % len(bias), number % bias.shape[1], rows, head.key_rows[2]]
            own += of_scores.sum_to_size(own.shape)
        if of_scores.numel():
            largest_of_scores = largest_of_scores.maximum(_amax(of_scores * _score_scale(call)))
    results = {"dBias": of_bias, "dSink_token": of_sinks, "amax_dP": largest_of_scores}
    for name, gradient in ("dQ", of_q), ("dK", of_k), ("dV", of_v):
        results[name] = gradient * _number(call, f"scale_{name}")
        results[f"amax_{name}"] = _amax(gradient)
    return results
