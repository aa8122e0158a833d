"""conv and conv_transpose, in one to three dimensions."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops import epilogue
from dtype_bridge.graphs.ops.arithmetic import Arithmetic
from dtype_bridge.graphs.ops.epilogue import ProductOperator
from dtype_bridge.graphs.ops.operands import Operand, gradient_dtype, values_of
from dtype_bridge.graphs.ops.operator import Call, Output, RunCall
from dtype_bridge.graphs.ops.parts import TILE, OutputAxis, Part, parts_along
from dtype_bridge.tensors.base import formats_of_codes, image_formats
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme

Sizes = int | Sequence[int]
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # By the weight's rank.
ConvOperands = tuple[Operand, Operand, Tensor | None, Tensor | None]


class ConvOptions(NamedTuple):
    """The fields of an Epilogue, and the geometry."""

    activation: str | None
    out_dtype: str | None
    out_scheme: Scheme | None
    amax: bool
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    end_padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    channels_last: bool | None = None  # Of the output. None goes by a batch's strides as they are.

    @property
    def output_padding(self) -> list[int]:
        """In a plain convolution it is negative, where "same" pads an even kernel unevenly."""
        return [start - end for start, end in zip(self.padding, self.end_padding, strict=True)]


def at_the_ends(amounts: Sequence[int]) -> list[int]:
    """Returns the argument with which `functional.pad` lengthens the last axes by these amounts."""
    return [side for amount in amounts[::-1] for side in (0, amount)]


def _formats_of(
    operand: Operand, by_source: bool
) -> tuple[torch.memory_format, torch.memory_format]:
    if not isinstance(operand, QuantizedTensor):
        return image_formats(operand)
    links = operand._links
    if by_source and links is not None and links.source_formats is not None:
        return links.source_formats
    return formats_of_codes(operand)


def _is_channels_last(x: Operand, w: Operand, by_source: bool) -> bool:
    """As in torch, the output is if an operand is, or `by_source`, was before it was quantized."""
    wanted = _CHANNELS_LAST.get(w.ndim)
    as_batch, as_image = _formats_of(x, by_source)
    of_weight, _ = _formats_of(w, by_source)
    return wanted in (as_batch if x.ndim == w.ndim else as_image, of_weight)


def _memory_format(options: ConvOptions, x: Operand, w: Operand) -> torch.memory_format:
    is_channels_last = options.channels_last
    if is_channels_last is None:
        is_channels_last = x.ndim == w.ndim and _is_channels_last(x, w, by_source=False)
    return _CHANNELS_LAST[w.ndim] if is_channels_last else torch.contiguous_format


def _biased(options: ConvOptions, y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    spatial_ones = [1] * len(options.stride)
    return y + bias.to(y.dtype).reshape(-1, *spatial_ones)


class Conv(ProductOperator[ConvOptions, ConvOperands]):
    name = "conv"
    options_type = ConvOptions
    operand_names = "x", "w", "bias", "out_scale"
    weight_names = ("w",)
    addend_names = ("bias",)
    tf32_switch = "cuda", "conv"
    transposed: ClassVar[bool] = False

    def _shape(self, options: ConvOptions, x: Sequence[int], w: Sequence[int]) -> tuple[int, ...]:
        rank, groups = len(w) - 2, options.groups
        if len(x) - rank not in (1, 2):
            raise ArgumentError(f"A {rank}-D convolution cannot take an input of shape {tuple(x)}.")
        *batch, channels = x[:-rank]
        in_channels, out_channels = w[1] * groups, w[0]
        if self.transposed:
            in_channels, out_channels = out_channels, in_channels
        if channels != in_channels or w[0] % groups or any(size == 0 for size in w):
            raise ArgumentError(
                f"A weight of shape {tuple(w)} in {groups} groups does not fit the "
                f"{channels} channels of an input of shape {tuple(x)}."
            )
        sizes = []
        for axis, (size, stride) in enumerate(zip(x[-rank:], options.stride, strict=True)):
            kernel_size = w[2 + axis]
            reach = options.dilation[axis] * (kernel_size - 1) + 1
            margin = options.padding[axis] + options.end_padding[axis] - reach
            if self.transposed:
                sizes.append((size - 1) * stride - margin)
            else:
                sizes.append((size + margin) // stride + 1)
        if any(size < 1 for size in (*sizes, *x[-rank:])):
            raise ArgumentError(
                f"An input of shape {tuple(x)} is too small for the kernel {tuple(w)}."
            )
        return (*batch, out_channels, *sizes)

    def outputs(self, options: ConvOptions, operands: ConvOperands) -> list[Output]:
        x, w, bias, out_scale = operands
        shape = self._shape(options, x.shape, w.shape)
        memory_format = _memory_format(options, x, w)
        outputs = epilogue.outputs(options, [x, w], {"bias": bias}, out_scale, shape, memory_format)
        out_channels = shape[-1 - len(options.stride)]
        if bias is not None and tuple(bias.shape) != (out_channels,):
            raise ArgumentError(f"bias has shape {tuple(bias.shape)}, not ({out_channels},).")
        return outputs

    @property
    def _out_axis(self) -> int:
        """The weight's axis of output channels."""
        return 1 if self.transposed else 0

    def depth(self, options: ConvOptions, operands: ConvOperands) -> int:
        _, w, *_ = operands
        return math.prod(w.shape) // w.shape[self._out_axis]

    def parts(self, options: ConvOptions, operands: ConvOperands) -> Iterator[Part]:
        x, w, bias, _ = operands
        shape = self._shape(options, x.shape, w.shape)
        batch = [OutputAxis(shape[0], 1, {0: 0})] if x.ndim == w.ndim else []
        count = shape[len(batch)]
        channels = OutputAxis(count, count, {})  # A channel of a group needs the whole group.
        if options.groups == 1:
            of_bias = {} if bias is None else {2: 0}
            channels = OutputAxis(count, TILE, {1: self._out_axis} | of_bias)
        return parts_along(options, operands, [*batch, channels], across=len(batch))

    def is_bare(self, options: ConvOptions, operands: ConvOperands) -> bool:
        x, _, bias, _ = operands
        return bias is None and epilogue.is_plain(options, x)

    def _evenly_padded(self, options: ConvOptions, x: Tensor) -> tuple[Tensor, list[int]]:
        """Returns the input and output padding for torch, which pads both ends of an axis alike."""
        if self.transposed or not any(options.output_padding):
            return x, options.output_padding
        uneven = [-amount for amount in options.output_padding]
        return functional.pad(x, at_the_ends(uneven)), [0] * len(uneven)

    def _convolve(self, options: ConvOptions, x: Tensor, w: Tensor) -> Tensor:
        is_batched = x.dim() == w.dim()
        images, output_padding = self._evenly_padded(options, x if is_batched else x[None])
        geometry = options.stride, options.padding, options.dilation, self.transposed
        y = torch.convolution(images, w, None, *geometry, output_padding, options.groups)
        return y if is_batched else y[0]

    def finish(self, options: ConvOptions, sums: Tensor, operands: ConvOperands) -> list[Operand]:
        x, w, bias, out_scale = operands
        if sums.itemsize == 2 and not self.is_bare(options, operands):
            sums = sums.float()
        biased = _biased(options, sums, bias)
        return epilogue.finished(
            options, biased, x, out_scale, memory_format=_memory_format(options, x, w)
        )

    def compute(
        self, options: ConvOptions, operands: ConvOperands, arithmetic: Arithmetic
    ) -> list[Operand]:
        x, w, *_ = operands
        dtype = arithmetic.dtype
        sums = self._convolve(options, values_of(x, dtype), values_of(w, dtype))
        return self.finish(options, sums, operands)

    def gradients(
        self,
        options: ConvOptions,
        operands: ConvOperands,
        grad: Tensor,
        wanted: Sequence[bool],
        run: RunCall,
    ) -> list[Tensor | None]:
        """Only an activation makes the convolution be computed again."""
        x, w, bias, _ = operands
        wants_x, wants_w, wants_bias, _ = wanted
        dtype = gradient_dtype([x, w], grad)
        x, w, grad = values_of(x, dtype), values_of(w, dtype), grad.to(dtype)
        if options.activation:
            biased = _biased(options, self._convolve(options, x, w), bias)
            grad = epilogue.through_activation(options.activation, grad, biased)
        images, grad = (x, grad) if x.dim() == w.dim() else (x[None], grad[None])
        grad_bias = grad.sum([0, *range(2, grad.dim())]) if wants_bias else None

        padded, output_padding = self._evenly_padded(options, images)
        geometry = options.stride, options.padding, options.dilation, self.transposed
        grad_x, grad_w, _ = torch.ops.aten.convolution_backward(
            grad,
            padded,
            w,
            None,
            *geometry,
            output_padding,
            options.groups,
            [wants_x, wants_w, False],
        )
        if wants_x and padded is not images:
            grad_x = functional.pad(grad_x, at_the_ends(options.output_padding))
        grad_x = grad_x.reshape(x.shape) if wants_x else None
        return [grad_x, grad_w if wants_w else None, grad_bias, None]


class ConvTranspose(Conv):
    name = "conv_transpose"
    transposed = True


CONV, CONV_TRANSPOSE = Conv(), ConvTranspose()


def _sizes(value: object, rank: int, name: str, least: int) -> tuple[int, ...]:
    """Returns one integer for each spatial axis, from one or from `rank` of them."""
    given: Sequence[Any] = value if isinstance(value, Sequence) else [value]
    try:
        sizes = [operator.index(size) for size in given]
    except TypeError:
        sizes = []
    if len(sizes) not in (1, rank) or not all(least <= size < 2**31 for size in sizes):
        several = f" or {rank} of them" if rank > 1 else ""
        raise ArgumentError(f"{name} is an integer from {least} up{several}, not {value!r}.")
    return tuple(sizes * (rank // len(sizes)))


def conv_call(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    activation: str | None,
    out_dtype: object,
    out_scale: Tensor | float | None,
    return_amax: bool,
    strict: bool,
    route: str | None,
    transposed: bool = False,
    output_padding: Sizes = 0,
) -> Call:
    kind = CONV_TRANSPOSE if transposed else CONV
    operands = x, w, bias, epilogue.as_scale(out_scale, x)
    kind.check_types(operands)
    rank = w.ndim - 2
    if rank not in (1, 2, 3):
        raise ArgumentError(f"A convolution's weight has 3 to 5 axes, not shape {tuple(w.shape)}.")
    strides, dilations = _sizes(stride, rank, "stride", 1), _sizes(dilation, rank, "dilation", 1)
    if not transposed and output_padding != 0:
        raise ArgumentError("output_padding is for a transposed convolution.")

    word = padding.strip().lower() if isinstance(padding, str) else None
    if word == "same":
        if transposed or any(step != 1 for step in strides):
            raise ArgumentError('padding="same" is for a plain convolution with a stride of 1.')
        kernel = [operator.index(size) for size in w.shape[2:]]
        totals = [gap * (size - 1) for gap, size in zip(dilations, kernel, strict=True)]
        starts = tuple([total // 2 for total in totals])
        ends = tuple([total - total // 2 for total in totals])
    else:
        starts = _sizes(0 if word == "valid" else padding, rank, "padding", 0)
        extras = _sizes(output_padding, rank, "output_padding", 0)
        limits = [max(step, gap) for step, gap in zip(strides, dilations, strict=True)]
        if any(extra >= limit for extra, limit in zip(extras, limits, strict=True)):
            raise ArgumentError("output_padding must be less than the stride or the dilation.")
        ends = tuple([start - extra for start, extra in zip(starts, extras, strict=True)])

    (group_count,) = _sizes(groups, 1, "groups", 1)
    out_dtype = epilogue.unclipped_dtype(out_dtype, x, w, out_scale)
    fused = epilogue.epilogue_of(activation, out_dtype, None, return_amax)
    channels_last = _is_channels_last(x, w, by_source=True)
    options = ConvOptions(*fused, strides, starts, ends, dilations, group_count, channels_last)
    return Call(kind, options, operands, route, strict)
