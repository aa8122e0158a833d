"""Smooths, measures and rounds the layers of the one block that is in memory."""

import contextlib
import functools
from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from dtype_bridge.checkpoints.calibration.blocks import (
    REST,
    BlockwiseModel,
)
from dtype_bridge.checkpoints.calibration.results import CalibratedBlock
from dtype_bridge.checkpoints.converter import Converter
from dtype_bridge.checkpoints.readers.tensor_mapping import Assembly
from dtype_bridge.dtypes.errors import errors_about
from dtype_bridge.layouts.stored import Value
from dtype_bridge.models.calibration.batches import Batches
from dtype_bridge.models.calibration.hessians import each_hessian
from dtype_bridge.models.calibration.input_ranges import RangeWatcher
from dtype_bridge.models.calibration.smoothing_scales import find_smoothing
from dtype_bridge.models.layers.rounding import rounded
from dtype_bridge.models.layers.smoothing import Smoothing
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.plumbing.module_names import joined, lineage
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import can_be_static
from dtype_bridge.tensors.views.joining import cat

_HESSIANS_FOR_EACH_BYTE = 4  # Of a block. Those of a dense block in 16 bits then fit in one round.


class SmoothedConverter(Converter):
    """A converter that knows each layer's stored tensors, and reads them as smoothing left them."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.blocks: set[str] = set()
        self.smoothed: dict[str, functools.partial[Tensor]] = {}  # By stored name.
        self.stored_names: dict[str, list[str]] = defaultdict(list)  # Of each layer of the model.
        self.rewritable: dict[str, str] = {}  # The stored name of a parameter that may be smoothed.

    def values(self, name: str) -> Tensor:
        values = super().values(name)
        return self.smoothed[name](values) if name in self.smoothed else values


class BlockCalibration:
    """The work on one block that is in memory. Its layers go by their names within the block."""

    def __init__(self, converter: SmoothedConverter, blockwise: BlockwiseModel, block: str) -> None:
        self.converter, self.block = converter, block
        self.survey = Survey(blockwise.model.get_submodule(block))
        self.batches = Batches(
            self.survey.model, blockwise.batches, blockwise.run, across_ranks=False
        )
        self.layers: dict[str, LayerPlan] = {}
        for name, entry in self.survey.layers.items():
            if self._is_own(name) and self._stored_names(name) and not entry.reason:
                chosen = converter.layers[self._stored_names(name)[0]]
                self.layers[name] = replace(
                    entry,
                    scheme=chosen.scheme,
                    activations=chosen.activations,
                    rotate=chosen.rotate,
                )
        self.caches = [
            name
            for name in self.survey.modules
            if self._is_own(name) and self._whole(name) in converter.caches
        ]
        self.smoothing = Smoothing()
        self.pieces: dict[str, list[QuantizedTensor]] = defaultdict(list)  # By stored name.

    def _whole(self, name: str) -> str:
        return joined(self.block, name)

    def _is_own(self, name: str) -> bool:
        return self.block != REST or self.converter.blocks.isdisjoint(lineage(name))

    def _stored_names(self, layer: str) -> list[str]:
        return self.converter.stored_names.get(self._whole(layer), [])

    def _smooth(self) -> dict[str, Value]:
        """Finds the smoothing, and returns the unquantized tensors that it changes."""
        converter = self.converter
        stored_names = {
            name: converter.rewritable.get(self._whole(name)) if self._is_own(name) else None
            for name, _ in self.survey.model.named_parameters()
        }
        fixed = {name for name, stored_name in stored_names.items() if stored_name is None}
        self.smoothing = find_smoothing(self.survey, self.layers, self.batches, fixed)
        changed: dict[str, Value] = {}
        for name in self.smoothing.parameter_names:
            stored_name = stored_names[name]
            assert stored_name is not None
            converter.smoothed[stored_name] = functools.partial(self.smoothing.applied, name)
            if name.removesuffix(".weight") not in self.layers:
                dtype = converter.checkpoint.describe(stored_name).dtype
                changed[stored_name] = converter.values(stored_name).to(dtype)
        return changed

    def _run_gptq(self, layer: str, hessian: Tensor, experts: slice) -> None:
        converter = self.converter
        hessian = self.smoothing.smoothed_hessian(layer, hessian)
        for name in self._stored_names(layer):
            target, source = converter.source.mapped[name]
            own_hessian, own_experts = hessian, experts
            if source.assembly is Assembly.STACKED:  # On disk, each expert has its own matrices.
                matrices_each = len(source.stored_names) // target.current.shape[0]
                expert = source.stored_names.index(name) // matrices_each
                if not experts.start <= expert < experts.stop:
                    continue
                own_hessian, own_experts = hessian[expert - experts.start], slice(None)
            shared = converter.shared_ranges.of(name)
            values = converter.values(name)[own_experts].to(hessian.device)
            with errors_about(name):
                q = rounded(values, converter.layers[name], shared, own_hessian, headroom=True)
            self.pieces[name].append(q.to("cpu"))

    def _tensors(self, reached: list[str]) -> dict[str, Value]:
        """Returns the weights that GPTQ has rounded."""
        converter, tensors = self.converter, dict[str, Value]()
        for name in reached:
            entry, pieces = converter.layers[name], self.pieces.get(name)
            if pieces:
                q = pieces[0] if len(pieces) == 1 else cat(pieces)
                tensors[name] = q._with(dtype=entry.dtype)
        return tensors

    def run(self, smooth: bool) -> CalibratedBlock:
        if not self.layers and not self.caches:
            return CalibratedBlock({}, {}, {})
        tensors = self._smooth() if smooth else {}
        static = {
            name: entry for name, entry in self.layers.items() if can_be_static(entry.activations)
        }
        watcher = RangeWatcher(self.survey, self.batches, static, self.caches, self.smoothing)
        called: set[nn.Module] = set()
        with contextlib.ExitStack() as hooks, watcher.watching():
            for layer in set(map(self.survey.layer, self.layers)):
                hooks.enter_context(layer.register_forward_pre_hook(lambda own, _: called.add(own)))
            each_hessian(
                self.survey, self.layers, self.batches, self._run_gptq, _HESSIANS_FOR_EACH_BYTE
            )
            if not called:  # No layer has a Hessian, so nothing has run yet.
                for batch in self.batches:
                    self.batches.run(self.survey.model, batch)

        ranges = {name: entry.input_range or None for name, entry in watcher.layers().items()}
        reached = {
            stored_name: ranges.get(name)
            for name in self.layers
            if self.survey.layer(name) in called and (name in ranges or name not in static)
            for stored_name in self._stored_names(name)
        }
        caches = {
            self._whole(name): (cache.key_amax, cache.value_amax)
            for name, cache in watcher.caches().items()
        }
        return CalibratedBlock(tensors | self._tensors(list(reached)), reached, caches)
