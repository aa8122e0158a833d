import pytest
import torch
import transformers
from decoders import assert_same, generated, tiny

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.integrations.decoding.cache import KVCache

pytestmark = [
    pytest.mark.usefixtures("no_gradients"),
    pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning", "ignore::FutureWarning"),
]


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


@pytest.mark.parametrize(
    ("family", "windows", "checking"),
    [
        ("llama", [None, None], [True, False]),
        ("mistral", [4, 4], [True, False]),
        ("gemma2", [4, None], [True, True]),
    ],
)
def test_each_layer_has_its_window_and_each_mask_is_checked_once(family, windows, checking):
    cache = KVCache(tiny(family), 1)
    assert [layer.window for layer in cache.layers] == windows
    assert [layer.checks_mask for layer in cache.layers] == checking
    assert (cache.scheme.name, cache.nbytes) == ("fp8_row", 0)


@pytest.mark.parametrize("max_length", [0, 8.0])
def test_the_length_is_a_number_of_tokens(max_length):
    with pytest.raises(db.ArgumentError, match="number of tokens"):
        KVCache(tiny(), max_length)


def test_other_models_are_refused():
    with pytest.raises(db.ArgumentError, match="transformers model, not Linear"):
        KVCache(torch.nn.Linear(1, 1), 8)
    with torch.device("meta"), pytest.raises(db.ArgumentError, match="attention interface"):
        KVCache(transformers.BloomForCausalLM(transformers.BloomConfig(n_layer=1)), 8)
