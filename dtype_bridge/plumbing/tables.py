"""Tables of layers, in which those that differ only in their numbers share a line."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from dtype_bridge.plumbing.module_names import shown

# A number that is a whole part of a dotted name: it splits "layers.12.fc1" into "layers.", "12"
# and ".fc1".
_INDEX = re.compile(r"(?<![^.])([0-9]{1,9})(?![^.])")
_NUMERIC = "SQNR", "bytes", "launches", "staged bytes", "share"  # Columns that align right.


def _spans(numbers: set[int]) -> str:
    """Returns "{0-2,5}" for 0, 1, 2 and 5."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(numbers) > 1 else text


def _title(names: list[str]) -> str:
    """Returns one title, such as "layers.{0-1}.mlp (x2)", for names that differ only in numbers."""
    if len(names) == 1:
        return shown(names[0])
    split_names = [_INDEX.split(name) for name in names]  # Text and numbers take turns.
    title = ""
    for position, pieces in enumerate(zip(*split_names, strict=True)):
        is_number = position % 2 == 1
        title += _spans({int(piece) for piece in pieces}) if is_number else pieces[0]
    return f"{title} (x{len(names)})"


def alike(cells: Mapping[str, Hashable]) -> Iterator[tuple[str, list[str]]]:
    """Groups layers whose cells are equal and whose names differ only in numbers.

    `cells` maps each layer's name to its row. Each group is returned as its title and its names.
    """
    groups = defaultdict(list)
    for name, row in cells.items():
        without_numbers = tuple(_INDEX.split(name)[::2])  # Text and numbers take turns.
        groups[without_numbers, row].append(name)
    return ((_title(names), names) for names in groups.values())


def titles(names: Iterable[str]) -> str:
    """Joins names for a message. ["h.0.fc", "h.1.fc", "head"] gives "h.{0-1}.fc (x2), head"."""
    return ", ".join(title for title, _ in alike(dict.fromkeys(names)))


def aligned_text(rows: Sequence[Sequence[str]]) -> str:
    """Returns the rows as aligned text.

    The first row has the headings. A column with nothing under its heading is left out.
    """
    columns = [_aligned(column) for column in zip(*rows, strict=True) if any(column[1:])]
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _aligned(column: Sequence[str]) -> list[str]:
    """Returns a column's cells padded to one width. The first cell is its heading."""
    justify = str.rjust if column[0] in _NUMERIC else str.ljust
    width = max(map(len, column))
    return [justify(cell, width) for cell in column]
