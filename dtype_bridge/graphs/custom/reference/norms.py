"""The norms, forward and backward. cuDNN's inverse variance is 1 / sqrt(variance + epsilon)."""

import math

import torch
from torch import Tensor

from dtype_bridge.graphs.custom.reference.graph import NodeCall


def _axes(call: NodeCall, x: Tensor, scale: Tensor | None) -> list[int]:
    """Returns the axes that share one mean and one variance."""
    node, spatial = call.node, list(range(2, x.dim()))
    call.attribute("norm_forward_phase", "has_dbias")  # These say which outputs there are.
    is_adaptive = call.attribute("adaptive") or node.kind.startswith("ADA")
    if node.kind.startswith(("BATCHNORM", "GENSTATS")):
        return [0, *spatial]
    if node.kind.startswith("INSTANCENORM"):
        return spatial
    statistics = node.outputs.get("inv_var") or node.inputs.get("inv_variance")
    if statistics is not None and statistics.dims is not None:
        return [axis for axis, size in enumerate(statistics.dims) if size == 1]
    if scale is None:
        return [1, *spatial]
    if is_adaptive and x.dim() == 3:
        return [2]
    return [axis for axis, size in enumerate(scale.shape) if size > 1 and (axis or not is_adaptive)]


def _affine(call: NodeCall, normalized: Tensor) -> Tensor:
    scale, bias = call.optional("scale"), call.optional("bias")
    scaled = normalized if scale is None else normalized * scale
    return scaled if bias is None else scaled + bias


def _running(call: NodeCall, mean: Tensor, variance: Tensor, count: int) -> dict[str, Tensor]:
    running_mean, momentum = call.optional("in_running_mean"), call.optional("momentum")
    if running_mean is None or momentum is None:
        return {}
    unbiased = variance * count / (count - 1)
    return {
        "next_running_mean": torch.lerp(running_mean, mean, momentum.reshape(())),
        "next_running_var": torch.lerp(
            call.tensor("in_running_var"), unbiased, momentum.reshape(())
        ),
    }


def forward(call: NodeCall) -> dict[str, Tensor]:
    x = call.tensor("input")
    axes = _axes(call, x, call.optional("scale"))
    mean = x.mean(axes, keepdim=True)
    centered = x if call.node.kind == "RMSNORM" else x - mean
    variance = centered.square().mean(axes, keepdim=True)
    inverse = (variance + call.tensor("epsilon").reshape(())).rsqrt()
    running = _running(call, mean, variance, math.prod(x.shape[axis] for axis in axes))
    return {"Y": _affine(call, centered * inverse), "mean": mean, "inv_var": inverse, **running}


def inference(call: NodeCall) -> dict[str, Tensor]:
    centered = call.tensor("input") - call.tensor("mean")
    return {"Y": _affine(call, centered * call.tensor("inv_variance"))}


def statistics(call: NodeCall) -> dict[str, Tensor]:
    x = call.tensor("input")
    axes = _axes(call, x, None)
    return {"SUM": x.sum(axes, keepdim=True), "SQ_SUM": x.square().sum(axes, keepdim=True)}


def backward(call: NodeCall) -> dict[str, Tensor]:
    """It uses the statistics that it is given, as cuDNN does."""
    grad, x, scale = call.tensor("grad"), call.tensor("input"), call.optional("scale")
    inverse, axes = call.tensor("inv_variance"), _axes(call, x, scale)
    centers = call.node.kind != "RMSNORM_BWD"
    normalized = (x - call.tensor("mean") if centers else x) * inverse
    of_normalized = grad if scale is None else grad * scale
    through_variance = normalized * (of_normalized * normalized).mean(axes, keepdim=True)
    through_mean = of_normalized.mean(axes, keepdim=True) if centers else 0
    gradients = {"DX": inverse * (of_normalized - through_variance - through_mean)}
    if scale is not None:
        gradients["DScale"] = (grad * normalized).sum_to_size(scale.shape)
        gradients["DBias"] = grad.sum_to_size(scale.shape)
    return gradients
