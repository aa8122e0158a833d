"""A quantized weight as initializers and DequantizeLinear nodes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from dtype_bridge.dtypes.registry import library_type
from dtype_bridge.integrations.onnx.nodes import GraphEditor
from dtype_bridge.tensors.casts import unpack
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import as_bytes, format_of
from dtype_bridge.tensors.views import shapes

Array = np.ndarray[Any, Any]
_E8M0 = np.dtype(library_type("e8m0", "numpy"))


@dataclass(frozen=True)
class OnnxWeight:
    """Arrays of ml_dtypes' types, laid out as DequantizeLinear reads them."""

    name: str  # The initializers of the scales and zero points are named after it.
    codes_name: str  # Weights that differ only in their scales have the same, and share the codes.
    codes: Array
    scales: Array
    zero_points: Array | None
    global_scale: Array | None
    attributes: dict[str, int]  # DequantizeLinear's.


def _array(tensor: Tensor, dtype: object) -> Array:
    """Returns the tensor's bytes as a NumPy array of this dtype."""
    return as_bytes(tensor.detach()).cpu().numpy().view(library_type(dtype, "numpy"))


def _codes(q: QuantizedTensor) -> Tensor:
    """Returns the codes in the weight's shape, one to a byte. Those of 4 bits are unpacked."""
    bits = format_of(q.scheme.element).bits
    packed_axis = axes_of(q.axis)[-1]
    if bits == 8:
        return q.data
    # `unpack` works along the last axis. A row of odd length has a code of padding, which is cut.
    packed_rows = as_bytes(q.data).movedim(packed_axis, -1).contiguous()
    padded_rows = unpack(packed_rows, bits)
    rows = padded_rows[..., : q.shape[packed_axis]]
    return rows.movedim(-1, packed_axis)


def _dequantize_attributes(q: QuantizedTensor) -> dict[str, int]:
    """Returns the attributes that tell DequantizeLinear how the weight is scaled.

    They are {} for one scale, {"axis": 0} for one scale for each row, and for example
    {"axis": 1, "block_size": 32} for blocks.
    """
    if not q.scheme.block:
        return {}
    # How many values share a scale along each axis, where -1 is all: [1, -1] for a scale per row.
    extents = shapes.block_extents_of(q)
    whole_axes = [axis for axis, extent in enumerate(extents) if extent == -1]
    # A scale covers every axis but one whole, and each index of that one has its own.
    has_scales_along_one_axis = len(whole_axes) == q.ndim - 1 and 1 in extents
    if has_scales_along_one_axis:
        return {"axis": extents.index(1)}
    block_axis = axes_of(q.axis)[-1]
    block_size = q.shape[block_axis] if extents[block_axis] == -1 else extents[block_axis]
    return {"axis": block_axis, "block_size": block_size}


def _laid_out(grid: Array, q: QuantizedTensor, attributes: dict[str, int]) -> Array:
    """Returns q's scales or zero points as a scalar, a vector, or blocks along a single axis.

    `attributes` are DequantizeLinear's, and say which. ONNX has no blocks that span two axes. So
    those of 128 x 128 become 1 x 128, by repeating each row of the grid 128 times.
    """
    if not attributes:
        return grid.reshape(())
    if "block_size" not in attributes:
        return grid.reshape(-1)
    for axis, extent in enumerate(shapes.block_extents_of(q)):
        if axis != attributes["axis"] and extent != 1:
            size = q.shape[axis]
            values_per_scale = size if extent == -1 else extent  # -1 is the whole axis.
            block_of_value = np.arange(size) // values_per_scale
            grid = grid.take(block_of_value, axis)
    return grid


def onnx_weight(name: str, q: QuantizedTensor) -> OnnxWeight:
    """Lays a weight out for DequantizeLinear: one scale, one along an axis, or blocks along one."""
    q = shapes.with_plain_scales(q)  # Its scales are then not swizzled.
    attributes = _dequantize_attributes(q)
    zero_points = None
    if q.zero_point is not None:
        zero_points = _laid_out(_array(q.zero_point, q.scheme.element), q, attributes)
    return OnnxWeight(
        name=name,
        codes_name=name,
        codes=_array(_codes(q), q.scheme.element),
        scales=_laid_out(_array(q.scale, q.scheme.scale), q, attributes),
        zero_points=zero_points,
        global_scale=None if q.global_scale is None else _array(q.global_scale, torch.float32),
        attributes=attributes,
    )


def unsigned(weight: OnnxWeight) -> OnnxWeight:
    """Returns a weight of int8 codes as uint8 around 128, and any other as it is.

    Without VNNI, ONNX Runtime's sums of uint8 by int8 saturate, and those of uint8 by uint8 do not.
    Flipping the top bit adds the 128.
    """
    if weight.codes.dtype != np.int8:
        return weight
    zero_points = weight.zero_points
    if zero_points is None:
        zero_points = np.zeros(weight.scales.shape, np.int8)
    return replace(
        weight,
        name=f"{weight.name}.unsigned",
        codes_name=f"{weight.codes_name}.unsigned",
        codes=weight.codes.view(np.uint8) ^ 128,
        zero_points=zero_points.view(np.uint8) ^ np.uint8(128),
    )


def _add_scales(editor: GraphEditor, weight: OnnxWeight) -> ir.Value:
    """Adds the weight's scales, and returns them in a type that DequantizeLinear takes.

    Scales in float32 or E8M0 are read as they are. Others, such as NVFP4's E4M3, first go through
    a DequantizeLinear of their own, by the global scale.
    """
    scales = editor.constant(f"{weight.name}.scales", weight.scales)
    if weight.scales.dtype in (np.float32, _E8M0):
        return scales
    global_scale = weight.global_scale
    if global_scale is None:
        global_scale = np.ones((), np.float32)
    scale_of_scales = editor.constant(f"{weight.name}.global_scale", global_scale)
    return editor.node("DequantizeLinear", scales, scale_of_scales)


def add_dequantized(editor: GraphEditor, weight: OnnxWeight, for_tensorrt: bool) -> ir.Value:
    """Adds the weight's initializers and DequantizeLinear nodes, and returns its values."""
    attributes = weight.attributes
    codes = editor.constant(f"{weight.codes_name}.codes", weight.codes)
    if weight.scales.dtype == _E8M0:
        # By default the result would have the type of the scales.
        attributes = attributes | {"output_dtype": int(ir.DataType.FLOAT)}
        if for_tensorrt:  # It has its own node for E8M0 scales, which takes them as bytes.
            scale_bits = editor.constant(f"{weight.name}.scales", weight.scales.view(np.uint8))
            return editor.node("trt::TRT_MXFP8DequantizeLinear", codes, scale_bits, **attributes)
    inputs = [codes, _add_scales(editor, weight)]
    if weight.zero_points is not None:
        inputs.append(editor.constant(f"{weight.name}.zero_points", weight.zero_points))
    return editor.node("DequantizeLinear", *inputs, **attributes)
