"""Writes a plan as JSON, with one line for each layer. plan_schema.py reads it."""

import dataclasses
import json
from typing import Any

import torch

from dtype_bridge.models.plans.entries import (
    target_name,
)
from dtype_bridge.tensors.schemes import Scheme, to_fields

FORMAT = "dtype_bridge.plan"
VERSION = 2  # It added batch_dims. A plan with no experts is still written as version 1.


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

    version = VERSION if any(entry.batch_dims for entry in fields["layers"].values()) else 1
    items = ({"format": FORMAT, "version": version} | fields).items()
    return "{\n" + ",\n".join(f"  {text(key)}: {section(value)}" for key, value in items) + "\n}\n"
