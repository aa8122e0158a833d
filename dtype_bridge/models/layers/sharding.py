"""A converted weight under tensor parallelism: where it may be cut, and how its tensors follow.

A cut is a sharding. `axis_cut_by` gives the axis that a placement shards, or None. `cut_along`
gives the same kind of placement for another axis, and for None gives Replicate. A weight's stored
tensors are its codes, its scales, and an empty tensor that holds its dtype. A tile is 128 x 4
swizzled scales.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from dtype_bridge._compat.distributed import (
    axis_cut_by,
    cut_along,
    distributed,
    is_dtensor,
    local,
    runs_of,
)
from dtype_bridge._compat.torch import parameters_of
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.layers.frozen import freeze
from dtype_bridge.models.layers.storage import (
    SWIZZLED,
    TILE_COLUMNS,
    TILE_ROWS,
    WEIGHTS,
    Sharding,
    StoredWeight,
    held,
    stored_weights,
)
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.plumbing.module_names import shown
from dtype_bridge.tensors.layout import block_extents, normalize_axis
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of, pack_size
from dtype_bridge.tensors.swizzle import swizzle_scales, unswizzle_scales

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement


def cuts_fall_on(
    unit: int, size: int, axis: int, mesh: "DeviceMesh", placements: Sequence["Placement"]
) -> bool:
    """Whether every rank's part of an axis of this size begins at a multiple of `unit`.

    `placements` says how the tensor is cut along each dimension of `mesh`. Two ranks that share 128
    values begin at 0 and 64, so a unit of 32 fits, and one of 128 does not.
    """
    # Into how many parts each cut divides this axis. One cut is among the ranks. A fused gate and
    # up projection is first cut into 2 runs, and each rank gets a slice of both.
    part_counts: list[int] = []
    for dimension, placement in enumerate(placements):
        if axis_cut_by(placement) == axis:
            part_counts += [mesh.size(dimension), runs_of(placement)]
    part_counts = [count for count in part_counts if count > 1]
    if unit == 1 or not part_counts:
        return True
    if len(part_counts) == 1:  # Only the last part may be shorter.
        return ceil_div(size, part_counts[0]) % unit == 0
    # An axis that is cut more than once has to divide evenly.
    return size % (math.prod(part_counts) * unit) == 0


def _block_sizes(entry: LayerPlan) -> list[int]:
    """Returns how many values share a scale along each axis of the weight. -1 is the whole axis.

    A Linear has [1, 32] in MXFP8, and [1, -1] with one scale per row.
    """
    scheme = entry.scheme
    assert isinstance(scheme, Scheme)
    axis = normalize_axis(entry.axis(scheme), len(entry.shape), scheme)
    return block_extents(entry.shape, scheme, axis, entry.batch_dims)


def _indivisible_size_along(entry: LayerPlan, axis: int) -> int:
    """Returns how many values along this axis have to stay on one rank.

    No cut may split a block of the weight or of the input, a packed byte, or a rotation.
    """
    units = [1]
    is_input_axis = axis == entry.in_axis % len(entry.shape)
    if isinstance(entry.scheme, Scheme):
        # A scale for the whole axis, -1, puts no limit on a cut.
        units.append(max(_block_sizes(entry)[axis], 1))
        if is_input_axis:
            units.append(pack_size(format_of(entry.scheme.element).bits))
    if is_input_axis and entry.activations is not None and entry.activations.block:
        units.append(max(entry.activations.block[-1], 1))
    if is_input_axis and entry.rotate is not None:
        units.append(entry.rotate)
    return math.lcm(*units)


def _tile_size_along(entry: LayerPlan, axis: int) -> int:
    """Returns how many of the weight's values along this axis have their scales in one tile.

    A tile is 128 x 4 swizzled scales. In NVFP4 it covers 128 outputs, and 4 x 16 = 64 inputs.
    """
    if axis == entry.in_axis:
        return TILE_COLUMNS * _block_sizes(entry)[axis]
    return TILE_ROWS


def sharding_for(
    entry: LayerPlan, mesh: "DeviceMesh", placements: Sequence["Placement"]
) -> Sharding:
    """Returns the record of this cut of a weight, or raises if it falls inside a block.

    It also raises for a cut of anything but a matrix or a stack of experts. It looks at no shard,
    so every rank raises alike. A cut inside a tile is allowed, and `splits_tiles` records it.
    """
    cut_axes = sorted({axis for axis in map(axis_cut_by, placements) if axis is not None})
    is_matrix_or_stack = len(entry.shape) == 2 + entry.batch_dims
    if cut_axes and not is_matrix_or_stack:
        raise ArgumentError(
            f"{shown(entry.module)} is a {entry.type}. Only converted linear layers, embeddings "
            "and experts can be sharded by tensor parallelism."
        )
    splits_tiles = False
    for axis in cut_axes:
        size = entry.shape[axis]
        unit = _indivisible_size_along(entry, axis)  # This many values have to stay on one rank.
        if not cuts_fall_on(unit, size, axis, mesh, placements):
            raise ArgumentError(
                f"{shown(entry.module)} cannot be sharded: cutting the {size} values of axis "
                f"{axis} among {mesh.size()} ranks falls inside a block of {unit}. Use fewer ranks "
                "or a scheme with smaller blocks, or skip the layer."
            )
        if entry.is_swizzled and axis >= entry.batch_dims:  # No tile spans two experts.
            tile_size = _tile_size_along(entry, axis)
            splits_tiles |= not cuts_fall_on(tile_size, size, axis, mesh, placements)
    # Sharding a meta tensor gives the shape of this rank's part.
    outline = distributed(torch.empty(entry.shape, device="meta"), mesh, placements)
    local_shape = tuple(outline.to_local().shape)
    return Sharding(mesh, tuple(placements), local_shape, splits_tiles)


def layout_of_weight(
    layer: nn.Module, weight: str
) -> "tuple[DeviceMesh, Sequence[Placement]] | None":
    """Returns the mesh and placements of a sharded weight, converted or not, and else None."""
    current = held(layer, weight)
    if isinstance(current, StoredWeight):
        if current.sharding is None:
            return None
        return current.sharding.mesh, current.sharding.placements
    return (current.device_mesh, current.placements) if is_dtensor(current) else None


def _matching_stored_axis(stored: StoredWeight, name: str, ndim: int, axis: int) -> int | None:
    """Returns the axis of a stored tensor that is cut with this axis of the weight.

    The stored tensor is called `name` and has `ndim` axes. None says that it stays whole.
    """
    assert stored.sharding is not None
    # A weight in a plain dtype, and the dtype tensor, have the weight's own axes.
    if stored.names is None or name == stored.dtype_name:
        return axis
    # Codes and scales are held with the weight's axes in `stored.order`.
    if name == stored.names.data:
        return stored.order.index(axis)
    # With fewer axes than the weight, it is a scale for each expert, and is cut only with those.
    if ndim < len(stored.order):
        return axis if axis < ndim else None
    # Scales or zero points stay whole if one spans the axis, or if the cut falls inside a tile.
    is_tiled_axis = name.endswith(SWIZZLED) and axis >= stored.entry.batch_dims
    has_one_scale_along = _block_sizes(stored.entry)[axis] == -1
    if has_one_scale_along or (is_tiled_axis and stored.sharding.splits_tiles):
        return None
    return stored.order.index(axis)


def _placements_of(stored: StoredWeight, name: str, ndim: int) -> list["Placement"]:
    """Returns how a stored tensor with `ndim` axes is cut, given the cut of its weight."""
    assert stored.sharding is not None
    placements = []
    for placement in stored.sharding.placements:
        axis = axis_cut_by(placement)
        held_axis = None if axis is None else _matching_stored_axis(stored, name, ndim, axis)
        placements.append(cut_along(placement, held_axis))
    return placements


def cut(stored: StoredWeight, whole: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Shards a weight's stored tensors, given whole and by name, to match the weight's sharding.

    Each becomes a DTensor. Scalars, and all tensors of an unsharded weight, are returned unchanged.
    """
    parts = dict(whole)
    for name, tensor in whole.items():
        if stored.sharding is not None and tensor.dim() > 0:
            placements = _placements_of(stored, name, tensor.dim())
            parts[name] = distributed(tensor, stored.sharding.mesh, placements)
    return parts


def note_cut(layer: nn.Module, weight: str, like: "DTensor") -> None:
    """Writes the mesh and placements of `like` into the weight's record, as its `sharding`.

    It changes no tensor, and does nothing if the record has a sharding already. Raises if a shard
    would end inside a block.
    """
    stored = stored_weights(layer)[weight]
    if stored.sharding is None:
        sharding = sharding_for(stored.entry, like.device_mesh, like.placements)
        vars(layer)[WEIGHTS] = stored_weights(layer) | {weight: replace(stored, sharding=sharding)}


def follow_cut(layer: nn.Module, name: str, parameter: "DTensor") -> None:
    """Sets a Parameter that tensor parallelism has cut, and recuts it if its weight requires that.

    Tensor parallelism cuts every Parameter of a layer along the same axis. The first of them, the
    empty dtype tensor, has the weight's axes, so its cut is recorded as the weight's. Codes and
    scales may need another cut: a scale per row stays whole when the rows are split, for example.
    """
    for weight_name, stored in stored_weights(layer).items():
        is_cast_weight = name == weight_name  # Only a weight in a plain dtype keeps its own name.
        is_stored_tensor = name in stored.tensor_names  # Codes, scales or the dtype tensor.
        if is_cast_weight or is_stored_tensor:
            note_cut(layer, weight_name, parameter)  # It sets the record's `sharding`, only once.
        if not is_stored_tensor:
            continue
        # `note_cut` may have replaced the record, so it is looked up again.
        placements = _placements_of(stored_weights(layer)[weight_name], name, parameter.dim())
        if list(parameter.placements) != placements:
            recut = distributed(parameter.full_tensor(), parameter.device_mesh, placements)
            parameter = nn.Parameter(recut, requires_grad=False)  # type: ignore[assignment]
        # Stored tensors take no gradient, even after `requires_grad_(True)`.
        freeze(parameter)  # type: ignore[arg-type]
    parameters_of(layer)[name] = parameter  # type: ignore[assignment]


def is_cut_by_fsdp(stored: StoredWeight, tensors: Mapping[str, Tensor]) -> bool:
    """Whether FSDP holds the weight in shards now, as it does between calls."""
    dtype_holder = tensors[stored.dtype_name]
    if not is_dtensor(dtype_holder):
        return False
    # FSDP has cut it if tensor parallelism has not, or if the mesh has more axes than that one's.
    return stored.sharding is None or dtype_holder.device_mesh.ndim > stored.sharding.mesh.ndim


def _scale_matrix_shape(stored: StoredWeight) -> tuple[int, int]:
    """Returns the rows and columns of one whole matrix's unswizzled scales: N, K / 32 in MXFP8."""
    entry = stored.entry
    scale_counts = [  # Along each axis of the weight.
        ceil_div(size, block_size)
        for size, block_size in zip(entry.shape, _block_sizes(entry), strict=True)
    ]
    *_, row_axis, column_axis = stored.order  # Any experts come first.
    return scale_counts[row_axis], scale_counts[column_axis]


def _local_swizzled_scales(stored: StoredWeight, sharding: Sharding, all_tiles: Tensor) -> Tensor:
    """Returns the swizzled scales of this rank's part, given those of whole matrices.

    It is for a cut that falls inside a tile: it unswizzles the scales, cuts and swizzles them.
    """
    unswizzled_shape = (*all_tiles.shape[:-1], *_scale_matrix_shape(stored))
    all_scales = unswizzle_scales(as_bytes(all_tiles), unswizzled_shape)
    placements = []
    for placement in sharding.placements:
        weight_axis = axis_cut_by(placement)
        scale_axis = None
        # `all_tiles` has only this rank's experts already, so their axis is not cut again.
        if weight_axis is not None and weight_axis >= stored.entry.batch_dims:
            scale_axis = stored.order.index(weight_axis)
        placements.append(cut_along(placement, scale_axis))
    own_scales = distributed(all_scales, sharding.mesh, placements).to_local()
    return swizzle_scales(own_scales).view(all_tiles.dtype)


def local_weight(
    stored: StoredWeight, tensors: Mapping[str, Tensor], dtype: torch.dtype | None = None
) -> QuantizedTensor:
    """Returns this rank's part of a quantized weight, given the layer's own tensors.

    An unsharded weight is returned whole. `dtype` is what the result dequantizes to, by default the
    layer's. Raises if FSDP holds the weight in shards now.
    """
    if is_cut_by_fsdp(stored, tensors):
        raise ArgumentError(
            f"FSDP holds the weight of {shown(stored.entry.module)} in shards. Call the module "
            "that fully_shard was given, or its unshard() first."
        )
    sharding = stored.sharding
    if sharding is None:
        return stored.quantized(tensors, dtype)
    parts = {name: local(tensors[name]) for name in stored.tensor_names}
    q = stored.quantized(parts, dtype, sharding.local_shape)
    if not sharding.splits_tiles:
        return q
    # The cut falls inside a tile, so each rank holds the scales of whole matrices.
    return q._with(scale=_local_swizzled_scales(stored, sharding, q.scale))
