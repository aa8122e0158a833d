"""Keeps one global scale for the layers that vLLM fuses into one.

A group is the layers that share a tensor-level scale. Each has the group's name in its `group`.
"""

from collections.abc import Sequence
from dataclasses import replace

from dtype_bridge.layouts.fused import fused_sets
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.tensors.schemes import Scheme


def _common_group(names: Sequence[str], layers: dict[str, LayerPlan]) -> str | None:
    """Returns the group that these fused layers can all join, or None if they cannot share one."""
    entries = [layers[name] for name in names]
    are_quantized_alike = len({(entry.scheme, entry.scale_rule) for entry in entries}) == 1
    given_groups = {entry.group for entry in entries if entry.group is not None}
    if not are_quantized_alike or len(given_groups) > 1:
        return None
    return given_groups.pop() if given_groups else names[0]  # A new group is named for a layer.


def sharing_scales(layers: dict[str, LayerPlan]) -> dict[str, LayerPlan]:
    """Returns the layers, with each set that vLLM fuses in one group if it has a global scale.

    A set joins the one group that the user gave any of its layers. It stays as it is if they are in
    several groups, or differ in scheme or scale rule.
    """
    layers = dict(layers)
    with_global_scale = [
        name
        for name, entry in layers.items()
        if isinstance(entry.scheme, Scheme) and entry.scheme.global_scale
    ]
    # Each set is siblings, such as an attention's q_proj, k_proj and v_proj.
    for names in fused_sets(with_global_scale).values():
        group = _common_group(names, layers)
        if group is not None:
            for name in names:
                layers[name] = replace(layers[name], group=group)
    return layers
