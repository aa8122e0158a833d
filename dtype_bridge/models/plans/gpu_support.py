"""plan.check: how a GPU would run each layer."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.functional import conv_graph, graph, grouped_linear, linear
from dtype_bridge.graphs.graph import Graph
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.graphs.support import Support
from dtype_bridge.models.layers.activations import input_axis
from dtype_bridge.models.plans.entries import ConvolutionCall, LayerPlan
from dtype_bridge.plumbing.progress import progress
from dtype_bridge.plumbing.tables import alike, lined_up
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.schemes import Scheme

_LOOKUP = Support("native", None, "It looks rows up, and multiplies nothing.", "torch")
_NO_SIZE = Support("unknown", None, "Calibrate the plan, which finds the size of its input.")
_DEQUANTIZED = Support("emulated", None, "Its weight is dequantized at each call.", "torch")


class SupportTable(dict[str, Support]):
    """The result of `check` for each layer. It prints as a table."""

    def __repr__(self) -> str:
        rows = [["layer", "status", "route", "launches", "staged bytes", "reason"]]
        for title, names in alike({name: repr(support) for name, support in self.items()}):
            support = self[names[0]]
            costs = [str(support.launches), f"{support.staged_bytes:,}"]
            rows.append([title, support.status, support.route or "", *costs, support.reason])
        return lined_up(rows)


def graph_of(entry: LayerPlan, rows: int) -> Graph:
    """Returns the graph that a Linear, a Conv1D or a stack of experts runs."""
    empty = functools.partial(torch.empty, dtype=entry.compute or entry.dtype, device="meta")
    w: Operand = empty(entry.shape)
    x: Operand = empty(rows, entry.shape[entry.in_axis])
    if isinstance(entry.scheme, Scheme):
        w = quantize(w, entry.scheme, entry.axis(entry.scheme), batch_dims=entry.batch_dims)
    if entry.in_axis not in (-1, w.ndim - 1):
        w = w.mT
    if entry.activations is not None:
        x = quantize(x, entry.activations)
    bias = empty(w.shape[:-1]) if entry.bias_values else None
    if entry.batch_dims:
        offsets = empty(w.shape[0], dtype=torch.int32)
        return graph(grouped_linear, x, w, offsets, bias)
    return graph(linear, x, w, bias)


def _graph_of_convolution(entry: LayerPlan, call: ConvolutionCall) -> Graph:
    empty = functools.partial(torch.empty, dtype=entry.compute or entry.dtype, device="meta")
    w: Operand = empty(entry.shape)
    x: Operand = empty(call.input_shape)
    if isinstance(entry.scheme, Scheme) and entry.held_groups == 1:
        w = quantize(w, entry.scheme, entry.axis(entry.scheme))
    if entry.activations is not None:
        x = quantize(x, entry.activations, input_axis(entry.activations, len(call.stride)))
    is_transposed = call.output_padding is not None
    out_channels = entry.shape[1] * call.groups if is_transposed else entry.shape[0]
    return conv_graph(
        x,
        w,
        empty(out_channels) if entry.bias_values else None,
        stride=call.stride,
        padding=call.padding,
        dilation=call.dilation,
        groups=call.groups,
        transposed=is_transposed,
        output_padding=call.output_padding or 0,
    )


def of_layers(layers: Mapping[str, LayerPlan], gpu: object, rows: int) -> SupportTable:
    if type(rows) is not int or rows < 1:
        raise ArgumentError(f"rows is a whole number from 1 up, not {rows!r}.")

    @functools.cache
    def support_of(entry: LayerPlan) -> Support:
        if "Embedding" in entry.type:
            return _LOOKUP
        if entry.convolution is not None:
            support = _graph_of_convolution(entry, entry.convolution).check(gpu)
            return _DEQUANTIZED if entry.held_groups > 1 and support.status == "native" else support
        is_matmul = len(entry.shape) == 2 + entry.batch_dims
        return graph_of(entry, rows).check(gpu) if is_matmul else _NO_SIZE

    converted = {name: entry for name, entry in layers.items() if entry.scheme is not None}
    table = SupportTable()
    with progress("Checking", len(converted)) as advance:
        for name, entry in converted.items():
            # Without these fields, layers that run the same graph are equal, and are checked once.
            anonymous = replace(
                entry, module="", group=None, sqnr=None, input_range=None, norm=None, relu=None
            )
            table[name] = support_of(anonymous)
            advance()
    return table
