"""GPTQ's integers: words [K x bits / 32, N], with a zero point for each group.

A weight has N outputs and K inputs, and a word is an int32 that holds several codes. The zero
points are words [groups, N x bits / 32], and the scales are [groups, N].

A g_idx gives the group of each of the K columns. `declared` is the scheme that the config gives a
weight, if any. A config's `block` is a JSON object, such as its "quantization_config". `setting`
reads the first of some keys that is set, with a check of its type, and `word` reads one as a
lower-case string, or "". A config's rule picks each layer's schemes, from the names that the layer
goes by and those of its classes.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, CheckpointError
from dtype_bridge.layouts.config import (
    IGNORED,
    NO_TARGET,
    Block,
    HfQuantization,
    LayerConfig,
    Packing,
    for_linears,
    method_of,
    names_in,
    setting,
    word,
)
from dtype_bridge.layouts.stored import RawTensors
from dtype_bridge.layouts.weight_layout import (
    Weight,
    WeightLayout,
    quantized_from,
    weights_in,
)
from dtype_bridge.plumbing.module_names import regex
from dtype_bridge.tensors.casts import unpack
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme

SUFFIXES = "qweight", "qzeros", "scales"
_ONE_IN_EACH_PLACE = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}  # By the bits of a code.


def codes_in(words: Tensor, bits: int) -> Tensor:
    """Unpacks int32 words [rows, W] into uint8 codes [rows, W x 32 / bits], lowest bits first.

    Raises unless `words` is a matrix of int32 that is not empty.
    """
    if words.dim() != 2 or words.dtype != torch.int32 or not words.numel():
        raise CheckpointError(
            f"Packed integers are a matrix of int32, not {words.dtype}{list(words.shape)}."
        )
    return unpack(words.contiguous().view(torch.uint8), bits)


def _bits_per_code(zeros: Tensor, scales: Tensor) -> int:
    """Returns 2, 4 or 8: the bits of a code. Raises if the shapes fit none of those.

    They follow from the shapes of `zeros` [groups, N x bits / 32] and `scales` [groups, N].
    """
    for bits in _ONE_IN_EACH_PLACE:  # Its keys are the widths that can be read.
        if zeros.dim() == scales.dim() == 2 and zeros.shape[1] * 32 == scales.shape[1] * bits:
            return bits
    raise CheckpointError(
        f"qzeros {list(zeros.shape)} and scales {list(scales.shape)} fit none of 2, 4 and 8 bits."
    )


def _zero_points(zeros: Tensor, bits: int, config: HfQuantization) -> Tensor:
    """Returns the true zero points as [N, groups], whichever way the writer offset them."""
    stored = codes_in(zeros, bits)  # Unpacked to [groups, N].
    zero_points = stored
    if config.packing is Packing.GPTQ:  # Each is one too low, and wraps: in 4 bits, 15 means 0.
        zero_points = (stored + 1) & (2**bits - 1)
    elif config.packing is Packing.GPTQ_BY_WORD:
        # The writer took 0x11111111, for 4 bits, from each word. Adding it undoes the borrows too.
        zero_points = codes_in(zeros + _ONE_IN_EACH_PLACE[bits], bits)
    if config.is_symmetric:
        # Every zero point is then the middle code, such as 8 in 4 bits. Some writers store that
        # with no offset, whatever their format says.
        middle = 2 ** (bits - 1)
        zero_points = torch.where((stored == middle).all(), stored, zero_points)
    return zero_points.mT.contiguous()


def _read(
    config: HfQuantization,
    declared: Scheme | None,
    words: Tensor,
    zeros: Tensor,
    scales: Tensor,
    groups: Tensor | None,
) -> QuantizedTensor:
    """Reads a weight whose columns are in order, and so ignores `groups`, which is its g_idx."""
    bits = _bits_per_code(zeros, scales)
    data = words.t().contiguous().view(torch.uint8)  # [N, K x bits / 8], packed as we pack codes.
    scale = scales.t().contiguous()
    zero_point = _zero_points(zeros, bits, config)
    return quantized_from(declared, data, scale, zero_point=zero_point, element=f"uint{bits}")


def _read_reordered(
    config: HfQuantization,
    declared: Scheme | None,
    words: Tensor,
    zeros: Tensor,
    scales: Tensor,
    groups: Tensor,
) -> Tensor:
    """Returns the float32 values of a weight in activation order.

    The result is [N, K]. `groups` is the g_idx: in activation order, a group's columns are not
    adjacent. Raises if it does not fit the codes and scales. `declared` is not used.
    """
    bits = _bits_per_code(zeros, scales)
    codes = codes_in(words.t(), bits)  # [N, K]
    g_idx = groups.long()
    group_count, out_features = scales.shape
    # A meta tensor has no values to check.
    is_in_range = g_idx.is_meta or bool(((g_idx >= 0) & (g_idx < group_count)).all())
    shapes_agree = g_idx.shape == codes.shape[1:] and len(codes) == out_features
    if not (shapes_agree and is_in_range):
        raise CheckpointError("Its g_idx does not give each column one of its groups.")
    # Indexing [N, groups] by g_idx gives each column its group's zero point and scale.
    centred = codes.float() - _zero_points(zeros, bits, config)[:, g_idx]
    return centred * scales.mT.float()[:, g_idx]


def _is_in_order(groups: Tensor) -> bool:
    """Returns whether a g_idx counts up in equal runs, as [0, 0, 1, 1, 2] does.

    `groups` gives the group of each column. The last run may be shorter.
    """
    group_size = max(int((groups == 0).sum()), 1)
    return torch.equal(groups.long(), torch.arange(groups.numel(), device="cpu") // group_size)


def weights(shards: RawTensors, config: HfQuantization | None) -> Iterator[Weight]:
    """Yields the weights of a checkpoint whose config says that GPTQ packed them.

    One whose g_idx reorders its columns fits no scheme, and is read as float32 values.
    """
    if config is None or config.packing in (None, Packing.AWQ):
        return
    layout = WeightLayout(SUFFIXES, (torch.int32,), functools.partial(_read, config), ("g_idx",))
    for weight in weights_in(shards.headers, layout):
        g_idx_name = weight.tensors[-1]  # The layout's optional tensor. None if it is absent.
        if g_idx_name is None or _is_in_order(shards.read(g_idx_name)):
            yield weight
        else:
            read = functools.partial(_read_reordered, config)
            yield weight._replace(read=read, why_dequantized="g_idx reorders its columns")


_PACKINGS = {
    ("awq", "gemm"): Packing.AWQ,
    ("gptq", "gemm"): Packing.GPTQ,
    ("gptq", "gptq"): Packing.GPTQ,
    ("gptq", "gptq_v2"): Packing.GPTQ_V2,
    ("auto-round", "auto_round:auto_awq"): Packing.AWQ,
    ("auto-round", "auto_round:auto_gptq"): Packing.GPTQ,
    ("auto-round", "auto_round:gptqmodel"): Packing.GPTQ_V2,
    ("auto-round", "auto_round"): Packing.GPTQ_V2,
}


def _layer_config_of(block: Block) -> LayerConfig:
    """Returns the scheme of a config's bits and group size. 16 bits or more is unquantized."""
    bits = setting(block, int, "bits", "w_bit") or 4
    if bits >= 16:
        return IGNORED
    if bits not in (2, 4, 8) or word(block, "data_type") not in ("", "int"):
        kind = word(block, "data_type") or "int"
        raise ArgumentError(f"Integers of 2, 4 and 8 bits are read, not {bits}-bit {kind}.")
    size = setting(block, int, "group_size", "q_group_size") or 128
    return LayerConfig(Scheme(f"uint{bits}", size, zero_point=True))


def _rule_regex(key: str, rule: str) -> str:
    """Returns the regex for the layers that a per-layer override applies to.

    `rule` is an entry of the config's `key`, which is "dynamic" or "extra_config". It is a regex,
    except that a plain name under "extra_config" matches only that layer.
    """
    is_layer_name = key == "extra_config" and re.fullmatch(r"[\w.]+", rule)
    if is_layer_name:
        return rf"{re.escape(rule)}$"
    # GPTQModel marks a rule that quantizes with "+:", and one that skips with "-:".
    return rule.removeprefix("+:").removeprefix("-:")


def _layer_overrides(block: Block) -> list[tuple[re.Pattern[str], LayerConfig]]:
    """Returns the config's per-layer overrides, as pairs of a name pattern and a layer config.

    They are GPTQModel's `dynamic`, as in {"+:.*mlp.*": {"bits": 8}}, and then AutoRound's
    `extra_config`, as in {"lm_head": {"bits": 16}}.
    """
    overrides = []
    for key in "dynamic", "extra_config":
        changes_by_rule = setting(block, Mapping, key) or {}
        for rule, changes in changes_by_rule.items():
            if not isinstance(changes, Mapping):
                raise ArgumentError(f"{key} must give {rule!r} an object, not {changes!r:.80}.")
            pattern = _rule_regex(key, rule)
            if rule.startswith("-:"):
                layer_config = IGNORED
            else:  # It inherits each setting that it does not change from the whole config.
                layer_config = _layer_config_of({**block, **changes})
            overrides.append((regex(pattern, entry=rule), layer_config))
    return overrides


def _packing_of(method: str, block: Block) -> Packing:
    """Returns how the codes and zero points are stored, by the config's format and writer.

    `method` is "gptq", "awq" or "auto-round". Raises for a format that is not supported.
    """
    keys = "checkpoint_format", "format", "version"
    if method == "auto-round":
        format_name = word(block, "packing_format", *keys) or "auto_round:auto_gptq"
    else:
        format_name = word(block, *keys) or "gemm"
    if (packing := _PACKINGS.get((method, format_name))) is None:
        raise ArgumentError(f"{method} in the format {format_name!r} is not supported.")
    # `meta.quantizer` lists the tools that wrote the checkpoint. GPTQModel offsets the zero points
    # by one subtraction from each whole word, and not from each code.
    writers = names_in(setting(block, Mapping, "meta") or {}, "quantizer")
    if packing is Packing.GPTQ and any(writer.startswith("gptqmodel") for writer in writers):
        return Packing.GPTQ_BY_WORD
    return packing


def read_config(block: Block) -> HfQuantization:
    """Returns the rule of a GPTQ, AWQ or AutoRound config. All store each group's zero point.

    A Linear or an expert gets the first override that matches it, even if it is on the skip list.
    With none, it is skipped or gets the config's own bits and group size.
    """
    method = method_of(block)
    packing = _packing_of(method, block)
    without_overrides = for_linears(method, block, _layer_config_of(block))
    overrides = _layer_overrides(block)

    def choose(names: Sequence[str], classes: Sequence[str]) -> LayerConfig:
        choice = without_overrides.choose(names, classes)
        if choice == NO_TARGET:  # It is neither a Linear nor an expert.
            return choice
        for rule, override in overrides:
            if any(map(rule.match, names)):
                return override
        return choice

    return HfQuantization(method, choose, packing=packing, is_symmetric=block.get("sym") is True)
