"""The commands and their options."""

import io
import os
import sys
import warnings
from typing import Annotated

import typer
from typer import Argument, Option

import dtype_bridge as db
from dtype_bridge.cli import check, convert, reports
from dtype_bridge.cli.output import Json, print_json, print_table, printable
from dtype_bridge.dtypes.formats import FORMATS
from dtype_bridge.dtypes.libraries import LIBRARIES
from dtype_bridge.dtypes.registry import named

app = typer.Typer(
    help=db.__doc__, add_completion=False, context_settings={"help_option_names": ["-h", "--help"]}
)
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
    pass  # This only declares the options that come before a command.


@app.command()
def show(name: Annotated[str, Argument(help="A format or a scheme.")], json: Json = False) -> None:
    """Show a format's properties and its name in every library, or a scheme's fields."""
    is_format = named(name) is not None
    report = reports.format_report(name) if is_format else reports.scheme_report(name)
    if json:
        return print_json(report)
    name_by_library = report.pop("names", {})  # A scheme has none.
    blank_row = ("", "")
    print_table([*report.items(), blank_row, *name_by_library.items()])


@app.command()
def table(json: Json = False) -> None:
    """List every format, with its name in every library."""
    formats = [reports.format_report(name) for name in FORMATS]
    if json:
        return print_json(formats)
    rows = [(report["name"], report["bits"], *report["names"].values()) for report in formats]
    print_table(rows, ["format", "bits", *LIBRARIES])


@app.command()
def inspect(path: Annotated[str, Argument(help="A file or a folder.")], json: Json = False) -> None:
    """List a checkpoint's tensors, schemes and bytes."""
    report = reports.checkpoint_report(path)
    if json:
        return print_json(report)
    rows = []
    for tensor in report["tensors"]:
        shape = "x".join(map(str, tensor["shape"]))
        rows.append((tensor["name"], shape, tensor["scheme"], f"{tensor['bytes']:,}"))
    totals = [*report["schemes"].items(), ("all", report["bytes"])]
    rows += [("total", "", scheme, f"{size:,}") for scheme, size in totals]
    print_table(rows, ["tensor", "shape", "scheme", "bytes"])


app.command()(convert.convert)
app.command()(convert.verify)


@app.command()
def doctor(json: Json = False) -> None:
    """List the libraries, driver, GPU and SIMD path found, and what to install for the rest."""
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
    raise typer.Exit(0 if report["ok"] else 1)


def _print_to_stderr(kind: str, message: object) -> None:
    one_line = " ".join(str(message).splitlines())
    print(f"{kind}: {printable(one_line)}", file=sys.stderr)


def _message_of(error: Exception) -> str:
    """Returns what to print for an error. One that we do not expect comes with its type."""
    # typer's usage errors have no public class in common across its versions.
    if format_message := getattr(error, "format_message", None):
        return format_message()
    if isinstance(error, db.DTypeBridgeError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _run(arguments: list[str]) -> int:
    """Runs a command line and returns its exit status. Errors are left to the caller."""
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
    """Exits with 0, with 1 if a check fails, or with 2 after an error.

    `arguments` are by default the process's own, and with none it prints the help. Each warning or
    error is one line on stderr. Ctrl-C exits with 130.
    """
    if arguments is None:
        arguments = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A character that the terminal's encoding lacks is then escaped, and raises no error.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **more: _print_to_stderr("warning", message)
        try:
            status = _run(arguments or ["--help"])
        except BrokenPipeError:
            # A reader such as `head` has closed the pipe, which is no failure. stdout now goes to
            # the null device, so that Python's flush at exit does not raise again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            status = 0
        except KeyboardInterrupt:
            status = 130  # As a shell reports SIGINT.
        except Exception as error:
            _print_to_stderr("error", _message_of(error))
            status = 2
    sys.exit(status)
