"""Arranges a CNN so that ONNX Runtime convolves in integers.

It does so where a Conv has DequantizeLinear on all its inputs, and QuantizeLinear right after it.
A marker is the placeholder node that tracing leaves for a weight. A step is what a difference of 1
in an integer code is worth.
"""

from typing import NamedTuple, cast

import numpy as np
import onnx_ir as ir

from dtype_bridge.integrations.onnx import nodes
from dtype_bridge.integrations.onnx.nodes import GraphEditor, array_of, producer_of, sole_reader
from dtype_bridge.integrations.onnx.weights import Array, OnnxWeight

_HAS_7_BITS = "has_7_bits"  # A note on a DequantizeLinear whose codes are all below 128.
_LARGEST_BIAS = 2**30  # In steps. The other half of int32 is for the sum.
_WIDEST_SPREAD = 100  # Of the largest step of a bias over the median one.
_NEGLIGIBLE = 2.0**-10  # Of one step of the output.


def _is_static_uint8(node: ir.Node) -> bool:
    """Returns whether a node has a constant scale and a constant uint8 zero point.

    The node is a QuantizeLinear or a DequantizeLinear.
    """
    if len(node.inputs) < 3:  # They are the values, the scale and the zero point.
        return False
    scale = array_of(node.inputs[1])
    zero_point = array_of(node.inputs[2])
    return scale is not None and zero_point is not None and zero_point.dtype == np.uint8


def _static_uint8_scale(node: ir.Node | None) -> np.float64 | None:
    """Returns the constant scale of a QuantizeLinear or DequantizeLinear of uint8 codes.

    Returns None if there is no node, or unless it has a constant scale and uint8 zero point.
    """
    if node is None or not _is_static_uint8(node):
        return None
    return np.float64(array_of(node.inputs[1]))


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


def _clear_zero_point(editor: GraphEditor, quantize: ir.Node, old_zero_point: int) -> ir.Value:
    """Gives the DequantizeLinear nodes after `quantize` a zero point of 0, and returns that 0.

    The caller clips the codes to 255 - `old_zero_point`. Each node gets a note of whether they are
    then all below 128.
    """
    zero = editor.constant("uint8_0", np.zeros((), np.uint8))
    for dequantize in quantize.outputs[0].consumers():
        dequantize.replace_input_with(2, zero)  # Its inputs: codes, scale, zero point.
        dequantize.meta[_HAS_7_BITS] = old_zero_point >= 128  # `cannot_saturate` reads this.
    return zero


def _clipped_to(editor: GraphEditor, codes: ir.Value, highest_code: int) -> ir.Value:
    """Adds a Clip that limits uint8 codes to `highest_code`, and returns its result."""
    upper_bound = editor.constant(f"uint8_{highest_code}", np.array(highest_code, np.uint8))
    return editor.node("Clip", codes, None, upper_bound)  # None: it has no lower bound.


def _quantize_above(root: ir.Graph, quantize: ir.Node, chain: list[ir.Node]) -> None:
    """Moves `quantize` in front of `chain`, the Relu and MaxPool nodes that lead to it.

    Relu -> MaxPool -> QuantizeLinear becomes QuantizeLinear -> MaxPool -> Clip. The Relu is
    replaced by a zero point of 0, which saturates negative values. That frees the codes above
    255 - the old zero point, so the Clip cuts them off to keep the range as it was.
    """
    editor = GraphEditor(root, quantize)
    _, scale, zero_point = quantize.inputs
    old_zero_point = int(cast(Array, array_of(zero_point)))
    has_relu = any(node.op_type == "Relu" for node in chain)
    if has_relu:
        zero_point = _clear_zero_point(editor, quantize, old_zero_point)

    # The new nodes go in front of `quantize`, and then take its place.
    chain_input = chain[0].inputs[0]
    codes = editor.node("QuantizeLinear", chain_input, scale, zero_point)
    for node in chain:
        if node.op_type == "MaxPool":
            codes = editor.node("MaxPool", codes, **node.attributes)
    if has_relu and old_zero_point != 0:
        codes = _clipped_to(editor, codes, highest_code=255 - old_zero_point)
    nodes.replace(quantize, codes)
    root.remove(chain, safe=True)


def quantize_earlier(root: ir.Graph) -> None:
    """Moves each QuantizeLinear above the Relu and MaxPool before it, which commute with it."""
    quantize_nodes = [node for node in root if node.op_type == "QuantizeLinear"]
    for quantize in quantize_nodes:
        if _is_static_uint8(quantize) and (chain := _commuting_nodes(quantize)):
            _quantize_above(root, quantize, chain)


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
    if conv is None:
        return False
    input_dequantize = producer_of(conv.inputs[0], "DequantizeLinear")
    return input_dequantize is not None and bool(input_dequantize.meta.get(_HAS_7_BITS))


class _ChannelAffine(NamedTuple):
    """What follows a convolution's sums: gain * sums + bias. Each is [output channels]."""

    gain: Array
    bias: Array


def _with_norm_folded(bias: Array, norm: ir.Node) -> _ChannelAffine | None:
    """Returns the gain and bias that do the work of a Conv's `bias` and the batch norm after it.

    Returns None if the norm's parameters are not all constants, or if it is in training mode.
    """
    parameters = [array_of(value) for value in norm.inputs[1:]]  # The first input is x.
    constants = [array.astype(np.float64) for array in parameters if array is not None]
    if len(constants) < 4 or norm.attributes.get_int("training_mode"):
        return None
    weight, shift, mean, variance = constants
    gain = weight / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    return _ChannelAffine(gain, bias=(bias - mean) * gain + shift)


def _gain_and_bias(conv: ir.Node, norm: ir.Node | None, channels: int) -> _ChannelAffine | None:
    """Returns a gain and a bias for each channel, which replace the Conv's bias and batch norm.

    That is, norm(conv(x)) = gain * conv_without_bias(x) + bias. With no norm, the gain is 1.
    Returns None if the bias is not a constant, or if the norm cannot be folded.
    """
    has_bias = len(conv.inputs) > 2 and conv.inputs[2] is not None  # It follows x and the weight.
    bias = array_of(conv.inputs[2]) if has_bias else np.zeros(channels)
    if bias is None:
        return None
    if norm is None:
        return _ChannelAffine(gain=np.ones(channels), bias=bias)
    return _with_norm_folded(bias, norm)


def _negligible_channels(
    codes: Array, scales: Array, input_scale: np.float64, output_scale: np.float64
) -> Array:
    """Returns a mask of the output channels whose weights cannot noticeably change the output.

    `codes` are the Conv's int8 weight, and `scales` has one scale for each output channel. Such a
    channel's largest possible sum is a tiny fraction of `output_scale`, one step of the output.
    """
    codes_by_channel = codes.reshape(len(scales), -1).astype(np.int32)
    code_magnitudes = np.abs(codes_by_channel).sum(1)
    largest_sum = 255 * code_magnitudes * np.abs(scales) * input_scale  # With every input at 255.
    return largest_sum < _NEGLIGIBLE * output_scale


def _suits_integer_conv(weight: OnnxWeight) -> bool:
    """Returns whether a weight has symmetric int8 codes, with one scale or one for each channel."""
    is_symmetric_int8 = weight.codes.dtype == np.int8 and weight.zero_points is None
    # These are DequantizeLinear's attributes: none for one scale, and axis 0 for one per channel.
    return is_symmetric_int8 and weight.attributes in ({}, {"axis": 0})


class _QuantizedConv(NamedTuple):
    """The pattern DequantizeLinear -> Conv -> any batch norm -> QuantizeLinear, in static uint8."""

    conv: ir.Node
    norm: ir.Node | None
    input_scale: np.float64
    output_scale: np.float64


def _quantized_conv_of(marker: ir.Node) -> _QuantizedConv | None:
    """Returns the pattern around the Conv that alone reads this weight, or None if it is absent."""
    conv = sole_reader(marker.outputs[0], "Conv")
    if conv is None:
        return None
    norm = sole_reader(conv.outputs[0], "BatchNormalization")
    last_node = conv if norm is None else norm
    input_scale = _static_uint8_scale(producer_of(conv.inputs[0], "DequantizeLinear"))
    output_scale = _static_uint8_scale(sole_reader(last_node.outputs[0], "QuantizeLinear"))
    if input_scale is None or output_scale is None:
        return None
    return _QuantizedConv(conv, norm, input_scale, output_scale)


def _with_gain_folded(weight: OnnxWeight, gain: Array, pattern: _QuantizedConv) -> OnnxWeight:
    """Returns this Conv's own version of the weight, with each channel's scale times its gain.

    A gain near zero leaves a channel with a scale so tiny that its bias would overflow int32. Such
    a channel's weights hardly count, so it gets zero codes and a larger scale.
    """
    scales = weight.scales * gain
    is_negligible = _negligible_channels(
        weight.codes, scales, pattern.input_scale, pattern.output_scale
    )
    # The bias is stored in steps of scale * input_scale. This makes those a tiny part of an output
    # step, so rounding the bias stays harmless.
    larger_scale = _NEGLIGIBLE * pattern.output_scale / pattern.input_scale
    scales = np.where(is_negligible, larger_scale, scales)
    codes = weight.codes.copy()
    codes[is_negligible] = 0
    name = f"{weight.name}.for_{pattern.conv.name}"
    return OnnxWeight(
        name=name,
        # A layer may be called many times, and its calls share the codes unless some were zeroed.
        codes_name=name if is_negligible.any() else weight.codes_name,
        codes=codes,
        scales=scales.astype(np.float32),
        zero_points=None,
        global_scale=None,
        attributes={"axis": 0},
    )


def _set_int32_bias(
    editor: GraphEditor, conv: ir.Node, name: str, bias: Array, steps: Array
) -> None:
    """Gives a Conv its bias as int32 codes, which a DequantizeLinear multiplies by `steps`."""
    bias_codes = editor.constant(f"{name}.bias", np.round(bias / steps).astype(np.int32))
    bias_scales = editor.constant(f"{name}.bias_scales", steps)
    conv.resize_inputs(3)  # x, the weight and the bias.
    conv.replace_input_with(2, editor.node("DequantizeLinear", bias_codes, bias_scales, axis=0))


def with_integer_bias(
    editor: GraphEditor, marker: ir.Node, weight: OnnxWeight
) -> OnnxWeight | None:
    """Gives the weight's Conv an int32 bias, and returns the weight with any batch norm folded in.

    It does nothing, and returns None, unless the Conv can then run on integers. That takes
    symmetric int8 codes with one scale or one for each channel, an input and an output in uint8
    under constant scales, and a constant bias that fits int32.
    """
    if not _suits_integer_conv(weight):
        return None
    pattern = _quantized_conv_of(marker)
    if pattern is None:
        return None
    affine = _gain_and_bias(pattern.conv, pattern.norm, channels=len(weight.codes))
    if affine is None:
        return None
    folded = _with_gain_folded(weight, affine.gain, pattern)
    bias_steps = folded.scales * np.float32(pattern.input_scale)
    bias_fits_int32 = (np.abs(affine.bias) < _LARGEST_BIAS * np.abs(bias_steps)).all()
    if not bias_fits_int32:
        return None

    # All checks have passed, so the graph is edited: the bias goes in, and the norm goes out.
    _set_int32_bias(editor, pattern.conv, folded.name, affine.bias, bias_steps)
    if pattern.norm is not None:
        nodes.replace(pattern.norm, pattern.conv.outputs[0])
    return folded
