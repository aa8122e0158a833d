"""Lets diffusers find a quantized weight in a state dict, where it looks to load a LoRA."""

import weakref
from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from dtype_bridge.models.layers.storage import StoredWeight

_METHOD = "state_dict"


class _State(OrderedDict[str, Any]):
    """An ordinary state dict, in which looking up a layer's weight gives the dequantized values."""

    model: "weakref.ref[nn.Module]"

    def __missing__(self, key: str) -> Tensor:
        path, _, name = key.rpartition(".")
        model = self.model()
        stored_keys = (f"{path}{middle}.stored_{name}.scheme" for middle in ("", ".base_layer"))
        if model is None or not any(stored_key in self for stored_key in stored_keys):
            raise KeyError(key)
        return getattr(model.get_submodule(path), name)

    def copy(self) -> Any:
        return OrderedDict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {name: value for name, value in vars(self).items() if name != "model"}
        return OrderedDict, (), attributes, None, iter(self.items())


class WeightLookup:
    """Stands in for one model's method. It holds the model weakly, so that `del` frees it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return WeightLookup, (self._model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        state = type(model).state_dict(model, *args, **kwargs)
        if args or kwargs.keys() & {"destination", "prefix"}:
            return state
        with_lookup = _State(state)
        vars(with_lookup).update(vars(state), model=self._model)
        return with_lookup


def offer_weights(model: nn.Module) -> None:
    """Gives the lookup to the diffusers models in this one that hold quantized weights."""
    for module in model.modules():
        if not hasattr(type(module), "load_lora_adapter"):
            continue
        if any(isinstance(child, StoredWeight) for child in module.modules()):
            vars(module).setdefault(_METHOD, WeightLookup(module))
        elif isinstance(vars(module).get(_METHOD), WeightLookup):
            del vars(module)[_METHOD]
