"""What a model's tensors are called in its checkpoints, by transformers' own renamings.

A transform is one of transformers' rules for loading a checkpoint. It either renames a tensor, or
is a converter, which joins, splits or stacks tensors. Saving applies the reversed transforms. A
stack is one weight with a matrix for each expert. A spelling is one of the names of a layer.
"""

import re
import typing
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import WRAPPER_CHILDREN, uncompiled
from dtype_bridge.layouts.fused import fused_sets
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.subclasses import original_class
from dtype_bridge.plumbing.module_names import in_unicode_nfc, joined, parent_of

# A whole part of a name that a wrapper adds, such as "_orig_mod." in "_orig_mod.fc.weight".
_WRAPPERS = re.compile(rf"(?<![^.])(?:{'|'.join(WRAPPER_CHILDREN)})(?:\.|$)")
# The part that peft adds, such as ".base_layer" in "q_proj.base_layer.weight".
_PEFT_LAYERS = re.compile(r"\.(?:base_layer|original_module)(?=\.|$)")
# The Linears of one expert that a stack holds side by side.
_USUAL_PARTS = {"gate_up_proj": ("gate_proj", "up_proj")}


class Destination(NamedTuple):
    """Where a tensor of a checkpoint goes in the model."""

    name: str
    converter: hf.WeightTransform = None  # Set if transformers changes more than the name.
    pattern: str | None = None  # Which of the converter's sources it is.


def unwrapped(model: nn.Module) -> nn.Module:
    """Returns the model inside torch.compile's and peft's wrappers."""
    inner = uncompiled(model)
    if not hasattr(type(inner), "get_base_model"):
        return inner
    get_base_model = typing.cast(Callable[[], nn.Module], inner.get_base_model)
    return get_base_model()


class DiskNames:
    """Translates between a tensor's name in the model and its name in a checkpoint.

    For a model that is not transformers', names lose their wrappers and are otherwise kept.
    """

    def __init__(self, model: nn.Module, splits_experts: bool = False) -> None:
        """Finds the model inside its wrappers, and the transforms that load and save it.

        `splits_experts` names each stack by its experts' Linears on disk, even where transformers
        cannot join those again.
        """
        self.splits_experts = splits_experts
        self.model = unwrapped(model)
        # Either peft wraps the model, or `add_adapter` has put adapters in it.
        self.has_adapters = self.model is not uncompiled(model) or hf.has_own_adapters(self.model)
        # peft has the model at `base_model.model`, or at `base_model` if it learns a prompt.
        paths = (path for path, module in uncompiled(model).named_modules() if module is self.model)
        self._peft_prefix = f"{next(paths, '')}."
        # The attribute under which a transformers model has its base model, such as "model".
        self.prefix: str = getattr(self.model, "base_model_prefix", "")
        self._transforms = hf.weight_transforms(self.model)  # From disk to memory.
        self._reverse = hf.reversed_transforms(self._transforms)  # From memory to disk.

    @property
    def has_stacks(self) -> bool:
        """Whether transformers stacks experts as it loads this model."""
        return any(map(hf.stacks_experts, self._transforms))

    def bare(self, name: str) -> str:
        """Returns the name without the parts that wrappers such as FSDP and peft add."""
        name = _WRAPPERS.sub("", name).removesuffix(".")
        if not self.has_adapters:
            return name
        return _PEFT_LAYERS.sub("", name.removeprefix(self._peft_prefix))

    @staticmethod
    def _renamed(name: str, transforms: list[hf.WeightTransform]) -> str:
        """Applies the transforms that change only a name."""
        for transform in transforms:
            if not hf.rearranges(transform):
                name, _ = hf.renamed_by(transform, name)
        return name

    @staticmethod
    def _converted(name: str, transforms: list[hf.WeightTransform]) -> Destination:
        """Applies the first matching transform that joins, splits or stacks tensors.

        Returns the new name with that transform, or the same name with none if none matches.
        """
        for transform in filter(hf.rearranges, transforms):
            renamed, pattern = hf.renamed_by(transform, name)
            if pattern is not None:
                return Destination(renamed, transform, pattern)
        return Destination(name)

    def renamed(self, name: str) -> str:
        """Returns a checkpoint's name after transformers' renamings, before any join or split."""
        return self._renamed(name, self._transforms)

    def in_memory(self, name: str) -> Destination:
        """Returns where a checkpoint's tensor of this name goes in the model."""
        return self._converted(self.renamed(name), self._transforms)

    def on_disk(self, name: str) -> str:
        """Returns the checkpoint's name for a tensor that saving neither splits nor joins."""
        return self._renamed(self.bare(name), self._reverse)

    def _possible_on_disk(self, name: str) -> list[str]:
        """Returns the names that a checkpoint may have for the tensor that the model calls `name`.

        The first is `name` after all the renamings that transformers applies on saving. Those can
        match too much: loading renames Kimi's "blocks" to "layers" only in its vision tower, but
        saving renames every "layers" to "blocks". So the further names come from leaving out some
        of those renamings, and count only if loading turns them back into `name`.
        """
        candidates = [name]
        for transform in self._reverse:  # The transforms that saving applies, in order.
            if hf.rearranges(transform):  # It changes the tensor too, so it is no plain renaming.
                continue
            # Each candidate is kept both with this renaming and without it, the renamed ones first.
            renamed = [hf.renamed_by(transform, candidate)[0] for candidate in candidates]
            candidates = list(dict.fromkeys([*renamed, *candidates]))
        fully_renamed, *partly_renamed = candidates
        # `self.renamed` applies the renamings of loading.
        loading_as_name = [each for each in partly_renamed if self.renamed(each) == name]
        return [fully_renamed, *loading_as_name]

    def reverse_converter(self, name: str) -> hf.WeightTransform | None:
        """Returns what transformers does to this tensor on saving, if more than a renaming."""
        return self._converted(self.bare(name), self._reverse).converter

    def _splits_anyway(self, experts: nn.Module) -> bool:
        """Returns whether we split this module's stacks on disk, though transformers does not.

        Llama 4's stacks are always split, and others only on request and if they can be.
        """
        is_llama4 = hf.LLAMA4_EXPERTS_CLASS.endswith(f".{original_class(experts).__name__}")
        # It is false if the gate and up projections are interleaved, and not side by side.
        is_concatenated = getattr(experts, "is_concatenated", True)
        can_be_split = is_concatenated and not getattr(experts, "has_bias", False)
        return is_llama4 or (self.splits_experts and can_be_split)

    def expert_layers(self, name: str, experts: nn.Module) -> list[str] | None:
        """Returns the Linears that a stack is split into on disk, with * for the expert's number.

        For "mlp.experts.gate_up_proj", they may be "mlp.experts.*.gate_proj" and
        "mlp.experts.*.up_proj". `experts` is the module that holds the stack. Returns None if it
        stays stacked.
        """
        module, _, weight = name.rpartition(".")
        # The names of one expert's Linears, such as ["gate_proj", "up_proj"].
        parts = hf.expert_parts(self.reverse_converter(name))
        if parts is None:  # transformers itself does not split this stack.
            if not self._splits_anyway(experts):
                return None
            parts = list(_USUAL_PARTS.get(weight, (weight,)))
        # Renamings apply to whole tensor names, so the first expert's weight is renamed, and its
        # ending is taken off again.
        first_weight_suffix = f".0.{parts[0]}.weight"
        stem = self.on_disk(module + first_weight_suffix).removesuffix(first_weight_suffix)
        return [f"{stem}.*.{part}" for part in parts]

    def _layer_spellings(self, name: str) -> list[str]:
        """Returns the names of a weight's layer: on disk, in memory, and mixed from the two.

        A mixed name is the parent's name on disk with the layer's own in memory. For "ffn.w1" on
        disk and "mlp.fc1" in memory, that is "ffn.fc1".
        """
        in_memory = parent_of(self.bare(name))
        # Saving may first split or join the weight, which changes its name, and then renames it.
        converted = self._converted(self.bare(name), self._reverse)
        weight_names_on_disk = self._possible_on_disk(converted.name)
        on_disk = list(map(parent_of, weight_names_on_disk))
        last_part = in_memory.rpartition(".")[2]
        mixed = [joined(parent_of(each), last_part) for each in on_disk]
        return [*on_disk, in_memory, *mixed]

    def _experts_module_spellings(self, module: str, layers_on_disk: list[str]) -> list[str]:
        """Returns the names of a module of experts, those on disk first and `module` last.

        `module` is its name in memory. `layers_on_disk` has the Linears into which one of its
        stacks is split, such as "mlp.experts.*.up_proj", and is empty if the stack is saved whole.
        """
        names = []
        if layers_on_disk:  # "mlp.experts.*.up_proj" gives "mlp.experts".
            names.append(layers_on_disk[0].partition(".*.")[0])
        # ".0" is added and taken off again, since a renaming may match on the dot after the module.
        first_expert_on_disk = self._possible_on_disk(f"{module}.0")
        names += [parent_of(name) for name in first_expert_on_disk]
        return [*names, module]

    def _stack_spellings(self, name: str, experts: nn.Module) -> list[str]:
        """Returns the names that a config may give a stack of experts.

        For "mlp.experts.down_proj", they are those of the first expert's Linears
        ("mlp.experts.0.down_proj"), of the stack itself, and of its module ("mlp.experts").
        """
        module, _, weight = self.bare(name).rpartition(".")
        # Such as ["mlp.experts.*.down_proj"]. It is empty if the stack is saved whole.
        layers_on_disk = self.expert_layers(name, experts) or []
        module_names = self._experts_module_spellings(module, layers_on_disk)
        # A part is the name of one Linear of an expert, such as "up_proj".
        parts_on_disk = [layer.rpartition(".")[2] for layer in layers_on_disk]
        usual_parts = _USUAL_PARTS.get(weight, (weight,))
        parts = dict.fromkeys([*parts_on_disk, *usual_parts])

        layers = list(layers_on_disk)
        for module_name in module_names:
            layers += [f"{module_name}.*.{part}" for part in parts]
        first_experts_layers = [layer.replace("*", "0") for layer in layers]
        stack_on_disk = self.on_disk(name).removesuffix(".weight")
        return [*first_experts_layers, stack_on_disk, *module_names]

    def spellings(self, name: str, experts: nn.Module | None = None) -> list[str]:
        """Returns the names that a config may give this weight's layer, the one on disk first.

        `experts` is the module that holds the weight, if that is a stack of experts.
        """
        module = parent_of(self.bare(name))
        if experts is None:
            names = self._layer_spellings(name)
        else:
            names = self._stack_spellings(name, experts)
        if "language_model" not in module:  # A multimodal checkpoint may hold it as its text model.
            # "model.fc" is then "language_model.model.fc" or "model.language_model.fc".
            in_text_model = [spelling.removeprefix("model.") for spelling in names]
            names += [f"language_model.{spelling}" for spelling in names]
            names += [f"model.language_model.{spelling}" for spelling in in_text_model]
        if self.prefix:  # A config may name a layer with the base model's prefix, or without it.
            names += [spelling.removeprefix(f"{self.prefix}.") for spelling in names]
            names.append(f"{self.prefix}.{module}")
        return list(dict.fromkeys(names))

    def spellings_of_layers(self, survey: Survey) -> dict[str, list[str]]:
        """Returns all that a config may call each layer: on disk, in transformers, or in vLLM."""
        by_layer = {}
        for name, entry in survey.layers.items():
            # Only a stack has `batch_dims`, and `survey.layer` gives the module that holds it.
            experts = survey.layer(name) if entry.batch_dims else None
            by_layer[name] = list(map(in_unicode_nfc, self.spellings(entry.tensor_name, experts)))
        layer_of_disk_name = {spellings[0]: name for name, spellings in by_layer.items()}
        # vLLM fuses layers such as q_proj, k_proj and v_proj, so each also answers to qkv_proj.
        for fused_name, parts in fused_sets(layer_of_disk_name).items():
            for part in parts:
                by_layer[layer_of_disk_name[part]].append(fused_name)
        return by_layer
