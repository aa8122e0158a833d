"""plan.check: how a GPU would run each layer.

An entry is a layer's LayerPlan. The layer's graph is built on meta tensors, so nothing is computed.
Its cost is the kernels that one call launches, and the staged bytes: those that the call writes
besides its outputs.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.functional import conv_graph, graph, grouped_linear, linear
from dtype_bridge.graphs.graph import Graph
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.graphs.routes.cost import Cost, cost_of
from dtype_bridge.graphs.support import Support
from dtype_bridge.models.layers.activations import input_format, rotated
from dtype_bridge.models.plans.entries import ConvolutionCall, LayerPlan
from dtype_bridge.plumbing.progress import progress
from dtype_bridge.plumbing.tables import aligned_text, alike
from dtype_bridge.tensors.inputs import quantized_input, static_count
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.schemes import Scheme

_LOOKUP = Support("native", None, "It looks rows up, and multiplies nothing.", "torch")
_NO_SIZE = Support("unknown", None, "Calibrate the plan, which finds the size of its input.")
_DEQUANTIZED = Support("emulated", None, "Its weight is dequantized at each call.", "torch")


class SupportTable(dict[str, Support]):
    """The result of `check` for each layer. It prints as a table, with the model's total."""

    @property
    def launches(self) -> int:
        """The number of kernels launched if each layer is called once."""
        return sum(support.launches for support in self.values())

    @property
    def staged_bytes(self) -> int:
        return sum(support.staged_bytes for support in self.values())

    def __repr__(self) -> str:
        rows = [["layer", "status", "route", "launches", "staged bytes", "reason"]]
        text_by_name = {name: repr(support) for name, support in self.items()}
        # Layers with equal results, whose names differ only in numbers, share a row.
        for title, names in alike(text_by_name):
            support = self[names[0]]
            costs = [str(support.launches), f"{support.staged_bytes:,}"]
            rows.append([title, support.status, support.route or "", *costs, support.reason])
        rows.append(["total", "", "", str(self.launches), f"{self.staged_bytes:,}", ""])
        return aligned_text(rows)


def _meta(entry: LayerPlan, shape: Sequence[int]) -> Tensor:
    """Returns a meta tensor in the dtype that the layer computes in."""
    return torch.empty(shape, dtype=entry.compute or entry.dtype, device="meta")


def _static_input_scales(entry: LayerPlan) -> list[Tensor]:
    """Returns meta tensors for the input's calibrated scale and zero point, if it has them."""
    if entry.activations is None or not entry.is_static:
        return []
    scale = torch.empty((), dtype=torch.float32, device="meta")
    zero_point = torch.empty((), dtype=torch.uint8, device="meta")
    count = static_count(entry.activations)  # 2 if the scheme has a zero point.
    return [scale, zero_point][:count]


def _prepared_input(entry: LayerPlan, shape: Sequence[int]) -> tuple[Operand, Cost]:
    """Returns the input as the layer hands it to its operator, and what making it costs.

    `shape` is the input's. It is cast to the compute dtype, and is rotated and quantized if the
    entry says so.
    """
    x = torch.empty(shape, dtype=entry.dtype, device="meta")
    static_scales = _static_input_scales(entry)
    # `cost_of` counts the bytes of every tensor that a function makes and does not return. The
    # prepared input has to be counted, so `prepare` passes it out through this list.
    prepared: list[Operand] = []

    def prepare() -> None:
        values = rotated(x.to(entry.compute or entry.dtype), entry.rotate)
        if entry.activations is None:
            prepared.append(values)
        else:
            prepared.append(quantized_input(values, input_format(entry), static_scales))

    cost = cost_of(prepare)
    return prepared[0], cost


def _graph_of_product(entry: LayerPlan, x: Operand) -> Graph:
    """Returns the graph that a Linear, a Conv1D or a stack of experts runs.

    `x` is the prepared input, [rows, inputs]. The weight and any bias are made on the meta device.
    """
    w: Operand = _meta(entry, entry.shape)
    if isinstance(entry.scheme, Scheme):
        axis = entry.axis(entry.scheme)
        w = quantize(w, entry.scheme, axis, swizzle=entry.is_swizzled, batch_dims=entry.batch_dims)
    has_inputs_last = entry.in_axis in (-1, w.ndim - 1)
    if not has_inputs_last:  # Such as Conv1D's weight. The operators take [outputs, inputs].
        w = w.mT
    bias = _meta(entry, w.shape[:-1]) if entry.bias_values else None
    if entry.batch_dims:  # A stack of experts. `offsets` says where each expert's rows of x end.
        offsets = torch.empty(w.shape[0], dtype=torch.int32, device="meta")
        return graph(grouped_linear, x, w, offsets, bias)
    return graph(linear, x, w, bias)


def _graph_of_convolution(entry: LayerPlan, x: Operand, call: ConvolutionCall) -> Graph:
    """Returns the graph that a convolution runs, for the geometry that calibration saw."""
    w: Operand = _meta(entry, entry.shape)
    # `held_groups` is above 1 only for a grouped transposed convolution with row scales. Its weight
    # is dequantized before the convolution, so it stays unquantized here.
    if isinstance(entry.scheme, Scheme) and entry.held_groups == 1:
        w = quantize(w, entry.scheme, entry.axis(entry.scheme))
    is_transposed = call.output_padding is not None
    # The weight is [outputs, inputs / groups, ...], or transposed [inputs, outputs / groups, ...].
    out_channels = entry.shape[1] * call.groups if is_transposed else entry.shape[0]
    return conv_graph(
        x,
        w,
        _meta(entry, [out_channels]) if entry.bias_values else None,
        stride=call.stride,
        padding=call.padding,
        dilation=call.dilation,
        groups=call.groups,
        transposed=is_transposed,
        output_padding=call.output_padding or 0,
    )


def _is_lookup(entry: LayerPlan) -> bool:
    """Returns whether the layer is an embedding, which looks rows up and multiplies nothing.

    A plan records only the class's name. A class such as a patch embedding may still multiply, and
    a bias, quantized inputs or a weight that is no matrix shows that.
    """
    multiplies = entry.bias_values > 0 or entry.activations is not None or len(entry.shape) != 2
    return "Embedding" in entry.type and not multiplies


def _with_cost(support: Support, cost: Cost) -> Support:
    """Returns the result of `check`, with more launches and staged bytes."""
    if not support.launches:  # No kernel was found, so there is no cost to add to.
        return support
    return Support(
        status=support.status,
        engine=support.engine,
        reason=support.reason,
        route=support.route,
        launches=support.launches + cost.launches,
        staged_bytes=support.staged_bytes + cost.staged_bytes,
    )


def _support_of(entry: LayerPlan, gpu: object, rows: int) -> Support:
    """Returns how the GPU runs a layer, with the cost of preparing its input added.

    A matrix is checked with `rows` rows of input, and a convolution with the largest input that
    calibration saw. Without one, the result is "unknown". An embedding is always "native".
    """
    if _is_lookup(entry):
        return _LOOKUP
    if entry.convolution is not None:
        x, input_cost = _prepared_input(entry, entry.convolution.input_shape)
        support = _graph_of_convolution(entry, x, entry.convolution).check(gpu)
    elif len(entry.shape) == 2 + entry.batch_dims:  # A matrix, or a stack of them.
        x, input_cost = _prepared_input(entry, (rows, entry.shape[entry.in_axis]))
        support = _graph_of_product(entry, x).check(gpu)
    else:  # A convolution that calibration has not seen.
        return _NO_SIZE
    # A grouped transposed convolution with row scales was checked with a dequantized weight.
    if entry.held_groups > 1 and support.status == "native":
        return _DEQUANTIZED
    return _with_cost(support, input_cost)


def _only_graph_fields(entry: LayerPlan) -> LayerPlan:
    """Returns the entry without the fields that do not affect its graph.

    Layers that run the same graph are then equal, and are checked once.
    """
    return replace(
        entry,
        module="",
        group=None,
        sqnr=None,
        input_range=() if entry.is_static else None,  # Any value but None keeps it static.
        norm=None,
        relu=None,
    )


def of_layers(layers: Mapping[str, LayerPlan], gpu: object, rows: int) -> SupportTable:
    """Returns how the GPU runs each converted layer.

    `gpu` is the GPU to check for, and `rows` is how many rows of input each matrix gets.
    """
    if type(rows) is not int or rows < 1:
        raise ArgumentError(f"rows is a whole number from 1 up, not {rows!r}.")
    support_of = functools.cache(functools.partial(_support_of, gpu=gpu, rows=rows))
    converted = {name: entry for name, entry in layers.items() if entry.scheme is not None}
    table = SupportTable()
    with progress("Checking", len(converted)) as advance:
        for name, entry in converted.items():
            table[name] = support_of(_only_graph_fields(entry))
            advance()
    return table
