"""Matrix products, experts and convolutions."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.custom.reference.graph import NodeCall

EXPERT_OF_ROW = "expert of each row"  # A result that has no port, for the nodes that follow.


def matmul(call: NodeCall) -> dict[str, Tensor]:
    call.attribute("padding")  # It fills only what overridden sizes leave.
    return {"C": call.tensor("A") @ call.tensor("B")}


def _groups(call: NodeCall, rows: int, experts: int) -> list[tuple[int, slice]]:
    """Returns each group's expert and rows. The last takes all that are left."""
    starts = call.tensor("first_token_offset").flatten().long().tolist()
    edges = [*starts, rows] if len(starts) % experts == 0 else starts
    if (len(edges) - 1) % experts or edges != sorted(edges) or edges[0] != 0 or edges[-1] != rows:
        raise ArgumentError(
            f"The first tokens of {call.node.name} rise from 0 up to {rows} at most, "
            "with one for each of "
            f"{experts} experts, but are {starts!r:.80}."
        )
    return [(group % experts, slice(*span)) for group, span in enumerate(itertools.pairwise(edges))]


def _row_numbers(call: NodeCall, numbers: Tensor, rows: int) -> Tensor:
    if numbers.min() < 0 or numbers.max() >= rows:
        raise ArgumentError(f"A token's index in {call.node.name} is outside its {rows} rows.")
    return numbers.flatten().long()


def experts(call: NodeCall) -> dict[str, Tensor]:
    """GATHER picks each row's token first. SCATTER puts a row at its token's place for its rank."""
    mode, top_k = call.attribute("mode", default="NONE"), call.attribute("top_k", default=0)
    tokens, weights = call.tensor("token")[0], call.tensor("weight")
    if mode not in ("NONE", "GATHER", "SCATTER"):
        call.refuse(f"the experts' mode {mode}")
    if mode == "GATHER":
        tokens = tokens[_row_numbers(call, call.tensor("token_index"), len(tokens))]
    y = tokens.new_empty(len(tokens), weights.shape[2])
    expert_of_row = torch.empty(len(tokens), dtype=torch.int64, device=y.device)
    for expert, rows in _groups(call, len(tokens), len(weights)):
        y[rows], expert_of_row[rows] = tokens[rows] @ weights[expert], expert
    if mode == "SCATTER":
        places = call.tensor("token_index") * top_k + call.tensor("token_ks")
        order = _row_numbers(call, places, len(y))
        y = torch.full_like(y, torch.nan).index_copy(0, order, y)
        expert_of_row = expert_of_row.index_copy(0, order, expert_of_row)
    return {"OUT_0": y[None], EXPERT_OF_ROW: expert_of_row}


def experts_weight_gradient(call: NodeCall) -> dict[str, Tensor]:
    grad, tokens = call.tensor("doutput")[0], call.tensor("token")[0]
    gradient = grad.new_zeros(call.output_shape("dweight"))
    for expert, rows in _groups(call, len(tokens), len(gradient)):
        gradient[expert] += tokens[rows].mT @ grad[rows]
    return {"dweight": gradient}


def _convolved(call: NodeCall, x: Tensor, w: Tensor) -> Tensor:
    rank = x.dim() - 2
    before = call.attribute("pre_padding", "padding", default=[0] * rank)
    after = call.attribute("post_padding", "padding", default=[0] * rank)
    stride, dilation = (call.attribute(name, default=[1] * rank) for name in ("stride", "dilation"))
    if call.attribute("convolution_mode") == "CONVOLUTION":
        w = w.flip(list(range(2, w.dim())))
    margins = [margin for pair in zip(before[::-1], after[::-1], strict=True) for margin in pair]
    convolve = getattr(functional, f"conv{rank}d")
    return convolve(
        functional.pad(x, margins), w, None, stride, 0, dilation, x.shape[1] // w.shape[1]
    )


def convolution(call: NodeCall) -> dict[str, Tensor]:
    return {"Y": _convolved(call, call.tensor("image"), call.tensor("weight"))}


def _pulled_back(
    call: NodeCall, shape: Sequence[int], x: Tensor | None, w: Tensor | None
) -> Tensor:
    """Returns the gradient of the operand that is None, which has this shape."""
    with torch.inference_mode(False), torch.enable_grad():
        grad = call.tensor("loss").clone()
        unknown = grad.new_zeros(shape, requires_grad=True)
        operands = [unknown if known is None else known.clone() for known in (x, w)]
        return torch.autograd.grad(_convolved(call, *operands), unknown, grad)[0]


def data_gradient(call: NodeCall) -> dict[str, Tensor]:
    return {"DX": _pulled_back(call, call.output_shape("DX"), None, call.tensor("filter"))}


def weight_gradient(call: NodeCall) -> dict[str, Tensor]:
    return {"DW": _pulled_back(call, call.output_shape("DW"), call.tensor("image"), None)}
