"""Runs a linear layer or an embedding on DTensors, by running it on each rank's own parts.

A cut is a sharding. `axis_cut_by` gives the axis that a placement shards, or None. `cut_along`
gives the same kind of placement for another axis, and for None gives Replicate.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from dtype_bridge._compat.distributed import (
    assembled_dtensor,
    axis_cut_by,
    cut_along,
    distributed,
    local,
)

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement


class CutMatrix(NamedTuple):
    """How a layer's weight is divided among ranks."""

    mesh: "DeviceMesh"
    placements: Sequence["Placement"]
    shape: Sequence[int]
    in_axis: int  # The one that a product sums, or that an embedding's indices go along.


def _output_dtensor(y: Tensor, weight: CutMatrix) -> "DTensor":
    """Returns the layer's output as a DTensor, given this rank's result `y`.

    If the weight is cut along its inputs, `y` is a partial sum. If it is cut along its outputs,
    `y` has some of the output's columns.
    """
    from torch.distributed.tensor import Partial

    placements: list[Placement] = []
    shape = list(y.shape)
    for placement in weight.placements:
        axis = axis_cut_by(placement)
        if axis is None:
            placements.append(placement)
        elif axis == weight.in_axis:
            placements.append(Partial())
        else:
            placements.append(cut_along(placement, y.dim() - 1))
            shape[-1] = weight.shape[axis]
    return assembled_dtensor(y, weight.mesh, placements, shape)


def _local_input(x: "DTensor", weight: CutMatrix) -> Tensor:
    """Returns the part of `x` that this rank multiplies with its part of the weight."""
    from torch.distributed.tensor import Partial

    # For each axis of the mesh, find how x has to be cut, and what its gradient is there.
    input_placements = []
    gradient_placements = []
    for placement in weight.placements:
        axis = axis_cut_by(placement)
        cuts_inputs = axis == weight.in_axis
        input_placement = cut_along(placement, x.dim() - 1 if cuts_inputs else None)
        input_placements.append(input_placement)
        # A rank with some of the outputs has only a share of the input's gradient.
        cuts_outputs = axis is not None and not cuts_inputs
        gradient_placements.append(Partial() if cuts_outputs else input_placement)
    x = x.redistribute(placements=input_placements)
    return x.to_local(grad_placements=gradient_placements)


def sharded_product(
    multiply: Callable[[Tensor, Tensor | None], Tensor],
    x: "DTensor",
    bias: Tensor | None,
    weight: CutMatrix,
) -> Tensor:
    """Returns a linear layer's output. `multiply` takes this rank's part of the input and bias.

    `x` is [..., inputs]. If the weight is cut along its inputs, so is `x`, and the output is a
    partial sum. Otherwise each rank multiplies the whole of `x`.
    """
    own_input = _local_input(x, weight)
    if bias is None:
        return _output_dtensor(multiply(own_input, None), weight)
    is_partial_sum = weight.in_axis in [axis_cut_by(each) for each in weight.placements]
    if not is_partial_sum:
        return _output_dtensor(multiply(own_input, local(bias)), weight)
    y = _output_dtensor(multiply(own_input, None), weight)
    return y + bias.to(y.dtype)  # It is added once, and not by each rank.


def _local_row_indices(table: CutMatrix, device: torch.device) -> Tensor:
    """Returns the index of each of the table's rows among this rank's, or -1 for another rank's.

    A rank with rows 2 and 3 of four gets [-1, -1, 0, 1].
    """
    # Sharding the row numbers as the table's rows are sharded shows which rows this rank has.
    row_placements = [
        cut_along(placement, 0 if axis_cut_by(placement) == 0 else None)
        for placement in table.placements
    ]
    every_row = torch.arange(table.shape[0], device=device)
    own_rows = distributed(every_row, table.mesh, row_placements).to_local()
    local_indices = every_row[: len(own_rows)]
    return torch.full_like(every_row, -1).index_copy(0, own_rows, local_indices)


def sharded_lookup(
    look_up: Callable[[Tensor], Tensor], indices: "DTensor", table: CutMatrix
) -> Tensor:
    """Returns an embedding's rows, with zeros for those that other ranks have.

    `look_up` takes indices into this rank's rows.
    """
    whole_indices = indices.full_tensor()
    local_index_of_row = _local_row_indices(table, whole_indices.device)
    flat_indices = local_index_of_row.index_select(0, whole_indices.flatten())
    local_indices = flat_indices.view(whole_indices.shape)
    # For another rank's row, row 0 is looked up and then zeroed.
    y = look_up(local_indices.clamp(min=0)).masked_fill(local_indices[..., None] < 0, 0)
    return _output_dtensor(y, table)
