"""A checkpoint that is to be converted, and what its architecture says of each tensor."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import children_of, parameters_of
from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.checkpoints.readers.architectures import is_diffusers, known_model
from dtype_bridge.checkpoints.readers.tensor_mapping import (
    Assembly,
    ModelTensor,
    TensorSource,
    match_sources,
    model_tensors,
)
from dtype_bridge.layouts.stored import Value
from dtype_bridge.layouts.weight_layout import FP8
from dtype_bridge.models.layers.kinds import Convolution, kind_of
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.inventory import Survey, label
from dtype_bridge.models.plans.patterns import Pattern
from dtype_bridge.plumbing.module_names import lineage
from dtype_bridge.tensors.storage import WIDE_FLOATS

# A matrix called "weight" is converted unless its module is named like an embedding, an output
# head or the router of a mixture of experts, or the architecture says that it is no Linear.
_NOT_LINEAR = re.compile(
    r"(?:^|\.)(?:\w*embed\w*|\w*_emb|emb|wte|wpe|shared|\w*_bias|lm_head|head|gate|router(\.\w+)?)$"
)
_CONV1D_MODELS = "gpt2", "openai-gpt", "imagegpt"


class MappedTensor(NamedTuple):
    """The model's tensor that a stored tensor goes into, and how that one is made."""

    target: ModelTensor
    source: TensorSource


class SourceCheckpoint:
    """A checkpoint, and what its architecture says of each tensor, where its library knows it."""

    def __init__(self, checkpoint: Checkpoint, for_vllm: bool = False) -> None:
        self.checkpoint = checkpoint
        self.names: DiskNames | None = None
        self.mapped: dict[str, MappedTensor] = {}  # By the stored name.
        self.tied_ids: set[int] = set()
        self.head: nn.Module | None = None
        self.survey: Survey | None = None  # Of the model, on the meta device.
        model = known_model(checkpoint.config)
        if model is None:
            return
        self.names = DiskNames(model, splits_experts=for_vllm)
        survey = Survey(model)
        targets = {target.name: target for target in model_tensors(survey)}
        for name, source in match_sources(list(targets.values()), self.names, checkpoint).items():
            self.mapped |= dict.fromkeys(source.stored_names, MappedTensor(targets[name], source))
        self.tied_ids = {key for key, holders in survey.holders.items() if len(holders) > 1}
        self.survey = survey
        self.head = model.get_output_embeddings() if hf.is_transformers_model(model) else None

    def target_of(self, name: str) -> ModelTensor | None:
        """Returns the model's tensor for a stored one. A part, such as one expert, has none."""
        mapped = self.mapped.get(name)
        return mapped.target if mapped and mapped.source.assembly is Assembly.RENAMED else None

    def obstacle(self, name: str) -> str:
        """Returns why a tensor cannot be written quantized, or "" if it can."""
        mapped = self.mapped.get(name)
        if mapped is None:
            if self.names is None and self.checkpoint.config.get("model_type") in _CONV1D_MODELS:
                return "compressed-tensors holds Linear layers, not a Conv1D"
        elif mapped.source.assembly is Assembly.REARRANGED:
            return "transformers rearranges it"
        elif id(mapped.target.current) in self.tied_ids:
            return "its weight is tied"
        return ""

    def is_converted_by_default(self, name: str) -> bool:
        quantized = self.checkpoint._quantized
        return name in quantized if quantized else self._is_ordinary_layer(name)

    def layer_of(self, name: str) -> str:
        """Returns what a plan for the model calls the layer of a stored weight."""
        if name in self.mapped:
            return label(self.mapped[name].target.path, self.mapped[name].target.attribute)
        return name.removesuffix(".weight")

    def _convolution_of(self, name: str) -> nn.Module | None:
        target = self.target_of(name)
        is_weight = target is not None and target.attribute == "weight"
        return (
            target.module
            if target and is_weight and isinstance(target.module, Convolution)
            else None
        )

    def _is_ordinary_layer(self, name: str) -> bool:
        checkpoint = self.checkpoint
        if (target := self.target_of(name)) is not None:
            assert self.survey is not None
            if kind_of(target.module) is None or self.survey.special_role(self.layer_of(name)):
                return False
            if is_diffusers(checkpoint.config):  # Its own lists say what is sensitive.
                return True
            if self._convolution_of(name) is not None:  # transformers loads none quantized.
                return False
            is_head = id(target.current) in self.tied_ids or target.module is self.head
            if is_head:
                return False
        path = name.rpartition(".")[0]
        rows = checkpoint.describe(name).shape[0]
        is_token_table = rows == checkpoint.config.get("vocab_size") and path.count(".") < 2
        return not (is_token_table or _NOT_LINEAR.search(path))

    def _expert_flags(self, name: str) -> dict[str, bool] | None:
        """Returns the attributes that mark a module as experts, if this tensor is their stack."""
        target = self.target_of(name)
        if target is None or self.checkpoint.describe(name).shape != target.current.shape:
            return None
        kind = kind_of(target.module)
        if kind is None or not kind.batch_dims or target.attribute not in kind.weights:
            return None
        return {
            "is_transposed": kind.in_axis == 1,
            "has_gate": "up_proj" not in kind.weights,
            "has_bias": False,
        }

    def values_like(self, name: str) -> Value:
        """Returns a tensor on the meta device. FP8 with no scale counts as the values it holds."""
        like = self.checkpoint.describe(name)
        is_plain_fp8 = isinstance(like, Tensor) and like.dtype in FP8
        return meta_tensor(like.shape, self.checkpoint._dtype) if is_plain_fp8 else like

    def _is_asked_for(self, name: str, overrides: list[Pattern]) -> bool:
        """Returns whether an override reaches a Linear that a quantized source left unquantized."""
        modules = lineage(name)[:-1]
        is_covered = any(pattern.matches(module) for pattern in overrides for module in modules)
        return is_covered and self._is_ordinary_layer(name)

    def outline_name(self, name: str) -> str:
        """A stack of experts is known by its attribute, which some families rename on disk."""
        target = self.target_of(name)
        if target is None or name.endswith(target.attribute) or not self._expert_flags(name):
            return name
        return target.name

    def outline(self, overrides: list[Pattern]) -> nn.Module:
        """Returns a meta model with the checkpoint's own names, for `models.plan` to decide on."""
        root = nn.Module()
        for name in self.checkpoint:
            like = self.values_like(name)
            path, _, leaf = self.outline_name(name).rpartition(".")
            layer = root
            for child_name in path.split(".") if path else ():
                layer = children_of(layer).setdefault(child_name, nn.Module())
            if like.dtype not in WIDE_FLOATS:
                continue
            if leaf == "weight" and like.ndim == 2:
                is_linear = self.is_converted_by_default(name) or self._is_asked_for(
                    name, overrides
                )
                layer.__class__ = nn.Linear if is_linear else nn.Embedding
            elif (convolution := self._convolution_of(name)) is not None:
                is_named = any(pattern.matches(path, convolution) for pattern in overrides)
                if not (
                    is_named
                    or self.is_converted_by_default(name)
                    or self._is_asked_for(name, overrides)
                ):
                    continue
                layer.__class__ = type(convolution)
                vars(layer)["groups"] = convolution.groups
            elif flags := self._expert_flags(name):
                vars(layer).update(flags)
            else:
                continue
            parameters_of(layer)[leaf] = nn.Parameter(meta_tensor(like.shape, like.dtype))
        return root


def meta_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
