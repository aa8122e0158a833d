"""Finds the attention layers whose KV cache can be quantized."""

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.layers.kinds import has_cache
from dtype_bridge.models.plans.entries import CachePlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.tensors.schemes import PRESETS, as_scheme


def planned(survey: Survey, scheme: object) -> dict[str, CachePlan]:
    """Returns an uncalibrated entry for each attention layer, or none if `scheme` is None.

    Raises for any scheme but fp8, and for a model that has no such layer.
    """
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
