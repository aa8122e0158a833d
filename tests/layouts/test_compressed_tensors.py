"""compressed-tensors: the layout that we write, and that llm-compressor and vLLM use."""

import copy
import json

import pytest
import torch
from checkpoint_cases import UP_PROJ, WINDOWS, by_transformers, command
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from helpers import sqnr
from networks import llama
from torch.testing import assert_close

from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    "name",
    [
        "W4A16",
        "W4A16_ASYM",
        "W8A16",
        "W8A8",
        "W4A8",
        "W4AFP8",
        "FP8_DYNAMIC",
        "NVFP4A16",
        "MXFP4A16",
        "MXFP8A16",
    ],
)
def test_llm_compressors_names_mean_what_they_mean_there(tmp_path, name):
    from compressed_tensors.quantization import preset_name_to_scheme

    llama().save_pretrained(tmp_path / "source")
    assert command("convert", tmp_path / "source", tmp_path / "out", "--to", name) == 0
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    (ours,) = config["config_groups"].values()
    theirs = preset_name_to_scheme(name, ["Linear"]).model_dump()
    fields = "num_bits", "type", "strategy", "group_size", "symmetric", "dynamic"
    for role in "weights", "input_activations":
        described = [
            group.get(role) and [group[role].get(field) for field in fields]
            for group in (ours, theirs)
        ]
        assert described[0] == described[1]


def test_a_rotation_is_written_as_compressed_tensors_applies_it(tmp_path):
    from compressed_tensors.transform import TransformConfig, apply_transform_config

    original = llama(tied=False).requires_grad_(False)
    original.save_pretrained(tmp_path / "source")
    with pytest.warns(UserWarning, match="transformers"):
        checkpoints.convert(tmp_path / "source", tmp_path / "out", "int8_row", rotate=32)
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    assert sqnr(original(WINDOWS[0]).logits, loaded(WINDOWS[0]).logits) > 35

    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    theirs = copy.deepcopy(original)
    apply_transform_config(theirs, TransformConfig.model_validate(config["transform_config"]))
    for name in "self_attn.q_proj", "mlp.down_proj":
        layer, ours = (model.get_submodule(f"model.layers.1.{name}") for model in (theirs, loaded))
        assert sqnr(layer.weight, models.quantized_weight(ours).dequantize()) > 35
    torch.testing.assert_close(theirs(WINDOWS[0]).logits, original(WINDOWS[0]).logits)


def by_compressed_tensors(model, preset, folder):
    config = ct.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for layer in [m for m in model.modules() if hasattr(m, "quantization_scheme")]:
        w, arguments = layer.weight.data, layer.quantization_scheme.weights
        rows, columns = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
        blocks = w.view(rows, len(w) // rows, columns, -1)
        low, high, second = blocks.amin((1, 3)), blocks.amax((1, 3)), None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = second = generate_gparam(w.min(), w.max())
        scale, zero_point = calculate_qparams(low, high, arguments, second)
        layer.weight_scale.data.copy_(scale.view(layer.weight_scale.shape))
        if not arguments.symmetric:
            layer.weight_zero_point.data.copy_(zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.parametrize(
    "preset",
    [
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "W8A8",
        "W8A16",
        "W4A16",
        "W4A16_ASYM",
        "MXFP8A16",
        "MXFP4A16",
        "NVFP4A16",
    ],
)
def test_we_read_what_compressed_tensors_writes(tmp_path, preset):
    model = llama().bfloat16()
    original = model.get_submodule(UP_PROJ).weight.detach().clone()
    by_compressed_tensors(model, preset, tmp_path)
    ours = checkpoints.open(tmp_path)[f"{UP_PROJ}.weight"].dequantize()
    assert sqnr(original, ours) > 15
    assert_close(
        ours,
        by_transformers(tmp_path).get_submodule(UP_PROJ).weight,
        rtol=2**-7 * ("NV" in preset),
        atol=0,
    )
