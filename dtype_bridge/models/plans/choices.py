"""From the user's options, or a config's rules, to a decision for each layer."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError, suggest
from dtype_bridge.models.derived import original_class
from dtype_bridge.models.kinds import EMBEDDING, kind_of
from dtype_bridge.models.plans.entries import LayerPlan, as_target, can_be_static, naming, shown
from dtype_bridge.models.plans.patterns import Pattern, lineage, patterns
from dtype_bridge.models.plans.survey import Survey
from dtype_bridge.tensors.schemes import Scheme, as_scheme, scale_rule_for
from dtype_bridge.tensors.storage import wide_float

Choice = dict[str, Any]  # The fields of a LayerPlan that are decided.
SKIPPED = "skipped"
_EMBEDDING = "an embedding, converted only on request"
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
    """Matches patterns against a model, each name once."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey

    def named(self, pattern: Pattern) -> set[str]:
        modules = self.survey.modules
        weights = [name for name in self.survey.layers if name not in modules]
        return {name for name in [*modules, *weights] if pattern.matches(name, modules.get(name))}

    def names(self, name: str) -> list[str]:
        """All that a layer goes by."""
        return [name, *self.survey.aliases[self.survey.modules[self.survey.layers[name].module]]]

    def covered(self, named: set[str]) -> list[str]:
        return [
            layer
            for layer in self.survey.layers
            if any(above in named for name in self.names(layer) for above in lineage(name))
        ]


def choose(
    survey: Survey, default: Choice, skip: Any, overrides: Any, embeddings: bool
) -> tuple[dict[str, Choice], list[str], list[Pattern]]:
    """Each layer's choice, the modules that `skip` names, and the patterns that were tried."""
    if not isinstance(overrides, Mapping):
        raise ArgumentError(f"overrides maps patterns to schemes, but is {overrides!r}.")
    selection, skips = Selection(survey), patterns(skip)
    tables = {name for name in survey.layers if is_table(survey, name)}
    choices = {
        name: {"reason": _EMBEDDING} if name in tables and not embeddings else default
        for name in survey.layers
    }
    asked: dict[str, Choice] = {}
    tried = patterns(list(overrides))
    for pattern in tried:
        with naming(f"The override for {pattern}"):
            choice = _overridden(default, overrides[pattern.given])
        named = selection.named(pattern)
        for name in selection.covered(named):
            if name not in tables or embeddings or not named.isdisjoint(selection.names(name)):
                asked[name] = choice if choice["scheme"] else {"reason": SKIPPED}
    skipped = {name for pattern in skips for name in selection.named(pattern)}
    for name, choice in asked.items():  # What is asked for one of a tie is asked for all.
        choices |= {
            other: asked.get(other, choice) for other in survey.tie(name) if other in choices
        }
    choices |= {name: {"reason": SKIPPED} for name in selection.covered(skipped)}
    return choices, sorted(skipped), skips + tried


def is_table(survey: Survey, name: str) -> bool:
    return kind_of(original_class(survey.modules[survey.layers[name].module])) is EMBEDDING


def _decided(survey: Survey, name: str, choice: Choice) -> LayerPlan:
    entry = survey.layers[name]
    if entry.reason or not choice.get("scheme"):
        earlier = getattr(survey.modules[entry.module], "planned", None)
        stays = f", and stays {earlier.scheme}" if isinstance(earlier, LayerPlan) else ""
        return replace(entry, reason=(entry.reason or choice.get("reason", SKIPPED)) + stays)
    kind = kind_of(original_class(survey.modules[entry.module]))
    parent = survey.modules[entry.module.rpartition(".")[0]]
    only_read = isinstance(parent, nn.MultiheadAttention)
    if only_read and not isinstance(choice["scheme"], Scheme):
        return replace(entry, reason="MultiheadAttention needs it in its own dtype")
    entry = replace(entry, **choice)
    return replace(entry, activations=None) if only_read or not (kind and kind.bind) else entry


def decide(survey: Survey, choices: dict[str, Choice]) -> dict[str, LayerPlan]:
    """A weight is converted only if all that hold it are."""
    layers = {name: _decided(survey, name, choice) for name, choice in choices.items()}
    for name, entry in list(layers.items()):
        left = [n for n in survey.tie(name) if n not in layers or layers[n].scheme is None]
        if left and entry.scheme is not None:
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
