"""What is to be computed: the options, the rules that operands must meet, and the output."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import TORCH_DTYPES, WIDE_FLOATS, format_of

Operand = Tensor | QuantizedTensor
FP8_OUTPUTS = (torch.float8_e4m3fn, torch.float8_e5m2)


class Operands(NamedTuple):
    a: Operand
    b: Operand
    bias: Tensor | None = None
    out_scale: Tensor | None = None


class Options(NamedTuple):
    """Plain values only, so that they can be a cache's key and an operator's argument."""

    kind: str  # "matmul", "linear", "conv" or "conv_transpose"
    activation: str | None = None
    out_dtype: str | None = None
    strict: bool = False
    amax: bool = False
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    end_padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1

    @property
    def is_conv(self) -> bool:
        return self.kind.startswith("conv")


class Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    memory_format: torch.memory_format = torch.contiguous_format

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(
            self.shape, dtype=self.dtype, device=device, memory_format=self.memory_format
        )


def element_of(operand: Operand) -> Format:
    quantized = isinstance(operand, QuantizedTensor)
    return format_of(operand.element_type if quantized else operand.dtype)  # type: ignore[union-attr]


def is_wide(operand: Operand) -> bool:
    return isinstance(operand, Tensor) and operand.dtype in WIDE_FLOATS


def compute_dtype(operands: Operands) -> torch.dtype:
    """What narrow operands are widened to where they cannot be multiplied as they are."""
    return next((x.dtype for x in operands[:2] if x is not None and is_wide(x)), torch.bfloat16)


def batch_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    rank = max(len(a), len(b), 2)
    left, right = ((1,) * (rank - len(shape)) + tuple(shape) for shape in (a, b))
    pairs = list(zip(left[:-2], right[:-2], strict=True))
    if any(m != n and m != 1 and n != 1 for m, n in pairs):
        raise ArgumentError(f"The batches of {tuple(a)} and {tuple(b)} do not broadcast.")
    return tuple(n if m == 1 else m for m, n in pairs)


def _matmul_shape(options: Options, a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    if options.kind == "linear" and len(b) != 2:
        raise ArgumentError(f"A linear weight is [out, in], but the shape is {tuple(b)}.")
    right = tuple(b)[::-1] if options.kind == "linear" else tuple(b)
    if not a or not b or a[-1] != right[-2:][0]:
        hint = " A weight [N, K] enters a matmul as w.mT." * (options.kind == "matmul")
        raise ArgumentError(f"The inner sizes of {tuple(a)} and {tuple(b)} do not match.{hint}")
    return (*batch_shape(a, right), *a[-2:-1], *right[1:][-1:])


def _conv_shape(options: Options, x: Sequence[int], w: Sequence[int]) -> tuple[int, ...]:
    rank, groups, transposed = len(w) - 2, options.groups, options.kind == "conv_transpose"
    if len(x) - rank not in (1, 2):
        raise ArgumentError(f"A {rank}-D convolution cannot take an input of shape {tuple(x)}.")
    inputs, outputs = (w[0], w[1] * groups) if transposed else (w[1] * groups, w[0])
    if x[-rank - 1] != inputs or w[0] % groups or 0 in w:
        raise ArgumentError(
            f"A weight of shape {tuple(w)} in {groups} groups does not fit the "
            f"{x[-rank - 1]} channels of an input of shape {tuple(x)}."
        )
    sizes = []
    for axis, (size, stride) in enumerate(zip(x[-rank:], options.stride, strict=True)):
        reach = options.dilation[axis] * (w[2 + axis] - 1) + 1
        margin = options.padding[axis] + options.end_padding[axis] - reach
        sizes.append((size - 1) * stride - margin if transposed else (size + margin) // stride + 1)
    if any(size < 1 for size in (*sizes, *x[-rank:])):
        raise ArgumentError(f"An input of shape {tuple(x)} is too small for the kernel {tuple(w)}.")
    return (*x[: -rank - 1], outputs, *sizes)


def _conv_format(x: Operand, w: Operand) -> torch.memory_format:
    """As in torch, channels-last if an operand is. A layout that blocks dictate does not count."""
    for operand in (x, w) if x.ndim == w.ndim else ():
        if isinstance(operand, QuantizedTensor):
            if operand.scheme.block or element_of(operand).bits < 8:
                continue
            operand = operand.data
        if (found := suggest_memory_format(operand)) != torch.contiguous_format:
            return found
    return torch.contiguous_format


def _output_dtype(options: Options, operands: Operands) -> torch.dtype:
    a, b, bias, out_scale = operands
    for operand in (a, b):
        record = element_of(operand)
        if isinstance(operand, Tensor) and not (
            is_wide(operand) or record.is_fp8 or record.name == "int8"
        ):
            raise ArgumentError(
                f"A plain operand is float, FP8 or int8, not {operand.dtype}. "
                "Wrap other codes with their scales in a QuantizedTensor."
            )
    if is_wide(a) and is_wide(b) and a.dtype != b.dtype:
        raise ArgumentError(f"The operands are {a.dtype} and {b.dtype}. Cast one to the other.")
    if bias is not None and not is_wide(bias):
        raise ArgumentError(f"bias must be a float tensor of 16 bits or more, not {bias.dtype}.")
    integers = a.dtype == b.dtype == torch.int8
    default = torch.int32 if integers else a.dtype
    dtype = default if options.out_dtype is None else TORCH_DTYPES.get(options.out_dtype)
    bare = integers and bias is None and not options.activation and not options.amax
    if dtype is None or not (dtype in WIDE_FLOATS + FP8_OUTPUTS or (dtype == torch.int32 and bare)):
        raise ArgumentError(
            f"The output cannot be {options.out_dtype or default}. Pass a float or FP8 out_dtype; "
            "int32 is for two plain int8 operands with nothing fused."
        )
    if out_scale is not None and not (
        dtype in FP8_OUTPUTS and out_scale.dtype == torch.float32 and out_scale.numel() == 1
    ):
        raise ArgumentError("out_scale is one float32, and goes with an FP8 out_dtype.")
    return dtype


def output_of(options: Options, operands: Operands) -> Output:
    """The output's shape, dtype and layout. Checks all that cuDNN would not."""
    a, b, bias, _ = operands
    for name, operand in zip(operands._fields, operands, strict=True):
        if operand is not None and operand.device != a.device:
            raise ArgumentError(f"{name} is on {operand.device}, but the input is on {a.device}.")
    dtype = _output_dtype(options, operands)
    if options.is_conv:
        shape = _conv_shape(options, a.shape, b.shape)
        if bias is not None and tuple(bias.shape) != (shape[1 - b.ndim],):
            raise ArgumentError(f"bias has shape {tuple(bias.shape)}, not ({shape[1 - b.ndim]},).")
        return Output(shape, dtype, _conv_format(a, b))
    shape = _matmul_shape(options, a.shape, b.shape)
    if bias is not None:
        pairs = zip(bias.shape[::-1], shape[::-1], strict=False)
        if bias.dim() > len(shape) or any(m != n and m != 1 for m, n in pairs):
            raise ArgumentError(f"A bias of shape {tuple(bias.shape)} does not fit {shape}.")
    return Output(shape, dtype)
