"""torchao's FP8 and integer tensors, as transformers flattens them into safetensors."""

import json

import pytest
import torch
import transformers as tf
from checkpoint_cases import PROMPT, weight_values
from files import fp8, read_layout
from helpers import sqnr
from networks import llama
from safetensors.torch import save_file
from torch.testing import assert_close
from torchao import quantization as ao
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

from dtype_bridge import checkpoints
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.layouts import torchao
from dtype_bridge.layouts.torchao import read_config


def torchaos_header(**changes):
    entry = {"_type": "Int8Tensor", "_tensor_data_names": ["qdata", "scale"], "_data": {}}
    return {"fc.weight": json.dumps(entry | changes)}


@pytest.mark.parametrize(
    ("block_size", "grid", "block"),
    [
        ([1, 7], (6, 3), (7,)), ([1, 19], (6, 2), (19,)), ([1, 20], (6, 1), (-1,)),
        ([1, 32], (6, 1), (-1,)), ([2, 10], (3, 2), (2, 16)), ([6, 20], (1, 1), ()),
        (None, (6, 1), (-1,)), ([1, 1, 7], (6, 1), (-1,)),
    ],
)  # fmt: skip
def test_the_header_gives_the_size_of_a_group(block_size, grid, block):
    tensors = {
        "fc._weight_qdata": torch.ones(6, 20, dtype=torch.int8),
        "fc._weight_scale": torch.ones(grid),
    }
    metadata = torchaos_header(_data={"block_size": block_size})
    assert read_layout(torchao, tensors, metadata=metadata)["fc.weight"].scheme.block == block


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "does not say which torchao class fc.weight is"),
        ({"fc.weight": "{"}, "does not say"),
        ({"fc.weight": "[]"}, "does not say"),
        (torchaos_header(_data=3), "does not say"),
        (torchaos_header(_type="Int4Tensor"), "torchao's Int4Tensor of qdata, scale, which is not"),
        (torchaos_header(_tensor_data_names=["qdata", "act_scale"]), "of act_scale, qdata, which"),
    ],
)
def test_other_classes_and_damaged_headers_are_refused(metadata, message):
    with pytest.raises(CheckpointError, match=message):
        read_layout(torchao, {"fc._weight_qdata": fp8(2, 2)}, metadata=metadata)


def test_codes_with_no_scale_are_no_weight():
    assert read_layout(torchao, {"fc._weight_qdata": fp8(2, 2)}, metadata=torchaos_header()) == {}


@pytest.mark.parametrize(("name", "notes"), [("Int8WeightOnly", 0), ("Int8DynamicActivation", 1)])
def test_a_scheme_for_inputs_is_noted_as_not_applied(name, notes):
    config = read_config({"quant_type": {"default": {"_type": name}}})
    assert len(config.notes) == notes and config.choose(["fc"], ["Linear"]).scheme is None


@pytest.mark.slow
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
    assert_close(weight_values(tmp_path / "out", name), theirs.get_parameter(name).dequantize())
    assert (
        sqnr(theirs(PROMPT).logits, checkpoints.from_pretrained(tmp_path / "out")(PROMPT).logits)
        > 80
    )


def test_torchaos_groups_of_any_size(tmp_path):
    weight = ao.IntxUnpackedToInt8Tensor.from_hp(torch.randn(8, 576), (1, 192), torch.int4)
    tensors, metadata = flatten_tensor_state_dict({"fc.weight": weight})
    save_file(tensors, tmp_path / "model.safetensors", metadata)
    assert_close(weight_values(tmp_path), weight.dequantize())
