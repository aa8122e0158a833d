"""Quantizes a diffusers model while it loads, or keeps a quantized folder quantized."""

from typing import Any

from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin

from dtype_bridge._compat import transformers as hf
from dtype_bridge.integrations.quantizer import ConfigFields, Loading, QuantizationMethod

__all__ = ["DTypeBridgeConfig"]


class DTypeBridgeConfig(ConfigFields, QuantizationConfigMixin):
    """For a model's `from_pretrained`, or in a `PipelineQuantizationConfig`.

    It takes a scheme with the options of `models.plan`, or a Plan. With neither, it loads a
    quantized folder and keeps its weights quantized.
    """


class _DiffusersQuantizer(DiffusersQuantizer):
    use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: DTypeBridgeConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._loading = Loading(quantization_config, is_quantized=self.pre_quantized)
        self._device_map: dict[str, Any] | None = None
        self._files: list[str] = []
        self._keys: list[str] = []

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **options: Any) -> None:
        """Notes the device map, of which diffusers tells a quantizer here."""
        if isinstance(device_map, dict):
            self._device_map = device_map

    def maybe_update_loaded_keys(
        self, loaded_keys: list[str], checkpoint_files: list[str]
    ) -> list[str]:
        """Notes the files, and returns a copy of the keys.

        diffusers keeps the returned list. Once there is a model,
        `_process_model_before_weight_loading` removes the keys that we load from it, in place.
        """
        self._files = checkpoint_files
        self._keys = list(loaded_keys)
        return self._keys

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        loaded_by_us = set(self._loading.before_library(model, self._files))
        # In place, because diffusers holds this list.
        self._keys[:] = [key for key in self._keys if key not in loaded_by_us]

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        self._loading.after_library(model, self._device_map)
        return model


# diffusers has no function that registers a quantizer.
auto.AUTO_QUANTIZER_MAPPING[QuantizationMethod.DTYPE_BRIDGE] = _DiffusersQuantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[QuantizationMethod.DTYPE_BRIDGE] = DTypeBridgeConfig
hf.prefer_config(auto.DiffusersAutoQuantizer, DTypeBridgeConfig)
