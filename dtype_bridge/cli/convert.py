"""The convert command."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import dtype_bridge as db
from dtype_bridge.cli import reports
from dtype_bridge.cli.output import Json, print_json, printable

if TYPE_CHECKING:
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


def _print_verification(report: dict[str, Any]) -> None:
    lines = [f"Loaded with {report['loader']}."]
    for kind in ("missing", "unexpected"):
        lines.append(f"{kind} tensors: {len(report[kind])} {' '.join(report[kind][:3])}".rstrip())
    if unused := report["unused"]:
        lines.append(f"It has no use for {len(unused)} extra tensors, such as {unused[0]}.")
    for what in ("weights", "outputs"):
        if (sqnr := report[f"{what}_sqnr"]) is not None:
            lines.append(f"The {what} agree with ours to {sqnr:.1f} dB.")
    lines.append(f"It is wrong: {report['problem']}" if report["problem"] else "It is right.")
    print("\n".join(map(printable, lines)))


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
        bool, Option("--verify", help="Load the result with its library. Exits with 1 if wrong.")
    ] = False,
    shard_bytes: Annotated[int, Option(help="The size of an output shard.")] = 2 * 10**9,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an old checkpoint.")] = False,
    json: Json = False,
) -> None:
    """Rewrite a checkpoint in another scheme, in the compressed-tensors layout."""
    from dtype_bridge import checkpoints
    from dtype_bridge.checkpoints import calibrated, verification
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
    if verify:
        report["verification"] = verification.verify(destination)
    if json:
        print_json(report)
    elif verify:
        _print_verification(report["verification"])
    is_wrong = verify and report["verification"]["problem"]
    raise typer.Exit(1 if is_wrong else 0)
