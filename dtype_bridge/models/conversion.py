"""convert and restore."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError, suggest
from dtype_bridge.models.derived import original_class
from dtype_bridge.models.kinds import kind_of
from dtype_bridge.models.plans import plan as planning
from dtype_bridge.models.plans.entries import LayerPlan, Range, can_be_static, naming, shown
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.plans.survey import Survey, check_model, held, label
from dtype_bridge.models.progress import progress
from dtype_bridge.models.runtime import installation as installing
from dtype_bridge.models.runtime import scripts as scripting
from dtype_bridge.models.runtime.layers import Converted
from dtype_bridge.models.stored import Stored
from dtype_bridge.tensors.schemes import Scheme

Model = TypeVar("Model", bound=nn.Module)


def _check_layer(name: str, entry: LayerPlan, plan: Plan, survey: Survey) -> None:
    if name not in survey.layers:
        raise ArgumentError(f"The model has no such layer. {suggest(name, list(survey.layers))}")
    actual, facts = survey.layers[name], ("module", "weight", "shape", "out_axes", "in_axis")
    if actual.reason:
        raise ArgumentError(f"It cannot be converted: {actual.reason}.")
    for fact in facts:
        if (planned := getattr(entry, fact)) != (real := getattr(actual, fact)):
            raise ArgumentError(f"Its {fact} is {planned} in the plan, but {real} in the model.")
    for other in survey.tie(name):
        if other not in plan.layers or plan.layers[other].scheme != entry.scheme:
            raise ArgumentError(
                f"Its weight is tied to {shown(other)}, which needs the same scheme."
            )
    kind = kind_of(original_class(survey.modules[entry.module]))
    assert kind is not None
    siblings = [plan.layers.get(label(entry.module, weight)) for weight in kind.weights]
    if len({e and (e.is_quantized or e.scheme) for e in siblings}) > 1:
        raise ArgumentError("The weights of one layer are all quantized, or all of one dtype.")
    if entry.activations is not None and kind.bind is None:
        raise ArgumentError(f"Only the weights of a {entry.type} are quantized, not its inputs.")
    if entry.is_fused and not any(
        entry.module in p for paths in plan.paths.values() for p in paths
    ):
        raise ArgumentError("Only calibration can tell that its norm or relu may be fused.")
    if entry.is_fused and entry.norm is not None:
        variance = getattr(survey.modules.get(entry.norm), "running_var", None)
        if variance is None or len(variance) != entry.shape[entry.out_axes[0]]:
            raise ArgumentError(f"{entry.norm} is no batch norm that can be folded into it.")


def check_fit(plan: Plan, survey: Survey) -> dict[str, LayerPlan]:
    """The entries that convert something, once it is clear that they are this model's."""
    chosen = {name: entry for name, entry in plan.layers.items() if entry.scheme is not None}
    for name, entry in chosen.items():
        with naming(shown(name)):
            _check_layer(name, entry, plan, survey)
    return chosen


def norm_of(entry: LayerPlan, survey: Survey) -> nn.Module | None:
    return None if entry.norm is None else survey.modules.get(entry.norm)


def group_ranges(chosen: dict[str, LayerPlan], survey: Survey) -> dict[str, Range | None]:
    """For each layer, the range that its group's scale must cover. Every weight is checked."""
    spans: dict[str | None, Range] = {}
    for name, entry in chosen.items():
        with naming(shown(name)):
            values, _ = installing.folded(
                survey.modules[entry.module], entry, norm_of(entry, survey)
            )
            low, high = installing.extremes(values, entry)
        old = spans.get(entry.group, (low, high))
        spans[entry.group] = min(low, old[0]), max(high, old[1])
    return {
        name: spans[e.group]
        if e.group is not None and isinstance(e.scheme, Scheme) and can_be_static(e.scheme)
        else None
        for name, e in chosen.items()
    }


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back, so that it cannot leave a model half changed."""
    if threading.current_thread() is not threading.main_thread() or not signal.getsignal(
        signal.SIGINT
    ):
        yield
        return
    pending = []
    before = signal.signal(signal.SIGINT, lambda *_: pending.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
    if pending:
        signal.raise_signal(signal.SIGINT)


def _parts(
    name: str, entry: LayerPlan, survey: Survey, shared: Range | None, ties: dict[str, Stored]
) -> installing.Parts:
    """Changes nothing in the model."""
    with naming(shown(name)):
        layer, actual = survey.modules[entry.module], survey.layers[name]
        values, parts = installing.folded(layer, entry, norm_of(entry, survey))
        first = name if actual.tied_to is None else actual.tied_to
        if first not in ties:
            ties[first] = installing.weight_part(values, entry, actual.dtype, shared)
            ties[first].trainable = getattr(held(layer, entry.weight), "trainable", True)
        return {entry.weight: ties[first]} | parts | installing.input_part(entry, values)


def _make_ordinary(layer: nn.Module, decoded: dict[Stored, nn.Parameter] | None) -> None:
    """`decoded` keeps ties. If it is None, the weights are about to be replaced anyway."""
    if not isinstance(layer, Converted):
        return
    weights: dict[str, nn.Parameter | None] = {}
    for weight in layer.quantized_weights:
        stored = held(layer, weight)
        if decoded is not None and stored not in decoded:
            values = installing.values_of(layer, weight).contiguous()
            decoded[stored] = nn.Parameter(values, stored.trainable)
        weights[weight] = None if decoded is None else decoded[stored]
    installing.uninstall(layer, weights)


def convert(model: Model, plan: Plan | object, **options: Any) -> Model:
    """Converts the model in place, and returns it.

    In place of a plan, give a scheme or a dtype, and any options of `models.plan`.
    """
    if not isinstance(plan, Plan):
        plan = planning.plan(model, plan, **options)
    elif options:
        raise ArgumentError(f"Give {', '.join(options)} to models.plan: a Plan is already decided.")
    survey = Survey(model)
    chosen = check_fit(plan, survey)
    scripts = scripting.scripts(plan, survey)
    by_module: dict[str, dict[str, LayerPlan]] = {}
    for name, entry in chosen.items():
        by_module.setdefault(entry.module, {})[name] = entry
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        progress("Converting", 2 * len(chosen)) as advance,
    ):
        shared = group_ranges(chosen, survey)
        # Old weights are freed as we go and cannot be brought back, so every layer is tried first.
        # The results are kept while they take no more room than the largest weight does.
        ties: dict[str, Stored] = {}
        room = max((entry.held_bytes for entry in survey.layers.values()), default=0)
        for name, entry in chosen.items():
            room -= entry.nbytes
            _parts(name, entry, survey, shared[name], ties if room >= 0 else {})
            advance()
        decoded: dict[Stored, nn.Parameter] = {}
        with uninterrupted():
            scripting.take_down(model)
            for module, entries in by_module.items():
                parts = {n: _parts(n, e, survey, shared[n], ties) for n, e in entries.items()}
                plain = not all(entry.is_quantized for entry in entries.values())
                _make_ordinary(survey.modules[module], decoded if plain else None)
                for name, entry in entries.items():
                    installing.install(survey.modules[module], entry, parts[name])
                    advance()
            scripting.set_up(plan, survey, scripts)
    return model


def restore(model: Model) -> Model:
    """Makes the layers ordinary again, holding the decoded weights, and returns the model."""
    check_model(model)
    decoded: dict[Stored, nn.Parameter] = {}
    with torch.inference_mode(False), uninterrupted():
        scripting.take_down(model)
        for layer in list(model.modules()):
            _make_ordinary(layer, decoded)
    return model
