import onnx
import onnx_ir as ir
import pytest
import torch
from exported import by_reference, converted, in_runtime, mlp
from helpers import sqnr
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.integrations.onnx import export

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning"),  # From within torch's exporter.
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int4_group", "nvfp4"])
def test_the_file_holds_the_models_own_codes_once(onnx_file, scheme):
    model = nn.Sequential(nn.Embedding(2048, 256), nn.Linear(256, 2048, bias=False)).eval()
    model[1].weight, tokens = model[0].weight, torch.tensor([[3, 2047]])
    q = models.quantized_weight(converted(model, scheme, embeddings=True)[1])
    export(model, (tokens,), onnx_file, "onnx")
    assert sum(file.stat().st_size for file in onnx_file.parent.iterdir()) < 1.05 * q.nbytes
    (codes,) = [
        each for each in onnx.load(onnx_file).graph.initializer if each.name.endswith("codes")
    ]
    own = db.unpack(q.data.view(torch.uint8), 4).T.flatten()
    assert codes.raw_data == db.pack(own, 4).numpy().tobytes()
    assert sqnr(model(tokens), by_reference(onnx_file, tokens)) > 100


@pytest.mark.slow
@pytest.mark.parametrize("gain", [1e-7, 0])
def test_a_bias_that_int32_cannot_hold_is_kept(onnx_file, gain):
    model, x = mlp(), 30 * torch.randn(5, 192)
    model[0].weight[0] *= gain
    model[0].bias[0] = 20.3
    export(converted(model, "int8_row", x, activations="int8"), (x,), onnx_file)
    assert sqnr(model(x), in_runtime(onnx_file, x)[0]) > 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "activations", "kernel"),
    [
        ("int8_row", None, None),
        ("int4_group", None, "MatMulNBits"),
        ("int8_row", "int8", "MatMulIntegerToFloat"),
    ],
)
def test_a_weight_is_fused_with_its_product_only_where_that_is_right(
    onnx_file, scheme, activations, kernel
):
    x = torch.randn(5, 192)
    model = converted(
        nn.Linear(192, 160, bias=False).eval(),
        scheme,
        x if activations else None,
        activations=activations,
    )
    export(model, (x,), onnx_file)
    kernels = set(in_runtime(onnx_file, x)[1]) & {"MatMulNBits", "MatMulIntegerToFloat"}
    assert kernels == ({kernel} if kernel else set())
    codes = ir.load(onnx_file).graph.initializers
    assert any("unsigned" in name for name in codes) == bool(activations)
