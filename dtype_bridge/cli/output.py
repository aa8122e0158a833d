"""How the commands print."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Option

Json = Annotated[bool, Option("--json", help="Print JSON.")]


def printable(value: object) -> str:
    """A name from a file cannot move the cursor or start a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


def print_table(rows: Iterable[Sequence[object]], headings: Sequence[str] = ()) -> None:
    """One line for each row, however wide, so that nothing is cut and grep works."""
    table = Table(*headings, box=None, show_header=bool(headings), pad_edge=False)
    for row in rows:
        table.add_row(*[Text("-" if cell is None else printable(cell)) for cell in row])
    console = Console(width=1 << 16)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
