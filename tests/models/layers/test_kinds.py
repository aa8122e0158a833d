import copy

import pytest
import torch
from converted_models import LAYERS
from networks import Function, held_bytes
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("make", "shape", "axis"), LAYERS)
def test_a_layer_computes_what_torch_does_with_rounded_weights(make, shape, axis):
    layer, x = make(), torch.randn(shape, requires_grad=True)
    expected = copy.deepcopy(layer)
    w, kept_axes = expected.weight.data, [axis]
    if getattr(layer, "transposed", False):  # An output channel reads only its group's inputs.
        w, kept_axes = w.unflatten(0, (layer.groups, -1)), [0, 2]
    scale = w.abs().amax([n for n in range(w.dim()) if n not in kept_axes], keepdim=True) / 127
    w.copy_((w / scale).round() * scale)
    assert models.convert(layer, "int8_row") is layer
    assert_close(layer(x), expected(x))
    assert_close(*[torch.autograd.grad(m(x).square().sum(), x) for m in (layer, expected)])


def test_register_layer_adds_a_kind():
    class SparseConv(Function):
        pass

    models.register_layer(SparseConv, "kernel", out_axis=2, in_axis=1)
    kernel, x = torch.randn(27, 32, 8), torch.randn(27, 5, 32)
    layer = SparseConv(lambda self, x: (x @ self.kernel).sum(0), kernel=kernel)
    models.convert(layer, "mxfp4")
    assert held_bytes(layer) == 27 * 8 * 17
    assert_close(layer(x), (x @ db.quantize(kernel, "mxfp4", axis=1).dequantize()).sum(0))


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(("inputs", "weights"), [("int8", "int8_row"), ("uint8", "int8")])
def test_an_int8_convolution_is_exact_on_the_cpu(inputs, weights, signed):
    x, w = torch.rand(2, 64, 9, 9) + 3, torch.rand(16, 64, 3, 3) + 3  # The largest sums.
    x[0, 0] *= -1 if signed else 1
    a, b = db.quantize(x, inputs), db.quantize(w, weights, (1, 2, 3) if "row" in weights else -1)
    bias, geometry = torch.randn(16), {"stride": 2, "padding": (1, 2), "dilation": (2, 1)}
    exact = torch.conv2d(
        a.dequantize().double(), b.dequantize().double(), bias.double(), **geometry
    )
    y = db.conv(a, b, bias, **geometry, activation="relu", route="cpu")
    torch.testing.assert_close(y, exact.relu().float(), rtol=1e-5, atol=0)
