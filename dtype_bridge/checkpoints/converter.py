"""Decides what becomes of each tensor of a checkpoint, and writes the result."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.checkpoints.files import companions
from dtype_bridge.checkpoints.files.folder_swap import holds_weights
from dtype_bridge.checkpoints.files.permissions import restrict
from dtype_bridge.checkpoints.files.writer import OutputFolder, write
from dtype_bridge.checkpoints.loading import check_fits
from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.checkpoints.readers import adapters, kv_cache
from dtype_bridge.checkpoints.readers.architectures import is_diffusers
from dtype_bridge.checkpoints.readers.export_rules import GROUPED_ROWS, ExportedTensor, ExportPlan
from dtype_bridge.checkpoints.readers.repacking import repacked
from dtype_bridge.checkpoints.readers.tensor_mapping import (
    Assembly,
    TensorSource,
)
from dtype_bridge.checkpoints.source import SourceCheckpoint, meta_tensor
from dtype_bridge.checkpoints.stored_plan import stored_plan
from dtype_bridge.dtypes.errors import CheckpointError, errors_about
from dtype_bridge.layouts import convolutions
from dtype_bridge.layouts.config import LayerConfig, is_expert, without_block
from dtype_bridge.layouts.input_scales import input_scale_names, static_input_scale
from dtype_bridge.layouts.stored import Value, dequantized
from dtype_bridge.layouts.weight_layout import FP8
from dtype_bridge.models.layers.activations import fixed_scales
from dtype_bridge.models.layers.kv_cache import scales_for
from dtype_bridge.models.layers.rounding import SharedRanges, rounded
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.plumbing.module_names import joined, lineage
from dtype_bridge.tensors.casts import cast
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import WIDE_FLOATS

_MODEL_KEYS = frozenset({"model_type", "architectures", "_class_name", "dtype", "torch_dtype"})


class Converter:
    """Converts a checkpoint, or some parts of a pipeline. `options` are those of `models.plan`."""

    def __init__(
        self,
        root: Path,
        output: OutputFolder,
        scheme: Plan | object,
        other_parts: Sequence[str] = (),
        cache_scheme: object = None,
        **options: Any,
    ) -> None:
        """`output.subfolder` names the first part of a pipeline, and `other_parts` the rest."""
        self.root = root
        self.output = output
        self.scheme = scheme
        self.other_parts = other_parts
        self.checkpoint = Checkpoint(root / output.subfolder, undoes_rotations=True)
        self.companions = companions.companions_of(self.checkpoint, root, other_parts)
        companions.check_apart(self.checkpoint, self.companions, output.folder)
        self.options = options
        if self.checkpoint._shards.files[0].name == adapters.WEIGHTS:
            raise CheckpointError(
                f"{root} is a peft adapter. Convert its base model, or merge it first."
            )
        self.source = SourceCheckpoint(self.checkpoint, output.for_vllm)
        self.plan = stored_plan(self.source, scheme, cache_scheme, options)
        self.is_plain_dtype = isinstance(self.plan.scheme, torch.dtype)
        if self.is_plain_dtype and self.plan.activations is not None:
            raise CheckpointError("compressed-tensors has no quantized inputs on a plain weight.")
        stored_names = {self.source.outline_name(name): name for name in self.checkpoint}
        entries = self.plan.layers.values()
        self.layers = {stored_names[joined(entry.module, entry.weight)]: entry for entry in entries}
        self.caches = dict(self.plan.caches)
        self.warned: set[str] = set()
        self.shared_ranges = SharedRanges(self.layers, self.values)
        self.skipped = set(self.plan.skipped)
        self.dropped_input_scales: list[str] = []

    def values(self, name: str) -> Tensor:
        values = dequantized(self.checkpoint[name], torch.float32)
        return values.float() if values.dtype in FP8 else values

    def _quantize(self, name: str, entry: LayerPlan) -> QuantizedTensor:
        with errors_about(name):
            shared, q = self.shared_ranges.of(name), None
            if shared is None and name in self.checkpoint._quantized and not entry.rotate:
                q = repacked(self.checkpoint[name], entry.scheme)
            if q is None:
                q = rounded(self.values(name), entry, shared)
            return q._with(dtype=entry.dtype)

    def _cast(self, name: str, dtype: torch.dtype, source: TensorSource | None = None) -> Tensor:
        fetch = self.checkpoint.__getitem__
        value = fetch(name) if source is None else source.assemble(fetch)
        check_fits(name, value, dtype)
        return cast(dequantized(value, dtype), dtype)

    def _plain_dtype(self, name: str, like: Value) -> torch.dtype | None:
        """Returns the dtype that a tensor is cast to, or None if it is not cast."""
        entry = self.layers.get(name)
        target = None if entry is None else entry.scheme
        if target is None and self.skipped.isdisjoint(lineage(name)) and like.dtype in WIDE_FLOATS:
            path, _, leaf = name.rpartition(".")
            is_planned_bias = leaf == "bias" and path in self.plan.layers
            if like.ndim > 1 or is_planned_bias:
                target = self.plan.scheme
        return target if isinstance(target, torch.dtype) else None

    def _input_scale(self, name: str, activations: Scheme | None) -> dict[str, Tensor]:
        """Returns the plan's static scale, or the source's if the inputs stay as they are."""
        entry = self.layers.get(name)
        if activations and entry and entry.is_static and entry.input_range:
            return fixed_scales(activations, entry.input_range)
        choice = (
            self.checkpoint._choice(name) if name in self.checkpoint._quantized else LayerConfig()
        )
        keeps_rotation = choice.rotate == (entry and entry.rotate)
        if activations and choice.static and choice.activations == activations and keeps_rotation:
            return static_input_scale(self.checkpoint, [name], activations)
        if name in self.checkpoint._quantized:
            self.dropped_input_scales += input_scale_names(self.checkpoint, name).values()
        return {}

    def _exported(self, name: str) -> ExportedTensor:
        """Returns what a stored tensor becomes: it is quantized, cast or copied."""
        like = self.checkpoint.describe(name)
        entry = self.layers.get(name)
        values_like = self.source.values_like(name)
        target = self.source.target_of(name)
        make: Callable[[], Value] = functools.partial(self.checkpoint.__getitem__, name)
        make_unquantized = functools.partial(self._cast, name, values_like.dtype)
        activations = rotate = None
        obstacle = self.source.obstacle(name)
        if entry and entry.is_quantized:
            like = rounded(meta_tensor(like.shape, values_like.dtype), entry, None)
            make = functools.partial(self._quantize, name, entry)
            activations, rotate = entry.activations, entry.rotate
            obstacle = GROUPED_ROWS if entry.held_groups > 1 else obstacle
        elif dtype := self._plain_dtype(name, values_like):
            like = meta_tensor(like.shape, dtype)
            make = functools.partial(self._cast, name, dtype)
        elif isinstance(like, QuantizedTensor):
            activations = self.checkpoint._choice(name).activations
        return ExportedTensor(
            kv_cache.usual_name(name),
            like,
            make,
            make_unquantized,
            memory_name=None if target is None else target.name,
            layer=None if target is None else target.module,
            activations=activations,
            input_scale=self._input_scale(name, activations),
            rotate=rotate,
            obstacle=obstacle,
        )

    def _restacked(self, tensors: list[ExportedTensor]) -> Iterator[ExportedTensor]:
        """Stacks experts that are stored apart only while they are quantized, as Llama 4's are."""
        names = self.source.names
        if names is None or names.has_stacks or any(tensor.group for tensor in tensors):
            yield from tensors
            return
        for tensor in tensors:
            mapped = self.source.mapped.get(tensor.name)
            if mapped is None or mapped.source.assembly is not Assembly.STACKED:
                yield tensor
            elif tensor.name == mapped.source.stored_names[0]:
                like = meta_tensor(mapped.target.current.shape, tensor.like.dtype)
                make = functools.partial(self._cast, mapped.target.name, like.dtype, mapped.source)
                yield ExportedTensor(names.on_disk(mapped.target.name), like, make)

    def _caveats(self, tensors: list[ExportedTensor]) -> Iterator[str]:
        if self.dropped_input_scales:
            example = self.dropped_input_scales[0]
            yield f"Static input scales, such as {example}, are not carried over."
        if self.is_plain_dtype:
            return
        for tensor in tensors:
            is_stack = tensor.like.ndim == 3 and (tensor.is_stack or is_expert(tensor.name))
            if is_stack and not tensor.group and tensor.name not in self.layers:
                if self.source.names:
                    reason = "transformers cannot load them quantized"
                else:
                    reason = "transformers is needed, and has to know the model"
                yield f"Stacked experts, such as {tensor.name}, stay unquantized: {reason}."
                return

    def _exported_tensors(self) -> list[ExportedTensor]:
        input_scales: set[str] = set()  # These are written with their weights, if at all.
        for weight in self.checkpoint._quantized:
            input_scales.update(input_scale_names(self.checkpoint, weight).values())
        tensors = [self._exported(name) for name in self.checkpoint if name not in input_scales]
        return list(self._restacked(tensors))

    def _cache_scales(self) -> dict[str, Tensor]:
        """Returns the scales of the plan's KV caches, by their names on disk."""
        names = self.source.names
        return {
            (names.on_disk if names else str)(joined(attention, key)): scale
            for attention, cache in self.caches.items()
            for key, scale in scales_for(attention, cache).items()
        }

    def export_plan(self) -> ExportPlan:
        """Returns what to write, and warns of what is lost. Raises if nothing is converted."""
        checkpoint = self.checkpoint
        cache_scales = self._cache_scales()
        tensors = [tensor for tensor in self._exported_tensors() if tensor.name not in cache_scales]
        tensors += [
            ExportedTensor(name, scale, scale.clone) for name, scale in cache_scales.items()
        ]
        config = without_block(checkpoint.config)
        export = ExportPlan(tensors, self.source.names, config, by_class=True)
        nothing_planned = not any(tensor.group for tensor in tensors)
        only_dequantizes = checkpoint._quantized and not export.quantization_config
        if (nothing_planned or only_dequantizes) and not self.is_plain_dtype:
            cause = f"{checkpoint._path} has no Linear weight left to convert."
            raise CheckpointError(" ".join([cause, *export.notes]))
        export.notes += self._caveats(tensors)
        kv_scheme = (
            kv_cache.scheme_for(cache_scales) if cache_scales else kv_cache.scheme_of(checkpoint)
        )
        if export.quantization_config or cache_scales:
            export.add_kv_cache(kv_scheme)
        export.notes = [note for note in export.notes if note not in self.warned]
        export.warn()
        self.warned.update(export.notes)
        return export

    def _add_files(self, draft: Path) -> None:
        """Adds all but this model's weights and config, and keeps private what was private."""
        checkpoint, written = self.checkpoint, draft / self.output.subfolder
        for file in written.iterdir():
            is_weights = holds_weights(file.name)
            originals = checkpoint._shards.files if is_weights else [checkpoint._folder / file.name]
            for original in filter(Path.exists, [*originals, checkpoint._folder, self.root]):
                restrict(file, original)
        restrict(written, checkpoint._folder)
        restrict(draft, self.companions.root)
        companions.copy(self.companions, self.output.folder, draft)
        for name in self.other_parts:
            output = OutputFolder(draft / name, shard_bytes=self.output.shard_bytes)
            part = Converter(self.root / name, output, self.scheme, **self.options)
            part.write(part.export_plan())

    def write(self, export: ExportPlan) -> None:
        checkpoint = self.checkpoint
        config = without_block(checkpoint.config)
        if not checkpoint._path.is_dir() and _MODEL_KEYS.isdisjoint(config):
            config = {}  # It lies beside the file, and belongs to something else.
        if self.is_plain_dtype and not is_diffusers(config):
            dtype_keys = (config.keys() & {"dtype", "torch_dtype"}) or {"dtype"}
            config |= dict.fromkeys(dtype_keys, str(self.plan.scheme).removeprefix("torch."))
        companions.warn_of_left_out(self.companions)
        job = repr(([file.resolve() for file in checkpoint._shards.files], self.layers))
        output = self.output._replace(job=job)
        notes = adapters.note(adapters.listed(checkpoint._folder)) | {
            convolutions.SECTION: export.convolutions
        }
        write(output, export.tensors, config, export.quantization_config, self._add_files, notes)
