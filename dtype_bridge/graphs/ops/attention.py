"""attention: softmax(q k^T x scale) v, in 16 bits, FP8 or MXFP8."""

import enum
import math
from collections.abc import Iterator
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops import sdpa
from dtype_bridge.graphs.ops.arithmetic import Arithmetic
from dtype_bridge.graphs.ops.epilogue import FP8_OUTPUTS
from dtype_bridge.graphs.ops.operands import (
    Operand,
    check_factors,
    data_of,
    element_of,
    is_high_precision,
    values_of,
)
from dtype_bridge.graphs.ops.operator import Call, Operator, Output
from dtype_bridge.graphs.ops.parts import TILE, Part, cut, windows
from dtype_bridge.graphs.ops.sdpa import BOTTOM_RIGHT, TOP_LEFT
from dtype_bridge.tensors.kernels.backends import is_eager
from dtype_bridge.tensors.layout import layout_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.row_buckets import bucket
from dtype_bridge.tensors.schemes import PRESETS, Scheme
from dtype_bridge.tensors.storage import (
    TORCH_DTYPES,
    WIDE_FLOATS,
    ceil_div,
    check_tensor,
    format_of,
    wide_float,
)
from dtype_bridge.tensors.views import shapes

AttentionOperands = tuple[Operand, Operand, Operand, Tensor | None]


class AttentionOptions(NamedTuple):
    causal: str | None
    scale: float | None
    out_dtype: str | None


class Precision(enum.Enum):
    """The types of q, k and v that some GPU's attention kernels take as they are."""

    HALF = enum.auto()
    FP8 = enum.auto()
    MXFP8 = enum.auto()


def _has_one_fp8_scale(x: Operand, dtype: torch.dtype) -> bool:
    if isinstance(x, QuantizedTensor):
        return x.scheme == Scheme(dtype) and not x.batch_dims
    return x.dtype == dtype


def _is_mxfp8(x: Operand, axes: tuple[int, ...]) -> bool:
    return isinstance(x, QuantizedTensor) and x.scheme == PRESETS["mxfp8"] and x.axis in axes


def precision_of(q: Operand, k: Operand, v: Operand) -> Precision | None:
    if all(map(is_high_precision, (q, k, v))):
        return Precision.HALF if q.dtype.itemsize == 2 else None
    if _is_mxfp8(q, axes=(3,)) and _is_mxfp8(k, axes=(3,)) and _is_mxfp8(v, axes=(2, 3)):
        return Precision.MXFP8
    dtype = data_of(q).dtype
    if dtype in FP8_OUTPUTS and all(_has_one_fp8_scale(x, dtype) for x in (q, k, v)):
        return Precision.FP8
    return None


def _output_dtype(options: AttentionOptions, q: Operand) -> torch.dtype:
    if options.out_dtype is not None:
        return TORCH_DTYPES[options.out_dtype]
    return q.dtype if q.dtype in WIDE_FLOATS else torch.bfloat16


def _with_dense_strides(tensor: Tensor) -> Tensor:
    """Returns a contiguous tensor whose axes of size 1 have the usual strides too."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def _padded_to(tensor: Tensor, length: int) -> Tensor:
    is_aligned = tensor.data_ptr() % 16 == 0 and tensor.storage_offset() % 16 == 0
    if tensor.shape[2] == length and tensor.is_contiguous() and is_aligned:
        return _with_dense_strides(tensor)
    padding = 0, 0, 0, length - tensor.shape[2]
    return shapes.on_bytes(tensor, lambda data: _with_dense_strides(functional.pad(data, padding)))


def _lengthened(x: Operand, length: int) -> Operand:
    """Returns it dense, with zeros at the end of the sequence."""
    if not isinstance(x, QuantizedTensor):
        return _padded_to(x, length)
    batch, heads, _, head_size = x.shape
    shape = torch.Size([batch, heads, length, head_size])
    x = shapes.retiled(x, None)
    scale = x.scale
    if x.scheme.block:
        scale = _padded_to(scale, layout_of(shape, x.scheme, x.axis).grid[2])
    return x._with(data=_padded_to(x.data, length), scale=scale, shape=shape)


class Attention(Operator[AttentionOptions, AttentionOperands]):
    """A user's `lengths` is [batch], and counts the valid keys.

    Where there is none, `padded` makes one of [2, batch] that counts the queries and the keys.
    """

    name = "attention"
    options_type = AttentionOptions
    operand_names = "q", "k", "v", "lengths"
    weight_names = "k", "v"

    def outputs(self, options: AttentionOptions, operands: AttentionOperands) -> list[Output]:
        q, k, v, _ = operands
        check_factors([q, k, v])
        given = f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        if (
            (q.ndim, k.ndim, v.ndim) != (4, 4, 4)
            or k.shape[:3] != v.shape[:3]
            or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3])
        ):
            raise ArgumentError(
                "q, k and v are [batch, heads, sequence, head size], with one batch, one head size "
                f"for q and k, and one sequence for k and v, but the shapes are {given}."
            )
        batch, heads, queries, head_size = q.shape
        _, key_heads, keys, value_size = v.shape
        if key_heads == 0 or heads % key_heads or head_size == 0:
            raise ArgumentError(
                f"The heads of q must be a multiple of those of k and v, and not empty: {given}."
            )
        if options.causal == BOTTOM_RIGHT and queries > keys:
            raise ArgumentError(f"With more queries than keys, the first would see none: {given}.")
        return [Output((batch, heads, queries, value_size), _output_dtype(options, q))]

    def check_values(self, options: AttentionOptions, operands: AttentionOperands) -> None:
        _, k, _, lengths = operands
        if lengths is not None and ((lengths < 0) | (lengths > k.shape[2])).any():
            raise ArgumentError(
                f"lengths are from 0 to the {k.shape[2]} keys that the cache has room for, but are "
                f"{lengths.tolist()!r:.80}."
            )

    def probe_operand(
        self, name: str, operands: AttentionOperands, device: torch.device
    ) -> Tensor | None:
        """The lengths end inside tiles, and differ from one sequence to the next."""
        if name != "lengths":
            return None
        batch, _, capacity, _ = operands[1].shape
        longest = capacity - capacity // 3
        entry = torch.arange(batch, device="cpu")
        return (longest // (1 + 2 * (entry % 4))).to(device)

    def spoil_unused(self, operands: AttentionOperands) -> None:
        """A cache may hold anything past its lengths, so a kernel has to pass with NaN there."""
        _, k, v, lengths = operands
        if lengths is None:
            return
        for x in k, v:
            if element_of(x).has_nan and element_of(x).has_negative_zero:
                data_of(x)[:, :, int(lengths.max()) :].fill_(math.nan)

    def fixed_sizes(self, operands: AttentionOperands) -> list[tuple[int, ...]]:
        return [(x.shape[1], x.shape[3]) for x in self.factors(operands)]

    def parts(self, options: AttentionOptions, operands: AttentionOperands) -> Iterator[Part]:
        """Each part is some queries of one head, with only the keys that they see."""
        q, k, v, lengths = operands
        batch, heads, queries, _ = q.shape
        group = heads // k.shape[1]
        places = zip(windows(batch, 1), windows(heads, 1), windows(queries, TILE), strict=True)
        for entry, head, rows in places:
            keys = k.shape[2] if lengths is None else min(max(int(lengths[entry]), 0), k.shape[2])
            causal, seen = options.causal, keys
            if keys < queries and lengths is not None:  # Some queries may see no key at all.
                whole = [cut(x, {0: entry}) for x in (q, k, v)]
                yield Part(options, (*whole, lengths[entry]), (entry,))
                continue
            if causal == BOTTOM_RIGHT:
                seen = keys - queries + rows.stop
            elif causal == TOP_LEFT and rows.stop <= keys:
                causal, seen = BOTTOM_RIGHT, rows.stop
            elif causal == TOP_LEFT:  # Queries past the last key see them all.
                causal, rows = None, slice(max(rows.start, keys - 1), rows.stop)
            key_head = slice(head.start // group, head.start // group + 1)
            of_keys = {0: entry, 1: key_head, 2: slice(0, seen)}
            pieces = cut(q, {0: entry, 1: head, 2: rows}), cut(k, of_keys), cut(v, of_keys), None
            yield Part(options._replace(causal=causal), pieces, (entry, head, rows))

    def depth(self, options: AttentionOptions, operands: AttentionOperands) -> int:
        return 1  # The scale brings the scores back to size 1.

    def tolerance(self, options: AttentionOptions, operands: AttentionOperands) -> float:
        """The probabilities may be rounded to the type of q."""
        if all(map(is_high_precision, self.factors(operands))):
            return 0.0
        return 2 * element_of(operands[0]).eps / 3

    def is_bare(self, options: AttentionOptions, operands: AttentionOperands) -> bool:
        return True

    def compute(
        self, options: AttentionOptions, operands: AttentionOperands, arithmetic: Arithmetic
    ) -> list[Operand]:
        q, k, v, lengths = operands
        if lengths is not None and lengths.is_cpu and is_eager(lengths) and lengths.numel():
            # The rest of the cache need not be dequantized. A pack has 8 codes at most.
            used = ceil_div(max(int(lengths.max()), 1), 8) * 8
            k, v = k[:, :, :used], v[:, :, :used]
        q, k, v = (values_of(x, arithmetic.dtype) for x in (q, k, v))
        y = sdpa.attend(q, k, v, options.causal, options.scale, lengths)
        return [values_of(y, _output_dtype(options, operands[0])).contiguous()]

    def padded(self, options: AttentionOptions, operands: AttentionOperands) -> AttentionOperands:
        """The keys grow at each step of decoding, so both sequences are rounded up, and masked."""
        q, k, v, lengths = operands
        if lengths is not None or precision_of(q, k, v) is None:
            return operands
        batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
        lengths = torch.empty(2, ceil_div(batch, 4) * 4, dtype=torch.int32, device=q.device)
        lengths[0].fill_(queries)
        lengths[1].fill_(keys)
        capacity = max(bucket(keys), 128)
        padded_q = _lengthened(q, bucket(queries))
        return padded_q, _lengthened(k, capacity), _lengthened(v, capacity), lengths

    def trimmed(self, result: Operand, output: Output) -> Operand:
        return result[:, :, : output.shape[2]].contiguous()


ATTENTION = Attention()


def _corner(is_causal: object, q: object, k: object, has_lengths: bool) -> str | None:
    if isinstance(is_causal, Tensor) and is_causal.dim():
        raise ArgumentError("attention takes no mask. Its fourth argument is is_causal.")
    if not isinstance(is_causal, str):
        return TOP_LEFT if is_causal else None
    corner = is_causal.strip().upper()
    if corner not in (TOP_LEFT, BOTTOM_RIGHT):
        raise ArgumentError(f'is_causal is True, False or "bottom_right", not {is_causal!r}.')
    is_square = getattr(q, "shape", ())[2:3] == getattr(k, "shape", ())[2:3]
    # Where both corners give the same mask, more kernels take the first.
    return TOP_LEFT if is_square and not has_lengths else corner


def _check_lengths(lengths: Tensor, q: object) -> None:
    check_tensor(lengths, "lengths")
    q_shape = getattr(q, "shape", ())  # q itself has not been checked yet.
    batch = tuple(q_shape[:1])
    if lengths.dtype not in (torch.int32, torch.int64) or tuple(lengths.shape) != batch:
        raise ArgumentError(
            f"lengths counts the valid keys of each sequence, as int32 or int64 of shape "
            f"{list(batch)}, but is {lengths.dtype}{list(lengths.shape)}."
        )


def attention_call(
    q: Operand,
    k: Operand,
    v: Operand,
    is_causal: bool | str,
    scale: float | None,
    out_dtype: object,
    lengths: Tensor | None,
    strict: bool,
    route: str | None,
) -> Call:
    causal = _corner(is_causal, q, k, has_lengths=lengths is not None)
    if lengths is not None:
        _check_lengths(lengths, q)
    if scale is not None and not (isinstance(scale, Real) and 0 < scale < math.inf):
        raise ArgumentError(f"scale must be a positive, finite number, not {scale!r}.")
    dtype = None if out_dtype is None else format_of(wide_float(out_dtype, "out_dtype")).name
    options = AttentionOptions(causal, None if scale is None else float(scale), dtype)
    return Call(ATTENTION, options, (q, k, v, lengths), route, strict)
