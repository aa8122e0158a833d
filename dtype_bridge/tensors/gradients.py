"""How a gradient passes straight through a QuantizedTensor, to the tensor that it was made from.

Codes cannot carry a gradient, so a proxy does: a tensor of the same shape that takes no memory.
Whatever reads the values also reads the proxy, and hands it their gradient.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from dtype_bridge._compat.torch import is_exporting, version_of
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.kernels.backends import define


def blank_proxy(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns -0 in this shape. Adding that changes no value, not even the sign of a zero."""
    return like.new_full((), -0.0, dtype=dtype).expand(shape)


class _Proxy(torch.autograd.Function):
    """Makes a blank proxy, and hands its gradient to the input unchanged."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return blank_proxy(x, x.shape, x.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _blank_like(x: Tensor) -> Tensor:
    return blank_proxy(x, x.shape, x.dtype)


def _no_gradient(ctx: Any, grad: Tensor) -> NoReturn:
    """Serves as the backward of `refusing_gradient`: it raises, with the saved reason."""
    raise ArgumentError(ctx.reason)


def _keep_reason(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Saves the last argument of `refusing_gradient` for its backward."""
    *_, ctx.reason = inputs


def _copy_of_result(y: Tensor, sources: list[Tensor], reason: str) -> Tensor:
    """Serves as the forward of `refusing_gradient`. An operator may not return its input."""
    return y.clone()


# torch.export keeps only the forward of an autograd.Function, so it is given these operators.
_EXPORTED_PROXY = define("gradient_proxy(Tensor x) -> Tensor", _blank_like, _blank_like)
torch.library.register_autograd(_EXPORTED_PROXY, _Proxy.backward)
# Returns y. Asking for the gradient of `sources` through it is an error that gives the reason.
refusing_gradient = define(
    "refuse_gradient(Tensor y, Tensor[] sources, str reason) -> Tensor",
    _copy_of_result,
    _copy_of_result,
)
torch.library.register_autograd(refusing_gradient, _no_gradient, setup_context=_keep_reason)


def is_recording() -> bool:
    """Returns whether gradients are recorded. An exported program may always be run with them."""
    return torch.is_grad_enabled() or is_exporting()


def may_need_gradient(x: Tensor) -> bool:
    return (x.requires_grad and torch.is_grad_enabled()) or is_exporting()


def own_proxy(proxy: Tensor) -> Tensor:
    """Returns a proxy for a copy of the values, which a write to the original leaves valid."""
    return _EXPORTED_PROXY(proxy) if is_exporting() else _Proxy.apply(proxy)


def proxy_for(x: Tensor) -> Tensor | None:
    """Returns a proxy whose gradient reaches `x`, or None if `x` needs none."""
    return own_proxy(x) if may_need_gradient(x) else None


def retire(proxy: Tensor) -> None:
    """Marks a proxy and all its views, once the values that they stand for are overwritten."""
    torch.autograd.graph.increment_version(proxy)


def check_is_current(proxy: Tensor) -> None:
    """Refuses a proxy that was retired. Nothing else ever changes its version."""
    has_version = not torch.compiler.is_compiling() and not proxy.is_inference()
    if has_version and version_of(proxy) > 0:
        raise ArgumentError(
            "This tensor was overwritten through another view of it, so its gradient would reach "
            "the old values. Use the view that was written to, or write under torch.no_grad()."
        )
