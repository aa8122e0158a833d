import pytest
import torch
from helpers import raw

import dtype_bridge as db
from dtype_bridge.tensors.constructor_checks import (
    as_codes,
    batch_dims_of,
    check_optional,
    check_pairs_are_adjacent,
    checked_codes,
    fitted_part,
    from_number,
    layout_of_tiles,
    shape_of_values,
)
from dtype_bridge.tensors.schemes import PRESETS

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("scale", "shape", "expected"),
    [
        ((), (3, 5), 0),
        ((1,), (1, 5), 0),
        ((1, 1), (1, 4, 5), 0),
        ((1,), (1, 4, 5), 1),
        ((1,), (1, 3, 4, 5), 0),
        ((1, 1), (1, 1, 4, 5), 2),
        ((1, 1, 1), (1, 1, 1, 4, 5), 3),
        ((2,), (2, 5), 1),
        ((3,), (3, 4, 5), 1),
        ((3, 1, 1), (3, 4, 5), 1),
        ((3, 1, 1), (3, 1, 5), 2),
        ((3, 1, 1, 1), (3, 4, 1), 1),
        ((3, 4), (3, 4, 5), 2),
        ((3, 2, 1), (3, 2, 7, 6, 5), 2),
        ((3, 0), (3, 0, 5), 2),
        ((3, 1), (3, 0, 5), 1),
        ((2,), (3, 4, 5), 0),
        ((4,), (3, 4, 5), 0),
        ((3,), (3,), 0),
        ((3,), (), 0),
    ],
    ids=str,
)
def test_the_shape_of_a_tensor_level_scale_gives_the_batch_axes(scale, shape, expected):
    assert batch_dims_of(torch.ones(scale), shape) == expected
    assert batch_dims_of(0.5, shape) == 0


@pytest.mark.parametrize(
    ("name", "dtype", "held"),
    [
        ("fp32", torch.float16, torch.float32),
        ("fp32", torch.bfloat16, torch.float32),
        ("fp32", torch.float32, torch.float32),
        ("e5m2", torch.uint8, torch.float8_e5m2),
        ("int8", torch.int8, torch.int8),
        ("e2m3", torch.uint8, torch.uint8),
    ],
)
def test_codes_come_in_their_own_dtype_or_as_bytes(name, dtype, held):
    assert as_codes(torch.ones(3, dtype=dtype), db.info(name), "data").dtype == held


@pytest.mark.parametrize(
    ("name", "dtype", "wanted"),
    [
        ("fp32", torch.uint8, "torch.float32"),
        ("e2m3", torch.int8, "torch.uint8"),
        ("int8", torch.float16, "torch.int8 or uint8"),
    ],
)
def test_any_other_dtype_is_refused(name, dtype, wanted):
    with pytest.raises(db.ArgumentError, match=f"must be {wanted}, not {dtype}"):
        as_codes(torch.ones(3, dtype=dtype), db.info(name), "data")


def test_only_packed_floats_may_come_as_int8():
    data = torch.tensor(-2, dtype=torch.int8)
    assert (
        raw(checked_codes(data, db.info("fp4"))).tolist()
        == checked_codes(data, db.info("e2m3")).tolist()
        == [254]
    )
    for name, wrong in ("int4", data), ("e4m3", data), ("fp4", data.bool()):
        with pytest.raises(db.ArgumentError, match="data holds"):
            checked_codes(wrong, db.info(name))


def test_the_shape_is_that_of_all_the_codes_unless_it_is_given():
    data = torch.empty(5, 9, 7)
    assert repr(shape_of_values(data, None, packed_axis=1, bits=6)) == "[5, 12, 7]"
    assert shape_of_values(data, (0, 10, 7), 1, 6) == (0, 10, 7)
    assert shape_of_values(torch.empty(1), (), 0, 4) == ()
    for shape in (5, 12), (5, 12, 7, 1), (5, -1, 7):
        with pytest.raises(db.ArgumentError, match="cannot hold"):
            shape_of_values(data, shape, 1, 6)


def test_fp4_pairs_need_a_unit_stride():
    data = torch.zeros(3, 2, dtype=torch.uint8)
    pairs = data.view(torch.float4_e2m1fn_x2)
    for fine, axis in (pairs, 1), (pairs[:0], 0), (data, 0):
        check_pairs_are_adjacent(fine, axis)
    for wrong in pairs, pairs[0, 0].expand(3):
        with pytest.raises(db.ArgumentError, match="but axis is 0"):
            check_pairs_are_adjacent(wrong, 0)


def test_a_number_is_a_float32_scale_or_a_zero_point_in_twos_complement():
    assert from_number(0.375, db.info("fp32"), "scale", CPU).item() == 0.375
    assert [
        from_number(value, db.info("int5"), "zero_point", CPU).item()
        for value in (-16.0, -1.0, 15.0)
    ] == [16, 31, 15]
    for name, value in (
        ("int5", -17),
        ("int5", 16),
        ("int5", 0.5),
        ("int5", -0.5),
        ("e4m3", 1),
        ("e8m0", 1),
    ):
        with pytest.raises(db.ArgumentError, match="must be a tensor of"):
            from_number(value, db.info(name), "zero_point", CPU)


@pytest.mark.parametrize(
    ("tiles", "matrices"),
    [
        ((2, 3, 512), (2, 3)),
        ((2, 1024), (2,)),
        ((1536,), ()),
        ((6, 512), (2, 3)),
        ((2048,), (2,)),
        ((3, 512), ()),
        ((7,), (2, 3)),
        ((9999,), (2, 3)),
    ],
)
def test_the_shape_or_else_the_size_of_tiles_says_which_matrices_share_them(tiles, matrices):
    layout = layout_of_tiles(torch.empty(tiles), (2, 3, 50, 32), PRESETS["mxfp8"], 3, 0)
    assert layout.matrices == matrices


def test_where_sizes_are_equal_the_shape_of_the_tiles_decides():
    for tiles, matrices in ((1024,), ()), ((2, 512), (2,)), ((4, 256), (2,)):
        assert (
            layout_of_tiles(torch.empty(tiles), (2, 128, 32), PRESETS["mxfp8"], 2, 0).matrices
            == matrices
        )


def fitted(value, wanted, **options):
    return fitted_part(value, "scale", db.info("fp32"), wanted, device=CPU, owner="w", **options)


@pytest.mark.parametrize(
    ("shape", "wanted", "any_shape", "fits"),
    [
        ((6,), (6, 1), False, True),
        ((1, 2, 1, 3), (2, 3), False, True),
        ((2, 3), (2, 3), False, True),
        ((1, 6), (6, 1), False, False),
        ((6,), (2, 3), False, False),
        ((3, 2), (2, 1, 3), False, False),
        ((2, 3), (3, 1, 2), False, False),
        ((2, 3), (6,), True, True),
        ((2, 3), (5,), True, False),
        ((2, 3), (7,), True, False),
    ],
)
def test_axes_of_size_1_may_be_missing_or_extra(shape, wanted, any_shape, fits):
    value, options = torch.arange(6.0).view(shape), {"any_shape": True} if any_shape else {}
    if fits:
        assert torch.equal(fitted(value, wanted, **options), value.view(wanted))
    else:
        with pytest.raises(db.ArgumentError, match="For w, scale has shape"):
            fitted(value, wanted, **options)


def test_a_part_is_a_number_or_a_tensor_on_the_device_of_the_codes():
    assert fitted(3, (1, 1)).tolist() == [[3]]
    for wrong, message in (
        ([3], "must be a torch.Tensor"),
        (torch.ones((), device="meta"), "is on meta"),
    ):
        with pytest.raises(db.ArgumentError, match=message):
            fitted(wrong, ())


def test_an_optional_part_is_given_only_if_the_scheme_has_it():
    for scheme, value, required in ("uint8", 0, True), ("uint8", None, False), ("int8", None, True):
        check_optional(PRESETS[scheme], "zero_point", value, required)
    with pytest.raises(db.ArgumentError, match="int8 has no zero_point"):
        check_optional(PRESETS["int8"], "zero_point", 0, False)
    with pytest.raises(db.ArgumentError, match="uint8 needs a zero_point"):
        check_optional(PRESETS["uint8"], "zero_point", None, True)
