"""The private names of transformers and diffusers. Neither is imported until a call needs it."""

import copy
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

# Classes go by their names, so that the library need not be imported to tell them.
CONV1D_CLASS = "transformers.pytorch_utils.Conv1D"
LLAMA4_EXPERTS_CLASS = "transformers.models.llama4.modeling_llama4.Llama4TextExperts"
# The experts of every other family have these attributes.
EXPERT_FLAGS = frozenset({"is_transposed", "has_gate", "has_bias"})

# Its tensor parallelism sets this on a module each time that it has cut one of the parameters.
SHARDED_FLAG = "_is_hooked"

# Its initializers pass over a module or a tensor that has this attribute.
INITIALIZED_FLAG = "_is_hf_initialized"

# One step in transformers' renaming or rearranging of a checkpoint's tensors.
WeightTransform = Any


def has_stock_experts_forward(cls: type[nn.Module]) -> bool:
    """Returns whether the forward is the one that transformers' decorator for experts makes."""
    code = getattr(cls.forward, "__code__", None)
    return code is not None and code.co_qualname.startswith("use_experts_implementation.")


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_and_up)


def apply_post_expert_norm(experts: Any, y: Tensor, expert_of_row: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(y, expert_of_row)


def weight_transforms(model: nn.Module) -> list[WeightTransform]:
    """Returns what transformers does to a checkpoint's tensors as it loads them into this model."""
    if not is_transformers_model(model):
        return []
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model, add_legacy=False)  # type: ignore[arg-type]


def reversed_transforms(transforms: list[WeightTransform]) -> list[WeightTransform]:
    """Returns the transforms that undo these, from a model's tensors to a checkpoint's."""
    # Without the checkpoint that a model came from, a prefix that it may have had is unknown.
    kept = [each for each in transforms if type(each).__name__ != "PrefixChange"]
    return [each.reverse_transform() for each in reversed(kept)]


def _operations(transform: WeightTransform | None) -> list[str]:
    """Returns the class names of a transform's operations. One that only renames has none."""
    return [type(operation).__name__ for operation in getattr(transform, "operations", ())]


def rearranges(transform: WeightTransform | None) -> bool:
    """Returns whether the transform changes the tensors themselves, and not only their names."""
    return bool(_operations(transform))


def stacks_experts(transform: WeightTransform | None) -> bool:
    """Returns whether the transform stacks the experts' separate weights into one tensor.

    It may then also concatenate such stacks, as for a fused gate and up projection.
    """
    return _operations(transform) in (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


def only_transposes(transform: WeightTransform | None) -> bool:
    return _operations(transform) == ["Transpose"]


def expert_parts(transform: WeightTransform | None) -> list[str] | None:
    """Returns the names of the per-expert Linears into which a transform splits stacked experts.

    An example is ["gate_proj", "up_proj"]. Returns None unless the transform splits a stack, with
    at most one other operation.
    """
    operations = _operations(transform)
    if transform is None or "SplitModulelist" not in operations or len(operations) > 2:
        return None
    # A pattern looks like "experts.*.gate_proj.weight".
    return [target.split(".")[-2] for target in transform.target_patterns]


def renamed_by(transform: WeightTransform, name: str) -> tuple[str, str | None]:
    """Returns the new name, and which of the transform's patterns matched, if any did."""
    return transform.rename_source_key(name)


def rearranged(
    transform: WeightTransform,
    model: Any,
    target: str,
    sources: Iterable[tuple[str, str | None, Tensor]],
) -> dict[str, Tensor]:
    """Applies a transform to tensors, and returns the results by name.

    Each source is (its name, the transform's pattern that it matched, the tensor). `target` is the
    name that the transform gives them.
    """
    transform = copy.deepcopy(transform)  # It collects the tensors in itself.
    for name, pattern, tensor in sources:
        transform.add_tensor(target, name, pattern, tensor)
    results = transform.convert(target, model=model, config=model.config)
    # A result may come as a list of one tensor.
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def as_saved(model: Any, tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns a model's tensors as transformers would name and arrange them in a checkpoint."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, dict(tensors))


def class_names_for(model_type: str) -> list[str]:
    """Returns the names of the classes that transformers' auto classes choose for a model type.

    For "llama", they include "LlamaModel" and "LlamaForCausalLM".
    """
    from transformers.models.auto import modeling_auto

    tables = [
        table for name, table in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")
    ]
    return [str(table[model_type]) for table in tables if model_type in table]


def model_from_config(cls: Any, config: Any, dtype: torch.dtype) -> nn.Module:
    return cls._from_config(config, dtype=dtype)


def float32_modules(model: nn.Module) -> list[str]:
    """Returns the names of the modules that a model asks to keep in float32.

    transformers does so when it loads the model in float16, and diffusers in any dtype.
    """
    return list(getattr(model, "_keep_in_fp32_modules", None) or ())


def strict_float32_modules(model: nn.Module) -> list[str]:
    """Returns the names of the modules that transformers keeps in float32 under bfloat16 too."""
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def initializer_of(model: nn.Module) -> Callable[[nn.Module], None] | None:
    """Returns the method with which a model gives one of its modules its first values."""
    return getattr(model, "_init_weights", None)


def mark_as_loaded(module: nn.Module) -> None:
    """Marks a module so that transformers does not initialize its weights."""
    vars(module)[INITIALIZED_FLAG] = True


def ignore_unexpected_keys(model: Any, patterns: Iterable[str]) -> None:
    """Keeps transformers from reporting as unexpected the stored keys that match these regexes."""
    model._keys_to_ignore_on_load_unexpected = {
        *(model._keys_to_ignore_on_load_unexpected or ()),
        *patterns,
    }


def forget_quantizer(model: Any) -> None:
    """Leaves a transformers or diffusers model with no sign that a quantizer loaded it."""
    # Each submodel of transformers has a config, and a multimodal one a second for its text model.
    for module in model.modules():
        if is_transformers_model(module):
            for config in module.config, module.config.get_text_config(decoder=True):
                vars(config).pop("_is_quantized", None)
                vars(config).pop("quantization_config", None)
    for name in "hf_quantizer", "quantization_method", "is_quantized":
        vars(model).pop(name, None)
    if is_diffusers_model(model):
        rest = {key: value for key, value in model.config.items() if key != "quantization_config"}
        # diffusers' config is frozen, so it is replaced.
        model._internal_dict = type(model.config)(rest)


def prefer_config(auto_quantizer: Any, ours: type) -> None:
    """Patches a library so that a config of the class `ours` overrides a checkpoint's own.

    Unpatched, transformers refuses a quantization config of another class than the checkpoint's,
    and diffusers ignores it. Configs of other classes are merged as before.
    """
    merge = auto_quantizer.merge_quantization_configs

    def merged(of_folder: Any, given: Any) -> Any:
        """`of_folder` is the checkpoint's config, and `given` the one that the user passed."""
        return given if isinstance(given, ours) else merge(of_folder, given)

    auto_quantizer.merge_quantization_configs = staticmethod(merged)


def adapter_children(module: nn.Module | None) -> Collection[str]:
    """Returns the names of the children that peft has added to a module, such as "lora_A"."""
    if module is not None and "prompt_encoder" in dict(module.named_children()):
        # Prompt tuning adds these two to a PeftModel. LoRA and the like list their own, below.
        is_peft = hasattr(type(module), "get_base_model")
        return ("prompt_encoder", "word_embeddings") if is_peft else ()
    return getattr(module, "adapter_layer_names", ())


def has_own_adapters(model: nn.Module) -> bool:
    """Returns whether transformers' or diffusers' own `add_adapter` has put some in the model."""
    return bool(vars(model).get("_hf_peft_config_loaded"))


CACHE_KEYWORDS = "cache", "past_key_values", "past_key_value", "layer_past"  # In its versions.


def cache_argument(attention: type[nn.Module]) -> tuple[str, int]:
    """Returns the name and position, not counting `self`, of the cache in a class's forward.

    An example is ("past_key_values", 3). It is ("", 0) if the forward takes no cache.
    """
    _, *parameters = inspect.signature(attention.forward).parameters  # The first is `self`.
    places = [(name, place) for place, name in enumerate(parameters) if name in CACHE_KEYWORDS]
    return places[0] if places else ("", 0)


def attention_choice(config: Any) -> str:
    """Returns the name of the attention function that a config chooses, such as "sdpa"."""
    return config._attn_implementation or "eager"


def has_attention_interface(attention: type[nn.Module]) -> bool:
    """Returns whether the class looks its attention function up by its config."""
    return "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(attention.forward).__code__.co_names


def eager_attention_of(attention: type[nn.Module]) -> Callable[..., Any] | None:
    """Returns the function that the class calls if its config chooses no other."""
    return inspect.unwrap(attention.forward).__globals__.get("eager_attention_forward")


def drops_long_caches(model: nn.Module) -> bool:
    """Returns whether `generate` discards the cache past `original_max_position_embeddings`.

    Phi-3 does so. The sign of it is that `prepare_inputs_for_generation` reads that attribute.
    """
    prepare = getattr(type(model), "prepare_inputs_for_generation", None)
    names = () if prepare is None else inspect.unwrap(prepare).__code__.co_names
    return "original_max_position_embeddings" in names


class ChoosingConfig:
    """A proxy for a module's config, which may make it call another attention function.

    transformers reads `_attn_implementation` to look that function up. Other attributes are read
    from the wrapped config, `own_config`.
    """

    def __init__(self, config: Any) -> None:
        self.own_config = config

    def other_choice(self) -> str | None:
        """Returns the name of another attention function, or None for the config's own."""
        raise NotImplementedError

    @property
    def _attn_implementation(self) -> str | None:
        return self.other_choice() or self.own_config._attn_implementation

    def __getattr__(self, name: str) -> Any:
        if name == "own_config":  # While it is copied, it has none yet.
            raise AttributeError(name)
        return getattr(self.own_config, name)


def block_class_names(model: nn.Module) -> set[str]:
    """Returns the class names of the repeated blocks, such as "LlamaDecoderLayer".

    A model and each of its submodels list these as the modules not to split across devices.
    """
    lists = [getattr(module, "_no_split_modules", None) or () for module in model.modules()]
    return {name for names in lists for name in names}


def tied_names(model: nn.Module) -> dict[str, str]:
    """Maps the name of each parameter that transformers ties to that of the one that it shares.

    An example is {"lm_head.weight": "model.embed_tokens.weight"}.
    """
    return dict(vars(model).get("all_tied_weights_keys", {}))


def output_head(model: Any) -> nn.Module | None:
    return model.get_output_embeddings()


def is_diffusers_model(module: nn.Module) -> bool:
    """Recognises diffusers' ModelMixin by one of its methods, without importing diffusers."""
    return hasattr(type(module), "enable_layerwise_casting")


def is_transformers_model(module: nn.Module) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__)


def generates(module: Any) -> bool:
    return is_transformers_model(module) and bool(module.can_generate())


# diffusers leaves these out of its own low-precision storage in every model.
_DIFFUSERS_SKIPS = "pos_embed", "patch_embed", "norm", "^proj_in$", "^proj_out$"


def high_precision_patterns(model: nn.Module) -> list[str]:
    """Returns regexes for the layers that a model asks to keep in high precision."""
    listed = float32_modules(model) + strict_float32_modules(model)
    # A listed name has to match whole parts of a dotted name: "wo" matches "mlp.wo", not "mlp.two".
    patterns = [rf"(^|\.){re.escape(name)}(\.|$)" for name in listed]
    if is_diffusers_model(model):
        own = getattr(model, "_skip_layerwise_casting_patterns", None) or ()
        patterns += [*_DIFFUSERS_SKIPS, *own]
    return patterns
