"""What transformers misreads in a compressed-tensors checkpoint, and how it is kept from that.

A group is the schemes that some layers share, and only a quantized matrix has one. A stack holds a
layer's experts in one 3D tensor, which transformers joins from their matrices as it loads.
"""

import enum
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import parameters_of
from dtype_bridge.checkpoints.readers.architectures import is_causal, known_model, stated_dtype
from dtype_bridge.checkpoints.readers.exported import Matrix
from dtype_bridge.layouts.compressed_tensors import ConfigGroup
from dtype_bridge.layouts.config import Block, is_expert
from dtype_bridge.models.layers.kinds import kind_of
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.tensors.storage import format_of

# In place of "compressed", this makes transformers raise an error that quotes it, if it is no
# longer than about 50 characters. vLLM does not read the key.
STATUS_KEY = "quantization_status"
REFUSAL = "use dtype_bridge.checkpoints.from_pretrained"


def _misread_experts(groups: Collection[ConfigGroup]) -> str | None:
    """Returns words for the experts that transformers gets wrong as it stacks them, or None.

    `groups` are those of all the quantized experts.
    """
    if len(groups) > 1:
        return "experts in several schemes"
    for group in groups:
        scheme = group.weights
        if group.format == "int-quantized":  # 8-bit integer weights, with quantized inputs.
            return f"{scheme} experts with quantized inputs"
        # It reads 8-bit experts with one scale in all, (), or one for each row, (-1,). It reads
        # those of fewer bits in any blocks.
        has_known_blocks = scheme.block in ((), (-1,)) or format_of(scheme.element).bits < 8
        if scheme.global_scale or scheme.zero_point or not has_known_blocks:
            return f"{scheme} experts"
    return None


def cannot_stack(names: DiskNames, weights: Iterable[tuple[str, nn.Module]]) -> bool:
    """Returns whether transformers cannot rebuild one of these quantized stacks of experts.

    Quantized, a stack is stored as a Linear for each expert, and transformers joins those again
    only in some families. `weights` has each weight's name in the model, with its module. Those
    that are no stacks are passed over.
    """
    # transformers goes by its own names, which lack the splitting that is done only for vLLM.
    own_names = DiskNames(names.model) if names.splits_experts else names
    for name, layer in set(weights):
        kind = kind_of(layer)
        is_stack = kind is not None and kind.batch_dims > 0
        # `expert_layers` is None if the family has no names for the Linears of each expert.
        if is_stack and own_names.expert_layers(name, layer) is None:
            return True
    return False


def _is_packed(matrix: Matrix) -> bool:
    """Returns whether the layer is stored with `weight_packed` in place of `weight`."""
    return matrix.group is not None and "pack" in matrix.group.format


def _ties_a_packed_weight(model: nn.Module, matrices: Mapping[str, Matrix]) -> bool:
    """Returns whether transformers would tie a `weight` that a packed layer lacks, as in Zamba."""
    tied_names = hf.tied_names(model)
    return any(
        _is_packed(matrix) and f"{matrix.memory_name or layer}.weight" in tied_names
        for layer, matrix in matrices.items()
    )


def misread(
    matrices: Mapping[str, Matrix], names: DiskNames | None, has_conv1d: bool, unstackable: bool
) -> str | None:
    """Returns what transformers' own loader would get wrong with no clear error, if anything.

    The result is a few words for a message. `has_conv1d` says that a Conv1D, GPT-2's transposed
    Linear, is quantized. `unstackable` is what `cannot_stack` returned.
    """
    groups = {layer: matrix.group for layer, matrix in matrices.items() if matrix.group}
    if any(group.rotate for group in groups.values()):
        return "rotated layers"
    if has_conv1d:
        return "quantized Conv1D layers"
    if unstackable:
        return "this family's experts once they are quantized"
    if names is None:  # There is no model to go by.
        return None
    if _ties_a_packed_weight(names.model, matrices):
        return "packed weights that several layers share"
    if not names.has_stacks:  # transformers stacks no experts as it loads this model.
        return None
    return _misread_experts({group for layer, group in groups.items() if is_expert(layer)})


def _initializer_needs_packed_weights(matrices: Mapping[str, Matrix], config: Block) -> bool:
    """Returns whether transformers would look for a `weight` that a packed layer lacks.

    A packed layer has `weight_packed` instead. With a quantized embedding, the answer is always
    True. Otherwise the initializer is run on a blank model from which those weights are removed,
    and the answer is False if no such model can be built.
    """
    if any(matrix.is_embedding for matrix in matrices.values()):
        return True
    packed = [matrix for matrix in matrices.values() if _is_packed(matrix)]
    model = known_model(config) if packed else None
    if model is None:
        return False
    modules = dict(model.named_modules())
    for matrix in packed:
        if module := modules.get(matrix.memory_name):
            # This is how the layer looks once transformers has loaded it packed.
            parameters_of(module).pop("weight", None)
            hf.mark_as_loaded(module)
    try:
        model.initialize_weights()
    except AttributeError:
        return True
    return False


class _Need(enum.Enum):
    """Whether transformers has to dequantize as it loads, and not in its model's first call."""

    NO = enum.auto()
    FOR_SOME_USES = enum.auto()
    ALWAYS = enum.auto()


def _dense_groups(matrices: Mapping[str, Matrix]) -> set[ConfigGroup]:
    """Returns the groups of the quantized layers that are no experts."""
    return {each.group for name, each in matrices.items() if each.group and not is_expert(name)}


def _bypasses_hook(architecture: str, config: Block) -> bool:
    """Returns whether the model is run without the hook in which compressed-tensors dequantizes.

    That hook is on the whole model. It never runs if `generate` starts with an encoder, or if
    sentence-transformers, which takes models with no head, calls `forward` itself. `architecture`
    is the name of the model's class, or "" if the config names none.
    """
    if config.get("is_encoder_decoder") or "ConditionalGeneration" in architecture:
        return True
    # As in BertForMaskedLM or GPT2LMHeadModel.
    has_head = "For" in architecture or "Head" in architecture
    return bool(architecture) and not has_head


def _need_to_dequantize(matrices: Mapping[str, Matrix], config: Block, is_wrapped: bool) -> _Need:
    """Returns whether the model fails if transformers leaves it compressed until it is called.

    `config` is the model's config.json. `is_wrapped` says that peft or sentence-transformers will
    hold the model.
    """
    architecture = "".join(map(str, config.get("architectures") or ()))  # "" if it names none.
    if is_wrapped or _bypasses_hook(architecture, config):
        return _Need.ALWAYS
    if _initializer_needs_packed_weights(matrices, config):
        return _Need.ALWAYS
    # In compressed-tensors' hook, weights with 8-bit scales become bfloat16 in any model.
    dense = _dense_groups(matrices)
    has_8_bit_scales = any(format_of(group.weights.scale).bits == 8 for group in dense)
    if has_8_bit_scales and stated_dtype(config) in ("float32", "float16"):
        return _Need.FOR_SOME_USES
    # Only a decoder-only language model is sure to be run through its own call.
    if architecture and not is_causal(config):
        return _Need.FOR_SOME_USES
    return _Need.NO


def adapt(
    quantization_config: dict[str, Any],
    matrices: Mapping[str, Matrix],
    config: Block,
    misread_part: str | None,
    is_wrapped: bool,
) -> Iterator[str]:
    """Edits the config so that transformers loads correctly or raises, and yields any warning.

    It changes `quantization_config` in place, as it is iterated. `misread_part` is what `misread`
    returned. `is_wrapped` says that peft or sentence-transformers will hold the model.

    A model that has to be dequantized as it loads gets "dequantize": true, if the layers that are
    no experts share one scheme. With several, the config makes transformers raise, or there is only
    a warning if some uses still work.
    """
    dense_groups = _dense_groups(matrices)  # Those of the layers that are no experts.
    need = _Need.NO if misread_part else _need_to_dequantize(matrices, config, is_wrapped)
    has_one_scheme = len(dense_groups) == 1
    has_several_schemes = len(dense_groups) > 1
    if has_one_scheme and need is not _Need.NO:
        quantization_config["dequantize"] = True
    elif has_several_schemes and need is _Need.ALWAYS:
        misread_part = "this model in several schemes"
    elif has_several_schemes and need is _Need.FOR_SOME_USES:
        yield (
            "As it has several schemes, transformers runs this model only through its own call, "
            "and perhaps only in bfloat16. With DTypeBridgeConfig() it has no such limit."
        )
    if misread_part:
        quantization_config[STATUS_KEY] = REFUSAL
        yield (
            f"transformers' own loader cannot read {misread_part}, so the folder makes it raise. "
            "Use checkpoints.from_pretrained, or quantization_config=DTypeBridgeConfig()."
        )
