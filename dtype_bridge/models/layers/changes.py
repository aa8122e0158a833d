"""A change to one layer: working it out touches nothing, and applying it cannot fail.

A weight's stored tensors are those that converting adds: its codes and scales, its input's static
scales, and an empty tensor that holds its original dtype. Its record is the StoredWeight that names
them. A weight in a plain dtype, such as float16, has no codes and stays a Parameter.
"""

import typing
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat.distributed import is_dtensor
from dtype_bridge._compat.offloading.places import NewTensors
from dtype_bridge._compat.torch import buffers_of, own_tensors, parameters_of
from dtype_bridge.models.layers.frozen import freeze
from dtype_bridge.models.layers.storage import (
    WEIGHTS,
    StoredWeight,
    TensorNames,
    as_integers,
    held,
    input_scale_name,
    is_trainable,
    name_of_format,
    order_for,
    prefix_of,
    stored_names,
    stored_weights,
)
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.tensors.quantized import QuantizedTensor


class RoundedWeight(NamedTuple):
    """One converted weight, whole, before it is installed in its layer."""

    quantized: QuantizedTensor | None  # None for a plain dtype.
    dtype: torch.dtype  # That of the ordinary layer's weight.
    device: torch.device
    input_scales: Mapping[str, Tensor] = {}  # The arguments of `quantize` for a static input.
    memory_format: torch.memory_format = torch.contiguous_format


def record_for(entry: LayerPlan, weight: RoundedWeight) -> StoredWeight:
    """Returns the record that a layer keeps of a converted weight."""
    stored = StoredWeight(
        entry=entry,
        dtype_name=f"{prefix_of(entry.weight)}dtype",
        input_names={keyword: input_scale_name(entry, keyword) for keyword in weight.input_scales},
    )
    q = weight.quantized
    if q is None:  # A weight in a plain dtype has no codes to describe.
        return stored
    return replace(
        stored,
        names=TensorNames.of(entry),
        axis=q.axis,
        order=order_for(entry, q),
        memory_format=name_of_format(weight.memory_format),
    )


def side_tensors(stored: StoredWeight, weight: RoundedWeight) -> dict[str, Tensor]:
    """Returns the empty tensor that holds the weight's dtype, and the input's static scales.

    Unlike the codes, these are not shared by tied layers.
    """
    # It has as many axes as the weight, so that tensor parallelism can cut it along the same one.
    dtype_holder = torch.empty([0] * len(stored.shape), dtype=weight.dtype, device=weight.device)
    tensors = {stored.dtype_name: dtype_holder}
    for keyword, name in stored.input_names.items():
        # Held as integers, the scales are left alone by a cast of the model.
        tensors[name] = as_integers(weight.input_scales[keyword]).to(weight.device, copy=True)
    return tensors


class LayerChange(NamedTuple):
    weights: dict[str, StoredWeight]  # The layer's converted weights once this is applied.
    tensors: NewTensors


def _stored_names_of(weights: Mapping[str, StoredWeight]) -> list[str]:
    """Returns the names of all the stored tensors that these records describe."""
    return [name for stored in weights.values() for name in stored.tensor_names]


def change_of(
    layer: nn.Module, weights: dict[str, StoredWeight], values: Mapping[str, Tensor]
) -> LayerChange:
    """Returns the change that gives a layer these converted weights and tensors.

    `values` has every stored tensor of `weights`, and any other tensor that changes.
    """
    new_stored_names = _stored_names_of(weights)
    # A scale for a whole tensor has no axis to shard, and is held as a buffer.
    scalars = [name for name in new_stored_names if values[name].dim() == 0]
    ordinary_buffers = [
        name for name in values if name in buffers_of(layer) and name not in new_stored_names
    ]
    buffer_names = scalars + ordinary_buffers  # All the other values become Parameters.

    quantized_names = [name for name, stored in weights.items() if stored.entry.is_quantized]
    # The layer loses its old codes and scales, the weights now quantized, and what gets new values.
    replaced = {*stored_names(layer), *quantized_names, *values}
    outdated = [name for name in own_tensors(layer) if name in replaced]
    return LayerChange(weights, NewTensors(values, buffer_names, outdated))


def _ordinary_order(layer: nn.Module) -> list[str]:
    """Returns the names that the layer's Parameters would have unconverted, in order.

    For example, `stored_weight_dtype`, the codes, the scales and `bias` give `weight` and `bias`.
    """
    weight_by_dtype_name = {
        stored.dtype_name: name for name, stored in stored_weights(layer).items()
    }
    codes_and_scales = set(stored_names(layer)) - weight_by_dtype_name.keys()
    names = [
        weight_by_dtype_name.get(name, name)
        for name in parameters_of(layer)
        if name not in codes_and_scales
    ]
    # A weight in a plain dtype came twice: by its dtype tensor, and as itself.
    return list(dict.fromkeys(names))


def _parameter_order(layer: nn.Module, change: LayerChange) -> list[str]:
    """Returns the names of the layer's Parameters after the change, in order.

    A weight's stored tensors take its place, so that `restore` gives the original order. Those
    that are buffers are left out. A weight in a plain dtype stays too, after its stored tensors.
    """
    order = []
    for name in _ordinary_order(layer):  # As in the unconverted layer: "weight", "bias".
        stored = change.weights.get(name)
        if stored is not None:
            order += [key for key in stored.tensor_names if key not in change.tensors.buffers]
        if stored is None or not stored.entry.is_quantized:
            order.append(name)
    return order


def _overwrite(parameter: nn.Parameter, values: Tensor) -> None:
    """Gives a Parameter new values, in its own memory if their dtype and device allow."""
    # A tensor that was made in inference mode can be written to only in that mode.
    with torch.inference_mode(parameter.is_inference()), torch.no_grad():
        if (parameter.dtype, parameter.device) == (values.dtype, values.device):
            parameter.copy_(values)
        else:
            parameter.grad = None
            # A clone that is made here is an inference tensor, as that Parameter is.
            parameter.data = values.clone() if parameter.is_inference() else values


class ChangeApplier:
    """Changes the tensors of several layers. Those that get one tensor share one Parameter."""

    def __init__(self) -> None:
        # Each tensor is held, so that its id stays its own.
        self._parameter_of: dict[int, tuple[Tensor, nn.Parameter]] = {}
        self._overwritten: set[int] = set()

    def _ordinary_parameter(self, old: Tensor | StoredWeight, values: Tensor) -> nn.Parameter:
        """Returns a Parameter with these values.

        Where it can, it overwrites and returns `old`, which an optimizer may hold. It does so only
        once: a tied layer that is then given other values gets a new Parameter.
        """
        if isinstance(old, nn.Parameter) and id(old) not in self._overwritten:
            # Setting `data` cannot take a tensor to or from the meta device, nor cast a DTensor.
            keeps_meta_state = old.is_meta == values.is_meta
            casts_dtensor = is_dtensor(old) and old.dtype != values.dtype
            if keeps_meta_state and not casts_dtensor:
                _overwrite(old, values)
                self._overwritten.add(id(old))
                return old
        return nn.Parameter(values, is_trainable(old))

    def _parameter(self, old: Tensor | StoredWeight | None, values: Tensor) -> nn.Parameter:
        """Returns the Parameter for `values`, which is the same each time that tensor is given.

        `old` is what it replaces. It is None for a stored tensor, which gets a frozen Parameter.
        """
        if id(values) not in self._parameter_of:
            if old is None:
                parameter = nn.Parameter(values, requires_grad=False)
                freeze(parameter)
            else:
                parameter = self._ordinary_parameter(old, values)
            self._parameter_of[id(values)] = values, parameter
        _, parameter = self._parameter_of[id(values)]
        return parameter

    def _new_parameters(self, layer: nn.Module, change: LayerChange) -> dict[str, nn.Parameter]:
        """Returns a Parameter for each of the change's tensors that is not a buffer, by name."""
        new_stored_names = _stored_names_of(change.weights)
        new_parameters = {}
        for name, values in change.tensors.values.items():
            if name in change.tensors.buffers:
                continue
            # A stored tensor replaces nothing, and so gets a frozen Parameter.
            replaced = None if name in new_stored_names else held(layer, name)
            new_parameters[name] = self._parameter(replaced, values)
        return new_parameters

    def apply(self, layer: nn.Module, change: LayerChange) -> None:
        """Changes the layer's tensors and records. Its class is left to the caller."""
        # These are the layer's own dicts, so editing them changes the layer.
        parameters = parameters_of(layer)
        buffers = buffers_of(layer)
        to_register = self._new_parameters(layer, change)
        if change.weights or stored_weights(layer):
            # Names come or go, so all the Parameters are registered anew, in the right order.
            old_and_new = parameters | to_register
            to_register = {
                name: typing.cast(nn.Parameter, old_and_new[name])
                for name in _parameter_order(layer, change)
            }
            parameters.clear()
            for name in stored_names(layer):  # The old ones, as the records are replaced last.
                buffers.pop(name, None)
        for name, parameter in to_register.items():
            parameters[name] = parameter
        for name in change.tensors.buffers:
            buffers[name] = change.tensors.values[name]

        # The records go under the attribute WEIGHTS, which a layer with no converted weight lacks.
        vars(layer).pop(WEIGHTS, None)
        if change.weights:
            vars(layer)[WEIGHTS] = change.weights
