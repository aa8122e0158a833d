import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import dtype_bridge as db
from dtype_bridge.integrations.onnx.nodes import GraphEditor
from dtype_bridge.integrations.onnx.weights import add_dequantized, onnx_weight, unsigned


def in_a_graph(weight, for_tensorrt=False):
    text = '<ir_version: 12, opset_import: ["": 24]> graph (float x) => (float y) {y = Identity(x)}'
    model = ir.from_proto(onnx.parser.parse_model(text))
    last = model.graph[0]
    last.replace_input_with(
        0, add_dequantized(GraphEditor(model.graph, last), weight, for_tensorrt)
    )
    return model


def values_by_reference(weight):
    evaluator = ReferenceEvaluator(ir.to_proto(in_a_graph(weight)))
    return torch.from_numpy(evaluator.run(None, {"x": np.zeros(())})[0])


@pytest.mark.parametrize(
    ("scheme", "shape", "axis", "attributes"),
    [
        ("fp8", (3, 5), -1, {}),
        ("uint8", (3, 5), -1, {}),
        ("int8_row", (3, 5), 0, {"axis": 1}),
        ("int8_row", (4, 3, 5), (1, 2), {"axis": 0}),
        ("int8_row", (4, 3, 5), 1, {"axis": 1, "block_size": 3}),
        ("int8_row", (4, 2, 3, 5), (1, 3), {"axis": 3, "block_size": 5}),
        (db.Scheme("e4m3", (3, 4)), (7, 9), -1, {"axis": 1, "block_size": 4}),
        (db.Scheme("int8", 4, zero_point=True), (3, 9), -1, {"axis": 1, "block_size": 4}),
        ("int4_group", (131, 3), 0, {"axis": 0, "block_size": 128}),
        ("mxfp4", (3, 35), -1, {"axis": 1, "block_size": 32}),
        ("nvfp4", (3, 35), -1, {"axis": 1, "block_size": 16}),
        (db.Scheme("fp4", 16, "e4m3"), (3, 32), -1, {"axis": 1, "block_size": 16}),
    ],
    ids=str,
)
def test_onnxs_reference_gives_the_weights_own_values(scheme, shape, axis, attributes):
    q = db.quantize(torch.randn(shape), scheme, axis)
    weight = onnx_weight("w", q)
    assert weight.attributes == attributes
    for each in weight, unsigned(weight):
        torch.testing.assert_close(values_by_reference(each), q.dequantize(), rtol=1e-6, atol=0)
    assert unsigned(weight).codes.dtype != np.int8


def test_tensorrt_reads_e8m0_scales_as_bytes_with_its_own_node():
    weight = onnx_weight("w", db.quantize(torch.full((1, 32), 896.0), "mxfp8", swizzle=True))
    node = in_a_graph(weight, for_tensorrt=True).graph[0]
    assert (node.domain, node.op_type) == ("trt", "TRT_MXFP8DequantizeLinear")
    assert node.inputs[1].const_value.numpy().tolist() == [[128]]
