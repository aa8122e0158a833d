"""Every lowering for every card, read as raw bytes, against float64. And the same on a GPU."""

import json

import pytest
import torch
from cases import CONV_PAIRS, PAIRS, Case, convolutions, matmuls
from hypothesis import given, settings
from hypothesis import strategies as st
from interpreter import interpret

import dtype_bridge as db
from dtype_bridge.graphs.arguments import operands_of
from dtype_bridge.graphs.cards import GPU_NAMES, find_gpu
from dtype_bridge.graphs.routes.cudnn import plans as backend

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
every_problem = pytest.mark.parametrize(
    "problems",
    [pytest.param(matmuls(pair), id="matmul-{}-{}".format(*pair)) for pair in PAIRS]
    + [pytest.param(convolutions(pair), id="conv-{}-{}".format(*pair)) for pair in CONV_PAIRS],
)


def lowerings(case):
    """Each distinct description that some card would try."""
    found = {}
    for gpu in map(find_gpu, GPU_NAMES):
        for description in case.graph._descriptions(gpu.card):
            found.setdefault(str(description), (description, gpu))
    return found.values()


def interpreted(case, description, gpu, tamper=lambda graph: None):
    graph = backend.to_pygraph(description, gpu)
    graph.build_operation_graph()
    parsed = json.loads(repr(graph))
    tamper(parsed)
    operands = operands_of(*case.operands, case.options.get("out_scale"))
    buffers = description.bind(operands, torch.device("cpu"))
    interpret(parsed, dict(enumerate(buffers, 1)))
    y, *amax = description.results(buffers, operands)
    promised = case.graph._output
    assert y.dtype == promised.dtype and y.is_contiguous(memory_format=promised.memory_format)
    if "out_scale" in case.options:
        y = db.QuantizedTensor(y, operands.out_scale, y.dtype, shape=y.shape)
    return (y, *amax) if case.options.get("return_amax") else y


def rounds_early(description):
    """Whether operands, or a product that torch finishes, pass through 16 bits."""
    halves = description.finish and description.output.dtype.itemsize == 2
    return description.status == "emulated" or halves


@every_problem
@settings(max_examples=1 + settings().max_examples // 12)
@given(st.data())
def test_every_lowering_and_the_cpu_compute_the_problem(problems, data):
    case = data.draw(problems)
    case.assert_right(case.run("cpu"), widened=False)
    for description, gpu in lowerings(case):
        case.assert_right(interpreted(case, description, gpu), rounds_early(description))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")
@every_problem
@settings(max_examples=1 + settings().max_examples // 30)
@given(st.data())
def test_the_card_computes_the_problem(problems, data):
    case = data.draw(problems)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        case.assert_right(case.run("cuda"), widened=True)


def tensors(graph):
    specs = graph["tensors"]
    return specs.values() if isinstance(specs, dict) else specs


def tensor(graph, name):
    return next(spec for spec in tensors(graph) if spec["name"] == name)


def swap_strides(graph):
    tensor(graph, "a")["stride"][1:] = [1, 96]


def halve_k(graph):
    for spec in tensors(graph):
        spec["dim"] = [
            64 if size == 128 and spec["name"][2:] != "scale" else size for size in spec["dim"]
        ]


def drop_scale(graph):
    node = next(node for node in graph["nodes"] if node.get("mode") == "MUL")
    node["mode"] = "IDENTITY"
    del node["inputs"]["IN_1"]


def forget_tiles(graph):
    tensor(graph, "b.scale")["reordering_type"] = "NONE"


@pytest.mark.parametrize("fault", [swap_strides, halve_k, drop_scale, forget_tiles])
def test_the_interpreter_catches(fault):
    a, b = (db.quantize(torch.randn(rows, 128), "nvfp4") for rows in (96, 80))
    case = Case((a, b.mT, None), {})
    native = case.graph._descriptions(1000)[0], find_gpu("b200")
    case.assert_right(interpreted(case, *native), widened=False)
    wrong = interpreted(case, *native, fault)
    with pytest.raises(AssertionError):
        case.assert_right(wrong, widened=True)
