"""Random operands with a problem's shapes, strides and alignment, for the first-use check.

That check runs a new kernel once, and compares its result with torch's. A sample is a meta tensor
that stands for one of the problem's operands. A quantized operand's element is its codes' format.
"""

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
_INTEGER_MAGNITUDE = 16  # The standard deviation of a plain int8 operand.
_OUT_SCALE = 0.02  # Under it, FP8 holds results of up to 9.


def _filled_like(sample: Tensor, pattern: Tensor, device: torch.device) -> Tensor:
    """Returns the pattern, repeated in a tensor with the sample's shape, strides and alignment.

    The pattern's bytes are taken as values of the sample's dtype.
    """
    # The elements that the storage needs: up to the last one that the sample's strides reach.
    storage_length = int(sample.storage_offset()) + span_of(sample.shape, sample.stride())
    repeats = ceil_div(storage_length, len(pattern))
    one_period = as_bytes(pattern[:storage_length]).to(device)
    memory = one_period.repeat(repeats).view(sample.dtype)
    return memory.as_strided(sample.shape, sample.stride(), sample.storage_offset())


def _in_storage_type(values: Tensor, number_format: Format, dtype: torch.dtype) -> Tensor:
    """Returns the values in `dtype`, or as codes if the format has 8 bits or fewer."""
    return values.to(dtype) if number_format.bits > 8 else encode(values, number_format.name)


def _unexpanded(x: Tensor) -> Tensor:
    """Returns a view of x in which each expanded axis, whose stride is 0, has one index."""
    shape = [size if stride else 1 for size, stride in zip(x.shape, x.stride(), strict=True)]
    return x.as_strided(shape, x.stride())


def _clear_padding_codes(data: Tensor, sample: QuantizedTensor) -> None:
    """Clears, in place, the unused codes at the end of each packed row of `data`.

    A pack is the fewest codes that fill whole bytes. A row of five 4-bit codes takes three packs of
    two, so its sixth code is cleared.
    """
    bits = element_of(sample).bits
    packed_axis = axes_of(sample.axis)[-1]
    length = sample.shape[packed_axis] if sample.ndim else 1
    codes_in_last_pack = length % pack_size(bits)
    if not codes_in_last_pack:
        return
    is_kept = torch.arange(pack_size(bits), device="cpu") < codes_in_last_pack
    # Kept codes become all ones and the rest zeros. One 4-bit code of two gives the byte 0x0F.
    mask = pack(is_kept.to(torch.uint8) * 0xFF, bits).to(data.device)
    bytes_in_last_pack = packed_bytes(codes_in_last_pack, bits)
    last_packs = as_bytes(data).movedim(packed_axis, -1)[..., -bytes_in_last_pack:]
    _unexpanded(last_packs).bitwise_and_(mask)  # torch refuses to write to an expanded axis.


def _as_stored_scales(scales: Tensor, sample: QuantizedTensor) -> Tensor:
    """Returns float32 scales as the sample stores its own: encoded if they have 8 bits."""
    scale_format = format_of(sample.scheme.scale)
    nonzero_scales = scales.clamp(min=scale_format.smallest_normal)  # No scale may round to zero.
    return _in_storage_type(nonzero_scales, scale_format, torch.float32)


def _random_quantized(
    sample: QuantizedTensor,
    magnitude: float,
    noise: Tensor,
    scale_noise: Tensor,
    device: torch.device,
) -> QuantizedTensor:
    """Returns a quantized tensor like the sample, whose values are of about this magnitude.

    Both noises are standard normal vectors. `noise` makes the codes, and `scale_noise` the scales
    and zero points. Each gives a pattern, which is repeated to fill its tensor.
    """
    element = element_of(sample)
    # Codes are spread around the middle of their range: 0 for a float, and 127.5 for uint8.
    middle_code = (element.max + element.min) / 2
    code_deviation = (element.max - element.min) / 8  # Codes saturate at four standard deviations.
    code_pattern = encode(noise * code_deviation + middle_code, element.name)
    data = _filled_like(sample.data, pack(code_pattern, element.bits), device)
    _clear_padding_codes(data, sample)

    variation = (scale_noise / 2).exp2()  # Mostly from a half to two.
    # A code times its scale is then of about the magnitude that was asked for.
    scale_pattern = variation * magnitude / code_deviation
    global_scale = None
    if sample.global_scale is not None:
        # The global scale then sets the magnitude, so the block scales stay near 1.
        global_scale = _filled_like(sample.global_scale, scale_pattern, device)
        scale_pattern = variation
    scale = _filled_like(sample.scale, _as_stored_scales(scale_pattern, sample), device)

    zero_point = None
    if sample.zero_point is not None:
        # Zero points lie within a few codes of the middle, so the values center on zero.
        zero_point_pattern = encode(scale_noise + middle_code, element.name)
        zero_point = _filled_like(sample.zero_point, zero_point_pattern, device)
    return sample._with(data=data, scale=scale, global_scale=global_scale, zero_point=zero_point)


def _random_like(
    sample: Operand, magnitude: float, device: torch.device, generator: torch.Generator
) -> Operand:
    """Returns a random operand like the sample, with values of about this magnitude.

    A quantized one has scales that differ from block to block.
    """
    noise, scale_noise = torch.randn(
        2, _PERIOD, generator=generator, device="cpu", dtype=torch.float32
    )
    if isinstance(sample, QuantizedTensor):
        return _random_quantized(sample, magnitude, noise, scale_noise, device)
    # A plain tensor has no scale, so its values have to be large enough not to round to zero.
    element = element_of(sample)
    if element.kind == "int":
        magnitude = _INTEGER_MAGNITUDE
    else:
        magnitude = max(magnitude, element.smallest_normal * 4)
    pattern = _in_storage_type(noise * magnitude, element, sample.dtype)
    return _filled_like(sample, pattern, device)


def _required_values(problem: Problem, name: str, device: torch.device) -> Tensor | None:
    """Returns the values that the operand of this name must have, or None if it may be random.

    `out_scale`, offsets, lengths and block tables have to be valid.
    """
    if name == "out_scale":
        return torch.tensor(_OUT_SCALE, dtype=torch.float32, device=device)
    return problem.operator.probe_operand(name, problem.samples, device)


def _copied_like(sample: Operand, values: Tensor, device: torch.device) -> Tensor:
    """Returns the values in a tensor with the dtype, strides and alignment of a plain sample."""
    assert isinstance(sample, Tensor)
    zero = values.new_zeros(1, dtype=sample.dtype)
    zeros_like_sample = _filled_like(sample, zero, device)
    return zeros_like_sample.copy_(values)


def seeded_operands(problem: Problem, device: torch.device, seed: int = 0) -> Operands:
    """Returns random operands like the problem's samples, whose results are of about size 1."""
    operator = problem.operator
    generator = torch.Generator("cpu").manual_seed(seed)
    terms_per_sum = max(operator.depth(problem.options, problem.samples), 1)
    # A sum of n random terms grows as the square root of n, which the weights cancel.
    weight_magnitude = terms_per_sum**-0.5

    operands: list[Operand | None] = []
    for name, sample in zip(operator.operand_names, problem.samples, strict=True):
        if sample is None:
            operands.append(None)
        elif (values := _required_values(problem, name, device)) is not None:
            operands.append(_copied_like(sample, values, device))
        else:
            magnitude = weight_magnitude if name in operator.weight_names else 1
            operands.append(_random_like(sample, magnitude, device, generator))
    # A kernel that uses the keys past the end of a sequence in a cache then gives NaN.
    operator.fill_unused_with_nan(tuple(operands))
    return typing.cast(Operands, tuple(operands))
