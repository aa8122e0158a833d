"""The layers that vLLM fuses into one, keeping one scheme and one global scale for them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.patterns import joined
from dtype_bridge.tensors.schemes import Scheme

_FUSED = {
    ("q_proj", "k_proj", "v_proj"): "qkv_proj",
    ("query", "key", "value"): "qkv_proj",
    ("gate_proj", "up_proj"): "gate_up_proj",
    ("w1", "w3"): "gate_up_proj",
    ("q_a_proj", "kv_a_proj_with_mqa"): "fused_qkv_a_proj",
    ("wq_a", "wkv"): "fused_wqa_wkv",
    ("q_a_proj", "kv_proj"): "fused_wqa_wkv",
    ("in_proj_qkv", "in_proj_z"): "in_proj_qkvz",
    ("in_proj_b", "in_proj_a"): "in_proj_ba",
}
_PARTS = {part for parts in _FUSED for part in parts}


def fused_sets(names: Iterable[str]) -> dict[str, list[str]]:
    """Each set of sibling layers that is fused, by the name that vLLM gives the whole."""
    children: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        parent, _, leaf = name.removesuffix(".base_layer").rpartition(".")
        if leaf in _PARTS:
            children[parent][leaf] = name
    return {
        joined(parent, whole): present
        for parent, leaves in children.items()
        for parts, whole in _FUSED.items()
        if len(present := [leaves[part] for part in parts if part in leaves]) > 1
    }


def sharing_scales(layers: dict[str, LayerPlan]) -> dict[str, LayerPlan]:
    """Groups the fused layers that have a global scale, where the user has not grouped them."""
    layers = dict(layers)
    having = [
        n for n, e in layers.items() if isinstance(e.scheme, Scheme) and e.scheme.global_scale
    ]
    for names in fused_sets(having).values():
        entries = [layers[name] for name in names]
        groups = {entry.group for entry in entries} - {None}
        if len(groups) < 2 and len({(entry.scheme, entry.scale_rule) for entry in entries}) == 1:
            group = groups.pop() if groups else names[0]
            layers |= {name: replace(layers[name], group=group) for name in names}
    return layers
