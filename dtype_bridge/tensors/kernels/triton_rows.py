"""Quantizes rows that a Triton kernel holds in registers, as `triton_kernels.quantize` would."""

import torch
import triton
import triton.language as tl

from dtype_bridge.tensors.kernels import gpu
from dtype_bridge.tensors.kernels.triton_codec import (
    INFINITY,
    conversion_for,
    decode,
    largest,
    magnitude,
)
from dtype_bridge.tensors.kernels.triton_kernels import QuantizeConfig
from dtype_bridge.tensors.kernels.triton_scaling import (
    divide_many,
    float32_scale,
    packed_codes,
    scale_code,
    scale_down,
)
from dtype_bridge.tensors.layout import layout_of
from dtype_bridge.tensors.schemes import Scheme, scale_rule_for
from dtype_bridge.tensors.storage import next_power_of_two


def row_config(
    scheme: Scheme, span: int, capability: int, device: torch.device | None
) -> QuantizeConfig | None:
    """Returns the config with which `codes_and_scales` quantizes a row of `span` values.

    `span` is a power of two, and the result is None if the scheme's block is not one too. For a
    scheme with one scale for the tensor, the kernel has to supply that scale. `device` is None when
    compiling for an absent GPU, and only then is `capability` used.
    """
    if scheme.block in ((), (-1,)):  # The whole tensor, or a whole row, has one scale.
        block_width = span
    else:
        (block_size,) = scheme.block
        block_width = min(block_size, span)
    if block_width != next_power_of_two(block_width):
        return None
    # None asks for the default rule. Under "given", the caller passes the tensor's one scale.
    rule = scale_rule_for(scheme, None) if scheme.block else "given"
    # The job describes quantizing a matrix of this one row.
    layout = layout_of((1, span), scheme, axis=1)
    job = layout.job(scheme, rule, find_global=False, swizzled=False)
    # `convert` is the PTX of the GPU's own conversion to the element, or "" for software.
    if device is None:
        convert = conversion_for(job.element, job.bits, capability)
    else:
        convert = gpu.conversion(job, device)
    # `config_for` may refuse a very long row, so it is asked about 16 values. That gives the fields
    # on formats and rounding, and those on sizes are replaced below.
    small_job = job._replace(columns=16, block_columns=16)
    config = gpu.config_for(small_job, torch.float32, convert)
    assert config is not None
    # The row is `pieces` whole blocks, one after another, with no padding.
    return config._replace(
        flat=True, width=block_width, span=block_width, size=block_width, pieces=span // block_width
    )


@triton.jit
def codes_and_scales(
    x: tl.tensor, tensor_scale: tl.tensor, zero_point: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Quantizes float32 `x` [blocks, size]. Returns its codes, and its scales [blocks, 1].

    The codes come in packs, the fewest that fill whole bytes, with one pack in each word. The
    scales come as they are stored: float32 values or uint8 codes. `tensor_scale` and `zero_point`
    are those of the whole tensor, or 1 and 0. Values under a NaN scale count as zeros.
    """
    scale_codec: tl.constexpr = config.scale
    # One for each block. Adding a scalar to them broadcasts it.
    zeros = tl.full((config.pieces, 1), 0, tl.float32)
    if config.rule == "given":
        scale = zeros + tensor_scale
        stored = scale
        scaled = divide_many(x, scale, True)  # Under a given scale, the quotient may overflow.
    elif config.scale is None:  # The scales are float32.
        # False means no zero point, so the range is taken as 0 to the largest magnitude.
        scale = float32_scale(zeros.to(tl.int32), largest(x), False, config)
        stored = scale
        scaled = divide_many(x, scale, False)  # The scale comes from x, so nothing can overflow.
    else:
        # The scales have 8 bits, and `tensor_scale` is the global scale above them.
        code = scale_code(x, largest(x), tensor_scale, config)
        scale = decode(code, scale_codec)
        stored = code.to(tl.uint8)
        scaled = scale_down(x, scale, tensor_scale)
    # `magnitude` gives the bits of |x|, and only NaN's are above those of infinity.
    has_nan_scale = magnitude(scale * tensor_scale) > INFINITY
    scaled = tl.where(has_nan_scale, 0.0, scaled)
    # The mask is True throughout, as a flat config has no padding.
    return packed_codes(scaled, zeros + zero_point, True, config), stored
