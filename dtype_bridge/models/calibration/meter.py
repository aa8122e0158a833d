"""The SQNR of each quantized layer and operator alone, on the unconverted model's own inputs."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dtype_bridge.models.calibration.batches import without_padding
from dtype_bridge.models.layers.installation import trial_layer
from dtype_bridge.models.layers.rounding import WeightRounder
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.static.functions import Args, Kwargs, TracedCall, run_quantized, scale_rows
from dtype_bridge.models.static.tracer import Watcher

_EXACT = 200.0  # The decibels shown where there is no error at all: JSON has no infinity.


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return _EXACT
    ratio = signal / noise
    return -math.inf if ratio == 0 else 10 * math.log10(ratio)


@dataclass
class Energies:
    """The sums of squares of an output and of its error."""

    signal: float = 0.0
    noise: float = 0.0


def _energy(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x)) ** 2


class Meter(Watcher):
    """Runs a quantized copy beside each layer and operator, and sums the error."""

    def __init__(self, survey: Survey, layers: dict[str, LayerPlan], plan: Plan) -> None:
        super().__init__(survey, layers)
        self.plan = plan
        rounder = WeightRounder(survey, layers)
        self.trials = {
            module: trial_layer(survey, {name: layers[name] for name in names}, rounder)
            for module, names in self.layers.items()
        }
        self.energies: dict[str, Energies] = defaultdict(Energies)

    def _add(self, name: str, exact: Tensor, approximate: Tensor) -> None:
        exact = without_padding(exact, self.batch).float()
        approximate = without_padding(approximate, self.batch).float()
        self.energies[name].signal += _energy(exact)
        self.energies[name].noise += _energy(exact - approximate)

    def on_layer(
        self, module: str, layer: nn.Module, args: Args, kwargs: Kwargs, output: object
    ) -> None:
        if not isinstance(output, Tensor):
            return
        approximate = self.trials[module].forward(*args, **kwargs)
        for name in self.layers[module]:
            self._add(name, output, approximate)

    def on_operator(self, name: str, call: TracedCall, args: Args, kwargs: Kwargs) -> Tensor:
        entry = self.plan.operators.get(name)
        if entry is None or entry.activations is None:
            return call.function(*args, **kwargs)
        approximate = run_quantized(call, entry, scale_rows(entry), write=False)
        exact = call.function(*args, **kwargs)
        self._add(name, exact, approximate)
        return exact


def with_sqnr(plan: Plan, energies_by_rank: list[dict[str, Energies]]) -> Plan:
    """Returns the plan with the SQNR of each layer and operator that was measured."""

    def sqnr_of(name: str) -> float | None:
        measured = [energies[name] for energies in energies_by_rank if name in energies]
        signal = sum(energies.signal for energies in measured)
        noise = sum(energies.noise for energies in measured)
        if not signal or not math.isfinite(signal + noise):
            return None
        return round(decibels(signal, noise), 2)

    layers = {name: replace(entry, sqnr=sqnr_of(name)) for name, entry in plan.layers.items()}
    operators = {name: replace(entry, sqnr=sqnr_of(name)) for name, entry in plan.operators.items()}
    return replace(plan, layers=layers, operators=operators)
