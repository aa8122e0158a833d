"""What a model's tensors are called in its checkpoints, by transformers' own renamings."""

import re
from typing import Any, NamedTuple

from torch import nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import WRAPPER_CHILDREN, uncompiled
from dtype_bridge.models.plans.patterns import joined
from dtype_bridge.models.subclasses import original_class

_WRAPPERS = re.compile(rf"(?<![^.])(?:{'|'.join(WRAPPER_CHILDREN)})(?:\.|$)")
_PEFT = re.compile(r"^base_model\.model\.|\.(?:base_layer|original_module)(?=\.|$)")
_USUAL_PARTS = {"gate_up_proj": ("gate_proj", "up_proj")}


class Destination(NamedTuple):
    """Where a tensor of a checkpoint goes in the model."""

    name: str
    converter: Any = None  # transformers' WeightConverter, if it changes more than the name.
    pattern: str | None = None  # Which of the converter's sources it is.


def unwrapped(model: nn.Module) -> Any:
    """The model inside torch.compile's and peft's wrappers."""
    inner: Any = uncompiled(model)
    return inner.get_base_model() if hasattr(type(inner), "get_base_model") else inner


class DiskNames:
    """For a model that is not transformers', names lose their wrappers and are otherwise kept."""

    def __init__(self, model: nn.Module) -> None:
        self.model = unwrapped(model)
        self.has_adapters = self.model is not uncompiled(model)
        self.prefix: str = getattr(self.model, "base_model_prefix", "")
        self._transforms = hf.weight_transforms(self.model)
        self._reverse = hf.reversed_transforms(self._transforms)

    @property
    def has_stacks(self) -> bool:
        """Whether transformers stacks experts as it loads this model."""
        return any(map(hf.stacks_experts, self._transforms))

    def bare(self, name: str) -> str:
        name = _WRAPPERS.sub("", name).removesuffix(".")
        return _PEFT.sub("", name) if self.has_adapters else name

    @staticmethod
    def _renamed(name: str, transforms: list[Any]) -> str:
        for transform in transforms:
            if not hf.rearranges(transform):
                name, _ = hf.renamed_by(transform, name)
        return name

    @staticmethod
    def _converted(name: str, transforms: list[Any]) -> Destination:
        for transform in filter(hf.rearranges, transforms):
            renamed, pattern = hf.renamed_by(transform, name)
            if pattern is not None:
                return Destination(renamed, transform, pattern)
        return Destination(name)

    def renamed(self, name: str) -> str:
        return self._renamed(name, self._transforms)

    def in_memory(self, name: str) -> Destination:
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
        parts = hf.expert_parts(converter)
        if parts is None and hf.LLAMA4_EXPERTS_CLASS.endswith(
            f".{original_class(experts).__name__}"
        ):
            parts = list(_USUAL_PARTS.get(weight, (weight,)))
        if parts is None:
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
