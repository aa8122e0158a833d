"""KVCache, against transformers' own attention on the same rounded keys and values."""

import copy
import pickle

import dry_run
import pytest
import torch
import transformers
from helpers import sqnr

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.integrations.decoding.cache import KVCache

pytestmark = pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")
SIZES = {
    "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 1.5},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
}
MASK = torch.tensor([[1] * 7, [0] * 3 + [1] * 4])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def tiny(family="llama", attention="eager", **options):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | options)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


class RoundingCache(transformers.DynamicCache):
    def __init__(self, scheme):
        super().__init__()
        self.scheme, self.options = scheme, {"global_scale": 1.0} if scheme == "nvfp4" else {}

    def update(self, keys, values, *args, **kwargs):
        keys, values = (
            db.quantize(x, self.scheme, **self.options).dequantize() for x in (keys, values)
        )
        return super().update(keys, values, *args, **kwargs)


def generated(model, cache, tokens=5, **options):
    ids = torch.randint(2, 64, MASK.shape, generator=torch.Generator().manual_seed(1)) * MASK
    output = model.generate(
        ids, attention_mask=MASK, past_key_values=cache, max_new_tokens=tokens, do_sample=False,
        return_dict_in_generate=True, output_logits=True, **options,
    )  # fmt: skip
    return output.sequences, torch.stack(output.logits)


def assert_same(found, expected):
    assert torch.equal(found[0], expected[0])
    assert sqnr(expected[1], found[1]) > 60


@pytest.mark.parametrize("scheme", ["fp8_row", "nvfp4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch(family, scheme):
    model = tiny(family)
    expected = generated(model, RoundingCache(scheme))
    assert_same(generated(model, KVCache(model, 16, scheme)), expected)
    assert sqnr(generated(model, None)[1], expected[1]) < 50


def test_beam_search():
    model = tiny(attention="sdpa")
    expected = generated(model, RoundingCache("mxfp8"), num_beams=3)
    assert_same(generated(model, KVCache(model, 12, "mxfp8"), num_beams=3), expected)


def test_a_second_turn_with_padding_between_and_after_its_tokens():
    model, ids = tiny(attention="sdpa"), torch.randint(64, (2, 9))
    mask = torch.tensor([[1, 1, 1, 0, 0, 0, 1, 1, 1], [0, 1, 1, 1, 1, 1, 1, 0, 1]])

    def turns(cache):
        first = model(ids[:, :4], mask[:, :4], past_key_values=cache).logits
        second = model(ids[:, 4:], mask, past_key_values=cache).logits
        cache.crop(-1)
        cache.batch_repeat_interleave(2)
        last = model(ids[:, 8:].repeat(2, 1), mask.repeat_interleave(2, 0), past_key_values=cache)
        return torch.cat([torch.cat([first, second], 1)[mask.bool()], last.logits[:, 0]])

    assert sqnr(turns(RoundingCache("fp8_row")), turns(KVCache(model, 9))) > 60


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.parametrize("family", FAMILIES)
def test_it_takes_two_kernels_on_a_gpu(family, empty_cache):
    model, ids = tiny(family).half(), torch.randint(64, (2, 8))
    mask = torch.cat([MASK, MASK[:, -1:]], 1)

    def logits(cache):
        model(ids[:, :7], MASK, past_key_values=cache)
        return model(ids[:, 7:], mask, past_key_values=cache).logits

    expected = logits(RoundingCache("int8_row"))
    with dry_run.on("h100") as launches:
        assert sqnr(expected, logits(KVCache(model, 16, "int8_row"))) > 30
    last_step = [kernel.name for kernel in launches.triton[-6:]]
    assert last_step == ["write_rows", "write_rows", "attend"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scheme", "backend"),
    [("llama", "nvfp4", "inductor"), ("gemma2", "fp8_row", "aot_eager")],
)
def test_one_compiled_step_serves_every_length(family, scheme, backend):
    model, ids = tiny(family), torch.randint(64, (2, 9))
    step = torch.compile(model, fullgraph=True, backend=backend)
    compiled, eager = KVCache(model, 9, scheme), KVCache(model, 9, scheme)
    for cache in compiled, eager:
        model(ids[:, :4], past_key_values=cache)
    for place, token in enumerate(ids[:, 4:].T.clone()):
        with torch.compiler.set_stance("fail_on_recompile" if place else "default"):
            found = step(token[:, None].clone(), past_key_values=compiled).logits
        assert sqnr(model(token[:, None], past_key_values=eager).logits, found) > 60


@pytest.mark.parametrize("by_head", [False, True])
def test_calibrated_scales_are_used(by_head):
    model = tiny()
    models.convert(model, "int8_row", kv_cache="fp8", batches=[torch.randint(64, (4, 8))])
    for name, scale in model.named_buffers():
        if by_head and name.endswith("k_scale"):
            scale.data = scale * torch.tensor([1.0, 1.7])
    expected, cache = generated(model, None), KVCache(model, 16)
    assert_same(generated(model, cache), expected)
    assert cache.scheme.name == "fp8"


@pytest.mark.parametrize(("scheme", "bits"), [("fp8_row", 9), ("nvfp4", 4.5)])
def test_its_bytes(scheme, bits):
    cache = KVCache(model := tiny(), 1000, scheme)
    generated(model, cache, tokens=1)
    assert cache.nbytes == pytest.approx(2 * 2 * (2 * 2 * 1000 * 32) * bits / 8, rel=1e-3)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_model_is_as_it_was_with_any_other_cache(attention):
    model = tiny(attention=attention)
    _, expected = generated(model, None)
    generated(model, KVCache(model, 16))
    assert model.model.layers[0].self_attn.config._attn_implementation == attention
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(generated(each, None)[1], expected)
    model.set_attn_implementation("eager")
    assert model(MASK, output_attentions=True).attentions[0].shape == (2, 4, 7, 7)


@pytest.mark.parametrize(
    ("family", "options", "scheme", "named"),
    [
        ("deepseek_v3", {"num_key_value_heads": 4}, None, "latent attention"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, None, "'conv'"),
        ("gemma", {"use_bidirectional_attention": True}, None, "bidirectional"),
        ("phi3", {"original_max_position_embeddings": 4}, None, "past 4 tokens"),
        ("llama", {}, "fp8", "calibrate"),
        ("llama", {}, "fp8_block", "span tokens"),
    ],
)
def test_what_it_cannot_hold_is_named(family, options, scheme, named):
    with torch.device("meta"), pytest.raises(db.ArgumentError, match=named):
        KVCache(tiny(family, **options), 8, scheme)


def test_a_call_that_it_cannot_serve_leaves_it_as_it_was():
    cache = KVCache(model := tiny(), 8)
    with pytest.raises(db.ArgumentError, match="see later ones"):
        model(MASK, torch.zeros(2, 1, 7, 8), past_key_values=cache)
    with torch.enable_grad(), pytest.raises(db.ArgumentError, match="no_grad"):
        model(MASK, past_key_values=cache)
    model(MASK, past_key_values=cache)
    with pytest.raises(db.ArgumentError, match="full"):
        model(MASK, past_key_values=cache)
    assert cache.get_seq_length() == 7


@pytest.mark.parametrize(
    ("family", "options", "mask", "named"),
    [
        ("diffllama", {}, None, "differential"),
        ("llama", {"sliding_window": 2}, None, "sliding window"),
        ("llama", {}, torch.eye(7, 8).bool().expand(2, 1, 7, 8), "hides other keys"),
    ],
)
def test_attention_that_it_would_get_wrong_is_refused(family, options, mask, named):
    model = tiny(family, **options)
    with pytest.raises(db.ArgumentError, match=named):
        model(MASK, mask, past_key_values=KVCache(model, 8))


def test_cropping_padding_removes_no_key():
    cache = KVCache(model := tiny(), 8)
    with torch.inference_mode():
        model(MASK, MASK.flip(1), past_key_values=cache)
    cache.crop(-2)
    assert cache.layers[0].lengths.tolist() == [5, 4]
