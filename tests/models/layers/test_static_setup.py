"""A calibrated model gets scripts, scales and hooks, and restoring takes them all off."""

import copy

import pytest
import torch
from converted_models import (
    calibrated_plan,
    in_static_int8,
)
from fused_models import IMAGES, block, statically_converted
from helpers import sqnr
from networks import Function, held_bytes, llama, resnet
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.layers import static_setup
from dtype_bridge.models.plans.entries import OperatorPlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "least"), [("uint8", 38), ("int8", 35), ("fp8", 25)])
def test_a_residual_network_is_accurate_and_its_norms_and_relus_are_named(scheme, least, tmp_path):
    model, x = resnet(), torch.randn(8, 3, 12, 12)
    expected = model(x)
    plan = calibrated_plan(model, (torch.randn(8, 3, 12, 12) for _ in range(4)), scheme)
    fused = {name: (e.norm, e.relu) for name, e in plan.layers.items()}
    assert fused["0"] == ("1", "2") and fused["8"] == (None, None)
    assert fused["4.conv1"] == ("4.bn1", "4.relu") and fused["4.conv2"] == ("4.bn2", None)
    assert {n: e.relu for n, e in plan.operators.items()} == {
        "4:add#0": "relu()",
        "5:add#0": "relu()",
    }
    assert str(plan).count(" dB") == 8
    plan.save(tmp_path / "plan.json")
    assert models.Plan.load(tmp_path / "plan.json") == plan
    models.convert(model, plan)
    assert held_bytes(model) == plan.nbytes
    assert sqnr(expected, model(x)) > least
    assert sqnr(expected, models.convert(model, "int8_row")(x)) > 38
    assert repr(models.restore(model)) == repr(resnet())
    assert sqnr(expected, model(x)) > 38
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_a_calibrated_language_model_generates():
    model, tokens = llama(), torch.randint(96, (2, 16))
    expected = model(tokens).logits
    plan = calibrated_plan(model, [{"input_ids": tokens}], "fp8")
    assert not any(entry.activations for entry in plan.operators.values())
    assert sqnr(expected, models.convert(model, plan)(tokens).logits) > 20
    assert model.generate(tokens[:1], min_new_tokens=3, max_new_tokens=3).shape == (1, 19)


def test_parts_of_a_fused_model_give_what_they_gave_before():
    model, x = resnet(), torch.randn(4, 3, 12, 12)
    expected = [model[:end](x) for end in (1, 2, 3, 8)]
    models.convert(model, calibrated_plan(model, [x]))
    for end, before in zip((1, 2, 3, 8), expected, strict=True):
        assert sqnr(before, model[:end](x)) > 35
    model[8] = nn.Identity()
    assert sqnr(expected[-1], model(x)) > 35


def test_a_state_dict_carries_the_operators_scales():
    model, x = resnet(), torch.randn(4, 3, 12, 12)
    ours, other = [
        models.convert(copy.deepcopy(model), calibrated_plan(model, [b])) for b in (x, x / 9)
    ]
    other.load_state_dict(ours.state_dict())
    assert torch.equal(other(x), ours(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    "options",
    [{"plan": "int8_row"}, {"plan": "bf16"}, {"plan": "int8_row", "activations": "int8_row"}],
)
def test_torchs_transformer_works_with_its_fast_paths(options):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 32)
    mask = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        expected = model(x), model(x, src_key_padding_mask=mask)
        models.convert(model, **options)
        assert 35 < sqnr(expected[0], model(x)) < 80
        assert 35 < sqnr(expected[1], model(x, src_key_padding_mask=mask)) < 80


@pytest.mark.parametrize(("gain", "scheme"), [(0.0, "int8_row"), (1e-3, "int8")])
def test_restoring_keeps_the_channels_whose_gain_is_small(gain, scheme):
    original = block()
    original.norm.weight.data[:4] = gain
    restored = models.restore(statically_converted(original, IMAGES, scheme))
    assert sqnr(original.conv.weight[:4], restored.conv.weight[:4]) > 40


def operator_entry(count, activations="int8"):
    return OperatorPlan(activations=PRESETS.get(activations), input_ranges=((0.0, 127.0),) * count)


def scripts_for(operators, paths=None):
    paths = {"0": (("add()",),)} if paths is None else paths
    plan = models.Plan(layers={}, operators=operators, paths=paths)
    return static_setup.scripts(plan, Survey(nn.Sequential(nn.Identity())))


def test_a_script_has_the_quantized_operators_each_with_its_first_row_of_scales():
    operators = {
        "0:mul#0": operator_entry(2),
        "0:matmul#0": operator_entry(2, activations=None),
        "0:linear#0": operator_entry(1),
        "0:embedding_bag#0": operator_entry(0),
        "0:cat#0": operator_entry(1),
    }
    (script,) = scripts_for(operators, {"0": (("mul()", "matmul()", "cat()"),)})
    assert script.paths == (("mul()", "cat()"),)
    assert script.steps == ("cat()", "embedding_bag()", "linear()", "mul()")
    assert [row for _, row in script.operators.values()] == [0, 2, 3, 3]


@pytest.mark.parametrize(
    ("operators", "paths", "message"),
    [
        ({"0:add#0": operator_entry(1)}, None, "0:add#0: Calibration gave it no ranges"),
        ({"0:add#0": operator_entry(3)}, None, "no ranges"),
        ({"0:relu#0": operator_entry(0)}, None, "no ranges"),
        ({"0:add#0": operator_entry(2)}, {}, "no ranges"),
        ({"0:add#0": operator_entry(2, "mxfp8")}, None, "one scale for the tensor, not mxfp8"),
        ({"1:add#0": operator_entry(2)}, {"1": ()}, "The plan has 1, but the model does not"),
    ],
)
def test_an_operator_that_cannot_be_run_is_refused(operators, paths, message):
    with pytest.raises(db.ArgumentError, match=message):
        scripts_for(operators, paths)


def test_without_operators_only_the_converted_children_of_an_encoder_layer_get_hooks():
    model = models.convert(nn.TransformerEncoderLayer(8, 2, 16), "int8_row")
    assert [name for name, module in model.named_modules() if module._forward_hooks] == [
        "linear1",
        "linear2",
    ]


def test_taking_down_leaves_no_script_scale_or_hook():
    model = in_static_int8(Function(lambda self, x: self.child(x) + x, child=nn.ReLU()))
    assert model.stored_operator_scales.shape == (2, 2) and model.child._forward_hooks
    static_setup.take_down(Survey(model))
    assert type(model) is Function and "_dtype_bridge_script" not in vars(model)
    assert not model.state_dict() and not model.child._forward_hooks
