"""Checks and sorts out attention's arguments."""

import math
from numbers import Integral, Real

from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops.attention import ATTENTION, AttentionOptions
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.graphs.ops.operator import Call
from dtype_bridge.graphs.ops.sdpa import BOTTOM_RIGHT, TOP_LEFT
from dtype_bridge.tensors.pages import check_block_table, check_integers
from dtype_bridge.tensors.storage import format_of, high_precision_dtype

_WIDEST_WINDOW = 2**31 - 1  # No cache is longer.


def _causal_corner(is_causal: object, q: object, k: object, has_lengths: bool) -> str | None:
    """Returns the corner at which the causal mask starts, or None if there is no mask.

    True gives TOP_LEFT. So does "bottom_right" with as many queries as keys and no `lengths`.
    Raises ArgumentError if `is_causal` is a mask, or a string that names no corner.
    """
    if isinstance(is_causal, Tensor) and is_causal.dim():
        raise ArgumentError("attention takes no mask. Its fourth argument is is_causal.")
    if not isinstance(is_causal, str):
        return TOP_LEFT if is_causal else None
    corner = is_causal.strip().upper()
    if corner not in (TOP_LEFT, BOTTOM_RIGHT):
        raise ArgumentError(f'is_causal is True, False or "bottom_right", not {is_causal!r}.')
    # q and k are not checked yet. If one has no sequence axis, the slice gives () and no error.
    query_axis = getattr(q, "shape", ())[2:3]
    key_axis = getattr(k, "shape", ())[2:3]
    is_square = query_axis == key_axis
    # Where both corners give the same mask, more kernels take TOP_LEFT.
    return TOP_LEFT if is_square and not has_lengths else corner


def _checked_positive(number: object, name: str) -> float | None:
    """Checks that a number is positive and finite, and returns it as a float. None stays None."""
    if number is None:
        return None
    if not (isinstance(number, Real) and 0 < float(number) < math.inf):
        raise ArgumentError(f"{name} must be a positive, finite number, not {number!r}.")
    return float(number)


def _checked_window(window: object, causal: str | None) -> int | None:
    """Checks a window, and returns it clamped to an integer of 32 bits. None stays None."""
    if window is None:
        return None
    if not isinstance(window, Integral) or isinstance(window, bool) or int(window) < 1:
        raise ArgumentError(f"window counts the keys that a query sees, from 1, not {window!r}.")
    if causal is None:
        raise ArgumentError(
            'A window ends at its query, so it needs is_causal: "bottom_right" for a cache.'
        )
    return min(int(window), _WIDEST_WINDOW)


def attention_call(
    q: Operand,
    k: Operand,
    v: Operand,
    is_causal: bool | str,
    scale: float | None,
    out_dtype: object,
    lengths: Tensor | None,
    block_table: Tensor | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    strict: bool,
    route: str | None,
) -> Call:
    """Checks an `attention`'s arguments, all but its operands' shapes, and returns its Call.

    A Call holds the operator, its options as plain values, and its operands. `route` names a back
    end to insist on, and `strict` refuses a kernel that would dequantize the operands.
    """
    causal = _causal_corner(is_causal, q, k, has_lengths=lengths is not None)
    q_shape = getattr(q, "shape", ())  # q itself has not been checked yet.
    batch = q_shape[0] if q_shape else 0
    if lengths is not None:
        # They have to be [batch] integers. The two strings are for the error message.
        check_integers(lengths, "lengths", "counts the valid keys", batch)
    if block_table is not None:
        check_block_table(block_table, batch)
        if lengths is None:
            raise ArgumentError("A block_table needs lengths, which say where each sequence ends.")
    dtype_name = None
    if out_dtype is not None:
        dtype_name = format_of(high_precision_dtype(out_dtype, "out_dtype")).name
    options = AttentionOptions(
        causal=causal,
        scale=_checked_positive(scale, "scale"),
        out_dtype=dtype_name,
        window=_checked_window(window, causal),
        softcap=_checked_positive(softcap, "softcap"),
    )
    return Call(ATTENTION, options, (q, k, v, lengths, block_table, sinks), route, strict)
