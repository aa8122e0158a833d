"""A result that is only quantized for the next layer comes quantized from its own operator.

A product is a call of one of our linear or convolution operators. The leaves of a quantized result
are its codes and scales. Its proxy is a floating tensor that takes the gradient in their place.
"""

import dataclasses

import torch
from torch import fx

from dtype_bridge.graphs.ops.conv import CONV
from dtype_bridge.graphs.ops.gated import GATED_LINEAR
from dtype_bridge.graphs.ops.matmul import LINEAR
from dtype_bridge.models.fusion.calls import GraphCall, add_call, products_in, take_item
from dtype_bridge.models.fusion.inputs import QuantizedInput, only_quantized
from dtype_bridge.models.fusion.nodes import add_node, example, is_clear_between, results_of
from dtype_bridge.tensors.layout import can_swizzle
from dtype_bridge.tensors.schemes import PRESETS, can_be_static

# The schemes that some kernel writes. A scale for the whole tensor has to be static.
_LINEAR_OUTPUT_SCHEMES = [PRESETS[name] for name in ("fp8", "mxfp8", "mxfp4", "nvfp4")]


def has_operators_layout(quantized: QuantizedInput) -> bool:
    """Whether these nodes quantize a value just as an operator with an `out_scheme` would.

    An operator needs any scale for the whole tensor to be static, and writes no zero point. Its
    blocks run along the last axis, and it swizzles the scales of each scheme that allows it.
    """
    scheme, axis, swizzled = quantized.how
    has_tensor_scale = can_be_static(scheme)
    has_static_scale = bool(quantized.static)
    scales_match = has_tensor_scale == has_static_scale and not scheme.zero_point
    axis_matches = axis == -1 or not scheme.block
    return scales_match and axis_matches and swizzled == can_swizzle(scheme)


def _add_float_view(scale_bits: fx.Node, before: fx.Node) -> fx.Node:
    """Adds a node above `before` that views a static scale's bits as float32, and returns it."""
    if scale_bits > before:  # It comes later in the graph, so it is moved up.
        before.prepend(scale_bits)
    arguments = scale_bits, torch.float32
    return add_node(before, torch.ops.aten.view.dtype, arguments, value=example(scale_bits))


def quantized_by(call: GraphCall, quantized: QuantizedInput) -> fx.Node:
    """Adds the call with a quantized result, in place of the nodes that have quantized it.

    `quantized` has those nodes: `node` quantizes, `first` is the earliest, and `static` lists any
    static scale, which becomes the call's `out_scale`. Returns the call's node.
    """
    call = call.with_options(out_scheme=quantized.how.scheme)
    if quantized.proxy is not None:  # A gradient is needed, which the inference operator lacks.
        call = dataclasses.replace(call, is_inference=False)
    for scale_bits in quantized.static:  # There is one at most: a float32 that is held as int32.
        call = call.with_operands(out_scale=_add_float_view(scale_bits, before=quantized.first))

    # The call returns a list, whose items replace the old proxy, codes and scales.
    node = add_call(quantized.first, call)
    if quantized.proxy is not None:
        take_item(node, 0, in_place_of=quantized.proxy)
    first_leaf = 0 if call.is_inference else 1  # The gradient's proxy comes first.
    for index, leaf in results_of(quantized.node).items():
        take_item(node, first_leaf + index, in_place_of=leaf)
    return node


def can_replace(quantized: QuantizedInput, start: fx.Node) -> bool:
    """Whether one fused call can replace all from the node `start` to these quantizing nodes.

    It has to give their layout, and no write or mode switch may lie between.
    """
    # Scales that are the graph's inputs or attributes can be moved up to the fused call.
    are_scales_held = all(scale.op in ("placeholder", "get_attr") for scale in quantized.static)
    return (
        are_scales_held
        and has_operators_layout(quantized)
        and is_clear_between(start, quantized.node)
    )


def rewrite(graph: fx.Graph) -> None:
    """Has each product quantize its own result, where some kernel writes that scheme."""
    for node, call, result in products_in(graph, LINEAR, GATED_LINEAR, CONV):
        quantized = only_quantized(result)  # The nodes that quantize it, if nothing else reads it.
        if quantized is None:
            continue
        writable_schemes = _LINEAR_OUTPUT_SCHEMES
        if call.operator is CONV:  # Its kernels write only int8 on the CPU, and FP8 on a GPU.
            writable_schemes = [PRESETS["int8" if example(result).is_cpu else "fp8"]]
        if quantized.how.scheme in writable_schemes and can_replace(quantized, node):
            quantized_by(call, quantized)  # The new call replaces those nodes.
