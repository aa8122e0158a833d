"""Other writers' layouts, against their own packages or against arithmetic."""

import json

import pytest
import torch
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter
from files import fp4, fp8, written
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close
from torchao.prototype.mx_formats.utils import to_blocked

from dtype_bridge import checkpoints

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def values(path, name="fc.weight"):
    return checkpoints.open(path)[name].dequantize(torch.float32)


def described(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def test_comfyuis_oldest_fp8_is_scaled_and_its_marker_is_no_tensor(tmp_path):
    codes = fp8(8, 16)
    tensors = {"fc.weight": codes, "fc.scale_weight": torch.tensor(0.5), "scaled_fp8": fp8(2)}
    assert list(checkpoints.open(written(tmp_path, tensors))) == ["fc.weight"]
    assert torch.equal(values(tmp_path), codes.float() / 2)


@pytest.mark.parametrize("where", ["tensor", "header"])
@pytest.mark.parametrize("shape", [(128, 64), (48, 96)])
def test_comfyuis_nvfp4_has_the_high_nibble_first_and_tiled_scales(tmp_path, where, shape):
    (data, low_first), scale = fp4(shape[0], shape[1] // 2), fp8(shape[0], shape[1] // 16)
    tensors = {"m.fc.weight": data, "m.fc.weight_scale_2": torch.tensor(0.25)}
    tensors["m.fc.weight_scale"] = to_blocked(scale).view(128, -1)
    header = {"_quantization_metadata": json.dumps({"layers": {"fc": "nvfp4"}})}
    if where == "tensor":
        tensors["m.fc.comfy_quant"], header = described(format="nvfp4"), None
    save_file(tensors, tmp_path / "a.safetensors", header)
    codes = low_first.unflatten(1, (-1, 2)).flip(2).flatten(1)
    expected = codes * scale.float().repeat_interleave(16, 1) / 4
    assert torch.equal(values(tmp_path, "m.fc.weight"), expected)


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ({"format": "int8_tensorwise"}, None),
        ({"format": "int8_tensorwise", "convrot": True}, "convrot"),
        ({"format": "int8_tensorwise", "params": {"convrot": True}}, "convrot"),
        ({"format": "asym_w4a8_int8"}, "asym_w4a8_int8"),
        ({"format": "nvfp4"}, "said to be nvfp4"),
    ],
)
def test_comfyuis_int8_is_read_unless_it_is_rotated(tmp_path, said, message):
    codes, scale = torch.randint(-127, 127, (8, 256), dtype=torch.int8), torch.rand(8, 1)
    written(
        tmp_path,
        {"fc.weight": codes, "fc.weight_scale": scale, "fc.comfy_quant": described(**said)},
    )
    if message is None:
        assert torch.equal(values(tmp_path), codes * scale)
    else:
        with pytest.raises(checkpoints.CheckpointError, match=message):
            checkpoints.open(tmp_path)


@pytest.mark.parametrize("config", [FP8, None])
@pytest.mark.parametrize("grid", [(2, 2, 1), (2, 1, 1), (2,), (2, 2)])
def test_stacked_fp8_experts_have_their_own_scales(tmp_path, grid, config):
    codes, scale = fp8(2, 256, 128), torch.rand(grid)
    written(
        tmp_path, {"experts.gate_up_proj": codes, "experts.gate_up_proj_scale_inv": scale}, config
    )
    rows = scale.view(2, -1, 1).repeat_interleave(512 // scale.numel(), 1)
    assert torch.equal(values(tmp_path, "experts.gate_up_proj"), codes.float() * rows)


def test_modelopts_fp8_blocks(tmp_path):
    codes, scale = fp8(256, 384), torch.rand(2, 1, 3, 1)
    written(tmp_path, {"fc.weight": codes, "fc.weight_scale": scale}, {"quant_algo": "FP8_PB_WO"})
    assert torch.equal(
        values(tmp_path), (codes.float().view(2, 128, 3, 128) * scale).view(256, 384)
    )


@pytest.mark.parametrize("dtype", [torch.int8, torch.float4_e2m1fn_x2])
def test_deepseek_v4s_experts_are_mxfp4(tmp_path, dtype):
    (data, codes), scale = fp4(8, 32), 2.0 ** torch.randint(-4, 4, (8, 2))
    tensors = {
        "experts.0.w1.weight": data.view(dtype),
        "experts.0.w1.scale": scale.to(torch.float8_e8m0fnu),
    }
    written(tmp_path, tensors, FP8 | {"expert_dtype": "fp4"})
    assert torch.equal(
        values(tmp_path, "experts.0.w1.weight"), codes * scale.repeat_interleave(32, 1)
    )


def test_gptq_is_read_as_auto_round_packs_and_runs_it(tmp_path):
    layer, packed = nn.Linear(64, 32, bias=False), QuantLinear(4, 32, 64, 32, False, g_idx=True)
    packed.pack(layer, torch.rand(32, 2) / 50 + 0.02, torch.randint(1, 16, (32, 2)), device="cpu")
    tensors = {f"fc.{name}": tensor for name, tensor in packed.state_dict().items()}
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    expected = packed(torch.eye(64)).T.float()
    assert_close(values(written(tmp_path, tensors, config)), expected, rtol=1e-3, atol=0)


def test_awq_is_read_as_compressed_tensors_unpacks_it(tmp_path):
    words, zeros = (torch.randint(-(2**31), 2**31, (n, 4), dtype=torch.int32) for n in (64, 2))
    scales = torch.rand(2, 32).half()
    tensors = {"fc.qweight": words, "fc.qzeros": zeros, "fc.scales": scales}
    written(tmp_path, tensors, {"quant_method": "awq", "group_size": 32, "version": "GEMM"})
    codes, scale, zero = AutoAWQConverter(group_size=32)._convert_gemm_module(words, scales, zeros)
    expected = (codes.view(32, 2, 32) - zero[..., None]) * scale.float()[..., None]
    assert torch.equal(values(tmp_path), expected.view(32, 64))
