"""NVIDIA ModelOpt: NVFP4 with a global scale that multiplies, MXFP4, FP8 in blocks, and experts."""

import torch
from checkpoint_cases import weight_values
from files import fp4, fp8, written
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import checkpoints


def test_modelopts_mxfp4_and_stacked_experts(tmp_path):
    (data, levels), exponents = fp4(8, 32), torch.randint(120, 130, (8, 2), dtype=torch.uint8)
    stack = fp8(2, 16, 8)
    tensors = {"fc.weight": data, "fc.weight_scale": exponents}
    tensors |= {"experts.down_proj": stack, "experts.down_proj_weight_scale": torch.tensor(0.5)}
    written(tmp_path, tensors, {"quant_method": "modelopt", "quant_algo": "MXFP4"})
    assert torch.equal(
        weight_values(tmp_path), levels * (exponents - 127.0).exp2().repeat_interleave(32, 1)
    )
    assert torch.equal(weight_values(tmp_path, "experts.down_proj"), stack.float() / 2)


def test_modelopts_fp8_blocks(tmp_path):
    codes, scale = fp8(256, 384), torch.rand(2, 1, 3, 1)
    written(tmp_path, {"fc.weight": codes, "fc.weight_scale": scale}, {"quant_algo": "FP8_PB_WO"})
    assert torch.equal(
        weight_values(tmp_path), (codes.float().view(2, 128, 3, 128) * scale).view(256, 384)
    )


def test_modelopt_scales_multiply(tmp_path):
    (data, values), scale, codes = fp4(8, 16), fp8(8, 2).float().abs(), fp8(8, 32)
    tensors = {
        "a.weight": data, "a.weight_scale": scale.to(codes.dtype),
        "a.weight_scale_2": torch.tensor(0.25), "a.input_scale": torch.tensor(0.5),
        "b.weight": codes, "b.weight_scale": torch.tensor(3.0), "b.input_scale": torch.tensor(2.0),
    }  # fmt: skip
    layers = {"a": {"quant_algo": "NVFP4"}, "b": {"quant_algo": "FP8"}}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    checkpoint = checkpoints.open(written(tmp_path, tensors, config, "hf_quant_config.json"))
    expected = values * scale.repeat_interleave(16, 1) / 4
    assert torch.equal(checkpoint["a.weight"].dequantize(torch.float32), expected)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(32, 8, bias=False) for name in "ab"})
    checkpoints.load(model, tmp_path)
    x = torch.randn(4, 32)
    assert_close(model.b(x), (x / 2).to(codes.dtype).float() * 2 @ codes.float().T * 3)
    assert_close(model.a(x), db.quantize(x, "nvfp4", scale=0.5).dequantize() @ expected.T)
