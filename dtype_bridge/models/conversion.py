"""Converts a model's layers in place, and restores them."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.batches import Batches, Run, call
from dtype_bridge.models.calibration.hessians import gptq_parts
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.plans.plan import plan as make_plan
from dtype_bridge.models.plans.validity import check_fit
from dtype_bridge.models.runtime.installation import install
from dtype_bridge.models.runtime.weight_parts import PartMaker

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    plan: Plan | object,
    *,
    batches: Iterable[Any] | None = None,
    run: Run = call,
    across_ranks: bool = True,
    **options: Any,
) -> Model:
    """Converts the model in place, and returns it.

    In place of a plan, give a scheme or a dtype, and any options of `models.plan`. With `batches`,
    which are as in `calibrate`, the weights are quantized by GPTQ.
    """
    if not isinstance(plan, Plan):
        plan = make_plan(model, plan, **options)
    elif options:
        raise ArgumentError(f"Give {', '.join(options)} to models.plan: a Plan is already decided.")
    survey = Survey(model)
    layers = check_fit(plan, survey)
    if batches is None:
        install(survey, plan, layers, PartMaker(survey, layers))
    else:
        parts = gptq_parts(survey, layers, Batches(model, batches, run, across_ranks))
        install(survey, plan, layers, parts.__getitem__)
    return model


def restore(model: Model) -> Model:
    """Makes the layers ordinary again, holding the dequantized weights, and returns the model."""
    survey = Survey(model)
    install(survey, Plan(layers={}), {}, PartMaker(survey, {}), restored=survey.aliases)
    return model
