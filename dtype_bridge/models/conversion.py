"""Converts a model's layers in place, and restores them."""

import functools
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models import pipelines
from dtype_bridge.models.calibration.batches import Batches, Run, call
from dtype_bridge.models.calibration.data.samples import (
    CalibrationData,
    for_model,
    prompts_in,
    refuse_without_data,
    samples_for,
)
from dtype_bridge.models.calibration.runner import (
    MIN_SPARE_BYTES,
    Runner,
    Stage,
    require_ordinary,
    require_weights,
)
from dtype_bridge.models.driver import Calibration, drive
from dtype_bridge.models.model_sink import ModelSink
from dtype_bridge.models.model_source import ModelSource
from dtype_bridge.models.plans.choices import LEFT_UNQUANTIZED
from dtype_bridge.models.plans.entries import SKIPPED
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan import Plan, PlanOptions, plan_for, reasons_to_leave
from dtype_bridge.plumbing.json_files import PathLike

ModelOrPipeline = TypeVar("ModelOrPipeline")
_SPARE_SHARE = 1 / 8  # Of the model's bytes, that calibration may hold beside it.


def require_a_change(plan: Plan, is_users_own: bool) -> None:
    """Raises if the plan converts nothing.

    The exception is a Plan object that the user passed, `is_users_own`, in which every layer is
    skipped or left unquantized on purpose.
    """
    converts_layers = any(entry.scheme for entry in plan.layers.values())
    converts_operators = any(entry.activations for entry in plan.operators.values())
    if converts_layers or converts_operators or plan.caches:
        return
    reasons = {entry.reason for entry in plan.layers.values()}
    # A reason says why a layer is not converted, and is "" if nothing stands in the way.
    are_left_by_choice = reasons <= {"", SKIPPED, LEFT_UNQUANTIZED}
    if is_users_own and plan.layers and are_left_by_choice:
        return
    causes = reasons_to_leave(plan)  # Sentences on why the layers stay unconverted.
    no_layers = "The model has no linear layer, convolution, embedding or experts."
    raise ArgumentError(f"Nothing would be converted. {' '.join(causes) or no_layers}")


def _prepared_batches(
    survey: Survey, data: CalibrationData, run: Run, across_ranks: bool, is_pipeline: bool
) -> Batches:
    """Returns this rank's share of the samples. Every rank reads the same data.

    Each sample is moved to the model's device and dtype only when it is run. Raises if a weight is
    meta, on disk or cut by tensor parallelism.
    """
    require_weights(survey)
    samples: list[Any] = prompts_in(data) if is_pipeline else samples_for(survey.model, data)
    device = survey.device_of("")  # "" names the whole model.

    def run_sample(model: nn.Module, sample: Any) -> object:
        return run(model, for_model(sample, model, device))

    all_batches = Batches(survey.model, samples, run_sample, across_ranks)
    samples_of_this_rank = all_batches.share_of(samples)
    return all_batches.only(samples_of_this_rank)


def _whole_model_calibration(survey: Survey, batches: Batches, smooth: bool) -> Calibration:
    """Returns a calibration whose one stage is the whole model, which it leaves unchanged.

    A stage is the modules whose weights are in memory together. Raises if a weight is meta, on disk
    or cut by tensor parallelism, or if a model that is converted already is to be smoothed.
    """
    require_weights(survey)
    if smooth:
        require_ordinary(survey)
    # The model's size now: its layers, and all other parameters and buffers.
    model_bytes = survey.other_bytes + sum(entry.held_bytes for entry in survey.layers.values())
    spare_bytes = max(MIN_SPARE_BYTES, _SPARE_SHARE * model_bytes)
    whole_model = Stage("the model", Runner(survey, batches), survey.modules, spare_bytes)
    stages = (stage for stage in [whole_model])  # A generator, because the driver closes it.
    return Calibration(stages, smooth)


def convert(
    model: ModelOrPipeline,
    plan: Plan | object,
    *,
    calibration: PathLike | Iterable[Any] | None = None,
    samples: int | None = None,
    length: int | None = None,
    processor: Any = None,
    batches: Iterable[Any] | None = None,
    smooth: bool = False,
    parts: Iterable[str] | str | None = None,
    run: Run = call,
    across_ranks: bool = True,
    **options: Any,
) -> ModelOrPipeline:
    """Converts the model in place, and returns it.

    In place of a plan, give a scheme or a dtype, and any options of `models.plan`. Of a diffusers
    pipeline, the denoisers are converted, or else the `parts` that are named.

    Given data, the weights are quantized by GPTQ and the inputs get static scales, and `smooth`
    first moves the inputs' outliers into the weights. `calibration` is text, chats, images or
    audio, as in `checkpoints.convert`, which `processor` or else the model's own prepares.
    `batches` are inputs that are ready, as in `calibrate`.
    """
    module = pipelines.as_module(model, parts)  # The model itself, or a pipeline's chosen parts.
    if calibration is not None and batches is not None:
        raise ArgumentError("Give either calibration= or batches=, not both.")
    if calibration is None:  # These calls raise if an option that they are given is set.
        refuse_without_data(samples=samples, length=length, processor=processor)
        if batches is None:
            refuse_without_data(smooth=smooth)
    survey = Survey(module)  # An inventory of its layers and tensors.
    if isinstance(plan, Plan):
        PlanOptions(**options).check_unused()  # A finished plan takes no options.
        require_a_change(plan, is_users_own=True)
    else:
        plan = plan_for(survey, plan, PlanOptions(**options))
        require_a_change(plan, is_users_own=False)

    is_pipeline = module is not model
    if is_pipeline:  # A batch then runs through the whole pipeline, and not through `module`.
        run = functools.partial(pipelines.run, model, run)
    staged_calibration = None
    if calibration is not None:
        data = CalibrationData(calibration, samples, length, processor)
        rank_batches = _prepared_batches(survey, data, run, across_ranks, is_pipeline)
        staged_calibration = _whole_model_calibration(survey, rank_batches, bool(smooth))
    elif batches is not None:
        rank_batches = Batches(module, batches, run, across_ranks)
        staged_calibration = _whole_model_calibration(survey, rank_batches, bool(smooth))
    # This calibrates if there is data, converts the weights, and puts them back into the model.
    drive(ModelSource(survey), plan, ModelSink(survey), staged_calibration)
    return model


def restore(model: ModelOrPipeline) -> ModelOrPipeline:
    """Makes the layers ordinary again, holding the dequantized weights, and returns the model."""
    # Every part of a diffusers pipeline is restored. A model has no parts, and so gives None.
    all_parts = pipelines.modules_of(model) or None
    survey = Survey(pipelines.as_module(model, parts=all_parts))
    # The plan is empty, and the sink restores each converted layer that a plan does not name.
    drive(ModelSource(survey), Plan(layers={}), ModelSink(survey, restores=True))
    return model
