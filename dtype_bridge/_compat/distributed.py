"""DTensor and FSDP. DTensor is slow to import, so only a call that has met one imports it."""

import sys
import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

# Before 2.12, FSDP2 fails on a Parameter that is not floating.
FSDP_TAKES_INTEGERS = torch.__version__ >= "2.12"


def is_dtensor(tensor: object) -> TypeGuard["DTensor"]:
    return type(tensor).__name__ == "DTensor"


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's part of a DTensor, and any other tensor as it is."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def gathered(tensor: Tensor) -> Tensor:
    """Returns a DTensor's full values as a plain tensor, and any other tensor as it is.

    For a DTensor this is a collective, so every rank has to call it.
    """
    if not is_dtensor(tensor):
        return tensor
    if tensor.is_meta:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    # Here each rank has several separate slices, as of a fused gate and up projection.
    if tensor.device_mesh.ndim == 1 and runs_of(tensor.placements[0]) > 1:
        return _gathered_runs(tensor)
    whole = tensor.full_tensor()
    # The collective may still be running.
    return whole.wait() if hasattr(whole, "wait") else whole


def _gathered_runs(tensor: "DTensor") -> Tensor:
    """Gathers a tensor of which each rank has several slices, which torch 2.11 cannot do.

    With two ranks that hold [gate0, up0] and [gate1, up1], it returns [gate0, gate1, up0, up1].
    """
    (placement,) = tensor.placements
    mesh = tensor.device_mesh
    axis = typing.cast(int, axis_cut_by(placement))
    parts = [torch.empty_like(tensor.to_local()) for _ in range(mesh.size())]
    torch.distributed.all_gather(parts, tensor.to_local().contiguous(), mesh.get_group())
    slices_by_rank = [part.chunk(runs_of(placement), axis) for part in parts]
    slices_by_projection = zip(*slices_by_rank, strict=True)  # (gate0, gate1), (up0, up1).
    return torch.cat([piece for slices in slices_by_projection for piece in slices], axis)


def distributed(whole: Tensor, mesh: "DeviceMesh", placements: Sequence["Placement"]) -> "DTensor":
    """Returns a DTensor of a tensor that every rank has in full, with no communication.

    The local shard is a copy, so that `whole` can be freed.
    """
    from torch.distributed.tensor import distribute_tensor

    return typing.cast(
        "DTensor", distribute_tensor(whole, mesh, placements, src_data_rank=None).clone()
    )


def assembled_dtensor(
    part: Tensor, mesh: "DeviceMesh", placements: Sequence["Placement"], shape: Sequence[int]
) -> "DTensor":
    """Returns a DTensor whose shard on this rank is `part`.

    `shape` is the full tensor's. It is given because the ranks' shards may differ in size.
    """
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=stride)


def axis_cut_by(placement: "Placement") -> int | None:
    """Returns the axis that a placement shards, or None if it shards none."""
    return getattr(placement, "dim", None)


def runs_of(placement: "Placement") -> int:
    """Returns how many separate slices of the sharded axis each rank gets, which is usually 1.

    In a fused gate and up projection it is 2: each rank has a slice of the gate and one of the up.
    """
    return int(getattr(placement, "split_factor", 1))


def cut_along(placement: "Placement", axis: int | None) -> "Placement":
    """Returns a placement that shards `axis`, with as many slices per rank as `placement` has.

    If `axis` is None, it replicates.
    """
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    if axis is None:
        return Replicate()
    if runs_of(placement) > 1:
        return _StridedShard(axis, split_factor=runs_of(placement))
    return Shard(axis)


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_fsdp_managed_module"))


def is_called_by_fsdp(frames_up: int) -> bool:
    """Whether the function `frames_up` frames above the caller is one of FSDP's.

    With 1, that is the caller's own caller.
    """
    caller = sys._getframe(frames_up + 1).f_globals.get("__name__", "")
    return caller.startswith("torch.distributed.fsdp")
