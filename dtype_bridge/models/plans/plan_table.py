"""A plan as a table."""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from dtype_bridge.models.plans.entries import LayerPlan, OperatorPlan, shown, target_name

_INDEX = re.compile(r"(?<![^.])([0-9]{1,9})(?![^.])")
_HEADINGS = ("layer", "type", "shape", "weights", "inputs", "SQNR", "bytes", "")
_NUMERIC = "SQNR", "bytes", "launches", "staged bytes", "share"


def _spans(numbers: set[int]) -> str:
    """{0-2,5} for 0, 1, 2 and 5."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in spans)
    return f"{{{text}}}" if len(numbers) > 1 else text


def _folded(names: list[str]) -> str:
    columns = enumerate(zip(*map(_INDEX.split, names), strict=True))
    name = "".join(_spans(set(map(int, parts))) if n % 2 else parts[0] for n, parts in columns)
    return f"{name} (x{len(names)})" if len(names) > 1 else shown(names[0])


def alike(cells: Mapping[str, Hashable]) -> Iterator[tuple[str, list[str]]]:
    """The layers whose names differ only in numbers and whose cells are equal, under one title."""
    found = defaultdict(list)
    for name, row in cells.items():
        found[tuple(_INDEX.split(name)[::2]), row].append(name)
    return ((_folded(names), names) for names in found.values())


def _decibels(sqnr: float | None) -> str:
    return "" if sqnr is None else f"{sqnr:.1f} dB"


def _cells(entry: LayerPlan) -> tuple[str, ...]:
    what = entry.type, "x".join(map(str, entry.shape))
    if entry.scheme is None:
        return *what, "left", "", "", entry.reason
    inputs = f"{entry.activations}{', static' * entry.is_static}" if entry.activations else ""
    remarks = {
        f"tied to {entry.tied_to}": entry.tied_to is not None,
        f"{entry.scale_rule} scales": entry.scale_rule,
        f"computes in {entry.compute and target_name(entry.compute)}": entry.compute,
        "shares its scale": entry.group is not None,
        f"+ {entry.norm}": entry.is_fused and entry.norm,
        "+ relu": entry.is_fused and entry.relu,
        "not reached in calibration": entry.is_static and not entry.input_range,
    }
    remark = ", ".join(text for text, holds in remarks.items() if holds)
    return *what, target_name(entry.scheme), inputs, _decibels(entry.sqnr), remark


def table(
    layers: dict[str, LayerPlan],
    operators: dict[str, OperatorPlan],
    other_bytes: int,
    notes: Sequence[str],
) -> str:
    rows: list[Sequence[str]] = [_HEADINGS]
    for title, names in alike({name: _cells(entry) for name, entry in layers.items()}):
        *cells, remark = _cells(layers[names[0]])
        rows.append([title, *cells, f"{sum(layers[n].nbytes for n in names):,}", remark])
    for name, op in operators.items():
        cells = [
            str(op.scheme or ""),
            f"{op.activations}, static",
            _decibels(op.sqnr),
            str(op.nbytes),
        ]
        cells = (
            [*cells, "+ relu" * bool(op.relu)]
            if op.activations
            else ["left", "", "", "", op.reason]
        )
        rows.append([name, "operator", "", *cells])
    rows.append(["everything else", *[""] * 5, f"{other_bytes:,}", ""])
    before = other_bytes + sum(entry.held_bytes for entry in layers.values())
    after = other_bytes + sum(entry.nbytes for entry in layers.values())
    after += sum(op.nbytes for op in operators.values())
    rows.append(["total", *[""] * 5, f"{after:,}", f"from {before:,}"])
    return "\n".join([lined_up(rows), *notes])


def lined_up(rows: Sequence[Sequence[str]]) -> str:
    """The first row has the headings. A column with nothing under its heading is left out."""
    columns = [_aligned(column) for column in zip(*rows, strict=True) if any(column[1:])]
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _aligned(column: Sequence[str]) -> list[str]:
    justify = str.rjust if column[0] in _NUMERIC else str.ljust
    width = max(map(len, column))
    return [justify(cell, width) for cell in column]
