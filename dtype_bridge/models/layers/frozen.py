"""The Parameters that hold codes and scales, which nothing can make trainable."""

from typing import Self

from torch import Tensor, nn

from dtype_bridge._compat.distributed import is_dtensor


class FrozenParameter(nn.Parameter):
    """A Parameter whose `requires_grad` stays False: setting it is silently ignored.

    `model.requires_grad_(True)` asks every Parameter for one, and torch raises on integers.
    """

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Self:
        return super().__new__(cls, data.detach(), requires_grad=False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        pass


def _stay_frozen(requires_grad: bool = True) -> None:
    """Does nothing. It takes the place of a DTensor's `requires_grad_`."""


def freeze(parameter: nn.Parameter) -> None:
    """Makes a Parameter ignore `requires_grad_(True)` from now on, and keeps it the same object.

    torch makes new Parameters when it loads or shards a layer, and those have to be frozen again.
    """
    if type(parameter) is nn.Parameter:
        parameter.requires_grad_(False)
        parameter.__class__ = FrozenParameter
    elif is_dtensor(parameter):  # It has to keep its class.
        vars(parameter)["requires_grad_"] = _stay_frozen
