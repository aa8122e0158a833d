"""Writes a plan as JSON, with one line for each layer. plan_schema.py reads it."""

import dataclasses
import json
from typing import Any

import torch

from dtype_bridge.models.plans.entries import (
    CachePlan,
    ConvolutionCall,
    LayerPlan,
    OperatorPlan,
    Target,
    target_name,
)
from dtype_bridge.tensors.schemes import Scheme, to_fields

FORMAT = "dtype_bridge.plan"
# Version 2 added batch_dims, and 3 added rotate, fuse, convolution, transposed_groups and caches.
VERSION = 3


def _as_json(value: Target | LayerPlan | OperatorPlan | CachePlan | ConvolutionCall) -> object:
    """Returns what JSON holds for a value that it has no type for: a name, or a dict of fields."""
    if isinstance(value, Scheme):
        return value.name or to_fields(value)
    if isinstance(value, torch.dtype):
        return target_name(value)
    # A field at its default is left out, except for the two that a person is likely to edit.
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if field.name in ("scheme", "activations") or getattr(value, field.name) != field.default
    }


def _one_line(value: object) -> str:
    return json.dumps(value, default=_as_json, ensure_ascii=False)


def _section(value: object) -> str:
    """Returns the JSON of a top-level value. A dict gets a line for each item."""
    if not isinstance(value, dict) or not value:
        return _one_line(value)
    lines = [f"    {_one_line(key)}: {_one_line(item)}" for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + "\n  }"


def to_text(fields: dict[str, Any]) -> str:
    """Returns the text of the file, given the fields of a Plan."""
    header = {"format": FORMAT, "version": VERSION}
    lines = [f"  {_one_line(key)}: {_section(value)}" for key, value in (header | fields).items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"
