"""The SQNR of each quantized layer and operator alone, on the unconverted model's own inputs."""

import copy
import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge.models.calibration.tracer import Watcher
from dtype_bridge.models.conversion import group_ranges, norm_of
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.plans.survey import Survey
from dtype_bridge.models.runtime import installation as installing
from dtype_bridge.models.runtime.operators import Call, run_quantized, scale_rows

_EXACT = 200.0  # The decibels shown where there is no error at all: JSON has no infinity.


class Meter(Watcher):
    def __init__(self, survey: Survey, layers: dict[str, LayerPlan], plan: Plan) -> None:
        super().__init__(survey, layers)
        self.plan = plan
        self.shared = group_ranges(layers, survey)
        self.energies: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])  # signal, noise

    def _add(self, name: str, exact: Tensor, approximate: Tensor) -> None:
        for index, x in enumerate((exact.float(), exact.float() - approximate.float())):
            self.energies[name][index] += float(torch.linalg.vector_norm(x)) ** 2

    def on_layer(self, name: str, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        entry = self.plan.layers[name]
        norm = norm_of(entry, self.survey)
        values, parts = installing.folded(layer, entry, norm)
        parts["weight"] = installing.weight_part(values, entry, entry.dtype, self.shared[name])
        trial = copy.copy(layer)
        trial._modules = dict(layer._modules)
        trial._parameters = {
            key: p if p is None else nn.Parameter(p.detach(), False)
            for key, p in layer._parameters.items()
        }
        installing.install(trial, entry, parts | installing.input_part(entry, values))
        pair = output, trial.forward(*args, **kwargs)
        self._add(name, *(pair if norm is None else map(norm.forward, pair)))

    def on_operator(self, name: str, call: Call, args: Any, kwargs: Any) -> Any:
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
        return replace(entry, sqnr=round(10 * math.log10(signal / noise), 2) if noise else _EXACT)

    return replace(
        plan,
        layers={name: measured(name, entry) for name, entry in plan.layers.items()},
        operators={name: measured(name, entry) for name, entry in plan.operators.items()},
    )
