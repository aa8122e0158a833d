import copy

import peft
import pytest
import torch
import transformers as tf
from helpers import sqnr
from networks import Function, held_bytes
from outliers import outlier_norm, smoothed_only
from small_runs import bars_of, stage_of
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

from dtype_bridge import models
from dtype_bridge.models.calibration import smoothing_scales
from dtype_bridge.models.calibration.smoothing_scales import (
    _rounded_norm_weight_and_scale,
    find_smoothing,
)

TOKENS = torch.randint(96, (4, 32), generator=torch.Generator().manual_seed(0))


SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}


def with_outliers(family):
    """A few channels of each norm are far larger, and their weights as much smaller."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(family, **SIZES, **heads))
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        if parameter.dim() == 1 and ("norm" in name or "ln_" in name):
            parameter.uniform_(0.5, 1.5)[::16] *= 30
        elif parameter.dim() == 2 and any(
            word in name for word in ("q_", "k_", "v_", "gate", "up_", "fc1")
        ):
            parameter[:, ::16] /= 30
    return model


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma", "opt"])
def test_smoothing_helps_and_adds_nothing_to_the_model(family):
    model = with_outliers(family)
    options = {"activations": "int8_row", "skip": "lm_head", "batches": [TOKENS]}
    plain, smoothed = (
        models.convert(copy.deepcopy(model), "int8_row", smooth=smooth, **options)
        for smooth in (False, True)
    )
    errors = [
        sqnr(model(TOKENS).logits, converted(TOKENS).logits) for converted in (plain, smoothed)
    ]
    assert errors[1] > errors[0] + 6
    assert held_bytes(smoothed) == held_bytes(plain) and repr(smoothed) == repr(plain)


def test_an_inactive_adapter_survives_smoothing():
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(with_outliers("llama"), config)
    model.add_adapter("other", config)
    smoothed = models.convert(copy.deepcopy(model), "int8_row", batches=[TOKENS], smooth=True)
    for each in model, smoothed:
        each.set_adapter("other")
    assert sqnr(model(TOKENS).logits, smoothed(TOKENS).logits) > 25


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_norm_that_adds_one_to_large_weights_is_smoothed_rightly():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 96}
    config = tf.Gemma3TextConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    model = tf.Gemma3ForCausalLM(config).eval().requires_grad_(False)
    norm, v_proj = model.model.layers[0].input_layernorm, model.model.layers[0].self_attn.v_proj
    norm.weight.copy_(torch.logspace(0, 2.5, 64) - 0.9)
    before, expected = norm.weight.clone(), v_proj(norm(torch.eye(64)))
    smoothed_only(model, list(torch.randint(96, (4, 1, 64))), skip=["v_proj"])
    assert not torch.equal(norm.weight, before)
    torch.testing.assert_close(v_proj(norm(torch.eye(64))), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "tie", ["linears", "norms", "one layer called twice", "beside a skipped one"]
)
def test_tied_layers_are_smoothed_together(tie):
    layers = [outlier_norm(), nn.Linear(64, 64), nn.Tanh(), outlier_norm(3), nn.Linear(64, 64)]
    model, x = nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(512, 64)
    if tie == "linears":
        model[4].weight = model[1].weight
    elif tie == "one layer called twice":
        model[4] = model[1]
    else:
        model[3].weight = model[0].weight
    expected, before = model(x), [model[index].weight.clone() for index in (0, 3)]
    smoothed_only(model, x.split(128), skip=["4"] if "skipped" in tie else [])
    assert sqnr(expected, model(x)) > 33
    assert not any(map(torch.equal, before, [model[0].weight, model[3].weight]))


def found(model, batches, fixed=(), **options):
    layers = models.plan(model, "int8_row", **options).layers
    return find_smoothing(stage_of(model, batches), layers, fixed, through_products=True)


def balanced(inputs, *weights):
    """Returns the fourth roots of the ratios of the squares, with a geometric mean of 1."""
    ratio = inputs.square().sum(0) * len(weights) / torch.cat(weights).square().sum(0)
    return ratio**0.25 / ratio.prod() ** (0.25 / len(ratio))


def out_by_in(layer, weight=None):
    weight = layer.weight if weight is None else weight
    return weight.T if isinstance(layer, Conv1D) else weight


@pytest.mark.parametrize("kind", [nn.Linear, lambda inputs, outputs: Conv1D(outputs, inputs)])
@torch.no_grad()
def test_a_layers_rows_are_divided_by_what_its_readers_columns_are_multiplied_by(kind, monkeypatch):
    def forward(self, x):
        hidden = self.source(x)
        return self.a(hidden), self.b(hidden)

    bars = bars_of(smoothing_scales, monkeypatch)
    model, x = Function(forward, source=kind(3, 5), a=kind(5, 7), b=kind(5, 4)), torch.randn(9, 3)
    model.source.bias.normal_()
    smoothing, failed = found(model, x.split(5), skip="b")
    scale = balanced(model.source(x), out_by_in(model.a), out_by_in(model.b))
    assert_close(smoothing.input_scales, {"a": scale, "b": scale})
    new = {name: smoothing.applied(name, values) for name, values in model.named_parameters()}
    source = out_by_in(model.source, new["source.weight"])
    assert_close(source, out_by_in(model.source) / scale[:, None])
    assert_close(new["source.bias"], model.source.bias / scale)
    assert_close(out_by_in(model.b, new["b.weight"]), out_by_in(model.b) * scale)
    assert failed == [] and bars == [(2, 2)] and "a.bias" not in smoothing.parameter_names


def test_scales_stay_between_a_64th_and_64_and_a_dead_channel_keeps_1():
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 1)).requires_grad_(False)
    model[0].weight.copy_(torch.eye(6))
    model[1].weight.copy_(torch.tensor([1.0, 1, 1, 1, 1, 0]))
    smoothing, _ = found(model, [7 * torch.tensor([1e6, 1e-6, 9, 1 / 9, 0, 1])])
    assert_close(smoothing.input_scales["1"], torch.tensor([64, 1 / 64, 3, 1 / 3, 1, 1]))
    assert smoothing.parameter_names == ["0.weight", "1.weight"]


@pytest.mark.parametrize(
    ("weight", "offset", "scale", "new_weight", "new_scale"),
    [
        (6, 0, 4, 1.5, 4),
        (11, 1, 3, 3, 3),
        (1, 0, 3, 171 / 512, 512 / 171),  # The bfloat16 nearest to a third.
        (4, 1, 3, 171 / 256, 5 / (1 + 171 / 256)),
        (3, 0, 0.25, 12, 0.25),
        (0, 0, 3, 0, 1),
        (-0.99, 1, 64, -0.99, 1),  # The gain would round to zero.
        (3000, 0, 1 / 64, 3000, 1),  # float16 cannot hold these two.
        (1e-6, 0, 64, 1e-6, 1),
    ],
)
def test_a_norms_new_weight_is_exact_in_16_bits(weight, offset, scale, new_weight, new_scale):
    results = _rounded_norm_weight_and_scale(
        torch.tensor([float(weight)]), offset, torch.tensor([float(scale)])
    )
    assert [result.item() for result in results] == pytest.approx([new_weight, new_scale])


@torch.no_grad()
def test_norms_that_feed_one_layer_are_all_divided_by_the_first_ones_scale():
    model = Function(lambda self, x: self.fc(self.a(x)) + self.fc(self.b(x)), fc=nn.Linear(5, 3))
    model.a, model.b, x = nn.LayerNorm(5), nn.RMSNorm(5), torch.randn(9, 5)
    for parameter in model.parameters():
        parameter.normal_()
    smoothing, _ = found(model, [x])
    scale = smoothing.input_scales["fc"]
    inputs = torch.cat([model.a(x), model.b(x)])
    assert_close(scale, balanced(inputs, model.fc.weight), rtol=2**-8, atol=0)
    new = {name: smoothing.applied(name, values) for name, values in model.named_parameters()}
    assert torch.equal(new["a.weight"], new["a.weight"].bfloat16().float())
    for name in "a.weight", "a.bias", "b.weight":
        assert_close(new[name] * scale, model.get_parameter(name).data)


def two_groups(forward=lambda self, x: (self.a(self.norm(x)), self.c(self.b(x)))):
    layers = {name: nn.Linear(5, 5) for name in ("a", "b", "c", "idle")}
    return Function(forward, norm=nn.LayerNorm(5), idle_norm=nn.LayerNorm(5), **layers)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["a", "c"]),
        ({"skip": "a"}, ["c"]),
        ({"skip": "b", "overrides": {"a": "bf16"}}, ["c"]),
        ({"fixed": ["norm.bias"]}, ["c"]),
        ({"fixed": ["c.weight"]}, ["a"]),
        ({"fixed": ["c.weight", "a.weight"]}, []),
    ],
)
def test_a_group_is_smoothed_if_a_reader_is_quantized_and_nothing_is_fixed(options, expected):
    smoothing, failed = found(two_groups(), [torch.randn(9, 5)], **options)
    assert (sorted(smoothing.input_scales), failed) == (expected, [])


@pytest.mark.parametrize(
    ("first_part", "tie"),
    [
        (lambda self, x: (self.a(self.norm(x)), self.a(x)), None),
        (lambda self, x: self.a(y := self.norm(x)) + y, None),
        (lambda self, x: self.a(self.norm(x)) + self.norm.bias, None),
        (lambda self, x: self.a(self.norm(x)) + self.a.bias, None),
        (lambda self, x: self.a(self.norm(input=x)), None),
        (lambda self, x: self.a(self.norm(x)), ("idle", "a")),
        (lambda self, x: self.a(self.norm(x)), ("idle_norm", "norm")),
    ],
)
def test_a_group_with_a_use_that_the_runs_did_not_follow_is_not_even_tried(first_part, tie):
    model = two_groups(lambda self, x: (first_part(self, x), self.c(self.b(x))))
    if tie:
        model.get_submodule(tie[0]).weight = model.get_submodule(tie[1]).weight
    smoothing, failed = found(model, [torch.randn(9, 5)])
    assert (list(smoothing.input_scales), failed) == (["c"], [])


def test_a_group_that_fails_its_check_is_named_by_its_first_source(monkeypatch):
    monkeypatch.setattr(smoothing_scales.SmoothingCheck, "failures", lambda _, given: [max(given)])
    smoothing, failed = found(two_groups(), [torch.randn(9, 5)])
    assert (list(smoothing.input_scales), failed) == (["c"], ["norm"])
