"""The class that a linear layer has while it is on a recipe."""

import typing
from typing import Any, NamedTuple

from torch import Tensor, nn

from dtype_bridge.models.subclasses import RECIPE_SETTINGS, Derived
from dtype_bridge.training.aware import Details
from dtype_bridge.training.products import multiply
from dtype_bridge.training.recipes import Recipe


class LayerSettings(NamedTuple):
    recipe: Recipe
    is_transposed: bool  # Whether the weight is [in, out].
    details: Details
    fused: tuple[nn.Module, ...]  # Those that share a tensor-level scale with it, itself included.


def settings_of(layer: nn.Module) -> LayerSettings | None:
    return vars(layer).get(RECIPE_SETTINGS)


def weight_of(layer: Any) -> Tensor:
    """Returns the weight of a layer that is on a recipe, as [out, in]."""
    return layer.weight.mT if layer._dtype_bridge_training.is_transposed else layer.weight


class Trained(Derived):
    """A linear layer whose products are quantized. Its parameters are the original's."""

    _dtype_bridge_training: LayerSettings | None = None

    def extra_repr(self) -> str:
        settings = self._dtype_bridge_training
        recipe = None if settings is None else f"recipe={settings.recipe}"
        return ", ".join(filter(None, [super().extra_repr(), recipe]))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        settings = self._dtype_bridge_training
        inputs = [*args, *kwargs.values()]
        if settings is None or len(inputs) != 1:
            return super().forward(*args, **kwargs)
        bias = typing.cast(Tensor | None, self.bias)
        fused_weights = [weight_of(layer) for layer in settings.fused]
        return multiply(
            inputs[0], weight_of(self), bias, settings.recipe, settings.details, fused_weights
        )
