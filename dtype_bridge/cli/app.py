"""The commands and their options."""

import io
import os
import sys
import warnings
from typing import Annotated, Any

import typer
from typer import Argument, Option

import dtype_bridge as db
from dtype_bridge.cli import check, convert, reports
from dtype_bridge.cli.output import Json, print_json, print_table, printable
from dtype_bridge.dtypes.formats import FORMATS
from dtype_bridge.dtypes.libraries import LIBRARIES
from dtype_bridge.dtypes.registry import named

_STYLE: dict[str, Any] = {"context_settings": {"help_option_names": ["-h", "--help"]}}
app = typer.Typer(help=db.__doc__, add_completion=False, **_STYLE)
app.add_typer(check.app, name="check")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dtype-bridge {db.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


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


app.command()(convert.convert)


@app.command()
def doctor(json: Json = False) -> None:
    """The libraries, driver, GPU and SIMD path found, and what to install for the rest."""
    report = reports.machine_report()
    if json:
        return print_json(report)
    print_table((name, row["found"] or f"missing: {row['advice']}") for name, row in report.items())


@app.command()
def selftest(
    device: Annotated[str | None, Option(help="By default, the GPU if there is one.")] = None,
    json: Json = False,
) -> None:
    """Check each operator and scheme against float64, and time it. Exits with 1 on a mismatch."""
    from dtype_bridge.cli import selftest

    report = selftest.report(device)
    if json:
        print_json(report)
    else:
        selftest.print_report(report)
    raise typer.Exit(int(not report["ok"]))


def _say(kind: str, message: object) -> None:
    print(f"{kind}: {printable(' '.join(str(message).splitlines()))}", file=sys.stderr)


def _run(arguments: list[str]) -> int:
    command = typer.main.get_command(app)
    try:
        # Not through typer's own main, which turns a closed pipe into a failure.
        with command.make_context("dtype-bridge", arguments) as context:
            command.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    finally:
        sys.stdout.flush()
    return 0


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0, with 1 if a check fails, or with 2 after an error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **more: _say("warning", message)
        try:
            status = _run((sys.argv[1:] if arguments is None else arguments) or ["--help"])
        except BrokenPipeError:  # The reader has what it wanted. Nothing more is written to it.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            status = 0
        except KeyboardInterrupt:
            status = 130
        except Exception as error:
            # typer's usage errors have no public class in common across its versions.
            known = isinstance(error, db.DTypeBridgeError | OSError)
            usage = getattr(error, "format_message", None)
            _say(
                "error",
                usage() if usage else error if known else f"{type(error).__name__}: {error}",
            )
            status = 2
    sys.exit(status)
