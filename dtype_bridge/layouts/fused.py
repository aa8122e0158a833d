"""The layers that vLLM fuses into one, and its names for them, which configs use too."""

from collections import defaultdict
from collections.abc import Iterable

from dtype_bridge.plumbing.module_names import joined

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
    """Returns each set of sibling layers that is fused, by vLLM's name for the whole.

    For example: {"mlp.gate_up_proj": ["mlp.gate_proj", "mlp.up_proj"]}.
    """
    children: dict[str, dict[str, str]] = defaultdict(dict)  # Full names, by parent and leaf.
    for name in names:
        # peft moves the layer that it adapts down to `base_layer`.
        parent, _, leaf = name.removesuffix(".base_layer").rpartition(".")
        if leaf in _PARTS:
            children[parent][leaf] = name
    sets = {}
    for parent, leaves in children.items():
        for parts, whole in _FUSED.items():
            present = [leaves[part] for part in parts if part in leaves]
            if len(present) > 1:
                sets[joined(parent, whole)] = present
    return sets
