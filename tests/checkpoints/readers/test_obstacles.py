"""Which quantized tensors a folder cannot hold, and so gets unquantized."""

import pytest
import torch
import transformers as tf
from checkpoint_cases import SIZES
from networks import llama

from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("tied", "scheme", "cause"), [(True, "int8_row", "tied"), (False, "nvfp4", "integers")]
)
def test_an_embedding_that_no_loader_takes_stays_exact(tmp_path, tied, scheme, cause):
    model = llama(tied)
    model.save_pretrained(tmp_path / "source")
    with pytest.warns(UserWarning, match=f"embed_tokens: written unquantized.*{cause}"):
        checkpoints.convert(tmp_path / "source", tmp_path / "out", scheme, embeddings=True)
    written = checkpoints.open(tmp_path / "out")["model.embed_tokens.weight"]
    assert torch.equal(written, model.model.embed_tokens.weight)


def test_the_experts_of_a_layer_are_all_written_quantized_or_none(tmp_path):
    sizes = SIZES | {"hidden_size": 128, "moe_intermediate_size": 64, "num_key_value_heads": 2}
    config = tf.Qwen3MoeConfig(**sizes, num_experts=2, num_experts_per_tok=1, vocab_size=96)
    with pytest.warns(UserWarning, match="whole groups of 128"):
        checkpoints.save(models.convert(tf.Qwen3MoeForCausalLM(config), "int4_group"), tmp_path)
    assert not any("experts" in name for name in checkpoints.open(tmp_path)._quantized)
