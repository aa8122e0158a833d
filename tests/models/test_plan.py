import json
import re

import dry_run
import pytest
import torch
from helpers import ROOT, SCHEMES, sqnr
from networks import held_bytes, llama, mlp, resnet
from torch import nn

import dtype_bridge as db
from dtype_bridge import models


def tree():
    def block():
        return nn.ModuleDict({"gate": nn.Linear(32, 4), "gate_proj": nn.Linear(32, 32)})

    layers = nn.ModuleList(block() for _ in range(11))
    return nn.ModuleDict({"model": nn.ModuleDict({"layers": layers, "conv": nn.Conv1d(8, 8, 1)})})


def left(plan):
    return {name for name, entry in plan.layers.items() if entry.scheme is None}


FIRST = {"model.layers.1.gate", "model.layers.1.gate_proj"}
GATES = {f"model.layers.{n}.gate" for n in range(11)}


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ("layers.1", FIRST),
        ([" model.layers.1. "], FIRST),
        (["gate"], GATES),
        (["layers.*.gate"], GATES),
        (["*.1.*"], FIRST),
        ([r"re:.*\.gate$"], GATES),
        ([re.compile(r"s\.1$")], FIRST),
        ([nn.Conv1d], {"model.conv"}),
        (["conv.weight"], {"model.conv"}),
    ],
)
def test_skip_matches_on_dot_boundaries_and_covers_children(skip, expected):
    assert left(models.plan(tree(), "fp8", skip=skip)) == expected


def test_the_last_override_wins_and_skip_wins_over_all():
    overrides = {"layers": "int8", "gate": {"scheme": "mxfp4", "activations": "mxfp8"}, "2": None}
    plan = models.plan(tree(), "nvfp4", ["layers.1"], overrides, scale_rule="search")
    chosen = {name: (str(e.scheme), e.scale_rule) for name, e in plan.layers.items()}
    assert chosen["model.layers.0.gate_proj"] == ("int8", None)
    assert chosen["model.layers.0.gate"] == ("mxfp4", "search")
    assert chosen["model.conv"] == ("nvfp4", "search")
    assert left(plan) == FIRST | {"model.layers.2.gate", "model.layers.2.gate_proj"}


def test_idle_patterns_and_large_weights_are_reported():
    model = nn.Sequential(nn.Linear(4, 4), nn.LSTM(512, 512, device="meta"))
    with pytest.warns(UserWarning) as caught:
        text = str(models.plan(model, "fp8", skip=["lm_haed"]))
    assert "'lm_haed' matches nothing" in text and "1.weight_ih_l0 of LSTM" in text
    assert len(caught) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "nvpf4"}, "Did you mean 'nvfp4'"),
        ({"scheme": "int32"}, "plain dtype must be"),
        ({"scale_rule": "floor"}, "scale_rule is 'nearest'"),
        ({"skip": ["re:("]}, "not a valid pattern"),
        ({"skip": [3]}, "A pattern is"),
        ({"overrides": {"0": "fp9"}}, "override for '0'"),
        ({"overrides": {"0": {"sheme": "fp8"}}}, "Did you mean 'scheme'"),
        ({"groups": ["0", "3"]}, "list of lists"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        models.plan(mlp(), **{"scheme": "fp8"} | options)


@pytest.mark.parametrize("scheme", [*SCHEMES, "bf16"], ids=str)
def test_nbytes_is_what_the_converted_model_holds(scheme):
    table, head = nn.Embedding(50, 40), nn.Linear(40, 50)
    head.weight = table.weight
    model = nn.Sequential(table, head, resnet(), nn.ConvTranspose2d(6, 4, 3, groups=2), head)
    for target in (scheme, "mxfp6", "fp16", scheme):
        skip = ["conv1"] if target == "mxfp6" else []
        plan = models.plan(model, target, embeddings=True, skip=skip)
        assert held_bytes(models.convert(model, plan)) == plan.nbytes


def test_a_70b_model_is_planned_on_the_meta_device_and_prints_folded():
    with torch.device("meta"):
        model = llama(False, 8192, intermediate_size=28672, num_hidden_layers=80).bfloat16()
    plan = models.plan(model, "nvfp4", skip=["lm_head"])
    values = 80 * 8192 * (4 * 8192 + 3 * 28672)
    saved = values * 2 - (values // 2 + values // 16 + 80 * 7 * 4)
    assert plan.nbytes == held_bytes(model) - saved
    assert "model.layers.{0-79}.mlp.up_proj (x80)" in str(plan)
    assert len(str(plan).splitlines()) == 12


def test_a_tied_head_is_left_unless_asked_for():
    model = llama()
    assert models.plan(model, "fp8").layers["lm_head"].reason == "tied to model.embed_tokens"
    assert not left(models.plan(model, "fp8", overrides={"lm_head": "int8_row"}))
    assert left(models.plan(model, "fp8", overrides={"model": "int8"})) >= {"model.embed_tokens"}
    assert len(left(models.plan(model, "fp8", embeddings=True, skip="lm_head"))) == 2
    with pytest.raises(db.DTypeBridgeError, match="lm_head shares its weight"):
        models.plan(model, "fp8", overrides={"lm_head": "int8", "embed_tokens": "fp8"})


def test_layers_that_cannot_be_converted_say_why():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    model = nn.Sequential(normed, nn.LazyLinear(4), nn.Embedding(4, 4, max_norm=1))
    reasons = [e.reason for e in models.plan(model, "fp8", embeddings=True).layers.values()]
    for reason, word in zip(reasons, ["computed", "Uninitialized", "max_norm"], strict=True):
        assert word in reason


def edited(tmp_path, change, encoding="utf-8"):
    path = tmp_path / "plan.json"
    models.plan(mlp(), "fp8").save(path)
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content), encoding=encoding)
    return models.Plan.load(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_edited_plan_takes_effect(tmp_path, encoding):
    def change(content):
        content["layers"]["0"]["scheme"] = {"element": "int4", "block": 32}
        content["layers"]["3"]["scheme"] = " BF16"

    plan = edited(tmp_path, change, encoding)
    assert plan.nbytes == (64 * 96 // 2 + 96 * 2 * 4 + 96 * 4) + 2 * 96 * 4 + (96 + 1) * 32 * 2
    assert held_bytes(models.convert(mlp(), plan)) == plan.nbytes


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"scheme": "fp9"}, "3: scheme: Unknown scheme 'fp9'"),
        ({"scheme": 8}, "3: scheme: It must be a string"),
        ({"sheme": "fp8"}, "3: Unknown key 'sheme'"),
        ({"scale_rule": "up"}, "3: fp8 has float32 scales"),
        ({"input_range": [2, 1]}, "3: input_range"),
        ({"shape": [32, -1]}, "3: shape"),
        ({"in_axis": 5}, "3: axis"),
        ({"tied_to": "9"}, "3 is tied to 9"),
        ({"shape": [32, 95]}, r"3: Its shape is \(32, 95\) in the plan"),
    ],
)
def test_a_wrong_edit_names_the_layer(tmp_path, edit, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        models.convert(mlp(), edited(tmp_path, lambda content: content["layers"]["3"].update(edit)))


def test_a_later_version_is_refused(tmp_path):
    with pytest.raises(db.DTypeBridgeError, match="reads versions 1 to 3, not 4"):
        edited(tmp_path, lambda content: content.update(version=4))


def test_what_version_1_stored_still_opens():
    samples = ROOT / "tests/samples"
    stored = torch.load(samples / "state-v1.pt")
    model = models.convert(resnet(), models.Plan.load(samples / "plan-v1.json"))
    model.load_state_dict(stored["state"])
    for candidate in (model, torch.load(samples / "model-v1.pt", weights_only=False)):
        torch.testing.assert_close(candidate(stored["x"]), stored["y"], rtol=0.02, atol=0.02)


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.newest_torch
@pytest.mark.parametrize(
    ("gpu", "weights", "inputs", "is_static", "launches"),
    [
        ("b200", "nvfp4", "nvfp4", True, 2),
        ("b200", "nvfp4", "nvfp4", False, 3),
        ("rtx5090", "mxfp8", "mxfp8", False, 2),
        ("h100", "fp8_row", "fp8", True, 2),
        ("h100", "int8_row", "int8_row", False, 2),
        ("a100", "int8_row", "int8", True, 2),
    ],
)
def test_check_counts_what_the_layers_launch(gpu, weights, inputs, is_static, launches):
    model = nn.Sequential(*[nn.Linear(256, 256, bias=False) for _ in range(2)]).bfloat16()
    x, plan = torch.randn(3, 256).bfloat16(), models.plan(model, weights, activations=inputs)
    plan = models.calibrate(model, plan, [x]) if is_static else plan
    table = plan.check(gpu, rows=3)
    assert [support.launches for support in table.values()] == [launches] * 2
    assert re.search(rf"total +{2 * launches} ", repr(table))
    expected = models.convert(model, plan).requires_grad_(False)(x)
    with dry_run.on(gpu) as launched:
        model(x)
        for kind in vars(launched).values():
            kind.clear()
        assert sqnr(expected, model(x)) > 25
    assert sum(map(len, vars(launched).values())) == table.launches
