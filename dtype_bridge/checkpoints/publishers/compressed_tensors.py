"""compressed-tensors: the layout that we write, and that llm-compressor and vLLM use."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.checkpoints.files.shards import Shards
from dtype_bridge.checkpoints.publishers.weight_layout import (
    FP4,
    FP8,
    Weight,
    WeightLayout,
    quantized_from,
    weights_in,
)
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.models.plans.hf_config import HfQuantization
from dtype_bridge.tensors.casts import decode, pack, unpack
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.rounding.hadamard import sylvester
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of, packed_bytes


class _MicroscaledNames(NamedTuple):
    format: str
    scale_dtype: str


_MICROSCALED = {
    "nvfp4": _MicroscaledNames("nvfp4-pack-quantized", "torch.float8_e4m3fn"),
    "mxfp4": _MicroscaledNames("mxfp4-pack-quantized", "torch.uint8"),
    "mxfp8": _MicroscaledNames("mxfp8-quantized", "torch.uint8"),
}
# By the bits of an integer, the top bit of each one that is packed in a byte.
_SIGN_BITS = {2: 0b1010_1010, 4: 0b1000_1000, 8: 0b1000_0000}
_ELEMENTS = "float8_e4m3fn", "int8", "uint8", "int4", "uint4"


def _flip_sign_bits(data: Tensor, bits: int) -> Tensor:
    """Turns packed two's complement integers into ones offset by half their range, or back."""
    return data ^ _SIGN_BITS[bits]


def _from_words(words: Tensor, bits: int, count: int) -> Tensor:
    """Returns packed two's complement bytes for rows of `count` integers, with no padding."""
    padded = _flip_sign_bits(words.contiguous().view(torch.uint8), bits)
    return padded[..., : packed_bytes(count, bits)]


def _to_words(data: Tensor, bits: int, signed: bool) -> Tensor:
    offset_codes = _flip_sign_bits(data, bits) if signed else data
    padded = torch.nn.functional.pad(offset_codes, (0, -data.shape[-1] % 4))
    return padded.contiguous().view(torch.int32)


def _element_bits(shape: tuple[int, ...], words: Tensor, declared: Scheme | None) -> int:
    """Returns the bits of each integer: the config's if they fit, or else the only ones that do."""
    fitting = []
    for bits in _SIGN_BITS:
        if len(shape) > 1 and words.shape == (*shape[:-1], ceil_div(shape[-1] * bits, 32)):
            fitting.append(bits)
    declared_bits = None if declared is None else format_of(declared.element).bits
    if declared_bits is not None and declared_bits in fitting:
        return declared_bits
    if len(fitting) == 1 and (declared_bits is None or declared_bits in _SIGN_BITS):
        return fitting[0]
    raise CheckpointError(
        f"{tuple(words.shape)} words are not {shape} values of exactly one of 2, 4 and 8 bits."
    )


def _read_words(
    declared: Scheme | None, words: Tensor, scale: Tensor, sizes: Tensor, zero_point: Tensor | None
) -> QuantizedTensor:
    """Reads integers packed into int32 words, offset by half their range."""
    shape = tuple(map(int, sizes.reshape(-1).long()))
    bits = _element_bits(shape, words, declared)
    if zero_point is not None and zero_point.dtype == torch.int32 and zero_point.dim() > 1:
        rows = shape[-2]  # Zero points are packed along the rows.
        packed = _from_words(zero_point.mT, bits, rows)
        zero_point = unpack(packed, bits)[..., :rows].mT
    elif zero_point is not None:
        zero_point = zero_point.to(torch.int8).view(torch.uint8) & (2**bits - 1)
    data = _from_words(words, bits, shape[-1]).contiguous()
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
    global_scale = None if divisor is None else divisor.float().reciprocal()
    return quantized_from(declared, data, scale, global_scale)


def weights(shards: Shards, config: HfQuantization | None) -> Iterator[Weight]:
    packed, zero_point = ("weight_packed", "weight_scale"), ("weight_zero_point",)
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
        element = format_of(self.weights.element)
        if self.weights.name in _MICROSCALED:
            return _MICROSCALED[self.weights.name].format
        if element.kind == "int" and (self.activations is None or element.bits < 8):
            return "pack-quantized"
        return f"{element.kind}-quantized" if self.activations else "naive-quantized"

    def check(self, in_features: int) -> None:
        """Raises unless the layout can hold a matrix with this many inputs."""
        for scheme in filter(None, (self.weights, self.activations)):
            _arguments(scheme)
            if len(scheme.block) == 1 and in_features % scheme.block[0]:
                raise CheckpointError(
                    f"compressed-tensors needs whole groups of {scheme.block[0]}, and it has "
                    f"{in_features} inputs. A smaller group size may fit."
                )
        inputs = self.activations
        if inputs and len(inputs.block) == 2:
            raise CheckpointError(f"compressed-tensors has no {inputs} activations.")

    def tensors(self, name: str, q: QuantizedTensor) -> dict[str, Tensor]:
        """Returns what is stored for the [N, K] weight of this name."""
        element = format_of(q.scheme.element)
        in_words = self.format == "pack-quantized"
        data = as_bytes(q.data).contiguous()
        scale = q.scale if q.scheme.block else q.scale.reshape(1)
        if not format_of(q.scheme.scale).has_zero:  # Only MX keeps E8M0. float32 holds the rest.
            scale = as_bytes(scale) if q.scheme.block == (32,) else decode(as_bytes(scale), "e8m0")
        stored = {f"{name}_scale": scale}
        if q.global_scale is not None:
            stored[f"{name}_global_scale"] = q.global_scale.reciprocal().reshape(1)
        if in_words:
            stored[f"{name}_packed"] = _to_words(data, element.bits, element.is_signed)
            stored[f"{name}_shape"] = torch.tensor(q.shape, device="cpu")
        elif element.kind == "int":
            signed_codes = data if element.is_signed else _flip_sign_bits(data, 8)
            stored[name] = signed_codes.view(torch.int8)
        elif element.bits < 8:
            stored[f"{name}_packed"] = data
        else:
            stored[name] = data.view(q.data.dtype)
        if q.zero_point is not None:
            codes = as_bytes(q.zero_point).reshape(scale.shape)
            if in_words and q.scheme.block:
                stored[f"{name}_zero_point"] = _packed_zero_point(codes, q.scheme)
            else:
                stored[f"{name}_zero_point"] = _int8_zero_point(codes, q.scheme)
        return stored


def _packed_zero_point(codes: Tensor, scheme: Scheme) -> Tensor:
    """Returns zero points [N, groups] packed into int32 words along N."""
    element = format_of(scheme.element)
    rows = len(codes)
    padded = torch.nn.functional.pad(codes.mT, (0, -rows % 8))
    words = _to_words(pack(padded, element.bits), element.bits, element.is_signed)
    return words[:, : ceil_div(rows * element.bits, 32)].mT


def _int8_zero_point(zero_point: Tensor, scheme: Scheme) -> Tensor:
    element = format_of(scheme.element)
    half = 0 if element.is_signed else 2 ** (element.bits - 1)
    return (decode(as_bytes(zero_point), element.name) - half).to(torch.int8)


def input_tensors(scheme: Scheme, input_scale: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns what is stored for a static input scale, by the suffix of each name."""
    if "global_scale" in input_scale:
        return {"input_global_scale": input_scale["global_scale"].reciprocal().reshape(1)}
    scale = input_scale["scale"].reshape(1)
    stored = {"input_scale": scale if scale.dtype == torch.float32 else decode(scale, scheme.scale)}
    if "zero_point" in input_scale:
        stored["input_zero_point"] = _int8_zero_point(input_scale["zero_point"].reshape(1), scheme)
    return stored


def _arguments(scheme: Scheme, row_strategy: str = "channel") -> dict[str, object]:
    """Returns a scheme as the config's QuantizationArgs. Raises if it has none."""
    element, block = format_of(scheme.element), scheme.block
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
    stores_float32_scales = scale.name == "float32" or (not scale.has_zero and block != (32,))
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
    """Returns what is stored beside a rotated weight, by the suffix of its name."""
    return {f"hadamard{size}_input.weight": sylvester(size, torch.bfloat16, "cpu")}


def transform_config(layers_by_size: Mapping[int, list[str]]) -> dict[str, Any]:
    """Returns the config of a Hadamard transform of these layers' inputs, undone in the weights."""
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
            dynamic = "local" if group.activations.global_scale else not group.static
            inputs = _arguments(group.activations, "token") | {"dynamic": dynamic}
        described[f"group_{number}"] = {
            "targets": targets,
            "format": group.format,
            "weights": _arguments(group.weights),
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
