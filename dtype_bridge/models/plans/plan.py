"""Plan: what becomes of each layer of a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.support import Support
from dtype_bridge.models.json_files import PathLike, as_path, read_json, write_whole
from dtype_bridge.models.plans import (
    choices,
    fused,
    hf_choices,
    hf_config,
    plan_file,
    plan_table,
    verdicts,
)
from dtype_bridge.models.plans.entries import (
    LayerPlan,
    OperatorPlan,
    Target,
    naming,
    operator_place,
    shown,
)
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.patterns import Names, lineage, patterns
from dtype_bridge.tensors.schemes import Scheme


@dataclass(frozen=True, repr=False, kw_only=True)
class Plan:
    """Made by `plan`, `Plan.from_hf_config`, `Plan.load` and `calibrate`."""

    layers: dict[str, LayerPlan]
    operators: dict[str, OperatorPlan] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # What `calibrate` gives to functional operators, and the modules in which it leaves them.
    scheme: Target | None = None
    activations: Scheme | None = None
    skipped: tuple[str, ...] = ()
    paths: dict[str, tuple[tuple[str, ...], ...]] = field(default_factory=dict)
    other_bytes: int = 0

    def __post_init__(self) -> None:
        """Layers that share a weight or a scale must agree on it."""
        first: dict[tuple[str, str | None], str] = {}
        for name, entry in self.layers.items():
            if entry.tied_to is not None and entry.tied_to not in self.layers:
                raise ArgumentError(f"{name} is tied to {entry.tied_to}, which is not in the plan.")
            shared: list[Any] = [("weight", name if entry.tied_to is None else entry.tied_to)]
            shared += [("scale", entry.group)] * (entry.is_quantized and entry.group is not None)
            for key in shared:
                other = self.layers[first.setdefault(key, name)]
                if (other.scheme, other.scale_rule) != (entry.scheme, entry.scale_rule):
                    raise ArgumentError(
                        f"{name} shares its {key[0]} with {shown(first[key])}, so they need the "
                        f"same scheme and scale_rule, not {entry.scheme} and {other.scheme}."
                    )

    @property
    def nbytes(self) -> int:
        """The bytes of all the parameters and buffers that the converted model holds."""
        layers = sum(entry.nbytes for entry in self.layers.values())
        return self.other_bytes + layers + sum(entry.nbytes for entry in self.operators.values())

    def without(self, *skip: str | Iterable[str]) -> "Plan":
        """The same plan and calibration, but with these layers and operators left alone."""
        tried = [pattern for given in skip for pattern in patterns(given)]

        places = [*self.layers, *[operator_place(name)[0] for name in self.operators]]
        known = [*self.operators, *[above for name in places for above in lineage(name)]]
        named = set().union(*map(Names(dict.fromkeys(known)).matching, tried))

        def hit(*names: str) -> bool:
            return not named.isdisjoint(names)

        left = {e.tied_to or name for name, e in self.layers.items() if hit(*lineage(name))}
        layers = {
            name: replace(e, scheme=None, scale_rule=None, reason=e.reason or choices.SKIPPED)
            for name, e in self.layers.items()
            if (e.tied_to or name) in left
        }
        operators = {
            name: replace(entry, activations=None, reason=choices.SKIPPED)
            for name, entry in self.operators.items()
            if hit(name, *lineage(operator_place(name)[0]))
        }
        for pattern in tried:
            if not pattern.matched:
                raise ArgumentError(f"{pattern} matches no name in the plan.")
        return replace(self, layers=self.layers | layers, operators=self.operators | operators)

    def save(self, path: PathLike) -> None:
        """Writes JSON that a person can edit."""
        write_whole(as_path(path), plan_file.to_text(vars(self)))

    @classmethod
    def load(cls, path: PathLike) -> "Plan":
        from dtype_bridge.models.plans import plan_schema  # pydantic is slow to import.

        content = read_json(as_path(path))
        with naming(str(path)):
            fields = plan_schema.plan_fields(content)
        return cls(**fields)

    @classmethod
    def from_hf_config(cls, config: Any, model: nn.Module) -> "Plan":
        """From an fp8, compressed-tensors, modelopt or mxfp4 quantization config.

        `config` is a file, a checkpoint's folder, a dict or a transformers object.
        """
        recipe, survey = hf_config.read_recipe(config), Survey(model)
        found, absent = hf_choices.choices_for(recipe, survey)
        notes = [f"The config's target {name} is not in the model." for name in absent[:1]]
        layers = fused.sharing_scales(choices.decide(survey, found))
        told = choices.report(survey, [], [], notes) + recipe.notes
        return cls(layers=layers, notes=told, other_bytes=survey.other_bytes)

    def check(self, gpu: object = None, rows: int = 1) -> dict[str, Support]:
        """How a card would run each converted layer on this many rows. It prints as a table."""
        return verdicts.of_layers(self.layers, gpu, rows)

    def __repr__(self) -> str:
        return plan_table.table(self.layers, self.operators, self.other_bytes, self.notes)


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
) -> Plan:
    """Decides each layer's scheme, or why it is left alone. A meta-device model is enough.

    `scheme` is a scheme or a plain dtype. `overrides` maps a pattern to another, to None, or to a
    dict of this function's `scheme`, `activations`, `compute` and `scale_rule`; the last match
    wins, and `skip` wins over all. The layers of each of `groups` share a tensor-level scale.
    With `share_fused`, the layers that vLLM fuses share their global scale too.
    """
    survey = Survey(model)
    if scheme is None and not overrides:
        raise ArgumentError("With no scheme and no overrides, nothing would be converted.")
    default = choices.choice_of(
        {"scheme": scheme, "activations": activations, "compute": compute, "scale_rule": scale_rule}
    )
    found, skipped, tried = choices.choose(survey, default, skip, overrides or {}, embeddings)
    layers, members = choices.grouped(survey, choices.decide(survey, found), groups or ())
    return Plan(
        layers=fused.sharing_scales(layers) if share_fused else layers,
        notes=choices.report(survey, tried + members, skipped, choices.coarse_scales(layers)),
        scheme=default["scheme"],
        activations=default["activations"],
        skipped=tuple(skipped),
        other_bytes=survey.other_bytes,
    )
