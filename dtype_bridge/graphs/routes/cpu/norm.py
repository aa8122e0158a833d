"""The CPU's kernel for a norm, which quantizes a few rows at a time while they are in the cache."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.native import extension
from dtype_bridge.graphs.ops.norm import RmsNorm, is_quantized_by_rows
from dtype_bridge.graphs.routes.norms import NormBuffers, norm_run
from dtype_bridge.graphs.routes.quantized_results import quantizer_of
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import Candidate, Fusion, Kernel, Run, Upcast
from dtype_bridge.tensors.kernels import cpu
from dtype_bridge.tensors.kernels.cpu import NUMBERS


class _OutputFormat(NamedTuple):
    """What the kernel writes: plain values, or codes and their scales."""

    # The extension's numbers for the codes' and the scales' formats. None for plain values.
    code_and_scale_types: tuple[int, int] | None = None
    block_size: int = 0
    scale_rule: str = "none"  # How the scales are found.
    swizzled: bool = False


def _kernel_quantizes(problem: Problem) -> bool:
    """Returns whether the kernel quantizes the result itself."""
    scheme = problem.outputs[0].scheme
    has_out_scale = problem.sample_named("out_scale") is not None
    return scheme is not None and is_quantized_by_rows(scheme, has_out_scale)


def _type_of(x: Tensor | None) -> int:
    """Returns the extension's number for a tensor's dtype, and 0 for no tensor."""
    return 0 if x is None else NUMBERS[x.dtype]


def _output_format(problem: Problem) -> _OutputFormat:
    """Returns the result's format if the kernel quantizes it, and else that of plain values."""
    if not _kernel_quantizes(problem):
        return _OutputFormat()
    job = quantizer_of(problem).job
    return _OutputFormat(
        code_and_scale_types=(NUMBERS[job.element], NUMBERS[job.scale]),
        block_size=job.block_columns,
        scale_rule=job.rule,
        swizzled=job.swizzled,
    )


def _prepare(problem: Problem) -> Run:
    """Returns the run of the native kernel.

    A run is a function from a call's operands to its results. `norm_run` allocates the results, and
    `launch` fills them. The kernel quantizes too if it can do so row by row.
    """
    assert isinstance(problem.operator, RmsNorm)
    *leading, columns = problem.outputs[0].shape
    rows = math.prod(leading)
    centers = problem.operator.centers  # Whether the mean is subtracted first, as in layer_norm.
    eps = problem.options.eps
    code_and_scale_types, block_size, scale_rule, swizzled = _output_format(problem)

    def launch(buffers: NormBuffers) -> None:
        """Calls the kernel on one call's buffers, of which those that are not needed are None.

        It writes values or codes to `out`, any block scales to `scales`, and x + residual to
        `total`.
        """
        x, residual, weight, bias, given_scale, total, out, scales, own_scale = buffers
        # `given_scale` is the caller's `out_scale`, and `own_scale` is the result's copy of it.
        if own_scale is not None and given_scale is not None:
            own_scale.fill_(given_scale.item())
        # The extension's numbers for the output's (floats, codes, scales). 0 means unused.
        if code_and_scale_types is None:
            out_types = NUMBERS[out.dtype], 0, 0
        else:
            code_type, scale_type = code_and_scale_types
            out_types = 0, code_type, scale_type
        if scales is None:  # Any given scale is the tensor's only one.
            scale = own_scale
            global_scale = None
        else:  # The kernel finds block scales. Any given scale is the global one, as in NVFP4.
            scale = scales
            global_scale = own_scale
        input_types = NUMBERS[x.dtype], _type_of(weight), _type_of(bias)
        # A hot path, so the arguments go by position. _C.pyi names them.
        extension.normalize(
            x,
            residual,
            weight,
            bias,
            total,
            out,
            scale,
            global_scale,
            input_types,
            out_types,
            rows,
            columns,
            block_size,
            scale_rule,
            swizzled,
            centers,
            eps,
            torch.get_num_threads(),
            cpu.instruction_set,
        )

    return norm_run(problem, quantizes=_kernel_quantizes(problem), launch=launch)


def candidates(problem: Problem) -> Iterator[Candidate]:
    """Yields the one candidate, which takes every norm."""
    is_whole = problem.outputs[0].scheme is None or _kernel_quantizes(problem)
    yield Candidate(
        "norm",
        Upcast.NONE,
        Fusion.WHOLE if is_whole else Fusion.PRODUCTS,
        "One kernel normalizes, in float32.",
        lambda: iter([Kernel("by rows", _prepare)]),
        is_proven=True,
    )
