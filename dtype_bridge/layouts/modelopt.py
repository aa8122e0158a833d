"""NVIDIA ModelOpt: NVFP4 with a global scale that multiplies, MXFP4, FP8 in blocks, and experts.

A weight [N, K] has N outputs and K inputs, and a stack has one for each of E experts. `declared` is
the scheme that the config gives a weight, if any. A config's `block` is a JSON object, such as its
"quantization_config". `setting` reads the first of some keys that is set, with a check of its type,
and `word` reads one as a lower-case string, or "". A config's rule picks each layer's schemes, from
the names that the layer goes by and those of its classes.
"""

import fnmatch
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, CheckpointError
from dtype_bridge.layouts.config import (
    IGNORED,
    NO_TARGET,
    Block,
    HfQuantization,
    LayerConfig,
    any_of,
    names_in,
    setting,
    word,
)
from dtype_bridge.layouts.stored import Header, RawTensors
from dtype_bridge.layouts.weight_layout import (
    FP4,
    FP8,
    Weight,
    WeightLayout,
    check_codes,
    quantized_from,
    weights_in,
)
from dtype_bridge.plumbing.module_names import in_unicode_nfc, lineage
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import PRESETS, Scheme, can_be_static
from dtype_bridge.tensors.storage import as_bytes


def _read_blocks(declared: Scheme | None, data: Tensor, scale: Tensor) -> QuantizedTensor:
    """Reads FP8 whose scales are [N / 128, 1, K / 128, 1]."""
    return quantized_from(declared, data, scale.squeeze((1, 3)))


def _read_stack(
    declared: Scheme | None, data: Tensor, scale: Tensor, global_scale: Tensor | None
) -> QuantizedTensor:
    """Reads experts [E, K, N], which are quantized as [E, N, K] and then transposed."""
    check_codes(data, rank=3)
    if scale.numel() == 1:  # One scale covers all the experts, so no axis has to move.
        return QuantizedTensor(data, scale.float().reshape(()), data.dtype)
    if scale.dim() != 3:
        raise CheckpointError(f"Scales of shape {tuple(scale.shape)} fit no stack of experts.")
    # They are copied as bytes, since not every operator takes the FP4 and FP8 dtypes.
    codes = as_bytes(data).mT.contiguous().view(data.dtype)
    scales = as_bytes(scale).mT.contiguous().view(scale.dtype)
    return quantized_from(declared, codes, scales, global_scale).mT


def _has_4d_block_scales(name: str, headers: Mapping[str, Header]) -> bool:
    """Returns whether a weight is a matrix whose scales are [blocks, 1, blocks, 1]."""
    is_matrix = len(headers[name].shape) == 2
    scale_shape = headers[f"{name}_scale"].shape
    return is_matrix and len(scale_shape) == 4 and scale_shape[1] == scale_shape[3] == 1


def weights(shards: RawTensors, config: HfQuantization | None) -> Iterator[Weight]:
    """Yields ModelOpt's NVFP4, stacks of experts, MXFP4, and FP8 with 4D block scales.

    Its plain FP8 has the same tensors as compressed-tensors', and is left to that layout.
    """
    headers = shards.headers
    nvfp4 = WeightLayout(
        suffixes=("weight", "weight_scale", "weight_scale_2"), dtypes=FP4, read=quantized_from
    )
    stacks = WeightLayout(
        suffixes=("_proj", "_proj_weight_scale"),
        dtypes=(*FP8, *FP4),
        read=_read_stack,
        optional=("_proj_weight_scale_2",),  # NVFP4's global scale.
        leaf="_proj",
    )
    yield from weights_in(headers, nvfp4, stacks)

    if config is not None and config.method == "modelopt":
        # MXFP4 has no tensor name of its own, and so is taken only on the config's word.
        mxfp4 = WeightLayout(suffixes=("weight", "weight_scale"), dtypes=FP4, read=quantized_from)
        yield from weights_in(headers, mxfp4)

    fp8_blocks = WeightLayout(suffixes=("weight", "weight_scale"), dtypes=FP8, read=_read_blocks)
    for weight in weights_in(headers, fp8_blocks):
        if _has_4d_block_scales(weight.name, headers):
            yield weight


_WILDCARDS = "*?["
_ALGORITHMS = {  # weights, activations
    "fp8": ("fp8", "fp8"),
    "fp8_per_channel_per_token": ("fp8_row", "fp8_row"),
    "fp8_pb_wo": ("fp8_block", None),
    "mxfp8": ("mxfp8", "mxfp8"),
    "mxfp4": ("mxfp4", "mxfp4"),
    "w4a16_mxfp4": ("mxfp4", None),
    "w4a8_mxfp4_fp8": ("mxfp4", "fp8"),
    "w8a16": ("int8_row", None),
    "nvfp4": ("nvfp4", "nvfp4"),
    "w4a16_nvfp4": ("nvfp4", None),
}


def _are_weight_only(groups: Collection[Block]) -> bool:
    """Returns whether a config lists groups, and none of them has input_activations."""
    if not groups:
        return False
    return not any(setting(group, object, "input_activations") for group in groups)


def choice_for(block: Block) -> LayerConfig:
    """Returns the schemes of the weight and the input that a config's quant_algo stands for.

    Raises for an unknown algorithm. The input gets no scheme if the algorithm, or the config's
    groups, quantize only weights.
    """
    algorithm = word(block, "quant_algo")
    nvfp4_block = setting(block, int, "group_size") or 16
    if algorithm not in _ALGORITHMS:
        raise ArgumentError(f"modelopt's quant_algo {block.get('quant_algo')!r} is not supported.")
    # Only NVFP4 takes its block size from the config.
    schemes = PRESETS | {"nvfp4": Scheme("e2m1", nvfp4_block, "e4m3", global_scale=True)}
    weight_preset, input_preset = _ALGORITHMS[algorithm]
    groups = setting(block, Mapping, "config_groups") or {}
    if input_preset is None or _are_weight_only(groups.values()):
        return LayerConfig(schemes[weight_preset])
    activations = schemes[input_preset]
    return LayerConfig(schemes[weight_preset], activations, static=can_be_static(activations))


def _runs_of_parts(name: str) -> Iterator[str]:
    """Yields each run of consecutive parts of a name: "a", "a.b" and "b" for "a.b"."""
    parts = name.split(".")
    for start, end in itertools.combinations(range(len(parts) + 1), 2):
        yield ".".join(parts[start:end])


def _skip_test(entries: list[str]) -> Callable[[Sequence[str]], bool]:
    """Returns the test of whether ModelOpt skips a layer that has these names.

    An entry of its list is a glob, or consecutive parts of a name: "mlp.gate" matches
    "layers.0.mlp.gate" and not "layers.0.mlp.gate_proj". It covers the modules below a match too.
    """
    # "mlp.*" and "mlp*" both become "mlp". A lone "*" stays, and matches every layer.
    stems = [entry.removesuffix("*").strip(".") or "*" for entry in entries]
    plain = {stem for stem in stems if set(stem).isdisjoint(_WILDCARDS)}
    glob_regexes = []
    for glob in set(stems) - plain:
        glob_regexes.append(fnmatch.translate(glob))
        glob_regexes.append(fnmatch.translate(f"{glob}.*"))  # The modules below a match.
    any_glob = any_of(glob_regexes, key="ignore")

    def skips(name: str) -> bool:
        if any_glob.match(name):
            return True
        return any(run in plain for run in _runs_of_parts(name))

    return lambda names: any(map(skips, names))


def read_config(block: Block) -> HfQuantization:
    """Returns the rule of a config: one algorithm, or one for each layer that it lists.

    A layer on the skip list, or one that is no Linear, stays unquantized. So does a Linear that a
    mixed-precision config does not list.
    """
    mixed = word(block, "quant_algo") == "mixed_precision"
    default = NO_TARGET if mixed else choice_for(block)
    listed = setting(block, Mapping, "quantized_layers") or {}
    by_name = {in_unicode_nfc(name): choice_for(layer) for name, layer in listed.items()}
    skips = _skip_test(names_in(block, "ignore", "exclude_modules"))

    def choose(names: Sequence[str], classes: Sequence[str]) -> LayerConfig:
        if skips(names):
            return IGNORED
        if "Linear" not in classes:
            return NO_TARGET
        for name in names:
            # The nearest entry counts: that of "a.b", or else that of "a", or else the root's.
            for module in reversed(lineage(name)):
                if module in by_name:
                    return by_name[module]
        return default

    return HfQuantization("modelopt", choose)
