"""The graph operators. An operand is a Tensor or a QuantizedTensor, on any device."""

from typing import Any

from torch import Tensor

from dtype_bridge.graphs.arguments import Sizes, operands_of, options_of, with_geometry
from dtype_bridge.graphs.dispatch import call
from dtype_bridge.graphs.graph import Graph
from dtype_bridge.graphs.problem import Operand


def matmul(
    a: Operand,
    b: Operand,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: object = None,
    *,
    out_scale: Tensor | float | None = None,
    return_amax: bool = False,
    strict: bool = False,
) -> Any:
    """activation(a @ b + bias), with the shapes of torch.matmul.

    `activation` is "relu", "gelu", "gelu_tanh" or "silu". An FP8 `out_dtype` with an `out_scale`
    gives a QuantizedTensor. `return_amax` gives a pair: the output, and its largest magnitude
    before that scale. `strict` refuses to widen operands that the card cannot multiply.
    """
    options = options_of("matmul", activation, out_dtype, strict, return_amax)
    return call(options, operands_of(a, b, bias, out_scale))


def linear(
    x: Operand,
    w: Operand,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: object = None,
    *,
    out_scale: Tensor | float | None = None,
    return_amax: bool = False,
    strict: bool = False,
) -> Any:
    """`matmul` with a weight of shape [out, in]."""
    options = options_of("linear", activation, out_dtype, strict, return_amax)
    return call(options, operands_of(x, w, bias, out_scale))


def conv(
    x: Operand,
    w: Operand,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    activation: str | None = None,
    out_dtype: object = None,
    *,
    out_scale: Tensor | float | None = None,
    return_amax: bool = False,
    strict: bool = False,
) -> Any:
    """torch's conv1d, conv2d or conv3d, by the weight's rank. The rest is as in `matmul`."""
    operands = operands_of(x, w, bias, out_scale)
    options = options_of("conv", activation, out_dtype, strict, return_amax)
    return call(with_geometry(options, w, stride, padding, dilation, groups), operands)


def conv_transpose(
    x: Operand,
    w: Operand,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    activation: str | None = None,
    out_dtype: object = None,
    *,
    out_scale: Tensor | float | None = None,
    return_amax: bool = False,
    strict: bool = False,
) -> Any:
    """torch's conv_transpose1d, 2d or 3d, with its order of arguments."""
    operands = operands_of(x, w, bias, out_scale)
    options = options_of("conv_transpose", activation, out_dtype, strict, return_amax)
    return call(
        with_geometry(options, w, stride, padding, dilation, groups, output_padding), operands
    )


def matmul_graph(
    a: Operand,
    b: Operand,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: object = None,
    *,
    out_scale: Tensor | float | None = None,
    return_amax: bool = False,
    strict: bool = False,
) -> Graph:
    """The graph of this `matmul`. Meta tensors are enough."""
    options = options_of("matmul", activation, out_dtype, strict, return_amax)
    return Graph(options, operands_of(a, b, bias, out_scale))


def conv_graph(
    x: Operand,
    w: Operand,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    activation: str | None = None,
    out_dtype: object = None,
    *,
    out_scale: Tensor | float | None = None,
    return_amax: bool = False,
    strict: bool = False,
    transposed: bool = False,
    output_padding: Sizes = 0,
) -> Graph:
    """The graph of this `conv`, or if `transposed`, of this `conv_transpose`."""
    kind = "conv_transpose" if transposed else "conv"
    operands = operands_of(x, w, bias, out_scale)
    options = options_of(kind, activation, out_dtype, strict, return_amax)
    return Graph(
        with_geometry(options, w, stride, padding, dilation, groups, output_padding), operands
    )
