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


def _indexable_by_expert(w: Operand, dtype: torch.dtype) -> QuantizedTensor | tuple[Tensor, ...]:
    """Returns a stack [experts, out, in] in a form from which one expert is cheap to take.

    A quantized stack stays so if it can be dequantized one expert at a time. Otherwise all of it
    is dequantized to `dtype`.
    """
    if isinstance(w, QuantizedTensor):
        blocks_span_experts = bool(w.scheme.block) and w.axis == 0
        takes_gradient = w._proxy is not None  # `_proxy` receives the gradient of its values.
        if not blocks_span_experts and not takes_gradient:
            return w
        w = values_of(w, dtype)
    return w.unbind()  # The gradient of each single index would be as large as the whole stack.


def _by_experts(x: Tensor, w: Operand, offsets: Tensor) -> Tensor:
    """Returns each row's product with its expert's weight, or zeros if it has no expert.

    x is [rows, in], w is [experts, out, in], and the result is [rows, out]. `offsets[e]` is where
    the rows of expert e end.
    """
    weights = _indexable_by_expert(w, x.dtype)
    spans = [] if x.is_meta else list(each_expert(offsets, len(x)))  # Meta offsets have no values.
    row_counts = [span.end - span.start for span in spans]
    unrouted_rows = len(x) - sum(row_counts)
    # `split` takes all pieces at once. The gradient of each single slice would be as large as x.
    *x_by_expert, _ = x.split([*row_counts, unrouted_rows])  # The last piece has no expert.
    products = []
    for expert_x, span in zip(x_by_expert, spans, strict=True):
        expert_w = values_of(weights[span.expert], x.dtype)
        products.append(expert_x @ expert_w.mT)
    out_features = w.shape[1]
    return torch.cat([*products, x.new_zeros(unrouted_rows, out_features)])


def reference_arithmetic(dtype: torch.dtype) -> Arithmetic:
    """Returns the arithmetic in which operands are dequantized to `dtype`, and torch multiplies."""

    def multiply(
        x: Operand, w: Operand, offsets: Tensor | None, bias: Tensor | None, out_dtype: torch.dtype
    ) -> Tensor:
        if offsets is None:
            y = functional.linear(values_of(x, dtype), values_of(w, dtype))
        else:
            y = _by_experts(values_of(x, dtype), w, offsets)
        if bias is not None:
            y = y + bias
        return values_of(y, out_dtype)

    return Arithmetic(dtype, multiply)
