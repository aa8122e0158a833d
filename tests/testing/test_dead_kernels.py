"""No setting lets a dead kernel pass, and a right one with a short accumulator still does."""

import math

import pytest
import torch

import dtype_bridge as db
from dtype_bridge import testing
from dtype_bridge.testing import dead_kernels


def truncated(x, bits):
    mantissa, exponent = torch.frexp(x)
    return torch.ldexp((mantissa * 2**bits).trunc() / 2**bits, exponent)


def operands(kind, depth):
    if kind == "hard":
        return testing.operands("fp8", 32, 48, depth)
    return db.quantize(torch.randn(32, depth), "fp8"), db.quantize(torch.randn(48, depth), "fp8").mT


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["normal", "hard"])
@pytest.mark.parametrize(
    ("bits", "depth"), [(14, 256), (14, 4096), (14, 14336), (14, 28672), (24, 28672)]
)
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


def faults(spoil, rows=40, depth=160, bound=1e9, shrinkage=0.0, a=None):
    """The faults of a result that `spoil` makes of the operands, under one bound for all values."""
    a = torch.randn(rows, depth).double() if a is None else a
    b = torch.randn(a.shape[1], 24).double()
    exact = a @ b
    found = dead_kernels.BoundedResult(
        spoil(a, b), a, b, exact, torch.full_like(exact, bound), exact.isfinite(), shrinkage
    )
    return dead_kernels.gross_faults(found)


def test_a_share_is_the_slope_of_a_regression_with_its_standard_error():
    suspect = torch.full((50,), 3.0)
    noise = torch.tensor([2.0, -2.0] * 25)
    share = dead_kernels._share(-0.7 * suspect + noise, suspect)
    assert share == pytest.approx((-0.7, 2 / 3 / math.sqrt(50)))
    assert dead_kernels._share(noise[:32], suspect[:32]).deviation < 1
    assert dead_kernels._share(noise[:31], suspect[:31]) == (0, math.inf)


@pytest.mark.parametrize(
    ("gain", "shrinkage", "is_found"),
    [(1.06, 0, True), (0.94, 0, True), (1.04, 0, False), (0.92, 0.09, False), (0.9, 0.09, True)],
)
def test_a_gain_shows_from_a_twentieth_or_from_what_truncation_loses(gain, shrinkage, is_found):
    expected = [(f"it is {gain:.2f} times the product", True)] if is_found else []
    assert faults(lambda a, b: gain * a @ b, shrinkage=shrinkage) == expected


def test_a_gain_is_in_doubt_only_if_neither_the_fit_nor_a_bound_would_show_it():
    assert faults(torch.matmul, shrinkage=0.1) == [("it is off by a tenth", False)]
    assert faults(torch.matmul, shrinkage=0.1, bound=1.0) == []
    assert dead_kernels._would_show(torch.tensor([1.0, -6.1]), torch.tensor(3.0))
    assert not dead_kernels._would_show(torch.tensor([1.0, -6.0]), torch.tensor(3.0))


@pytest.mark.parametrize(("kept", "is_missing"), [(0.45, True), (0.55, False)])
def test_a_tile_of_the_result_is_missing_if_less_than_half_of_it_is_there(kept, is_missing):
    def spoil(a, b):
        c = a @ b
        c[32:, 16:] *= kept
        return c

    assert (("a tile of the result is missing", True) in faults(spoil)) == is_missing


@pytest.mark.parametrize(
    ("size", "lost", "is_missing"),
    [(1, 0.55, True), (1, 0.45, False), (0.3, 1, True), (0.2, 1, False)],
)
def test_a_tile_of_k_is_named_unless_its_terms_are_far_smaller(size, lost, is_missing):
    a = torch.randn(300, 160).double()
    a[:, 96:128] *= size
    found = faults(lambda a, b: a @ b - lost * a[:, 96:128] @ b[96:128], a=a)
    assert (("the terms from K = 96 are missing", True) in found) == is_missing


def test_noise_that_hides_a_tile_of_k_is_a_doubt_which_comes_after_what_is_certain():
    def noisy(a, b):
        return 5 * a @ b + 40 * torch.randn(len(a), 24)

    found = faults(noisy)
    assert found[0].is_certain and found[-1] == ("a tile of K is missing", False)
    assert all(fault.is_certain for fault in faults(noisy, bound=1.0))


def test_a_product_of_zeros_has_no_fault():
    assert faults(torch.matmul, a=torch.zeros(3, 64).double()) == []
