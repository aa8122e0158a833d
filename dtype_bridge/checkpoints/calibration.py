"""Sets up the calibration of a checkpoint, which holds one block in memory at a time.

A block is one of the model's repeated modules, such as a decoder layer. The source is the
checkpoint that is read. The driver is `models.driver.drive`, which runs the calibration.
"""

import hashlib
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dtype_bridge._compat.torch import tree_leaves
from dtype_bridge.checkpoints.files.writer import OutputFolder
from dtype_bridge.checkpoints.loading import checked_device
from dtype_bridge.checkpoints.pretrained import from_pretrained
from dtype_bridge.checkpoints.reader import own_dtype
from dtype_bridge.checkpoints.readers.architectures import blank_model, is_diffusers
from dtype_bridge.checkpoints.readers.tensor_mapping import Assembly
from dtype_bridge.checkpoints.source import FolderSource
from dtype_bridge.checkpoints.stage_files import stage_files
from dtype_bridge.dtypes.errors import ArgumentError, CheckpointError
from dtype_bridge.dtypes.version import __version__
from dtype_bridge.models.calibration.blockwise import BlockwiseModel
from dtype_bridge.models.calibration.data.samples import CalibrationData, samples_for, token_count
from dtype_bridge.models.driver import Calibration, Outcome
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.plumbing.ranks import Ranks, is_launched
from dtype_bridge.plumbing.tables import titles

_MAX_FLOAT32_PARAMETERS = 2 * 10**9  # A CPU runs a model up to this size in float32: it is quicker.
_DIGEST_DIGITS = 16  # A digest goes into the name of a folder.


@dataclass(frozen=True)
class CalibrationReport:
    samples: int
    tokens: int
    resumed_blocks: int  # Those that an earlier run had finished.
    unreached: tuple[str, ...]  # The layers that stay unquantized, as no sample reached them.

    def __str__(self) -> str:
        tokens = f"{self.tokens:,} tokens in " if self.tokens else ""
        lines = [f"Calibrated on {tokens}{self.samples:,} samples."]
        if self.resumed_blocks:
            lines.append(f"An earlier run had finished {self.resumed_blocks} blocks.")
        if self.unreached:
            lines.append(f"Not reached, and left unquantized: {titles(self.unreached)}.")
        return "\n".join(lines)


def _is_present(device: torch.device) -> bool:
    """Returns whether this machine has the device."""
    if device.type == "cpu":
        return True
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    is_of_that_kind = accelerator is not None and accelerator.type == device.type
    return is_of_that_kind and (device.index or 0) < torch.accelerator.device_count()


def _device_to_use(device: object) -> torch.device:
    """Returns the device that was named, or else this process's GPU, or else the CPU.

    Raises if the machine has no such device.
    """
    chosen = checked_device(device)  # It stays None if none was named.
    if chosen is None and torch.cuda.is_available():
        own_gpu = torch.cuda.current_device()
        if is_launched():  # By torchrun, whose processes take the machine's GPUs in turn.
            own_gpu = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
        chosen = torch.device("cuda", own_gpu)
    chosen = chosen or torch.device("cpu")
    if not _is_present(chosen):
        raise CheckpointError(f"There is no device {chosen} to calibrate on.")
    return chosen


def _fixed_parameters(source: FolderSource, plan: Plan) -> set[str]:
    """Returns the names of the model's tensors that smoothing cannot change.

    Those are the ones that are stacked or rearranged on loading, that are tied, or that are stored
    quantized and are not converted, so that their codes are copied unchanged.
    """
    fixed = set()
    for name, model_tensor in source.targets.items():  # All the model's tensors.
        stored = source.sources[name]  # Which stored tensors make it, and how.
        layer_plan = plan.layers.get(model_tensor.label)  # `label` is its layer's name in a plan.
        is_carried_over = layer_plan is None or layer_plan.scheme is None
        stays_quantized = is_carried_over and stored.stored_names[0] in source.checkpoint._quantized
        is_tied = source.is_tied(model_tensor)
        is_stacked_or_rearranged = stored.assembly is not Assembly.RENAMED
        if is_stacked_or_rearranged or stays_quantized or is_tied:
            fixed.add(name)
    return fixed


class FolderCalibration:
    """The blank model of a checkpoint, with the samples and the device to calibrate it on."""

    def __init__(self, source: FolderSource, data: CalibrationData, device: object) -> None:
        """Builds the model and reads the samples. Raises if it cannot be calibrated from disk.

        The model is blank: its parameters stay on the meta device until their block is loaded.
        `device` is the user's argument, and may be None.
        """
        checkpoint = source.checkpoint
        if is_diffusers(checkpoint.config):
            raise CheckpointError(
                "A diffusers model is calibrated in memory. Load the pipeline, and call "
                "models.convert(pipeline, scheme, calibration=prompts)."
            )
        self._source = source
        self._device = _device_to_use(device)
        model = blank_model(checkpoint.config, own_dtype(checkpoint))
        # The config builds a model, so the source can lack one only because the tensors do not fit.
        source_has_model = source.names is not None
        if not source_has_model:
            raise CheckpointError(f"The tensors of {checkpoint} do not have its config's shapes.")
        # It raises if a tensor of the model is not stored. Those that are left over do no harm.
        source.check_fills(source.targets.values())
        is_small = sum(each.numel() for each in model.parameters()) <= _MAX_FLOAT32_PARAMETERS
        self._model = model.float() if self._device.type == "cpu" and is_small else model
        self._model.config.name_or_path = str(checkpoint._folder)  # Its processor is there.
        try:
            # `_whole_model` is called only if making a sample needs the model's weights.
            self._samples = samples_for(self._model, data, self._whole_model)
        except ArgumentError as error:
            raise CheckpointError(str(error)) from error

    def _whole_model(self) -> Any:
        """Loads the model with all its weights, unlike the blank `self._model`."""
        return from_pretrained(
            self._source.checkpoint._path, dtype=self._model.dtype, device=self._device
        )

    def _digest(self, job: str) -> str:
        """Returns a hash that tells whether an earlier run's results can be reused.

        It covers our version, the config, `job`, the kind of device, the shards' bytes and the
        samples. `job` is the driver's description of the work.
        """
        checkpoint = self._source.checkpoint
        facts = __version__, checkpoint.config, job, self._device.type
        digest = hashlib.sha256(repr(facts).encode())
        for file in checkpoint._shards.files:
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        for tensor in tree_leaves(self._samples):
            if isinstance(tensor, Tensor):
                digest.update(repr((tensor.shape, tensor.dtype)).encode())
                digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:_DIGEST_DIGITS]

    def for_driver(
        self, plan: Plan, smooth: bool, output: OutputFolder, ranks: Ranks
    ) -> Calibration:
        """Returns what `drive` needs to calibrate the model one block at a time.

        Each block's results are saved in a work folder of `output`, so a stopped run can resume.
        """
        has_other_ranks = ranks.size > 1
        blockwise = BlockwiseModel(
            self._model, self._source, self._samples, self._device, has_other_ranks
        )
        return Calibration(
            blockwise.stages(),
            smooth,
            fixed=_fixed_parameters(self._source, plan),
            results=lambda job: stage_files(output, ranks, self._digest(job)),
        )

    def report(self, outcome: Outcome) -> CalibrationReport:
        return CalibrationReport(
            len(self._samples),
            token_count(self._samples),
            outcome.resumed_blocks,
            outcome.unreached,
        )
