"""cuDNN's candidates: each graph of the operator, run at a bucket's size or with overrides.

A description is our record of one graph, and its ports are the tensors that cuDNN reads and
writes. A bucket is a rounded-up number of rows, to which a call is padded so that few kernels
serve all sizes. Shape overrides instead tell one kernel the true shapes at each call. A run is a
function from (operands, out) to the results. `problem.samples` are the operands as meta tensors.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import MissingLibraryError
from dtype_bridge.graphs.gpus import Ability, Gpu, Target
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
# With so few rows and so large a weight, the time goes in reading the weight.
_FEW_ROWS = 16
_LARGE_WEIGHT = 2**22
_CUBLAS_TYPES = "float32", "float64"  # No other engine multiplies these exactly.


def _cublas_rule(description: Description, overrides: bool) -> bool | None:
    """Returns True if cuBLASLt's engine is required, False if it is barred, and None if allowed."""
    if description.cublas_only:
        return True
    # Shape overrides are for cuDNN's own engines, and cuBLASLt would approximate gelu by tanh.
    if overrides or "gelu" in description.operations:
        return False
    return None


def _may_get_float16_kernel(description: Description, gpu: Gpu) -> bool:
    """Returns whether an older GPU's kernel could take this FP8 graph, and multiply in float16."""
    # `multiplies` names the type that goes into the tensor cores.
    is_fp8 = description.upcast == Upcast.NONE and description.multiplies.startswith("float8")
    return is_fp8 and has_fp8_kernels_that_upcast(gpu)


def _family(description: Description) -> str:
    """Returns a key that is equal for graphs that differ only in their sizes and epilogues.

    Plans of one name have the same tile in all such graphs, so one compile tells it for them all.
    """
    product_operations = [name for name in description.operations if name not in _POINTWISE]
    first_input_dtype = description.ports[0].dtype
    return repr((product_operations, description.multiplies, first_input_dtype))


def request_for(description: Description, target: Target, overrides: bool = False) -> PlanRequest:
    """Returns how to build a description's graph, and the rules that its plans have to meet.

    With `overrides`, the graph takes its shapes at each call.
    """

    def build() -> Any:
        graph = library.to_pygraph(description, target, overrides)
        graph.build_operation_graph()
        return library.planned(graph)

    return PlanRequest(
        build=build,
        # `text` identifies the graph, and `product` is its (batch, M, N) if it is a matmul.
        text=f"{description.key} with overrides" if overrides else description.key,
        family=_family(description),
        product=description.product,
        cublas=_cublas_rule(description, overrides),
        own_architecture=overrides or _may_get_float16_kernel(description, target.nvidia_gpu),
        full_float32=description.multiplies == "float32",
        features=description.features,
    )


def _bound_run(
    description: Description, plan: ExecutionPlan, overrides: Mapping[str, object]
) -> Run:
    """Returns a run for operands with exactly the specs that the description was made for.

    The run binds the buffers, launches the plan, and applies the description's final steps.

    `overrides` has the keywords that tell the plan its true shapes, and is empty for a fixed size.
    The final steps are torch operations on what cuDNN has written.
    """
    # Each is a function that gets one input's buffer from a call's operands.
    input_fetches = [source.buffer for _, source in description.inputs]
    shared = description.shared
    final_steps = description.final_steps
    first_output, *other_outputs = description.outputs
    # The caller's `out` is used only if cuDNN writes the finished, contiguous result.
    takes_out = not final_steps and first_output.memory_format == torch.contiguous_format

    def run(operands: Operands, out: Tensor | None) -> list[Operand]:
        device = operands[0].device
        # A value that several inputs need is computed once, and appended to the operands.
        for source in shared:
            operands = (*operands, source.value(operands))
        buffers = [fetch(operands) for fetch in input_fetches]
        if out is not None and takes_out:
            buffers.append(out)
        else:
            buffers.append(first_output.allocate(device))
        for output in other_outputs:
            buffers.append(output.allocate(device))
        # cuDNN knows the inputs and then the outputs by the uids 1, 2 and so on.
        by_uid = dict(enumerate(buffers, start=1))
        launch.execute(plan, by_uid, launch.workspace_for(plan, device), overrides)
        results = buffers[len(input_fetches) :]
        for step in final_steps:
            results = step(results, operands)
        return results

    return run


def _with_resize_and_trim(
    run: Run, problem: Problem, resize: Callable[[Operands], Operands]
) -> Run:
    """Wraps `run`, which takes operands of the graph's shapes, so that it takes the problem's.

    Each call pads or flattens its operands with `resize`, calls `run`, and trims the results to the
    problem's output shapes. If `resize` changes nothing for this problem, `run` is returned as is.
    """
    resized_problem = problem.with_operands(resize(problem.samples))
    if resized_problem == problem:
        return run
    trimmed = problem.operator.trimmed  # It cuts the padding off one result.
    outputs = problem.outputs
    # A padded result would not fit in the caller's `out`, so `run` then allocates its own.
    keeps_output_size = math.prod(resized_problem.outputs[0].shape) == math.prod(outputs[0].shape)

    def resizing_run(operands: Operands, out: Tensor | None) -> list[Operand]:
        results = run(resize(operands), out if keeps_output_size else None)
        return [trimmed(result, output) for result, output in zip(results, outputs, strict=True)]

    return resizing_run


def _prepare_padded(description: Description, plan: ExecutionPlan, problem: Problem) -> Run:
    """Returns a run that pads the operands to the sizes that the plan was built for."""
    pad = functools.partial(problem.operator.padded, problem.options)
    run_on_padded = _bound_run(description, plan, overrides={})
    return _with_resize_and_trim(run_on_padded, problem, resize=pad)


def _prepare_overridden(description: Description, plan: ExecutionPlan, problem: Problem) -> Run:
    """Returns a run that launches the plan on this problem's number of rows, with no padding.

    `description` and `plan` were made for a fixed number of rows, which many problems share. Each
    launch passes cuDNN the true shape and strides of every port, to override those.
    """
    rows = math.prod(problem.samples[0].shape[:-1])
    sized_description = description.resized_to_rows(rows)
    ports = sized_description.ports  # The inputs, and then the outputs.
    # cuDNN knows a tensor by its uid, which is its position in `ports`, counted from 1.
    uids = list(range(1, len(ports) + 1))
    overrides = {
        "override_uids": uids,
        "override_shapes": [list(port.shape) for port in ports],
        "override_strides": [list(port.strides) for port in ports],
    }
    run_on_matrices = _bound_run(sized_description, plan, overrides)
    # That run takes the input and any residual as dense [rows, width]. So each call flattens their
    # leading axes first, and gives those axes back to the result.
    flatten = functools.partial(buckets.all_with_rows, places=problem.row_operands, rows=rows)
    return _with_resize_and_trim(run_on_matrices, problem, resize=flatten)


def _takes_overrides(problem: Problem, description: Description, gpu: Gpu) -> bool:
    """Returns whether this cuDNN and GPU can run the graph on any number of rows."""
    if not gpu.has(Ability.SHAPE_OVERRIDES):
        return False
    if library.frontend().backend_version() < _FIRST_WITH_OVERRIDES:
        return False
    # `row_operands` is empty unless each output row depends on one input row alone.
    computes_rows_apart = bool(problem.row_operands)
    if not computes_rows_apart:
        return False
    # Only cuBLASLt multiplies float32 and float64 exactly, and it takes no overrides.
    if description.multiplies in _CUBLAS_TYPES:
        return False
    return not any(operation in _FIXED_SHAPE_NODES for operation in description.operations)


def _overridden_kernels(
    problem: Problem, description: Description, target: Target
) -> Iterator[Kernel]:
    """Yields the kernels that take the number of rows at each call, and so need no padding.

    It yields none if the graph takes no overrides, or if it does not exist at the larger size.
    """
    gpu = target.nvidia_gpu
    if not _takes_overrides(problem, description, gpu):
        return
    # Plans are built for the same graph at a larger size, which many numbers of rows share.
    rows = problem.samples[0].shape[0]
    large_problem = problem.resized_to_rows(buckets.override_size(rows))
    by_name = {each.name: each for each in lowering.descriptions(large_problem, gpu)}
    large_description = by_name.get(description.name)
    if large_description is None:
        return
    for plan in plans(request_for(large_description, target, overrides=True), target):
        prepare = functools.partial(_prepare_overridden, large_description, plan)
        yield Kernel(f"{plan.name}, any rows", prepare, plan.engine, plan.key)


def _padded_kernels(description: Description, target: Target) -> Iterator[Kernel]:
    """Yields the kernels that are built for the sizes of one bucket."""
    for plan in plans(request_for(description, target), target):
        prepare = functools.partial(_prepare_padded, description, plan)
        yield Kernel(plan.name, prepare, plan.engine, plan.key)


def _leaves_gpu_idle(problem: Problem, target: Target) -> bool:
    """Returns whether cuDNN would leave multiprocessors idle, on few rows by a large weight.

    Its engines do not split a sum along K, so each tile of output columns occupies only one.
    """
    # Only a product with a single weight matrix is judged: not attention, and not experts.
    if not problem.products:
        return False
    x, w, expert_offsets, _bias = problem.products[0]
    if expert_offsets is not None:
        return False
    columns, depth = w.shape
    is_bound_by_memory = math.prod(x.shape[:-1]) <= _FEW_ROWS and columns * depth >= _LARGE_WEIGHT
    fewest_tiles = columns / _WIDEST_TILE
    has_idle_processors = fewest_tiles < target.nvidia_gpu.processors
    return is_bound_by_memory and has_idle_processors


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    """Yields two candidates for each graph: one for any number of rows, and one that pads them.

    It yields none off the GPU, if cuDNN or the driver is missing, or if an axis exceeds 32 bits.
    """
    if target.gpu is None or not problem.fits_32_bits:
        return
    try:
        library.require_compiler()
    except MissingLibraryError:
        return
    is_idle = _leaves_gpu_idle(problem, target)
    for description in lowering.descriptions(problem, target.gpu):
        needs_cublas = description.cublas_only or description.multiplies in _CUBLAS_TYPES
        padded = Candidate(
            description.name,
            description.upcast,
            description.fusion,
            description.reason,
            kernels=functools.partial(_padded_kernels, description, target),
            needs_real_gpu=needs_cublas,
            leaves_gpu_idle=is_idle,
        )
        # The one for any number of rows comes first. It has no kernels if the graph takes no
        # overrides.
        yield padded._replace(
            name=f"{description.name}, any rows",
            kernels=functools.partial(_overridden_kernels, problem, description, target),
            needs_real_gpu=False,
        )
        yield padded
