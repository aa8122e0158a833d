"""Which layers each group of a compressed-tensors config targets, and which it ignores.

A group is the schemes that some layers share. A dense layer is any that is no expert. A layer may
have one name on disk and another, its `memory_name`, in the model, and the config lists both.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from dtype_bridge.checkpoints.readers.exported import ONE_EXPERT, Matrix
from dtype_bridge.layouts import compressed_tensors
from dtype_bridge.layouts.compressed_tensors import ConfigGroup
from dtype_bridge.models.plans.disk_names import DiskNames

# Output heads, which a checkpoint leaves out if they are tied. For when the model is not at hand.
_HEADS = "lm_head", "lm_head.decoder", "predictions.decoder", "vocab_projector", "proj_out"


# For each group, the names and patterns that it targets. None stands for the unquantized layers.
_Targets = dict[ConfigGroup | None, list[str]]


def _spellings(layer: str, matrix: Matrix) -> list[str]:
    """Returns a layer's name on disk, and its name in the model if that differs."""
    return list(dict.fromkeys([layer, matrix.memory_name]))


def _dense_targets(matrices: Mapping[str, Matrix]) -> _Targets:
    """Returns the names of each group's dense layers, on disk and in memory, but no embeddings."""
    targets: _Targets = defaultdict(list)
    for layer, matrix in matrices.items():
        if not ONE_EXPERT.fullmatch(layer) and not matrix.is_embedding:
            targets[matrix.group] += _spellings(layer, matrix)
    return targets


def _patterns_for_all_experts(stem: str, names: DiskNames | None) -> list[str]:
    """Returns the config's regexes for all the layers below a module such as "mlp.experts".

    `stem` is that module's name on disk. If the model calls it otherwise, there is a second regex
    for that name. `names` is None if there is no model.
    """
    # The dot is added and cut off again, as a renaming may match only up to a dot.
    memory_stem = names.renamed(f"{stem}.")[:-1] if names else stem
    spellings = dict.fromkeys([stem, memory_stem])
    return [rf"re:{re.escape(name)}\." for name in spellings]


def _expert_targets(matrices: Mapping[str, Matrix], names: DiskNames | None) -> _Targets:
    """Returns the "re:" patterns for each group's experts, with the unquantized ones under None.

    If all the experts of a module share a group, a pattern covers the whole module. Otherwise each
    of their Linears gets its own.
    """
    # By a stem such as "layers.0.mlp.experts", the group of each expert's Linear below it.
    groups_by_stem: dict[str, dict[str, ConfigGroup | None]] = defaultdict(dict)
    for layer, matrix in matrices.items():
        if match := ONE_EXPERT.fullmatch(layer):
            groups_by_stem[match["stem"]][layer] = matrix.group

    targets: _Targets = defaultdict(list)
    for stem, group_by_layer in groups_by_stem.items():
        groups = set(group_by_layer.values())
        if len(groups) == 1:
            targets[groups.pop()] += _patterns_for_all_experts(stem, names)
        else:
            for layer, group in group_by_layer.items():
                targets[group].append(f"re:{re.escape(layer)}$")
    return targets


def _add_embeddings(targets: _Targets, embeddings: Mapping[str, Matrix]) -> None:
    """Adds each quantized embedding's names to the targets of its group, in place.

    The group of the first embedding also targets the class "Embedding".
    """
    layers = sorted(embeddings)
    for layer in layers:
        targets[embeddings[layer].group] += _spellings(layer, embeddings[layer])
    if layers:  # vLLM gives most embeddings no name, and so goes by their class.
        targets[embeddings[layers[0]].group].append("Embedding")


def _unquantized_layers(
    names: DiskNames | None, quantized: set[str], classes: tuple[type, ...]
) -> Iterator[str]:
    """Yields the names of the model's unquantized layers of these classes, for the config's ignore.

    They come from the model, because a tied head has no stored tensor to show it. Each is yielded
    under its name in the model and its name on disk. With no model, it yields a pattern for each
    usual name of a head that is not quantized.

    `names` holds the model, and is None if there is none. `quantized` has the quantized layers'
    names in the model.
    """
    if names is None:
        for head in _HEADS:
            if not any(name.endswith(head) for name in quantized):
                yield f"re:.*{re.escape(head)}$"
        return
    for path, module in names.model.named_modules(remove_duplicate=False):
        memory_name = names.bare(path)  # Without what FSDP and peft add to it.
        if isinstance(module, classes) and memory_name not in quantized:
            yield memory_name
            yield names.on_disk(f"{memory_name}.weight").removesuffix(".weight")


def _rotated_by_size(matrices: Mapping[str, Matrix]) -> dict[int, list[str]]:
    """Returns the names of the rotated layers, by the size of their Hadamard transform."""
    layers_by_size: dict[int, list[str]] = defaultdict(list)
    for layer, matrix in matrices.items():
        if matrix.group and matrix.group.rotate:
            layers_by_size[matrix.group.rotate] += _spellings(layer, matrix)
    return layers_by_size


def config_for(
    matrices: Mapping[str, Matrix],
    names: DiskNames | None,
    unquantized_stacks: Collection[str],
    by_class: bool,
) -> dict[str, Any]:
    """Returns the quantization_config of these matrices.

    With `by_class`, the largest group targets every Linear that is not listed elsewhere.

    `matrices` is by the layers' names on disk. `unquantized_stacks` has patterns for the stacked
    experts, which the config ignores. `names` is None if there is no model.
    """
    dense = _dense_targets(matrices)
    experts = _expert_targets(matrices, names)
    # Only quantized embeddings are among the matrices.
    embeddings = {layer: matrix for layer, matrix in matrices.items() if matrix.is_embedding}

    # The unquantized layers, which are under None, move from the targets to `ignored`.
    ignored = set(unquantized_stacks)
    ignored.update(dense.pop(None, []))
    ignored.update(experts.pop(None, []))
    quantized = {matrix.memory_name for matrix in matrices.values() if matrix.group}
    targeted_classes = (nn.Linear, nn.Embedding) if embeddings else (nn.Linear,)
    ignored.update(_unquantized_layers(names, quantized, targeted_classes))
    ignored -= quantized

    if by_class and dense:
        largest = max(dense, key=lambda group: len(dense[group]))
        dense[largest] = ["Linear"]
    _add_embeddings(dense, embeddings)  # Only now, or "Linear" would have replaced their names.

    groups = [(group, layers) for group, layers in (*dense.items(), *experts.items()) if group]
    config = compressed_tensors.quantization_config(groups, sorted(ignored))
    # The layers whose inputs get a Hadamard transform are listed in a config of their own.
    if rotated_by_size := _rotated_by_size(matrices):
        config["transform_config"] = compressed_tensors.transform_config(rotated_by_size)
    return config
