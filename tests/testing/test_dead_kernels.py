"""No setting lets a dead kernel pass, and a right one with a short accumulator still does."""

import pytest
import torch

import dtype_bridge as db
from dtype_bridge import testing


def truncated(x, bits):
    mantissa, exponent = torch.frexp(x)
    return torch.ldexp((mantissa * 2**bits).trunc() / 2**bits, exponent)


def operands(kind, depth):
    if kind == "hard":
        return testing.operands("fp8", 32, 48, depth)
    return db.quantize(torch.randn(32, depth), "fp8"), db.quantize(torch.randn(48, depth), "fp8").mT


@pytest.mark.parametrize("kind", ["normal", "hard"])
@pytest.mark.parametrize("bits", [14, 24])
@pytest.mark.parametrize("depth", [256, 4096, 14336, 28672])
def test_gross_faults_never_pass(kind, bits, depth):
    a, b = operands(kind, depth)
    left, right = a.dequantize(torch.float64), b.dequantize(torch.float64)
    exact, hole = left @ right, torch.ones(32, 48)
    hole[16:, 16:32] = 0
    tiles = [exact - left[:, k : k + 128] @ right[k : k + 128] for k in (depth - 128, depth // 2)]
    for c in exact * 0, exact * 0.1, exact * 0.9, exact * 1.1, exact * hole, *tiles:
        expected = (testing.Mismatch, db.ArgumentError) if depth > 20000 else testing.Mismatch
        with pytest.raises(expected):
            testing.assert_product(c.float(), a, b, accumulator_bits=bits)


@pytest.mark.parametrize("kind", ["normal", "hard"])
@pytest.mark.parametrize("depth", [256, 4096, 14336])
def test_sums_that_are_truncated_to_14_bits_pass(kind, depth):
    a, b = operands(kind, depth)
    c = torch.zeros(32, 48, dtype=torch.float64)
    for left, right in zip(
        a.dequantize(c.dtype).split(32, 1), b.dequantize(c.dtype).split(32), strict=True
    ):
        c = truncated(c + left @ right, 14)
    testing.assert_product(c.bfloat16(), a, b, accumulator_bits=14)


@pytest.mark.parametrize(("rows", "depth"), [(32, 65536), (1, 14336)])
def test_it_says_when_it_cannot_tell(rows, depth):
    a, b = torch.randn(rows, depth), torch.randn(depth, 2)
    with pytest.raises(db.ArgumentError, match="cannot tell"):
        testing.assert_product(a @ b, a, b, accumulator_bits=14)


@pytest.mark.parametrize("check_scales", [True, False])
@pytest.mark.parametrize("global_scale", [3e4, 1e-9])
def test_a_global_scale_that_loses_every_value(global_scale, check_scales):
    x = torch.randn(64, 256) * 0.02
    with pytest.raises(testing.Mismatch):
        testing.assert_quantized(
            db.quantize(x, "nvfp4", global_scale=global_scale), x, check_scales=check_scales
        )


@pytest.mark.parametrize("gain", [0.1, 1e5])
def test_a_global_scale_that_leaves_no_room_for_the_blocks_scales(gain):
    x = torch.randn(64, 256)
    q = db.quantize(x, "nvfp4", global_scale=float(x.abs().max()) / 2688 * gain)
    with pytest.raises(testing.Mismatch):
        testing.assert_quantized(q, x)
