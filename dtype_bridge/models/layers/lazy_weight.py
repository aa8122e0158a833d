"""What reading a converted layer's weight gives: a tensor that is decoded when it is used.

An outline is a meta tensor with the shape, strides and dtype that the values will have.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, Self, SupportsIndex

import numpy
import torch
from torch import Tensor, nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import (
    PARAMETER_FLAG,
    TensorWithoutMemory,
    are_function_transforms_active,
    tree_map_only,
    unwritable_when_compiled,
    written_arguments,
)
from dtype_bridge.dtypes.errors import ArgumentError

_WRITE_WOULD_BE_LOST = (
    "The weight is quantized, and this is a dequantized copy, so the write would be lost. Call "
    "models.restore first, change the weight, and convert again. For a copy to keep, call clone()."
)
_CANNOT_BE_TRAINED = (
    "The weight is quantized, so it takes no gradient. Train an adapter, or call models.restore."
)


class LazyWeight(TensorWithoutMemory):
    """A read-only tensor that knows its shape, dtype and device, and is decoded at its first use.

    Its views are lazy and read-only too. All else that is made from it is an ordinary tensor.
    """

    _outline: Tensor  # A meta tensor with the same layout.
    _decode: Callable[[], Tensor]
    _is_the_weight: bool  # True for a quantized weight itself, and False for a view or a cast.

    @classmethod
    def of(
        cls,
        outline: Tensor,
        device: torch.device,
        decode: Callable[[], Tensor],
        is_the_weight: bool = False,
    ) -> Self:
        """Returns a tensor with the layout of the meta tensor `outline`, and no memory yet.

        `decode` gives its values at their first use. `is_the_weight` is True for a layer's
        quantized weight itself, and False for a view or a cast.
        """
        weight = cls.shaped_like(outline, device)
        vars(weight).update(_outline=outline, _decode=decode, _is_the_weight=is_the_weight)
        # The weight itself passes for a Parameter, and for one that transformers has initialized.
        vars(weight).update(dict.fromkeys([PARAMETER_FLAG, hf.INITIALIZED_FLAG], is_the_weight))
        return weight

    @functools.cached_property
    def _decoded(self) -> Tensor:
        return self._decode()

    def _view(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the lazy view, or views, that an operator such as `select` or `split` makes."""
        outlines = operator(self._outline, *args, **kwargs)
        # Cached, so that the several views of a `split` run it once, and each takes its own item.
        decode = functools.cache(lambda: operator(self._decoded, *args, **kwargs))

        def decode_item(index: int) -> Tensor:
            return decode()[index]

        # torch requires a view to be an inference tensor exactly if its base is one.
        with torch.inference_mode(self.is_inference()):
            if isinstance(outlines, Tensor):
                return self.of(outlines, self.device, decode)
            return [
                self.of(outline, self.device, functools.partial(decode_item, index))
                for index, outline in enumerate(outlines)
            ]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Refuses a write, keeps a view lazy, and runs any other operator on decoded values."""
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():
            # torch then leaves composite operators such as `to` undecomposed. Their parts show
            # whether they make a view or a copy.
            result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if any(isinstance(tensor, cls) for tensor in written_arguments(func, args, kwargs)):
            raise ArgumentError(_WRITE_WOULD_BE_LOST)
        if func.is_view and isinstance(args[0], cls):
            return args[0]._view(func, args[1:], kwargs)
        args, kwargs = tree_map_only(cls, lambda weight: weight._decoded, (args, kwargs))
        return func(*args, **kwargs)

    # The rest are the ways to a tensor's memory that pass through no operator.
    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        raise ArgumentError(_WRITE_WOULD_BE_LOST)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad and self._is_the_weight:
            raise ArgumentError(_CANNOT_BE_TRAINED)
        return super().requires_grad_(requires_grad)

    def __setattr__(self, name: str, value: object) -> None:
        """Sends `weight.requires_grad = ...` through the check in `requires_grad_`."""
        if name == "requires_grad":
            self.requires_grad_(bool(value))
        else:
            super().__setattr__(name, value)

    def numpy(self, *, force: bool = False) -> numpy.ndarray[Any, Any]:
        array = self._decoded.numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> list[Any]:
        return self._decoded.tolist()

    def data_ptr(self) -> int:
        return self._decoded.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._decoded.untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentError(
            "The weight is quantized, so a write through DLPack would be lost. Pass a clone()."
        )

    def become_parameter(self) -> None:
        """Turns this object into an ordinary Parameter, for `nn.Parameter(weight)`."""
        torch.utils.swap_tensors(self, nn.Parameter(self._decoded.clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self.clone())


def is_traced() -> bool:
    """Whether a tracer runs, which has to see how a weight's values are made."""
    return torch.compiler.is_compiling() or are_function_transforms_active()


def traced_copy(values: Tensor) -> Tensor:
    """Returns a weight's values for a tracer. Under torch.compile, a write to them is an error."""
    if torch.compiler.is_dynamo_compiling():
        return unwritable_when_compiled(values, _WRITE_WOULD_BE_LOST)
    return values


class _LazyCast(torch.autograd.Function):
    """A differentiable `parameter.to(dtype)` that copies nothing until its values are used."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        values = parameter.detach()
        outline = torch.empty_like(values, dtype=dtype, device="meta")
        return LazyWeight.of(outline, values.device, functools.partial(values.to, dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None  # Autograd casts it to the parameter's dtype.


def lazily_cast(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a read-only copy in another dtype, which passes its gradient on.

    The copy is made at its first use, so reading only its dtype or shape costs no memory. Under a
    tracer, or for anything but a plain Parameter, it is an ordinary cast that is made at once.
    """
    if is_traced() or type(parameter) is not nn.Parameter:
        return traced_copy(parameter.to(dtype))
    return _LazyCast.apply(parameter, dtype)
