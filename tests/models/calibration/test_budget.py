import copy
import math

import numpy
import pytest
import torch
from helpers import sqnr
from networks import Function, held_bytes, llama
from small_runs import linears, small_experts
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.calibration import budget
from dtype_bridge.models.calibration.budget import _choose_greedily, _Option
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.tensors.schemes import PRESETS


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


@pytest.mark.parametrize(
    ("options", "spare_bytes", "expected"),
    [
        # The second gains 1 for each byte, and the first only 0.9, though more in all.
        ([[(10, 9), (20, 0)], [(30, 7), (37, 0)]], 10, [10, 37]),
        ([[(10, 9), (20, 0)], [(30, 7), (37, 0)]], 16, [10, 37]),
        ([[(10, 9), (20, 0)], [(30, 7), (37, 0)]], 17, [20, 37]),
        ([[(10, 9), (20, 0)], [(30, 7), (37, 0)]], 6, [10, 30]),
        ([[(10, 90), (20, 87)], [(300, 5), (310, 1)]], 10, [10, 310]),
        ([[(10, 5), (20, 1)], [(300, 90), (310, 87)]], 10, [20, 300]),
        ([[(10, 9), (20, 0)], [(30, 2), (33, 0)]], 10, [20, 30]),
        ([[(10, 9), (20, 0)], [(30, 2), (33, 0)]], 9, [10, 33]),
        ([[(30, 0), (10, 9), (13, 3)]], 20, [30]),
        ([[(30, 0), (10, 9), (13, 3)]], 19, [13]),
        ([[(10, 9), (13, 8), (30, 0)]], 99, [30]),
        ([[(10, 3), (20, 4)], [(10, 3), (20, 3)]], 99, [10, 20]),
        ([[(10, 3), (10, 3), (10, 1)]], 99, [10]),
    ],
)
def test_the_upgrades_that_gain_most_for_each_byte_are_taken(options, spare_bytes, expected):
    """Each option is its bytes and its KL divergence."""
    by_unit = [[_Option(*each, index) for index, each in enumerate(unit)] for unit in options]
    assert [option.nbytes for option in _choose_greedily(by_unit, spare_bytes)] == expected


def upgraded(model, kl, spare_bytes, monkeypatch, **options):
    """Returns the layers that get bfloat16. With int8, each module causes its `kl`."""

    def kl_by_module(runner, replacements, class_axis):
        is_int8 = len(calls) == 0
        calls.append(class_axis)
        return {name: kl[name] if is_int8 else 0.0 for name in replacements if name in kl}

    calls = []
    monkeypatch.setattr(budget, "kl_by_module", kl_by_module)
    max_bytes = models.plan(model, "int8", **options).nbytes + spare_bytes
    plan = models.fit(model, [0], max_bytes, ["int8", "bf16"], class_axis=1, **options)
    assert calls == [1, 1] and list(plan.layers) == list(Survey(model).layers)
    return [name for name, entry in plan.layers.items() if entry.scheme == torch.bfloat16]


UPGRADE = 96 - 4  # From int8 with a scale to bfloat16, for one layer of `linears`.


@pytest.mark.parametrize("link", ["fused", "grouped", "tied"])
def test_linked_layers_take_one_scheme_and_add_up_their_kl(link, monkeypatch):
    first, last = ("gate_proj", "up_proj") if link == "fused" else ("a", "b")
    model = linears(first, "other", last)
    options = {"groups": [["a", "b"]]} if link == "grouped" else {}
    if link == "tied":
        model.b.weight = model.a.weight
    cost = UPGRADE if link == "tied" else 2 * UPGRADE
    kl = {first: 9.0, "other": 3.0, last: 1.0}
    assert upgraded(model, kl, cost, monkeypatch, **options) == [first, last]
    assert upgraded(model, kl, cost - 1, monkeypatch, **options) == (
        [] if link == "tied" else ["other"]
    )


@pytest.mark.filterwarnings("error")
def test_a_unit_that_is_measured_in_part_or_skipped_is_not_unknown(monkeypatch):
    model = linears("gate_proj", "up_proj", "other", "skipped")
    kl = {"gate_proj": 0.5, "other": 0.3}
    assert upgraded(model, kl, 2 * UPGRADE, monkeypatch, skip="skipped") == ["other"]


def test_layers_that_were_not_reached_get_bytes_first_and_the_warning_names_the_caller(monkeypatch):
    with pytest.warns(UserWarning, match="more bytes: idle.$") as caught:
        assert upgraded(linears("a", "idle"), {"a": 1e20}, UPGRADE, monkeypatch) == ["idle"]
    assert caught[0].filename == __file__


def test_none_among_the_schemes_leaves_a_layer_with_a_reason():
    model = nn.Sequential(nn.Linear(16, 5), nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)))
    plan = models.fit(model, [torch.randn(4, 16)], math.inf, [None, "fp8", "int8"])
    reasons = [entry.reason for entry in plan.layers.values() if entry.scheme is None]
    assert reasons == ["left unquantized", "its weight is computed, not a parameter"]
    assert plan.scheme == PRESETS["fp8"]
    assert models.fit(model, [torch.randn(4, 16)], 1e9, "int8").layers["0"].scheme.name == "int8"


@pytest.mark.parametrize(
    ("sizes", "block"), [((256, 512), 128), ((64, 96), 32), ((48, 64), -1), ((192, 64), 64)]
)
def test_by_default_experts_get_int8_in_the_largest_groups_that_fit_them_all(sizes, block):
    model = linears("dense", "mlp.experts.0.up", inputs=sizes[0])
    model.stack = small_experts(*sizes)
    _, large = budget._candidate_plans(Survey(model), None, {})
    schemes = [entry.scheme for entry in large.layers.values()]
    assert schemes == [PRESETS["fp8_row"], *[db.Scheme("int8", block)] * 3]


@pytest.mark.parametrize("options", [{"activations": "fp8_row"}, {"overrides": {"stack": "fp8"}}])
def test_experts_with_quantized_inputs_or_another_scheme_keep_it(options):
    model = Function(None, stack=small_experts(32, 32))
    _, large = budget._candidate_plans(Survey(model), None, options)
    assert large == models.plan(model, "fp8_row", **options)


@pytest.mark.parametrize(
    ("max_bytes", "schemes", "message"),
    [
        *[(bad, None, "max_bytes is a number") for bad in (True, "9", -0.5, math.nan, None)],
        (0, "int8", "at least 100 bytes, and max_bytes is 0"),
        (99, ["bf16", "int8"], "at least 100 bytes"),
        (999, [None], "at least one scheme"),
        (999, [], "at least one scheme"),
    ],
)
def test_a_budget_that_cannot_be_met_is_refused(max_bytes, schemes, message):
    with pytest.raises(db.ArgumentError, match=message):
        models.fit(linears("fc"), [], max_bytes, schemes)
