import copy
import subprocess
import sys

import pytest
import torch
from converted_models import calibrated_plan
from fused_models import statically_converted
from helpers import ROOT
from networks import Function, resnet
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models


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
