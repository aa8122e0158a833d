"""QuantizedTensor: codes and scales, with what it takes to read them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import DataType, Format
from dtype_bridge.dtypes.registry import named
from dtype_bridge.tensors.kernels import operators
from dtype_bridge.tensors.kernels.job import Buffers
from dtype_bridge.tensors.layout import (
    Axis,
    as_bytes,
    axes_of,
    check_swizzle,
    layout_of,
    normalize_axis,
)
from dtype_bridge.tensors.schemes import Scheme, as_scheme, to_fields
from dtype_bridge.tensors.storage import (
    FP4_PAIRS,
    check_tensor,
    format_of,
    holder,
    memory_order,
    paired_axis,
    wide_float,
)
from dtype_bridge.tensors.swizzle import swizzle_scales, unswizzle_scales

TENSORS = ("data", "scale", "global_scale", "zero_point")
_FACTS = ("scheme", "shape", "axis", "dtype", "swizzled")
_STORED_VERSION = 1


@dataclass(frozen=True, eq=False, init=False, repr=False)
class QuantizedTensor:
    """value = (data - zero_point) x scale x global_scale.

    `quantize` makes one. To wrap your own codes and scales, in their dtypes or as uint8, call the
    class. Codes are packed along `axis`; pass `shape` if that axis ends in padding.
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
        data = torch.atleast_1d(_codes(data, element, "data"))
        axis = normalize_axis(axis, data.dim(), scheme)
        packed = axes_of(axis)[-1]
        if shape is None:
            shape = [n * 8 // element.bits if i == packed else n for i, n in enumerate(data.shape)]
        if max(len(shape), 1) != data.dim() or any(size < 0 for size in shape):
            raise ArgumentError(f"data of shape {tuple(data.shape)} cannot hold {tuple(shape)}.")
        layout = layout_of(shape, scheme, axis)
        _check_shape(data, layout.data, "data", f"{scheme} values of shape {tuple(shape)}")
        if data.dtype == FP4_PAIRS and data.numel() and data.stride(packed) != 1:
            raise ArgumentError(
                f"The FP4 pairs of data lie along axis {paired_axis(data)}, but axis is {packed}."
            )
        if swizzled:
            check_swizzle(scheme)
        check_optional(scheme, "global_scale", global_scale, required=True)
        check_optional(scheme, "zero_point", zero_point, required=True)

        def fit(value: Any, record: Format, wanted: tuple[int, ...], role: str) -> Any:
            if value is None:
                return None
            if isinstance(value, Real):
                value = _from_number(float(value), record, role, data.device)
            check_tensor(value, role)
            if value.device != data.device:
                raise ArgumentError(f"{role} is on {value.device}, but data is on {data.device}.")
            value = _codes(value, record, role)
            flat = swizzled or [n for n in value.shape if n != 1] == [n for n in wanted if n != 1]
            if flat and value.numel() == math.prod(wanted) and (swizzled or _lacks(value, wanted)):
                value = as_bytes(value).reshape(wanted).view(value.dtype)
            _check_shape(value, wanted, role, f"{scheme} values of shape {tuple(shape)}")
            return value

        scale = fit(scale, format_of(scheme.scale), layout.scale_shape(swizzled), "scale")
        global_scale = fit(global_scale, format_of("float32"), (), "global_scale")
        zero_point = fit(zero_point, element, layout.grid, "zero_point")
        facts = scheme, torch.Size(shape), axis, wide_float(dtype, "dtype"), bool(swizzled)
        _fill(self, (data, scale, global_scale, zero_point, *facts))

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
    def nbytes(self) -> int:
        """The bytes of the codes, scales and zero points together."""
        return sum(t.numel() * t.dtype.itemsize for t in tensors_of(self) if t is not None)

    @property
    def mT(self) -> "QuantizedTensor":
        """The last two axes swapped, sharing memory."""
        if self.ndim < 2:
            raise ArgumentError(f"mT needs two axes, but the shape is {tuple(self.shape)}.")
        return permuted(self, [*range(self.ndim - 2), self.ndim - 1, self.ndim - 2])

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "QuantizedTensor":
        """The same codes and scales on another device."""
        if isinstance(device, torch.dtype) or (isinstance(device, str) and named(device)):
            raise ArgumentError(f"to() takes a device. For values, call dequantize({device!r}).")
        return mapped(self, lambda t: as_bytes(t).to(device, None, non_blocking).view(t.dtype))

    def dequantize(self, dtype: object = None) -> Tensor:
        """The values, by default in the dtype that they were made from."""
        dtype = self.dtype if dtype is None else wide_float(dtype, "dtype")
        layout = layout_of(self.shape, self.scheme, self.axis, memory_order(self.data))
        data = layout.to_kernel(as_bytes(self.data))
        scale, zero_point = as_bytes(self.scale), self.zero_point
        buffers = Buffers(
            data.new_empty(layout.matrix, dtype=dtype),
            data.view(*layout.matrix[:2], -1) if data.numel() else data,
            scale.contiguous() if self.swizzled else layout.to_kernel(scale),
            None if zero_point is None else layout.to_kernel(as_bytes(zero_point)),
            self.global_scale,
        )
        operators.dequantize(*buffers, *layout.job(self.scheme, "given", False, self.swizzled))
        return layout.from_kernel(buffers.values, self.shape)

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
            plain = as_bytes(with_swizzle(self, False).scale)
            changes |= {"scale": (plain + (plain < 255)).view(self.scale.dtype), "swizzled": False}
        else:
            changes["global_scale"] = codes.new_full((), 2.0, dtype=torch.float32)
        second = "global_scale" in changes
        scheme = Scheme("e4m3fnuz", old.block, old.scale, second)
        return with_swizzle(replaced(self, scheme=scheme, **changes), self.swizzled)

    def __repr__(self) -> str:
        axis = f", axis={self.axis}" if self.scheme.block else ""
        return (
            f"QuantizedTensor({self.scheme}, shape={tuple(self.shape)}{axis}, dtype={self.dtype}, "
            f"device='{self.device}'{', swizzled=True' * self.swizzled})"
        )

    def __getstate__(self) -> dict[str, Any]:
        # Bytes, because torch's plain pickle and deepcopy do not know every narrow dtype.
        state = {name: getattr(mapped(self, as_bytes), name) for name in TENSORS + _FACTS}
        plain = {"scheme": to_fields(self.scheme), "shape": tuple(self.shape)}
        return state | plain | {"version": _STORED_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        if (version := fields.pop("version", None)) != _STORED_VERSION:
            raise ArgumentError(
                f"This QuantizedTensor was stored in format {version}. Upgrade dtype_bridge."
            )
        fields["scheme"] = Scheme(**fields["scheme"])
        QuantizedTensor.__init__(self, **fields)


def _codes(tensor: Tensor, record: Format, role: str) -> Tensor:
    """A user's tensor in the dtype that we hold this format in."""
    wanted = holder(record)
    if wanted == torch.float32 and tensor.dtype in (torch.float16, torch.bfloat16):
        return tensor.detach().float()
    if tensor.dtype != wanted and (tensor.dtype != torch.uint8 or wanted == torch.float32):
        carrier = " or uint8" * (wanted not in (torch.float32, torch.uint8))
        raise ArgumentError(
            f"{role} holds {record.name}, so it must be {wanted}{carrier}, not {tensor.dtype}."
        )
    return tensor.detach().view(wanted)


def _from_number(value: float, record: Format, role: str, device: torch.device) -> Tensor:
    if record.name == "float32":
        return torch.full((), value, dtype=torch.float32, device=device)
    if record.kind == "int" and record.min <= value <= record.max and value == int(value):
        return torch.full((), int(value) % 2**record.bits, dtype=torch.uint8, device=device)
    raise ArgumentError(f"{role} must be a tensor of {record.name}, but is {value!r}.")


def _lacks(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether only axes of size 1 can be missing or extra: [N] fits [N, 1], but [1, N] does not."""
    return tensor.dim() != len(shape)


def _check_shape(tensor: Tensor, wanted: tuple[int, ...], role: str, owner: str) -> None:
    if tuple(tensor.shape) != wanted:
        raise ArgumentError(f"For {owner}, {role} has shape {wanted}, not {tuple(tensor.shape)}.")


def check_optional(scheme: Scheme, name: str, value: object, required: bool) -> None:
    if value is not None and not getattr(scheme, name):
        raise ArgumentError(f"{scheme} has no {name}, but one was given.")
    if value is None and required and getattr(scheme, name):
        raise ArgumentError(f"{scheme} needs a {name} as well.")


def _fill(q: QuantizedTensor, fields: Sequence[Any]) -> None:
    for name, value in zip(TENSORS + _FACTS, fields, strict=True):
        object.__setattr__(q, name, value)


def assembled(*fields: Any) -> QuantizedTensor:
    """From its fields in order, unchecked: a pytree's leaves need not even be tensors."""
    q = object.__new__(QuantizedTensor)
    _fill(q, fields)
    return q


def replaced(q: QuantizedTensor, **changes: Any) -> QuantizedTensor:
    return assembled(*[changes.get(name, getattr(q, name)) for name in TENSORS + _FACTS])


def tensors_of(q: QuantizedTensor) -> list[Tensor | None]:
    return [q.data, q.scale, q.global_scale, q.zero_point]


def mapped(q: QuantizedTensor, function: Callable[[Tensor], Tensor]) -> QuantizedTensor:
    tensors = [None if tensor is None else function(tensor) for tensor in tensors_of(q)]
    return assembled(*tensors, q.scheme, q.shape, q.axis, q.dtype, q.swizzled)


def with_swizzle(q: QuantizedTensor, swizzled: bool) -> QuantizedTensor:
    if q.swizzled == swizzled:
        return q
    layout = layout_of(q.shape, q.scheme, q.axis)
    if swizzled:
        return replaced(q, scale=swizzle_scales(q.scale.permute(layout.order)), swizzled=True)
    plain = unswizzle_scales(q.scale, layout.arranged(layout.grid))
    return replaced(q, scale=layout.from_kernel(plain, layout.grid), swizzled=False)


def permuted(q: QuantizedTensor, order: list[int]) -> QuantizedTensor:
    others = [axis for axis in order if axis not in axes_of(q.axis)]
    if q.swizzled and others != sorted(others):  # The tiles would hold other rows.
        return with_swizzle(permuted(with_swizzle(q, False), order), True)
    axes = tuple([order.index(axis) for axis in axes_of(q.axis)])
    return assembled(
        q.data.permute(order),
        q.scale if q.swizzled or not q.scheme.block else q.scale.permute(order),
        q.global_scale,
        q.zero_point.permute(order)
        if q.zero_point is not None and q.scheme.block
        else q.zero_point,
        q.scheme,
        torch.Size([q.shape[axis] for axis in order]),
        axes[0] if len(axes) == 1 else axes,
        q.dtype,
        q.swizzled,
    )


def dequantize(q: QuantizedTensor, dtype: object = None) -> Tensor:
    """The values of `q`, by default in the dtype that they were made from."""
    if not isinstance(q, QuantizedTensor):
        raise ArgumentError(f"dequantize takes a QuantizedTensor, not a {type(q).__name__}.")
    return q.dequantize(dtype)


def _present(scheme: Scheme) -> list[str]:
    return [name for name in TENSORS if name in TENSORS[:2] or getattr(scheme, name)]


def _flatten(q: QuantizedTensor) -> tuple[list[Any], tuple[Any, ...]]:
    facts = q.scheme, q.shape, q.axis, q.dtype, q.swizzled
    return [getattr(q, name) for name in _present(q.scheme)], facts


def _flatten_with_keys(q: QuantizedTensor) -> tuple[list[Any], tuple[Any, ...]]:
    keyed = [(_pytree.GetAttrKey(name), getattr(q, name)) for name in _present(q.scheme)]
    return keyed, _flatten(q)[1]


def _unflatten(leaves: Any, facts: Any) -> QuantizedTensor:
    found = dict(zip(_present(facts[0]), leaves, strict=True))
    return assembled(*[found.get(name) for name in TENSORS], *facts)


QuantizedTensor.__module__ = "dtype_bridge"  # The name that pickles hold.
torch.serialization.add_safe_globals([QuantizedTensor, Scheme])
_pytree.register_pytree_node(
    QuantizedTensor,
    _flatten,
    _unflatten,
    serialized_type_name="dtype_bridge.QuantizedTensor",
    flatten_with_keys_fn=_flatten_with_keys,
)
