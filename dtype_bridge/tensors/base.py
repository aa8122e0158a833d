"""The fields of a QuantizedTensor, and what follows from them alone.

Views, joins and `quantize` are written against this class, and QuantizedTensor's methods call them.

Swizzled scales are block scales stored in the 128 x 4 tiles that tensor cores read. A proxy is a
tensor of -0 in the shape of the values. It receives their gradient, since codes cannot.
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
from dtype_bridge.tensors.storage import as_bytes, format_of, high_precision_dtype, memory_order

TENSORS = ("data", "scale", "global_scale", "zero_point")
SCALE_FIELDS = ("scale", "global_scale", "zero_point")
_FIELDS = (*TENSORS, *QuantizedSpec._fields, "_spec", "_links")


class Links(NamedTuple):
    """What ties a QuantizedTensor to the tensor that it came from."""

    proxy: Tensor | None = None  # A tensor of -0 that receives the gradient: see gradients.py.
    shared: tuple[str, ...] = ()  # The fields that also scale values outside this view.
    is_copy: bool = False  # A copy that was returned in place of a view. It refuses writes.
    # The `image_formats` of what it was made from, if the scheme may have moved the codes.
    source_formats: tuple[torch.memory_format, torch.memory_format] | None = None


def _layout_and_job(
    spec: QuantizedSpec,
    batch_dims: int,
    tiled_batch_rank: int | None,
    axes_by_stride: tuple[int, ...],
) -> tuple[Layout, Job]:
    """Returns the layout and the kernel job with which a tensor is dequantized.

    `tiled_batch_rank` is None for plain scales. Swizzled scales have the shape [*batch, bytes], and
    it is the length of that batch: for values [experts, N, K], it is 1 if each expert has its own
    tiles, and 0 if all rows are tiled as one matrix.

    `axes_by_stride` lists the axes of the codes from the largest stride to the smallest, such as
    (0, 2, 3, 1) for channels-last.
    """
    layout = layout_of(
        spec.shape, spec.scheme, spec.axis, batch_dims, tiled_batch_rank, axes_by_stride
    )
    return layout, layout.job(spec.scheme, rule="given", find_global=False, swizzled=spec.swizzled)


_cached_layout_and_job = functools.lru_cache(maxsize=4096)(_layout_and_job)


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
        """Makes an instance with no checks: a pytree's leaves need not even be tensors."""
        q = object.__new__(cls)
        q._fill(spec, (data, scale, global_scale, zero_point), links)
        return q

    def _fill(
        self, spec: QuantizedSpec, tensors: Sequence[Tensor | None], links: Links | None
    ) -> None:
        """Sets every field of the frozen instance. `tensors` are in the order of `TENSORS`."""
        # `_FIELDS` names the four tensors, each field of the spec, the spec itself, and the links.
        fields = zip(_FIELDS, (*tensors, *spec, spec, links), strict=True)
        if torch.compiler.is_compiling():  # It cannot trace the quicker vars().update().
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
        # With no blocks, `scale` itself is the tensor-level scale.
        return 0 if self.scheme.block else self.scale.dim()

    @property
    def nbytes(self) -> int:
        """The bytes of the codes, scales and zero points together."""
        return sum(t.numel() * t.dtype.itemsize for t in tensors_of(self) if t is not None)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """Returns the same codes and scales on another device."""
        # A dtype, or the name of one, is refused.
        if isinstance(device, torch.dtype) or (isinstance(device, str) and named(device)):
            raise ArgumentError(f"to() takes a device. For values, call dequantize({device!r}).")
        # `None` keeps the dtype. The codes travel as bytes, which every device takes.
        moved = self._map(lambda t: as_bytes(t).to(device, None, non_blocking).view(t.dtype))
        if moved.device == self.device:
            return self
        # The copy shares no memory, so its links are reset. Its gradient still reaches `self`.
        return moved._with(_links=None)._with_proxy([self], lambda proxy: proxy.to(device))

    def dequantize(self, dtype: object = None) -> Tensor:
        """Returns the values, by default in the dtype that they were made from."""
        dtype = self.dtype if dtype is None else high_precision_dtype(dtype, "dtype")
        # Swizzled scales are [*batch, bytes], and each matrix of that batch has its own tiles.
        tiled_batch_rank = self.scale.dim() - 1 if self.swizzled else None
        # A traced tensor may have symbolic sizes, so only an eager one uses the cache.
        prepare = _cached_layout_and_job if backends.is_eager(self.data) else _layout_and_job
        axes_by_stride = tuple(memory_order(self.data))
        # `layout` permutes axes to and from the kernels' order, and `job` tells them what to do.
        layout, job = prepare(self._spec, self.batch_dims, tiled_batch_rank, axes_by_stride)

        # The kernels take contiguous tensors with the quantized axes last.
        data = layout.to_kernel(as_bytes(self.data))
        scale = as_bytes(self.scale)
        scale = scale.contiguous() if self.swizzled else layout.to_kernel(scale)
        zero_point = None
        if self.zero_point is not None:
            zero_point = layout.to_kernel(as_bytes(self.zero_point))
        global_scale = None if self.global_scale is None else self.global_scale.contiguous()
        kernel_shape = layout.arranged(self.shape or (1,))  # A scalar is held as a vector.
        values = data.new_empty(kernel_shape, dtype=dtype)
        # The kernel fills `values`, whose axes then go back to the tensor's own order.
        backends.dequantize(Buffers(values, data, scale, zero_point, global_scale), job)

        values = layout.from_kernel(values) if self.shape else values.view(())
        # The proxy is all -0, so adding it changes no value and only connects the gradient.
        proxy = self._proxy
        return values if proxy is None else values.add_(proxy)

    def _layout(self, memory: Sequence[int] | None = None) -> Layout:
        """Returns how the kernels see this tensor, and the shapes of its codes and scales.

        `memory` lists the axes from the largest stride to the smallest. The kernels keep that order
        if the scheme allows any.
        """
        # Swizzled scales have the shape [*batch, bytes].
        tiled_batch_rank = self.scale.dim() - 1 if self.swizzled else None
        return layout_of(
            self.shape, self.scheme, self.axis, self.batch_dims, tiled_batch_rank, memory
        )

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
        """Returns it with `function` applied to the codes and to each tensor of scales."""
        tensors = zip(TENSORS, tensors_of(self), strict=True)
        return self._with(**{name: function(part) for name, part in tensors if part is not None})

    @property
    def _proxy(self) -> Tensor | None:
        """What takes the gradient of the values, or None if none is being recorded.

        It raises if the values were overwritten through another view.
        """
        if self._links is None or self._links.proxy is None or not is_recording():
            return None
        check_is_current(self._links.proxy)
        return self._links.proxy

    def _linked(self, **changes: Any) -> Self:
        """Returns it with some fields of its `Links` replaced."""
        links = self._links or Links()
        return self._with(_links=links._replace(**changes))

    def _with_proxy(
        self, sources: Sequence["QuantizedBase"], function: Callable[..., Tensor]
    ) -> Self:
        """Returns it with a gradient that reaches the `sources` from which it was made.

        `function` takes one gradient proxy for each source, and repeats on them the operation that
        made this tensor: after `cat`, it is `torch.cat`. A source that has no proxy gets a blank
        one.
        """
        # No source has a gradient, so any proxy that it took over from one is dropped.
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
    """Returns the fields that `TENSORS` names, with None for those that the scheme lacks."""
    return [q.data, q.scale, q.global_scale, q.zero_point]


def image_formats(x: Tensor) -> tuple[torch.memory_format, torch.memory_format]:
    """Returns the memory format of `x`, such as channels-last, and that of `x[None]`.

    A convolution may take `x` as a batch of images or as one image, so both are given.
    """
    if x.is_contiguous() and x.dim() < 4:  # A shortcut: this is never channels-last.
        return torch.contiguous_format, torch.contiguous_format
    return suggest_memory_format(x), suggest_memory_format(x[None])


def formats_of_codes(q: QuantizedBase) -> tuple[torch.memory_format, torch.memory_format]:
    """Returns the memory format of the codes as a batch of images, and as one image.

    Codes in blocks or packed into bytes have the order that the scheme needs, which says nothing
    about that of the values. For them, both formats are contiguous.
    """
    if q.scheme.block or format_of(q.scheme.element).bits < 8:
        return torch.contiguous_format, torch.contiguous_format
    return image_formats(as_bytes(q.data))


def tensor_names(scheme: Scheme) -> list[str]:
    """Returns the fields that hold a tensor under this scheme."""
    names = ["data", "scale"]
    if scheme.global_scale:
        names.append("global_scale")
    if scheme.zero_point:
        names.append("zero_point")
    return names


def tensor_level_fields(scheme: Scheme) -> tuple[str, ...]:
    """Returns the names of the fields that, if present, hold one number for a whole tensor.

    With blocks, that is only the global scale. With none, it is the scale and zero point too.
    """
    return ("global_scale",) if scheme.block else SCALE_FIELDS
