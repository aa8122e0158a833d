"""copy_: new values at a QuantizedTensor's old addresses."""

import warnings

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.base import TENSORS, Links, Quantized, QuantizedBase
from dtype_bridge.tensors.kernels import backends
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.scaling import ScaleOptions, scaled_and_rounded
from dtype_bridge.tensors.storage import as_bytes, check_tensor
from dtype_bridge.tensors.views import shapes
from dtype_bridge.tensors.views.joining import require_equal


def _quantized_like(q: Quantized, x: Tensor, shared: tuple[str, ...]) -> Quantized:
    check_tensor(x, "other")
    plain = shapes.retiled(q, None)
    fixed = {name: getattr(plain, name) for name in shared}
    x = x.to(q.device)
    new = scaled_and_rounded(type(q), x, q.scheme, q.axis, q.batch_dims, ScaleOptions(**fixed))
    # On other devices, looking would mean waiting.
    if shared and x.is_cpu and x.numel() and backends.is_eager(x):
        values = x.detach().float()
        error, largest = (new.dequantize(torch.float32) - values).abs().max(), values.abs().max()
        if error > largest / 3:
            warnings.warn(
                f"This view keeps the {shared[0]} that it shares with the rest of its tensor. "
                f"Under it, these values of up to {largest:.3g} are off by up to {error:.3g}.",
                stacklevel=4,
            )
    return new


def overwrite(q: QuantizedBase, other: QuantizedBase | Tensor) -> None:
    """Everything is checked before anything is written."""
    links = q._links or Links()
    if links.is_copy:
        raise ArgumentError(
            "This is a copy, since swizzled scales have no such view, and a write would not reach "
            "the original. Cut at multiples of 128 rows, unswizzle() first, or write to a clone()."
        )
    is_eager = not torch.compiler.is_compiling()
    if is_eager and q._proxy is not None and q.data.nbytes < q.data.untyped_storage().nbytes():
        raise ArgumentError(
            "This is part of a tensor whose gradient is being recorded, and that gradient would "
            "still reach the old values. Join the parts with cat(), or write under no_grad()."
        )
    if getattr(other, "shape", None) != q.shape:
        shape = getattr(other, "shape", type(other).__name__)
        raise ArgumentError(f"copy_ needs a tensor of shape {tuple(q.shape)}, not {shape}.")
    if not isinstance(other, QuantizedBase):
        other = _quantized_like(q, other, links.shared)
    placed = bool(q.scheme.block) or shapes.pack_along(q, axes_of(q.axis)[-1]) > 1
    if (
        other.scheme != q.scheme
        or (placed and other.axis != q.axis)
        or other.batch_dims > q.batch_dims
    ):
        raise ArgumentError(
            f"copy_ moves codes, so it needs the layout of {q}, not that of {other}. "
            "Convert it first with quantize(other, q.scheme, q.axis)."
        )
    spread = (..., *[None] * (q.batch_dims - other.batch_dims))
    levels = ["global_scale"] if q.scheme.block else ["scale", "zero_point"]
    other = other._with(**{
        name: t[spread].expand(getattr(q, name).shape)
        for name in levels if (t := getattr(other, name)) is not None
    })  # fmt: skip
    other = shapes.retiled(other.to(q.device), shapes.tiling_of(q))
    for name in links.shared:
        message = (
            f"This view shares its {name} with the rest of its tensor, and the new one differs. "
            f"Pass the wide values, which are then quantized with the old {name}."
        )
        require_equal(getattr(q, name), [getattr(other, name)], message)
    pairs = [
        (getattr(q, name), getattr(other, name)) for name in TENSORS if name not in links.shared
    ]
    pairs = [(ours, theirs) for ours, theirs in pairs if ours is not None]
    if is_eager:
        if any(
            size > 1 and not step
            for t, _ in pairs
            for size, step in zip(t.shape, t.stride(), strict=True)
        ):
            raise ArgumentError("This tensor is expanded, so its values cannot differ. clone() it.")
        if other.data.untyped_storage() is q.data.untyped_storage():
            pairs = [(ours, as_bytes(theirs).clone()) for ours, theirs in pairs]
    for ours, theirs in pairs:
        if is_eager:
            with torch.inference_mode():  # Which may write to every kind of tensor.
                as_bytes(ours).copy_(as_bytes(theirs))
        else:
            as_bytes(ours).copy_(as_bytes(theirs))
    if is_eager:  # A view as bytes does not count its changes there.
        torch.autograd.graph.increment_version([ours for ours, _ in pairs])
    if is_eager and torch.is_grad_enabled():
        object.__setattr__(q, "_links", q._with_proxy([other], lambda proxy: proxy)._links)
