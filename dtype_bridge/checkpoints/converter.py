"""convert: from one checkpoint to another, a tensor at a time."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat.torch import children_of, parameters_of
from dtype_bridge.checkpoints.files import companions
from dtype_bridge.checkpoints.files.folder_swap import holds_weights
from dtype_bridge.checkpoints.files.permissions import restrict
from dtype_bridge.checkpoints.files.shards import CheckpointError, errors_about
from dtype_bridge.checkpoints.files.source_files import denoisers_of, located
from dtype_bridge.checkpoints.files.writer import SHARD_BYTES, OutputFolder, write
from dtype_bridge.checkpoints.hf import adapters, kv_cache
from dtype_bridge.checkpoints.hf.architectures import is_diffusers, known_model
from dtype_bridge.checkpoints.hf.expert_stacks import dequantized
from dtype_bridge.checkpoints.hf.export_rules import ExportedTensor, ExportPlan
from dtype_bridge.checkpoints.hf.repacking import repacked
from dtype_bridge.checkpoints.hf.tensor_mapping import (
    Assembly,
    ModelTensor,
    TensorSource,
    match_sources,
    model_tensors,
)
from dtype_bridge.checkpoints.loading import check_fits
from dtype_bridge.checkpoints.publishers.input_scales import input_scale_names, static_input_scale
from dtype_bridge.checkpoints.publishers.weight_layout import FP8
from dtype_bridge.checkpoints.reader import Checkpoint, Value
from dtype_bridge.models.json_files import PathLike, as_path
from dtype_bridge.models.layer_kinds import EMBEDDING, kind_of
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.entries import LayerPlan, as_target
from dtype_bridge.models.plans.hf_config import is_expert, without_block
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.patterns import Pattern, joined, lineage, patterns
from dtype_bridge.models.plans.plan import plan
from dtype_bridge.models.runtime.weight_parts import SharedRanges, rounded
from dtype_bridge.tensors.casts import cast
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import WIDE_FLOATS

# A matrix called "weight" is converted unless its module is named like an embedding, an output
# head or the router of a mixture of experts, or the architecture says that it is no Linear.
_NOT_LINEAR = re.compile(
    r"(?:^|\.)(?:\w*embed\w*|\w*_emb|emb|wte|wpe|shared|\w*_bias|lm_head|head|gate|router(\.\w+)?)$"
)
_MODEL_KEYS = frozenset({"model_type", "architectures", "_class_name", "dtype", "torch_dtype"})
_CONV1D_MODELS = "gpt2", "openai-gpt", "imagegpt"


class MappedTensor(NamedTuple):
    """The model's tensor that a stored tensor goes into, and how that one is made."""

    target: ModelTensor
    source: TensorSource


class SourceCheckpoint:
    """A checkpoint, and what its architecture says of each tensor, where transformers knows it."""

    def __init__(self, checkpoint: Checkpoint, for_vllm: bool = False) -> None:
        self.checkpoint = checkpoint
        self.names: DiskNames | None = None
        self.mapped: dict[str, MappedTensor] = {}  # By the stored name.
        self.tied_ids: set[int] = set()
        self.head: nn.Module | None = None
        model = known_model(checkpoint.config)
        if model is None:
            return
        self.names = DiskNames(model, splits_experts=for_vllm)
        survey = Survey(model)
        targets = {target.name: target for target in model_tensors(survey)}
        for name, source in match_sources(list(targets.values()), self.names, checkpoint).items():
            self.mapped |= dict.fromkeys(source.stored_names, MappedTensor(targets[name], source))
        self.tied_ids = {key for key, holders in survey.holders.items() if len(holders) > 1}
        self.head = model.get_output_embeddings()

    def target_of(self, name: str) -> ModelTensor | None:
        """Returns the model's tensor for a stored one. A part, such as one expert, has none."""
        mapped = self.mapped.get(name)
        return mapped.target if mapped and mapped.source.assembly is Assembly.RENAMED else None

    def obstacle(self, name: str) -> str:
        """Returns why a tensor cannot be written quantized, or "" if it can."""
        mapped = self.mapped.get(name)
        if mapped is None:
            if self.names is None and self.checkpoint.config.get("model_type") in _CONV1D_MODELS:
                return "compressed-tensors holds Linear layers, not a Conv1D"
        elif mapped.source.assembly is Assembly.REARRANGED:
            return "transformers rearranges it"
        elif id(mapped.target.current) in self.tied_ids:
            return "its weight is tied"
        return ""

    def is_converted_by_default(self, name: str) -> bool:
        quantized = self.checkpoint._quantized
        return name in quantized if quantized else self._is_ordinary_linear(name)

    def _is_ordinary_linear(self, name: str) -> bool:
        checkpoint = self.checkpoint
        if (target := self.target_of(name)) is not None:
            is_head = id(target.current) in self.tied_ids or target.module is self.head
            if is_head or kind_of(target.module) in (None, EMBEDDING):
                return False
        path = name.rpartition(".")[0]
        rows = checkpoint.describe(name).shape[0]
        is_token_table = rows == checkpoint.config.get("vocab_size") and path.count(".") < 2
        return not (is_token_table or _NOT_LINEAR.search(path))

    def _expert_flags(self, name: str) -> dict[str, bool] | None:
        """Returns the attributes that mark a module as experts, if this tensor is their stack."""
        target = self.target_of(name)
        if target is None or self.checkpoint.describe(name).shape != target.current.shape:
            return None
        kind = kind_of(target.module)
        if kind is None or not kind.batch_dims or target.attribute not in kind.weights:
            return None
        return {
            "is_transposed": kind.in_axis == 1,
            "has_gate": "up_proj" not in kind.weights,
            "has_bias": False,
        }

    def values_like(self, name: str) -> Value:
        """Returns a tensor on the meta device. FP8 with no scale counts as the values it holds."""
        like = self.checkpoint.describe(name)
        is_plain_fp8 = isinstance(like, Tensor) and like.dtype in FP8
        return _meta_tensor(like.shape, self.checkpoint._dtype) if is_plain_fp8 else like

    def _is_asked_for(self, name: str, overrides: list[Pattern]) -> bool:
        """Returns whether an override reaches a Linear that a quantized source left unquantized."""
        modules = lineage(name)[:-1]
        is_covered = any(pattern.matches(module) for pattern in overrides for module in modules)
        return is_covered and self._is_ordinary_linear(name)

    def outline_name(self, name: str) -> str:
        """A stack of experts is known by its attribute, which some families rename on disk."""
        target = self.target_of(name)
        if target is None or name.endswith(target.attribute) or not self._expert_flags(name):
            return name
        return target.name

    def outline(self, overrides: list[Pattern]) -> nn.Module:
        """Returns a meta model with the checkpoint's own names, for `models.plan` to decide on."""
        root = nn.Module()
        for name in self.checkpoint:
            like = self.values_like(name)
            path, _, leaf = self.outline_name(name).rpartition(".")
            layer = root
            for child_name in path.split(".") if path else ():
                layer = children_of(layer).setdefault(child_name, nn.Module())
            if like.dtype not in WIDE_FLOATS:
                continue
            if leaf == "weight" and like.ndim == 2:
                is_linear = self.is_converted_by_default(name) or self._is_asked_for(
                    name, overrides
                )
                layer.__class__ = nn.Linear if is_linear else nn.Embedding
            elif flags := self._expert_flags(name):
                vars(layer).update(flags)
            else:
                continue
            parameters_of(layer)[leaf] = nn.Parameter(_meta_tensor(like.shape, like.dtype))
        return root


def _meta_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


class Converter:
    """Decides what becomes of each tensor of a checkpoint. `options` are those of `models.plan`."""

    def __init__(self, root: Path, output: OutputFolder, scheme: object, **options: Any) -> None:
        self.root = root
        self.output = output
        self.target = as_target(scheme)
        self.checkpoint = Checkpoint(root / output.subfolder)
        other_denoisers = denoisers_of(root)[1:]
        self.companions = companions.companions_of(self.checkpoint, root, other_denoisers)
        companions.check_apart(self.checkpoint, self.companions, output.folder)
        self.options = options
        if self.checkpoint._shards.files[0].name == adapters.WEIGHTS:
            raise CheckpointError(
                f"{root} is a peft adapter. Convert its base model, or merge it first."
            )
        if isinstance(self.target, torch.dtype) and options["activations"] is not None:
            raise CheckpointError("compressed-tensors has no quantized inputs on a plain weight.")
        self.source = SourceCheckpoint(self.checkpoint, output.for_vllm)
        overrides = options.get("overrides")
        outline = self.source.outline(patterns(overrides if isinstance(overrides, Mapping) else ()))
        self.plan = plan(outline, self.target, **options)
        entries = self.plan.layers.values()
        stored_names = {self.source.outline_name(name): name for name in self.checkpoint}
        self.layers = {stored_names[joined(entry.module, entry.weight)]: entry for entry in entries}
        self.shared_ranges = SharedRanges(self.layers, self._values)
        self.skipped = set(self.plan.skipped)
        self.dropped_input_scales: list[str] = []

    def _values(self, name: str) -> Tensor:
        values = dequantized(self.checkpoint[name], torch.float32)
        return values.float() if values.dtype in FP8 else values

    def _quantize(self, name: str, entry: LayerPlan) -> QuantizedTensor:
        with errors_about(name):
            shared, q = self.shared_ranges.of(name), None
            if shared is None and name in self.checkpoint._quantized:
                q = repacked(self.checkpoint[name], entry.scheme)
            if q is None:
                q = rounded(self._values(name), entry, shared)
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
        """Returns the source's static scale if the inputs keep their scheme, or else drops it."""
        choice = self.checkpoint._choice(name) if name in self.checkpoint._quantized else {}
        if activations and choice.get("static") and choice["activations"] == activations:
            return static_input_scale(self.checkpoint, [name], activations)
        if choice:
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
        activations = None
        if entry and entry.is_quantized:
            like = rounded(_meta_tensor(like.shape, values_like.dtype), entry, None)
            make = functools.partial(self._quantize, name, entry)
            activations = entry.activations
        elif dtype := self._plain_dtype(name, values_like):
            like = _meta_tensor(like.shape, dtype)
            make = functools.partial(self._cast, name, dtype)
        elif isinstance(like, QuantizedTensor):
            activations = self.checkpoint._choice(name).get("activations")
        return ExportedTensor(
            kv_cache.usual_name(name),
            like,
            make,
            make_unquantized,
            memory_name=None if target is None else target.name,
            layer=None if target is None else target.module,
            activations=activations,
            input_scale=self._input_scale(name, activations),
            obstacle=self.source.obstacle(name),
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
                like = _meta_tensor(mapped.target.current.shape, tensor.like.dtype)
                make = functools.partial(self._cast, mapped.target.name, like.dtype, mapped.source)
                yield ExportedTensor(names.on_disk(mapped.target.name), like, make)

    def _caveats(self, tensors: list[ExportedTensor]) -> Iterator[str]:
        if self.dropped_input_scales:
            example = self.dropped_input_scales[0]
            yield f"Static input scales, such as {example}, are not carried over."
        if isinstance(self.plan.scheme, torch.dtype):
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

    def export_plan(self) -> ExportPlan:
        """Returns what to write, and warns of what is lost. Raises if nothing is converted."""
        checkpoint = self.checkpoint
        tensors = self._exported_tensors()
        config = without_block(checkpoint.config)
        export = ExportPlan(tensors, self.source.names, config, by_class=True)
        nothing_planned = not any(tensor.group for tensor in tensors)
        only_dequantizes = checkpoint._quantized and not export.quantization_config
        if (nothing_planned or only_dequantizes) and not isinstance(self.target, torch.dtype):
            cause = f"{checkpoint._path} has no Linear weight left to convert."
            raise CheckpointError(" ".join([cause, *export.notes]))
        export.notes += self._caveats(tensors)
        export.warn()
        companions.warn_of_left_out(self.companions)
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
        for name in denoisers_of(self.root)[1:]:
            convert(self.root / name, draft / name, self.target, across_ranks=False, **self.options)

    def write(self, export: ExportPlan) -> None:
        checkpoint = self.checkpoint
        config = without_block(checkpoint.config)
        if not checkpoint._path.is_dir() and _MODEL_KEYS.isdisjoint(config):
            config = {}  # It lies beside the file, and belongs to something else.
        if isinstance(self.target, torch.dtype) and not is_diffusers(config):
            dtype_keys = (config.keys() & {"dtype", "torch_dtype"}) or {"dtype"}
            config |= dict.fromkeys(dtype_keys, str(self.target).removeprefix("torch."))
        kv_scheme = kv_cache.scheme_of(checkpoint._quantization_config or {})
        if export.quantization_config and kv_scheme:
            export.quantization_config["kv_cache_scheme"] = kv_scheme
        job = repr(([file.resolve() for file in checkpoint._shards.files], self.layers))
        output = self.output._replace(job=job)
        notes = adapters.note(adapters.listed(checkpoint._folder))
        write(output, export.tensors, config, export.quantization_config, self._add_files, notes)


def convert(
    source: PathLike,
    destination: PathLike,
    scheme: object,
    skip: Iterable[str] | str | None = (),
    scale_rule: str | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    activations: object = None,
    groups: Iterable[Sequence[str]] = (),
    share_fused: bool = True,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
    across_ranks: bool = True,
    for_vllm: bool = False,
) -> None:
    """Rewrites a checkpoint in a scheme or a plain dtype, holding one output shard at a time.

    The source is a file, a folder or a hub name. The options are those of `models.plan`. Under
    torchrun or torch.distributed, every rank calls it and they share out the shards. `for_vllm`
    also quantizes the experts of the families that transformers cannot load so.
    """
    root = located(source)
    output = OutputFolder(
        as_path(destination), overwrite, shard_bytes, across_ranks, denoisers_of(root)[0], for_vllm
    )
    converter = Converter(
        root,
        output,
        scheme,
        skip=skip,
        scale_rule=scale_rule,
        overrides=overrides,
        activations=activations,
        groups=groups,
        share_fused=share_fused,
    )
    converter.write(converter.export_plan())
