"""Smooths, measures and rounds the layers of one stage, on the unconverted model's inputs."""

from collections import defaultdict
from collections.abc import Collection, Container, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.layouts.stored import Value, dequantized
from dtype_bridge.models.calibration.hessians import each_hessian
from dtype_bridge.models.calibration.input_ranges import RangeObserver, ReachObserver
from dtype_bridge.models.calibration.runner import Stage
from dtype_bridge.models.calibration.smoothing_scales import find_smoothing
from dtype_bridge.models.layers.smoothing import Smoothing
from dtype_bridge.models.plans.entries import LayerPlan, Range
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.sources import ALL_EXPERTS, Conversion, Source
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import can_be_static
from dtype_bridge.tensors.views.joining import cat


class CalibratedStage(NamedTuple):
    """What calibration makes of a stage. Its fields are plain, so that it can wait on disk."""

    tensors: dict[str, Value]  # Quantized weights and smoothed parameters, by their names.
    reached: list[str]  # The layers.
    input_ranges: dict[str, Range | None]
    cache_amax: dict[str, tuple[float | None, float | None]]  # Of the keys, and of the values.
    is_smoothed: bool
    not_smoothed: list[str]  # The sources whose smoothing would have changed an output.


class _SmoothedSource:
    def __init__(self, source: Source, smoothing: Smoothing) -> None:
        self.survey = source.survey
        self._source = source
        self._smoothing = smoothing
        self._changed = set(smoothing.parameter_names)

    def read(self, name: str, experts: slice = ALL_EXPERTS) -> Value:
        value = self._source.read(name, experts)
        if name not in self._changed:
            return value
        return self._smoothing.applied(name, dequantized(value, torch.float32))


def _in_groups_across_stages(stage: Stage, layers: Mapping[str, LayerPlan]) -> set[str]:
    """Returns the weights whose shared scale another stage needs, which takes them unsmoothed."""
    elsewhere = {entry.group for entry in layers.values() if entry.module not in stage.modules}
    elsewhere.discard(None)
    return {entry.tensor_name for entry in layers.values() if entry.group in elsewhere}


def _smoothed_parameters(
    source: Source, smoothing: Smoothing, quantized: Container[str]
) -> dict[str, Tensor]:
    """Returns the new values of what is smoothed and not quantized. Tied ones get one tensor."""
    by_identity: dict[int, Tensor] = {}
    parameters = {}
    for name in smoothing.parameter_names:
        if name in quantized:
            continue
        identity = id(source.survey.model.get_parameter(name))
        if identity not in by_identity:
            values = dequantized(source.read(name))
            by_identity[identity] = smoothing.applied(name, values).to(values.dtype)
        parameters[name] = by_identity[identity]
    return parameters


def _layers_in(stage: Stage, layers: Mapping[str, LayerPlan]) -> dict[str, LayerPlan]:
    return {name: entry for name, entry in layers.items() if entry.module in stage.modules}


def _smoothing_in(
    stage: Stage, plan: Plan, layers: Mapping[str, LayerPlan], fixed: Collection[str]
) -> tuple[Smoothing, list[str]]:
    """Returns the stage's smoothing, and the sources whose smoothing failed its check."""
    # A product that is quantized itself has static scales, which smoothing would not keep.
    has_operators = any(entry.activations for entry in plan.operators.values())
    unchangeable = {*fixed, *_in_groups_across_stages(stage, layers)}
    return find_smoothing(
        stage, _layers_in(stage, layers), unchangeable, through_products=not has_operators
    )


def calibrated_stage(
    stage: Stage,
    source: Source,
    plan: Plan,
    layers: Mapping[str, LayerPlan],
    smooth: bool,
    fixed: Collection[str],
) -> CalibratedStage:
    """Calibrates those of `layers` that are in the stage. Smoothing changes nothing in `fixed`."""
    own = _layers_in(stage, layers)
    caches = [
        name
        for name, cache in plan.caches.items()
        if name in stage.modules and cache.key_amax is None
    ]
    if not own and not caches:
        return CalibratedStage({}, [], {}, {}, is_smoothed=False, not_smoothed=[])

    smoothing = Smoothing()
    not_smoothed: list[str] = []
    if smooth:
        smoothing, not_smoothed = _smoothing_in(stage, plan, layers, fixed)

    needing_ranges = {
        name: entry
        for name, entry in own.items()
        if can_be_static(entry.activations)
        if not entry.input_range or name in smoothing.input_scales
    }
    ranges = RangeObserver(stage.runner, needing_ranges, caches, smoothing)
    reach = ReachObserver(stage.runner, own)
    conversion = Conversion(_SmoothedSource(source, smoothing), layers, headroom=True)
    pieces: dict[str, list[QuantizedTensor]] = defaultdict(list)

    def run_gptq(name: str, hessian: Tensor, experts: slice) -> None:
        smoothed_hessian = smoothing.smoothed_hessian(name, hessian)
        pieces[name].append(conversion.quantized(name, experts, smoothed_hessian))

    each_hessian(stage, own, run_gptq, alongside=[ranges, reach])
    unreached = set(reach.unreached())
    reached = [name for name in own if name not in unreached]
    quantized = [name for name in reached if own[name].is_quantized]
    tensors: dict[str, Value] = {}
    for name in quantized:
        if own[name].tied_to is None:  # One with no Hessian, such as an embedding, is rounded now.
            parts = pieces.pop(name, None) or [conversion.quantized(name)]
            tensors[own[name].tensor_name] = parts[0] if len(parts) == 1 else cat(parts)
    quantized_tensors = {own[name].tensor_name for name in quantized}
    tensors |= _smoothed_parameters(source, smoothing, quantized_tensors)
    return CalibratedStage(
        tensors,
        reached,
        ranges.input_ranges(),
        {name: (cache.key_amax, cache.value_amax) for name, cache in ranges.caches().items()},
        is_smoothed=bool(smoothing.input_scales),
        not_smoothed=not_smoothed,
    )
