"""A cuDNN graph as plain records, read from the frontend's own list of nodes."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, UnsupportedGraphError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.dtypes.registry import info

NORMS = "RMSNORM", "LAYERNORM", "ADALAYERNORM", "INSTANCENORM", "BATCHNORM"


@dataclass(eq=False)
class GraphTensor:
    uid: int
    name: str
    format: Format
    dims: tuple[int, ...] | None  # None for a virtual tensor that may have any.
    strides: tuple[int, ...]
    is_virtual: bool = False
    by_value: bool = False
    constant: float | None = None  # A number that the graph itself holds.
    reordering: str | None = None
    ragged_offsets: "GraphTensor | None" = None
    ragged_multiplier: int = 1
    has_packed_bits: bool = False  # Whether eight booleans share a byte.
    tiles_span_heads: bool = False  # Attention tiles the scales of v as one matrix.

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.dims is not None
        return self.dims


@dataclass
class GraphNode:
    kind: str
    name: str
    compute: Format | None
    inputs: dict[str, GraphTensor]
    outputs: dict[str, GraphTensor]
    attributes: dict[str, Any]  # A member of an enum is given by its name.


@dataclass
class CudnnGraph:
    nodes: list[GraphNode]
    inputs: list[GraphTensor]
    outputs: list[GraphTensor]

    def maker_of(self, tensor: GraphTensor) -> GraphNode | None:
        return next((node for node in self.nodes if tensor in node.outputs.values()), None)


def _format(data_type: object, what: str) -> Format:
    if data_type is None or getattr(data_type, "name", None) == "NOT_SET":
        raise ArgumentError(f"{what} has no data type. Give it one with set_data_type.")
    return info(
        "float32" if getattr(data_type, "name", None) == "FAST_FLOAT_FOR_FP8" else data_type
    )


def _attribute(value: object) -> object:
    return value.name if hasattr(type(value), "__members__") else value  # type: ignore[attr-defined]


def read_graph(pygraph: Any) -> CudnnGraph:
    """Takes a `cudnn.pygraph` that has been validated."""
    has_norm = any(node.node_type.name.startswith(NORMS) for node in pygraph.nodes)
    found: dict[int, GraphTensor] = {}

    def read_tensor(theirs: Any) -> GraphTensor:
        if theirs.uid not in found:
            is_constant = theirs.pass_by_value is not None
            data_type = "float64" if is_constant else theirs.data_type
            offsets, reordering = theirs.ragged_offset, _attribute(theirs.reordering_type)
            found[theirs.uid] = GraphTensor(
                uid=theirs.uid,
                name=theirs.name,
                format=_format(data_type, theirs.name),
                dims=tuple(theirs.dim) or None,
                strides=tuple(theirs.stride),
                is_virtual=theirs.is_virtual,
                by_value=theirs.is_pass_by_value,
                constant=theirs.pass_by_value,
                reordering=None if reordering in (None, "NONE") else str(reordering),
                ragged_offsets=None if offsets is None else read_tensor(offsets),
                ragged_multiplier=theirs.ragged_offset_multiplier,
                has_packed_bits=has_norm and _attribute(data_type) == "BOOLEAN",
            )
        return found[theirs.uid]

    def read_node(theirs: Any) -> GraphNode:
        compute = theirs.compute_data_type
        return GraphNode(
            kind=theirs.node_type.name,
            name=theirs.name,
            compute=None
            if _attribute(compute) in (None, "NOT_SET")
            else _format(compute, theirs.name),
            inputs={port: read_tensor(each) for port, each in theirs.inputs.items()},
            outputs={port: read_tensor(each) for port, each in theirs.outputs.items()},
            attributes={key: _attribute(value) for key, value in theirs.params.items()},
        )

    nodes = [read_node(node) for node in pygraph.nodes]
    for node in nodes:
        if node.kind == "SDPA_MXFP8":
            node.inputs["descale_v"].tiles_span_heads = True
        if any(map(callable, node.attributes.values())):  # A callback may read any tensor.
            for theirs in pygraph.tensors.values():
                read_tensor(theirs)
    made = {tensor for node in nodes for tensor in node.outputs.values()}
    real = [each for each in found.values() if not each.is_virtual and each.constant is None]
    outputs = [each for each in real if each in made]
    return CudnnGraph(nodes, [each for each in real if each not in made], outputs)


@dataclass
class NodeCall:
    """What a node's function is given. It notes what is read, so that nothing is passed over."""

    node: GraphNode
    values: dict[str, Tensor]  # Of its inputs, in float64.
    read: set[str] = field(default_factory=set)

    def optional(self, port: str) -> Tensor | None:
        self.read.add(port)
        return self.values.get(port)

    def tensor(self, port: str) -> Tensor:
        value = self.optional(port)
        if value is None:
            raise ArgumentError(f"The node {self.node.name} lacks its {port}.")
        return value

    def attribute(self, *names: str, default: Any = None) -> Any:
        """Returns the first of these spellings that is set."""
        self.read.update(names)
        given = [self.node.attributes.get(name) for name in names]
        return next((value for value in given if value is not None), default)

    def output_shape(self, port: str) -> Sequence[int]:
        shape = self.node.outputs[port].dims
        if shape is None:
            raise ArgumentError(f"The result of {self.node.name} needs its dims. Call set_dim.")
        return shape

    def refuse(self, what: str) -> NoReturn:
        raise UnsupportedGraphError(
            f"The reference does not compute {what} (in {self.node.name}), "
            "so this graph runs only on a GPU."
        )

    def check_all_read(self, made: Collection[str]) -> None:
        attributes = self.node.attributes.items()
        are_set = [name for name, value in attributes if value is not None and value is not False]
        wanted = [port for port, output in self.node.outputs.items() if not output.is_virtual]
        unread = [name for name in (*self.node.inputs, *are_set) if name not in self.read]
        for name in *unread, *[port for port in wanted if port not in made]:
            self.refuse("dropout, which is random" if "dropout" in name else name)

    @functools.cached_property
    def device(self) -> torch.device:
        return next(iter(self.values.values())).device
