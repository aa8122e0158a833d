"""The fields of a QuantizedTensor, and what follows from them alone.

Views, joins and `quantize` are written against this class, and QuantizedTensor's methods call them.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from dtype_bridge._compat.torch import suggest_memory_format
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.dtypes.registry import named
from dtype_bridge.tensors.gradients import blank_proxy, check_is_current, is_recording
from dtype_bridge.tensors.kernels import backends
from dtype_bridge.tensors.kernels.job import Buffers, Job
from dtype_bridge.tensors.layout import Axis, Layout, layout_of
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.spec import QuantizedSpec
from dtype_bridge.tensors.storage import as_bytes, format_of, memory_order, wide_float

TENSORS = ("data", "scale", "global_scale", "zero_point")
_FIELDS = (*TENSORS, *QuantizedSpec._fields, "_spec", "_links")


class Links(NamedTuple):
    """What ties a QuantizedTensor to the tensor that it came from."""

    proxy: Tensor | None = None  # See gradients.py.
    shared: tuple[str, ...] = ()  # The fields that also scale values outside this view.
    is_copy: bool = False  # It stands for a view that could not be had, so it refuses writes.
    # The `image_formats` of what it was made from, if the scheme may have moved the codes.
    source_formats: tuple[torch.memory_format, torch.memory_format] | None = None


def _decoding(
    spec: QuantizedSpec, batch_dims: int, apart: int | None, memory: tuple[int, ...]
) -> tuple[Layout, Job]:
    layout = layout_of(spec.shape, spec.scheme, spec.axis, batch_dims, apart, memory)
    return layout, layout.job(spec.scheme, "given", find_global=False, swizzled=spec.swizzled)


_cached_decoding = functools.lru_cache(maxsize=4096)(_decoding)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class QuantizedBase:
    data: Tensor
    scale: Tensor
    global_scale: Tensor | None
    zero_point: Tensor | None
    scheme: Scheme
    shape: torch.Size
    axis: Axis
    dtype: torch.dtype  # Of the values that it was made from.
    swizzled: bool
    _spec: QuantizedSpec = field(init=False)  # The five fields above.
    _links: Links | None = field(init=False)

    @classmethod
    def _assemble(
        cls,
        spec: QuantizedSpec,
        data: Tensor,
        scale: Tensor,
        global_scale: Tensor | None = None,
        zero_point: Tensor | None = None,
        links: Links | None = None,
    ) -> Self:
        """Checks nothing: a pytree's leaves need not even be tensors."""
        q = object.__new__(cls)
        q._fill(spec, (data, scale, global_scale, zero_point), links)
        return q

    def _fill(
        self, spec: QuantizedSpec, tensors: Sequence[Tensor | None], links: Links | None
    ) -> None:
        fields = zip(_FIELDS, (*tensors, *spec, spec, links), strict=True)
        if torch.compiler.is_compiling():  # It follows this, but not the quicker way below.
            for name, value in fields:
                object.__setattr__(self, name, value)
        else:
            vars(self).update(fields)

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

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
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
        apart = self.scale.dim() - 1 if self.swizzled else None
        find = _cached_decoding if backends.is_eager(self.data) else _decoding
        layout, job = find(self._spec, self.batch_dims, apart, tuple(memory_order(self.data)))
        data = layout.to_kernel(as_bytes(self.data))
        scale, zero_point, global_scale = as_bytes(self.scale), self.zero_point, self.global_scale
        buffers = Buffers(
            data.new_empty(layout.arranged(self.shape or (1,)), dtype=dtype),
            data,
            scale.contiguous() if self.swizzled else layout.to_kernel(scale),
            None if zero_point is None else layout.to_kernel(as_bytes(zero_point)),
            None if global_scale is None else global_scale.contiguous(),
        )
        backends.dequantize(buffers, job)
        values = layout.from_kernel(buffers.values) if self.shape else buffers.values.view(())
        proxy = self._proxy
        return values if proxy is None else values.add_(proxy)

    def _layout(self, memory: Sequence[int] | None = None) -> Layout:
        apart = self.scale.dim() - 1 if self.swizzled else None
        return layout_of(self.shape, self.scheme, self.axis, self.batch_dims, apart, memory)

    def _with(self, **changes: Any) -> Self:
        """Returns it with some fields replaced, unchecked."""
        spec = QuantizedSpec(
            *[changes.get(name, getattr(self, name)) for name in QuantizedSpec._fields]
        )
        data, scale, global_scale, zero_point = [
            changes.get(name, getattr(self, name)) for name in TENSORS
        ]
        links = changes.get("_links", self._links)
        return self._assemble(spec, data, scale, global_scale, zero_point, links)

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        tensors = zip(TENSORS, tensors_of(self), strict=True)
        return self._with(**{name: function(part) for name, part in tensors if part is not None})

    @property
    def _proxy(self) -> Tensor | None:
        """What takes the gradient of the values, if one is being recorded."""
        if self._links is None or self._links.proxy is None or not is_recording():
            return None
        check_is_current(self._links.proxy)
        return self._links.proxy

    def _linked(self, **changes: Any) -> Self:
        return self._with(_links=(self._links or Links())._replace(**changes))

    def _with_proxy(
        self, sources: Sequence["QuantizedBase"], function: Callable[..., Tensor]
    ) -> Self:
        """`function` does to the sources' proxies what was done to their values."""
        if all([q._proxy is None for q in sources]):
            return self if self._links is None else self._linked(proxy=None)
        proxies = [
            blank_proxy(q.data, q.shape, q.dtype) if q._proxy is None else q._proxy for q in sources
        ]
        return self._linked(proxy=function(*proxies))

    def __repr__(self) -> str:
        axis = f", axis={self.axis}" if self.scheme.block else ""
        swizzled = ", swizzled=True" if self.swizzled else ""
        return (
            f"QuantizedTensor({self.scheme}, shape={tuple(self.shape)}{axis}, dtype={self.dtype}, "
            f"device='{self.device}'{swizzled})"
        )


Quantized = TypeVar("Quantized", bound=QuantizedBase)


def tensors_of(q: QuantizedBase) -> list[Tensor | None]:
    return [q.data, q.scale, q.global_scale, q.zero_point]


def image_formats(x: Tensor) -> tuple[torch.memory_format, torch.memory_format]:
    """Returns the memory format of `x` as a batch of images, and as one image."""
    if x.is_contiguous() and x.dim() < 4:
        return torch.contiguous_format, torch.contiguous_format
    return suggest_memory_format(x), suggest_memory_format(x[None])


def formats_of_codes(q: QuantizedBase) -> tuple[torch.memory_format, torch.memory_format]:
    """Returns their `image_formats`. A layout that blocks or packing dictate does not count."""
    if q.scheme.block or format_of(q.scheme.element).bits < 8:
        return torch.contiguous_format, torch.contiguous_format
    return image_formats(as_bytes(q.data))


def tensor_names(scheme: Scheme) -> list[str]:
    """Returns the fields that hold a tensor under this scheme."""
    is_present = True, True, scheme.global_scale, scheme.zero_point
    return [name for name, present in zip(TENSORS, is_present, strict=True) if present]
