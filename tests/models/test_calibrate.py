import copy
import operator
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, sqnr
from networks import Function, held_bytes, llama, resnet
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models


def calibrated(model, batches, activations="int8", **options):
    plan = models.plan(model, "int8_row", activations=activations)
    return models.calibrate(model, plan, batches, **options)


def int8(x, dim=None):
    scale = x.abs().amax(dim, keepdim=True) / 127
    return (x / scale).round() * scale


@pytest.mark.parametrize(("scheme", "least"), [("uint8", 38), ("int8", 35), ("fp8", 25)])
def test_a_residual_network_is_accurate_and_its_norms_and_relus_are_named(scheme, least, tmp_path):
    model, x = resnet(), torch.randn(8, 3, 12, 12)
    expected = model(x)
    plan = calibrated(model, (torch.randn(8, 3, 12, 12) for _ in range(4)), scheme)
    fused = {name: (e.norm, e.relu) for name, e in plan.layers.items()}
    assert fused["0"] == ("1", "2") and fused["8"] == (None, None)
    assert fused["4.conv1"] == ("4.bn1", "4.relu") and fused["4.conv2"] == ("4.bn2", None)
    assert {n: e.relu for n, e in plan.operators.items()} == {
        "4:add#0": "relu()",
        "5:add#0": "relu()",
    }
    assert str(plan).count(" dB") == 8
    plan.save(tmp_path / "plan.json")
    assert models.Plan.load(tmp_path / "plan.json") == plan
    models.convert(model, plan)
    assert held_bytes(model) == plan.nbytes
    assert sqnr(expected, model(x)) > least
    assert sqnr(expected, models.convert(model, "int8_row")(x)) > 38
    assert repr(models.restore(model)) == repr(resnet())
    assert sqnr(expected, model(x)) > 38
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_a_static_scale_clips_what_calibration_did_not_see():
    layer, x = nn.Linear(8, 4), torch.randn(16, 8)
    w, bias = int8(layer.weight.detach(), 1), layer.bias
    plan = calibrated(layer, [x])
    assert plan.layers[""].sqnr == pytest.approx(sqnr(layer(x), int8(x) @ w.T + bias), abs=0.02)
    models.convert(layer, plan)
    assert_close(layer(x), int8(x) @ w.T + bias)
    assert_close(layer(torch.full((8,), 1e4)), x.abs().max() * w.sum(1) + bias)


def test_the_percentile_observer_agrees_with_quantile():
    x = torch.randn(20000, 8)
    x[0, 0] = 1e6
    plan = calibrated(nn.Linear(8, 4), x.split(5000), observer="percentile", percentile=99.9)
    expected = x.quantile(torch.tensor([0.001, 0.999])).tolist()
    assert plan.layers[""].input_range == pytest.approx(expected, rel=0.01)


SPELLINGS = [
    ("add", operator.add),
    ("add", lambda a, b: torch.add(input=a, other=b, alpha=2)),
    ("add", lambda a, b: operator.iadd(a.clone(), b)),
    ("add", lambda a, b: a.clone().add_(b)),
    ("mul", operator.mul),
    ("mul", lambda a, b: a.clone().mul_(b)),
    ("matmul", operator.matmul),
    ("matmul", lambda a, b: torch.matmul(a, other=b.mT)),
    ("bmm", lambda a, b: a.bmm(mat2=b)),
]


@pytest.mark.parametrize(("kind", "function"), SPELLINGS)
def test_each_spelling_is_the_same_operator(kind, function):
    a, b = torch.randn(2, 2, 6, 6)
    model = Function(lambda self, a, b: function(a, b) * 2 + 1)
    plan = calibrated(model, [(a, b)])
    assert list(plan.operators) == [f":{kind}#0"]
    assert_close(models.convert(model, plan)(a, b), function(int8(a), int8(b)) * 2 + 1)


def test_nested_arguments_are_reached():
    model = Function(lambda self, pair: torch.cat(tensors=[pair["a"], pair["b"][0]], dim=1))
    pair = {"a": torch.randn(2, 3), "b": [torch.randn(2, 4)]}
    expected = int8(model(pair))
    assert_close(models.convert(model, calibrated(model, [{"pair": pair}]))(pair), expected)


@pytest.mark.parametrize(
    ("function", "w", "x", "axes"),
    [
        (functional.linear, (4, 8), (3, 8), 1),
        (
            lambda x, w: functional.conv2d(x, w, None, 2, padding=1),
            (4, 3, 3, 3),
            (2, 3, 6, 6),
            (1, 2, 3),
        ),
        (lambda x, w: functional.conv_transpose1d(x, weight=w), (3, 4, 2), (2, 3, 6), (0, 2)),
        (lambda x, w: functional.embedding_bag(torch.tensor([[0, 3]]), w), (4, 8), (1,), 1),
    ],
)
def test_functional_weights_are_quantized_per_channel(function, w, x, axes):
    w, x = torch.randn(w), torch.randn(x)
    model = Function(lambda self, x: function(x, self.w), w=w)
    models.convert(model, calibrated(model, [x]))
    for recording in (True, False):
        with torch.set_grad_enabled(recording):
            assert_close(model(x), function(int8(x), int8(w, axes)))


def test_a_type_passes_through_relu_and_pooling_but_not_through_tanh():
    def function(self, x):
        y = functional.dropout(functional.max_pool1d(self.fc(x).relu(), 1), 0.1, False).flatten(1)
        return y + x, y.tanh() + x

    plan = calibrated(Function(function, fc=nn.Linear(4, 4)), [torch.randn(3, 4)])
    assert [entry.activations is not None for entry in plan.operators.values()] == [True, False]


def branching(self, x, path):
    y = self.other(x) if path == "other" else self.fc(x)
    return y if path == "bare" else y * x if path == "mul" else y + x


def test_another_path_names_the_place_and_what_was_expected():
    model = nn.ModuleDict({"block": Function(branching, fc=nn.Linear(4, 4), other=nn.Linear(4, 4))})
    x, run = torch.randn(3, 4), lambda model, batch: model.block(*batch)
    with pytest.warns(UserWarning, match="stay unquantized: block.other"):
        plan = calibrated(model, [(x, "add")], run=run)
    one = models.convert(copy.deepcopy(model), plan)
    with pytest.raises(models.PathError, match=r"block .* at its start, add\(\) was expected"):
        one.block(x, "mul")
    assert sqnr(model.block(x, "other"), one.block(x, "other")) > 20
    expected = model.block(x, "mul")
    assert (
        sqnr(
            expected,
            models.convert(copy.deepcopy(model), plan.without("block:add#0")).block(x, "mul"),
        )
        > 30
    )
    both = models.convert(model, calibrated(model, [(x, "add"), (x, "mul")], run=run))
    assert sqnr(expected, both.block(x, "mul")) > 30


def test_a_calibrated_language_model_generates():
    model, tokens = llama(), torch.randint(96, (2, 16))
    expected = model(tokens).logits
    plan = calibrated(model, [{"input_ids": tokens}], "fp8")
    assert not any(entry.activations for entry in plan.operators.values())
    assert sqnr(expected, models.convert(model, plan)(tokens).logits) > 20
    assert model.generate(tokens[:1], min_new_tokens=3, max_new_tokens=3).shape == (1, 19)


def test_calibration_leaves_the_model_as_it_was_even_when_it_fails():
    model = resnet().train()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(db.DTypeBridgeError, match="at least one batch"):
        calibrated(model, [])
    with pytest.raises(db.DTypeBridgeError, match="input of 0 held NaN"):
        calibrated(model, [torch.full((2, 3, 12, 12), torch.nan)])
    with pytest.raises(RuntimeError, match="channels"):
        calibrated(model, [torch.randn(2, 3, 12, 12), torch.randn(2, 5, 12, 12)])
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
    expected = calibrated(model, list(batches), "uint8", observer="percentile")
    assert [models.Plan.load(tmp_path / f"{rank}.json") for rank in "01"] == [expected] * 2


def test_parts_of_a_fused_model_give_what_they_gave_before():
    model, x = resnet(), torch.randn(4, 3, 12, 12)
    expected = [model[:end](x) for end in (1, 2, 3, 8)]
    models.convert(model, calibrated(model, [x]))
    for end, before in zip((1, 2, 3, 8), expected, strict=True):
        assert sqnr(before, model[:end](x)) > 35
    model[8] = nn.Identity()
    assert sqnr(expected[-1], model(x)) > 35


def test_a_state_dict_carries_the_operators_scales():
    model, x = resnet(), torch.randn(4, 3, 12, 12)
    ours, other = [models.convert(copy.deepcopy(model), calibrated(model, [b])) for b in (x, x / 9)]
    other.load_state_dict(ours.state_dict())
    assert torch.equal(other(x), ours(x))


def test_labels_in_a_batch_get_a_hint():
    with pytest.raises(db.DTypeBridgeError, match="If it holds labels, pass run="):
        calibrated(nn.Linear(4, 4), [(torch.ones(2, 4), torch.ones(2))])
