"""Attention, forward and backward. A row past its sequence is NaN, as cuDNN leaves it undefined.

Tensors are [batch, heads, tokens, size]. A port is cuDNN's name for one of a node's inputs or
outputs. In those names, s is the probabilities, o the output, and dP the scores' gradient.
`call.tensor(port)` gives an input's float64 values, and `call.optional(port)` None if it is absent.
"""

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


def _scalar_or_one(call: NodeCall, port: str) -> Tensor | float:
    """Returns the one number at a port, or 1 if the node has none there."""
    value = call.optional(port)
    return 1.0 if value is None else value.reshape(())


def _lengths(call: NodeCall, side: str, batch: int, longest: int) -> list[int]:
    """Returns how many queries or keys each sequence has. `side` is "q" or "kv".

    Without a padding mask, all have `longest`. Raises for a length that is missing or out of range.
    """
    # A node has either the lengths, such as [3, 2], or their running total, [0, 3, 5].
    lengths = call.optional(f"seq_len_{side}")
    cumulative = call.optional(f"cu_seq_len_{side}")
    if cumulative is not None:
        lengths = cumulative.flatten().diff()
    if not call.attribute("use_padding_mask") or lengths is None:
        return [longest] * batch
    if lengths.numel() != batch:
        raise ArgumentError(
            f"seq_len_{side} must give one length for each of the {batch} sequences, but gives "
            f"{lengths.numel()}."
        )
    if lengths.min() < 0 or lengths.max() > longest:
        raise ArgumentError(f"A length in seq_len_{side} is outside 0 to {longest}.")
    return lengths.flatten().long().tolist()


def _capacity(call: NodeCall, name: str) -> int:
    """Returns how many positions one sequence has room for in "k" or "v".

    With paged attention, that is the node's stated maximum, or else all the pages that its table,
    [batch, 1, pages, 1], lists for a sequence.
    """
    table = call.optional(f"paged_attention_{name}_table")
    page_size = call.tensor(name).shape[2]
    if table is None:  # Each sequence is one page.
        return page_size
    return call.attribute("paged_attention_max_seq_len_kv", default=table.shape[2] * page_size)


def _keys_or_values_of(
    call: NodeCall, name: str, head: Tensor, sequence: int, length: int
) -> Tensor:
    """Returns the first `length` keys or values of one sequence of the batch, as [length, size].

    `name` is "k" or "v", and `head` is one head of it: [sequences or pages, positions, size]. With
    paged attention, the sequence's pages are looked up in its table. Raises for one out of range.
    """
    table = call.optional(f"paged_attention_{name}_table")
    if table is None:
        return head[sequence, :length]
    page_count, page_size, _ = head.shape
    # The table is [batch, 1, pages, 1].
    pages = table[sequence, 0, : math.ceil(length / page_size), 0]
    if not ((pages >= 0) & (pages < page_count)).all():
        raise ArgumentError(f"A page of sequence {sequence} is outside the {page_count} of {name}.")
    joined_pages = head[pages.long()].flatten(0, 1)  # [positions, size]
    return joined_pages[:length]


def _dequantized(call: NodeCall, name: str) -> Tensor:
    """Returns the values at a port, times their scale or their block scales."""
    if call.node.kind != "SDPA_MXFP8":
        return call.tensor(name) * _scalar_or_one(call, f"descale_{name}")
    # Blocks run along the axis that a product sums over: the tokens of v, and the size of q and k.
    block = (_MX_BLOCK, 1) if name == "v" else (1, _MX_BLOCK)
    return descaled(call.tensor(name), call.tensor(f"descale_{name}"), block)


def _alibi_slope(head: int, heads: int) -> float:
    """Returns how much a head's scores fall with each key further back.

    With 8 heads the slopes are 1/2, 1/4, ... 1/256. With 12, the first 8 heads have those, and the
    other 4 have the slopes that heads 0, 2, 4 and 6 would have among 16.
    """
    power_of_two = 2 ** (heads.bit_length() - 1)
    if head < power_of_two:
        return 2 ** (-8 * (head + 1) / power_of_two)
    return _alibi_slope(2 * (head - power_of_two), 2 * power_of_two)


def _is_seen(call: NodeCall, queries: int, keys: int) -> Tensor:
    """Returns [queries, keys]: whether a key lies within the band around a query's diagonal.

    Query i's diagonal is key i. Aligned at the bottom right, the last query's is the last key. A
    causal mask with a window of 2 lets a query see its diagonal's key and the one before it.
    """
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


class _HeadRows(NamedTuple):
    """An index into [batch, heads, tokens, size] that picks one head's unpadded rows."""

    sequence: int
    head: int
    tokens: slice


class _Head(NamedTuple):
    """One query head of one sequence, without its padding."""

    query_rows: _HeadRows  # The output and the statistics have the same rows.
    key_rows: _HeadRows
    value_rows: _HeadRows
    q: Tensor  # [queries, size]
    k: Tensor  # [keys, size]
    v: Tensor  # [keys, value size]
    scores: Tensor  # [queries, keys], after the scale, the bias and the masks.
    sink: Tensor  # An extra logit in each softmax, which has no value. [1], or empty for none.


def _score_scale(call: NodeCall) -> Tensor | float:
    """Returns the scale of the scores, or 1 if the node has none.

    A node has it as an input or as an attribute. Whichever is absent counts as 1 in the product.
    """
    return _scalar_or_one(call, "attn_scale") * call.attribute("attn_scale", default=1.0)


def _probability_gain(call: NodeCall) -> Tensor | float:
    """Returns the net factor on the softmax's probabilities, which is 1 without FP8's scales.

    FP8 attention multiplies them by scale_s before rounding them to FP8, and by descale_s after.
    """
    return _scalar_or_one(call, "scale_s") * _scalar_or_one(call, "descale_s")


def _biased_and_masked(
    call: NodeCall, scores: Tensor, query_rows: _HeadRows, key_rows: _HeadRows
) -> Tensor:
    """Returns one head's scores plus any bias and ALiBi term, with -inf for each hidden key."""
    batch, heads, _, _ = call.tensor("q").shape
    query_count = query_rows.tokens.stop
    key_count = key_rows.tokens.stop
    bias = call.optional("bias")
    if bias is not None:
        head_bias = bias.expand(batch, heads, -1, -1)[query_rows.sequence, query_rows.head]
        scores = scores + head_bias[:query_count, :key_count]
    if call.attribute("use_alibi_mask"):
        query_positions = torch.arange(query_count, device=scores.device)[:, None]
        distance = torch.arange(key_count, device=scores.device) - query_positions
        scores = scores + _alibi_slope(query_rows.head, heads) * distance.double()
    is_hidden = ~_is_seen(call, query_count, key_count)
    return scores.masked_fill(is_hidden, -math.inf)


def _sink_of(call: NodeCall, head: int) -> Tensor:
    """Returns a head's sink logit as [1], or an empty tensor if the node has no sinks."""
    sinks = call.optional("sink_token")
    if sinks is None:
        return call.tensor("q").new_empty(0)
    return sinks.flatten()[head, None]


def _query_and_key_counts(call: NodeCall) -> list[tuple[int, int]]:
    """Returns the number of queries and the number of keys in each sequence of the batch."""
    batch, _, most_queries, _ = call.tensor("q").shape
    most_keys = min(_capacity(call, "k"), _capacity(call, "v"))
    query_counts = _lengths(call, "q", batch, most_queries)
    key_counts = _lengths(call, "kv", batch, most_keys)
    return list(zip(query_counts, key_counts, strict=True))


def _heads(call: NodeCall) -> Iterator[_Head]:
    """Yields each query head of each sequence, with its keys, values and scores."""
    call.attribute(*_HINTS)  # They change no value, but an attribute that is never read is refused.
    q = _dequantized(call, "q")
    k = _dequantized(call, "k")
    v = _dequantized(call, "v")
    heads = q.shape[1]
    for sequence, (query_count, key_count) in enumerate(_query_and_key_counts(call)):
        for head in range(heads):
            # Several query heads may share one head of keys or of values.
            key_head = head * k.shape[1] // heads
            value_head = head * v.shape[1] // heads
            query_rows = _HeadRows(sequence, head, slice(query_count))
            key_rows = _HeadRows(sequence, key_head, slice(key_count))
            head_q = q[query_rows]
            head_k = _keys_or_values_of(call, "k", k[:, key_head], sequence, key_count)
            head_v = _keys_or_values_of(call, "v", v[:, value_head], sequence, key_count)
            scaled_products = head_q @ head_k.mT * _score_scale(call)
            yield _Head(
                query_rows=query_rows,
                key_rows=key_rows,
                value_rows=_HeadRows(sequence, value_head, slice(key_count)),
                q=head_q,
                k=head_k,
                v=head_v,
                scores=_biased_and_masked(call, scaled_products, query_rows, key_rows),
                sink=_sink_of(call, head),
            )


def _probabilities(logits: Tensor, log_sum_exp: Tensor) -> Tensor:
    """Returns the softmax, given its log-sum-exp. A row that sees no key has only zeros."""
    return torch.where(logits == -math.inf, 0, (logits - log_sum_exp).exp())


def _amax(x: Tensor) -> Tensor:
    """Returns the largest magnitude that is not NaN, in the dims that cuDNN gives it."""
    return x.nan_to_num(0).abs().max().reshape(1, 1, 1, 1)


def _logits(head: _Head) -> Tensor:
    """Returns all that each query's softmax runs over: its scores, any sink, and a final -inf.

    The -inf changes no sum, and keeps `amax` from failing on a sequence that has no keys.
    """
    minus_infinity = head.q.new_full((1,), -math.inf)
    extra_logits = torch.cat([head.sink, minus_infinity])
    return torch.cat([head.scores, extra_logits.expand(len(head.q), -1)], dim=1)


def forward(call: NodeCall) -> dict[str, Tensor]:
    """Returns the attention, the statistics of each row's softmax, and the amaxes of FP8.

    "Stats" is each row's log-sum-exp. "score_max" is its largest logit, and "score_sum_exp" the sum
    of exp(logit - largest). Rows past a sequence's length stay NaN.
    """
    q = call.tensor("q")
    rows_shape = q.shape[:3]  # [batch, heads, queries]
    value_size = call.tensor("v").shape[3]
    y = q.new_full((*rows_shape, value_size), math.nan)
    log_sum_exps = q.new_full((*rows_shape, 1), math.nan)
    largest_logits = log_sum_exps.clone()
    largest_probability = q.new_zeros(1, 1, 1, 1)
    for head in _heads(call):
        rows = head.query_rows
        logits = _logits(head)
        log_sum_exps[rows] = logits.logsumexp(1, keepdim=True)
        largest_logits[rows] = logits.amax(1, keepdim=True)
        probabilities = _probabilities(head.scores, log_sum_exps[rows])
        y[rows] = probabilities @ head.v
        if probabilities.numel():
            largest_probability = largest_probability.maximum(_amax(probabilities))
    y *= _probability_gain(call)
    return {
        "O": y * _scalar_or_one(call, "scale_o"),
        "Stats": log_sum_exps / math.log(2) if call.attribute("stats_use_log2") else log_sum_exps,
        "score_max": largest_logits,
        "score_sum_exp": (log_sum_exps - largest_logits).exp(),
        "Amax_S": largest_probability,
        "Amax_O": _amax(y),
    }


def _add_to_bias_gradient(grad_bias: Tensor, head: _Head, grad_scores: Tensor) -> None:
    """Adds one head's gradient of the scores to `grad_bias`, in place.

    `grad_bias` is [batch, heads, queries, keys]. An axis of size 1 was broadcast, so it is summed.
    """
    bias_batch, bias_heads, _, _ = grad_bias.shape
    # The remainder is 0 along an axis of size 1.
    sequence = head.query_rows.sequence % bias_batch
    bias_head = head.query_rows.head % bias_heads
    grad_bias_view = grad_bias[sequence, bias_head, head.query_rows.tokens, head.key_rows.tokens]
    grad_bias_view += grad_scores.sum_to_size(grad_bias_view.shape)


class _SoftmaxGradients(NamedTuple):
    """One head's probabilities, and the gradients of the logits that they came from."""

    probabilities: Tensor  # [queries, keys]
    grad_scores: Tensor  # [queries, keys]
    grad_sink: Tensor  # A scalar, which is 0 if there is no sink.


def _softmax_backward(
    head: _Head, y: Tensor, grad_y: Tensor, log_sum_exp: Tensor
) -> _SoftmaxGradients:
    """Backpropagates through y = softmax(scores) @ v. The tensors hold this head's rows alone."""
    probabilities = _probabilities(head.scores, log_sum_exp)
    grad_probabilities = grad_y @ head.v.mT
    # Softmax's gradient is p * (grad_p - sum(p * grad_p)), and that sum equals sum(grad_y * y).
    mean_grad = (grad_y * y).sum(1, keepdim=True)
    grad_scores = probabilities * (grad_probabilities - mean_grad)
    # A sink has a probability but no value, so its grad_p is 0 in that formula.
    sink_probabilities = _probabilities(head.sink, log_sum_exp)
    grad_sink = -(sink_probabilities * mean_grad).sum()
    return _SoftmaxGradients(probabilities, grad_scores, grad_sink)


def backward(call: NodeCall) -> dict[str, Tensor]:
    """Returns the gradients of q, k, v, the bias and the sinks, and the amaxes of FP8.

    It uses the output and statistics that it is given, as cuDNN does.
    """
    y = _dequantized(call, "o")
    grad_y = _dequantized(call, "dO")
    log_sum_exps = call.tensor("stats")
    bias = call.optional("bias")
    grad_q = torch.zeros_like(call.tensor("q"))
    grad_k = torch.zeros_like(call.tensor("k"))
    grad_v = torch.zeros_like(call.tensor("v"))
    grad_bias = y.new_zeros(()) if bias is None else torch.zeros_like(bias)
    grad_sinks = y.new_zeros(1, y.shape[1], 1, 1)  # One for each head.
    grad_scores_amax = y.new_zeros(1, 1, 1, 1)
    probability_gain = _probability_gain(call)
    # FP8 scales the scores' gradients too, to round them, and then descales them.
    grad_scores_gain = _scalar_or_one(call, "scale_dP") * _scalar_or_one(call, "descale_dP")
    score_scale = _score_scale(call)
    score_gain = grad_scores_gain * score_scale

    for head in _heads(call):
        rows = head.query_rows
        probabilities, grad_scores, grad_sink = _softmax_backward(
            head, y[rows], grad_y[rows], log_sum_exps[rows]
        )
        grad_q[rows] = grad_scores @ head.k * score_gain
        # Query heads may share keys and values, so these add up.
        grad_k[head.key_rows] += grad_scores.mT @ head.q * score_gain
        grad_v[head.value_rows] += probabilities.mT @ grad_y[rows] * probability_gain
        grad_sinks[0, rows.head] += grad_sink
        if bias is not None:
            _add_to_bias_gradient(grad_bias, head, grad_scores)
        if grad_scores.numel():
            grad_scores_amax = grad_scores_amax.maximum(_amax(grad_scores * score_scale))

    # The node takes only those that it has ports for. An amax is of the gradient before scaling.
    results = {"dBias": grad_bias, "dSink_token": grad_sinks, "amax_dP": grad_scores_amax}
    for port, gradient in {"dQ": grad_q, "dK": grad_k, "dV": grad_v}.items():
        results[port] = gradient * _scalar_or_one(call, f"scale_{port}")
        results[f"amax_{port}"] = _amax(gradient)
    return results
