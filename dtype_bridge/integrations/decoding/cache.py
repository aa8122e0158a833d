"""KVCache, and the models that it refuses."""

from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import Cache

from dtype_bridge._compat import transformers as hf
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.integrations.decoding.attention import route
from dtype_bridge.integrations.decoding.layer import KVCacheLayer
from dtype_bridge.models.layers.kv_cache import QuantizingCache, scales_of
from dtype_bridge.tensors.schemes import PRESETS, Scheme, as_scheme

_FULL, _SLIDING = "full_attention", "sliding_attention"
# A field of a config that is set -> what it means.
_REFUSED = {
    "is_encoder_decoder": "cross-attention",
    "cross_attention_layers": "cross-attention",
    "add_cross_attention": "cross-attention",
    "kv_lora_rank": "latent attention",
    "num_kv_shared_layers": "keys that layers share",
    "attention_chunk_size": "chunked attention",
}


def _refusal(model: nn.Module, what: str) -> ArgumentError:
    return ArgumentError(f"{type(model).__name__} has {what}, which KVCache cannot hold.")


def _windows(model: Any, config: Any) -> list[int | None]:
    """Returns each layer's window, by the rule of transformers' own caches. None is no window.

    `config` is the text decoder's, which may differ from the model's. Raises for a kind of
    attention that a KVCache cannot hold.
    """
    for field, meaning in _REFUSED.items():
        if getattr(config, field, None) or getattr(model.config, field, None):
            raise _refusal(model, meaning)
    window = getattr(config, "sliding_window", None)
    default_kind = _FULL if window is None else _SLIDING
    kinds = getattr(config, "layer_types", None) or [default_kind] * config.num_hidden_layers
    for kind in kinds:
        if kind not in (_FULL, _SLIDING):
            raise _refusal(model, f"layers of the kind {kind!r}")
    return [window if kind == _SLIDING else None for kind in kinds]


def _can_use_our_cache(module: nn.Module) -> bool:
    """Returns whether the module takes a cache, and lets its config choose the attention function.

    Our attention function can be put in only through that choice.
    """
    if not hf.has_attention_interface(type(module)):
        return False
    cache_keyword, _ = hf.cache_argument(type(module))  # It is "" if the forward takes no cache.
    return bool(cache_keyword)


def _attentions(model: Any, count: int) -> list[nn.Module]:
    """Returns the decoder's attention modules, in the order of their places in a cache.

    Raises unless it finds one for each of `count` layers, and all are causal.
    """
    found = [module for module in model.get_decoder().modules() if _can_use_our_cache(module)]
    layer_indexes = [getattr(module, "layer_idx", None) for module in found]
    if layer_indexes != list(range(count)):
        raise _refusal(model, "layers that do not use transformers' attention interface")
    if not all(getattr(module, "is_causal", True) for module in found):
        raise _refusal(model, "bidirectional attention")
    return found


def _calibrated_scales(attention: nn.Module) -> tuple[Tensor, Tensor] | None:
    """Returns the scales of the keys and of the values, or None if it is not calibrated."""
    scales = scales_of(attention)
    return (scales["k_scale"], scales["v_scale"]) if scales else None


def _checked_scheme(given: object, is_calibrated: bool) -> Scheme:
    """Returns the given scheme or the default, and raises for one that a cache cannot use.

    `is_calibrated` says that every layer has FP8 scales for its keys and values. A scheme with no
    blocks has one scale for all tokens, so only calibrated fp8 will do.
    """
    if given is None:
        return PRESETS["fp8" if is_calibrated else "fp8_row"]
    scheme = as_scheme(given)
    if len(scheme.block) > 1:
        raise ArgumentError(f"The blocks of {scheme} would span tokens. Use one such as fp8_row.")
    is_calibrated_fp8 = is_calibrated and scheme == PRESETS["fp8"]
    if not scheme.block and not is_calibrated_fp8:
        raise ArgumentError(
            f"{scheme} needs its scales beforehand. Use fp8_row, or for fp8, calibrate the model "
            'with kv_cache="fp8".'
        )
    return scheme


class KVCache(Cache, QuantizingCache):
    """Holds a transformers model's keys and values quantized, for up to `max_length` tokens.

    The scheme is by default `fp8` if the model has calibrated scales for its cache, and otherwise
    `fp8_row`. The memory is allocated at the first call, for that call's batch.
    """

    def __init__(self, model: Any, max_length: int, scheme: object = None) -> None:
        """Sends the model's attention to our operators. Raises for a model that it cannot serve."""
        if not hasattr(model, "get_decoder"):
            raise ArgumentError(f"KVCache takes a transformers model, not {type(model).__name__}.")
        if type(max_length) is not int or max_length < 1:
            raise ArgumentError(f"max_length is a number of tokens, not {max_length!r}.")
        config = model.config.get_text_config(decoder=True)
        # Phi-3's `generate` throws the cache away once a sequence outgrows its original context.
        if hf.drops_long_caches(model) and max_length > config.original_max_position_embeddings:
            limit = config.original_max_position_embeddings
            raise _refusal(model, f"a cache of its own past {limit} tokens")
        windows = _windows(model, config)  # Each layer's sliding window, or None if it sees all.
        attentions = _attentions(model, len(windows))
        scales = [_calibrated_scales(attention) for attention in attentions]
        self.scheme = _checked_scheme(scheme, is_calibrated=None not in scales)
        # Layers with the same window share a mask, which the first of them checks.
        layers = [
            KVCacheLayer(
                max_length,
                self.scheme,
                window,
                scales[place],
                checks_mask=windows.index(window) == place,
            )
            for place, window in enumerate(windows)
        ]
        super().__init__(layers=list(layers))
        for attention in attentions:
            route(attention)  # After this cache's update, it now calls our attention function.

    @property
    def nbytes(self) -> int:
        """The bytes of the codes and scales that have been allocated."""
        layers = [layer for layer in self.layers if isinstance(layer, KVCacheLayer)]
        allocated = [layer for layer in layers if layer.is_initialized]
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in allocated)
