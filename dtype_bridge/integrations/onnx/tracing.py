"""Writes QuantizeLinear and DequantizeLinear while torch traces, and a marker for each weight.

A marker is a placeholder node, which gets the weight's codes once tracing is over. The target is
the runtime that the file is for. A `fixed` scale is one scale for the whole tensor.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.dtypes.registry import library_type
from dtype_bridge.integrations.onnx.targets import ONNX_RUNTIME, TENSORRT
from dtype_bridge.models.layers.storage import StoredWeight
from dtype_bridge.models.onnx.exporter import Exporter, FixedScale
from dtype_bridge.tensors.layout import Axis
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import format_of

MARKERS = "dtype_bridge"  # The domain of nodes that are replaced after tracing.
_FLOAT = 1  # ONNX's number for float32.


class WeightUse(NamedTuple):
    """The weight that one marker stands for."""

    stored: StoredWeight
    is_transposed: bool  # Whether the file holds the transpose of the layer's matrix.


def _onnx_type(dtype: object) -> int:
    """Returns ONNX's number for a dtype."""
    return int(library_type(dtype, "onnx"))


def _scales_shape(x: Tensor, block_size: int) -> tuple[int, ...]:
    """Returns the shape of one scale for each block along the last axis of x."""
    block_count = -(-x.shape[-1] // block_size)  # Rounded up.
    return (*x.shape[:-1], block_count)


class QdqExporter(Exporter):
    """Writes typed codes for a target, and lists the weights that its markers stand for."""

    def __init__(self, target: str, opset: int) -> None:
        self.target = target
        self.opset = opset
        self.weights: list[WeightUse] = []  # By the number that each marker holds.

    def _node(
        self, operator: str, inputs: list[Tensor], dtype: int, shape: Any, **attributes: int
    ) -> Tensor:
        """Writes one ONNX node, and returns its result. `dtype` is ONNX's number for its type."""
        has_own_domain = "::" in operator  # As in "trt::...". Such domains are at version 1.
        version = 1 if has_own_domain else self.opset
        return torch.onnx.ops.symbolic(
            operator, inputs, dict(attributes), dtype=dtype, shape=shape, version=version
        )

    def _stores_in_first(self, stored: StoredWeight, in_first: bool) -> bool:
        """Returns whether the file holds an [out, in] matrix as [in, out].

        It does if the caller asks for that with `in_first`, and also if the weight is tied, so that
        all its users read one copy. For TensorRT, a matrix always stays as torch holds it.
        """
        if self.target == TENSORRT:
            return False
        return in_first or stored.tie.is_shared

    def weight(self, stored: StoredWeight, tensors: Mapping[str, Tensor], in_first: bool) -> Tensor:
        """Returns the float32 weight as the output of a placeholder node, a marker.

        `stored` is the layer's record of the weight, and `tensors` are the layer's own, by name.
        With `in_first`, a matrix is returned as [in, out].

        `markers.add_weights` later replaces the marker with the codes and a DequantizeLinear.
        """
        entry = stored.entry
        # torch's Linear holds [out, in]. `held_shape` is the shape in which it was quantized.
        is_out_first = len(entry.shape) == 2 and entry.in_axis == 1
        caller_wants_transpose = is_out_first and in_first
        file_has_transpose = is_out_first and self._stores_in_first(stored, in_first)
        self.weights.append(WeightUse(stored, file_has_transpose))
        shape = entry.held_shape[::-1] if file_has_transpose else entry.held_shape
        # The marker's input is an empty Parameter of the layer, which only gives it a device.
        device_anchor = tensors[stored.dtype_name]
        number = len(self.weights) - 1
        values = self._node(f"{MARKERS}::Weight", [device_anchor], _FLOAT, shape, number=number)
        # Where the file's order is not the caller's, a Transpose node follows the marker.
        return values if file_has_transpose == caller_wants_transpose else values.T

    def nearest(self, x: Tensor, element: Format, fixed: FixedScale | None = None) -> Tensor:
        """Writes a QuantizeLinear and a DequantizeLinear, and returns x rounded to `element`.

        `fixed` has one scale for the whole tensor, and any zero point. Without it, the scale is 1
        and the zero point 0. For ONNX Runtime, int8 is written as uint8 around 128. Raises for a
        zero point with an element of other than 8 bits.
        """
        if self.target == ONNX_RUNTIME and fixed is not None and element.kind == "float":
            # ONNX Runtime's optimizer wrongly deletes a ReLU right before a QuantizeLinear to a
            # float type. Dividing by the scale in a node of its own keeps the two apart.
            return self.nearest(x / fixed.scale, element) * fixed.scale
        one = torch.ones((), dtype=torch.float32, device=x.device)
        scale = one if fixed is None else fixed.scale
        given_zero_point = None if fixed is None else fixed.zero_point
        zero_point = one * 0 if given_zero_point is None else given_zero_point
        if element.bits == 8:
            return self._nearest_in_8_bits(x, element, scale, zero_point)
        # Other widths are written with no zero point, so `output_dtype` names their type.
        code_type = _onnx_type(element.name)
        if given_zero_point is not None:
            raise ArgumentError(f"An input in {element.name} cannot have a zero point in ONNX.")
        codes = self._node("QuantizeLinear", [x, scale], code_type, x.shape, output_dtype=code_type)
        return self._node("DequantizeLinear", [codes, scale], _FLOAT, x.shape)

    def _nearest_in_8_bits(
        self, x: Tensor, element: Format, scale: Tensor, zero_point: Tensor
    ) -> Tensor:
        """Rounds `x` to an 8-bit format, by a QuantizeLinear and a DequantizeLinear node.

        The zero point is cast to that format, because ONNX takes the codes' type from it.
        """
        if self.target == ONNX_RUNTIME and element.name == "int8":  # Its kernels take uint8.
            element = format_of("uint8")
            zero_point = zero_point + 128
        code_type = _onnx_type(element.name)
        typed_zero_point = zero_point.to(library_type(element.name, "torch"))
        codes = self._node("QuantizeLinear", [x, scale, typed_zero_point], code_type, x.shape)
        return self._node("DequantizeLinear", [codes, scale, typed_zero_point], _FLOAT, x.shape)

    def in_own_nodes(
        self, x: Tensor, scheme: Scheme, axis: Axis, fixed: FixedScale | None
    ) -> Tensor | None:
        """Returns x quantized in blocks and dequantized again by TensorRT's custom operators.

        Of the block schemes, TensorRT takes only NVFP4 and MXFP8 for inputs. `fixed` has NVFP4's
        global scale, and is None for MXFP8. Returns None for other targets, and for a scale for
        each row: the caller then writes standard operators.
        """
        has_row_scales = scheme.block == (-1,)
        if self.target != TENSORRT or has_row_scales:
            return None
        if fixed is None:
            return self._tensorrt_mxfp8(x, scheme)
        return self._tensorrt_nvfp4(x, scheme, global_scale=fixed.scale)

    def _tensorrt_mxfp8(self, x: Tensor, scheme: Scheme) -> Tensor:
        """Writes TensorRT's nodes that quantize x to MXFP8 and back, and returns their result."""
        (block_size,) = scheme.block
        block_attributes = {"axis": -1, "block_size": block_size}
        code_type = _onnx_type(scheme.element)
        codes, scales = torch.onnx.ops.symbolic_multi_out(
            "trt::TRT_MXFP8DynamicQuantize",
            [x],
            {**block_attributes, "output_dtype": code_type},
            dtypes=[code_type, torch.uint8],
            shapes=(x.shape, _scales_shape(x, block_size)),
            version=1,
        )
        dequantize = "trt::TRT_MXFP8DequantizeLinear"
        return self._node(
            dequantize, [codes, scales], _FLOAT, x.shape, **block_attributes, output_dtype=_FLOAT
        )

    def _tensorrt_nvfp4(self, x: Tensor, scheme: Scheme, global_scale: Tensor) -> Tensor:
        """Writes the nodes that quantize x to NVFP4 and back, and returns their result.

        The E4M3 block scales are dequantized by the global scale, and then the codes by those.
        """
        (block_size,) = scheme.block
        block_attributes = {"axis": -1, "block_size": block_size}
        scales_shape = _scales_shape(x, block_size)
        e4m3_type = _onnx_type("e4m3")
        codes, scale_codes = torch.onnx.ops.symbolic_multi_out(
            "trt::TRT_FP4DynamicQuantize",
            [x, global_scale],
            {**block_attributes, "scale_type": e4m3_type},
            dtypes=[_onnx_type(scheme.element), e4m3_type],
            shapes=(x.shape, scales_shape),
            version=1,
        )
        scales = self._node("DequantizeLinear", [scale_codes, global_scale], _FLOAT, scales_shape)
        return self._node("DequantizeLinear", [codes, scales], _FLOAT, x.shape, **block_attributes)
