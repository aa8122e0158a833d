import pytest
import torch
from mismatches import cause_of

import dtype_bridge as db
from dtype_bridge import testing


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8", "mxfp6", "fp8_group", "int4_group"])
def test_operands_have_every_code_and_no_equal_neighbours_among_their_scales(scheme):
    a, b = testing.operands(scheme, 64, 48, 512, seed=3)
    assert (a.shape, b.shape, a.axis, b.axis) == ((64, 512), (512, 48), 1, 0)
    bits = db.info(a).bits
    numbers = db.decode(torch.arange(2**bits, dtype=torch.uint8), a.element_type).isfinite().sum()
    for q in a, b.mT:
        assert len(db.unpack(q.data.view(torch.uint8), bits).unique()) == numbers
        assert q.scale.float().diff(dim=0).all() and q.scale.float().diff(dim=1).all()
    testing.assert_equal(a, testing.operands(scheme, 64, 48, 512, seed=3)[0])
    assert (
        cause_of(testing.assert_equal, a, testing.operands(scheme, 64, 48, 512, seed=4)[0]) is None
    )


@pytest.mark.parametrize(
    ("scheme", "grid"),
    [("fp8", ()), ("uint8", ()), ("fp8_row", (130, 1)), ("fp8_block", (2, 3)), ("mxfp4", (130, 9))],
)
def test_ragged_operands_have_a_scale_for_each_block(scheme, grid):
    a, b = testing.operands(scheme, 130, 5, 258)
    assert (a.shape, b.shape, a.scale.shape) == ((130, 258), (258, 5), grid)
    assert (a.zero_point is not None) == (scheme == "uint8")


def test_float32_scales_all_differ_and_span_a_factor_of_eight_below_values_of_8():
    a, _ = testing.operands("fp8_group", 5, 1, 384)
    largest_values = a.scale.flatten().sort(descending=True).values.double() * 448
    assert 8 * 8 ** (-1 / 15) < largest_values[0] < 8
    assert (largest_values[1:] / largest_values[:-1]).tolist() == pytest.approx(
        [8 ** (-1 / 15)] * 14
    )


def test_a_single_scale_keeps_values_between_1_and_8():
    assert all(1 < q.scale * 127 < 8 for q in testing.operands("int8", 2, 3, 4))


def test_scales_of_8_bits_are_the_largest_that_keep_values_below_8():
    a, _ = testing.operands("mxfp4", 64, 1, 512)
    assert a.scale.float().unique().tolist() == [2.0**n for n in range(-7, 1)]
    a, b = testing.operands("nvfp4", 64, 1, 512)
    scales = a.scale.float().unique()
    assert (len(scales), scales[0], scales[-1]) == (24, 11 / 64, 1.25)
    assert len({float(a.global_scale), float(b.global_scale), float(1 / a.global_scale), 1.0}) == 4
    assert 0 < a.global_scale < 1 and 0 < b.global_scale < 1


def test_a_pair_of_schemes_and_the_default_seed():
    a, b = testing.operands(["mxfp8", "mxfp4"], 3, 4, 32)
    assert (a.scheme.name, b.scheme.name) == ("mxfp8", "mxfp4")
    testing.assert_equal(a, testing.operands("mxfp8", 3, 4, 32, seed=0)[0])


def test_operands_may_be_empty():
    assert testing.operands("fp8_row", 0, 3, 4)[0].shape == (0, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("fp8", 1, 2.0, 3), "whole numbers"),
        (("fp8", 1, 2, 3, -1), "whole numbers"),
        ((["fp8"], 1, 2, 3), "a pair"),
        ((["fp8"] * 3, 1, 2, 3), "a pair"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(db.ArgumentError, match=message):
        testing.operands(*arguments)
