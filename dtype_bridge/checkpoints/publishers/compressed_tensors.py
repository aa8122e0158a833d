"""compressed-tensors: the layout that we write, and that llm-compressor and vLLM use."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.checkpoints.files.shards import CheckpointError, Shards
from dtype_bridge.checkpoints.publishers.weight_layout import (
    FP4,
    FP8,
    Weight,
    WeightLayout,
    quantized_from,
    weights_in,
)
from dtype_bridge.tensors.casts import decode, pack, unpack
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of, packed_bytes

_MICROSCALED = {  # The format, and the dtype of its scales.
    "nvfp4": ("nvfp4-pack-quantized", "torch.float8_e4m3fn"),
    "mxfp4": ("mxfp4-pack-quantized", "torch.uint8"),
    "mxfp8": ("mxfp8-quantized", "torch.uint8"),
}
_ELEMENTS = "float8_e4m3fn", "int8", "uint8", "int4", "uint4"


def _flipped(data: Tensor, bits: int) -> Tensor:
    """Between packed offset integers and packed two's complement."""
    return data ^ (255 // (2**bits - 1) << bits - 1)


def _from_words(words: Tensor, bits: int, count: int) -> Tensor:
    return _flipped(words.contiguous().view(torch.uint8), bits)[..., : packed_bytes(count, bits)]


def _to_words(data: Tensor, bits: int, signed: bool) -> Tensor:
    data = _flipped(data, bits) if signed else data
    return torch.nn.functional.pad(data, (0, -data.shape[-1] % 4)).contiguous().view(torch.int32)


def _word_bits(shape: tuple[int, ...], words: Tensor, claimed: Scheme | None) -> int:
    fitting = [
        bits for bits in (2, 4, 8)
        if len(shape) > 1 and (*shape[:-1], ceil_div(shape[-1] * bits, 32)) == words.shape
    ]  # fmt: skip
    said = claimed and format_of(claimed.element).bits
    if said not in fitting and (len(fitting) != 1 or said not in (None, 2, 4, 8)):
        raise CheckpointError(
            f"{tuple(words.shape)} words are not {shape} values of exactly one of 2, 4 and 8 bits."
        )
    return said if said and said in fitting else fitting[0]


def _read_words(
    claimed: Scheme | None, words: Tensor, scale: Tensor, sizes: Tensor, zero_point: Tensor | None
) -> QuantizedTensor:
    """Integers packed into int32 words, offset by half their range."""
    shape = tuple(map(int, sizes.reshape(-1).long()))
    bits = _word_bits(shape, words, claimed)
    if zero_point is not None and zero_point.dtype == torch.int32 and zero_point.dim() > 1:
        zero_point = unpack(_from_words(zero_point.mT, bits, shape[-2]), bits)[..., : shape[-2]].mT
    elif zero_point is not None:
        zero_point = zero_point.to(torch.int8).view(torch.uint8) & (2**bits - 1)
    data = _from_words(words, bits, shape[-1]).contiguous()
    return quantized_from(claimed, data, scale, None, zero_point, element=f"int{bits}", shape=shape)


def _read_bytes(
    claimed: Scheme | None, data: Tensor, scale: Tensor, zero_point: Tensor | None
) -> QuantizedTensor:
    """ModelOpt stores FP8 this way too."""
    return quantized_from(claimed, data, scale, None, zero_point)


def _read_fp4(
    claimed: Scheme | None, data: Tensor, scale: Tensor, divisor: Tensor | None
) -> QuantizedTensor:
    return quantized_from(
        claimed, data, scale, None if divisor is None else divisor.float().reciprocal()
    )


def weights(shards: Shards, method: str) -> Iterator[Weight]:
    packed, zero_point = ("weight_packed", "weight_scale"), ("weight_zero_point",)
    return weights_in(
        shards.headers,
        WeightLayout(("weight", "weight_scale"), (*FP8, torch.int8), _read_bytes, zero_point),
        WeightLayout((*packed, "weight_shape"), (torch.int32,), _read_words, zero_point),
        WeightLayout(packed, FP4, _read_fp4, ("weight_global_scale",)),
    )


class Group(NamedTuple):
    """One of the config's groups."""

    weights: Scheme
    activations: Scheme | None = None
    static: bool = False

    @property
    def format(self) -> str:
        element = format_of(self.weights.element)
        if self.weights.name in _MICROSCALED:
            return _MICROSCALED[self.weights.name][0]
        if element.kind == "int" and (self.activations is None or element.bits < 8):
            return "pack-quantized"
        return f"{element.kind if self.activations else 'naive'}-quantized"

    def check(self, depth: int) -> None:
        """Whether the layout can hold a matrix with this many inputs."""
        for scheme in filter(None, (self.weights, self.activations)):
            _arguments(scheme)
            if len(scheme.block) == 1 and depth % scheme.block[0]:
                raise CheckpointError(
                    f"compressed-tensors needs whole groups of {scheme.block[0]}, and it has "
                    f"{depth} inputs. A smaller group size may fit."
                )
        inputs = self.activations
        if inputs and len(inputs.block) == 2:
            raise CheckpointError(f"compressed-tensors has no {inputs} activations.")

    def tensors(self, name: str, q: QuantizedTensor) -> dict[str, Tensor]:
        """What is stored for the [N, K] weight of this name."""
        element, in_words = format_of(q.scheme.element), self.format == "pack-quantized"
        data, scale = (
            as_bytes(q.data).contiguous(),
            q.scale if q.scheme.block else q.scale.reshape(1),
        )
        if not format_of(q.scheme.scale).has_zero:  # Only MX keeps E8M0. float32 holds the rest.
            scale = as_bytes(scale) if q.scheme.block == (32,) else decode(as_bytes(scale), "e8m0")
        found = {"_scale": scale}
        if q.global_scale is not None:
            found["_global_scale"] = q.global_scale.reciprocal().reshape(1)
        if in_words:
            found["_packed"] = _to_words(data, element.bits, element.is_signed)
            found["_shape"] = torch.tensor(q.shape, device="cpu")
        elif element.kind == "int":
            found[""] = (data if element.is_signed else _flipped(data, 8)).view(torch.int8)
        else:
            found |= {"_packed": data} if element.bits < 8 else {"": data.view(q.data.dtype)}
        if q.zero_point is not None:
            codes = as_bytes(q.zero_point).reshape(scale.shape)
            if in_words and q.scheme.block:
                rows = torch.nn.functional.pad(codes.mT, (0, -len(codes) % 8))
                words = _to_words(pack(rows, element.bits), element.bits, element.is_signed)
                found["_zero_point"] = words[:, : ceil_div(len(codes) * element.bits, 32)].mT
            else:
                found["_zero_point"] = _signed(codes, q.scheme)
        return {name + suffix: tensor for suffix, tensor in found.items()}


def _signed(zero_point: Tensor, scheme: Scheme) -> Tensor:
    element = format_of(scheme.element)
    half = 0 if element.is_signed else 2 ** (element.bits - 1)
    return (decode(as_bytes(zero_point), element.name) - half).to(torch.int8)


def input_tensors(scheme: Scheme, fixed: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A static input scale, by its suffixes."""
    if "global_scale" in fixed:
        return {"input_global_scale": fixed["global_scale"].reciprocal().reshape(1)}
    scale = fixed["scale"].reshape(1)
    found = {"input_scale": scale if scale.dtype == torch.float32 else decode(scale, scheme.scale)}
    if "zero_point" in fixed:
        found["input_zero_point"] = _signed(fixed["zero_point"].reshape(1), scheme)
    return found


def _arguments(scheme: Scheme, row: str = "channel") -> dict[str, Any]:
    element, block = format_of(scheme.element), scheme.block
    found: dict[str, Any] = {"num_bits": element.bits, "type": element.kind}
    found |= {"symmetric": not scheme.zero_point, "dynamic": False}
    if scheme.name in _MICROSCALED:
        strategy = "tensor_group" if scheme.global_scale else "group"
        dtype = _MICROSCALED[scheme.name][1]
        return found | {"strategy": strategy, "group_size": block[0], "scale_dtype": dtype}
    record, tiled = format_of(scheme.scale), len(block) == 2
    widens = record.name == "float32" or (not record.has_zero and block != (32,))
    if (
        element.name not in _ELEMENTS
        or not widens
        or (tiled and (-1 in block or element.kind == "int"))
    ):
        raise CheckpointError(f"compressed-tensors has no {scheme}.")
    if tiled:
        return found | {"strategy": "block", "block_structure": list(block)}
    if block in ((), (-1,)):
        return found | {"strategy": row if block else "tensor"}
    return found | {"strategy": "group", "group_size": block[0]}


def quantization_config(
    groups: Sequence[tuple[Group, list[str]]], ignored: Sequence[str]
) -> dict[str, Any]:
    """From each group with its targets."""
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
