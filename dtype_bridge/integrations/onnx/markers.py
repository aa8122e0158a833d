"""Replaces each weight's marker in a traced graph with its codes and DequantizeLinear."""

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
from dtype_bridge.models.layers.storage import StoredWeight, identity_of, stored_weights
from dtype_bridge.models.layers.weight_access import quantized_weight
from dtype_bridge.plumbing.module_names import joined


def _is_right_when_fused(layer: nn.Module, stored: StoredWeight, weight: OnnxWeight) -> bool:
    """Whether ONNX Runtime may merge the weight's DequantizeLinear with its product."""
    if stored.entry.activations is None:
        # It would round the input to 8 bits, which doubles the error of 8-bit weights.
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
    meets_codes: bool,
) -> ir.Value:
    """Adds a weight in the form that ONNX Runtime runs rightly and fastest. Returns its values.

    `meets_codes` says whether any layer multiplies it by a quantized input.
    """
    marker = editor.place
    folded = integer_kernels.with_integer_bias(editor, marker, weight)
    may_fuse = folded is not None or _is_right_when_fused(layer, stored, weight)
    weight = folded or weight
    if meets_codes and not integer_kernels.cannot_saturate(marker):
        weight = unsigned(weight)
    values = add_dequantized(editor, weight, for_tensorrt=False)
    return values if may_fuse else editor.node("Sum", values)  # No pattern matches across it.


def add_weights(graph: ir.Graph, model: nn.Module, exporter: QdqExporter) -> None:
    """Replaces each marker with the nodes and initializers that give its weight's values."""
    # `id` tells each layer's weight apart, and `identity_of` is the same for tied ones.
    layers: dict[int, nn.Module] = {}
    names: dict[int, str] = {}  # Tied weights go by the first layer's.
    with_quantized_inputs = set()
    for name, layer in model.named_modules():
        for stored in stored_weights(layer).values():
            layers[id(stored)] = layer
            names.setdefault(identity_of(stored), joined(name, stored.entry.weight))
            if stored.entry.activations is not None:
                with_quantized_inputs.add(identity_of(stored))
    for marker in [node for node in graph.all_nodes() if node.domain == MARKERS]:
        stored, is_transposed = exporter.weights[marker.attributes["number"].as_int()]
        layer = layers[id(stored)]
        name = names[identity_of(stored)]
        q = quantized_weight(layer, stored.entry.weight)
        weight = onnx_weight(f"{name}.T", q.mT) if is_transposed else onnx_weight(name, q)
        editor = GraphEditor(graph, marker)
        if exporter.target == ONNX_RUNTIME:
            meets_codes = identity_of(stored) in with_quantized_inputs
            values = _add_for_onnx_runtime(editor, layer, stored, weight, meets_codes)
        else:
            values = add_dequantized(editor, weight, for_tensorrt=exporter.target == TENSORRT)
        values.type = marker.outputs[0].type
        values.shape = marker.outputs[0].shape
        nodes.replace(marker, values)
