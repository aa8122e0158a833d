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
    """Returns a single -0 expanded to `shape`, on the device of `like`.

    Adding it to a tensor changes no value, not even the sign of a zero.
    """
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


def _raise_in_backward(ctx: Any, grad: Tensor) -> NoReturn:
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
torch.library.register_autograd(refusing_gradient, _raise_in_backward, setup_context=_keep_reason)


def is_recording() -> bool:
    """Returns whether gradients are recorded. An exported program may always be run with them."""
    return torch.is_grad_enabled() or is_exporting()


def may_need_gradient(x: Tensor) -> bool:
    """Returns whether `x` needs a gradient. Under export it may, once the program is run."""
    return (x.requires_grad and torch.is_grad_enabled()) or is_exporting()


def own_proxy(proxy: Tensor) -> Tensor:
    """Returns a new proxy that passes its gradient on to `proxy`, which may be any tensor.

    It is no view, so it stays valid if `proxy` is retired. A copy of the values needs that, since a
    write to the original does not change the copy.
    """
    return _EXPORTED_PROXY(proxy) if is_exporting() else _Proxy.apply(proxy)


def proxy_for(x: Tensor) -> Tensor | None:
    """Returns a proxy whose gradient reaches `x`, or None if `x` needs none."""
    return own_proxy(x) if may_need_gradient(x) else None


def retire(proxy: Tensor) -> None:
    """Marks a proxy and all its views as stale, once the values they stand for are overwritten.

    The mark is autograd's version counter, which views share and `check_is_current` reads.
    """
    torch.autograd.graph.increment_version(proxy)


def check_is_current(proxy: Tensor) -> None:
    """Refuses a proxy whose values were overwritten since it was made.

    Only `retire` ever increments a proxy's version counter, so any version above 0 shows that.
    """
    has_version = not torch.compiler.is_compiling() and not proxy.is_inference()
    if has_version and version_of(proxy) > 0:
        raise ArgumentError(
            "This tensor was overwritten through another view of it, so its gradient would reach "
            "the old values. Use the view that was written to, or write under torch.no_grad()."
        )
