"""save: a model to a folder that its own library and vLLM can load."""

import functools
import json
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.distributed import is_dtensor
from dtype_bridge._compat.torch import own_tensors, unsaved_buffer_names
from dtype_bridge.checkpoints.files import companions
from dtype_bridge.checkpoints.files.folder_swap import MORE_TEMPLATES, TOKENIZER_FILES, drafting
from dtype_bridge.checkpoints.files.source_files import cached_folder
from dtype_bridge.checkpoints.files.writer import SHARD_BYTES, OutputFolder, write
from dtype_bridge.checkpoints.readers import adapters, kv_cache
from dtype_bridge.checkpoints.readers.export_rules import GROUPED_ROWS, ExportedTensor, ExportPlan
from dtype_bridge.checkpoints.readers.part_dtypes import note_dtypes
from dtype_bridge.checkpoints.readers.tensor_mapping import ModelTensor, model_tensors
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts import convolutions
from dtype_bridge.layouts.config import without_block
from dtype_bridge.models import pipelines
from dtype_bridge.models.layers.kv_cache import scales_of
from dtype_bridge.models.layers.storage import StoredWeight, plans_of
from dtype_bridge.models.layers.whole_tensors import WholeTensors
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.entries import target_name
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.static.replay import SCRIPT
from dtype_bridge.models.subclasses import RECIPE_SETTINGS
from dtype_bridge.plumbing.json_files import PathLike, as_path
from dtype_bridge.plumbing.module_names import joined, shown
from dtype_bridge.tensors.views.shapes import retiled


def _outline(layer: nn.Module) -> dict[str, Tensor]:
    """Returns meta tensors with the whole shapes of the layer's own."""
    return {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        for name, tensor in own_tensors(layer).items()
    }


def _exported(
    tensor: ModelTensor, whole: WholeTensors, names: DiskNames, tied: list[ModelTensor]
) -> ExportedTensor:
    """Returns what to write for a tensor. `tied` is all that share its values, itself too."""
    layer, current = tensor.module, tensor.current
    memory_name = names.bare(tensor.name)
    disk_name = names.on_disk(memory_name)
    if not isinstance(current, StoredWeight):
        like = _outline(layer)[tensor.attribute]
        read = functools.partial(whole.__getitem__, tensor.attribute)
        return ExportedTensor(disk_name, like, read, memory_name=memory_name, layer=layer)
    entry = current.entry
    # An earlier version's plan may give static scales to a layer that calibration never called.
    is_unreached = entry.is_static and not current.input_names
    is_linear = [isinstance(other.module, nn.Linear) for other in tied]
    is_tied_across_kinds = any(is_linear) and not all(is_linear)
    obstacle = "its weight is an embedding's too" if is_tied_across_kinds else ""
    if entry.held_groups > 1:
        obstacle = GROUPED_ROWS
    return ExportedTensor(
        disk_name,
        like=current.quantized(_outline(layer)).unswizzle(),
        make=lambda: retiled(current.quantized(whole), None),
        make_unquantized=functools.partial(whole.ordinary, tensor.attribute),
        memory_name=memory_name,
        layer=layer,
        activations=None if is_unreached else entry.activations,
        input_scale=current.input_scales(whole),
        rotate=entry.rotate,
        obstacle=obstacle,
    )


def _rearranged(tensors: list[ExportedTensor], names: DiskNames) -> Iterator[ExportedTensor]:
    """Applies what transformers does besides renaming as it saves. It needs unquantized values."""
    to_rearrange = {}
    for tensor in tensors:
        name = tensor.memory_name
        assert name is not None and tensor.layer is not None
        is_split = tensor.is_stack and names.expert_layers(name, tensor.layer) is not None
        if is_split or names.reverse_converter(name) is None:
            yield tensor
            continue
        to_rearrange[name] = tensor.unquantized().make()
        if tensor.group:
            message = f"{name}: written dequantized, as transformers rearranges it."
            warnings.warn(message, stacklevel=4)
    if to_rearrange:
        for disk_name, values in hf.as_saved(names.model, to_rearrange).items():
            yield ExportedTensor(disk_name, values, values.detach)


def _is_sharded(model: nn.Module) -> bool:
    return any(map(is_dtensor, model.parameters()))


def _readers(survey: Survey) -> dict[nn.Module, WholeTensors]:
    """Offloaded tensors are read as they are written. Shards are gathered now, by every rank."""
    readers = {}
    for path, module in survey.modules.items():
        readers[module] = survey.tensors(module).with_shards_gathered()
        for name, tensor in own_tensors(module).items():
            is_saved = name not in unsaved_buffer_names(module)
            if is_saved and tensor.is_meta and module not in survey.places:
                raise CheckpointError(f"{joined(path, name)} holds no values to save.")
    return readers


def _exported_tensors(
    survey: Survey, names: DiskNames, readers: dict[nn.Module, WholeTensors]
) -> list[ExportedTensor]:
    ties: dict[int, list[ModelTensor]] = defaultdict(list)
    for tensor in model_tensors(survey):
        if not (names.has_adapters and survey.in_adapter(tensor.name)):
            ties[tensor.identity].append(tensor)
    exported = []
    for tied in ties.values():
        # A tied weight is written once, under its first name. A quantized one is written under
        # every name, because loaders do not tie quantized layers.
        first, *others = [_exported(each, readers[each.module], names, tied) for each in tied]
        exported.append(first)
        if first.group and not first.obstacle:
            exported += others
    return sorted(_rearranged(exported, names), key=lambda tensor: tensor.name)


def _unsaved_features(survey: Survey) -> Iterator[str]:
    """Yields a warning for each thing that the model does and a checkpoint cannot express."""
    for name, module in survey.modules.items():
        if SCRIPT in vars(module) and vars(module)[SCRIPT].operators:
            yield f"Quantized functional operators, as in {shown(name)}, are not written."
        settings = vars(module).get(RECIPE_SETTINGS)
        if settings is not None and settings.recipe.gradient is None:
            yield (
                f"Layers in quantization-aware training, such as {shown(name)}, are written "
                "unquantized. To quantize them, call models.convert first."
            )
        if any(entry.activations and not entry.is_quantized for entry in plans_of(module).values()):
            yield f"Quantized inputs on a plain weight, as in {shown(name)}, are not written."


def _config(model: Any) -> dict[str, Any] | None:
    if hasattr(getattr(model, "config", None), "to_diff_dict"):  # A transformers model.
        config = json.loads(model.config.to_json_string())
        config["architectures"] = [type(model).__name__]
        config["dtype"] = str(model.dtype).removeprefix("torch.")
        return without_block(config)
    if hasattr(model, "to_json_string") and hasattr(model, "config_name"):  # A diffusers model.
        return without_block(json.loads(model.to_json_string()))
    return None


def _add_tokenizer(model: Any, folder: Path, draft: Path) -> None:
    """Copies it from where the model was loaded, unless the folder has one already."""
    name_or_path = getattr(getattr(model, "config", None), "name_or_path", None)
    has_one = any(TOKENIZER_FILES.fullmatch(path.name) for path in folder.glob("*"))
    if has_one or not name_or_path or (origin := cached_folder(name_or_path)) is None:
        return
    files = [path for path in sorted(origin.iterdir()) if path.is_file()]
    files = list(filter(companions.is_for_preprocessing, files))
    files += [*(origin / MORE_TEMPLATES).glob("*.jinja"), *companions.code_of(origin)]
    own = [path.relative_to(origin) for path in files]
    companions.copy(companions.Companions(origin, own, []), folder, draft)


def _save_pipeline(pipeline: Any, folder: Path, overwrite: bool, shard_bytes: int) -> None:
    """The parts that are not converted are saved by their own libraries."""
    with drafting(folder, overwrite) as draft:
        pipeline.save_config(draft)
        note_dtypes(draft, pipelines.modules_of(pipeline))
        for name, part in pipeline.components.items():
            if isinstance(part, nn.Module) and any(map(plans_of, part.modules())):
                save(part, draft / name, shard_bytes=shard_bytes)
            elif part is not None:
                part.save_pretrained(draft / name)


def save(
    model: Any,
    folder: PathLike,
    *,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
    for_vllm: bool = False,
) -> None:
    """Writes the model in the compressed-tensors layout. It is there whole or not at all.

    With `overwrite`, the files of an old checkpoint are replaced, and all others are left alone.
    `for_vllm` keeps the experts quantized in the families that transformers cannot load so.
    `model` may be a diffusers pipeline. If it is sharded, every rank has to make the call.
    """
    if pipelines.is_pipeline(model):
        _save_pipeline(model, as_path(folder), overwrite, shard_bytes)
        return
    survey, names = Survey(model), DiskNames(model, splits_experts=for_vllm)
    classes = {type(module) for module in survey.aliases}
    if any(cls.get_extra_state is not nn.Module.get_extra_state for cls in classes):
        raise CheckpointError(
            "The model has extra state, which safetensors cannot hold. Use its state_dict."
        )
    config = _config(names.model)
    adapter_states = adapters.of_model(model) if names.has_adapters else {}
    cache_scales = {
        names.on_disk(joined(path, key)): scale
        for module, (path, *_) in survey.aliases.items()
        for key, scale in scales_of(module).items()
    }
    readers = _readers(survey)
    tensors = _exported_tensors(survey, names, readers)
    tensors += [ExportedTensor(name, scale, scale.detach) for name, scale in cache_scales.items()]
    export = ExportPlan(tensors, names, config or {}, by_class=False)
    export.add_kv_cache(kv_cache.scheme_for(cache_scales) if cache_scales else None)
    if first_unsaved := next(_unsaved_features(survey), None):
        export.notes.append(first_unsaved)
    export.warn()
    quantization = export.quantization_config
    if adapter_states and quantization and len(quantization.get("config_groups", ())) == 1:
        quantization["dequantize"] = True  # Or peft casts the adapter to the dtype of the codes.
    compute = {
        names.bare(joined(name, weight)): target_name(entry.compute)
        for name, module in survey.modules.items()
        for weight, entry in plans_of(module).items()
        if entry.compute
    }

    def add_files(draft: Path) -> None:
        _add_tokenizer(names.model, as_path(folder), draft)
        if generation := getattr(names.model, "generation_config", None):
            generation.to_json_file(draft / "generation_config.json")
        if names.has_adapters:
            adapters.write(model, draft, readers)

    notes: dict[str, object] = {
        "compute": compute,
        convolutions.SECTION: export.convolutions,
    } | adapters.note(adapter_states)
    quantized = [tensor.like for tensor in tensors if tensor.group]
    if quantized:
        notes["dtype"] = target_name(quantized[0].dtype)
    output = OutputFolder(as_path(folder), overwrite, shard_bytes, across_ranks=_is_sharded(model))
    write(output, export.tensors, config, quantization, add_files, notes)
