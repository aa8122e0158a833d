"""GPTQ's integers: words [K x bits / 32, N], with a zero point for each group."""

import pytest
import torch
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from checkpoint_cases import weight_values
from files import written
from networks import llama
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import checkpoints, models

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def packed_by_auto_round(packer, bits, group_size=32, zeros=None):
    """Returns the tensors, and the weight as its own layer multiplies by it."""
    groups, layer = 64 // group_size, packer.QuantLinear(bits, group_size, 64, 32, False)
    layer.device = "cpu"
    zeros = torch.randint(1, 2**bits, (32, groups)) if zeros is None else zeros
    scales = (torch.rand(32, groups) + 1) / 2 ** (bits + 2)
    layer.pack(nn.Linear(64, 32, bias=False), scales, zeros, device="cpu")
    tensors = {f"fc.{name}": tensor for name, tensor in layer.state_dict().items()}
    return tensors, layer(torch.eye(64)).T.float()


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(
    ("packer", "config"),
    [
        (qlinear_torch_zp, {}),
        (qlinear_torch, {"checkpoint_format": "gptq_v2"}),
        (
            qlinear_torch_zp,
            {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"},
        ),
        (qlinear_torch, {"quant_method": "auto-round", "packing_format": "auto_round"}),
    ],
)
def test_each_width_and_format_of_gptq(tmp_path, packer, config, bits):
    zeros = torch.randint(1, 2 ** min(bits, 7), (32, 2))
    tensors, expected = packed_by_auto_round(packer, bits, zeros=zeros)
    written(tmp_path, tensors, GPTQ | config | {"bits": bits})
    assert_close(weight_values(tmp_path), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "rules",
    [{"dynamic": {r"+:.*c$": {"group_size": 16}}}, {"extra_config": {"fc": {"group_size": 16}}}],
)
def test_a_layer_with_rules_of_its_own(tmp_path, rules):
    tensors, expected = packed_by_auto_round(qlinear_torch_zp, 4, group_size=16)
    assert_close(
        weight_values(written(tmp_path, tensors, GPTQ | rules)), expected, rtol=1e-3, atol=0
    )


def test_a_plan_leaves_out_what_gptqs_rules_exclude():
    config = {"quantization_config": GPTQ | {"dynamic": {"-:.*self_attn.*": {}}}}
    plan = models.Plan.from_hf_config(config, llama(tied=False))
    assert {name.split(".")[3] for name, entry in plan.layers.items() if entry.scheme} == {"mlp"}


def test_a_zero_point_of_0_borrows_in_gptqmodels_words(tmp_path):
    zeros = torch.randint(16, (32, 2)).index_fill(0, torch.tensor([2, 20]), 0)
    tensors, expected = packed_by_auto_round(qlinear_torch, 4, zeros=zeros)
    tensors["fc.qzeros"] -= 0x11111111
    written(tmp_path, tensors, GPTQ | {"meta": {"quantizer": ["gptqmodel:4.2.5"]}})
    assert_close(weight_values(tmp_path), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("packer", [qlinear_torch, qlinear_torch_zp])
def test_symmetric_codes_lie_about_the_middle_and_are_repacked_exactly(tmp_path, packer):
    tensors, expected = packed_by_auto_round(packer, 4, zeros=torch.full((32, 2), 8))
    (source := tmp_path / "source").mkdir()
    assert_close(
        weight_values(written(source, tensors, GPTQ | {"sym": True})), expected, rtol=1e-3, atol=0
    )
    checkpoints.convert(source, tmp_path / "out", db.Scheme("int4", 32))
    assert torch.equal(weight_values(tmp_path / "out"), weight_values(source))


def test_activation_order(tmp_path):
    layer = qlinear_torch_zp.QuantLinear(4, 32, 64, 32, False, g_idx=True)
    layer.pack(
        nn.Linear(64, 32), torch.rand(32, 2) / 50, torch.randint(1, 16, (32, 2)), device="cpu"
    )
    layer.bias, layer.g_idx = None, torch.randperm(64).int() // 32
    tensors = {f"0.{name}": tensor for name, tensor in layer.state_dict().items()}
    with pytest.warns(UserWarning, match="read dequantized.*g_idx"):
        model = checkpoints.load(
            nn.Sequential(nn.Linear(64, 32, False)), written(tmp_path, tensors, GPTQ)
        )
    assert_close(model[0].weight.data, layer(torch.eye(64)).T.float(), rtol=1e-2, atol=0)


def test_the_bias_of_zeros_that_autogptq_stores_is_no_loss(tmp_path):
    tensors, expected = packed_by_auto_round(qlinear_torch_zp, 4)
    written(tmp_path, tensors | {"fc.bias": torch.zeros(32)}, GPTQ)
    with pytest.warns(UserWarning, match="no place for fc.bias"):
        model = checkpoints.load(nn.ModuleDict({"fc": nn.Linear(64, 32, bias=False)}), tmp_path)
    assert_close(model.fc(torch.eye(64)).T, expected, rtol=1e-3, atol=0)


def test_gptq_is_read_as_auto_round_packs_and_runs_it(tmp_path):
    layer, packed = (
        nn.Linear(64, 32, bias=False),
        qlinear_torch_zp.QuantLinear(4, 32, 64, 32, False, g_idx=True),
    )
    packed.pack(layer, torch.rand(32, 2) / 50 + 0.02, torch.randint(1, 16, (32, 2)), device="cpu")
    tensors = {f"fc.{name}": tensor for name, tensor in packed.state_dict().items()}
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    expected = packed(torch.eye(64)).T.float()
    assert_close(weight_values(written(tmp_path, tensors, config)), expected, rtol=1e-3, atol=0)
