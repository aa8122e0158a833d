"""gpt-oss: MXFP4 experts as blocks [E, N, K / 32, 16], for a model that holds them as [E, K, N]."""

import pytest
import torch
import transformers
from files import fp4, written
from networks import held_bytes
from torch.testing import assert_close

from dtype_bridge import checkpoints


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
