"""Plan: what becomes of each layer of a model.

A choice is what was asked for one layer, as a dict of options. An entry is the LayerPlan that
results. An operator is a functional call, such as "block:add#0", the first add in "block". A survey
lists a model's layers. The lineage of "mlp.fc" is "", "mlp" and "mlp.fc".
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError, naming
from dtype_bridge.graphs.support import Support
from dtype_bridge.layouts.publishers import read_quantization
from dtype_bridge.models.plans import (
    caches,
    choices,
    gpu_support,
    hf_choices,
    plan_file,
    plan_table,
)
from dtype_bridge.models.plans.entries import (
    SKIPPED,
    CachePlan,
    LayerPlan,
    OperatorPlan,
    Target,
    caller_and_kind,
)
from dtype_bridge.models.plans.inventory import Reservation, Survey
from dtype_bridge.models.plans.patterns import Names, patterns
from dtype_bridge.models.plans.shared_scales import sharing_scales
from dtype_bridge.plumbing.json_files import PathLike, as_path, read_json, write_whole
from dtype_bridge.plumbing.module_names import lineage, shown
from dtype_bridge.plumbing.tables import titles
from dtype_bridge.tensors.schemes import Scheme


@dataclass(frozen=True, repr=False, kw_only=True)
class Plan:
    """Made by `plan`, `Plan.from_hf_config`, `Plan.load` and `calibrate`."""

    layers: dict[str, LayerPlan]
    operators: dict[str, OperatorPlan] = field(default_factory=dict)
    caches: dict[str, CachePlan] = field(default_factory=dict)  # By attention module.
    notes: tuple[str, ...] = ()
    # What `calibrate` gives to functional operators, and the modules in which it leaves them.
    scheme: Target | None = None
    activations: Scheme | None = None
    skipped: tuple[str, ...] = ()
    # For each module that calls operators, the sequences that it called, as ("add()", "add()").
    paths: dict[str, tuple[tuple[str, ...], ...]] = field(default_factory=dict)
    other_bytes: int = 0  # Of the parameters and buffers that are in no entry.

    def __post_init__(self) -> None:
        """Raises unless the layers that share a weight or a scale agree on its scheme and rule.

        It also raises for a layer that is tied to one that the plan lacks.
        """
        first_with_weight: dict[str, str] = {}  # By the weight's name.
        first_in_group: dict[str, str] = {}  # By the name of a group, which shares a scale.
        for name, entry in self.layers.items():
            if entry.tied_to is not None and entry.tied_to not in self.layers:
                raise ArgumentError(f"{name} is tied to {entry.tied_to}, which is not in the plan.")
            weight_name = name if entry.tied_to is None else entry.tied_to
            other_name = first_with_weight.setdefault(weight_name, name)
            self._check_same_scheme(name, other_name, shared="weight")
            if entry.is_quantized and entry.group is not None:
                other_name = first_in_group.setdefault(entry.group, name)
                self._check_same_scheme(name, other_name, shared="scale")

    def _check_same_scheme(self, name: str, other_name: str, shared: str) -> None:
        """Raises unless two layers that share a "weight" or a "scale" have one scheme and rule."""
        entry = self.layers[name]
        other = self.layers[other_name]
        if (other.scheme, other.scale_rule) != (entry.scheme, entry.scale_rule):
            raise ArgumentError(
                f"{name} shares its {shared} with {shown(other_name)}, so they need the "
                f"same scheme and scale_rule, not {entry.scheme} and {other.scheme}."
            )

    @property
    def nbytes(self) -> int:
        """The bytes of all the parameters and buffers that the converted model holds."""
        entries = [*self.layers.values(), *self.operators.values(), *self.caches.values()]
        return self.other_bytes + sum(entry.nbytes for entry in entries)  # type: ignore[attr-defined]

    def without(self, *skip: str | Iterable[str]) -> "Plan":
        """Returns the same plan and calibration, with these layers and operators unconverted.

        Each of `skip` is a pattern, or a list of them. A pattern covers all that lies below the
        module that it matches, and the layers tied to those. Raises if a pattern matches nothing in
        the plan.
        """
        matched_names = _names_matching(self, skip)
        layers = _skip_layers(self.layers, matched_names)
        operators = _skip_operators(self.operators, matched_names)
        return replace(self, layers=layers, operators=operators)

    def save(self, path: PathLike) -> None:
        """Writes JSON that a person can edit."""
        write_whole(as_path(path), plan_file.to_text(vars(self)))

    @classmethod
    def load(cls, path: PathLike) -> "Plan":
        """Reads a plan that `save` wrote. Raises ArgumentError if the file is no valid plan."""
        from dtype_bridge.models.plans import plan_schema  # pydantic is slow to import.

        content = read_json(as_path(path))
        with naming(str(path)):
            fields = plan_schema.plan_fields(content)
        return cls(**fields)

    @classmethod
    def from_hf_config(cls, config: object, model: nn.Module) -> "Plan":
        """Makes a plan from an fp8, compressed-tensors, modelopt or mxfp4 quantization config.

        `config` is a file, a checkpoint's folder, a dict or a transformers object.
        """
        recipe = read_quantization(config)
        survey = Survey(model)
        # The absent targets are the modules that the config names and the model lacks.
        layer_choices, absent_targets = hf_choices.choices_for(recipe, survey)
        # Only the first absent target is reported.
        notes = [f"The config's target {name} is not in the model." for name in absent_targets[:1]]
        # The layers that vLLM fuses, such as q_proj, k_proj and v_proj, get one global scale.
        layers = sharing_scales(choices.decide(survey, layer_choices))
        # `report` warns of these notes, and of any hooked layers or large unconverted weights.
        warned_notes = choices.report(survey, tried=[], skipped=[], more_notes=notes)
        cache_notes = ("The config's KV cache scheme is not applied.",) if recipe.kv_cache else ()
        return cls(
            layers=layers,
            notes=warned_notes + recipe.notes + cache_notes,
            other_bytes=survey.other_bytes,
        )

    def check(self, gpu: object = None, rows: int = 1) -> dict[str, Support]:
        """Returns how a GPU would run each converted layer on `rows` rows. It prints as a table."""
        return gpu_support.of_layers(self.layers, gpu, rows)

    def __repr__(self) -> str:
        return plan_table.table(
            self.layers, self.operators, self.caches, self.other_bytes, self.notes
        )


def _names_matching(plan: Plan, skip: Iterable[str | Iterable[str]]) -> set[str]:
    """Returns the layers, the operators and the modules above them that the patterns match.

    Each of `skip` is a pattern, or a list of them. Raises if a pattern matches nothing.
    """
    skip_patterns = [pattern for given in skip for pattern in patterns(given)]
    # The caller of the operator "block:add#0" is the module "block".
    callers = [caller_and_kind(name)[0] for name in plan.operators]
    names = list(plan.operators)
    for name in (*plan.layers, *callers):
        names += lineage(name)
    known_names = Names(dict.fromkeys(names))

    matched_names: set[str] = set()
    for pattern in skip_patterns:
        matched_names |= known_names.matching(pattern)
        if not pattern.matched:
            raise ArgumentError(f"{pattern} matches no name in the plan.")
    return matched_names


def _is_at_or_below(name: str, modules: set[str]) -> bool:
    return not modules.isdisjoint(lineage(name))


def _skip_layers(layers: dict[str, LayerPlan], matched_names: set[str]) -> dict[str, LayerPlan]:
    """Returns a copy that skips the layers at or below these names, and those tied to them."""
    # A weight goes by the first layer that holds it, so tied layers have the same name here.
    weight_of = {name: entry.tied_to or name for name, entry in layers.items()}
    skipped_weights = {weight_of[name] for name in layers if _is_at_or_below(name, matched_names)}
    result = dict(layers)
    for name, entry in layers.items():
        if weight_of[name] in skipped_weights:
            reason = entry.reason or SKIPPED
            result[name] = replace(entry, scheme=None, scale_rule=None, rotate=None, reason=reason)
    return result


def _skip_operators(
    operators: dict[str, OperatorPlan], matched_names: set[str]
) -> dict[str, OperatorPlan]:
    """Returns a copy that skips the operators that are named, or called at or below these names."""
    result = dict(operators)
    for name, operator in operators.items():
        caller, _ = caller_and_kind(name)
        if name in matched_names or _is_at_or_below(caller, matched_names):
            result[name] = replace(operator, activations=None, reason=SKIPPED)
    return result


def reasons_to_leave(plan: Plan) -> list[str]:
    """Returns a sentence for each reason why some of the plan's layers are not converted."""
    names_by_reason = defaultdict(list)
    for name, entry in plan.layers.items():
        if entry.scheme is None:
            names_by_reason[entry.reason].append(name)
    return [f"{titles(names)}: {reason}." for reason, names in names_by_reason.items()]


class PlanOptions(NamedTuple):
    """The arguments of `plan` after the scheme."""

    skip: Iterable[str | type] | str | type | None = ()
    overrides: Mapping[Any, Any] | None = None
    activations: object = None
    compute: object = None
    scale_rule: str | None = None
    embeddings: bool = False
    groups: Iterable[Sequence[str]] = ()
    share_fused: bool = True
    rotate: int | None = None
    kv_cache: object = None

    def classes(self) -> list[type]:
        """Returns the classes that `skip` and `overrides` name."""
        overridden = list(self.overrides) if isinstance(self.overrides, Mapping) else []
        given = [pattern.given for pattern in (*patterns(self.skip), *patterns(overridden))]
        return [each for each in given if isinstance(each, type)]

    def default_choice(self, scheme: object) -> choices.Choice:
        """Returns what a layer gets unless it is skipped or overridden. Raises for a bad name."""
        return choices.choice_of(
            {
                "scheme": scheme,
                "activations": self.activations,
                "compute": self.compute,
                "scale_rule": self.scale_rule,
                "rotate": self.rotate,
            }
        )

    def check_unused(self) -> None:
        """Raises if any option is set, since none can be applied to a finished Plan."""
        defaults = PlanOptions()
        given = [
            name
            for name, value, default in zip(self._fields, self, defaults, strict=True)
            # Every empty value counts as unset, and share_fused counts as set when it is False.
            if bool(value) != bool(default)
        ]
        if given:
            raise ArgumentError(
                f"Give {', '.join(given)} to models.plan: a Plan is already decided."
            )


def plan_for(
    survey: Survey,
    scheme: object,
    options: PlanOptions,
    reserved: Mapping[str, Reservation] | None = None,
) -> Plan:
    """Returns the plan for this scheme and these options, and warns of each of its notes.

    `reserved` has the layers that are converted only if an override asks for them. By default they
    are those of `survey.reservations`, such as embeddings and routers.
    """
    if scheme is None and not options.overrides:
        raise ArgumentError("With no scheme and no overrides, nothing would be converted.")
    default = options.default_choice(scheme)
    if reserved is None:
        reserved = survey.reservations(options.embeddings)

    layer_choices, skipped_modules, tried_patterns = choices.choose(
        survey, default, skip=options.skip, overrides=options.overrides or {}, reserved=reserved
    )
    layers = choices.decide(survey, layer_choices)  # Drops what a layer cannot take.
    # The layers of each of the user's groups share one tensor-level scale.
    layers, group_patterns = choices.grouped(survey, layers, options.groups or ())
    cache_plans = caches.planned(survey, options.kv_cache)

    notes = choices.coarse_scales(layers)
    notes += choices.unrotated(layers, layer_choices)
    if options.rotate:
        notes += choices.unrotated_for_bias(survey, layers)
    # `report` adds notes of its own, such as of patterns that matched nothing, and warns of all.
    warned_notes = choices.report(
        survey, tried=tried_patterns + group_patterns, skipped=skipped_modules, more_notes=notes
    )

    if options.share_fused:
        # The layers that vLLM fuses, such as q_proj, k_proj and v_proj, get one global scale.
        layers = sharing_scales(layers)
    return Plan(
        layers=layers,
        caches=cache_plans,
        notes=warned_notes,
        scheme=default["scheme"],
        activations=default["activations"],
        skipped=tuple(skipped_modules),
        other_bytes=survey.other_bytes,
    )


def plan(
    model: nn.Module,
    scheme: object,
    skip: Iterable[str | type] | str | type | None = (),
    overrides: Mapping[Any, Any] | None = None,
    activations: object = None,
    compute: object = None,
    scale_rule: str | None = None,
    *,
    embeddings: bool = False,
    groups: Iterable[Sequence[str]] = (),
    share_fused: bool = True,
    rotate: int | None = None,
    kv_cache: object = None,
) -> Plan:
    """Decides each layer's scheme, or why it is left alone. A meta-device model is enough.

    `scheme` is a scheme or a plain dtype. `overrides` maps a pattern to another, to None, or to a
    dict of this function's `scheme`, `activations`, `compute`, `scale_rule` and `rotate`; the
    last match wins, and `skip` wins over all. The layers of each of `groups` share a tensor-level
    scale. With `share_fused`, the layers that vLLM fuses share their global scale too.

    `rotate` is the size of a block Hadamard transform of each linear layer's input and weight.
    `kv_cache="fp8"` quantizes the keys and values, with scales that calibration finds.
    """
    options = PlanOptions(
        skip=skip,
        overrides=overrides,
        activations=activations,
        compute=compute,
        scale_rule=scale_rule,
        embeddings=embeddings,
        groups=groups,
        share_fused=share_fused,
        rotate=rotate,
        kv_cache=kv_cache,
    )
    return plan_for(Survey(model), scheme, options)
