"""Which layers each group of a compressed-tensors config targets, and which it ignores."""

import pytest
import transformers
import transformers as tf
from checkpoint_cases import PROMPT, SAMPLES
from helpers import sqnr
from networks import llama

from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_transformers_loads_a_quantized_embedding(tmp_path):
    llama(tied=False).save_pretrained(tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "int8_row", embeddings=True)
    theirs = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    ours = checkpoints.from_pretrained(tmp_path / "out")
    assert models.quantized_weight(ours.model.embed_tokens).scheme.name == "int8_row"
    assert sqnr(ours(SAMPLES).logits, theirs(SAMPLES).logits) > 100


def test_transformers_loads_a_mix_of_schemes(tmp_path):
    model = llama().bfloat16()
    models.convert(model, "nvfp4", overrides={"o_proj": "fp8_row", "mlp": "int4_group"})
    checkpoints.save(model, tmp_path)
    # Not with dequantize=True, under which transformers takes every layer for the first group's.
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert sqnr(model(PROMPT).logits, theirs(PROMPT).logits) > 35
