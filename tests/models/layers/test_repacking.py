"""Codes that the new scheme can hold as they are keep their values exactly."""

import pytest
import torch
from converted_models import (
    entry,
)
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.layers import repacking


def assert_repacked(q, plan, shared=None):
    new = repacking.repacked(q, plan, shared)
    assert new.scheme == plan.scheme and torch.equal(new.dequantize(), q.dequantize())
    return new


@pytest.mark.parametrize("block", [4, -1])
@pytest.mark.parametrize(
    ("element", "zero_point"), [("int4", False), ("uint4", True), ("int3", False)]
)
@pytest.mark.parametrize(
    ("shape", "in_axis"), [((3, 11), 1), ((11, 3), 0), ((2, 3, 11), -1), ((2, 11, 3), 1)]
)
def test_integers_move_to_a_wider_type_with_their_zero_points_taken_off(
    shape, in_axis, element, zero_point, block
):
    q = db.quantize(
        torch.randn(shape) + 0.5, db.Scheme(element, block, zero_point=zero_point), in_axis
    )
    assert_repacked(
        q, entry(db.Scheme("int8", block), shape, in_axis=in_axis, batch_dims=len(shape) - 2)
    )


@pytest.mark.parametrize(
    ("low", "high", "fits"), [(-8, 7, True), (-3, 3, True), (-9, 7, False), (-8, 8, False)]
)
@pytest.mark.parametrize("in_axis", [0, 1])
def test_integers_move_to_a_narrower_type_only_if_all_fit(low, high, fits, in_axis):
    q = db.QuantizedTensor(
        torch.tensor([[low, 0, high]], dtype=torch.int8), torch.ones(1, 1), "int8_row"
    )
    q = q if in_axis else q.mT
    plan = entry(db.Scheme("int4", -1), q.shape, in_axis=in_axis)
    if fits:
        assert_repacked(q, plan)
    else:
        assert repacking.repacked(q, plan) is None


@pytest.mark.parametrize(
    ("held", "plan"),
    [
        ("int8_row", entry("int8_row", rotate=8)),
        ("int8_row", entry("int8_row", scale_rule="nearest")),
        ("int8_row", entry("int8_row", batch_dims=1)),
        ("int8_row", entry("fp8_row")),
        ("fp8_row", entry("int8_row")),
        ("fp8_row", entry(db.Scheme("e5m2", -1))),
        ("int8_row", entry(db.Scheme("int8", 8))),
        (db.Scheme("int4", 8), entry(db.Scheme("int8", 16))),
        (db.Scheme("int4", 8), entry(db.Scheme("int8", 8, "e8m0"))),
        (db.Scheme("int4", 8), entry(db.Scheme("int8", 8, zero_point=True))),
        (db.Scheme("int4"), entry("int8")),
        (db.Scheme("int4", (2, 8)), entry(db.Scheme("int8", (2, 8)))),
        ("mxfp8", entry("nvfp4")),
        ("mxfp4", entry("mxfp8")),
    ],
)
def test_any_other_change_needs_rounding(held, plan):
    assert repacking.repacked(db.quantize(torch.randn(6, 40), held), plan) is None


@pytest.mark.parametrize(("shape", "device"), [((6, 40), "meta"), ((6, 5, 40), "cpu")])
def test_only_a_matrix_with_values_is_repacked(shape, device):
    assert (
        repacking.repacked(db.quantize(torch.ones(shape, device=device), "int8_row"), entry())
        is None
    )


@pytest.mark.parametrize(
    ("scheme", "shape"), [("int8_row", (6, 32)), ("nvfp4", (6, 32)), ("nvfp4", (3, 6, 32))]
)
def test_a_weight_that_is_in_its_scheme_already_is_kept(scheme, shape):
    batch_dims = len(shape) - 2
    q = db.quantize(torch.randn(shape), scheme, batch_dims=batch_dims)
    assert repacking.repacked(q, entry(scheme, shape, batch_dims=batch_dims)) is q


def test_a_global_scale_is_for_a_whole_matrix_and_not_for_each_row():
    by_rows = db.quantize(torch.randn(6, 32), "nvfp4", batch_dims=1)
    assert repacking.repacked(by_rows, entry("nvfp4")) is None
    whole_stack = db.quantize(torch.randn(3, 6, 32), "nvfp4")
    assert repacking.repacked(whole_stack, entry("nvfp4", batch_dims=1)) is whole_stack


def spread_values(*shape):
    """Returns values up to 6 whose blocks differ in size."""
    values = torch.rand(shape) * 2.0 ** -torch.arange(shape[-1]).div(32).floor()
    values[..., 0] = -6
    return values


@pytest.mark.parametrize("columns", [96, 80, 70])
@pytest.mark.parametrize(
    ("shared", "exponent"), [(None, -5), ((-24.0, 6.0), -3), ((-6.0, 50.0), -2)]
)
def test_mxfp4_goes_to_nvfp4_under_a_power_of_two(columns, shared, exponent):
    q = db.quantize(spread_values(5, columns), "mxfp4", swizzle=columns == 96)
    new = assert_repacked(q, entry("nvfp4", in_axis=-1), shared)
    assert new.global_scale == 2.0**exponent  # 6 is below 2^3, and 2^8 is the largest scale.


@pytest.mark.parametrize("in_axis", [1, 2])
def test_each_expert_gets_its_own_power_of_two(in_axis):
    values = spread_values(3, 5, 64) * torch.tensor([1, 2.0**20, 2.0**-123]).view(3, 1, 1)
    q = db.quantize(values.movedim(2, in_axis), "mxfp4", in_axis)
    new = assert_repacked(q, entry("nvfp4", q.shape, in_axis=in_axis, batch_dims=1))
    assert new.global_scale.log2().tolist() == [-5, 15, -126]


@pytest.mark.parametrize(
    ("axis", "in_axis", "value"), [(0, 1, 1.0), (1, 0, 1.0), (1, 1, torch.nan)]
)
def test_mxfp4_along_another_axis_or_with_nan_is_not_kept(axis, in_axis, value):
    q = db.quantize(torch.full((32, 32), value), "mxfp4", axis)
    assert repacking.repacked(q, entry("nvfp4", in_axis=in_axis)) is None


def test_mxfp4_codes_are_kept_only_with_no_rotation_and_no_rule():
    q = db.quantize(torch.ones(6, 32), "mxfp4")
    plans = entry("nvfp4"), entry("nvfp4", rotate=32), entry("nvfp4", scale_rule="search")
    assert [repacking.keeps_mxfp4_codes(plan, q) for plan in plans] == [True, False, False]
    assert not repacking.keeps_mxfp4_codes(plans[0], q.dequantize())


@pytest.mark.parametrize(
    ("element", "columns", "row_bytes"),
    [("int4", 11, 6), ("int4", 12, 6), ("int6", 9, 9), ("int6", 11, 9), ("int5", 19, 15)],
)
def test_a_row_of_packed_codes_is_padded_to_whole_bytes(element, columns, row_bytes):
    q = db.quantize(torch.randn(3, columns), db.Scheme("int3", -1))
    assert assert_repacked(q, entry(db.Scheme(element, -1), q.shape)).data.shape == (3, row_bytes)


def test_a_model_with_an_odd_number_of_inputs_goes_to_a_4_bit_scheme_unrounded():
    layer = models.convert(nn.Linear(11, 3), db.Scheme("int3", -1))
    expected = layer.weight.clone()
    assert torch.equal(models.convert(layer, db.Scheme("int4", -1)).weight, expected)
