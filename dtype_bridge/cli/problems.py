"""The graphs that `check` is asked about, from sizes and schemes as they are typed."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch

import dtype_bridge as db
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.layer_kinds import CONV, CONV_TRANSPOSE
from dtype_bridge.models.plans.entries import as_target, can_be_static
from dtype_bridge.models.runtime.activations import input_axis
from dtype_bridge.tensors.schemes import as_scheme

# operator -> what its sizes are called, and how many there may be
SHAPES = {
    "matmul": ("A matmul's MxNxK", (3, 4)),
    "linear": ("A linear layer's MxNxK", (3,)),
    "gated_linear": ("A gated layer's MxNxK", (3,)),
    "grouped_linear": ("The experts' ExMxNxK", (4,)),
    "attention": ("Attention's BxHxSxD", (4,)),
}
_TIMES = r"\s*[x\N{MULTIPLICATION SIGN}]\s*"


def sizes(text: str, role: str, counts: Sequence[int]) -> list[int]:
    parts = re.split(rf"{_TIMES}|\s*,\s*|\s+", text.strip("()[] ").lower())
    if len(parts) not in counts or not all(re.fullmatch(r"\d{1,12}", part) for part in parts):
        allowed = " or ".join(map(str, counts)) if len(counts) < 4 else "some"
        raise ArgumentError(f"{role} takes {allowed} whole numbers joined by x, not {text!r}.")
    return [int(part) for part in parts]


def with_each_row_count(
    text: str, rows: str | None, place: int, shape: tuple[str, Sequence[int]]
) -> list[list[int]]:
    """The sizes for each M of a list, which is given as `rows` or in the place of M."""
    parts = re.split(_TIMES, text.lower())
    if len(parts) in shape[1] and "," in parts[place]:
        rows, parts[place] = ",".join(filter(None, [parts[place], rows])), "1"
        text = "x".join(parts)
    found = sizes(text, *shape)
    counts = [found[place]] if rows is None else sizes(rows, "The list of M", range(1, 4097))
    return [[*found[:place], count, *found[place + 1 :]] for count in counts]


def _operand(
    shape: Sequence[int], target: str, other: str, axis: Any = None, **options: Any
) -> Any:
    """Scaled operands are made from bf16, or from the other operand's plain dtype."""
    if math.prod(shape) >= 2**56:
        raise ArgumentError(f"The shape {tuple(shape)} is larger than any tensor's.")
    ours, theirs = as_target(target), as_target(other)
    dtype = next((t for t in (ours, theirs) if isinstance(t, torch.dtype)), torch.bfloat16)
    x = torch.empty(shape, dtype=dtype, device="meta")
    return (
        db.quantize(x, ours, axis(ours) if axis else -1, **options)
        if isinstance(ours, db.Scheme)
        else x
    )


def _pair(
    x: Sequence[int], w: Sequence[int], scheme: str, weights: str | None, **options: Any
) -> Any:
    return _operand(x, scheme, weights or scheme), _operand(w, weights or scheme, scheme, **options)


def _addend(wanted: bool, like: Any, *shape: int) -> Any:
    return _operand(shape, str(like.dtype), "bf16") if wanted else None


def _with_out_scale(options: dict[str, Any]) -> dict[str, Any]:
    scheme = options.get("out_scheme") and as_scheme(options["out_scheme"])
    is_static = scheme and can_be_static(scheme) and not scheme.zero_point
    return options | ({"out_scale": 2.0**-8} if is_static else {})


def matmul(
    shape: list[int], scheme: str, weights: str | None, bias: bool, **options: Any
) -> db.Graph:
    *batch, m, n, k = shape
    x, w = _pair([*batch, m, k], [*batch, n, k], scheme, weights)
    return db.graph(db.matmul, x, w.mT, _addend(bias, x, n), **options)


def linear(
    shape: list[int], scheme: str, weights: str | None, bias: bool, residual: bool, **options: Any
) -> db.Graph:
    m, n, k = shape
    x, w = _pair([m, k], [n, k], scheme, weights)
    return db.graph(
        db.linear,
        x,
        w,
        _addend(bias, x, n),
        residual=_addend(residual, x, m, n),
        **_with_out_scale(options),
    )


def gated_linear(shape: list[int], scheme: str, weights: str | None, **options: Any) -> db.Graph:
    m, n, k = shape
    x, w = _pair([m, k], [n, k], scheme, weights)
    return db.graph(db.gated_linear, x, w, w, **_with_out_scale(options))


def grouped_linear(
    shape: list[int], scheme: str, weights: str | None, bias: bool, **options: Any
) -> db.Graph:
    experts, m, n, k = shape
    x, w = _pair([m, k], [experts, n, k], scheme, weights, batch_dims=1)
    offsets = torch.empty(experts, dtype=torch.int32, device="meta")
    return db.graph(db.grouped_linear, x, w, offsets, _addend(bias, x, experts, n), **options)


def attention(
    shape: list[int],
    scheme: str,
    kv_heads: int | None,
    keys: int | None,
    causal: bool,
    **options: Any,
) -> db.Graph:
    batch, heads, queries, size = shape
    cached = batch, kv_heads or heads, queries if keys is None else keys, size
    q, k = _pair(shape, cached, scheme, None)
    v = _operand(cached, scheme, scheme, lambda found: -2 if found.block else -1)
    return db.graph(db.attention, q, k, v, causal and "bottom_right", **options)


def conv(
    image: str, kernel: str, scheme: str, weights: str | None, bias: bool, geometry: dict[str, str],
    **options: Any,
) -> db.Graph:  # fmt: skip
    shape, weights = sizes(kernel, "The weight", (3, 4, 5)), weights or scheme
    rank, transposed = len(shape), options["transposed"]
    kind = CONV_TRANSPOSE if transposed else CONV
    x = _operand(
        sizes(image, "The input", (rank,)), scheme, weights, lambda s: input_axis(s, rank - 2)
    )
    w = _operand(shape, weights, scheme, lambda found: kind.axis(found, rank))
    for name, text in geometry.items():
        options[name] = text if text.isalpha() else sizes(text, name, (1, 2, 3))
    channels = shape[1] * options["groups"] if transposed else shape[0]
    return db.conv_graph(x, w, _addend(bias, x, channels), **options)
