"""How a gradient passes straight through a QuantizedTensor, to the tensor that it was made from.

Codes cannot carry a gradient, so a proxy does: a tensor of the same shape that takes no memory.
Whatever reads the values also reads the proxy, and hands it their gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dtype_bridge._compat.torch import version_of
from dtype_bridge.dtypes.errors import ArgumentError


def blank_proxy(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    # Adding -0 changes no value, not even the sign of a zero.
    return like.new_full((), -0.0, dtype=dtype).expand(shape)


class _Proxy(torch.autograd.Function):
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


def proxy_for(x: Tensor) -> Tensor | None:
    return _Proxy.apply(x) if x.requires_grad and torch.is_grad_enabled() else None


def own_proxy(proxy: Tensor) -> Tensor:
    """Returns a proxy for a copy of the values, which a write to the original leaves valid."""
    return _Proxy.apply(proxy)


def retire(proxy: Tensor) -> None:
    """Marks a proxy and all its views, once the values that they stand for are overwritten."""
    torch.autograd.graph.increment_version(proxy)


def check_is_current(proxy: Tensor) -> None:
    if not torch.compiler.is_compiling() and not proxy.is_inference() and version_of(proxy):
        raise ArgumentError(
            "This tensor was overwritten through another view of it, so its gradient would reach "
            "the old values. Use the view that was written to, or write under torch.no_grad()."
        )
