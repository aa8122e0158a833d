"""A folder as the sink of a conversion.

A sink takes the result of a conversion. An `ExportPlan` decides how each tensor is stored, and
dequantizes those that the layout cannot hold. Our notes are dtype_bridge.json, but the `notes` of
an `ExportPlan` are warnings for the user.
"""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.checkpoints.files.folder_swap import check_free
from dtype_bridge.checkpoints.files.writer import OutputFolder, write
from dtype_bridge.checkpoints.readers import adapters, kv_cache
from dtype_bridge.checkpoints.readers.export_rules import ExportPlan, ServingWarning
from dtype_bridge.checkpoints.readers.exported import ExportedTensor
from dtype_bridge.checkpoints.readers.obstacles import TRANSFORMERS_CONVOLUTION
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts import conv1d, convolutions
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.sources import Conversion
from dtype_bridge.tensors.storage import format_of


class FolderContents(NamedTuple):
    """All that a model or a checkpoint has to be written with."""

    tensors: list[ExportedTensor]
    names: DiskNames | None
    config: dict[str, Any] | None  # None keeps the one that is in the folder.
    add_files: Callable[[Path], None]  # To the folder's draft.
    cache_scales: Mapping[str, Tensor]  # By their names on disk.
    compute: Mapping[str, torch.dtype]  # By the names of weights in the model.
    adapters: dict[str, bool]  # Whether each is active.
    caveats: list[str]
    kv_cache_scheme: object = None  # Of scales that are among the tensors.
    targets_by_class: bool = False  # As in ExportPlan.
    is_for_sentences: bool = False  # Whether sentence-transformers will load it.


def _refuse_if_mostly_unquantized(
    plan: Plan, writable: Collection[str], unwritable: Collection[str], causes: Sequence[str]
) -> None:
    """Raises if over half of the weights' elements that were to be converted cannot be.

    `writable` and `unwritable` name the plan's layers that the folder can and cannot hold
    converted. Convolutions that the plan left out, because transformers loads them only
    unquantized, count as unwritable too. `causes` are sentences for the error that say why the
    layers are unwritable.
    """

    def count_elements(names: Iterable[str]) -> int:
        entries = [plan.layers[name] for name in names]
        # A weight that is tied to another layer's is counted once, under that layer.
        return sum(math.prod(entry.shape) for entry in entries if entry.tied_to is None)

    conv_layers = [
        name for name, entry in plan.layers.items() if entry.reason == TRANSFORMERS_CONVOLUTION
    ]
    unconverted_count = count_elements([*unwritable, *conv_layers])
    converted_count = count_elements(writable)
    quantizes_any = any(plan.layers[name].is_quantized for name in writable)
    if not quantizes_any:  # A cast to a plain dtype is never refused.
        return
    if unconverted_count <= converted_count:  # At least half is converted.
        return
    if conv_layers:
        causes = [*causes, f"{conv_layers[0]} is {TRANSFORMERS_CONVOLUTION}."]
    unconverted_share = unconverted_count / (unconverted_count + converted_count)
    raise CheckpointError(
        f"{unconverted_share:.0%} of the values that were asked for would stay "
        f"unquantized. {' '.join(causes)} To convert the rest all the same, skip those layers. To "
        "quantize them as the model loads, use quantization_config=DTypeBridgeConfig(...)."
    )


class FolderSink:
    """Writes a folder. `contents_of` says what the source becomes under a conversion."""

    def __init__(
        self, output: OutputFolder, contents_of: Callable[[Plan, Conversion], FolderContents]
    ) -> None:
        self._output = output
        self._contents_of = contents_of
        self._warned: set[str] = set()

    def _export_plan(self, contents: FolderContents) -> ExportPlan:
        """Returns the tensors and config to write. New KV cache scales replace the source's."""
        scales = contents.cache_scales
        tensors = [tensor for tensor in contents.tensors if tensor.name not in scales]
        tensors += [ExportedTensor(name, scale, scale.clone) for name, scale in scales.items()]
        export = ExportPlan(
            tensors,
            contents.names,
            contents.config or {},
            by_class=contents.targets_by_class,
            is_wrapped=bool(contents.adapters) or contents.is_for_sentences,
        )
        # The config gets the KV cache's scheme: that of the new scales, or else the source's.
        if scales:
            export.add_kv_cache(kv_cache.scheme_for(scales))
        elif export.quantization_config:  # The source's scales are copied, and so is its scheme.
            export.add_kv_cache(contents.kv_cache_scheme)
        return export

    def _warn(self, export: ExportPlan, contents: FolderContents) -> None:
        """Warns of each note of the export and each caveat that has not been warned of yet.

        Both `unwritable` and `write` call this, mostly with the same messages.
        """
        categories: dict[str, type[Warning]] = dict.fromkeys(export.serving_notes, ServingWarning)
        categories |= dict.fromkeys(export.notes + contents.caveats, UserWarning)
        for note, category in categories.items():
            if note not in self._warned:
                self._warned.add(note)
                warnings.warn(note, category, stacklevel=4)

    def unwritable(self, plan: Plan, conversion: Conversion) -> Collection[str]:
        """Returns the names of the layers that the folder cannot hold converted. Writes nothing.

        Raises if the folder may not be written, if no layer can be converted, or if most of the
        weights' elements would stay unquantized. It also gives the export's warnings.
        """
        check_free(self._output.folder, self._output.overwrite)
        contents = self._contents_of(plan, conversion)
        export = self._export_plan(contents)
        # The plan's layers that stay converted, and are not dequantized to suit the layout.
        writable = {
            tensor.plan_name  # It is None for a tensor that the conversion does not change.
            for tensor in contents.tensors
            if tensor.plan_name is not None and tensor.name not in export.dequantized_names
        }
        if not writable:
            cause = "The checkpoint has no Linear weight left to convert."
            raise CheckpointError(" ".join([cause, *export.notes]))
        unwritable = conversion.layers.keys() - writable
        _refuse_if_mostly_unquantized(plan, writable, unwritable, export.obstacle_notes)
        self._warn(export, contents)
        return unwritable

    def write(self, plan: Plan, conversion: Conversion) -> None:
        """Writes the folder with its config and our notes, after any warnings not given yet."""
        contents = self._contents_of(plan, conversion)
        export = self._export_plan(contents)
        self._warn(export, contents)
        quantization = export.quantization_config
        # What dtype_bridge.json records: the dtype that each layer multiplies in, the quantized
        # convolutions and Conv1D weights, and the adapters.
        notes: dict[str, object] = {
            "compute": {name: format_of(dtype).name for name, dtype in contents.compute.items()},
            convolutions.SECTION: export.convolutions,
            conv1d.SECTION: export.conv1d_names,
            **adapters.note(contents.adapters),
        }
        # Only a quantized tensor has a config group. The reader falls back on this dtype for them
        # if there is none in config.json.
        if quantized := [tensor.like for tensor in contents.tensors if tensor.group]:
            notes["dtype"] = format_of(quantized[0].dtype).name
        # Ranks that share the work must agree on the layers' plans too.
        output = self._output._replace(job=repr((self._output.job, conversion.layers)))
        write(output, export.tensors, contents.config, quantization, contents.add_files, notes)
