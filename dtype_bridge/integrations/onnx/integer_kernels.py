"""Arranges a CNN so that ONNX Runtime convolves in integers.

It does so where a Conv has DequantizeLinear on all its inputs, and QuantizeLinear right after it.
A marker is the placeholder node that tracing leaves for a weight. A step is what a difference of 1
in an integer code is worth.
"""

import typing

import numpy as np
import onnx_ir as ir

from dtype_bridge.integrations.onnx import nodes
from dtype_bridge.integrations.onnx.nodes import GraphEditor, array_of, producer_of, sole_reader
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
    """Returns the chain of Relu and MaxPool that leads to this node alone, the earliest first.

    It walks back from `quantize`, and stops at a node whose results are used elsewhere too.
    """
    chain: list[ir.Node] = []
    reader = quantize
    while before := producer_of(reader.inputs[0], "Relu", "MaxPool"):
        has_no_other_reader = sole_reader(before.outputs[0], reader.op_type) is reader
        # A MaxPool's second output has the indices of its maxima.
        if not has_no_other_reader or any(output.uses() for output in before.outputs[1:]):
            break
        chain.insert(0, before)
        reader = before
    return chain


def _quantize_above(root: ir.Graph, quantize: ir.Node, run: list[ir.Node]) -> None:
    """Moves `quantize` in front of `run`, the Relu and MaxPool nodes that lead to it.

    Relu -> MaxPool -> QuantizeLinear becomes QuantizeLinear -> MaxPool -> Clip. The Relu is
    replaced by a zero point of 0, which saturates negative values. That frees the codes above
    255 - the old zero point, so the Clip cuts them off to keep the range as it was.
    """
    editor = GraphEditor(root, quantize)
    _, scale, zero_point = quantize.inputs
    old_zero_point = int(typing.cast(Array, array_of(zero_point)))
    has_relu = any(node.op_type == "Relu" for node in run)
    if has_relu:
        zero_point = editor.constant("uint8_0", np.zeros((), np.uint8))
        for dequantize in quantize.outputs[0].consumers():
            dequantize.replace_input_with(2, zero_point)  # Its inputs: codes, scale, zero point.
            # The highest code is now 255 - old_zero_point. `cannot_saturate` reads this note.
            dequantize.meta[_HAS_7_BITS] = old_zero_point >= 128
    # The new nodes go in front of `quantize`, and then take its place.
    codes = editor.node("QuantizeLinear", run[0].inputs[0], scale, zero_point)
    for pool in [node for node in run if node.op_type == "MaxPool"]:
        codes = editor.node("MaxPool", codes, **pool.attributes)
    if has_relu and old_zero_point:
        highest_code = 255 - old_zero_point
        highest = editor.constant(f"uint8_{highest_code}", np.array(highest_code, np.uint8))
        codes = editor.node("Clip", codes, None, highest)  # None: it has no lower bound.
    nodes.replace(quantize, codes)
    root.remove(run, safe=True)


def quantize_earlier(root: ir.Graph) -> None:
    """Moves each QuantizeLinear above the Relu and MaxPool before it, which commute with it."""
    for node in [each for each in root if each.op_type == "QuantizeLinear"]:
        if _is_static_uint8(node) and (run := _commuting_nodes(node)):
            _quantize_above(root, node, run)


def has_bias_for_int32(weight: OnnxWeight, input_scale: float, largest_bias: float) -> bool:
    """Returns whether ONNX Runtime can round the bias to int32 without harm.

    One integer step is a channel's weight scale times the input's scale. The bias must not overflow
    at the smallest step, and no channel's step may be far coarser than the median.
    """
    steps = weight.scales.astype(np.float64) * input_scale
    is_coarse = steps.max() > _WIDEST_SPREAD * np.median(steps)  # As for a row of zeros.
    return bool(largest_bias < _LARGEST_BIAS * steps.min() and not is_coarse)


def cannot_saturate(marker: ir.Node) -> bool:
    """Returns whether the marker's weight is read only by a Conv whose input codes are below 128.

    Without VNNI, ONNX Runtime adds pairs of uint8 x int8 products in int16. Such codes fit in that.
    """
    conv = sole_reader(marker.outputs[0], "Conv")
    input_dequantize = None if conv is None else producer_of(conv.inputs[0], "DequantizeLinear")
    return input_dequantize is not None and bool(input_dequantize.meta.get(_HAS_7_BITS))


def _gain_and_bias(
    conv: ir.Node, norm: ir.Node | None, channels: int
) -> tuple[Array, Array] | None:
    """Returns a gain and a bias for each channel, which replace the Conv's bias and batch norm.

    That is, norm(conv(x)) = gain * conv_without_bias(x) + bias. With no norm, the gain is 1.
    Returns None if their parameters are not all constants, or if the norm is in training mode.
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


def _negligible_channels(
    codes: Array, scales: Array, input_scale: np.float64, output_scale: np.float64
) -> Array:
    """Returns a mask of the output channels whose weights cannot noticeably change the output."""
    code_magnitudes = np.abs(codes.reshape(len(scales), -1).astype(np.int32)).sum(1)
    largest_sum = 255 * code_magnitudes * np.abs(scales) * input_scale  # With every input at 255.
    return largest_sum < _NEGLIGIBLE * output_scale


def with_integer_bias(
    editor: GraphEditor, marker: ir.Node, weight: OnnxWeight
) -> OnnxWeight | None:
    """Gives the weight's Conv an int32 bias, and returns the weight with any batch norm folded in.

    It does nothing, and returns None, unless the Conv can then run on integers. That takes
    symmetric int8 codes with one scale or one for each channel, an input and an output in uint8
    under constant scales, and a constant bias that fits int32.
    """
    conv = sole_reader(marker.outputs[0], "Conv")
    is_int8 = weight.codes.dtype == np.int8 and weight.zero_points is None
    # These are DequantizeLinear's attributes: none for one scale, and axis 0 for one per channel.
    is_scaled_by_tensor_or_channel = weight.attributes in ({}, {"axis": 0})
    if conv is None or not is_int8 or not is_scaled_by_tensor_or_channel:
        return None
    norm = sole_reader(conv.outputs[0], "BatchNormalization")
    input_dequantize = producer_of(conv.inputs[0], "DequantizeLinear")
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

    # A norm's gain near zero leaves a channel with a scale so tiny that its bias would overflow
    # int32. Such a channel's weights hardly count, so it gets zero codes and a larger scale.
    is_negligible = _negligible_channels(weight.codes, scales, input_scale, output_scale)
    scales = np.where(is_negligible, _NEGLIGIBLE * output_scale / input_scale, scales).astype(
        np.float32
    )
    steps = scales * np.float32(input_scale)  # What 1 in each channel's int32 bias is worth.
    bias_fits_int32 = (np.abs(bias) < _LARGEST_BIAS * np.abs(steps)).all()
    if not bias_fits_int32:
        return None
    codes = weight.codes.copy()
    codes[is_negligible] = 0

    # All checks have passed, so the graph is edited: the bias goes in, and the norm goes out.
    name = f"{weight.name}.for_{conv.name}"
    bias_codes = editor.constant(f"{name}.bias", np.round(bias / steps).astype(np.int32))
    bias_steps = editor.constant(f"{name}.bias_scales", steps)
    conv.resize_inputs(3)  # x, the weight and the bias.
    conv.replace_input_with(2, editor.node("DequantizeLinear", bias_codes, bias_steps, axis=0))
    if norm is not None:
        nodes.replace(norm, conv.outputs[0])
    # A layer may be called many times, and its calls share the codes unless some were zeroed.
    codes_name = name if is_negligible.any() else weight.codes_name
    return OnnxWeight(
        name, codes_name, codes, scales, zero_points=None, global_scale=None, attributes={"axis": 0}
    )
