"""cuDNN's candidates: each graph of the operator, run at a bucket's size or with overrides."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import MissingLibraryError
from dtype_bridge.graphs.gpus import Ability, Target
from dtype_bridge.graphs.ops import buckets
from dtype_bridge.graphs.ops.operands import Operand, Operands
from dtype_bridge.graphs.routes.cudnn import launch, library, lowering
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.routes.cudnn.known_faults import has_fp8_kernels_that_upcast
from dtype_bridge.graphs.routes.cudnn.plans import ExecutionPlan, PlanRequest, plans
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import Candidate, Kernel, Run, Upcast

NAME = "cudnn"
_FIRST_WITH_OVERRIDES = 92301  # 9.21 has them too, but FlashInfer does not trust them before this.
_POINTWISE = "mul", "add", "identity", "relu", "gelu", "gelu_approx_tanh", "swish", "reduction"
_FIXED_SHAPE_NODES = "reduction", "block_scale_quantize", "moe_grouped_matmul"
_WIDEST_TILE = 256
_CUBLAS_TYPES = "float32", "float64"  # No other engine multiplies these exactly.


def request_for(description: Description, target: Target, overrides: bool = False) -> PlanRequest:
    def build() -> Any:
        graph = library.to_pygraph(description, target, overrides)
        graph.build_operation_graph()
        return library.planned(graph)

    cublas = None
    if description.cublas_only:
        cublas = True
    elif overrides or "gelu" in description.operations:  # cuBLASLt would compute the tanh form.
        cublas = False
    is_fp8 = description.upcast == Upcast.NONE and description.multiplies.startswith("float8")
    products = [name for name in description.operations if name not in _POINTWISE]
    return PlanRequest(
        build=build,
        text=f"{description.key} with overrides" if overrides else description.key,
        family=repr((products, description.multiplies, description.ports[0].dtype)),
        product=description.product,
        cublas=cublas,
        own_architecture=overrides or (is_fp8 and has_fp8_kernels_that_upcast(target.nvidia_gpu)),
        full_float32=description.multiplies == "float32",
        features=description.features,
    )


def _bound_run(
    description: Description, plan: ExecutionPlan, overrides: Mapping[str, object]
) -> Run:
    """Returns a run for operands with exactly the specs that the description was made for."""
    fetches = [source.buffer for _, source in description.inputs]
    shared, final_steps = description.shared, description.final_steps
    first_output, *other_outputs = description.outputs
    takes_out = not final_steps and first_output.memory_format == torch.contiguous_format

    def run(operands: Operands, out: Tensor | None) -> list[Operand]:
        device = operands[0].device
        for source in shared:
            operands = (*operands, source.value(operands))
        buffers = [fetch(operands) for fetch in fetches]
        buffers.append(out if out is not None and takes_out else first_output.allocate(device))
        for output in other_outputs:
            buffers.append(output.allocate(device))
        by_uid = dict(enumerate(buffers, 1))
        launch.execute(plan, by_uid, launch.workspace_for(plan, device), overrides)
        results = buffers[len(fetches) :]
        for step in final_steps:
            results = step(results, operands)
        return results

    return run


def _resized(run: Run, problem: Problem, resize: Callable[[Operands], Operands]) -> Run:
    """Runs on the operands as `resize` gives them, and gives the problem's own results."""
    sized = problem.with_operands(resize(problem.samples))
    if sized == problem:
        return run
    trimmed, outputs = problem.operator.trimmed, problem.outputs
    same_size = math.prod(sized.outputs[0].shape) == math.prod(outputs[0].shape)

    def resized(operands: Operands, out: Tensor | None) -> list[Operand]:
        results = run(resize(operands), out if same_size else None)
        return [trimmed(result, output) for result, output in zip(results, outputs, strict=True)]

    return resized


def _prepare_padded(description: Description, plan: ExecutionPlan, problem: Problem) -> Run:
    pad = functools.partial(problem.operator.padded, problem.options)
    return _resized(_bound_run(description, plan, {}), problem, pad)


def _prepare_overridden(description: Description, plan: ExecutionPlan, problem: Problem) -> Run:
    rows = math.prod(problem.samples[0].shape[:-1])
    sized = description.with_rows(rows)
    overrides = {
        "override_uids": list(range(1, len(sized.ports) + 1)),
        "override_shapes": [list(port.shape) for port in sized.ports],
        "override_strides": [list(port.strides) for port in sized.ports],
    }
    as_matrices = functools.partial(buckets.all_with_rows, places=problem.row_operands, rows=rows)
    return _resized(_bound_run(sized, plan, overrides), problem, as_matrices)


def _overridden_kernels(
    problem: Problem, description: Description, target: Target
) -> Iterator[Kernel]:
    """Yields the kernels that take the number of rows at each call, and so need no padding."""
    gpu = target.nvidia_gpu
    if (
        not gpu.has(Ability.SHAPE_OVERRIDES)
        or library.frontend().backend_version() < _FIRST_WITH_OVERRIDES
        or not problem.row_operands
        or any(operation in _FIXED_SHAPE_NODES for operation in description.operations)
        or description.multiplies in _CUBLAS_TYPES
    ):
        return
    largest = problem.with_rows(buckets.override_size(problem.samples[0].shape[0]))
    by_name = {each.name: each for each in lowering.descriptions(largest, gpu)}
    if (built := by_name.get(description.name)) is None:
        return
    for plan in plans(request_for(built, target, overrides=True), target):
        prepare = functools.partial(_prepare_overridden, built, plan)
        yield Kernel(f"{plan.name}, any rows", prepare, plan.engine, plan.key)


def _padded_kernels(description: Description, target: Target) -> Iterator[Kernel]:
    for plan in plans(request_for(description, target), target):
        prepare = functools.partial(_prepare_padded, description, plan)
        yield Kernel(plan.name, prepare, plan.engine, plan.key)


def _leaves_gpu_idle(problem: Problem, target: Target) -> bool:
    """With few rows the time goes in reading the weight, and cuDNN's engines split no sum."""
    if not problem.products or problem.products[0].offsets is not None:
        return False
    x, w, *_ = problem.products[0]
    columns, depth = w.shape
    is_bound_by_memory = math.prod(x.shape[:-1]) <= 16 and columns * depth >= 2**22
    return is_bound_by_memory and columns / _WIDEST_TILE < target.nvidia_gpu.processors


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    if target.gpu is None or not problem.fits_32_bits:
        return
    try:
        library.require_compiler()
    except MissingLibraryError:
        return
    is_idle = _leaves_gpu_idle(problem, target)
    for description in lowering.descriptions(problem, target.gpu):
        rank = description.upcast, description.fusion, description.reason
        overridden = functools.partial(_overridden_kernels, problem, description, target)
        yield Candidate(f"{description.name}, any rows", *rank, overridden, leaves_gpu_idle=is_idle)
        padded = functools.partial(_padded_kernels, description, target)
        needs_cublas = description.cublas_only or description.multiplies in _CUBLAS_TYPES
        yield Candidate(
            description.name, *rank, padded, needs_real_gpu=needs_cublas, leaves_gpu_idle=is_idle
        )
