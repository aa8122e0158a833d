"""save: a model to a folder that its own library and vLLM can load.

A `ModelSource` reads the model's tensors, and its `survey` lists them. `DiskNames` translates their
names to those on disk. A draft is the temporary folder in which the checkpoint is built.
"""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, distributed, nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge.checkpoints.files import companions
from dtype_bridge.checkpoints.files.folder_swap import MORE_TEMPLATES, TOKENIZER_FILES, drafting
from dtype_bridge.checkpoints.files.source_files import cached_folder
from dtype_bridge.checkpoints.files.writer import SHARD_BYTES, OutputFolder
from dtype_bridge.checkpoints.readers import adapters
from dtype_bridge.checkpoints.readers.exported import GROUPED_ROWS, ExportedTensor
from dtype_bridge.checkpoints.readers.part_dtypes import note_dtypes
from dtype_bridge.checkpoints.sink import FolderContents, FolderSink
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts.config import without_quantization_config
from dtype_bridge.models import pipelines
from dtype_bridge.models.driver import drive
from dtype_bridge.models.model_source import ModelSource, converted_weights
from dtype_bridge.models.plans.disk_names import DiskNames, unwrapped
from dtype_bridge.models.plans.inventory import ModelTensor, Survey
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.plumbing.json_files import PathLike, as_path

# The options of the libraries' `save_pretrained` that have to have these values.
_REQUIRED_OPTION_VALUES = {
    "variant": None,
    "push_to_hub": False,
    "safe_serialization": True,
    "use_flashpack": False,
    "distributed_checkpoint": False,
}


def _exported(
    source: ModelSource, tensor: ModelTensor, names: DiskNames, tied: list[ModelTensor]
) -> ExportedTensor:
    """Returns the record of what to write for one of the model's tensors.

    `tied` lists all the model's tensors that share its values, and includes `tensor` itself.
    """
    held = source.held(tensor)  # How to read it, and what its layer does to its input.
    memory_name = names.bare(tensor.name)  # Without what FSDP and peft add to it.
    # Why it cannot be written quantized, or "" if nothing is known against that.
    obstacle = ""
    if held.has_grouped_rows:  # Row scales on a grouped transposed convolution.
        obstacle = GROUPED_ROWS
    elif len(tied) > 1 and any(isinstance(each.module, nn.Embedding) for each in tied):
        obstacle = "its weight is tied"
    return ExportedTensor(
        names.on_disk(memory_name),
        held.like,
        held.read,
        held.read_unquantized,
        memory_name=memory_name,
        layer=tensor.module,
        activations=held.activations,
        input_scale=held.input_scales,
        rotate=held.rotate,
        obstacle=obstacle,
    )


def _rearranged(tensors: list[ExportedTensor], names: DiskNames) -> Iterator[ExportedTensor]:
    """Yields the tensors, after the joins, splits and permutations of transformers' own saving.

    Those need unquantized values, so a quantized tensor is dequantized for them, with a warning.
    A stack that is later split into a Linear for each expert is yielded as it is.

    Only the tensors that need those operations are read here, all together, and they come last.
    """
    to_rearrange = {}
    for tensor in tensors:
        name = tensor.memory_name
        assert name is not None and tensor.layer is not None
        is_split = tensor.is_stack and names.expert_layers(name, tensor.layer) is not None
        # A reverse converter is what transformers does to a tensor on saving, beyond renaming it.
        is_only_renamed = names.reverse_converter(name) is None
        if is_split or is_only_renamed:
            yield tensor
            continue
        to_rearrange[name] = tensor.unquantized().make()
        if tensor.group:  # It is quantized.
            message = f"{name}: written unquantized, as transformers rearranges it."
            warnings.warn(message, stacklevel=4)
    if to_rearrange:
        for disk_name, values in hf.as_saved(names.model, to_rearrange).items():
            yield ExportedTensor(disk_name, values, values.detach)


def _tied_groups(survey: Survey, names: DiskNames) -> list[list[ModelTensor]]:
    """Returns the model's tensors in groups that are tied. An untied one is a group of its own.

    The tensors of peft's adapters are left out.
    """
    by_identity: dict[int, list[ModelTensor]] = defaultdict(list)
    for tensor in survey.saved_tensors():
        is_of_adapter = names.has_adapters and survey.in_adapter(tensor.name)
        if not is_of_adapter:
            by_identity[tensor.identity].append(tensor)
    return list(by_identity.values())


def _exported_tensors(source: ModelSource, names: DiskNames) -> list[ExportedTensor]:
    """Returns the model's tensors, but for its adapters', sorted by their names on disk.

    A tied weight is written once, under its first name. A quantized one is written under every
    name, because loaders do not tie quantized layers.
    """
    exported = []
    for tied in _tied_groups(source.survey, names):
        first, *others = [_exported(source, each, names, tied) for each in tied]
        exported.append(first)
        is_quantized = first.group is not None
        if is_quantized and not first.obstacle:  # An obstacle has it written unquantized.
            exported += others
    return sorted(_rearranged(exported, names), key=lambda tensor: tensor.name)


def _config(model: Any) -> dict[str, Any] | None:
    """Returns the config.json of a transformers or diffusers model, and None for any other."""
    if hf.is_transformers_model(model):
        config = json.loads(model.config.to_json_string())
        config["architectures"] = [type(model).__name__]
        config["dtype"] = str(model.dtype).removeprefix("torch.")
        return without_quantization_config(config)
    if hasattr(model, "to_json_string") and hasattr(model, "config_name"):  # A diffusers model.
        return without_quantization_config(json.loads(model.to_json_string()))
    return None


def _add_tokenizer(model: Any, folder: Path, draft: Path) -> None:
    """Copies a model's remote code and tokenizer into `draft`, from where the model was loaded.

    The tokenizer is left out if `folder`, which the draft will go into, has one already.
    """
    name_or_path = getattr(getattr(model, "config", None), "name_or_path", None)
    if not name_or_path:  # The model does not say where it was loaded from.
        return
    origin = cached_folder(name_or_path)
    if origin is None:  # That folder is neither on disk nor in the hub's cache.
        return
    files = sorted(companions.code_of(origin))  # The .py files that its configs need.
    folder_has_tokenizer = any(TOKENIZER_FILES.fullmatch(path.name) for path in folder.glob("*"))
    if not folder_has_tokenizer:
        beside = [path for path in sorted(origin.iterdir()) if path.is_file()]
        files += filter(companions.is_for_preprocessing, beside)
        files += (origin / MORE_TEMPLATES).glob("*.jinja")
    to_copy = [path.relative_to(origin) for path in files]
    companions.copy(companions.Companions(origin, to_copy, left_out=[]), folder, draft)


def _contents(source: ModelSource, names: DiskNames, folder: Path) -> FolderContents:
    """Returns all that is written for a model: its tensors, config, adapters and other files.

    `folder` is the destination, whose own tokenizer is kept if it has one.
    """
    wrapped_model = source.survey.model  # With any wrappers, such as peft's.
    base_model = names.model
    is_active_by_adapter = adapters.of_model(wrapped_model) if names.has_adapters else {}

    # The writer calls this once the shards are in the draft.
    def add_files(draft: Path) -> None:
        _add_tokenizer(base_model, folder, draft)
        if generation := getattr(base_model, "generation_config", None):
            generation.to_json_file(draft / "generation_config.json")
        if names.has_adapters:
            adapters.write(wrapped_model, draft, source.readers)

    return FolderContents(
        _exported_tensors(source, names),
        names,
        _config(base_model),
        add_files,
        cache_scales={names.on_disk(name): scale for name, scale in source.cache_scales().items()},
        # Our own notes go by the base model's names, and not by those on disk.
        compute={names.bare(name): dtype for name, dtype in source.compute_dtypes().items()},
        adapters=is_active_by_adapter,
        caveats=source.unsaved_features(),  # Warnings of what the folder cannot record.
    )


def _save_pipeline(pipeline: Any, output: OutputFolder) -> None:
    """Saves a pipeline's converted parts, and has their own libraries save the others."""
    # The draft takes the folder's place when this block ends without an error.
    with drafting(output.folder, output.overwrite) as draft:
        pipeline.save_config(draft)
        # Each part's dtype goes into model_index.json, for `from_pretrained` to restore.
        note_dtypes(draft, pipelines.modules_of(pipeline))
        for name, part in pipeline.components.items():
            if isinstance(part, nn.Module) and any(map(converted_weights, part.modules())):
                save(part, draft / name, shard_bytes=output.shard_bytes, for_vllm=output.for_vllm)
            elif part is not None:
                part.save_pretrained(draft / name)


def _write_model(source: ModelSource, output: OutputFolder) -> None:
    """Writes a model as it is. Raises if one of its modules defines `get_extra_state`.

    If the model is sharded, all ranks write it together. Otherwise this process writes it alone.
    """
    classes = {type(module) for module in source.survey.aliases}  # Its keys are all the modules.
    if any(cls.get_extra_state is not nn.Module.get_extra_state for cls in classes):
        raise CheckpointError(
            "The model has extra state, which safetensors cannot hold. Use its state_dict."
        )
    names = DiskNames(source.survey.model, splits_experts=output.for_vllm)
    contents = _contents(source, names, output.folder)
    output = output._replace(across_ranks=source.is_sharded)
    converts_nothing = Plan(layers={})
    # Saving is a conversion by an empty plan, so the contents do not depend on the plan.
    drive(source, converts_nothing, FolderSink(output, lambda plan, conversion: contents))


def _is_self_saving_wrapper(model: Any) -> bool:
    """Returns whether the model contains a transformers model and has its own `save_pretrained`.

    A SentenceTransformer does. A transformers or diffusers model does not count, and nor do peft's
    and torch.compile's wrappers.
    """
    if not isinstance(model, nn.Module) or not hasattr(type(model), "save_pretrained"):
        return False
    inner = unwrapped(model)  # Without peft's and torch.compile's wrappers.
    if hf.is_transformers_model(inner) or hf.is_diffusers_model(inner):
        return False
    is_peft_or_compiled = inner is not model
    return not is_peft_or_compiled and any(map(hf.is_transformers_model, model.modules()))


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

    `shard_bytes` limits the size of a file. A model that wraps a transformers model and saves
    itself, as a sentence model does, is written by its own `save_pretrained`, and `shard_bytes` and
    `for_vllm` are then not used.
    """
    output = OutputFolder(as_path(folder), overwrite, shard_bytes, for_vllm=for_vllm)
    if pipelines.is_pipeline(model):
        _save_pipeline(model, output)
    elif _is_self_saving_wrapper(model):
        with drafting(output.folder, overwrite) as draft:
            model.save_pretrained(str(draft))
    else:
        _write_model(ModelSource(Survey(model)), output)


def _check_library_options(options: Mapping[str, Any]) -> None:
    """Refuses those options of the libraries' `save_pretrained` that ask for another format."""
    for name, value in options.items():
        if name in _REQUIRED_OPTION_VALUES and value != _REQUIRED_OPTION_VALUES[name]:
            raise CheckpointError(
                f"A quantized model is saved as safetensors under the usual names, and not with "
                f"{name}={value!r}. To upload it, call push_to_hub."
            )


def _shard_bytes(max_shard_size: int | str | None) -> int:
    """Returns the bytes of a size that is a number or a text such as "5GB", or else the default."""
    if max_shard_size is None:
        return SHARD_BYTES
    if isinstance(max_shard_size, str):
        from pydantic import ByteSize, TypeAdapter  # It is slow to import.

        return int(TypeAdapter(ByteSize).validate_python(max_shard_size))
    return max_shard_size


def _is_first_rank() -> bool:
    has_ranks = distributed.is_available() and distributed.is_initialized()
    return not has_ranks or distributed.get_rank() == 0


def save_pretrained(
    model: nn.Module,
    save_directory: PathLike,
    is_main_process: bool = True,
    *,
    state_dict: Mapping[str, Tensor] | None = None,
    max_shard_size: int | str | None = None,
    for_vllm: bool = False,
    **options: Any,
) -> None:
    """Replaces a converted model's own `save_pretrained`, and overwrites as that does.

    Raises for an option that we cannot follow, such as `variant`, and ignores unknown ones. Only
    the main process writes, unless the model is sharded.

    `state_dict` gives values to write in place of the model's own. `max_shard_size` is a number of
    bytes, or a text such as "5GB". `for_vllm` is as in `save`.
    """
    _check_library_options(options)
    source = ModelSource(Survey(model), state_dict)
    is_sole_writer = is_main_process and _is_first_rank()
    if not source.is_sharded and not is_sole_writer:
        return
    shard_bytes = _shard_bytes(max_shard_size)
    output = OutputFolder(
        as_path(save_directory), overwrite=True, shard_bytes=shard_bytes, for_vllm=for_vllm
    )
    _write_model(source, output)
