"""The CPU's convolution of 8-bit integers by int8 weights as they are stored, with exact sums.

An operand's leaves are its plain tensors: codes, scales, and any zero point. The epilogue is what
follows the sums: the bias, the activation, and rounding or quantizing. `NUMBERS` maps a dtype to
the extension's number for it, where 0 stands for no tensor.
"""

import math
import typing
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.native import extension
from dtype_bridge.graphs.ops.arithmetic import reference_arithmetic
from dtype_bridge.graphs.ops.conv import CONV, ConvOperands, ConvOptions
from dtype_bridge.graphs.ops.operands import Operand, Operands, in_format
from dtype_bridge.graphs.routes.cpu.integers import has_one_scale
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import Candidate, Fusion, Kernel, Run, Upcast
from dtype_bridge.tensors.kernels import cpu
from dtype_bridge.tensors.kernels.cpu import NUMBERS
from dtype_bridge.tensors.leaves import leaves_of
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.tensors.spec import QuantizedSpec
from dtype_bridge.tensors.storage import WIDE_FLOATS

_CPU = torch.device("cpu")
_LARGEST_SIZE = 2**30  # Of an axis, a stride or a padding.


class _Axis(NamedTuple):
    """The height or the width of a convolution, as the kernel takes it."""

    size: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    out_size: int


# The height of a convolution in one dimension.
_ONE_LINE = _Axis(size=1, kernel=1, stride=1, padding=0, dilation=1, out_size=1)


def _is_int8_by_first_axis(q: QuantizedTensor) -> bool:
    """Returns whether it is int8 with a scale for each index of its first axis."""
    return q.scheme == PRESETS["int8_row"] and q.axis == tuple(range(1, q.ndim))


def _height_and_width(problem: Problem) -> tuple[_Axis, _Axis]:
    """Returns the axes of a convolution in one or two dimensions."""
    x, w = problem.factors
    options: ConvOptions = problem.options

    def axis_at(index: int) -> _Axis:
        return _Axis(
            size=x.shape[index],
            kernel=w.shape[index],
            stride=options.stride[index],
            padding=options.padding[index],
            dilation=options.dilation[index],
            out_size=problem.outputs[0].shape[index],
        )

    height = axis_at(-2) if len(options.stride) == 2 else _ONE_LINE
    return height, axis_at(-1)


def _fits(problem: Problem) -> bool:
    """Returns whether the kernel takes these schemes and sizes.

    The weight is int8, with one scale or one for each output channel. The input is int8 or uint8
    with one scale, or int8 with one for each image. The convolution is 1-D or 2-D, with no groups.
    """
    x, w = problem.factors
    if not (isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor)):
        return False
    is_symmetric_with_one_scale = has_one_scale(w) and not w.scheme.zero_point
    weight_fits = _is_int8_by_first_axis(w) or is_symmetric_with_one_scale
    is_batch = x.ndim == w.ndim
    input_fits = has_one_scale(x) or (is_batch and _is_int8_by_first_axis(x))
    is_1d_or_2d = w.ndim <= 4
    is_supported_kind = is_1d_or_2d and problem.options.groups == 1 and x.dtype != torch.float64
    if not (weight_fits and input_fits and is_supported_kind):
        return False
    height, width = _height_and_width(problem)
    sizes_fit = max(*height, *width) < _LARGEST_SIZE  # Every field of both axes.
    sums_fit_int32 = math.prod(w.shape[1:]) <= extension.DEEPEST_SUM
    return sizes_fit and sums_fit_int32


def _writes_codes(problem: Problem) -> bool:
    """Returns whether the result is int8 under a given scale, which the kernel can round to."""
    has_out_scale = problem.sample_named("out_scale") is not None
    return problem.outputs[0].scheme == PRESETS["int8"] and has_out_scale


def _fuses_epilogue(problem: Problem) -> bool:
    """Returns whether the kernel applies all of the epilogue itself."""
    options = problem.options
    output = problem.outputs[0]
    if options.amax or options.activation not in (None, "relu"):
        return False
    writes_floats = output.scheme is None and output.dtype in WIDE_FLOATS
    return writes_floats or _writes_codes(problem)


def _prepare(problem: Problem) -> Run:
    """Returns a run that calls the native kernel.

    If the kernel cannot apply the whole epilogue, it writes float32 and torch finishes that. If its
    result is not finite, the run computes the convolution again with the float32 reference.
    """
    x, w = problem.factors
    assert isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor)
    options: ConvOptions = problem.options
    output = problem.outputs[0]
    out_channels = w.shape[0]
    # The kernel sees the weight as a matrix [out_channels, depth], and sums along the depth.
    depth = math.prod(w.shape[1:])
    weight_bits = 8
    group_size = depth  # One scale covers all the weights of a channel.
    # An input with a zero point is uint8, and one without is int8.
    is_input_signed = not x.scheme.zero_point
    multiplier = extension.IntegerMultiplier(
        out_channels,
        depth,
        weight_bits,
        group_size,
        has_one_scale(w),
        is_input_signed,
        has_one_scale(x),
    )
    image_count = x.shape[0] if x.ndim == w.ndim else 1
    height, width = _height_and_width(problem)
    fuses_epilogue = _fuses_epilogue(problem)
    writes_codes = fuses_epilogue and _writes_codes(problem)
    has_relu = fuses_epilogue and options.activation == "relu"
    # The kernel stores floats of `float_dtype`, unless it goes on to round them to int8 codes.
    float_dtype = output.dtype if fuses_epilogue else torch.float32
    written_dtype = torch.int8 if writes_codes else float_dtype
    # The spec is used only if the kernel writes codes, to wrap them as a QuantizedTensor.
    last_axis = len(output.shape) - 1
    codes_spec = QuantizedSpec(PRESETS["int8"], torch.Size(output.shape), last_axis, output.dtype)

    def run(operands: Operands, out: Tensor | None) -> list[Operand]:
        """Returns the output and any amax, in new memory. It does not write to `out`."""
        x, w, bias, out_scale = typing.cast(ConvOperands, operands)
        assert isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor)
        y = torch.empty(size=output.shape, dtype=written_dtype, device=_CPU)
        # The arguments go by position. _C.pyi names them.
        is_finite = multiplier.convolve(
            [leaf.contiguous() for leaf in leaves_of(x)],
            [leaf.contiguous() for leaf in leaves_of(w)],
            None if bias is None else bias.contiguous(),
            y,
            out_scale if writes_codes else None,
            (0 if bias is None else NUMBERS[bias.dtype], NUMBERS[float_dtype]),
            image_count,
            height,
            width,
            has_relu,
            torch.get_num_threads(),
            cpu.instruction_set,
        )
        if not is_finite:  # It may only have overflowed on the way.
            in_float32 = reference_arithmetic(torch.float32)
            return CONV.compute(options, (x, w, bias, out_scale), in_float32)
        if not fuses_epilogue:  # The kernel has added the bias, so None takes its place.
            return CONV.finish(options, y, (x, w, None, out_scale))
        y = in_format(y, output.memory_format)
        if out_scale is None:
            return [y]
        # `y` holds int8 codes, and the result gets its own copy of their scale.
        return [assembled(codes_spec, y, out_scale.reshape(()).clone())]

    return run


def candidates(problem: Problem) -> Iterator[Candidate]:
    """Yields the one candidate, if the kernel takes the convolution."""
    if _fits(problem):
        fusion = Fusion.WHOLE if _fuses_epilogue(problem) else Fusion.PRODUCTS
        reason = "The CPU multiplies integers, with exact sums."
        kernel = Kernel("usual", _prepare)
        yield Candidate(
            "integers", Upcast.NONE, fusion, reason, lambda: iter([kernel]), is_proven=True
        )
