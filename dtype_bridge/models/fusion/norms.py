"""A norm whose result is only quantized becomes one operator, with the sum that comes before it."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, fx

from dtype_bridge.graphs.ops.norm import (
    LAYER_NORM,
    RMS_NORM,
    NormOptions,
    RmsNorm,
    is_quantized_by_rows,
)
from dtype_bridge.models.fusion.calls import GraphCall, take_item
from dtype_bridge.models.fusion.inputs import QuantizedInput, only_quantized
from dtype_bridge.models.fusion.no_ops import CASTS
from dtype_bridge.models.fusion.nodes import (
    addends_of,
    are_alike,
    argument,
    example,
    is_clear_between,
    is_in_place,
    name_of,
)
from dtype_bridge.models.fusion.outputs import can_replace, quantized_by
from dtype_bridge.tensors.leaves import leaf_count
from dtype_bridge.tensors.storage import WIDE_FLOATS


class _RowNorm(NamedTuple):
    operator: RmsNorm
    x: fx.Node
    weight: fx.Node | None
    bias: fx.Node | None
    eps: object
    start: fx.Node  # Its first node.


def _called_norm(node: fx.Node) -> _RowNorm | None:
    """Returns the norm if the node calls torch's layer_norm or rms_norm on one axis, or None."""
    name = name_of(node)
    if name not in ("layer_norm", "rms_norm"):
        return None
    normalized_shape = example(argument(node, 1, "normalized_shape"))  # It may be computed.
    if len(normalized_shape) != 1:
        return None
    x = argument(node, 0, "input")
    weight = argument(node, 2, "weight")
    if name == "layer_norm":
        bias = argument(node, 3, "bias")
        eps = argument(node, 4, "eps", 1e-5)
        return _RowNorm(LAYER_NORM, x, weight, bias, eps, node)
    eps = argument(node, 3, "eps")
    default_eps = torch.finfo(torch.promote_types(example(x).dtype, torch.float32)).eps
    return _RowNorm(RMS_NORM, x, weight, None, default_eps if eps is None else eps, node)


def _inputs(node: object, name: str, count: int) -> tuple[object, ...] | None:
    """Returns the arguments of a node if it calls this function with just so many."""
    if not isinstance(node, fx.Node) or name_of(node) != name:
        return None
    return node.args if len(node.args) == count and not node.kwargs else None


def _uncast(node: object) -> object:
    """Returns what a cast between unquantized floats was given, and any other node as it is."""
    if not isinstance(node, fx.Node) or name_of(node) not in CASTS:
        return node
    before, after = example(node.args[0]), example(node)
    is_between_floats = before.dtype in WIDE_FLOATS and after.dtype in WIDE_FLOATS
    return node.args[0] if is_between_floats and before.device == after.device else node


def _spelt_out_rms(node: object) -> _RowNorm | None:
    """Returns the norm if the node is x * rsqrt(mean(x ** 2, -1, keepdim=True) + eps), or None.

    x may be cast first. The norm has no weight yet.
    """
    # A step that does not match gives None, and so do all the steps after it.
    x, root = _inputs(node, "mul", count=2) or (None, None)
    (shifted,) = _inputs(root, "rsqrt", count=1) or (None,)
    mean, eps = _inputs(shifted, "add", count=2) or (None, None)
    if not isinstance(mean, fx.Node) or name_of(mean) != "mean" or "dtype" in mean.kwargs:
        return None
    squares = argument(mean, 0, "input")
    is_over_last_axis = argument(mean, 1, "dim") in (-1, [-1], (-1,))
    keeps_axis = argument(mean, 2, "keepdim")
    are_squares_of_x = _inputs(squares, "pow", count=2) == (x, 2)
    if not (is_over_last_axis and keeps_axis and are_squares_of_x):
        return None
    source = _uncast(x)
    assert isinstance(source, fx.Node) and isinstance(x, fx.Node) and isinstance(squares, fx.Node)
    return _RowNorm(RMS_NORM, source, None, None, eps, start=squares if source is x else x)


def _norm_behind(y: fx.Node) -> _RowNorm | None:
    """Returns the norm that computes `y`, if one does.

    transformers spells its RMS norms out, with a cast before or after the weight.
    """
    if (norm := _called_norm(y)) is not None:
        return norm
    factors = _inputs(_uncast(y), "mul", count=2)
    if factors is None:
        return None
    for weight, normalized in itertools.permutations(factors):  # Either may come first.
        norm = _spelt_out_rms(_uncast(normalized))
        weight_example = example(weight)
        if (
            norm is not None
            and isinstance(weight_example, Tensor)
            and weight_example.dtype in WIDE_FLOATS
        ):
            is_a_row = str(weight_example.shape) == str(example(y).shape[-1:])
            return norm._replace(weight=weight) if is_a_row else None  # type: ignore[arg-type]
    return None


def _total_before(norm: _RowNorm, place: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """Returns the addends of the norm's input, if the sum can be made at this later place."""
    addends = addends_of(norm.x)
    if addends is None or is_in_place(norm.x) or not example(norm.x).is_contiguous():
        return None
    # Nodes compare by their order in the graph.
    is_needed_earlier = any(
        user < place and not _leads_only_to(user, place) for user in norm.x.users
    )
    return None if is_needed_earlier or not is_clear_between(norm.x, place) else addends


def _leads_only_to(node: fx.Node, place: fx.Node) -> bool:
    """Whether the node is a part of the norm, which ends in the value that `place` quantizes."""
    quantized_value = place.args[0]
    if node is quantized_value:
        return True
    return bool(node.users) and all(
        user < place and _leads_only_to(user, place) for user in node.users
    )


def _can_fuse(norm: _RowNorm, y: fx.Node, quantized: QuantizedInput) -> bool:
    """Whether one kernel can compute the norm's result `y`, and quantize it."""
    is_one_kernel = is_quantized_by_rows(quantized.how.scheme, bool(quantized.static))
    is_usual = are_alike(norm.x, y) and example(y).is_contiguous() and quantized.how.axis == -1
    return is_one_kernel and is_usual and can_replace(quantized, norm.start)


def _fuse(norm: _RowNorm, eps: float, y: fx.Node, quantized: QuantizedInput) -> None:
    """Replaces the norm, its quantization and any sum before it by one call."""
    addends = _total_before(norm, quantized.first)
    x, residual = addends or (norm.x, None)
    given = {"x": x, "weight": norm.weight, "bias": norm.bias, "residual": residual}
    operands = {name: node for name, node in given.items() if node is not None}
    # The total may need a gradient where the layers take none.
    needs_gradient = example(y).requires_grad or example(norm.x).requires_grad
    is_from_dynamo = "example_value" in y.meta
    is_inference = is_from_dynamo and not needs_gradient
    options = NormOptions(out_dtype=None, out_scheme=None, eps=eps)
    call = GraphCall(norm.operator, operands, options, is_inference=is_inference)
    node = quantized_by(call, quantized)
    if addends is not None and norm.x.users:
        # The total comes after the leaves, and after the gradient's proxy where there is one.
        first_leaf = 0 if is_inference else 1
        take_item(node, first_leaf + leaf_count(quantized.how.scheme), in_place_of=norm.x)


def rewrite(graph: fx.Graph) -> None:
    """Fuses each norm over the last axis whose result is only quantized."""
    for y in list(graph.nodes):
        quantized = only_quantized(y) if y.users else None
        if quantized is None:
            continue
        norm = _norm_behind(y)
        if norm is not None and isinstance(norm.eps, float | int) and _can_fuse(norm, y, quantized):
            _fuse(norm, float(norm.eps), y, quantized)
