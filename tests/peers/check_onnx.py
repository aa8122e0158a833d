"""Our files for TensorRT against ModelOpt's, and a file of over 2 GB. .ci/onnx runs these."""

import copy

import modelopt.torch.quantization as mtq
import onnx
import onnxruntime
import pytest
import torch
from helpers import sqnr
from modelopt.torch._deploy.utils import OnnxBytes, get_onnx_bytes_and_metadata
from torch import nn

from dtype_bridge import models
from dtype_bridge.integrations.onnx import export

pytestmark = pytest.mark.filterwarnings("ignore")
PASSED_OVER = "Cast", "Transpose", "Identity", "Reshape"


@pytest.fixture(autouse=True)
def _without_cuda(monkeypatch):
    """The exporter first runs the model for the shapes of its outputs, which needs CUDA."""
    traced = mtq.tensor_quant._dynamic_block_quantize_forward

    def forward(x, *arguments):
        return traced(x, *arguments) if torch.compiler.is_exporting() else x.clone()

    monkeypatch.setattr(mtq.tensor_quant, "_dynamic_block_quantize_forward", forward)


def pattern_of(model):
    """Returns the quantizing nodes that lead to each operand of the one product."""
    makers = {name: node for node in model.graph.node for name in node.output}
    types = {each.name: each.data_type for each in model.graph.initializer}

    def origin(name):
        node = makers.get(name)
        if node is None or node.op_type == "Constant":
            found = types.get(name) if node is None else node.attribute[0].t.data_type
            is_float = found in (None, onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
            return "float" if is_float else onnx.TensorProto.DataType.Name(found)
        if node.op_type in PASSED_OVER:
            return origin(node.input[0])
        blocks = [each.i for each in node.attribute if each.name == "block_size" and each.i]
        return node.domain, node.op_type, blocks, [origin(each) for each in node.input[:2]]

    (product,) = [node for node in model.graph.node if node.op_type in ("MatMul", "Gemm")]
    return [origin(name) for name in product.input[:2]]


@pytest.mark.parametrize(
    ("config", "scheme", "activations"),
    [
        ("INT8_DEFAULT_CFG", "int8_row", "int8"),
        ("FP8_DEFAULT_CFG", "fp8", "fp8"),
        ("INT4_BLOCKWISE_WEIGHT_ONLY_CFG", "int4_group", None),
        ("MXFP8_DEFAULT_CFG", "mxfp8", "mxfp8"),
        ("NVFP4_DEFAULT_CFG", "nvfp4", "nvfp4"),
    ],
)
def test_the_patterns_are_modelopts(tmp_path, config, scheme, activations):
    model, x = nn.Sequential(nn.Linear(256, 128)).eval(), torch.randn(2, 4, 256)
    theirs = mtq.quantize(copy.deepcopy(model), getattr(mtq, config), lambda model: model(x))
    written, _ = get_onnx_bytes_and_metadata(
        theirs, (x,), dynamo_export=True, dq_only=scheme == "int8_row"
    )
    expected = onnx.load_from_string(OnnxBytes.from_bytes(written).get_onnx_model_file_bytes())

    plan = models.calibrate(model, models.plan(model, scheme, activations=activations), [x])
    export(models.convert(model, plan), (x,), tmp_path / "model.onnx", "tensorrt")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert pattern_of(onnx.load(tmp_path / "model.onnx")) == pattern_of(expected)


@torch.no_grad()
def test_a_file_of_over_2_gb(tmp_path):
    layers = [models.convert(nn.Linear(8192, 8192), "int8") for _ in range(2)]
    model = nn.Sequential(layers[0], *[copy.deepcopy(layers[1]) for _ in range(32)]).eval()
    path, x = tmp_path / "model.onnx", torch.randn(1, 8192)
    export(model, (x,), path, external_data=False)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) > 2**31
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert sqnr(model(x), torch.from_numpy(y)) > 35
