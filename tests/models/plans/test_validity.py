from dataclasses import replace

import pytest
import torch
from small_runs import entry_of, linears, small_experts, small_llama
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.plans.entries import CachePlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.validity import check_fit
from dtype_bridge.tensors.schemes import PRESETS

FP8 = PRESETS["fp8"]


def survey():
    model = linears("fc", "first", "second", "left")
    model.second.weight = model.first.weight
    model.table, model.stack = nn.Embedding(3, 32), small_experts()
    model.up, model.clipped = nn.ConvTranspose1d(6, 3, 1, groups=3), nn.Embedding(3, 3, max_norm=1)
    return Survey(model)


def checked(edits, missing=()):
    """Each of the edited layers gets fp8, unless its edit says otherwise."""
    own = survey()
    layers = {name: replace(entry, tied_to=None) for name, entry in own.layers.items()}
    for name, edit in edits.items():
        layers[name] = replace(layers.get(name, entry_of()), **{"scheme": FP8} | edit)
    return check_fit(models.Plan(layers={n: e for n, e in layers.items() if n not in missing}), own)


def test_the_converted_entries_come_back_with_the_models_ties():
    edits = {
        "fc": {"rotate": 32, "activations": FP8},
        "first": {},
        "second": {"scheme": db.Scheme("e4m3")},
        "table": {},
        "stack.gate_up_proj": {"scheme": torch.float16},
        "stack.down_proj": {"scheme": torch.float16},
        "up": {},
    }
    assert {name: entry.tied_to for name, entry in checked(edits).items()} == dict.fromkeys(
        edits
    ) | {"second": "first"}
    assert list(checked({"stack.down_proj": {}, "up": {"transposed_groups": 1}})) == [
        "stack.down_proj",
        "up",
    ]


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"frist": {}}, "frist: The model has no such layer. Did you mean 'first'"),
        ({"clipped": {}}, "clipped: It cannot be converted: max_norm"),
        ({"fc": {"module": "left"}}, "Its module is left in the plan, but fc in the model"),
        ({"fc": {"weight": "bias"}}, "Its weight is bias"),
        ({"fc": {"shape": (3, 33)}}, r"Its shape is \(3, 33\)"),
        ({"fc": {"out_axes": (1,)}}, "Its out_axes is"),
        ({"fc": {"in_axis": 0}}, "Its in_axis is 0"),
        ({"first": {}}, "first: Its weight is tied to second, which needs the same scheme"),
        ({"stack.down_proj": {"scheme": torch.float16}}, "for all the weights of one layer"),
        ({"table": {"activations": FP8}}, "Only the weights of a Embedding"),
        ({"fc": {"rotate": 64}}, "a multiple of 64 inputs"),
        ({"table": {"rotate": 32}}, "can be rotated"),
        ({"first": {"rotate": 32}, "second": {}}, "can be rotated"),
        ({"up": {"transposed_groups": 2}}, "the plan's 2 groups"),
    ],
)
def test_an_entry_that_does_not_fit_is_named(edits, message):
    with pytest.raises(db.ArgumentError, match=message):
        checked(edits)


def test_a_tie_or_a_sibling_that_the_plan_lacks_is_named():
    with pytest.raises(db.ArgumentError, match="tied to second"):
        checked({"first": {}}, missing=["second"])
    with pytest.raises(db.ArgumentError, match="all the weights of one layer"):
        checked({"stack.down_proj": {"scheme": torch.float16}}, missing=["stack.gate_up_proj"])


def test_a_cache_needs_an_attention_in_the_model():
    def check(name):
        return check_fit(models.Plan(layers={}, caches={name: CachePlan()}), Survey(small_llama()))

    assert check("model.layers.1.self_attn") == {}
    for name in "model.layers.2.self_attn", "model.layers.1.mlp":
        with pytest.raises(db.ArgumentError, match=f"KV cache in {name}, but the model does not"):
            check(name)
