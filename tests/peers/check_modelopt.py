"""What ModelOpt exports is read to its own values. .ci/modelopt installs it and runs these."""

import copy
import json

import modelopt.torch.quantization as mtq
import pytest
import torch
from families import TOKENS, mixture
from helpers import sqnr
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor
from networks import llama
from safetensors.torch import load_file

from dtype_bridge import checkpoints, models

WEIGHT = "model.layers.0.mlp.up_proj.weight"


def quantized(model, config):
    return mtq.quantize(model, config, lambda model: model(TOKENS % 60))


def values(folder, name):
    return checkpoints.open(folder)[name].dequantize(torch.float32)


def nvfp4_values(codes, scale, global_scale):
    shape = torch.Size([*codes.shape[:-1], 2 * codes.shape[-1]])
    return NVFP4QTensor(shape, torch.float32, codes.contiguous()).dequantize(
        scale=scale.contiguous(), double_scale=global_scale, block_sizes={-1: 16}
    )


@pytest.mark.parametrize("config", ["FP8_DEFAULT_CFG", "INT8_WEIGHT_ONLY_CFG"])
def test_8_bit_weights(tmp_path, config):
    model = quantized(llama(tied=False), getattr(mtq, config))
    layer = model.model.layers[0].mlp.up_proj
    expected = layer.weight_quantizer(layer.weight).detach()
    export_hf_checkpoint(model, export_dir=tmp_path)
    torch.testing.assert_close(values(tmp_path, WEIGHT), expected)


def test_mxfp4(tmp_path):
    export_hf_checkpoint(quantized(llama(tied=False), mtq.MXFP4_DEFAULT_CFG), export_dir=tmp_path)
    raw, ours = load_file(tmp_path / "model.safetensors"), values(tmp_path, WEIGHT)
    theirs = MXFP4QTensor(ours.shape, torch.float32, raw[WEIGHT])
    scale = raw[f"{WEIGHT}_scale"].reshape(-1, 1)
    assert torch.equal(ours, theirs.dequantize(scale=scale, block_sizes={-1: 32}))


def test_nvfp4(tmp_path):
    export_hf_checkpoint(quantized(llama(tied=False), mtq.NVFP4_DEFAULT_CFG), export_dir=tmp_path)
    raw = load_file(tmp_path / "model.safetensors")
    expected = nvfp4_values(raw[WEIGHT], raw[f"{WEIGHT}_scale"], raw[f"{WEIGHT}_scale_2"])
    torch.testing.assert_close(values(tmp_path, WEIGHT), expected)


@pytest.mark.parametrize(("config", "least"), [("FP8_DEFAULT_CFG", 28), ("NVFP4_DEFAULT_CFG", 18)])
@pytest.mark.parametrize("family", ["Llama4", "GptOss", "Qwen3Moe"])
def test_experts(tmp_path, family, config, least):
    model = mixture(family)
    stacks = {name: value.clone() for name, value in model.named_parameters() if value.dim() == 3}
    export_hf_checkpoint(quantized(model, getattr(mtq, config)), export_dir=tmp_path)
    ours = models.restore(checkpoints.from_pretrained(tmp_path, activations=False))
    raw = load_file(tmp_path / "model.safetensors")
    for name, original in stacks.items():
        assert least < sqnr(original, ours.get_parameter(name)) < 40
        if (global_scale := raw.get(f"{name}_weight_scale_2")) is not None:
            expected = nvfp4_values(raw[name].mT, raw[f"{name}_weight_scale"].mT, global_scale)
            torch.testing.assert_close(values(tmp_path, name), expected.mT)


def test_a_kv_caches_scheme_and_scales_are_carried_over(tmp_path):
    config = copy.deepcopy(mtq.FP8_DEFAULT_CFG)
    config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    export_hf_checkpoint(quantized(llama(tied=False), config), export_dir=tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "fp8", activations="fp8")
    written = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert written["kv_cache_scheme"]["type"] == "float"
    raw, attention = load_file(tmp_path / "source/model.safetensors"), "model.layers.0.self_attn"
    scale = checkpoints.open(tmp_path / "out")[f"{attention}.k_scale"]
    assert torch.equal(scale, raw[f"{attention}.k_proj.k_scale"])
