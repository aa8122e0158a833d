"""Which schemes vLLM has a kernel for, on which GPU.

.ci/vllm runs vLLM's own choice of kernels against these rules. Where a kernel is chosen and then
fails or quantizes more than it was asked to, the rule comes from reading that kernel's source.

A scheme's `block` is the shape that shares a scale: () is the tensor, (-1,) a row, (128,) a group
within a row, and (128, 128) a tile. Inputs of None are unquantized, and static ones have a stored
scale. A dense layer is any that is no expert. Marlin, Humming and FlashInfer are vLLM's kernels.
"""

from typing import NamedTuple

from dtype_bridge.layouts.compressed_tensors import ConfigGroup
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.tensors.storage import format_of

_HOPPER = range(900, 1000)
_BLACKWELL = range(1000, 10_000)
_RTX_BLACKWELL = range(1200, 10_000)
_FP8_BLOCK = 128, 128
_W4A8_GROUP = (128,)
_MARLIN_HIDDEN_STEP = 128  # Marlin takes experts only if the hidden size is a multiple of this.
_INTEGER_EXPERTS_REMEDY = "Use int4_group, or int8 in groups (--to int8_row --group-size 64)."
_PORTABLE_REMEDY = "Use fp8_row with fp8_row inputs, or nvfp4."


class Use(NamedTuple):
    """A group of the config, where vLLM is to run it."""

    group: ConfigGroup
    is_expert: bool
    hidden_size: int  # Of the model.
    is_float16: bool
    capability: int  # As cuDNN counts it: 900 for 9.0.

    def __str__(self) -> str:
        scheme = self.group.activations or "unquantized"
        inputs = f"static {scheme}" if self.group.static else scheme
        what = "experts" if self.is_expert else "weights"
        return f"{self.group.weights} {what} with {inputs} inputs"


def is_w4a8_fp8(group: ConfigGroup) -> bool:
    """Returns whether the weights are symmetric int4 in groups, and the inputs FP8 by row."""
    weights = group.weights
    is_int4 = format_of(weights.element).name == "int4" and not weights.zero_point
    is_in_groups = len(weights.block) == 1 and weights.block != (-1,)
    return is_int4 and is_in_groups and group.activations == PRESETS["fp8_row"]


def _dense_remedy(group: ConfigGroup) -> str | None:
    """Returns what to change so that vLLM loads the group, or None if it does already."""
    weights = group.weights
    # MX weights load with any inputs. Other rules check what vLLM then does to those inputs.
    if weights.name in ("mxfp4", "mxfp8"):
        return None
    if weights.name == "nvfp4":
        loads = group.activations is None or group.activations == weights
        return None if loads else "Use nvfp4 inputs, or unquantized ones."
    if format_of(weights.element).kind == "float":
        return _dense_float_remedy(group)
    return _dense_integer_remedy(group)


def _dense_float_remedy(group: ConfigGroup) -> str | None:
    """Returns what to change so that vLLM loads weights such as FP8, or None if it does already."""
    weights = group.weights
    inputs = group.activations
    inputs_have_same_format = inputs is not None and inputs.element == weights.element
    if len(weights.block) == 2:  # In tiles, as fp8_block is.
        loads = inputs is None or (inputs_have_same_format and not group.static)
        return None if loads else "Use fp8_group inputs, or unquantized ones."
    is_by_tensor_or_row = weights.block in ((), (-1,))
    loads = is_by_tensor_or_row and (inputs is None or inputs_have_same_format)
    return None if loads else _PORTABLE_REMEDY


def _dense_integer_remedy(group: ConfigGroup) -> str | None:
    """Returns what to change so that vLLM loads integer weights, or None if it does already."""
    weights = group.weights
    inputs = group.activations
    if inputs is None:  # Unquantized inputs go with any weights but those with only one scale.
        return None if weights.block else "Use int8_row or int4_group."
    # Quantized inputs have to be 8-bit integers, and the weights symmetric. 4-bit weights need a
    # scale for each row or group.
    if format_of(weights.element).bits == 4:
        weights_fit = len(weights.block) == 1 and inputs.name == "int8_row"
    else:
        weights_fit = weights.block in ((), (-1,))  # One scale in all, or one for each row.
    input_block = () if group.static else (-1,)  # One static scale, or a dynamic one for each row.
    inputs_fit = inputs.block == input_block and format_of(inputs.element).name in ("int8", "uint8")
    if weights_fit and inputs_fit and not weights.zero_point:
        return None
    return _PORTABLE_REMEDY


def _experts_remedy(group: ConfigGroup) -> str | None:
    """Returns what to change so that vLLM loads a group of experts, or None if it does already.

    vLLM has fewer kernels for experts than for dense layers.
    """
    weights = group.weights
    inputs = group.activations
    element = format_of(weights.element)
    is_plain_fp8 = element.is_fp8 and format_of(weights.scale).bits == 32  # Not MXFP8.
    # The weights and the inputs must both have one scale for the whole tensor, or neither.
    inputs_match = inputs is not None and (inputs.block == ()) == (weights.block == ())
    if is_plain_fp8 and not inputs_match:
        return "Use fp8_row with fp8_row inputs, or int4_group with unquantized ones."
    # Integer experts take quantized inputs only if the weights have 8 bits and those are dynamic.
    if element.kind == "int" and inputs is not None and (group.static or element.bits < 8):
        return "Use int4_group with unquantized inputs, or fp8_row with fp8_row inputs."
    if element.kind == "int" and not weights.block:  # One scale for the whole tensor.
        return _INTEGER_EXPERTS_REMEDY
    # Beyond those, the rules of dense layers hold.
    return _dense_remedy(group)


def _not_loaded(use: Use) -> str | None:
    """Returns the failure if vLLM cannot load these weights with these inputs, or else None.

    A remedy is a sentence that says what to change, and None if the group loads as it is.
    """
    if is_w4a8_fp8(use.group):  # It loads only in groups of 128, and if dense, only on Hopper.
        has_kernel = use.is_expert or use.capability in _HOPPER
        loads = has_kernel and use.group.weights.block == _W4A8_GROUP
        remedy = None if loads else _PORTABLE_REMEDY
    elif use.is_expert:
        remedy = _experts_remedy(use.group)
    else:
        remedy = _dense_remedy(use.group)
    return None if remedy is None else f"does not load {use}. {remedy}"


def _other_fp8_blocks(use: Use) -> str | None:
    """Returns the failure if the weights are in tiles of any size but 128 x 128."""
    block = use.group.weights.block
    if len(block) == 2 and block != _FP8_BLOCK:
        return f"takes every FP8 block for 128 x 128, and so fails on {use}. Use fp8_block."
    return None


def _integer_experts(use: Use) -> str | None:
    """Returns the failure if no kernel takes these integer experts with unquantized inputs.

    Only Marlin takes a scale for each row, and on Hopper vLLM prefers Humming where it can.

    None is also returned for any other layer. 8-bit experts with a zero point have no kernel.
    """
    weights = use.group.weights
    element = format_of(weights.element)
    is_weight_only_integer = element.kind == "int" and use.group.activations is None
    if not (use.is_expert and is_weight_only_integer):
        return None
    prefers_humming = use.capability in _HOPPER and not weights.zero_point
    gets_marlin = use.hidden_size % _MARLIN_HIDDEN_STEP == 0 and not prefers_humming
    is_by_row = weights.block == (-1,)
    is_asymmetric_8_bit = weights.zero_point and element.bits == 8
    if is_asymmetric_8_bit or (is_by_row and not gets_marlin):
        return f"does not start {use}. {_INTEGER_EXPERTS_REMEDY}"
    return None


def _int8_products(use: Use) -> str | None:
    """Returns the failure if a dense layer multiplies int8 by int8 on Blackwell."""
    is_int8_product = use.group.format == "int-quantized"  # 8-bit weights, with quantized inputs.
    if is_int8_product and not use.is_expert and use.capability in _BLACKWELL:
        return f"has no int8 product on Blackwell, so it fails on {use}. {_PORTABLE_REMEDY}"
    return None


def _mxfp8_inputs(use: Use) -> str | None:
    """Returns the failure if vLLM quantizes the inputs of MXFP8 weights, though it was not asked.

    vLLM passes over an MX group's input scheme, and takes whichever kernel is the fastest.
    """
    if use.group.weights.name != "mxfp8" or use.group.activations is not None:
        return None
    keeps_inputs = use.is_expert and use.capability in _RTX_BLACKWELL
    if use.capability in _BLACKWELL and not keeps_inputs:
        return f"quantizes the inputs of {use}. {_PORTABLE_REMEDY}"
    return None


def _dense_mxfp4_inputs(use: Use) -> str | None:
    """Returns the failure if the kernel for dense MXFP4 is missing, or quantizes inputs further.

    Dynamic FP8 inputs in blocks run on any GPU. For all other inputs, vLLM chooses the kernel by
    the GPU alone, as it does for MXFP8.
    """
    if use.group.weights.name != "mxfp4" or use.is_expert:
        return None
    inputs = use.group.activations
    has_blocked_fp8_inputs = inputs and format_of(inputs.element).is_fp8 and inputs.block
    if has_blocked_fp8_inputs and not use.group.static:
        return None
    remedy = "Convert this folder to nvfp4, which keeps its values."
    if use.capability in _RTX_BLACKWELL:
        return f"chooses a kernel for {use} that this GPU lacks. {remedy}"
    if use.capability in _BLACKWELL and inputs != use.group.weights:
        return f"quantizes the inputs of {use}, to FP4. {remedy}"
    if use.capability in _HOPPER and inputs is None:
        return f"quantizes the inputs of {use}, to FP8. {remedy}"
    return None


def _needs_bfloat16(use: Use) -> bool:
    """Returns whether the kernel that vLLM chooses exists only for bfloat16.

    That holds for Marlin with E8M0 scales, and for some of FlashInfer's kernels.
    """
    inputs = use.group.activations  # None if they are unquantized.
    is_before_hopper = use.capability < _HOPPER.start
    is_blackwell = use.capability in _BLACKWELL
    is_rtx_blackwell = use.capability in _RTX_BLACKWELL
    match use.group.weights.name:
        case "nvfp4" if not use.is_expert:
            return inputs is None and is_blackwell and not is_rtx_blackwell
        case "mxfp4" if use.is_expert:
            return is_before_hopper or (inputs is None and is_blackwell)
        case "mxfp8" if use.is_expert:
            return is_before_hopper or is_rtx_blackwell
        # Dense MX weights get Marlin before Hopper, but MXFP4 with FP8 inputs gets Humming.
        case "mxfp4":
            gets_humming = inputs is not None and format_of(inputs.element).is_fp8
            return is_before_hopper and not gets_humming
        case "mxfp8":
            return is_before_hopper
        case _:
            return False


def _float16(use: Use) -> str | None:
    """Returns the failure if the model is float16 and its kernel exists only for bfloat16."""
    if use.is_float16 and _needs_bfloat16(use):
        return f"has no float16 kernel for {use}. Start it with --dtype bfloat16."
    return None


_RULES = (
    _not_loaded,
    _other_fp8_blocks,
    _integer_experts,
    _int8_products,
    _mxfp8_inputs,
    _dense_mxfp4_inputs,
    _float16,
)


def failure_of(use: Use) -> str | None:
    """Returns what vLLM does wrong, as the end of a sentence and a remedy, or None."""
    for rule in _RULES:
        if failure := rule(use):
            return failure
    return None
