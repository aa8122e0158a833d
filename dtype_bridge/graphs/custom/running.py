"""check and compile. A user's graph runs in cuDNN on a GPU, and in the reference on the CPU.

The reference is our float64 evaluation of the graph. A plan is one of cuDNN's compiled kernels for
it. A target is a device, or a GPU that is only described, and its `gpu` is None unless NVIDIA's.
"""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import MissingLibraryError, UnsupportedGraphError
from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.custom import first_use, planning
from dtype_bridge.graphs.custom.binding import Binding, BoundInputs
from dtype_bridge.graphs.custom.record import GraphRecord, record_of
from dtype_bridge.graphs.custom.reference.evaluation import Evaluation
from dtype_bridge.graphs.gpus import Target
from dtype_bridge.graphs.graph import Graph
from dtype_bridge.graphs.ops.matmul import MATMUL
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.graphs.routes.cost import cost_of
from dtype_bridge.graphs.routes.cudnn import launch, plans
from dtype_bridge.graphs.routes.cudnn.plans import ExecutionPlan
from dtype_bridge.graphs.runtime import disk
from dtype_bridge.graphs.support import Support

_MOST_KERNELS = 4  # That are tried before a graph is given up.
_PASSED = "right"  # With a plan's key, this notes on the disk that it has passed its check.


def _launch(plan: ExecutionPlan, inputs: BoundInputs, outputs: Mapping[int, Tensor]) -> None:
    """Runs a plan on the inputs, which writes the `outputs` buffers."""
    workspace = launch.workspace_for(plan, inputs.device)
    no_shape_overrides: dict[str, object] = {}  # The graph has fixed sizes.
    launch.execute(plan, {**inputs.buffers, **outputs}, workspace, no_shape_overrides)


class _CompiledGraph:
    """What `compile` gives for a user's graph. It is called with the graph's tensors by name."""

    def __init__(self, pygraph: Any, record: GraphRecord) -> None:
        self._pygraph = pygraph
        self._record = record
        self._graph = planning.read_once(pygraph, record)
        self.binding = Binding(record, self._graph)
        self._checked_plans: dict[torch.device, ExecutionPlan] = {}

    def _best_plan(self) -> ExecutionPlan:
        """Returns the plan of the best kernel, or raises with the reason why there is none."""
        kernel = planning.best_kernel(self._pygraph, self._record)
        if kernel is None:
            raise UnsupportedGraphError(planning.without_kernel(self._pygraph, self._record).reason)
        return kernel.plan

    def _loaded_on_device(self, plan: ExecutionPlan, target: Target) -> ExecutionPlan:
        """Returns the plan, ready to run on `target`, the device of a call's tensors.

        If the graph was made for another device, the serialized plan is loaded onto this one.
        Raises if that fails.
        """
        compiled_for = self._record.target
        if target.device == compiled_for.device:
            return plan
        loaded_graph = None if target.gpu is None else plans.loaded(plan.blob, target)
        if loaded_graph is None:
            raise UnsupportedGraphError(
                f"This graph was compiled for {compiled_for.nvidia_gpu.name}, "
                f"and does not load on {target.device}."
            )
        return plan._replace(execute=loaded_graph.execute)

    def _first_correct_plan(
        self, reference: Evaluation, inputs: BoundInputs, target: Target
    ) -> ExecutionPlan:
        """Returns the first plan that agrees with the reference, and records its pass on disk.

        It runs at most `_MOST_KERNELS` plans on `inputs`, best first, on the device `target`. It
        warns if a better one has failed, and raises if none agrees.
        """
        faults: list[str] = []
        kernels = planning.kernels(self._pygraph, self._record)
        for kernel in itertools.islice(kernels, _MOST_KERNELS):
            plan = self._loaded_on_device(kernel.plan, target)
            # The trial writes to new buffers, and leaves the caller's `out` alone.
            outputs = self.binding.output_buffers(inputs, out={})
            _launch(plan, inputs, outputs)
            fault = first_use.fault_in(reference, outputs)
            if fault is None:
                if faults:
                    # The stack level points past `_plan_on` and `__call__`, at the user's line.
                    warnings.warn(
                        f"{faults[0]} {plan.name} runs in its place.", RuntimeWarning, stacklevel=4
                    )
                disk.write((_PASSED, plan.key), {})  # An empty entry: only its presence counts.
                return plan
            faults.append(f"cuDNN's kernel {plan.name} is dropped: {fault}.")
        raise UnsupportedGraphError(f"No kernel passed its first-use check. {' '.join(faults)}")

    def _reference_for(self, inputs: BoundInputs) -> Evaluation | None:
        """Returns the reference's values, or None if it cannot compute them."""
        try:
            return Evaluation(self._graph, inputs.buffers, inputs.device)
        except UnsupportedGraphError:
            return None  # The graph has something that the reference lacks, such as dropout.
        except torch.OutOfMemoryError:
            warnings.warn(
                "There is no memory to check this graph's kernel.", RuntimeWarning, stacklevel=4
            )
            return None

    def _plan_on(self, inputs: BoundInputs, target: Target) -> ExecutionPlan:
        """Returns the plan for a device that has no checked one yet, and keeps it for later calls.

        The plan is first compared with the reference, unless the disk cache says that it has passed
        or the reference cannot compute this graph. If the reference's outputs are all zero, the
        comparison would prove nothing, so the plan is neither checked nor kept. Raises during the
        capture of a CUDA graph.
        """
        plan = self._loaded_on_device(self._best_plan(), target)
        if target.is_real_gpu and torch.cuda.is_current_stream_capturing():
            raise UnsupportedGraphError(
                "Run this graph once, on more than zeros, before capturing it."
            )
        has_passed = disk.read((_PASSED, plan.key)) is not None
        reference = None if has_passed else self._reference_for(inputs)
        if reference is not None:
            if not first_use.proves_anything(reference):
                return plan
            plan = self._first_correct_plan(reference, inputs, target)
        self._checked_plans[inputs.device] = plan
        return plan

    def __call__(
        self, /, *, out: Mapping[str, Operand] | None = None, **tensors: Operand
    ) -> dict[str, Operand]:
        """Runs the graph, and returns its outputs by name. `out` has buffers for any of them."""
        out = {} if out is None else out
        inputs = self.binding.inputs(tensors)
        # Either a plan writes the outputs or, on the CPU, the reference does.
        plan = self._checked_plans.get(inputs.device)  # None until a first call has checked one.
        reference = None
        if inputs.device.type == "meta":  # There are no values to check a plan with.
            plan = self._best_plan()
        elif plan is None:
            # The second argument names the torch setting that says whether TF32 is allowed.
            target = gpus.target_for_device(inputs.device, MATMUL.tf32_switch)
            if target.gpu is None and inputs.device.type == "cpu":
                reference = Evaluation(self._graph, inputs.buffers, inputs.device)
            else:
                plan = self._plan_on(inputs, target)
        outputs = self.binding.output_buffers(inputs, out)
        if plan is not None:
            _launch(plan, inputs, outputs)
        elif reference is not None:
            reference.write(outputs)
        return self.binding.results(inputs, outputs, out)


def check(graph: Any, gpu: object = None) -> Support:
    """Compiles a graph for a GPU, present or not, and says how it would run there.

    It takes a `Graph`, or a graph from `pygraph`, which knows its GPU already.
    """
    if isinstance(graph, Graph):
        return graph.check(gpu)
    # This refuses a `gpu` other than the one that the graph was made for.
    record = record_of(graph, gpu)
    kernel = planning.best_kernel(graph, record)
    if kernel is None:
        return planning.without_kernel(graph, record)
    run = _CompiledGraph(graph, record)
    # A call on meta tensors counts the launches and the temporary memory.
    cost = cost_of(functools.partial(run, out=None, **run.binding.samples()))
    # `upcast` is nonzero if quantized operands become high-precision ones before the product.
    status = "emulated" if kernel.upcast else "native"
    reason = kernel.reason or "cuDNN compiled a kernel for it."
    return Support(
        status,
        engine=kernel.plan.engine,
        reason=reason,
        route="cudnn",
        launches=cost.launches,
        staged_bytes=cost.staged_bytes,
    )


def compile(graph: Any, gpu: object = None) -> Callable[..., Any]:
    """Compiles a graph, and returns what runs it.

    A `Graph` is compiled for `gpu`, or else for the GPU at hand if there is one, and is called as
    before. A graph from `pygraph` gives a function that takes and gives tensors by name. On CPU
    tensors that computes the graph's reference, whether or not cuDNN has a kernel for it.

    Raises UnsupportedGraphError if such a graph is for a GPU that is present, and has no kernel.
    """
    if isinstance(graph, Graph):
        if gpu is not None or gpus.is_gpu_present():
            graph.precompile(gpu)
        return graph
    record = record_of(graph, gpu)
    if record.target.is_real_gpu and planning.best_kernel(graph, record) is None:
        raise UnsupportedGraphError(planning.without_kernel(graph, record).reason)
    # This compiles now, and `record` keeps the kernel. A missing compiler is no error yet, because
    # a call on CPU tensors runs the reference, which needs none.
    with contextlib.suppress(MissingLibraryError):
        planning.best_kernel(graph, record)
    return _CompiledGraph(graph, record)
