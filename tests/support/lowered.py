"""A call's cuDNN graphs, to look at and to compute with the reference. Nothing is compiled."""

from dataclasses import dataclass

import described
from route_problems import problem_and_operands

from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.gpus import USUAL_GPUS, Target
from dtype_bridge.graphs.routes.cudnn import candidates, library, lowering, plans
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.runtime.route import Fusion


@dataclass
class LoweredCall:
    """A description, whose attributes it passes on, with the operands that it was made for."""

    description: Description
    operands: tuple
    target: Target

    def __getattr__(self, name):
        return getattr(self.description, name)

    @property
    def layouts(self):
        """The type, shape and strides of each input and output, by its name."""
        return {port.name: (port.dtype, port.shape, port.strides) for port in self.ports}

    @property
    def copied(self):
        """The names of the inputs that torch has to compute at each call."""
        return {port.name for port, source in self.inputs if source.is_copied}

    def node_of(self, operation):
        (node,) = [node for node in self.nodes if node.operation == operation]
        return node

    def results(self):
        def build():
            return library.to_pygraph(self.description, self.target)

        plan = plans.ExecutionPlan(plans.PlanRequest(build, "", ""), "eng0", "", 0, None, b"")
        with described.interpreting():
            return candidates._bound_run(self.description, plan, {})(self.operands, None)

    def result(self):
        (only,) = self.results()
        return only


def graphs_of(function, *arguments, gpu="b200", **options):
    """Every graph for the call at its own sizes, best first."""
    problem, operands = problem_and_operands(function, *arguments, **options)
    target = described.target(gpu)
    return [
        LoweredCall(each, operands, target) for each in lowering.descriptions(problem, target.gpu)
    ]


def best_graph(function, *arguments, **options):
    return graphs_of(function, *arguments, **options)[0]


def lowered_results(case, gpus=USUAL_GPUS):
    """Each candidate of cuDNN's, with its result."""
    problem = case.graph._problem
    operands = call_of(case.function, *case.operands, **case.options).operands
    for candidate, run in described.cudnn_runs(problem, gpus):
        y, *rest = run(operands, None)
        promised = problem.outputs[0]
        assert y.dtype == promised.dtype
        assert promised.scheme or y.is_contiguous(memory_format=promised.memory_format)
        yield candidate, (y, *rest) if rest else y


def assert_every_graph_computes(case):
    """Checks a `Case` on the CPU, and in each graph that any of the usual GPUs would be given."""
    case.assert_right(case.run("cpu"), widened=False)
    with described.interpreting():
        for candidate, result in lowered_results(case):
            if "rounds the output to FP8" in candidate.reason or "scaled again" in candidate.reason:
                case.assert_right(result, widened=True, coarse=case.fp8_step)
            else:
                finished = candidate.fusion != Fusion.WHOLE and "conv" in case.function.__name__
                case.assert_right(result, bool(candidate.upcast) or finished)
