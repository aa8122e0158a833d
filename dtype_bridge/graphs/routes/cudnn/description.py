"""One way to run a problem in cuDNN: its buffers and nodes, as plain data."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.graphs.ops.operator import Operand, Operands
from dtype_bridge.graphs.routes.cudnn.known_faults import Feature
from dtype_bridge.graphs.routes.cudnn.staging import Staged, constant
from dtype_bridge.graphs.runtime.route import Fusion, Widening
from dtype_bridge.tensors.storage import ceil_div, format_of

# From the buffers that cuDNN wrote, and the operands, to the operator's results.
Finish = Callable[[list[Any], Operands], list[Operand]]


class Port(NamedTuple):
    """A tensor as cuDNN reads it, in logical elements. With no shape, cuDNN infers it."""

    name: str
    dtype: str
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    swizzled: bool = False

    def __str__(self) -> str:
        tiles = ", in 128x4 tiles" * self.swizzled
        return f"{self.name}: {self.dtype}{list(self.shape)}, strides {list(self.strides)}{tiles}"


class Member(NamedTuple):
    """An attribute's value that is a member of one of cuDNN's enums."""

    enum: str
    name: str

    def __str__(self) -> str:
        return self.name


class Node(NamedTuple):
    operation: str  # A method of cudnn.pygraph.
    inputs: tuple[str, ...]
    named_inputs: dict[str, str]
    compute: str
    attributes: dict[str, Any]
    results: tuple[Port, ...]

    def __str__(self) -> str:
        keywords = [
            f"{key}={value}" for key, value in (self.named_inputs | self.attributes).items()
        ]
        names, dtypes = zip(*[port[:2] for port in self.results], strict=True)
        call = f"{self.operation}({', '.join([*self.inputs, *keywords])})"
        return f"{', '.join(names)} = {call} -> {', '.join(dtypes)}"


class Written(NamedTuple):
    """An output of the graph, and the tensor to allocate for it."""

    port: Port
    value: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    memory_format: torch.memory_format = torch.contiguous_format
    zeroed: bool = False

    def allocate(self, device: torch.device) -> Tensor:
        if self.zeroed:
            return torch.zeros(size=self.shape, dtype=self.dtype, device=device)
        return torch.empty(
            size=self.shape, dtype=self.dtype, device=device, memory_format=self.memory_format
        )


@dataclass
class Description:
    name: str
    widening: Widening
    reason: str
    fusion: Fusion = Fusion.WHOLE
    cublas_only: bool = False  # Any other engine would not be native.
    multiplies: str = ""  # The type that goes into the tensor cores.
    product: tuple[int, int, int] | None = (
        None  # Batch, M and N, where tiles of the output are ranked.
    )
    features: frozenset[Feature] = frozenset()
    inputs: list[tuple[Port, Staged]] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Written] = field(default_factory=list)
    shared: list[Staged] = field(default_factory=list)  # Computed first, as further operands.
    finish: Finish | None = None
    layout: Port | None = (
        None  # For the results of later nodes, where cuDNN would infer it wrongly.
    )

    def input(self, port: Port, source: Staged) -> str:
        """An input that two products share is declared once."""
        if all(port.name != other.name for other, _ in self.inputs):
            self.inputs.append((port, source))
        return port.name

    def share(self, source: Staged, count: int) -> Staged:
        """A value that several steps read, computed once a call. There are `count` operands."""
        self.shared.append(source)
        place = operator.itemgetter(count + len(self.shared) - 1)
        return Staged(source.sample, place, place, source.copied)

    def node(
        self, operation: str, *inputs: str, compute: str = "", dtype: str = "", **attributes: Any
    ) -> str:
        compute = compute or ("float64" if self.multiplies == "float64" else "float32")
        result = (self.layout or Port("", ""))._replace(dtype=dtype or compute)
        return self.call(operation, inputs, [result], compute=compute, **attributes)[0]

    def call(
        self, operation: str, inputs: Sequence[str], results: Sequence[Port],
        named_inputs: dict[str, str] | None = None, compute: str = "float32", **attributes: Any,
    ) -> list[str]:  # fmt: skip
        """A node with any number of results. One that is there already is shared."""
        head = operation, tuple(inputs), named_inputs or {}, compute, attributes
        node = next((node for node in self.nodes if node[:5] == head), None)
        if node is None:
            names = [f"%{len(self.nodes)}" + f".{n}" * (n > 0) for n in range(len(results))]
            node = Node(
                *head,
                tuple(port._replace(name=name) for port, name in zip(results, names, strict=True)),
            )
            self.nodes.append(node)
        return [port.name for port in node.results]

    def dense_input(self, name: str, source: Staged, shape: Sequence[int]) -> str:
        """Declares a contiguous tensor."""
        return self.input(
            dense_port(name, format_of(source.sample.dtype).name, shape), source.aligned()
        )

    def scalar(self, name: str, source: Staged | None, rank: int) -> str:
        return self.dense_input(name, source or constant(1.0), [1] * rank)

    def then(self, step: Finish) -> None:
        """Adds a step in torch to those that follow the graph."""
        first = self.finish
        self.finish = (
            step
            if first is None
            else lambda buffers, operands: step(first(buffers, operands), operands)
        )

    @property
    def ports(self) -> list[Port]:
        """The inputs and then the outputs. Each one's uid is its place, from 1."""
        return [port for port, _ in self.inputs] + [written.port for written in self.outputs]

    @property
    def key(self) -> str:
        """All that cuDNN is told."""
        return repr((self.ports, self.nodes, [written.value for written in self.outputs]))

    def with_rows(self, rows: int, built_for: int, doubled: "Description") -> "Description":
        """The same graph for another number of rows. `doubled` has twice as many as this one.

        Every size that differs between the two is a multiple of the rows, or of their whole tiles.
        """

        def resized(ours: Sequence[int], theirs: Sequence[int], swizzled: bool) -> tuple[int, ...]:
            count = ceil_div(rows, 128) * 128 if swizzled else rows
            return tuple(
                a if a == b else a // built_for * count for a, b in zip(ours, theirs, strict=True)
            )

        def port(ours: Port, theirs: Port) -> Port:
            shape, strides = (resized(ours[n], theirs[n], ours.swizzled) for n in (2, 3))  # type: ignore[arg-type]
            return ours._replace(shape=shape, strides=strides)

        inputs = [
            (port(a, b), source)
            for (a, source), (b, _) in zip(self.inputs, doubled.inputs, strict=True)
        ]
        outputs = [
            a._replace(port=port(a.port, b.port), shape=resized(a.shape, b.shape, a.port.swizzled))
            for a, b in zip(self.outputs, doubled.outputs, strict=True)
        ]
        return dataclasses.replace(self, inputs=inputs, outputs=outputs)

    def __str__(self) -> str:
        lines = [f"{port}{', prepared first' * source.copied}" for port, source in self.inputs]
        lines += map(str, self.nodes)
        lines += [f"{written.port} <- {written.value}" for written in self.outputs]
        return "\n".join(lines + ["then finished by torch"] * (self.fusion != Fusion.WHOLE))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """cuDNN reads a layout from the strides of axes of size 1 too, which torch leaves arbitrary."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def dense_port(name: str, dtype: str, shape: Sequence[int], swizzled: bool = False) -> Port:
    return Port(name, dtype, tuple(shape), dense_strides(shape), swizzled)
