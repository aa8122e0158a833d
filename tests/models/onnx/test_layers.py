import pytest
import torch
from exported import by_reference, converted, mlp
from families import mixture
from helpers import sqnr
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.integrations.onnx import export
from dtype_bridge.models.layers.storage import stored_weights
from dtype_bridge.models.onnx import layers

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning"),  # From within torch's exporter.
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.mark.slow
def test_a_weight_that_its_parent_reads_and_one_in_a_plain_dtype(onnx_file):
    model, x = nn.TransformerEncoderLayer(32, 2, 64).eval(), torch.randn(3, 2, 32)
    converted(model, "int8_row", overrides={"linear2": "bf16"})
    export(model, (x,), onnx_file)
    assert sqnr(model(x), by_reference(onnx_file, x)) > 100


@pytest.mark.parametrize(
    ("activations", "is_static", "options"),
    [
        (None, False, {}),
        ("int8_row", False, {"rotate": 32}),
        ("fp8", True, {}),
        ("uint8", True, {}),
    ],
)
@pytest.mark.parametrize("index", [0, 2], ids=["bias", "no bias"])
@torch.no_grad()
def test_plain_arithmetic_gives_a_linear_layers_result(index, activations, is_static, options):
    layer = mlp()[index]
    x = torch.randn(3, layer.in_features)
    converted(layer, "int8_row", x if is_static else None, activations=activations, **options)
    assert sqnr(layer(x), layers.linear(layer, stored_weights(layer)["weight"], x)) > 100


@pytest.mark.parametrize("activations", [None, "int8"])
@torch.no_grad()
def test_a_convolution_gets_its_rounded_input_and_its_weight(activations):
    conv, x = (
        converted(nn.Conv2d(3, 4, 2), "int8_row", activations=activations),
        torch.randn(1, 3, 5, 5),
    )
    stored = stored_weights(conv)["weight"]
    weight = layers.weight_values(
        stored, dict(conv.named_parameters()) | dict(conv.named_buffers())
    )
    y = nn.functional.conv2d(layers.input_for_own_forward(conv, stored, x), weight, conv.bias)
    assert sqnr(conv(x), y) > 100


def test_experts_are_refused():
    model = models.convert(mixture("Mixtral"), "int8_row")
    stored = next(iter(stored_weights(model.model.layers[0].mlp.experts).values()))
    with pytest.raises(db.ArgumentError, match="stack of experts"):
        layers.check_exportable(stored)
