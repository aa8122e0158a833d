"""From the arguments as users write them to Options and Operands."""

import math
import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops.epilogue import ACTIVATIONS
from dtype_bridge.graphs.problem import Operand, Operands, Options
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import check_tensor, format_of

Sizes = int | Sequence[int]


def operands_of(a: Any, b: Any, bias: Any, out_scale: Any) -> Operands:
    if not isinstance(a, QuantizedTensor):
        check_tensor(a, "The first operand")
    if not isinstance(b, QuantizedTensor):
        check_tensor(b, "The second operand")
    if bias is not None:
        check_tensor(bias, "bias")
    if out_scale is not None and not isinstance(out_scale, Tensor):
        if not isinstance(out_scale, Real) or not 0 < float(out_scale) < math.inf:
            raise ArgumentError(f"out_scale must be positive and finite, but is {out_scale!r}.")
        out_scale = torch.full((), float(out_scale), dtype=torch.float32, device=a.device)
    return Operands(a, b, bias, out_scale)


def options_of(
    kind: str, activation: str | None, out_dtype: object, strict: bool, amax: bool
) -> Options:
    if activation is not None:
        name = activation.strip().lower() if isinstance(activation, str) else None
        if name not in ACTIVATIONS:
            raise ArgumentError(f"activation is one of {list(ACTIVATIONS)}, not {activation!r}.")
        activation = name
    dtype = None if out_dtype is None else format_of(out_dtype).name
    return Options(kind, activation, dtype, bool(strict), bool(amax))


def _sizes(value: Sizes, rank: int, name: str, least: int) -> tuple[int, ...]:
    try:
        sizes = [operator.index(n) for n in (value if isinstance(value, Sequence) else [value])]
    except TypeError:
        sizes = []
    if len(sizes) not in (1, rank) or not all(least <= n < 2**31 for n in sizes):
        several = f" or {rank} of them" * (rank > 1)
        raise ArgumentError(f"{name} is an integer from {least} up{several}, not {value!r}.")
    return tuple(sizes * (rank // len(sizes)))


def with_geometry(
    options: Options,
    w: Operand,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    output_padding: Sizes = 0,
) -> Options:
    rank = w.ndim - 2
    if rank not in (1, 2, 3):
        raise ArgumentError(f"A convolution's weight has 3 to 5 axes, not shape {tuple(w.shape)}.")
    strides, dilations = _sizes(stride, rank, "stride", 1), _sizes(dilation, rank, "dilation", 1)
    if options.kind == "conv" and output_padding != 0:
        raise ArgumentError("output_padding is for a transposed convolution.")
    word = padding.strip().lower() if isinstance(padding, str) else None
    if word == "same":
        if options.kind != "conv" or any(step != 1 for step in strides):
            raise ArgumentError('padding="same" is for a plain convolution with a stride of 1.')
        totals = [d * (operator.index(k) - 1) for d, k in zip(dilations, w.shape[2:], strict=True)]
        starts, ends = [n // 2 for n in totals], [n - n // 2 for n in totals]
    else:
        starts = list(_sizes(0 if word == "valid" else padding, rank, "padding", 0))  # type: ignore[arg-type]
        extras = _sizes(output_padding, rank, "output_padding", 0)
        if any(n >= max(s, d) for n, s, d in zip(extras, strides, dilations, strict=True)):
            raise ArgumentError("output_padding must be less than the stride or the dilation.")
        ends = [start - extra for start, extra in zip(starts, extras, strict=True)]
    geometry = strides, tuple(starts), tuple(ends), dilations, _sizes(groups, 1, "groups", 1)[0]
    return Options(*options[:5], *geometry)
