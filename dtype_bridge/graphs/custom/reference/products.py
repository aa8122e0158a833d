"""Matrix products, experts and convolutions.

Each public function computes one kind of node. It reads the inputs and returns the results by their
ports, which are cuDNN's names for them, such as "A" and "OUT_0".
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.custom.reference.graph import NodeCall

EXPERT_OF_ROW = "expert of each row"  # A result that has no port, for the nodes that follow.


def matmul(call: NodeCall) -> dict[str, Tensor]:
    """Returns A @ B."""
    call.attribute("padding")  # Ignored: it applies only if M, N or K is overridden.
    return {"C": call.tensor("A") @ call.tensor("B")}


def _group_edges(call: NodeCall, row_count: int, expert_count: int) -> list[int]:
    """Returns the first row of each group, and then `row_count`.

    The node's offsets may lack that last entry: with 5 rows and 2 experts, [0, 3] and [0, 3, 5]
    both give [0, 3, 5]. Raises unless they cover the rows in order, with equally many groups for
    each expert.
    """
    offsets = call.tensor("first_token_offset").flatten().long().tolist()
    # Every expert has equally many groups, so a closing offset is one more than a multiple.
    lacks_the_end = len(offsets) % expert_count == 0
    edges = [*offsets, row_count] if lacks_the_end else offsets
    group_count = len(edges) - 1
    cover_the_rows = edges == sorted(edges) and edges[0] == 0 and edges[-1] == row_count
    if group_count % expert_count != 0 or not cover_the_rows:
        raise ArgumentError(
            f"The first tokens of {call.node.name} rise from 0 up to {row_count} at most, "
            f"with one for each of {expert_count} experts, but are {offsets!r:.80}."
        )
    return edges


def _groups(call: NodeCall, row_count: int, expert_count: int) -> list[tuple[int, slice]]:
    """Returns (expert, rows) for each group, which is the rows from one offset to the next.

    Group i goes to expert i % `expert_count`.
    """
    edges = _group_edges(call, row_count, expert_count)
    spans = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
    return [(group % expert_count, rows) for group, rows in enumerate(spans)]


def _checked_row_index(call: NodeCall, index: Tensor, row_count: int) -> Tensor:
    """Returns `index` flattened, as int64. Raises unless each entry is in range(row_count)."""
    if index.min() < 0 or index.max() >= row_count:
        raise ArgumentError(f"A token's index in {call.node.name} is outside its {row_count} rows.")
    return index.flatten().long()


def experts(call: NodeCall) -> dict[str, Tensor]:
    """Returns each row times its expert's weight, and the expert of each row of that result.

    In the mode GATHER, row i of the input is first taken from row token_index[i]. In SCATTER, row i
    of the result is moved to row token_index[i] * top_k + token_ks[i].
    """
    mode = call.attribute("mode", default="NONE")
    top_k = call.attribute("top_k", default=0)
    tokens = call.tensor("token")[0]  # cuDNN's [1, rows, in], without its first axis.
    weights = call.tensor("weight")  # [experts, in, out]
    if mode not in ("NONE", "GATHER", "SCATTER"):
        call.refuse(f"the experts' mode {mode}")
    if mode == "GATHER":
        source_rows = _checked_row_index(call, call.tensor("token_index"), len(tokens))
        tokens = tokens[source_rows]

    y = tokens.new_empty(len(tokens), weights.shape[2])
    expert_of_row = torch.empty(len(tokens), dtype=torch.int64, device=y.device)
    for expert, rows in _groups(call, len(tokens), len(weights)):
        y[rows] = tokens[rows] @ weights[expert]
        expert_of_row[rows] = expert

    if mode == "SCATTER":
        # `token_ks` is each row's rank among the top k experts of its token.
        places = call.tensor("token_index") * top_k + call.tensor("token_ks")
        target_rows = _checked_row_index(call, places, len(y))
        # A row to which nothing is moved stays NaN, which marks it as undefined.
        y = torch.full_like(y, torch.nan).index_copy(0, target_rows, y)
        expert_of_row = expert_of_row.index_copy(0, target_rows, expert_of_row)
    return {"OUT_0": y[None], EXPERT_OF_ROW: expert_of_row}


def experts_weight_gradient(call: NodeCall) -> dict[str, Tensor]:
    """Returns the gradient of the experts' weights, each summed over that expert's rows."""
    # Both come as [1, rows, size].
    grad_y = call.tensor("doutput")[0]
    tokens = call.tensor("token")[0]
    grad_weights = grad_y.new_zeros(call.output_shape("dweight"))
    for expert, rows in _groups(call, len(tokens), len(grad_weights)):
        grad_weights[expert] += tokens[rows].mT @ grad_y[rows]
    return {"dweight": grad_weights}


def _torch_padding(before: Sequence[int], after: Sequence[int]) -> list[int]:
    """Returns the padding of each axis as torch's `pad` takes it, with the last axis first.

    Before [1, 2] and after [3, 4] give [2, 4, 1, 3].
    """
    padding = []
    for axis_before, axis_after in zip(reversed(before), reversed(after), strict=True):
        padding += [axis_before, axis_after]
    return padding


def _convolved(call: NodeCall, x: Tensor, w: Tensor) -> Tensor:
    """Returns the convolution of x by w, with the node's padding, stride, dilation and mode."""
    spatial_rank = x.dim() - 2
    before = call.attribute("pre_padding", "padding", default=[0] * spatial_rank)
    after = call.attribute("post_padding", "padding", default=[0] * spatial_rank)
    stride = call.attribute("stride", default=[1] * spatial_rank)
    dilation = call.attribute("dilation", default=[1] * spatial_rank)
    if call.attribute("convolution_mode") == "CONVOLUTION":  # torch's is a cross-correlation.
        w = w.flip(list(range(2, w.dim())))
    padded = functional.pad(x, _torch_padding(before, after))
    convolve = getattr(functional, f"conv{spatial_rank}d")
    groups = x.shape[1] // w.shape[1]  # x is [batch, in, ...], and w is [out, in / groups, ...].
    return convolve(padded, w, stride=stride, dilation=dilation, groups=groups)


def convolution(call: NodeCall) -> dict[str, Tensor]:
    """Returns the convolution of the image by the weight."""
    return {"Y": _convolved(call, call.tensor("image"), call.tensor("weight"))}


def _conv_gradient(
    call: NodeCall, shape: Sequence[int], x: Tensor | None, w: Tensor | None
) -> Tensor:
    """Returns a convolution's gradient for whichever of x and w is passed as None.

    `shape` is that operand's. Zeros stand in for it, as its gradient does not depend on its values.
    """
    # Autograd takes no tensor that was made in inference mode, so each is cloned outside it.
    with torch.inference_mode(False), torch.enable_grad():
        grad_y = call.tensor("loss").clone()  # cuDNN's name for the gradient of the result.
        stand_in = grad_y.new_zeros(shape, requires_grad=True)
        x = stand_in if x is None else x.clone()
        w = stand_in if w is None else w.clone()
        (gradient,) = torch.autograd.grad(_convolved(call, x, w), stand_in, grad_y)
        return gradient


def data_gradient(call: NodeCall) -> dict[str, Tensor]:
    """Returns a convolution's gradient for its input."""
    return {"DX": _conv_gradient(call, call.output_shape("DX"), x=None, w=call.tensor("filter"))}


def weight_gradient(call: NodeCall) -> dict[str, Tensor]:
    """Returns a convolution's gradient for its weight."""
    return {"DW": _conv_gradient(call, call.output_shape("DW"), x=call.tensor("image"), w=None)}
