"""A plan as JSON, one line for each layer, and the checks on what a person made of it."""

import dataclasses
import json
import math
import re
from collections.abc import Callable
from typing import Any

import torch

from dtype_bridge.dtypes.errors import ArgumentError, suggest
from dtype_bridge.models.plans.choices import choice_of
from dtype_bridge.models.plans.entries import (
    LayerPlan,
    OperatorPlan,
    as_target,
    naming,
    shown,
    target_name,
)
from dtype_bridge.tensors.schemes import Scheme, as_scheme, to_fields
from dtype_bridge.tensors.storage import TORCH_DTYPES, format_of

_FORMAT = "dtype_bridge.plan"
_VERSION = 2  # It added batch_dims. A plan with no experts is still written as version 1.
_Reader = Callable[[Any], Any]


def _plain(value: Any) -> Any:
    if isinstance(value, Scheme):
        return value.name or to_fields(value)
    if isinstance(value, torch.dtype):
        return target_name(value)
    # The fields that a person edits are always there. The others, only where they say something.
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if field.name in ("scheme", "activations") or getattr(value, field.name) != field.default
    }


def to_text(fields: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        return json.dumps(value, default=_plain, ensure_ascii=False)

    def section(value: Any) -> str:
        if not (isinstance(value, dict) and value):
            return text(value)
        return "{\n" + ",\n".join(f"    {text(k)}: {text(v)}" for k, v in value.items()) + "\n  }"

    version = _VERSION if any(entry.batch_dims for entry in fields["layers"].values()) else 1
    items = ({"format": _FORMAT, "version": version} | fields).items()
    return "{\n" + ",\n".join(f"  {text(key)}: {section(value)}" for key, value in items) + "\n}\n"


def _of(kind: Any, what: str, holds: Callable[[Any], Any] = lambda value: True) -> _Reader:
    def read(value: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
            raise ArgumentError(f"It must be {what}, not {value!r:.80}.")
        return value

    return read


_text, _object, _list = _of(str, "a string"), _of(dict, "an object"), _of(list, "a list")
_count = _of(int, "a whole number from 0 up", lambda n: 0 <= n < 2**63)
_axis = _of(int, "an axis", lambda n: abs(n) < 64)
_number = _of(int | float, "a finite number", lambda n: abs(n) <= torch.finfo().max)


def _optional(read: _Reader) -> _Reader:
    return lambda value: None if value is None else read(value)


def _each(read: _Reader) -> _Reader:
    return lambda values: tuple(map(read, _list(values)))


def _range(value: Any) -> Any:
    _of(list, "[low, high]", lambda v: not v or (len(v) == 2 and _number(v[0]) <= _number(v[1])))(
        value
    )
    return tuple(map(float, value))


def _record(readers: dict[str, _Reader], value: Any, required: tuple[str, ...] = ()) -> Any:
    found = {}
    for key, given in _object(value).items():
        if key not in readers:
            raise ArgumentError(f"Unknown key {key!r}. {suggest(key, list(readers))}")
        with naming(key):
            found[key] = readers[key](given)
    for key in required:
        if key not in found:
            raise ArgumentError(f"{key!r} is missing.")
    return found


def _scheme(read: _Reader) -> _Reader:
    flag = _optional(lambda v: v if isinstance(v, bool) else _of(bool, "true or false")(v))
    fields = {"element": _text, "block": lambda v: v, "scale": _text}
    fields |= {"global_scale": flag, "zero_point": flag}
    return _optional(
        lambda v: (
            Scheme(**_record(fields, v, ("element",))) if isinstance(v, dict) else read(_text(v))
        )
    )


def _dtype(name: Any) -> torch.dtype:
    known = _of(str, "a dtype of torch's", lambda name: format_of(name).name in TORCH_DTYPES)
    return TORCH_DTYPES[format_of(known(name)).name]


_COMMON = {"activations": _scheme(as_scheme), "reason": _text, "relu": _optional(_text)}
_COMMON |= {"sqnr": _optional(_number)}
_OPERATOR = _COMMON | {"scheme": _scheme(as_scheme), "input_ranges": _each(_range)}
_LAYER = _COMMON | {
    "scheme": _scheme(as_target),
    "input_range": _optional(_range),
    "shape": _each(_count),
    "dtype": _dtype,
    "out_axes": _each(_axis),
    "in_axis": _axis,
    "batch_dims": _of(int, "0 or 1", lambda n: n in (0, 1)),
    **dict.fromkeys(["compute", "scale_rule", "group", "norm", "tied_to"], _optional(_text)),
    **dict.fromkeys(["module", "weight", "type"], _text),
    **dict.fromkeys(["bias_values", "bias_bytes", "held_bytes"], _count),
}
_REQUIRED = "scheme", "module", "weight", "type", "shape", "dtype", "out_axes", "in_axis"


def _layer(name: str, value: Any) -> LayerPlan:
    fields = _record(_LAYER, value, _REQUIRED)
    options = {key: fields.get(key) for key in ("scheme", "compute", "scale_rule")}
    entry = LayerPlan(**fields | choice_of(options))
    if entry.scheme is not None and (len(entry.shape) < 2 or not entry.out_axes):
        raise ArgumentError(f"It cannot be converted: {entry.reason or 'it has no two axes'}.")
    if math.prod(entry.shape[:64]) >= 2**63 or len(entry.shape) > 64 or entry.nbytes < 0:
        raise ArgumentError("Its shape is larger than any tensor's.")
    return entry


def _operator(name: str, value: Any) -> OperatorPlan:
    if not re.fullmatch(r".*:\w+#\d+", name):
        raise ArgumentError("An operator is named like block:add#0.")
    return OperatorPlan(**_record(_OPERATOR, value))


def _named(read: Callable[[str, Any], Any]) -> _Reader:
    def one(name: str, value: Any) -> Any:
        with naming(shown(name)):
            return read(name, value)

    return lambda values: {name: one(name, value) for name, value in _object(values).items()}


_PLAN = {
    "layers": _named(_layer),
    "operators": _named(_operator),
    "paths": _named(lambda name, paths: _each(_each(_text))(paths)),
    "scheme": _scheme(as_target),
    "activations": _scheme(as_scheme),
    "notes": _each(_text),
    "skipped": _each(_text),
    "other_bytes": _count,
}


def from_json(found: dict[str, Any], path: str) -> Any:
    """The fields of a Plan."""
    with naming(path):
        if found.pop("format", None) != _FORMAT:
            raise ArgumentError(f'This is no plan: it lacks "format": "{_FORMAT}".')
        if (version := found.pop("version", None)) not in (1, _VERSION):
            raise ArgumentError(
                f"This dtype_bridge reads versions 1 and {_VERSION}, not {version!r}."
            )
        return _record(_PLAN, found, ("layers",))
