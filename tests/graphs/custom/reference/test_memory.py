"""Reading, writing and rounding as cuDNN would, against ml_dtypes, torch and plain indexing."""

import math

import ml_dtypes
import numpy
import pytest
import torch
from torch.nn import functional
from user_graphs import F64, doubles, equal, randn, tensor

import dtype_bridge as db
from dtype_bridge.graphs.custom.reference import memory

NAN, INF = math.nan, math.inf
TILES = {"reordering": "F8_128x4"}


def as_bytes(*numbers):
    return torch.tensor(numbers, dtype=torch.uint8)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "bfloat16"])
def test_floats_round_to_nearest_even_down_to_the_subnormals(name):
    dtype, record = getattr(ml_dtypes, name), db.info(name)
    codes = numpy.arange(2**record.bits, dtype=f"u{numpy.dtype(dtype).itemsize}")
    with numpy.errstate(invalid="ignore"):
        values = numpy.unique(codes.view(dtype).astype(numpy.float64))
    values = values[numpy.isfinite(values)]
    x = numpy.concatenate([values[:-1] + share * numpy.diff(values) for share in (0.25, 0.5, 0.75)])
    x = numpy.concatenate([x, values])
    expected = x.astype(dtype).astype(numpy.float64)
    equal(memory.rounded(torch.from_numpy(x), record), torch.from_numpy(expected))


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("float16", [65519, 65520, -1e9, NAN], [65504, INF, -INF, NAN]),
        ("float8_e5m2", [1e9, -INF, NAN], [57344, -57344, NAN]),
        ("float4_e2m1fn", [7.5, -99], [6, -6]),
        ("int8", [0.5, 1.5, -2.6, 200, -200], [0, 2, -3, 127, -128]),
        ("int32", [2.5, 1e12], [2, 2**31 - 1]),
        ("bool", [0, -1, 0.25, 1, NAN], [0, 1, 1, 1, NAN]),
        ("float32", [1 + 2**-24, 1 + 3 * 2**-24], [1, 1 + 2**-22]),
        ("float64", [1 + 2**-52, 5e-324, INF], [1 + 2**-52, 5e-324, INF]),
    ],
)
def test_narrow_types_saturate_and_wide_floats_overflow(name, x, expected):
    equal(memory.rounded(doubles(x), db.info(name)), doubles(expected))


# A type, some bytes, and the values that they hold.
STORED = [
    (tensor((6,), "fp4"), [0x21, 0xF7, 0x0A], [0.5, 1, 6, -6, -1, 0]),
    (tensor((4,), "int4"), [0x87, 0x1F], [7, -8, -1, 1]),
    (tensor((4,), "e4m3"), [0x38, 0xFE, 0x01, 0x7F], [1, -448, 2**-9, NAN]),
    (tensor((4,), "e5m2"), [0x3C, 0xFB, 0x7B, 0x7D], [1, -57344, 57344, NAN]),
    (tensor((3,), "e8m0"), [0, 130, 255], [2**-127, 8, NAN]),
    (tensor((3,), "int8"), [3, 128, 255], [3, -128, -1]),
    (tensor((3,), "bool"), [1, 0, 1], [1, 0, 1]),
    (tensor((9,), "bool", has_packed_bits=True), [0b10000110, 1], [0, 1, 1, 0, 0, 0, 0, 1, 1]),
    (tensor((2,), "bfloat16"), [0x80, 0x3F, 0x40, 0xC0, 0], [1, -3]),
    (tensor((1,), "int32"), [0xFE, 0xFF, 0xFF, 0xFF, 0, 0, 0], [-2]),
    (tensor((1,), "float64"), [0, 0, 0, 0, 0, 0, 0xF8, 0x3F], [1.5]),
]


@pytest.mark.parametrize(("declared", "raw", "values"), STORED)
def test_bytes_are_read_and_written_in_the_declared_type(declared, raw, values):
    equal(memory.read(as_bytes(*raw), declared, None), doubles(values))
    buffer = torch.zeros(len(raw), dtype=torch.uint8)
    memory.write(buffer, declared, None, doubles(values))
    assert buffer.tolist() == raw


@pytest.mark.parametrize(
    ("name", "expected"), [("fp4", 6), ("int8", 127), ("int32", 0), ("bool", 0), ("float16", NAN)]
)
def test_nan_is_written_as_a_number_where_the_type_has_none(name, expected):
    buffer, declared = torch.ones(4, dtype=torch.uint8), tensor((1,), name)
    memory.write(buffer, declared, None, doubles([NAN]))
    equal(memory.read(buffer, declared, None), doubles([expected]))


def test_a_type_that_numpy_lacks_is_named():
    with pytest.raises(db.UnsupportedGraphError, match="does not read int3"):
        memory.read(as_bytes(0), tensor((1,), "int3"), None)


def test_a_buffer_is_an_address_whatever_its_own_shape_and_type():
    whole = torch.arange(40, dtype=torch.int16)
    buffer, declared = whole.view(torch.int32)[3:4], tensor((3, 2), "int16", strides=(1, 7))
    assert memory.read(buffer, declared, None).tolist() == [[6, 13], [7, 14], [8, 15]]
    memory.write(buffer, declared, None, doubles([[-1], [-2]]))
    assert whole.tolist() == [*range(6), -1, -2, *range(8, 40)]


def test_writing_one_nibble_keeps_the_other():
    buffer = as_bytes(0x53, 0x64)
    memory.write(buffer, tensor((2,), "int4", strides=(3,)), None, doubles([-1, 2]))
    assert buffer.tolist() == [0x5F, 0x24]


def test_a_tensor_may_reach_the_end_of_its_buffer_and_no_further():
    declared = tensor((3, 4), "float32", strides=(7, 2))
    assert memory.read(torch.arange(21.0), declared, None)[2, 3] == 20
    with pytest.raises(db.ArgumentError, match="reaches over 21 elements, and its buffer has 20"):
        memory.read(torch.zeros(20), declared, None)


def unswizzled(flat, rows, columns):
    """As NVIDIA's documentation has it: tiles in row order, each [32, 4 bands of rows, 4]."""
    tiles = flat.view(-1, rows // 128, columns // 4, 32, 4, 4)
    return tiles.permute(0, 1, 4, 3, 2, 5).reshape(-1, rows, columns)


@pytest.mark.parametrize(("rows", "columns"), [(384, 12), (128, 4), (256, 20)])
def test_swizzled_scales_are_read_in_either_orientation(rows, columns):
    flat = torch.arange(6.0 * rows * columns)
    expected = unswizzled(flat, rows, columns).view(2, 3, rows, columns)
    for view in expected, expected.mT:
        declared = tensor(view.shape, "float32", strides=view.stride(), **TILES)
        equal(memory.read(flat, declared, None), view.double())


def test_the_scales_of_v_are_tiled_as_one_matrix_over_all_heads():
    flat = torch.arange(256.0 * 60)
    declared = tensor((3, 5, 4, 256), "float32", tiles_span_heads=True, **TILES)
    expected = unswizzled(flat, 256, 60)[0].T.reshape(3, 5, 4, 256)
    equal(memory.read(flat, declared, None), expected.double())


def test_writing_swizzled_scales_leaves_their_padding():
    flat, values = torch.full((256 * 8,), -1.0), torch.arange(650.0).view(1, 130, 5)
    memory.write(flat, tensor((1, 256, 8), "float32", **TILES), None, values.double())
    equal(unswizzled(flat, 256, 8), functional.pad(values, (0, 3, 0, 126), value=-1))


@pytest.mark.parametrize(
    ("dims", "strides"),
    [((1, 127, 4), None), ((1, 192, 4), None), ((1, 128, 6), None), ((1, 128, 4), (1024, 8, 1)),
     ((1, 128, 8), (1024, 4, 1)), ((1, 128, 4), (1024, 4, 2))],
)  # fmt: skip
def test_swizzled_scales_that_are_not_whole_dense_tiles_are_refused(dims, strides):
    with pytest.raises(db.ArgumentError, match="not whole, dense tiles"):
        memory.read(torch.zeros(9999), tensor(dims, "float32", strides, **TILES), None)


@pytest.mark.parametrize("reordering", ["F16x16", "INT8x32"])
def test_another_reordering_is_named(reordering):
    with pytest.raises(db.UnsupportedGraphError, match=f"the reordering {reordering} of t"):
        memory.read(torch.zeros(512), tensor((1, 128, 4), "float32", reordering=reordering), None)


# Sequences of 2, 0 and 3 tokens after one that is unused. A token is 2 heads of 5 values.
RAGGED = tensor((3, 2, 4, 5), "float32", strides=(999, 5, 10, 1), ragged_multiplier=10)
OFFSETS = doubles([1, 3, 3, 6]).view(4, 1, 1, 1)


def test_a_ragged_tensor_holds_its_tokens_and_is_nan_past_them():
    tokens = torch.arange(60.0).view(6, 2, 5)
    expected = torch.full((3, 2, 4, 5), NAN, dtype=F64)
    expected[0, :, :2], expected[2, :, :3] = tokens[1:3].transpose(0, 1), tokens[3:].transpose(0, 1)
    equal(memory.read(tokens, RAGGED, OFFSETS), expected)
    buffer = torch.full((6, 2, 5), -1.0)
    memory.write(buffer, RAGGED, OFFSETS, expected)
    equal(buffer, torch.cat([torch.full((1, 2, 5), -1.0), tokens[1:]]))


def test_a_ragged_tensor_with_no_tokens_needs_one_element():
    assert memory.read(torch.zeros(1), RAGGED, doubles([0, 0, 0, 0])).isnan().all()
    buffer = torch.zeros(1)
    memory.write(buffer, RAGGED, doubles([0, 0, 0, 0]), randn(3, 2, 4, 5))
    assert buffer == 0


def test_tokens_past_the_end_of_the_buffer_are_refused():
    with pytest.raises(db.ArgumentError, match="reaches over 60 elements, and its buffer has 59"):
        memory.read(torch.zeros(59), RAGGED, OFFSETS)
    with pytest.raises(db.ArgumentError, match="reaches over 60 elements, and its buffer has 59"):
        memory.write(torch.zeros(59), RAGGED, OFFSETS, randn(3, 2, 4, 5))


@pytest.mark.parametrize("offsets", [[0, 1, 2], [0, 1, 2, 3, 4], [-1, 1, 2, 3], [0, 2, 1, 3]])
def test_offsets_that_do_not_rise_from_zero_for_each_sequence_are_refused(offsets):
    declared = tensor((3, 1, 4, 1), "float32")
    with pytest.raises(db.ArgumentError, match="offsets of t are 4 that rise from 0 up"):
        memory.read(torch.zeros(60), declared, doubles(offsets))
