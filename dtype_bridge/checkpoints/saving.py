"""save: a model to a compressed-tensors folder."""

import functools
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dtype_bridge.checkpoints.layouts.compressed_tensors import (
    Group,
    input_tensors,
    quantization_config,
)
from dtype_bridge.checkpoints.shards import CheckpointError
from dtype_bridge.checkpoints.writer import SHARD_BYTES, Item, write, write_json
from dtype_bridge.models.files import PathLike, as_path
from dtype_bridge.models.plans.entries import shown
from dtype_bridge.models.plans.hf_config import without_block
from dtype_bridge.models.plans.patterns import joined
from dtype_bridge.models.plans.survey import check_model
from dtype_bridge.models.runtime.layers import Converted, slot
from dtype_bridge.models.runtime.replay import Scripted


def _group(layer: Any) -> Group:
    entry = layer.planned
    if not issubclass(type(layer), nn.Linear):
        raise CheckpointError(f"compressed-tensors holds Linear layers, not a {entry.type}.")
    if not entry.is_quantized:
        raise CheckpointError("compressed-tensors has no quantized inputs on a plain weight.")
    if entry.is_static and layer._part("input") is None:
        raise CheckpointError("Calibration never reached it, so its input has no scale.")
    group = Group(entry.scheme, entry.activations, layer._part("input") is not None)
    group.check(entry.shape)
    return group


def _groups(model: nn.Module) -> dict[str, Group]:
    groups = {}
    for name, module in model.named_modules(remove_duplicate=False):
        try:
            if isinstance(module, Scripted) and module._script.operators:
                raise CheckpointError("compressed-tensors has no quantized functional operators.")
            if isinstance(module, Converted) and (
                module.quantized_weights or module.planned.activations
            ):
                groups[name] = _group(module)
        except CheckpointError as error:
            raise CheckpointError(
                f"{shown(name)}: {error} Skip it, or store model.state_dict() and plan.save(...)."
            ) from error
    return groups


def _plain(name: str, tensor: Tensor) -> Item:
    return Item(name, tensor.nbytes, functools.partial(tensor.view, tensor.shape))


def _items(model: nn.Module, groups: dict[str, Group]) -> list[Item]:
    items, seen = [], set()
    stored = {joined(name, slot(part)) for name in groups for part in ("weight", "input")}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise CheckpointError(f"{name} holds no values to save.")
        # A tied weight is written once, under its first name.
        if name.rpartition(".")[0] not in stored and id(tensor) not in seen:
            items.append(_plain(name, tensor))
        seen.add(id(tensor))
    for name, group in groups.items():
        layer: Any = model.get_submodule(name)
        weight = layer._part("weight").quantized
        items.append(Item(joined(name, "weight"), weight().nbytes, weight, group))
        if group.activations and group.static:
            scales = input_tensors(group.activations, layer._part("input").tensors())
            items += [_plain(joined(name, suffix), t) for suffix, t in scales.items()]
    return sorted(items, key=lambda item: item.name)


def _add_configs(model: Any, groups: dict[str, Group], draft: Path) -> None:
    config = {}
    if hasattr(getattr(model, "config", None), "to_diff_dict"):  # A transformers model.
        config = without_block(model.config.to_diff_dict())
        config |= {"architectures": [type(model).__name__]}
        config |= {"dtype": str(model.dtype).removeprefix("torch.")}
        if generation := getattr(model, "generation_config", None):
            generation.to_json_file(draft / "generation_config.json")
    if groups:
        linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        config["quantization_config"] = quantization_config(groups, linears)
    write_json(draft / "config.json", config)


def save(
    model: nn.Module, folder: PathLike, *, overwrite: bool = False, shard_bytes: int = SHARD_BYTES
) -> None:
    """Writes the model in the compressed-tensors layout. The folder appears whole or not at all."""
    check_model(model)
    model = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    groups = _groups(model)
    configs = functools.partial(_add_configs, model, groups)
    write(as_path(folder), _items(model, groups), configs, overwrite, shard_bytes, False)
