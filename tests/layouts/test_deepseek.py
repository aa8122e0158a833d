"""DeepSeek's FP8 and MXFP4, which are also transformers' "fp8". weight_scale_inv multiplies."""

import pytest
import torch
from checkpoint_cases import FP8_CONFIG, weight_values
from files import fp4, fp8, written
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import checkpoints


@pytest.mark.parametrize("config", [FP8_CONFIG, None])
@pytest.mark.parametrize("grid", [(2, 2, 1), (2, 1, 1), (2,), (2, 2)])
def test_stacked_fp8_experts_have_their_own_scales(tmp_path, grid, config):
    codes, scale = fp8(2, 256, 128), torch.rand(grid)
    written(
        tmp_path, {"experts.gate_up_proj": codes, "experts.gate_up_proj_scale_inv": scale}, config
    )
    rows = scale.view(2, -1, 1).repeat_interleave(512 // scale.numel(), 1)
    assert torch.equal(weight_values(tmp_path, "experts.gate_up_proj"), codes.float() * rows)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float4_e2m1fn_x2])
def test_deepseek_v4s_experts_are_mxfp4(tmp_path, dtype):
    (data, codes), scale = fp4(8, 32), 2.0 ** torch.randint(-4, 4, (8, 2))
    tensors = {
        "experts.0.w1.weight": data.view(dtype),
        "experts.0.w1.scale": scale.to(torch.float8_e8m0fnu),
    }
    written(tmp_path, tensors, FP8_CONFIG | {"expert_dtype": "fp4"})
    assert torch.equal(
        weight_values(tmp_path, "experts.0.w1.weight"), codes * scale.repeat_interleave(32, 1)
    )


@pytest.mark.parametrize("config", [FP8_CONFIG, None])
@pytest.mark.parametrize("width", [64, 192, 576])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu])
def test_fp8_blocks_may_be_ragged(tmp_path, width, config, dtype):
    codes, scale = fp8(192, width), 2.0 ** torch.randint(-8, 8, (2, -(-width // 128)))
    tensors = {
        "fc.weight": codes,
        "fc.weight_scale_inv": scale.to(dtype),
        "fc.bias": torch.ones(192),
    }
    checkpoint = checkpoints.open(written(tmp_path, tensors, config))
    assert list(checkpoint) == ["fc.bias", "fc.weight"]
    expected = codes.float() * torch.kron(scale, torch.ones(128, 128))[:192, :width]
    assert_close(db.linear(torch.eye(width), checkpoint["fc.weight"]).T, expected, rtol=0, atol=0)
