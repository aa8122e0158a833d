"""load: a checkpoint into a model, with its weights kept quantized.

A target is one of the model's tensors. A `FolderSource` pairs the checkpoint with the model: its
`sources` say which stored tensors make each target, its `survey` lists the model's layers, and its
`names` translate between names in the model and names on disk.
"""

import functools
import typing
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from dtype_bridge.checkpoints.reader import Checkpoint, high_precision_dtype
from dtype_bridge.checkpoints.readers import adapters, kv_cache
from dtype_bridge.checkpoints.source import FolderSource, source_for
from dtype_bridge.dtypes.errors import ArgumentError, CheckpointError
from dtype_bridge.layouts.input_scales import static_input_scale
from dtype_bridge.models.driver import drive
from dtype_bridge.models.layers.kinds import kind_of
from dtype_bridge.models.model_sink import Loaded, LoadedTensor, ModelSink
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.inventory import ModelTensor
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.plumbing.json_files import PathLike
from dtype_bridge.tensors.quantized import QuantizedTensor

Model = TypeVar("Model", bound=nn.Module)


def checked_device(device: object) -> torch.device | None:
    """Returns the argument as a torch.device, or None for None. Raises if it is no device."""
    try:
        return None if device is None else torch.device(typing.cast(str, device))
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f'device is one device, such as "cuda:0", not {device!r}.') from error


def _can_quantize_inputs(target: ModelTensor) -> bool:
    kind = kind_of(target.module)
    return kind is not None and kind.takes_inputs


def _can_rotate_inputs(target: ModelTensor) -> bool:
    return _can_quantize_inputs(target) and len(target.current.shape) == 2


def _recorded_compute(source: FolderSource, target: ModelTensor) -> torch.dtype | None:
    """Returns the dtype that a weight's layer multiplies in, if dtype_bridge.json records one."""
    assert source.names is not None
    unwrapped_name = source.names.bare(target.name)  # Without what FSDP and peft add to it.
    return high_precision_dtype(source.checkpoint._note_for("compute", unwrapped_name))


def _loaded_tensor(
    source: FolderSource, target: ModelTensor, spellings: Sequence[str], activations: bool
) -> LoadedTensor:
    """Returns how to read one of the model's tensors, and what its layer does to its input.

    `spellings` are the names that the config may give the target's layer. Only a quantized weight
    gets an input scheme, a rotation and a `compute` dtype. Raises if it is stored rotated, and its
    layer cannot rotate its inputs to match.

    Without `activations`, the config's input schemes are not applied.
    """
    checkpoint = source.checkpoint
    stored = source.sources[target.name]
    first_name = stored.stored_names[0]
    tensor = LoadedTensor(
        stored_name=first_name,
        read=functools.partial(stored.assemble, checkpoint.__getitem__),
        identity=id(stored),  # Tied tensors that are stored once have the same one.
    )
    if not isinstance(checkpoint.describe(first_name), QuantizedTensor):
        return tensor

    layer_config = checkpoint._layer_config(first_name, spellings)
    if layer_config.rotate and not _can_rotate_inputs(target):
        raise CheckpointError(f"{first_name} is rotated, and its layer is no Linear.")
    input_scheme = None
    if activations and _can_quantize_inputs(target):
        input_scheme = layer_config.activations
    input_scales = {}
    if input_scheme and layer_config.static:
        input_scales = static_input_scale(checkpoint, stored.stored_names, input_scheme)
    return tensor._replace(
        activations=input_scheme,
        input_scales=input_scales,
        rotate=layer_config.rotate,
        compute=_recorded_compute(source, target),
    )


def _read_cache_scales(
    checkpoint: Checkpoint, scale_names: dict[str, dict[str, str]]
) -> tuple[dict[str, dict[str, Tensor]], set[str]]:
    """Returns each attention's "k_scale" and "v_scale", and the stored names that were read.

    `scale_names` gives the stored names, as in {"attn": {"k_scale": "attn.k_proj.k_scale", ...}}.
    The first result has the same keys, with each scale in place of its name.
    """
    scales_by_attention = {}
    read_names: set[str] = set()
    for attention, name_by_key in scale_names.items():
        scales_by_attention[attention] = {
            key: kv_cache.read_scale(checkpoint, name) for key, name in name_by_key.items()
        }
        read_names.update(name_by_key.values())
    return scales_by_attention, read_names


def _loaded_tensors(
    source: FolderSource, targets: list[ModelTensor], activations: bool
) -> dict[str, LoadedTensor]:
    """Returns how to read each target, by its name."""
    assert source.names is not None
    # All the names that the config may use for each layer: on disk, in transformers and in vLLM.
    spellings_by_layer = source.names.spellings_of_layers(source.survey)
    tensors = {}
    for target in targets:
        layer_name = target.label
        spellings = spellings_by_layer.get(layer_name, ())
        tensors[target.name] = _loaded_tensor(source, target, spellings, activations)
    return tensors


def _warnings_of_unapplied(
    checkpoint: Checkpoint, unused: list[str], activations: bool, has_caches: bool
) -> Iterator[str]:
    """Yields a warning for each part of the checkpoint that is not applied.

    `unused` names the stored tensors that the model has no place for. `activations` says that the
    user wants the config's input and KV cache schemes, and `has_caches` that cache scales are read.
    """
    if unused:
        more = f" and {len(unused) - 1} more tensors" if len(unused) > 1 else ""
        yield f"The model has no place for {unused[0]}{more}."
    if activations and checkpoint._quantization is not None:
        yield from checkpoint._quantization.notes
        if checkpoint._quantization.kv_cache and not has_caches:
            yield "The config's KV cache scheme is not applied."


def load(
    model: Model,
    folder: PathLike,
    *,
    device: object = None,
    activations: bool = True,
    rename: Callable[[str], str] = str,
) -> Model:
    """Fills the model, which may be on the meta device, and returns it.

    Tensors keep the model's dtypes, and by default its devices. Inputs are quantized as the config
    says, unless `activations=False`. transformers' own renamings are applied, after `rename`, which
    turns a stored name into the model's. The model changes only once everything has been read.
    """
    checkpoint = Checkpoint(folder)
    has_active_adapter = any(adapters.stored_in(checkpoint._folder).values())
    if has_active_adapter and not DiskNames(model).has_adapters:
        raise CheckpointError(
            f"{checkpoint._folder} holds a peft adapter, and this model has no place for it. Give "
            "the model that adapter first, or use checkpoints.from_pretrained."
        )
    return load_base(model, checkpoint, device, activations, rename)


def _drive_load(
    source: FolderSource,
    targets: list[ModelTensor],
    activations: bool,
    finish: Callable[[], None] = lambda: None,
    is_whole: bool = True,
    device: torch.device | None = None,
) -> set[str]:
    """Loads `targets` into the model, and returns the stored names that were not needed.

    It warns of config settings that are not applied. With `is_whole`, the targets are the whole
    model, and unused tensors get a warning too. Without it, a library loads the rest. With
    `activations`, the config's input and KV cache schemes are applied. `finish` runs last.

    `device` is where the tensors go, and None leaves each where the model has it.
    """
    checkpoint = source.checkpoint
    assert source.names is not None
    # It raises unless the checkpoint has every target, in the model's shape.
    needed_by_no_target = source.check_fills(targets, is_whole)
    cache_scale_names = {}
    if activations:
        cache_scale_names = kv_cache.stored_names(checkpoint, source.survey, source.names)
    cache_scales, used_by_caches = _read_cache_scales(checkpoint, cache_scale_names)

    unused = [name for name in needed_by_no_target if name not in used_by_caches]
    unused_to_warn_of = unused if is_whole else []
    has_caches = bool(cache_scales)
    for note in _warnings_of_unapplied(checkpoint, unused_to_warn_of, activations, has_caches):
        warnings.warn(note, stacklevel=4)

    tensors = _loaded_tensors(source, targets, activations)
    loaded = Loaded(tensors, cache_scales, finish, is_whole, device)
    converts_nothing = Plan(layers={})
    # Loading is a conversion by an empty plan. The sink reads `loaded` into the model.
    drive(source, converts_nothing, ModelSink(source.survey, loaded))
    return set(unused)


def load_quantized(source: FolderSource) -> set[str]:
    """Loads the quantized and the rotated weights, which the model's library cannot read.

    Returns the other stored names, for the library to load.
    """
    checkpoint = source.checkpoint
    quantized_or_rotated = checkpoint._quantized.keys() | checkpoint._rotated_layers
    targets = [
        source.targets[name]
        for name, stored in source.sources.items()
        if not quantized_or_rotated.isdisjoint(stored.stored_names)
    ]
    return _drive_load(source, targets, activations=True, is_whole=False)


def load_base(
    model: Model,
    checkpoint: Checkpoint,
    device: object,
    activations: bool,
    rename: Callable[[str], str] = str,
) -> Model:
    """Does what `load` does, but passes over the stored adapters if the model has none."""
    new_device = checked_device(device)
    # It matches the stored names to the model's tensors.
    source = source_for(model, checkpoint, rename)
    assert source.names is not None
    targets = list(source.targets.values())
    adapter_tensors = None  # It stays None unless peft's own files hold them.
    if source.names.has_adapters:
        adapter_tensors = adapters.read(model, checkpoint._folder)
    if adapter_tensors is not None:  # They have files of their own, and `finish` loads them.
        targets = [target for target in targets if not source.survey.in_adapter(target.name)]

    def finish() -> None:
        if adapter_tensors is not None:
            adapters.put(model, adapter_tensors)
        if new_device is not None:
            model.to(new_device)

    # It has warned of the unused names that it returns.
    _drive_load(source, targets, activations, finish, device=new_device)
    return model
