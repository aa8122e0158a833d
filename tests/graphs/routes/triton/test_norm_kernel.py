"""The norm's kernel, interpreted against torch in float64."""

import pytest
import torch
from cases import meta
from torch.nn import functional
from triton_route import assert_close, compiled_for, interpret, uneven

import dtype_bridge as db
from dtype_bridge.graphs.routes.triton.norm_kernel import NormConfig, normalize
from dtype_bridge.tensors.kernels.triton_rows import row_config

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
pytestmark = pytest.mark.slow
EPS = 0.3


def normalized(x, weight=None, bias=None, residual=None, centers=False, span=128, dtype=F32):
    rows, columns = x.shape
    out = torch.full(x.shape, torch.nan, dtype=dtype)
    total = None if residual is None else torch.full_like(x, torch.nan)
    buffers = x, residual, weight, bias, None, total, out, None, None
    interpret(normalize, (rows,), *buffers, EPS, NormConfig(columns, span, centers, None))
    return out, total


@pytest.mark.parametrize(("columns", "span"), [(45, 64), (32, 32), (7, 32)])
def test_rms_norm_and_layer_norm_are_torchs(columns, span):
    x, (weight, bias) = torch.randn(5, columns) + 2, torch.randn(2, columns)
    y, _ = normalized(x, span=span)
    assert_close(y, functional.rms_norm(x.double(), [columns], eps=EPS))
    y, _ = normalized(x, weight, bias, centers=True, span=span)
    expected = functional.layer_norm(x.double(), [columns], weight.double(), bias.double(), EPS)
    assert_close(y, expected)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_the_norm_is_that_of_the_total_as_it_is_stored(dtype):
    x, residual = torch.randn(2, 3, 45).to(dtype)
    y, total = normalized(x, residual=residual)
    assert torch.equal(total, x + residual)
    assert_close(y, functional.rms_norm(total.double(), [45], eps=EPS))
    assert torch.equal(normalized(total, dtype=dtype)[0], y.to(dtype))


@pytest.mark.parametrize(
    ("scheme", "scale", "rows", "columns", "swizzled"),
    [
        ("nvfp4", 0.01, 5, 75, True),
        ("nvfp4", 0.01, 1, 96, False),
        ("mxfp4", None, 3, 65, False),
        ("mxfp8", None, 130, 40, True),
        ("mxfp8", None, 3, 128, False),
        ("fp8_row", None, 3, 101, False),
        (db.Scheme("int4", 32), None, 3, 70, False),
        ("int8", 0.05, 3, 75, False),
    ],
    ids=str,
)
def test_a_quantized_row_has_the_bits_of_quantizing_it_afterwards(
    scheme, scale, rows, columns, swizzled
):
    x, (weight, bias) = uneven(rows, columns), uneven(2, columns) / 4
    y = functional.rms_norm(x.double(), [columns], eps=EPS) * weight + bias
    expected = db.quantize(y.float(), scheme, scale=scale, swizzle=swizzled)
    quantizing = row_config(expected.scheme, 128, 0, None)
    quantizing = quantizing._replace(swizzled=swizzled, pads_scales=swizzled)

    codes = torch.full_like(expected.data.view(torch.uint8), 0xAB)
    scales = None
    if expected.scheme.block:
        scales = torch.full_like(expected.scale.view(torch.uint8), 0xAB).view(expected.scale.dtype)
    given_scale, own_scale = (None, None) if scale is None else torch.tensor([scale, 0]).clone()
    buffers = x, None, weight, bias, given_scale, None, codes, scales, own_scale
    interpret(normalize, (rows,), *buffers, EPS, NormConfig(columns, 128, False, quantizing))

    assert torch.equal(codes, expected.data.view(torch.uint8))
    assert own_scale == given_scale
    if scales is not None and scales.dtype == F32:
        torch.testing.assert_close(scales, expected.scale, rtol=1e-6, atol=0)
    elif scales is not None:
        assert torch.equal(scales.view(torch.uint8), expected.scale.view(torch.uint8))


@pytest.mark.compiles
def test_it_compiles_with_every_operand():
    x = meta(BF16, 3, 200)
    graph = db.graph(db.layer_norm, x, x[0], x[0], 1e-5, "nvfp4", 0.01, residual=x)
    assert "e2m1x2" in compiled_for("b200", graph).asm["ptx"]
