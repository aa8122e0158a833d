import copy

import numpy
import pytest
import torch
from helpers import sqnr
from networks import Function, held_bytes, llama
from torch import nn

import dtype_bridge as db
from dtype_bridge import models


def with_an_idle_layer():
    return Function(lambda self, x: self.used(x), used=nn.Linear(64, 64), idle=nn.Linear(64, 64))


def test_fit_gives_such_a_layer_the_safer_scheme():
    model = with_an_idle_layer()
    budget = models.plan(model, "nvfp4", overrides={"used": "fp8_row"}).nbytes
    with pytest.warns(UserWarning, match="first to get more bytes: idle"):
        plan = models.fit(model, [torch.randn(8, 64)], budget)
    assert [plan.layers[name].scheme.name for name in ("used", "idle")] == ["nvfp4", "fp8_row"]


def test_fit_gives_more_bits_to_the_layer_that_moves_the_output_most():
    layers = {name: nn.Linear(64, 64) for name in "abc"}
    model = Function(lambda self, x: self.a(x) + 5 * self.b(x) + self.c(x) / 5, **layers)
    small, large = (models.plan(model, scheme).nbytes for scheme in ("nvfp4", "fp8_row"))
    for thirds, expected in enumerate(["", "b", "ab", "abc"]):
        plan = models.fit(
            model, [torch.randn(256, 64)], budget := small + (large - small) * thirds // 3
        )
        assert plan.nbytes == budget
        assert "".join(n for n, e in plan.layers.items() if str(e.scheme) == "fp8_row") == expected
    with pytest.raises(db.ArgumentError, match=f"at least {small} bytes"):
        models.fit(model, [torch.randn(2, 64)], small - 1)


def test_fit_keeps_fused_layers_together():
    model, schemes = llama(), ["nvfp4", "fp8_row", None]
    budget = models.plan(model, "fp8_row").nbytes
    plan = models.fit(model, [torch.randint(96, (4, 64))], budget, schemes)
    for block in ("model.layers.0", "model.layers.1"):
        for parts in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
            assert len({plan.layers[f"{block}.{part}_proj"].scheme for part in parts}) == 1
    assert len({entry.scheme for entry in plan.layers.values()}) > 1
    assert held_bytes(models.convert(model, plan)) == plan.nbytes <= budget


def test_a_denoiser_is_fitted_by_the_error_of_its_output():
    def denoise(self, x, embedding):
        return self.conv(x) + 30 * self.time(embedding)[..., None, None]

    model = Function(denoise, time=nn.Linear(1024, 16), conv=nn.Conv2d(1024, 16, 1))
    batch = torch.randn(4, 1024, 8, 8), torch.randn(4, 1024)
    budget = models.plan(model, "nvfp4", overrides={"time": "fp8_row"}).nbytes
    plan = models.fit(model, [batch], budget)
    assert plan.layers["time"].scheme.name == "fp8_row"
    converted = models.convert(copy.deepcopy(model), plan)
    result = models.compare(model, converted, [batch])
    assert result.sqnr == pytest.approx(sqnr(model(*batch), converted(*batch)), abs=0.01)
    assert numpy.isnan(result.top1)
