"""A plan as a table."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dtype_bridge.models.plans.entries import CachePlan, LayerPlan, OperatorPlan, target_name
from dtype_bridge.plumbing.tables import aligned_text, alike

_HEADINGS = ("layer", "type", "shape", "weights", "inputs", "SQNR", "bytes", "")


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
    """Yields the phrases for the last column of a converted layer's line."""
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
    # The batch norm and the relu that calibration saw after the layer.
    if entry.norm:
        yield f"then {entry.norm}"
    if entry.relu:
        yield "then relu"
    # A static input has an empty range if calibration never called the layer.
    if entry.is_static and not entry.input_range:
        yield "not reached in calibration"


def _layer_line(entry: LayerPlan) -> _Line:
    """Returns a layer's line with no title or bytes, so that repeated layers get equal lines."""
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
    """Returns an operator's line: its schemes, or the reason why it is left unquantized."""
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


def _layer_lines(layers: dict[str, LayerPlan]) -> Iterator[_Line]:
    """Yields the layers' lines. Repeated layers share one, with their bytes added up."""
    line_by_name = {name: _layer_line(entry) for name, entry in layers.items()}
    # `alike` groups the names that differ only in numbers and have equal lines. It gives each group
    # a title such as "layers.{0-3}.fc (x4)".
    for title, names in alike(line_by_name):
        nbytes = sum(layers[name].nbytes for name in names)
        yield line_by_name[names[0]]._replace(title=title, nbytes=f"{nbytes:,}")


def _cache_lines(caches: dict[str, CachePlan]) -> Iterator[_Line]:
    """Yields the KV caches' lines. Repeated caches share one, with their bytes added up."""
    remark_by_name = {
        name: "not calibrated" if cache.key_amax is None else "" for name, cache in caches.items()
    }
    # `alike` groups the names that differ only in numbers and have the same remark. It gives each
    # group a title such as "layers.{0-3}.attn (x4)".
    for title, names in alike(remark_by_name):
        nbytes = sum(caches[name].nbytes for name in names)
        remark = remark_by_name[names[0]]
        yield _Line(title, type="KV cache", inputs="fp8, static", nbytes=str(nbytes), remark=remark)


def table(
    layers: dict[str, LayerPlan],
    operators: dict[str, OperatorPlan],
    caches: dict[str, CachePlan],
    other_bytes: int,
    notes: Sequence[str],
) -> str:
    """Returns the plan as text: its layers, operators and KV caches, the total, and the notes.

    `other_bytes` counts the parameters and buffers that are in no entry.
    """
    bytes_before = other_bytes + sum(entry.held_bytes for entry in layers.values())
    bytes_after = other_bytes + sum(entry.nbytes for entry in layers.values())
    bytes_after += sum(operator.nbytes for operator in operators.values())
    bytes_after += sum(cache.nbytes for cache in caches.values())
    rows: list[Sequence[str]] = [
        _HEADINGS,
        *_layer_lines(layers),
        *[_operator_line(name, operator) for name, operator in operators.items()],
        *_cache_lines(caches),
        _Line("everything else", nbytes=f"{other_bytes:,}"),
        _Line("total", nbytes=f"{bytes_after:,}", remark=f"from {bytes_before:,}"),
    ]
    return "\n".join([aligned_text(rows), *notes])
