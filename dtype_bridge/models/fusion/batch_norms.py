"""A frozen batch norm goes into the scales and the bias of the convolution before it.

A node's `example` is the fake tensor that the tracer gave it. A quantized weight's leaves are the
nodes of its codes and scales.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.graphs.ops.conv import CONV
from dtype_bridge.models.fusion.calls import GraphCall, QuantizedNodes, computed_by, products_in
from dtype_bridge.models.fusion.nodes import (
    add_node,
    are_alike,
    example,
    is_clear_between,
    only_user,
)
from dtype_bridge.tensors.schemes import with_block
from dtype_bridge.tensors.storage import format_of, with_trailing_axes

_ATEN = torch.ops.aten
_IN_ATEN = "input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps"
_IN_FUNCTIONAL = "input", "running_mean", "running_var", "weight", "bias", *_IN_ATEN[5:]
# Each spelling of a batch norm -> the names of its arguments.
_NORMS: dict[object, tuple[str, ...]] = {
    functional.batch_norm: _IN_FUNCTIONAL,
    torch.batch_norm: _IN_ATEN,
    _ATEN.batch_norm.default: _IN_ATEN,
}


class _BatchNorm(NamedTuple):
    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    @property
    def is_trainable(self) -> bool:
        return any(each is not None and each.requires_grad for each in (self.weight, self.bias))


def folded(
    norm_arguments: Sequence[Any], scale_bits: Tensor, bias: Tensor | None, rank: int
) -> tuple[Tensor, Tensor]:
    """Returns a weight's scales with the norm's gain in them, and the bias with its shift.

    The fused graph calls this. `norm_arguments` are the fields of a _BatchNorm, `scale_bits` are
    the float32 scales' bits, and `rank` is the weight's. The new scales are [channels, 1, ...].
    Raises if the norm needs a gradient.
    """
    norm = _BatchNorm(*norm_arguments)
    if norm.is_trainable and torch.is_grad_enabled():
        raise ArgumentError(
            "This graph was fused for inference, so its batch norms get no gradient. Call it "
            "under torch.no_grad(), or fuse it with gradients enabled."
        )
    # norm(y + bias) = y * gain + shift, where gain = weight / sqrt(running_var + eps).
    gain = (norm.running_var.float() + norm.eps).rsqrt()
    if norm.weight is not None:
        gain = gain * norm.weight
    centered = -norm.running_mean if bias is None else bias.float() - norm.running_mean
    shift = centered * gain
    if norm.bias is not None:
        shift = shift + norm.bias
    return scale_bits.view(torch.float32) * with_trailing_axes(gain, rank), shift


def _can_take_gain(w: QuantizedNodes) -> bool:
    """Whether the weight has float32 scales that span whole channels, and takes no gradient.

    That is one scale for each output channel, or for 8-bit codes one for the whole tensor. There
    can be no zero point.
    """
    scheme = w.spec.scheme
    rank = len(w.sizes)
    # A block of -1 over all axes but the first is one whole output channel.
    is_by_channel = scheme.block == (-1,) and w.spec.axis == tuple(range(1, rank))
    scale_node = w.leaves[1]  # The codes come first.
    has_one_scale = not scheme.block and example(scale_node).dim() == 0
    is_by_tensor = has_one_scale and format_of(scheme.element).bits == 8
    has_plain_scales = scheme.scale == DataType.FLOAT32 and not scheme.zero_point
    takes_no_gradient = w.proxy is None  # A proxy is the floating tensor that would take it.
    return has_plain_scales and takes_no_gradient and (is_by_channel or is_by_tensor)


def _is_trained(node: fx.Node, norm_arguments: list[Any]) -> bool:
    """Whether this batch norm's weight or bias takes a gradient."""
    # Only Dynamo notes whether gradients were on at the node itself.
    is_from_dynamo = "example_value" in node.meta
    records_gradients = example(node).requires_grad if is_from_dynamo else torch.is_grad_enabled()
    return records_gradients and _BatchNorm(*map(example, norm_arguments)).is_trainable


def _frozen_norm_arguments(node: fx.Node, result: fx.Node) -> list[Any] | None:
    """Returns the fields of a _BatchNorm, if the node is a batch norm of `result`.

    It is None for any other node, and for a norm that uses the batch's statistics or needs a
    gradient.
    """
    if node.op != "call_function" or node.target not in _NORMS:
        return None
    argument_names = _NORMS[node.target]
    given = dict(zip(argument_names, node.args, strict=False)) | dict(node.kwargs)
    given.setdefault("eps", 1e-5)  # torch's default.
    if given["input"] is not result:
        return None
    uses_batch_statistics = given.get("training") or given["running_var"] is None
    if uses_batch_statistics:
        return None
    arguments = [given.get(name) for name in _BatchNorm._fields]
    return None if _is_trained(node, arguments) else arguments


def _fold(call: GraphCall, w: QuantizedNodes, norm: fx.Node, norm_arguments: list[Any]) -> None:
    """Replaces the node `norm` by the convolution `call`, with the norm in its scales and bias.

    `w` is the convolution's weight. Its codes stay as they are, and it gets a scale per channel.
    """
    rank = len(w.sizes)
    codes, scale_bits = w.leaves
    # The graph calls `folded` at each run. The last argument of `add_node` is an example value.
    arguments = norm_arguments, scale_bits, call.operands.get("bias"), rank
    scale_and_shift = add_node(norm, folded, arguments, ())
    scale = add_node(norm, operator.getitem, (scale_and_shift, 0), example(scale_bits))
    shift = add_node(norm, operator.getitem, (scale_and_shift, 1), example(scale_bits))
    # A block of -1 over all axes but the first gives each output channel a scale.
    spec = w.spec._replace(scheme=with_block(w.spec.scheme, -1), axis=tuple(range(1, rank)))
    by_channel = w._replace(spec=spec, leaves=(codes, scale))
    computed_by(call.with_operands(w=by_channel, bias=shift), norm)  # The call replaces `norm`.


def rewrite(graph: fx.Graph) -> None:
    """Folds each frozen batch norm that alone reads a quantized convolution's result.

    The convolution must have no activation or residual yet. The norm must keep the result's shape
    and dtype, and no write or mode switch may lie between the two.
    """
    for node, call, result in products_in(graph, CONV):
        norm = only_user(result)
        w = call.operands["w"]
        if norm is None:  # Several nodes read the result.
            continue
        if not isinstance(w, QuantizedNodes):  # It has no scales to take the norm's gain.
            continue
        if not call.ends_at_its_bias:  # It has an activation or a residual already.
            continue
        norm_arguments = _frozen_norm_arguments(norm, result)
        if norm_arguments is None:
            continue
        # The norm's axis 1 has the channels only if the result has as many axes as the weight.
        has_batch_axis = example(result).dim() == len(w.sizes)
        if not has_batch_axis:
            continue
        keeps_shape_and_dtype = are_alike(norm, result)
        if keeps_shape_and_dtype and _can_take_gain(w) and is_clear_between(node, norm):
            _fold(call, w, norm, norm_arguments)
