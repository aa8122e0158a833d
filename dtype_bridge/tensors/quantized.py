"""QuantizedTensor: codes and scales, with what it takes to read them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import DataType, Format
from dtype_bridge.dtypes.registry import named
from dtype_bridge.tensors import pytree
from dtype_bridge.tensors.constructor_checks import (
    as_codes,
    batch_dims_of,
    check_optional,
    check_shape,
    from_number,
    lacks_axes,
)
from dtype_bridge.tensors.gradients import blank_proxy
from dtype_bridge.tensors.kernels import backends
from dtype_bridge.tensors.kernels.job import Buffers
from dtype_bridge.tensors.layout import (
    Axis,
    Layout,
    axes_of,
    check_batch_dims,
    check_swizzle,
    layout_of,
    normalize_axis,
    tiled_apart,
)
from dtype_bridge.tensors.schemes import Scheme, as_scheme, to_fields
from dtype_bridge.tensors.storage import (
    FP4_PAIRS,
    as_bytes,
    check_tensor,
    format_of,
    memory_order,
    paired_axis,
    wide_float,
)
from dtype_bridge.tensors.views import shapes, slicing

TENSORS = ("data", "scale", "global_scale", "zero_point")
_FACTS = ("scheme", "shape", "axis", "dtype", "swizzled")
_FIELDS = (*TENSORS, *_FACTS, "_links")
# Version 2 added a tensor-level scale for each entry of a batch, and tiles that span its matrices.
_STORED_VERSION = 2


class Links(NamedTuple):
    """What ties a QuantizedTensor to the tensor that it came from."""

    proxy: Tensor | None = None  # See gradients.py.
    shared: tuple[str, ...] = ()  # The fields that also scale values outside this view.
    is_copy: bool = False  # torch would give a view here, but the swizzled scales allowed none.


@dataclass(frozen=True, eq=False, init=False, repr=False)
class QuantizedTensor:
    """value = (data - zero_point) x scale x global_scale.

    `quantize` makes one. To wrap your own codes and scales, in their dtypes or as uint8, call the
    class. Codes are packed along `axis`; pass `shape` if that axis ends in padding. A tensor-level
    scale is one number, or has the shape of some leading axes, as for a stack of experts.
    """

    data: Tensor
    scale: Tensor
    global_scale: Tensor | None
    zero_point: Tensor | None
    scheme: Scheme
    shape: torch.Size
    axis: Axis
    dtype: torch.dtype  # Of the values that it was made from.
    swizzled: bool
    _links: Links | None = field(init=False)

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
    ) -> None:
        scheme = as_scheme(scheme)
        element = format_of(scheme.element)
        check_tensor(data, "data")
        data = torch.atleast_1d(as_codes(data, element, "data"))
        axis = normalize_axis(axis, data.dim(), scheme)
        packed = axes_of(axis)[-1]
        if shape is None:
            shape = [n * 8 // element.bits if i == packed else n for i, n in enumerate(data.shape)]
        if max(len(shape), 1) != data.dim() or any(size < 0 for size in shape):
            raise ArgumentError(f"data of shape {tuple(data.shape)} cannot hold {tuple(shape)}.")
        level = global_scale if scheme.block else scale
        batch_dims = batch_dims_of(level, shape)
        check_batch_dims(batch_dims, axis)
        if swizzled:
            check_swizzle(scheme)
        layout = layout_of(shape, scheme, axis, batch_dims)
        if swizzled and isinstance(scale, Tensor):  # Its size says which matrices share tiles.
            ranks = range(len(layout.matrices), -1, -1)
            layouts = [layout_of(shape, scheme, axis, batch_dims, apart) for apart in ranks]
            exact = [other for other in layouts if other.scale_shape(True) == scale.shape]
            flat = [
                other for other in layouts if math.prod(other.scale_shape(True)) == scale.numel()
            ]
            layout = (*exact, *flat, layout)[0]
        check_shape(data, layout.data, "data", f"{scheme} values of shape {tuple(shape)}")
        if data.dtype == FP4_PAIRS and data.numel() and data.stride(packed) != 1:
            raise ArgumentError(
                f"The FP4 pairs of data lie along axis {paired_axis(data)}, but axis is {packed}."
            )
        check_optional(scheme, "global_scale", global_scale, required=True)
        check_optional(scheme, "zero_point", zero_point, required=True)

        def fit(value: Any, record: Format, wanted: tuple[int, ...], role: str) -> Any:
            if value is None:
                return None
            if isinstance(value, Real):
                value = from_number(float(value), record, role, data.device)
            check_tensor(value, role)
            if value.device != data.device:
                raise ArgumentError(f"{role} is on {value.device}, but data is on {data.device}.")
            value = as_codes(value, record, role)
            flat = swizzled or [n for n in value.shape if n != 1] == [n for n in wanted if n != 1]
            if (
                flat
                and value.numel() == math.prod(wanted)
                and (swizzled or lacks_axes(value, wanted))
            ):
                value = as_bytes(value).reshape(wanted).view(value.dtype)
            check_shape(value, wanted, role, f"{scheme} values of shape {tuple(shape)}")
            return value

        scale = fit(scale, format_of(scheme.scale), layout.scale_shape(swizzled), "scale")
        global_scale = fit(
            global_scale, format_of("float32"), tuple(shape[:batch_dims]), "global_scale"
        )
        zero_point = fit(zero_point, element, layout.grid, "zero_point")
        facts = scheme, torch.Size(shape), axis, wide_float(dtype, "dtype"), bool(swizzled)
        _fill(self, (data, scale, global_scale, zero_point, *facts, None))

    @property
    def element_type(self) -> DataType:
        return self.scheme.element

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def batch_dims(self) -> int:
        """How many leading axes hold tensors that each have a tensor-level scale of their own."""
        if self.global_scale is not None:
            return self.global_scale.dim()
        return 0 if self.scheme.block else self.scale.dim()

    @property
    def nbytes(self) -> int:
        """The bytes of the codes, scales and zero points together."""
        return sum(t.numel() * t.dtype.itemsize for t in tensors_of(self) if t is not None)

    @property
    def mT(self) -> "QuantizedTensor":
        """The last two axes swapped, sharing memory."""
        if self.ndim < 2:
            raise ArgumentError(f"mT needs two axes, but the shape is {tuple(self.shape)}.")
        return shapes.permuted(self, [*range(self.ndim - 2), self.ndim - 1, self.ndim - 2])

    def __getitem__(self, index: Any) -> "QuantizedTensor":
        """As a tensor is indexed. A cut has to fall between blocks."""
        return slicing.indexed(self, index)

    def __setitem__(self, index: Any, value: "QuantizedTensor | Tensor") -> None:
        """`self[index].copy_(value)`, for an index of integers and slices."""
        slicing.view_at(self, index).copy_(value)

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> tuple["QuantizedTensor", ...]:
        """As `torch.split`."""
        return slicing.split(self, sizes, dim)

    def chunk(self, chunks: int, dim: int = 0) -> tuple["QuantizedTensor", ...]:
        """As `torch.chunk`."""
        return slicing.chunk(self, chunks, dim)

    def reshape(self, *shape: int | Sequence[int]) -> "QuantizedTensor":
        """As `torch.reshape`, to any shape that keeps the blocks whole."""
        return shapes.reshaped(self, shape[0] if len(shape) == 1 else shape)

    def clone(self) -> "QuantizedTensor":
        """A copy that shares no memory."""
        return shapes.cloned(self)

    def contiguous(self) -> "QuantizedTensor":
        """With no gaps in memory. Codes of fewer than 8 bits stay adjacent along `axis`."""
        return shapes.contiguous(self)

    def copy_(self, other: "QuantizedTensor | Tensor") -> "QuantizedTensor":
        """Overwrites the codes and scales where they are. A wide tensor is quantized first."""
        # That module calls `quantize`, which needs this class.
        from dtype_bridge.tensors.views.writing import overwrite

        overwrite(self, other)
        return self

    def swizzle(self, layout: bool | str = True) -> "QuantizedTensor":
        """A copy with the scales in 128 x 4 tiles, as `quantize(swizzle=layout)` gives them."""
        apart = tiled_apart(layout, self.shape, self.scheme, self.axis) if layout else None
        return shapes.separated(self, shapes.retiled(self, apart))

    def unswizzle(self) -> "QuantizedTensor":
        """A copy with the scales in a plain grid, or itself if they are."""
        return self.swizzle(False)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "QuantizedTensor":
        """The same codes and scales on another device."""
        if isinstance(device, torch.dtype) or (isinstance(device, str) and named(device)):
            raise ArgumentError(f"to() takes a device. For values, call dequantize({device!r}).")
        moved = self._map(lambda t: as_bytes(t).to(device, None, non_blocking).view(t.dtype))
        if moved.device == self.device:
            return self
        return moved._with(_links=None)._with_proxy([self], lambda proxy: proxy.to(device))

    def dequantize(self, dtype: object = None) -> Tensor:
        """The values, by default in the dtype that they were made from."""
        dtype = self.dtype if dtype is None else wide_float(dtype, "dtype")
        layout = self._layout(memory_order(self.data))
        data = layout.to_kernel(as_bytes(self.data))
        scale, zero_point, second = as_bytes(self.scale), self.zero_point, self.global_scale
        buffers = Buffers(
            data.new_empty(layout.arranged(self.shape or (1,)), dtype=dtype),
            data,
            scale.contiguous() if self.swizzled else layout.to_kernel(scale),
            None if zero_point is None else layout.to_kernel(as_bytes(zero_point)),
            None if second is None else second.contiguous(),
        )
        backends.dequantize(buffers, layout.job(self.scheme, "given", False, self.swizzled))
        values = layout.from_kernel(buffers.values) if self.shape else buffers.values.view(())
        proxy = self._proxy
        return values if proxy is None else values.add_(proxy)

    def to_fnuz(self) -> "QuantizedTensor":
        """The same values with e4m3fnuz elements, which AMD's cards multiply."""
        old = self.scheme
        if old.element != DataType.FLOAT8_E4M3FN:
            raise ArgumentError(f"to_fnuz() converts e4m3fn elements, and {old} has others.")
        # The same bits are worth half as much, and the code of -0 is NaN.
        codes = as_bytes(self.data)
        mended = codes.masked_fill(codes == 0x80, 0).masked_fill(codes & 0x7F == 0x7F, 0x80)
        changes: dict[str, Any] = {"data": mended.view(torch.float8_e4m3fnuz)}
        if self.global_scale is not None:
            changes["global_scale"] = self.global_scale * 2
        elif old.scale == DataType.FLOAT32:
            changes["scale"] = self.scale * 2
        elif old.scale == DataType.FLOAT8_E8M0FNU:
            plain = as_bytes(self.unswizzle().scale)
            changes |= {"scale": (plain + (plain < 255)).view(self.scale.dtype), "swizzled": False}
        else:
            changes["global_scale"] = codes.new_full((), 2.0, dtype=torch.float32)
        second = "global_scale" in changes
        scheme = Scheme("e4m3fnuz", old.block, old.scale, second)
        scales = {
            name: t.clone() for name in TENSORS[1:3] if (t := getattr(self, name)) is not None
        }
        converted = self._with(scheme=scheme, **scales | changes)
        return shapes.retiled(converted, shapes.tiling_of(self))

    def _layout(self, memory: Sequence[int] | None = None) -> Layout:
        apart = self.scale.dim() - 1 if self.swizzled else None
        return layout_of(self.shape, self.scheme, self.axis, self.batch_dims, apart, memory)

    def _with(self, **changes: Any) -> "QuantizedTensor":
        """With some fields replaced, unchecked."""
        return assembled(*[changes.get(name, getattr(self, name)) for name in _FIELDS])

    def _map(self, function: Callable[[Tensor], Any]) -> "QuantizedTensor":
        tensors = [None if tensor is None else function(tensor) for tensor in tensors_of(self)]
        return assembled(*tensors, *[getattr(self, name) for name in _FIELDS[4:]])

    @property
    def _proxy(self) -> Tensor | None:
        """What takes the gradient of the values, if one is being recorded."""
        return self._links.proxy if self._links is not None and torch.is_grad_enabled() else None

    def _linked(self, **changes: Any) -> "QuantizedTensor":
        return self._with(_links=(self._links or Links())._replace(**changes))

    def _with_proxy(
        self, sources: Sequence["QuantizedTensor"], function: Callable[..., Tensor]
    ) -> "QuantizedTensor":
        """`function` does to the sources' proxies what was done to their values."""
        if all([q._proxy is None for q in sources]):
            return self if self._links is None else self._linked(proxy=None)
        proxies = [
            blank_proxy(q.data, q.shape, q.dtype) if q._proxy is None else q._proxy for q in sources
        ]
        return self._linked(proxy=function(*proxies))

    def __repr__(self) -> str:
        axis = f", axis={self.axis}" if self.scheme.block else ""
        return (
            f"QuantizedTensor({self.scheme}, shape={tuple(self.shape)}{axis}, dtype={self.dtype}, "
            f"device='{self.device}'{', swizzled=True' * self.swizzled})"
        )

    def __getstate__(self) -> dict[str, Any]:
        # Bytes, because torch's plain pickle and deepcopy do not know every narrow dtype.
        state = {name: getattr(self._map(as_bytes), name) for name in TENSORS + _FACTS}
        plain = {"scheme": to_fields(self.scheme), "shape": tuple(self.shape)}
        if self._links is not None and self._links.shared:  # Views stay views in a pickle.
            plain["shared"] = self._links.shared
        return state | plain | {"version": _STORED_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        if (version := fields.pop("version", None)) not in (1, _STORED_VERSION):
            raise ArgumentError(
                f"This QuantizedTensor was stored in format {version}. Upgrade dtype_bridge."
            )
        fields["scheme"] = Scheme(**fields["scheme"])
        shared = tuple(fields.pop("shared", ()))
        QuantizedTensor.__init__(self, **fields)
        if shared:
            object.__setattr__(self, "_links", Links(shared=shared))


def _fill(q: QuantizedTensor, fields: Sequence[Any]) -> None:
    if torch.compiler.is_compiling():  # It follows this, but not the quicker way below.
        for name, value in zip(_FIELDS, fields, strict=True):
            object.__setattr__(q, name, value)
    else:
        vars(q).update(zip(_FIELDS, fields, strict=True))


def assembled(*fields: Any) -> QuantizedTensor:
    """From its fields in order, unchecked: a pytree's leaves need not even be tensors."""
    q = object.__new__(QuantizedTensor)
    _fill(q, fields if len(fields) == len(_FIELDS) else (*fields, None))
    return q


def tensors_of(q: QuantizedTensor) -> list[Tensor | None]:
    return [q.data, q.scale, q.global_scale, q.zero_point]


def dequantize(q: QuantizedTensor, dtype: object = None) -> Tensor:
    """The values of `q`, by default in the dtype that they were made from."""
    if not isinstance(q, QuantizedTensor):
        raise ArgumentError(f"dequantize takes a QuantizedTensor, not a {type(q).__name__}.")
    return q.dequantize(dtype)


QuantizedTensor.__module__ = "dtype_bridge"  # The name that pickles hold.
torch.serialization.add_safe_globals([QuantizedTensor, Scheme])
pytree.register(QuantizedTensor, assembled)
