"""The convert and verify commands."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import dtype_bridge as db
from dtype_bridge.cli import reports
from dtype_bridge.cli.output import Json, print_json, printable

if TYPE_CHECKING:
    from dtype_bridge.checkpoints import Verification
    from dtype_bridge.models.plans.entries import Target

_Names = list[str] | None


def _target(to: str, size: int | None) -> "Target":
    """Returns the scheme or dtype that --to and --group-size name."""
    from dtype_bridge.models.plans.entries import as_target
    from dtype_bridge.tensors.schemes import Scheme, with_block

    target = as_target(to)
    if size is None:
        return target
    if not isinstance(target, Scheme) or size < 1:
        raise db.ArgumentError(
            f"--group-size is a positive size for a scheme, not {size} for {to}."
        )
    if target.name in ("nvfp4", "mxfp4", "mxfp6", "mxfp8") and target.block != (size,):
        raise db.ArgumentError(
            f"{target} has groups of {target.block[0]} by definition, not {size}."
        )
    block = (size, size) if len(target.block) == 2 else (size,)
    return with_block(target, block)


def _skip_patterns(arguments: list[str]) -> list[str]:
    """Splits each --skip at its commas, unless it is a regular expression."""
    patterns = []
    for argument in arguments:
        patterns += [argument] if "re:" in argument else argument.split(",")
    return patterns


def _as_json(findings: "Verification") -> dict[str, Any]:
    problem = findings.cause if findings.status == "wrong" else None
    return dataclasses.asdict(findings) | {"problem": problem}


def _print_verification(findings: "Verification") -> None:
    print("\n".join(map(printable, str(findings).splitlines())))


def verify(folder: str, json: Json = False) -> None:
    """Say whether a checkpoint is right, wrong or unknown. Exits with 1 if it is wrong."""
    from dtype_bridge import checkpoints

    findings = checkpoints.verify(folder)
    if json:
        print_json(_as_json(findings))
    else:
        _print_verification(findings)
    raise typer.Exit(1 if findings.status == "wrong" else 0)


def convert(
    source: Annotated[str, Argument(help="A file, a folder or a hub name.")],
    destination: str,
    to: Annotated[str, Option(help="A scheme, such as nvfp4, or a plain dtype.")],
    skip: Annotated[_Names, Option(help="A name, glob or re: pattern to leave as it is.")] = None,
    scale_rule: Annotated[str | None, Option(help="How scales are chosen, such as search.")] = None,
    activations: Annotated[str | None, Option(help="A scheme for the inputs.")] = None,
    group: Annotated[
        _Names, Option(help="Layers that share a scale: q_proj,k_proj,v_proj.")
    ] = None,
    group_size: Annotated[int | None, Option(help="How many values share a scale.")] = None,
    calibrate: Annotated[
        str | None, Option(metavar="TEXT_FILE", help="Run GPTQ, calibrated on this UTF-8 text.")
    ] = None,
    verify: Annotated[
        bool, Option("--verify", help="Run the verify command on the result.")
    ] = False,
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
    from dtype_bridge.checkpoints import calibrated
    from dtype_bridge.checkpoints.files import source_files, writer

    target = _target(to, group_size)
    root = source_files.located(source)
    options: dict[str, Any] = {
        "skip": _skip_patterns(skip or []),
        "scale_rule": scale_rule,
        "activations": activations,
        "groups": [names.split(",") for names in group or []],
        "overwrite": overwrite,
        "shard_bytes": shard_bytes,
        "for_vllm": for_vllm,
    }
    if calibrate is None:
        checkpoints.convert(root, destination, target, **options)
    else:
        calibrated.convert(root, destination, target, calibrate, **options)
    if not writer.is_first_rank():
        return
    before = reports.checkpoint_report(root)
    after = reports.checkpoint_report(destination)
    report = {"source_bytes": before["bytes"], "bytes": after["bytes"], "schemes": after["schemes"]}
    if not json:
        summary = f"Wrote {destination}: {after['bytes']:,} bytes, from {before['bytes']:,}."
        print(printable(summary))
    findings = checkpoints.verify(destination) if verify else None
    if json:
        print_json(report | ({"verification": _as_json(findings)} if findings else {}))
    elif findings:
        _print_verification(findings)
    raise typer.Exit(1 if findings and findings.status == "wrong" else 0)
