"""A norm whose result is only quantized becomes one operator, with the sum that comes before it.

A node's `example` is the fake tensor that the tracer gave it. `argument(node, 2, "weight")` is the
argument at position 2, or else the one with that keyword. A quantized result's leaves are its
codes and scales.
"""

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
        eps = argument(node, 4, "eps", 1e-5)  # torch's default.
        return _RowNorm(LAYER_NORM, x, weight, bias, eps, node)
    eps = argument(node, 3, "eps")
    # torch's rms_norm defaults to the epsilon of the dtype that it computes in.
    default_eps = torch.finfo(torch.promote_types(example(x).dtype, torch.float32)).eps
    if eps is None:
        eps = default_eps
    return _RowNorm(RMS_NORM, x, weight, bias=None, eps=eps, start=node)


def _arguments_if_call(node: object, name: str, count: int) -> tuple[object, ...] | None:
    """Returns a node's arguments if it calls `name` with `count` positional ones, or else None."""
    if not isinstance(node, fx.Node) or name_of(node) != name:
        return None
    return node.args if len(node.args) == count and not node.kwargs else None


def _before_float_cast(node: object) -> object:
    """Returns what a cast between unquantized floats was given, and any other node as it is."""
    if not isinstance(node, fx.Node) or name_of(node) not in CASTS:
        return node
    before = example(node.args[0])
    after = example(node)
    is_between_floats = before.dtype in WIDE_FLOATS and after.dtype in WIDE_FLOATS
    return node.args[0] if is_between_floats and before.device == after.device else node


def _squares_averaged_by(mean: object, x: object) -> fx.Node | None:
    """Returns the node of x ** 2 if `mean` is mean(x ** 2, -1, keepdim=True), or else None."""
    if not isinstance(mean, fx.Node) or name_of(mean) != "mean" or "dtype" in mean.kwargs:
        return None
    squares = argument(mean, 0, "input")
    is_over_last_axis = argument(mean, 1, "dim") in (-1, [-1], (-1,))
    keeps_axis = argument(mean, 2, "keepdim")
    are_squares_of_x = _arguments_if_call(squares, "pow", count=2) == (x, 2)
    return squares if is_over_last_axis and keeps_axis and are_squares_of_x else None


def _spelt_out_rms(node: object) -> _RowNorm | None:
    """Returns the norm if the node is x * rsqrt(mean(x ** 2, -1, keepdim=True) + eps), or None.

    x may be cast first. The norm has no weight yet.
    """
    # A step that does not match gives None, and so do all the steps after it.
    x, inverse_root = _arguments_if_call(node, "mul", count=2) or (None, None)
    (mean_plus_eps,) = _arguments_if_call(inverse_root, "rsqrt", count=1) or (None,)
    mean, eps = _arguments_if_call(mean_plus_eps, "add", count=2) or (None, None)
    squares = _squares_averaged_by(mean, x)
    if squares is None:
        return None
    uncast_x = _before_float_cast(x)
    assert isinstance(uncast_x, fx.Node) and isinstance(x, fx.Node)
    is_cast = uncast_x is not x
    first_node = x if is_cast else squares
    return _RowNorm(RMS_NORM, uncast_x, weight=None, bias=None, eps=eps, start=first_node)


def _norm_behind(y: fx.Node) -> _RowNorm | None:
    """Returns the norm that computes `y`, if one does.

    transformers spells its RMS norms out, with a cast before or after the weight.
    """
    if (norm := _called_norm(y)) is not None:
        return norm
    # Otherwise y has to be weight * normalized, where both y and normalized may have been cast.
    factors = _arguments_if_call(_before_float_cast(y), "mul", count=2)
    if factors is None:
        return None
    for weight, normalized in itertools.permutations(factors):  # Either may come first.
        norm = _spelt_out_rms(_before_float_cast(normalized))
        weight_example = example(weight)
        is_float_weight = isinstance(weight_example, Tensor) and weight_example.dtype in WIDE_FLOATS
        if norm is None or not is_float_weight:
            continue
        # Shapes are compared as text, as comparing dynamic sizes would add guards on them.
        has_one_value_per_channel = str(weight_example.shape) == str(example(y).shape[-1:])
        if not has_one_value_per_channel:
            return None
        return norm._replace(weight=weight)  # type: ignore[arg-type]
    return None


def _fusable_addends(norm: _RowNorm, quantizer: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """Returns a and b if the norm's input is a + b and the fused call can add them, or else None.

    That call will stand at `quantizer`, the first node that reads the norm's result. So nothing
    but the norm may read the sum before it.
    """
    addends = addends_of(norm.x)
    if addends is None:
        return None
    # The fused call writes to neither addend, and gives a contiguous sum.
    if is_in_place(norm.x) or not example(norm.x).is_contiguous():
        return None
    # Nodes compare by their order in the graph.
    is_needed_earlier = any(
        user < quantizer and not _is_part_of_norm(user, quantizer) for user in norm.x.users
    )
    if is_needed_earlier:
        return None
    # The sum moves down to the fused call, so no write or mode switch may lie between.
    if not is_clear_between(norm.x, quantizer):
        return None
    return addends


def _is_part_of_norm(node: fx.Node, quantizer: fx.Node) -> bool:
    """Whether the node is the norm's result, which `quantizer` reads, or only leads to that."""
    norm_result = quantizer.args[0]
    if node is norm_result:
        return True
    return bool(node.users) and all(
        user < quantizer and _is_part_of_norm(user, quantizer) for user in node.users
    )


def _can_fuse(norm: _RowNorm, y: fx.Node, quantized: QuantizedInput) -> bool:
    """Whether one kernel can compute the norm's result `y`, and quantize it.

    `quantized` has the nodes that quantize `y` now, and its `how` has their scheme and axis.
    """
    has_static_scale = bool(quantized.static)
    needs_no_other_rows = is_quantized_by_rows(quantized.how.scheme, has_static_scale)
    keeps_shape_and_dtype = are_alike(norm.x, y)
    has_kernels_layout = (
        keeps_shape_and_dtype and example(y).is_contiguous() and quantized.how.axis == -1
    )
    return needs_no_other_rows and has_kernels_layout and can_replace(quantized, norm.start)


def _can_run_without_gradient(norm: _RowNorm, y: fx.Node) -> bool:
    """Whether the fused norm, whose result is `y`, may use the operator that has no backward."""
    # The norm's input may need a gradient even if its result does not.
    needs_gradient = example(y).requires_grad or example(norm.x).requires_grad
    # An exported graph may be run with gradients later, so it keeps the operator that has them.
    is_from_dynamo = "example_value" in y.meta
    return is_from_dynamo and not needs_gradient


def _fuse(norm: _RowNorm, eps: float, y: fx.Node, quantized: QuantizedInput) -> None:
    """Replaces the norm, its quantization and any sum before it by one call.

    `y` is the norm's result, and `quantized` has the nodes that quantize it. If the norm's input is
    a + b, the call takes a as `x` and b as `residual`, and adds them itself.
    """
    addends = _fusable_addends(norm, quantized.first)
    x, residual = addends or (norm.x, None)
    given = {"x": x, "weight": norm.weight, "bias": norm.bias, "residual": residual}
    operands = {name: node for name, node in given.items() if node is not None}
    options = NormOptions(out_dtype=None, out_scheme=None, eps=eps)
    is_inference = _can_run_without_gradient(norm, y)
    call = GraphCall(norm.operator, operands, options, is_inference=is_inference)
    node = quantized_by(call, quantized)  # It adds the call, in place of the quantizing nodes.

    others_read_the_sum = addends is not None and bool(norm.x.users)
    if others_read_the_sum:
        # The call returns [gradient proxy, codes, scales, sum], without the proxy in inference.
        proxy_count = 0 if is_inference else 1
        sum_index = proxy_count + leaf_count(quantized.how.scheme)
        take_item(node, sum_index, in_place_of=norm.x)


def rewrite(graph: fx.Graph) -> None:
    """Fuses each norm over the last axis whose result is only quantized."""
    for y in list(graph.nodes):
        quantized = only_quantized(y) if y.users else None
        if quantized is None:
            continue
        norm = _norm_behind(y)
        if norm is None:
            continue
        # An eps that the graph computes is a node, and the fused call takes only a constant.
        if isinstance(norm.eps, float | int) and _can_fuse(norm, y, quantized):
            _fuse(norm, float(norm.eps), y, quantized)
