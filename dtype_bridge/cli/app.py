"""The commands and their options."""

import os
import sys
import warnings
from typing import Annotated, Any

import typer
from typer import Argument, Option

import dtype_bridge as db
from dtype_bridge.cli import reports
from dtype_bridge.cli.output import print_json, print_table, printable
from dtype_bridge.dtypes.formats import FORMATS
from dtype_bridge.dtypes.libraries import LIBRARIES
from dtype_bridge.dtypes.registry import named

_STYLE: dict[str, Any] = {"context_settings": {"help_option_names": ["-h", "--help"]}}
app = typer.Typer(help=db.__doc__, add_completion=False, **_STYLE)
check = typer.Typer(
    help="Compile a graph for one card or all. The exit status is 1 if a card falls short."
)
app.add_typer(check, name="check")

Json = Annotated[bool, Option("--json", help="Print JSON.")]
Gpus = Annotated[list[str] | None, Option("--gpu", help="A card, such as h100. By default, all.")]
Scheme = Annotated[str, Option("--scheme", help="The scheme or dtype of both operands.")]
Weights = Annotated[str | None, Option("--weights", help="That of the second, if it differs.")]
Bias = Annotated[bool, Option("--bias", help="Add a bias.")]
Activation = Annotated[str | None, Option(help="relu, gelu, gelu_tanh or silu.")]
OutDtype = Annotated[str | None, Option(help="The dtype of the output.")]
Strict = Annotated[bool, Option("--strict", help="Fail unless native, not only if unsupported.")]


@app.command()
def show(name: Annotated[str, Argument(help="A format or a scheme.")], json: Json = False) -> None:
    """A format's facts, and its name in every library."""
    report = reports.format_report(name) if named(name) else reports.scheme_report(name)
    if json:
        return print_json(report)
    names = report.pop("names", {})
    print_table([*report.items(), ("", ""), *names.items()])


@app.command()
def table(json: Json = False) -> None:
    """Every format, and its name in every library."""
    found = [reports.format_report(name) for name in FORMATS]
    if json:
        return print_json(found)
    rows = [(row["name"], row["bits"], *row["names"].values()) for row in found]
    print_table(rows, ["format", "bits", *LIBRARIES])


def _judge(graph: Any, gpus: list[str] | None, strict: bool, json: bool) -> None:
    from dtype_bridge.graphs.cards import GPU_NAMES

    names = [name for given in gpus or ["all"] for name in given.split(",")]
    cards = [card for name in names for card in (GPU_NAMES if name.lower() == "all" else [name])]
    verdicts = {card: graph.check(card) for card in cards}
    if json:
        print_json({card: support._asdict() for card, support in verdicts.items()})
    else:
        print(repr(graph))
        print_table([(card, s.status, s.reason) for card, s in verdicts.items()])
    failing = ("unsupported", "emulated", "unknown") if strict else ("unsupported",)
    raise typer.Exit(int(any(support.status in failing for support in verdicts.values())))


@check.command()
def matmul(
    sizes: Annotated[list[str], Argument(help="MxNxK, or BxMxNxK.")],
    scheme: Scheme = "bf16",
    weights: Weights = None,
    gpu: Gpus = None,
    bias: Bias = False,
    activation: Activation = None,
    out_dtype: OutDtype = None,
    strict: Strict = False,
    json: Json = False,
) -> None:
    """An M x K input times an N x K weight."""
    from dtype_bridge.cli import graphs

    graph = graphs.matmul(
        " ".join(sizes), scheme, weights or scheme, bias, activation=activation, out_dtype=out_dtype
    )
    _judge(graph, gpu, strict, json)


@check.command()
def conv(
    input: Annotated[str, Argument(help="The input's shape, such as 32x64x56x56.")],
    weight: Annotated[str, Argument(help="The weight's shape, such as 128x64x3x3.")],
    scheme: Scheme = "bf16",
    weights: Weights = None,
    stride: str = "1",
    padding: str = "0",
    dilation: str = "1",
    groups: int = 1,
    transposed: Annotated[bool, Option("--transposed")] = False,
    gpu: Gpus = None,
    bias: Bias = False,
    activation: Activation = None,
    out_dtype: OutDtype = None,
    strict: Strict = False,
    json: Json = False,
) -> None:
    """A convolution in one, two or three dimensions."""
    from dtype_bridge.cli import graphs

    graph = graphs.conv(
        input, weight, scheme, weights or scheme, bias,
        {"stride": stride, "padding": padding, "dilation": dilation},
        groups=groups, transposed=transposed, activation=activation, out_dtype=out_dtype,
    )  # fmt: skip
    _judge(graph, gpu, strict, json)


@app.command()
def inspect(path: Annotated[str, Argument(help="A file or a folder.")], json: Json = False) -> None:
    """A checkpoint's tensors, schemes and bytes."""
    report = reports.checkpoint_report(path)
    if json:
        return print_json(report)
    rows = [
        (t["name"], "x".join(map(str, t["shape"])), t["scheme"], f"{t['bytes']:,}")
        for t in report["tensors"]
    ]
    totals = [*report["schemes"].items(), ("all", report["bytes"])]
    rows += [("total", "", scheme, f"{size:,}") for scheme, size in totals]
    print_table(rows, ["tensor", "shape", "scheme", "bytes"])


@app.command()
def convert(
    source: str,
    destination: str,
    to: Annotated[str, Option(help="A scheme, such as nvfp4, or a plain dtype.")],
    skip: Annotated[list[str] | None, Option(help="A name, glob or re: pattern to leave.")] = None,
    scale_rule: Annotated[str | None, Option(help="Such as search.")] = None,
    activations: Annotated[str | None, Option(help="A scheme for inputs, on the fly.")] = None,
    group: Annotated[
        list[str] | None, Option(help="Layers that share a scale: q_proj,k_proj,v_proj.")
    ] = None,
    shard_bytes: Annotated[int, Option(help="The size of an output shard.")] = 2 * 10**9,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an old checkpoint.")] = False,
    json: Json = False,
) -> None:
    """Rewrite a checkpoint in another scheme, in the compressed-tensors layout."""
    from dtype_bridge import checkpoints

    skip = [
        one for given in skip or [] for one in ([given] if "re:" in given else given.split(","))
    ]
    checkpoints.convert(
        source, destination, to, skip, scale_rule, activations=activations, overwrite=overwrite,
        groups=[names.split(",") for names in group or []], shard_bytes=shard_bytes,
    )  # fmt: skip
    if os.environ.get("RANK", "0") != "0":
        return
    before, after = reports.checkpoint_report(source), reports.checkpoint_report(destination)
    if json:
        return print_json(
            {"source_bytes": before["bytes"], "bytes": after["bytes"], "schemes": after["schemes"]}
        )
    print(printable(f"Wrote {destination}: {after['bytes']:,} bytes, from {before['bytes']:,}."))


@app.command()
def doctor(json: Json = False) -> None:
    """The libraries, driver, GPU and SIMD path found, and what to install for the rest."""
    report = reports.machine_report()
    if json:
        return print_json(report)
    print_table((name, row["found"] or f"missing: {row['advice']}") for name, row in report.items())


def _say(kind: str, message: object) -> None:
    print(f"{kind}: {printable(' '.join(str(message).splitlines()))}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0, with 1 if a check fails, or with 2 after an error."""
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **more: _say("warning", message)
        try:
            sys.exit(app(arguments, prog_name="dtype-bridge", standalone_mode=False) or 0)
        except Exception as error:
            # typer's usage errors have no public class in common across its versions.
            if not isinstance(error, db.DTypeBridgeError | OSError) and not hasattr(
                error, "format_message"
            ):
                raise
            _say("error", getattr(error, "format_message", error.__str__)())
            sys.exit(2)
