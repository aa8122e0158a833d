"""Quantizes a transformers model while it loads, and gives it a quantized KV cache."""

import re
from typing import Any

from transformers.quantizers.auto import (
    AutoHfQuantizer,
    register_quantization_config,
    register_quantizer,
)
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from dtype_bridge._compat import transformers as hf
from dtype_bridge.integrations.decoding.cache import KVCache
from dtype_bridge.integrations.quantizer import ConfigFields, Loading, QuantizationMethod
from dtype_bridge.models.plans.disk_names import DiskNames

__all__ = ["DTypeBridgeConfig", "KVCache"]


@register_quantization_config(QuantizationMethod.DTYPE_BRIDGE)
class DTypeBridgeConfig(ConfigFields, QuantizationConfigMixin):
    """For `from_pretrained(..., quantization_config=...)`.

    It takes a scheme with the options of `models.plan`, or a Plan. With neither, it loads a
    quantized folder and keeps its weights quantized.
    """


def _pattern_for(name: str) -> str:
    r"""Returns a regex for the name with any numbers, which covers every layer and expert.

    For example, "layers.3.weight" gives "layers\.\d+\.weight$".
    """
    return re.sub(r"\d+", r"\\d+", re.escape(name)) + "$"


@register_quantizer(QuantizationMethod.DTYPE_BRIDGE)
class _TransformersQuantizer(HfQuantizer):
    def __init__(self, quantization_config: DTypeBridgeConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._loading = Loading(quantization_config, is_quantized=self.pre_quantized)
        self._device_map: dict[str, Any] | None = None

    @property
    def is_trainable(self) -> bool:
        return True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **options: Any) -> None:
        """Notes the device map. transformers also calls this once it has worked one out itself."""
        if isinstance(device_map, dict):
            self._device_map = device_map

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        """Fills the quantized layers, and has transformers ignore their tensors in the files."""
        loaded_by_us = self._loading.before_library(model, options.get("checkpoint_files") or ())
        disk_names = DiskNames(model)
        # transformers may report a tensor by its name in the files or by that in the model.
        spellings = {*loaded_by_us, *[disk_names.in_memory(name).name for name in loaded_by_us]}
        hf.ignore_unexpected_keys(model, set(map(_pattern_for, spellings)))

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        self._loading.after_library(model, self._device_map)
        return model


hf.prefer_config(AutoHfQuantizer, DTypeBridgeConfig)
