"""Between a model's stacks of experts and the matrices that a checkpoint has for each expert."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from dtype_bridge.checkpoints.files.shards import CheckpointError
from dtype_bridge.checkpoints.reader import Value
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import with_block
from dtype_bridge.tensors.views.joining import cat, stack
from dtype_bridge.tensors.views.shapes import extents_of, with_row_scales

# What publishers call an expert's matrices -> the stacks that each may be part of, and which part.
PARTS = {
    **dict.fromkeys(["gate_proj", "w1"], (("gate_up_proj", 0),)),
    **dict.fromkeys(["up_proj", "w3"], (("gate_up_proj", 1), ("up_proj", 0))),
    **dict.fromkeys(["down_proj", "w2"], (("down_proj", 0),)),
}


def decoded(value: Value, dtype: torch.dtype | None = None) -> torch.Tensor:
    return value.dequantize(dtype) if isinstance(value, QuantizedTensor) else value


def _level(q: QuantizedTensor) -> Any:
    return q.global_scale if q.scheme.block else q.scale


def _by_rows(q: QuantizedTensor) -> QuantizedTensor:
    """With its tensor-level scale repeated for each row, so that it can be joined to another."""
    if q.global_scale is not None:
        return q._with(global_scale=q.global_scale.expand(q.shape[0]))
    rows = {name: getattr(q, name) for name in ("scale", "zero_point")}
    rows = {name: t if t is None else t.expand(q.shape[0], 1) for name, t in rows.items()}
    return q._with(scheme=with_block(q.scheme, -1), **rows)


def _narrow_stack(experts: Sequence[Sequence[Any]]) -> QuantizedTensor:
    first = experts[0][0]
    if (
        len(experts[0]) > 1
        and len(first.scheme.block) == 2
        and first.shape[0] % extents_of(first)[0]
    ):
        experts = [[with_row_scales(q) for q in parts] for parts in experts]
    has_levels = _level(first) is not None and not first.data.is_meta
    if has_levels and any(_level(q) != _level(parts[0]) for parts in experts for q in parts):
        experts = [[_by_rows(q) for q in parts] for parts in experts]
    return stack([cat(parts) for parts in experts])


def stacked(name: str, experts: Sequence[Sequence[Value]], transposed: bool) -> Value:
    """From each expert's matrices [N, K], the gate's first. Codes and scales move unchanged."""
    every = [part for parts in experts for part in parts]
    if len({tuple(part.shape) for part in every}) > 1 or every[0].ndim != 2:
        raise CheckpointError(f"The experts of {name} are not matrices of one shape.")
    narrow = [part for part in every if isinstance(part, QuantizedTensor)]
    if len(narrow) == len(every) and len({q.scheme for q in narrow}) == 1:
        with contextlib.suppress(ArgumentError):
            whole = _narrow_stack(experts)
            return whole.mT if transposed else whole
    if narrow and not narrow[0].data.is_meta:
        warnings.warn(
            f"The experts of {name} do not share one scheme, so it is held wide.", stacklevel=2
        )
    wide = torch.stack(
        [
            torch.cat([decoded(p, torch.float32) if narrow else p for p in parts])  # type: ignore[misc]
            for parts in experts
        ]
    )
    return wide.mT.contiguous() if transposed else wide


def part_of(whole: Value, expert: int, part: int, parts: int, transposed: bool) -> Value:
    """One expert's gate, up or down matrix, as [N, K]."""
    matrix = whole[expert].mT if transposed else whole[expert]
    rows = matrix.shape[0] // parts
    found = matrix[part * rows : (part + 1) * rows]
    if isinstance(found, QuantizedTensor) and found.global_scale is not None:
        return found._with(global_scale=found.global_scale.reshape(-1)[0])
    return found
