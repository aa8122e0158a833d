"""A converted layer as an ordinary one, on a dequantized weight and a rounded input.

`stored` is a layer's record of a converted weight, and `stored.entry` the plan by which it was
converted. `tensors` are the layer's own, by name. A rotation is a Hadamard transform, which some
layers apply to both weight and input. `rotated` does nothing for the others.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from dtype_bridge._compat.torch import own_tensors
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.layers.activations import compute_and_output_dtypes, input_format, rotated
from dtype_bridge.models.layers.storage import StoredWeight
from dtype_bridge.models.onnx import exporter, rounding
from dtype_bridge.models.onnx.exporter import FixedScale, float_from_bits
from dtype_bridge.plumbing.module_names import shown
from dtype_bridge.tensors.storage import format_of


def check_exportable(stored: StoredWeight) -> None:
    """Raises for a weight that ONNX cannot hold, with the reason."""
    entry = stored.entry
    refusals = {
        "is a stack of experts": entry.batch_dims > 0,
        "is sharded": stored.sharding is not None,
        "has no scale for its input": entry.is_static and not stored.input_names,
    }
    for reason, applies in refusals.items():
        if applies:
            raise ArgumentError(f"{shown(entry.module)} {reason}, so it cannot go to ONNX.")


def weight_values(stored: StoredWeight, tensors: Mapping[str, Tensor]) -> Tensor:
    """Returns the weight as the unconverted layer would hold it, dequantized in ONNX operators."""
    check_exportable(stored)
    values = exporter.current().weight(stored, tensors, in_first=False)
    # The weight is stored with any rotation applied, and rotating again undoes that.
    values = rotated(values, stored.entry.rotate, stored.entry.in_axis)
    dtype_placeholder = tensors[stored.dtype_name]  # Empty, in the unquantized weight's dtype.
    return values.reshape(stored.shape).to(dtype_placeholder.dtype)


def _static_scale(stored: StoredWeight, tensors: Mapping[str, Tensor]) -> FixedScale | None:
    """Returns the input's calibrated scale and any zero point, or None if it has none."""
    if not stored.static_names:
        return None
    # A layer holds the scale as its int32 bits, and after it at most one zero point, as a code.
    scale_bits, *zero_codes = (tensors[name].reshape(()) for name in stored.static_names)
    if not zero_codes:
        return FixedScale(float_from_bits(scale_bits))
    assert stored.entry.activations is not None
    element = format_of(stored.entry.activations.element)
    zero_point = exporter.values_of_bytes(zero_codes[0], element)
    return FixedScale(float_from_bits(scale_bits), zero_point)


def _rounded_input(stored: StoredWeight, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """Returns the values of x once the layer has quantized it, or x if it does not."""
    if stored.entry.activations is None:
        return x
    scheme, axis, _ = input_format(stored.entry)
    return rounding.rounded(x, scheme, axis, _static_scale(stored, tensors))


def linear(layer: Any, stored: StoredWeight, x: Tensor) -> Tensor:
    """Returns the output of a converted linear layer, in operators that ONNX has.

    The weight is asked for as [in, out], so that no transpose stands between its DequantizeLinear
    and the product. Runtimes need that to fuse the two.

    The input is rotated, quantized and dequantized if the plan says so. A rotated weight stays so,
    since the two rotations cancel in the product.
    """
    check_exportable(stored)
    entry = stored.entry
    tensors = own_tensors(layer)
    compute_dtype, out_dtype = compute_and_output_dtypes(entry, x)
    x = rotated(x.to(compute_dtype), entry.rotate)
    w = exporter.current().weight(stored, tensors, in_first=True)  # Dequantized, as [in, out].
    if entry.activations is not None and rounding.has_scaled_rows(entry.activations):
        # A scale for each row can be applied after the product.
        codes, scales = rounding.scaled_rows(x, entry.activations)
        y = codes @ w * scales
    else:
        y = _rounded_input(stored, tensors, x) @ w.to(compute_dtype)
    return (y if layer.bias is None else y + layer.bias).to(out_dtype)


def input_for_own_forward(layer: Any, stored: StoredWeight, x: Tensor) -> Tensor:
    """Returns the input for the forward of the layer's base class, such as nn.Conv2d.

    It is x, quantized and dequantized if the layer quantizes its inputs. That forward gets its
    weight from `weight_values`.
    """
    check_exportable(stored)
    if stored.entry.activations is None:
        return x
    # x is rounded while it is rotated. Rotating again undoes that, as in `weight_values`.
    rounded = _rounded_input(stored, own_tensors(layer), rotated(x, stored.entry.rotate))
    return rotated(rounded, stored.entry.rotate)
