"""Turns the tensors of a call into the graph's buffers, and written buffers into results.

An operand is a tensor given to `cudnn_matmul` or `cudnn_conv`, and its spec is the type, shape and
layout that it had then. A uid is cuDNN's number for one of the graph's tensors.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.custom import declared, outputs
from dtype_bridge.graphs.custom.record import GraphRecord
from dtype_bridge.graphs.custom.reference.graph import CudnnGraph, GraphNode, GraphTensor
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.graphs.runtime.problem import spec_of, summary
from dtype_bridge.graphs.runtime.torch_operators import wants_gradient
from dtype_bridge.tensors.base import tensors_of
from dtype_bridge.tensors.inputs import check_static_scale
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import check_tensor

_META = torch.device("meta")
# A result of attention -> the input that has as many tokens. For any other result, that is "q".
_OPERAND_OF_RESULT = {"dK": "k", "dV": "v"}


class BoundInputs(NamedTuple):
    """The inputs of one call, as the graph reads them."""

    device: torch.device
    buffers: dict[int, Tensor]  # By uid.
    scales: dict[str, Tensor]  # Of the quantized outputs that have one for the whole tensor.


class Binding:
    """A graph's inputs and outputs, by the names under which a call gives and gets them.

    A call gives the operands of `cudnn_matmul` and `cudnn_conv`, the tensors that the user has
    declared, and `<name>_scale` for each output whose scale was declared as a meta tensor.
    """

    def __init__(self, record: GraphRecord, graph: CudnnGraph) -> None:
        """Sorts out which inputs a call gives and which we derive. Raises for one named "out".

        `graph` has every node and tensor, and `record` has what our helpers have added among them.
        """
        self._graph = graph
        self._operand_specs = record.specs
        self._quantized_outputs = record.quantized_outputs
        # `cudnn_matmul` and `cudnn_conv` add graph inputs such as an operand's codes and scales.
        # This has, by the name of each, what fetches its buffer from a call's operands.
        self._staged_inputs = {port.name: staged for port, staged in record.products.inputs}
        self._output_scales = _output_scales(record)
        # A meta tensor stands for a scale that each call gives.
        self._scale_arguments = [
            _scale_argument(name)
            for name, scale in self._output_scales.items()
            if isinstance(scale, Tensor) and scale.is_meta
        ]
        # Our helpers have declared these inputs, and the user has declared the rest.
        inverse_scale_names = [outputs.inverse_scale_name(name) for name in self._output_scales]
        our_inputs = {*self._staged_inputs, *inverse_scale_names}
        self._users_inputs = [each for each in graph.inputs if each.name not in our_inputs]
        self._node_of_output: dict[GraphTensor, GraphNode] = {}
        for node in graph.nodes:
            for output in node.outputs.values():
                self._node_of_output[output] = node

        users_names = [each.name for each in self._users_inputs]
        self.input_names = [*self._operand_specs, *users_names, *self._scale_arguments]
        if "out" in self.input_names:
            raise ArgumentError("A call takes its outputs as out=, so no input can be named out.")

    def samples(self) -> dict[str, Operand]:
        """Returns a meta tensor for each of a call's inputs."""
        samples: dict[str, Operand] = {}
        for name, spec in self._operand_specs.items():
            samples[name] = spec.sample()
        for name in self._scale_arguments:
            samples[name] = torch.empty((), dtype=torch.float32, device=_META)
        for tensor in self._users_inputs:
            samples[tensor.name] = declared.allocated(tensor, _META)
        return samples

    def _check_inputs(self, tensors: Mapping[str, Operand]) -> None:
        """Raises unless the call gives exactly the graph's inputs, and none needs a gradient.

        Each operand also has to have the type, shape and layout that the graph was built for.
        """
        if tensors.keys() != set(self.input_names):
            raise ArgumentError(
                f"The graph takes {', '.join(self.input_names)}, "
                f"but got {', '.join(tensors) or 'nothing'}."
            )
        for name, x in tensors.items():
            _check_has_no_gradient(x, name)
        for name, spec in self._operand_specs.items():
            if spec_of(tensors[name]) != spec:
                raise ArgumentError(
                    f"The graph was built for {summary(spec.sample())} as {name}. It got "
                    f"{summary(tensors[name])}, or the same with other strides or alignment."
                )

    def _device_of(self, tensors: Mapping[str, Operand]) -> torch.device:
        """Returns the one device of the tensors, and raises if they are on several.

        Tensors passed by value do not count, and have to be on the CPU. If there are no others, the
        device is the CPU.
        """
        by_value = {each.name for each in self._users_inputs if each.by_value}
        devices = {x.device for name, x in tensors.items() if name not in by_value}
        if not devices:
            devices = {torch.device("cpu")}
        device, *others = devices
        if others:
            raise ArgumentError(f"The tensors are on both {device} and {others[0]}.")
        # `check` runs the graph on meta tensors alone, so there a meta one will do.
        host_types = ("cpu", "meta") if device == _META else ("cpu",)
        for name in by_value:
            if tensors[name].device.type not in host_types:
                raise ArgumentError(f"{name} is passed by value, so it has to be on the CPU.")
        return device

    def _scale_on(self, name: str, tensors: Mapping[str, Operand], device: torch.device) -> Tensor:
        """Returns an output's per-tensor scale on `device`: the declared one, or the call's."""
        scale: Operand | float = self._output_scales[name]
        is_given_at_each_call = _scale_argument(name) in self._scale_arguments
        if is_given_at_each_call:  # The declared scale is only a meta tensor.
            scale = tensors[_scale_argument(name)]
        if isinstance(scale, float):
            return torch.full((), scale, dtype=torch.float32, device=device)
        if not isinstance(scale, Tensor) or scale.dtype != torch.float32 or scale.numel() != 1:
            raise ArgumentError(f"The scale of {name} is one float32.")
        # On the CPU, this refuses a scale that is zero, negative or infinite.
        check_static_scale(scale)
        return scale.detach().to(device)

    def inputs(self, tensors: Mapping[str, Operand]) -> BoundInputs:
        """Checks a call's tensors, and returns a buffer for each input of the graph."""
        self._check_inputs(tensors)
        device = self._device_of(tensors)
        operands = [tensors[name] for name in self._operand_specs]
        output_scales = {
            name: self._scale_on(name, tensors, device) for name in self._output_scales
        }
        # The inputs are the operands' codes and scales, each output's 1 / scale, and the user's.
        by_name = {name: staged.buffer(operands) for name, staged in self._staged_inputs.items()}
        for name, scale in output_scales.items():
            by_name[outputs.inverse_scale_name(name)] = scale.reciprocal()
        for tensor in self._users_inputs:
            by_name[tensor.name] = declared.checked(tensor, tensors[tensor.name])
        by_uid = {tensor.uid: by_name[tensor.name] for tensor in self._graph.inputs}
        return BoundInputs(device, by_uid, output_scales)

    def _given_outputs(self, out: Mapping[str, Operand]) -> dict[str, Operand]:
        """Checks a call's `out`, and returns its buffers by their names in the graph.

        The block scales of a quantized output get an entry of their own.
        """
        # The graph writes the block scales of "y" as the output "y.scale", which `out` cannot name.
        block_scale_names = set(map(outputs.scales_name, self._quantized_outputs))
        public_names = [
            each.name for each in self._graph.outputs if each.name not in block_scale_names
        ]
        if not isinstance(out, Mapping) or not out.keys() <= set(public_names):
            raise ArgumentError(
                f"out maps some of the outputs {', '.join(public_names)} to their buffers."
            )
        given: dict[str, Operand] = {}
        for name, y in out.items():
            _check_has_no_gradient(y, name)
            if name in self._quantized_outputs:
                given |= outputs.buffers_of(name, self._quantized_outputs[name], y)
            else:
                given[name] = y
        return given

    def _token_count(self, output: GraphTensor, inputs: BoundInputs) -> int | None:
        """Returns the number of tokens to allocate for a ragged output of attention.

        It is that of the matching input: k for dK, v for dV, and q for the rest. Returns None
        unless the call gave that input as [tokens, heads, size].
        """
        node = self._node_of_output[output]
        operand_port = _OPERAND_OF_RESULT.get(node.port_of(output), "q")
        operand = node.inputs.get(operand_port)  # None if the node is not attention.
        buffer = None if operand is None else inputs.buffers.get(operand.uid)
        if buffer is None or buffer.dim() != 3:
            return None
        return len(buffer)

    def _checked_output(self, output: GraphTensor, given: Operand, inputs: BoundInputs) -> Tensor:
        """Returns the buffer of a tensor that a call gives in `out`.

        Raises if it differs from its declaration, is on another device, or aliases an input.
        """
        buffer = declared.checked(output, given)
        if buffer.device != inputs.device:
            raise ArgumentError(f"The tensors are on both {inputs.device} and {buffer.device}.")
        storage = buffer.untyped_storage()
        is_shared = any(storage is each.untyped_storage() for each in inputs.buffers.values())
        # A batch norm updates its running statistics in place.
        may_be_shared = self._node_of_output[output].kind == "BATCHNORM"
        if is_shared and not may_be_shared:
            raise ArgumentError(
                f"out[{output.name!r}] shares its memory with another of the graph's tensors."
            )
        return buffer

    def output_buffers(self, inputs: BoundInputs, out: Mapping[str, Operand]) -> dict[int, Tensor]:
        """Returns each output's buffer by its uid, from `out` or new, and ready to be written."""
        given = self._given_outputs(out)
        buffers = {}
        for output in self._graph.outputs:
            if output.name in given:
                buffers[output.uid] = self._checked_output(output, given[output.name], inputs)
            else:
                # It is None unless attention's inputs came as [tokens, heads, size].
                tokens = self._token_count(output, inputs)
                buffers[output.uid] = declared.allocated(output, inputs.device, tokens)
        # Once every buffer has passed, those that need initial values get them, as an amax does.
        for output in self._graph.outputs:
            declared.prepare_output(buffers[output.uid], output, self._node_of_output[output])
        return buffers

    def results(
        self, inputs: BoundInputs, buffers: Mapping[int, Tensor], out: Mapping[str, Operand]
    ) -> dict[str, Operand]:
        """Returns a call's outputs by name, once `buffers` have been written.

        For a name in `out`, the result is the caller's own tensor. If that is quantized with a
        per-tensor scale, the scale that this call used is copied into it.
        """
        by_name = {output.name: buffers[output.uid] for output in self._graph.outputs}
        results: dict[str, Operand] = dict(by_name)
        for name, output in self._quantized_outputs.items():
            results[name] = outputs.assembled_output(name, output, by_name, inputs.scales.get(name))
            # Any block scales are now part of that QuantizedTensor.
            results.pop(outputs.scales_name(name), None)
        for name, y in out.items():
            _update_scale_and_version(y, used_scale=inputs.scales.get(name))
        return results | dict(out)


def _output_scales(record: GraphRecord) -> dict[str, Tensor | float]:
    """Returns the declared per-tensor scale of each output that has one, by the output's name."""
    return {
        name: output.scale
        for name, output in record.quantized_outputs.items()
        if output.scale is not None
    }


def _update_scale_and_version(y: Operand, used_scale: Tensor | None) -> None:
    """Updates a tensor from a call's `out`, once the graph has written to its memory.

    A QuantizedTensor gets `used_scale`, the per-tensor scale of this call, if there was one.
    """
    if isinstance(y, QuantizedTensor):
        if used_scale is not None:
            # NVFP4 keeps its per-tensor scale in `global_scale`, and FP8 in `scale`.
            tensor_scale = y.scale if y.global_scale is None else y.global_scale
            tensor_scale.copy_(used_scale.reshape(()))
        written = [part for part in tensors_of(y) if part is not None]
    else:
        written = [y]
    # cuDNN writes by address, so autograd has to be told that these have changed.
    torch.autograd.graph.increment_version(written)


def _scale_argument(output: str) -> str:
    """Returns the keyword by which a call gives an output's scale."""
    return f"{output}_scale"


def _check_has_no_gradient(x: Operand, name: str) -> None:
    """Refuses what is not a tensor, and a tensor for which autograd would want a gradient."""
    if not isinstance(x, QuantizedTensor):
        check_tensor(x, name)
    if wants_gradient(x):
        raise ArgumentError(
            f"{name} requires a gradient, and this graph has none. Call it under torch.no_grad()."
        )
