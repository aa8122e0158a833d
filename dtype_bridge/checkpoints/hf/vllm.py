"""What vLLM would refuse or misread in a compressed-tensors checkpoint, from reading its source."""

from collections.abc import Iterator, Mapping

from dtype_bridge.checkpoints.publishers.compressed_tensors import ConfigGroup
from dtype_bridge.models.plans.fused import fused_sets
from dtype_bridge.tensors.storage import format_of


def _remedy(group: ConfigGroup) -> str | None:
    """Returns what to change so that vLLM loads the group, or None if it does already."""
    weights, inputs = group.weights, group.activations
    element = format_of(weights.element)
    same_element = inputs is not None and inputs.element == weights.element
    by_tensor_or_row = weights.block in ((), (-1,))
    if weights.name in ("mxfp4", "mxfp8"):
        return None
    if weights.name == "nvfp4":
        return None if inputs in (None, weights) else "Use nvfp4 inputs, or unquantized ones."
    if element.kind == "float" and len(weights.block) == 2:
        return None if same_element and not group.static else 'Add activations="fp8_group".'
    if element.kind == "float":
        loads = by_tensor_or_row and (inputs is None or same_element)
        return None if loads else "Use fp8_row, with FP8 inputs or unquantized ones."
    if inputs is None:
        return None if weights.block else "Use int8_row or int4_group."
    weights_fit = element.bits == 8 and by_tensor_or_row and not weights.zero_point
    input_block = () if group.static else (-1,)
    inputs_fit = inputs.block == input_block and format_of(inputs.element).name in ("int8", "uint8")
    if weights_fit and inputs_fit:
        return None
    return "Use int8_row, with int8_row inputs or calibrated int8 ones."


def complaints(layers: Mapping[str, ConfigGroup | None], rows: Mapping[str, int]) -> Iterator[str]:
    """Yields what vLLM would refuse. `layers` has every Linear, with None if it is unquantized."""
    for group in dict.fromkeys(layers.values()):
        if group and (remedy := _remedy(group)):
            scheme = group.activations or "unquantized"
            inputs = f"static {scheme}" if group.static else scheme
            yield f"vLLM does not load {group.weights} weights with {inputs} inputs. {remedy}"
    for parts in fused_sets(layers).values():
        group, *others = [layers[name] for name in parts]
        if any(other != group for other in others):
            yield f"vLLM fuses {' and '.join(parts)}, so it needs one scheme for them, or none."
            return
        if group is None or len(group.weights.block) != 2:
            continue
        height = group.weights.block[0]
        if any(rows[name] % height for name in parts[:-1]):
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
