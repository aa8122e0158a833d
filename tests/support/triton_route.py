"""Launches the Triton route's kernels with constants that a test chooses, and records launches."""

import contextlib
from typing import NamedTuple
from unittest import mock

import dry_run
import torch
import triton_interpreter

import dtype_bridge as db
from dtype_bridge.graphs import functional, gpus
from dtype_bridge.graphs.routes.stored_matrix import stored_matrix
from dtype_bridge.graphs.routes.triton import kernel
from dtype_bridge.graphs.routes.triton.config import Tile, product_config
from dtype_bridge.graphs.runtime import selection
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.tensors.kernels.triton_launch import Launch
from dtype_bridge.tensors.storage import as_bytes

CPU = torch.device("cpu")


def uneven(*shape):
    """Random values, whose rows and runs of 16 differ in size, so that a wrong scale shows."""
    gains = 2.0 ** torch.randint(-3, 2, (*shape[:-1], shape[-1] // 16 + 1))
    return torch.randn(shape) * gains.repeat_interleave(16, -1)[..., : shape[-1]]


def on_device(device, gpu="a100"):
    return dry_run.on(gpu, compiles=False) if device == "cpu" else contextlib.nullcontext()


def target(gpu, device=CPU):
    """Takes a GPU's name, a Gpu, or None. With a device, nothing is compiled ahead of a launch."""
    gpu = gpus.find_gpu(gpu) if isinstance(gpu, str) else gpu
    return gpus.Target(gpu, device, gpus.Settings(tf32=False, deterministic=False))


class Call(NamedTuple):
    problem: Problem
    operands: tuple


def call_of(operator, *arguments, **options):
    call = functional.call_of(operator, *arguments, **options)
    return Call(Problem.of(call.operator, call.options, call.operands), call.operands)


def run_first_kernel(candidate, call, out=None):
    return next(candidate.kernels()).prepare(call.problem)(call.operands, out)


def recorded(candidate, call, out=None):
    """Returns the one launch of a call, its arguments by name, and its results. Nothing runs."""
    launches = []
    with mock.patch.object(Launch, "run", lambda launch: launches.append(launch)):
        results = run_first_kernel(candidate, call, out)
    (launch,) = launches
    return launch, dict(zip(launch.kernel.arg_names, launch.arguments, strict=True)), results


def interpreted(candidate, call):
    with mock.patch.object(Launch, "run", triton_interpreter.interpret):
        return run_first_kernel(candidate, call)


def compiled_ahead(candidate):
    """Returns each capability that is compiled for on the way to the first kernel."""
    with mock.patch.object(Launch, "compile_for") as compile_for:
        next(candidate.kernels())
    return [capability for (capability,), _ in compile_for.call_args_list]


def launch_of(function, grid, *arguments):
    typed = [as_bytes(x) if isinstance(x, torch.Tensor) else x for x in arguments]
    return Launch(function, grid, typed, {})


def interpret(function, grid, *arguments):
    triton_interpreter.interpret(launch_of(function, grid, *arguments))


def compiled_for(gpu, graph):
    """Returns the kernel that the Triton route compiles for a graph."""
    compiled, compile_for = [], Launch.compile_for
    described = gpus.target_for(gpu, graph._problem.operator.tf32_switch)
    with mock.patch.object(Launch, "compile_for", lambda *a: compiled.append(compile_for(*a))):
        assert selection.forecast(graph._problem, described, "triton")[0].route == "triton"
    (only,) = compiled
    assert only.metadata.shared <= described.gpu.shared_memory
    return only


def product(
    method, x, w, tile, *, up=None, offsets=None, bias=None, residual=None, activation=None,
    steps_per_split=None, gpu=None, out_dtype=torch.float32, **constants,
):  # fmt: skip
    """Interprets the product's kernel with a tile of (rows, columns, depth), in float64.

    `constants` replace those of its config. What the kernel does not write stays NaN.
    """
    is_quantized = isinstance(x, db.QuantizedTensor)
    rows, columns, depth = x.shape[0], *w.shape[-2:]
    config = product_config(
        method,
        stored_matrix(w),
        stored_matrix(x) if is_quantized else None,
        rows,
        torch.bfloat16 if is_quantized else x.dtype,
        activation,
        Tile(*tile, warps=4, stages=2),
        gpu and gpus.find_gpu(gpu),
    )
    steps = -(-depth // config.tile_depth)
    steps_per_split = steps_per_split or steps
    splits = -(-steps // steps_per_split)
    config = config._replace(steps_per_split=steps_per_split, splits=splits, **constants)
    row_tiles = -(-rows // tile[0]) + (0 if offsets is None else len(offsets))
    column_tiles = -(-columns // tile[1])

    out = torch.full((rows, columns), torch.nan, dtype=out_dtype)
    partial_sums = (1 if up is None else 2) * splits * rows * columns
    workspace = torch.full((2 * row_tiles * column_tiles + partial_sums,), torch.nan)
    operands = [x.data, x.scale, x.global_scale] if is_quantized else [x, None, None]
    for q in w, up:
        operands += [None] * 4 if q is None else [q.data, q.scale, q.global_scale, q.zero_point]
    operands += [offsets, bias, residual, out, workspace if splits > 1 else None]
    interpret(kernel.multiply, (row_tiles, column_tiles, splits), *operands, rows, config)
    return out.double()


def assert_close(actual, expected, error=1e-5):
    """Allows each value this share of the largest."""
    atol = error * float(expected.abs().max())
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=atol)
