"""conv and conv_transpose, in one to three dimensions. The second is cuDNN's data gradient."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.nn import functional

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.graph import Graph
from dtype_bridge.graphs.ops import epilogue
from dtype_bridge.graphs.ops.operator import (
    Arithmetic,
    Operand,
    Operands,
    Operator,
    Output,
    compute_dtype,
    element_of,
    gradient_dtype,
    is_wide,
    widened,
)
from dtype_bridge.graphs.ops.parts import TILE, OutputAxis, Part, parts_along
from dtype_bridge.graphs.routes.cudnn.description import Description, Port, dense_strides
from dtype_bridge.graphs.routes.cudnn.lowering.operands import (
    FIRST_CARD,
    codes_of,
    family_of,
    grid_of,
    has_zero_point,
    widen,
)
from dtype_bridge.graphs.routes.cudnn.staging import Staged, staged_operands
from dtype_bridge.graphs.runtime.dispatch import Call, check_types, public, register
from dtype_bridge.graphs.runtime.route import Widening, why_emulated
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import format_of, inverse

Sizes = int | Sequence[int]


class Options(NamedTuple):
    """Those of an Epilogue, and the geometry."""

    activation: str | None
    out_dtype: str | None
    out_scheme: Scheme | None
    amax: bool
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    end_padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def extra(self) -> list[int]:
        """A transposed convolution's output padding. "same" with an even kernel is negative."""
        return [start - end for start, end in zip(self.padding, self.end_padding, strict=True)]


def _memory_format(x: Operand, w: Operand) -> torch.memory_format:
    """As in torch, channels-last if an operand is. A layout that blocks dictate does not count."""
    for operand in (x, w) if x.ndim == w.ndim else ():
        if isinstance(operand, QuantizedTensor):
            if operand.scheme.block or element_of(operand).bits < 8:
                continue
            operand = operand.data
        if (found := suggest_memory_format(operand)) != torch.contiguous_format:
            return found
    return torch.contiguous_format


def _biased(options: Options, y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.to(y.dtype)[(..., *[None] * len(options.stride))]


class Conv(Operator):
    name = "conv"
    options = Options
    operands = "x", "w", "bias", "out_scale"
    weights = ("w",)
    backend = "cuda", "conv"
    transposed = False

    def _shape(self, options: Options, x: Sequence[int], w: Sequence[int]) -> tuple[int, ...]:
        rank, groups = len(w) - 2, options.groups
        if len(x) - rank not in (1, 2):
            raise ArgumentError(f"A {rank}-D convolution cannot take an input of shape {tuple(x)}.")
        inputs, outputs = (w[0], w[1] * groups) if self.transposed else (w[1] * groups, w[0])
        if x[-rank - 1] != inputs or w[0] % groups or any(size == 0 for size in w):
            raise ArgumentError(
                f"A weight of shape {tuple(w)} in {groups} groups does not fit the "
                f"{x[-rank - 1]} channels of an input of shape {tuple(x)}."
            )
        sizes = []
        for axis, (size, stride) in enumerate(zip(x[-rank:], options.stride, strict=True)):
            reach = options.dilation[axis] * (w[2 + axis] - 1) + 1
            margin = options.padding[axis] + options.end_padding[axis] - reach
            sizes.append(
                (size - 1) * stride - margin if self.transposed else (size + margin) // stride + 1
            )
        if any(size < 1 for size in (*sizes, *x[-rank:])):
            raise ArgumentError(
                f"An input of shape {tuple(x)} is too small for the kernel {tuple(w)}."
            )
        return (*x[: -rank - 1], outputs, *sizes)

    def outputs(self, options: Options, operands: Operands) -> list[Output]:
        x, w, bias, out_scale = operands
        shape = self._shape(options, x.shape, w.shape)
        found = epilogue.outputs(
            options, [x, w], {"bias": bias}, out_scale, shape, _memory_format(x, w)
        )
        if bias is not None and tuple(bias.shape) != (shape[1 - w.ndim],):
            raise ArgumentError(f"bias has shape {tuple(bias.shape)}, not ({shape[1 - w.ndim]},).")
        return found

    def depth(self, options: Options, operands: Operands) -> int:
        shape = operands[1].shape
        return math.prod(shape) // shape[self.transposed]

    def parts(self, options: Options, operands: Operands) -> Iterator[Part]:
        x, w, bias, _ = operands
        shape = self._shape(options, x.shape, w.shape)
        batch = [OutputAxis(shape[0], 1, {0: 0})] if x.ndim == w.ndim else []
        count = shape[len(batch)]
        channels = OutputAxis(count, count, {})  # A channel of a group needs the whole group.
        if options.groups == 1:
            of_bias = {} if bias is None else {2: 0}
            channels = OutputAxis(count, TILE, {1: 1 if self.transposed else 0} | of_bias)
        return parts_along(options, operands, [*batch, channels], across=len(batch))

    def is_bare(self, options: Options, operands: Operands) -> bool:
        return operands[2] is None and epilogue.is_plain(options, operands[0])

    def _convolve(self, options: Options, image: Tensor, w: Tensor) -> Tensor:
        x, extra = image if image.dim() == w.dim() else image[None], options.extra
        if any(extra) and not self.transposed:
            x = functional.pad(x, [n for more in extra[::-1] for n in (0, -more)])
            extra = [0] * len(extra)
        geometry = options.stride, options.padding, options.dilation, self.transposed, extra
        y = torch.convolution(x, w, None, *geometry, options.groups)
        return y if image.dim() == w.dim() else y[0]

    def _finished(self, options: Options, y: Tensor, operands: Operands) -> list[Operand]:
        x, w, bias, out_scale = operands
        y = y.float() if y.itemsize == 2 and not self.is_bare(options, operands) else y
        return epilogue.finished(
            options, _biased(options, y, bias), x, out_scale, None, _memory_format(x, w)
        )

    def compute(
        self, options: Options, operands: Operands, arithmetic: Arithmetic
    ) -> list[Operand]:
        x, w = (widened(operand, arithmetic.dtype) for operand in operands[:2])
        return self._finished(options, self._convolve(options, x, w), operands)

    def gradients(
        self, options: Options, operands: Operands, grad: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """Only an activation makes the convolution be computed again."""
        dtype, bias, rank = gradient_dtype(operands[:2], grad), operands[2], len(options.stride)
        image, w, grad = widened(operands[0], dtype), widened(operands[1], dtype), grad.to(dtype)
        if options.activation:
            before = _biased(options, self._convolve(options, image, w), bias)
            grad = epilogue.through_activation(options.activation, grad, before)
        of_bias = (
            grad.sum_to_size((*bias.shape, *[1] * rank)).view(bias.shape) if wanted[2] else None
        )
        x, grad = (image, grad) if image.dim() == w.dim() else (image[None], grad[None])
        margins = [0 if self.transposed else n for more in options.extra[::-1] for n in (0, more)]
        of_x, of_w, _ = torch.ops.aten.convolution_backward(
            grad, functional.pad(x, [-n for n in margins]) if any(margins) else x, w, None,
            options.stride, options.padding, options.dilation, self.transposed,
            options.extra if self.transposed else [0] * rank, options.groups,
            [wanted[0], wanted[1], False],
        )  # fmt: skip
        of_image = functional.pad(of_x, margins).reshape(image.shape) if wanted[0] else None
        return [of_image, of_w if wanted[1] else None, of_bias, None]

    def _describe(
        self,
        graph: Description,
        options: Options,
        operands: list[Staged],
        output: Output,
        last: bool,
    ) -> Description:
        """`last` puts the channels last in every buffer. A 1-D problem gets a height of 1."""
        x, w, bias, out_scale = operands
        rank = w.sample.ndim
        order = [0, *range(2, max(rank, 4)), 1] if last else list(range(max(rank, 4)))
        graph.name += ", channels last" * last

        def lifted(tensor: Tensor) -> Tensor:
            tensor = tensor if tensor.dim() == rank else tensor[None]
            return tensor if rank > 3 else tensor[:, :, None]

        def spatial(values: tuple[int, ...], filler: int) -> list[int]:
            return [filler] * (rank == 3) + list(values)

        def declare(name: str, source: Staged, dtype: str = "") -> str:
            shape = tuple(source.sample.shape)
            source = source.then(lambda t: t.permute(order).contiguous()).aligned()
            dtype = dtype or format_of(source.sample.dtype).name
            return graph.input(Port(name, dtype, shape, dense_strides(shape, order)), source)

        def channels(source: Staged) -> Staged:
            return source.then(lambda t: t.reshape(1, -1, *[1] * (len(order) - 2)))

        image, strides = codes_of(x).then(lifted), spatial(options.stride, 1)
        starts, ends = spatial(options.padding, 0), spatial(options.end_padding, 0)
        if self.transposed:
            # cuDNN wants the input that a convolution of the output would give. It may be longer.
            more = [
                (start - end) // step
                for start, end, step in zip(starts, ends, strides, strict=True)
            ]
            if any(more):
                image = image.then(
                    lambda t: functional.pad(t, [n for m in more[::-1] for n in (0, m)])
                )
            ends = starts
        wanted = lifted(output.empty(torch.device("meta")))
        shape, element = tuple(wanted.shape), element_of(x.sample)
        # cuDNN would infer a wrong shape for a data gradient, and channels-last for every result.
        graph.layout = port = Port("out", "float32", shape, dense_strides(shape, order))
        graph.multiplies = element.name
        value = graph.node(
            "conv_dgrad" if self.transposed else "conv_fprop",
            declare("x", image, element.name),
            declare("w", codes_of(w).then(lifted), element_of(w.sample).name),
            compute="int32" if element.kind == "int" else "",
            pre_padding=starts,
            post_padding=ends,
            stride=strides,
            dilation=spatial(options.dilation, 1),
        )
        if scale := grid_of(x):
            per_sample = scale.then(lambda t: t.reshape(-1, *[1] * (len(order) - 1)))
            value = graph.node("mul", value, declare("x.scale", per_sample))
        if scale := grid_of(w):
            if self.transposed and options.groups > 1 and scale.sample.numel() > 1:
                scale = scale.then(lambda t: t.flatten().repeat(options.groups))
            value = graph.node("mul", value, declare("w.scale", channels(scale)))
        if bias.sample is not None:
            value = graph.node("add", value, declare("bias", channels(bias)))
        written = output
        if not wanted.permute(order).is_contiguous():
            written = output._replace(
                shape=tuple(wanted.permute(order).shape), memory_format=torch.contiguous_format
            )

            def reorder(buffers: list[Any], _: Operands) -> list[Operand]:
                y = buffers[0].permute(inverse(order)).reshape(output.shape)
                return [y.contiguous(memory_format=output.memory_format), *buffers[1:]]

            graph.then(reorder)
        epilogue.conclude(
            graph, epilogue.activated(graph, options, value), port, options, written, out_scale
        )
        return graph

    def _forms(
        self, options: Options, samples: Operands, output: Output, card: int
    ) -> Iterator[Description]:
        x, w, *rest = operands = staged_operands(samples)
        factors, rank = list(samples[:2]), samples[1].ndim
        dtype = compute_dtype(factors)
        widening, reason = Widening.NONE, f"The card multiplies in {format_of(dtype).name}."
        if not all(map(is_wide, factors)):
            summed = [0 if self.transposed else 1, *range(2, rank)]
            family = family_of(x.sample, range(1 - rank, 0))
            paired = family == family_of(w.sample, summed) and not any(map(has_zero_point, factors))
            if family and paired and card >= FIRST_CARD[family]:
                graph = Description(
                    family.lower(), Widening.NONE, f"The card multiplies in {family}."
                )
                yield self._describe(graph, options, operands, output, last=True)
            if output.dtype == torch.int32:
                return
            widening, reason = Widening.IN_MEMORY, why_emulated(factors)
            by_row = isinstance(w.sample, QuantizedTensor) and w.sample.scheme.block == (-1,)
            if by_row and not family_of(w.sample, summed):
                reason += (
                    f" For one scale on each output channel, quantize with axis={tuple(summed)}."
                )
            operands = [widen(x, dtype), widen(w, dtype), *rest]
        # Some fusions exist for channels-last alone.
        for last in (False, True) if output.memory_format == torch.contiguous_format else (True,):
            yield self._describe(
                Description("dense", widening, reason), options, operands, output, last
            )

    def lower(self, options: Options, samples: Operands, card: int) -> Iterator[Description]:
        output, factors = self.outputs(options, samples)[0], list(samples[:2])

        def lower(fused: bool) -> Iterator[Description]:
            if fused:
                return self._forms(options, samples, output, card)
            # cuDNN has few kernels that write 16-bit operands' sums as float32.
            dtype = compute_dtype(factors) if any(map(is_wide, factors)) else torch.float32
            bare = options._replace(activation=None, amax=False)
            return self._forms(
                bare, (*factors, None, None), output._replace(dtype=dtype, scheme=None), card
            )

        def finish(y: Tensor, operands: Operands) -> list[Operand]:
            return self._finished(options, y, operands)

        return epilogue.forms(
            options, factors, [samples[2]], samples[3], output, card, lower, finish
        )


class ConvTranspose(Conv):
    name = "conv_transpose"
    transposed = True


CONV, CONV_TRANSPOSE = register(Conv), register(ConvTranspose)


def _sizes(value: Sizes, rank: int, name: str, least: int) -> tuple[int, ...]:
    try:
        sizes = [operator.index(n) for n in (value if isinstance(value, Sequence) else [value])]
    except TypeError:
        sizes = []
    if len(sizes) not in (1, rank) or not all(least <= n < 2**31 for n in sizes):
        several = f" or {rank} of them" * (rank > 1)
        raise ArgumentError(f"{name} is an integer from {least} up{several}, not {value!r}.")
    return tuple(sizes * (rank // len(sizes)))


def _call(
    kind: Conv, x: Operand, w: Operand, bias: Tensor | None, stride: Sizes, padding: Sizes | str,
    output_padding: Sizes, dilation: Sizes, groups: int, activation: str | None, out_dtype: object,
    out_scale: Tensor | float | None, amax: bool, strict: bool, route: str | None,
) -> Call:  # fmt: skip
    operands = x, w, bias, epilogue.as_scale(out_scale, x)
    check_types(kind, operands)
    rank = w.ndim - 2
    if rank not in (1, 2, 3):
        raise ArgumentError(f"A convolution's weight has 3 to 5 axes, not shape {tuple(w.shape)}.")
    strides, dilations = _sizes(stride, rank, "stride", 1), _sizes(dilation, rank, "dilation", 1)
    if not kind.transposed and output_padding != 0:
        raise ArgumentError("output_padding is for a transposed convolution.")
    word = padding.strip().lower() if isinstance(padding, str) else None
    if word == "same":
        if kind.transposed or any(step != 1 for step in strides):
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
    out_dtype = epilogue.unclipped_dtype(out_dtype, x, w, out_scale)
    options = Options._make((*epilogue.epilogue_of(activation, out_dtype, None, amax), *geometry))
    return Call(kind, options, operands, route, strict)


@public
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
) -> Call:
    """torch's conv1d, conv2d or conv3d, by the weight's rank. The rest is as in `matmul`."""
    geometry = stride, padding, 0, dilation, groups
    return _call(
        CONV, x, w, bias, *geometry, activation, out_dtype, out_scale, return_amax, strict, route
    )


@public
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
) -> Call:
    """torch's conv_transpose1d, 2d or 3d, with its order of arguments."""
    kind, geometry = CONV_TRANSPOSE, (stride, padding, output_padding, dilation, groups)
    return _call(
        kind, x, w, bias, *geometry, activation, out_dtype, out_scale, return_amax, strict, route
    )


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
    kind = CONV_TRANSPOSE if transposed else CONV
    geometry = stride, padding, output_padding, dilation, groups
    rest = *geometry, activation, out_dtype, out_scale, return_amax, strict, route
    return Graph(_call(kind, x, w, bias, *rest))
