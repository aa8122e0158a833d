"""Every layer that `compare` and `fit` judge was measured, or the user is told."""

import copy

import pytest
import torch
from networks import Function
from torch import nn

from dtype_bridge import models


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


def with_an_idle_layer():
    return Function(lambda self, x: self.used(x), used=nn.Linear(64, 64), idle=nn.Linear(64, 64))


def test_compare_gives_no_figure_for_a_layer_that_it_did_not_reach():
    original = with_an_idle_layer()
    converted = models.convert(copy.deepcopy(original), "nvfp4")
    with pytest.warns(UserWarning, match="error is unknown: idle"):
        assert list(models.compare(original, converted, [torch.randn(8, 64)]).layers) == ["used"]


def test_fit_gives_such_a_layer_the_safer_scheme():
    model = with_an_idle_layer()
    budget = models.plan(model, "nvfp4", overrides={"used": "fp8_row"}).nbytes
    with pytest.warns(UserWarning, match="first to get more bytes: idle"):
        plan = models.fit(model, [torch.randn(8, 64)], budget)
    assert [plan.layers[name].scheme.name for name in ("used", "idle")] == ["nvfp4", "fp8_row"]
