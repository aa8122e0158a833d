"""Applies a Hugging Face quantization config to the layers of a model."""

from typing import Any

from dtype_bridge._compat import transformers as hf
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.fused import fused_sets
from dtype_bridge.models.plans.hf_config import IGNORED, Choice, HfQuantization
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.patterns import composed, joined, lineage
from dtype_bridge.models.subclasses import original_class


def _kept_wide(recipe: HfQuantization, model: Any) -> list[str]:
    """The modules that transformers leaves out of an fp8 model, whatever its config says."""
    kept = hf.float32_modules(model) + hf.strict_float32_modules(model)
    return kept if recipe.method == "fp8" else []


def spellings_of(survey: Survey, names: DiskNames) -> dict[str, list[str]]:
    """For each layer, all that a config may call it: on disk, in transformers, or in vLLM."""
    found = {}
    for name, entry in survey.layers.items():
        experts = survey.layer(name) if entry.batch_dims else None
        found[name] = [*map(composed, names.spellings(joined(entry.module, entry.weight), experts))]
    by_disk_name = {spellings[0]: name for name, spellings in found.items()}
    for whole, parts in fused_sets(by_disk_name).items():
        for part in parts:
            found[by_disk_name[part]].append(whole)
    return found


def choices_for(recipe: HfQuantization, survey: Survey) -> tuple[dict[str, Choice], list[str]]:
    """Each layer's choice, and the config's targets that the model lacks."""
    names, found, known = DiskNames(survey.model), {}, set(survey.modules)
    kept = [f".{name}." for name in _kept_wide(recipe, names.model)]
    multimodal = recipe.text_only and any(n.endswith("language_model") for n in survey.modules)
    for name, spellings in spellings_of(survey, names).items():
        entry = survey.layers[name]
        known.update(above for spelling in spellings for above in lineage(spelling))
        classes = [cls.__name__ for cls in original_class(survey.layer(name)).__mro__]
        outside = multimodal and "language_model" not in name and "lm_head" not in name
        if outside or any(part in f".{name}." for part in kept) or survey.in_adapter(name):
            found[name] = IGNORED
        else:
            choice = recipe.choose(spellings, [*classes, *["Linear"] * entry.batch_dims])
            found[name] = {key: value for key, value in choice.items() if key != "static"}
    return found, [n for n in recipe.targets if n.partition(".experts.")[0] not in known]
