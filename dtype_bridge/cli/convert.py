"""The convert command."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

import dtype_bridge as db
from dtype_bridge.cli import reports
from dtype_bridge.cli.output import Json, print_json, printable

_Names = list[str] | None


def _with_groups(to: str, size: int | None) -> Any:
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
    return with_block(target, (size,) * max(len(target.block), 1))


def _print_verdict(found: dict[str, Any]) -> None:
    lines = [f"Loaded with {found['loader']}."]
    for kind in ("missing", "unexpected"):
        lines.append(f"{kind} tensors: {len(found[kind])} {' '.join(found[kind][:3])}".rstrip())
    if unused := found["unused"]:
        lines.append(f"It has no use for {len(unused)} extra tensors, such as {unused[0]}.")
    for what in ("weights", "outputs"):
        if (sqnr := found[f"{what}_sqnr"]) is not None:
            lines.append(f"The {what} agree with ours to {sqnr:.1f} dB.")
    lines.append(f"It is wrong: {found['problem']}" if found["problem"] else "It is right.")
    print("\n".join(map(printable, lines)))


def convert(
    source: Annotated[str, Argument(help="A file, a folder or a hub name.")],
    destination: str,
    to: Annotated[str, Option(help="A scheme, such as nvfp4, or a plain dtype.")],
    skip: Annotated[_Names, Option(help="A name, glob or re: pattern to leave.")] = None,
    scale_rule: Annotated[str | None, Option(help="Such as search.")] = None,
    activations: Annotated[str | None, Option(help="A scheme for the inputs.")] = None,
    group: Annotated[
        _Names, Option(help="Layers that share a scale: q_proj,k_proj,v_proj.")
    ] = None,
    group_size: Annotated[int | None, Option(help="How many values share a scale.")] = None,
    calibrate: Annotated[
        str | None, Option(metavar="TEXT_FILE", help="Round the weights for this UTF-8 text.")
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

    target, root = _with_groups(to, group_size), source_files.located(source)
    skip = [
        one for given in skip or [] for one in ([given] if "re:" in given else given.split(","))
    ]
    options: dict[str, Any] = {"skip": skip, "scale_rule": scale_rule, "activations": activations}
    options |= {"groups": [names.split(",") for names in group or []]}
    options |= {"overwrite": overwrite, "shard_bytes": shard_bytes}
    if calibrate is None:
        checkpoints.convert(root, destination, target, **options)
    else:
        calibrated.convert(root, destination, target, calibrate, **options)
    if not writer.is_first_rank():
        return
    before, after = (reports.checkpoint_report(path) for path in (root, destination))
    report = {"source_bytes": before["bytes"], "bytes": after["bytes"], "schemes": after["schemes"]}
    if not json:
        print(
            printable(f"Wrote {destination}: {after['bytes']:,} bytes, from {before['bytes']:,}.")
        )
    if verify:
        report["verification"] = found = verification.verify(destination)
    if json:
        print_json(report)
    elif verify:
        _print_verdict(found)
    raise typer.Exit(int(verify and bool(found["problem"])))
