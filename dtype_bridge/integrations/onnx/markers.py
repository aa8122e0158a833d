"""Replaces each weight's marker in a traced graph with its codes and DequantizeLinear.

A marker is the placeholder node that tracing leaves for a weight. A `StoredWeight` is a layer's
record of a converted weight, and its `entry.activations` is the input's scheme, or None.
"""

import onnx_ir as ir
from torch import nn

from dtype_bridge._compat.torch import own_tensors
from dtype_bridge.integrations.onnx import integer_kernels, nodes
from dtype_bridge.integrations.onnx.nodes import GraphEditor
from dtype_bridge.integrations.onnx.targets import ONNX_RUNTIME, TENSORRT
from dtype_bridge.integrations.onnx.tracing import MARKERS, QdqExporter
from dtype_bridge.integrations.onnx.weights import (
    OnnxWeight,
    add_dequantized,
    onnx_weight,
    unsigned,
)
from dtype_bridge.models.layers.storage import StoredWeight, stored_weights, tie_id_of
from dtype_bridge.models.layers.weight_access import quantized_weight
from dtype_bridge.plumbing.module_names import joined


def _is_right_when_fused(layer: nn.Module, stored: StoredWeight, weight: OnnxWeight) -> bool:
    """Whether ONNX Runtime may merge the weight's DequantizeLinear with its product.

    It may not for an 8-bit integer weight whose input is unquantized. Under a static input scale
    the merged kernel rounds the bias to int32, so it may only if that does no harm.
    """
    if stored.entry.activations is None:
        # The merged kernel would round the input to 8 bits, and double the error of such weights.
        return weight.codes.dtype.name not in ("int8", "uint8")
    bias = getattr(layer, "bias", None)
    static_scales = stored.input_scales(own_tensors(layer))  # It is empty if they are dynamic.
    if bias is None or "scale" not in static_scales:
        return True
    largest_bias = float(bias.detach().abs().max())
    return integer_kernels.has_bias_for_int32(weight, float(static_scales["scale"]), largest_bias)


def _add_for_onnx_runtime(
    editor: GraphEditor,
    layer: nn.Module,
    stored: StoredWeight,
    weight: OnnxWeight,
    has_quantized_input: bool,
) -> ir.Value:
    """Adds a weight in the form that ONNX Runtime runs rightly and fastest. Returns its values.

    `has_quantized_input` is true if this layer, or one tied to it, quantizes its input.
    """
    # The editor adds its nodes in front of the weight's marker.
    marker = editor.place
    # If the weight's Conv can run on integers, this gives it an int32 bias, and returns the weight
    # with any batch norm folded in. Otherwise it returns None.
    integer_conv_weight = integer_kernels.with_integer_bias(editor, marker, weight)
    may_fuse = integer_conv_weight is not None or _is_right_when_fused(layer, stored, weight)
    weight = integer_conv_weight or weight
    if has_quantized_input and not integer_kernels.cannot_saturate(marker):
        weight = unsigned(weight)  # uint8 x int8 sums can saturate, and uint8 x uint8 ones do not.
    values = add_dequantized(editor, weight, for_tensorrt=False)
    if may_fuse:
        return values
    # A Sum of one input changes no value, but keeps ONNX Runtime from fusing the DequantizeLinear
    # with the product that reads it.
    return editor.node("Sum", values)


def add_weights(graph: ir.Graph, model: nn.Module, exporter: QdqExporter) -> None:
    """Replaces each marker with the nodes and initializers that give its weight's values."""
    # Each layer has its own `stored`, but tied weights have the same `tie_id_of(stored)`.
    layer_by_stored_id: dict[int, nn.Module] = {}
    name_by_tie_id: dict[int, str] = {}  # Tied weights take their name from the first layer.
    tie_ids_with_quantized_input = set()
    for name, layer in model.named_modules():
        for stored in stored_weights(layer).values():
            layer_by_stored_id[id(stored)] = layer
            name_by_tie_id.setdefault(tie_id_of(stored), joined(name, stored.entry.weight))
            if stored.entry.activations is not None:
                tie_ids_with_quantized_input.add(tie_id_of(stored))
    # With the layers indexed, each marker is replaced in turn.
    for marker in [node for node in graph.all_nodes() if node.domain == MARKERS]:
        # A marker holds its index in the exporter's list of weights.
        stored, is_transposed = exporter.weights[marker.attributes["number"].as_int()]
        layer = layer_by_stored_id[id(stored)]
        name = name_by_tie_id[tie_id_of(stored)]
        q = quantized_weight(layer, stored.entry.weight)
        weight = onnx_weight(f"{name}.T", q.mT) if is_transposed else onnx_weight(name, q)
        editor = GraphEditor(graph, marker)
        if exporter.target == ONNX_RUNTIME:
            has_quantized_input = tie_id_of(stored) in tie_ids_with_quantized_input
            values = _add_for_onnx_runtime(editor, layer, stored, weight, has_quantized_input)
        else:
            values = add_dequantized(editor, weight, for_tensorrt=exporter.target == TENSORRT)
        values.type = marker.outputs[0].type
        values.shape = marker.outputs[0].shape
        nodes.replace(marker, values)
