"""Quantizes one rank's part of a tensor with the scales that the whole tensor would get."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from dtype_bridge._compat.distributed import axis_cut_by, gathered
from dtype_bridge.tensors.layout import block_extents, normalize_axis
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.scaling import ScaleOptions, scaled_and_rounded
from dtype_bridge.tensors.schemes import Scheme

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement


class Cuts(NamedTuple):
    """How a tensor is divided among ranks."""

    mesh: "DeviceMesh"
    axes: tuple[int | None, ...]  # For each dimension of the mesh, the axis that it cuts.

    @classmethod
    def of(cls, mesh: "DeviceMesh", placements: Sequence["Placement"]) -> "Cuts":
        """Returns the cuts of a DTensor that has this mesh and these placements."""
        return cls(mesh, tuple([axis_cut_by(placement) for placement in placements]))

    def moved(self, new_axes: dict[int, int]) -> "Cuts | None":
        """Returns the cuts of a tensor that is derived from this one by moving or dropping axes.

        `new_axes` maps each axis that is kept to its new place: {0: 1, 1: 0} for a transpose. The
        result is None if no sharded axis is kept, so that every rank has the whole tensor.
        """
        axes = tuple([None if axis is None else new_axes.get(axis) for axis in self.axes])
        return Cuts(self.mesh, axes) if any([axis is not None for axis in axes]) else None


def _extremes(x: Tensor, axes: list[int]) -> Tensor:
    """Returns the minimum and the maximum over `axes`, concatenated along the first of those.

    For `x` [N, K] and `axes` [1], the result is [N, 2].
    """
    if x.numel() == 0:  # amin and amax refuse an empty axis, so zeros stand in.
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        x = x.new_zeros(shape)
    return torch.cat([x.amin(axes, keepdim=True), x.amax(axes, keepdim=True)], axes[0])


def _extremes_of_ranks(x: Tensor, axes: list[int], cuts: Cuts) -> Tensor:
    """Returns the minimum and the maximum over `axes` from every rank that holds a part of them.

    For a shard [N, K], `axes` [1], and K cut among 4 ranks, the result is [N, 8]. Every rank of the
    mesh has to call it.
    """
    from torch.distributed.tensor import DTensor, Replicate, Shard

    cut_axes = [None if axis is None else axis % x.dim() for axis in cuts.axes]
    # Ranks that cut one of `axes` have different extremes, which are concatenated along axes[0].
    # Along any other dimension of the mesh, nothing is exchanged.
    placements = [Shard(axes[0]) if axis in axes else Replicate() for axis in cut_axes]
    return gathered(DTensor.from_local(_extremes(x, axes), cuts.mesh, placements))


def whole_extremes(x: Tensor, cuts: Cuts | None) -> Tensor:
    """Returns a short vector with the same minimum and maximum as the whole tensor.

    With `cuts`, x is this rank's shard. The vector then has the extremes of every shard, and every
    rank of the mesh has to call this. With None, x is the whole tensor.
    """
    axes = list(range(x.dim()))
    extremes = _extremes(x, axes) if cuts is None else _extremes_of_ranks(x, axes, cuts)
    return extremes.flatten()


def with_whole_scales(x: Tensor, scheme: Scheme, cuts: Cuts, options: ScaleOptions) -> ScaleOptions:
    """Returns `options` with the scales filled in that cover more than this rank's shard `x`.

    `x` will be quantized along its last axis. A scale depends only on the least and the greatest
    value that it covers, so the ranks gather those extremes, and quantizing them gives the scale of
    the whole tensor. Every rank of the mesh has to call it.
    """
    if options.scale is not None:  # The caller has fixed the scales.
        return options
    x = x.detach()
    # First the global scale, which covers all shards.
    if scheme.global_scale and options.global_scale is None:
        # NaN and the infinities become 0, as they have no say in a global scale.
        extremes = whole_extremes(x.nan_to_num(0, 0, 0), cuts)
        quantized_extremes = scaled_and_rounded(
            QuantizedTensor, extremes, scheme, axis=-1, batch_dims=0, options=options
        )
        options = options._replace(global_scale=quantized_extremes.global_scale)
    # Then the scales that cover a whole axis, which an extent of -1 marks. They span ranks if that
    # axis is among `cuts.axes`, the sharded ones.
    extents = block_extents(x.shape, scheme, normalize_axis(-1, x.dim(), scheme))
    spans_ranks = any([axis is not None and extents[axis] == -1 for axis in cuts.axes])
    if not spans_ranks:  # Each rank finds its own block scales.
        return options
    spanned_axes = [axis for axis, extent in enumerate(extents) if extent == -1]
    extremes = _extremes_of_ranks(x, spanned_axes, cuts)
    quantized_extremes = scaled_and_rounded(
        QuantizedTensor, extremes, scheme, axis=-1, batch_dims=0, options=options
    )
    return options._replace(
        scale=quantized_extremes.scale, zero_point=quantized_extremes.zero_point
    )


def quantize_part(
    x: Tensor, scheme: Scheme, cuts: Cuts | None, options: ScaleOptions, swizzle: bool = False
) -> QuantizedTensor:
    """Quantizes this rank's shard `x` along its last axis, with the scales of the whole tensor.

    `cuts` says how the tensor is sharded, and every rank of their mesh has to call this. With None,
    x is the whole tensor.
    """
    if cuts is not None:
        options = with_whole_scales(x, scheme, cuts, options)
    return scaled_and_rounded(
        QuantizedTensor, x, scheme, axis=-1, batch_dims=0, options=options, swizzle=swizzle
    )
