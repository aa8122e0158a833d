"""Smooths, measures and rounds the layers of one stage, on the unconverted model's inputs.

A stage is the modules whose weights are in memory together: the whole model, or one block. The
`source` reads the unconverted tensors, from the model or from a checkpoint. An entry is a weight's
LayerPlan.
"""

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
    not_smoothed: list[str]  # The norms and layers whose smoothing would have changed an output.


class _SmoothedSource:
    """Reads tensors from a source, and smooths those that the smoothing changes."""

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
    """Returns the weights of each scale-sharing group that has a layer outside this stage.

    They must not be smoothed, since another stage finds the group's scale from their old values.
    """
    groups_elsewhere = {
        entry.group for entry in layers.values() if entry.module not in stage.modules
    }
    groups_elsewhere.discard(None)  # It stands for the layers that are in no group.
    return {entry.tensor_name for entry in layers.values() if entry.group in groups_elsewhere}


def _smoothed_parameters(
    source: Source, smoothing: Smoothing, quantized: Container[str]
) -> dict[str, Tensor]:
    """Returns the new values of the smoothed parameters, such as the weights of norms.

    Those named in `quantized` are left out, as they were smoothed before rounding. The others keep
    the dtype that the source gives them, and tied parameters get the same tensor.
    """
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
    """Finds the smoothing of the stage's layers, which leaves the parameters in `fixed` alone.

    Returns it with the norms and layers that were left out because smoothing changed an output.
    """
    # A quantized product such as a * b has static scales that were found without smoothing. So if
    # the plan quantizes any operator, no smoothing scale may pass through a product.
    has_operators = any(entry.activations for entry in plan.operators.values())
    unchangeable = {*fixed, *_in_groups_across_stages(stage, layers)}
    return find_smoothing(
        stage, _layers_in(stage, layers), unchangeable, through_products=not has_operators
    )


def _uncalibrated_caches(stage: Stage, plan: Plan) -> list[str]:
    """Returns the modules of the stage whose KV cache has no range yet."""
    return [
        name
        for name, cache in plan.caches.items()
        if name in stage.modules and cache.key_amax is None
    ]


def _needing_ranges(layers: Mapping[str, LayerPlan], smoothing: Smoothing) -> dict[str, LayerPlan]:
    """Returns the layers whose input has a scale for the whole tensor, but no valid range yet."""
    needing = {}
    for name, entry in layers.items():
        # Smoothing changes an input, so a range that was found earlier no longer holds for it.
        has_valid_range = entry.input_range and name not in smoothing.input_scales
        if can_be_static(entry.activations) and not has_valid_range:
            needing[name] = entry
    return needing


def _quantized_weights(
    layers: Mapping[str, LayerPlan],
    pieces: dict[str, list[QuantizedTensor]],
    conversion: Conversion,
) -> dict[str, Value]:
    """Returns the layers' weights by their tensors' names, joined from GPTQ's `pieces`.

    Pieces are removed as they are joined, so that they are freed. A weight that had no Hessian,
    such as an embedding, is rounded now.
    """
    tensors: dict[str, Value] = {}
    for name, entry in layers.items():
        if entry.tied_to is None:  # A tied weight is stored once, under its first layer.
            parts = pieces.pop(name, None) or [conversion.quantized(name)]
            tensors[entry.tensor_name] = parts[0] if len(parts) == 1 else cat(parts)
    return tensors


def calibrated_stage(
    stage: Stage,
    source: Source,
    plan: Plan,
    layers: Mapping[str, LayerPlan],
    smooth: bool,
    fixed: Collection[str],
) -> CalibratedStage:
    """Smooths the stage if asked to, rounds its weights by GPTQ, and finds its static ranges.

    Only those of `layers` that are in the stage count, and the model is not changed. `fixed` names
    the parameters that smoothing must leave alone. If the stage has neither a layer nor an
    uncalibrated KV cache, no batch is run and the result is empty.
    """
    stage_layers = _layers_in(stage, layers)
    uncalibrated_caches = _uncalibrated_caches(stage, plan)
    if not stage_layers and not uncalibrated_caches:
        return CalibratedStage(
            tensors={},
            reached=[],
            input_ranges={},
            cache_amax={},
            is_smoothed=False,
            not_smoothed=[],
        )

    smoothing = Smoothing()
    not_smoothed: list[str] = []
    if smooth:
        smoothing, not_smoothed = _smoothing_in(stage, plan, layers, fixed)

    needing_ranges = _needing_ranges(stage_layers, smoothing)
    range_observer = RangeObserver(stage.runner, needing_ranges, uncalibrated_caches, smoothing)
    reach_observer = ReachObserver(stage.runner, stage_layers)
    # `headroom` raises a group's global scale, so that GPTQ can raise the scales of its blocks.
    conversion = Conversion(_SmoothedSource(source, smoothing), layers, headroom=True)
    # What GPTQ made of each weight. A stack of experts may come in several pieces.
    pieces: dict[str, list[QuantizedTensor]] = defaultdict(list)

    def run_gptq(name: str, hessian: Tensor, experts: slice) -> None:
        smoothed_hessian = smoothing.smoothed_hessian(name, hessian)
        pieces[name].append(conversion.quantized(name, experts, smoothed_hessian))

    # This runs the batches, and calls `run_gptq` for each Hessian. The observers see the first
    # pass.
    each_hessian(stage, stage_layers, run_gptq, alongside=[range_observer, reach_observer])
    unreached = set(reach_observer.unreached())
    reached = [name for name in stage_layers if name not in unreached]

    quantized = {name: stage_layers[name] for name in reached if stage_layers[name].is_quantized}
    tensors = _quantized_weights(quantized, pieces, conversion)
    quantized_tensor_names = {entry.tensor_name for entry in quantized.values()}
    tensors |= _smoothed_parameters(source, smoothing, quantized_tensor_names)
    input_ranges = range_observer.input_ranges()
    caches = range_observer.caches()
    return CalibratedStage(
        tensors=tensors,
        reached=reached,
        input_ranges=input_ranges,
        cache_amax={name: (cache.key_amax, cache.value_amax) for name, cache in caches.items()},
        is_smoothed=bool(smoothing.input_scales),
        not_smoothed=not_smoothed,
    )
