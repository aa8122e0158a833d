import math

import pytest
import torch
from networks import Function
from small_runs import entry_of, runner_of
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from dtype_bridge import models
from dtype_bridge.models.calibration.meter import Energies, Meter, with_sqnr
from dtype_bridge.models.plans.entries import OperatorPlan
from dtype_bridge.tensors.schemes import PRESETS


def int8(x, amax):
    return (x * 127 / amax).round() * amax / 127


def energies_of(model, plan, batches):
    runner = runner_of(model, batches)
    chosen = {name: entry for name, entry in plan.layers.items() if entry.scheme}
    meter = Meter(runner.survey, chosen, plan)
    runner.run([meter])
    return {name: (each.signal, each.noise) for name, each in meter.energies.items()}


def expected_energies(exact, approximate):
    sums = exact.square().sum().item(), (exact - approximate).square().sum().item()
    return pytest.approx(sums, rel=1e-3)


def test_each_layer_is_measured_on_the_unconverted_models_real_tokens():
    layers = {"a": nn.Linear(5, 7), "b": nn.Linear(7, 3), "skipped": nn.Linear(3, 3)}
    model = Function(lambda self, x, **_: self.skipped(self.b(self.a(x))), **layers)
    x, mask = torch.randn(2, 6, 5), torch.arange(6) % 3
    batches = [{"x": each, "attention_mask": mask} for each in x]
    energies = energies_of(model, models.plan(model, "int8", skip="skipped"), batches)
    hidden, w = model.a(x[:, mask > 0]), model.b.weight
    approximate = functional.linear(hidden, int8(w, w.abs().max()), model.b.bias)
    assert list(energies) == ["a", "b"]
    assert energies["b"] == expected_energies(model.b(hidden), approximate)


def test_an_operator_is_measured_before_it_writes_to_its_input():
    outputs = []
    model = Function(lambda self, a, b: outputs.append(a.add_(b).add_(b).add_(b).tanh()))
    a, b = torch.rand(2, 40)
    quantized = OperatorPlan(activations=PRESETS["int8"], input_ranges=((-1, 1), (-3, 3)))
    plan = models.Plan(layers={}, operators={":add#0": quantized, ":add#1": OperatorPlan()})
    energies = energies_of(model, plan, [(a, b)])
    assert energies == {":add#0": expected_energies(a + b, int8(a, 1) + int8(b, 3))}
    assert_close(outputs, [(a + 3 * b).tanh()])


@pytest.mark.parametrize(
    ("by_rank", "expected"),
    [
        ([(5, 1), (15, 2)], 8.24),
        ([(5, 0)], 200),
        ([(1e308, 1e308)], None),
        ([(0, 1)], None),
        ([(math.inf, 1)], None),
        ([(1, math.nan)], None),
        ([], None),
    ],
)
def test_the_sqnr_is_that_of_all_ranks_sums(by_rank, expected):
    """10 log10(20 / 3) is 8.239."""
    plan = models.Plan(layers={"fc": entry_of(sqnr=1.0)}, operators={":add#0": OperatorPlan()})
    energies = [dict.fromkeys(["fc", ":add#0"], Energies(*sums)) for sums in by_rank]
    measured = with_sqnr(plan, [*energies, {}])
    assert measured.layers["fc"].sqnr == measured.operators[":add#0"].sqnr == expected
