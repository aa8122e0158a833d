"""Loads a checkpoint with the library that it is for, and compares that model with ours."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from dtype_bridge.checkpoints import serving
from dtype_bridge.checkpoints.files.source_files import converted_parts
from dtype_bridge.checkpoints.pretrained import from_pretrained
from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.checkpoints.readers import adapters, vllm
from dtype_bridge.checkpoints.readers.architectures import is_diffusers, library_of, model_class
from dtype_bridge.checkpoints.source import folder_source
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.models.calibration.outputs import decibels, main_output
from dtype_bridge.models.conversion import restore
from dtype_bridge.plumbing.json_files import PathLike, as_path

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
    source = folder_source(checkpoint)
    if source.names is None:
        return set()
    of_model = {name for name, each in source.mapped.items() if not source.is_stand_in(each.target)}
    names = [name for name in checkpoint if name not in of_model]
    for name in checkpoint._quantized.keys() & names:
        names += filter(None, checkpoint._quantized[name].tensors)
    return {*names, *map(source.names.renamed, names)}


@dataclass(frozen=True)
class Verification:
    """What `verify` found. The SQNRs are in decibels, against `checkpoints.from_pretrained`."""

    status: Literal["right", "wrong", "unknown"]
    cause: str | None = None  # Of a status other than "right".
    loader: str = ""
    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()  # Tensors that were carried over, and that no loader needs.
    weights_sqnr: float | None = None
    outputs_sqnr: float | None = None

    def __str__(self) -> str:
        rows = {"loader": self.loader}
        for kind in "missing", "unexpected", "unused":
            names = getattr(self, kind)
            rows[f"{kind} tensors"] = " ".join([str(len(names)), *names[:3]])
        for what, sqnr in ("weights", self.weights_sqnr), ("outputs", self.outputs_sqnr):
            rows[f"{what} agree to"] = "not compared" if sqnr is None else f"{sqnr:.1f} dB"
        verdict = f"It is {self.status}: {self.cause}" if self.cause else f"It is {self.status}."
        return "\n".join([*[f"{title:20}{text}" for title, text in rows.items()], verdict])


def _judged(findings: Verification) -> Verification:
    """Returns them as wrong, if they show anything to be."""
    for kind, names in ("missing", findings.missing), ("unexpected", findings.unexpected):
        if names:
            return replace(findings, status="wrong", cause=f"{names[0]} is {kind}.")
    for what, sqnr in ("weights", findings.weights_sqnr), ("outputs", findings.outputs_sqnr):
        if sqnr is not None and sqnr < _MIN_SQNR[what]:
            return replace(findings, status="wrong", cause=f"the {what} differ from ours.")
    return findings


def _compared_with_library(checkpoint: Checkpoint, ours: Any) -> Verification:
    cls = model_class(checkpoint.config)
    dtype_keyword = "torch_dtype" if is_diffusers(checkpoint.config) else "dtype"
    theirs, loading_info = cls.from_pretrained(
        checkpoint._folder, output_loading_info=True, **{dtype_keyword: ours.dtype}
    )
    not_loaded, optional = set(loading_info["unexpected_keys"]), _optional_names(checkpoint)
    findings = Verification(
        "right",
        loader=library_of(checkpoint.config),
        missing=tuple(sorted(loading_info["missing_keys"])),
        unexpected=tuple(sorted(not_loaded - optional)),
        unused=tuple(sorted(not_loaded & optional)),
    )
    if findings.missing or findings.unexpected:
        return _judged(findings)
    # The first forward pass is also when compressed-tensors dequantizes its weights.
    if (inputs := _sample_inputs(ours)) is not None:
        our_output = main_output(ours, ours(**inputs), None)[0]
        their_output = main_output(ours, theirs(**inputs), None)[0]
        findings = replace(findings, outputs_sqnr=_sqnr(our_output, their_output))
    their_weights = dict(theirs.named_parameters())
    sqnrs = []
    for name, weight in restore(ours).named_parameters():
        other = their_weights.get(name)
        if other is not None and other.dtype.itemsize > 1 and other.shape == weight.shape:
            sqnrs.append(_sqnr(weight, other))
    return _judged(replace(findings, weights_sqnr=min(sqnrs, default=None)))


def _our_model(checkpoint: Checkpoint) -> Any:
    """Returns it with the one adapter that transformers would apply, if there is one."""
    ours = from_pretrained(checkpoint._folder)
    stored_adapters = adapters.stored_in(checkpoint._folder)
    if "default" in stored_adapters:
        ours.set_adapter("default")
        return ours.get_base_model()
    return ours.unload() if stored_adapters else ours


def _verified(checkpoint: Checkpoint) -> Verification:
    library, source = library_of(checkpoint.config), folder_source(checkpoint)
    if complaint := next(serving.complaints(source), None):
        return Verification("wrong", complaint, loader=vllm.VLLM)
    try:
        model_class(checkpoint.config)
    except CheckpointError:
        return Verification("unknown", f"{library} does not know this model.", library)
    ours = _our_model(checkpoint)
    if checkpoint._quantized and library == "diffusers":
        # diffusers has no loader for the layout. Ours raises unless it fills the whole model.
        return Verification("right", loader="checkpoints.from_pretrained")
    method = checkpoint._quantization.method if checkpoint._quantization else None
    if method == "compressed-tensors":
        require("compressed_tensors", "compressed-tensors")
    if any(checkpoint._choice(name).rotate for name in checkpoint._quantized):
        cause = "transformers ignores rotations, so it cannot judge. Every tensor loads in ours."
        return Verification("unknown", cause, library)
    if what := serving.misread_experts(source):
        cause = f"transformers misreads {what}, so it cannot judge. Every tensor loads in ours."
        return Verification("unknown", cause, library)
    try:
        return _compared_with_library(checkpoint, ours)
    except Exception as error:  # Whatever the library raises, it did not load the checkpoint.
        is_our_layout = method in (None, "compressed-tensors", "mxfp4")
        cause = f"{library} fails with {type(error).__name__}: {error}"
        return Verification("wrong" if is_our_layout else "unknown", cause, library)


@torch.no_grad()
def verify(folder: PathLike) -> Verification:
    """Says whether a checkpoint loads rightly in its own library, and keeps to vLLM's rules."""
    root = as_path(folder)
    if not root.exists():
        raise CheckpointError(f"There is no file or folder {root}.")
    findings = []
    for name in converted_parts(root):
        try:
            findings.append(_verified(Checkpoint(root / name)))
        except CheckpointError as error:
            findings.append(Verification("wrong", str(error), "checkpoints.from_pretrained"))
    return min(findings, key=lambda each: ("wrong", "unknown", "right").index(each.status))
