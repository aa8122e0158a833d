"""Stops `save_pretrained` from writing a folder whose quantized weights no loader finds."""

import weakref
from typing import Any

from torch import nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.layers.storage import StoredWeight

_METHOD = "save_pretrained"


def _holds_quantized_weights(model: nn.Module) -> bool:
    return any(isinstance(module, StoredWeight) for module in model.modules())


def _saves_only_adapters(model: nn.Module) -> bool:
    """peft's models do, and so do transformers' once they have adapters of their own."""
    is_transformers = hasattr(type(model), "base_model_prefix")
    return hasattr(type(model), "get_base_model") or (
        is_transformers and hf.has_own_adapters(model)
    )


class SaveGuard:
    """Stands in for one model's method. It holds the model weakly, so that `del` frees it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return SaveGuard, (self._model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model()
        if model is None or (_holds_quantized_weights(model) and not _saves_only_adapters(model)):
            raise ArgumentError(
                "save_pretrained cannot write quantized weights: they would load as random ones. "
                "Use dtype_bridge.checkpoints.save(model, folder)."
            )
        return getattr(type(model), _METHOD)(model, *args, **kwargs)


def guard_saving(model: nn.Module) -> None:
    """Guards the Hugging Face models in this one that hold quantized weights, and no others."""
    for module in model.modules():
        if not hasattr(type(module), _METHOD):
            continue
        if _holds_quantized_weights(module):
            vars(module).setdefault(_METHOD, SaveGuard(module))
        elif isinstance(vars(module).get(_METHOD), SaveGuard):
            del vars(module)[_METHOD]
