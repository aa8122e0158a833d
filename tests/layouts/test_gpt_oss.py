"""gpt-oss: MXFP4 experts as blocks [E, N, K / 32, 16], for a model that holds them as [E, K, N]."""

import pytest
import torch
import transformers
import transformers as tf
from files import fp4, read_layout, written
from networks import held_bytes
from torch.testing import assert_close

from dtype_bridge import checkpoints
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.layouts import gpt_oss
from dtype_bridge.layouts.config import IGNORED, NO_TARGET, LayerConfig
from dtype_bridge.layouts.gpt_oss import quantization_config, read_config
from dtype_bridge.tensors.schemes import PRESETS


def test_blocks_are_read_as_a_transposed_stack_and_written_as_they_were():
    blocks, levels = fp4(3, 5, 2, 16)
    exponents = torch.randint(120, 130, (3, 5, 2), dtype=torch.uint8)
    stored = {"e.down_proj_blocks": blocks, "e.down_proj_scales": exponents}
    q = read_layout(gpt_oss, stored)["e.down_proj"]
    expected = levels * (exponents - 127.0).exp2()[..., None]
    assert torch.equal(q.dequantize(), expected.view(3, 5, 64).mT)
    assert_close(gpt_oss.tensors("e.down_proj", q), stored)


def test_blocks_have_at_least_three_axes():
    exponents = torch.full((5, 2), 127, dtype=torch.uint8)
    assert read_layout(gpt_oss, {"w_blocks": fp4(5, 2, 16)[0], "w_scales": exponents})[
        "w"
    ].shape == (64, 5)
    with pytest.raises(CheckpointError, match=r"cannot have shape \(5, 32\)"):
        read_layout(gpt_oss, {"w_blocks": fp4(5, 32)[0], "w_scales": exponents})


def test_the_config_targets_the_experts_that_it_does_not_list():
    block = quantization_config(("a.experts",))
    assert tf.Mxfp4Config.from_dict(block).modules_to_not_convert == ["a.experts"]
    choices = [
        read_config(block).choose([name], ["Linear"]) for name in ("a.experts", "b.experts", "fc")
    ]
    assert choices == [IGNORED, LayerConfig(PRESETS["mxfp4"]), NO_TARGET]


def test_gpt_oss_loads_as_transformers_dequantizes_it(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "head_dim": 16, "vocab_size": 50}
    config = transformers.GptOssConfig(
        num_hidden_layers=2,
        num_local_experts=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        **sizes,
    )
    tensors = transformers.GptOssForCausalLM(config).bfloat16().state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, k, n = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = fp4(experts, n, k // 32, 16)[0]
        tensors[f"{name}_scales"] = torch.randint(
            118, 122, (experts, n, k // 32), dtype=torch.uint8
        )
    config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    config.save_pretrained(source := tmp_path / "source")
    written(source, tensors)
    options = {
        "quantization_config": transformers.Mxfp4Config(dequantize=True),
        "dtype": "bfloat16",
    }
    theirs = transformers.GptOssForCausalLM.from_pretrained(source, **options)
    with torch.device("meta"):
        ours = transformers.GptOssForCausalLM(config).eval()
    checkpoints.load(ours.bfloat16(), source)
    assert held_bytes(ours) < 0.8 * held_bytes(theirs)
    tokens = torch.tensor([[1, 2, 3]])
    assert_close(ours(tokens).logits, theirs(tokens).logits, rtol=0.02, atol=0.01)
    checkpoints.convert(source, tmp_path / "unquantized", "bf16")
    assert_close(
        dict(checkpoints.open(tmp_path / "unquantized")), theirs.state_dict(), rtol=0, atol=0
    )
    with pytest.raises(checkpoints.CheckpointError, match="no Linear weight left.* only matrices"):
        checkpoints.convert(source, tmp_path / "other", "nvfp4")
