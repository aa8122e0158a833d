"""load: a checkpoint into a model, with its weights kept narrow."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge.checkpoints.layouts.compressed_tensors import INPUT_SUFFIXES, input_scales
from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.checkpoints.shards import CheckpointError
from dtype_bridge.models.conversion import Model, restore, uninterrupted
from dtype_bridge.models.derived import original_class
from dtype_bridge.models.files import PathLike
from dtype_bridge.models.kinds import LINEAR, kind_of
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.patterns import joined, lineage
from dtype_bridge.models.plans.survey import Survey, held
from dtype_bridge.models.progress import progress
from dtype_bridge.models.runtime.installation import Parts, install
from dtype_bridge.models.runtime.layers import Converted
from dtype_bridge.models.runtime.replay import SCALES
from dtype_bridge.models.stored import Stored, StoredWeight
from dtype_bridge.tensors.quantized import QuantizedTensor


class _Place(NamedTuple):
    path: str
    module: nn.Module
    attribute: str
    old: Any  # A tensor or a StoredWeight.

    @property
    def name(self) -> str:
        return joined(self.path, self.attribute)


def _places(survey: Survey) -> Iterator[_Place]:
    for path, module in survey.modules.items():
        found = {name: held(module, name) for name in module._parameters} | module._buffers
        for attribute, old in found.items():
            if old is not None and attribute not in (SCALES, *module._non_persistent_buffers_set):
                yield _Place(path, module, attribute, old)


def _sources(
    places: list[_Place], stored_as: dict[str, str], checkpoint: Checkpoint, prefix: str
) -> dict[str, str]:
    """The tensor for each place: its own, or that of a place it is tied to."""
    ties = defaultdict(list)
    for place in places:
        ties[id(place.old)].append(place.name)
    sources = {}
    for place in places:
        names = [place.name, *ties[id(place.old)]]
        names += [name.removeprefix(f"{prefix}.") for name in names]
        source = next((stored_as[name] for name in names if name in stored_as), None)
        if source is None:
            raise CheckpointError(
                f"The model has {place.name}, but {checkpoint} does not. If it is stored under "
                "another name, as transformers does for some models, pass rename=."
            )
        stored, wanted = tuple(checkpoint.describe(source).shape), tuple(place.old.shape)
        if stored != wanted:
            raise CheckpointError(f"{source} has shape {stored}, but the model's has {wanted}.")
        sources[place.name] = source
    return sources


def _rebuilt_buffers(survey: Survey, path: str) -> dict[str, Tensor]:
    """Meta buffers that no checkpoint holds, such as rotary tables, as transformers makes them."""
    module = survey.modules[path]
    unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
    blank = {name: t for name, t in unsaved.items() if t is not None and t.is_meta}
    if not blank:
        return {}
    owners = [survey.modules[name] for name in lineage(path)[::-1]]
    initialize: Any = next((m._init_weights for m in owners if hasattr(m, "_init_weights")), None)
    made: list[Any] = []
    for filler in (0, 1):  # What was not initialized keeps its filler.
        twin = copy.copy(module)
        twin._buffers = module._buffers | {
            name: torch.full_like(t, filler, device="cpu") for name, t in blank.items()
        }
        if initialize and all(parameter.is_meta for parameter in module.parameters()):
            initialize(twin)
        made.append(twin._buffers)
    for name in blank:
        if not torch.equal(made[0][name], made[1][name]):
            raise CheckpointError(
                f"{joined(path, name)} is on the meta device, and no checkpoint holds it. "
                "Give that buffer its values first."
            )
    return {name: made[0][name] for name in blank}


def _layer(
    place: _Place, weight: StoredWeight, checkpoint: Checkpoint, source: str, activations: bool
) -> tuple[LayerPlan, Parts]:
    kind = kind_of(original_class(place.module)) or LINEAR._replace(bind=None)
    inputs = checkpoint._choice(source).get("activations") if activations and kind.bind else None
    entry = LayerPlan(
        scheme=weight.scheme, activations=inputs, module=place.path, weight=place.attribute,
        type=original_class(place.module).__name__, shape=weight.shape, dtype=weight.dtype,
        out_axes=kind.out_axes, in_axis=kind.in_axis,
    )  # fmt: skip
    names = {suffix: source.removesuffix("weight") + suffix for suffix in INPUT_SUFFIXES}
    stored: Any = {suffix: checkpoint[name] for suffix, name in names.items() if name in checkpoint}
    parts: Parts = {place.attribute: weight}
    if inputs and (fixed := input_scales(inputs, stored)):
        parts["input"] = Stored(weight.dtype, **fixed).to(weight.quantized().device)
    return entry, parts


def _device(old: Any, device: Any) -> Any:
    current = (old.quantized() if isinstance(old, StoredWeight) else old).device
    return device if device is not None else "cpu" if current.type == "meta" else current


def _value(place: _Place, found: Tensor | QuantizedTensor, device: Any) -> Any:
    layer, dtype = place.module, place.old.dtype
    is_parameter = place.attribute in layer._parameters
    if isinstance(layer, Converted) and is_parameter and not layer.planned.is_quantized:
        dtype = layer._part(layer.planned.weight).dtype  # What `restore` gives it.
    if isinstance(found, QuantizedTensor) and is_parameter:
        return StoredWeight(found).to(device, dtype)
    found = found.dequantize() if isinstance(found, QuantizedTensor) else found
    found = found.to(device, dtype)
    return nn.Parameter(found, getattr(place.old, "requires_grad", True)) if is_parameter else found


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
    says, unless `activations=False`. `rename` turns a stored name into the model's. The model
    changes only once everything has been read.
    """
    survey, checkpoint = Survey(model), Checkpoint(folder)
    places = list(_places(survey))
    stored_as = {rename(name): name for name in checkpoint}
    sources = _sources(places, stored_as, checkpoint, getattr(model, "base_model_prefix", ""))
    used = set(sources.values())
    if unused := [n for n in checkpoint if n not in used and not n.endswith(INPUT_SUFFIXES)]:
        more = f" and {len(unused) - 1} more tensors" * (len(unused) > 1)
        warnings.warn(f"The model has no place for {unused[0]}{more}.", stacklevel=2)
    values: dict[str, Any] = {}
    tied: dict[int, Any] = {}
    with torch.inference_mode(False), torch.no_grad(), progress("Loading", len(places)) as advance:
        buffers = {path: _rebuilt_buffers(survey, path) for path in survey.modules}
        for place in places:
            if (source := sources[place.name]) not in values:
                new = _value(place, checkpoint[source], _device(place.old, device))
                first = tied.setdefault(id(place.old), new)
                both = isinstance(new, Tensor) and isinstance(first, Tensor) and new is not first
                values[source] = first if both and torch.equal(first, new) else new
            advance()
        layers = {
            place.name: _layer(place, values[source], checkpoint, source, activations)
            for place in places
            if isinstance(values[source := sources[place.name]], StoredWeight)
        }
        with uninterrupted():
            restore(model)
            for place in places:
                _put(place, values[sources[place.name]], layers.get(place.name))
            for path, rebuilt in buffers.items():
                survey.modules[path]._buffers.update(rebuilt)
            if device is not None:
                model.to(device)  # type: ignore[call-overload]
    return model


def _put(place: _Place, value: Any, layer: tuple[LayerPlan, Parts] | None) -> None:
    if layer is not None:
        install(place.module, *layer)
    else:
        setattr(place.module, place.attribute, value)
