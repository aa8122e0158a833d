"""Loads a checkpoint with the library that it is for, and compares that model with ours."""

import math
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.checkpoints.converter import SourceCheckpoint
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
_MIN_SQNR = {"weights": 30, "outputs": 3}


def _sqnr(exact: Tensor, other: Tensor) -> float:
    noise = float((exact.float() - other.float()).double().square().sum())
    signal = float(exact.double().square().sum())
    sqnr = decibels(signal, noise)
    return round(sqnr, 1) if math.isfinite(sqnr) else -200.0  # JSON has no infinity.


def _sample_inputs(model: Any) -> dict[str, Tensor] | None:
    """Returns seeded inputs for a model of text, images or speech, and None for any other."""
    config = model.config
    generator = torch.Generator().manual_seed(0)
    name = getattr(model, "main_input_name", "")
    if name == "input_ids":
        vocabulary = min(config.get_text_config().vocab_size // 2, 1000)
        sample = torch.randint(vocabulary, (2, 16), generator=generator)
    elif name == "pixel_values" and isinstance(size := getattr(config, "image_size", 224), int):
        channels = getattr(config, "num_channels", 3)
        sample = torch.randn((2, channels, size, size), generator=generator).to(model.dtype)
    elif name == "input_features" and hasattr(config, "max_source_positions"):
        frames = 2 * config.max_source_positions
        sample = torch.randn((1, config.num_mel_bins, frames), generator=generator).to(model.dtype)
    else:
        return None
    inputs = {name: sample}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.ones(len(sample), 4, dtype=torch.int64)
    return inputs


def _optional_names(checkpoint: Checkpoint) -> set[str]:
    """Returns what a loader may leave out: input scales, and tensors that the model lacks."""
    source = SourceCheckpoint(checkpoint)
    if source.names is None:
        return set()
    names = [name for name in checkpoint if name not in source.mapped]
    for name in checkpoint._quantized.keys() & names:
        names += filter(None, checkpoint._quantized[name].tensors)
    return {*names, *map(source.names.renamed, names)}


def _compare_with_library(checkpoint: Checkpoint, ours: Any, report: dict[str, Any]) -> None:
    """Loads the checkpoint with its library, and fills in the report as far as it gets."""
    cls = model_class(checkpoint.config)
    dtype_keyword = "torch_dtype" if is_diffusers(checkpoint.config) else "dtype"
    theirs, loading_info = cls.from_pretrained(
        checkpoint._folder, output_loading_info=True, **{dtype_keyword: ours.dtype}
    )
    not_loaded = set(loading_info["unexpected_keys"])
    optional = _optional_names(checkpoint)
    report["missing"] = sorted(loading_info["missing_keys"])
    report["unexpected"] = sorted(not_loaded - optional)
    report["unused"] = sorted(not_loaded & optional)
    # The first forward pass is also when compressed-tensors dequantizes its weights.
    if (inputs := _sample_inputs(ours)) is not None:
        our_output = main_output(ours(**inputs), None)[0]
        their_output = main_output(theirs(**inputs), None)[0]
        report["outputs_sqnr"] = _sqnr(our_output, their_output)
    their_weights = dict(theirs.named_parameters())
    sqnrs = []
    for name, weight in restore(ours).named_parameters():
        other = their_weights.get(name)
        if other is not None and other.dtype.itemsize > 1 and other.shape == weight.shape:
            sqnrs.append(_sqnr(weight, other))
    report["weights_sqnr"] = min(sqnrs, default=None)


def _problem(report: dict[str, Any]) -> str | None:
    """Returns the first thing that a report shows to be wrong."""
    for kind in ("missing", "unexpected"):
        if report[kind]:
            return f"{report[kind][0]} is {kind}."
    for compared, min_sqnr in _MIN_SQNR.items():
        sqnr = report[f"{compared}_sqnr"]
        if sqnr is not None and sqnr < min_sqnr:
            return f"the {compared} differ from ours."
    return None


@torch.no_grad()
def verify(folder: PathLike) -> dict[str, Any]:
    """Returns the JSON that the command line reports. `problem` is None if all is well."""
    root = as_path(folder)
    checkpoint = Checkpoint(root / denoiser_of(root))
    library = library_of(checkpoint.config)
    report: dict[str, Any] = {
        "loader": library,
        "missing": [],
        "unexpected": [],
        "unused": [],
        "weights_sqnr": None,
        "outputs_sqnr": None,
    }
    ours = from_pretrained(checkpoint._folder)
    stored_adapters = adapters.stored_in(checkpoint._folder)
    if "default" in stored_adapters:  # transformers applies only this one.
        ours.set_adapter("default")
        ours = ours.get_base_model()
    elif stored_adapters:
        ours = ours.unload()
    if checkpoint._quantized and library == "diffusers":
        # diffusers has no loader for the layout. Ours raises unless it fills the whole model.
        return report | {"loader": "checkpoints.from_pretrained", "problem": None}
    if checkpoint._quantization and checkpoint._quantization.method == "compressed-tensors":
        require("compressed_tensors", "compressed-tensors")
    try:
        _compare_with_library(checkpoint, ours, report)
    except Exception as error:  # Whatever the library raises, it did not load the checkpoint.
        return report | {"problem": f"{library} fails with {type(error).__name__}: {error}"}
    return report | {"problem": _problem(report)}
