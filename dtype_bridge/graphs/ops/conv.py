"""The ways to run a convolution in cuDNN, best first. A transposed one is cuDNN's data gradient."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.graphs.problem import (
    Operands,
    Options,
    Output,
    compute_dtype,
    element_of,
    is_wide,
)
from dtype_bridge.graphs.routes.cudnn.description import Description, Port, dense_strides
from dtype_bridge.graphs.routes.cudnn.operands import (
    FIRST_CARD,
    codes_of,
    family_of,
    has_zero_point,
    is_per_row,
    scale_of,
    why_emulated,
    widen,
)
from dtype_bridge.graphs.routes.cudnn.staging import Staged, staged_operands
from dtype_bridge.tensors.storage import format_of, inverse


def _describe(
    options: Options, operands: list[Staged], output: Output, graph: Description, last: bool
) -> Description:
    """`last` puts the channels last in every buffer. A 1-D problem gets a height of 1."""
    x, w, bias, out_scale = operands
    rank, transposed = w.sample.ndim, options.kind == "conv_transpose"
    order = [0, *range(2, max(rank, 4)), 1] if last else list(range(max(rank, 4)))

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
    if transposed:
        # cuDNN wants the input that a convolution of the output would give. It may be longer.
        more = [
            (start - end) // step for start, end, step in zip(starts, ends, strides, strict=True)
        ]
        if any(more):
            image = image.then(lambda t: functional.pad(t, [n for m in more[::-1] for n in (0, m)]))
        ends = starts
    element = element_of(x.sample)
    graph.operand_dtype = element.name
    value = graph.node(
        "conv_dgrad" if transposed else "conv_fprop",
        declare("x", image, element.name),
        declare("w", codes_of(w).then(lifted), element_of(w.sample).name),
        compute="int32" if element.kind == "int" else "",
        pre_padding=starts,
        post_padding=ends,
        stride=strides,
        dilation=spatial(options.dilation, 1),
    )
    if scale := scale_of(x):
        per_sample = scale.then(lambda t: t.reshape(-1, *[1] * (len(order) - 1)))
        value = graph.node("mul", value, declare("x.scale", per_sample))
    if scale := scale_of(w):
        if transposed and options.groups > 1 and scale.sample.numel() > 1:
            scale = scale.then(lambda t: t.flatten().repeat(options.groups))
        value = graph.node("mul", value, declare("w.scale", channels(scale)))
    if bias.sample is not None:
        value = graph.node("add", value, declare("bias", channels(bias)))

    wanted = lifted(output.empty(torch.device("meta")))
    shape = tuple(wanted.shape)
    if not wanted.permute(order).is_contiguous():
        graph.output = Output(tuple(wanted.permute(order).shape), output.dtype)

        def finish(results: list[Tensor], _: Operands) -> list[Tensor]:
            y = results[0].permute(inverse(order)).reshape(output.shape)
            return [y.contiguous(memory_format=output.memory_format), *results[1:]]

        graph.finish = finish
    # Left unset, cuDNN would infer a wrong shape for a data gradient, and channels-last for all.
    port = Port("out", format_of(output.dtype).name, shape, dense_strides(shape, order))
    graph.product_port = port
    graph.conclude(options, value, port, out_scale)
    return graph


def lower(options: Options, samples: Operands, output: Output, card: int) -> Iterator[Description]:
    x, w, *rest = operands = staged_operands(samples)
    rank, dtype = samples.b.ndim, compute_dtype(samples)
    status, reason = "native", f"The card multiplies in {format_of(dtype).name}."
    if not (is_wide(samples.a) and is_wide(samples.b)):
        summed = [0 if options.kind == "conv_transpose" else 1, *range(2, rank)]
        family = family_of(samples.a, range(1 - rank, 0))
        if family != family_of(samples.b, summed) or any(map(has_zero_point, samples[:2])):
            family = None
        if family and card >= FIRST_CARD[family]:
            graph = Description("native", f"The card multiplies in {family}.", output)
            yield _describe(options, operands, output, graph, last=True)
        if output.dtype == torch.int32:
            return
        status, reason = "emulated", why_emulated(samples.a, samples.b, family, dtype)
        if is_per_row(samples.b) and not family_of(samples.b, summed):
            reason += f" For one scale on each output channel, quantize with axis={tuple(summed)}."
        operands = [widen(x, dtype), widen(w, dtype), *rest]
    # Some fusions exist for channels-last alone.
    for last in (False, True) if output.memory_format == torch.contiguous_format else (True,):
        yield _describe(options, operands, output, Description(status, reason, output), last)
