"""Each operator's definition, on unquantized tensors. In float64, they are the answers."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda y: y,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def linear(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Returns activation(x @ w.mT + bias) + residual."""
    y = _ACTIVATIONS[activation](functional.linear(x, w, bias))
    return y if residual is None else y + residual


def gated_linear(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)


def grouped_linear(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    """Multiplies each expert's rows by its weight. `offsets` has the end of each one's rows.

    Rows after the last expert's give zeros.
    """
    y = x.new_zeros(len(x), w.shape[1])
    start = 0
    for expert, end in enumerate(offsets.tolist()):
        y[start:end] = x[start:end] @ w[expert].mT
        start = end
    return y


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Returns the attention of [batch, heads, sequence, size], where k and v may have fewer heads.

    If `is_causal`, query i sees the keys up to i, and with a `window` only the last that many of
    them. `softcap` bounds the scores smoothly. `sinks` [heads] has a score for each head, which
    takes part in the softmax and has no value.
    """
    queries_per_kv_head = q.shape[1] // k.shape[1]
    k = k.repeat_interleave(queries_per_kv_head, 1)
    v = v.repeat_interleave(queries_per_kv_head, 1)
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if is_causal:
        is_seen = torch.ones_like(scores, dtype=torch.bool).tril()
        if window is not None:  # Query i sees the keys from i - window + 1 on.
            is_seen = is_seen.triu(1 - window)
        scores = scores.masked_fill(~is_seen, -math.inf)
    # The softmax is written out, so that the sinks can join its denominator.
    log_total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_total = log_total.logaddexp(sinks[:, None, None])
    return (scores - log_total).exp() @ v


def conv(x: Tensor, w: Tensor, bias: Tensor, padding: int, activation: str | None) -> Tensor:
    return _ACTIVATIONS[activation](functional.conv2d(x, w, bias, padding=padding))


def conv_transpose(
    x: Tensor, w: Tensor, bias: Tensor, padding: int, activation: str | None
) -> Tensor:
    return _ACTIVATIONS[activation](functional.conv_transpose2d(x, w, bias, padding=padding))
