"""The SQNR of each quantized layer and operator alone, on the unconverted model's own inputs.

An operator is a functional call, such as an add or a matmul. It is named for the module that makes
it, so "block:add#0" is the first add in the forward of "block".
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.models.calibration.layer_inputs import without_padding
from dtype_bridge.models.calibration.outputs import decibels
from dtype_bridge.models.calibration.runner import FunctionCall, ModuleCall
from dtype_bridge.models.layers.installation import trial_layer
from dtype_bridge.models.model_source import ModelSource
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.sources import Conversion
from dtype_bridge.models.static.functions import run_quantized, scale_rows
from dtype_bridge.models.static.tracer import OperatorObserver


@dataclass
class Energies:
    """The sums of squares of an output and of its error."""

    signal: float = 0.0
    noise: float = 0.0


def _energy(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x)) ** 2


class Meter(OperatorObserver):
    """Runs a quantized copy beside each layer and operator, and sums the error."""

    def __init__(self, survey: Survey, layers: dict[str, LayerPlan], plan: Plan) -> None:
        """`layers` has the weights to measure, and `plan` the operators with their ranges."""
        super().__init__(survey, layers)
        self.plan = plan
        conversion = Conversion(ModelSource(survey), layers)
        # A converted copy of each layer. The base class's `names_in` lists each module's weights.
        self.trials = {
            module: trial_layer(
                survey, {name: layers[name] for name in names}, conversion.for_layer
            )
            for module, names in self.names_in.items()
        }
        self.energies: dict[str, Energies] = defaultdict(Energies)
        # The name and the quantized result of the running operator, or None if it is unquantized.
        self._approximate: tuple[str, Tensor] | None = None

    def _add(self, name: str, exact: Tensor, approximate: Tensor) -> None:
        """Adds the squares of an output and of its error to `energies[name]`, without padding."""
        exact = without_padding(exact, self.batch).float()
        approximate = without_padding(approximate, self.batch).float()
        self.energies[name].signal += _energy(exact)
        self.energies[name].noise += _energy(exact - approximate)

    def after_module(self, call: ModuleCall, output: object) -> object:
        """Runs the layer's quantized copy on the same arguments, and adds up its error."""
        self.leave(call)  # The operators after this are named for the module's caller again.
        if call.name in self.trials and isinstance(output, Tensor):
            approximate = self.trials[call.name].forward(*call.args, **call.kwargs)
            for name in self.names_in[call.name]:
                self._add(name, output, approximate)
        return output

    def before_function(self, call: FunctionCall) -> None:
        """Runs the quantized form of a planned operator, and keeps its result.

        It runs before the model's own call, since that may be in place, as `x += y` is.
        """
        self._approximate = None
        running = self.operator_of(call)  # None unless the call is one that can be quantized.
        if running is None:
            return
        entry = self.plan.operators.get(running.name)
        if entry is None or entry.activations is None:  # The plan does not quantize it.
            return
        # `scale_rows` has each input's calibrated scale and zero point. With write=False, an
        # in-place call leaves its input as it is.
        result = run_quantized(running.call, entry, scale_rows(entry), write=False)
        self._approximate = running.name, result

    def after_function(self, call: FunctionCall, output: Any) -> object:
        """Adds up the error of the quantized result that `before_function` kept, if any."""
        if self._approximate is not None:
            name, approximate = self._approximate
            self._add(name, output, approximate)
        return output


def _sqnr(name: str, energies_by_rank: list[dict[str, Energies]]) -> float | None:
    """Returns the SQNR in decibels, or None if no signal was measured or a sum is not finite."""
    measured = [of_rank[name] for of_rank in energies_by_rank if name in of_rank]
    signal = sum(energies.signal for energies in measured)
    noise = sum(energies.noise for energies in measured)
    if not signal or not math.isfinite(signal + noise):
        return None
    return round(decibels(signal, noise), 2)


def with_sqnr(plan: Plan, energies_by_rank: list[dict[str, Energies]]) -> Plan:
    """Returns the plan with the SQNR of each layer and operator that was measured.

    `energies_by_rank` has each rank's sums of squares, by name.
    """
    layers = {
        name: replace(entry, sqnr=_sqnr(name, energies_by_rank))
        for name, entry in plan.layers.items()
    }
    operators = {
        name: replace(entry, sqnr=_sqnr(name, energies_by_rank))
        for name, entry in plan.operators.items()
    }
    return replace(plan, layers=layers, operators=operators)
