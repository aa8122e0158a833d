"""What vLLM refuses or misreads in a compressed-tensors checkpoint. .ci/vllm tests these rules."""

import re
from collections.abc import Container, Iterator, Mapping

from dtype_bridge.layouts.compressed_tensors import ConfigGroup
from dtype_bridge.layouts.fused import fused_sets
from dtype_bridge.plumbing.tables import titles
from dtype_bridge.tensors.storage import format_of

VLLM = "vLLM 0.36"
ONE_EXPERT = re.compile(r"(?P<stem>.*\bexperts)\.\d+\.\w+")  # The name of its Linear.


def experts_beside(module: str) -> str:
    """Returns what vLLM calls the experts that this module holds in stacks."""
    return re.sub(r"\.(experts|input_linear|output_linear)$", "", module) + ".experts"


def pattern_for(module: str) -> str:
    """Matches a module and all below it, under whichever prefix vLLM gives the layers."""
    tail = re.sub(r"^.*?(?=\b\w+\.\d+\.)", "", module)
    return rf"re:(.*\.)?{re.escape(tail)}(\.|$)"


def _dense_remedy(group: ConfigGroup) -> str | None:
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
        loads = inputs is None or (same_element and not group.static)
        return None if loads else "Use fp8_group inputs, or unquantized ones."
    if element.kind == "float":
        loads = by_tensor_or_row and (inputs is None or same_element)
        return None if loads else "Use fp8_row, with FP8 inputs or unquantized ones."
    if inputs is None:
        return None if weights.block else "Use int8_row or int4_group."
    if element.bits == 4:
        weights_fit = len(weights.block) == 1 and inputs.name == "int8_row"
    else:
        weights_fit = by_tensor_or_row
    input_block = () if group.static else (-1,)
    inputs_fit = inputs.block == input_block and format_of(inputs.element).name in ("int8", "uint8")
    if weights_fit and inputs_fit and not weights.zero_point:
        return None
    return "Use int8_row, with int8_row inputs or calibrated int8 ones."


def _experts_remedy(group: ConfigGroup) -> str | None:
    """vLLM has fewer kernels for experts than for dense layers."""
    weights, inputs = group.weights, group.activations
    element = format_of(weights.element)
    is_plain_fp8 = element.is_fp8 and format_of(weights.scale).bits == 32
    if is_plain_fp8 and (inputs is None or (inputs.block == ()) != (weights.block == ())):
        return "Use fp8_row with fp8_row inputs, or int8_row with unquantized ones."
    if element.kind == "int" and inputs is not None and (group.static or element.bits < 8):
        return "Use unquantized inputs, or int8_row with int8_row inputs."
    return _dense_remedy(group)


def complaints(layers: Mapping[str, ConfigGroup | None], rows: Mapping[str, int]) -> Iterator[str]:
    """Yields what vLLM would refuse. `layers` has every Linear, with None if it is unquantized."""
    uses = {(group, bool(ONE_EXPERT.fullmatch(name))): None for name, group in layers.items()}
    for group, is_expert in uses:
        if group and (remedy := _experts_remedy(group) if is_expert else _dense_remedy(group)):
            scheme = group.activations or "unquantized"
            inputs = f"static {scheme}" if group.static else scheme
            what = "experts" if is_expert else "weights"
            yield f"{VLLM} does not load {group.weights} {what} with {inputs} inputs. {remedy}"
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


def rotation_complaints(
    layers: Mapping[str, ConfigGroup | None], tensors: Container[str], config: Mapping[str, object]
) -> Iterator[str]:
    rotated = [name for name, group in layers.items() if group and group.rotate]
    if biased := [name for name in rotated if f"{name}.bias" in tensors]:
        yield (
            f"{VLLM} cannot rotate a layer that has a bias: {titles(biased)}. "
            'Give those the override {"rotate": None}.'
        )
    if rotated and ("text_config" in config or "vision_config" in config):
        yield f"{VLLM} renames a multimodal model's layers, and may then not find their rotations."


def scale_complaints(global_scales: Mapping[str, float]) -> Iterator[str]:
    for parts in fused_sets(global_scales).values():
        if len({global_scales[name] for name in parts}) > 1:
            yield (
                f"vLLM fuses {' and '.join(parts)} and keeps one global scale, "
                "but theirs differ, so it would give wrong outputs. "
                "Convert with share_fused=True, which is the default."
            )
            return
