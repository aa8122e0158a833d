"""Finds the attention layers whose KV cache can be quantized."""

from torch import nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import children_of
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.plans.entries import CachePlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.tensors.schemes import PRESETS, as_scheme

# Latent attention has none of these. Servers cache its latent vector, and not keys and values.
_KEY_PROJECTIONS = {"k_proj", "qkv_proj", "c_attn", "query_key_value", "Wqkv"}


def has_cache(module: nn.Module) -> bool:
    """Whether it is a self-attention of transformers' that puts its keys and values in a cache."""
    projects_keys = not _KEY_PROJECTIONS.isdisjoint(children_of(module))
    is_attention = projects_keys and type(module).__name__.endswith("Attention")
    is_in_decoder_only = not getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    return is_attention and is_in_decoder_only and hf.cache_argument(type(module))[0] != ""


def planned(survey: Survey, scheme: object) -> dict[str, CachePlan]:
    if scheme is None:
        return {}
    if as_scheme(scheme) != PRESETS["fp8"]:
        raise ArgumentError(f'kv_cache is "fp8", the one scheme that servers read, not {scheme!r}.')
    caches = {
        names[0]: CachePlan() for module, names in survey.aliases.items() if has_cache(module)
    }
    if not caches:
        raise ArgumentError(
            "kv_cache is for transformers' decoder-only models that cache keys and values, and "
            "this model has no such attention. Latent attention is not supported."
        )
    return caches
