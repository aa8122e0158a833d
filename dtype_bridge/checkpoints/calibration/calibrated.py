"""Converts a checkpoint with GPTQ, smoothing and static scales, one block at a time.

Each block sees the inputs that it has in the unquantized model.
"""

import functools
import hashlib
import logging
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch

from dtype_bridge.checkpoints.calibration.blocks import (
    REST,
    BlockIsRepeated,
    BlockwiseModel,
    block_names,
)
from dtype_bridge.checkpoints.calibration.one_block import BlockCalibration, SmoothedConverter
from dtype_bridge.checkpoints.calibration.results import Results
from dtype_bridge.checkpoints.calibration.samples import CalibrationData, Window, windows_of
from dtype_bridge.checkpoints.files.folder_swap import check_free, forget_progress, keeping_progress
from dtype_bridge.checkpoints.loading import checked_device
from dtype_bridge.checkpoints.pretrained import own_dtype
from dtype_bridge.checkpoints.readers.architectures import blank_model
from dtype_bridge.checkpoints.readers.export_rules import ExportedTensor
from dtype_bridge.checkpoints.readers.tensor_mapping import Assembly
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.dtypes.version import __version__
from dtype_bridge.models.calibration.batches import evaluating
from dtype_bridge.models.conversion import NOTHING_TO_SMOOTH
from dtype_bridge.models.layers.rounding import SharedRanges
from dtype_bridge.models.plans.entries import CachePlan, LayerPlan, Range
from dtype_bridge.plumbing.progress import progress
from dtype_bridge.plumbing.ranks import is_launched
from dtype_bridge.plumbing.tables import titles
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme, can_be_static

_MAX_FLOAT32_PARAMETERS = 2 * 10**9  # A CPU runs a model up to this size in float32: it is quicker.
_LOG = logging.getLogger("dtype_bridge")
_ANY_RANGE = 0.0, 1.0


@dataclass(frozen=True)
class CalibrationReport:
    samples: int
    tokens: int
    resumed_blocks: int  # Those that an earlier run had finished.
    unreached: tuple[str, ...]  # The layers that stay unquantized, as no sample reached them.

    def __str__(self) -> str:
        lines = [f"Calibrated on {self.tokens:,} tokens in {self.samples:,} samples."]
        if self.resumed_blocks:
            lines.append(f"An earlier run had finished {self.resumed_blocks} blocks.")
        if self.unreached:
            lines.append(f"Not reached, and left unquantized: {titles(self.unreached)}.")
        return "\n".join(lines)


class CalibratedConverter(SmoothedConverter):
    """Calibrates each block and keeps the result on disk, and then writes the checkpoint."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.unwritable: set[str] = set()  # Weights that the layout cannot hold quantized.
        self.results: Results | None = None

    def _quantize(self, name: str, entry: LayerPlan) -> QuantizedTensor:
        assert self.results is not None
        q = self.results[name] if name in self.results else super()._quantize(name, entry)
        assert isinstance(q, QuantizedTensor)
        return q

    def _exported(self, name: str) -> ExportedTensor:
        exported = super()._exported(name)
        if self.results is None or name not in self.results or exported.group:
            return exported
        return exported._replace(make=functools.partial(self.results.__getitem__, name))

    def _warn_before_the_work(self) -> None:
        """Plans the writing with stand-ins for the scales, and finds what will be quantized."""
        for name, entry in self.layers.items():
            if entry.is_quantized and can_be_static(entry.activations):
                self.layers[name] = replace(entry, input_range=_ANY_RANGE)
        self.caches = dict.fromkeys(self.caches, CachePlan(key_amax=1.0, value_amax=1.0))
        self.unwritable = self.export_plan().dequantized_names
        for name, (target, source) in self.source.mapped.items():
            scheme = self.layers[name].scheme if name in self.layers else None
            is_quantized = isinstance(scheme, Scheme) and name not in self.unwritable
            if is_quantized:
                self.stored_names[self.source.layer_of(name)].append(name)
            is_copied = scheme is None and name not in self.checkpoint._quantized
            if source.assembly is Assembly.RENAMED and (is_quantized or is_copied):
                self.rewritable[target.name] = name

    def _job(self, windows: list[Window], smooth: bool, device: torch.device) -> str:
        """Returns a digest of all that the results depend on."""
        stats = {str(file.resolve()): file.stat() for file in self.checkpoint._shards.files}
        files = {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
        tokens = [window["input_ids"].tolist() for window in windows]
        settings = self.layers, self.stored_names.keys(), self.caches, smooth, device.type
        facts = __version__, files, self.checkpoint.config, tokens, settings
        digest = hashlib.sha256(repr(facts).encode())
        return digest.hexdigest()[:16]

    def _blank_model(self, device: torch.device) -> Any:
        model = blank_model(self.checkpoint.config, own_dtype(self.checkpoint))
        is_small = (
            sum(parameter.numel() for parameter in model.parameters()) <= _MAX_FLOAT32_PARAMETERS
        )
        return model.float() if device.type == "cpu" and is_small else model

    def _calibrate(
        self, windows: list[Window], smooth: bool, device: torch.device, by_blocks: bool
    ) -> tuple[list[str], int]:
        """Returns the blocks that were reached, and how many an earlier run had finished."""
        assert self.results is not None
        model = self._blank_model(device)
        self.blocks = set(block_names(model) if by_blocks else ())
        reached, resumed = [], 0
        with evaluating(model), progress("Calibrating blocks", len(self.blocks) + 1) as advance:
            blockwise = BlockwiseModel(model, sorted(self.blocks), self.checkpoint, windows, device)
            for block in blockwise.each_block():
                key = block if by_blocks else "the whole model"
                if self.results.has_block(key):
                    resumed += block != REST
                else:
                    self.results.write(key, BlockCalibration(self, blockwise, block).run(smooth))
                reached.append(key)
                advance()
                _LOG.info("Calibrated %s.", block or "the layers outside the blocks")
        return reached, resumed

    def _take_results(self, blocks: list[str]) -> list[str]:
        """Gives the layers and caches their ranges, and returns the layers not reached."""
        assert self.results is not None
        reached: dict[str, Range | None] = {}
        self.caches = {}
        for block in blocks:
            result = self.results.read(block)
            reached |= result.reached
            for name, (key_amax, value_amax) in result.caches.items():
                self.caches[name] = CachePlan(key_amax=key_amax, value_amax=value_amax)
        unreached = []
        for name, entry in self.layers.items():
            if name in reached:
                self.layers[name] = replace(entry, input_range=reached[name])
            elif entry.is_quantized and name not in self.unwritable:
                self.layers[name] = replace(entry, scheme=None, activations=None, rotate=None)
                unreached.append(name.removesuffix(".weight"))
        return unreached

    def run(self, data: CalibrationData, smooth: bool, device: object) -> CalibrationReport:
        if is_launched():
            raise CheckpointError("Calibration runs in one process. Start it without torchrun.")
        if self.is_plain_dtype:
            raise CheckpointError(
                f"Calibration is for a scheme, and {self.plan.scheme} is a dtype."
            )
        self.output = self.output._replace(across_ranks=False)
        check_free(self.output.folder, self.output.overwrite)
        usual_device = "cuda" if torch.cuda.is_available() else "cpu"
        on_device = torch.device(checked_device(device) or usual_device)
        if on_device.type == "meta" or not _is_present(on_device):
            raise CheckpointError(f"There is no device {on_device} to calibrate on.")
        windows = windows_of(data, self.checkpoint._folder, self._blank_model(on_device))
        self._warn_before_the_work()

        job = self._job(windows, smooth, on_device)
        with keeping_progress(self.output.folder, self.output.overwrite, job) as folder:
            self.results = Results(folder)
            try:
                blocks, resumed = self._calibrate(windows, smooth, on_device, by_blocks=True)
            except BlockIsRepeated:
                self.smoothed.clear()
                self.shared_ranges = SharedRanges(self.layers, self.values)
                blocks, resumed = self._calibrate(windows, smooth, on_device, by_blocks=False)
            unreached = self._take_results(blocks)
        if smooth and not (self.smoothed or resumed):
            warnings.warn(NOTHING_TO_SMOOTH, stacklevel=3)
        if unreached:
            message = (
                f"No sample reached these layers, which stay unquantized: {titles(unreached)}."
            )
            warnings.warn(message, stacklevel=3)
        self.write(self.export_plan())
        forget_progress(folder)
        tokens = sum(window["input_ids"].numel() for window in windows)
        return CalibrationReport(len(windows), tokens, resumed, tuple(unreached))


def _is_present(device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    is_of_that_kind = accelerator is not None and accelerator.type == device.type
    return is_of_that_kind and (device.index or 0) < torch.accelerator.device_count()
