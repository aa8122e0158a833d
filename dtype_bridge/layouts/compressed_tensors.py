"""compressed-tensors: the layout that we write, and that llm-compressor and vLLM use.

A weight [N, K] has N outputs and K inputs, and a word is an int32 that holds several of its codes.
`Block` is a JSON object of the config. `setting(block, type, key)` gives one of its values or None,
and the function `word(block, key)` gives a string in lower case, or "". A layer is
matched by its names, as it may have several, and by the names of its classes.
"""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, CheckpointError, naming
from dtype_bridge.layouts.config import (
    IGNORED,
    NO_TARGET,
    Block,
    HfQuantization,
    LayerConfig,
    names_in,
    setting,
    word,
)
from dtype_bridge.layouts.stored import RawTensors
from dtype_bridge.layouts.weight_layout import (
    FP4,
    FP8,
    Weight,
    WeightLayout,
    quantized_from,
    weights_in,
)
from dtype_bridge.plumbing.module_names import regex
from dtype_bridge.tensors.casts import decode, pack, unpack
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.rounding.hadamard import check_size, sylvester
from dtype_bridge.tensors.schemes import Scheme, can_be_static
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of, packed_bytes


class _MicroscaledNames(NamedTuple):
    format: str
    scale_dtype: str


INPUT_SCALE = "input_scale"
INPUT_DIVISOR = "input_global_scale"  # It is stored as a reciprocal, as a weight's is.
INPUT_ZERO_POINT = "input_zero_point"
_MICROSCALED = {
    "nvfp4": _MicroscaledNames("nvfp4-pack-quantized", "torch.float8_e4m3fn"),
    "mxfp4": _MicroscaledNames("mxfp4-pack-quantized", "torch.uint8"),
    "mxfp8": _MicroscaledNames("mxfp8-quantized", "torch.uint8"),
}
# By the bits of an integer, the top bit of each one that is packed in a byte.
_SIGN_BITS = {2: 0b1010_1010, 4: 0b1000_1000, 8: 0b1000_0000}
_MX_BLOCK = (32,)
_ELEMENTS = "float8_e4m3fn", "int8", "uint8", "int4", "uint4"


def _flip_sign_bits(data: Tensor, bits: int) -> Tensor:
    """Turns packed two's complement integers into ones offset by half their range, or back.

    In 4 bits, -8 (0b1000) becomes 0, and 7 (0b0111) becomes 15.
    """
    return data ^ _SIGN_BITS[bits]


def _words_to_signed_bytes(words: Tensor, bits: int, count: int) -> Tensor:
    """Returns the layout's int32 words as packed bytes of two's complement integers.

    Each row holds `count` integers of `bits` bits, which the words store offset by half their
    range. The bytes that pad a row to whole words are dropped.
    """
    padded = _flip_sign_bits(words.contiguous().view(torch.uint8), bits)
    return padded[..., : packed_bytes(count, bits)]


def _bytes_to_offset_words(data: Tensor, bits: int, signed: bool) -> Tensor:
    """Returns packed bytes as int32 words of unsigned codes, with each row padded to a word."""
    offset_codes = _flip_sign_bits(data, bits) if signed else data
    padding_bytes = -data.shape[-1] % torch.int32.itemsize
    padded = torch.nn.functional.pad(offset_codes, (0, padding_bytes))
    return padded.contiguous().view(torch.int32)


def _element_bits(shape: tuple[int, ...], words: Tensor, declared: Scheme | None) -> int:
    """Returns the width of the integers that are packed in the int32 `words`: 2, 4 or 8 bits.

    A width fits if it packs a weight of `shape` into the words' shape: [16, 64] in words [16, 8]
    has 4 bits. That of `declared`, the config's scheme, is taken if it fits. Otherwise exactly one
    width has to fit, or this raises.
    """
    fitting = []
    # The keys of `_SIGN_BITS` are the widths that can be read: 2, 4 and 8.
    for bits in _SIGN_BITS:
        if len(shape) > 1 and words.shape == (*shape[:-1], ceil_div(shape[-1] * bits, 32)):
            fitting.append(bits)
    declared_bits = None if declared is None else format_of(declared.element).bits
    if declared_bits is not None and declared_bits in fitting:
        return declared_bits
    # A config that says 3 bits, for example, is refused even if the words fit another width.
    config_is_readable = declared_bits is None or declared_bits in _SIGN_BITS
    if len(fitting) == 1 and config_is_readable:
        return fitting[0]
    raise CheckpointError(
        f"{tuple(words.shape)} words are not {shape} values of exactly one of 2, 4 and 8 bits."
    )


def _read_words(
    declared: Scheme | None, words: Tensor, scale: Tensor, sizes: Tensor, zero_point: Tensor | None
) -> QuantizedTensor:
    """Reads integers packed into int32 words, offset by half their range.

    `sizes` holds the shape of the weight. An int4 of -8 is stored as 0, and one of 7 as 15. Zero
    points are either packed in the same way, or stored as one signed integer each.
    """
    shape = tuple(map(int, sizes.reshape(-1).long()))
    bits = _element_bits(shape, words, declared)
    if zero_point is not None and zero_point.dtype == torch.int32 and zero_point.dim() > 1:
        # They are packed along N, as words [N x bits / 32, groups], and become codes [N, groups].
        rows = shape[-2]
        packed = _words_to_signed_bytes(zero_point.mT, bits, rows)
        zero_point = unpack(packed, bits)[..., :rows].mT
    elif zero_point is not None:  # They are not packed. A code is the low bits of each.
        zero_point = zero_point.to(torch.int8).view(torch.uint8) & (2**bits - 1)
    data = _words_to_signed_bytes(words, bits, shape[-1]).contiguous()
    return quantized_from(
        declared, data, scale, zero_point=zero_point, element=f"int{bits}", shape=shape
    )


def _read_bytes(
    declared: Scheme | None, data: Tensor, scale: Tensor, zero_point: Tensor | None
) -> QuantizedTensor:
    """Reads FP8 or int8. ModelOpt stores FP8 this way too."""
    return quantized_from(declared, data, scale, zero_point=zero_point)


def _read_fp4(
    declared: Scheme | None, data: Tensor, scale: Tensor, divisor: Tensor | None
) -> QuantizedTensor:
    """Reads NVFP4 or MXFP4. The layout stores the reciprocal of a global scale."""
    global_scale = None if divisor is None else divisor.float().reciprocal()
    return quantized_from(declared, data, scale, global_scale)


def weights(shards: RawTensors, config: HfQuantization | None) -> Iterator[Weight]:
    """Yields the weights that are stored as bytes, as int32 words, or as FP4 pairs."""
    packed = "weight_packed", "weight_scale"
    zero_point = ("weight_zero_point",)
    return weights_in(
        shards.headers,
        WeightLayout(("weight", "weight_scale"), (*FP8, torch.int8), _read_bytes, zero_point),
        WeightLayout((*packed, "weight_shape"), (torch.int32,), _read_words, zero_point),
        WeightLayout(packed, FP4, _read_fp4, ("weight_global_scale",)),
    )


class ConfigGroup(NamedTuple):
    """One of the config's groups."""

    weights: Scheme
    activations: Scheme | None = None
    static: bool = False
    rotate: int | None = None

    @property
    def format(self) -> str:
        """The config's `format` for the group, which says how its weights are stored.

        NVFP4, MXFP4 and MXFP8 each have their own. "pack-quantized" is integers in int32 words. The
        rest store a code in each byte: "int-quantized" and "float-quantized" if the inputs are
        quantized too, and else "naive-quantized".
        """
        element = format_of(self.weights.element)
        if self.weights.name in _MICROSCALED:
            return _MICROSCALED[self.weights.name].format
        if element.kind == "int" and (self.activations is None or element.bits < 8):
            return "pack-quantized"
        return f"{element.kind}-quantized" if self.activations else "naive-quantized"

    def check(self, in_features: int) -> None:
        """Raises unless the layout can hold a matrix with this many inputs."""
        for scheme in filter(None, (self.weights, self.activations)):
            _quantization_args(scheme)  # It raises if the config has no way to describe the scheme.
            # A block of (-1,), which is a whole row, always passes.
            has_short_group = len(scheme.block) == 1 and in_features % scheme.block[0]
            if has_short_group:
                raise CheckpointError(
                    f"compressed-tensors needs whole groups of {scheme.block[0]}, and it has "
                    f"{in_features} inputs. A smaller group size may fit."
                )
        inputs = self.activations
        if inputs and len(inputs.block) == 2:
            raise CheckpointError(f"compressed-tensors has no {inputs} activations.")

    def tensors(self, name: str, q: QuantizedTensor) -> dict[str, Tensor]:
        """Returns what is stored for the [N, K] weight of this name.

        For "fc.weight" in int4, that is "fc.weight_packed", "fc.weight_scale" and
        "fc.weight_shape". Codes that take a byte each, and are not in words, keep the name itself.
        """
        element = format_of(q.scheme.element)
        in_words = self.format == "pack-quantized"
        data = as_bytes(q.data).contiguous()
        scale = _stored_scale(q)
        stored = {f"{name}_scale": scale}
        if q.global_scale is not None:
            stored[f"{name}_global_scale"] = q.global_scale.reciprocal().reshape(1)
        if in_words:
            stored[f"{name}_packed"] = _bytes_to_offset_words(data, element.bits, element.is_signed)
            stored[f"{name}_shape"] = torch.tensor(q.shape, device="cpu")
        elif element.kind == "int":  # The layout has only int8, so uint8 moves down by 128.
            signed_codes = data if element.is_signed else _flip_sign_bits(data, 8)
            stored[name] = signed_codes.view(torch.int8)
        elif element.bits < 8:  # FP4, with two codes in a byte.
            stored[f"{name}_packed"] = data
        else:  # FP8.
            stored[name] = data.view(q.data.dtype)
        if q.zero_point is not None:
            codes = as_bytes(q.zero_point).reshape(scale.shape)
            if in_words and q.scheme.block:  # One zero point for the whole tensor is not packed.
                stored[f"{name}_zero_point"] = _packed_zero_point(codes, q.scheme)
            else:
                stored[f"{name}_zero_point"] = _int8_zero_point(codes, q.scheme)
        return stored


def _stored_scale(q: QuantizedTensor) -> Tensor:
    """Returns the scales as the layout has them. One for the whole tensor has shape [1].

    E8M0 scales are bytes in MX's blocks of 32, and float32 in any other. The rest keep their dtype.
    """
    scale = q.scale if q.scheme.block else q.scale.reshape(1)
    is_e8m0 = not format_of(q.scheme.scale).has_zero  # No other format of scales lacks a zero.
    if not is_e8m0:
        return scale
    if q.scheme.block == _MX_BLOCK:
        return as_bytes(scale)
    return decode(as_bytes(scale), "e8m0")


def _packed_zero_point(codes: Tensor, scheme: Scheme) -> Tensor:
    """Returns zero points [N, groups] packed into int32 words along N."""
    element = format_of(scheme.element)
    rows = len(codes)
    # A multiple of 8 codes fills whole bytes at any width. The return cuts off any spare words.
    padded = torch.nn.functional.pad(codes.mT, (0, -rows % 8))
    words = _bytes_to_offset_words(pack(padded, element.bits), element.bits, element.is_signed)
    return words[:, : ceil_div(rows * element.bits, 32)].mT


def _int8_zero_point(zero_point: Tensor, scheme: Scheme) -> Tensor:
    """Returns zero points as int8. Unsigned ones move down by half their range, as codes do."""
    element = format_of(scheme.element)
    offset = 0 if element.is_signed else 2 ** (element.bits - 1)
    return (decode(as_bytes(zero_point), element.name) - offset).to(torch.int8)


def input_tensors(scheme: Scheme, input_scale: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns what is stored for a static input scale, by suffix: {"input_scale": ...}.

    `input_scale` has the keyword arguments of `quantize`: "global_scale", or else "scale" and
    perhaps "zero_point". A scale that is not float32 is stored decoded.
    """
    if "global_scale" in input_scale:
        return {INPUT_DIVISOR: input_scale["global_scale"].reciprocal().reshape(1)}
    scale = input_scale["scale"].reshape(1)
    stored = {INPUT_SCALE: scale if scale.dtype == torch.float32 else decode(scale, scheme.scale)}
    if "zero_point" in input_scale:
        stored[INPUT_ZERO_POINT] = _int8_zero_point(input_scale["zero_point"].reshape(1), scheme)
    return stored


def _quantization_args(scheme: Scheme, row_strategy: str = "channel") -> dict[str, object]:
    """Returns a scheme as the config's QuantizationArgs. Raises if it has none.

    `row_strategy` is the config's word for a scale per row, which differs for weights and inputs.
    """
    element = format_of(scheme.element)
    block = scheme.block
    common: dict[str, object] = {
        "num_bits": element.bits,
        "type": element.kind,
        "symmetric": not scheme.zero_point,
        "dynamic": False,
    }
    if scheme.name in _MICROSCALED:
        strategy = "tensor_group" if scheme.global_scale else "group"
        scale_dtype = _MICROSCALED[scheme.name].scale_dtype
        return common | {"strategy": strategy, "group_size": block[0], "scale_dtype": scale_dtype}
    scale = format_of(scheme.scale)
    is_2d = len(block) == 2
    is_e8m0 = not scale.has_zero  # Such scales are stored as float32, except in MX's blocks.
    stores_float32_scales = scale.name == "float32" or (is_e8m0 and block != _MX_BLOCK)
    # The layout's tiles are only for floats, and cannot span a whole axis, which is -1.
    has_unsupported_block = is_2d and (-1 in block or element.kind == "int")
    if element.name not in _ELEMENTS or not stores_float32_scales or has_unsupported_block:
        raise CheckpointError(f"compressed-tensors has no {scheme}.")
    if is_2d:
        return common | {"strategy": "block", "block_structure": list(block)}
    if block == ():
        return common | {"strategy": "tensor"}
    if block == (-1,):
        return common | {"strategy": row_strategy}
    return common | {"strategy": "group", "group_size": block[0]}


def rotation_tensors(size: int) -> dict[str, Tensor]:
    """Returns the Hadamard matrix that is stored beside a rotated weight, by its name's suffix."""
    return {f"hadamard{size}_input.weight": sylvester(size, torch.bfloat16, "cpu")}


def transform_config(layers_by_size: Mapping[int, list[str]]) -> dict[str, Any]:
    """Returns the transform_config of layers whose inputs get a Hadamard transform.

    `layers_by_size` lists the layers for each size of transform. Their weights hold its inverse.
    """
    groups = {}
    for size, layers in layers_by_size.items():
        uses = [
            {"targets": layers, "location": "input", "inverse": False},
            {"targets": layers, "location": "weight_input", "inverse": True},
        ]
        groups[f"hadamard{size}"] = {"type": "hadamard", "head_dim": size, "apply": uses}
    return {"config_groups": groups}


def quantization_config(
    groups: Sequence[tuple[ConfigGroup, list[str]]], ignored: Sequence[str]
) -> dict[str, Any]:
    """Returns the quantization_config for these groups, each given with its targets."""
    described = {}
    for number, (group, targets) in enumerate(groups):
        inputs = None
        if group.activations is not None:
            # "local" says that the global scale is static, and the scales of blocks are not.
            dynamic = "local" if group.activations.global_scale else not group.static
            # "token" is the config's word for one scale for each row of the input.
            inputs = _quantization_args(group.activations, "token") | {"dynamic": dynamic}
        described[f"group_{number}"] = {
            "targets": targets,
            "format": group.format,
            "weights": _quantization_args(group.weights),
            "input_activations": inputs,
        }
    formats = {group.format for group, _ in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": described,
        "ignore": list(ignored),
    }


def _tile_of(arguments: Block) -> Sequence[int] | None:
    """Returns block_structure, which older configs spell as "128x128"."""
    tile = setting(arguments, list | tuple | str, "block_structure")
    if not isinstance(tile, str):
        return tile
    # A size that is no number is left for Scheme to refuse.
    sizes: list[Any] = [int(size) if size.strip().isdecimal() else size for size in tile.split("x")]
    return sizes


def _scheme_of(arguments: Block, group_format: str) -> Scheme:
    """Returns the scheme of a QuantizationArgs. `group_format` is the `format` of its group.

    Raises for a type, a strategy or a column order that is not supported.
    """
    kind = word(arguments, "type") or "int"
    bits = setting(arguments, int, "num_bits") or 8
    group_size = setting(arguments, int, "group_size")
    is_asymmetric = arguments.get("symmetric") is False
    strategy = word(arguments, "strategy") or ("group" if group_size else "tensor")
    # A Scheme's block is () for the whole tensor, and -1 for a whole row. None here means that the
    # config lacks the size that its strategy needs.
    block_by_strategy: dict[str, Any] = {
        "tensor": (),
        "channel": -1,
        "token": -1,
        "group": group_size,
        "tensor_group": group_size,
        "block": _tile_of(arguments),
    }
    element = {("float", 8): "e4m3", ("float", 4): "e2m1"}.get((kind, bits), f"{kind}{bits}")
    has_block = block_by_strategy.get(strategy) is not None
    has_supported_element = kind in ("int", "float") and bits <= 8
    if not (has_block and has_supported_element):
        raise ArgumentError(f"{bits}-bit {kind} values by strategy {strategy!r} are not supported.")
    if arguments.get("actorder") in (True, "group", "dynamic"):
        raise ArgumentError("actorder='group', which reorders the columns, is not supported.")
    if strategy == "tensor_group":  # NVFP4: a scale for each group, and one for the tensor.
        return Scheme(element, group_size, "e4m3", global_scale=True)
    # MX's E8M0 scales are stored as uint8.
    is_mx = group_format.startswith("mxfp") or str(arguments.get("scale_dtype")).endswith("uint8")
    return Scheme(
        element,
        block_by_strategy[strategy],
        "e8m0" if is_mx else "float32",
        zero_point=is_asymmetric,
    )


class _Closeness(enum.IntEnum):
    """How a compressed-tensors list matches a layer. The closest match wins."""

    NONE = 0
    BY_CLASS = 1
    BY_PREFIX = 2  # By a regex from the start, or by an entry that ends in a dot.
    BY_NAME = 3


def _closeness_test(entries: list[str]) -> Callable[[Sequence[str], Sequence[str]], _Closeness]:
    """Returns the test of how closely a list matches a layer, given its names and classes.

    An entry is a name ("lm_head"), a class ("Linear"), a prefix ("model.visual."), or a regex
    ("re:.*gate$").
    """
    exact = set(entries)
    prefixes = tuple(entry for entry in entries if entry.endswith("."))
    regexes = [
        regex(entry.removeprefix("re:"), entry) for entry in entries if entry.startswith("re:")
    ]

    def closeness(names: Sequence[str], classes: Sequence[str]) -> _Closeness:
        if not exact.isdisjoint(names):
            return _Closeness.BY_NAME
        for name in names:
            if f"{name}.".startswith(prefixes) or any(pattern.match(name) for pattern in regexes):
                return _Closeness.BY_PREFIX
        return _Closeness.NONE if exact.isdisjoint(classes) else _Closeness.BY_CLASS

    return closeness


def _rotated_layers_of(title: str, group: Block) -> tuple[list[str], list[str]]:
    """Returns the targets and the ignore list of one group of a transform_config.

    `title` names the group in the error. Raises unless the group is a plain Hadamard transform of
    some layers' inputs, with its inverse applied to the weights of the same layers, and with
    `head_dim` as its size.
    """
    uses = setting(group, list | tuple, "apply") or []
    # Each use has a location and whether it is the inverse, and lists of targets and ignores.
    locations = sorted((word(use, "location"), bool(use.get("inverse"))) for use in uses)
    selections = {(tuple(names_in(use, "targets")), tuple(names_in(use, "ignore"))) for use in uses}
    is_plain_hadamard = word(group, "type") == "hadamard" and not group.get("randomize")
    is_of_inputs = locations == [("input", False), ("weight_input", True)]
    has_same_layers = len(selections) == 1
    is_supported_transform = is_plain_hadamard and is_of_inputs and has_same_layers
    if not (is_supported_transform and group.get("head_dim")):
        raise ArgumentError(
            f"transform_config's {title!r} is not supported. Only a block Hadamard transform "
            "of layers' inputs and weights is."
        )
    targets, ignored = selections.pop()
    return list(targets), list(ignored)


def _hadamard_size_lookup(
    transforms: Block,
) -> Callable[[Sequence[str], Sequence[str]], int | None]:
    """Returns a function from a layer's names and classes to the size of its Hadamard transform.

    That function gives None for a layer that is not rotated. Any other kind of transform raises.
    """
    rules = []
    for title, group in (setting(transforms, Mapping, "config_groups") or {}).items():
        targets, ignored = _rotated_layers_of(title, group)
        rules.append(
            (
                _closeness_test(targets),
                _closeness_test(ignored),
                check_size(group["head_dim"], "head_dim"),
            )
        )

    def size_for(names: Sequence[str], classes: Sequence[str]) -> int | None:
        for is_target, is_ignored, size in rules:
            if is_target(names, classes) and not is_ignored(names, classes):
                return size
        return None

    return size_for


def _layer_config_of(group: Block, group_format: str) -> LayerConfig:
    """Returns what one of the config's groups says of the layers that it targets."""
    if "marlin" in group_format:
        raise ArgumentError(f"The format {group_format!r} is not supported.")
    weights = group.get("weights")
    inputs = group.get("input_activations")
    scheme = _scheme_of(weights, group_format) if weights else None
    if not inputs:
        return LayerConfig(scheme)
    activations = _scheme_of(inputs, group_format)
    # Only a scale for the whole tensor can be static. "dynamic" is True, False or "local", and
    # "local" means dynamic block scales under a static global scale, which counts as static.
    static = can_be_static(activations) and inputs.get("dynamic") is not True
    return LayerConfig(scheme, activations, static)


def read_config(block: Block) -> HfQuantization:
    """Returns the rule of a config: a layer that is not ignored gets the closest group.

    A match by name is closer than one by regex or prefix, and that than one by class. Of equal
    matches, the first group wins. Any layer may be rotated, even an ignored one. Raises for a
    sparse format.
    """
    sparse = setting(block, Mapping, "sparsity_config") or {}
    if word(sparse, "format") not in ("", "dense"):
        raise ArgumentError(f"The sparse format {sparse['format']!r} is not supported.")
    hadamard_size_of = _hadamard_size_lookup(setting(block, Mapping, "transform_config") or {})
    groups = []
    named_modules = []  # The entries that name a module, and are neither a class nor a regex.
    for title, group in (setting(block, Mapping, "config_groups") or {}).items():
        with naming(title):
            layer_config = _layer_config_of(group, word(group, "format") or word(block, "format"))
            entries = names_in(group, "targets")
            named_modules += [
                entry for entry in entries if "." in entry and not entry.startswith("re:")
            ]
            groups.append((_closeness_test(entries), layer_config))
    ignores = _closeness_test(names_in(block, "ignore"))

    def choose(names: Sequence[str], classes: Sequence[str]) -> LayerConfig:
        hadamard_size = hadamard_size_of(names, classes)
        if ignores(names, classes):  # Any match is true, as only `_Closeness.NONE` is 0.
            # IGNORED and NO_TARGET have no scheme, and differ only in the reason that they give.
            return IGNORED._replace(rotate=hadamard_size)
        best_closeness = _Closeness.NONE
        best_config = NO_TARGET
        for matcher, layer_config in groups:
            closeness = matcher(names, classes)
            if closeness > best_closeness:
                best_closeness = closeness
                best_config = layer_config
        return best_config._replace(rotate=hadamard_size)

    return HfQuantization("compressed-tensors", choose, targets=named_modules)
