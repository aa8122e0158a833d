"""Arranges a CNN so that ONNX Runtime convolves in integers.

It does so where a Conv has DequantizeLinear on all its inputs, and QuantizeLinear right after it.
"""

import typing

import numpy as np
import onnx_ir as ir

from dtype_bridge.integrations.onnx import nodes
from dtype_bridge.integrations.onnx.nodes import GraphEditor, array_of, maker, sole_reader
from dtype_bridge.integrations.onnx.weights import Array, OnnxWeight

_HAS_7_BITS = "has_7_bits"  # A note on a DequantizeLinear whose codes are all below 128.
_LARGEST_BIAS = 2**30  # In steps. The other half of int32 is for the sum.
_WIDEST_SPREAD = 100  # Of the largest step of a bias over the median one.
_NEGLIGIBLE = 2.0**-10  # Of one step of the output.


def _is_static_uint8(node: ir.Node | None) -> bool:
    """Whether a QuantizeLinear or DequantizeLinear has a constant scale and a uint8 zero point."""
    if node is None or len(node.inputs) < 3:  # They are the values, the scale and the zero point.
        return False
    scale, zero_point = map(array_of, node.inputs[1:])
    return scale is not None and zero_point is not None and zero_point.dtype == np.uint8


def _commuting_nodes(quantize: ir.Node) -> list[ir.Node]:
    """Returns the run of Relu and MaxPool that leads to this node alone, the earliest first."""
    run: list[ir.Node] = []
    reader = quantize
    while before := maker(reader.inputs[0], "Relu", "MaxPool"):
        has_no_other_reader = sole_reader(before.outputs[0], reader.op_type) is reader
        # A MaxPool's second output has the indices of its maxima.
        if not has_no_other_reader or any(output.uses() for output in before.outputs[1:]):
            break
        run.insert(0, before)
        reader = before
    return run


def _quantize_above(root: ir.Graph, quantize: ir.Node, run: list[ir.Node]) -> None:
    """Quantizes before a run of Relu and MaxPool, and pools the codes.

    A Relu becomes a zero point of 0, under which negative values saturate. A Clip then keeps the
    largest value what it was.
    """
    editor = GraphEditor(root, quantize)
    _, scale, zero_point = quantize.inputs
    old_zero_point = int(typing.cast(Array, array_of(zero_point)))
    has_relu = any(node.op_type == "Relu" for node in run)
    if has_relu:
        zero_point = editor.constant("uint8_0", np.zeros((), np.uint8))
        for dequantize in quantize.outputs[0].consumers():
            dequantize.replace_input_with(2, zero_point)
            dequantize.meta[_HAS_7_BITS] = old_zero_point >= 128
    codes = editor.node("QuantizeLinear", run[0].inputs[0], scale, zero_point)
    for pool in [node for node in run if node.op_type == "MaxPool"]:
        codes = editor.node("MaxPool", codes, **pool.attributes)
    if has_relu and old_zero_point:
        highest_code = 255 - old_zero_point
        highest = editor.constant(f"uint8_{highest_code}", np.array(highest_code, np.uint8))
        codes = editor.node("Clip", codes, None, highest)
    nodes.replace(quantize, codes)
    root.remove(run, safe=True)


def quantize_earlier(root: ir.Graph) -> None:
    """Moves each QuantizeLinear above the Relu and MaxPool before it, which commute with it."""
    for node in [each for each in root if each.op_type == "QuantizeLinear"]:
        if _is_static_uint8(node) and (run := _commuting_nodes(node)):
            _quantize_above(root, node, run)


def has_bias_for_int32(weight: OnnxWeight, input_scale: float, largest_bias: float) -> bool:
    """Whether a bias survives ONNX Runtime's rounding to int32, in steps of both scales."""
    steps = weight.scales.astype(np.float64) * input_scale
    is_coarse = steps.max() > _WIDEST_SPREAD * np.median(steps)  # As for a row of zeros.
    return bool(largest_bias < _LARGEST_BIAS * steps.min() and not is_coarse)


def cannot_saturate(marker: ir.Node) -> bool:
    """Whether the weight meets only codes below 128, two of whose products fit in int16."""
    conv = sole_reader(marker.outputs[0], "Conv")
    input_dequantize = None if conv is None else maker(conv.inputs[0], "DequantizeLinear")
    return input_dequantize is not None and bool(input_dequantize.meta.get(_HAS_7_BITS))


def _gain_and_bias(
    conv: ir.Node, norm: ir.Node | None, channels: int
) -> tuple[Array, Array] | None:
    """Returns each channel's gain and bias with the norm folded in.

    Returns None unless they are constants, which they are not while the norm trains.
    """
    has_bias = len(conv.inputs) > 2 and conv.inputs[2] is not None  # It follows x and the weight.
    bias = array_of(conv.inputs[2]) if has_bias else np.zeros(channels)
    if bias is None:
        return None
    if norm is None:
        return np.ones(channels), bias
    constants = [array for array in map(array_of, norm.inputs[1:]) if array is not None]
    are_all_constant = len(constants) >= 4  # Its weight, shift, mean and variance.
    if not are_all_constant or norm.attributes.get_int("training_mode"):
        return None
    weight, shift, mean, variance = (array.astype(np.float64) for array in constants)
    gain = weight / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    return gain, (bias - mean) * gain + shift


def with_integer_bias(
    editor: GraphEditor, marker: ir.Node, weight: OnnxWeight
) -> OnnxWeight | None:
    """Gives the weight's Conv an int32 bias, and returns the weight with any batch norm folded in.

    It does nothing, and returns None, unless the Conv can then run on integers.
    """
    conv = sole_reader(marker.outputs[0], "Conv")
    is_int8 = weight.codes.dtype == np.int8 and weight.zero_points is None
    is_scaled_by_tensor_or_channel = weight.attributes in ({}, {"axis": 0})
    if conv is None or not is_int8 or not is_scaled_by_tensor_or_channel:
        return None
    norm = sole_reader(conv.outputs[0], "BatchNormalization")
    input_dequantize = maker(conv.inputs[0], "DequantizeLinear")
    output_quantize = sole_reader((norm or conv).outputs[0], "QuantizeLinear")
    gain_and_bias = _gain_and_bias(conv, norm, len(weight.codes))
    if gain_and_bias is None or not (
        _is_static_uint8(input_dequantize) and _is_static_uint8(output_quantize)
    ):
        return None
    assert input_dequantize is not None and output_quantize is not None
    input_scale = np.float64(array_of(input_dequantize.inputs[1]))  # A scale is the second input.
    output_scale = np.float64(array_of(output_quantize.inputs[1]))
    gain, bias = gain_and_bias
    scales = weight.scales * gain

    # A channel that a norm has all but switched off is only its bias, which its own tiny scale
    # could not hold in int32.
    code_magnitudes = np.abs(weight.codes.reshape(len(scales), -1).astype(np.int32)).sum(1)
    largest_sum = 255 * code_magnitudes * np.abs(scales) * input_scale  # With every input at 255.
    is_off = largest_sum < _NEGLIGIBLE * output_scale
    scales = np.where(is_off, _NEGLIGIBLE * output_scale / input_scale, scales).astype(np.float32)
    steps = scales * np.float32(input_scale)
    if not (np.abs(bias) < _LARGEST_BIAS * np.abs(steps)).all():
        return None
    codes = weight.codes.copy()
    codes[is_off] = 0

    name = f"{weight.name}.for_{conv.name}"
    bias_codes = editor.constant(f"{name}.bias", np.round(bias / steps).astype(np.int32))
    bias_steps = editor.constant(f"{name}.bias_scales", steps)
    conv.resize_inputs(3)
    conv.replace_input_with(2, editor.node("DequantizeLinear", bias_codes, bias_steps, axis=0))
    if norm is not None:
        nodes.replace(norm, conv.outputs[0])
    # A layer may be called many times, and its calls share the codes unless some were zeroed.
    codes_name = name if is_off.any() else weight.codes_name
    return OnnxWeight(
        name, codes_name, codes, scales, zero_points=None, global_scale=None, attributes={"axis": 0}
    )
