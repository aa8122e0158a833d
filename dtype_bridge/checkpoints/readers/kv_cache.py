"""A KV cache's scheme and scales, as checkpoints spell them."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts.stored import CACHE_SCALES, dequantized
from dtype_bridge.models.layers.kinds import has_cache
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.plumbing.module_names import joined

_FP8 = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}


def _is_fp8(scheme: object) -> bool:
    """Returns whether a config's KV cache scheme is FP8. It is a dict, or a name such as "FP8"."""
    if isinstance(scheme, Mapping):
        return (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return str(scheme).lower() == "fp8"


def scheme_of(checkpoint: Checkpoint) -> object:
    """Returns the `kv_cache_scheme` to write for a source, in compressed-tensors' spelling.

    Returns None if the source has none. Raises if another publisher's scheme is not FP8.
    """
    config = checkpoint._quantization  # Its parsed quantization_config.
    if config is None or not config.kv_cache:
        return None
    if config.method == "compressed-tensors":
        return config.kv_cache
    if _is_fp8(config.kv_cache):
        return _FP8
    raise CheckpointError(
        f"The KV cache scheme {config.kv_cache!r} cannot be written. Only FP8 can."
    )


def scheme_for(scales: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns the config's `kv_cache_scheme` for these FP8 scales: by tensor, or by head."""
    is_by_head = any(scale.numel() > 1 for scale in scales.values())
    if is_by_head:
        return _FP8 | {"strategy": "attn_head"}
    return _FP8


def usual_name(name: str) -> str:
    """Returns "attn.k_scale" for ModelOpt's "attn.k_proj.k_scale", and so for v.

    Any other name is returned as it is.
    """
    return re.sub(r"\.([kv])_proj\.\1_scale$", r".\1_scale", name)


def _scale_names(spellings: list[str], stored: Mapping[str, str]) -> dict[str, str] | None:
    """Returns the stored names of an attention's two scales, or None unless both are stored.

    `spellings` are the names that the attention may have on disk, and the first with both scales
    wins. `stored` maps "<attention>.k_scale" and "<attention>.v_scale" to the names really stored.
    """
    for spelling in spellings:
        if all(joined(spelling, key) in stored for key in CACHE_SCALES):
            return {key: stored[joined(spelling, key)] for key in CACHE_SCALES}
    return None


def stored_names(
    checkpoint: Checkpoint, survey: Survey, names: DiskNames
) -> dict[str, dict[str, str]]:
    """Returns, for each attention with an FP8 cache, what the checkpoint calls its two scales.

    An entry is, for example, "attn": {"k_scale": "attn.k_proj.k_scale", "v_scale": ...}, with the
    attention's name in the model as its key. An attention that lacks either scale is left out.
    """
    config = checkpoint._quantization
    if config is None or not _is_fp8(config.kv_cache):
        return {}
    # From each scale's usual name, "attn.k_scale", to the name that it is stored under.
    stored = {usual_name(name): name for name in checkpoint if name.endswith(CACHE_SCALES)}
    by_attention = {}
    # Every module of the model, with all its dotted names.
    for module, aliases in survey.aliases.items():
        if not has_cache(module):
            continue
        path = aliases[0]  # A module that the model holds twice goes by its first name.
        # Given a tensor's name, `spellings` returns the names that its module may have on disk.
        spellings = names.spellings(joined(path, "k_scale"))
        if scale_names := _scale_names(spellings, stored):
            by_attention[path] = scale_names
    return by_attention


def read_scale(checkpoint: Checkpoint, name: str) -> Tensor:
    """Returns a cache's stored scale in float32, with at least one axis.

    Raises unless it is positive and finite.
    """
    scale = torch.atleast_1d(dequantized(checkpoint[name]).float())
    if not (scale.numel() and scale.isfinite().all() and scale.min() > 0):
        raise CheckpointError(f"{name} is not a positive and finite scale.")
    return scale
