"""One way to run a problem in cuDNN: its buffers and nodes, as plain data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.graphs.ops.epilogue import ACTIVATIONS
from dtype_bridge.graphs.problem import FP8_OUTPUTS, Operands, Options, Output
from dtype_bridge.graphs.routes.cudnn.staging import Staged, constant_one
from dtype_bridge.tensors.storage import format_of

Finish = Callable[[list[Tensor], Operands], list[Tensor]]


class Port(NamedTuple):
    """A buffer as cuDNN is to read it, counted in logical elements."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    swizzled: bool = False

    def __str__(self) -> str:
        tiles = ", in 128x4 tiles" * self.swizzled
        return f"{self.name}: {self.dtype}{list(self.shape)}, strides {list(self.strides)}{tiles}"


class Node(NamedTuple):
    name: str
    operation: str  # A method of cudnn.pygraph.
    inputs: tuple[str, ...]
    compute: str
    dtype: str
    attributes: dict[str, Any]

    def __str__(self) -> str:
        arguments = [*self.inputs, *(f"{key}={value}" for key, value in self.attributes.items())]
        return f"{self.name} = {self.operation}({', '.join(arguments)}) -> {self.dtype}"


@dataclass
class Description:
    status: str  # "native" or "emulated"
    reason: str
    output: Output  # What to allocate for cuDNN to write.
    cublas_only: bool = False  # Any other engine would not be native.
    barred_engines: tuple[int, ...] = ()  # Nor would these.
    operand_dtype: str = ""  # That of the matmul's or convolution's inputs.
    inputs: list[tuple[Port, Staged]] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[tuple[Port, str]] = field(default_factory=list)  # Each with its node's name.
    finish: Finish | None = None
    product_port: Port | None = None  # The layout of a convolution's result, which cuDNN misjudges.

    def input(self, port: Port, source: Staged) -> str:
        self.inputs.append((port, source))
        return port.name

    def node(
        self, operation: str, *inputs: str, compute: str = "", dtype: str = "", **attributes: Any
    ) -> str:
        compute = compute or ("float64" if self.operand_dtype == "float64" else "float32")
        name = f"%{len(self.nodes)}"
        self.nodes.append(Node(name, operation, inputs, compute, dtype or compute, attributes))
        return name

    def dense_input(self, name: str, source: Staged, shape: Sequence[int], order: list[int]) -> str:
        """Declares a tensor that is contiguous when its axes are in this order."""
        dtype = format_of(source.sample.dtype).name
        port = Port(name, dtype, tuple(shape), dense_strides(shape, order))
        return self.input(port, source.aligned())

    def scalar(self, name: str, source: Staged | None, rank: int) -> str:
        return self.dense_input(name, source or constant_one(), [1] * rank, list(range(rank)))

    def conclude(self, options: Options, value: str, port: Port, out_scale: Staged) -> None:
        """Adds the activation and the outputs."""
        rank, narrow = len(port.shape), self.output.dtype in FP8_OUTPUTS
        if options.activation:
            value = self.node(ACTIVATIONS[options.activation][1], value)
        extras = []
        # cuBLASLt writes FP8 only together with its amax, taken before the scale.
        if options.amax or (narrow and not options.is_conv):
            amax = self.node("reduction", value, dtype="float32", mode="AMAX")
            extras = [(Port("amax", "float32", (1,) * rank, (1,) * rank), amax)]
        if narrow:
            factor = None if out_scale.sample is None else out_scale.then(torch.reciprocal)
            value = self.node("mul", value, self.scalar("1/out_scale", factor, rank))
        elif extras:  # A node's result is not both an output and the input of another.
            value = self.node("identity", value)
        self.outputs = [(port, value), *extras]

    def bind(self, operands: Operands, device: torch.device) -> list[Tensor]:
        """The buffers of the inputs and then the outputs. Each one's uid is its place, from 1."""
        buffers = [source.buffer(operands) for _, source in self.inputs]
        buffers.append(self.output.empty(device))
        if len(self.outputs) > 1:  # cuDNN takes the maximum with what is there.
            buffers.append(torch.zeros((), dtype=torch.float32, device=device))
        return buffers

    def results(self, buffers: list[Tensor], operands: Operands) -> list[Tensor]:
        written = buffers[len(self.inputs) :]
        return self.finish(written, operands) if self.finish else written

    def __str__(self) -> str:
        lines = [f"{port}{', prepared first' * source.copied}" for port, source in self.inputs]
        lines += map(str, self.nodes)
        lines += [f"{port} <- {node}" for port, node in self.outputs]
        return "\n".join(lines + ["then finished by torch"] * bool(self.finish))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """cuDNN reads a layout from the strides of axes of size 1 too, which torch leaves arbitrary."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)
