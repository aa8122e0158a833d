"""The forward pass of transformers' stacks of experts, with the products left to the caller."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from dtype_bridge._compat import transformers as hf
from dtype_bridge.graphs.functional import grouped_linear
from dtype_bridge.graphs.ops.operands import Operand

# (the weight's name, its inputs sorted by expert, where each expert's rows end) -> the outputs
Multiply = Callable[[str, Tensor, Tensor], Tensor]


class Experts(Protocol):
    """The attributes of transformers' experts that are read here."""

    num_experts: int
    act_fn: Callable[[Tensor], Tensor]
    has_gate: bool  # Llama 4's lack it.
    hidden_size: int  # Read from Llama 4's only.


def _expert_end_offsets(sorted_experts: Tensor, count: int) -> Tensor:
    """Returns where the rows of each of `count` experts end, given the expert of each row.

    With three experts, the rows [0, 0, 2] give [2, 2, 3].
    """
    ids = torch.arange(count, dtype=sorted_experts.dtype, device=sorted_experts.device)
    return torch.searchsorted(sorted_experts, ids, right=True, out_int32=True)


def _run_top_k_experts(
    layer: Experts,
    multiply: Multiply,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Returns, for each token, the weighted sum of its chosen experts' outputs.

    `hidden_states` is [tokens, hidden]. `top_k_index` has each token's experts and `top_k_weights`
    their weights, both as [tokens, top_k]. `multiply(name, x, offsets)` multiplies each expert's
    rows of x by its matrix in the stack `name`, and `offsets` says where each expert's rows end.
    """
    token_count, top_k = top_k_index.shape
    # There is a row for each token and each of its choices, and the rows are sorted by expert.
    expert_of_row, order = top_k_index.reshape(-1).sort(stable=True)
    offsets = _expert_end_offsets(expert_of_row, layer.num_experts)
    x = hidden_states[order // top_k]  # Each row's token.
    if layer.has_gate:
        x = hf.apply_gate(layer, multiply("gate_up_proj", x, offsets))
    else:
        x = layer.act_fn(multiply("up_proj", x, offsets))
    y = multiply("down_proj", x, offsets)
    if getattr(layer, "has_post_expert_norm", False):
        # A row may be routed past the last expert. The clamp keeps it a valid index for the norm.
        y = hf.apply_post_expert_norm(layer, y, expert_of_row.clamp(max=layer.num_experts - 1))
    by_token = y[order.argsort()].view(token_count, top_k, y.shape[-1])  # The sort is undone.
    weighted = by_token * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)


def _run_llama4_experts(layer: Experts, multiply: Multiply, hidden_states: Tensor) -> Tensor:
    """Returns each expert's outputs in Llama 4.

    Every expert is given every token, times a weight that is zero where it was not chosen. So
    `hidden_states` and the result are [experts * tokens, hidden]. `multiply(name, x, offsets)`
    multiplies each expert's rows of x, which end at `offsets`, by its matrix in the stack `name`.
    """
    x = hidden_states.reshape(-1, layer.hidden_size)  # Expert 0's rows, then expert 1's, and so on.
    expert_count = layer.num_experts
    rows_per_expert = max(len(x) // expert_count, 1)
    expert_of_row = torch.arange(len(x), device=x.device) // rows_per_expert
    # Rows of zeros give zeros, so they are moved past the last expert, where nothing is computed.
    is_nonzero_row = (x != 0).any(1)
    target_of_row = torch.where(is_nonzero_row, expert_of_row, expert_count)
    target_of_row, order = target_of_row.sort(stable=True)
    offsets = _expert_end_offsets(target_of_row, expert_count)
    gate, up = multiply("gate_up_proj", x[order], offsets).chunk(2, -1)
    sorted_outputs = multiply("down_proj", up * layer.act_fn(gate), offsets)
    return sorted_outputs[order.argsort()]  # The sort is undone.


def run_experts(layer: Experts, multiply: Multiply, *args: Any, **kwargs: Any) -> Tensor:
    """Returns the output of a stack of experts, given the arguments of its forward."""
    if hasattr(layer, "has_gate"):  # All but Llama 4's have the attribute.
        return _run_top_k_experts(layer, multiply, *args, **kwargs)
    return _run_llama4_experts(layer, multiply, *args, **kwargs)


def product(
    layer: object, name: str, in_axis: int, x: Operand, w: Operand, offsets: Tensor
) -> Tensor:
    """Multiplies each expert's rows of `x` with its matrix of `w`, and adds the layer's bias.

    `w` is the layer's stack `name`, such as "down_proj", and `in_axis` is its axis of inputs: 2, or
    1 if it is transposed. `offsets` says where each expert's rows end.
    """
    bias = getattr(layer, f"{name}_bias", None)
    # grouped_linear takes a stack as [experts, outputs, inputs].
    return grouped_linear(x, w if in_axis == 2 else w.mT, offsets, bias)
