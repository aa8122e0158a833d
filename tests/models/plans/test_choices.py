import re

import pytest
import scipy.linalg
import torch
from helpers import sqnr
from networks import llama, mlp
from torch import nn

import dtype_bridge as db
from dtype_bridge import models


def test_a_layer_that_cannot_be_rotated_is_named():
    with pytest.warns(UserWarning, match="so these are not: 1"):
        models.plan(nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 8)), "fp8", rotate=32)


def test_a_rotated_layer_multiplies_the_rotated_operands_and_keeps_its_weights_meaning():
    layer, x = nn.Linear(64, 8, bias=False), torch.randn(5, 64)
    w = layer.weight.detach().clone()
    left, right = (db.quantize(db.hadamard(t, 32), "mxfp8").dequantize() for t in (x, w))
    models.convert(layer, "mxfp8", activations="mxfp8", rotate=32)
    torch.testing.assert_close(layer(x), left @ right.T)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
    assert sqnr(w, layer.weight) > 28 and sqnr(w, models.restore(layer).weight) > 28


def test_a_state_dict_does_not_load_under_another_rotation():
    rotated, plain = (models.convert(nn.Linear(64, 8), "fp8", rotate=size) for size in (32, None))
    with pytest.raises(RuntimeError, match="rotate"):
        plain.load_state_dict(rotated.state_dict())


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("size", [2, 32, 512])
def test_the_transform_is_scipys_matrix_on_each_run(size, axis):
    x, signs = torch.randn(1024, 1024).double(), torch.randn(size).sign()
    matrix = signs[:, None] * torch.from_numpy(scipy.linalg.hadamard(size)) / size**0.5
    blocks = torch.block_diag(*[matrix.double()] * (1024 // size))
    expected = x @ blocks if axis == -1 else blocks.T @ x
    torch.testing.assert_close(db.hadamard(x, size, axis, signs), expected)
    torch.testing.assert_close(db.hadamard(db.hadamard(x, size, axis), size, axis), x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((12,), "power of two"),
        ((16,), "no multiple"),
        ((8, 2), "no axis"),
        ((8, 1, torch.ones(4)), "signs"),
    ],
)
def test_a_transform_that_does_not_fit_is_refused(arguments, message):
    with pytest.raises(db.ArgumentError, match=message):
        db.hadamard(torch.ones(2, 24), *arguments)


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


def test_a_tied_head_is_left_unless_asked_for():
    model = llama()
    assert models.plan(model, "fp8").layers["lm_head"].reason == "tied to model.embed_tokens"
    assert not left(models.plan(model, "fp8", overrides={"lm_head": "int8_row"}))
    assert left(models.plan(model, "fp8", overrides={"model": "int8"})) >= {"model.embed_tokens"}
    assert len(left(models.plan(model, "fp8", embeddings=True, skip="lm_head"))) == 2
    with pytest.raises(db.DTypeBridgeError, match="lm_head shares its weight"):
        models.plan(model, "fp8", overrides={"lm_head": "int8", "embed_tokens": "fp8"})
