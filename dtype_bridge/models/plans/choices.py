"""From the user's options, or a config's rules, to a decision for each layer.

A choice is what was asked for one layer, as a dict: {"scheme": ..., "activations": ...}, or
{"reason": "skipped"} to leave it alone. An entry is the LayerPlan that results. The survey lists
the model's layers, each with an entry that has a `reason` only if it cannot be converted.

A holder of a tensor is a name under which the model has it, and `survey.tie(name)` gives all the
holders of a layer's weight. The lineage of "mlp.fc" is "", "mlp" and "mlp.fc".
"""

import functools
import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import parameters_of
from dtype_bridge.dtypes.errors import ArgumentError, naming, suggest
from dtype_bridge.layouts.fused import fused_sets
from dtype_bridge.models.layers.kinds import kind_of
from dtype_bridge.models.layers.storage import layer_plans_of
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.entries import SKIPPED, LayerPlan, Target, as_target
from dtype_bridge.models.plans.inventory import FORWARD_REPLACED, Reservation, Survey
from dtype_bridge.models.plans.patterns import Names, Pattern, patterns
from dtype_bridge.plumbing.module_names import lineage, parent_of, shown
from dtype_bridge.plumbing.tables import titles
from dtype_bridge.tensors.rounding.hadamard import check_size
from dtype_bridge.tensors.schemes import Scheme, as_scheme, can_be_static, scale_rule_for
from dtype_bridge.tensors.storage import format_of, high_precision_dtype

Choice = dict[str, Any]  # The fields of a LayerPlan that are decided.
LEFT_UNQUANTIZED = "left unquantized"  # By `fit`.
_LARGE = 1 << 20  # An unconverted weight with this many values is worth a warning.
# For each option, the function that checks and parses its value.
_READERS: dict[str, Callable[[Any], Any]] = {
    "scheme": as_target,
    "activations": as_scheme,
    "compute": lambda dtype: high_precision_dtype(dtype, "compute"),
    "scale_rule": lambda rule: str(rule).strip().lower(),
    "rotate": lambda size: check_size(size, "rotate"),
}
# The names that llm-compressor and vLLM have for a pair of schemes: the weights', and the inputs'.
_PAIRS: dict[str, tuple[object, str | None]] = {
    "w4a16": ("int4_group", None),
    "w4a16_asym": (Scheme("int4", 128, zero_point=True), None),
    "w8a16": (Scheme("int8", 128), None),
    "w8a8": ("int8_row", "int8_row"),
    "w4a8": ("int4_group", "int8_row"),
    "w4afp8": ("int4_group", "fp8_row"),
    "fp8_dynamic": ("fp8_row", "fp8_row"),
    "nvfp4a16": ("nvfp4", None),
    "mxfp4a16": ("mxfp4", None),
    "mxfp8a16": ("mxfp8", None),
}


def _are_same_scheme(given: object, expected: str | None) -> bool:
    """Returns whether both name one scheme. An `expected` of None, for unquantized, never does."""
    return expected is not None and as_scheme(given) == as_scheme(expected)


def spelled_out(scheme: object, activations: object) -> tuple[object, object]:
    """Expands a name such as W8A8 into the scheme of the weights and the scheme of the inputs.

    Any other scheme is returned as it is, with `activations`. Raises if `activations` contradicts
    the name, or if the name has that form and is unknown.
    """
    name = scheme.strip().lower().replace("-", "_") if isinstance(scheme, str) else ""
    if name in _PAIRS:
        weight_scheme, input_scheme = _PAIRS[name]
        if activations is not None and not _are_same_scheme(activations, input_scheme):
            raise ArgumentError(
                f"{scheme} means {input_scheme or 'unquantized'} inputs. For {activations} inputs, "
                f"give {weight_scheme} as the scheme."
            )
        return weight_scheme, input_scheme
    if re.fullmatch(r"w\d+a\d+", name):
        raise ArgumentError(
            f"{scheme} does not say which formats. Name those of the weights and the activations, "
            f"such as nvfp4 for both, or use one of {', '.join(_PAIRS).upper()}."
        )
    return scheme, activations


def _check_scale_rule(scheme: Target | None, scale_rule: str | None) -> None:
    """Raises if both are given, and the scheme does not have that rule."""
    if scheme is None or scale_rule is None:
        return
    if not isinstance(scheme, Scheme):
        raise ArgumentError(f"{scheme} has no scales, so it takes no scale_rule.")
    scale_rule_for(scheme, scale_rule)  # Raises if it has no such rule.


def choice_of(options: Mapping[str, Any]) -> Choice:
    """Checks the options, and returns them as schemes, dtypes and rule names.

    A name for two schemes sets both, so {"scheme": "W8A8"} gives "activations" too. None stays.
    """
    for key in options:
        if key not in _READERS:
            raise ArgumentError(f"Unknown option {key!r}. {suggest(str(key), list(_READERS))}")
    weight_scheme, input_scheme = spelled_out(options.get("scheme"), options.get("activations"))
    names_a_pair = weight_scheme is not options.get("scheme")  # Such as W8A8.
    if names_a_pair:
        options = {**options, "scheme": weight_scheme, "activations": input_scheme}
    choice: Choice = {}
    for key, value in options.items():
        parse = _READERS[key]
        choice[key] = None if value is None else parse(value)
    _check_scale_rule(choice.get("scheme"), choice.get("scale_rule"))
    return choice


def _overridden(default: Choice, override: object) -> Choice:
    """Returns the default choice with an override applied.

    `override` is a scheme such as "fp8", or a dict such as {"scheme": "fp8", "rotate": 32}. If the
    resulting scheme does not have the default's scale_rule, that rule is dropped.
    """
    options = override if isinstance(override, Mapping) else {"scheme": override}
    override_choice = choice_of(options)
    try:
        return choice_of(default | override_choice)
    except ArgumentError:  # The scheme and the scale_rule do not go together.
        if "scale_rule" in override_choice:
            raise
        return default | override_choice | {"scale_rule": None}


def _layers_below(spellings: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Returns the layers at or below each name, given all the names of each layer.

    A layer that is called "mlp.fc" is listed under "", "mlp" and "mlp.fc".
    """
    below = defaultdict(list)
    for layer, names in spellings.items():
        for ancestor in {above for name in names for above in lineage(name)}:
            below[ancestor].append(layer)
    return dict(below)


class Selection:
    """Finds the layers that a pattern matches, and those below the modules that it matches."""

    def __init__(self, survey: Survey) -> None:
        """Indexes the names of the survey's modules and weights, and the layers below each."""
        self._survey = survey
        # What a pattern is tried on. A weight that is no module, as "experts.down_proj", has None.
        self._names = Names(dict.fromkeys(survey.layers) | survey.modules)
        # Each layer's name in the plan, and then every name of its module.
        self.spellings = {
            name: [name, *survey.aliases[survey.layer(name)]] for name in survey.layers
        }
        self._position = {name: position for position, name in enumerate(survey.layers)}
        self._layers_below = _layers_below(self.spellings)

    @functools.cached_property
    def _layers_below_on_disk(self) -> dict[str, list[str]]:
        """The layers at or below each name that a checkpoint or its config may use."""
        disk_names = DiskNames(self._survey.model)
        return _layers_below(disk_names.spellings_of_layers(self._survey))

    def named(self, pattern: Pattern) -> set[str]:
        """Returns the modules and weights that the pattern itself matches.

        If there are none, it is tried on the names that transformers gives the layers on disk, and
        the layers at or below a match are returned. A match sets `pattern.matched`.
        """
        if names := self._names.matching(pattern):
            return names
        on_disk = Names(dict.fromkeys(self._layers_below_on_disk)).matching(pattern)
        return {layer for name in on_disk for layer in self._layers_below_on_disk[name]}

    def covered(self, named: set[str]) -> list[str]:
        """Returns the layers at or below these names, in the model's order."""
        layers = {layer for name in named for layer in self._layers_below.get(name, ())}
        return sorted(layers, key=lambda layer: self._position[layer])


def served_with_bias(survey: Survey) -> set[str]:
    """Returns a language model's layers that have a bias, and those that vLLM fuses with them.

    vLLM cannot rotate these, so they are rotated only if an override asks for it. The set is empty
    for a model that does not generate text.
    """
    modules = survey.aliases.keys()  # Each nn.Module, once.
    if not any(map(hf.generates, modules)):
        return set()
    biased = {
        name for name in survey.layers if getattr(survey.layer(name), "bias", None) is not None
    }
    for parts in fused_sets(survey.layers).values():
        if not biased.isdisjoint(parts):
            biased.update(parts)
    return biased


def _layers_to_override(
    selection: Selection, pattern: Pattern, reserved: Mapping[str, Reservation]
) -> list[str]:
    """Returns the layers at or below what an override's pattern matches.

    `reserved` has the layers that are converted only on request. One that `must_be_named` counts
    only if the pattern matches the layer itself, so an override for "model" leaves
    "model.embed_tokens" alone.
    """
    matched_names = selection.named(pattern)
    layers = []
    for name in selection.covered(matched_names):
        is_matched_itself = not matched_names.isdisjoint(selection.spellings[name])
        must_be_named = name in reserved and reserved[name].must_be_named
        if is_matched_itself or not must_be_named:
            layers.append(name)
    return layers


def _without_rotation(choice: Choice) -> Choice:
    return choice | {"rotate": None}


def _override_choices(
    selection: Selection,
    overrides: Mapping[Pattern, object],
    default: Choice,
    reserved: Mapping[str, Reservation],
    biased: set[str],
) -> dict[str, Choice]:
    """Returns the choice of each layer that an override covers. The last such override wins.

    An override takes the options that it lacks from `default`. The `biased` layers, which vLLM
    cannot rotate because of a bias, do not take the default's rotation. `reserved` has the layers
    that are converted only on request.
    """
    choices: dict[str, Choice] = {}
    for pattern, override in overrides.items():
        with naming(f"The override for {pattern}"):
            choice_if_unbiased = _overridden(default, override)
            choice_if_biased = _overridden(_without_rotation(default), override)
        for name in _layers_to_override(selection, pattern, reserved):
            choice = choice_if_biased if name in biased else choice_if_unbiased
            # An override of None leaves the layer alone.
            choices[name] = choice if choice["scheme"] else {"reason": SKIPPED}
    return choices


def _with_tied_layers(survey: Survey, overridden: dict[str, Choice]) -> dict[str, Choice]:
    """Returns the overridden layers' choices, extended to the layers that share their weights.

    So an override for lm_head applies to a tied embedding too, unless that has its own override.
    """
    inherited = {}
    for name, choice in overridden.items():
        for holder in survey.tie(name):  # Each name under which the model has this weight.
            if holder in survey.layers:
                inherited[holder] = choice
    return inherited | overridden


def choose(
    survey: Survey,
    default: Choice,
    skip: object,
    overrides: object,
    reserved: Mapping[str, Reservation],
) -> tuple[dict[str, Choice], list[str], list[Pattern]]:
    """Returns each layer's choice, the modules that `skip` names, and the patterns tried.

    `reserved` has the layers that are converted only on request, such as embeddings. From weakest
    to strongest, a layer's choice comes from `default`, `reserved`, `overrides` and `skip`.

    `default` is the choice for a layer that nothing else names. `skip` is one pattern or several,
    and `overrides` maps patterns to a scheme, a dict of options or None. Each returned pattern
    records whether it matched, for `report`.
    """
    if not isinstance(overrides, Mapping):
        raise ArgumentError(f"overrides maps patterns to schemes, but is {overrides!r}.")
    selection = Selection(survey)
    skip_patterns = patterns(skip)
    override_by_pattern = {Pattern(given): override for given, override in overrides.items()}

    choices = dict.fromkeys(survey.layers, default)
    # vLLM cannot rotate a layer that has a bias, so the default leaves those unrotated.
    biased = served_with_bias(survey) if default.get("rotate") else set()
    choices |= dict.fromkeys(biased, _without_rotation(default))
    for name, reservation in reserved.items():
        choices[name] = {"reason": reservation.reason}
    overridden = _override_choices(selection, override_by_pattern, default, reserved, biased)
    choices |= _with_tied_layers(survey, overridden)

    # `skip` comes last. It covers the modules that it matches, and all the layers below them.
    skipped = {name for pattern in skip_patterns for name in selection.named(pattern)}
    for name in selection.covered(skipped):
        choices[name] = {"reason": SKIPPED}
    return choices, sorted(skipped), [*skip_patterns, *override_by_pattern]


def _left_alone(entry: LayerPlan, layer: nn.Module, reason: str) -> LayerPlan:
    """Returns the entry with the reason why its layer is not converted now.

    If the layer was converted earlier, the reason says so, as in "skipped, and stays fp8".
    """
    earlier_entry = layer_plans_of(layer).get(entry.weight)
    if earlier_entry:
        reason += f", and stays {earlier_entry.scheme}"
    return replace(entry, reason=reason)


def _decided(survey: Survey, name: str, choice: Choice) -> LayerPlan:
    """Returns the layer's entry with the choice applied, or with the reason why it is not.

    The input scheme is dropped for a layer that multiplies no input of its own, such as an
    embedding. The rotation is dropped for any layer that cannot be rotated.
    """
    entry = survey.layers[name]
    layer = survey.layer(name)
    if entry.reason:  # The layer cannot be converted.
        return _left_alone(entry, layer, entry.reason)
    if not choice.get("scheme"):
        return _left_alone(entry, layer, choice.get("reason") or SKIPPED)

    # MultiheadAttention reads its output projection's weight, and never calls that layer.
    is_only_read = isinstance(survey.modules[parent_of(entry.module)], nn.MultiheadAttention)
    is_plain_dtype = not isinstance(choice["scheme"], Scheme)
    if is_only_read and is_plain_dtype:
        return replace(entry, reason="MultiheadAttention needs it in its own dtype")

    kind = kind_of(layer)  # Its `takes_inputs` says whether we run the layer's product ourselves.
    if is_only_read or kind is None or not kind.takes_inputs:
        choice = choice | {"activations": None, "rotate": None}
    decided = replace(entry, **choice)
    is_untied = len(survey.tie(name)) == 1
    # `takes_rotation`: it is a quantized matrix, with a multiple of the rotation's size as inputs.
    can_be_rotated = decided.takes_rotation and is_untied
    return decided if can_be_rotated else replace(decided, rotate=None)


def _unconverted_sharers(survey: Survey, name: str, layers: dict[str, LayerPlan]) -> list[str]:
    """Returns the names under which unconverted modules hold a tensor that this layer converts.

    An example is an embedding that is left alone and is tied to the layer `name`. Quantizing
    changes only the weight, but a plain dtype also casts the other parameters.
    """

    def is_converted(holder: str) -> bool:
        return holder in layers and layers[holder].scheme is not None

    entry = layers[name]
    sharers = [holder for holder in survey.tie(name) if not is_converted(holder)]
    if entry.is_quantized:
        return sharers
    # The layer gets a plain dtype, so the holders of its bias and other parameters count too.
    for parameter in parameters_of(survey.layer(name)).values():
        if parameter is None:
            continue
        for holder in survey.holders.get(id(parameter), ()):
            # A holder is a layer's name for its weight, or else a parameter's, such as "fc.bias".
            owner = holder if holder in layers else parent_of(holder)
            is_in_this_layer = parent_of(holder) == entry.module
            if not is_in_this_layer and not is_converted(owner):
                sharers.append(holder)
    return sharers


def decide(survey: Survey, choices: dict[str, Choice]) -> dict[str, LayerPlan]:
    """Returns each layer's entry. A tensor is converted only if all the layers that hold it are."""
    layers = {name: _decided(survey, name, choice) for name, choice in choices.items()}
    for name, entry in list(layers.items()):
        if entry.scheme is None:
            continue
        if sharers := _unconverted_sharers(survey, name, layers):
            # The survey's entry is the one that leaves the layer unconverted.
            layers[name] = replace(survey.layers[name], reason=f"tied to {shown(sharers[0])}")
    return layers


def _members_of_groups(matches: list[list[str]], layers: dict[str, LayerPlan]) -> list[list[str]]:
    """Splits the layers that one list of patterns matched into groups, each to share one scale.

    `matches` has the layers of each pattern. If no pattern has more than one, they form one group.
    Otherwise they are grouped by parent: [["a.q", "b.q"], ["a.k", "b.k"]] gives
    [["a.q", "a.k"], ["b.q", "b.k"]]. A layer with no scale for its whole tensor is left out.
    """
    is_one_group = all(len(names) <= 1 for names in matches)
    members_by_parent = defaultdict(list)
    for name in itertools.chain.from_iterable(matches):
        scheme = layers[name].scheme
        has_tensor_scale = isinstance(scheme, Scheme) and can_be_static(scheme)
        if has_tensor_scale:
            parent = "" if is_one_group else parent_of(name)
            members_by_parent[parent].append(name)
    return list(members_by_parent.values())


def grouped(
    survey: Survey, layers: dict[str, LayerPlan], groups: Iterable[object]
) -> tuple[dict[str, LayerPlan], list[Pattern]]:
    """Returns the layers with their groups set, and the patterns tried.

    Each of `groups` is a list of patterns. If none of them matches more than one layer, the matches
    form one group. Otherwise they form one under each parent module, so ["q", "k", "v"] gives a
    group in each attention. Only a layer whose scheme has a scale for the whole tensor joins a
    group. A group is named for its first layer.
    """
    selection = Selection(survey)
    layers = dict(layers)
    tried = []
    for group in groups:
        if isinstance(group, str) or not isinstance(group, Sequence):
            raise ArgumentError(
                f"groups is a list of lists, such as [['q', 'k', 'v']], not {groups!r}."
            )
        group_patterns = patterns(group)
        tried += group_patterns
        # For each pattern, the layers at or below the modules that it matches.
        matches = [selection.covered(selection.named(pattern)) for pattern in group_patterns]
        for members in _members_of_groups(matches, layers):
            for name in members:
                layers[name] = replace(layers[name], group=members[0])
    return layers, tried


def unrotated(layers: Mapping[str, LayerPlan], choices: Mapping[str, Choice]) -> list[str]:
    """Returns a note if some quantized layers cannot take the rotation that was asked for."""
    names = [
        name
        for name, entry in layers.items()
        if entry.is_quantized and choices[name].get("rotate") and not entry.rotate
    ]
    if not names:
        return []
    return [
        "Only an untied linear layer whose inputs are a multiple of the rotation's size is "
        f"rotated, so these are not: {titles(names)}."
    ]


def unrotated_for_bias(survey: Survey, layers: Mapping[str, LayerPlan]) -> list[str]:
    """Returns a note if some quantized layers are not rotated because of a bias."""
    biased = served_with_bias(survey)
    names = [
        name
        for name, entry in layers.items()
        if name in biased and entry.is_quantized and not entry.rotate
    ]
    if not names:
        return []
    return [
        f"vLLM cannot rotate a layer that has a bias, so these are not rotated: {titles(names)}. "
        'An override such as {"rotate": 32} rotates them.'
    ]


def coarse_scales(layers: Mapping[str, LayerPlan]) -> list[str]:
    """Returns a note if values of four bits or fewer get one scale for a whole tensor."""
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


def _is_skipped(name: str, skipped: list[str]) -> bool:
    """Returns whether the name is at or below one of the `skipped` modules."""
    return not set(lineage(name)).isdisjoint(skipped)


def _hooked_layers_note(survey: Survey, skipped: list[str]) -> list[str]:
    """Returns a note if hooks keep some layers outside the `skipped` modules unconverted."""
    hooked = [
        name
        for name, entry in survey.layers.items()
        if entry.reason == FORWARD_REPLACED and not _is_skipped(name, skipped)
    ]
    if not hooked:
        return []
    return [f"Not converted, since a hook has replaced the forward: {titles(hooked)}."]


def _large_weights_note(survey: Survey, skipped: list[str]) -> list[str]:
    """Returns a note if large weights outside the `skipped` modules are in no convertible layer."""
    large_names = []
    for name, parameter in survey.others.items():
        is_large = not nn.parameter.is_lazy(parameter) and parameter.numel() >= _LARGE
        if is_large and not _is_skipped(name, skipped):
            large_names.append(name)
    if not large_names:
        return []
    first, *others = large_names
    owner_class = type(survey.modules[parent_of(first)]).__name__
    more = f", and so do {len(others)} more like it" if others else ""
    return [
        f"The large weight {first} of {owner_class} stays unconverted{more}. "
        "models.register_layer adds a kind of layer."
    ]


def report(
    survey: Survey, tried: list[Pattern], skipped: list[str], more_notes: Sequence[str] = ()
) -> tuple[str, ...]:
    """Warns of what the user probably did not intend, and returns the warnings.

    It warns of each `tried` pattern that matched nothing, and gives each of `more_notes`. Outside
    the `skipped` modules, it also warns of hooked layers and large weights that stay unconverted.
    """
    notes = [f"{pattern} matches nothing in the model." for pattern in tried if not pattern.matched]
    notes += more_notes
    notes += _hooked_layers_note(survey, skipped)
    notes += _large_weights_note(survey, skipped)
    for note in notes:
        # Level 4 is the user's call of `models.plan`.
        warnings.warn(note, stacklevel=4)
    return tuple(notes)
