"""A QuantizedTensor's values in another shape or another order in memory. Nothing is rounded.

A result shares all of its source's memory or none. If it shared the codes alone, a write to either
tensor would leave the other with new codes under old scales.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.base import TENSORS, Quantized, QuantizedBase
from dtype_bridge.tensors.gradients import own_proxy
from dtype_bridge.tensors.kernels.backends import is_eager
from dtype_bridge.tensors.layout import as_axis, axes_of, block_extents, layout_of
from dtype_bridge.tensors.schemes import with_block
from dtype_bridge.tensors.storage import as_bytes, format_of, pack_size
from dtype_bridge.tensors.swizzle import swizzle_scales, unswizzle_scales

WAY_OUT = "Or dequantize it, and quantize the result."


def on_bytes(tensor: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """torch has few operators for low-precision dtypes, and all of them for uint8."""
    return None if tensor is None else function(as_bytes(tensor)).view(tensor.dtype)


def extents_of(q: QuantizedBase) -> list[int]:
    return block_extents(q.shape, q.scheme, q.axis, q.batch_dims)


def pack_along(q: QuantizedBase, axis: int) -> int:
    """The fewest codes along this axis that fill whole bytes."""
    return pack_size(format_of(q.scheme.element).bits) if axis == axes_of(q.axis)[-1] else 1


def tiling_of(q: QuantizedBase) -> int | None:
    """How many leading axes are swizzled matrix by matrix. None if the scales are plain."""
    return q.scale.dim() - 1 if q.swizzled else None


def retiled(q: Quantized, apart: int | None) -> Quantized:
    """With this `tiling_of`. The codes are shared, so only the library's own temporaries use it."""
    if apart is not None:
        apart = max(min(apart, q.ndim - 2), q.batch_dims, 0)
    if tiling_of(q) == apart:
        return q
    old, scale = q._layout(), q.scale
    new = layout_of(q.shape, q.scheme, q.axis, q.batch_dims, apart)
    if q.swizzled and apart is not None and old.matrix[1] % 128 == new.matrix[1] % 128 == 0:
        return q._with(scale=on_bytes(scale, lambda t: t.reshape(new.scale_shape(True))))
    if q.swizzled:
        scale = unswizzle_scales(scale, old.tiled_grid).view(old.arranged(old.grid))
        scale = old.from_kernel(scale)
    if apart is not None:
        scale = swizzle_scales(on_bytes(scale, new.to_kernel).view(new.tiled_grid))
    return q._with(scale=scale, swizzled=apart is not None)


def _packed_copy(q: QuantizedBase) -> Tensor:
    """A copy of the codes. Those of fewer than 8 bits have to stay adjacent along their axis."""
    axis = axes_of(q.axis)[-1]
    if pack_along(q, axis) == 1:
        return on_bytes(q.data, torch.clone)
    dense = torch.contiguous_format
    return on_bytes(
        q.data, lambda t: t.movedim(axis, -1).clone(memory_format=dense).movedim(-1, axis)
    )


def packed_in_order(q: Quantized) -> Quantized:
    """After an operator that copied the codes into its own order."""
    axis = axes_of(q.axis)[-1]
    return (
        q._with(data=_packed_copy(q)) if pack_along(q, axis) > 1 and q.data.stride(axis) != 1 else q
    )


def cloned(q: Quantized) -> Quantized:
    scales = q._with(data=None)._map(lambda t: on_bytes(t, torch.clone))
    return scales._with(data=_packed_copy(q), _links=None)._with_proxy([q], own_proxy)


def separated(source: Quantized, result: Quantized) -> Quantized:
    """The result if it shares all of the source's memory, or else a copy that shares none."""
    if result is source:
        return result
    if not torch.compiler.is_compiling():
        pairs = [(getattr(source, name), getattr(result, name)) for name in ("data", "scale")]
        if all(old.untyped_storage() is new.untyped_storage() for old, new in pairs):
            return result
    return cloned(result)


def _share_of_storage(tensor: Tensor) -> float:
    return tensor.nbytes / max(tensor.untyped_storage().nbytes(), 1)


def noting_shared_scales(q: Quantized) -> Quantized:
    """For a tensor that another library may have cut out of a larger one.

    A scale that covers more of its memory than the codes do of theirs also serves other codes.
    """
    if not is_eager(q.data):
        return q
    codes = _share_of_storage(q.data)
    scales = {name: getattr(q, name) for name in TENSORS[1:]}
    shared = [name for name, t in scales.items() if t is not None and _share_of_storage(t) > codes]
    return q._linked(shared=tuple(shared)) if shared and codes < 1 else q


def contiguous(q: Quantized) -> Quantized:
    axis = axes_of(q.axis)[-1]
    packed = pack_along(q, axis) > 1
    layout = q._layout()

    def dense(tensor: Tensor) -> Tensor:
        in_order = packed and tensor.dim() == q.ndim and not (q.swizzled and tensor is q.scale)
        return tensor.permute(layout.order) if in_order and q.ndim else tensor

    if all([t is None or dense(t).is_contiguous() for t in (q.data, q.scale, q.zero_point)]):
        return q

    def packed_densely(tensor: Tensor) -> Tensor:
        laid_out = on_bytes(dense(tensor), Tensor.contiguous)
        return laid_out if dense(tensor) is tensor else layout.from_kernel(laid_out)

    return cloned(q._map(packed_densely))


def permuted(q: Quantized, order: list[int]) -> Quantized:
    if order[: q.batch_dims] != list(range(q.batch_dims)):
        raise ArgumentError(
            f"Axes with a tensor-level scale for each index stay in front. {WAY_OUT}"
        )
    others = [axis for axis in order if axis not in axes_of(q.axis)]
    if q.swizzled and others != sorted(others):  # The tiles would hold other rows.
        moved = retiled(permuted(retiled(q, None), order), tiling_of(q))
        return cloned(moved)._linked(is_copy=True)
    gridded = bool(q.scheme.block)
    zero = q.zero_point
    return q._with(
        data=q.data.permute(order),
        scale=q.scale.permute(order) if gridded and not q.swizzled else q.scale,
        zero_point=zero.permute(order) if gridded and zero is not None else zero,
        shape=torch.Size([q.shape[axis] for axis in order]),
        axis=as_axis([order.index(axis) for axis in axes_of(q.axis)]),
    )._with_proxy([q], lambda proxy: proxy.permute(order))  # fmt: skip


def _resolved(sizes: Any, old: Sequence[int]) -> list[int]:
    """A user's shape, with its -1 filled in."""
    sizes = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    if all(isinstance(n, int | torch.SymInt) or hasattr(n, "__index__") for n in sizes):
        shape = [n if isinstance(n, int | torch.SymInt) else operator.index(n) for n in sizes]
        known = math.prod([n for n in shape if n != -1])
        if len([n for n in shape if n == -1]) == 1 and known > 0:
            shape = [math.prod(old) // known if n == -1 else n for n in shape]
        if all(n >= 0 for n in shape) and math.prod(shape) == math.prod(old):
            return shape  # type: ignore[return-value]
    raise ArgumentError(f"A tensor of shape {tuple(old)} cannot be reshaped to {tuple(sizes)}.")


def _moved_axes(q: QuantizedBase, old: Sequence[int], new: Sequence[int]) -> list[int] | None:
    """The axes of the new shape that the blocks and the packing run along, if they stay whole."""
    extents, axes = extents_of(q), axes_of(q.axis)
    before, after = ([math.prod(sizes[n + 1 :]) for n in range(len(sizes))] for sizes in (old, new))

    def match(axis: int, multiple: int) -> int | None:
        fits = [n for n in range(len(new)) if after[n] == before[axis]]
        equal = [n for n in fits if new[n] == old[axis]]
        whole = [n for n in fits if multiple and new[n] % multiple == old[axis] % multiple == 0]
        if equal:
            return equal[-1]
        return whole[0] if whole else None

    pack = pack_along(q, axes[-1])
    if not q.scheme.block:
        matches = [match(axes[-1], pack) if pack > 1 else len(new) - 1]
    else:
        multiples = [
            0 if extents[n] == -1 else math.lcm(extents[n], pack_along(q, n)) for n in axes
        ]
        matches = [match(axis, multiple) for axis, multiple in zip(axes, multiples, strict=True)]
    if (
        None in matches
        and q.scheme.block == (-1,)
        and list(axes) == list(range(axes[0], axes[-1] + 1))
    ):
        # A row may be spread over any run of axes.
        inner, outer = before[axes[-1]], before[axes[0]] * old[axes[0]]
        run = [n for n in range(len(new)) if after[n] >= inner and after[n] * new[n] <= outer]
        run = [n for n in run if new[n] > 1]
        if (
            run
            and math.prod([new[n] for n in run]) * inner == outer
            and match(axes[-1], pack) is not None
        ):
            return run
    return None if None in matches or len(set(matches)) < len(matches) else matches  # type: ignore[return-value]


def with_row_blocks(q: Quantized) -> Quantized:
    """A vector in 2-D blocks has only their second size, and keeps that as it gains axes."""
    is_lone_row = len(q.scheme.block) > len(axes_of(q.axis))
    return q._with(scheme=with_block(q.scheme, q.scheme.block[1])) if is_lone_row else q


def with_row_scales(q: Quantized, width: int | None = None) -> Quantized:
    """With each scale repeated for the rows of its tile, and for each `width` values along them.

    The last of its axes becomes the only one. The codes are shared, as by `retiled`.
    """
    if len(q.scheme.block) != 2 and (width is None or q.scheme.block == (width,)):
        return q
    q, axis, extents = retiled(q, None), axes_of(q.axis)[-1], extents_of(q)
    finer = q._with(scheme=with_block(q.scheme, width or extents[axis]), axis=axis)

    def repeated(grid: Tensor) -> Tensor:
        for dim, (old, new) in enumerate(zip(extents, extents_of(finer), strict=True)):
            if old != new:
                count = -(-q.shape[dim] // new)
                grid = grid.repeat_interleave(count if old == -1 else old // new, dim)
                grid = grid.narrow(dim, 0, count)
        return grid

    return finer._with(
        scale=on_bytes(q.scale, repeated), zero_point=on_bytes(q.zero_point, repeated)
    )


def regrouped(q: Quantized, shape: Sequence[int]) -> Quantized:
    """`reshape` for the library's own temporaries, which may share the codes and not the scales."""
    if tuple(shape) == tuple(q.shape):
        return q
    q, old, new = with_row_blocks(q), q.shape or (1,), tuple(shape) or (1,)
    axes = _moved_axes(q, old, new)
    if axes is None and 0 in old:
        axes = list(range(len(new)))[-len(axes_of(q.axis)) :]
    entries, batch_dims = math.prod(old[: q.batch_dims]), 0
    if axes is not None and entries != 1:
        counts = [n for n in range(1, min(axes) + 1) if math.prod(new[:n]) == entries]
        axes, batch_dims = (axes, counts[0]) if counts else (None, 0)
    if axes is None:
        raise ArgumentError(
            f"Reshaping {q.scheme} from {tuple(q.shape)} to {tuple(shape)} would split its blocks "
            f"or bytes along axis {q.axis}, or join values with different scales. Keep that axis, "
            f"or cut it at whole blocks. {WAY_OUT}"
        )
    source, apart = q, None
    if q.swizzled:
        apart = max(len(new) - 2 if tiling_of(q) else 0, batch_dims)
    layout = layout_of(new, q.scheme, as_axis(axes), batch_dims, apart)
    if q.swizzled:
        rows, columns = q._layout().matrix[1:]
        same_rows = rows == layout.matrix[1] or rows % 128 == layout.matrix[1] % 128 == 0
        last = q.axis == len(old) - 1 and axes == [len(new) - 1]
        q = q if last and same_rows and columns == layout.matrix[2] else retiled(q, None)

    def fitted(tensor: Any, sizes: Sequence[int]) -> Any:
        if 0 in old:
            return on_bytes(tensor, lambda t: t.new_ones(sizes))
        return on_bytes(tensor, lambda t: t.reshape(sizes))

    result = q._with(
        data=fitted(q.data, layout.data),
        scale=fitted(q.scale, layout.scale_shape(q.swizzled)),
        zero_point=fitted(q.zero_point, layout.grid),
        global_scale=fitted(q.global_scale, new[:batch_dims]),
        shape=torch.Size(shape),
        axis=as_axis(axes),
    )
    return retiled(packed_in_order(result), apart)._with_proxy(
        [source], lambda proxy: proxy.reshape(shape)
    )


def reshaped(q: Quantized, sizes: Any) -> Quantized:
    result = regrouped(q, _resolved(sizes, q.shape))
    kept = separated(q, result)
    return kept._linked(is_copy=True) if kept is not result and q.swizzled else kept
