"""load: a checkpoint into a model, with its weights kept quantized."""

import typing
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import (
    buffers_of,
    own_tensors,
    suggest_memory_format,
    unsaved_buffer_names,
)
from dtype_bridge.checkpoints.reader import Checkpoint, high_precision_dtype
from dtype_bridge.checkpoints.readers import adapters, kv_cache
from dtype_bridge.checkpoints.readers.tensor_mapping import (
    ModelTensor,
    TensorSource,
    match_sources,
    model_tensors,
)
from dtype_bridge.dtypes.errors import ArgumentError, CheckpointError
from dtype_bridge.layouts.input_scales import input_scale_names, static_input_scale
from dtype_bridge.layouts.stored import Value, dequantized
from dtype_bridge.models.conversion import Model
from dtype_bridge.models.layers.changes import RoundedWeight
from dtype_bridge.models.layers.installation import install
from dtype_bridge.models.layers.kinds import kind_of
from dtype_bridge.models.layers.storage import StoredWeight
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.hf_choices import spellings_of
from dtype_bridge.models.plans.inventory import Survey, label
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.subclasses import original_class, shallow_copy
from dtype_bridge.plumbing.interrupts import uninterrupted
from dtype_bridge.plumbing.json_files import PathLike
from dtype_bridge.plumbing.module_names import joined, lineage
from dtype_bridge.plumbing.progress import progress
from dtype_bridge.tensors.base import tensors_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import as_bytes

_Device = torch.device | str


def _check_nothing_learned_is_lost(
    unused: list[str], used: set[str], checkpoint: Checkpoint
) -> None:
    """Raises if the model takes only part of a layer. It may lack a whole one, such as a head."""
    for name in unused:
        layer, _, leaf = name.rpartition(".")
        # AutoGPTQ stored a bias of zeros for every layer that has none.
        if leaf == "bias" and f"{layer}.weight" in used and dequantized(checkpoint[name]).any():
            raise CheckpointError(
                f"The model's {layer} has no place for the stored {leaf}, and without it would "
                "compute something else."
            )


def source_of_each(
    targets: list[ModelTensor],
    sources: dict[str, TensorSource],
    checkpoint: Checkpoint,
    also_used: Iterable[str] = (),
) -> dict[str, TensorSource]:
    """Returns each target's source, or that of a tensor tied to it, and checks that it fits."""
    tied_names = defaultdict(list)
    for target in targets:
        tied_names[target.identity].append(target.name)
    matched = {}
    for target in targets:
        names = [target.name, *tied_names[target.identity]]
        source = next((sources[name] for name in names if name in sources), None)
        if source is None:
            raise CheckpointError(
                f"The model has {target.name}, but {checkpoint} does not. If it is stored under "
                "another name, pass rename=."
            )
        like = source.assemble(checkpoint.describe)
        stored_name = source.stored_names[0]
        stored_shape, model_shape = tuple(like.shape), tuple(target.current.shape)
        if stored_shape != model_shape:
            raise CheckpointError(
                f"{stored_name} has shape {stored_shape}, but the model's has {model_shape}."
            )
        wants_floats = target.is_parameter and target.dtype.is_floating_point
        if wants_floats and not like.dtype.is_floating_point:
            raise CheckpointError(
                f"{stored_name} holds {like.dtype} codes with no scale, and the model wants values."
            )
        matched[target.name] = source
    used = {name for source in matched.values() for name in source.stored_names}
    used.update(also_used)
    for weight in checkpoint._quantized:
        used.update(input_scale_names(checkpoint, weight).values())
    unused = [name for name in checkpoint if name not in used]
    _check_nothing_learned_is_lost(unused, used, checkpoint)
    if unused:
        more = f" and {len(unused) - 1} more tensors" if len(unused) > 1 else ""
        warnings.warn(f"The model has no place for {unused[0]}{more}.", stacklevel=3)
    return matched


def rebuilt_buffers(survey: Survey, path: str) -> dict[str, Tensor]:
    """Computes, as transformers does, the meta buffers that no checkpoint holds: rotary tables."""
    module = survey.modules[path]
    meta_buffers = {}
    for name in unsaved_buffer_names(module):
        buffer = buffers_of(module).get(name)
        if buffer is not None and buffer.is_meta:
            meta_buffers[name] = buffer
    if not meta_buffers:
        return {}
    owners = [survey.modules[name] for name in reversed(lineage(path))]
    initialize = next(filter(None, map(hf.initializer_of, owners)), None)

    def initialized_from(filler: int) -> dict[str, Tensor]:
        copy = shallow_copy(module)
        for name, buffer in meta_buffers.items():
            buffers_of(copy)[name] = torch.full_like(buffer, filler, device="cpu")
        if initialize and all(parameter.is_meta for parameter in module.parameters()):
            initialize(copy)
        return typing.cast(dict[str, Tensor], buffers_of(copy))

    # A buffer that is not initialized keeps its filler, and so differs between the two.
    from_zeros, from_ones = initialized_from(0), initialized_from(1)
    for name in meta_buffers:
        if not torch.equal(from_zeros[name], from_ones[name]):
            raise CheckpointError(
                f"{joined(path, name)} is on the meta device, and no checkpoint holds it. "
                "Give that buffer its values first."
            )
    return {name: from_zeros[name] for name in meta_buffers}


def check_fits(name: str, value: Value, dtype: torch.dtype) -> None:
    """Raises if a finite value would overflow in `dtype`."""
    if not (dtype.is_floating_point and value.dtype.is_floating_point) or not value.shape.numel():
        return
    source = torch.float32 if isinstance(value, QuantizedTensor) else value.dtype
    if torch.finfo(source).max > 2 * torch.finfo(dtype).max:
        largest = dequantized(value, torch.float32).nan_to_num(0, 0, 0).abs().max()
        if largest.to(dtype).float().isinf():
            raise CheckpointError(
                f"{name} holds {largest:g}, which overflows {dtype}. Use a wider dtype."
            )


def _device_for(target: ModelTensor, survey: Survey) -> torch.device:
    """Returns the device of the model's tensor, or the CPU if that holds no values."""
    current = target.current
    if isinstance(current, StoredWeight):
        current = own_tensors(target.module)[current.dtype_name]
    stays_on_host = current.is_meta or target.module in survey.places
    return torch.device("cpu") if stays_on_host else current.device


def _fitted(target: ModelTensor, stored_name: str, value: Value, device: _Device) -> Value:
    """Returns a stored value on the device, and in the target's dtype."""
    check_fits(stored_name, value, target.dtype)
    if isinstance(value, QuantizedTensor) and target.is_parameter:
        return value.to(device)._with(dtype=target.dtype)
    return dequantized(value, torch.float32).to(device, target.dtype).contiguous()


def _are_equal(a: Value | None, b: Value | None) -> bool:
    if isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor):
        return a.scheme == b.scheme and all(map(_are_equal, tensors_of(a), tensors_of(b)))
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or (a.device == b.device and torch.equal(as_bytes(a), as_bytes(b)))
    return a is None and b is None


def _read_values(
    targets: list[ModelTensor],
    sources: dict[str, TensorSource],
    checkpoint: Checkpoint,
    device_for: Callable[[ModelTensor], _Device],
) -> dict[str, Value]:
    """Returns each target's value. Tied targets get one object, unless their values differ."""
    values: dict[str, Value] = {}
    first_of_tie: dict[int, Value] = {}
    by_source: dict[int, Value] = {}
    with progress("Loading", len(targets)) as advance:
        for target in targets:
            source = sources[target.name]
            if id(source) not in by_source:
                value = source.assemble(checkpoint.__getitem__)
                value = _fitted(target, source.stored_names[0], value, device_for(target))
                first = first_of_tie.setdefault(target.identity, value)
                by_source[id(source)] = (
                    first if first is value or _are_equal(first, value) else value
                )
            values[target.name] = by_source[id(source)]
            advance()
    return values


def _layer_plan(target: ModelTensor, q: QuantizedTensor, survey: Survey) -> LayerPlan:
    """Returns the plan of a quantized parameter, which may be in a layer of an unknown kind."""
    known = survey.layers.get(label(target.path, target.attribute))
    if known is not None:
        return replace(known, scheme=q.scheme, reason="", transposed_groups=1)
    return LayerPlan(
        scheme=q.scheme,
        module=target.path,
        weight=target.attribute,
        shape=tuple(q.shape),
        type=original_class(target.module).__name__,
        dtype=q.dtype,
        out_axes=(0,),
        in_axis=-1,
    )


def _memory_format_of(weight: Tensor | StoredWeight) -> torch.memory_format:
    if isinstance(weight, StoredWeight):
        return getattr(torch, weight.memory_format)
    return suggest_memory_format(weight)


def checked_device(device: object) -> _Device | None:
    if device is None:
        return None
    checked = typing.cast(_Device, device)
    try:
        torch.device(checked)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f'device is one device, such as "cuda:0", not {device!r}.') from error
    return checked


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
    is_adapted = any(adapters.stored_in(checkpoint._folder).values())
    if is_adapted and not DiskNames(model).has_adapters:
        raise CheckpointError(
            f"{checkpoint._folder} holds a peft adapter, and this model has no place for it. Give "
            "the model that adapter first, or use checkpoints.from_pretrained."
        )
    return load_base(model, checkpoint, device, activations, rename)


def load_base(
    model: Model,
    checkpoint: Checkpoint,
    device: object,
    activations: bool,
    rename: Callable[[str], str] = str,
) -> Model:
    """Does what `load` does, but passes over the stored adapters if the model has none."""
    new_device = checked_device(device)
    survey, names = Survey(model), DiskNames(model)
    targets = list(model_tensors(survey))
    sources = match_sources(targets, names, checkpoint, rename)
    adapter_tensors = None
    if names.has_adapters:
        adapter_tensors = adapters.read(model, checkpoint._folder)
    if adapter_tensors is not None:
        targets = [target for target in targets if not survey.in_adapter(target.name)]
    cache_names = kv_cache.stored_names(checkpoint, survey, names) if activations else {}
    scale_names = [name for stored in cache_names.values() for name in stored.values()]
    sources = source_of_each(targets, sources, checkpoint, also_used=scale_names)
    cache_scales = {
        attention: {key: kv_cache.read_scale(checkpoint, name) for key, name in stored.items()}
        for attention, stored in cache_names.items()
    }
    spellings = spellings_of(survey, names)
    if activations and checkpoint._quantization is not None:
        for note in checkpoint._quantization.notes:
            warnings.warn(note, stacklevel=3)
        if checkpoint._quantization.kv_cache and not cache_scales:
            warnings.warn("The config's KV cache scheme is not applied.", stacklevel=3)
    with torch.inference_mode(False), torch.no_grad():
        buffers = {path: rebuilt_buffers(survey, path) for path in survey.modules}
        values = _read_values(
            targets, sources, checkpoint, lambda target: new_device or _device_for(target, survey)
        )

    layers: dict[str, LayerPlan] = {}
    weights: dict[str, RoundedWeight] = {}
    new_values = {survey.modules[path]: rebuilt for path, rebuilt in buffers.items() if rebuilt}
    first_name_of_value: dict[int, str] = {}
    for target in targets:
        q = values[target.name]
        if not isinstance(q, QuantizedTensor):
            new_values.setdefault(target.module, {})[target.attribute] = q
            continue
        if survey.aliases[target.module][0] != target.path:
            continue
        name = label(target.path, target.attribute)
        stored_names = sources[target.name].stored_names
        kind = kind_of(target.module)
        choice = checkpoint._choice(stored_names[0], spellings.get(name, ()))
        takes_inputs = kind is not None and kind.takes_inputs
        input_scheme = choice.activations if activations and takes_inputs else None
        if choice.rotate and not (takes_inputs and q.ndim == 2):
            raise CheckpointError(f"{stored_names[0]} is rotated, and its layer is no Linear.")
        first_name = first_name_of_value.setdefault(id(q), name)
        layers[name] = replace(
            _layer_plan(target, q, survey),
            activations=input_scheme,
            rotate=choice.rotate,
            compute=high_precision_dtype(checkpoint._noted("compute", names.bare(target.name))),
            tied_to=None if first_name == name else first_name,
        )
        input_scales = {}
        if input_scheme and choice.static:
            input_scales = static_input_scale(checkpoint, stored_names, input_scheme)
        memory_format = _memory_format_of(target.current)
        weights[name] = RoundedWeight(q, q.dtype, q.device, input_scales, memory_format)

    with uninterrupted():
        install(
            survey,
            Plan(layers={}),
            layers,
            weights.__getitem__,
            restored=survey.aliases,
            new_values=new_values,
            cache_scales=cache_scales,
        )
        if adapter_tensors is not None:
            adapters.put(model, adapter_tensors)
        if new_device is not None:
            model.to(new_device)
    return model
