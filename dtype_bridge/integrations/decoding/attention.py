"""The attention function through which a model writes and reads a KVCache.

In shapes, `new` is the number of tokens in this call, and `all` that of the mask's columns, which
are the positions of the keys. transformers counts padding among those, but the cache stores none.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from dtype_bridge._compat import transformers as hf
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.functional import attention
from dtype_bridge.integrations.decoding.layer import (
    NEW_KEYS,
    OTHER_USE,
    KVCacheLayer,
    NewKeys,
    require,
)
from dtype_bridge.tensors.caches.writing import write_cache

_ATTENTION_NAME = "dtype_bridge"
_HIDDEN = -1e4  # A float mask hides a key with this or less.


class RoutedConfig(hf.ChoosingConfig):
    """An attention layer's config, once the model has had a KVCache. Pickles name this class."""

    def __init__(self, config: Any, eager_attention: Any) -> None:
        super().__init__(config)
        self.eager_attention = eager_attention

    def other_choice(self) -> str | None:
        """Returns our attention's name just after a KVCache's update, and None at other times.

        The update sets `NEW_KEYS.is_pending` for this thread, and our attention clears it.
        """
        return _ATTENTION_NAME if getattr(NEW_KEYS, "is_pending", False) else None


def route(layer: nn.Module) -> None:
    """Wraps an attention module's config, so that it calls `_attend` after a KVCache's update.

    With any other cache, the module goes on calling its usual attention function.
    """
    if not isinstance(layer.config, RoutedConfig):
        vars(layer)["config"] = RoutedConfig(layer.config, hf.eager_attention_of(type(layer)))


def _is_seen(mask: Tensor) -> Tensor:
    """Returns where a boolean or additive mask lets a query see a key."""
    return mask if mask.dtype == torch.bool else mask > _HIDDEN


def _token_mask(mask: Any, layer: KVCacheLayer, columns: Tensor) -> Tensor:
    """Returns [batch, new], true for a token and false for padding.

    `mask` is the model's attention mask, or None if nothing is padded. `columns` [new] are the new
    positions among all that the cache has seen. Raises for a mask that is no tensor, or that
    differs by head.
    """
    shape = len(layer.lengths), len(columns)
    if mask is None:
        return layer.is_token.new_ones(shape)
    if not isinstance(mask, Tensor) or (mask.dim() == 4 and mask.shape[1] > 1):
        raise ArgumentError(
            "KVCache reads padding from a tensor that all heads share. It takes neither flex "
            "attention nor a mask for each head."
        )
    if mask.dim() == 2:  # Flash attention's mask is [batch, all], with 0 for padding.
        return mask.index_select(1, columns).bool()
    # This mask is [batch, 1, new, all]. A token sees itself and padding does not, so each row
    # i is read at its own position, columns[i].
    own_column = columns[:, None].expand(len(mask), -1, 1)
    return _is_seen(mask[:, 0].gather(2, own_column)[..., 0]).expand(shape)


def _check_mask(mask: Tensor, layer: KVCacheLayer, columns: Tensor, is_new_token: Tensor) -> None:
    """Raises unless the mask is causal, with only padding and the layer's window hidden.

    Our attention takes no mask tensor, so it cannot apply any other. The mask is [batch, 1, new,
    all], and `columns` are the positions of the new tokens. `is_new_token` [batch, new] is false
    for padding, whose rows are not checked.
    """
    all_columns = torch.arange(mask.shape[3], device=mask.device)
    # [new, all]: the keys at or before each new token.
    is_in_reach = all_columns <= columns[:, None]
    if layer.window is not None:
        is_in_reach &= all_columns > columns[:, None] - layer.window
    # [batch, new, all]: those of them that are not padding.
    expected = is_in_reach & layer.is_token[:, None, : len(all_columns)]
    is_wrong = _is_seen(mask[:, 0]) != expected
    if mask.dtype != torch.bool:  # Any number but 0 at a key that is seen is a bias.
        is_wrong |= expected & (mask[:, 0] != 0)
    is_row_wrong = is_wrong.any(2) & is_new_token  # [batch, new].
    require(
        ~is_row_wrong.any(),
        "KVCache takes a causal mask with padding, and the config's sliding window. This one has a "
        "bias, hides other keys, or lets tokens see later ones, as those of an image may.",
    )


def _in_order(x: Tensor, order: Tensor) -> Tensor:
    """Reorders the tokens of [batch, heads, tokens, size] by the indices in [batch, tokens]."""
    return x.gather(2, order[:, None, :, None].expand(x.shape))


def _check_options(options: dict[str, Any]) -> None:
    """Refuses the options of attention that a KVCache cannot serve."""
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
    """Appends the new keys and values without their padding, and attends to all that are held.

    Takes and returns [batch, heads, new tokens, size]. `mask` and `options` are what transformers
    passes to an attention function. The mask serves only to find the padding. Raises if the cache
    is full, or for a mask or an option that it cannot serve.
    """
    _check_options(options)
    new_count = k.shape[2]
    require(
        layer.seen <= layer.capacity - new_count,
        f"The KVCache is full. Its max_length, {layer.capacity}, counts the prompt, its padding "
        "and the new tokens.",
    )
    # The positions of the new tokens among the mask's columns, where padding counts too.
    columns = layer.seen + torch.arange(new_count, device=k.device)
    is_new_token = _token_mask(mask, layer, columns)
    layer.is_token.index_copy_(1, columns, is_new_token)
    # A 2-D mask can only mark padding. A 4-D one could ask for more than our attention can do.
    if layer.checks_mask and mask is not None and mask.dim() == 4:
        _check_mask(mask, layer, columns, is_new_token)
    query_order = None  # None means that the tokens are not reordered.
    if mask is not None and new_count > 1:
        # With _ for padding, [a _ b] becomes [a b _] for keys and values, as the cache has no gaps.
        # Queries become [_ a b], as a bottom-right mask aligns the last query with the last key.
        # A stable sort of booleans moves the false ones to the front, and keeps their order.
        key_order = (~is_new_token).byte().argsort(dim=1, stable=True)
        query_order = is_new_token.byte().argsort(dim=1, stable=True)
        q = _in_order(q, query_order)
        k = _in_order(k, key_order)
        v = _in_order(v, key_order)
    # Each sequence is written from its length on. `lengths` then grows by the real tokens alone, so
    # a later call overwrites the padding. `seen` counts the padding too.
    write_cache(layer.keys, k, layer.lengths)
    write_cache(layer.values, v, layer.lengths)
    layer.lengths.add_(is_new_token.sum(1))
    layer.seen.add_(new_count)
    y = attention(
        q,
        layer.keys,
        layer.values,
        "bottom_right",  # Causal, with the last query at the last key.
        options.get("scaling"),
        lengths=layer.lengths,
        window=layer.window,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),  # transformers' name for attention sinks.
    )
    if query_order is None:
        return y
    original_order = query_order.argsort(dim=1)
    return _in_order(y, original_order)


def _attend(
    module: Any, query: Tensor, key: Any, value: Tensor, *args: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Returns the attention as [batch, tokens, heads, size], and None for its weights.

    transformers calls this, and `key` is what the cache's update returned. Keys that are not from a
    KVCache go to the model's usual function.
    """
    # The cache's update set this flag, so that the module would call this function once.
    NEW_KEYS.is_pending = False
    # Plain keys get here only if an earlier call raised after its update, and left the flag set.
    if not isinstance(key, NewKeys):
        usual_name = hf.attention_choice(module.config.own_config)
        usual = ALL_ATTENTION_FUNCTIONS.get_interface(usual_name, module.config.eager_attention)
        return usual(module, query, key, value, *args, **options)
    if value is not key.values:  # The model has computed with them since the update.
        raise ArgumentError(OTHER_USE)
    mask = args[0] if args else options.get("attention_mask")
    y = _attend_to_cache(key.layer, query, key.keys, value, mask, options)
    return y.transpose(1, 2).contiguous(), None


AttentionInterface.register(_ATTENTION_NAME, _attend)
