"""Applies a Hugging Face quantization config to the layers of a model.

A recipe is the parsed config. A choice is a dict of what one layer gets: its schemes, or the reason
why it has none. A spelling is a name that a config may give a layer: on disk, in memory or in vLLM.
"""

from torch import nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge.layouts.config import IGNORED, HfQuantization
from dtype_bridge.models.plans.choices import Choice
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.subclasses import original_class
from dtype_bridge.plumbing.module_names import lineage


def _never_quantized(recipe: HfQuantization, model: nn.Module) -> list[str]:
    """Returns the modules that transformers leaves out of an fp8 model, whatever the config."""
    if recipe.method != "fp8":
        return []
    return hf.float32_modules(model) + hf.strict_float32_modules(model)


def _exempt_layers(recipe: HfQuantization, survey: Survey, model: nn.Module) -> set[str]:
    """Returns the layers that stay unquantized, whatever the config's rules say.

    `model` is the survey's, without torch.compile's and peft's wrappers.
    """
    never_quantized = _never_quantized(recipe, model)
    is_multimodal = any(name.endswith("language_model") for name in survey.modules)
    # `text_only` means that the quantization config stands inside the model's text_config.
    covers_only_text = recipe.text_only and is_multimodal
    exempt = set()
    for name in survey.layers:
        is_text = "language_model" in name or "lm_head" in name
        # The dots make a module such as "norm" match whole parts of the name only.
        is_never_quantized = any(f".{module}." in f".{name}." for module in never_quantized)
        is_outside_config = covers_only_text and not is_text  # Such as a vision tower's layer.
        if is_outside_config or is_never_quantized or survey.in_adapter(name):
            exempt.add(name)
    return exempt


def _class_names(survey: Survey, name: str) -> list[str]:
    """Returns the class names by which a config may pick this layer: its own and its bases'."""
    class_names = [cls.__name__ for cls in original_class(survey.layer(name)).__mro__]
    if survey.layers[name].batch_dims:  # It is a stack of experts. To a config, each is a Linear.
        class_names.append("Linear")
    return class_names


def _absent_targets(
    recipe: HfQuantization, survey: Survey, spellings_by_layer: dict[str, list[str]]
) -> list[str]:
    """Returns the config's targets that are no module or layer of the model, in any spelling."""
    known_names = set(survey.modules)
    for spellings in spellings_by_layer.values():
        for spelling in spellings:
            known_names.update(lineage(spelling))  # The name, and those of the modules above it.
    # A target such as "mlp.experts.3.up_proj" counts as present if "mlp" is.
    return [
        target for target in recipe.targets if target.partition(".experts.")[0] not in known_names
    ]


def choices_for(recipe: HfQuantization, survey: Survey) -> tuple[dict[str, Choice], list[str]]:
    """Returns each layer's choice, and the config's targets that the model lacks.

    A target is a module that the config names in full, such as "model.layers.0.mlp.up_proj".
    """
    disk_names = DiskNames(survey.model)
    exempt = _exempt_layers(recipe, survey, disk_names.model)
    spellings_by_layer = disk_names.spellings_of_layers(survey)
    choices: dict[str, Choice] = {}
    for name, spellings in spellings_by_layer.items():
        if name in exempt:
            choices[name] = {"reason": IGNORED.reason}
            continue
        # What the config declares for a layer that has these names and classes.
        declared = recipe.choose(spellings, _class_names(survey, name))
        choices[name] = {
            "scheme": declared.scheme,
            "activations": declared.activations,
            "rotate": declared.rotate,
            "reason": declared.reason,
        }
    return choices, _absent_targets(recipe, survey, spellings_by_layer)
