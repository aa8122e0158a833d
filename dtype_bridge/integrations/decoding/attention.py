"""The attention function through which a model writes and reads a KVCache."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from dtype_bridge._compat import transformers as hf
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.functional import attention
from dtype_bridge.integrations.decoding.layer import KVCacheLayer, NewKeys, require
from dtype_bridge.tensors.caches.writing import write_cache

_CHOICE = "dtype_bridge"
_HIDDEN = -1e4  # A float mask hides a key with this or less.


class RoutedConfig(hf.ChoosingConfig):
    """An attention layer's config, once the model has had a KVCache. Pickles name this class."""

    def __init__(self, config: Any, eager_attention: Any) -> None:
        super().__init__(config, _CHOICE)
        self.eager_attention = eager_attention


def route(layer: nn.Module) -> None:
    """Sends the layer's attention here. With any other cache, it goes on to where it went."""
    if not isinstance(layer.config, RoutedConfig):
        vars(layer)["config"] = RoutedConfig(layer.config, hf.eager_attention_of(type(layer)))


def _new_tokens(mask: Any, layer: KVCacheLayer, count: int) -> Tensor | None:
    """Returns [batch, count], true for a token and false for padding. None stands for all true."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or (mask.dim() == 4 and mask.shape[1] > 1):
        raise ArgumentError(
            "KVCache reads padding from a tensor that all heads share, and this mask is none. "
            'Load the model with attn_implementation="sdpa" or "eager".'
        )
    columns = layer.seen + torch.arange(count, device=mask.device)
    if mask.dim() == 2:  # Flash attention's.
        return mask.index_select(1, columns).bool()
    block = mask[:, 0].index_select(2, columns)
    is_seen = block if block.dtype == torch.bool else block > _HIDDEN
    is_token = is_seen.diagonal(dim1=1, dim2=2)
    if count > 1:
        sees_ahead = is_seen.triu(1) & is_token[:, :, None]
        has_bias = block.dtype != torch.bool and is_seen & (block != 0)
        require(
            ~(sees_ahead | has_bias).any(),
            "KVCache takes a causal mask with padding. This one has a bias, or lets tokens see "
            "later ones, as those of an image may.",
        )
    return is_token.expand(len(layer.lengths), count)


def _in_order(x: Tensor, order: Tensor) -> Tensor:
    """Reorders the tokens of [batch, heads, tokens, size]."""
    return x.gather(2, order[:, None, :, None].expand(x.shape))


def _check_options(options: dict[str, Any]) -> None:
    refused = {
        "dropout": bool(options.get("dropout")),
        "position bias": options.get("position_bias") is not None,
        "bidirectional form": options.get("is_causal") is False,
    }
    for name, is_asked in refused.items():
        if is_asked:
            raise ArgumentError(f"Attention over a KVCache has no {name}.")


def _attend_to_cache(
    layer: KVCacheLayer, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
) -> Tensor:
    _check_options(options)
    count = k.shape[2]
    require(
        layer.seen <= layer.capacity - count,
        f"The KVCache is full. Its max_length, {layer.capacity}, counts the prompt, its padding "
        "and the new tokens.",
    )
    is_token = _new_tokens(mask, layer, count)
    query_order = None
    if is_token is not None and count > 1:
        # Keys close up towards the start, and queries towards the end, where the mask aligns them.
        key_order = (~is_token).byte().argsort(dim=1, stable=True)
        query_order = is_token.byte().argsort(dim=1, stable=True)
        q, k, v = _in_order(q, query_order), _in_order(k, key_order), _in_order(v, key_order)
    write_cache(layer.keys, k, layer.lengths)
    write_cache(layer.values, v, layer.lengths)
    layer.lengths.add_(count if is_token is None else is_token.sum(1))
    layer.seen.add_(count)
    y = attention(
        q,
        layer.keys,
        layer.values,
        "bottom_right",
        options.get("scaling"),
        lengths=layer.lengths,
        window=layer.window,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    return y if query_order is None else _in_order(y, query_order.argsort(dim=1))


def _attend(
    module: Any, query: Tensor, key: Any, value: Tensor, *args: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if not isinstance(key, NewKeys):
        choice = hf.attention_choice(module.config.own_config)
        usual = ALL_ATTENTION_FUNCTIONS.get_interface(choice, module.config.eager_attention)
        return usual(module, query, key, value, *args, **options)
    mask = args[0] if args else options.get("attention_mask")
    y = _attend_to_cache(key.layer, query, key.keys, value, mask, options)
    return y.transpose(1, 2).contiguous(), None


AttentionInterface.register(_CHOICE, _attend)
