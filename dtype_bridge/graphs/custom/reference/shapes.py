"""The nodes that only move values."""

import torch
from torch import Tensor

from dtype_bridge.graphs.custom.reference.graph import NodeCall


def reshape(call: NodeCall) -> dict[str, Tensor]:
    """Returns the input in the result's dims.

    Unless the mode is LOGICAL, that is the input's memory, read by the result's dims and strides.
    """
    x = call.tensor("input")
    shape = call.output_shape("OUT_0")
    if call.attribute("reshape_mode") == "LOGICAL":
        return {"OUT_0": x.reshape(shape)}
    input_strides = call.node.inputs["input"].strides
    memory = torch.empty_strided(x.shape, input_strides, dtype=x.dtype, device=x.device).copy_(x)
    return {"OUT_0": memory.as_strided(shape, call.node.outputs["OUT_0"].strides)}


def sliced(call: NodeCall) -> dict[str, Tensor]:
    """Returns the part of the input that the node's slices pick, one for each axis."""
    return {"OUT_0": call.tensor("input")[tuple(call.attribute("slices"))]}


def transpose(call: NodeCall) -> dict[str, Tensor]:
    """Returns the input with its axes permuted."""
    return {"OUT_0": call.tensor("input").permute(list(call.attribute("permutation")))}


def concatenate(call: NodeCall) -> dict[str, Tensor]:
    """Returns the inputs, joined along the node's axis."""
    call.attribute("_n_inputs")  # Marked as read and ignored: the ports give the count.
    parts = [call.tensor(port) for port in call.node.inputs]
    return {"OUT_0": torch.cat(parts, call.attribute("axis"))}
