"""Declares an output of a user's graph, plain or quantized, and makes a QuantizedTensor of it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dtype_bridge._compat.cudnn import infer_dims
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.registry import library_type, named
from dtype_bridge.graphs.custom.record import QuantizedOutput, open_record_of
from dtype_bridge.graphs.ops.epilogue import as_scale
from dtype_bridge.graphs.routes.cudnn import library
from dtype_bridge.graphs.routes.cudnn.description import dense_strides
from dtype_bridge.tensors.layout import can_swizzle
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled
from dtype_bridge.tensors.schemes import PRESETS, Scheme, as_scheme, can_be_static
from dtype_bridge.tensors.spec import QuantizedSpec
from dtype_bridge.tensors.storage import format_of
from dtype_bridge.tensors.swizzle import padded_grid


def scales_name(output: str) -> str:
    return f"{output}.scale"


def inverse_scale_name(output: str) -> str:
    return f"1/{output}.scale"


def _scheme_of(kind: object, scale: object) -> Scheme | None:
    """Returns None for a plain dtype."""
    is_preset = isinstance(kind, str) and (named(kind) is None or kind.strip().lower() in PRESETS)
    if not (isinstance(kind, Scheme) or is_preset or scale is not None):
        return None
    scheme = as_scheme(kind)
    if scheme.zero_point or (scheme.block and not can_swizzle(scheme)):
        raise ArgumentError(
            f"cuDNN writes one scale that is given, or 8-bit scales of blocks, "
            f"and {scheme} has others. "
            "Declare a plain output, and quantize it."
        )
    if can_be_static(scheme) and scale is None:
        raise ArgumentError(
            f"A graph cannot find the scale of a whole tensor before it writes it, "
            f"so {scheme} needs scale=. "
            "For codes with no scale, pass a torch dtype."
        )
    if scale is not None and not can_be_static(scheme):
        raise ArgumentError(f"{scheme} has no scale for the whole tensor, so it takes no scale=.")
    return scheme


def _checked_scale(scale: object) -> Tensor | float | None:
    tensor = as_scale(scale, None)
    if tensor is not None and (tensor.dtype != torch.float32 or tensor.numel() != 1):
        raise ArgumentError(
            f"scale is one float32, not {tensor.dtype} of shape {tuple(tensor.shape)}."
        )
    return tensor if tensor is None or tensor is scale else float(tensor)


def _block_axis(graph: Any, shape: list[int]) -> int:
    """Blocks run along the last axis, or the channels of an image or of a norm's [N, C, 1, 1]."""
    has_images = any(node.node_type.name.startswith("CONV") for node in graph.nodes)
    return 1 if len(shape) > 3 and (has_images or math.prod(shape[2:]) == 1) else len(shape) - 1


def _declare(tensor: Any, name: str, dtype: object, shape: list[int], last_axis: int) -> None:
    order = [*[axis for axis in range(len(shape)) if axis != last_axis], last_axis]
    tensor.set_dim(shape).set_stride(list(dense_strides(shape, order)))
    tensor.set_output(True).set_name(name).set_data_type(library_type(dtype))


def _add_blocks(graph: Any, y: Any, name: str, spec: QuantizedSpec) -> None:
    (block,), shape, axis = spec.scheme.block, list(spec.shape), spec.axis
    assert isinstance(axis, int)
    codes, scales = graph.block_scale_quantize(y, block_size=block, axis=axis)
    grid = [size // block if other == axis else size for other, size in enumerate(shape)]
    if spec.swizzled:
        grid[-2:] = padded_grid(*grid[-2:])
        scales.set_reordering_type(library.frontend().tensor_reordering.F8_128x4)
    _declare(codes, name, spec.scheme.element, shape, axis)
    _declare(scales, scales_name(name), spec.scheme.scale, grid, axis)


def cudnn_output(
    graph: Any, y: Any, name: str, dtype: object, scale: Tensor | float | None = None
) -> None:
    """Makes `y` an output in a dtype, or in a scheme, in which case a call gives a QuantizedTensor.

    `scale` is the scale of the whole tensor, where the scheme has one. A tensor is read at each
    call, and a meta tensor says that each call gives it, as `<name>_scale`.
    """
    record = open_record_of(graph)
    taken_names = graph.tensors.keys() - {getattr(y, "name", "")}
    if not isinstance(name, str) or not name or name in taken_names:
        raise ArgumentError(f"An output needs a name of its own, and {name!r} is none.")
    is_result = any(y is made for node in graph.nodes for made in node.outputs.values())
    if not (is_result and y.is_virtual):
        raise ArgumentError(
            f"{name} has to be the result of one of this graph's nodes, and no output yet."
        )
    scheme = _scheme_of(dtype, scale)
    if scheme is None:
        y.set_data_type(library_type(dtype)).set_output(True).set_name(name)
        return
    tensor_scale, shape = _checked_scale(scale), infer_dims(graph, y)
    library_type(scheme.element), library_type(scheme.scale)  # Raises before anything is added.
    if not shape:
        raise ArgumentError(f"cuDNN cannot infer the dims of {name}. Call set_dim first.")
    axis = _block_axis(graph, shape)
    multiple = scheme.block[0] if scheme.block else 8 // min(format_of(scheme.element).bits, 8)
    if shape[axis] % multiple:
        raise ArgumentError(
            f"{scheme} takes whole runs of {multiple}, and axis {axis} of {shape} has none."
        )
    # cuDNN writes swizzled scales at rank 3, and plain ones at any other.
    swizzled = bool(scheme.block) and len(shape) == 3
    spec = QuantizedSpec(scheme, torch.Size(shape), axis, torch.bfloat16, swizzled)

    if tensor_scale is not None:
        ones = [1] * len(shape)
        y = graph.mul(
            y, graph.tensor(ones, ones, library_type("float32"), name=inverse_scale_name(name))
        )
    if scheme.block:
        _add_blocks(graph, y, name, spec)
    else:
        _declare(y, name, scheme.element, shape, axis)
    record.quantized_outputs[name] = QuantizedOutput(spec, tensor_scale)


def buffers_of(name: str, output: QuantizedOutput, q: object) -> dict[str, Any]:
    """Returns the parts of a QuantizedTensor given as `out`, by their names in the graph."""
    spec = output.spec
    is_alike = isinstance(q, QuantizedTensor) and q._spec._replace(dtype=spec.dtype) == spec
    if not is_alike:
        raise ArgumentError(
            f"out[{name!r}] has to be a QuantizedTensor like the one that a call gives."
        )
    assert isinstance(q, QuantizedTensor)
    return {name: q, scales_name(name): q.scale} if spec.scheme.block else {name: q}


def assembled_output(
    name: str, output: QuantizedOutput, buffers: Mapping[str, Tensor], scale: Tensor | None
) -> QuantizedTensor:
    spec, own_scale = output.spec, None if scale is None else scale.reshape(()).clone()
    if not spec.scheme.block:
        assert own_scale is not None
        return assembled(spec, buffers[name], own_scale)
    scales = buffers[scales_name(name)]
    return assembled(spec, buffers[name], scales.flatten(1) if spec.swizzled else scales, own_scale)
