"""The CPU's convolution of 8-bit integers by int8 weights as they are stored, with exact sums."""

import math
import typing
from collections.abc import Iterator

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
_ONE_LINE = 1, 1, 1, 0, 1, 1  # The height of a convolution in one dimension.


def _has_a_scale_for_each(q: QuantizedTensor) -> bool:
    """Whether it is int8 with a scale for each index of its first axis."""
    return q.scheme == PRESETS["int8_row"] and q.axis == tuple(range(1, q.ndim))


def _axes(problem: Problem) -> list[tuple[int, ...]]:
    """Returns the height and the width as the kernel takes them."""
    (x, w), options = problem.factors, problem.options
    rank = len(options.stride)
    sizes, out_sizes = x.shape[-rank:], problem.outputs[0].shape[-rank:]
    geometry = options.stride, options.padding, options.dilation
    return [_ONE_LINE, *zip(sizes, w.shape[2:], *geometry, out_sizes, strict=True)][-2:]


def _fits(problem: Problem) -> bool:
    x, w = problem.factors
    if not (isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor)):
        return False
    weight_fits = _has_a_scale_for_each(w) or (has_one_scale(w) and not w.scheme.zero_point)
    input_fits = has_one_scale(x) or (_has_a_scale_for_each(x) and x.ndim == w.ndim)
    is_usual = w.ndim <= 4 and problem.options.groups == 1 and x.dtype != torch.float64
    if not (weight_fits and input_fits and is_usual):
        return False
    sizes_fit = all(size < _LARGEST_SIZE for axis in _axes(problem) for size in axis)
    return sizes_fit and math.prod(w.shape[1:]) <= extension.DEEPEST_SUM


def _writes_codes(problem: Problem) -> bool:
    has_out_scale = problem.sample_named("out_scale") is not None
    return problem.outputs[0].scheme == PRESETS["int8"] and has_out_scale


def _is_whole(problem: Problem) -> bool:
    """Whether the kernel applies all of the epilogue itself."""
    options, output = problem.options, problem.outputs[0]
    is_plain = output.scheme is None and output.dtype in WIDE_FLOATS
    has_simple_output = (is_plain or _writes_codes(problem)) and not options.amax
    return has_simple_output and options.activation in (None, "relu")


def _prepare(problem: Problem) -> Run:
    x, w = problem.factors
    assert isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor)
    options: ConvOptions = problem.options
    output, depth = problem.outputs[0], math.prod(w.shape[1:])
    multiplier = extension.IntegerMultiplier(
        w.shape[0], depth, 8, depth, has_one_scale(w), not x.scheme.zero_point, has_one_scale(x)
    )
    images = x.shape[0] if x.ndim == w.ndim else 1
    height, width = _axes(problem)
    is_whole = _is_whole(problem)
    writes_codes = is_whole and _writes_codes(problem)
    has_relu = is_whole and options.activation == "relu"
    dtype = output.dtype if is_whole else torch.float32
    spec = QuantizedSpec(
        PRESETS["int8"], torch.Size(output.shape), len(output.shape) - 1, output.dtype
    )

    def run(operands: Operands, out: Tensor | None) -> list[Operand]:
        x, w, bias, out_scale = typing.cast(ConvOperands, operands)
        assert isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor)
        y = torch.empty(size=output.shape, dtype=torch.int8 if writes_codes else dtype, device=_CPU)
        is_finite = multiplier.convolve(
            [leaf.contiguous() for leaf in leaves_of(x)],
            [leaf.contiguous() for leaf in leaves_of(w)],
            None if bias is None else bias.contiguous(),
            y,
            out_scale if writes_codes else None,
            (0 if bias is None else NUMBERS[bias.dtype], NUMBERS[dtype]),
            images,
            height,
            width,
            has_relu,
            torch.get_num_threads(),
            cpu.instruction_set,
        )
        if not is_finite:  # It may only have overflowed on the way.
            return CONV.compute(
                options, (x, w, bias, out_scale), reference_arithmetic(torch.float32)
            )
        if not is_whole:
            return CONV.finish(options, y, (x, w, None, out_scale))
        y = in_format(y, output.memory_format)
        return [y if out_scale is None else assembled(spec, y, out_scale.reshape(()).clone())]

    return run


def candidates(problem: Problem) -> Iterator[Candidate]:
    if _fits(problem):
        fusion = Fusion.WHOLE if _is_whole(problem) else Fusion.PRODUCTS
        reason = "The CPU multiplies integers, with exact sums."
        kernel = Kernel("usual", _prepare)
        yield Candidate(
            "integers", Upcast.NONE, fusion, reason, lambda: iter([kernel]), is_proven=True
        )
