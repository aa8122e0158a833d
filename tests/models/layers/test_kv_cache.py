"""Keys and values are rounded to FP8 on their way into a cache."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge.models.layers import kv_cache
from dtype_bridge.models.plans.entries import CachePlan


class Attention(nn.Module):
    def forward(self, keys, values, mask=None, past_key_values=None, last=None, **others):
        cache = others.get("layer_past", past_key_values)
        return cache.update(keys, values, 7), last


class ListCache(list):
    def update(self, keys, values, layer):
        self.append(layer)
        return keys, values

    def get_seq_length(self, layer):
        return 10 * layer


KEYS, VALUES = torch.randn(2, 2, 3, 5, 7, generator=torch.Generator().manual_seed(0))
SCALES = {"k_scale": torch.tensor([0.3]), "v_scale": torch.tensor([0.7, 1.1, 1.9])}


@pytest.fixture
def attention():
    module = Attention()
    kv_cache.attach(module, SCALES, torch.device("cpu"))
    return module


def in_fp8(x, scale):
    scale = scale[:, None, None]
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


ROUNDED = in_fp8(KEYS, SCALES["k_scale"]), in_fp8(VALUES, SCALES["v_scale"])


@pytest.mark.parametrize("how", ["by place", "past_key_values", "layer_past"])
def test_the_cache_gets_rounded_keys_and_values_however_it_is_passed(attention, how):
    cache = ListCache()
    if how == "by place":
        stored, last = attention(KEYS, VALUES, None, cache, "last")
    else:
        stored, last = attention(KEYS, VALUES, None, last="last", **{how: cache})
    assert_close(stored, ROUNDED, rtol=0, atol=0)
    assert (cache, last) == ([7], "last")


@pytest.mark.parametrize("for_onnx", [False, True])
def test_they_are_rounded_with_no_cache_too(attention, for_onnx, monkeypatch):
    monkeypatch.setattr(kv_cache.exporter, "is_exporting_to_onnx", lambda: for_onnx)
    assert_close(attention(KEYS, VALUES)[0], ROUNDED, rtol=0, atol=0)
    assert attention(KEYS.half(), VALUES.half())[0][0].dtype == torch.float16


def test_fp8s_whole_range_is_used(attention):
    keys = torch.tensor([448, 2**-9, 500]).view(1, 3, 1, 1) * 0.3
    assert_close(attention(keys, keys)[0][0].flatten() / 0.3, torch.tensor([448, 2**-9, 448]))


def test_a_cache_that_rounds_by_itself_gets_them_as_they_are(attention):
    cache = type("Own", (ListCache, kv_cache.QuantizingCache), {})()
    assert attention(KEYS, VALUES, None, cache)[0][0] is KEYS
    assert attention(KEYS, VALUES, past_key_values=cache)[0][0] is KEYS


def test_the_stand_in_answers_for_the_cache_or_for_its_lack():
    def stand_in(cache):
        return kv_cache.intercepted(Attention(), (), {"cache": cache}, None)[1]["cache"]

    assert stand_in(None).get_seq_length(3) == 0 and stand_in(ListCache()).get_seq_length(3) == 30
    assert stand_in(ListCache([4, 4])).count(4) == 2


def test_a_scale_maps_the_largest_magnitude_to_448():
    scales = kv_cache.scales_for("attention", CachePlan(key_amax=896.0, value_amax=0.875))
    assert {name: scale.tolist() for name, scale in scales.items()} == {
        "k_scale": [2],
        "v_scale": [2**-9],
    }
    with pytest.raises(db.ArgumentError, match="KV cache of attention has no scales"):
        kv_cache.scales_for("attention", CachePlan(key_amax=1.0))


def test_scales_move_with_the_model_and_are_never_cast(attention):
    assert_close(kv_cache.scales_of(attention.half()), SCALES, rtol=0, atol=0)
    assert kv_cache.scales_of(attention.to("meta"))["k_scale"].is_meta


def test_detaching_takes_off_the_scales_and_only_our_hook(attention):
    attention.register_forward_pre_hook(users_hook := mock.Mock(return_value=None))
    for _ in range(2):
        kv_cache.detach(attention)
    assert attention(KEYS, VALUES, None, ListCache())[0][0] is KEYS
    assert users_hook.called and kv_cache.scales_of(attention) == {}
