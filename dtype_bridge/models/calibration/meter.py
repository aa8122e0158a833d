"""The SQNR of each quantized layer and operator alone, on the unconverted model's own inputs."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.runtime.installation import trial_layer
from dtype_bridge.models.runtime.weight_parts import PartMaker
from dtype_bridge.models.static.functions import TracedCall, run_quantized, scale_rows
from dtype_bridge.models.static.tracer import Watcher

_EXACT = 200.0  # The decibels shown where there is no error at all: JSON has no infinity.


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return _EXACT
    return -math.inf if signal / noise == 0 else 10 * math.log10(signal / noise)


class Meter(Watcher):
    def __init__(self, survey: Survey, layers: dict[str, LayerPlan], plan: Plan) -> None:
        super().__init__(survey, layers)
        self.plan, make = plan, PartMaker(survey, layers)
        self.trials = {
            module: trial_layer(survey, {name: layers[name] for name in names}, make)
            for module, names in self.layers.items()
        }
        self.energies: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])  # signal, noise

    def _add(self, name: str, exact: Tensor, approximate: Tensor) -> None:
        for index, x in enumerate((exact.float(), exact.float() - approximate.float())):
            self.energies[name][index] += float(torch.linalg.vector_norm(x)) ** 2

    def on_layer(self, module: str, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            pair = output, self.trials[module].forward(*args, **kwargs)
            for name in self.layers[module]:
                norm = self.plan.layers[name].norm
                self._add(
                    name, *(pair if norm is None else map(self.survey.modules[norm].forward, pair))
                )

    def on_operator(self, name: str, call: TracedCall, args: Any, kwargs: Any) -> Any:
        entry = self.plan.operators.get(name)
        if entry is None or entry.activations is None:
            return call.function(*args, **kwargs)
        approximate = run_quantized(call, replace(entry, relu=None), scale_rows(entry), write=False)
        exact = call.function(*args, **kwargs)
        self._add(name, exact, approximate)
        return exact


def with_sqnr(plan: Plan, of_each_rank: list[dict[str, list[float]]]) -> Plan:
    def measured(name: str, entry: Any) -> Any:
        found = [energies[name] for energies in of_each_rank if name in energies]
        signal, noise = sum(pair[0] for pair in found), sum(pair[1] for pair in found)
        if not 0 < signal + noise < math.inf or not signal:
            return replace(entry, sqnr=None)
        return replace(entry, sqnr=round(decibels(signal, noise), 2))

    return replace(
        plan,
        layers={name: measured(name, entry) for name, entry in plan.layers.items()},
        operators={name: measured(name, entry) for name, entry in plan.operators.items()},
    )
