import copy

import pytest
import torch
from converted_models import LAYERS, X, as_int8, calibrated_plan
from fused_models import IMAGES, block, count, fused_by_compiling, statically_converted
from helpers import SCHEMES, sqnr
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.layers import kinds


def test_a_static_scale_clips_what_calibration_did_not_see():
    layer, x = nn.Linear(8, 4), torch.randn(16, 8)
    w, bias = as_int8(layer.weight.detach(), 1), layer.bias
    plan = calibrated_plan(layer, [x])
    assert plan.layers[""].sqnr == pytest.approx(sqnr(layer(x), as_int8(x) @ w.T + bias), abs=0.02)
    models.convert(layer, plan)
    assert_close(layer(x), as_int8(x) @ w.T + bias)
    assert_close(layer(torch.full((8,), 1e4)), x.abs().max() * w.sum(1) + bias)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8", "uint8", "fp8_row", "fp8_block", "nvfp4", "mxfp6"])
@pytest.mark.parametrize(("make", "shape", "axis"), LAYERS)
def test_inputs_are_quantized_on_the_fly(make, shape, axis, scheme):
    layer, x = make().requires_grad_(False), torch.randn(shape)
    converted = models.convert(copy.deepcopy(layer), scheme, activations=scheme)
    assert 14 < sqnr(layer(x), converted(x)) < 55
    weights_only = models.convert(copy.deepcopy(layer), scheme)
    assert not torch.equal(converted(x), weights_only(x))
    assert_close(converted(x.clone().requires_grad_()), converted(x))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_an_embedding_dequantizes_the_rows_it_is_asked_for(scheme):
    table, indices = nn.Embedding(150, 40), torch.tensor([[149, 0], [130, 7]])
    expected = db.quantize(table.weight, scheme).dequantize()[indices]
    assert torch.equal(models.convert(table, scheme, embeddings=True)(indices), expected)


def test_compute_follows_the_input_and_defers_to_autocast():
    layer, x = nn.Linear(32, 8), torch.randn(4, 32)
    default = models.convert(copy.deepcopy(layer), "fp8")
    quantized = models.convert(layer, "fp8", compute="fp16")
    assert default(x.half()).dtype == torch.float16
    assert torch.equal(quantized(input=x), default(x.half()).float())
    expected = default(x.bfloat16())
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(quantized(x), expected)


@torch.no_grad()
def test_fuse_false_keeps_them_apart():
    compiled, targets = fused_by_compiling(statically_converted(block(), IMAGES, fuse=False))
    compiled(IMAGES)
    assert (count("batch_norm", targets), count("relu", targets)) == (1, 1)


def test_inputs_are_quantized_whether_or_not_a_gradient_is_wanted(monkeypatch):
    layer, seen = models.convert(nn.Linear(64, 8), "fp8_row", activations="fp8_row"), []
    linear = kinds.linear
    monkeypatch.setattr(kinds, "linear", lambda x, *a, **k: seen.append(x) or linear(x, *a, **k))
    layer(x := X.clone().requires_grad_()).sum().backward()
    assert isinstance(seen[0], db.QuantizedTensor)
    assert_close(x.grad, layer.weight.sum(0).expand(8, 64))
