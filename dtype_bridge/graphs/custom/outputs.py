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
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.graphs.routes.cudnn import library
from dtype_bridge.graphs.routes.cudnn.description import dense_strides
from dtype_bridge.tensors.layout import can_swizzle
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled
from dtype_bridge.tensors.schemes import PRESETS, Scheme, as_scheme, can_be_static
from dtype_bridge.tensors.spec import QuantizedSpec
from dtype_bridge.tensors.storage import format_of
from dtype_bridge.tensors.swizzle import padded_grid


def scales_name(output: str) -> str:
    """Returns the name of the graph's output that holds this output's block scales."""
    return f"{output}.scale"


def inverse_scale_name(output: str) -> str:
    """Returns the name of the graph's input that holds 1 / this output's per-tensor scale."""
    return f"1/{output}.scale"


def _names_a_scheme(dtype: object) -> bool:
    """Returns whether an output's `dtype` argument is meant as a scheme, as "fp8" is.

    A string that names no dtype counts as one, so that the parser of schemes accepts or refuses it.
    """
    if isinstance(dtype, str):
        return dtype.strip().lower() in PRESETS or named(dtype) is None
    return isinstance(dtype, Scheme)


def _scheme_of(dtype: object, scale: object) -> Scheme | None:
    """Returns the scheme that an output's `dtype` and `scale` ask for, or None if it is plain.

    Raises for a scheme that cuDNN cannot write, and for a scale that is missing or has no use.
    """
    if scale is None and not _names_a_scheme(dtype):
        return None
    scheme = as_scheme(dtype)
    # `can_swizzle` holds for 8-bit scales of fixed-size blocks along one axis, as in MXFP8.
    if scheme.zero_point or (scheme.block and not can_swizzle(scheme)):
        raise ArgumentError(
            f"cuDNN writes one scale that is given, or 8-bit scales of blocks, and {scheme} has "
            "others. Declare a plain output, and quantize it."
        )
    has_tensor_scale = can_be_static(scheme)  # FP8's one scale, or NVFP4's global scale.
    if has_tensor_scale and scale is None:
        raise ArgumentError(
            "A graph cannot find the scale of a whole tensor before it writes it, "
            f"so {scheme} needs scale=. For codes with no scale, pass a torch dtype."
        )
    if scale is not None and not has_tensor_scale:
        raise ArgumentError(f"{scheme} has no scale for the whole tensor, so it takes no scale=.")
    return scheme


def _checked_scale(scale: object) -> Tensor | float | None:
    """Returns a user's tensor as it is, since it is read at each call, and a number as a float.

    None stays None. Raises unless it is a positive, finite number or a tensor of one float32.
    """
    # This checks a number and makes it a tensor. `x` would only choose that tensor's device.
    tensor = as_scale(scale, x=None)
    if tensor is None:
        return None
    if tensor.dtype != torch.float32 or tensor.numel() != 1:
        raise ArgumentError(
            f"scale is one float32, not {tensor.dtype} of shape {tuple(tensor.shape)}."
        )
    return tensor if isinstance(scale, Tensor) else float(tensor)


def _block_axis(graph: Any, shape: list[int]) -> int:
    """Returns the axis along which an output of this shape is quantized.

    That is the channels, axis 1, for a convolution's [N, C, H, W] or a norm's [N, C, 1, 1]. For
    any other shape it is the last axis.
    """
    has_convolution = any(node.node_type.name.startswith("CONV") for node in graph.nodes)
    has_channels = len(shape) > 3 and (has_convolution or math.prod(shape[2:]) == 1)
    return 1 if has_channels else len(shape) - 1


def _quantized_spec(graph: Any, y: Any, name: str, scheme: Scheme) -> QuantizedSpec:
    """Returns the spec of the QuantizedTensor that `y` will become. It adds no node to the graph.

    Raises if cuDNN lacks the scheme's types, or if `y` has unknown dims or an incomplete block.

    `y` is cuDNN's tensor, and `name` is for the messages.
    """
    shape = infer_dims(graph, y)
    for data_type in scheme.element, scheme.scale:
        library_type(data_type)  # It raises for a type that cuDNN lacks.
    if not shape:
        raise ArgumentError(f"cuDNN cannot infer the dims of {name}. Call set_dim first.")
    axis = _block_axis(graph, shape)
    codes_per_byte = 8 // format_of(scheme.element).bits
    # The quantized axis has to hold whole blocks, or with no blocks, whole bytes of codes.
    run_length = scheme.block[0] if scheme.block else codes_per_byte
    if shape[axis] % run_length:
        raise ArgumentError(
            f"{scheme} takes whole runs of {run_length}, and axis {axis} of {shape} has none."
        )
    # cuDNN writes swizzled scales at rank 3, and plain ones at any other.
    swizzled = bool(scheme.block) and len(shape) == 3
    return QuantizedSpec(scheme, torch.Size(shape), axis, dtype=torch.bfloat16, swizzled=swizzled)


def _declare_dense_output(
    tensor: Any, name: str, dtype: object, shape: list[int], innermost_axis: int
) -> None:
    """Makes a tensor a dense output, in which `innermost_axis` has unit stride."""
    other_axes = [axis for axis in range(len(shape)) if axis != innermost_axis]
    strides = dense_strides(shape, [*other_axes, innermost_axis])
    tensor.set_dim(shape).set_stride(list(strides))
    tensor.set_output(True).set_name(name).set_data_type(library_type(dtype))


def _add_block_quantization(graph: Any, y: Any, name: str, spec: QuantizedSpec) -> None:
    """Adds the node that quantizes `y` by blocks, and makes outputs of its codes and scales."""
    (block_size,) = spec.scheme.block
    axis = spec.axis
    assert isinstance(axis, int)
    codes, scales = graph.block_scale_quantize(y, block_size=block_size, axis=axis)
    scales_shape = list(spec.shape)
    scales_shape[axis] //= block_size
    if spec.swizzled:  # The scales are padded to whole tiles of 128 rows by 4 columns.
        rows, columns = scales_shape[-2:]
        scales_shape[-2:] = padded_grid(rows, columns)
        scales.set_reordering_type(library.frontend().tensor_reordering.F8_128x4)
    _declare_dense_output(codes, name, spec.scheme.element, list(spec.shape), axis)
    _declare_dense_output(scales, scales_name(name), spec.scheme.scale, scales_shape, axis)


def _is_result_of(graph: Any, y: object) -> bool:
    """Returns whether one of the graph's nodes computes this very tensor."""
    results = []
    for node in graph.nodes:
        results += node.outputs.values()
    return any(y is result for result in results)


def _check_new_output(graph: Any, y: Any, name: object) -> None:
    """Refuses a name that is taken, and a tensor that is not one of the graph's virtual results."""
    own_name = getattr(y, "name", "")  # y may keep the name that it has.
    taken_names = graph.tensors.keys() - {own_name}
    if not isinstance(name, str) or not name or name in taken_names:
        raise ArgumentError(f"An output needs a name of its own, and {name!r} is none.")
    if not (_is_result_of(graph, y) and y.is_virtual):
        raise ArgumentError(
            f"{name} has to be the result of one of this graph's nodes, and no output yet."
        )


def cudnn_output(
    graph: Any, y: Any, name: str, dtype: object, scale: Tensor | float | None = None
) -> None:
    """Makes `y` an output in a dtype, or in a scheme, in which case a call gives a QuantizedTensor.

    `scale` is the scale of the whole tensor, where the scheme has one. A tensor is read at each
    call, and a meta tensor says that each call gives it, as `<name>_scale`.
    """
    record = open_record_of(graph)
    _check_new_output(graph, y, name)
    scheme = _scheme_of(dtype, scale)
    if scheme is None:
        y.set_data_type(library_type(dtype)).set_output(True).set_name(name)
        return
    tensor_scale = _checked_scale(scale)
    spec = _quantized_spec(graph, y, name, scheme)

    if tensor_scale is not None:
        # y is multiplied by a new input, 1 / scale, which each call supplies. That is one number,
        # so its dims and its strides are all 1.
        ones = [1] * len(spec.shape)
        inverse = graph.tensor(ones, ones, library_type("float32"), name=inverse_scale_name(name))
        y = graph.mul(y, inverse)
    if scheme.block:
        _add_block_quantization(graph, y, name, spec)
    else:
        assert isinstance(spec.axis, int)
        # cuDNN rounds y to the element type as it writes it.
        _declare_dense_output(y, name, scheme.element, list(spec.shape), spec.axis)
    # A call reads this to wrap the written buffers as a QuantizedTensor.
    record.quantized_outputs[name] = QuantizedOutput(spec, tensor_scale)


def buffers_of(name: str, output: QuantizedOutput, q: object) -> dict[str, Operand]:
    """Returns the parts of a QuantizedTensor given as `out`, by their names in the graph.

    `q` itself stands for its codes. Raises unless it has the output's scheme and layout.
    """
    spec = output.spec
    # The dtype that it dequantizes to is the one thing that may differ.
    if not isinstance(q, QuantizedTensor) or q._spec._replace(dtype=spec.dtype) != spec:
        raise ArgumentError(
            f"out[{name!r}] has to be a QuantizedTensor like the one that a call gives."
        )
    if not spec.scheme.block:
        return {name: q}
    return {name: q, scales_name(name): q.scale}


def assembled_output(
    name: str, output: QuantizedOutput, buffers: Mapping[str, Tensor], scale: Tensor | None
) -> QuantizedTensor:
    """Returns the output `name` as a QuantizedTensor that shares the written buffers.

    `scale` is that of the whole tensor, if the scheme has one, and is copied.
    """
    spec = output.spec
    codes = buffers[name]
    tensor_scale = None if scale is None else scale.reshape(()).clone()
    if not spec.scheme.block:
        assert tensor_scale is not None
        return assembled(spec, codes, tensor_scale)
    block_scales = buffers[scales_name(name)]
    if spec.swizzled:  # A QuantizedTensor holds swizzled scales as [batch, bytes].
        block_scales = block_scales.flatten(1)
    return assembled(spec, codes, block_scales, global_scale=tensor_scale)
