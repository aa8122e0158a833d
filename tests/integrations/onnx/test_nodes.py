import numpy as np
import onnx
import onnx_ir as ir
import pytest

from dtype_bridge.integrations.onnx import nodes


@pytest.fixture
def graph():
    text = """
        <ir_version: 10, opset_import: ["": 19]>
        graph (float[2] x) => (float[2] y, float[2] c) {
            a = Relu(x)
            b = Neg(a)
            c = Add(b, b)
            y = Abs(c)
        }"""
    return ir.from_proto(onnx.parser.parse_model(text)).graph


def test_a_sole_reader_is_the_only_use_and_of_the_kind_asked_for(graph):
    a, b, c, _ = (node.outputs[0] for node in graph)
    assert nodes.sole_reader(a, "Neg") is graph[1]
    for value, operator in (a, "Abs"), (a, "Relu"), (b, "Add"), (c, "Abs"):
        assert nodes.sole_reader(value, operator) is None
    assert nodes.producer_of(a, "Abs", "Relu") is graph[0]
    assert nodes.producer_of(a, "Abs") is nodes.producer_of(graph.inputs[0], "Relu") is None


def test_a_constant_is_stored_once_under_its_name(graph):
    editor = nodes.GraphEditor(graph, graph[0])
    first, second = (editor.constant("w", np.eye(2, 3).T) for _ in range(2))
    assert first is second and nodes.array_of(first).tolist() == [[1, 0], [0, 1], [0, 0]]
    assert nodes.array_of(graph.inputs[0]) is nodes.array_of(None) is None


def test_a_replaced_output_keeps_its_name(graph):
    last = graph[3]
    nodes.replace(last, nodes.GraphEditor(graph, last).node("trt::Own", last.inputs[0], axis=1))
    assert (len(graph), graph[3].domain, graph[3].op_type) == (4, "trt", "Own")
    assert graph.outputs[0] is graph[3].outputs[0] and graph.outputs[0].name == "y"
