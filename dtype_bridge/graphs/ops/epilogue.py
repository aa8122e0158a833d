"""The problem in torch's own operators: the run off CUDA, and the gradients everywhere."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.graphs.problem import Operand, Operands, Options, Output, compute_dtype
from dtype_bridge.tensors.casts import cast
from dtype_bridge.tensors.quantized import QuantizedTensor

# name -> torch's function, and cuDNN's node
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], str]] = {
    "relu": (functional.relu, "relu"),
    "gelu": (functional.gelu, "gelu"),
    "gelu_tanh": (functools.partial(functional.gelu, approximate="tanh"), "gelu_approx_tanh"),
    "silu": (functional.silu, "swish"),
}


def widened(operand: Operand, dtype: torch.dtype) -> Tensor:
    if isinstance(operand, QuantizedTensor):
        return operand.dequantize(dtype)
    return cast(operand, dtype)


def product(options: Options, a: Tensor, b: Tensor) -> Tensor:
    if not options.is_conv:
        return functional.linear(a, b) if options.kind == "linear" else a @ b
    x, rank = a if a.dim() == b.dim() else a[None], b.dim() - 2
    transposed, padding = options.kind == "conv_transpose", options.padding
    extra = [start - end for start, end in zip(padding, options.end_padding, strict=True)]
    if any(extra) and not transposed:  # "same", with an even kernel
        x = functional.pad(x, [n for more in extra[::-1] for n in (0, -more)])
        extra = [0] * rank
    y = torch.convolution(
        x, b, None, options.stride, padding, options.dilation, transposed, extra, options.groups
    )
    return y if a.dim() == b.dim() else y[0]


def _biased(options: Options, y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    return y + bias.to(y.dtype)[(..., *[None] * len(options.stride))]


def epilogue(options: Options, output: Output, y: Tensor, operands: Operands) -> list[Tensor]:
    """From the product to the output, followed by its amax if that was asked for."""
    y = _biased(options, y if y.dtype.itemsize > 2 else y.float(), operands.bias)
    if options.activation:
        y = ACTIVATIONS[options.activation][0](y)
    extras = []
    if options.amax:
        extras = [y.abs().amax().float() if y.numel() else y.new_zeros((), dtype=torch.float32)]
    if operands.out_scale is not None:
        y = y * operands.out_scale.reshape(()).reciprocal()
    return [cast(y.contiguous(memory_format=output.memory_format), output.dtype), *extras]


def _accumulator(operands: Operands) -> torch.dtype:
    exact = compute_dtype(operands) == torch.float64 or operands.a.dtype == torch.int8
    return torch.float64 if exact else torch.float32


def run(options: Options, output: Output, operands: Operands) -> list[Tensor]:
    dtype = _accumulator(operands)
    with torch.autocast(operands.a.device.type, enabled=False):
        y = product(options, widened(operands.a, dtype), widened(operands.b, dtype))
        return epilogue(options, output, y, operands)


def gradients(
    options: Options, operands: Operands, grad: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Those of a, b and the bias. Only an activation makes the product be computed again."""
    on_gpu = grad.is_cuda and compute_dtype(operands) == grad.dtype
    dtype = grad.dtype if on_gpu else _accumulator(operands)
    a, b, bias = widened(operands.a, dtype), widened(operands.b, dtype), operands.bias
    grad = grad.to(dtype)
    if options.activation:
        before = _biased(options, product(options, a, b), bias)
        grad = _through_activation(options.activation, grad, before)
    found = (_through_conv if options.is_conv else _through_matmul)(options, a, b, grad, wanted)
    if bias is not None and wanted[2]:
        return [
            *found,
            grad.sum_to_size((*bias.shape, *[1] * len(options.stride))).view(bias.shape),
        ]
    return [*found, None]


def _through_activation(name: str, grad: Tensor, x: Tensor) -> Tensor:
    if name == "relu":
        return grad.masked_fill(x <= 0, 0)
    if name == "silu":
        gate = x.sigmoid()
        return grad * gate * (1 + x * (1 - gate))
    form = "tanh" if name == "gelu_tanh" else "none"
    result: Tensor = torch.ops.aten.gelu_backward(grad, x, approximate=form)
    return result


def _through_matmul(
    options: Options, a: Tensor, b: Tensor, grad: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    right = b.mT if options.kind == "linear" else b
    if b.dim() == 1:
        right, grad = b[:, None], grad[..., None]
    left = a
    if right.dim() == 2:
        left, grad = torch.atleast_2d(a).flatten(0, -2), torch.atleast_2d(grad).flatten(0, -2)
    elif a.dim() == 1:
        left, grad = a[None], grad[..., None, :]
    of_a = (grad @ right.mT).sum_to_size(left.shape).reshape(a.shape) if wanted[0] else None
    if not wanted[1]:
        return [of_a, None]
    of_b = (left.mT @ grad).sum_to_size(right.shape)
    return [of_a, of_b.mT if options.kind == "linear" else of_b.reshape(b.shape)]


def _through_conv(
    options: Options, a: Tensor, b: Tensor, grad: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    x, grad = (a, grad) if a.dim() == b.dim() else (a[None], grad[None])
    rank, transposed = b.dim() - 2, options.kind == "conv_transpose"
    extra = [start - end for start, end in zip(options.padding, options.end_padding, strict=True)]
    margins = [0] * 2 * rank if transposed else [n for more in extra[::-1] for n in (0, more)]
    of_x, of_w, _ = torch.ops.aten.convolution_backward(
        grad, functional.pad(x, [-n for n in margins]) if any(margins) else x, b, None,
        options.stride, options.padding, options.dilation, transposed,
        extra if transposed else [0] * rank, options.groups, [wanted[0], wanted[1], False],
    )  # fmt: skip
    of_a = functional.pad(of_x, margins).reshape(a.shape) if wanted[0] else None
    return [of_a, of_w if wanted[1] else None]
