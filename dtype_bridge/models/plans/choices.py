"""From the user's options, or a config's rules, to a decision for each layer."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from dtype_bridge._compat.torch import parameters_of
from dtype_bridge.dtypes.errors import ArgumentError, suggest
from dtype_bridge.models.layer_kinds import kind_of
from dtype_bridge.models.plans.entries import LayerPlan, as_target, can_be_static, naming, shown
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.patterns import Names, Pattern, lineage, patterns
from dtype_bridge.models.stored import plans_of
from dtype_bridge.tensors.schemes import Scheme, as_scheme, scale_rule_for
from dtype_bridge.tensors.storage import format_of, wide_float

Choice = dict[str, Any]  # The fields of a LayerPlan that are decided.
SKIPPED = "skipped"
_LARGE = 1 << 20  # Values.
_READERS: dict[str, Callable[[Any], Any]] = {
    "scheme": as_target,
    "activations": as_scheme,
    "compute": lambda dtype: wide_float(dtype, "compute"),
    "scale_rule": lambda rule: str(rule).strip().lower(),
}


def choice_of(options: Mapping[str, Any]) -> Choice:
    """The options in their checked forms."""
    for key in options:
        if key not in _READERS:
            raise ArgumentError(f"Unknown option {key!r}. {suggest(str(key), list(_READERS))}")
    choice = {key: None if v is None else _READERS[key](v) for key, v in options.items()}
    if choice.get("scale_rule") is not None and choice.get("scheme") is not None:
        if not isinstance(choice["scheme"], Scheme):
            raise ArgumentError(f"{choice['scheme']} has no scales, so it takes no scale_rule.")
        scale_rule_for(choice["scheme"], choice["scale_rule"])
    return choice


def _overridden(default: Choice, override: Any) -> Choice:
    own = choice_of(override if isinstance(override, Mapping) else {"scheme": override})
    try:
        return choice_of(default | own)
    except ArgumentError:  # The model's scale_rule holds only for the schemes that have it.
        if "scale_rule" in own:
            raise
        return default | own | {"scale_rule": None}


class Selection:
    """Finds the layers that a pattern names or covers."""

    def __init__(self, survey: Survey) -> None:
        self.named = Names(dict.fromkeys(survey.layers) | survey.modules).matching
        self.spellings = {
            name: [name, *survey.aliases[survey.layer(name)]] for name in survey.layers
        }
        self._places = {name: place for place, name in enumerate(survey.layers)}
        self._below = defaultdict(list)
        for layer, names in self.spellings.items():
            for above in {above for name in names for above in lineage(name)}:
                self._below[above].append(layer)

    def covered(self, named: set[str]) -> list[str]:
        found = {layer for name in named for layer in self._below.get(name, ())}
        return sorted(found, key=self._places.__getitem__)


def choose(
    survey: Survey, default: Choice, skip: Any, overrides: Any, embeddings: bool
) -> tuple[dict[str, Choice], list[str], list[Pattern]]:
    """Each layer's choice, the modules that `skip` names, and the patterns that were tried."""
    if not isinstance(overrides, Mapping):
        raise ArgumentError(f"overrides maps patterns to schemes, but is {overrides!r}.")
    selection, skips = Selection(survey), patterns(skip)
    special = {
        name: {"reason": f"{role}, converted only on request"}
        for name in survey.layers
        if (role := survey.special_role(name)) and not (embeddings and role == "an embedding")
    }
    choices = dict.fromkeys(survey.layers, default) | special
    asked: dict[str, Choice] = {}
    tried = patterns(list(overrides))
    for pattern in tried:
        with naming(f"The override for {pattern}"):
            choice = _overridden(default, overrides[pattern.given])
        named = selection.named(pattern)
        for name in selection.covered(named):
            if name not in special or not named.isdisjoint(selection.spellings[name]):
                asked[name] = choice if choice["scheme"] else {"reason": SKIPPED}
    skipped = {name for pattern in skips for name in selection.named(pattern)}
    for name, choice in asked.items():  # What is asked for one of a tie is asked for all.
        choices |= {
            other: asked.get(other, choice) for other in survey.tie(name) if other in choices
        }
    choices |= {name: {"reason": SKIPPED} for name in selection.covered(skipped)}
    return choices, sorted(skipped), skips + tried


def _decided(survey: Survey, name: str, choice: Choice) -> LayerPlan:
    entry, layer = survey.layers[name], survey.layer(name)
    if entry.reason or not choice.get("scheme"):
        earlier = plans_of(layer).get(entry.weight)
        stays = f", and stays {earlier.scheme}" if earlier else ""
        return replace(entry, reason=(entry.reason or choice.get("reason", SKIPPED)) + stays)
    kind, parent = kind_of(layer), survey.modules[entry.module.rpartition(".")[0]]
    only_read = isinstance(parent, nn.MultiheadAttention)
    if only_read and not isinstance(choice["scheme"], Scheme):
        return replace(entry, reason="MultiheadAttention needs it in its own dtype")
    takes_inputs = kind is not None and kind.takes_inputs and not only_read
    return replace(entry, **(choice if takes_inputs else {**choice, "activations": None}))


def _left_alone(survey: Survey, name: str, layers: dict[str, LayerPlan]) -> list[str]:
    """The names of those that share a tensor which converting this layer would change."""
    entry = layers[name]
    left = [n for n in survey.tie(name) if n not in layers or layers[n].scheme is None]
    if not entry.is_quantized:  # A plain dtype casts the bias too.
        for parameter in parameters_of(survey.layer(name)).values():
            holders = [] if parameter is None else survey.holders[id(parameter)]
            owners = {n: layers.get(n, layers.get(n.rpartition(".")[0])) for n in holders}
            left += [
                holder
                for holder, owner in owners.items()
                if holder.rpartition(".")[0] != entry.module
                if owner is None or owner.scheme is None
            ]
    return left


def decide(survey: Survey, choices: dict[str, Choice]) -> dict[str, LayerPlan]:
    """A tensor is converted only if all that hold it are."""
    layers = {name: _decided(survey, name, choice) for name, choice in choices.items()}
    for name, entry in list(layers.items()):
        if entry.scheme is not None and (left := _left_alone(survey, name, layers)):
            layers[name] = replace(survey.layers[name], reason=f"tied to {shown(left[0])}")
    return layers


def grouped(
    survey: Survey, layers: dict[str, LayerPlan], groups: Any
) -> tuple[dict[str, LayerPlan], list[Pattern]]:
    """Patterns that name one layer each make one group. Others make one under each parent."""
    selection, tried, layers = Selection(survey), [], dict(layers)
    for group in groups:
        if isinstance(group, str) or not isinstance(group, Sequence):
            raise ArgumentError(
                f"groups is a list of lists, such as [['q', 'k', 'v']], not {groups!r}."
            )
        tried += (members := patterns(group))
        found = [selection.covered(selection.named(pattern)) for pattern in members]
        single = all(len(names) <= 1 for names in found)
        by_parent = defaultdict(list)
        for name in (name for names in found for name in names):
            if isinstance(scheme := layers[name].scheme, Scheme) and can_be_static(scheme):
                by_parent["" if single else name.rpartition(".")[0]].append(name)
        for names in by_parent.values():
            layers |= {name: replace(layers[name], group=names[0]) for name in names}
    return layers, tried


def coarse_scales(layers: Mapping[str, LayerPlan]) -> list[str]:
    """A note if four bits or fewer get one scale for a whole tensor."""
    for scheme in {entry.scheme for entry in layers.values()}:
        if isinstance(scheme, Scheme) and not scheme.block:
            element = format_of(scheme.element)
            if element.bits <= 4:
                better = "int4_group" if element.kind == "int" else "nvfp4 or mxfp4"
                return [
                    f"{element.name} alone means one scale for a whole tensor, which ruins most "
                    f"models. Use {better}, with a scale for each group of values."
                ]
    return []


def report(
    survey: Survey, tried: list[Pattern], skipped: list[str], more_notes: Sequence[str] = ()
) -> tuple[str, ...]:
    """Warns of what the user probably did not intend."""
    notes = [f"{pattern} matches nothing in the model." for pattern in tried if not pattern.matched]
    notes += more_notes
    large = [
        name
        for name, p in survey.others.items()
        if not nn.parameter.is_lazy(p) and p.numel() >= _LARGE
        if set(lineage(name)).isdisjoint(skipped)
    ]
    if large:
        owner = type(survey.modules[large[0].rpartition(".")[0]]).__name__
        more = f", and so do {len(large) - 1} more like it" * (len(large) > 1)
        notes.append(
            f"The large weight {large[0]} of {owner} stays unconverted{more}. "
            "models.register_layer adds a kind of layer."
        )
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return tuple(notes)
