"""One way to run a problem in cuDNN: the graph's tensors and nodes, and the steps around it.

A port is a tensor as cuDNN is told of it: a name, a type, a shape and strides. An input's source,
a `Staged`, says how each call gets that tensor from its operands, and holds a meta `sample` of it.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.graphs.ops.operands import Operand, empty_in_format
from dtype_bridge.graphs.routes.cudnn.known_faults import Feature
from dtype_bridge.graphs.routes.cudnn.staging import Staged, constant, staged_at
from dtype_bridge.graphs.runtime.route import Fusion, Upcast
from dtype_bridge.tensors.storage import ceil_div, format_of

# (the results so far, what a `Fetch` takes) -> the results. The first are cuDNN's buffers.
Step = Callable[[list[Any], Sequence[Any]], list[Operand]]


class Port(NamedTuple):
    """A tensor as cuDNN reads it, in logical elements. With no shape, cuDNN infers it."""

    name: str
    dtype: str
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    swizzled: bool = False
    has_rows: bool = False  # Whether it has a row for each row of a product's left operand.

    def resized_to_rows(self, rows: int) -> "Port":
        """Returns this port [1, rows, columns] resized, or as it is unless it `has_rows`."""
        if not self.has_rows:
            return self
        # Swizzled scales come in whole tiles of 128 rows.
        height = ceil_div(rows, 128) * 128 if self.swizzled else rows
        batch, _, columns = self.shape
        _, row_stride, column_stride = self.strides
        strides = height * row_stride, row_stride, column_stride
        return self._replace(shape=(batch, height, columns), strides=strides)

    def __str__(self) -> str:
        tiles = ", in 128x4 tiles" if self.swizzled else ""
        return f"{self.name}: {self.dtype}{list(self.shape)}, strides {list(self.strides)}{tiles}"


class EnumMember(NamedTuple):
    """An attribute's value that is a member of one of cuDNN's enums."""

    enum: str
    name: str

    def __str__(self) -> str:
        return self.name


class Node(NamedTuple):
    operation: str  # A method of cudnn.pygraph.
    inputs: tuple[str, ...]
    named_inputs: Mapping[str, str]
    compute: str
    attributes: Mapping[str, object]
    results: tuple[Port, ...] = ()

    def __str__(self) -> str:
        keywords = {**self.named_inputs, **self.attributes}
        arguments = [*self.inputs, *[f"{key}={value}" for key, value in keywords.items()]]
        names = ", ".join(port.name for port in self.results)
        dtypes = ", ".join(port.dtype for port in self.results)
        return f"{names} = {self.operation}({', '.join(arguments)}) -> {dtypes}"


class GraphInput(NamedTuple):
    port: Port
    source: Staged


class GraphOutput(NamedTuple):
    """An output of the graph, and the tensor to allocate for it."""

    port: Port
    value: str  # The name of the node's result that it holds.
    shape: tuple[int, ...]
    dtype: torch.dtype
    memory_format: torch.memory_format = torch.contiguous_format
    is_zeroed: bool = False

    def allocate(self, device: torch.device) -> Tensor:
        """Returns new memory for the output, which is cleared only if it `is_zeroed`."""
        if self.is_zeroed:
            return torch.zeros(size=self.shape, dtype=self.dtype, device=device)
        return empty_in_format(self.shape, self.dtype, device, self.memory_format)


@dataclass
class Description:
    """A graph that is built node by node. Its methods take and return the names of values."""

    name: str
    upcast: Upcast
    reason: str
    fusion: Fusion = Fusion.WHOLE
    cublas_only: bool = False  # Any other engine would not be native.
    multiplies: str = ""  # The type that goes into the tensor cores.
    # Batch, M and N, if plans are to be ranked by how well their tiles fill the output.
    product: tuple[int, int, int] | None = None
    features: frozenset[Feature] = frozenset()
    inputs: list[GraphInput] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[GraphOutput] = field(default_factory=list)
    shared: list[Staged] = field(default_factory=list)  # Computed first, as further operands.
    final_steps: list[Step] = field(default_factory=list)  # In torch, after the graph.
    # The layout of the results of later nodes, where cuDNN would infer it wrongly.
    result_layout: Port | None = None

    def input(self, port: Port, source: Staged) -> str:
        """Declares an input and returns its name. One that two products share is declared once."""
        if all(port.name != declared.port.name for declared in self.inputs):
            self.inputs.append(GraphInput(port, source))
        return port.name

    def dense_input(self, name: str, source: Staged, shape: Sequence[int]) -> str:
        """Declares a contiguous input of the source's own dtype, and returns its name."""
        dtype = format_of(source.sample.dtype).name
        return self.input(dense_port(name, dtype, shape), source.aligned())

    def scalar(self, name: str, source: Staged | None, rank: int) -> str:
        """Declares one number as an input with `rank` axes of size 1, and returns its name.

        The number is 1 if there is no source.
        """
        return self.dense_input(name, source or constant(1.0), [1] * rank)

    def share(self, source: Staged, operand_count: int) -> Staged:
        """Has `source` computed once per call, and returns a staged value that reads that result.

        Otherwise each step that reads `source` would compute it again. At a call, the results of
        `shared` are appended to the operator's operands, of which there are `operand_count`.
        """
        place = operand_count + len(self.shared)
        self.shared.append(source)
        return staged_at(place, source.sample, source.is_copied)

    def node(self, operation: str, *inputs: str, compute: str = "", **attributes: object) -> str:
        """Adds a node with one result, of the type that it computes in, and returns its name.

        By default that type is float32, or float64 in a graph that multiplies float64.
        """
        if not compute:
            compute = "float64" if self.multiplies == "float64" else "float32"
        # A port with no shape leaves it to cuDNN. `add` gives the result its name.
        layout = self.result_layout or Port(name="", dtype="")
        node = Node(operation, inputs, named_inputs={}, compute=compute, attributes=attributes)
        (name,) = self.add(node, [layout._replace(dtype=compute)])
        return name

    def call(
        self,
        operation: str,
        inputs: Sequence[str],
        results: Sequence[Port],
        named_inputs: Mapping[str, str] | None = None,
        **attributes: object,
    ) -> list[str]:
        """Adds a node with any number of results, which computes in float32.

        It returns their names. `results` gives each one's type and layout.
        """
        node = Node(operation, tuple(inputs), named_inputs or {}, "float32", attributes)
        return self.add(node, results)

    def add(self, node: Node, results: Sequence[Port]) -> list[str]:
        """Adds a node, and returns the names of its results, which are laid out as `results`.

        If the same node is there already, nothing is added, and its names are returned.
        """
        for existing in self.nodes:
            is_same_node = existing._replace(results=()) == node  # `node` has no results yet.
            if is_same_node:
                return [port.name for port in existing.results]
        # The results of node 3 are %3, %3.1, %3.2 and so on.
        first_name = f"%{len(self.nodes)}"
        names = [first_name, *[f"{first_name}.{index}" for index in range(1, len(results))]]
        named_results = [
            port._replace(name=name) for port, name in zip(results, names, strict=True)
        ]
        self.nodes.append(node._replace(results=tuple(named_results)))
        return names

    @property
    def operations(self) -> list[str]:
        return [node.operation for node in self.nodes]

    @property
    def ports(self) -> list[Port]:
        """The inputs and then the outputs. Each one's uid is its place, from 1."""
        return [each.port for each in self.inputs] + [each.port for each in self.outputs]

    @property
    def key(self) -> str:
        """A text of all that cuDNN is told, which identifies the graph."""
        return repr((self.ports, self.nodes, [output.value for output in self.outputs]))

    def resized_to_rows(self, rows: int) -> "Description":
        """Returns a copy of this matmul graph, with its ports resized to `rows` input rows."""
        inputs = [GraphInput(port.resized_to_rows(rows), source) for port, source in self.inputs]
        (output,) = self.outputs
        resized = output._replace(
            port=output.port.resized_to_rows(rows), shape=(rows, output.shape[-1])
        )
        return dataclasses.replace(self, inputs=inputs, outputs=[resized])

    def __str__(self) -> str:
        lines = [
            f"{port}, prepared first" if source.is_copied else str(port)
            for port, source in self.inputs
        ]
        lines += map(str, self.nodes)
        lines += [f"{output.port} <- {output.value}" for output in self.outputs]
        if self.fusion != Fusion.WHOLE:
            lines.append("then finished by torch")
        return "\n".join(lines)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Returns the strides of a dense tensor whose axes lie in this order, outermost first.

    For the shape [2, 3, 4] they are (12, 4, 1) by default, and (12, 1, 3) in the order [0, 2, 1].
    cuDNN reads a layout from the strides of axes of size 1 too, which torch leaves arbitrary.
    """
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def dense_port(name: str, dtype: str, shape: Sequence[int], swizzled: bool = False) -> Port:
    return Port(name, dtype, tuple(shape), dense_strides(shape), swizzled)
