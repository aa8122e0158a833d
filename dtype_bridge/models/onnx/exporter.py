"""How weights and roundings are written. This is the way for plain torch.onnx.export.

It sees no tensor's values, and ONNX cannot view bits as another type. So it decodes in arithmetic,
which every runtime gets right. `integrations.onnx` has the subclass that writes typed codes.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge._compat.torch import constant_for_compiler, is_exporting
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.models.layers.storage import StoredWeight
from dtype_bridge.tensors.layout import Axis, block_extents
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import format_of, inverse

_USE_OURS = "Use dtype_bridge.integrations.onnx.export."
_PLAIN_ELEMENTS = "int8", "uint8", "float8_e4m3fn"


class FixedScale(NamedTuple):
    """A scale for a whole tensor, and any zero point, as float32 scalars."""

    scale: Tensor
    zero_point: Tensor | None = None


def float_from_bits(bits: Tensor) -> Tensor:
    """Returns the finite float32 values that these int32 hold.

    The fields are a sign, 8 bits of exponent with a bias of 127, and 23 bits of fraction. An
    exponent field of 0 is a subnormal, which has no implicit one and is scaled as for a field of 1.
    """
    numbers = bits.double()  # float64 holds every int32 exactly.
    unsigned_bits = torch.where(numbers < 0, numbers + 2.0**31, numbers)  # Without the sign bit.
    exponent = (unsigned_bits / 2**23).floor()
    fraction = unsigned_bits - exponent * 2**23
    significand = torch.where(exponent > 0, fraction + 2**23, fraction)
    magnitude = significand * 2.0 ** (exponent.clamp(min=1) - 127 - 23)
    return torch.where(numbers < 0, -magnitude, magnitude).float()


def values_of_bytes(codes: Tensor, element: Format) -> Tensor:
    """Returns the float32 values of 8-bit codes, which come as unsigned bytes.

    A float is decoded by arithmetic on its sign, exponent and fraction. An exponent field of 0 is
    a subnormal, which has no implicit one and is scaled as for a field of 1.
    """
    numbers = codes.float()
    if element.kind == "int":  # Codes above the largest value are negative, in two's complement.
        return torch.where(numbers > element.max, numbers - 256, numbers)
    unsigned_bits = numbers % 128  # Without the sign bit.
    implicit_one = 2**element.mantissa_bits
    exponent = (unsigned_bits / implicit_one).floor()
    fraction = unsigned_bits % implicit_one
    significand = torch.where(exponent > 0, fraction + implicit_one, fraction) / implicit_one
    magnitude = significand * 2.0 ** (exponent.clamp(min=1) - element.bias)
    return torch.where(numbers < 128, magnitude, -magnitude)


def _check_is_plain(scheme: Scheme) -> None:
    """Refuses all but int8, uint8 and E4M3 with float32 scales, which plain export writes."""
    has_8_bits = format_of(scheme.element).name in _PLAIN_ELEMENTS
    if not has_8_bits or format_of(scheme.scale).bits != 32:
        raise ArgumentError(f"torch.onnx.export cannot write {scheme}. {_USE_OURS}")


def _in_weight_order(held: Tensor, stored: StoredWeight) -> Tensor:
    """Returns a layer's codes, scales or zero points, permuted to the weight's axis order."""
    if held.dim() == 0:
        return held
    return held.permute(inverse(stored.order))


def _repeated_over_blocks(grid: Tensor, shape: Sequence[int], extents: Sequence[int]) -> Tensor:
    """Repeats each block's scale or zero point, so that it broadcasts to a weight of `shape`.

    `extents` says how many values share a scale along each axis. With the extents [1, 2], the grid
    [[a, b]] becomes [[a, a, b, b]].
    """
    for axis, extent in enumerate(extents):
        if extent > 1:
            block_of_value = torch.arange(shape[axis], device=grid.device) // extent
            grid = grid.index_select(axis, block_of_value)
    return grid


class Exporter:
    """Writes weights and roundings in plain arithmetic."""

    def weight(self, stored: StoredWeight, tensors: Mapping[str, Tensor], in_first: bool) -> Tensor:
        """Returns the dequantized weight in float32. `tensors` are the layer's own, by name.

        Its shape is `entry.held_shape`, in which it was quantized. With `in_first`, a matrix is
        returned as [in, out]. Raises for a scheme that this exporter cannot write.
        """
        entry = stored.entry
        names = stored.names  # Of the codes, the scales and any zero points in `tensors`.
        assert names is not None and isinstance(entry.scheme, Scheme)
        _check_is_plain(entry.scheme)
        element = format_of(entry.scheme.element)
        shape = entry.held_shape
        extents = block_extents(shape, entry.scheme, stored.axis, batch_dims=0)

        codes = _in_weight_order(tensors[names.data], stored)
        values = values_of_bytes(codes, element)
        if names.zero_point is not None:
            zero_point_codes = _in_weight_order(tensors[names.zero_point], stored)
            zero_points = values_of_bytes(zero_point_codes, element)
            values = values - _repeated_over_blocks(zero_points, shape, extents)
        scale_bits = _in_weight_order(tensors[names.scale], stored)  # A layer holds them as int32.
        scales = float_from_bits(scale_bits)
        values = values * _repeated_over_blocks(scales, shape, extents)
        is_out_by_in = entry.in_axis == 1
        return values.T if in_first and is_out_by_in else values

    def nearest(self, x: Tensor, element: Format, fixed: FixedScale | None = None) -> Tensor:
        """Returns float32 x, quantized to `element` and dequantized again.

        `fixed` has the scale and any zero point. Without it the scale is 1.
        """
        if element.name not in _PLAIN_ELEMENTS:
            raise ArgumentError(f"torch.onnx.export cannot write {element.name}. {_USE_OURS}")
        scaled = x if fixed is None else x / fixed.scale
        if element.kind == "float":  # E4M3 is the only float among the plain elements.
            rounded = scaled.clamp(element.min, element.max).to(torch.float8_e4m3fn).float()
        elif fixed is None or fixed.zero_point is None:
            rounded = scaled.round().clamp(element.min, element.max)
        else:  # The zero point shifts the range that is clamped to, and is taken off again.
            rounded = (scaled.round() + fixed.zero_point).clamp(element.min, element.max)
            rounded = rounded - fixed.zero_point
        return rounded if fixed is None else rounded * fixed.scale

    def in_own_nodes(
        self, x: Tensor, scheme: Scheme, axis: Axis, fixed: FixedScale | None
    ) -> Tensor | None:
        """Returns x quantized in blocks and dequantized by a runtime's custom operators.

        None means that there are no such operators, and the caller uses standard ones. Plain export
        always returns None, or raises for a scheme that it cannot write.
        """
        _check_is_plain(scheme)
        return None


_PLAIN = Exporter()
_chosen = contextvars.ContextVar[Exporter]("exporter", default=_PLAIN)


@constant_for_compiler
def _is_onnx_export_running() -> bool:
    """Returns whether torch.onnx.export is running.

    It is marked constant because Dynamo would answer False by itself, and let our own operators
    into the graph.
    """
    return torch.onnx.is_in_onnx_export()


def is_exporting_to_onnx() -> bool:
    """Returns whether torch.onnx.export is tracing the caller."""
    return is_exporting() and _is_onnx_export_running()


def current() -> Exporter:
    """Returns the exporter that `using` has chosen, or else the plain one."""
    return _chosen.get()


@contextlib.contextmanager
def using(exporter: Exporter) -> Iterator[None]:
    """Makes this exporter the `current` one within the context."""
    token = _chosen.set(exporter)
    try:
        yield
    finally:
        _chosen.reset(token)
