"""torchao's FP8 and integer tensors, as transformers flattens them into safetensors."""

import pytest
import torch
import transformers as tf
from checkpoint_cases import PROMPT, weight_values
from helpers import sqnr
from networks import llama
from safetensors.torch import save_file
from torch.testing import assert_close
from torchao import quantization as ao
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

from dtype_bridge import checkpoints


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
