"""A cuDNN graph as plain records, read from the frontend's own list of nodes.

The frontend is cuDNN's Python package. A port is its name for one of a node's inputs or outputs,
such as "q". A virtual tensor only passes between nodes, and has no buffer.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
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
    """A tensor as the graph declares it. Two are equal only if they are the same."""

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
    """An operation, with its tensors by the names of their ports."""

    kind: str
    name: str
    compute: Format | None
    inputs: dict[str, GraphTensor]
    outputs: dict[str, GraphTensor]
    attributes: dict[str, Any]  # A member of an enum is given by its name.

    def port_of(self, output: GraphTensor) -> str:
        """Returns the name of the port at which this node gives a tensor."""
        return next(port for port, tensor in self.outputs.items() if tensor is output)


@dataclass
class CudnnGraph:
    """The nodes in order, and the tensors for which a call gives buffers."""

    nodes: list[GraphNode]
    inputs: list[GraphTensor]
    outputs: list[GraphTensor]

    def maker_of(self, tensor: GraphTensor) -> GraphNode | None:
        """Returns the node that computes a tensor, or None for an input."""
        return next((node for node in self.nodes if tensor in node.outputs.values()), None)


def _enum_name(value: object) -> object:
    """Returns an enum member's name (Python's or pybind11's), and any other value unchanged."""
    return value.name if hasattr(type(value), "__members__") else value  # type: ignore[attr-defined]


def _is_set(data_type: object) -> bool:
    """Returns whether a data type of cuDNN's is set: neither None nor NOT_SET."""
    return _enum_name(data_type) not in (None, "NOT_SET")


def _format(data_type: object, owner: str) -> Format:
    """Returns the format for a data type of cuDNN's. Raises, naming `owner`, if it is not set."""
    if not _is_set(data_type):
        raise ArgumentError(f"{owner} has no data type. Give it one with set_data_type.")
    if _enum_name(data_type) == "FAST_FLOAT_FOR_FP8":
        return info("float32")
    return info(data_type)


class _GraphReader:
    """Makes records of the frontend's nodes and tensors, with one for each tensor."""

    def __init__(self, packs_booleans: bool) -> None:
        self._packs_booleans = packs_booleans
        self.tensors: dict[int, GraphTensor] = {}  # By uid.

    def tensor(self, frontend_tensor: Any) -> GraphTensor:
        """Returns the record of one of the frontend's tensors, and makes it at the first call."""
        if frontend_tensor.uid not in self.tensors:
            self.tensors[frontend_tensor.uid] = self._new_tensor(frontend_tensor)
        return self.tensors[frontend_tensor.uid]

    def _new_tensor(self, frontend_tensor: Any) -> GraphTensor:
        """Returns a new record of one of the frontend's tensors."""
        # `pass_by_value` is a number that the graph holds. `is_pass_by_value` is only a flag.
        is_constant = frontend_tensor.pass_by_value is not None
        data_type = "float64" if is_constant else frontend_tensor.data_type
        offsets = frontend_tensor.ragged_offset
        reordering = _enum_name(frontend_tensor.reordering_type)
        return GraphTensor(
            uid=frontend_tensor.uid,
            name=frontend_tensor.name,
            format=_format(data_type, frontend_tensor.name),
            dims=tuple(frontend_tensor.dim) or None,
            strides=tuple(frontend_tensor.stride),
            is_virtual=frontend_tensor.is_virtual,
            by_value=frontend_tensor.is_pass_by_value,
            constant=frontend_tensor.pass_by_value,
            reordering=None if reordering in (None, "NONE") else str(reordering),
            ragged_offsets=None if offsets is None else self.tensor(offsets),
            ragged_multiplier=frontend_tensor.ragged_offset_multiplier,
            has_packed_bits=self._packs_booleans and _enum_name(data_type) == "BOOLEAN",
        )

    def node(self, frontend_node: Any) -> GraphNode:
        """Returns the record of one of the frontend's nodes."""
        compute = frontend_node.compute_data_type
        return GraphNode(
            kind=frontend_node.node_type.name,
            name=frontend_node.name,
            compute=_format(compute, frontend_node.name) if _is_set(compute) else None,
            inputs={port: self.tensor(each) for port, each in frontend_node.inputs.items()},
            outputs={port: self.tensor(each) for port, each in frontend_node.outputs.items()},
            attributes={key: _enum_name(value) for key, value in frontend_node.params.items()},
        )


def _has_callback(node: GraphNode) -> bool:
    """Returns whether one of a node's attributes is a Python function."""
    return any(callable(value) for value in node.attributes.values())


def _graph_of(nodes: list[GraphNode], tensors: Iterable[GraphTensor]) -> CudnnGraph:
    """Returns the graph of these nodes, with the tensors sorted into its inputs and its outputs.

    An output is one that a node computes. Virtual tensors and constants have no buffer, so they
    are neither.
    """
    computed: set[GraphTensor] = set()
    for node in nodes:
        computed.update(node.outputs.values())
    in_memory = [each for each in tensors if not each.is_virtual and each.constant is None]
    inputs = [each for each in in_memory if each not in computed]
    outputs = [each for each in in_memory if each in computed]
    return CudnnGraph(nodes, inputs, outputs)


def read_graph(pygraph: Any) -> CudnnGraph:
    """Returns the records of a `cudnn.pygraph` that has been validated."""
    has_norm = any(node.node_type.name.startswith(NORMS) for node in pygraph.nodes)
    # Only the norms' engines pack booleans, eight to a byte.
    reader = _GraphReader(packs_booleans=has_norm)
    nodes = [reader.node(node) for node in pygraph.nodes]
    for node in nodes:
        if node.kind == "SDPA_MXFP8":  # It swizzles the scales of v across all heads and sequences.
            node.inputs["descale_v"].tiles_span_heads = True
        if _has_callback(node):  # A callback may read any tensor.
            for frontend_tensor in pygraph.tensors.values():
                reader.tensor(frontend_tensor)  # This adds it to `reader.tensors`.
    return _graph_of(nodes, reader.tensors.values())


@dataclass
class NodeCall:
    """What a node's function is given. It notes what is read, so that nothing is passed over."""

    node: GraphNode
    values: dict[str, Tensor]  # Of its inputs, in float64.
    read: set[str] = field(default_factory=set)

    def optional(self, port: str) -> Tensor | None:
        """Returns the values at an input port, or None if the node has none there."""
        self.read.add(port)
        return self.values.get(port)

    def tensor(self, port: str) -> Tensor:
        """Returns the values at an input port, and raises if the node has none there."""
        value = self.optional(port)
        if value is None:
            raise ArgumentError(f"The node {self.node.name} lacks its {port}.")
        return value

    def attribute(self, *names: str, default: Any = None) -> Any:
        """Returns the value of the first of these spellings that is set, or else the default.

        All the names are marked as read. So a caller may discard the result, just to keep
        `check_all_read` from refusing an attribute that changes no value.
        """
        self.read.update(names)
        given = [self.node.attributes.get(name) for name in names]
        return next((value for value in given if value is not None), default)

    def output_shape(self, port: str) -> Sequence[int]:
        """Returns the declared dims of the result at a port, and raises if it has none."""
        shape = self.node.outputs[port].dims
        if shape is None:
            raise ArgumentError(f"The result of {self.node.name} needs its dims. Call set_dim.")
        return shape

    def refuse(self, what: str) -> NoReturn:
        """Raises UnsupportedGraphError for `what`, which the reference does not compute."""
        raise UnsupportedGraphError(
            f"The reference does not compute {what} (in {self.node.name}), "
            "so this graph runs only on a GPU."
        )

    def check_all_read(self, made: Collection[str]) -> None:
        """Raises if the reference has ignored any part of the node, as its result may be wrong.

        That is an input or a set attribute that was never read, or a non-virtual output whose port
        is not in `made`, the ports that the node's function has computed.
        """
        for port in self.node.inputs:
            if port not in self.read:
                self._refuse_ignored(port)
        for name, value in self.node.attributes.items():
            is_set = value is not None and value is not False
            if is_set and name not in self.read:
                self._refuse_ignored(name)
        for port, output in self.node.outputs.items():
            if not output.is_virtual and port not in made:
                self._refuse_ignored(port)

    def _refuse_ignored(self, name: str) -> NoReturn:
        """Raises for a port or an attribute that the reference has ignored."""
        self.refuse("dropout, which is random" if "dropout" in name else name)

    @functools.cached_property
    def device(self) -> torch.device:
        return next(iter(self.values.values())).device
