"""The CPU's kernel for a norm, which quantizes a few rows at a time while they are in the cache."""

import math
from collections.abc import Iterator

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


def _quantizes(problem: Problem) -> bool:
    """Returns whether the kernel quantizes the result itself."""
    scheme = problem.outputs[0].scheme
    has_out_scale = problem.sample_named("out_scale") is not None
    return scheme is not None and is_quantized_by_rows(scheme, has_out_scale)


def _type_of(x: Tensor | None) -> int:
    """Returns the extension's number for a tensor's dtype, and 0 for no tensor."""
    return 0 if x is None else NUMBERS[x.dtype]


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
    # A job has the formats, the block size and the rule that finds the scales. It is None if the
    # kernel writes plain values, and then the next three are unused.
    job = quantizer_of(problem).job if _quantizes(problem) else None
    block_size = 0 if job is None else job.block_columns
    scale_rule = "none" if job is None else job.rule
    swizzled = job is not None and job.swizzled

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
        if job is None:
            out_types = NUMBERS[out.dtype], 0, 0
        else:
            out_types = 0, NUMBERS[job.element], NUMBERS[job.scale]
        # If the kernel finds block `scales`, a given scale is the global scale, as in NVFP4.
        # Otherwise a given scale is the tensor's only scale.
        scale = own_scale if scales is None else scales
        global_scale = None if scales is None else own_scale
        # A hot path, so the arguments go by position. _C.pyi names them.
        extension.normalize(
            *(x, residual, weight, bias, total, out, scale, global_scale),
            (NUMBERS[x.dtype], _type_of(weight), _type_of(bias)),
            *(out_types, rows, columns, block_size, scale_rule, swizzled, centers, eps),
            torch.get_num_threads(),
            cpu.instruction_set,
        )

    return norm_run(problem, quantizes=job is not None, launch=launch)


def candidates(problem: Problem) -> Iterator[Candidate]:
    """Yields the one candidate, which takes every norm."""
    is_whole = problem.outputs[0].scheme is None or _quantizes(problem)
    yield Candidate(
        "norm",
        Upcast.NONE,
        Fusion.WHOLE if is_whole else Fusion.PRODUCTS,
        "One kernel normalizes, in float32.",
        lambda: iter([Kernel("by rows", _prepare)]),
        is_proven=True,
    )
