"""Tiny models, runners and plan entries, for the tests of calibration and of plans."""

import contextlib
import copy

import torch
from networks import Function, llama
from torch import nn

from dtype_bridge.models.calibration.batches import Batches, call
from dtype_bridge.models.calibration.runner import Runner, Stage
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey

ROUTES = torch.tensor([0, 3, 1, 0, 4, 3, 0, 1, 3, 0, 4])  # Each token's expert. Expert 2 has none.


def runner_of(model, batches, run=call):
    return Runner(Survey(model), Batches(model, batches, run, across_ranks=False))


def stage_of(model, batches, spare_bytes=1e9, modules=None, run=call):
    runner = runner_of(model, batches, run)
    return Stage("", runner, runner.survey.modules if modules is None else modules, spare_bytes)


def with_another_rank(runner, its_value=copy.deepcopy):
    """Has the runner gather a second rank's value, which is a function of this rank's."""
    runner.batches.gathered = lambda own: [own, its_value(own)]
    return runner


def bars_of(module, monkeypatch):
    """Returns a list that gets the total and the steps taken of each of the module's bars."""
    bars = []

    @contextlib.contextmanager
    def progress(title, total):
        steps = []
        yield lambda: steps.append(None)
        bars.append((total, len(steps)))

    monkeypatch.setattr(module, "progress", progress)
    return bars


def entry_of(**fields):
    """By default, that of a Linear(96, 5) with no bias."""
    layer = {"module": "fc", "weight": "weight", "type": "Linear", "shape": (5, 96)}
    return LayerPlan(**layer | {"dtype": torch.float32, "out_axes": (0,), "in_axis": 1} | fields)


def linears(*names, inputs=32):
    """Returns a model that has a Linear with no bias at each of these dotted names."""
    root = nn.Module()
    for name in names:
        *path, leaf = name.split(".")
        parent = root
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        parent.add_module(leaf, nn.Linear(inputs, 3, bias=False))
    return root


def small_llama(**changes):
    return llama(hidden_size=32, intermediate_size=48, **changes)


def small_experts(hidden=6, intermediate=10):
    """Returns five of Mixtral's experts."""
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    config = MixtralConfig(hidden_size=hidden, intermediate_size=intermediate, num_local_experts=5)
    experts = MixtralExperts(config).requires_grad_(False)
    for weight in experts.parameters():
        weight.normal_()
    return experts


def routed(experts):
    """Returns a model that sends its 11 tokens to the experts of ROUTES."""

    def forward(self, x, attention_mask=None):
        return self.experts(x, ROUTES[:, None], torch.ones(len(ROUTES), 1))

    return Function(forward, experts=experts)
