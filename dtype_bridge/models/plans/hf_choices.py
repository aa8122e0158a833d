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


def choices_for(recipe: HfQuantization, survey: Survey) -> tuple[dict[str, Choice], list[str]]:
    """Returns each layer's choice, and the config's targets that the model lacks.

    A target is a module that the config names in full, such as "model.layers.0.mlp.up_proj".
    """
    disk_names = DiskNames(survey.model)
    never_quantized = _never_quantized(recipe, disk_names.model)
    is_multimodal = any(name.endswith("language_model") for name in survey.modules)

    def is_exempt(name: str) -> bool:
        """Returns whether the layer stays unquantized, whatever the config's rules say."""
        is_text = "language_model" in name or "lm_head" in name
        # `text_only` means that the quantization config stands inside the model's text_config.
        if recipe.text_only and is_multimodal and not is_text:
            return True
        # The dots make a module such as "norm" match whole parts of the name only.
        if any(f".{module}." in f".{name}." for module in never_quantized):
            return True
        return survey.in_adapter(name)

    choices: dict[str, Choice] = {}
    known_names = set(survey.modules)  # Every name that a config may give a module or a layer.
    for name, spellings in disk_names.spellings_of_layers(survey).items():
        for spelling in spellings:
            known_names.update(lineage(spelling))  # The name, and those of the modules above it.
        if is_exempt(name):
            choices[name] = {"reason": IGNORED.reason}
            continue
        # A config may also pick layers by class, so it is given the names of this one's and its
        # bases.
        classes = [cls.__name__ for cls in original_class(survey.layer(name)).__mro__]
        if survey.layers[name].batch_dims:  # To a config, each expert is a Linear.
            classes.append("Linear")
        declared = recipe.choose(spellings, classes)
        choices[name] = {
            "scheme": declared.scheme,
            "activations": declared.activations,
            "rotate": declared.rotate,
            "reason": declared.reason,
        }
    # A target such as "mlp.experts.3.up_proj" counts as present if "mlp" is.
    absent = [
        target for target in recipe.targets if target.partition(".experts.")[0] not in known_names
    ]
    return choices, absent
