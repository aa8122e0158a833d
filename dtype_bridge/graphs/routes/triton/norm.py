"""Triton's candidate for a norm."""

import functools
import math
from collections.abc import Iterator

import torch

from dtype_bridge.graphs.gpus import Gpu, Target
from dtype_bridge.graphs.ops.norm import RmsNorm, is_quantized_by_rows
from dtype_bridge.graphs.routes.norms import norm_run
from dtype_bridge.graphs.routes.triton.launcher import Launcher
from dtype_bridge.graphs.routes.triton.norm_kernel import NormConfig, normalize
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import Candidate, Fusion, Kernel, Run, Upcast
from dtype_bridge.tensors.kernels.gpu import OPTIONS
from dtype_bridge.tensors.kernels.triton_kernels import QuantizeConfig
from dtype_bridge.tensors.kernels.triton_rows import row_config
from dtype_bridge.tensors.layout import can_swizzle
from dtype_bridge.tensors.storage import next_power_of_two

_LONGEST_ROW = 2**15  # That a program holds in registers.
_VALUES_PER_WARP = 1024
_FEWEST_WARPS = 4
_MOST_WARPS = 16
_SHORTEST_SPAN = 32


def _quantize_config(problem: Problem, span: int, target: Target) -> QuantizeConfig | None:
    """Returns how the kernel quantizes its row, or None if it writes plain values.

    It writes those if the output has no scheme, or one that it cannot apply to a row alone, as when
    a scale depends on all rows. `span` is the length of a row, rounded up to a power of two.
    """
    scheme = problem.outputs[0].scheme
    has_out_scale = problem.sample_named("out_scale") is not None
    if scheme is None or not is_quantized_by_rows(scheme, has_out_scale):
        return None
    # With no GPU, Triton's interpreter runs the kernel, and the capability is not read.
    capability = 0 if target.gpu is None else target.gpu.capability
    config = row_config(scheme, span, capability, target.device)
    if config is None:  # The scheme's block is not a power of two.
        return None
    # 8-bit block scales are written swizzled, in tiles whose unused part the kernel zeroes.
    return config._replace(swizzled=can_swizzle(scheme), pads_scales=can_swizzle(scheme))


def _prepare(config: NormConfig, compile_for: Gpu | None, problem: Problem) -> Run:
    """Returns the function that launches one program for each row.

    With `compile_for`, a run on meta tensors compiles the kernel for that GPU.
    """
    rows = math.prod(problem.outputs[0].shape[:-1])
    eps = problem.options.eps
    warps = min(max(config.span // _VALUES_PER_WARP, _FEWEST_WARPS), _MOST_WARPS)
    # `OPTIONS` are the compiler options of the quantize kernels, so that both round alike.
    launch = Launcher(normalize, (rows, 1, 1), warps, stages=1, compile_for=compile_for, **OPTIONS)
    quantizes = config.quantizing is not None
    return norm_run(problem, quantizes, lambda buffers: launch((*buffers, eps, config)))


def _kernels(config: NormConfig, problem: Problem, target: Target) -> Iterator[Kernel]:
    """Yields the one kernel. For a GPU that is only described, it is compiled first."""
    if target.device is None:  # A run on the meta samples compiles it, or raises.
        compiling_run = _prepare(config, target.gpu, problem)
        compiling_run(problem.samples, None)
    dtypes = [None if x is None else x.dtype for x in problem.samples]
    prepare = functools.partial(_prepare, config, None)
    yield Kernel("a row each", prepare, key=repr((config, dtypes)))


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    """Yields the candidate, unless a row or another axis is too long, or the result is float64."""
    assert isinstance(problem.operator, RmsNorm)
    output = problem.outputs[0]
    columns = output.shape[-1]
    if columns > _LONGEST_ROW or output.dtype == torch.float64 or not problem.fits_32_bits:
        return
    span = max(next_power_of_two(columns), _SHORTEST_SPAN)  # A row, as padded in the kernel.
    quantizing = _quantize_config(problem, span, target)
    config = NormConfig(columns, span, problem.operator.centers, quantizing)
    if output.scheme is not None and quantizing is None:
        fusion = Fusion.PRODUCTS
        reason = "One kernel normalizes, and the result is quantized afterwards."
    else:
        fusion = Fusion.WHOLE
        reason = "One kernel does it all, in float32."
    kernels = functools.partial(_kernels, config, problem, target)
    yield Candidate("norm", Upcast.NONE, fusion, reason, kernels)
