import pytest
import torch
import transformers as tf
from helpers import sqnr
from networks import llama
from small_runs import linears, small_llama

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.plans.caches import planned
from dtype_bridge.models.plans.entries import CachePlan
from dtype_bridge.models.plans.inventory import Survey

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


def test_each_attention_gets_one_cache_under_its_first_name():
    model = small_llama()
    model.alias = model.model.layers[1].self_attn
    expected = {f"model.layers.{n}.self_attn": CachePlan() for n in range(2)}
    assert planned(Survey(model), "e4m3") == expected and planned(Survey(model), None) == {}


@pytest.mark.parametrize(
    ("scheme", "message"),
    [("fp8_row", "servers read, not 'fp8_row'"), ("fp8", "no such attention")],
)
def test_another_scheme_or_a_model_with_no_cache_is_refused(scheme, message):
    with pytest.raises(db.ArgumentError, match=message):
        planned(Survey(linears("k_proj")), scheme)
