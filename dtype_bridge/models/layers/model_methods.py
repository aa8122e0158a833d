"""The methods of a whole model that would misjudge its converted layers, and what replaces them."""

import math
import pkgutil
import weakref
from collections import OrderedDict
from typing import Any, ClassVar

from torch import Tensor, nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.offloading.diffusers import unset_tensors
from dtype_bridge._compat.torch import parameters_of, remove_state_dict_hook
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.layers.storage import (
    StoredWeight,
    held,
    prefix_of,
    stored_names,
    stored_weights,
)


def _holds_quantized_weights(model: nn.Module) -> bool:
    weights = (stored for module in model.modules() for stored in stored_weights(module).values())
    return any(stored.entry.is_quantized for stored in weights)


class ModelMethod:
    """A callable that is set on a model instance, where it hides one method of the model's class.

    It holds the model weakly, so that `del` frees the model.
    """

    name: ClassVar[str]  # Of the method that it hides.
    needs: ClassVar[str]  # It is for the models whose class has this attribute.

    def __init__(self, model: nn.Module) -> None:
        self._reference = weakref.ref(model)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self._reference(),)

    @property
    def model(self) -> nn.Module:
        model = self._reference()
        if model is None:
            raise ArgumentError(f"The model is gone. Keep a reference to it to call {self.name}.")
        return model

    def call_original(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the method of the model's class, which this object hides."""
        return getattr(type(self.model), self.name)(self.model, *args, **kwargs)


def _saves_only_adapters(model: nn.Module) -> bool:
    """Whether it is peft's model, or one of transformers' with adapters of its own."""
    is_transformers = hasattr(type(model), "base_model_prefix")
    is_peft = hasattr(type(model), "get_base_model")
    return is_peft or (is_transformers and hf.has_own_adapters(model))


def _is_library_model(model: nn.Module) -> bool:
    """Whether it is transformers' or diffusers' model, and no wrapper that saves one within it."""
    return hf.is_transformers_model(model) or hf.is_diffusers_model(model)


class QuantizedSave(ModelMethod):
    """Has `save_pretrained` write what `checkpoints.save` writes."""

    name = needs = "save_pretrained"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Saves a transformers or diffusers model with quantized weights as a quantized checkpoint.

        Any other model, and one that saves only its adapters, uses its own `save_pretrained`.
        """
        saves_codes = _holds_quantized_weights(self.model) and not _saves_only_adapters(self.model)
        if not (saves_codes and _is_library_model(self.model)):
            return self.call_original(*args, **kwargs)
        # checkpoints builds on models, so it is looked up only now.
        save = pkgutil.resolve_name("dtype_bridge.checkpoints.saving:save_pretrained")
        return save(self.model, *args, **kwargs)


def _count_stored_elements(model: nn.Module) -> int:
    """Returns the number of elements in the Parameters that converting added, each counted once."""
    size_by_id: dict[int, int] = {}
    for layer in model.modules():
        for name in stored_names(layer):
            parameter = parameters_of(layer).get(name)
            if parameter is not None:
                size_by_id[id(parameter)] = parameter.numel()
    return sum(size_by_id.values())


def _count_quantized_values(model: nn.Module, exclude_embeddings: bool) -> int:
    """Returns the number of values in the quantized weights. A tied weight is counted once.

    It counts as 0 with `exclude_embeddings` if the first layer that holds it is an embedding.
    """
    size_by_tie: dict[int, int] = {}  # By the id of the Tie, which tied weights share.
    for layer in model.modules():
        is_excluded = exclude_embeddings and isinstance(layer, nn.Embedding)
        for stored in stored_weights(layer).values():
            if stored.entry.is_quantized:
                size = 0 if is_excluded else math.prod(stored.shape)
                size_by_tie.setdefault(id(stored.tie), size)
    return sum(size_by_tie.values())


class ParameterCount(ModelMethod):
    """Counts a quantized weight by its values, and not by the bytes of its codes and scales."""

    name = needs = "num_parameters"

    def __call__(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """Returns the number of parameters that the unconverted model has.

        With `only_trainable` the original count is right, as no quantized weight is trained.
        """
        original_count = self.call_original(only_trainable, exclude_embeddings)
        if only_trainable:
            return original_count
        # The original counts codes and scales, and no quantized weight.
        stored_count = _count_stored_elements(self.model)
        quantized_count = _count_quantized_values(self.model, exclude_embeddings)
        return original_count - stored_count + quantized_count


class _State(OrderedDict[str, Any]):
    """An ordinary state dict, in which looking up a quantized weight gives the layer's."""

    model: "weakref.ref[nn.Module]"

    def __missing__(self, key: str) -> Tensor:
        """Returns the quantized weight of this name, also where peft has wrapped its layer.

        A key such as "fc.weight" is missing because the dict has that weight's codes and scales
        instead. It gives the layer's own attribute, which is decoded when it is used. Any other
        missing key raises KeyError.
        """
        path, _, name = key.rpartition(".")
        model = self.model()  # The weak reference gives None once the model is gone.
        for layer_path in path, f"{path}.base_layer":  # peft moves a layer to `base_layer`.
            dtype_key = f"{layer_path}.{prefix_of(name)}dtype"  # As in "fc.stored_weight_dtype".
            is_converted = dtype_key in self
            if model is not None and is_converted:
                layer = model.get_submodule(layer_path)
                if isinstance(held(layer, name), StoredWeight):  # Quantized, and not just cast.
                    return getattr(layer, name)
        raise KeyError(key)

    def copy(self) -> Any:
        return OrderedDict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it as a plain OrderedDict, without the model."""
        attributes = {name: value for name, value in vars(self).items() if name != "model"}
        # The class, its arguments, its attributes, its list items (none) and its dict items.
        return OrderedDict, (), attributes, None, iter(self.items())


class WeightLookup(ModelMethod):
    """Lets diffusers find a quantized weight in a state dict, where it looks to load a LoRA."""

    name = "state_dict"
    needs = "load_lora_adapter"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the model's state dict, in which `state["fc.weight"]` works even if quantized.

        When torch calls this to fill a parent's state dict, the result is left as it is.
        """
        state = self.call_original(*args, **kwargs)
        is_part_of_another = args or kwargs.keys() & {"destination", "prefix"}
        if is_part_of_another:
            return state
        with_lookup = _State(state)
        # It takes over the attributes, such as torch's `_metadata`, and refers to the model weakly.
        vars(with_lookup).update(vars(state), model=self._reference)
        return with_lookup


def read_unset_tensors(
    model: nn.Module, state: dict[str, Any], prefix: str, metadata: object
) -> None:
    """The state dict hook that reads from disk the parameters that diffusers has offloaded there.

    The model's own Parameters hold uninitialized memory then. Pickles name this function.
    """
    for name, values in unset_tensors(model):
        if prefix + name in state:
            state[prefix + name] = values


def update_methods(model: nn.Module) -> None:
    """Overrides `save_pretrained`, `num_parameters` and `state_dict` where weights are quantized.

    Each submodule whose class needs an override gets it, and the hook `read_unset_tensors`, if it
    holds quantized weights. Otherwise it loses them. The root is always considered for the hook.
    """
    overrides = [QuantizedSave, ParameterCount, WeightLookup]
    for module in model.modules():
        methods = [method for method in overrides if hasattr(type(module), method.needs)]
        if not methods and module is not model:
            continue
        is_quantized = _holds_quantized_weights(module)
        # An override is an attribute of the instance, which hides the class's method.
        for method in methods:
            if is_quantized:
                vars(module).setdefault(method.name, method(module))
            elif isinstance(vars(module).get(method.name), method):
                del vars(module)[method.name]
        # The hook is removed first, so that a second conversion does not register it twice.
        remove_state_dict_hook(module, read_unset_tensors)
        if is_quantized:
            module.register_state_dict_post_hook(read_unset_tensors)
