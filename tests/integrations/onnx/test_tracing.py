import onnx
import onnx_ir as ir
import pytest
import torch
from exported import ANY_BATCH, by_reference, converted, mlp, opset_of
from helpers import sqnr

from dtype_bridge.integrations.onnx import export

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning"),  # From within torch's exporter.
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "is_static", "options", "opset"),
    [
        ("mxfp8", False, {}, 24),
        ("mxfp4", False, {"rotate": 32}, 24),
        ("nvfp4", False, {}, 23),
        ("nvfp4", True, {}, 23),
    ],
)
def test_the_reference_evaluator_runs_the_later_types(onnx_file, scheme, is_static, options, opset):
    x = torch.randn(5, 192) * torch.logspace(-3, 3, 5)[:, None]
    model = converted(mlp(), scheme, x if is_static else None, activations=scheme, **options)
    export(model, (x[:2],), onnx_file, "onnx", **ANY_BATCH)
    torch.testing.assert_close(
        by_reference(onnx_file, x), model(x), rtol=1e-5, atol=1e-5 * model(x).max()
    )
    assert opset_of(onnx_file) == opset


@pytest.mark.slow
@pytest.mark.parametrize("activations", ["int8", "uint8", "fp8"])
def test_a_static_scale_is_written_in_the_types_that_onnx_runtime_takes(onnx_file, activations):
    x = torch.randn(5, 192)
    model = converted(mlp()[:1], "int8_row", x, activations=activations)
    export(model, (x,), onnx_file)
    assert sqnr(model(x), by_reference(onnx_file, x)) > 100
    assert onnx.TensorProto.INT8 not in {
        w.data_type for w in onnx.load(onnx_file).graph.initializer
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "quantizer", "block"),
    [("mxfp8", "TRT_MXFP8DynamicQuantize", 32), ("nvfp4", "TRT_FP4DynamicQuantize", 16)],
)
def test_tensorrt_gets_its_own_nodes_and_the_weight_as_torch_holds_it(
    onnx_file, scheme, quantizer, block
):
    x = torch.randn(5, 192)
    model = converted(mlp()[:1], scheme, x if scheme == "nvfp4" else None, activations=scheme)
    export(model, (x,), onnx_file, "tensorrt")
    graph = ir.load(onnx_file).graph
    (node,) = [node for node in graph if node.op_type == quantizer]
    assert (node.attributes.get_int("axis"), node.attributes.get_int("block_size")) == (-1, block)
    assert list(node.outputs[1].shape) == [5, 192 // block]
    assert list(graph.initializers["0.weight.codes"].shape) == [160, 192]
