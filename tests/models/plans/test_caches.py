import torch
import transformers as tf
from helpers import sqnr
from networks import llama

from dtype_bridge import models

TOKENS = torch.randint(96, (4, 32), generator=torch.Generator().manual_seed(0))


def test_generating_with_a_quantized_cache_equals_running_the_whole_sequence():
    model = llama()
    models.convert(model, "fp8_row", kv_cache="fp8", batches=[TOKENS])
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(TOKENS[:1], do_sample=False, **options)
    whole = model(generated.sequences, use_cache=False).logits[:, -2]
    assert sqnr(whole, generated.logits[-1]) > 50
    assert sqnr(whole, models.restore(model)(generated.sequences).logits[:, -2]) < 50


def test_a_second_conversion_keeps_the_caches_scales():
    model = tf.MptForCausalLM(tf.MptConfig(d_model=64, n_heads=2, n_layers=1, vocab_size=96))
    models.convert(model, "fp8_row", kv_cache="fp8", batches=[TOKENS])
    models.convert(model, "int8_row", skip="attn")
    assert sum(key.endswith("k_scale") for key in model.state_dict()) == 1
    assert model(TOKENS, use_cache=False).logits.isfinite().all()
