"""QuantizedTensor: codes and scales, with what it takes to read them.

Block scales are held as a plain grid, with one entry for each block, or swizzled: as the bytes of
the 128 x 4 tiles that tensor cores read.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.tensors import pytree
from dtype_bridge.tensors.base import TENSORS, Links, QuantizedBase, tensors_of
from dtype_bridge.tensors.constructor_checks import (
    batch_dims_of,
    check_optional,
    check_pairs_are_adjacent,
    check_shape,
    checked_codes,
    fitted_part,
    layout_of_tiles,
    shape_of_values,
)
from dtype_bridge.tensors.interop import scale_layouts
from dtype_bridge.tensors.layout import (
    Layout,
    axes_of,
    check_batch_dims,
    check_swizzle,
    layout_of,
    normalize_axis,
    tile_batch_dims_for,
)
from dtype_bridge.tensors.schemes import Scheme, as_scheme
from dtype_bridge.tensors.spec import QuantizedSpec, spec_to_state
from dtype_bridge.tensors.storage import (
    as_bytes,
    check_tensor,
    format_of,
    high_precision_dtype,
)
from dtype_bridge.tensors.swizzle import in_tile_order
from dtype_bridge.tensors.views import shapes, slicing
from dtype_bridge.tensors.views.scattering import scatter
from dtype_bridge.tensors.views.writing import overwrite

# Version 2 added a tensor-level scale for each entry of a batch, and tiles that span its matrices.
_STORED_VERSION = 2


def _read_scale_layout(
    scale: Tensor | float, layout_name: str, values: scale_layouts.ScaledValues, swizzled: bool
) -> tuple[Tensor, bool]:
    """Converts scales from a layout such as "128x4" to the form that a QuantizedTensor holds.

    It returns them, and whether that form is swizzled. `swizzled` is the user's argument: True is
    refused for a layout that is held as a plain grid.
    """
    check_tensor(scale, "scale")
    assert isinstance(scale, Tensor)
    converted, is_swizzled = scale_layouts.held_scales(scale, layout_name, values)
    if swizzled and not is_swizzled:
        raise ArgumentError(f"swizzled=True contradicts scale_layout={layout_name!r}.")
    return converted, is_swizzled


class _OrderedScales(NamedTuple):
    """A user's scales in the order that a QuantizedTensor holds, but not yet checked."""

    scale: Tensor | float
    swizzled: bool
    layout: Layout  # It gives the shapes that the codes and the scales have to have.


def _ordered_scales(
    scale: Tensor | float,
    values: scale_layouts.ScaledValues,
    batch_dims: int,
    swizzled: bool,
    scale_layout: str | None,
) -> _OrderedScales:
    """Brings a user's scales into the order of a plain grid, or of the bytes of tiles.

    `values` describes the tensor that they are for, and `batch_dims` counts its leading axes with
    separate tensor-level scales. `swizzled` and `scale_layout` are the constructor's arguments.
    """
    shape, scheme, axis = values
    if scale_layout is not None:
        scale, swizzled = _read_scale_layout(scale, scale_layout, values, swizzled)
    if swizzled:
        check_swizzle(scheme)
    # A plain grid is in order already, and a number has no order.
    if not swizzled or not isinstance(scale, Tensor):
        return _OrderedScales(scale, swizzled, layout_of(shape, scheme, axis, batch_dims))
    # The shape of the scales tells which leading axes have their own sets of tiles.
    layout = layout_of_tiles(scale, shape, scheme, axis, batch_dims)
    # Without `scale_layout`, another shape may be CUTLASS's permuted view of the tiles.
    if scale_layout is None and scale.shape != layout.scale_shape(swizzled=True):
        scale = in_tile_order(scale)
    return _OrderedScales(scale, swizzled, layout)


def _fitted_scales(
    scales: _OrderedScales,
    values: scale_layouts.ScaledValues,
    device: torch.device,
    owner: str,
    suggest_layout: bool,
) -> Tensor:
    """Returns the scales in the dtype and the shape that a QuantizedTensor holds, or raises.

    The error calls the values `owner`. With `suggest_layout`, it also names a `scale_layout` that
    scales of this shape may be in.
    """
    try:
        return fitted_part(
            scales.scale,
            role="scale",
            record=format_of(values.scheme.scale),
            wanted=scales.layout.scale_shape(scales.swizzled),
            device=device,
            owner=owner,
            any_shape=scales.swizzled,
        )
    except ArgumentError as error:
        hint = scale_layouts.layout_hint(scales.scale, values) if suggest_layout else ""
        raise ArgumentError(f"{error}{hint}") from None


def _as_fnuz_codes(data: Tensor) -> Tensor:
    """Relabels e4m3fn codes as e4m3fnuz, in which the same bits are worth half as much.

    Only -0 and NaN get new codes: e4m3fnuz has no -0, and uses that code for its only NaN.
    """
    negative_zero = 0x80
    magnitude_bits = 0x7F  # In e4m3fn, they are all set in NaN.
    codes = as_bytes(data)
    is_nan = (codes & magnitude_bits) == magnitude_bits
    mended = codes.masked_fill(codes == negative_zero, 0).masked_fill(is_nan, negative_zero)
    return mended.view(torch.float8_e4m3fnuz)


def _doubled_e8m0(codes: Tensor) -> Tensor:
    """Returns the E8M0 codes of twice these scales. A code is an exponent, and NaN stays NaN."""
    nan_code = 255
    return torch.where(codes == nan_code, codes, codes + 1)


def _with_doubled_scales(q: "QuantizedTensor") -> "QuantizedTensor":
    """Returns `q` with one level of its scales doubled.

    The result may be unswizzled, or have a global scale that the caller has to add to its scheme.
    """
    if q.scheme.scale == DataType.FLOAT32:
        return q._with(scale=q.scale * 2)
    if q.scheme.scale == DataType.FLOAT8_E8M0FNU:
        # They are unswizzled first, so that the padding of tiles is not doubled but stays 0.
        doubled_grid = shapes.map_as_bytes(q.unswizzle().scale, _doubled_e8m0)
        return q._with(scale=doubled_grid, swizzled=False)
    # Another 8-bit scale could overflow, so a global scale takes the factor.
    scale = q.scale.clone()
    global_scale = q.global_scale
    if global_scale is None:
        global_scale = torch.ones((), dtype=torch.float32, device=q.device)
    return q._with(scale=scale, global_scale=global_scale * 2)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class QuantizedTensor(QuantizedBase):
    """value = (data - zero_point) x scale x global_scale.

    `quantize` makes one. To wrap your own codes and scales, in their dtypes or as uint8, call the
    class. Codes are packed along `axis`; pass `shape` if that axis ends in padding. A tensor-level
    scale is one number, or has the shape of some leading axes, as for a stack of experts.
    `scale_layout` reads scales in one of the layouts of `scales_as`.
    """

    def __init__(
        self,
        data: Tensor,
        scale: Tensor | float,
        scheme: object,
        *,
        global_scale: Tensor | float | None = None,
        zero_point: Tensor | int | None = None,
        shape: Sequence[int] | None = None,
        axis: int | Sequence[int] = -1,
        dtype: object = torch.float32,
        swizzled: bool = False,
        scale_layout: str | None = None,
    ) -> None:
        # Check the codes, and work out the shape of the values from them.
        scheme = as_scheme(scheme)
        element = format_of(scheme.element)
        data = checked_codes(data, element)
        axis = normalize_axis(axis, data.dim(), scheme)
        packed_axis = axes_of(axis)[-1]
        shape = shape_of_values(data, shape, packed_axis, element.bits)
        tensor_level_scale = global_scale if scheme.block else scale
        # How many leading axes that scale varies along: 1 for one scale for each expert.
        batch_dims = batch_dims_of(tensor_level_scale, shape)
        check_batch_dims(batch_dims, axis)

        values = scale_layouts.ScaledValues(shape, scheme, axis)
        scales = _ordered_scales(scale, values, batch_dims, swizzled, scale_layout)

        # Check the codes against the layout, and that the scheme has just the parts given.
        owner = f"{scheme} values of shape {tuple(shape)}"  # For error messages.
        check_shape(data, wanted=scales.layout.data, role="data", owner=owner)
        check_pairs_are_adjacent(data, packed_axis)
        check_optional(scheme, "global_scale", global_scale, required=True)
        check_optional(scheme, "zero_point", zero_point, required=True)

        # Give each other part the dtype and the shape that we hold, or raise.
        scale = _fitted_scales(scales, values, data.device, owner, suggest_layout=not scale_layout)
        fitted = functools.partial(fitted_part, device=data.device, owner=owner)
        if global_scale is not None:
            batch_shape = tuple(shape[:batch_dims])
            global_scale = fitted(global_scale, "global_scale", format_of("float32"), batch_shape)
        if zero_point is not None:
            zero_point = fitted(zero_point, "zero_point", element, scales.layout.grid)
        dtype = high_precision_dtype(dtype, "dtype")
        spec = QuantizedSpec(scheme, torch.Size(shape), axis, dtype, bool(scales.swizzled))
        self._fill(spec, (data, scale, global_scale, zero_point), links=None)

    @property
    def mT(self) -> "QuantizedTensor":
        """The last two axes swapped, sharing memory."""
        if self.ndim < 2:
            raise ArgumentError(f"mT needs two axes, but the shape is {tuple(self.shape)}.")
        return shapes.permuted(self, [*range(self.ndim - 2), self.ndim - 1, self.ndim - 2])

    def __getitem__(self, index: Any) -> "QuantizedTensor":
        """Indexes it as a tensor is indexed. A cut has to fall between blocks."""
        return slicing.indexed(self, index)

    def __setitem__(self, index: Any, value: "QuantizedTensor | Tensor") -> None:
        """Writes to it as a tensor is written. A plain value is quantized first."""
        if slicing.gives_view(index):
            self[index].copy_(value)
        else:
            scatter(self, index, value)

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> tuple["QuantizedTensor", ...]:
        """Cuts it into parts of these sizes, as `torch.split` does."""
        return slicing.split(self, sizes, dim)

    def chunk(self, chunks: int, dim: int = 0) -> tuple["QuantizedTensor", ...]:
        """Cuts it into this many parts, as `torch.chunk` does."""
        return slicing.chunk(self, chunks, dim)

    def reshape(self, *shape: int | Sequence[int]) -> "QuantizedTensor":
        """Reshapes it as `torch.reshape` does, to any shape that keeps the blocks whole."""
        return shapes.reshaped(self, shape[0] if len(shape) == 1 else shape)

    def clone(self) -> "QuantizedTensor":
        """Returns a copy that shares no memory."""
        return shapes.cloned(self)

    def contiguous(self) -> "QuantizedTensor":
        """Returns it with no gaps in memory. Packed codes stay adjacent along `axis`."""
        return shapes.contiguous(self)

    def copy_(self, other: "QuantizedTensor | Tensor") -> "QuantizedTensor":
        """Overwrites the codes and scales where they are. A plain tensor is quantized first."""
        overwrite(self, other)
        return self

    def swizzle(self, layout: bool | str = True) -> "QuantizedTensor":
        """Returns it with the scales in 128 x 4 tiles, as `quantize(swizzle=layout)` gives them."""
        # How many leading axes count matrices with tiles of their own, or None for plain scales.
        tiled_batch_rank = (
            tile_batch_dims_for(layout, self.shape, self.scheme, self.axis) if layout else None
        )
        retiled = shapes.with_scale_tiles(self, tiled_batch_rank)
        # If the scales were copied, the codes are too. Otherwise a write to one tensor would
        # change the other's codes but not its scales.
        return shapes.sharing_all_or_nothing(self, retiled)

    def unswizzle(self) -> "QuantizedTensor":
        """Returns a copy with the scales in a plain grid, or itself if they are."""
        return self.swizzle(False)

    def scales_as(self, layout: str) -> Tensor:
        """Returns the block scales as another library's kernels read them.

        `layout` is "128x4", "atoms", "8x4", "padded", "mn_major" or "mn_major_packed". The first
        two share the memory of scales that are swizzled already.
        """
        return scale_layouts.scales_as(self, layout)

    def to_fnuz(self) -> "QuantizedTensor":
        """Returns the same values with e4m3fnuz elements, which AMD's GPUs multiply.

        If the scales are 8-bit floats other than E8M0, the result always has a global scale.
        """
        old_scheme = self.scheme
        if old_scheme.element != DataType.FLOAT8_E4M3FN:
            raise ArgumentError(f"to_fnuz() converts e4m3fn elements, and {old_scheme} has others.")
        # The same code is worth half as much in e4m3fnuz.
        doubled = _with_doubled_scales(self)
        has_global_scale = doubled.global_scale is not None
        new_scheme = Scheme("e4m3fnuz", old_scheme.block, old_scheme.scale, has_global_scale)
        converted = doubled._with(data=_as_fnuz_codes(self.data), scheme=new_scheme)
        # The result is swizzled as `self` is.
        return shapes.with_scale_tiles(converted, shapes.tile_batch_dims_of(self))

    def __getstate__(self) -> dict[str, Any]:
        """Returns the constructor's arguments, the format's version, and any shared fields."""
        # Bytes, because torch's plain pickle and deepcopy do not know every low-precision dtype.
        state: dict[str, Any] = dict(zip(TENSORS, tensors_of(self._map(as_bytes)), strict=True))
        state |= spec_to_state(self._spec)
        if self._links is not None and self._links.shared:  # Views stay views in a pickle.
            state["shared"] = self._links.shared
        return state | {"version": _STORED_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Rebuilds it with the constructor's checks, and refuses an unknown version."""
        fields = dict(state)
        version = fields.pop("version", None)
        if version not in (1, _STORED_VERSION):
            raise ArgumentError(
                f"This QuantizedTensor was stored in format {version}. Upgrade dtype_bridge."
            )
        fields["scheme"] = Scheme(**fields["scheme"])
        shared = tuple(fields.pop("shared", ()))
        QuantizedTensor.__init__(self, **fields)
        # `shared` names the scales of a view that also serve values outside it. The dataclass is
        # frozen, so plain assignment would raise.
        if shared:
            object.__setattr__(self, "_links", Links(shared=shared))


assembled = QuantizedTensor._assemble


def dequantize(q: QuantizedTensor, dtype: object = None) -> Tensor:
    """Returns the values of `q`, by default in the dtype that they were made from."""
    if not isinstance(q, QuantizedTensor):
        raise ArgumentError(f"dequantize takes a QuantizedTensor, not a {type(q).__name__}.")
    return q.dequantize(dtype)


QuantizedTensor.__module__ = "dtype_bridge"  # The name that pickles hold.
torch.serialization.add_safe_globals([QuantizedTensor, Scheme])
pytree.register(QuantizedTensor)
