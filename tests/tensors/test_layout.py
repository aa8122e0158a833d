import math

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_quantized,
    raw,
)

import dtype_bridge as db
from dtype_bridge.tensors import layout as module
from dtype_bridge.tensors.kernels.job import Job
from dtype_bridge.tensors.layout import (
    block_extents,
    check_batch_dims,
    layout_of,
    normalize_axis,
    tile_batch_dims_for,
)
from dtype_bridge.tensors.schemes import PRESETS


def test_a_batch_of_single_rows_shares_its_tiles():
    x = torch.randn(256, 1, 4096)
    q = db.quantize(x, "nvfp4", swizzle=True)
    assert q.nbytes == 256 * (2048 + 256) + 4
    assert torch.equal(raw(q.scale), raw(db.quantize(x[:, 0], "nvfp4", swizzle=True).scale))
    assert_same_quantized(db.quantize(x, "nvfp4").swizzle(), q)
    assert db.quantize(torch.ones(3, 40, 64), "nvfp4", swizzle="rows").scale.shape == (128 * 4,)


X = torch.ones(4, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.quantize(torch.ones(4, 4), "fp8").swizzle(), "8-bit scales"),
        (lambda: db.quantize(torch.ones(4, 4), "nvfp4", batch_dims=2), "from 0 to 1"),
        (lambda: db.quantize(X, "fp8_row", axis=2), "2-D tensor"),
        (lambda: db.quantize(X, "mxfp8", axis=(0, 1)), "do not span"),
        (lambda: db.quantize(X, "fp8_row", swizzle=True), "Only 8-bit scales"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.ArgumentError, match=message):
        call()


TILES = db.Scheme("int4", (3, 4))
SHAPE = 3, 5, 7, 11


@pytest.mark.parametrize(
    ("scheme", "axis", "options", "order", "matrix", "block", "data", "grid"),
    [
        ("fp8", 3, {}, [0, 1, 2, 3], (1, 1, 1155), (1, 1155), SHAPE, ()),
        ("fp8", 3, {"memory": (0, 2, 3, 1)}, [0, 2, 3, 1], (1, 1, 1155), (1, 1155), SHAPE, ()),
        (
            "fp8",
            3,
            {"memory": (0, 2, 3, 1), "batch_dims": 2},
            [0, 1, 2, 3],
            (15, 1, 77),
            (1, 77),
            SHAPE,
            (3, 5),
        ),
        (
            db.Scheme("fp4"),
            1,
            {"memory": (3, 2, 1, 0)},
            [0, 2, 3, 1],
            (1, 231, 5),
            (231, 5),
            (3, 3, 7, 11),
            (),
        ),
        ("fp8_row", 3, {}, [0, 1, 2, 3], (15, 7, 11), (1, 11), SHAPE, (3, 5, 7, 1)),
        (
            "fp8_row",
            (1, 2, 3),
            {"memory": (0, 2, 3, 1)},
            [0, 1, 2, 3],
            (3, 1, 385),
            (1, 385),
            SHAPE,
            (3, 1, 1, 1),
        ),
        (
            db.Scheme("int4", -1),
            (3, 0),
            {},
            [1, 2, 3, 0],
            (35, 11, 3),
            (11, 3),
            (2, 5, 7, 11),
            (1, 5, 7, 1),
        ),
        (
            db.Scheme("e2m3", 4),
            2,
            {},
            [0, 1, 3, 2],
            (15, 11, 7),
            (1, 4),
            (3, 5, 6, 11),
            (3, 5, 2, 11),
        ),
        (TILES, (2, 3), {}, [0, 1, 2, 3], (15, 7, 11), (3, 4), (3, 5, 7, 6), (3, 5, 3, 3)),
        (TILES, (3, 1), {}, [0, 2, 3, 1], (21, 11, 5), (3, 4), (3, 3, 7, 11), (3, 2, 7, 4)),
        (
            db.Scheme("int8", (-1, 4)),
            (2, 3),
            {},
            [0, 1, 2, 3],
            (15, 7, 11),
            (7, 4),
            SHAPE,
            (3, 5, 1, 3),
        ),
        (
            db.Scheme("int8", (3, -1)),
            (2, 3),
            {},
            [0, 1, 2, 3],
            (15, 7, 11),
            (3, 11),
            SHAPE,
            (3, 5, 3, 1),
        ),
        (
            db.Scheme("int8", (3, 3)),
            (2, 3),
            {},
            [0, 1, 2, 3],
            (15, 7, 11),
            (3, 3),
            SHAPE,
            (3, 5, 3, 4),
        ),
        (
            "mxfp8",
            3,
            {"tile_batch_dims": 0},
            [0, 1, 2, 3],
            (1, 105, 11),
            (1, 32),
            SHAPE,
            (3, 5, 7, 1),
        ),
        (
            "mxfp8",
            3,
            {"tile_batch_dims": 0, "batch_dims": 1},
            [0, 1, 2, 3],
            (3, 35, 11),
            (1, 32),
            SHAPE,
            (3, 5, 7, 1),
        ),
        ("mxfp8", 3, {"batch_dims": 3}, [0, 1, 2, 3], (105, 1, 11), (1, 32), SHAPE, (3, 5, 7, 1)),
    ],
    ids=str,
)
def test_a_tensor_becomes_a_batch_of_matrices(
    scheme, axis, options, order, matrix, block, data, grid
):
    layout = layout_of(SHAPE, PRESETS.get(scheme, scheme), axis, **options)
    assert layout[:5] == (order, matrix, block, data, grid)
    assert layout.is_plain == (order == [0, 1, 2, 3])
    assert (math.prod(layout.matrices), layout.rows, layout.columns) == matrix


@pytest.mark.parametrize(
    ("shape", "matrix", "data", "grid"),
    [((), (1, 1, 1), (1,), (1,)), ((9,), (1, 1, 9), (5,), (3,))],
)
def test_a_scalar_or_a_vector_is_one_row(shape, matrix, data, grid):
    assert layout_of(shape, TILES, 0)[:6] == ([0], matrix, (1, 4), data, grid, ())


def test_tensors_go_to_the_kernels_order_and_back():
    layout, x = layout_of(SHAPE, db.Scheme("e4m3", 4, "e8m0"), 1), torch.randn(SHAPE)
    moved = layout.to_kernel(x)
    assert moved.is_contiguous() and torch.equal(moved, x.movedim(1, -1))
    assert torch.equal(layout.from_kernel(moved), x)
    assert layout.arranged(SHAPE) == [3, 7, 11, 5]
    assert (layout.tiled_grid, layout.scale_shape(True), layout.scale_shape(False)) == (
        (3, 7, 11, 2),
        (3, 7, 512),
        (3, 2, 7, 11),
    )
    for other in torch.ones(3), torch.ones(1, 2, 3, 4, 5):
        assert layout.to_kernel(other) is other and layout.from_kernel(other) is other


def test_the_job_has_each_field_in_its_place():
    job = layout_of(SHAPE, TILES, (2, 3)).job(TILES, "given", find_global=False, swizzled=True)
    assert job == Job(
        "int4",
        bits=4,
        batch=15,
        rows=7,
        columns=11,
        block_rows=3,
        block_columns=4,
        scale="float32",
        rule="given",
        find_global=False,
        saturate=True,
        swizzled=True,
    )


def test_one_scale_spans_all_but_the_batch_axes():
    assert block_extents(SHAPE, PRESETS["fp8"], 3) == [-1, -1, -1, -1]
    assert block_extents(SHAPE, PRESETS["fp8"], 3, batch_dims=2) == [1, 1, -1, -1]
    assert block_extents((), PRESETS["fp8"], 0) == [-1]


@pytest.mark.parametrize(
    ("axis", "rank", "scheme", "expected"),
    [
        (-1, 0, "fp8", 0),
        (-3, 3, "mxfp8", 0),
        (np.int64(2), 3, "mxfp8", 2),
        ([-2], 5, "mxfp8", 3),
        ((3, -3, 2), 4, "fp8_row", (3, 1, 2)),
        (-1, 1, "fp8_block", 0),
        (-1, 2, "fp8_block", (0, 1)),
        (-1, 5, "fp8_block", (3, 4)),
        (0, 5, "fp8_block", (4, 0)),
        (3, 5, "fp8_block", (4, 3)),
        ((2, 0), 5, "fp8_block", (2, 0)),
    ],
)
def test_axes_are_counted_from_0_and_a_tile_gets_two(axis, rank, scheme, expected):
    assert normalize_axis(axis, rank, PRESETS[scheme]) == expected


@pytest.mark.parametrize("axis", [3, 4, -4, (), (0, -3), (0, 3), 1.0, None, "0"], ids=str)
def test_axes_are_distinct_and_in_range(axis):
    with pytest.raises(db.ArgumentError, match="does not name distinct axes of a 3-D tensor"):
        normalize_axis(axis, 3, PRESETS["fp8_row"])


@pytest.mark.parametrize(("scheme", "axis"), [("fp8", (0, 1)), ("fp8_block", (0, 1, 2))])
def test_only_a_row_spans_more_axes_than_its_block_has(scheme, axis):
    with pytest.raises(db.ArgumentError, match="do not span"):
        normalize_axis(axis, 3, PRESETS[scheme])


@pytest.mark.parametrize("batch_dims", [-1, 3, True, 1.0])
def test_batch_axes_end_before_the_first_quantized_one(batch_dims):
    for count in 0, 1, 2:
        check_batch_dims(count, (3, 2))
    with pytest.raises(db.ArgumentError, match=f"from 0 to 2, not {batch_dims}"):
        check_batch_dims(batch_dims, (3, 2))


@pytest.mark.parametrize(
    ("swizzle", "shape", "axis", "expected"),
    [
        (True, (64,), 0, 0),
        (True, (7, 15, 64), 2, 1),
        (True, (8, 15, 64), 2, 0),
        (True, (8, 16, 64), 2, 1),
        (True, (8, 17, 64), 2, 1),
        (True, (3, 3, 1, 64), 3, 0),
        (True, (3, 64, 2, 5), 1, 2),
        (" Rows", (3, 200, 64), 2, 0),
    ],
)
def test_matrices_are_tiled_apart_unless_they_are_many_and_short(swizzle, shape, axis, expected):
    assert tile_batch_dims_for(swizzle, shape, PRESETS["mxfp8"], axis) == expected


def test_only_8_bit_scales_of_fixed_blocks_along_one_axis_swizzle():
    blocks = [32, 1, (), -1, (4, 4)]
    assert [module.can_swizzle(db.Scheme("fp4", block, "e8m0")) for block in blocks] == [
        True,
        True,
        False,
        False,
        False,
    ]
    assert not module.can_swizzle(PRESETS["fp8_group"])
    for word in "columns", "tiles":
        with pytest.raises(db.ArgumentError, match='True, False or "rows"'):
            tile_batch_dims_for(word, (4, 32), PRESETS["mxfp8"], 1)
