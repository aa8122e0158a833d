"""Random operands with a problem's shapes, strides and alignment, for the first-use check."""

import typing

import torch
from torch import Tensor

from dtype_bridge.dtypes.formats import Format
from dtype_bridge.graphs.ops.operands import Operand, Operands, element_of
from dtype_bridge.graphs.runtime.problem import Problem, span_of
from dtype_bridge.tensors.casts import encode, pack
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of, pack_size, packed_bytes

# A pattern of this many values repeats, so that no unquantized copy of a weight is made.
_PERIOD = 8 * 8191
_OUT_SCALE = 0.02  # Under it, FP8 holds results of up to 9.


def _like(sample: Tensor, pattern: Tensor, device: torch.device) -> Tensor:
    """Returns the pattern, repeated in a tensor with the sample's strides and alignment."""
    span = int(sample.storage_offset()) + span_of(sample.shape, sample.stride())
    repeats = ceil_div(span, len(pattern))
    memory = as_bytes(pattern[:span]).to(device).repeat(repeats).view(sample.dtype)
    return memory.as_strided(sample.shape, sample.stride(), sample.storage_offset())


def _stored(values: Tensor, record: Format, dtype: torch.dtype) -> Tensor:
    """Returns the values in `dtype`, or as codes if the format has 8 bits or fewer."""
    return values.to(dtype) if record.bits > 8 else encode(values, record.name)


def _zero_padding(data: Tensor, sample: QuantizedTensor) -> None:
    """Clears the codes that fill up the last pack of each row."""
    bits = element_of(sample).bits
    axis = axes_of(sample.axis)[-1]
    length = sample.shape[axis] if sample.ndim else 1
    codes_in_last_pack = length % pack_size(bits)
    if not codes_in_last_pack:
        return
    is_kept = torch.arange(pack_size(bits), device="cpu") < codes_in_last_pack
    mask = pack(is_kept.to(torch.uint8) * 255, bits).to(data.device)
    last_packs = as_bytes(data).movedim(axis, -1)[..., -packed_bytes(codes_in_last_pack, bits) :]
    # torch refuses to write to an expanded axis, so each is taken as one index.
    strides = last_packs.stride()
    unexpanded = [size if step else 1 for size, step in zip(last_packs.shape, strides, strict=True)]
    last_packs.as_strided(unexpanded, strides).bitwise_and_(mask)


def _random_quantized(
    sample: QuantizedTensor, size: float, noise: Tensor, scale_noise: Tensor, device: torch.device
) -> QuantizedTensor:
    """Makes codes of the first normal noise, and scales and zero points of the second."""
    element = element_of(sample)
    middle = (element.max + element.min) / 2
    spread = (element.max - element.min) / 8  # Codes saturate at four standard deviations.
    codes = pack(encode(noise * spread + middle, element.name), element.bits)
    data = _like(sample.data, codes, device)
    _zero_padding(data, sample)

    variation = (scale_noise / 2).exp2()  # Mostly from a half to two.
    scales = variation * size / spread
    global_scale = zero_point = None
    if sample.global_scale is not None:  # It takes the size, and the blocks' scales only vary.
        global_scale = _like(sample.global_scale, scales, device)
        scales = variation
    if sample.zero_point is not None:
        zero_point = _like(sample.zero_point, encode(scale_noise + middle, element.name), device)
    scale_format = format_of(sample.scheme.scale)
    scales = _stored(scales.clamp(min=scale_format.smallest_normal), scale_format, torch.float32)
    scale = _like(sample.scale, scales, device)
    return sample._with(data=data, scale=scale, global_scale=global_scale, zero_point=zero_point)


def _random(
    sample: Operand, size: float, device: torch.device, generator: torch.Generator
) -> Operand:
    """Returns values of about this size, under scales that differ from block to block."""
    noise, scale_noise = torch.randn(
        2, _PERIOD, generator=generator, device="cpu", dtype=torch.float32
    )
    if isinstance(sample, QuantizedTensor):
        return _random_quantized(sample, size, noise, scale_noise, device)
    # With no scale, the values have to be large enough not to round to zero.
    element = element_of(sample)
    size = 16 if element.kind == "int" else max(size, element.smallest_normal * 4)
    return _like(sample, _stored(noise * size, element, sample.dtype), device)


def seeded_operands(problem: Problem, device: torch.device, seed: int = 0) -> Operands:
    """Returns operands with the problem's specs, whose results are of about size 1."""
    operator = problem.operator
    generator = torch.Generator("cpu").manual_seed(seed)
    weight_size = max(operator.depth(problem.options, problem.samples), 1) ** -0.5

    def operand_like(name: str, sample: Operand) -> Operand:
        fixed = operator.probe_operand(name, problem.samples, device)
        if name == "out_scale":
            fixed = torch.tensor(_OUT_SCALE, dtype=torch.float32, device=device)
        if fixed is None:
            size = weight_size if name in operator.weight_names else 1
            return _random(sample, size, device, generator)
        assert isinstance(sample, Tensor)
        zeros = _like(sample, fixed.new_zeros(1, dtype=sample.dtype), device)
        return zeros.copy_(fixed)

    pairs = zip(operator.operand_names, problem.samples, strict=True)
    operands = [None if sample is None else operand_like(name, sample) for name, sample in pairs]
    operator.spoil_unused(tuple(operands))
    return typing.cast(Operands, tuple(operands))
