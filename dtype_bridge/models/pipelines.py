"""A diffusers pipeline as one module, whose children are the parts that are converted."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError, suggest
from dtype_bridge.models.calibration.batches import Run, call
from dtype_bridge.models.plans.inventory import check_model

DENOISER = re.compile(r"(transformer|unet)(_\d+)?")
PartNames = Iterable[str] | str | None


def is_pipeline(model: object) -> bool:
    """Whether it is a diffusers pipeline. It goes by name, so diffusers need not be imported."""
    return any(cls.__name__ == "DiffusionPipeline" for cls in type(model).__mro__)


def modules_of(pipeline: Any) -> dict[str, nn.Module]:
    """Returns the parts that hold weights. Anything but a pipeline has none."""
    parts = pipeline.components if is_pipeline(pipeline) else {}
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}


def chosen_parts(available: Collection[str], parts: PartNames) -> list[str]:
    """Returns the parts that were named, or by default the denoisers.

    A string may name several, with commas between. Raises for an unknown name, or if there is none.
    """
    if parts is None:
        names = sorted(filter(DENOISER.fullmatch, available))
    else:
        given = parts.split(",") if isinstance(parts, str) else parts
        names = list(dict.fromkeys(str(name).strip() for name in given))
    for name in names:
        if name not in available:
            raise ArgumentError(
                f"The pipeline has no model {name!r}. {suggest(name, list(available))}"
            )
    if not names:
        raise ArgumentError(
            f"The pipeline has no transformer or unet. Name its parts, of {', '.join(available)}."
        )
    return names


def as_module(model: Any, parts: PartNames) -> nn.Module:
    """Returns a pipeline's chosen parts as one module, and a model as it is."""
    if is_pipeline(model):
        modules = modules_of(model)
        return nn.ModuleDict({name: modules[name] for name in chosen_parts(modules, parts)})
    if parts is not None:
        raise ArgumentError(
            "parts is for a diffusers pipeline. For a model, use skip or overrides."
        )
    check_model(model)
    return model


def run(pipeline: Any, users_run: Run, parts: nn.Module, batch: object) -> object:
    """Runs the whole pipeline in place of its parts. A batch may also be a prompt.

    `parts` is the module that calibration passes to every run function, and is not used.
    """
    is_default_run = users_run is call  # The user gave no `run` function.
    is_prompt = isinstance(batch, str | list)  # One prompt, or several.
    if is_default_run and is_prompt:
        return pipeline(batch)
    return users_run(pipeline, batch)
