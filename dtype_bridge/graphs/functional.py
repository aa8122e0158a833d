"""The operators as users call them, and the Graph of any such call.

Every eager call passes through here, so arguments are handed on by position, which is faster.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.graph import Graph
from dtype_bridge.graphs.ops.attention_call import attention_call
from dtype_bridge.graphs.ops.conv import Sizes, conv_call
from dtype_bridge.graphs.ops.gated import gated_linear_call
from dtype_bridge.graphs.ops.grouped import grouped_linear_call
from dtype_bridge.graphs.ops.matmul import linear_call, matmul_call
from dtype_bridge.graphs.ops.norm import LAYER_NORM, RMS_NORM, norm_call
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.graphs.ops.operator import Call
from dtype_bridge.graphs.runtime.dispatch import Result, dispatch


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
    route: str | None = None,
    out: Operand | None = None,
) -> Result:
    """activation(a @ b + bias), with the shapes of torch.matmul.

    `activation` is "relu", "gelu", "gelu_tanh" or "silu". An FP8 `out_dtype` with an `out_scale`
    gives a QuantizedTensor. `return_amax` gives a pair: the output, and its largest magnitude
    before that scale. `strict` refuses to upcast operands that the GPU cannot multiply. `route`
    forces "cudnn", "torch", "triton" or "cpu".
    """
    call = matmul_call(
        a, b, bias, activation, out_dtype, out_scale, return_amax, strict, route, out
    )
    return dispatch(call)


def linear(
    x: Operand,
    w: Operand,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: object = None,
    *,
    residual: Tensor | None = None,
    out_scheme: object = None,
    out_scale: Tensor | float | None = None,
    return_amax: bool = False,
    strict: bool = False,
    route: str | None = None,
    out: Operand | None = None,
) -> Result:
    """activation(x @ w^T + bias) + residual, for a weight [out, in]. The rest is as in `matmul`.

    With `out_scheme` the result is quantized, and laid out for the next product. `out_scale` then
    fixes its tensor-level scale, without which an NVFP4 output cannot be fused.
    """
    epilogue = activation, out_dtype, residual, out_scheme, out_scale, return_amax
    return dispatch(linear_call(x, w, bias, *epilogue, strict, route, out))


def gated_linear(
    x: Operand,
    gate: Operand,
    up: Operand,
    activation: str | None = "silu",
    out_dtype: object = None,
    *,
    out_scheme: object = None,
    out_scale: Tensor | float | None = None,
    strict: bool = False,
    route: str | None = None,
    out: Operand | None = None,
) -> Operand:
    """activation(x @ gate^T) * (x @ up^T), for weights [out, in]. The rest is as in `linear`."""
    epilogue = activation, out_dtype, out_scheme, out_scale
    return dispatch(gated_linear_call(x, gate, up, *epilogue, strict, route, out))


def grouped_linear(
    x: Operand,
    w: Operand,
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: object = None,
    *,
    strict: bool = False,
    route: str | None = None,
) -> Tensor:
    """activation(x @ w[e]^T + bias[e]) for each expert e, on its own rows of x.

    x is [rows, in], sorted by expert, and w is [experts, out, in]. `offsets[e]` is where the rows
    of expert e end. Rows past the last offset give zeros. The rest is as in `linear`.
    """
    return dispatch(grouped_linear_call(x, w, offsets, bias, activation, out_dtype, strict, route))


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
    route: str | None = None,
) -> Result:
    """torch's conv1d, conv2d or conv3d, by the weight's rank. The rest is as in `matmul`."""
    geometry = stride, padding, dilation, groups
    epilogue = activation, out_dtype, out_scale, return_amax
    return dispatch(conv_call(x, w, bias, *geometry, *epilogue, strict, route))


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
    route: str | None = None,
) -> Result:
    """torch's conv_transpose1d, 2d or 3d, with its order of arguments."""
    geometry = stride, padding, dilation, groups
    epilogue = activation, out_dtype, out_scale, return_amax
    call = conv_call(
        x,
        w,
        bias,
        *geometry,
        *epilogue,
        strict,
        route,
        transposed=True,
        output_padding=output_padding,
    )
    return dispatch(call)


def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    is_causal: bool | str = False,
    scale: float | None = None,
    out_dtype: object = None,
    *,
    lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    strict: bool = False,
    route: str | None = None,
) -> Tensor:
    """softmax(q @ k^T x scale) @ v, for [batch, heads, sequence, head size].

    k and v may have fewer heads than q.

    As in torch, `is_causal=True` lets query i see keys 0 to i. When the queries are the last of the
    sequence, as in decoding with a cache, pass `is_causal="bottom_right"`. `scale` is by default
    1 / sqrt(head size).

    With `lengths` [batch], k and v are a cache, and only the first `lengths[i]` keys of sequence i
    are valid. The rest may hold anything. One kernel then serves every length. With
    `block_table` [batch, pages a sequence] too, they are [pages, heads, page size, head size].

    `window` counts the keys that a query sees, its own included. `softcap` turns each score s into
    softcap x tanh(s / softcap). `sinks` [heads] are logits that take weight and add no value.
    """
    extras = lengths, block_table, window, softcap, sinks
    return dispatch(attention_call(q, k, v, is_causal, scale, out_dtype, *extras, strict, route))


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    out_scheme: object = None,
    out_scale: Tensor | float | None = None,
    *,
    residual: Tensor | None = None,
    route: str | None = None,
) -> Result:
    """x / sqrt(mean(x^2) + eps) x weight over the last axis, in float32 and in one kernel.

    With `residual`, it returns the norm of x + residual, and that total. `out_scheme` and
    `out_scale` quantize the norm as in `linear`.
    """
    return dispatch(norm_call(RMS_NORM, x, weight, eps, residual, out_scheme, out_scale, route))


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    out_scheme: object = None,
    out_scale: Tensor | float | None = None,
    *,
    residual: Tensor | None = None,
    route: str | None = None,
) -> Result:
    """torch's layer_norm over the last axis. The rest is as in `rms_norm`."""
    return dispatch(
        norm_call(LAYER_NORM, x, weight, eps, residual, out_scheme, out_scale, route, bias)
    )


# Each public function -> the function that sorts out the same arguments.
_CALLS: dict[Callable[..., object], Callable[..., Call]] = {
    matmul: matmul_call,
    linear: linear_call,
    gated_linear: gated_linear_call,
    grouped_linear: grouped_linear_call,
    conv: conv_call,
    conv_transpose: functools.partial(conv_call, transposed=True),
    attention: attention_call,
    rms_norm: functools.partial(norm_call, RMS_NORM),
    layer_norm: functools.partial(norm_call, LAYER_NORM),
}


def call_of(operator: Callable[..., object], /, *args: Any, **kwargs: Any) -> Call:
    """Returns the Call that a public operator would make of these arguments, and runs nothing.

    Raises ArgumentError if `operator` is not one of the public operators.
    """
    if not inspect.isfunction(operator) or operator not in _CALLS:
        raise ArgumentError(
            f"graph takes an operator such as dtype_bridge.linear, not {operator!r:.80}."
        )
    bound = inspect.signature(operator).bind(*args, **kwargs)
    bound.apply_defaults()
    return _CALLS[operator](**bound.arguments)


def graph(operator: Callable[..., object], /, *args: Any, **kwargs: Any) -> Graph:
    """The Graph of `operator(*args, **kwargs)`, for any operator. Meta tensors are enough."""
    return Graph(call_of(operator, *args, **kwargs))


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
    route: str | None = None,
) -> Graph:
    """The graph of this `matmul`. Meta tensors are enough."""
    epilogue = activation, out_dtype, out_scale, return_amax
    return Graph(matmul_call(a, b, bias, *epilogue, strict, route, out=None))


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
    route: str | None = None,
) -> Graph:
    """The graph of this `conv`, or if `transposed`, of this `conv_transpose`."""
    geometry = stride, padding, dilation, groups
    epilogue = activation, out_dtype, out_scale, return_amax
    call = conv_call(x, w, bias, *geometry, *epilogue, strict, route, transposed, output_padding)
    return Graph(call)
