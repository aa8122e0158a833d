"""What auto-round and torchao write is read to their own values, and nothing is passed over."""

import json

import pytest
import torch
import transformers as tf
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from files import fp4, fp8, written
from helpers import sqnr
from networks import llama
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close
from torchao import quantization as ao
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

import dtype_bridge as db
from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import CheckpointError

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
TOKENS = torch.tensor([[1, 5, 9, 2]])


def values(path, name="fc.weight"):
    weight = checkpoints.open(path)[name]
    return weight.dequantize(torch.float32) if isinstance(weight, db.QuantizedTensor) else weight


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
    assert_close(values(tmp_path), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "rules",
    [{"dynamic": {r"+:.*c$": {"group_size": 16}}}, {"extra_config": {"fc": {"group_size": 16}}}],
)
def test_a_layer_with_rules_of_its_own(tmp_path, rules):
    tensors, expected = packed_by_auto_round(qlinear_torch_zp, 4, group_size=16)
    assert_close(values(written(tmp_path, tensors, GPTQ | rules)), expected, rtol=1e-3, atol=0)


def test_a_plan_leaves_out_what_gptqs_rules_exclude():
    config = {"quantization_config": GPTQ | {"dynamic": {"-:.*self_attn.*": {}}}}
    plan = models.Plan.from_hf_config(config, llama(tied=False))
    assert {name.split(".")[3] for name, entry in plan.layers.items() if entry.scheme} == {"mlp"}


def test_a_zero_point_of_0_borrows_in_gptqmodels_words(tmp_path):
    zeros = torch.randint(16, (32, 2)).index_fill(0, torch.tensor([2, 20]), 0)
    tensors, expected = packed_by_auto_round(qlinear_torch, 4, zeros=zeros)
    tensors["fc.qzeros"] -= 0x11111111
    written(tmp_path, tensors, GPTQ | {"meta": {"quantizer": ["gptqmodel:4.2.5"]}})
    assert_close(values(tmp_path), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("packer", [qlinear_torch, qlinear_torch_zp])
def test_symmetric_codes_lie_about_the_middle_and_are_repacked_exactly(tmp_path, packer):
    tensors, expected = packed_by_auto_round(packer, 4, zeros=torch.full((32, 2), 8))
    (source := tmp_path / "source").mkdir()
    assert_close(
        values(written(source, tensors, GPTQ | {"sym": True})), expected, rtol=1e-3, atol=0
    )
    checkpoints.convert(source, tmp_path / "out", db.Scheme("int4", 32))
    assert torch.equal(values(tmp_path / "out"), values(source))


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


def test_awqs_scales_after_an_activation_divide_the_next_layers_columns(tmp_path):
    words, zeros = (torch.randint(-(2**31), 2**31, (n, 4), dtype=torch.int32) for n in (64, 2))
    tensors = {"m.fc.qweight": words, "m.fc.qzeros": zeros, "m.fc.scales": torch.rand(2, 32).half()}
    config, divisor = {"quant_method": "awq", "group_size": 32}, torch.rand(64) + 0.5
    expected = values(written(tmp_path, tensors, config), "m.fc.weight") / divisor
    with pytest.warns(UserWarning, match="folded"):
        actual = values(
            written(tmp_path, tensors | {"m.act.scales": divisor}, config), "m.fc.weight"
        )
    assert_close(actual, expected.bfloat16())


@pytest.mark.parametrize(
    "config",
    [
        ao.Float8WeightOnlyConfig(),
        ao.Int8WeightOnlyConfig(version=2),
        ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
    ],
    ids=lambda config: type(config).__name__,
)
def test_torchaos_checkpoints(tmp_path, config):
    llama(tied=False).save_pretrained(tmp_path / "source")
    quantization = tf.TorchAoConfig(config)
    theirs = tf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "source", quantization_config=quantization
    )
    theirs.save_pretrained(tmp_path / "out")
    name = "model.layers.0.mlp.down_proj.weight"
    assert_close(values(tmp_path / "out", name), theirs.get_parameter(name).dequantize())
    assert (
        sqnr(theirs(TOKENS).logits, checkpoints.from_pretrained(tmp_path / "out")(TOKENS).logits)
        > 80
    )


def test_modelopts_mxfp4_and_stacked_experts(tmp_path):
    (data, levels), exponents = fp4(8, 32), torch.randint(120, 130, (8, 2), dtype=torch.uint8)
    stack = fp8(2, 16, 8)
    tensors = {"fc.weight": data, "fc.weight_scale": exponents}
    tensors |= {"experts.down_proj": stack, "experts.down_proj_weight_scale": torch.tensor(0.5)}
    written(tmp_path, tensors, {"quant_method": "modelopt", "quant_algo": "MXFP4"})
    assert torch.equal(
        values(tmp_path), levels * (exponents - 127.0).exp2().repeat_interleave(32, 1)
    )
    assert torch.equal(values(tmp_path, "experts.down_proj"), stack.float() / 2)


def test_modelopts_kv_cache_is_kept_as_compressed_tensors_spells_it(tmp_path):
    from compressed_tensors.quantization import QuantizationArgs

    tensors = {"attn.k_proj.weight": fp8(8, 16), "attn.k_proj.weight_scale": torch.tensor(2.0)}
    tensors["attn.k_proj.k_scale"] = torch.tensor(0.25)
    (source := tmp_path / "source").mkdir()
    written(source, tensors, {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"})
    checkpoints.convert(source, tmp_path / "out", "fp8_row")
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    scheme = QuantizationArgs(**config["kv_cache_scheme"])
    assert (scheme.type, scheme.num_bits, scheme.strategy) == ("float", 8, "tensor")
    assert checkpoints.open(tmp_path / "out")["attn.k_scale"] == 0.25


@pytest.mark.parametrize(
    ("codes", "scale"),
    [("weight._data", "weight._scale"), ("W_q", "scale"), ("_up_proj_qdata", "_up_proj_scale")],
)
def test_another_tools_codes_are_refused(tmp_path, codes, scale):
    tensors = {f"fc.{codes}": torch.ones(8, 8, dtype=torch.int8), f"fc.{scale}": torch.ones(8, 1)}
    with pytest.raises(CheckpointError, match="layout is unknown"):
        checkpoints.open(written(tmp_path, tensors))


@pytest.mark.parametrize("target", ["float16", "fp8_row"])
def test_fp8_with_no_scales_is_converted(tmp_path, target):
    (source := tmp_path / "source").mkdir()
    checkpoints.convert(
        written(source, {"fc.weight": (codes := fp8(8, 32))}), tmp_path / "out", target
    )
    assert checkpoints.open(tmp_path / "out")["fc.weight"].dtype.itemsize == 2
    assert sqnr(codes.float(), values(tmp_path / "out").float()) > 25


def test_an_override_that_names_a_parent_reaches_a_quantized_sources_other_layers(tmp_path):
    llama().save_pretrained(tmp_path / "a")
    checkpoints.convert(tmp_path / "a", tmp_path / "b", "nvfp4", skip=["self_attn"])
    checkpoints.convert(tmp_path / "b", tmp_path / "c", "nvfp4", overrides={"self_attn": "fp8_row"})
    weight = checkpoints.open(tmp_path / "c")["model.layers.0.self_attn.q_proj.weight"]
    assert weight.scheme.name == "fp8_row"


def test_torchaos_groups_of_any_size(tmp_path):
    weight = ao.IntxUnpackedToInt8Tensor.from_hp(torch.randn(8, 576), (1, 192), torch.int4)
    tensors, metadata = flatten_tensor_state_dict({"fc.weight": weight})
    save_file(tensors, tmp_path / "model.safetensors", metadata)
    assert_close(values(tmp_path), weight.dequantize())


def test_the_bias_of_zeros_that_autogptq_stores_is_no_loss(tmp_path):
    tensors, expected = packed_by_auto_round(qlinear_torch_zp, 4)
    written(tmp_path, tensors | {"fc.bias": torch.zeros(32)}, GPTQ)
    with pytest.warns(UserWarning, match="no place for fc.bias"):
        model = checkpoints.load(nn.ModuleDict({"fc": nn.Linear(64, 32, bias=False)}), tmp_path)
    assert_close(model.fc(torch.eye(64)).T, expected, rtol=1e-3, atol=0)
