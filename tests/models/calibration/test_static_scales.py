import copy
import math
from dataclasses import replace

import pytest
import torch
from helpers import sqnr
from networks import Function
from small_runs import bars_of
from torch import nn
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.calibration import static_scales
from dtype_bridge.tensors.schemes import PRESETS

X = torch.arange(-50.0, 150.0).view(50, 4) / 64


def calibrated(model, batches=(X,), scheme="int8_row", inputs="int8", skip=(), **options):
    plan = models.plan(model, scheme, skip, activations=inputs)
    return models.calibrate(model, plan, batches, **options)


def test_two_runs_give_a_layers_range_and_its_sqnr(monkeypatch):
    bars, layer = bars_of(static_scales, monkeypatch), nn.Linear(4, 3)
    plan = calibrated(layer, X.split(20))
    assert plan.layers[""].input_range == (-50 / 64, 149 / 64) and bars == [(6, 6)]
    expected = sqnr(layer(X), models.convert(layer, plan)(X))
    assert plan.layers[""].sqnr == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"observer": "Min-Max", "percentile": 90}, (-50, 149)),
        ({"observer": "Percentile", "percentile": 90}, (-30, 129)),
        ({"observer": "percentile", "percentile": 50.5}, (49, 50)),
        ({"observer": "percentile", "percentile": 100}, (-50, 149)),
        ({"observer": "percentile"}, (-50, 149)),
    ],
)
def test_the_observer_decides_the_ranges_of_layers_and_operators(options, expected):
    model = Function(lambda self, x: self.fc(x) + x, fc=nn.Linear(4, 4))
    plan = calibrated(model, **options)
    for span in plan.layers["fc"].input_range, plan.operators[":add#0"].input_ranges[1]:
        assert [end * 64 for end in span] == pytest.approx(expected, rel=0.008)


def test_inputs_with_a_scale_for_each_row_get_no_range_and_no_operators():
    model = Function(lambda self, x: self.fc(x) + x, fc=nn.Linear(4, 4), idle=nn.Linear(4, 4))
    for inputs in "int8_row", None:
        plan = models.plan(model, "int8", activations=inputs)
        stale = plan.layers | {"fc": replace(plan.layers["fc"], input_range=(0, 1))}
        plan = models.calibrate(model, replace(plan, layers=stale), [X])
        assert (plan.layers["fc"].input_range, plan.operators, plan.paths) == (None, {}, {})
        assert plan.layers["idle"].is_quantized and not plan.notes


def test_a_layer_that_needs_a_range_and_was_not_reached_stays_unquantized():
    model = Function(
        lambda self, x: x @ self.read.weight.T, read=nn.Linear(4, 3), idle=nn.Linear(4, 3)
    )
    plan = replace(models.plan(model, "int8", activations="int8"), notes=("Earlier.",))
    with pytest.warns(UserWarning, match="stay unquantized: idle.$") as caught:
        plan = models.calibrate(model, plan, [X])
    read, idle = plan.layers.values()
    assert (read.scheme, read.activations) == (PRESETS["int8"], None)
    assert (idle.scheme, idle.reason) == (None, "not reached in calibration")
    assert plan.notes == ("Earlier.", str(caught[0].message)) and caught[0].filename == __file__


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: x + x.relu(), ""),
        (lambda self, x: x.tanh() + x, "its inputs do not come from quantized operators"),
        (
            lambda self, x: (x + x.relu()).softmax(1),
            "its sum goes into a softmax, so it may add a mask",
        ),
        (lambda self, x: x + x[:1, :1], "an input held a single value, which gives no range"),
        (lambda self, x: x + x / 0, "an input held NaN or infinity"),
    ],
)
def test_an_operator_is_quantized_or_says_why_not(forward, reason):
    entry = calibrated(Function(forward)).operators[":add#0"]
    assert (entry.reason, entry.scheme) == (reason, None)
    assert entry.activations == (None if reason else PRESETS["int8"])


def test_an_operator_in_a_skipped_module_is_skipped_and_only_callers_keep_their_paths():
    block = Function(lambda self, x: x + x.relu())
    model = nn.Sequential(nn.Sequential(block), copy.deepcopy(block), nn.Linear(4, 3))
    plan = calibrated(model, skip="0")
    assert {name: entry.reason for name, entry in plan.operators.items()} == {
        "0.0:add#0": "skipped",
        "1:add#0": "",
    }
    assert set(plan.paths) == {"0.0", "1"}
    assert calibrated(model, operators=False).operators == {}


@pytest.mark.parametrize(("scheme", "expected"), [("fp8_row", PRESETS["fp8_row"]), ("bf16", None)])
def test_an_operator_that_takes_a_weight_gets_the_plans_scheme(scheme, expected):
    model = Function(lambda self, x: functional.linear(x, self.w), w=torch.randn(3, 4))
    assert calibrated(model, scheme=scheme).operators[":linear#0"].scheme == expected


@pytest.mark.parametrize(
    ("options", "followers", "after_add"),
    [
        ({}, [("norm", "relu"), (None, None)], "relu()"),
        ({"fuse": False}, [(None, None)] * 2, None),
        ({"skip": "conv"}, [(None, None)] * 2, "relu()"),
    ],
)
def test_the_norm_and_relu_that_always_follow_are_named(options, followers, after_add):
    def forward(self, x):
        y = self.relu(self.norm(self.conv(x)))
        return self.relu(self.twice(y)), self.other_relu(self.twice(y)), (y + y.flatten(2)).relu()

    layers = {"conv": nn.Conv1d(2, 3, 2, stride=3), "twice": nn.Conv1d(3, 3, 1)}
    model = Function(
        forward, **layers, norm=nn.BatchNorm1d(3), relu=nn.ReLU(), other_relu=nn.ReLU()
    )
    plan = calibrated(model, [X.view(4, 2, 25)], **options)
    assert [(entry.norm, entry.relu) for entry in plan.layers.values()] == followers
    assert plan.operators[":add#0"].relu == after_add
    assert plan.layers["twice"].fuse is options.get("fuse", True)
    assert plan.layers["twice"].convolution.input_shape == (4, 3, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plan": "int8"}, "what models.plan returns, not 'int8'"),
        ({"observer": "mse"}, "'minmax' or 'percentile', not 'mse'"),
        *[({"percentile": bad}, "above 50 and at most 100") for bad in (50, 7, 100.5, math.nan)],
        ({"model": nn.Linear(4, 3, device="meta")}, "needs real weights"),
    ],
)
def test_bad_arguments_are_named(options, message):
    layer = nn.Linear(4, 3)
    with pytest.raises(db.ArgumentError, match=message):
        models.calibrate(
            **{"model": layer, "plan": models.plan(layer, "fp8"), "batches": [X]} | options
        )
