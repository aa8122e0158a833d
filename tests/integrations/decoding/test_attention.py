import copy
import pickle

import dry_run
import pytest
import torch
from decoders import FAMILIES, MASK, RoundingCache, assert_same, generated, tiny
from helpers import sqnr

import dtype_bridge as db
from dtype_bridge.integrations.decoding.cache import KVCache

pytestmark = [
    pytest.mark.usefixtures("no_gradients"),
    pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning", "ignore::FutureWarning"),
]


@pytest.mark.parametrize("scheme", ["fp8_row", "nvfp4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch(family, scheme):
    model = tiny(family)
    expected = generated(model, RoundingCache(scheme))
    assert_same(generated(model, KVCache(model, 16, scheme)), expected)
    assert sqnr(generated(model, None)[1], expected[1]) < 50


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
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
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
        ("llama", {}, torch.ones(2, 4, 7, 8).tril().bool(), "a mask for each head"),
        ("llama", {}, torch.full((2, 1, 7, 8), -1e9).triu(1) - 1, "has a bias"),
        ("llama", {}, torch.eye(7, 8).bool().expand(2, 1, 7, 8), "hides other keys"),
    ],
)
def test_attention_that_it_would_get_wrong_is_refused(family, options, mask, named):
    model = tiny(family, **options)
    with pytest.raises(db.ArgumentError, match=named):
        model(MASK, mask, past_key_values=KVCache(model, 8))


@pytest.mark.parametrize("option", [{"position_bias": MASK}, {"is_causal": False}])
def test_an_option_that_the_operator_lacks_is_refused(option):
    model = tiny()
    with pytest.raises(db.ArgumentError, match="over a KVCache has no"):
        model.model.layers[0].self_attn(
            torch.ones(1, 1, 64), (torch.ones(1, 1, 32),) * 2, None, KVCache(model, 8), **option
        )
