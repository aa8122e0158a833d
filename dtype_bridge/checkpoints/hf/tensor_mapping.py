"""Which tensors of a checkpoint make each tensor of a model."""

import functools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import buffers_of, parameters_of, unsaved_buffer_names
from dtype_bridge.checkpoints.files.shards import CheckpointError
from dtype_bridge.checkpoints.hf import expert_stacks
from dtype_bridge.checkpoints.reader import Checkpoint, Value
from dtype_bridge.models.layer_kinds import kind_of
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.patterns import composed, joined
from dtype_bridge.models.stored import SCALES, held
from dtype_bridge.tensors.quantized import QuantizedTensor

Fetch = Callable[[str], Value]  # A checkpoint's `describe`, or its `__getitem__`.
_OF_EXPERT = re.compile(r"(.*)\.(\d{1,9})\.(\w+)\.weight")


class Place(NamedTuple):
    """A tensor of the model that a checkpoint has to fill."""

    path: str
    module: nn.Module
    attribute: str
    old: Any  # A tensor or a StoredWeight.

    @property
    def name(self) -> str:
        return joined(self.path, self.attribute)


class Supply(NamedTuple):
    stored: list[str]
    get: Callable[[Fetch], Value]
    how: str = "renamed"  # Or "stacked", or "converted" by transformers.


def places_of(survey: Survey) -> Iterator[Place]:
    for path, module in survey.modules.items():
        found = dict(parameters_of(module).items()) | dict(buffers_of(module).items())
        for attribute, old in found.items():
            old = held(module, attribute) if old is None and module in survey.aliases else old
            if old is not None and attribute not in (SCALES, *unsaved_buffer_names(module)):
                yield Place(path, module, attribute, old)


def _one(stored: str, fetch: Fetch) -> Value:
    return fetch(stored)


def _transposed(stored: str, shape: tuple[int, ...], fetch: Fetch) -> Value:
    found = fetch(stored)
    return found if tuple(found.shape) == shape else found.mT


def _stack(place: Place, parts: dict[tuple[int, int], str]) -> Supply:
    kind = kind_of(place.module)
    count = 2 if place.attribute == "gate_up_proj" else 1
    wanted = [[(expert, part) for part in range(count)] for expert in range(place.old.shape[0])]
    for expert, _ in sorted(parts.keys() ^ {key for keys in wanted for key in keys}):
        raise CheckpointError(
            f"{place.name} has {len(wanted)} experts, and expert {expert} is missing or extra."
        )

    def get(fetch: Fetch) -> Value:
        matrices = [[fetch(parts[key]) for key in keys] for keys in wanted]
        return expert_stacks.stacked(place.name, matrices, kind is not None and kind.in_axis == 1)

    return Supply([parts[key] for keys in wanted for key in keys], get, "stacked")


class _Finder:
    def __init__(self, places: list[Place], names: DiskNames, checkpoint: Checkpoint) -> None:
        self.names, self.checkpoint = names, checkpoint
        self.places: dict[str, Place] = {}
        for spell in (str, names.bare):
            for place in places:
                self.places.setdefault(composed(spell(place.name)), place)
        self.found: dict[str, Supply] = {}
        self.stacks: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
        self.converted: dict[str, list[tuple[str, Any]]] = defaultdict(list)

    def place(self, name: str) -> Place | None:
        """With or without the prefix that a model with a head gives its base model."""
        prefix = f"{self.names.prefix}."
        spellings = name, prefix + name, name.removeprefix(prefix)
        text_only = name.replace("model.language_model.", "model.").removeprefix("language_model.")
        return next(filter(None, map(self.places.get, (*spellings, text_only))), None)

    def _add_expert(self, stored: str, name: str) -> bool:
        parts = _OF_EXPERT.fullmatch(self.names.renamed(name))
        for weight, part in expert_stacks.PARTS.get(parts[3], ()) if parts else ():
            assert parts is not None
            place = self.place(f"{parts[1]}.{weight}")
            if (
                place
                and len(place.old.shape) == 3
                and getattr(place.module, "is_concatenated", True)
            ):
                self.stacks[place.name][int(parts[2]), part] = stored
                return True
        return False

    def add(self, stored: str, name: str, as_held: bool) -> None:
        source = self.names.in_memory(name)
        if not as_held and self.place(name) is None and self._add_expert(stored, name):
            return
        place, get = None if as_held else self.place(source.name), functools.partial(_one, stored)
        if place is None or (hf.stacks_experts(source.converter) and self.place(name)):
            place = self.place(name) or self.place(self.names.bare(name))
        elif hf.only_transposes(source.converter) and len(place.old.shape) == 3:
            get = functools.partial(_transposed, stored, tuple(place.old.shape))
        elif source.converter is not None:
            self.converted[source.name].append((stored, source))
            return
        if place is not None and (place.name not in self.found or composed(place.name) == name):
            self.found[place.name] = Supply([stored], get)

    def _convert(self, target: str, fetch: Fetch) -> dict[str, Any]:
        """transformers' own operations, which take no codes."""
        _, first = self.converted[target][0]
        sources = []
        for stored, source in self.converted[target]:
            value = fetch(stored)
            if isinstance(value, QuantizedTensor) and not value.data.is_meta:
                warnings.warn(
                    f"transformers rearranges {stored}, so it is held wide.", stacklevel=2
                )
            sources.append((stored, source.pattern, expert_stacks.decoded(value)))
        return hf.rearranged(first.converter, self.names.model, target, sources)

    def _result(self, target: str, name: str, fetch: Fetch) -> Value:
        return self._convert(target, fetch)[name]

    def finish(self) -> dict[str, Supply]:
        for name, parts in self.stacks.items():
            self.found[name] = _stack(self.places[composed(name)], parts)
        for target, sources in self.converted.items():
            sources.sort(key=lambda pair: re.sub(r"\d+", lambda n: n[0].zfill(9), pair[0]))
            for name in self._convert(target, self.checkpoint.describe):
                if place := self.place(name):
                    get = functools.partial(self._result, target, name)
                    self.found[place.name] = Supply(
                        [stored for stored, _ in sources], get, "converted"
                    )
        return self.found


def supplies(
    places: list[Place],
    names: DiskNames,
    checkpoint: Checkpoint,
    rename: Callable[[str], str] = str,
) -> dict[str, Supply]:
    """By the name of the place. One that nothing fills is left out."""
    finder = _Finder(places, names, checkpoint)
    given = {stored: composed(rename(stored)) for stored in checkpoint}
    # Version 1 of `save` wrote the names that the model has in memory.
    as_held = checkpoint._notes.get("version") == 1 and all(
        name in finder.places for name in given.values() if name.endswith(".weight")
    )
    for stored, name in given.items():
        finder.add(stored, name, as_held)
    return finder.finish()
