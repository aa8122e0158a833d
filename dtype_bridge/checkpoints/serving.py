"""Applies the known rules of vLLM and transformers to a checkpoint that is already written."""

from collections.abc import Iterator

from torch import nn

from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.checkpoints.readers import expert_stacks, vllm
from dtype_bridge.checkpoints.readers.tensor_mapping import Assembly
from dtype_bridge.checkpoints.source import FolderSource
from dtype_bridge.layouts.compressed_tensors import ConfigGroup
from dtype_bridge.layouts.config import is_expert
from dtype_bridge.plumbing.module_names import parent_of
from dtype_bridge.tensors.quantized import QuantizedTensor


def _is_compressed(checkpoint: Checkpoint) -> bool:
    config = checkpoint._quantization
    return config is not None and config.method == "compressed-tensors"


def _groups(checkpoint: Checkpoint) -> dict[str, ConfigGroup | None]:
    """Returns the group of each matrix by its layer's name, or None if it is not quantized."""
    groups: dict[str, ConfigGroup | None] = {}
    for name in checkpoint:
        like, choice = checkpoint.describe(name), checkpoint._choice(name)
        if like.ndim != 2 or not name.endswith(".weight"):
            continue
        groups[parent_of(name)] = None
        if isinstance(like, QuantizedTensor):
            scheme = choice.scheme or like.scheme
            inputs, is_static = choice.activations, bool(choice.static)
            groups[parent_of(name)] = ConfigGroup(scheme, inputs, is_static, choice.rotate)
    return groups


def _wrongly_declared(source: FolderSource) -> Iterator[str]:
    """Yields the tensors that are stored unquantized, and that vLLM would build quantized."""
    checkpoint = source.checkpoint
    for name in checkpoint:
        like, target = checkpoint.describe(name), source.target_of(name)
        if name in checkpoint._quantized or target is None:
            continue
        in_vllm = None
        if like.ndim == 3 and is_expert(target.name):
            in_vllm = f"{vllm.experts_beside(parent_of(name))}.0.down_proj.weight"
        elif like.ndim == 2 and name.endswith(".weight"):
            in_vllm = None if isinstance(target.module, nn.Embedding) else name
        if in_vllm and checkpoint._choice(in_vllm).scheme:
            yield name


def complaints(source: FolderSource) -> Iterator[str]:
    """Yields what vLLM would refuse or misread, if this is a model of the kind that it serves."""
    checkpoint = source.checkpoint
    architectures = str(checkpoint.config.get("architectures"))
    is_decoder = "ForCausalLM" in architectures or "text_config" in checkpoint.config
    if not (is_decoder and _is_compressed(checkpoint)):
        return
    for name in _wrongly_declared(source):
        yield f"{name} is not quantized, but the config does not ignore it, so vLLM misreads it."
    groups = _groups(checkpoint)
    rows = {layer: checkpoint.describe(f"{layer}.weight").shape[0] for layer in groups}
    yield from vllm.complaints(groups, rows)
    yield from vllm.rotation_complaints(groups, checkpoint, checkpoint.config)
    global_scales = {}
    for layer, group in groups.items():
        if group is not None and f"{layer}.weight_global_scale" in checkpoint._shards.headers:
            global_scales[layer] = float(checkpoint._shards.read(f"{layer}.weight_global_scale"))
    yield from vllm.scale_complaints(global_scales)


def misread_experts(source: FolderSource) -> str | None:
    """Returns which of the checkpoint's experts transformers is known to get wrong, if any."""
    if source.names is None or not _is_compressed(source.checkpoint):
        return None
    for target, stored in source.mapped.values():
        is_split = stored.assembly is Assembly.STACKED
        if is_split and source.names.expert_layers(target.name, target.module) is None:
            return "this family's experts once they are quantized"
    if not source.names.has_stacks:
        return None
    groups = _groups(source.checkpoint)
    of_experts = {group for layer, group in groups.items() if group and is_expert(layer)}
    return expert_stacks.misread_by_transformers(of_experts)
