"""Loads a checkpoint with the library that it is for, and compares that model with ours."""

import math
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.checkpoints.converter import Source
from dtype_bridge.checkpoints.files.source_files import denoiser_of
from dtype_bridge.checkpoints.hf import adapters
from dtype_bridge.checkpoints.hf.architectures import is_diffusers, library_of, model_class
from dtype_bridge.checkpoints.pretrained import from_pretrained
from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.models.calibration.meter import decibels
from dtype_bridge.models.calibration.sensitivity import main_output
from dtype_bridge.models.conversion import restore
from dtype_bridge.models.json_files import PathLike, as_path

# In decibels. A loader that rounds the scales to bfloat16 gives about 48 for a weight, and a wrong
# scale under 10. Outputs differ more, as one flipped rounding of an input spreads.
_LEAST_FOR_WEIGHTS, _LEAST_FOR_OUTPUTS = 30, 3


def _sqnr(exact: Tensor, other: Tensor) -> float:
    noise = float((exact.float() - other.float()).double().square().sum())
    found = decibels(float(exact.double().square().sum()), noise)
    return round(found, 1) if math.isfinite(found) else -200.0  # JSON has no infinity.


def _inputs(model: Any) -> dict[str, Tensor] | None:
    """Seeded inputs for a model of text, images or speech."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    name = getattr(model, "main_input_name", None)
    if name == "input_ids":
        vocabulary = min(config.get_text_config().vocab_size // 2, 1000)
        found = {name: torch.randint(vocabulary, (2, 16), generator=generator)}
    elif name == "pixel_values" and isinstance(size := getattr(config, "image_size", 224), int):
        shape = 2, getattr(config, "num_channels", 3), size, size
        found = {name: torch.randn(shape, generator=generator).to(model.dtype)}
    elif name == "input_features" and hasattr(config, "max_source_positions"):
        shape = 1, config.num_mel_bins, 2 * config.max_source_positions  # type: ignore[assignment]
        found = {name: torch.randn(shape, generator=generator).to(model.dtype)}
    else:
        return None
    if config.is_encoder_decoder:
        found["decoder_input_ids"] = torch.ones(len(found[name]), 4, dtype=torch.int64)
    return found


def _optional(checkpoint: Checkpoint) -> set[str]:
    """What a loader may leave out: input scales, and tensors that are no part of the model."""
    source = Source(checkpoint)
    if source.names is None:
        return set()
    names = [name for name in checkpoint if name not in source.places]
    for name in checkpoint._quantized.keys() & names:
        names += filter(None, checkpoint._quantized[name].tensors)
    return {*names, *map(source.names.renamed, names)}


def _by_library(checkpoint: Checkpoint, ours: Any, report: dict[str, Any]) -> None:
    cls = model_class(checkpoint.config)
    key = "torch_dtype" if is_diffusers(checkpoint.config) else "dtype"
    theirs, info = cls.from_pretrained(
        checkpoint._folder, output_loading_info=True, **{key: ours.dtype}
    )
    left, optional = set(info["unexpected_keys"]), _optional(checkpoint)
    report["missing"] = sorted(info["missing_keys"])
    report["unexpected"], report["unused"] = sorted(left - optional), sorted(left & optional)
    if (inputs := _inputs(ours)) is not None:  # This is also when compressed-tensors decodes.
        report["outputs_sqnr"] = _sqnr(*[main_output(m(**inputs), None)[0] for m in (ours, theirs)])
    held = dict(theirs.named_parameters())
    found = [
        _sqnr(weight, held[name])
        for name, weight in restore(ours).named_parameters()
        if name in held and held[name].dtype.itemsize > 1 and held[name].shape == weight.shape
    ]
    report["weights_sqnr"] = min(found, default=None)


def _problem(report: dict[str, Any]) -> str | None:
    for kind in ("missing", "unexpected"):
        if report[kind]:
            return f"{report[kind][0]} is {kind}."
    for what, least in (("weights", _LEAST_FOR_WEIGHTS), ("outputs", _LEAST_FOR_OUTPUTS)):
        if (sqnr := report[f"{what}_sqnr"]) is not None and sqnr < least:
            return f"the {what} differ from ours."
    return None


@torch.no_grad()
def verify(folder: PathLike) -> dict[str, Any]:
    """What the command line reports. `problem` is None if all is well."""
    checkpoint = Checkpoint(as_path(folder) / denoiser_of(as_path(folder)))
    library = library_of(checkpoint.config)
    report: dict[str, Any] = {"loader": library, "missing": [], "unexpected": [], "unused": []}
    report |= {"weights_sqnr": None, "outputs_sqnr": None}
    ours = from_pretrained(checkpoint._folder)
    if found := adapters.stored_in(checkpoint._folder):  # transformers applies only the default.
        if "default" in found:
            ours.set_adapter("default")
        ours = ours.get_base_model() if "default" in found else ours.unload()
    if checkpoint._quantized and library == "diffusers":
        # diffusers has no loader for the layout. Ours raises unless it fills the whole model.
        return report | {"loader": "checkpoints.from_pretrained", "problem": None}
    if checkpoint._recipe and checkpoint._recipe.method == "compressed-tensors":
        require("compressed_tensors", "compressed-tensors")
    try:
        _by_library(checkpoint, ours, report)
    except Exception as error:  # Whatever the library raises, it did not load the checkpoint.
        return report | {"problem": f"{library} fails with {type(error).__name__}: {error}"}
    return report | {"problem": _problem(report)}
