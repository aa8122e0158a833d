"""Where a conversion's weights come from, and what a plan makes of each.

A group is layers that share one tensor-level scale, such as an attention's q, k and v projections.
`source.survey.layers` describes the layers as they are before the conversion.
"""

import functools
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from dtype_bridge._compat.torch import suggest_memory_format
from dtype_bridge.dtypes.errors import naming
from dtype_bridge.layouts.stored import Value, dequantized
from dtype_bridge.models.layers.activations import fixed_scales
from dtype_bridge.models.layers.changes import RoundedWeight
from dtype_bridge.models.layers.kv_cache import scales_for
from dtype_bridge.models.layers.repacking import keeps_mxfp4_codes, repacked
from dtype_bridge.models.layers.rounding import SharedRanges, extremes, rounded
from dtype_bridge.models.layers.storage import StoredWeight, held
from dtype_bridge.models.plans.entries import CachePlan, LayerPlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.plumbing.module_names import joined, shown
from dtype_bridge.tensors.quantized import QuantizedTensor

ALL_EXPERTS = slice(None)


class Source(Protocol):
    """A model in memory, or a folder with the model of its config on the meta device."""

    survey: Survey

    def read(self, name: str, experts: slice = ALL_EXPERTS) -> Value:
        """Returns the tensor of this name in the model, or some experts of a stack.

        It is quantized only if it is held so, and if its codes need no rotation undone.
        """


def memory_format_of(weight: Tensor | StoredWeight | None) -> torch.memory_format:
    """Returns the memory format of the ordinary weight. A computed one, None, is contiguous."""
    if isinstance(weight, StoredWeight):
        return getattr(torch, weight.memory_format)
    return torch.contiguous_format if weight is None else suggest_memory_format(weight)


def _weight_values(source: Source, layers: Mapping[str, LayerPlan], name: str) -> Tensor:
    """Reads the weight that has this name in the plan, and returns its values in float32."""
    return dequantized(source.read(layers[name].tensor_name), torch.float32)


class Conversion:
    """What these layers' weights become. Each is made when it is asked for, and none is kept.

    `calibrated` has the tensors that calibration has made, by their names in the model. `headroom`
    raises the global scale that a group of layers shares, as GPTQ needs.
    """

    def __init__(
        self,
        source: Source,
        layers: Mapping[str, LayerPlan],
        calibrated: Mapping[str, Value] | None = None,
        headroom: bool = False,
    ) -> None:
        self.source = source
        self.layers = layers
        self.calibrated = {} if calibrated is None else calibrated
        self._headroom = headroom
        # As a method it would make a cycle, which would keep the model alive after the conversion.
        self._values = functools.partial(_weight_values, source, layers)
        self._shared = SharedRanges(layers, self._values)
        self._is_mxfp4_by_group: dict[str | None, bool] = {}

    def _is_all_mxfp4(self, name: str) -> bool:
        """Whether a layer's whole group goes from MXFP4 to NVFP4 with its values unchanged."""
        group = self.layers[name].group
        # The first answer is kept: later, some of the group may have been converted already.
        if group not in self._is_mxfp4_by_group:
            entries = [self.layers[member] for member in self._shared.members(name)]
            self._is_mxfp4_by_group[group] = all(
                keeps_mxfp4_codes(entry, self.source.read(entry.tensor_name)) for entry in entries
            )
        return self._is_mxfp4_by_group[group]

    def quantized(
        self, name: str, experts: slice = ALL_EXPERTS, hessian: Tensor | None = None
    ) -> QuantizedTensor:
        """Returns a layer's weight, or some of its experts, quantized to the plan's scheme.

        The first of these that applies gives the result:
        1. Calibration has quantized the weight already.
        2. The source has it quantized, its codes fit the new scheme, and there is no `hessian`.
        3. Its values are rounded anew, by GPTQ if there is a `hessian`.
        """
        entry = self.layers[name]
        # Calibration stores tied weights once, under the name of the first of them.
        first_holder = entry if entry.tied_to is None else self.layers.get(entry.tied_to, entry)
        if (ready := self.calibrated.get(first_holder.tensor_name)) is not None:
            assert isinstance(ready, QuantizedTensor)
            return ready if experts == ALL_EXPERTS else ready[experts]
        # The least and the greatest weight of its group, or None if it shares no scale. Errors from
        # this call name a layer already, so it stands outside `naming`.
        group_range = self._shared.of(name)
        with naming(shown(name)):  # An error then starts with the layer's name.
            stored = self.source.read(entry.tensor_name, experts)
            q = None
            # Layers that share a scale can keep their codes only if all go from MXFP4 to NVFP4.
            may_keep_codes = group_range is None or (
                keeps_mxfp4_codes(entry, stored) and self._is_all_mxfp4(name)
            )
            if isinstance(stored, QuantizedTensor) and may_keep_codes and hessian is None:
                q = repacked(stored, entry, group_range)  # None if the codes do not fit.
            if q is None:  # It is rounded anew. GPTQ runs on the Hessian's device.
                device = stored.device if hessian is None else hessian.device
                values = dequantized(stored, torch.float32).to(device)
                q = rounded(values, entry, group_range, hessian, self._headroom).to(stored.device)
        # Whatever it was read as, it is to dequantize to the dtype of the model's weight.
        return q._with(dtype=self.source.survey.layers[name].dtype)

    def outline(self, name: str) -> QuantizedTensor:
        """Returns the quantized weight on the meta device, for its shapes. Nothing is read."""
        entry = self.layers[name]
        dtype = self.source.survey.layers[name].dtype
        return rounded(torch.empty(entry.shape, dtype=dtype, device="meta"), entry, shared=None)

    def input_scales(self, name: str) -> dict[str, Tensor]:
        """Returns the arguments that make `quantize` use the static scales of a layer's input.

        There are none if the input is unquantized or dynamic, or if calibration never reached it.
        """
        entry = self.layers[name]
        if entry.activations and entry.is_static and entry.input_range:
            return fixed_scales(entry.activations, entry.input_range)
        return {}

    def _device_after_cast(self, name: str) -> torch.device:
        """Returns the weight's device, or raises if a parameter overflows the layer's new dtype.

        It is for a layer whose `scheme` is a plain dtype, such as float16, to which its weight and
        its other floating parameters will be cast. Nothing is cast here.
        """
        entry = self.layers[name]
        module = self.source.survey.layer(name)
        with naming(shown(name)):
            weight = self._values(name)
            extremes(weight, entry.scheme)  # It is called only to raise on an overflow.
            for attribute, other in module.named_parameters(recurse=False):
                if other.is_floating_point() and attribute != entry.weight:
                    values = dequantized(self.source.read(joined(entry.module, attribute)))
                    extremes(values, entry.scheme, f"{attribute} values")
        return weight.device

    def for_layer(self, name: str) -> RoundedWeight:
        """Returns a converted weight with its dtype, device, memory format and input scales.

        For a plain dtype, such as float16, it has no codes, and raises if the cast would overflow.
        """
        survey = self.source.survey
        entry = self.layers[name]
        q = self.quantized(name) if entry.is_quantized else None
        original_entry = survey.layers[name]
        module = survey.layer(name)
        return RoundedWeight(
            q,
            dtype=original_entry.dtype,
            device=self._device_after_cast(name) if q is None else q.device,
            input_scales=self.input_scales(name),
            memory_format=memory_format_of(held(module, entry.weight)),
        )


def cache_scales_of(caches: Mapping[str, CachePlan]) -> dict[str, dict[str, Tensor]]:
    """Returns the "k_scale" and "v_scale" of each attention, by its name in the model."""
    return {attention: scales_for(attention, cache) for attention, cache in caches.items()}
