"""The graphs that `check` is asked about, from sizes and schemes as they are typed."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import dtype_bridge as db
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.models.layers.activations import input_axis
from dtype_bridge.models.layers.kinds import CONV, CONV_TRANSPOSE
from dtype_bridge.models.plans.entries import as_target
from dtype_bridge.tensors.schemes import as_scheme, can_be_static


class SizesSyntax(NamedTuple):
    """How an operator's sizes are typed."""

    description: str
    counts: tuple[int, ...]  # How many sizes there may be.
    rows_index: int  # Which of them is M, the number of rows.


MATMUL_SIZES = SizesSyntax("A matmul's MxNxK", counts=(3, 4), rows_index=-3)
LINEAR_SIZES = SizesSyntax("A linear layer's MxNxK", counts=(3,), rows_index=-3)
GATED_SIZES = SizesSyntax("A gated layer's MxNxK", counts=(3,), rows_index=-3)
GROUPED_SIZES = SizesSyntax("The experts' ExMxNxK", counts=(4,), rows_index=-3)
ATTENTION_SIZES = SizesSyntax("Attention's BxHxSxD", counts=(4,), rows_index=-2)
_MOST_ROW_COUNTS = 4096  # The longest list of M.
_TIMES = r"\s*[x\N{MULTIPLICATION SIGN}]\s*"


def sizes(text: str, role: str, counts: Sequence[int]) -> list[int]:
    """Parses sizes such as 8x64x64, which commas or spaces may also separate.

    `counts` lists how many there may be. Raises ArgumentError, which calls them `role`.
    """
    parts = re.split(rf"{_TIMES}|\s*,\s*|\s+", text.strip("()[] ").lower())
    if len(parts) not in counts or not all(re.fullmatch(r"\d{1,12}", part) for part in parts):
        # A list of M may have thousands of lengths, which the message does not spell out.
        allowed = " or ".join(map(str, counts)) if len(counts) < 4 else "some"
        raise ArgumentError(f"{role} takes {allowed} whole numbers joined by x, not {text!r}.")
    return [int(part) for part in parts]


def shapes_by_rows(words: list[str], rows: str | None, syntax: SizesSyntax) -> dict[int, list[int]]:
    """Returns {M: the sizes with that M} for each number of rows M that the user listed.

    `words` are the sizes as typed, and `rows` is the --rows option. Both ["1,16x64x32"], and
    ["8x64x32"] with the rows "1,16", give {1: [1, 64, 32], 16: [16, 64, 32]}.
    """
    text = " ".join(words)
    m_index = syntax.rows_index
    parts = re.split(_TIMES, text.lower())
    lists_m_in_place = len(parts) in syntax.counts and "," in parts[m_index]
    if lists_m_in_place:  # As in "1,16x64x32". That list is joined with any from --rows.
        rows = f"{parts[m_index]},{rows}" if rows else parts[m_index]
        parts[m_index] = "1"  # Any number will do, as each M takes its place below.
        text = "x".join(parts)
    shape = sizes(text, role=syntax.description, counts=syntax.counts)

    if rows is None:
        row_counts = [shape[m_index]]
    else:
        row_counts = sizes(rows, role="The list of M", counts=range(1, _MOST_ROW_COUNTS + 1))
    shapes = {}
    for row_count in row_counts:
        shapes[row_count] = shape.copy()
        shapes[row_count][m_index] = row_count
    return shapes


def _meta_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if math.prod(shape) >= 2**56:
        raise ArgumentError(f"The shape {tuple(shape)} is larger than any tensor's.")
    return torch.empty(shape, dtype=dtype, device="meta")


def _operand(
    shape: Sequence[int],
    target_name: str,
    other_name: str,
    axis_of: Callable[[db.Scheme], int | tuple[int, ...]] | None = None,
    batch_dims: int = 0,
) -> Operand:
    """Returns an operand on the meta device, in the scheme or dtype that `target_name` names.

    `other_name` is the scheme or dtype of the operand that this one is multiplied with. If that is
    a dtype, a quantized operand dequantizes to it, and otherwise to bfloat16. `axis_of` gives the
    axis to quantize along for a scheme, which by default is the last.

    `batch_dims` counts the leading axes whose slices are quantized apart, such as that of experts.
    """
    target = as_target(target_name)
    other = as_target(other_name)
    if isinstance(target, torch.dtype):
        return _meta_tensor(shape, target)
    dtype = other if isinstance(other, torch.dtype) else torch.bfloat16
    values = _meta_tensor(shape, dtype)
    axis = -1 if axis_of is None else axis_of(target)
    return db.quantize(values, target, axis, batch_dims=batch_dims)


def _input_and_weight(
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    scheme: str,
    weights: str | None,
    batch_dims: int = 0,
) -> tuple[Operand, Operand]:
    """Returns x and w as meta operands. `weights` is the scheme of w, if it is not `scheme`."""
    weights = weights or scheme
    x = _operand(x_shape, scheme, weights)
    w = _operand(w_shape, weights, scheme, batch_dims=batch_dims)
    return x, w


def _addend(wanted: bool, like: Operand, *shape: int) -> torch.Tensor | None:
    """Returns a meta bias or residual in the dtype of `like`, or None if it is not wanted."""
    return _meta_tensor(shape, like.dtype) if wanted else None


def _with_out_scale(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options with an `out_scale`, if `out_scheme` takes one.

    That is a scheme with a scale for the whole tensor and no zero point. The value is arbitrary,
    as the graph is only compiled.
    """
    if not options.get("out_scheme"):
        return options
    scheme = as_scheme(options["out_scheme"])
    takes_out_scale = can_be_static(scheme) and not scheme.zero_point
    if takes_out_scale:
        return options | {"out_scale": 2.0**-8}
    return options


def matmul(
    shape: list[int], scheme: str, weights: str | None, bias: bool, **options: Any
) -> db.Graph:
    """Returns the graph of a matmul, whose `shape` is M, N and K after any batch."""
    *batch, m, n, k = shape
    x, w = _input_and_weight([*batch, m, k], [*batch, n, k], scheme, weights)
    return db.graph(db.matmul, x, w.mT, _addend(bias, x, n), **options)


def linear(
    shape: list[int], scheme: str, weights: str | None, bias: bool, residual: bool, **options: Any
) -> db.Graph:
    """Returns the graph of a linear layer, whose `shape` is M, N and K."""
    m, n, k = shape
    x, w = _input_and_weight([m, k], [n, k], scheme, weights)
    return db.graph(
        db.linear,
        x,
        w,
        _addend(bias, x, n),
        residual=_addend(residual, x, m, n),
        **_with_out_scale(options),
    )


def gated_linear(shape: list[int], scheme: str, weights: str | None, **options: Any) -> db.Graph:
    """Returns the graph of a gated layer. One meta weight serves as both the gate and the up."""
    m, n, k = shape
    x, w = _input_and_weight([m, k], [n, k], scheme, weights)
    return db.graph(db.gated_linear, x, w, w, **_with_out_scale(options))


def grouped_linear(
    shape: list[int], scheme: str, weights: str | None, bias: bool, **options: Any
) -> db.Graph:
    """Returns the graph of a layer of experts, whose `shape` is E, M, N and K."""
    experts, m, n, k = shape
    x, w = _input_and_weight([m, k], [experts, n, k], scheme, weights, batch_dims=1)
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
    """Returns the graph of attention, whose `shape` is that of q.

    `kv_heads` and `keys` are the heads and the length of k and v, or None for those of q.
    """
    batch, heads, queries, head_size = shape
    if keys is None:
        keys = queries
    kv_shape = (batch, kv_heads or heads, keys, head_size)
    q = _operand(shape, scheme, scheme)
    k = _operand(kv_shape, scheme, scheme)
    # Blocks run along the axis that a product sums over, which for v is that of the keys.
    v = _operand(kv_shape, scheme, scheme, axis_of=lambda target: -2 if target.block else -1)
    # The last query lines up with the last key, as in decoding with a cache.
    is_causal = "bottom_right" if causal else False
    return db.graph(db.attention, q, k, v, is_causal, **options)


def conv(
    image: str,
    kernel: str,
    scheme: str,
    weights: str | None,
    bias: bool,
    geometry: dict[str, str],
    **options: Any,
) -> db.Graph:
    """Returns the graph of a convolution. `image` and `kernel` are the shapes, as they were typed.

    `geometry` has the stride, padding and dilation, each as sizes or as a word such as "same".

    `scheme` is the input's, and `weights` the weight's if that differs. `options` go to
    `conv_graph`, and have to include "transposed" and "groups".
    """
    weights = weights or scheme
    # The weight has two channel axes, and 1 to 3 spatial ones.
    w_shape = sizes(kernel, role="The weight", counts=(3, 4, 5))
    rank = len(w_shape)
    spatial_axes = rank - 2
    x_shape = sizes(image, role="The input", counts=(rank,))
    transposed = options["transposed"]
    kind = CONV_TRANSPOSE if transposed else CONV

    # Both are quantized along the axes that a converted layer would use: for MXFP8's blocks,
    # the input channels.
    x = _operand(x_shape, scheme, weights, axis_of=lambda target: input_axis(target, spatial_axes))
    w = _operand(w_shape, weights, scheme, axis_of=lambda target: kind.axis(target, rank))

    for name, text in geometry.items():
        is_word = text.isalpha()
        options[name] = text if is_word else sizes(text, role=name, counts=(1, 2, 3))
    # A weight is [out, in / groups, ...], and a transposed one [in, out / groups, ...].
    out_channels = w_shape[1] * options["groups"] if transposed else w_shape[0]
    return db.conv_graph(x, w, _addend(bias, x, out_channels), **options)
