"""DeepSeek's FP8 and MXFP4, which are also transformers' "fp8". weight_scale_inv multiplies."""

import math

import pytest
import torch
from checkpoint_cases import FP8_CONFIG, weight_values
from files import fp4, fp8, read_layout, spread, written
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import ArgumentError, Scheme, checkpoints
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.layouts import deepseek
from dtype_bridge.layouts.config import LayerConfig
from dtype_bridge.layouts.deepseek import read_config
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.parametrize(
    ("shape", "grid", "declared", "block", "extents"),
    [
        ((3, 6, 20), (3,), None, (), (6, 20)),
        ((3, 6, 20), (3, 1, 1), None, (128, 128), (6, 20)),
        ((3, 128, 128), (3, 1, 1), None, (128, 128), (128, 128)),
        ((3, 129, 8), (3, 1, 1), None, (), (129, 8)),
        ((3, 8, 129), (3, 1, 1), None, (), (8, 129)),
        ((3, 6, 20), (3, 1, 1), Scheme("e4m3", 4), (128, 128), (6, 20)),
        ((3, 10, 20), (3, 2), None, (-1,), (5, 20)),
        ((3, 10, 20), (3, 2, 1), None, (-1,), (5, 20)),
        ((3, 130, 20), (3, 2, 1), None, (128, 128), (128, 20)),
        ((3, 10, 20), (3, 4, 3), Scheme("e4m3", (3, 7)), (3, 7), (3, 7)),
        ((3, 10, 20), (3, 10), None, (-1,), (1, 20)),
        ((3, 5, 20), (3, 2, 1), None, (4, -1), (4, 20)),
    ],
    ids=str,
)
def test_a_stack_has_scales_by_expert_by_gate_and_up_or_by_block(
    shape, grid, declared, block, extents
):
    codes, scale = fp8(*shape), torch.rand(grid).bfloat16()
    tensors = {"e.up_proj": codes, "e.up_proj_scale_inv": scale}
    q = read_layout(deepseek, tensors, declared=declared)["e.up_proj"]
    assert q.scheme == Scheme("e4m3", block)
    scales = spread(scale.view(3, math.ceil(shape[1] / extents[0]), -1), extents, shape)
    assert torch.equal(q.dequantize(), codes.float() * scales)


def test_a_stack_of_mxfp4_or_mxfp8_and_a_lone_matrix_are_read_as_any_weight():
    (data, levels), codes = fp4(3, 2, 16), fp8(3, 2, 32)
    exponents = torch.full((3, 2, 1), 128, dtype=torch.uint8)
    tensors = {"a_proj": data.view(torch.int8), "a_proj_scale_inv": exponents}
    tensors |= {"b_proj": codes, "b_proj_scale_inv": exponents}
    tensors |= {"c_proj": codes[0], "c_proj_scale_inv": torch.tensor(2.0)}
    read = {name: q.dequantize() / 2 for name, q in read_layout(deepseek, tensors).items()}
    assert_close(read, {"a_proj": levels, "b_proj": codes.float(), "c_proj": codes[0].float()})


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        (torch.ones(3, 2, 4, dtype=torch.int8), "int8 codes with torch.float32 scales"),
        (fp8(3, 0, 4), "cannot have shape"),
    ],
)
def test_integers_with_float_scales_and_empty_stacks_are_refused(codes, message):
    with pytest.raises(CheckpointError, match=message):
        read_layout(deepseek, {"up_proj": codes, "up_proj_scale_inv": torch.ones(3)})


@pytest.mark.parametrize(
    ("block", "weights", "inputs", "static"),
    [
        ({}, PRESETS["fp8"], PRESETS["fp8"], False),
        ({"quant_method": "mxfp8"}, PRESETS["mxfp8"], PRESETS["mxfp8"], False),
        ({"weight_block_size": [64, 128], "scale_fmt": "float", "activation_scheme": "dynamic"},
         Scheme("e4m3", (64, 128)), PRESETS["fp8_group"], False),
        ({"weight_block_size": [64, 16], "scale_fmt": "ue8m0", "fmt": "e5m2"},
         Scheme("e5m2", (64, 16), "e8m0"), Scheme("e5m2", 16, "e8m0"), False),
        ({"weight_block_size": [128, 128], "activation_scheme": "static", "expert_dtype": "fp8"},
         PRESETS["fp8_block"], PRESETS["fp8"], True),
    ],
)  # fmt: skip
def test_inputs_are_in_groups_as_wide_as_a_block_unless_they_are_static(
    block, weights, inputs, static
):
    config = read_config({"quant_method": "fp8"} | block)
    for name in "fc", "experts.0.w1":
        assert config.choose([name], ["Linear"]) == LayerConfig(weights, inputs, static)


@pytest.mark.parametrize(
    ("block", "experts"),
    [
        ({"expert_dtype": "fp4"}, ("mxfp4", "fp8_group")),
        ({"moe_quant_algo": "NVFP4"}, ("nvfp4", "nvfp4")),
    ],
)
def test_experts_may_have_a_scheme_of_their_own(block, experts):
    config = read_config(FP8_CONFIG | block)
    choice = config.choose(["mlp.experts"], [])
    assert (choice.scheme.name, choice.activations.name) == experts
    assert config.choose(["fc"], ["Linear"]).scheme.name == "fp8_block"


def test_an_unknown_expert_dtype_is_refused():
    with pytest.raises(ArgumentError, match="expert_dtype='int4' is not supported"):
        read_config({"expert_dtype": "int4"})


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
