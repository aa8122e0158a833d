import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from exported import ANY_BATCH, Block, converted, in_runtime
from helpers import sqnr
from torch import nn

from dtype_bridge.integrations.onnx import export, integer_kernels
from dtype_bridge.integrations.onnx.weights import OnnxWeight

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning"),  # From within torch's exporter.
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.mark.slow
@pytest.mark.parametrize("activations", ["int8", "uint8"])
def test_a_cnn_runs_on_integer_kernels_whose_sums_cannot_saturate(onnx_file, activations):
    x = torch.randn(4, 8, 14, 14)
    model = converted(Block().eval(), "int8_row", x, activations=activations)
    export(model, (x[:2],), onnx_file, **ANY_BATCH)
    y, kernels = in_runtime(onnx_file, x)
    assert kernels.count("QLinearConv") == 2 and sqnr(model(x), y) > 50
    # Without VNNI, two products of uint8 by int8 are added in int16. Only 7-bit inputs are safe.
    signed = [
        w.name
        for w in onnx.load(onnx_file).graph.initializer
        if w.data_type == onnx.TensorProto.INT8
    ]
    follows_relu = {"branch", "head"} if activations == "int8" else set()
    assert {name.split(".")[0] for name in signed} <= follows_relu
    assert bool(signed) == bool(follows_relu)


@pytest.mark.slow
def test_a_convolution_that_is_called_three_times_is_stored_once(onnx_file):
    conv, x = nn.Conv2d(64, 64, 3), torch.randn(1, 64, 9, 9)
    model = converted(nn.Sequential(conv, conv, conv).eval(), "int8_row", x, activations="uint8")
    export(model, (x,), onnx_file)
    assert onnx_file.with_name("model.onnx.data").stat().st_size < 1.1 * conv.weight.numel()


@pytest.mark.parametrize(
    ("scales", "bias", "fits"),
    [
        ([2, 3, 4], 6 * 2**30 - 1000, True),
        ([2, 3, 4], 6 * 2**30, False),
        ([2, 3, 300], 0, True),
        ([2, 3, 301], 0, False),
    ],
)
def test_a_bias_is_left_to_int32_if_its_steps_are_neither_tiny_nor_coarse(scales, bias, fits):
    weight = OnnxWeight("w", "w", np.zeros(3), np.array(scales, np.float32), None, None, {})
    assert integer_kernels.has_bias_for_int32(weight, 3.0, bias) == fits


@pytest.mark.parametrize(("zero_point", "has_7_bits"), [(0, False), (127, False), (128, True)])
def test_quantizing_before_a_relu_and_a_pool_gives_the_same_values(zero_point, has_7_bits):
    text = f"""
        <ir_version: 10, opset_import: ["": 19]>
        graph (float[1, 1, 8] x) => (float[1, 1, 4] y)
        <float s = {{0.5}}, uint8 z = {{{zero_point}}}> {{
            positive = Relu(x)
            pooled = MaxPool <kernel_shape = [2], strides = [2]> (positive)
            codes = QuantizeLinear(pooled, s, z)
            y = DequantizeLinear(codes, s, z)
        }}"""
    model = ir.from_proto(onnx.parser.parse_model(text))
    integer_kernels.quantize_earlier(model.graph)
    first, *_, last = model.graph
    assert (first.op_type, last.meta["has_7_bits"]) == ("QuantizeLinear", has_7_bits)
    x = np.array([[[-3, -1, 1.1, 0, 60, 2, 500, 0]]], np.float32)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    assert session.run(None, {"x": x})[0].tolist() == [[[0, 1, 60, (255 - zero_point) / 2]]]
