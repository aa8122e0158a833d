"""What vLLM would refuse or misread in a compressed-tensors checkpoint, from reading its source."""

from collections.abc import Iterator, Mapping

from dtype_bridge.checkpoints.publishers.compressed_tensors import Group
from dtype_bridge.models.plans.fused import fused_sets
from dtype_bridge.tensors.storage import format_of


def _remedy(group: Group) -> str | None:
    """None if vLLM takes the group."""
    weights, inputs, element = group.weights, group.activations, format_of(group.weights.element)
    inputs_alike = inputs is not None and inputs.element == weights.element
    by_tensor_or_row = weights.block in ((), (-1,))
    if weights.name in ("mxfp4", "mxfp8"):
        return None
    if weights.name == "nvfp4":
        return None if inputs in (None, weights) else "Use nvfp4 inputs, or wide ones."
    if element.kind == "float" and len(weights.block) == 2:
        return None if inputs_alike and not group.static else 'Add activations="fp8_group".'
    if element.kind == "float":
        taken = by_tensor_or_row and (inputs is None or inputs_alike)
        return None if taken else "Use fp8_row, with FP8 inputs or wide ones."
    if inputs is None:
        return None if weights.block else "Use int8_row or int4_group."
    is_int8 = element.bits == 8 and by_tensor_or_row and not weights.zero_point
    scaled = inputs.block == (() if group.static else (-1,))
    taken = is_int8 and scaled and format_of(inputs.element).name in ("int8", "uint8")
    return None if taken else "Use int8_row, with int8_row inputs or calibrated int8 ones."


def complaints(layers: Mapping[str, Group | None], rows: Mapping[str, int]) -> Iterator[str]:
    """`layers` has every Linear, with None for one that is wide."""
    for group in dict.fromkeys(layers.values()):
        if group and (remedy := _remedy(group)):
            inputs = f"{'static ' * group.static}{group.activations or 'wide'} inputs"
            yield f"vLLM does not load {group.weights} weights with {inputs}. {remedy}"
    for parts in fused_sets(layers).values():
        group, *others = [layers[name] for name in parts]
        if any(other != group for other in others):
            yield f"vLLM fuses {' and '.join(parts)}, so it needs one scheme for them, or none."
            return
        height = group.weights.block[0] if group and len(group.weights.block) == 2 else 1
        if any(rows[name] % height for name in parts[:-1] if group):
            yield f"vLLM fuses {' and '.join(parts)}, so it needs whole blocks of {height} rows."
            return


def scale_complaints(global_scales: Mapping[str, float]) -> Iterator[str]:
    for parts in fused_sets(global_scales).values():
        if len({global_scales[name] for name in parts}) > 1:
            yield (
                f"vLLM fuses {' and '.join(parts)} and keeps one global scale, "
                "but theirs differ, so it would give wrong outputs. "
                "Convert with share_fused=True, which is the default."
            )
            return
