"""What a model's tensors are called in its checkpoints, by transformers' own renamings."""

import re
from typing import Any, NamedTuple

from torch import nn

from dtype_bridge.models.plans.patterns import joined
from dtype_bridge.models.subclasses import original_class

# The children through which torch.compile, activation checkpointing, FSDP and peft hold a module.
_WRAPPERS = re.compile(
    r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(?:\.|$)"
)
_PEFT = re.compile(r"^base_model\.model\.|\.(?:base_layer|original_module)(?=\.|$)")
_USUAL_PARTS = {"gate_up_proj": ("gate_proj", "up_proj")}


class Source(NamedTuple):
    """Where a tensor of a checkpoint goes in the model."""

    name: str
    converter: Any = None  # transformers' WeightConverter, if it changes more than the name.
    pattern: str | None = None  # Which of the converter's sources it is.


def operations(converter: Any) -> list[str]:
    return [type(operation).__name__ for operation in getattr(converter, "operations", ())]


def is_stacking(converter: Any) -> bool:
    return operations(converter) in (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


def unwrapped(model: nn.Module) -> Any:
    """The model inside torch.compile's and peft's wrappers."""
    inner: Any = getattr(model, "_orig_mod", model)
    return inner.get_base_model() if hasattr(type(inner), "get_base_model") else inner


class DiskNames:
    """For a model that is not transformers', names lose their wrappers and are otherwise kept."""

    def __init__(self, model: nn.Module) -> None:
        self.model = unwrapped(model)
        self.has_adapters = self.model is not getattr(model, "_orig_mod", model)
        self.prefix: str = getattr(self.model, "base_model_prefix", "")
        self._transforms: list[Any] = []
        if any(cls.__name__ == "PreTrainedModel" for cls in type(self.model).__mro__):
            from transformers.conversion_mapping import get_model_conversion_mapping

            self._transforms = get_model_conversion_mapping(self.model, add_legacy=False)
        # Without the checkpoint that a model came from, a prefix that it may have had is unknown.
        kept = [t for t in self._transforms if type(t).__name__ != "PrefixChange"]
        self._reverse = [transform.reverse_transform() for transform in reversed(kept)]

    @property
    def has_stacks(self) -> bool:
        """Whether transformers stacks experts as it loads this model."""
        return any(map(is_stacking, self._transforms))

    def bare(self, name: str) -> str:
        name = _WRAPPERS.sub("", name).removesuffix(".")
        return _PEFT.sub("", name) if self.has_adapters else name

    @staticmethod
    def _renamed(name: str, transforms: list[Any]) -> str:
        for transform in transforms:
            name = name if operations(transform) else transform.rename_source_key(name)[0]
        return name

    @staticmethod
    def _converted(name: str, transforms: list[Any]) -> Source:
        for transform in filter(operations, transforms):
            renamed, pattern = transform.rename_source_key(name)
            if pattern is not None:
                return Source(renamed, transform, pattern)
        return Source(name)

    def renamed(self, name: str) -> str:
        return self._renamed(name, self._transforms)

    def in_memory(self, name: str) -> Source:
        return self._converted(self.renamed(name), self._transforms)

    def on_disk(self, name: str) -> str:
        """For a tensor that is stored as it is held."""
        return self._renamed(self.bare(name), self._reverse)

    def reverse_converter(self, name: str) -> Any:
        """What transformers does to this tensor when it saves, if more than to rename it."""
        return self._converted(self.bare(name), self._reverse).converter

    def expert_layers(self, name: str, experts: nn.Module) -> list[str] | None:
        """The Linears that a stack is on disk, with * for the expert. None if it stays stacked."""
        converter, (module, _, weight) = self.reverse_converter(name), name.rpartition(".")
        if "SplitModulelist" in operations(converter) and len(operations(converter)) <= 2:
            parts = [target.split(".")[-2] for target in converter.target_patterns]
        elif original_class(experts).__name__ == "Llama4TextExperts":
            parts = list(_USUAL_PARTS.get(weight, (weight,)))
        else:
            return None
        stem = self.on_disk(f"{module}.0.{parts[0]}.weight").removesuffix(f".0.{parts[0]}.weight")
        return [f"{stem}.*.{part}" for part in parts]

    def spellings(self, name: str, experts: nn.Module | None = None) -> list[str]:
        """The names that a config may give the layer of this weight, its own on disk first."""
        module, _, weight = self.bare(name).rpartition(".")
        source = self._converted(self.bare(name), self._reverse)
        found = [self._renamed(source.name, self._reverse).rpartition(".")[0], module]
        found.append(joined(found[0].rpartition(".")[0], module.rpartition(".")[2]))
        if experts is not None:
            own, stacked = self.expert_layers(name, experts) or [], self.on_disk(name)
            stems = [*[layer.partition(".*.")[0] for layer in own[:1]], module]
            usual = [f"{s}.*.{part}" for s in stems for part in _USUAL_PARTS.get(weight, (weight,))]
            found = [layer.replace("*", "0") for layer in (*own, *usual)]
            found += [stacked.removesuffix(".weight"), *stems]
        if "language_model" not in module:  # The text model of a multimodal checkpoint.
            text = [n.removeprefix("model.") for n in found]
            found += [f"language_model.{n}" for n in found]
            found += [f"model.language_model.{n}" for n in text]
        if self.prefix:
            found += [n.removeprefix(f"{self.prefix}.") for n in found]
            found += [f"{self.prefix}.{module}"]
        return list(dict.fromkeys(found))
