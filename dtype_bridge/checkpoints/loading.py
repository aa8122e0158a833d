"""load: a checkpoint into a model, with its weights kept narrow."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import buffers_of, children_of, parameters_of, unsaved_buffer_names
from dtype_bridge.checkpoints.files.shards import CheckpointError
from dtype_bridge.checkpoints.hf import adapters
from dtype_bridge.checkpoints.hf.expert_stacks import decoded
from dtype_bridge.checkpoints.hf.tensor_mapping import Place, Supply, places_of, supplies
from dtype_bridge.checkpoints.publishers.input_scales import fixed_input, input_names
from dtype_bridge.checkpoints.reader import Checkpoint, Value, wide_dtype
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.conversion import Model
from dtype_bridge.models.json_files import PathLike
from dtype_bridge.models.layer_kinds import kind_of
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.hf_choices import spellings_of
from dtype_bridge.models.plans.inventory import Survey, label
from dtype_bridge.models.plans.patterns import joined, lineage
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.progress import progress
from dtype_bridge.models.runtime.installation import install, is_trainable
from dtype_bridge.models.runtime.weight_parts import Parts
from dtype_bridge.models.stored import Stored, StoredWeight, input_slot, plans_of, slot
from dtype_bridge.models.subclasses import original_class, shallow_copy
from dtype_bridge.tensors.base import tensors_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import as_bytes


def _matched(
    places: list[Place], found: dict[str, Supply], checkpoint: Checkpoint
) -> dict[str, Supply]:
    """The supply of each place: its own, or that of a place it is tied to."""
    ties = defaultdict(list)
    for place in places:
        ties[id(place.old)].append(place.name)
    matched = {}
    for place in places:
        supply = next(filter(None, map(found.get, [place.name, *ties[id(place.old)]])), None)
        if supply is None:
            raise CheckpointError(
                f"The model has {place.name}, but {checkpoint} does not. If it is stored under "
                "another name, pass rename=."
            )
        like, wanted = supply.get(checkpoint.describe), tuple(place.old.shape)
        if (stored := tuple(like.shape)) != wanted:
            raise CheckpointError(
                f"{supply.stored[0]} has shape {stored}, but the model's has {wanted}."
            )
        is_weight = (
            place.attribute in parameters_of(place.module) and place.old.dtype.is_floating_point
        )
        if is_weight and not like.dtype.is_floating_point:
            raise CheckpointError(
                f"{supply.stored[0]} holds {like.dtype} codes with no scale, "
                "and the model wants values."
            )
        matched[place.name] = supply
    used = {name for supply in matched.values() for name in supply.stored}
    used.update(*[input_names(checkpoint, name).values() for name in checkpoint._quantized])
    if unused := [name for name in checkpoint if name not in used]:
        more = f" and {len(unused) - 1} more tensors" * (len(unused) > 1)
        warnings.warn(f"The model has no place for {unused[0]}{more}.", stacklevel=3)
    return matched


def _rebuilt_buffers(survey: Survey, path: str) -> dict[str, Tensor]:
    """Meta buffers that no checkpoint holds, such as rotary tables, as transformers makes them."""
    module = survey.modules[path]
    unsaved = {name: buffers_of(module).get(name) for name in unsaved_buffer_names(module)}
    blank = {name: t for name, t in unsaved.items() if t is not None and t.is_meta}
    if not blank:
        return {}
    owners = [survey.modules[name] for name in lineage(path)[::-1]]
    initialize = next(filter(None, map(hf.initializer_of, owners)), None)
    made: list[Any] = []
    for filler in (0, 1):  # What was not initialized keeps its filler.
        twin = shallow_copy(module)
        for name, buffer in blank.items():
            buffers_of(twin)[name] = torch.full_like(buffer, filler, device="cpu")
        if initialize and all(parameter.is_meta for parameter in module.parameters()):
            initialize(twin)
        made.append(buffers_of(twin))
    for name in blank:
        if not torch.equal(made[0][name], made[1][name]):
            raise CheckpointError(
                f"{joined(path, name)} is on the meta device, and no checkpoint holds it. "
                "Give that buffer its values first."
            )
    return {name: made[0][name] for name in blank}


def check_fits(name: str, value: Value, dtype: torch.dtype) -> None:
    if not (dtype.is_floating_point and value.dtype.is_floating_point) or not value.shape.numel():
        return
    source = torch.float32 if isinstance(value, QuantizedTensor) else value.dtype
    if torch.finfo(source).max > 2 * torch.finfo(dtype).max:
        largest = decoded(value, torch.float32).nan_to_num(0, 0, 0).abs().max()
        if largest.to(dtype).float().isinf():
            raise CheckpointError(
                f"{name} holds {largest:g}, which overflows {dtype}. Use a wider dtype."
            )


def _value(place: Place, name: str, found: Value, device: Any) -> Value:
    """On its device and in the model's dtype."""
    old, plans = place.old, plans_of(place.module)
    is_parameter, dtype = place.attribute in parameters_of(place.module), old.dtype
    for weight, entry in plans.items():
        if is_parameter and not entry.is_quantized and dtype.is_floating_point:
            dtype = children_of(place.module)[slot(weight)].dtype  # type: ignore[union-attr]
    current = (old.quantized() if isinstance(old, StoredWeight) else old).device
    device = device if device is not None else "cpu" if current.type == "meta" else current
    check_fits(name, found, dtype)
    if isinstance(found, QuantizedTensor) and is_parameter:
        return found.to(device)._with(dtype=dtype)
    return decoded(found, torch.float32).to(device, dtype).contiguous()


def _are_equal(a: Value, b: Value) -> bool:
    if isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor):
        pairs = zip(tensors_of(a), tensors_of(b), strict=True)
        return a.scheme == b.scheme and all(x is y or _are_equal(x, y) for x, y in pairs)  # type: ignore[arg-type]
    both = isinstance(a, Tensor) and isinstance(b, Tensor) and a.device == b.device
    return both and torch.equal(as_bytes(a), as_bytes(b))  # type: ignore[arg-type]


def _values(
    places: list[Place], matched: dict[str, Supply], checkpoint: Checkpoint, device: Any
) -> dict[str, Value]:
    """Places that are tied in the model get one object, unless their stored values differ."""
    values, tied, read = {}, {}, {}  # type: ignore[var-annotated]
    with progress("Loading", len(places)) as advance:
        for place in places:
            supply = matched[place.name]
            if id(supply) not in read:
                new = _value(place, supply.stored[0], supply.get(checkpoint.__getitem__), device)
                first = tied.setdefault(id(place.old), new)
                read[id(supply)] = first if first is new or _are_equal(first, new) else new
            values[place.name] = read[id(supply)]
            advance()
    return values


def _entry(place: Place, q: QuantizedTensor, survey: Survey) -> LayerPlan:
    """A checkpoint may hold any parameter narrow, also in a layer of a kind that we do not know."""
    known = survey.layers.get(label(place.path, place.attribute))
    if known is not None:
        return replace(known, scheme=q.scheme, reason="")
    return LayerPlan(
        scheme=q.scheme, module=place.path, weight=place.attribute, shape=tuple(q.shape),
        type=original_class(place.module).__name__, dtype=q.dtype, out_axes=(0,), in_axis=-1,
    )  # fmt: skip


def _fill(places: list[Place], values: dict[str, Any]) -> None:
    """A Parameter stays the same object, so that an optimizer still holds it."""
    holders: dict[int, nn.Parameter] = {}
    filled = set()
    for place in places:
        value, parameters = values[place.name], parameters_of(place.module)
        if place.attribute not in parameters:
            buffers_of(place.module)[place.attribute] = value
            continue
        old = parameters[place.attribute]
        if id(value) not in holders and (old is None or old.is_meta or id(old) in filled):
            holders[id(value)] = nn.Parameter(value, is_trainable(place.old))
        elif id(value) not in holders and old is not None:
            with torch.inference_mode(old.is_inference()), torch.no_grad():
                if old.device == value.device:
                    old.copy_(value)
                else:
                    old.data = value
            holders[id(value)] = old
            filled.add(id(old))
        parameters[place.attribute] = holders[id(value)]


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
    try:
        torch.device("cpu" if device is None else device)  # type: ignore[call-overload]
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f'device is one device, such as "cuda:0", not {device!r}.') from error
    survey, checkpoint, names = Survey(model), Checkpoint(folder), DiskNames(model)
    places = list(places_of(survey))
    found = supplies(places, names, checkpoint, rename)
    apart = adapters.read(model, checkpoint._folder) if names.has_adapters else None
    if not names.has_adapters and adapters.stored_in(checkpoint._folder):
        warnings.warn(
            f"{checkpoint._folder} holds a peft adapter, which is not applied to this model. "
            "checkpoints.from_pretrained applies it.",
            stacklevel=2,
        )
    places = [p for p in places if apart is None or not survey.in_adapter(p.name)]
    matched, spellings = _matched(places, found, checkpoint), spellings_of(survey, names)
    with torch.inference_mode(False), torch.no_grad():
        buffers = {path: _rebuilt_buffers(survey, path) for path in survey.modules}
        values = _values(places, matched, checkpoint, device)
    layers: dict[str, LayerPlan] = {}
    parts: dict[str, Parts] = {}
    firsts: dict[int, str] = {}
    for place in places:
        q, name = values[place.name], label(place.path, place.attribute)
        if not isinstance(q, QuantizedTensor) or survey.aliases[place.module][0] != place.path:
            continue
        stored, kind = matched[place.name].stored, kind_of(place.module)
        wanted = activations and kind is not None and kind.takes_inputs
        choice = checkpoint._choice(stored[0], spellings.get(name, ())) if wanted else {}
        inputs, first = choice.get("activations"), firsts.setdefault(id(q), name)
        layers[name] = replace(
            _entry(place, q, survey),
            activations=inputs,
            compute=wide_dtype(checkpoint._noted("compute", names.bare(place.name))),
            tied_to=None if first == name else first,
        )
        parts[name] = {place.attribute: StoredWeight(q, layers[name].is_swizzled)}
        if inputs and choice.get("static"):
            fixed = Stored(q.dtype, inputs, **fixed_input(checkpoint, stored, inputs))
            parts[name][input_slot(place.attribute)] = fixed.to(q.device)

    def fill() -> None:
        _fill([p for p in places if not isinstance(values[p.name], QuantizedTensor)], values)
        for path, rebuilt in buffers.items():
            for name, buffer in rebuilt.items():
                buffers_of(survey.modules[path])[name] = buffer
        if apart is not None:
            adapters.put(model, apart)
        if device is not None:
            model.to(device)  # type: ignore[call-overload]

    converted = {entry.module for entry in layers.values()}
    others = [module for module, (path, *_) in survey.aliases.items() if path not in converted]
    install(survey, Plan(layers={}), layers, parts.__getitem__, restored=others, fill=fill)
    return model
