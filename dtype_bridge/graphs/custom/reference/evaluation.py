"""Runs a graph's nodes in order, and rounds each result to the type that it is declared with.

A port is cuDNN's name for one of a node's inputs or outputs, such as "A". The experts' product is
a grouped matmul, in which each row is multiplied by the weight of its own expert.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, DTypeBridgeError
from dtype_bridge.graphs.custom.reference import (
    attention,
    block_scales,
    memory,
    norms,
    pointwise,
    products,
    shapes,
)
from dtype_bridge.graphs.custom.reference.graph import (
    NORMS,
    CudnnGraph,
    GraphNode,
    GraphTensor,
    NodeCall,
)

_NODES: dict[str, Callable[[NodeCall], dict[str, Tensor]]] = {
    "POINTWISE": pointwise.pointwise,
    "REDUCTION": pointwise.reduction,
    "MATMUL": products.matmul,
    "MOE_GROUPED_MATMUL": products.experts,
    "MOE_GROUPED_MATMUL_BWD": products.experts_weight_gradient,
    "CONV_FPROP": products.convolution,
    "CONV_DGRAD": products.data_gradient,
    "CONV_WGRAD": products.weight_gradient,
    "BLOCK_SCALE_DEQUANTIZE": block_scales.dequantize,
    "BLOCK_SCALE_QUANTIZE": block_scales.quantize,
    **dict.fromkeys(NORMS, norms.forward),
    **{f"{norm}_BWD": norms.backward for norm in NORMS},
    "BATCHNORM_INFERENCE": norms.inference,
    "GENSTATS": norms.statistics,
    **dict.fromkeys(["SDPA", "SDPA_FP8", "SDPA_MXFP8"], attention.forward),
    **dict.fromkeys(["SDPA_BWD", "SDPA_FP8_BWD"], attention.backward),
    "RESHAPE": shapes.reshape,
    "SLICE": shapes.sliced,
    "TRANSPOSE": shapes.transpose,
    "CONCATENATE": shapes.concatenate,
}


def _results(node: GraphNode, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns what the node computes, by its ports, before any rounding.

    Raises if its tensors do not fit each other, or if the reference does not cover all of it.
    """
    call = NodeCall(node, inputs)
    if node.kind not in _NODES:
        call.refuse(f"the node {node.kind}")
    try:
        results = _NODES[node.kind](call)
    # These pass unchanged. torch's other errors come from shapes that do not match.
    except (DTypeBridgeError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, IndexError) as error:
        raise ArgumentError(f"The tensors of {node.name} do not fit each other: {error}") from error
    # This raises if the node has an input, an attribute or an output that was passed over.
    call.check_all_read(results)
    return results


def _check_dims(node: GraphNode, output: GraphTensor, result: Tensor) -> None:
    """Refuses a result that lacks the declared dims. Swizzled scales may be declared larger."""
    if output.dims is None or output.dims == result.shape:
        return
    pairs = zip(output.dims, result.shape, strict=False)
    has_room = len(output.dims) == result.dim() and all(room >= size for room, size in pairs)
    is_padded = output.reordering is not None and has_room
    if not is_padded:
        raise ArgumentError(
            f"{node.name} gives {list(result.shape)}, "
            f"but {output.name} has dims {list(output.dims)}."
        )


def _gathered_by_expert(x: Tensor, expert_of_row: Tensor) -> Tensor:
    """Gives each row its own expert's part of a per-expert operand, such as a bias.

    [experts, 1, columns] becomes [1, rows, columns]. Any other operand is returned unchanged.
    """
    has_one_for_each_expert = x.dim() == 3 and len(x) > 1
    if not has_one_for_each_expert:
        return x
    rows = x[expert_of_row, 0]  # [rows, columns]
    return rows[None]


class Evaluation:
    """The values of a graph's tensors, from buffers by their uids. They stay on `device`."""

    def __init__(
        self, graph: CudnnGraph, buffers: Mapping[int, Tensor], device: torch.device
    ) -> None:
        self.graph = graph
        self._buffers = buffers
        self._device = device
        self._values: dict[GraphTensor, Tensor] = {}
        # For the result of the experts' product, and those of the pointwise nodes that follow it.
        self._expert_of_row: dict[GraphTensor, Tensor] = {}
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            for node in graph.nodes:
                self._run(node)

    def offsets_of(self, tensor: GraphTensor) -> Tensor | None:
        """Returns the values of a tensor's ragged offsets, if it has any."""
        return None if tensor.ragged_offsets is None else self.value_of(tensor.ragged_offsets)

    def value_of(self, tensor: GraphTensor) -> Tensor:
        """Returns a tensor's values in float64. An input is read when it is first asked for."""
        if tensor not in self._values:
            self._values[tensor] = self._read(tensor).to(self._device)
        return self._values[tensor]

    def _read(self, tensor: GraphTensor) -> Tensor:
        """Returns the values of a constant or of an input's buffer, and raises for any other."""
        if tensor.constant is not None:
            return torch.tensor(tensor.constant, dtype=torch.float64, device=self._device)
        if tensor.uid not in self._buffers:
            raise ArgumentError(f"{tensor.name} is virtual, and no node computes it.")
        return memory.read(self._buffers[tensor.uid], tensor, self.offsets_of(tensor))

    def _experts_of_input_rows(self, node: GraphNode) -> Tensor | None:
        """Returns the expert of each row, for a pointwise node that follows a grouped matmul.

        Other pointwise nodes may lie between the two. For any other node it returns None.
        """
        if node.kind == "POINTWISE":
            for tensor in node.inputs.values():
                if tensor in self._expert_of_row:
                    return self._expert_of_row[tensor]
        return None

    def _run(self, node: GraphNode) -> None:
        """Computes a node, and keeps each of its results, rounded to its declared type.

        From the experts' product through the pointwise nodes after it, it notes each row's expert,
        so that a row gets its own expert's bias or scale. Those results' dims are not checked.
        """
        inputs = {port: self.value_of(tensor) for port, tensor in node.inputs.items()}
        expert_of_row = self._experts_of_input_rows(node)
        if expert_of_row is not None:
            inputs = {port: _gathered_by_expert(x, expert_of_row) for port, x in inputs.items()}
        results = _results(node, inputs)
        # A grouped matmul returns each row's expert. A pointwise node keeps that of its input.
        expert_of_row = results.get(products.EXPERT_OF_ROW, expert_of_row)
        for port, output in node.outputs.items():
            if port not in results:  # It is virtual, as `_results` raises for any other.
                continue
            if expert_of_row is None:
                _check_dims(node, output, results[port])
            else:
                self._expert_of_row[output] = expert_of_row
            self._values[output] = memory.rounded(results[port], output.format)

    def write(self, buffers: Mapping[int, Tensor]) -> None:
        """Writes the outputs. As in cuDNN, an amax never lowers the value already in its buffer."""
        for output in self.graph.outputs:
            values = self.value_of(output)
            maker = self.graph.maker_of(output)
            if maker is not None and maker.attributes.get("mode") == "AMAX":
                values = values.maximum(memory.read(buffers[output.uid], output, None))
            memory.write(buffers[output.uid], output, self.offsets_of(output), values)
