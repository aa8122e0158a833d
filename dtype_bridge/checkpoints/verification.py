"""Loads a checkpoint with the library that it is for, and compares that model with ours."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from dtype_bridge.checkpoints import jobs, serving
from dtype_bridge.checkpoints.files.source_files import converted_parts
from dtype_bridge.checkpoints.pretrained import from_pretrained
from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.checkpoints.readers import adapters, transformers_rules, vllm
from dtype_bridge.checkpoints.readers.architectures import is_diffusers, library_of, model_class
from dtype_bridge.checkpoints.source import FolderSource, folder_source
from dtype_bridge.dtypes.errors import ArgumentError, CheckpointError, DTypeBridgeError
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.graphs.gpus import Gpu, find_gpu
from dtype_bridge.models.calibration.outputs import decibels
from dtype_bridge.models.conversion import restore
from dtype_bridge.plumbing.json_files import PathLike, as_path

# In decibels. A loader that rounds the scales to bfloat16 gives about 48 for a weight, and a wrong
# scale under 10. Outputs differ more, as one flipped rounding of an input spreads.
_MIN_SQNR = {"weights": 30, "outputs": 3}
_WORST_SQNR = -200.0  # Reported in place of NaN or infinity, which JSON cannot hold.


def _sqnr(exact: Tensor, other: Tensor) -> float:
    """Returns the SQNR of `other` against `exact` in decibels, to one decimal place.

    It is always finite. Equal tensors get +200, which `decibels` gives for zero noise. A NaN or an
    infinity in either tensor gets `_WORST_SQNR`, and so does any noise on an `exact` of zeros.
    """
    noise = float((exact.float() - other.float()).double().square().sum())
    signal = float(exact.double().square().sum())
    sqnr = decibels(signal, noise)
    return round(sqnr, 1) if math.isfinite(sqnr) else _WORST_SQNR


def _optional_names(checkpoint: Checkpoint) -> set[str]:
    """Returns the names of the stored tensors that a library may rightly leave unloaded.

    Those go into no tensor of the model, as input scales and the weights of an extra head do.
    """
    source = folder_source(checkpoint)
    if source.names is None:  # There is no model to tell which tensors it needs.
        return set()
    # The stored names that go into the model. A stand-in is a dummy for a tensor that it lacks.
    needed = {name for name, each in source.mapped.items() if not source.is_stand_in(each.target)}
    optional = [name for name in checkpoint if name not in needed]
    # The library reports a quantized weight by the stored names of its codes and scales.
    for name in checkpoint._quantized.keys() & optional:
        optional += filter(None, checkpoint._quantized[name].tensors)  # None is an absent one.
    # It may report a name as it is stored, or after transformers' renamings.
    return {*optional, *map(source.names.renamed, optional)}


def gpu_rows(gpus: Mapping[str, str | None]) -> dict[str, str]:
    """Returns the rows of a report, one for each GPU, such as {"vLLM on h100": "runs"}.

    `gpus` has, by each GPU's name, why vLLM would fail there, or None if it runs. A cause is
    spelled out only once, and a later GPU with the same one gets a text such as "as on h100".
    """
    rows = {}
    first_gpu_by_cause: dict[str, str] = {}
    for gpu, cause in gpus.items():
        if cause is None:
            text = "runs"
        elif cause in first_gpu_by_cause:
            text = f"as on {first_gpu_by_cause[cause]}"
        else:
            first_gpu_by_cause[cause] = gpu
            text = cause
        rows[f"vLLM on {gpu}"] = text
    return rows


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
    job: str | None = None  # What the loaded model was made to do.
    # By GPU, why vLLM would refuse or misread it there, or None. Empty if its rules are not known.
    gpus: dict[str, str | None] = field(default_factory=dict)

    def __str__(self) -> str:
        rows = {"loader": self.loader}
        for kind in "missing", "unexpected", "unused":
            names = getattr(self, kind)
            rows[f"{kind} tensors"] = " ".join([str(len(names)), *names[:3]])
        for what, sqnr in ("weights", self.weights_sqnr), ("outputs", self.outputs_sqnr):
            rows[f"{what} agree to"] = "not compared" if sqnr is None else f"{sqnr:.1f} dB"
        rows["job"] = self.job or "none is known"
        rows |= gpu_rows(self.gpus)
        verdict = f"It is {self.status}: {self.cause}" if self.cause else f"It is {self.status}."
        return "\n".join([*[f"{title:20}{text}" for title, text in rows.items()], verdict])


def _judged(findings: Verification) -> Verification:
    """Returns the findings, as "wrong" if tensors are missing or extra, or values differ."""
    for kind, names in ("missing", findings.missing), ("unexpected", findings.unexpected):
        if names:
            return replace(findings, status="wrong", cause=f"{names[0]} is {kind}.")
    for what, sqnr in ("weights", findings.weights_sqnr), ("outputs", findings.outputs_sqnr):
        if sqnr is not None and sqnr < _MIN_SQNR[what]:
            return replace(findings, status="wrong", cause=f"the {what} differ from ours.")
    return findings


def _compared_with_library(
    checkpoint: Checkpoint, ours: Any, inputs: dict[str, Tensor] | None
) -> Verification:
    """Loads the checkpoint with its library, and compares the weights and outputs with ours.

    No values are compared if the library reports a missing or unexpected tensor, and no outputs if
    there are no `inputs`. Comparing the weights dequantizes `ours` in place.

    `ours` is the model as our own loader gives it. `_judged` turns "right" into "wrong" where the
    findings call for that.
    """
    cls = model_class(checkpoint.config)
    dtype_keyword = "torch_dtype" if is_diffusers(checkpoint.config) else "dtype"
    theirs, loading_info = cls.from_pretrained(
        checkpoint._folder, output_loading_info=True, **{dtype_keyword: ours.dtype}
    )
    not_loaded = set(loading_info["unexpected_keys"])
    optional = _optional_names(checkpoint)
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
    if inputs is not None:
        jobs.do_job(theirs, inputs)  # It generates, or else calls the model.
        sqnr = _sqnr(jobs.output_of(ours, inputs), jobs.output_of(theirs, inputs))
        findings = replace(findings, outputs_sqnr=sqnr)
    return _judged(replace(findings, weights_sqnr=_lowest_weight_sqnr(ours, theirs)))


def _lowest_weight_sqnr(ours: Any, theirs: Any) -> float | None:
    """Returns the lowest SQNR of their parameters against ours, or None if none can be compared.

    It dequantizes `ours` in place. A parameter that they still hold as codes is passed over.
    """
    their_weights = dict(theirs.named_parameters())
    sqnrs = []
    for name, weight in restore(ours).named_parameters():
        other = their_weights.get(name)
        if other is None:
            continue
        holds_codes = other.dtype.itemsize == 1  # Such as FP8 or int8, without their scales.
        if not holds_codes and other.shape == weight.shape:
            sqnrs.append(_sqnr(weight, other))
    return min(sqnrs, default=None)


def _our_model(checkpoint: Checkpoint) -> Any:
    """Loads the model with our loader, with only the "default" adapter active, if it has one.

    That is the one that transformers applies. peft's wrapper is taken off.
    """
    ours = from_pretrained(checkpoint._folder)
    stored_adapters = adapters.stored_in(checkpoint._folder)
    if "default" in stored_adapters:
        ours.set_adapter("default")
        return ours.get_base_model()
    return ours.unload() if stored_adapters else ours


def _inputs_for(ours: Any) -> dict[str, Tensor] | None:
    """Returns random inputs that the model accepts, or None if we cannot make any.

    They are tried out here, by generating if the model can, and by a forward pass. An error from
    the model gives None, but dtype_bridge's own errors are raised.
    """
    try:
        inputs = jobs.sample_inputs(ours)
        if inputs is not None:
            jobs.do_job(ours, inputs)
            jobs.output_of(ours, inputs)
    except DTypeBridgeError:
        raise
    except Exception:  # The model wants other inputs, and says so in any way.
        return None
    return inputs


def _why_library_cannot_judge(source: FolderSource) -> str | None:
    """Returns why transformers' own loader is no test of this checkpoint, or None."""
    quantization_config = source.checkpoint._quantization_config or {}
    # We write this status on purpose, so that transformers raises and does not load wrong values.
    if quantization_config.get(transformers_rules.STATUS_KEY) == transformers_rules.REFUSAL:
        return "the folder makes transformers' own loader raise"
    misread = serving.misread_by_transformers(source)
    return f"transformers misreads {misread}" if misread else None


def _in_library(source: FolderSource) -> Verification:
    """Returns what loading it with transformers or diffusers shows.

    It is "unknown" if the library lacks the model, is known to misread the checkpoint, or fails on
    a layout that we do not write. A quantized diffusers model has only to load in our own loader.
    """
    checkpoint = source.checkpoint
    library = library_of(checkpoint.config)
    try:
        model_class(checkpoint.config)  # It raises if the library has no class for the model.
    except CheckpointError:
        return Verification("unknown", f"{library} does not know this model.", library)
    ours = _our_model(checkpoint)  # As `checkpoints.from_pretrained` loads it.
    if checkpoint._quantized and library == "diffusers":
        # diffusers has no loader for the layout. Ours raises unless it fills the whole model.
        return Verification("right", loader="checkpoints.from_pretrained")
    method = checkpoint._quantization.method if checkpoint._quantization else None
    if method == "compressed-tensors":
        # transformers needs this package. Its absence has to raise here, and not count as "wrong".
        require("compressed_tensors", "compressed-tensors")
    inputs = _inputs_for(ours)
    # A word for what the model is made to do, such as "generate".
    job = None if inputs is None else jobs.job_of(ours)
    if why := _why_library_cannot_judge(source):
        cause = f"{why}, so it cannot judge. Every tensor loads in ours."
        return Verification("unknown", cause, library, job=job)
    try:
        return replace(_compared_with_library(checkpoint, ours, inputs), job=job)
    except Exception as error:  # Whatever the library raises, it did not load the checkpoint.
        is_our_layout = method in (None, "compressed-tensors", "mxfp4")
        cause = f"{library} fails with {type(error).__name__}: {error}"
        return Verification("wrong" if is_our_layout else "unknown", cause, library, job=job)


def _verified(
    checkpoint: Checkpoint, required_gpu: Gpu | None, tensor_parallel: int
) -> Verification:
    """Checks vLLM's rules, and then loads the checkpoint with its own library.

    It is "wrong" without being loaded if vLLM fails on `required_gpu`, or, if that is None, on all
    the usual GPUs.

    It is "unknown" if the caller asks about a GPU or about tensor parallelism, and vLLM's rules are
    not known for this checkpoint.
    """
    source = folder_source(checkpoint)
    # Why vLLM would fail on each GPU, or None. It is empty if the rules are not known.
    by_gpu = serving.causes_by_gpu(source, [required_gpu] if required_gpu else [], tensor_parallel)
    has_vllm_rules = bool(by_gpu)
    if required_gpu and has_vllm_rules:
        causes = [by_gpu[required_gpu.name]]
    else:
        causes = list(by_gpu.values())
    fails_on_every_gpu_asked = has_vllm_rules and all(causes)
    if fails_on_every_gpu_asked:
        return Verification("wrong", causes[0], loader=vllm.VLLM, gpus=by_gpu)
    findings = replace(_in_library(source), gpus=by_gpu)
    asks_about_vllm = required_gpu is not None or tensor_parallel > 1
    if findings.status == "right" and asks_about_vllm and not has_vllm_rules:
        cause = "vLLM's rules are known only for language models in compressed-tensors."
        return replace(findings, status="unknown", cause=cause)
    return findings


def checked_deployment(gpu: object, tensor_parallel: object) -> Gpu | None:
    """Checks the user's `gpu` and `tensor_parallel`, and returns the GPU, or None for None."""
    if type(tensor_parallel) is not int or tensor_parallel < 1:
        raise ArgumentError(f"tensor_parallel is a number of GPUs, not {tensor_parallel!r}.")
    return None if gpu is None else find_gpu(gpu)


@torch.no_grad()
def verify(folder: PathLike, gpu: object = None, tensor_parallel: int = 1) -> Verification:
    """Says whether a checkpoint does its job in its own library, and keeps to vLLM's rules.

    With `gpu`, it is wrong if vLLM would fail there. Without, only if it would on every usual GPU.

    `tensor_parallel` is the number of GPUs that vLLM will cut the model for. Of a diffusers
    pipeline, the denoisers and the parts that we wrote are each verified, and the worst result is
    returned.
    """
    required_gpu = checked_deployment(gpu, tensor_parallel)
    root = as_path(folder)
    if not root.exists():
        raise CheckpointError(f"There is no file or folder {root}.")
    findings = []
    # The subfolders to verify. For a model that is no pipeline, there is only "".
    for name in converted_parts(root):
        try:
            findings.append(_verified(Checkpoint(root / name), required_gpu, tensor_parallel))
        except CheckpointError as error:
            findings.append(Verification("wrong", str(error), "checkpoints.from_pretrained"))
    worst_first = "wrong", "unknown", "right"
    return min(findings, key=lambda each: worst_first.index(each.status))
