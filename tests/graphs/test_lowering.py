"""Every lowering for every GPU, read as raw bytes, against float64. And the same on a GPU."""

import described
import pytest
import torch
from cases import Case, every_problem, fused
from cudnn_launch import tensors
from hypothesis import given, settings
from hypothesis import strategies as st

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.gpus import USUAL_GPUS
from dtype_bridge.graphs.runtime.route import Fusion

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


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


@pytest.mark.slow
@pytest.mark.parametrize("problems", every_problem())
@settings(max_examples=1 + settings().max_examples // 20)
@given(st.data())
def test_every_lowering_and_the_cpu_compute_the_problem(problems, data):
    case = data.draw(problems)
    case.assert_right(case.run("cpu"), widened=False)
    with described.interpreting():
        for candidate, result in lowered_results(case):
            if "rounds the output to FP8" in candidate.reason or "scaled again" in candidate.reason:
                case.assert_right(result, widened=True, coarse=case.fp8_step)
            else:
                finished = candidate.fusion != Fusion.WHOLE and "conv" in case.function.__name__
                case.assert_right(result, bool(candidate.upcast) or finished)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")
@pytest.mark.parametrize("problems", every_problem())
@settings(max_examples=1 + settings().max_examples // 50)
@given(st.data())
def test_the_card_computes_the_problem(problems, data):
    case = data.draw(problems)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        strict = case.graph.check().status == "native"
        case.assert_right(case.run("cuda", strict=strict), widened=True, coarse=case.fp8_step)


def tensor(graph, name):
    return next(each for each in tensors(graph) if each.name == name)


def swap_strides(graph):
    tensor(graph, "a").strides = tensor(graph, "a").strides[0], 1, 96


def halve_k(graph):
    a, b = tensor(graph, "a"), tensor(graph, "b")
    a.dims, b.dims = (*a.dims[:2], 64), (1, 64, 80)
    for each in tensors(graph):
        each.dims = None if each.is_virtual else each.dims


def drop_scale(graph):
    node = next(node for node in graph.nodes if node.attributes.get("mode") == "mul")
    node.attributes["mode"] = "identity"
    del node.inputs["IN_1"]


def forget_tiles(graph):
    tensor(graph, "b.scale").reordering = None


@pytest.mark.parametrize("fault", [swap_strides, halve_k, drop_scale, forget_tiles])
def test_the_reference_catches(fault):
    a, b = (db.quantize(torch.randn(rows, 128), "nvfp4") for rows in (96, 80))
    case = Case(db.matmul, (a, b.mT), {}, fused(torch.matmul))
    with described.interpreting():
        case.assert_right(next(lowered_results(case, ["b200"]))[1], widened=False)
    with described.interpreting(fault):
        wrong = next(lowered_results(case, ["b200"]))[1]
    with pytest.raises(AssertionError):
        case.assert_right(wrong, widened=True)
