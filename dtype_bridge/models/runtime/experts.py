"""The forward pass of transformers' stacks of experts, with the products left to the caller."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtype_bridge._compat import transformers as hf
from dtype_bridge.graphs.functional import grouped_linear

# (the weight's name, its inputs sorted by expert, where each expert's rows end) -> the outputs
Multiply = Callable[[str, Tensor, Tensor], Tensor]


def _routed(
    layer: Any,
    multiply: Multiply,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    tokens, choices = top_k_index.shape
    experts, order = top_k_index.reshape(-1).sort(stable=True)
    every = torch.arange(layer.num_experts, dtype=experts.dtype, device=experts.device)
    offsets = torch.searchsorted(experts, every, right=True, out_int32=True)
    x = hidden_states[order // choices]
    if layer.has_gate:
        x = hf.apply_gate(layer, multiply("gate_up_proj", x, offsets))
    else:
        x = layer.act_fn(multiply("up_proj", x, offsets))
    y = multiply("down_proj", x, offsets)
    if getattr(layer, "has_post_expert_norm", False):
        y = hf.apply_post_expert_norm(layer, y, experts.clamp(max=layer.num_experts - 1))
    y = y[order.argsort()].view(tokens, choices, y.shape[-1]) * top_k_weights[..., None]
    return y.sum(1).to(hidden_states.dtype)


def _llama4(layer: Any, multiply: Multiply, hidden_states: Tensor) -> Tensor:
    """Every expert is given every token, times a weight that is zero where it was not chosen."""
    x, count = hidden_states.reshape(-1, layer.hidden_size), layer.num_experts
    rows = torch.arange(len(x), device=x.device)
    # Rows of zeros give zeros, so they are moved past the last expert, where nothing is computed.
    experts = torch.where((x != 0).any(1), rows // max(len(x) // count, 1), count)
    experts, order = experts.sort(stable=True)
    every = torch.arange(count, device=x.device)
    offsets = torch.searchsorted(experts, every, right=True, out_int32=True)
    gate, up = multiply("gate_up_proj", x[order], offsets).chunk(2, -1)
    return multiply("down_proj", up * layer.act_fn(gate), offsets)[order.argsort()]


def run_experts(layer: Any, multiply: Multiply, *args: Any, **kwargs: Any) -> Tensor:
    forward: Any = _routed if hasattr(layer, "has_gate") else _llama4
    return forward(layer, multiply, *args, **kwargs)


def product(layer: Any, name: str, in_axis: int, x: Any, w: Any, offsets: Tensor) -> Tensor:
    bias = getattr(layer, f"{name}_bias", None)
    return grouped_linear(x, w if in_axis == 2 else w.mT, offsets, bias)
