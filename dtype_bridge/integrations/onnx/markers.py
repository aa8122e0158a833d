"""Replaces each weight's marker in a traced graph with its codes and DequantizeLinear.

A marker is the placeholder node that tracing leaves for a weight. A `StoredWeight` is a layer's
record of a converted weight, and its `entry.activations` is the input's scheme, or None.
"""

from typing import NamedTuple

import onnx_ir as ir
from torch import nn

from dtype_bridge._compat.torch import own_tensors
from dtype_bridge.integrations.onnx import integer_kernels, nodes
from dtype_bridge.integrations.onnx.nodes import GraphEditor
from dtype_bridge.integrations.onnx.targets import ONNX_RUNTIME, TENSORRT
from dtype_bridge.integrations.onnx.tracing import MARKERS, QdqExporter, WeightUse
from dtype_bridge.integrations.onnx.weights import (
    OnnxWeight,
    add_dequantized,
    onnx_weight,
    unsigned,
)
from dtype_bridge.models.layers.storage import StoredWeight, stored_weights, tie_id_of
from dtype_bridge.models.layers.weight_access import quantized_weight
from dtype_bridge.plumbing.module_names import joined


class _WeightOwner(NamedTuple):
    """The layer that holds a weight, and what the weight shares with any that are tied to it."""

    layer: nn.Module
    name: str  # In the file. Tied weights take their name from the first layer.
    has_quantized_input: bool  # Whether this layer, or one tied to it, quantizes its input.


def _weight_owners(model: nn.Module) -> dict[int, _WeightOwner]:
    """Returns the owner of each converted weight, by the `id` of its `StoredWeight`."""
    # Each layer has its own `stored`, but tied weights have the same `tie_id_of(stored)`.
    layers_and_weights: list[tuple[nn.Module, StoredWeight]] = []
    name_by_tie_id: dict[int, str] = {}
    tie_ids_with_quantized_input = set()
    for layer_name, layer in model.named_modules():
        for stored in stored_weights(layer).values():
            layers_and_weights.append((layer, stored))
            name_by_tie_id.setdefault(tie_id_of(stored), joined(layer_name, stored.entry.weight))
            if stored.entry.activations is not None:
                tie_ids_with_quantized_input.add(tie_id_of(stored))

    owners = {}
    for layer, stored in layers_and_weights:
        tie_id = tie_id_of(stored)
        owners[id(stored)] = _WeightOwner(
            layer,
            name=name_by_tie_id[tie_id],
            has_quantized_input=tie_id in tie_ids_with_quantized_input,
        )
    return owners


def _is_right_when_fused(layer: nn.Module, stored: StoredWeight, weight: OnnxWeight) -> bool:
    """Returns whether ONNX Runtime may merge the weight's DequantizeLinear with its product.

    Merging is harmful in two cases. One is an 8-bit integer weight whose input is unquantized. The
    other is a static input scale, under which the merged kernel rounds the bias to int32, with a
    bias that would overflow or be rounded coarsely.
    """
    if stored.entry.activations is None:  # The input is unquantized.
        # The merged kernel would round the input to 8 bits, and double the error of such weights.
        return weight.codes.dtype.name not in ("int8", "uint8")
    bias = getattr(layer, "bias", None)
    static_scales = stored.input_scales(own_tensors(layer))  # It is empty if they are dynamic.
    if bias is None or "scale" not in static_scales:
        return True
    largest_bias = float(bias.detach().abs().max())
    return integer_kernels.has_bias_for_int32(weight, float(static_scales["scale"]), largest_bias)


def _add_for_onnx_runtime(
    editor: GraphEditor, owner: _WeightOwner, stored: StoredWeight, weight: OnnxWeight
) -> ir.Value:
    """Adds a weight in the form that ONNX Runtime runs rightly and fastest. Returns its values."""
    # The editor adds its nodes in front of the weight's marker.
    marker = editor.place
    # If the weight's Conv can run on integers, this gives it an int32 bias, and returns the weight
    # with any batch norm folded in. Otherwise it returns None.
    integer_conv_weight = integer_kernels.with_integer_bias(editor, marker, weight)
    if integer_conv_weight is None:
        may_fuse = _is_right_when_fused(owner.layer, stored, weight)
    else:
        may_fuse = True
        weight = integer_conv_weight
    if owner.has_quantized_input and not integer_kernels.cannot_saturate(marker):
        weight = unsigned(weight)  # uint8 x int8 sums can saturate, and uint8 x uint8 ones do not.
    values = add_dequantized(editor, weight, for_tensorrt=False)
    if may_fuse:
        return values
    # A Sum of one input changes no value, but keeps ONNX Runtime from fusing the DequantizeLinear
    # with the product that reads it.
    return editor.node("Sum", values)


def _laid_out_weight(owner: _WeightOwner, use: WeightUse) -> OnnxWeight:
    """Returns a weight's codes and scales, transposed if the file holds it that way."""
    quantized = quantized_weight(owner.layer, use.stored.entry.weight)
    if use.is_transposed:
        return onnx_weight(f"{owner.name}.T", quantized.mT)
    return onnx_weight(owner.name, quantized)


def add_weights(graph: ir.Graph, model: nn.Module, exporter: QdqExporter) -> None:
    """Replaces each marker with the nodes and initializers that give its weight's values."""
    owners = _weight_owners(model)
    markers = [node for node in graph.all_nodes() if node.domain == MARKERS]
    for marker in markers:
        # A marker holds its index in the exporter's list of weights.
        use = exporter.weights[marker.attributes["number"].as_int()]
        owner = owners[id(use.stored)]
        weight = _laid_out_weight(owner, use)
        editor = GraphEditor(graph, marker)
        if exporter.target == ONNX_RUNTIME:
            values = _add_for_onnx_runtime(editor, owner, use.stored, weight)
        else:
            values = add_dequantized(editor, weight, for_tensorrt=exporter.target == TENSORRT)
        values.type = marker.outputs[0].type
        values.shape = marker.outputs[0].shape
        nodes.replace(marker, values)
