"""The buffers of the tensors that a user's graph declares."""

import math

import cudnn
import numpy
import pytest
import torch
from user_graphs import BF16, node, reference_of, tensor

import dtype_bridge as db
from dtype_bridge.graphs.custom import declared

CPU, FP4 = torch.device("cpu"), torch.float4_e2m1fn_x2
OFFSETS = tensor((3,), "int32")


def ragged(strides=(560, 8, 24, 1), dims=(2, 3, 7, 8)):
    return tensor(dims, "float32", strides, ragged_offsets=OFFSETS)


def strided(shape, strides, dtype=torch.float32):
    return torch.empty_strided(shape, strides, dtype=dtype)


@pytest.mark.parametrize(
    ("dims", "strides", "axis"),
    [((3, 5, 4), (20, 1, 5), 1), ((1, 6, 1), (1, 1, 1), 1), ((9, 4, 1), (4, 1, 1), 1),
     ((9, 7, 4), (0, 4, 1), 2), ((9, 2), (2, 1), 1)],
)  # fmt: skip
def test_codes_are_packed_along_the_longest_axis_with_unit_stride(dims, strides, axis):
    assert declared.packed_axis(tensor(dims, strides=strides)) == axis


@pytest.mark.parametrize(
    ("dims", "strides"),
    [
        ((3, 5), (5, 1)), ((3, 5), (4, 1)), ((3, 5), (1, 3)), ((3, 5), (1, 2)), ((2, 5), (0, 1)),
        ((1, 5), (0, 1)), ((3, 4), (10, 3)), ((3, 4), (9, 3)), ((2, 3, 5), (19, 7, 1)),
        ((2, 3, 5), (18, 7, 1)), ((5, 2, 3), (1, 40, 9)), ((2, 6), (11, 2)), ((2, 6), (10, 2)),
    ],
)  # fmt: skip
def test_a_tensor_overlaps_itself_if_two_indexes_share_a_place(dims, strides):
    places = torch.arange(99).as_strided(dims, strides)
    expected = len(places.unique()) < places.numel()
    assert declared.overlaps_itself(tensor(dims, strides=strides)) == expected


def test_the_first_stride_of_a_ragged_tensor_does_not_count():
    assert not declared.overlaps_itself(ragged((0, 8, 24, 1)))
    assert declared.overlaps_itself(ragged((560, 0, 24, 1)))


BITS = tensor((3, 8), "bool", has_packed_bits=True)
TILES = tensor((1, 4, 128), "e8m0", (512, 1, 4), reordering="F8_128x4")
E8M0 = torch.float8_e8m0fnu


@pytest.mark.parametrize(
    ("record", "given"),
    [
        (tensor((1, 3, 5), "float32", (99, 1, 3)), torch.empty(5, 3).T),
        (tensor((3, 5), "float32"), torch.empty(1, 3, 1, 5, requires_grad=True)),
        (tensor((1, 1), "float32"), torch.empty(())),
        (tensor((3, 10), "fp4"), torch.empty(3, 5, dtype=FP4)),
        (tensor((2, 1), "fp4", (1, 2)), torch.empty(1, 1, dtype=FP4)),
        (tensor((1, 2), "fp4"), torch.empty(1, 1, dtype=FP4)),
        (tensor((1, 3, 10), "fp4"), torch.empty(3, 5, dtype=FP4)),
        (tensor((3, 32), "e4m3"), db.quantize(torch.ones(3, 32), "mxfp8")),
        (tensor((1,), "float32", by_value=True), torch.empty(2)[1:]),
        (tensor((4,), "float32"), torch.empty(8)[4:]),
        (BITS, torch.empty(3, dtype=torch.uint8)),
        (BITS, torch.empty(24, dtype=torch.uint8)),
        (TILES, torch.empty(32, 16, dtype=E8M0)),
        (TILES, torch.empty(128, 4, dtype=E8M0).T),
        (ragged(), torch.empty(11, 3, 8)),
        (ragged(), strided((2, 3, 7, 8), (560, 8, 24, 1))),
        (ragged((999, 16, 47, 2)), strided((11, 3, 8), (47, 16, 2))),
    ],
)
def test_a_buffer_with_the_declared_memory_is_bound_as_it_is(record, given):
    found = declared.checked(record, given)
    assert found.data_ptr() == given.data.data_ptr() and not found.requires_grad


@pytest.mark.parametrize(
    ("record", "given"),
    [
        (tensor((3, 5), "float32"), torch.empty(3, 5).half()),
        (tensor((3, 5), "float16"), torch.empty(3, 5)),
        (tensor((3, 5), "float32"), torch.empty(5, 3).T),
        (tensor((3, 5), "float32"), torch.empty(2, 5)),
        (tensor((3, 5), "float32"), torch.empty(4, 5)),
        (tensor((2, 5), "float32"), torch.empty(5)),
        (tensor((3, 5), "float32"), torch.empty(())),
        (tensor((2, 3, 7, 8), "float32", (560, 8, 24, 1)), torch.empty(11, 3, 8)),
        (BITS, torch.empty(2, dtype=torch.uint8)),
        (tensor((25,), "bool", has_packed_bits=True), torch.empty(3, dtype=torch.uint8)),
        (BITS, torch.empty(6, dtype=torch.uint8)[::2]),
        (BITS, torch.empty(3, 8, dtype=torch.bool)),
        (TILES, torch.empty(511, dtype=E8M0)),
        (TILES, torch.empty(513, dtype=E8M0)),
        (TILES, torch.empty(16, 32, dtype=E8M0).T),
        (ragged(), torch.empty(11, 4, 8)),
        (ragged(), torch.empty(11, 2, 8)),
        (ragged((999, 16, 46, 2)), strided((11, 3, 8), (46, 16, 2))),
        (ragged((168, 56, 8, 1)), strided((11, 3, 8), (8, 56, 1))),
        (ragged((21, 7, 1), (2, 3, 7)), torch.empty(11, 7)),
        (ragged((210, 70, 10, 2, 1), (2, 3, 7, 5, 2)), torch.empty(11, 7)),
    ],
)
def test_a_buffer_of_another_type_or_layout_is_refused(record, given):
    with pytest.raises(db.ArgumentError, match="t was declared as") as caught:
        declared.checked(record, given)
    assert ("eight to a byte" in str(caught.value)) == record.has_packed_bits


def test_a_refusal_gives_both_layouts():
    message = r"float32\[3, 5\] with strides \[5, 1\], but is int8\[3, 5\] with strides \[1, 3\]"
    with pytest.raises(db.ArgumentError, match=message):
        declared.checked(tensor((3, 5), "float32"), torch.empty(5, 3, dtype=torch.int8).T)


def test_a_buffer_off_a_multiple_of_16_bytes_is_refused():
    with pytest.raises(db.ArgumentError, match="not aligned to 16 bytes"):
        declared.checked(tensor((4,), "float32"), torch.empty(6)[2:])


@pytest.mark.parametrize(
    ("record", "tokens", "dtype", "shape", "strides"),
    [
        (tensor((3, 5), "bfloat16", (1, 4)), None, BF16, (3, 5), (1, 4)),
        (tensor((3, 5), "e4m3", (14, 2)), None, torch.float8_e4m3fn, (3, 5), (14, 2)),
        (tensor((3, 7, 5), "fp4", (60, 1, 10)), None, FP4, (3, 4, 5), (30, 1, 5)),
        (tensor((3, 12), "int2"), None, torch.uint8, (3, 3), (3, 1)),
        (tensor((3, 8), "bool", has_packed_bits=True), None, torch.uint8, (3,), (1,)),
        (tensor((5, 5), "bool", has_packed_bits=True), None, torch.uint8, (4,), (1,)),
        (tensor((2, 3, 7, 8), "float32"), 11, torch.float32, (2, 3, 7, 8), (168, 56, 8, 1)),
        (ragged(), 11, torch.float32, (11, 3, 8), (24, 8, 1)),
        (ragged(), None, torch.float32, (14, 3, 8), (24, 8, 1)),
        (ragged((168, 56, 8, 1)), 11, torch.float32, (2, 3, 7, 8), (168, 56, 8, 1)),
        (ragged((21, 7, 1), (2, 3, 7)), 11, torch.float32, (2, 3, 7), (21, 7, 1)),
        (
            ragged((12, 6, 2, 2, 1), (2, 2, 3, 1, 2)),
            11,
            torch.float32,
            (2, 2, 3, 1, 2),
            (12, 6, 2, 2, 1),
        ),
    ],
)
def test_a_new_buffer_has_the_declared_layout_in_torchs_units(
    record, tokens, dtype, shape, strides
):
    found = declared.allocated(record, CPU, tokens)
    assert (found.dtype, found.shape, found.stride()) == (dtype, shape, strides)


def test_packed_bits_have_room_for_a_byte_each():
    assert declared.allocated(BITS, CPU).untyped_storage().nbytes() == 24


@pytest.mark.parametrize(
    ("kind", "mode", "port", "dtype", "reordering", "start"),
    [
        ("REDUCTION", "MIN", "OUT_0", torch.float32, None, math.inf),
        ("REDUCTION", "MAX", "OUT_0", BF16, None, -math.inf),
        ("REDUCTION", "MIN", "OUT_0", torch.int32, None, 2**31 - 1),
        ("REDUCTION", "MAX", "OUT_0", torch.int8, None, -128),
        ("REDUCTION", "MUL", "OUT_0", torch.int32, None, 1),
        ("REDUCTION", "MUL_NO_ZEROS", "OUT_0", torch.float32, None, 1),
        ("REDUCTION", "ADD", "OUT_0", torch.float32, None, 0),
        ("SDPA_FP8", None, "Amax_O", torch.float32, None, 0),
        ("BLOCK_SCALE_QUANTIZE", None, "scale", torch.float8_e4m3fn, "F8_128x4", 0),
        ("BLOCK_SCALE_QUANTIZE", None, "scale", torch.float8_e4m3fn, None, 7),
        ("SDPA", "MAX", "O", torch.float32, None, 7),
        ("POINTWISE", "MIN", "OUT_0", torch.float32, None, 7),
    ],
    ids=str,
)
def test_an_output_starts_as_what_cudnn_can_combine_its_result_with(
    kind, mode, port, dtype, reordering, start
):
    buffer, output = torch.full((2,), 7).to(dtype), tensor((2,), dtype, reordering=reordering)
    maker = node(kind, outputs={"amax_other": tensor(), port: output}, mode=mode)
    declared.prepare_output(buffer, output, maker)
    assert buffer.double().tolist() == [start] * 2


@pytest.mark.driver
def test_a_norms_mask_comes_packed():
    graph, x = db.pygraph("h100"), torch.randn(4, 64, 1, 1).to(BF16)
    given = {
        "x": x,
        "scale": torch.ones_like(x[:1]),
        "bias": torch.zeros_like(x[:1]),
        "eps": torch.zeros(1, 1, 1, 1),
    }
    *ports, zero = (
        db.cudnn_tensor(graph, t, name, is_pass_by_value=name == "eps") for name, t in given.items()
    )
    y, *_ = graph.layernorm(*ports, zero, cudnn.norm_forward_phase.INFERENCE)
    db.cudnn_output(graph, graph.cmp_gt(y, zero), "mask", "bool")
    is_positive = (x.double() > x.double().mean(1, keepdim=True)).flatten().numpy()
    assert (
        reference_of(graph)(**given)["mask"].tolist()
        == numpy.packbits(is_positive, bitorder="little").tolist()
    )
