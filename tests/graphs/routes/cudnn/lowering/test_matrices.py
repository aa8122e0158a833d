"""An operand as [batch, rows, K]: its port, and when its codes and scales are copied."""

import pytest
import torch
from cases import BF16
from route_problems import varied

import dtype_bridge as db
from dtype_bridge.graphs.routes.cudnn.description import Port
from dtype_bridge.graphs.routes.cudnn.lowering.matrices import (
    Side,
    matrix_port,
    transposed,
    vector_layout,
)
from dtype_bridge.graphs.routes.cudnn.staging import staged_at


def strided(shape, strides, offset=0, dtype=torch.uint8):
    memory = torch.randint(1, 100, (4096,), dtype=torch.uint8).to(dtype)
    return memory.as_strided(shape, strides, offset)


def side_of(x, k_axis=-1, batch=None):
    return Side("x", staged_at(0, x), k_axis, batch)


@pytest.mark.parametrize(
    ("shape", "given", "declared"),
    [
        ((2, 3, 5), (40, 8, 1), (40, 8, 1)),
        ((2, 3, 5), (40, 1, 4), (40, 1, 4)),
        ((2, 2, 2), (40, 9, 3), (40, 9, 3)),
        ((1, 3, 5), (99, 8, 1), (24, 8, 1)),
        ((1, 3, 5), (99, 1, 4), (20, 1, 4)),
        ((2, 3, 1), (40, 8, 99), (40, 8, 1)),
        ((2, 1, 5), (40, 99, 1), (40, 5, 1)),
        ((1, 1, 5), (99, 99, 3), (15, 1, 3)),
        ((1, 1, 5), (99, 99, 0), (1, 1, 0)),
        ((1, 1, 1), (99, 99, 99), (1, 1, 1)),
    ],
)
def test_axes_of_size_one_get_the_strides_of_a_dense_matrix(shape, given, declared):
    assert matrix_port("x", "int8", strided(shape, given)) == Port("x", "int8", shape, declared)


@pytest.mark.parametrize(
    ("dtype", "holder", "shape", "strides"),
    [
        ("float4_e2m1fn", torch.uint8, (2, 3, 10), (80, 16, 1)),
        ("int4", torch.int32, (2, 3, 40), (320, 64, 1)),
        ("float32", torch.float32, (2, 3, 5), (40, 8, 1)),
    ],
)
def test_a_port_counts_values_where_torch_counts_their_holders(dtype, holder, shape, strides):
    port = matrix_port("x", dtype, strided((2, 3, 5), (40, 8, 1), dtype=holder))
    assert (port.shape, port.strides) == (shape, strides)
    assert {type(size) for size in port.shape} == {int}


def test_a_transposed_port_swaps_its_last_two_axes():
    assert transposed(Port("x", "", (2, 3, 5), (40, 8, 1))) == Port("x", "", (2, 5, 3), (40, 1, 8))


@pytest.mark.parametrize(
    ("shape", "given", "declared"),
    [
        ((2, 1, 5), (5, 1, 1), (5, 5, 1)),
        ((2, 5, 1), (5, 1, 5), (5, 1, 1)),
        ((1, 3, 2), (6, 1, 3), (6, 1, 3)),
    ],
)
def test_only_a_row_or_a_column_is_declared_row_major(shape, given, declared):
    assert vector_layout(Port("x", "", shape, given)).strides == declared


@pytest.mark.parametrize(
    ("shape", "is_batched"),
    [
        ((5,), False),
        ((3, 5), False),
        ((1, 1, 3, 5), False),
        ((2, 1, 5), True),
        ((3, 1, 1, 5), True),
    ],
)
def test_a_side_is_batched_if_it_has_several_matrices(shape, is_batched):
    side = side_of(torch.ones(shape))
    assert (side.is_batched, side.depth, side.is_weight) == (is_batched, 5, False)


@pytest.mark.parametrize(
    ("scheme", "shape", "axis", "k_axis", "block"),
    [
        ("mxfp8", (64,), -1, -1, (1, 32)),
        ("mxfp8", (3, 5, 64), -1, -1, (1, 32)),
        ("mxfp8", (64, 5), 0, -2, (1, 32)),
        ("mxfp8", (64, 5), 0, -1, (32, 1)),
        (db.Scheme("e4m3", (3, 5)), (6, 10), -1, -2, (5, 3)),
        ("fp8", (3, 5, 8), -1, -1, (-1, -1)),
        ("mxfp8", (3, 5, 8), 0, -1, (0, 0)),
        ("fp8_row", (3, 5, 8), 0, -1, (0, 0)),
    ],
    ids=str,
)
def test_a_block_is_given_as_its_rows_and_its_k(scheme, shape, axis, k_axis, block):
    assert side_of(varied(scheme, *shape, axis=axis), k_axis).block() == block


@pytest.mark.parametrize(
    ("shape", "k_axis", "batch", "arrange"),
    [
        ((5,), -1, (), lambda t: t.view(1, 1, 5)),
        ((2, 3, 5), -1, None, lambda t: t.view(1, 6, 5)),
        ((2, 3, 5), -1, (2,), lambda t: t),
        ((3, 5), -2, (4,), lambda t: t.mT[None]),
        ((2, 1, 3, 5), -2, (2, 4), lambda t: t[:, 0].mT.repeat_interleave(4, 0)),
    ],
)
def test_an_operand_is_arranged_with_k_last_and_one_batch_axis(shape, k_axis, batch, arrange):
    x = torch.randn(shape)
    assert torch.equal(side_of(x, k_axis, batch).data().value([x]), arrange(x))


@pytest.mark.parametrize(
    ("dtype", "shape", "strides", "offset", "is_copied"),
    [
        (BF16, (3, 5), (5, 1), 0, False),
        (BF16, (3, 5), (7, 1), 8, False),
        (BF16, (3, 5), (1, 3), 24, False),
        (BF16, (3, 5), (1, 4), 0, False),
        (BF16, (3, 5), (4, 1), 0, True),
        (BF16, (3, 5), (1, 2), 0, True),
        (BF16, (3, 5), (10, 2), 0, True),
        (BF16, (3, 5), (2, 6), 0, True),
        (BF16, (3, 5), (0, 3), 0, True),
        (BF16, (3, 5), (5, 0), 0, True),
        (BF16, (3, 5), (5, 1), 4, True),
        (torch.int8, (3, 32), (32, 1), 0, False),
        (torch.int8, (3, 300), (304, 1), 0, False),
        (torch.int8, (3, 5), (48, 1), 32, False),
        (torch.int8, (3, 32), (32, 1), 1, True),
        (torch.int8, (3, 32), (33, 1), 0, True),
        (torch.int8, (16, 32), (40, 1), 0, True),
        (torch.int8, (3, 32), (16, 1), 0, True),
        (torch.int8, (3, 32), (64, 2), 0, True),
        (torch.int8, (3, 32), (64, 0), 0, True),
        (torch.int8, (16, 32), (1, 16), 0, True),
        (torch.int8, (2, 3, 32), (112, 32, 1), 0, False),
        (torch.int8, (2, 3, 32), (97, 32, 1), 0, True),
        (torch.int8, (2, 3, 32), (8, 32, 1), 0, True),
    ],
    ids=str,
)
def test_data_is_copied_only_if_cudnn_cannot_read_it(dtype, shape, strides, offset, is_copied):
    x = strided(shape, strides, offset, dtype)
    data = side_of(x, batch=shape[:-2]).data()
    assert data.is_copied == is_copied and (data.sample.is_contiguous() or not is_copied)
    assert torch.equal(data.value([x]).view(dtype).reshape(shape), x)


@pytest.mark.parametrize(
    ("kind", "depth", "multiple", "width"),
    [
        ("int8", 20, 16, 32),
        ("int8", 48, 16, 48),
        ("mxfp4", 70, 32, 48),
        ("mxfp4", 96, 32, 48),
        (BF16, 20, 16, 20),
    ],
)
def test_codes_are_padded_with_zeros_to_a_multiple_of_k(kind, depth, multiple, width):
    x = varied(kind, 3, depth)
    stored = x if kind == BF16 else x.data.view(torch.uint8)
    data = side_of(x).data(multiple).value([x])
    assert data.shape == (1, 3, width) and torch.equal(data[0, :, : stored.shape[1]], stored)
    assert not data[..., stored.shape[1] :].any()


def test_codes_whose_rows_are_aligned_are_padded_all_the_same():
    x = strided((3, 20), (32, 1), dtype=torch.int8)
    assert not side_of(x).data(16).value([x])[..., 20:].any()
    assert side_of(x).data(16).sample.shape == (1, 3, 32)


def test_an_upcast_side_has_the_values():
    q = varied("mxfp4", 3, 32)
    assert torch.equal(side_of(q).upcast(BF16).data().value([q])[0], q.dequantize(BF16))


@pytest.mark.parametrize(
    ("grid_shape", "k_axis", "batch", "expected"),
    [
        ((), -1, (2,), lambda grid: grid.view(1, 1, 1)),
        ((2, 3, 1), -1, (2,), lambda grid: grid),
        ((2, 3, 1), -1, None, lambda grid: grid.view(1, 6, 1)),
        ((2, 1, 5), -2, (2,), lambda grid: grid.view(2, 5, 1)),
        ((1, 3, 1), -1, (2,), lambda grid: grid.repeat(2, 1, 1)),
        ((2, 1, 1), -1, (2,), lambda grid: grid),
        ((2, 1, 1), -1, None, lambda grid: grid.repeat_interleave(3).view(1, 6, 1)),
    ],
)
def test_a_grid_becomes_a_column_with_as_few_rows_as_it_needs(grid_shape, k_axis, batch, expected):
    grid = torch.randn(grid_shape)
    column = side_of(torch.ones(2, 3, 5), k_axis, batch).column(staged_at(0, grid)).value([grid])
    assert column.is_contiguous() and torch.equal(column, expected(grid))


@pytest.mark.parametrize(
    ("shape", "swizzle", "batch", "port_shape", "is_copied"),
    [
        ((5, 160), True, None, (1, 128, 8), False),
        ((5, 160), False, None, (1, 128, 8), True),
        ((3, 5, 32), True, (3,), (3, 128, 4), False),
        ((3, 5, 32), True, None, (1, 128, 4), True),
        ((3, 129, 32), True, None, (1, 512, 4), True),
        ((3, 256, 32), True, None, (1, 768, 4), False),
        ((3, 5, 32), "rows", None, (1, 128, 4), False),
        ((2, 64, 32), "rows", (2,), (2, 128, 4), True),
    ],
)
def test_swizzled_scales_are_read_in_place_if_their_tiles_are_the_products(
    shape, swizzle, batch, port_shape, is_copied
):
    values = varied(torch.float32, *shape) * 2.0 ** torch.randint(-9, 9, (*shape[:-1], 1))
    q = db.quantize(values, "mxfp8", swizzle=swizzle)
    port, tiles = side_of(q, batch=batch).tiles(32)
    assert (port.name, port.dtype, port.shape, port.swizzled) == (
        "x.scale",
        "float8_e8m0fnu",
        port_shape,
        True,
    )
    assert tiles.is_copied == is_copied
    expected = db.quantize(values.view(port_shape[0], -1, shape[-1]), "mxfp8", swizzle=True).scale
    assert torch.equal(tiles.value([q]).flatten(), expected.view(torch.uint8).flatten())


@pytest.mark.parametrize(("block", "swizzle"), [((4, 64), False), (64, True)])
def test_the_scale_of_a_large_block_is_repeated_for_the_hardwares(block, swizzle):
    values = varied(torch.float32, 8, 128) * 2.0 ** torch.arange(8)[:, None]
    q = db.quantize(values, db.Scheme("e4m3", block, "e8m0"), swizzle=swizzle)
    plain = db.quantize(values, q.scheme).scale.view(torch.uint8)
    repeated = plain.repeat_interleave(8 // len(plain), 0).repeat_interleave(2, 1)
    assert torch.equal(side_of(q).tiles(32)[1].value([q]).flatten(), db.swizzle_scales(repeated))
