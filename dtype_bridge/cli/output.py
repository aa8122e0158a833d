"""How the commands print."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Option

Json = Annotated[bool, Option("--json", help="Print JSON.")]


def printable(value: object) -> str:
    """Escapes control characters, so that a name from a file cannot move the cursor."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def print_table(rows: Iterable[Sequence[object]], headings: Sequence[str] = ()) -> None:
    """Prints one line for each row, however long, so that nothing is cut and grep works."""
    table = Table(*headings, box=None, show_header=bool(headings), pad_edge=False)
    for row in rows:
        table.add_row(*[Text("-" if cell is None else printable(cell)) for cell in row])
    console = Console(width=1 << 16)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
