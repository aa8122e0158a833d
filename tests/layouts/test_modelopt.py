"""NVIDIA ModelOpt: NVFP4 with a global scale that multiplies, MXFP4, FP8 in blocks, and experts."""

import pytest
import torch
from checkpoint_cases import weight_values
from files import fp4, fp8, read_layout, spread, written
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import ArgumentError, Scheme, checkpoints
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.layouts import modelopt
from dtype_bridge.layouts.config import IGNORED, NO_TARGET, HfQuantization, LayerConfig
from dtype_bridge.layouts.modelopt import read_config
from dtype_bridge.tensors.schemes import PRESETS


def test_a_stack_is_quantized_along_its_middle_axis():
    (data, levels), scale = fp4(3, 5, 16), fp8(3, 5, 2)
    tensors = {
        "up_proj": data.mT,
        "up_proj_weight_scale": scale.mT,
        "up_proj_weight_scale_2": torch.tensor(0.5),
    }
    q = read_layout(modelopt, tensors)["up_proj"]
    assert torch.equal(q.dequantize(), (levels * spread(scale, (1, 16), levels.shape) / 2).mT)


@pytest.mark.parametrize(
    ("shape", "grid", "message"),
    [
        ((3, 4, 5), (3, 5), "fit no stack"), ((3, 4, 5), (3, 1, 5, 1), "fit no stack"),
        ((3, 4, 5), (0,), "fit no stack"), ((4, 5), (), "cannot have shape"),
    ],
)  # fmt: skip
def test_a_stack_and_its_scales_have_three_axes(shape, grid, message):
    with pytest.raises(CheckpointError, match=message):
        read_layout(modelopt, {"up_proj": fp8(*shape), "up_proj_weight_scale": torch.ones(grid)})


@pytest.mark.parametrize(
    ("shape", "grid"),
    [
        ((8, 8), (2, 2)), ((8, 8), (2, 2, 2, 2)), ((8, 8), (2, 1, 2, 2)), ((8, 8), (2, 2, 2, 1)),
        ((8, 8), (2, 0, 2, 0)), ((8, 8), (2, 0, 2, 1)), ((8, 8), (2, 1, 2, 1, 1)),
        ((2, 8, 8), (2, 1, 2, 1)), ((8,), (2, 1, 2, 1)),
    ],
)  # fmt: skip
def test_fp8_with_any_other_grid_of_scales_is_left_to_other_layouts(shape, grid):
    assert read_layout(modelopt, {"weight": fp8(*shape), "weight_scale": torch.ones(grid)}) == {}


@pytest.mark.parametrize(
    "config", [None, HfQuantization("fp8", None), HfQuantization("torchao", None)]
)
def test_bytes_with_one_scale_are_mxfp4_only_by_modelopts_config(config):
    tensors = {"weight": fp4(4, 16)[0], "weight_scale": torch.ones(4, 1, dtype=torch.uint8)}
    assert read_layout(modelopt, tensors, config) == {}


@pytest.mark.parametrize(
    ("block", "weights", "inputs", "static"),
    [
        ({"quant_algo": "FP8"}, "fp8", "fp8", True),
        ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "fp8_row", "fp8_row", False),
        ({"quant_algo": "W4A8_MXFP4_FP8"}, "mxfp4", "fp8", True),
        ({"quant_algo": "W8A16"}, "int8_row", None, False),
        ({"quant_algo": "NVFP4"}, "nvfp4", "nvfp4", True),
        (
            {"quant_algo": "W4A16_NVFP4", "group_size": 32},
            Scheme("fp4", 32, "e4m3", True),
            None,
            False,
        ),
        ({"quant_algo": "FP8", "config_groups": {"a": {}}}, "fp8", None, False),
        (
            {
                "quant_algo": "FP8",
                "config_groups": {"a": {}, "b": {"input_activations": {"num_bits": 8}}},
            },
            "fp8",
            "fp8",
            True,
        ),
    ],
)
def test_an_algorithm_names_the_schemes_of_weights_and_inputs(block, weights, inputs, static):
    expected = LayerConfig(PRESETS.get(weights, weights), PRESETS.get(inputs), static)
    assert read_config(block).choose(["fc"], ["Linear"]) == expected
    assert read_config(block).choose(["conv"], ["Conv2d"]) == NO_TARGET


def test_an_unknown_algorithm_is_refused():
    with pytest.raises(ArgumentError, match="quant_algo 'W4A16_AWQ' is not supported"):
        read_config({"quant_algo": "W4A16_AWQ"})


@pytest.mark.parametrize(
    ("entry", "is_skipped"),
    [
        ("model", True), ("q", True), ("layers.1", False), ("layers.12.attn", True),
        ("model.layers.12*", True), ("model.layers.1*", False), ("model.layers.12.attn.q", True),
        ("*.attn", True), ("*.att", False), ("model.layers.1?.attn.q", True), ("*", True),
        ("att", False), ("layers.attn", False),
    ],
)  # fmt: skip
def test_a_skip_is_whole_parts_of_a_name_or_a_glob(entry, is_skipped):
    config = read_config({"quant_algo": "FP8", "exclude_modules": [entry]})
    assert (config.choose(["x", "model.layers.12.attn.q"], ["Linear"]) == IGNORED) == is_skipped


def test_in_mixed_precision_a_layer_takes_the_nearest_entry_above_it():
    layers = {"mlp": {"quant_algo": "NVFP4"}, "mlp.down": {"quant_algo": "FP8"}}
    config = read_config({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    schemes = [
        config.choose(["x", name], ["Linear"]).scheme for name in ("mlp.up", "mlp.down", "q")
    ]
    assert schemes == [PRESETS["nvfp4"], PRESETS["fp8"], None]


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
