"""The nodes that only move values."""

import torch
from torch import Tensor

from dtype_bridge.graphs.custom.reference.graph import NodeCall


def reshape(call: NodeCall) -> dict[str, Tensor]:
    """Unless it is logical, it reads its input's memory by its result's dims and strides."""
    x, shape = call.tensor("input"), call.output_shape("OUT_0")
    if call.attribute("reshape_mode") == "LOGICAL":
        return {"OUT_0": x.reshape(shape)}
    memory = torch.empty_strided(
        x.shape, call.node.inputs["input"].strides, dtype=x.dtype, device=x.device
    )
    return {"OUT_0": memory.copy_(x).as_strided(shape, call.node.outputs["OUT_0"].strides)}


def sliced(call: NodeCall) -> dict[str, Tensor]:
    return {"OUT_0": call.tensor("input")[tuple(call.attribute("slices"))]}


def transpose(call: NodeCall) -> dict[str, Tensor]:
    return {"OUT_0": call.tensor("input").permute(list(call.attribute("permutation")))}


def concatenate(call: NodeCall) -> dict[str, Tensor]:
    call.attribute("_n_inputs")
    return {
        "OUT_0": torch.cat([call.tensor(port) for port in call.node.inputs], call.attribute("axis"))
    }
