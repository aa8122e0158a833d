import dataclasses
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from networks import held_bytes, llama
from small_runs import entry_of, linears, small_llama
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.layouts.config import HfQuantization, LayerConfig
from dtype_bridge.models.plans.entries import CachePlan, OperatorPlan
from dtype_bridge.models.plans.inventory import Reservation, Survey
from dtype_bridge.models.plans.plan import Plan, PlanOptions, plan_for, reasons_to_leave
from dtype_bridge.tensors.schemes import PRESETS


def test_a_70b_model_is_planned_on_the_meta_device_and_prints_folded():
    with torch.device("meta"):
        model = llama(False, 8192, intermediate_size=28672, num_hidden_layers=80).bfloat16()
    plan = models.plan(model, "nvfp4", skip=["lm_head"])
    values = 80 * 8192 * (4 * 8192 + 3 * 28672)
    saved = values * 2 - (values // 2 + values // 16 + 80 * 7 * 4)
    assert plan.nbytes == held_bytes(model) - saved
    assert "model.layers.{0-79}.mlp.up_proj (x80)" in str(plan)
    assert len(str(plan).splitlines()) == 12


FP8, INT8 = PRESETS["fp8"], PRESETS["int8"]
ADD = OperatorPlan(activations=FP8, input_ranges=((0, 1), (0, 1)))


def test_the_bytes_add_up_layers_operators_caches_and_the_rest():
    layers = {"a": entry_of(held_bytes=3), "b": entry_of(scheme=FP8)}
    plan = Plan(layers=layers, operators={":add#0": ADD}, caches={"c": CachePlan()}, other_bytes=13)
    assert (plan.nbytes, Plan(layers={}).nbytes) == (3 + 484 + 16 + 8 + 13, 0)
    assert re.search(r"total +524 +from 16$", repr(plan))
    assert all(field.kw_only for field in dataclasses.fields(plan))
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.notes = ()


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"tied_to": "z"}, "b is tied to z, which is not in the plan"),
        ({"tied_to": "a", "scheme": INT8}, "b shares its weight with a, .* not int8 and fp8"),
        ({"tied_to": "a", "scheme": None}, "shares its weight"),
        ({"group": "g", "scale_rule": "nearest"}, "b shares its scale with a"),
    ],
)
def test_layers_that_share_a_weight_or_a_scale_must_agree(second, message):
    with pytest.raises(db.ArgumentError, match=message):
        Plan(
            layers={"a": entry_of(scheme=FP8, group="g"), "b": entry_of(**{"scheme": FP8} | second)}
        )


def test_layers_that_share_nothing_or_are_not_quantized_may_differ():
    entries = [
        entry_of(scheme=FP8, group="b"),
        entry_of(scheme=INT8),
        entry_of(scheme=PRESETS["uint8"]),
        entry_of(scheme=torch.float16, group="b"),
    ]
    assert len(Plan(layers=dict(zip("abcd", entries, strict=True))).layers) == 4


def calibrated():
    layer = entry_of(scheme=FP8, scale_rule="nearest", rotate=32, input_range=(0, 1))
    layers = {"a.fc": layer, "b.fc": layer, "tied": replace(layer, tied_to="b.fc")}
    layers["a.left"] = entry_of(reason="why")
    return Plan(layers=layers, operators=dict.fromkeys(["a:add#0", "a:add#1", "c.d:add#0"], ADD))


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ([], []),
        (["a"], ["a.fc", "a:add#0", "a:add#1"]),
        (["tied"], ["b.fc", "tied"]),
        (["b", ["c", "a:add#1"]], ["b.fc", "tied", "a:add#1", "c.d:add#0"]),
        (["fc", "a.fc"], ["a.fc", "b.fc", "tied"]),
    ],
)
def test_without_skips_all_below_a_name_and_all_that_is_tied_to_it(skip, expected):
    before = calibrated()
    plan = before.without(*skip)
    layer = entry_of(reason="skipped", input_range=(0, 1))
    operator = OperatorPlan(reason="skipped", input_ranges=ADD.input_ranges)
    for name, entry in (plan.layers | plan.operators).items():
        if name not in expected:
            assert entry == (before.layers | before.operators)[name]
        elif name in plan.layers:
            assert replace(entry, tied_to=None) == layer
        else:
            assert entry == operator
    assert before == calibrated()


def test_without_refuses_a_name_that_the_plan_lacks():
    with pytest.raises(db.ArgumentError, match="'z' matches no name in the plan"):
        calibrated().without("a", "z")


def test_a_plan_is_saved_and_loaded_and_an_error_names_its_file(tmp_path):
    path = tmp_path / "plan.json"
    calibrated().save(str(path))
    assert Plan.load(path) == calibrated()
    path.write_text("{}")
    with pytest.raises(db.ArgumentError, match="plan.json: This is no plan"):
        Plan.load(path)


def test_the_reasons_to_leave_layers_name_them():
    layers = {
        "a.0": entry_of(reason="why"),
        "b": entry_of(scheme=FP8),
        "a.1": entry_of(reason="why"),
    }
    plan = Plan(layers=layers | {"c": entry_of(reason="skipped")})
    assert reasons_to_leave(plan) == ["a.{0-1} (x2): why.", "c: skipped."]


def test_check_is_for_one_row_by_default():
    with mock.patch("dtype_bridge.models.plans.gpu_support.of_layers") as of_layers:
        assert Plan(layers={}).check("h100") is of_layers.return_value
    of_layers.assert_called_once_with({}, "h100", 1)


def test_a_config_gives_fused_scales_and_notes_on_what_is_not_applied(monkeypatch):
    model = linears("gate_proj", "up_proj")
    model.norm = nn.RMSNorm(5)
    plain = HfQuantization("any", lambda names, classes: LayerConfig(PRESETS["nvfp4"]))
    config = plain._replace(notes=("Its own.",), targets=["gone", "lost"], kv_cache="FP8")
    monkeypatch.setattr("dtype_bridge.models.plans.plan.read_quantization", lambda given: given)
    with pytest.warns(UserWarning, match="target gone is not in the model"):
        plan = Plan.from_hf_config(config, model)
    assert [entry.group for entry in plan.layers.values()] == ["gate_proj"] * 2
    assert plan.notes == (
        "The config's target gone is not in the model.",
        "Its own.",
        "The config's KV cache scheme is not applied.",
    )
    assert plan.other_bytes == 20 and not Plan.from_hf_config(plain, model).notes


def test_each_option_reaches_the_layers_and_the_plan():
    model = linears("gate_proj", "up_proj", "a", "b", "c.d")
    model.table = nn.Embedding(3, 32)
    usual = models.plan(model, "nvfp4")
    assert [entry.group for entry in usual.layers.values()] == ["gate_proj"] * 2 + [None] * 4
    assert (
        usual == plan_for(Survey(model), "nvfp4", PlanOptions())
        and not usual.layers["table"].scheme
    )

    options = {"embeddings": True, "groups": [["a", "b"]], "share_fused": False, "rotate": 16}
    with pytest.warns(UserWarning, match="so these are not: table"):
        plan = models.plan(model, "nvfp4", "c", None, "fp8", "fp16", "search", **options)
    assert [entry.group for entry in plan.layers.values()] == [None, None, "a", "a", None, None]
    entry = plan.layers["a"]
    assert (entry.activations, entry.compute, entry.scale_rule, entry.rotate) == (
        FP8,
        torch.float16,
        "search",
        16,
    )
    assert (plan.scheme, plan.activations, plan.skipped) == (PRESETS["nvfp4"], FP8, ("c",))
    assert plan.layers["table"].is_quantized


def test_reserved_layers_replace_the_usual_ones():
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3))
    plan = plan_for(Survey(model), "fp8", PlanOptions(), {"1": Reservation("why")})
    assert [(entry.scheme, entry.reason) for entry in plan.layers.values()] == [
        (FP8, ""),
        (None, "why"),
    ]


@pytest.mark.parametrize(("rotate", "notes"), [(None, 3), (32, 5)])
def test_the_notes_are_warned_of_at_the_callers_line(rotate, notes):
    model = small_llama(attention_bias=True)
    with pytest.warns(UserWarning) as caught:
        plan = models.plan(model, "int4", "x", groups=[["y"]], rotate=rotate, kv_cache="fp8")
    starts = ["'x' matches", "'y' matches", "int4 alone", "Only an untied", "vLLM cannot"]
    assert len(plan.notes) == notes and all(map(str.startswith, plan.notes, starts))
    assert {warning.filename for warning in caught} == {__file__} and len(plan.caches) == 2


def test_a_plan_needs_a_scheme_or_an_override():
    assert models.plan(linears("a"), None, overrides={"a": "fp8"}).layers["a"].scheme == FP8
    with pytest.raises(db.ArgumentError, match="nothing would be converted"):
        models.plan(linears("a"), None)


def test_options_name_their_classes_and_refuse_to_go_unused():
    options = PlanOptions(["a", nn.Conv1d], {nn.Linear: "fp8", "b": None}, share_fused=False)
    assert options.classes() == [nn.Conv1d, nn.Linear] and PlanOptions().classes() == []
    PlanOptions(skip=None, overrides={}, embeddings=False, share_fused=True).check_unused()
    with pytest.raises(db.ArgumentError, match="Give skip, overrides, share_fused to models.plan"):
        options.check_unused()
