"""The convert and verify commands."""

import contextlib
import dataclasses
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from typer import Argument, Option

import dtype_bridge as db
from dtype_bridge.cli import reports
from dtype_bridge.cli.output import Json, print_json, printable

if TYPE_CHECKING:
    from dtype_bridge.checkpoints import Verification
    from dtype_bridge.checkpoints.calibration import CalibrationReport
    from dtype_bridge.graphs.gpus import Gpu
    from dtype_bridge.models.plans.entries import Target

_Names = list[str] | None
_Gpu = Annotated[
    str | None, Option(help="Exit with 1 if vLLM would fail on this GPU, such as h100.")
]
_TensorParallel = Annotated[
    int, Option(help="The number of GPUs that vLLM will cut the model for.")
]


def _target(to: object, group_size: int | None) -> "Target":
    """Returns the scheme or dtype that --to and --group-size name.

    Raises ArgumentError if the target cannot have that group size.
    """
    from dtype_bridge.models.plans.entries import as_target
    from dtype_bridge.tensors.schemes import Scheme, with_block

    target = as_target(to)
    if group_size is None:
        return target
    if not isinstance(target, Scheme) or group_size < 1:
        raise db.ArgumentError(
            f"--group-size is a positive size for a scheme, not {group_size} for {to}."
        )
    if target.name in ("nvfp4", "mxfp4", "mxfp6", "mxfp8") and target.block != (group_size,):
        raise db.ArgumentError(
            f"{target} has groups of {target.block[0]} by definition, not {group_size}."
        )
    # The block is the shape that shares a scale. A scheme in 2D tiles keeps them square.
    block = (group_size, group_size) if len(target.block) == 2 else (group_size,)
    return with_block(target, block)


def _skip_patterns(arguments: list[str]) -> list[str]:
    """Splits each --skip at its commas, unless it is a regular expression."""
    patterns = []
    for argument in arguments:
        if "re:" in argument:
            patterns.append(argument)
        else:
            patterns += argument.split(",")
    return patterns


@contextlib.contextmanager
def _logging_progress() -> Iterator[None]:
    """Logs a line on stderr for each calibrated block, if there is no terminal to draw a bar on."""
    logger = logging.getLogger("dtype_bridge")
    handler = logging.StreamHandler()
    previous_level = logger.level
    if not sys.stderr.isatty():
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def _as_json(findings: "Verification") -> dict[str, Any]:
    """Returns the fields of a verification, with its cause as "problem" if the result is wrong."""
    problem = findings.cause if findings.status == "wrong" else None
    return dataclasses.asdict(findings) | {"problem": problem}


def _print_lines(report: object) -> None:
    """Prints a report's text, with all control characters but the line breaks escaped."""
    print("\n".join(map(printable, str(report).splitlines())))


def _check_target_options(to: str | None, plan: str | None, group_size: int | None) -> None:
    """Raises unless exactly one of --to and --plan is given, and --group-size only with --to."""
    has_only_scheme = to is not None and plan is None
    has_only_plan = plan is not None and to is None and group_size is None
    if not (has_only_scheme or has_only_plan):
        raise db.ArgumentError("Give either --to SCHEME, with any --group-size, or --plan FILE.")


def _conversion_report(
    source: Path, destination: str, parts: str | None, calibration: "CalibrationReport | None"
) -> dict[str, Any]:
    """Returns the bytes before and after, the bytes in each scheme, and what calibration found."""
    before = reports.checkpoint_report(source, parts)
    after = reports.checkpoint_report(destination, parts)
    report = {"source_bytes": before["bytes"], "bytes": after["bytes"], "schemes": after["schemes"]}
    if calibration is not None:
        report["calibration"] = dataclasses.asdict(calibration)
    return report


def _print_conversion(
    report: dict[str, Any], destination: str, calibration: "CalibrationReport | None"
) -> None:
    """Prints what calibration found, and the sizes from `_conversion_report`."""
    if calibration is not None:
        _print_lines(calibration)
    summary = f"Wrote {destination}: {report['bytes']:,} bytes, from {report['source_bytes']:,}."
    print(printable(summary))


class _DestinationChecks(NamedTuple):
    """What the convert command finds out about the folder that it has written."""

    required_gpu: "Gpu | None"  # The one that --gpu names.
    failures_by_gpu: dict[str, str | None]  # Why vLLM would fail on each GPU, or None.
    findings: "Verification | None"  # None without --verify.

    @property
    def has_failed(self) -> bool:
        """Whether the folder was verified to be wrong, or vLLM would fail on the required GPU."""
        if self.findings is not None and self.findings.status == "wrong":
            return True
        if self.required_gpu is None:
            return False
        return self.failures_by_gpu.get(self.required_gpu.name) is not None

    def as_json(self) -> dict[str, Any]:
        report: dict[str, Any] = {"gpus": self.failures_by_gpu}
        if self.findings:
            report["verification"] = _as_json(self.findings)
        return report

    def print_text(self) -> None:
        """Prints the verification if there is one, and otherwise whether vLLM runs on each GPU."""
        from dtype_bridge.checkpoints.verification import gpu_rows

        if self.findings:
            _print_lines(self.findings)
            return
        for title, text in gpu_rows(self.failures_by_gpu).items():
            print(printable(f"{title:20}{text}"))


def verify(
    folder: str, gpu: _Gpu = None, tensor_parallel: _TensorParallel = 1, json: Json = False
) -> None:
    """Say whether a checkpoint is right, wrong or unknown. Exits with 1 if it is wrong."""
    from dtype_bridge import checkpoints

    findings = checkpoints.verify(folder, gpu, tensor_parallel)
    if json:
        print_json(_as_json(findings))
    else:
        _print_lines(findings)
    raise typer.Exit(1 if findings.status == "wrong" else 0)


def convert(
    source: Annotated[str, Argument(help="A file, a folder or a hub name.")],
    destination: str,
    to: Annotated[
        str | None, Option(help="A scheme, such as nvfp4, W4A16 or FP8_DYNAMIC, or a plain dtype.")
    ] = None,
    plan: Annotated[
        str | None, Option(metavar="FILE", help="A plan that Plan.save wrote, in place of --to.")
    ] = None,
    skip: Annotated[_Names, Option(help="A name, glob or re: pattern to leave as it is.")] = None,
    scale_rule: Annotated[str | None, Option(help="How scales are chosen, such as search.")] = None,
    activations: Annotated[str | None, Option(help="A scheme for the inputs.")] = None,
    compute: Annotated[str | None, Option(help="The dtype that the layers multiply in.")] = None,
    embeddings: Annotated[bool, Option("--embeddings", help="Convert the embeddings too.")] = False,
    group: Annotated[
        _Names, Option(help="Layers that share a scale: q_proj,k_proj,v_proj.")
    ] = None,
    group_size: Annotated[int | None, Option(help="How many values share a scale.")] = None,
    calibrate: Annotated[
        str | None,
        Option(metavar="DATA", help="Run GPTQ on this text, JSONL, or folder of images or audio."),
    ] = None,
    samples: Annotated[int | None, Option(help="The most samples to calibrate on: 128.")] = None,
    length: Annotated[int | None, Option(help="The most tokens in a window: 512.")] = None,
    smooth: Annotated[
        bool, Option("--smooth", help="Move the inputs' outliers into the weights.")
    ] = False,
    rotate: Annotated[
        int | None, Option(help="The size of a Hadamard rotation of the inputs, such as 32.")
    ] = None,
    kv_cache: Annotated[str | None, Option(help="fp8 calibrates the KV cache's scales.")] = None,
    device: Annotated[str | None, Option(help="Where to calibrate, such as cuda:1.")] = None,
    parts: Annotated[
        str | None, Option(help="The models of a pipeline to convert: transformer,text_encoder.")
    ] = None,
    verify: Annotated[
        bool, Option("--verify", help="Run the verify command on the result.")
    ] = False,
    gpu: _Gpu = None,
    tensor_parallel: _TensorParallel = 1,
    for_vllm: Annotated[
        bool,
        Option("--for-vllm", help="Quantize experts even where transformers cannot load them."),
    ] = False,
    shard_bytes: Annotated[int, Option(help="The size of an output shard.")] = 2 * 10**9,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an old checkpoint.")] = False,
    json: Json = False,
) -> None:
    """Rewrite a checkpoint in another scheme, in the compressed-tensors layout."""
    from dtype_bridge import checkpoints
    from dtype_bridge.checkpoints import serving, verification
    from dtype_bridge.checkpoints.files import source_files
    from dtype_bridge.checkpoints.readers.export_rules import ServingWarning
    from dtype_bridge.models import Plan
    from dtype_bridge.models.plans.choices import spelled_out
    from dtype_bridge.plumbing.ranks import is_first_rank

    _check_target_options(to, plan, group_size)
    # A name such as W4A16 gives the schemes of both the weights and the inputs.
    weight_scheme, input_scheme = spelled_out(to, activations)
    target = _target(weight_scheme, group_size) if plan is None else Plan.load(plan)
    # This validates both options before the long conversion, and gives None without --gpu.
    required_gpu = verification.checked_deployment(gpu, tensor_parallel)
    root = source_files.located(source)  # A hub name is downloaded here.

    with _logging_progress(), warnings.catch_warnings():
        # What vLLM cannot serve is reported below for each GPU, so a warning would repeat it.
        warnings.simplefilter("ignore", ServingWarning)
        calibration = checkpoints.convert(
            root,
            destination,
            target,
            skip=_skip_patterns(skip or []),
            scale_rule=scale_rule,
            activations=input_scheme,
            compute=compute,
            embeddings=embeddings,
            groups=[names.split(",") for names in group or []],
            rotate=rotate,
            kv_cache=kv_cache,
            calibration=calibrate,
            samples=samples,
            length=length,
            smooth=smooth,
            device=device,
            parts=parts,
            overwrite=overwrite,
            shard_bytes=shard_bytes,
            for_vllm=for_vllm,
        )
    if not is_first_rank():  # Of several processes, only one reports.
        return

    report = _conversion_report(root, destination, parts, calibration)
    if not json:  # It is printed at once, as the checks below can take long.
        _print_conversion(report, destination, calibration)
    named_gpus = [required_gpu] if required_gpu else []
    checks = _DestinationChecks(
        required_gpu=required_gpu,
        failures_by_gpu=serving.causes_in(destination, named_gpus, tensor_parallel),
        findings=checkpoints.verify(destination, gpu, tensor_parallel) if verify else None,
    )
    if json:
        print_json(report | checks.as_json())
    else:
        checks.print_text()
    raise typer.Exit(1 if checks.has_failed else 0)
