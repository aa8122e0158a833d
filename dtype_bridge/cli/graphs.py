"""The graphs that `check` is asked about, from sizes and schemes as they are typed."""

import math
import re
from typing import Any

import torch

import dtype_bridge as db
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.activations import input_axis
from dtype_bridge.models.entries import as_target
from dtype_bridge.models.kinds import CONV, CONV_TRANSPOSE


def sizes(text: str, role: str, counts: tuple[int, ...]) -> list[int]:
    parts = re.split(r"\s*[x,\N{MULTIPLICATION SIGN}]\s*|\s+", text.strip("()[] ").lower())
    if len(parts) not in counts or not all(re.fullmatch(r"\d{1,12}", part) for part in parts):
        allowed = " or ".join(map(str, counts))
        raise ArgumentError(f"{role} takes {allowed} whole numbers joined by x, not {text!r}.")
    found = [int(part) for part in parts]
    if math.prod(found) >= 2**56:
        raise ArgumentError(f"{role} is larger than any tensor.")
    return found


def _operand(shape: list[int], target: str, other: str, axis: Any) -> Any:
    """Scaled operands are made from bf16, or from the other operand's plain dtype."""
    ours, theirs = as_target(target), as_target(other)
    dtype = next((t for t in (ours, theirs) if isinstance(t, torch.dtype)), torch.bfloat16)
    x = torch.empty(shape, dtype=dtype, device="meta")
    return db.quantize(x, ours, axis(ours)) if isinstance(ours, db.Scheme) else x


def _bias(wanted: bool, channels: int, like: Any) -> Any:
    return torch.empty(channels, dtype=like.dtype, device="meta") if wanted else None


def matmul(text: str, a: str, b: str, bias: bool, **options: Any) -> db.Graph:
    *batch, m, n, k = sizes(text, "A matmul's MxNxK", (3, 4))
    left = _operand([*batch, m, k], a, b, lambda scheme: -1)
    right = _operand([*batch, n, k], b, a, lambda scheme: -1)
    return db.matmul_graph(left, right.mT, _bias(bias, n, left), **options)


def conv(
    image: str, kernel: str, a: str, b: str, bias: bool, geometry: dict[str, str], **options: Any
) -> db.Graph:
    shape = sizes(kernel, "The weight", (3, 4, 5))
    rank, transposed = len(shape), options["transposed"]
    kind = CONV_TRANSPOSE if transposed else CONV
    x = _operand(sizes(image, "The input", (rank,)), a, b, lambda s: input_axis(s, rank - 2))
    w = _operand(shape, b, a, lambda scheme: kind.axis(scheme, rank))
    for name, text in geometry.items():
        options[name] = text if text.isalpha() else sizes(text, name, (1, 2, 3))
    channels = shape[1] * options["groups"] if transposed else shape[0]
    return db.conv_graph(x, w, _bias(bias, channels, x), **options)
