"""Pointwise nodes and reductions."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.custom.reference.graph import NodeCall

# The constants of GELU's approximation with tanh.
_TANH_GAIN = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


def _normal_cdf(x: Tensor) -> Tensor:
    return torch.erfc(-x / math.sqrt(2)) / 2


def _gelu_slope(x: Tensor) -> Tensor:
    """Returns the derivative of x times the normal distribution function."""
    density = torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return _normal_cdf(x) + x * density


def _approximate_erf(x: Tensor) -> Tensor:
    """Returns the tanh that stands for erf(x / sqrt(2)) in the approximate GELU."""
    return torch.tanh(_TANH_GAIN * (x + _TANH_CUBIC * x**3))


def _gelu_tanh_slope(x: Tensor) -> Tensor:
    """Returns the derivative of the approximate GELU."""
    tanh = _approximate_erf(x)
    inner_slope = _TANH_GAIN * (1 + 3 * _TANH_CUBIC * x * x)
    return (1 + tanh) / 2 + x * (1 - tanh * tanh) * inner_slope / 2


_AS_IN_TORCH = (
    "abs ceil cos erf exp floor log neg reciprocal rsqrt sigmoid sin sqrt tan tanh "
    "add sub mul div pow "
    "logical_and logical_or logical_not"
)
# A backward mode takes the gradient, and the input of the forward one.
_MODES: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _AS_IN_TORCH.split()},
    "identity": torch.clone,
    "bias": torch.add,
    "scale": torch.mul,
    "add_square": lambda a, b: a + b * b,
    "max": torch.fmax,
    "min": torch.fmin,
    "mod": torch.fmod,
    "cmp_eq": torch.eq,
    "cmp_neq": torch.ne,
    "cmp_ge": torch.ge,
    "cmp_gt": torch.gt,
    "cmp_le": torch.le,
    "cmp_lt": torch.lt,
    "binary_select": lambda chosen, otherwise, mask: torch.where(mask != 0, chosen, otherwise),
    "elu": lambda x: torch.where(x > 0, x, x.expm1()),
    "elu_backward": lambda grad, x: torch.where(x > 0, grad, grad * x.exp()),
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_backward": lambda grad, x: grad * _gelu_slope(x),
    "gelu_approx_tanh": lambda x: x * (1 + _approximate_erf(x)) / 2,
    "gelu_approx_tanh_backward": lambda grad, x: grad * _gelu_tanh_slope(x),
    "softplus": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "softplus_backward": lambda grad, x: grad * x.sigmoid(),
    "sigmoid_backward": lambda grad, x: grad * x.sigmoid() * (-x).sigmoid(),
    "tanh_backward": lambda grad, x: grad * (1 - x.tanh() ** 2),
}


def _clips(call: NodeCall) -> tuple[float, float, float]:
    """Returns a ReLU's lower clip, its upper clip, and its slope below the lower one."""
    lower = call.attribute("lower_clip", default=0.0)
    upper = call.attribute("upper_clip", default=math.inf)
    return lower, upper, call.attribute("negative_slope", default=0.0)


def _relu(call: NodeCall, x: Tensor) -> Tensor:
    """Returns x within its clips, or below the lower clip, on a line with the given slope."""
    lower, upper, slope = _clips(call)
    clipped = x.clamp(lower, upper)
    if not slope:  # Minus infinity times 0 would be NaN.
        return clipped
    return torch.where(x < lower, lower + slope * (x - lower), clipped)


def _relu_backward(call: NodeCall, grad: Tensor, x: Tensor) -> Tensor:
    """Returns grad between the clips, 0 above them, and grad times the slope below them."""
    lower, upper, slope = _clips(call)
    above_lower_clip = torch.where(x < upper, grad, 0)
    return torch.where(x > lower, above_lower_clip, grad * slope)


def _swish(call: NodeCall, x: Tensor) -> Tensor:
    """Returns x * sigmoid(beta * x)."""
    return x * (call.attribute("swish_beta", default=1.0) * x).sigmoid()


def _swish_backward(call: NodeCall, grad: Tensor, x: Tensor) -> Tensor:
    """Returns grad times the derivative of `_swish` at x."""
    scaled = call.attribute("swish_beta", default=1.0) * x
    return grad * scaled.sigmoid() * (1 + scaled * (-scaled).sigmoid())


def _index_along_axis(call: NodeCall, x: Tensor) -> Tensor:
    """Returns each value's index along the node's axis."""
    axis = call.attribute("axis")
    indexes = torch.arange(x.shape[axis], dtype=x.dtype, device=x.device)
    shape = [1] * x.dim()
    shape[axis] = len(indexes)
    return indexes.view(shape).expand(x.shape)


_MODES_WITH_ATTRIBUTES: dict[str, Callable[..., Tensor]] = {
    "relu": _relu,
    "leaky_relu": _relu,
    "relu_backward": _relu_backward,
    "leaky_relu_backward": _relu_backward,
    "swish": _swish,
    "swish_backward": _swish_backward,
    "gen_index": _index_along_axis,
}


def pointwise(call: NodeCall) -> dict[str, Tensor]:
    """Applies the node's mode, such as "add", to its inputs in the order in which it lists them.

    If the node computes in an integer type, a result of `_MODES` is truncated: 7 / 2 gives 3.
    """
    mode = call.attribute("mode")
    inputs = [call.tensor(port) for port in call.node.inputs]
    if mode in _MODES_WITH_ATTRIBUTES:
        return {"OUT_0": _MODES_WITH_ATTRIBUTES[mode](call, *inputs)}
    if mode not in _MODES:
        call.refuse(f"the pointwise mode {mode}")
    y = _MODES[mode](*inputs).double()
    is_in_integers = call.node.compute is not None and call.node.compute.kind == "int"
    return {"OUT_0": y.trunc() if is_in_integers else y}


# Each reduces the last axis.
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "ADD": lambda x: x.sum(-1),
    "AVG": lambda x: x.mean(-1),
    "MUL": lambda x: x.prod(-1),
    "MUL_NO_ZEROS": lambda x: x.masked_fill(x == 0, 1).prod(-1),
    "MIN": lambda x: x.amin(-1),
    "MAX": lambda x: x.amax(-1),
    "AMAX": lambda x: x.abs().amax(-1),
    "NORM1": lambda x: x.abs().sum(-1),
    "NORM2": lambda x: x.square().sum(-1).sqrt(),
}


def reduction(call: NodeCall) -> dict[str, Tensor]:
    """Reduces the axes along which the result has size 1."""
    mode = call.attribute("mode")
    x = call.tensor("input")
    shape = call.output_shape("OUT_0")
    if mode not in _REDUCTIONS:
        call.refuse(f"the reduction mode {mode}")
    sizes_fit = all(size in (1, length) for size, length in zip(shape, x.shape, strict=False))
    if len(shape) != x.dim() or not sizes_fit:
        raise ArgumentError(f"{call.node.name} cannot reduce {list(x.shape)} to {list(shape)}.")
    kept_axes = [axis for axis, size in enumerate(shape) if size > 1]
    leading_axes = list(range(len(kept_axes)))
    kept_axes_first = x.movedim(kept_axes, leading_axes)
    rows = kept_axes_first.reshape(math.prod(shape), -1)  # One for each value of the result.
    return {"OUT_0": _REDUCTIONS[mode](rows).reshape(shape)}
