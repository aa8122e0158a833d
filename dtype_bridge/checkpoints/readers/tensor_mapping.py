"""Which tensors of a checkpoint make each tensor of a model.

A target is one of the model's tensors, and its source is the stored tensors that make it. A stack
holds a layer's experts in one 3D tensor, and a part is one matrix of an expert: in a gate_up_proj,
the gate is part 0 and the up part 1. A converter is transformers' rule for tensors that it joins,
splits or transposes as it loads them.
"""

import enum
import functools
import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from dtype_bridge._compat import transformers as hf
from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.checkpoints.readers import expert_stacks
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts.stored import Value, dequantized
from dtype_bridge.models.layers.kinds import kind_of
from dtype_bridge.models.plans.disk_names import Destination, DiskNames
from dtype_bridge.models.plans.inventory import ModelTensor
from dtype_bridge.plumbing.module_names import in_unicode_nfc
from dtype_bridge.tensors.quantized import QuantizedTensor

Fetch = Callable[[str], Value]  # A checkpoint's `describe`, or its `__getitem__`.
# Matches "mlp.experts.3.up_proj.weight": stem "mlp.experts", expert 3, matrix "up_proj".
_EXPERT_WEIGHT = re.compile(r"(?P<stem>.*)\.(?P<expert>\d{1,9})\.(?P<matrix>\w+)\.weight")


class Assembly(enum.Enum):
    """How a model's tensor is made from a checkpoint's."""

    RENAMED = enum.auto()  # From one tensor, which may be transposed.
    STACKED = enum.auto()  # From the matrices of each expert.
    REARRANGED = enum.auto()  # By transformers' own operations.


class ExpertMatrices(NamedTuple):
    """A stack of experts that is stored as matrices."""

    name: str
    stored_names: list[list[str]]  # For each expert, with the gate's first.
    is_transposed: bool

    def assemble(self, fetch: Fetch, experts: slice = slice(None)) -> Value:
        """Fetches the matrices of these experts, by default all, and returns them as one stack."""
        matrices = [list(map(fetch, parts)) for parts in self.stored_names[experts]]
        return expert_stacks.stacked(self.name, matrices, self.is_transposed)


class TensorSource(NamedTuple):
    """The tensors of a checkpoint that make one tensor of a model."""

    stored_names: list[str]
    assemble: Callable[[Fetch], Value]
    assembly: Assembly = Assembly.RENAMED
    stack: ExpertMatrices | None = None  # Set if it is STACKED.


def fetch_as_is(stored_name: str, fetch: Fetch) -> Value:
    return fetch(stored_name)


def _fetch_in_shape(stored_name: str, shape: tuple[int, ...], fetch: Fetch) -> Value:
    """Returns a stored stack, transposed unless it has the model's shape already."""
    value = fetch(stored_name)
    return value if tuple(value.shape) == shape else value.mT


def _plain_source(stored_name: str) -> TensorSource:
    """Returns the source that is one stored tensor, as it is."""
    return TensorSource([stored_name], functools.partial(fetch_as_is, stored_name))


def _transposing_source(stored_name: str, target: ModelTensor) -> TensorSource:
    """Returns the source that is one stored stack, transposed if the target's shape needs it."""
    model_shape = tuple(target.current.shape)
    return TensorSource([stored_name], functools.partial(_fetch_in_shape, stored_name, model_shape))


def _stacked_source(target: ModelTensor, stored_names: dict[tuple[int, int], str]) -> TensorSource:
    """Returns the source of a stack of experts. `stored_names` is by expert and part.

    For example, it maps (3, 1) to "experts.3.up_proj.weight". Raises unless it has exactly the
    stack's experts and parts.
    """
    kind = kind_of(target.module)
    is_transposed = kind is not None and kind.in_axis == 1  # The stack is [E, K, N].
    experts = range(target.current.shape[0])  # `current` is what the model holds there now.
    parts = range(2 if target.attribute == "gate_up_proj" else 1)
    expected_keys = list(itertools.product(experts, parts))
    if missing_or_extra := set(expected_keys).symmetric_difference(stored_names):
        expert, _ = min(missing_or_extra)
        raise CheckpointError(
            f"{target.name} has {len(experts)} experts, and expert {expert} is missing or extra."
        )

    names_by_expert = []
    for expert in experts:
        names_by_expert.append([stored_names[expert, part] for part in parts])
    stack = ExpertMatrices(target.name, names_by_expert, is_transposed)
    all_names = [stored_names[key] for key in expected_keys]
    return TensorSource(all_names, stack.assemble, Assembly.STACKED, stack)


def _numeric_order(name: str) -> str:
    """Returns a sort key under which layer 2 comes before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def _current_attention_name(name: str) -> str:
    """Returns diffusers' current name for an attention's tensor in an older VAE's checkpoint.

    "attn.query.weight" gives "attn.to_q.weight". Any other name is returned as it is.
    """
    new_names = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
    layer, _, leaf = name.rpartition(".")
    attention, _, old_name = layer.rpartition(".")
    return f"{attention}.{new_names[old_name]}.{leaf}" if old_name in new_names else name


class _SourceMatcher:
    """Takes a checkpoint's names one by one, and collects the source of each model tensor."""

    def __init__(
        self, targets: list[ModelTensor], names: DiskNames, checkpoint: Checkpoint
    ) -> None:
        """Indexes the model's tensors by name, with and without what FSDP and peft add to it."""
        self.names = names
        self.checkpoint = checkpoint
        # Each target goes by its full name, and if that is free, by its name without wrappers.
        self.targets: dict[str, ModelTensor] = {}
        for target in targets:
            self.targets.setdefault(in_unicode_nfc(target.name), target)
        for target in targets:
            self.targets.setdefault(in_unicode_nfc(names.bare(target.name)), target)
        self.sources: dict[str, TensorSource] = {}
        # For each stack, the stored name of each (expert, part).
        self.expert_names: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
        # For each of transformers' rearrangements, its inputs by their stored names.
        self.rearrangements: dict[str, dict[str, Destination]] = defaultdict(dict)

    def target_named(self, name: str) -> ModelTensor | None:
        """Returns the model's tensor of this name, or None.

        It also tries the name with and without the prefix that a head gives its base model, without
        a multimodal model's `language_model`, and as diffusers' newer attention has it.
        """
        prefix = f"{self.names.prefix}."
        text_only = name.replace("model.language_model.", "model.").removeprefix("language_model.")
        for spelling in (
            name,
            prefix + name,
            name.removeprefix(prefix),
            text_only,
            _current_attention_name(name),
        ):
            if spelling in self.targets:
                return self.targets[spelling]
        return None

    def _add_expert(self, stored_name: str, name: str) -> bool:
        """Records one expert's matrix. Returns False if it belongs to no stack of the model.

        `name` is `stored_name` after the user's `rename`. The record goes into `expert_names`.
        """
        match = _EXPERT_WEIGHT.fullmatch(self.names.renamed(name))
        if match is None:
            return False
        # The stacks that it may be in: an "up_proj" is part 1 of "gate_up_proj", or part 0 of
        # "up_proj".
        for stack_name, part in expert_stacks.PARTS.get(match["matrix"], ()):
            target = self.target_named(f"{match['stem']}.{stack_name}")
            if target is None or len(target.current.shape) != 3:  # The model has no such stack.
                continue
            # Where the gate's and up's rows are interleaved, the matrices cannot be joined so.
            if getattr(target.module, "is_concatenated", True):
                self.expert_names[target.name][int(match["expert"]), part] = stored_name
                return True
        return False

    def add(self, stored_name: str, name: str, is_memory_name: bool) -> None:
        """Records a stored tensor as an expert's matrix, a rearrangement's input or a source.

        It is passed over if the model has no place for it. `name` is what it is called after the
        user's `rename`. `is_memory_name` says that transformers' renamings do not apply to it.
        """
        destination = self.names.in_memory(name)  # Where transformers' own loader would put it.
        converter = destination.converter  # None if transformers changes only the name.
        unrenamed_target = self.target_named(name)  # None unless the model has this very name.

        may_be_expert = not is_memory_name and unrenamed_target is None
        if may_be_expert and self._add_expert(stored_name, name):
            return

        renamed_target = None if is_memory_name else self.target_named(destination.name)
        # transformers would stack experts into it, but it is stored as the whole stack.
        is_already_stacked = unrenamed_target is not None and hf.stacks_experts(converter)
        if renamed_target is None or is_already_stacked:
            # transformers' rules do not apply, so it is taken as it is, under its own name.
            target = unrenamed_target or self.target_named(self.names.bare(name))
            if target is not None:
                self._set_source(target, name, _plain_source(stored_name))
        elif hf.only_transposes(converter) and len(renamed_target.current.shape) == 3:
            # We transpose a stack of experts ourselves, which keeps it quantized.
            self._set_source(renamed_target, name, _transposing_source(stored_name, renamed_target))
        elif converter is not None:  # transformers joins, splits or permutes it.
            self.rearrangements[destination.name][stored_name] = destination
        else:  # transformers only renames it.
            self._set_source(renamed_target, name, _plain_source(stored_name))

    def _set_source(self, target: ModelTensor, name: str, source: TensorSource) -> None:
        """Records that `source`, whose stored tensor is called `name`, makes the target.

        Several stored tensors may match one target. The first is kept, unless a later one has
        exactly the target's name.
        """
        is_exact_name = in_unicode_nfc(target.name) == name
        if is_exact_name or target.name not in self.sources:
            self.sources[target.name] = source

    def _rearrange(self, key: str, stored_names: list[str], fetch: Fetch) -> dict[str, Tensor]:
        """Runs transformers' own operations, and returns their outputs by name.

        `key` is an entry of `rearrangements`: the model's name for what the inputs become. The
        operations take only unquantized tensors, so others are dequantized, with a warning.

        `stored_names` are the inputs, in order. `fetch` reads one, with values or on the meta
        device.
        """
        destinations = self.rearrangements[key]
        inputs = []
        for stored_name in stored_names:
            value = fetch(stored_name)
            if isinstance(value, QuantizedTensor) and not value.data.is_meta:
                message = f"transformers rearranges {stored_name}, so it is dequantized."
                warnings.warn(message, stacklevel=2)
            # Which of the converter's input patterns the name matched.
            pattern = destinations[stored_name].pattern
            inputs.append((stored_name, pattern, dequantized(value)))
        converter = destinations[stored_names[0]].converter
        return hf.rearranged(converter, self.names.model, key, inputs)

    def _fetch_rearranged(
        self, key: str, stored_names: list[str], output_name: str, fetch: Fetch
    ) -> Value:
        return self._rearrange(key, stored_names, fetch)[output_name]

    def finish(self) -> dict[str, TensorSource]:
        """Adds the sources that are made of several tensors, and returns all.

        Those are the stacks of experts and the outputs of converters. The result is by the targets'
        names.
        """
        for name, expert_names in self.expert_names.items():
            self.sources[name] = _stacked_source(self.targets[in_unicode_nfc(name)], expert_names)
        for key, destinations in self.rearrangements.items():
            stored_names = sorted(destinations, key=_numeric_order)
            # A dry run on the meta device gives the names of the outputs.
            for name in self._rearrange(key, stored_names, self.checkpoint.describe):
                if target := self.target_named(name):
                    assemble = functools.partial(self._fetch_rearranged, key, stored_names, name)
                    source = TensorSource(stored_names, assemble, Assembly.REARRANGED)
                    self.sources[target.name] = source
        return self.sources


def match_sources(
    targets: list[ModelTensor],
    names: DiskNames,
    checkpoint: Checkpoint,
    rename: Callable[[str], str] = str,
) -> dict[str, TensorSource]:
    """Returns the source of each target, by its name. A target that has none is left out."""
    matcher = _SourceMatcher(targets, names, checkpoint)
    renamed = {stored_name: in_unicode_nfc(rename(stored_name)) for stored_name in checkpoint}
    # Version 1 of our format has the names that the model has in memory, to which transformers'
    # renamings must not be applied. That is believed only if the model has every stored weight.
    is_version_1 = checkpoint._notes.get("version") == 1
    has_memory_names = is_version_1 and all(
        name in matcher.targets for name in renamed.values() if name.endswith(".weight")
    )
    for stored_name, name in renamed.items():
        matcher.add(stored_name, name, has_memory_names)
    return matcher.finish()
