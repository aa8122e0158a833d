"""The products that an operator leaves to a route, and the reference way to multiply them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.graphs.ops.experts import each_expert
from dtype_bridge.graphs.ops.operands import Operand, values_of
from dtype_bridge.tensors.quantized import QuantizedTensor

# (x, w, offsets, bias, dtype) -> the Product of the first four, in that dtype.
Multiply = Callable[[Operand, Operand, Tensor | None, Tensor | None, torch.dtype], Tensor]


class Product(NamedTuple):
    """x @ w^T + bias. With offsets, w is a stack of experts and each takes its own rows of x."""

    x: Operand
    w: Operand
    offsets: Tensor | None = None
    bias: Tensor | None = None  # [N], if nothing else comes between the product and the output.


class Arithmetic(NamedTuple):
    """How a route multiplies."""

    dtype: torch.dtype  # What operands are upcast to, where torch's own operator takes them.
    multiply: Multiply


def _by_experts(x: Tensor, w: Operand, offsets: Tensor) -> Tensor:
    """Returns each row's product with its expert's weight, or zeros if it has no expert.

    x is [rows, in], w is [experts, out, in], and the result is [rows, out]. `offsets[e]` is where
    the rows of expert e end.
    """
    if isinstance(w, QuantizedTensor):
        blocks_span_experts = bool(w.scheme.block) and w.axis == 0
        takes_gradient = w._proxy is not None  # `_proxy` receives the gradient of its values.
        # These two cases dequantize the whole stack. All others dequantize one expert at a time.
        if blocks_span_experts or takes_gradient:
            w = values_of(w, x.dtype)
    spans = [] if x.is_meta else list(each_expert(offsets, len(x)))  # Meta offsets have no values.
    row_counts = [span.end - span.start for span in spans]
    unrouted_rows = len(x) - sum(row_counts)
    # `unbind` and `split` take all pieces at once. The gradient of each single index or slice
    # would be as large as the whole tensor.
    weights = w if isinstance(w, QuantizedTensor) else w.unbind()
    *x_by_expert, _ = x.split([*row_counts, unrouted_rows])  # The last piece has no expert.
    products = [
        rows @ values_of(weights[span.expert], x.dtype).mT
        for rows, span in zip(x_by_expert, spans, strict=True)
    ]
    return torch.cat([*products, x.new_zeros(unrouted_rows, w.shape[1])])


def reference_arithmetic(dtype: torch.dtype) -> Arithmetic:
    """Returns the arithmetic in which operands are dequantized to `dtype`, and torch multiplies."""

    def multiply(
        x: Operand, w: Operand, offsets: Tensor | None, bias: Tensor | None, out_dtype: torch.dtype
    ) -> Tensor:
        if offsets is None:
            y = functional.linear(values_of(x, dtype), values_of(w, dtype))
        else:
            y = _by_experts(values_of(x, dtype), w, offsets)
        return values_of(y if bias is None else y + bias, out_dtype)

    return Arithmetic(dtype, multiply)
