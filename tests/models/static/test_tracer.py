"""Calibration sees which module calls what, on which inputs, and what follows each layer."""

import contextlib
import copy
import subprocess
import sys

import pytest
import torch
from converted_models import (
    X,
    calibrated_plan,
)
from fused_models import statically_converted
from helpers import ROOT
from networks import Function, batch_norm, resnet
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.calibration.batches import Batches, call
from dtype_bridge.models.calibration.runner import Runner
from dtype_bridge.models.plans.entries import ConvolutionCall
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.static import tracer


def test_the_percentile_observer_agrees_with_quantile():
    x = torch.randn(20000, 8)
    x[0, 0] = 1e6
    plan = calibrated_plan(nn.Linear(8, 4), x.split(5000), observer="percentile", percentile=99.9)
    expected = x.quantile(torch.tensor([0.001, 0.999])).tolist()
    assert plan.layers[""].input_range == pytest.approx(expected, rel=0.01)


def test_a_type_passes_through_relu_and_pooling_but_not_through_tanh():
    def function(self, x):
        y = functional.dropout(functional.max_pool1d(self.fc(x).relu(), 1), 0.1, False).flatten(1)
        return y + x, y.tanh() + x

    plan = calibrated_plan(Function(function, fc=nn.Linear(4, 4)), [torch.randn(3, 4)])
    assert [entry.activations is not None for entry in plan.operators.values()] == [True, False]


def test_calibration_leaves_the_model_as_it_was_even_when_it_fails():
    model = resnet().train()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(db.DTypeBridgeError, match="at least one batch"):
        calibrated_plan(model, [])
    with pytest.raises(db.DTypeBridgeError, match="input of 0 held NaN"):
        calibrated_plan(model, [torch.full((2, 3, 12, 12), torch.nan)])
    with pytest.raises(RuntimeError, match="channels"):
        calibrated_plan(model, [torch.randn(2, 3, 12, 12), torch.randn(2, 5, 12, 12)])
    assert all(m.training and not m._forward_hooks for m in model.modules())
    assert_close(model.state_dict(), before, rtol=0, atol=0)


RANK = """
import sys, torch, networks
from dtype_bridge import models
rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
torch.manual_seed(0)
model, batches = networks.resnet(), torch.randn(2, 4, 3, 12, 12)
plan = models.plan(model, "int8_row", activations="uint8")
models.calibrate(model, plan, [batches[rank]], observer="percentile").save(f"{folder}/{rank}.json")
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_two_ranks_get_the_plan_of_one_process_with_all_the_batches(tmp_path):
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK, rank, tmp_path], cwd=ROOT / "tests/support")
        for rank in "01"
    ]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    model, batches = resnet(), torch.randn(2, 4, 3, 12, 12)
    expected = calibrated_plan(model, list(batches), "uint8", observer="percentile")
    assert [models.Plan.load(tmp_path / f"{rank}.json") for rank in "01"] == [expected] * 2


def test_labels_in_a_batch_get_a_hint():
    with pytest.raises(db.DTypeBridgeError, match="If it holds labels, pass run="):
        calibrated_plan(nn.Linear(4, 4), [(torch.ones(2, 4), torch.ones(2))])


@pytest.mark.parametrize("inputs", ["int8", "uint8", "fp8"])
def test_a_mask_that_calibration_saw_as_zeros_still_masks(inputs):
    def scores(self, x, mask):
        return (self.q(x) @ self.k(x).mT + mask).softmax(-1)

    x, no_padding = torch.randn(4, 16, 32), torch.zeros(4, 1, 16)
    model = Function(scores, q=nn.Linear(32, 32), k=nn.Linear(32, 32))
    mask = no_padding.index_fill(-1, torch.arange(4, 16), -torch.inf)
    assert not statically_converted(model, (x, no_padding), inputs=inputs)(x, mask)[..., 4:].any()


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_the_int8_recipes_convolutions_are_native_once_calibration_has_seen_their_sizes(gpu):
    model = nn.Sequential(
        nn.Conv2d(3, 32, 7, 2, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, padding="same")
    )
    plan = models.plan(model, "int8_row", activations="int8")
    assert {support.status for support in plan.check(gpu).values()} == {"unknown"}
    plan = models.calibrate(model, plan, [torch.randn(2, 3, 32, 32)])
    assert {support.status for support in plan.check(gpu).values()} == {"native"}


def trace_of(model, *batches, **options):
    survey = Survey(model)
    layers = models.plan(model, "int8_row", **options).layers
    observer = tracer.Tracer(
        survey, {name: each for name, each in layers.items() if each.scheme}, None
    )
    Runner(survey, Batches(model, batches or [X], call, False)).run([observer])
    return observer.trace


def test_operators_are_named_by_their_caller_and_their_inputs_seen_before_a_write():
    child = Function(lambda self, x: x.clone().add_(x + x))
    model = Function(
        lambda self, x: self.child(x) * x if len(x) > 2 else torch.cat([x, x / 10]), child=child
    )
    trace = trace_of(
        model, torch.tensor([1.0, 2, 3]), torch.tensor([-1.0, 0, 2]), torch.tensor([10.0, 20])
    )
    assert {name: [seen.range() for seen in ranges] for name, ranges in trace.inputs.items()} == {
        "child:add#0": [(-1, 3), (-1, 3)],
        "child:add#1": [(-1, 3), (-2, 6)],
        ":mul#0": [(-3, 9), (-1, 3)],
        ":cat#0": [(1, 20)],
    }
    assert trace.paths == {"child": {("add()", "add()")}, "": {("mul()",), ("cat()",)}}


def test_what_a_layer_calls_is_no_operator():
    assert not trace_of(nn.Sequential(nn.Linear(64, 3))).inputs


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda self, x: x + x.T.T.relu(), [True]),
        (lambda self, x: x + x.sin(), [False]),
        (lambda self, x: x + x.sin().relu(), [False]),
        (lambda self, x: x @ x.sin().T, [True]),
        (lambda self, x: x.sin() @ x.sin().T, [False]),
        (lambda self, x: x.sin() @ self.w, [True]),
        (lambda self, x: (y := x.sin(), functional.linear(y, self.w.cos()) + y), [True, True]),
        (lambda self, x: (y := x.sin(), self.fc(y) + y), [True]),
        (lambda self, x: self.skipped(x.sin()) + x, [False]),
        (lambda self, x: x.clone().add_(x.sin()) * x, [False, False]),
        (lambda self, x: self.child(x.sin()), [False]),
    ],
)
def test_an_operator_is_worth_quantizing_if_its_inputs_are_8_bit_data_anyway(function, expected):
    children = {
        "fc": nn.Linear(64, 64),
        "skipped": nn.Linear(64, 64),
        "child": Function(lambda self, x: x + x),
    }
    trace = trace_of(Function(function, w=torch.ones(64, 64), **children), skip="skipped")
    assert list(trace.worthwhile.values()) == [{each} for each in expected]


attention = functional.scaled_dot_product_attention


@pytest.mark.parametrize(
    ("function", "masks"),
    [
        (lambda x: (x + x).softmax(-1), {":add#0"}),
        (lambda x: (x + x + x).to(torch.float64).view(-1).log_softmax(-1), {":add#0", ":add#1"}),
        (lambda x: (x * x).softmax(-1), set()),
        (lambda x: (x + x).relu().softmax(-1), set()),
        (lambda x: (x + x).sin().softmax(-1), set()),
        (lambda x: attention(x + x, x + x, x + x, x + x), {":add#3"}),
        (lambda x: attention(x + x, x + x, x + x), set()),
    ],
)
def test_a_sum_that_reaches_a_softmax_unchanged_may_be_a_mask(function, masks):
    assert trace_of(Function(lambda self, x: function(x)), X[:, :8]).masks == masks


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (
            lambda self, x: self.relu(self.norm(self.conv(x))),
            {("conv", "batch_norm"): {"norm"}, ("conv", "relu"): {"relu"}},
        ),
        (lambda self, x: self.norm(self.conv(x).relu()), {("conv", "relu"): {"relu()"}}),
        (lambda self, x: self.relu(self.conv(x).flatten()), {}),
        (lambda self, x: (x + x).relu_().relu(), {(":add#0", "relu"): {"relu()"}}),
    ],
)
def test_a_norm_or_relu_that_takes_a_result_as_it_is_follows_its_maker(function, expected):
    model = Function(function, conv=nn.Conv2d(3, 3, 1), norm=batch_norm(3), relu=nn.ReLU())
    assert trace_of(model, torch.randn(2, 3, 4, 4)).followers == expected


def test_a_convolution_keeps_its_geometry_and_its_largest_input():
    model = nn.Sequential(
        nn.Conv1d(4, 6, 1, 2, 3, 5, 2), nn.ConvTranspose1d(6, 4, 1, 2, output_padding=1)
    )
    calls = trace_of(
        model, torch.ones(1, 4, 9), torch.ones(3, 4, 5), torch.ones(2, 4, 7)
    ).convolutions
    assert calls["0"] == ConvolutionCall(
        input_shape=(3, 4, 5), stride=(2,), padding=(3,), dilation=(5,), groups=2
    )
    assert calls["1"].output_padding == (1,)


def test_the_traces_of_two_ranks_merge_into_that_of_all_batches():
    def forward(self, x):
        y = self.conv(x)
        return (y + y).softmax(-1) if len(x) > 1 else (self.relu(y) + y.sin()) * y

    model = Function(forward, conv=nn.Conv1d(3, 3, 1), relu=nn.ReLU())
    batches = torch.randn(2, 3, 5), torch.randn(1, 3, 4) * 9, torch.randn(2, 3, 3)
    merged, expected = tracer.Trace(), trace_of(model, *batches)
    for batch in batches:
        merged.merge(trace_of(model, batch))
    for trace in merged, expected:
        trace.inputs = {
            name: [seen.range() for seen in ranges] for name, ranges in trace.inputs.items()
        }
    assert merged == expected and merged.worthwhile[":add#0"] == {True, False}


def test_a_module_whose_hook_raised_before_it_ran_leaves_its_parents_frame_alone():
    def forward(self, x):
        with contextlib.suppress(ZeroDivisionError):
            self.child(x)
        return x + x

    model = Function(forward, child=nn.ReLU())
    model.child.register_forward_pre_hook(lambda *arguments: 1 / 0)
    assert trace_of(model).paths == {"": {("add()",)}}
