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
    return int(library_type(dtype, "onnx"))


class QdqExporter(Exporter):
    def __init__(self, target: str, opset: int) -> None:
        self.target, self.opset = target, opset
        self.weights: list[WeightUse] = []  # By the number that each marker holds.

    def _node(
        self, operator: str, inputs: list[Tensor], dtype: int, shape: Any, **attributes: int
    ) -> Tensor:
        version = 1 if "::" in operator else self.opset
        return torch.onnx.ops.symbolic(
            operator, inputs, dict(attributes), dtype=dtype, shape=shape, version=version
        )

    def weight(self, stored: StoredWeight, tensors: Mapping[str, Tensor], in_first: bool) -> Tensor:
        """Writes a marker that stands for the weight's values.

        TensorRT reads a matrix as torch holds it, and the others read it as [in, out].
        """
        entry = stored.entry
        is_out_first = len(entry.shape) == 2 and entry.in_axis == 1
        wants_transpose = is_out_first and in_first
        is_transposed = is_out_first and (in_first or stored.tie.is_shared)
        is_transposed = is_transposed and self.target != TENSORRT
        self.weights.append(WeightUse(stored, is_transposed))
        shape = entry.held_shape[::-1] if is_transposed else entry.held_shape
        # It reads a tensor of the layer, so that it is traced on that one's device.
        anchor, number = tensors[stored.dtype_name], len(self.weights) - 1
        values = self._node(f"{MARKERS}::Weight", [anchor], _FLOAT, shape, number=number)
        return values if is_transposed == wants_transpose else values.T

    def nearest(self, x: Tensor, element: Format, fixed: FixedScale | None = None) -> Tensor:
        """Writes a QuantizeLinear and a DequantizeLinear, and returns the rounded values."""
        if self.target == ONNX_RUNTIME and fixed is not None and element.kind == "float":
            # Its optimizer deletes a ReLU that comes right before such a QuantizeLinear.
            return self.nearest(x / fixed.scale, element) * fixed.scale
        one = torch.ones((), dtype=torch.float32, device=x.device)
        scale, zero_point = fixed or FixedScale(one)
        zero_point = one * 0 if zero_point is None else zero_point
        if self.target == ONNX_RUNTIME and element.name == "int8":  # Its kernels take uint8.
            element, zero_point = format_of("uint8"), zero_point + 128
        number = _number_of(element.name)
        if element.bits == 8:
            inputs = [scale, zero_point.to(library_type(element.name, "torch"))]
            codes = self._node("QuantizeLinear", [x, *inputs], number, x.shape)
        elif fixed is not None and fixed.zero_point is not None:
            raise ArgumentError(f"An input in {element.name} cannot have a zero point in ONNX.")
        else:
            inputs = [scale]
            codes = self._node("QuantizeLinear", [x, scale], number, x.shape, output_dtype=number)
        return self._node("DequantizeLinear", [codes, *inputs], _FLOAT, x.shape)

    def in_own_nodes(
        self, x: Tensor, scheme: Scheme, axis: Axis, fixed: FixedScale | None
    ) -> Tensor | None:
        """Rounds x to MXFP8 or NVFP4 in TensorRT's own nodes. For other targets, returns None."""
        if self.target != TENSORRT or scheme.block == (-1,):
            return None
        (block,) = scheme.block
        blocks = {"axis": -1, "block_size": block}
        shapes = x.shape, (*x.shape[:-1], -(-x.shape[-1] // block))
        element, e4m3 = _number_of(scheme.element), _number_of("e4m3")
        if fixed is None:
            codes, scales = torch.onnx.ops.symbolic_multi_out(
                "trt::TRT_MXFP8DynamicQuantize",
                [x],
                {**blocks, "output_dtype": element},
                dtypes=[element, torch.uint8],
                shapes=shapes,
                version=1,
            )
            dequantize = "trt::TRT_MXFP8DequantizeLinear"
            return self._node(
                dequantize, [codes, scales], _FLOAT, x.shape, **blocks, output_dtype=_FLOAT
            )
        codes, scales = torch.onnx.ops.symbolic_multi_out(
            "trt::TRT_FP4DynamicQuantize",
            [x, fixed.scale],
            {**blocks, "scale_type": e4m3},
            dtypes=[element, e4m3],
            shapes=shapes,
            version=1,
        )
        scales = self._node("DequantizeLinear", [scales, fixed.scale], _FLOAT, shapes[1])
        return self._node("DequantizeLinear", [codes, scales], _FLOAT, x.shape, **blocks)
