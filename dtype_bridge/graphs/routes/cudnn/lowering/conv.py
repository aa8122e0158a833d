"""conv and conv_transpose as cuDNN graphs. The second is cuDNN's data gradient.

A `Staged` is a tensor that each call derives from its operands: `sample` is it on the meta device,
or None if the call leaves it out, and `then(f)` applies f to it. A port is a tensor's name, type,
shape and strides as cuDNN is told them. A value in the graph is passed around as its name.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.graphs.gpus import Ability, Gpu
from dtype_bridge.graphs.ops.conv import Conv, ConvOptions, at_the_ends
from dtype_bridge.graphs.ops.operands import (
    Operand,
    compute_dtype,
    element_of,
    has_zero_point,
    in_format,
    is_high_precision,
)
from dtype_bridge.graphs.ops.operator import Output
from dtype_bridge.graphs.routes.cudnn.description import Description, Port, dense_strides
from dtype_bridge.graphs.routes.cudnn.lowering import epilogue
from dtype_bridge.graphs.routes.cudnn.lowering.operands import (
    TYPE_NAMES,
    codes_of,
    grid_of,
    tensor_cores_for,
    upcast,
)
from dtype_bridge.graphs.routes.cudnn.staging import Staged, staged_operands
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import Upcast, why_emulated, why_native
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import format_of, inverse


class _Convolution(NamedTuple):
    """What one graph is to compute."""

    options: ConvOptions
    transposed: bool
    x: Staged
    w: Staged
    bias: Staged | None
    out_scale: Staged | None
    output: Output
    names: Sequence[str] = ("x", "w")


class _ConvGraph:
    """Adds a convolution to a description. A 1-D one gets a height of 1."""

    def __init__(self, graph: Description, conv: _Convolution, channels_last: bool) -> None:
        """With `channels_last`, this also says so in the graph's name."""
        self.graph = graph
        self.conv = conv
        self.rank = conv.w.sample.ndim  # 3 for a 1-D convolution, 4 for a 2-D one, and so on.
        spatial_axes = list(range(2, max(self.rank, 4)))
        # The axes of every tensor as they lie in memory, outermost first.
        self.order = [0, *spatial_axes, 1] if channels_last else [0, 1, *spatial_axes]
        if channels_last:
            graph.name += ", channels last"

    def _with_graph_axes(self, tensor: Tensor) -> Tensor:
        """Adds a batch axis if there is none, and in 1-D a height: [C, W] becomes [1, C, 1, W]."""
        if tensor.dim() < self.rank:
            tensor = tensor[None]
        return tensor if self.rank > 3 else tensor[:, :, None]

    def _spatial(self, values: Sequence[int], of_height: int) -> list[int]:
        """Returns an option, such as the stride, with a value for each spatial axis of the graph.

        A 1-D convolution runs as a 2-D one, so there `of_height` comes first: (2,) gives
        [of_height, 2].
        """
        return [of_height, *values] if self.rank == 3 else list(values)

    def _declare_input(self, name: str, source: Staged, dtype: str = "") -> str:
        """Declares a tensor in the graph's memory order. One in another order is copied.

        It returns the tensor's name. `dtype` is by default the source's own.
        """
        shape = tuple(source.sample.shape)
        order = self.order
        # cuDNN takes only the permuted tensor's address. The port keeps the original axes.
        source = source.then(lambda t: t.permute(order).contiguous()).aligned()
        dtype = dtype or format_of(source.sample.dtype).name
        return self.graph.input(Port(name, dtype, shape, dense_strides(shape, order)), source)

    def _declare_vector(self, name: str, source: Staged, axis: int) -> str:
        """Declares a vector that broadcasts over the result along `axis`, and returns its name.

        For axis 1 of a 2-D convolution, its shape is [1, C, 1, 1]. A single number works too.
        """
        shape = [-1 if other == axis else 1 for other in range(len(self.order))]
        return self._declare_input(name, source.then(lambda t: t.reshape(shape)))

    def _extended_for_output_padding(self, image: Staged, strides: Sequence[int]) -> Staged:
        """Returns a transposed convolution's input, with zeros appended for `output_padding`.

        cuDNN computes it as a convolution's data gradient, so the input must have the size that
        convolving the output would give. Each whole stride of output padding adds 1 to that size.
        """
        output_padding = self._spatial(self.conv.options.output_padding, of_height=0)
        added_lengths = [
            extra // stride for extra, stride in zip(output_padding, strides, strict=True)
        ]
        if not any(added_lengths):
            return image
        # `at_the_ends` gives the argument that pads only the far end of each spatial axis.
        return image.then(lambda t: functional.pad(t, at_the_ends(added_lengths)))

    def _add_sums(self) -> str:
        """Adds the convolution of the codes or values, with no scales, and returns its name."""
        conv = self.conv
        options = conv.options
        image = codes_of(conv.x).then(self._with_graph_axes)
        kernel = codes_of(conv.w).then(self._with_graph_axes)
        strides = self._spatial(options.stride, of_height=1)
        pre_padding = self._spatial(options.padding, of_height=0)
        if conv.transposed:
            # `output_padding` goes into the input's size, so both ends are padded alike.
            image = self._extended_for_output_padding(image, strides)
            post_padding = pre_padding
        else:
            post_padding = self._spatial(options.end_padding, of_height=0)
        x_name, w_name = conv.names
        element = element_of(conv.x.sample)
        self.graph.multiplies = element.name
        x_input = self._declare_input(x_name, image, element.name)
        w_input = self._declare_input(w_name, kernel, element_of(conv.w.sample).name)
        return self.graph.node(
            "conv_dgrad" if conv.transposed else "conv_fprop",
            x_input,
            w_input,
            compute="int32" if element.kind == "int" else "",  # "" is the default float.
            pre_padding=pre_padding,
            post_padding=post_padding,
            stride=strides,
            dilation=self._spatial(options.dilation, of_height=1),
        )

    def _result_sample(self) -> Tensor:
        """Returns the output as a meta tensor with the graph's axes."""
        return self._with_graph_axes(self.conv.output.empty(torch.device("meta")))

    def _written_output(self) -> Output:
        """Returns the output as cuDNN is to write it.

        If the graph's memory order is not the output's, this adds a final step that reorders it.
        """
        output = self.conv.output
        order = self.order
        in_memory_order = self._result_sample().permute(order)
        if in_memory_order.is_contiguous():  # The two orders agree.
            return output

        # cuDNN fills a contiguous buffer with its axes in memory order, such as [N, H, W, C]. This
        # step turns that into the output's shape and memory format.
        def reorder(buffers: list[Any], operands: Sequence[Any]) -> list[Operand]:
            y, *amax = buffers  # There is one amax, or none.
            y = y.permute(inverse(order)).reshape(output.shape)
            return [in_format(y, output.memory_format), *amax]

        self.graph.final_steps.append(reorder)
        shape = tuple(in_memory_order.shape)
        return output._replace(shape=shape, memory_format=torch.contiguous_format)

    def _channel_scales(self) -> Staged | None:
        """Returns the weight's scale for each output channel, its only scale, or None."""
        scales = grid_of(self.conv.w)
        if scales is None:
            return None
        groups = self.conv.options.groups
        # A transposed weight is [in, out / groups, ...], so the groups share its scales.
        if self.conv.transposed and groups > 1 and scales.sample.numel() > 1:
            return scales.then(lambda t: t.flatten().repeat(groups))
        return scales

    def add_scaled_sums(self) -> str:
        """Adds the convolution and its operands' scales, and returns the name of the result.

        It sets `graph.result_layout`, which later nodes take too.
        """
        graph = self.graph
        conv = self.conv
        x_name, w_name = conv.names
        shape = tuple(self._result_sample().shape)
        # cuDNN would infer a wrong shape for a data gradient, and channels-last for every result.
        graph.result_layout = Port("out", "float32", shape, dense_strides(shape, self.order))
        value = self._add_sums()
        # `grid_of` gives an operand's scales, or None. Those of x go by image, which is axis 0 of
        # the result, and those of w by output channel, which is axis 1.
        if x_scale := grid_of(conv.x):
            x_factor = self._declare_vector(f"{x_name}.scale", x_scale, axis=0)
            value = graph.node("mul", value, x_factor)
        if w_scale := self._channel_scales():
            w_factor = self._declare_vector(f"{w_name}.scale", w_scale, axis=1)
            value = graph.node("mul", value, w_factor)
        return value

    def described(self) -> Description:
        """Returns the whole graph: the scaled sums, and the epilogue."""
        graph = self.graph
        conv = self.conv
        value = self.add_scaled_sums()
        port = graph.result_layout  # `add_scaled_sums` has set it.
        assert port is not None
        if conv.bias is not None and conv.bias.sample is not None:
            value = graph.node("add", value, self._declare_vector("bias", conv.bias, axis=1))
        written = self._written_output()
        value = epilogue.add_activation(graph, conv.options, value)
        # This declares the output and any amax, and adds the nodes that quantize, if it is
        # quantized.
        epilogue.add_outputs(graph, value, port, conv.options, written, conv.out_scale)
        return graph


def _dense_graphs(conv: _Convolution, upcast_place: Upcast, reason: str) -> Iterator[Description]:
    """Yields the graphs for high-precision operands, first in the output's own memory format.

    `upcast_place` says where the operands were upcast, if they were.
    """
    if conv.output.memory_format == torch.contiguous_format:
        graph = Description("dense", upcast_place, reason)
        yield _ConvGraph(graph, conv, channels_last=False).described()
    # Some fusions exist for channels-last alone.
    graph = Description("dense", upcast_place, reason)
    yield _ConvGraph(graph, conv, channels_last=True).described()


def _tensor_cores(conv: _Convolution, gpu: Gpu) -> Ability | None:
    """Returns this GPU's tensor cores that multiply both operands' codes as they are, or None.

    Both have to be FP8 or both int8, with no zero point, and with scales that are constant along
    every axis that is summed.
    """
    x = conv.x.sample
    w = conv.w.sample
    if has_zero_point(x) or has_zero_point(w):
        return None
    image_axes = range(1 - w.ndim, 0)  # The channels and the spatial axes, from the end.
    # It is Ability.FP8 or Ability.INT8, or None if the scales vary along these axes.
    cores = tensor_cores_for(x, image_axes)
    if cores is None or cores is not tensor_cores_for(w, _summed_axes(conv)):
        return None
    return cores if gpu.has(cores) else None


def _summed_axes(conv: _Convolution) -> tuple[int, ...]:
    """Returns the weight's axes that one sum runs along: the input channels, and the kernel."""
    in_channel_axis = 0 if conv.transposed else 1
    return in_channel_axis, *range(2, conv.w.sample.ndim)


def add_scaled_sums(
    graph: Description,
    options: ConvOptions,
    x: Staged,
    w: Staged,
    output: Output,
    names: Sequence[str],
    gpu: Gpu,
) -> str:
    """Adds a convolution to a user's graph, and returns the name of its scaled sums.

    `names` are those of x and w. If the operands have to be upcast, the graph's `upcast` and
    `reason` are set to say so.

    x and w are upcast unless they are floats of 16 bits or more, or the GPU's tensor cores take
    their codes. `output` has the result's shape.
    """
    conv = _Convolution(
        options, transposed=False, x=x, w=w, bias=None, out_scale=None, output=output, names=names
    )
    factors = [x.sample, w.sample]
    has_low_precision_factor = not all(map(is_high_precision, factors))
    needs_upcast = has_low_precision_factor and _tensor_cores(conv, gpu) is None
    if needs_upcast:
        dtype = compute_dtype(factors)
        conv = conv._replace(
            x=upcast(x, dtype), w=upcast(w, dtype), names=[f"{name}.upcast" for name in names]
        )
        graph.upcast = Upcast.IN_MEMORY
        graph.reason = why_emulated(factors)
    value = _ConvGraph(graph, conv, channels_last=True).add_scaled_sums()
    graph.result_layout = None  # The user's later nodes do not take this layout.
    return value


def _hint_on_weight_scales(conv: _Convolution) -> str:
    """Returns what to add to the reason if the weight has row scales along the wrong axes, or "".

    That is a common mistake, which keeps the convolution off the tensor cores.
    """
    w = conv.w.sample
    summed_axes = _summed_axes(conv)
    is_by_row = isinstance(w, QuantizedTensor) and w.scheme.block == (-1,)  # -1: a whole row.
    if is_by_row and tensor_cores_for(w, summed_axes) is None:
        return f" For one scale on each output channel, quantize with axis={summed_axes}."
    return ""


def _graphs(conv: _Convolution, gpu: Gpu) -> Iterator[Description]:
    """Yields the graph on the operands as they are if there is one, and then those that upcast.

    To upcast is to dequantize with torch first. High-precision operands need none of that, and an
    int32 output allows none.
    """
    factors = [conv.x.sample, conv.w.sample]
    dtype = compute_dtype(factors)
    if all(map(is_high_precision, factors)):
        yield from _dense_graphs(conv, Upcast.NONE, why_native(format_of(dtype).name))
        return
    if (cores := _tensor_cores(conv, gpu)) is not None:
        graph = Description(cores.name.lower(), Upcast.NONE, why_native(TYPE_NAMES[cores]))
        yield _ConvGraph(graph, conv, channels_last=True).described()
    if conv.output.dtype == torch.int32:  # Only the integer tensor cores give exact sums.
        return
    reason = why_emulated(factors) + _hint_on_weight_scales(conv)
    conv = conv._replace(x=upcast(conv.x, dtype), w=upcast(conv.w, dtype))
    yield from _dense_graphs(conv, Upcast.IN_MEMORY, reason)


def _describe(problem: Problem, gpu: Gpu, fused: bool) -> Iterator[Description]:
    """Returns the problem's graphs. Unless they are `fused`, they give the bare sums.

    The bare sums have the operands' scales applied, but no bias, activation, amax or quantizing.
    """
    assert isinstance(problem.operator, Conv)
    x, w, bias, out_scale = staged_operands(problem.samples)
    output = problem.outputs[0]
    factors = problem.factors
    conv = _Convolution(problem.options, problem.operator.transposed, x, w, bias, out_scale, output)
    if not fused:
        # The sums keep a high-precision operand's dtype, since cuDNN has few kernels that write
        # those of 16-bit operands as float32. Two quantized operands give float32.
        dtype = compute_dtype(factors) if any(map(is_high_precision, factors)) else torch.float32
        conv = conv._replace(
            options=conv.options._replace(activation=None, amax=False),
            bias=None,
            out_scale=None,
            output=output._replace(dtype=dtype, scheme=None),
        )
    return _graphs(conv, gpu)


def lower(problem: Problem, gpu: Gpu) -> Iterator[Description]:
    """Yields the graphs that compute the problem, best first."""
    return epilogue.fused_then_unfused(problem, gpu, functools.partial(_describe, problem, gpu))
