import pytest
import torch
from decoders import MASK, RoundingCache, assert_same, generated, tiny

import dtype_bridge as db
from dtype_bridge.integrations.decoding.cache import KVCache
from dtype_bridge.integrations.decoding.layer import KVCacheLayer, NewKeys
from dtype_bridge.tensors.schemes import PRESETS

pytestmark = [
    pytest.mark.usefixtures("no_gradients"),
    pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning", "ignore::FutureWarning"),
]


def test_beam_search():
    model = tiny(attention="sdpa")
    expected = generated(model, RoundingCache("mxfp8"), num_beams=3)
    assert_same(generated(model, KVCache(model, 12, "mxfp8"), num_beams=3), expected)


def test_cropping_padding_removes_no_key():
    cache = KVCache(model := tiny(), 8)
    with torch.inference_mode():
        model(MASK, MASK.flip(1), past_key_values=cache)
    cache.crop(-2)
    assert cache.layers[0].lengths.tolist() == [5, 4]


def allocated(scheme, scales=None):
    layer = KVCacheLayer(
        6, PRESETS[scheme], None, scales and tuple(map(torch.tensor, scales)), True
    )
    assert (layer.get_seq_length(), layer.get_max_length(), layer.get_mask_sizes(1)) == (
        0,
        6,
        (6, 0),
    )
    layer.lazy_initialization(torch.ones(3, 2, 1, 32), torch.ones(3, 2, 1, 16))
    return layer


@pytest.mark.parametrize(
    ("scheme", "scales", "name", "of_keys"),
    [
        ("fp8", (2.0, 5.0), "scale", 2),
        ("fp8", ([2.0, 3.0], 5.0), "scale", [[2, 3]] * 3),
        ("nvfp4", ([2.0, 3.0], 5.0), "global_scale", 3),
    ],
)
def test_the_memory_is_allocated_under_the_calibrated_scales(scheme, scales, name, of_keys):
    layer = allocated(scheme, scales)
    assert (layer.keys.shape, layer.values.shape) == ((3, 2, 6, 32), (3, 2, 6, 16))
    assert (getattr(layer.keys, name).tolist(), getattr(layer.values, name)) == (of_keys, 5)


def test_sequences_are_repeated_chosen_and_forgotten():
    layer = allocated("fp8_row")
    layer.lengths.copy_(torch.tensor([1, 2, 3]))
    layer.seen.fill_(3)
    layer.batch_repeat_interleave(2)
    layer.batch_select_indices([5, 1, 2])
    assert (layer.lengths.tolist(), layer.batch_size, layer.keys.shape[0]) == ([3, 1, 2], 3, 3)
    layer.reset()
    assert not layer.lengths.any() and layer.get_seq_length() == 0


def test_cropping_counts_from_the_end_and_stops_at_nothing():
    layer = allocated("fp8_row")
    layer.crop(0)
    layer.crop(-4)
    assert layer.get_seq_length() == 0
    with pytest.raises(db.ArgumentError, match="1 removes none"):
        layer.crop(1)


@pytest.mark.parametrize("use", [lambda keys: keys.shape, lambda keys: keys[0]])
def test_a_model_cannot_compute_with_the_keys(use):
    keys = NewKeys(None, None, None)
    assert not hasattr(keys, "_private")
    with pytest.raises(db.ArgumentError, match="cannot serve it"):
        use(keys)
