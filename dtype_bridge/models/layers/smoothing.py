"""Smoothing, as changes to a model's parameters that together leave its outputs the same."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Smoothing:
    """Some layers' inputs are divided by a scale for each channel, and their weights multiplied.

    The division is folded into what makes the input: a norm, or the rows of another layer.
    """

    input_scales: dict[str, Tensor] = field(default_factory=dict)  # By layer.
    # By parameter. They broadcast, and are kept apart: their product would be as large as it is.
    factors: dict[str, list[Tensor]] = field(default_factory=dict)
    replacements: dict[str, Tensor] = field(default_factory=dict)  # The norms' new weights.

    @property
    def parameter_names(self) -> list[str]:
        return [*self.factors, *self.replacements]

    def multiply(self, parameter: str, factor: Tensor) -> None:
        """Records that the parameter of this name is to be multiplied. `applied` does it."""
        self.factors.setdefault(parameter, []).append(factor)

    def applied(self, parameter: str, values: Tensor) -> Tensor:
        """Returns the parameter's values after smoothing, in float32 or wider if they change."""
        if parameter in self.replacements:
            return self.replacements[parameter].to(values.device)
        for factor in self.factors.get(parameter, ()):
            values = values * factor.to(values.device)
        return values

    def smoothed_input(self, layer: str, x: Tensor) -> Tensor:
        return x / self.input_scales[layer] if layer in self.input_scales else x

    def smoothed_hessian(self, layer: str, hessian: Tensor) -> Tensor:
        """Returns X^T X for the layer's smoothed inputs X / scale, given that for its inputs X."""
        if (scale := self.input_scales.get(layer)) is None:
            return hessian
        return hessian / scale / scale[:, None]


def combined(smoothings: Iterable[Smoothing]) -> Smoothing:
    """Returns one smoothing that makes all the changes of these."""
    whole = Smoothing()
    for smoothing in smoothings:
        whole.input_scales |= smoothing.input_scales
        whole.replacements |= smoothing.replacements
        for parameter, factors in smoothing.factors.items():
            whole.factors.setdefault(parameter, []).extend(factors)
    return whole
