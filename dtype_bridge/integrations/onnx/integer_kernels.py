"""Arranges a CNN so that ONNX Runtime convolves in integers.

It does so where a Conv has DequantizeLinear on all its inputs, and QuantizeLinear right after it.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from dtype_bridge.integrations.onnx import nodes
from dtype_bridge.integrations.onnx.nodes import GraphEditor, array_of, maker, sole_reader
from dtype_bridge.integrations.onnx.weights import Array, OnnxWeight

_LARGEST_BIAS = 2**30  # In steps. The other half of int32 is for the sum.
_NEGLIGIBLE = 2.0**-10  # Of one step of the output.


def _is_static_uint8(node: ir.Node | None) -> bool:
    if node is None or len(node.inputs) < 3:
        return False
    scale, zero_point = map(array_of, node.inputs[1:])
    return scale is not None and zero_point is not None and zero_point.dtype == np.uint8


def quantize_earlier(root: ir.Graph) -> None:
    """Moves each QuantizeLinear above the Relu and MaxPool before it, which commute with it."""
    for node in [each for each in root if each.op_type == "QuantizeLinear"]:
        while _is_static_uint8(node) and (before := maker(node.inputs[0], "Relu", "MaxPool")):
            is_alone = sole_reader(before.outputs[0], "QuantizeLinear") is node
            if not is_alone or any(output.uses() for output in before.outputs[1:]):
                break
            editor, (_, scale, zero_point) = GraphEditor(root, node), node.inputs
            codes = result = editor.node("QuantizeLinear", before.inputs[0], scale, zero_point)
            if before.op_type == "MaxPool":
                result = editor.node("MaxPool", codes, **before.attributes)
            elif array_of(zero_point):
                result = editor.node("Clip", codes, zero_point)
            nodes.replace(node, result)
            root.remove(before, safe=True)
            node = codes.producer()  # type: ignore[assignment]


def _gain_and_bias(
    conv: ir.Node, norm: ir.Node | None, channels: int
) -> tuple[Array, Array] | None:
    """Returns them for each channel, if they are constants."""
    has_bias = len(conv.inputs) > 2 and conv.inputs[2] is not None
    bias = array_of(conv.inputs[2]) if has_bias else np.zeros(channels)
    if bias is None or norm is None:
        return None if bias is None else (np.ones(channels), bias)
    constants = [array for array in map(array_of, norm.inputs[1:]) if array is not None]
    if len(constants) < 4 or norm.attributes.get_int("training_mode", 0):
        return None
    weight, shift, mean, variance = (array.astype(np.float64) for array in constants)
    gain = weight / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    return gain, (bias - mean) * gain + shift


def with_integer_bias(editor: GraphEditor, marker: ir.Node, weight: OnnxWeight) -> OnnxWeight:
    """Gives the weight's Conv an int32 bias, and returns the weight with any batch norm folded in.

    It does nothing unless the Conv can then run on integers.
    """
    conv = sole_reader(marker.outputs[0], "Conv")
    is_int8 = weight.codes.dtype == np.int8 and weight.zero_points is None
    if conv is None or not is_int8 or weight.attributes not in ({}, {"axis": 0}):
        return weight
    norm = sole_reader(conv.outputs[0], "BatchNormalization")
    of_input = maker(conv.inputs[0], "DequantizeLinear")
    of_output = sole_reader((norm or conv).outputs[0], "QuantizeLinear")
    found = _gain_and_bias(conv, norm, len(weight.codes))
    if found is None or not (_is_static_uint8(of_input) and _is_static_uint8(of_output)):
        return weight
    assert of_input is not None and of_output is not None
    input_scale, output_scale = (np.float64(array_of(n.inputs[1])) for n in (of_input, of_output))
    gain, bias = found
    scales = weight.scales * gain

    # A channel that a norm has all but switched off is only its bias, which its own tiny scale
    # could not hold in int32.
    total_codes = np.abs(weight.codes.reshape(len(scales), -1).astype(np.int32)).sum(1)
    is_off = 255 * total_codes * np.abs(scales) * input_scale < _NEGLIGIBLE * output_scale
    scales = np.where(is_off, _NEGLIGIBLE * output_scale / input_scale, scales).astype(np.float32)
    steps = scales * np.float32(input_scale)
    if not (np.abs(bias) < _LARGEST_BIAS * np.abs(steps)).all():
        return weight
    codes = weight.codes.copy()
    codes[is_off] = 0

    name = f"{weight.name}.for_{conv.name}"
    bias_codes = editor.constant(f"{name}.bias", np.round(bias / steps).astype(np.int32))
    bias_steps = editor.constant(f"{name}.bias_scales", steps)
    conv.resize_inputs(3)
    conv.replace_input_with(2, editor.node("DequantizeLinear", bias_codes, bias_steps, axis=0))
    if norm is not None:
        nodes.replace(norm, conv.outputs[0])
    return replace(weight, name=name, codes=codes, scales=scales, attributes={"axis": 0})
