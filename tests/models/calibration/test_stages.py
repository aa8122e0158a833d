from dataclasses import replace

import pytest
import torch
from helpers import assert_same_quantized, sqnr
from networks import Function
from small_runs import routed, small_experts, small_llama, stage_of
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.calibration.stages import calibrated_stage
from dtype_bridge.models.model_source import ModelSource
from dtype_bridge.models.plans.entries import CachePlan, OperatorPlan
from dtype_bridge.tensors.schemes import PRESETS


def test_bad_batches_are_named_and_change_nothing():
    model = Function(lambda self, x: self.used(x), used=nn.Linear(16, 4), idle=nn.Linear(16, 4))
    for batches, message in (
        ([], "at least one batch"),
        ([torch.ones(2, 16) / 0], "used: hessian holds NaN"),
    ):
        with pytest.raises(db.ArgumentError, match=message):
            models.convert(model, "nvfp4", batches=batches)
    assert type(model.used) is nn.Linear
    with pytest.raises(db.ArgumentError, match="reached any of the layers to convert: idle"):
        models.convert(model, "nvfp4", batches=[torch.ones(2, 16)], skip="used")
    with pytest.warns(UserWarning, match="stay unquantized: idle"):
        models.convert(model, "nvfp4", batches=[torch.ones(2, 16)])
    assert type(model.idle) is nn.Linear and type(model.used) is not nn.Linear


def calibrated(model, plan, batches, smooth=False, fixed=(), **options):
    stage = stage_of(model, batches, **options)
    layers = {name: entry for name, entry in plan.layers.items() if entry.scheme}
    return calibrated_stage(stage, ModelSource(stage.runner.survey), plan, layers, smooth, fixed)


def network():
    def forward(self, x):
        return self.b(self.a(self.norm(x)).tanh())

    layers = {"a": nn.Linear(16, 16), "b": nn.Linear(16, 3), "idle": nn.Linear(16, 3)}
    model = Function(forward, norm=nn.LayerNorm(16), **layers).requires_grad_(False)
    model.norm.weight[::4] = 30
    return model


X = torch.randn(40, 16, generator=torch.Generator().manual_seed(0))


def test_a_stage_with_nothing_to_calibrate_is_not_run():
    model = network()
    result = calibrated(model, models.plan(model, "int8"), [], smooth=True, modules=["norm"])
    assert result == ({}, [], {}, {}, False, [])


def test_only_the_stages_own_layers_that_were_reached_are_rounded():
    model = network()
    plan = models.plan(model, "int8_row", activations="int8")
    result = calibrated(model, plan, [X], modules=["a", "idle"])
    assert (list(result.tensors), result.reached, result.is_smoothed) == (
        ["a.weight"],
        ["a"],
        False,
    )
    assert result.input_ranges == {"a": tuple(map(float, model.norm(X).aminmax())), "idle": None}
    assert 35 < sqnr(model.a.weight, result.tensors["a.weight"].dequantize()) < 60


def test_a_layer_with_a_plain_dtype_is_reached_but_gets_no_tensor():
    model = network()
    result = calibrated(model, models.plan(model, "int8", overrides={"a": "bf16"}), [X])
    assert (list(result.tensors), result.reached, result.input_ranges) == (
        ["b.weight"],
        [*"ab"],
        {},
    )


def test_weights_and_ranges_are_those_of_the_smoothed_model():
    model = network()
    plan = models.plan(model, "int8_row", activations="int8")
    ranged = {name: replace(entry, input_range=(-1, 1)) for name, entry in plan.layers.items()}
    result = calibrated(model, replace(plan, layers=ranged), [X], smooth=True)
    assert result.is_smoothed and not result.not_smoothed
    assert set(result.tensors) == {"a.weight", "b.weight", "norm.weight", "norm.bias"}

    scale = model.norm.weight / result.tensors["norm.weight"]
    assert scale[::4].min() > 2
    model.norm.weight /= scale
    model.a.weight *= scale
    expected = calibrated(model, plan, [X])
    assert result.input_ranges == {"a": pytest.approx(expected.input_ranges["a"])}
    assert sqnr(*[each.tensors["a.weight"].dequantize() for each in (expected, result)]) > 80


@pytest.mark.parametrize(
    ("fixed", "modules", "groups", "is_smoothed"),
    [
        (["norm.weight"], None, [], False),
        ([], ["", "norm", "a"], [["a", "b"]], False),
        ([], ["", "norm", "a"], [["idle", "b"]], True),
        ([], None, [["a", "b"]], True),
    ],
)
def test_what_is_fixed_or_shares_a_scale_with_another_stage_is_not_smoothed(
    fixed, modules, groups, is_smoothed
):
    model = network()
    plan = models.plan(model, "int8", groups=groups)
    assert calibrated(model, plan, [X], True, fixed, modules=modules).is_smoothed is is_smoothed


@pytest.mark.parametrize("activations", [None, PRESETS["int8"]])
def test_smoothing_passes_through_a_product_unless_operators_are_quantized(activations):
    model = Function(lambda self, x: self.b(x * self.a(x)), a=nn.Linear(16, 16), b=nn.Linear(16, 3))
    operators = {":mul#0": OperatorPlan(activations=activations)}
    plan = replace(models.plan(model, "int8"), operators=operators)
    assert calibrated(model, plan, [X], smooth=True).is_smoothed is (activations is None)


def test_tied_parameters_get_one_tensor_in_their_own_dtype():
    model = Function(lambda self, x: self.a(self.first(x)) + self.b(self.second(x)))
    model.first, model.second = nn.RMSNorm(16), nn.RMSNorm(16)
    model.a, model.b = nn.Linear(16, 3), nn.Linear(16, 3)
    model.second.weight, model.b.weight = model.first.weight, model.a.weight
    model.bfloat16()
    tensors = calibrated(model, models.plan(model, "int8"), [X.bfloat16()], smooth=True).tensors
    assert set(tensors) == {"a.weight", "first.weight", "second.weight"}
    assert tensors["first.weight"] is tensors["second.weight"]
    assert tensors["first.weight"].dtype == torch.bfloat16


def test_an_embedding_is_rounded_to_nearest():
    table = nn.Embedding(5, 16)
    result = calibrated(table, models.plan(table, "int8_row", embeddings=True), [torch.arange(3)])
    assert_same_quantized(result.tensors["weight"], db.quantize(table.weight.data, "int8_row", 1))


def test_experts_that_are_rounded_a_few_at_a_time_are_joined():
    model, x = routed(small_experts()), torch.randn(11, 6)
    plan = models.plan(model, "int8_row")
    whole, in_pieces = (calibrated(model, plan, [x], spare_bytes=n).tensors for n in (1e9, 450))
    for name in "experts.gate_up_proj", "experts.down_proj":
        assert_same_quantized(in_pieces[name], whole[name])


def test_only_the_stages_caches_that_have_no_scales_are_measured():
    model, tokens = small_llama(num_hidden_layers=3), torch.randint(96, (2, 7))
    names = [f"model.layers.{n}.self_attn" for n in range(3)]
    caches = dict.fromkeys(names, CachePlan()) | {names[1]: CachePlan(key_amax=1, value_amax=1)}
    result = calibrated(model, models.Plan(layers={}, caches=caches), [tokens], modules=names[:2])
    cached = model(tokens).past_key_values.layers[0]
    amax = cached.keys.abs().max().item(), cached.values.abs().max().item()
    assert result.cache_amax == {names[0]: pytest.approx(amax)}
