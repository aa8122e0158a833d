import copy

import pytest
import torch
from converted_models import calibrated_plan
from fused_models import IMAGES, block, statically_converted
from helpers import sqnr
from networks import held_bytes, llama, resnet
from torch import nn

from dtype_bridge import models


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
