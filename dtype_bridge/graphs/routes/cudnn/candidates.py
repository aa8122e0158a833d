"""cuDNN's offers: one for each form of the operator, run at a bucket's size or with overrides."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import MissingLibraryError
from dtype_bridge.graphs.gpus import Target
from dtype_bridge.graphs.ops import buckets
from dtype_bridge.graphs.ops.operator import Operand, Operands
from dtype_bridge.graphs.routes.cudnn import launch, library
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.routes.cudnn.plans import Plan, Request, plans
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import Kernel, Offer, Run, Widening

NAME = "cudnn"
_FIRST_WITH_OVERRIDES = 92301  # 9.21 has them too, but FlashInfer does not trust them before this.
_POINTWISE = "mul", "add", "identity", "relu", "gelu", "gelu_approx_tanh", "swish", "reduction"
_FIXED_SHAPE_NODES = "reduction", "block_scale_quantize", "moe_grouped_matmul"


def request_for(form: Description, target: Target, overrides: bool = False) -> Request:
    assert target.card is not None
    operations = [node.operation for node in form.nodes]
    is_fp8 = form.widening == Widening.NONE and form.multiplies.startswith("float8")

    def build() -> Any:
        graph = library.to_pygraph(form, target, overrides)
        graph.build_operation_graph()
        return library.planned(graph)

    return Request(
        build=build,
        text=form.key + "overrides" * overrides,
        family=repr(
            (
                [name for name in operations if name not in _POINTWISE],
                form.multiplies,
                form.ports[0].dtype,
            )
        ),
        product=form.product,
        # cuBLASLt takes a graph with gelu, and computes the tanh form.
        cublas=form.cublas_only or (False if overrides or "gelu" in operations else None),
        # On these cards, an older card's kernel takes FP8 and quietly multiplies it as float16.
        own_architecture=overrides or (is_fp8 and target.card.version // 100 in (9, 10)),
        full_float32=form.multiplies == "float32",
        features=form.features,
    )


def bound_run(form: Description, plan: Plan, overrides: dict[str, Any]) -> Run:
    """For operands with exactly the specs that `form` was made for."""
    fetches, finish = [source.buffer for _, source in form.inputs], form.finish
    shared, (first, *others) = form.shared, form.outputs
    count = len(fetches)
    takes_out = finish is None and first.memory_format == torch.contiguous_format

    def run(operands: Operands, out: Tensor | None) -> list[Operand]:
        device = operands[0].device
        for source in shared:
            operands = (*operands, source.value(operands))
        buffers = [fetch(operands) for fetch in fetches]
        buffers.append(out if out is not None and takes_out else first.allocate(device))
        for written in others:
            buffers.append(written.allocate(device))
        launch.execute(
            plan, dict(enumerate(buffers, 1)), launch.workspace_for(plan, device), overrides
        )
        return buffers[count:] if finish is None else finish(buffers[count:], operands)

    return run


def _resized(run: Run, problem: Problem, resize: Any) -> Run:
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


def _prepare_padded(form: Description, plan: Plan, problem: Problem) -> Run:
    pad = functools.partial(problem.operator.padded, problem.options)
    return _resized(bound_run(form, plan, {}), problem, pad)


def _form_for_rows(problem: Problem, name: str, rows: int, card: int) -> Description | None:
    operator, options = problem.operator, problem.options
    samples = buckets.with_rows(
        problem.samples, operator.row_operands(options, problem.samples), rows
    )
    return next(
        (form for form in operator.lower(options, samples, card) if form.name == name), None
    )


def _prepare_overridden(
    form: Description, doubled: Description, built_for: int, plan: Plan, problem: Problem
) -> Run:
    rows = math.prod(problem.samples[0].shape[:-1])
    places = problem.operator.row_operands(problem.options, problem.samples)
    sized = form.with_rows(rows, built_for, doubled)
    overrides = {
        "override_uids": list(range(1, len(sized.ports) + 1)),
        "override_shapes": [list(port.shape) for port in sized.ports],
        "override_strides": [list(port.strides) for port in sized.ports],
    }
    as_rows = functools.partial(buckets.with_rows, places=places, rows=rows)
    return _resized(bound_run(sized, plan, overrides), problem, as_rows)


def _overridden_kernels(problem: Problem, form: Description, target: Target) -> Iterator[Kernel]:
    """Those that take the number of rows at each call, and so need no padding."""
    assert target.card is not None
    card = target.card.version
    if (
        card // 100 == 9  # Hopper's own engine takes no overrides.
        or library.frontend().backend_version() < _FIRST_WITH_OVERRIDES
        or not problem.operator.row_operands(problem.options, problem.samples)
        or any(node.operation in _FIXED_SHAPE_NODES for node in form.nodes)
        or form.multiplies in ("float32", "float64")
    ):
        return
    size = buckets.override_size(problem.samples[0].shape[0])
    built, doubled = (_form_for_rows(problem, form.name, rows, card) for rows in (size, 2 * size))
    if built is not None and doubled is not None:
        for plan in plans(request_for(built, target, overrides=True), target):
            prepare = functools.partial(_prepare_overridden, built, doubled, size, plan)
            yield Kernel(f"{plan.name}, any rows", prepare, plan.engine, plan.key)


def _padded_kernels(form: Description, target: Target) -> Iterator[Kernel]:
    for plan in plans(request_for(form, target), target):
        yield Kernel(
            plan.name, functools.partial(_prepare_padded, form, plan), plan.engine, plan.key
        )


def offers(problem: Problem, target: Target) -> Iterator[Offer]:
    if target.card is None:
        return
    try:
        library.require_compiler()
    except MissingLibraryError:
        return
    if max(size for x in problem.operator.factors(problem.samples) for size in x.shape) >= 2**31:
        return
    for form in problem.operator.lower(problem.options, problem.samples, target.card.version):
        facts = form.widening, form.fusion, form.reason
        yield Offer(
            f"{form.name}, any rows",
            *facts,
            functools.partial(_overridden_kernels, problem, form, target),
        )
        yield Offer(
            form.name,
            *facts,
            functools.partial(_padded_kernels, form, target),
            form.cublas_only or form.multiplies in ("float32", "float64"),
        )
