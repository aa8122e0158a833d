"""Writes QuantizeLinear and DequantizeLinear while torch traces, and a marker for each weight."""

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
    stored: StoredWeight
    is_transposed: bool  # Whether the file holds the transpose of the layer's matrix.


def _number_of(dtype: object) -> int:
    """Returns ONNX's number for a dtype."""
    return int(library_type(dtype, "onnx"))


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
        has_own_domain = "::" in operator
        version = 1 if has_own_domain else self.opset
        return torch.onnx.ops.symbolic(
            operator, inputs, dict(attributes), dtype=dtype, shape=shape, version=version
        )

    def weight(self, stored: StoredWeight, tensors: Mapping[str, Tensor], in_first: bool) -> Tensor:
        """Writes a marker, and returns the values that it stands for, as `Exporter.weight` does.

        The file has a matrix as [in, out] if it is read that way or is tied, so that it is stored
        once. For TensorRT, it is always as torch holds it.
        """
        entry = stored.entry
        is_out_first = len(entry.shape) == 2 and entry.in_axis == 1
        caller_wants_transpose = is_out_first and in_first
        is_read_in_first = in_first or stored.tie.is_shared
        file_has_transpose = is_out_first and is_read_in_first and self.target != TENSORRT
        self.weights.append(WeightUse(stored, file_has_transpose))
        shape = entry.held_shape[::-1] if file_has_transpose else entry.held_shape
        # It reads a tensor of the layer, so that it is traced on that one's device.
        anchor = tensors[stored.dtype_name]
        number = len(self.weights) - 1
        values = self._node(f"{MARKERS}::Weight", [anchor], _FLOAT, shape, number=number)
        return values if file_has_transpose == caller_wants_transpose else values.T

    def nearest(self, x: Tensor, element: Format, fixed: FixedScale | None = None) -> Tensor:
        """Writes a QuantizeLinear and a DequantizeLinear, and returns the rounded values."""
        if self.target == ONNX_RUNTIME and fixed is not None and element.kind == "float":
            # Its optimizer deletes a ReLU that comes right before such a QuantizeLinear.
            return self.nearest(x / fixed.scale, element) * fixed.scale
        one = torch.ones((), dtype=torch.float32, device=x.device)
        scale, zero_point = fixed or FixedScale(one)
        zero_point = one * 0 if zero_point is None else zero_point
        if self.target == ONNX_RUNTIME and element.name == "int8":  # Its kernels take uint8.
            element = format_of("uint8")
            zero_point = zero_point + 128
        code_type = _number_of(element.name)
        if element.bits == 8:
            scaling = [scale, zero_point.to(library_type(element.name, "torch"))]
            codes = self._node("QuantizeLinear", [x, *scaling], code_type, x.shape)
        elif fixed is not None and fixed.zero_point is not None:
            raise ArgumentError(f"An input in {element.name} cannot have a zero point in ONNX.")
        else:
            scaling = [scale]
            codes = self._node(
                "QuantizeLinear", [x, scale], code_type, x.shape, output_dtype=code_type
            )
        return self._node("DequantizeLinear", [codes, *scaling], _FLOAT, x.shape)

    def in_own_nodes(
        self, x: Tensor, scheme: Scheme, axis: Axis, fixed: FixedScale | None
    ) -> Tensor | None:
        """Returns x rounded in TensorRT's own nodes: to NVFP4 if `fixed` is given, else to MXFP8.

        Returns None for other targets, and for a scale for each row.
        """
        has_row_scales = scheme.block == (-1,)
        if self.target != TENSORRT or has_row_scales:
            return None
        (block,) = scheme.block
        block_attributes = {"axis": -1, "block_size": block}
        block_count = -(-x.shape[-1] // block)  # Rounded up.
        scales_shape = (*x.shape[:-1], block_count)
        shapes = x.shape, scales_shape
        code_type = _number_of(scheme.element)
        e4m3_type = _number_of("e4m3")
        if fixed is None:
            codes, scales = torch.onnx.ops.symbolic_multi_out(
                "trt::TRT_MXFP8DynamicQuantize",
                [x],
                {**block_attributes, "output_dtype": code_type},
                dtypes=[code_type, torch.uint8],
                shapes=shapes,
                version=1,
            )
            dequantize = "trt::TRT_MXFP8DequantizeLinear"
            return self._node(
                dequantize,
                [codes, scales],
                _FLOAT,
                x.shape,
                **block_attributes,
                output_dtype=_FLOAT,
            )
        codes, scales = torch.onnx.ops.symbolic_multi_out(
            "trt::TRT_FP4DynamicQuantize",
            [x, fixed.scale],
            {**block_attributes, "scale_type": e4m3_type},
            dtypes=[code_type, e4m3_type],
            shapes=shapes,
            version=1,
        )
        scales = self._node("DequantizeLinear", [scales, fixed.scale], _FLOAT, scales_shape)
        return self._node("DequantizeLinear", [codes, scales], _FLOAT, x.shape, **block_attributes)
