"""The one driver of conversions. It takes a plan from a source to a sink.

The source is where the weights are read, and the sink where the result goes. A model in memory and
a folder are each both. Saving and loading are conversions by an empty plan.

Calibration goes by stages. A stage is the modules whose weights are in memory together: the whole
model, or one of its blocks.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.layouts.stored import Value
from dtype_bridge.models.calibration.block_order import REST
from dtype_bridge.models.calibration.input_ranges import note_on_unreached, with_input_range
from dtype_bridge.models.calibration.runner import Stage
from dtype_bridge.models.calibration.stages import CalibratedStage, calibrated_stage
from dtype_bridge.models.plans.entries import CachePlan, LayerPlan
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.plans.validity import check_fit
from dtype_bridge.models.sources import Conversion, Source
from dtype_bridge.plumbing.tables import titles
from dtype_bridge.tensors.schemes import can_be_static

_LOG = logging.getLogger("dtype_bridge")
_DUMMY_RANGE = 0.0, 1.0
_NOTHING_TO_SMOOTH = "Nothing was smoothed: no norm or layer feeds only linear layers."


class Sink(Protocol):
    def unwritable(self, plan: Plan, conversion: Conversion) -> Collection[str]:
        """Returns the layers that it cannot hold converted. It warns and raises before any work."""

    def write(self, plan: Plan, conversion: Conversion) -> None:
        """Takes all of the result, or else raises and is unchanged."""


class StageResults(Protocol):
    """Where the stages' results wait for the sink. Those of an earlier run may be there."""

    def __contains__(self, stage: str, /) -> bool: ...

    def __getitem__(self, stage: str, /) -> tuple[Any, ...]: ...

    def __setitem__(self, stage: str, result: tuple[Any, ...], /) -> None: ...


def _results_in_memory(job: str) -> contextlib.AbstractContextManager[StageResults]:
    """Returns an empty place for the stages' results, which no later run can resume from."""
    return contextlib.nullcontext(dict[str, tuple[Any, ...]]())


class Calibration(NamedTuple):
    stages: Generator[Stage, None, None]  # Each is calibrated before the next is asked for.
    smooth: bool
    fixed: Collection[str] = ()  # The parameters whose new values the sink could not take.
    # From a description of what is done, to the place for its results.
    results: Callable[[str], contextlib.AbstractContextManager[StageResults]] = _results_in_memory


class Outcome(NamedTuple):
    unreached: tuple[str, ...] = ()  # The layers that stay unquantized, as no batch reached them.
    resumed_blocks: int = 0  # Those that an earlier run had finished.


class _CalibratedTensors(Mapping[str, Value]):
    """The tensors of all stages, each read from its stage's result when it is asked for."""

    def __init__(self, results: StageResults) -> None:
        self._results = results
        self.stage_of: dict[str, str] = {}

    def __getitem__(self, name: str) -> Value:
        return CalibratedStage(*self._results[self.stage_of[name]]).tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self.stage_of

    def __iter__(self) -> Iterator[str]:
        return iter(self.stage_of)

    def __len__(self) -> int:
        return len(self.stage_of)


def _needs_data(entry: LayerPlan) -> bool:
    """Whether calibration has work on this layer: GPTQ, or a static scale for its input."""
    return entry.is_quantized or can_be_static(entry.activations)


def _as_if_calibrated(
    plan: Plan, layers: Mapping[str, LayerPlan]
) -> tuple[Plan, dict[str, LayerPlan]]:
    """Returns the plan and its layers with dummy values for the ranges that calibration finds.

    A sink can then tell, before calibration runs, which inputs and KV caches will have scales.
    """
    caches = dict.fromkeys(plan.caches, CachePlan(key_amax=1.0, value_amax=1.0))
    static_layers = {
        name: replace(entry, input_range=_DUMMY_RANGE)
        for name, entry in layers.items()
        if can_be_static(entry.activations)
    }
    return replace(plan, caches=caches), {**layers, **static_layers}


class _Findings:
    """The results of all stages so far: calibrated layer plans, KV-cache ranges and new tensors."""

    def __init__(self, plan: Plan, layers: Mapping[str, LayerPlan], results: StageResults) -> None:
        # Both begin with what needs no data, and `add` puts in what a stage has reached.
        self.layers = {name: entry for name, entry in layers.items() if not _needs_data(entry)}
        self.caches = {
            name: cache for name, cache in plan.caches.items() if cache.key_amax is not None
        }
        self.tensors = _CalibratedTensors(results)
        self.is_smoothed = False
        self.not_smoothed: list[str] = []
        self.resumed_blocks = 0
        self._planned = layers

    def add(self, stage: str, result: CalibratedStage) -> None:
        """Merges the result of the stage of this name into the findings."""
        for name in result.reached:  # The layers that some batch used.
            entry = self._planned[name]
            if name in result.input_ranges:  # Its input needed a range, for a static scale.
                entry = with_input_range(entry, result.input_ranges[name])
            self.layers[name] = entry
        for name, (key_amax, value_amax) in result.cache_amax.items():
            self.caches[name] = CachePlan(key_amax=key_amax, value_amax=value_amax)
        # The tensors stay in the stage's result. Only the stage that has each is noted.
        self.tensors.stage_of |= dict.fromkeys(result.tensors, stage)
        self.is_smoothed |= result.is_smoothed
        self.not_smoothed += result.not_smoothed

    @property
    def unreached(self) -> list[str]:
        """The planned layers that need data, and that no stage has reached so far."""
        return [name for name in self._planned if name not in self.layers]

    def notes(self, smooth: bool) -> Iterator[str]:
        """Yields a warning for each thing that calibration could not do."""
        if self.not_smoothed:
            yield (
                "These are not smoothed, as a run could not show that the model's outputs stay the "
                f"same: {titles(self.not_smoothed)}."
            )
        elif smooth and not self.is_smoothed:
            yield _NOTHING_TO_SMOOTH
        if self.unreached:
            yield note_on_unreached(self.unreached)


def _calibrate(
    source: Source, plan: Plan, layers: Mapping[str, LayerPlan], calibration: Calibration
) -> _Findings:
    """Calibrates each stage that has no result yet, and returns what all of them found.

    `layers` are the plan's entries that convert something. Raises if the batches reached no layer
    and no KV cache.
    """
    # Results of an earlier run are reused only for the same description.
    job_description = repr((layers, plan.caches, calibration.smooth))
    # `results` holds each stage's result, in memory or on disk, as a plain tuple.
    with calibration.results(job_description) as results, contextlib.closing(calibration.stages):
        findings = _Findings(plan, layers, results)
        for stage in calibration.stages:
            is_done_by_earlier_run = stage.name in results
            if not is_done_by_earlier_run:
                results[stage.name] = calibrated_stage(
                    stage, source, plan, layers, calibration.smooth, calibration.fixed
                )
            elif stage.name != REST:  # REST has the layers outside any block.
                findings.resumed_blocks += 1
            findings.add(stage.name, CalibratedStage(*results[stage.name]))
            _LOG.info("Calibrated %s.", stage.name or "the layers outside any block")
    if not findings.layers and not findings.caches:
        raise ArgumentError(f"No batch reached any of the layers to convert: {titles(layers)}.")
    return findings


def drive(
    source: Source, plan: Plan, sink: Sink, calibration: Calibration | None = None
) -> Outcome:
    """Converts the source's layers as the plan says, and gives the sink the result.

    Layers that the sink cannot hold, or that calibration never reaches, stay as they are. What
    calibration could not do is warned of.
    """
    # The entries that convert something. It raises unless the plan fits the model.
    layers = check_fit(plan, source.survey)
    # The sink is asked before any calibration, so it is shown what is expected to come of it.
    expected_plan, expected_layers = plan, layers
    if calibration is not None:
        if not plan.caches and not any(map(_needs_data, layers.values())):
            raise ArgumentError("Calibration is for a scheme, and the plan quantizes nothing.")
        expected_plan, expected_layers = _as_if_calibrated(plan, layers)
    # A Conversion makes the layers' converted weights from the source, when they are asked for.
    if layers:
        unwritable = sink.unwritable(expected_plan, Conversion(source, expected_layers))
        layers = {name: entry for name, entry in layers.items() if name not in unwritable}
    if calibration is None:
        sink.write(plan, Conversion(source, layers))
        return Outcome()

    # Inference mode is off, so that autograd can later use the tensors that are made here.
    with torch.inference_mode(False), torch.no_grad():
        findings = _calibrate(source, plan, layers, calibration)
    for note in findings.notes(calibration.smooth):
        warnings.warn(note, stacklevel=3)  # It points at the caller of `models.convert`.
    reached = {name: findings.layers[name] for name in layers if name in findings.layers}
    sink.write(replace(plan, caches=findings.caches), Conversion(source, reached, findings.tensors))
    return Outcome(tuple(findings.unreached), findings.resumed_blocks)
