"""Turns the tensors of a call into the graph's buffers, and written buffers into results."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.custom import declared, outputs
from dtype_bridge.graphs.custom.record import GraphRecord
from dtype_bridge.graphs.custom.reference.graph import CudnnGraph, GraphNode, GraphTensor
from dtype_bridge.graphs.ops.operands import Operand, data_of
from dtype_bridge.graphs.runtime.problem import spec_of, summary
from dtype_bridge.graphs.runtime.torch_operators import wants_gradient
from dtype_bridge.tensors.base import tensors_of
from dtype_bridge.tensors.inputs import check_static_scale
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import check_tensor

_META = torch.device("meta")
_OF_KEYS = {"dK": "k", "dV": "v"}  # Attention's other results have a row for each query.


class BoundInputs(NamedTuple):
    device: torch.device
    buffers: dict[int, Tensor]  # By uid.
    scales: dict[str, Tensor]  # Of the quantized outputs that have one for the whole tensor.


class Binding:
    def __init__(self, record: GraphRecord, graph: CudnnGraph) -> None:
        self._graph, self._specs, self._quantized = graph, record.specs, record.quantized_outputs
        self._sources = {port.name: source for port, source in record.products.inputs}
        self._scaled = {
            name: each.scale for name, each in self._quantized.items() if each.scale is not None
        }
        ours = {*self._sources, *map(outputs.inverse_scale_name, self._scaled)}
        self._users_inputs = [each for each in graph.inputs if each.name not in ours]
        self._given_scales = {
            f"{name}_scale": name
            for name, scale in self._scaled.items()
            if isinstance(scale, Tensor) and scale.is_meta
        }
        self._makers = {output: node for node in graph.nodes for output in node.outputs.values()}
        self.input_names = [
            *self._specs,
            *[each.name for each in self._users_inputs],
            *self._given_scales,
        ]
        if "out" in self.input_names:
            raise ArgumentError("A call takes its outputs as out=, so no input can be named out.")

    def samples(self) -> dict[str, Operand]:
        samples: dict[str, Operand] = {name: spec.sample() for name, spec in self._specs.items()}
        samples |= {
            name: torch.empty((), dtype=torch.float32, device=_META) for name in self._given_scales
        }
        return samples | {each.name: declared.allocated(each, _META) for each in self._users_inputs}

    def _check(self, tensors: Mapping[str, Operand]) -> None:
        if tensors.keys() != set(self.input_names):
            raise ArgumentError(
                f"The graph takes {', '.join(self.input_names)}, "
                f"but got {', '.join(tensors) or 'nothing'}."
            )
        for name, x in tensors.items():
            _check_has_no_gradient(x, name)
        for name, spec in self._specs.items():
            if spec_of(tensors[name]) != spec:
                raise ArgumentError(
                    f"The graph was built for {summary(spec.sample())} as {name}. It got "
                    f"{summary(tensors[name])}, or the same with other strides or alignment."
                )

    def _scale_on(self, name: str, tensors: Mapping[str, Operand], device: torch.device) -> Tensor:
        scale = (
            tensors[f"{name}_scale"]
            if f"{name}_scale" in self._given_scales
            else self._scaled[name]
        )
        if isinstance(scale, float):
            return torch.full((), scale, dtype=torch.float32, device=device)
        if not isinstance(scale, Tensor) or scale.dtype != torch.float32 or scale.numel() != 1:
            raise ArgumentError(f"The scale of {name} is one float32.")
        check_static_scale(scale)
        return scale.detach().to(device)

    def inputs(self, tensors: Mapping[str, Operand]) -> BoundInputs:
        self._check(tensors)
        on_host = {each.name for each in self._users_inputs if each.by_value}
        devices = {x.device for name, x in tensors.items() if name not in on_host}
        device, *others = devices or {torch.device("cpu")}
        if others:
            raise ArgumentError(f"The tensors are on both {device} and {others[0]}.")
        for name in on_host:
            if tensors[name].device.type not in ("cpu", "meta" if device == _META else ""):
                raise ArgumentError(f"{name} is passed by value, so it has to be on the CPU.")
        operands = [tensors[name] for name in self._specs]
        scales = {name: self._scale_on(name, tensors, device) for name in self._scaled}
        by_name = {name: source.buffer(operands) for name, source in self._sources.items()}
        by_name |= {
            outputs.inverse_scale_name(name): scale.reciprocal() for name, scale in scales.items()
        }
        by_name |= {
            each.name: declared.checked(each, tensors[each.name]) for each in self._users_inputs
        }
        return BoundInputs(
            device, {each.uid: by_name[each.name] for each in self._graph.inputs}, scales
        )

    def _given_outputs(self, out: Mapping[str, Operand]) -> dict[str, Operand]:
        of_scales = set(map(outputs.scales_name, self._quantized))
        names = [each.name for each in self._graph.outputs if each.name not in of_scales]
        if not isinstance(out, Mapping) or not out.keys() <= set(names):
            raise ArgumentError(
                f"out maps some of the outputs {', '.join(names)} to their buffers."
            )
        given: dict[str, Operand] = {}
        for name, y in out.items():
            _check_has_no_gradient(y, name)
            is_quantized = name in self._quantized
            given |= (
                outputs.buffers_of(name, self._quantized[name], y) if is_quantized else {name: y}
            )
        return given

    def _tokens(self, output: GraphTensor, maker: GraphNode, inputs: BoundInputs) -> int | None:
        """A ragged result of attention has as many tokens as the packed operand that it is like."""
        port = next(port for port, made in maker.outputs.items() if made is output)
        like = maker.inputs.get(_OF_KEYS.get(port, "q"))
        buffer = None if like is None else inputs.buffers.get(like.uid)
        return len(buffer) if buffer is not None and buffer.dim() == 3 else None

    def output_buffers(self, inputs: BoundInputs, out: Mapping[str, Operand]) -> dict[int, Tensor]:
        given, buffers = self._given_outputs(out), {}
        taken = [buffer.untyped_storage() for buffer in inputs.buffers.values()]
        for output in self._graph.outputs:
            if output.name not in given:
                tokens = self._tokens(output, self._makers[output], inputs)
                buffers[output.uid] = declared.allocated(output, inputs.device, tokens)
                continue
            buffer = buffers[output.uid] = declared.checked(output, given[output.name])
            if buffer.device != inputs.device:
                raise ArgumentError(f"The tensors are on both {inputs.device} and {buffer.device}.")
            is_running = (
                self._makers[output].kind == "BATCHNORM"
            )  # Statistics are updated in place.
            if not is_running and any(buffer.untyped_storage() is storage for storage in taken):
                raise ArgumentError(
                    f"out[{output.name!r}] shares its memory with another of the graph's tensors."
                )
        for output in self._graph.outputs:
            declared.prepare_output(buffers[output.uid], output, self._makers[output])
        return buffers

    def results(
        self, inputs: BoundInputs, buffers: Mapping[int, Tensor], out: Mapping[str, Operand]
    ) -> dict[str, Operand]:
        by_name = {output.name: buffers[output.uid] for output in self._graph.outputs}
        results: dict[str, Operand] = dict(by_name)
        for name, output in self._quantized.items():
            results[name] = outputs.assembled_output(name, output, by_name, inputs.scales.get(name))
            results.pop(outputs.scales_name(name), None)
        for name, y in out.items():
            if isinstance(y, QuantizedTensor) and name in inputs.scales:
                own_scale = y.scale if y.global_scale is None else y.global_scale
                own_scale.copy_(inputs.scales[name].reshape(()))
            written = tensors_of(y) if isinstance(y, QuantizedTensor) else [data_of(y)]
            torch.autograd.graph.increment_version([each for each in written if each is not None])
        return results | dict(out)


def _check_has_no_gradient(x: Operand, name: str) -> None:
    if not isinstance(x, QuantizedTensor):
        check_tensor(x, name)
    if wants_gradient(x):
        raise ArgumentError(
            f"{name} requires a gradient, and this graph has none. Call it under torch.no_grad()."
        )
