"""save: a model to a folder that its own library and vLLM can load."""

import functools
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import children_of
from dtype_bridge.checkpoints.files.shards import CheckpointError
from dtype_bridge.checkpoints.files.writer import SHARD_BYTES, PendingTensor, write
from dtype_bridge.checkpoints.hf import adapters
from dtype_bridge.checkpoints.hf.export_rules import Contents, ExportedTensor
from dtype_bridge.checkpoints.hf.tensor_mapping import Place, places_of
from dtype_bridge.models.json_files import PathLike, as_path
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.entries import shown, target_name
from dtype_bridge.models.plans.hf_config import without_block
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.patterns import joined
from dtype_bridge.models.runtime.weight_parts import values_of
from dtype_bridge.models.static.replay import SCRIPT
from dtype_bridge.models.stored import StoredWeight, input_slot, plans_of, slot


def _candidate(place: Place, names: DiskNames, tie: list[Place]) -> ExportedTensor:
    layer, held, old = place.module, names.bare(place.name), place.old
    if not isinstance(old, StoredWeight):
        return ExportedTensor(names.on_disk(held), old, old.detach, place=held, layer=layer)
    entry = plans_of(layer)[place.attribute]
    fixed: Any = children_of(layer).get(slot(input_slot(place.attribute)))
    if entry.is_static and fixed is None:
        raise CheckpointError(
            f"{shown(place.path)}: Calibration never reached it, "
            "so its input has no scale. Skip it."
        )
    alike = len({isinstance(other.module, nn.Linear) for other in tie}) == 1
    return ExportedTensor(
        names.on_disk(held), old.quantized().unswizzle(), lambda: old.forward().unswizzle(),
        functools.partial(values_of, layer, place.attribute), held, layer, entry.activations,
        {} if fixed is None else fixed.forward(),
        "" if alike else "its weight is an embedding's too",
    )  # fmt: skip


def _rearranged(candidates: list[ExportedTensor], names: DiskNames) -> Iterator[ExportedTensor]:
    """Where transformers does more than rename as it saves, it does so here too, on wide values."""
    others = {}
    for c in candidates:
        assert c.place is not None and c.layer is not None
        is_split = c.is_stack and names.expert_layers(c.place, c.layer) is not None
        if is_split or names.reverse_converter(c.place) is None:
            yield c
        else:
            others[c.place] = c.widened().make()
            if c.group:
                warnings.warn(
                    f"{c.place}: written decoded, as transformers rearranges it.", stacklevel=4
                )
    if others:
        for name, tensor in hf.as_saved(names.model, others).items():
            yield ExportedTensor(name, tensor, tensor.detach)


def _candidates(survey: Survey, names: DiskNames) -> list[ExportedTensor]:
    ties: dict[int, list[Place]] = {}
    for place in places_of(survey):
        tensor = place.old.forward().data if isinstance(place.old, StoredWeight) else place.old
        if tensor.is_meta:
            raise CheckpointError(f"{place.name} holds no values to save.")
        if not (names.has_adapters and survey.in_adapter(place.name)):
            ties.setdefault(id(place.old), []).append(place)
    found = []
    for tie in ties.values():
        # A tied weight is written once, under its first name. Loaders do not tie narrow layers.
        first = _candidate(tie[0], names, tie)
        found += [
            first,
            *[_candidate(p, names, tie) for p in tie[1:] if first.group and not first.obstacle],
        ]
    return sorted(_rearranged(found, names), key=lambda c: c.name)


def _losses(survey: Survey) -> Iterator[str]:
    for name, module in survey.modules.items():
        if SCRIPT in vars(module) and vars(module)[SCRIPT].operators:
            yield f"Quantized functional operators, as in {shown(name)}, are not written."
        if any(e.activations and not e.is_quantized for e in plans_of(module).values()):
            yield f"Quantized inputs on a plain weight, as in {shown(name)}, are not written."


def _config(model: Any) -> dict[str, Any] | None:
    if hasattr(getattr(model, "config", None), "to_diff_dict"):  # A transformers model.
        config = json.loads(model.config.to_json_string()) | {
            "architectures": [type(model).__name__]
        }
        return without_block(config | {"dtype": str(model.dtype).removeprefix("torch.")})
    if hasattr(model, "to_json_string") and hasattr(model, "config_name"):  # A diffusers model.
        return without_block(json.loads(model.to_json_string()))
    return None


def save(
    model: nn.Module, folder: PathLike, *, overwrite: bool = False, shard_bytes: int = SHARD_BYTES
) -> None:
    """Writes the model in the compressed-tensors layout. It is there whole or not at all.

    With `overwrite`, the files of an old checkpoint are replaced, and all others are left alone.
    """
    survey, names = Survey(model), DiskNames(model)
    if any(type(m).get_extra_state is not nn.Module.get_extra_state for m in survey.aliases):
        raise CheckpointError(
            "The model has extra state, which safetensors cannot hold. Use its state_dict."
        )
    config, active = _config(names.model), adapters.of_model(model) if names.has_adapters else {}
    contents = Contents(_candidates(survey, names), names, config or {}, by_class=False)
    contents.notes += list(_losses(survey))[:1]
    contents.warn()
    if active and contents.block and len(contents.block.get("config_groups", ())) == 1:
        contents.block["dequantize"] = True  # Or peft casts the adapter to the dtype of the codes.
    compute = {
        names.bare(joined(name, weight)): target_name(entry.compute)
        for name, module in survey.modules.items()
        for weight, entry in plans_of(module).items()
        if entry.compute
    }

    def files(draft: Path) -> None:
        if generation := getattr(names.model, "generation_config", None):
            generation.to_json_file(draft / "generation_config.json")
        if names.has_adapters:
            adapters.write(model, draft)

    notes = {"compute": compute} | adapters.note(active)
    output = PendingTensor(as_path(folder), overwrite, shard_bytes)
    write(output, contents.items, config, contents.block, files, notes)
