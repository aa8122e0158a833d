"""A plan as a table."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dtype_bridge.models.plans.entries import CachePlan, LayerPlan, OperatorPlan, shown, target_name

_INDEX = re.compile(r"(?<![^.])([0-9]{1,9})(?![^.])")
_HEADINGS = ("layer", "type", "shape", "weights", "inputs", "SQNR", "bytes", "")
_NUMERIC = "SQNR", "bytes", "launches", "staged bytes", "share"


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
    """Groups layers whose cells are equal and whose names differ only in numbers, under titles."""
    groups = defaultdict(list)
    for name, row in cells.items():
        without_numbers = tuple(_INDEX.split(name)[::2])
        groups[without_numbers, row].append(name)
    return ((_title(names), names) for names in groups.values())


def titles(names: Iterable[str]) -> str:
    """Returns the names for a message, with those that differ only in numbers as one."""
    return ", ".join(title for title, _ in alike(dict.fromkeys(names)))


def _decibels(sqnr: float | None) -> str:
    return "" if sqnr is None else f"{sqnr:.1f} dB"


class _Line(NamedTuple):
    """One line of the table. The fields are in the order of `_HEADINGS`."""

    title: str = ""
    type: str = ""
    shape: str = ""
    weights: str = ""
    inputs: str = ""
    sqnr: str = ""
    nbytes: str = ""
    remark: str = ""


def _remarks(entry: LayerPlan) -> Iterator[str]:
    if entry.tied_to is not None:
        yield f"tied to {entry.tied_to}"
    if entry.scale_rule:
        yield f"{entry.scale_rule} scales"
    if entry.rotate:
        yield f"rotated by {entry.rotate}"
    if entry.compute:
        yield f"computes in {target_name(entry.compute)}"
    if entry.group is not None:
        yield "shares its scale"
    if entry.norm:
        yield f"then {entry.norm}"
    if entry.relu:
        yield "then relu"
    if entry.is_static and not entry.input_range:
        yield "not reached in calibration"


def _layer_line(entry: LayerPlan) -> _Line:
    """Returns the line without its title and bytes, so that layers that are alike are equal."""
    line = _Line(type=entry.type, shape="x".join(map(str, entry.shape)))
    if entry.scheme is None:
        return line._replace(weights="left", remark=entry.reason)
    inputs = str(entry.activations) if entry.activations else ""
    if entry.is_static:
        inputs += ", static"
    return line._replace(
        weights=target_name(entry.scheme),
        inputs=inputs,
        sqnr=_decibels(entry.sqnr),
        remark=", ".join(_remarks(entry)),
    )


def _operator_line(name: str, entry: OperatorPlan) -> _Line:
    if not entry.activations:
        return _Line(name, type="operator", weights="left", remark=entry.reason)
    return _Line(
        name,
        type="operator",
        weights=str(entry.scheme or ""),
        inputs=f"{entry.activations}, static",
        sqnr=_decibels(entry.sqnr),
        nbytes=str(entry.nbytes),
        remark="then relu" if entry.relu else "",
    )


def table(
    layers: dict[str, LayerPlan],
    operators: dict[str, OperatorPlan],
    caches: dict[str, CachePlan],
    other_bytes: int,
    notes: Sequence[str],
) -> str:
    rows: list[Sequence[str]] = [_HEADINGS]
    layer_lines = {name: _layer_line(entry) for name, entry in layers.items()}
    for title, names in alike(layer_lines):
        nbytes = sum(layers[name].nbytes for name in names)
        rows.append(layer_lines[names[0]]._replace(title=title, nbytes=f"{nbytes:,}"))
    for name, operator in operators.items():
        rows.append(_operator_line(name, operator))
    for title, names in alike({name: cache.key_amax is None for name, cache in caches.items()}):
        nbytes = sum(caches[name].nbytes for name in names)
        remark = "not calibrated" if caches[names[0]].key_amax is None else ""
        rows.append(
            _Line(title, "KV cache", inputs="fp8, static", nbytes=str(nbytes), remark=remark)
        )
    rows.append(_Line("everything else", nbytes=f"{other_bytes:,}"))
    before = other_bytes + sum(entry.held_bytes for entry in layers.values())
    after = other_bytes + sum(entry.nbytes for entry in layers.values())
    after += sum(operator.nbytes for operator in operators.values())
    after += sum(cache.nbytes for cache in caches.values())
    rows.append(_Line("total", nbytes=f"{after:,}", remark=f"from {before:,}"))
    return "\n".join([lined_up(rows), *notes])


def lined_up(rows: Sequence[Sequence[str]]) -> str:
    """Returns the rows as aligned text.

    The first row has the headings. A column with nothing under its heading is left out.
    """
    columns = [_aligned(column) for column in zip(*rows, strict=True) if any(column[1:])]
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _aligned(column: Sequence[str]) -> list[str]:
    justify = str.rjust if column[0] in _NUMERIC else str.ljust
    width = max(map(len, column))
    return [justify(cell, width) for cell in column]
