"""conv and conv_transpose as cuDNN graphs. The second is cuDNN's data gradient."""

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
        self.graph, self.conv, self.rank = graph, conv, conv.w.sample.ndim
        spatial_axes = list(range(2, max(self.rank, 4)))
        self.order = [0, *spatial_axes, 1] if channels_last else [0, 1, *spatial_axes]
        if channels_last:
            graph.name += ", channels last"

    def _lifted(self, tensor: Tensor) -> Tensor:
        """Returns it with a batch axis, and with two spatial axes at least."""
        tensor = tensor if tensor.dim() == self.rank else tensor[None]
        return tensor if self.rank > 3 else tensor[:, :, None]

    def _spatial(self, values: Sequence[int], of_height: int) -> list[int]:
        return [of_height, *values] if self.rank == 3 else list(values)

    def _input(self, name: str, source: Staged, dtype: str = "") -> str:
        shape, order = tuple(source.sample.shape), self.order
        source = source.then(lambda t: t.permute(order).contiguous()).aligned()
        dtype = dtype or format_of(source.sample.dtype).name
        return self.graph.input(Port(name, dtype, shape, dense_strides(shape, order)), source)

    def _vector(self, name: str, source: Staged, axis: int) -> str:
        shape = [-1 if other == axis else 1 for other in range(len(self.order))]
        return self._input(name, source.then(lambda t: t.reshape(shape)))

    def _add_sums(self) -> str:
        options, transposed, x, w, *_ = self.conv
        image = codes_of(x).then(self._lifted)
        strides = self._spatial(options.stride, 1)
        starts, ends = self._spatial(options.padding, 0), self._spatial(options.end_padding, 0)
        if transposed:
            # cuDNN wants the input that a convolution of the output would give. It may be longer.
            output_padding = self._spatial(options.output_padding, 0)
            added = [extra // step for extra, step in zip(output_padding, strides, strict=True)]
            if any(added):
                image = image.then(lambda t: functional.pad(t, at_the_ends(added)))
            ends = starts
        element = element_of(x.sample)
        self.graph.multiplies = element.name
        return self.graph.node(
            "conv_dgrad" if transposed else "conv_fprop",
            self._input(self.conv.names[0], image, element.name),
            self._input(
                self.conv.names[1], codes_of(w).then(self._lifted), element_of(w.sample).name
            ),
            compute="int32" if element.kind == "int" else "",
            pre_padding=starts,
            post_padding=ends,
            stride=strides,
            dilation=self._spatial(options.dilation, 1),
        )

    def _as_written(self, result: Tensor) -> Output:
        """Returns what cuDNN is to write, and reorders that afterwards if it is not the output."""
        output, order = self.conv.output, self.order
        in_memory_order = result.permute(order)
        if in_memory_order.is_contiguous():
            return output

        def reorder(buffers: list[Any], operands: Sequence[Any]) -> list[Operand]:
            y, *amax = buffers
            y = y.permute(inverse(order)).reshape(output.shape)
            return [in_format(y, output.memory_format), *amax]

        self.graph.final_steps.append(reorder)
        shape = tuple(in_memory_order.shape)
        return output._replace(shape=shape, memory_format=torch.contiguous_format)

    def add_scaled_sums(self) -> str:
        graph, (options, transposed, x, w, _, _, output, (x_name, w_name)) = self.graph, self.conv
        shape = tuple(self._lifted(output.empty(torch.device("meta"))).shape)
        # cuDNN would infer a wrong shape for a data gradient, and channels-last for every result.
        graph.result_layout = Port("out", "float32", shape, dense_strides(shape, self.order))
        value = self._add_sums()
        if scale := grid_of(x):
            value = graph.node("mul", value, self._vector(f"{x_name}.scale", scale, axis=0))
        if scale := grid_of(w):
            if transposed and options.groups > 1 and scale.sample.numel() > 1:
                scale = scale.then(lambda t: t.flatten().repeat(options.groups))
            value = graph.node("mul", value, self._vector(f"{w_name}.scale", scale, axis=1))
        return value

    def described(self) -> Description:
        graph, (options, _, _, _, bias, out_scale, output, _) = self.graph, self.conv
        value = self.add_scaled_sums()
        result, port = self._lifted(output.empty(torch.device("meta"))), graph.result_layout
        assert port is not None
        if bias is not None and bias.sample is not None:
            value = graph.node("add", value, self._vector("bias", bias, axis=1))
        written = self._as_written(result)
        value = epilogue.add_activation(graph, options, value)
        epilogue.add_outputs(graph, value, port, options, written, out_scale)
        return graph


def _dense_graphs(conv: _Convolution, where: Upcast, reason: str) -> Iterator[Description]:
    if conv.output.memory_format == torch.contiguous_format:
        yield _ConvGraph(Description("dense", where, reason), conv, channels_last=False).described()
    # Some fusions exist for channels-last alone.
    yield _ConvGraph(Description("dense", where, reason), conv, channels_last=True).described()


def _tensor_cores(conv: _Convolution, gpu: Gpu) -> Ability | None:
    """Returns those of this GPU that multiply both operands' codes as they are, if any do."""
    x, w = conv.x.sample, conv.w.sample
    cores = tensor_cores_for(x, range(1 - w.ndim, 0))
    are_paired = cores is tensor_cores_for(w, _summed_axes(conv)) and not any(
        map(has_zero_point, (x, w))
    )
    return cores if cores is not None and are_paired and gpu.has(cores) else None


def _summed_axes(conv: _Convolution) -> tuple[int, ...]:
    return 0 if conv.transposed else 1, *range(2, conv.w.sample.ndim)


def add_scaled_sums(
    graph: Description,
    options: ConvOptions,
    x: Staged,
    w: Staged,
    output: Output,
    names: Sequence[str],
    gpu: Gpu,
) -> str:
    """Adds a convolution to a user's graph, with its operands upcast if they have to be."""
    conv, factors = (
        _Convolution(options, False, x, w, None, None, output, names),
        [x.sample, w.sample],
    )
    if not all(map(is_high_precision, factors)) and _tensor_cores(conv, gpu) is None:
        dtype = compute_dtype(factors)
        conv = conv._replace(
            x=upcast(x, dtype), w=upcast(w, dtype), names=[f"{name}.upcast" for name in names]
        )
        graph.upcast, graph.reason = Upcast.IN_MEMORY, why_emulated(factors)
    value = _ConvGraph(graph, conv, channels_last=True).add_scaled_sums()
    graph.result_layout = None
    return value


def _graphs(conv: _Convolution, gpu: Gpu) -> Iterator[Description]:
    _, w = factors = [conv.x.sample, conv.w.sample]
    dtype = compute_dtype(factors)
    if all(map(is_high_precision, factors)):
        yield from _dense_graphs(conv, Upcast.NONE, why_native(format_of(dtype).name))
        return
    if (cores := _tensor_cores(conv, gpu)) is not None:
        graph = Description(cores.name.lower(), Upcast.NONE, why_native(TYPE_NAMES[cores]))
        yield _ConvGraph(graph, conv, channels_last=True).described()
    if conv.output.dtype == torch.int32:
        return
    reason = why_emulated(factors)
    summed_axes = _summed_axes(conv)
    is_by_row = isinstance(w, QuantizedTensor) and w.scheme.block == (-1,)
    if is_by_row and tensor_cores_for(w, summed_axes) is None:
        reason += f" For one scale on each output channel, quantize with axis={summed_axes}."
    conv = conv._replace(x=upcast(conv.x, dtype), w=upcast(conv.w, dtype))
    yield from _dense_graphs(conv, Upcast.IN_MEMORY, reason)


def _describe(problem: Problem, gpu: Gpu, fused: bool) -> Iterator[Description]:
    assert isinstance(problem.operator, Conv)
    x, w, bias, out_scale = staged_operands(problem.samples)
    output, factors = problem.outputs[0], problem.factors
    conv = _Convolution(problem.options, problem.operator.transposed, x, w, bias, out_scale, output)
    if not fused:
        # cuDNN has few kernels that write 16-bit operands' sums as float32.
        dtype = compute_dtype(factors) if any(map(is_high_precision, factors)) else torch.float32
        conv = conv._replace(
            options=conv.options._replace(activation=None, amax=False),
            bias=None,
            out_scale=None,
            output=output._replace(dtype=dtype, scheme=None),
        )
    return _graphs(conv, gpu)


def lower(problem: Problem, gpu: Gpu) -> Iterator[Description]:
    return epilogue.fused_then_unfused(problem, gpu, functools.partial(_describe, problem, gpu))
