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
from dtype_bridge.graphs.ops.operands import Operand, Operands, element_of, in_format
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


class _KernelEpilogue(NamedTuple):
    """What the kernel does to its sums, after it has scaled them and added the bias."""

    is_whole: bool  # Or else torch finishes the result.
    has_relu: bool
    float_dtype: torch.dtype  # The floats that it stores, unless it `writes_codes`.
    writes_codes: bool  # Whether it goes on to round them to int8 under `out_scale`.


# The height of a convolution in one dimension.
_ONE_LINE = _Axis(size=1, kernel=1, stride=1, padding=0, dilation=1, out_size=1)


def _is_int8_by_first_axis(q: QuantizedTensor) -> bool:
    """Returns whether it is int8 with a scale for each index of its first axis.

    That is one for each output channel of a weight, or one for each image of a batch.
    """
    # `axis` names the axes that one scale covers, so it has to be all but the first.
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


def _takes_weight(w: QuantizedTensor) -> bool:
    """Returns whether the weight is int8, with one scale or one for each output channel."""
    is_symmetric_with_one_scale = has_one_scale(w) and not w.scheme.zero_point
    return _is_int8_by_first_axis(w) or is_symmetric_with_one_scale


def _takes_input(x: QuantizedTensor, is_batch: bool) -> bool:
    """Returns whether the input is int8 or uint8 with one scale, or int8 with one for each image.

    It may not stand for float64 values.
    """
    has_scale_per_image = is_batch and _is_int8_by_first_axis(x)
    return (has_one_scale(x) or has_scale_per_image) and x.dtype != torch.float64


def _kernel_takes(problem: Problem) -> bool:
    """Returns whether the kernel takes these schemes and sizes, in 1-D or 2-D with no groups."""
    x, w = problem.factors
    if not (isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor)):
        return False
    is_batch = x.ndim == w.ndim  # A single image has one axis less than the weight.
    if not _takes_weight(w) or not _takes_input(x, is_batch):
        return False
    is_1d_or_2d = w.ndim <= 4
    if not is_1d_or_2d or problem.options.groups != 1:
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


def _kernel_epilogue(problem: Problem) -> _KernelEpilogue:
    """Returns how much of the epilogue the kernel applies: all of it, or only the bias."""
    if not _fuses_epilogue(problem):
        return _KernelEpilogue(
            is_whole=False, has_relu=False, float_dtype=torch.float32, writes_codes=False
        )
    return _KernelEpilogue(
        is_whole=True,
        has_relu=problem.options.activation == "relu",
        float_dtype=problem.outputs[0].dtype,
        writes_codes=_writes_codes(problem),
    )


def _multiplier_for(x: QuantizedTensor, w: QuantizedTensor) -> "extension.IntegerMultiplier":
    """Returns the native kernel, which sees the weight as a matrix [out channels, depth]."""
    depth = math.prod(w.shape[1:])
    return extension.IntegerMultiplier(
        rows=w.shape[0],
        depth=depth,
        bits=8,
        group_depth=depth,  # One scale covers all the weights of a channel.
        one_scale=has_one_scale(w),
        x_is_signed=element_of(x).is_signed,
        x_has_one_scale=has_one_scale(x),
    )


def _prepare(problem: Problem) -> Run:
    """Returns a run that calls the native kernel.

    If the kernel cannot apply the whole epilogue, it writes float32 and torch finishes that. If its
    result is not finite, the run computes the convolution again with the float32 reference.
    """
    x, w = problem.factors
    assert isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor)
    options: ConvOptions = problem.options
    output = problem.outputs[0]
    multiplier = _multiplier_for(x, w)
    is_batch = x.ndim == w.ndim
    image_count = x.shape[0] if is_batch else 1
    height, width = _height_and_width(problem)
    epilogue = _kernel_epilogue(problem)
    written_dtype = torch.int8 if epilogue.writes_codes else epilogue.float_dtype
    # The spec is used only if the kernel writes codes, to wrap them as a QuantizedTensor.
    last_axis = len(output.shape) - 1
    codes_spec = QuantizedSpec(PRESETS["int8"], torch.Size(output.shape), last_axis, output.dtype)

    def run(operands: Operands, out: Tensor | None) -> list[Operand]:
        """Returns the output and any amax, in new memory. It does not write to `out`."""
        x, w, bias, out_scale = typing.cast(ConvOperands, operands)
        assert isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor)
        y = torch.empty(size=output.shape, dtype=written_dtype, device=_CPU)
        bias_type = 0 if bias is None else NUMBERS[bias.dtype]
        # A hot path, so the arguments go by position. _C.pyi names them.
        is_finite = multiplier.convolve(
            [leaf.contiguous() for leaf in leaves_of(x)],
            [leaf.contiguous() for leaf in leaves_of(w)],
            None if bias is None else bias.contiguous(),
            y,
            out_scale if epilogue.writes_codes else None,
            (bias_type, NUMBERS[epilogue.float_dtype]),
            image_count,
            height,
            width,
            epilogue.has_relu,
            torch.get_num_threads(),
            cpu.instruction_set,
        )
        if not is_finite:  # It may only have overflowed on the way.
            in_float32 = reference_arithmetic(torch.float32)
            return CONV.compute(options, (x, w, bias, out_scale), in_float32)
        if not epilogue.is_whole:  # The kernel has added the bias, so None takes its place.
            return CONV.finish(options, y, (x, w, None, out_scale))
        y = in_format(y, output.memory_format)
        if out_scale is None:
            return [y]
        # `y` holds int8 codes, and the result gets its own copy of their scale.
        return [assembled(codes_spec, y, out_scale.reshape(()).clone())]

    return run


def candidates(problem: Problem) -> Iterator[Candidate]:
    """Yields the one candidate, if the kernel takes the convolution."""
    if _kernel_takes(problem):
        fusion = Fusion.WHOLE if _fuses_epilogue(problem) else Fusion.PRODUCTS
        reason = "The CPU multiplies integers, with exact sums."
        kernel = Kernel("usual", _prepare)
        yield Candidate(
            "integers", Upcast.NONE, fusion, reason, lambda: iter([kernel]), is_proven=True
        )
