"""The CPU route's int8 convolution, which is torch's own, wherever that is exact.

Without VNNI, a processor adds each pair of products in 16 bits, and saturates. That cannot happen
if the input's codes are at most 128, as those of int8 are after a relu.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from dtype_bridge._compat.torch import int8_convolution
from dtype_bridge.graphs.ops.arithmetic import reference_arithmetic
from dtype_bridge.graphs.ops.conv import CONV, ConvOperands, ConvOptions
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import Candidate, Fusion, Kernel, Upcast
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import PRESETS

_SAFE_CODE, _HIGHEST_CODE = 128, 255
_MOST_TERMS = 2**31 // (255 * 128)  # That an int32 can sum.


@functools.cache
def _is_exact(highest_code: int, has_zero_point: bool) -> bool:
    """Whether this build and processor get the largest sums right, and those at the border."""
    zero_point = 77 if has_zero_point else 0
    codes = torch.full((1, 32, 5, 5), highest_code, dtype=torch.uint8, device="cpu")
    w = torch.tensor([127, -128] * 8, dtype=torch.int8, device="cpu").view(-1, 1, 1, 1)
    w = w.repeat(1, 32, 3, 3)
    scales = torch.ones(len(w), dtype=torch.float32, device="cpu")
    try:
        sums = int8_convolution(codes, zero_point, w, scales, None, [1, 1], [1, 1], [1, 1], 1)
    except (RuntimeError, AttributeError):  # This build of torch has no oneDNN.
        return False
    expected = torch.conv2d(codes.double() - zero_point, w.double(), padding=1)
    return torch.equal(sums.double(), expected)


def _unsigned(x: QuantizedTensor) -> tuple[Tensor, int] | None:
    """Returns uint8 codes and their zero point, or None if they would not be summed exactly."""
    codes = x.data.view(torch.uint8)
    is_small = int(codes.amax()) < _SAFE_CODE
    if x.zero_point is not None:
        zero_point = int(x.zero_point)
    elif is_small:  # No code is negative.
        zero_point = 0
    else:
        zero_point = 128
    if not _is_exact(_SAFE_CODE if is_small else _HIGHEST_CODE, zero_point != 0):
        return None
    is_shifted = x.zero_point is None and not is_small
    return codes ^ 0x80 if is_shifted else codes, zero_point


def _convolve(options: ConvOptions, operands: ConvOperands, out: Tensor | None) -> list[Operand]:
    x, w, bias, out_scale = operands
    assert isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor)
    scales = (w.scale.flatten() * x.scale).expand(w.shape[0]).contiguous()
    unsigned = _unsigned(x)
    if unsigned is None or not scales.isfinite().all():
        return CONV.compute(options, operands, reference_arithmetic(torch.float32))
    geometry = options.stride, options.padding, options.dilation, options.groups
    bias = None if bias is None else bias.detach().float().contiguous()
    sums = int8_convolution(*unsigned, w.data.contiguous(), scales, bias, *geometry)
    return CONV.finish(options, sums, (x, w, None, out_scale))


def _fits(problem: Problem) -> bool:
    x, w = problem.factors
    if not (isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor)):
        return False
    is_by_channel = w.scheme == PRESETS["int8_row"] and w.axis == (1, 2, 3)
    weight_fits = is_by_channel or (w.scheme == PRESETS["int8"] and not w.batch_dims)
    input_fits = x.scheme in (PRESETS["int8"], PRESETS["uint8"]) and not x.batch_dims
    options = problem.options
    is_usual = x.ndim == w.ndim == 4 and options.groups == 1 and not any(options.output_padding)
    sums_fit = CONV.depth(options, (x, w, None, None)) <= _MOST_TERMS
    return weight_fits and input_fits and is_usual and sums_fit and x.dtype != torch.float64


def candidates(problem: Problem) -> Iterator[Candidate]:
    if problem.operator is not CONV or not _fits(problem):
        return
    kernel = Kernel("onednn", lambda problem: functools.partial(_convolve, problem.options))
    reason = "The CPU multiplies in int8 if that is exact for this input, and else in float32."
    yield Candidate(
        "int8", Upcast.NONE, Fusion.WHOLE, reason, lambda: iter([kernel]), is_proven=True
    )
