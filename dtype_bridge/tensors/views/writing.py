"""copy_: new values at a QuantizedTensor's old addresses.

A tensor's `_links` tie it to the tensor that it came from. `shared` names the scales that also
serve values outside this view, `is_copy` marks a copy that was returned in place of a view, and the
proxy is the tensor that carries its gradient. `_proxy` is None if no gradient is being recorded.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from dtype_bridge._compat.torch import assert_without_waiting
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors import gradients
from dtype_bridge.tensors.base import Quantized, QuantizedBase, tensor_level_fields, tensor_names
from dtype_bridge.tensors.kernels import backends
from dtype_bridge.tensors.scaling import ScaleOptions, scaled_and_rounded
from dtype_bridge.tensors.storage import as_bytes, check_tensor, format_of, with_trailing_axes
from dtype_bridge.tensors.views import shapes
from dtype_bridge.tensors.views.joining import require_equal

_WARNING_DIVISOR = 3  # A write warns of an error above a third of its largest value.


def _would_be_clipped(values: Tensor, quantize: Callable[[Tensor], QuantizedBase]) -> Tensor:
    """Returns whether any value lies further outside the scales' reach than rounding explains.

    `quantize` quantizes under the fixed scales. The result is a tensor of one bool.
    """
    # Huge values saturate, which shows how far the scales reach.
    huge = torch.full_like(values, torch.finfo(values.dtype).max)
    saturated = quantize(huge)
    highest = saturated.dequantize()
    lowest = quantize(-huge).dequantize()
    element = format_of(saturated.element_type)
    if element.kind == "int":
        half_step = (highest - lowest) / (2 * (element.max - element.min))
    else:
        # The largest float is nearly 2 x 2**e, where a step is eps x 2**e. Half of that step is
        # therefore about eps / 4 of the largest value.
        half_step = highest * (element.eps / 4)
    is_outside = (values > highest + half_step) | (values < lowest - half_step)
    return (is_outside & values.isfinite()).any()


def _kept_scale_sentence(field: str) -> str:
    """Returns how the messages about a shared scale begin."""
    return f"This view keeps the {field} that it shares with the rest of its tensor"


def _warn_if_coarse(result: QuantizedBase, values: Tensor, field: str) -> None:
    """Warns if `result` is far from the float32 `values`, under the shared scale named `field`."""
    error = (result.dequantize(torch.float32) - values).abs().max()
    largest = values.abs().max()
    if error > largest / _WARNING_DIVISOR:
        warnings.warn(
            f"{_kept_scale_sentence(field)}. Under it, these values of up to {largest:.3g} are off "
            f"by up to {error:.3g}.",
            stacklevel=5,  # The caller of copy_.
        )


def _quantized_like(q: Quantized, x: Tensor, shared_fields: tuple[str, ...]) -> Quantized:
    """Returns `x` quantized in the scheme of `q`, reusing the scales that `q` may not change.

    `shared_fields` names those, such as ("global_scale",) for a slice of an NVFP4 tensor. It raises
    if they would clip a value. On the CPU, it also warns if they are far too coarse.
    """
    check_tensor(x, "other")
    unswizzled = shapes.with_plain_scales(q)
    kept_scales = {name: getattr(unswizzled, name) for name in shared_fields}
    options = ScaleOptions(**kept_scales)

    def quantized(values: Tensor) -> Quantized:
        return scaled_and_rounded(type(q), values, q.scheme, q.axis, q.batch_dims, options)

    result = quantized(x.to(q.device))
    if not shared_fields or not x.numel():
        return result
    values = x.detach().to(q.device, torch.float32)
    field = shared_fields[0]  # The messages name only the first.
    refusal = (
        f"{_kept_scale_sentence(field)}, and under it the new values would be clipped. Quantize "
        "the whole tensor again, or to clip on purpose, write "
        f"quantize(x, q.scheme, q.axis, {field}=view.{field})."
    )
    is_clipped = _would_be_clipped(values, quantized)
    can_read_without_sync = values.is_cpu and backends.is_eager(values)
    # Reading the result would wait for the device or break a trace, so the device asserts it.
    if not can_read_without_sync:
        assert_without_waiting(~is_clipped, refusal)
        return result
    if is_clipped:
        raise ArgumentError(refusal)
    _warn_if_coarse(result, values, field)
    return result


def _laid_out_like(q: QuantizedBase, other: QuantizedBase) -> QuantizedBase:
    """Returns `other` on the device of `q`, with tensors of the same shapes.

    It raises if `other` has another scheme or axis, or more `batch_dims`.
    """
    # The axis matters only to blocks and to packed codes.
    has_other_axis = shapes.depends_on_axis(q) and other.axis != q.axis
    if other.scheme != q.scheme or has_other_axis or other.batch_dims > q.batch_dims:
        raise ArgumentError(
            f"copy_ moves codes, so it needs the layout of {q}, not that of {other}. "
            "Convert it first with quantize(other, q.scheme, q.axis)."
        )
    # `other` may have one tensor-level scale where `q` has one for each tensor of a batch.
    for name in tensor_level_fields(q.scheme):
        if (tensor := getattr(other, name)) is not None:
            shape = getattr(q, name).shape
            expanded = with_trailing_axes(tensor, len(shape)).expand(shape)
            other = other._with(**{name: expanded})
    # Its scales are swizzled, or not, as those of `q` are.
    return shapes.with_scale_tiles(other.to(q.device), shapes.tile_batch_dims_of(q))


def check_unexpanded(targets: list[Tensor]) -> None:
    """Refuses tensors in which several entries have one address."""
    for target in targets:
        for size, stride in zip(target.shape, target.stride(), strict=True):
            if size > 1 and stride == 0:
                raise ArgumentError(
                    "This tensor is expanded, so its values cannot differ. clone() it."
                )


def _copy_eagerly(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source to its target, even where the two overlap.

    The first of each list is the codes, and only those are tested for overlap. An expanded target
    is refused.
    """
    check_unexpanded(targets)
    may_overlap = sources[0].untyped_storage() is targets[0].untyped_storage()
    if may_overlap:
        sources = [as_bytes(source).clone() for source in sources]
    with torch.inference_mode():  # Only in this mode can inference tensors be written too.
        for target, source in zip(targets, sources, strict=True):
            as_bytes(target).copy_(as_bytes(source))
    # Autograd has to learn of the write, which the views as bytes did not record.
    torch.autograd.graph.increment_version(targets)


def _hand_over_gradient(q: QuantizedBase, other: QuantizedBase) -> None:
    """Makes the gradient of `q` reach the source of `other`, whose values `q` now holds.

    Other views of `q` still have the old proxy, which leads to the old values. It is retired, so
    that using them while gradients are recorded raises.
    """
    old_proxy = q._proxy
    # These are the links of `q`, with a new gradient proxy that leads to that of `other`.
    links = q._with_proxy([other], gradients.own_proxy)._links
    if old_proxy is not None:
        gradients.retire(old_proxy)
    object.__setattr__(q, "_links", links)  # The dataclass is frozen.


def _check_writable(q: QuantizedBase) -> None:
    """Refuses a write that would miss the original, or leave a gradient for the old values."""
    if q._links is not None and q._links.is_copy:
        raise ArgumentError(
            "This is a copy, of swizzled scales that have no such view or of an offloaded weight, "
            "and a write would not reach the original. Cut at multiples of 128 rows, unswizzle() "
            "first, or write to a clone()."
        )
    if torch.compiler.is_compiling():  # A traced tensor has no storage to measure.
        return
    if q._proxy is None:  # No gradient is being recorded.
        return
    is_part_of_larger_tensor = q.data.nbytes < q.data.untyped_storage().nbytes()
    if is_part_of_larger_tensor:
        raise ArgumentError(
            "This is part of a tensor whose gradient is being recorded, and that gradient would "
            "still reach the old values. Join the parts with cat(), or write under no_grad()."
        )


def _check_shared_scales(q: QuantizedBase, other: QuantizedBase, names: tuple[str, ...]) -> None:
    """Refuses an `other` that differs from `q` in a scale that also serves values outside `q`."""
    for name in names:
        message = (
            f"This view shares its {name} with the rest of its tensor, and the new one differs. "
            f"Pass the unquantized values, which are then quantized with the old {name}."
        )
        require_equal(getattr(q, name), [getattr(other, name)], message)


def overwrite(q: QuantizedBase, other: QuantizedBase | Tensor) -> None:
    """Writes `other` to the memory of `q`. Everything is checked before anything is written.

    A plain tensor is quantized first. Outside torch.compile, the gradient of `q` then reaches
    `other` and no longer the old values.
    """
    _check_writable(q)
    if getattr(other, "shape", None) != q.shape:
        shape = getattr(other, "shape", type(other).__name__)
        raise ArgumentError(f"copy_ needs a tensor of shape {tuple(q.shape)}, not {shape}.")
    # These scales also serve values outside this view, so they are compared and not written.
    shared_fields = q._links.shared if q._links else ()
    if not isinstance(other, QuantizedBase):
        other = _quantized_like(q, other, shared_fields)
    other = _laid_out_like(q, other)
    _check_shared_scales(q, other, shared_fields)

    written_fields = [name for name in tensor_names(q.scheme) if name not in shared_fields]
    targets = [getattr(q, name) for name in written_fields]
    sources = [getattr(other, name) for name in written_fields]
    if torch.compiler.is_compiling():
        for target, source in zip(targets, sources, strict=True):
            as_bytes(target).copy_(as_bytes(source))
        return
    _copy_eagerly(targets, sources)
    if torch.is_grad_enabled():
        _hand_over_gradient(q, other)
