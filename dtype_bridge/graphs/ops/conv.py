"""conv and conv_transpose, in one to three dimensions.

`options.padding` is at the start of each axis, and `options.end_padding` at its end. The epilogue
is what follows the convolution: the activation, the amax and the output's type.
"""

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
_X, _W, _BIAS = range(3)  # Places among the operands.


class ConvOptions(NamedTuple):
    """The fields of an Epilogue, and the geometry."""

    activation: str | None
    out_dtype: str | None
    out_scheme: Scheme | None
    amax: bool
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # At the start of each axis.
    end_padding: tuple[int, ...]  # If transposed, `padding` less torch's `output_padding`.
    dilation: tuple[int, ...]
    groups: int
    channels_last: bool | None = None  # Of the output. None goes by a batch's strides as they are.

    @property
    def output_padding(self) -> list[int]:
        """How much less each axis is padded at its end than at its start.

        In a plain convolution it is negative, where "same" pads an even kernel unevenly.
        """
        return [start - end for start, end in zip(self.padding, self.end_padding, strict=True)]


def at_the_ends(amounts: Sequence[int]) -> list[int]:
    """Returns the argument with which `functional.pad` lengthens the last axes by these amounts.

    For example, [1, 2] gives [0, 2, 0, 1]. A negative amount shortens its axis.
    """
    sides = []
    for amount in amounts[::-1]:  # `pad` takes a start and an end for each axis, the last first.
        sides += [0, amount]
    return sides


def _memory_formats(
    operand: Operand, before_quantizing: bool
) -> tuple[torch.memory_format, torch.memory_format]:
    """Returns an operand's memory format as a batch of images, and as one image.

    Quantizing may reorder the values in memory. With `before_quantizing`, this gives the formats of
    the tensor that was quantized, if they were noted. Otherwise it gives those of the codes.
    """
    if not isinstance(operand, QuantizedTensor):
        return image_formats(operand)
    links = operand._links  # What it remembers of the tensor that it was made from, or None.
    if before_quantizing and links is not None and links.source_formats is not None:
        return links.source_formats
    return formats_of_codes(operand)


def _is_channels_last(x: Operand, w: Operand, before_quantizing: bool) -> bool:
    """Returns whether the input or the weight is channels-last. As in torch, the output then is.

    With `before_quantizing`, a quantized operand counts as the tensor that it was made from.
    """
    format_if_batched, format_if_unbatched = _memory_formats(x, before_quantizing)
    is_batched = x.ndim == w.ndim
    x_format = format_if_batched if is_batched else format_if_unbatched
    w_format, _ = _memory_formats(w, before_quantizing)
    channels_last = _CHANNELS_LAST.get(w.ndim)  # For a 1-D convolution None, which is no format.
    return channels_last in (x_format, w_format)


def _memory_format(options: ConvOptions, x: Operand, w: Operand) -> torch.memory_format:
    """Returns the memory format of the output."""
    is_channels_last = options.channels_last
    if is_channels_last is None:  # As in programs exported before this option existed.
        is_batched = x.ndim == w.ndim
        is_channels_last = is_batched and _is_channels_last(x, w, before_quantizing=False)
    return _CHANNELS_LAST[w.ndim] if is_channels_last else torch.contiguous_format


def _biased(options: ConvOptions, y: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `y` with each channel's bias added."""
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

    def _output_size(self, options: ConvOptions, axis: int, size: int, kernel_size: int) -> int:
        """Returns the output's size along one spatial axis, from the input's."""
        stride = options.stride[axis]
        dilated_size = options.dilation[axis] * (kernel_size - 1) + 1
        padding = options.padding[axis] + options.end_padding[axis]
        if self.transposed:
            return (size - 1) * stride + dilated_size - padding
        return (size + padding - dilated_size) // stride + 1

    def _checked_out_channels(
        self, options: ConvOptions, x_shape: Sequence[int], w_shape: Sequence[int]
    ) -> int:
        """Checks that the weight fits the input's channels, and returns the output's channels."""
        rank = len(w_shape) - 2
        channels = x_shape[-rank - 1]  # The axis just before the spatial ones.
        groups = options.groups
        if self.transposed:  # The weight is [in, out / groups, ...].
            in_channels = w_shape[0]
            out_channels = w_shape[1] * groups
        else:  # The weight is [out, in / groups, ...].
            in_channels = w_shape[1] * groups
            out_channels = w_shape[0]
        is_empty = any(size == 0 for size in w_shape)
        left_over_channels = w_shape[0] % groups
        if channels != in_channels or left_over_channels or is_empty:
            raise ArgumentError(
                f"A weight of shape {tuple(w_shape)} in {groups} groups does not fit the "
                f"{channels} channels of an input of shape {tuple(x_shape)}."
            )
        return out_channels

    def _output_shape(
        self, options: ConvOptions, x_shape: Sequence[int], w_shape: Sequence[int]
    ) -> tuple[int, ...]:
        """Checks that the input fits the weight, and returns the shape of the output.

        The input is [batch, channels, *image], or [channels, *image] for one image. The output has
        a batch axis only if the input has.
        """
        kernel = w_shape[2:]
        rank = len(kernel)
        if len(x_shape) - rank not in (1, 2):  # The channels, and perhaps a batch.
            raise ArgumentError(
                f"A {rank}-D convolution cannot take an input of shape {tuple(x_shape)}."
            )
        batch = x_shape[: -rank - 1]  # It is empty for one image.
        image = x_shape[-rank:]
        out_channels = self._checked_out_channels(options, x_shape, w_shape)
        sizes = [
            self._output_size(options, axis, image[axis], kernel[axis]) for axis in range(rank)
        ]
        if any(size < 1 for size in (*sizes, *image)):
            raise ArgumentError(
                f"An input of shape {tuple(x_shape)} is too small for the kernel {tuple(w_shape)}."
            )
        return (*batch, out_channels, *sizes)

    def outputs(self, options: ConvOptions, operands: ConvOperands) -> list[Output]:
        """Checks the types and shapes, and returns the output and any amax."""
        x, w, bias, out_scale = operands
        shape = self._output_shape(options, x.shape, w.shape)
        memory_format = _memory_format(options, x, w)
        # This checks the dtypes, and gives the shape and type of each result.
        outputs = epilogue.outputs(options, [x, w], {"bias": bias}, out_scale, shape, memory_format)
        rank = len(options.stride)
        out_channels = shape[-rank - 1]  # The axis just before the spatial ones.
        if bias is not None and tuple(bias.shape) != (out_channels,):
            raise ArgumentError(f"bias has shape {tuple(bias.shape)}, not ({out_channels},).")
        return outputs

    @property
    def _out_axis(self) -> int:
        """The weight's axis of output channels."""
        return 1 if self.transposed else 0

    def depth(self, options: ConvOptions, operands: ConvOperands) -> int:
        """Returns the weight's size over that of its output axis: about the terms in each sum."""
        _, w, *_ = operands
        return math.prod(w.shape) // w.shape[self._out_axis]

    def parts(self, options: ConvOptions, operands: ConvOperands) -> Iterator[Part]:
        """Yields a few parts of the output, each with the slices of the operands that give it.

        A part is one whole image, in some of its channels. A new kernel is checked on these.
        """
        x, w, bias, _ = operands
        shape = self._output_shape(options, x.shape, w.shape)
        # The axes that parts are cut along. Each has the `width` of a part, and in `operand_axes`,
        # which axis of which operand is cut with it. The spatial axes stay whole.
        axes = []
        is_batched = x.ndim == w.ndim
        if is_batched:
            axes.append(OutputAxis(shape[0], width=1, operand_axes={_X: 0}))
        channel_axis = len(axes)
        out_channels = shape[channel_axis]
        if options.groups == 1:
            operand_axes = {_W: self._out_axis}
            if bias is not None:
                operand_axes[_BIAS] = 0
            axes.append(OutputAxis(out_channels, width=TILE, operand_axes=operand_axes))
        else:  # Slicing the weight would break up the groups, so a part has all the channels.
            axes.append(OutputAxis(out_channels, width=out_channels, operand_axes={}))
        # This takes the first, middle and last images, each with the first, middle and last
        # channels.
        return parts_along(options, operands, axes, across=channel_axis)

    def is_bare(self, options: ConvOptions, operands: ConvOperands) -> bool:
        """Returns whether nothing follows the convolution but rounding: not even a bias."""
        x, _, bias, _ = operands
        return bias is None and epilogue.is_plain(options, x)

    def _evenly_padded(self, options: ConvOptions, x: Tensor) -> tuple[Tensor, list[int]]:
        """Returns the input and the `output_padding` to give torch, which pads both ends alike.

        If a plain convolution pads an axis more at its end, the excess is added to the input here.
        """
        if self.transposed or not any(options.output_padding):
            return x, options.output_padding
        excess = [-amount for amount in options.output_padding]
        return functional.pad(x, at_the_ends(excess)), [0] * len(excess)

    def _convolve(self, options: ConvOptions, x: Tensor, w: Tensor) -> Tensor:
        """Returns torch's convolution of a batch or of one image, with None for its bias."""
        is_batched = x.dim() == w.dim()
        images = x if is_batched else x[None]
        padded, output_padding = self._evenly_padded(options, images)
        geometry = options.stride, options.padding, options.dilation, self.transposed
        y = torch.convolution(padded, w, None, *geometry, output_padding, options.groups)
        return y if is_batched else y[0]

    def _convolution_gradients(
        self,
        options: ConvOptions,
        images: Tensor,
        w: Tensor,
        grad: Tensor,
        wants_x: bool,
        wants_w: bool,
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the gradients of a batch of images and of the weight in `_convolve`.

        One that is not wanted is None.
        """
        padded, output_padding = self._evenly_padded(options, images)
        geometry = options.stride, options.padding, options.dilation, self.transposed
        output_mask = [wants_x, wants_w, False]  # The last is for a bias.
        grad_images, grad_w, _ = torch.ops.aten.convolution_backward(
            grad, padded, w, None, *geometry, output_padding, options.groups, output_mask
        )
        if wants_x and padded is not images:
            # `_evenly_padded` lengthened the images. `options.output_padding` is then negative,
            # so padding by it cuts the gradient back to their size.
            grad_images = functional.pad(grad_images, at_the_ends(options.output_padding))
        if not wants_x:
            grad_images = None
        if not wants_w:
            grad_w = None
        return grad_images, grad_w

    def finish(self, options: ConvOptions, sums: Tensor, operands: ConvOperands) -> list[Operand]:
        """Adds the bias to the convolution's sums, and returns the output and any amax."""
        x, w, bias, out_scale = operands
        has_16_bits = sums.itemsize == 2
        if has_16_bits and not self.is_bare(options, operands):  # A bias or an epilogue follows.
            sums = sums.float()  # So that the epilogue rounds only once.
        biased = _biased(options, sums, bias)
        memory_format = _memory_format(options, x, w)
        return epilogue.finished(options, biased, x, out_scale, memory_format=memory_format)

    def compute(
        self, options: ConvOptions, operands: ConvOperands, arithmetic: Arithmetic
    ) -> list[Operand]:
        """Returns the output and any amax, from torch's convolution of dequantized operands."""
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
        """Returns the operands' gradients, computed by torch on dequantized values.

        They are those of (x, w, bias, out_scale), with None for each that `wanted` does not ask
        for. `grad` is the output's, and `run` is unused. Only an activation makes the convolution
        be computed again, since its input was not saved.
        """
        x, w, bias, _ = operands
        wants_x, wants_w, wants_bias, _ = wanted
        dtype = gradient_dtype([x, w], grad)
        x = values_of(x, dtype)
        w = values_of(w, dtype)
        grad = grad.to(dtype)
        if options.activation:
            activation_input = _biased(options, self._convolve(options, x, w), bias)
            grad = epilogue.through_activation(options.activation, grad, activation_input)

        # From here on, `images` and `grad` are [batch, channels, *image].
        images = x
        if x.dim() != w.dim():  # One image becomes a batch.
            images = x[None]
            grad = grad[None]
        grad_bias = None
        if wants_bias:
            all_but_channels = [0, *range(2, grad.dim())]
            grad_bias = grad.sum(all_but_channels)
        grad_images, grad_w = self._convolution_gradients(
            options, images, w, grad, wants_x, wants_w
        )
        grad_x = None if grad_images is None else grad_images.reshape(x.shape)
        return [grad_x, grad_w, grad_bias, None]


class ConvTranspose(Conv):
    name = "conv_transpose"
    transposed = True


CONV = Conv()
CONV_TRANSPOSE = ConvTranspose()


def _checked_sizes(value: object, rank: int, name: str, least: int) -> tuple[int, ...]:
    """Returns one integer for each of `rank` spatial axes. At rank 2, both 3 and [3] give (3, 3).

    Raises ArgumentError, which calls the argument `name`, unless each is an integer from `least` up
    that fits in 32 bits.
    """
    given: Sequence[Any] = value if isinstance(value, Sequence) else [value]
    try:
        sizes = [operator.index(size) for size in given]
    except TypeError:
        sizes = []  # Refused below.
    if len(sizes) not in (1, rank) or not all(least <= size < 2**31 for size in sizes):
        several = f" or {rank} of them" if rank > 1 else ""
        raise ArgumentError(f"{name} is an integer from {least} up{several}, not {value!r}.")
    repeats = rank // len(sizes)  # A single size serves every axis.
    return tuple(sizes * repeats)


def _same_padding(
    kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], transposed: bool
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the padding at each axis's start, and that at its end, which keep its size.

    Where the total is odd, the end gets the larger half. Raises ArgumentError for a strided or
    transposed convolution.
    """
    if transposed or any(stride != 1 for stride in strides):
        raise ArgumentError('padding="same" is for a plain convolution with a stride of 1.')
    starts = []
    ends = []
    for size, dilation in zip(kernel, dilations, strict=True):
        total = dilation * (operator.index(size) - 1)  # `index` fixes a symbolic size.
        starts.append(total // 2)
        ends.append(total - total // 2)
    return tuple(starts), tuple(ends)


def _given_padding(
    padding: object, output_padding: object, strides: Sequence[int], dilations: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Checks torch's two arguments, and returns the padding at each axis's start and end.

    In a transposed convolution, padding crops the output, and `output_padding` crops less at the
    end. So a padding of 2 with an `output_padding` of 1 gives a start of 2 and an end of 1.
    """
    rank = len(strides)
    starts = _checked_sizes(padding, rank, "padding", least=0)
    extras = _checked_sizes(output_padding, rank, "output_padding", least=0)
    ends = []
    for start, extra, stride, dilation in zip(starts, extras, strides, dilations, strict=True):
        if extra >= max(stride, dilation):
            raise ArgumentError("output_padding must be less than the stride or the dilation.")
        ends.append(start - extra)
    return starts, tuple(ends)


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
    """Checks the geometry of a `conv` or `conv_transpose`, and returns its Call.

    `padding` is sizes, "same" or "valid". A Call holds the operator, its options as plain values,
    and its operands. `route` names a back end to insist on, and `strict` refuses a kernel that
    would dequantize the operands.
    """
    conv_operator = CONV_TRANSPOSE if transposed else CONV
    operands = x, w, bias, epilogue.as_scale(out_scale, x)
    conv_operator.check_types(operands)

    rank = w.ndim - 2  # The number of spatial axes.
    if rank not in (1, 2, 3):
        raise ArgumentError(f"A convolution's weight has 3 to 5 axes, not shape {tuple(w.shape)}.")
    strides = _checked_sizes(stride, rank, "stride", least=1)
    dilations = _checked_sizes(dilation, rank, "dilation", least=1)
    if not transposed and output_padding != 0:
        raise ArgumentError("output_padding is for a transposed convolution.")

    padding_mode = padding.strip().lower() if isinstance(padding, str) else None
    if padding_mode == "same":
        starts, ends = _same_padding(w.shape[2:], strides, dilations, transposed)
    elif padding_mode == "valid":
        starts, ends = _given_padding(0, output_padding, strides, dilations)
    else:
        starts, ends = _given_padding(padding, output_padding, strides, dilations)

    (group_count,) = _checked_sizes(groups, rank=1, name="groups", least=1)  # Checked as a size is.
    # A plain FP8 input with no `out_scale` defaults to an output of 16 bits or more, not to FP8.
    out_dtype = epilogue.unclipped_dtype(out_dtype, x, w, out_scale)
    checked_epilogue = epilogue.epilogue_of(
        activation, out_dtype, out_scheme=None, amax=return_amax
    )
    options = ConvOptions(
        activation=checked_epilogue.activation,
        out_dtype=checked_epilogue.out_dtype,
        out_scheme=None,
        amax=checked_epilogue.amax,
        stride=strides,
        padding=starts,
        end_padding=ends,
        dilation=dilations,
        groups=group_count,
        channels_last=_is_channels_last(x, w, before_quantizing=True),
    )
    return Call(conv_operator, options, operands, route, strict)
