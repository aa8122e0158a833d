"""Rounds an attention layer's keys and values to FP8 on their way into transformers' cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import (
    ModuleWithStorageHooks,
    children_of,
    own_tensors,
    remove_forward_hooks,
)
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.layouts.stored import CACHE_SCALES
from dtype_bridge.models.layers.activations import fixed_scales
from dtype_bridge.models.layers.moving import Transform, moved_only
from dtype_bridge.models.layers.storage import KV_CACHE
from dtype_bridge.models.onnx import exporter
from dtype_bridge.models.plans.entries import CachePlan
from dtype_bridge.plumbing.module_names import shown
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.tensors.storage import format_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Intercept = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class CacheScales(ModuleWithStorageHooks):
    """The child of an attention that holds its scales, which a cast of the model leaves alone."""

    def __init__(self, scales: dict[str, Tensor]) -> None:
        super().__init__()
        for name, scale in scales.items():
            self.register_buffer(name, scale)

    def forward(self) -> dict[str, Tensor]:
        """Returns the scales. An offloading hook brings them when this is called."""
        return own_tensors(self)

    def _dtype_bridge_transform(self, function: Transform, recurse: bool) -> None:
        """Applies `to`, `half` or their kin, which move the scales but do not cast them."""
        super()._dtype_bridge_transform(lambda scale: moved_only(scale, function), recurse)


class QuantizingCache:
    """The base of a cache that rounds keys and values itself, so that no layer does it first."""


class _InterceptedCache:
    """Wraps a transformers cache, and passes keys and values through `intercept` on their way in.

    `cache` is None for a call that has none. The attention then still calls `update` on this
    object, so that its keys and values are intercepted too.
    """

    def __init__(self, cache: Any, intercept: Intercept) -> None:
        self.cache = cache
        self.intercept = intercept

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        keys, values = self.intercept(keys, values)
        if self.cache is None:
            return keys, values
        return self.cache.update(keys, values, *args, **kwargs)

    def get_seq_length(self, *args: Any, **kwargs: Any) -> Any:
        return 0 if self.cache is None else self.cache.get_seq_length(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)


def intercepted(
    attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], intercept: Intercept
) -> Arguments:
    """Returns the `args` and `kwargs` of an attention's forward, with its KV cache wrapped.

    The wrapper calls `intercept(keys, values)`, and caches what that returns.
    """
    keyword, position = hf.cache_argument(type(attention))
    if position < len(args):  # The cache was given by position.
        cache = _InterceptedCache(args[position], intercept)
        return (*args[:position], cache, *args[position + 1 :]), kwargs
    # The caller may spell the keyword otherwise than the signature does.
    keyword = next((name for name in hf.CACHE_KEYWORDS if name in kwargs), keyword)
    cache = _InterceptedCache(kwargs.get(keyword), intercept)
    return args, kwargs | {keyword: cache}


def _rounded(x: Tensor, scale: Tensor) -> Tensor:
    """Returns the values that `x` [batch, heads, tokens, size] has in FP8.

    `scale` is one number, or one for each head.
    """
    scale = scale.view(-1, 1, 1)
    if exporter.is_exporting_to_onnx():
        fp8_values = exporter.current().nearest(x / scale, format_of("fp8"))
    else:
        fp8_values = quantize(x / scale, "fp8", scale=1.0).dequantize()
    return (fp8_values * scale).to(x.dtype)


def round_keys_and_values(
    attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """The forward pre-hook that wraps an attention's cache, to round keys and values to FP8.

    It returns the new arguments, which are unchanged if the cache rounds by itself. Pickles name
    this function.
    """
    possible_caches = [*args, *[kwargs.get(name) for name in hf.CACHE_KEYWORDS]]
    if any([isinstance(cache, QuantizingCache) for cache in possible_caches]):
        return args, kwargs
    scales = children_of(attention)[KV_CACHE].forward()  # That child is a CacheScales.

    def intercept(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return _rounded(keys, scales["k_scale"]), _rounded(values, scales["v_scale"])

    return intercepted(attention, args, kwargs, intercept)


def scales_for(name: str, cache: CachePlan) -> dict[str, Tensor]:
    """Returns the scales of an attention's keys and values, from what calibration saw.

    Raises if calibration has not seen that attention.
    """
    scales = {}  # By "k_scale" and "v_scale".
    for key, amax in zip(CACHE_SCALES, (cache.key_amax, cache.value_amax), strict=True):
        if amax is None:
            raise ArgumentError(
                f"The KV cache of {shown(name)} has no scales. Calibrate the plan, or give convert "
                "data to calibrate on."
            )
        # The FP8 scale of values up to `amax`, in the shape [1] of one scale for all heads.
        scales[key] = fixed_scales(PRESETS["fp8"], (0.0, amax))["scale"].reshape(1)
    return scales


def scales_of(attention: nn.Module) -> dict[str, Tensor]:
    """Returns an attention's "k_scale" and "v_scale", or {} if its cache is not quantized."""
    stored = children_of(attention).get(KV_CACHE)
    return stored.forward() if isinstance(stored, CacheScales) else {}


def attach(attention: nn.Module, scales: dict[str, Tensor], device: torch.device) -> None:
    """Gives an attention its scales, and the hook that rounds its keys and values."""
    children_of(attention)[KV_CACHE] = CacheScales(scales).to(device)
    attention.register_forward_pre_hook(round_keys_and_values, with_kwargs=True)


def detach(attention: nn.Module) -> None:
    """Undoes `attach`. It does nothing to any other module."""
    if isinstance(children_of(attention).get(KV_CACHE), CacheScales):
        del children_of(attention)[KV_CACHE]
        remove_forward_hooks(attention, lambda hook: hook is round_keys_and_values)
