"""The norms, forward and backward. cuDNN's inverse variance is 1 / sqrt(variance + epsilon)."""

import math

import torch
from torch import Tensor

from dtype_bridge.graphs.custom.reference.graph import GraphNode, NodeCall


def _layer_norm_axes(
    node: GraphNode, rank: int, scale: Tensor | None, is_adaptive: bool
) -> list[int]:
    """Returns the axes of a layer or RMS norm, which cuDNN does not state.

    They follow from the dims of its statistics, or else from those of its scale.
    """
    # The statistics are an output of the forward node, and an input of the backward one.
    inverse_deviation = node.outputs.get("inv_var") or node.inputs.get("inv_variance")
    if inverse_deviation is not None and inverse_deviation.dims is not None:
        # A statistic has size 1 along each axis that it was computed over.
        return [axis for axis, size in enumerate(inverse_deviation.dims) if size == 1]
    if scale is None:
        return [1, *range(2, rank)]  # All but the batch.
    # An adaptive norm of [batch, tokens, channels] normalizes each token.
    if is_adaptive and rank == 3:
        return [2]
    first_axis = 1 if is_adaptive else 0  # An adaptive norm has a scale for each entry of a batch.
    # The scale has a value for each index along the normalized axes, and size 1 along the others.
    return [axis for axis in range(first_axis, scale.dim()) if scale.shape[axis] > 1]


def _normalized_axes(call: NodeCall, x: Tensor, scale: Tensor | None) -> list[int]:
    """Returns the axes that share one mean and one variance.

    x is [batch, channels, ...], and `scale` is the norm's weight. For x [N, C, H, W], a batch norm
    gives [0, 2, 3], an instance norm [2, 3], and a layer or RMS norm usually [1, 2, 3].
    """
    kind = call.node.kind
    # These only choose which outputs there are, so they are marked as read and ignored.
    call.attribute("norm_forward_phase", "has_dbias")
    is_adaptive = call.attribute("adaptive") or kind.startswith("ADA")
    spatial_axes = list(range(2, x.dim()))
    if kind.startswith(("BATCHNORM", "GENSTATS")):
        return [0, *spatial_axes]
    if kind.startswith("INSTANCENORM"):
        return spatial_axes
    return _layer_norm_axes(call.node, x.dim(), scale, is_adaptive)


def _affine(call: NodeCall, normalized: Tensor) -> Tensor:
    """Returns normalized x scale + bias, with whichever of those the node has."""
    scale = call.optional("scale")
    bias = call.optional("bias")
    scaled = normalized if scale is None else normalized * scale
    return scaled if bias is None else scaled + bias


def _running_statistics(
    call: NodeCall, mean: Tensor, variance: Tensor, count: int
) -> dict[str, Tensor]:
    """Returns a batch norm's next running mean and variance, or nothing if it keeps none."""
    running_mean = call.optional("in_running_mean")
    momentum = call.optional("momentum")
    if running_mean is None or momentum is None:
        return {}
    momentum = momentum.reshape(())
    unbiased_variance = variance * count / (count - 1)
    return {
        "next_running_mean": torch.lerp(running_mean, mean, momentum),
        "next_running_var": torch.lerp(call.tensor("in_running_var"), unbiased_variance, momentum),
    }


def forward(call: NodeCall) -> dict[str, Tensor]:
    """Returns any kind of norm of the input, with the statistics that it has found."""
    x = call.tensor("input")
    axes = _normalized_axes(call, x, call.optional("scale"))
    mean = x.mean(axes, keepdim=True)
    centered = x if call.node.kind == "RMSNORM" else x - mean
    variance = centered.square().mean(axes, keepdim=True)
    inverse_deviation = (variance + call.tensor("epsilon").reshape(())).rsqrt()
    y = _affine(call, centered * inverse_deviation)
    # A batch norm's running variance is unbiased, so it needs the number of values in each mean.
    count = math.prod(x.shape[axis] for axis in axes)
    running = _running_statistics(call, mean, variance, count)
    return {"Y": y, "mean": mean, "inv_var": inverse_deviation, **running}


def inference(call: NodeCall) -> dict[str, Tensor]:
    """Returns the batch norm of the input, by statistics that are given."""
    centered = call.tensor("input") - call.tensor("mean")
    return {"Y": _affine(call, centered * call.tensor("inv_variance"))}


def statistics(call: NodeCall) -> dict[str, Tensor]:
    """Returns the sum and the sum of squares of each channel."""
    x = call.tensor("input")
    axes = _normalized_axes(call, x, None)
    return {"SUM": x.sum(axes, keepdim=True), "SQ_SUM": x.square().sum(axes, keepdim=True)}


def backward(call: NodeCall) -> dict[str, Tensor]:
    """Returns the gradients of any kind of norm. It uses the given statistics, as cuDNN does."""
    grad = call.tensor("grad")
    x = call.tensor("input")
    scale = call.optional("scale")
    inverse_deviation = call.tensor("inv_variance")
    axes = _normalized_axes(call, x, scale)
    subtracts_mean = call.node.kind != "RMSNORM_BWD"

    centered = (x - call.tensor("mean")) if subtracts_mean else x
    normalized = centered * inverse_deviation
    grad_normalized = grad if scale is None else grad * scale
    # x also acts through the variance and the mean, so these two terms are taken off its gradient.
    through_variance = normalized * (grad_normalized * normalized).mean(axes, keepdim=True)
    through_mean = grad_normalized.mean(axes, keepdim=True) if subtracts_mean else 0
    gradients = {"DX": inverse_deviation * (grad_normalized - through_variance - through_mean)}
    if scale is not None:
        gradients["DScale"] = (grad * normalized).sum_to_size(scale.shape)
        gradients["DBias"] = grad.sum_to_size(scale.shape)
    return gradients
