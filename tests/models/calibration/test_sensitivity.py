import copy
import math

import pytest
import torch
from networks import Function
from small_runs import bars_of, runner_of, with_another_rank
from torch import nn
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.calibration import sensitivity
from dtype_bridge.models.calibration.sensitivity import kl_by_module


def only_read(self, x):
    return x @ self.layer.weight.T


def in_a_tuple(self, x):
    return self.layer(x)[0]


class WithBias(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight), self.bias


def attention():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    layer.self_attn.out_proj.weight.data *= 10
    return layer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (attention, "self_attn.out_proj"),
        (lambda: Function(only_read, layer=nn.Linear(64, 32)), "layer"),
        (lambda: Function(in_a_tuple, layer=WithBias(64, 32)), "layer"),
    ],
)
def test_a_layer_alone_is_blamed_for_the_whole_kl_however_it_is_used(make, name):
    original = make()
    converted = models.convert(copy.deepcopy(original), None, overrides={name: "nvfp4"})
    result = models.compare(original, converted, list(torch.randn(64, 1, 16, 64)))
    assert result.layers[name] == pytest.approx(result.kl, rel=0.5) and result.kl > 1e-4


def changed(layer):
    twin = copy.deepcopy(layer)
    twin.weight.data += torch.randn_like(twin.weight) / 3
    return twin


def directions(shape):
    """Returns what an output with no classes is projected on."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def half_mean_square(by_token, rows):
    return pytest.approx(by_token.square().sum().item() / (2 * rows), rel=1e-4)


def test_the_estimate_is_half_the_mean_square_of_the_gradient_times_the_change(monkeypatch):
    bars = bars_of(sensitivity, monkeypatch)
    model = Function(lambda self, x: 3 * self.fc(x), fc=nn.Linear(5, 7), idle=nn.Linear(5, 7))
    x, other = torch.randn(2, 3, 5), changed(model.fc)
    runner = runner_of(model, [x])
    effect = 3 * directions((2, 3, 7)) * (other(x) - model.fc(x))
    expected = {"fc": half_mean_square(effect.sum(-1), rows=6)}
    assert kl_by_module(runner, {"fc": other, "idle": other}, None) == expected
    assert kl_by_module(with_another_rank(runner), {"fc": other}, None) == expected
    assert bars == [(1, 1)] * 2 and model.fc.weight.grad is None


def test_logits_get_labels_that_are_drawn_from_their_own_probabilities():
    layer, x = nn.Linear(5, 7), 3 * torch.randn(11, 5)
    other, p = changed(layer), layer(x).softmax(1)
    uniform = torch.rand(11, 1, generator=torch.Generator().manual_seed(0))
    gradient = p - functional.one_hot((p.cumsum(1) < uniform).sum(1), 7)
    expected = half_mean_square((gradient * (other(x) - layer(x))).sum(1), rows=11)
    assert kl_by_module(runner_of(layer, [x]), {"": other}, "auto") == {"": expected}


def test_a_draw_beyond_the_sum_of_the_probabilities_is_the_last_class(monkeypatch):
    layer, x = nn.Linear(5, 7), torch.randn(11, 5)
    other = changed(layer)
    monkeypatch.setattr(torch, "rand", lambda *shape, **_: torch.full(shape, 1.001))
    gradient = layer(x).softmax(1) - torch.eye(7)[6]
    expected = half_mean_square((gradient * (other(x) - layer(x))).sum(1), rows=11)
    assert kl_by_module(runner_of(layer, [x]), {"": other}, "auto") == {"": expected}


def test_the_effects_in_one_image_are_added_before_they_are_squared():
    layer, x = nn.Conv2d(2, 3, 1), torch.randn(4, 2, 5, 7)
    other = changed(layer)
    effect = directions((4, 3, 5, 7)) * (other(x) - layer(x))
    expected = half_mean_square(effect.sum((1, 2, 3)), rows=4 * 3 * 5)
    assert kl_by_module(runner_of(layer, [x]), {"": other}, "auto") == {"": expected}


@pytest.mark.parametrize(
    ("forward", "summed_axes"),
    [
        (lambda self, x: functional.linear(x, self.fc.weight), -1),
        (lambda self, x: x @ self.fc.weight.T, (0, 1, 2)),
        (lambda self, x: self.fc(x), -1),
        (lambda self, x: (self.fc(x), x.zero_())[0], -1),
        (lambda self, x: (self.fc(x), self.fc(x))[1], -1),
        (lambda self, x: self.fc(x.to(self.fc.weight.dtype)), -1),
    ],
)
def test_a_weight_counts_once_however_it_is_used(forward, summed_axes):
    """A function of the weight alone has no tokens, so all its effects are added first."""
    model, x = Function(forward, fc=nn.Linear(5, 7, bias=False)), torch.randn(2, 3, 5)
    other = changed(model.fc)
    effect = directions((2, 3, 7)) * (other(x) - model.fc(x))
    expected = half_mean_square(effect.sum(summed_axes), rows=6)
    assert kl_by_module(runner_of(model, [x]), {"fc": other}, None) == {"fc": expected}


def test_a_weight_that_is_read_after_a_call_is_seen_and_a_users_hook_is_part_of_the_model():
    def forward(self, x):
        self.unused(x)
        return functional.linear(x, self.read.weight) + self.hooked(x)

    layers = {name: nn.Linear(5, 7, bias=False) for name in ("unused", "read", "hooked")}
    model, x = Function(forward, **layers), torch.randn(3, 5)
    others = {name: changed(layer) for name, layer in layers.items()}
    effects = {n: (directions((3, 7)) * (others[n](x) - layers[n](x))).sum(1) for n in layers}
    model.hooked.register_forward_hook(lambda module, args, output: 5 * output)
    assert kl_by_module(runner_of(model, [x]), others, None) == {
        "unused": 0,
        "read": half_mean_square(effects["read"], rows=3),
        "hooked": half_mean_square(5 * effects["hooked"], rows=3),
    }


def test_no_grad_and_inference_mode_around_the_call_change_nothing():
    layer, x = nn.Linear(5, 7), torch.randn(3, 5)
    other = {"": changed(layer)}
    expected = kl_by_module(runner_of(layer, [x]), other, None)
    runner = runner_of(layer, [x], run=torch.no_grad()(lambda model, x: model(x)))
    with torch.inference_mode():
        assert kl_by_module(runner, other, None) == expected


def test_with_nothing_replaced_or_reached_there_is_no_figure():
    model = Function(lambda self, x: x, idle=nn.Linear(5, 7))
    assert kl_by_module(runner_of(model, []), {}, None) == {}
    assert kl_by_module(runner_of(model, [torch.ones(3, 5)]), {"idle": model.idle}, None) == {}


def with_first_row(*values):
    return lambda model, x: model(x) + torch.tensor([values, [0.0] * 3, [0.0] * 3, [0.0] * 3])


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (torch.inference_mode()(lambda model, x: model(x)), "under torch.inference_mode"),
        (lambda model, x: model(x).detach(), "detached from the layers"),
        (with_first_row(0, math.nan, 0), "held NaN or infinity"),
        (with_first_row(*[-math.inf] * 3), "held NaN or infinity"),
        (lambda model, x: model(x[:0]), "at least one batch"),
    ],
)
def test_a_model_that_cannot_be_measured_is_refused(run, message):
    layer = nn.Linear(5, 3)
    with pytest.raises(db.ArgumentError, match=message):
        kl_by_module(runner_of(layer, [torch.ones(4, 5)], run), {"": layer}, "auto")


def test_a_class_that_is_ruled_out_is_no_error():
    layer = nn.Linear(5, 3)
    runner = runner_of(layer, [torch.ones(4, 5)], with_first_row(*[-math.inf, 0, 0]))
    assert 0 < kl_by_module(runner, {"": changed(layer)}, "auto")[""] < math.inf
