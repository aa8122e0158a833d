"""How a gradient passes straight through a QuantizedTensor, to the tensor that it was made from.

Codes cannot carry a gradient, so a proxy does: a tensor of the same shape that takes no memory.
Whatever reads the values also reads the proxy, and hands it their gradient.
"""

from typing import Any

import torch
from torch import Tensor


def blank_proxy(like: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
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
