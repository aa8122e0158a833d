"""A KV cache's scheme and scales, from ModelOpt's spelling to that of compressed-tensors."""

import re
from collections.abc import Mapping
from typing import Any

from dtype_bridge.checkpoints.files.shards import CheckpointError

_FP8 = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}


def scheme_of(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the `kv_cache_scheme` to write for a source's quantization config."""
    scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    if not scheme or config.get("quant_method") == "compressed-tensors":
        return scheme
    if isinstance(scheme, Mapping) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8):
        return _FP8
    if str(scheme).lower() == "fp8":
        return _FP8
    raise CheckpointError(f"The KV cache scheme {scheme!r} cannot be written. Only FP8 can.")


def usual_name(name: str) -> str:
    """ModelOpt puts a cache's scale under its projection, and the others under the attention."""
    return re.sub(r"\.([kv])_proj\.\1_scale$", r".\1_scale", name)
