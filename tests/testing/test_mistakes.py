"""Each usual mistake is named. They are made here, on the bytes."""

import numpy as np
import pytest
import torch
from mismatches import cause_of, product, spread

import dtype_bridge as db
from dtype_bridge import testing
from dtype_bridge.testing import mistakes
from dtype_bridge.testing.exact import reading_of

M, N, K = 256, 256, 544


def with_parts(q, **parts):
    fields = {"data": q.data, "scale": q.scale, "global_scale": q.global_scale} | parts
    return db.QuantizedTensor(scheme=q.scheme, shape=q.shape, **fields)


def filled(scales, size):
    """What a kernel finds in and after a buffer."""
    flat = scales.view(torch.uint8).flatten()
    return torch.cat([flat, torch.full((size,), 120, dtype=torch.uint8)])[:size]


def as_tiles(q, scales):
    return with_parts(q, scale=filled(scales, q.scales_as("128x4").numel()), swizzled=True)


def swapped_nibbles(q):
    codes = q.data.view(torch.uint8)
    return with_parts(q, data=codes >> 4 | codes << 4)


MISTAKES = {
    "plain_scales_read_as_tiles": lambda q: as_tiles(q, q.scale),
    "tiles_read_as_plain": lambda q: with_parts(
        q, scale=filled(q.scales_as("128x4"), q.scale.numel()).view(q.scale.shape)
    ),
    "wrong_tile_size": lambda q: as_tiles(q, q.scales_as("8x4")),
    "nibbles_swapped": swapped_nibbles,
    "global_scale_dropped": lambda q: with_parts(q, global_scale=1.0),
    "global_scale_inverted": lambda q: with_parts(q, global_scale=1 / q.global_scale),
    "e8m0_bias": lambda q: with_parts(q, scale=q.scale.view(torch.uint8) + 1),
}


def scheme_for(cause):
    return "mxfp4" if cause == "e8m0_bias" else "nvfp4"


@pytest.mark.slow
@pytest.mark.parametrize("cause", MISTAKES)
@pytest.mark.parametrize(
    ("where", "sizes"), [("a", (M, N, K)), ("b", (200, 200, 288)), ("ab", (200, 200, 288))]
)
def test_a_mistake_in_reading_an_operand_is_named(cause, where, sizes):
    a, b = testing.operands(scheme_for(cause), *sizes)
    left = MISTAKES[cause](a) if "a" in where else a
    right = MISTAKES[cause](b.mT) if "b" in where else b.mT
    if (cause, where) == ("nibbles_swapped", "ab"):  # The same pairs meet.
        testing.assert_product(product(left, right), a, b)
    else:
        assert cause_of(testing.assert_product, product(left, right), a, b) == cause


def test_a_read_past_a_small_buffer_is_named_if_zeros_lie_there():
    a, b = testing.operands("nvfp4", 16, 16, K)
    memory = torch.zeros_like(a.scales_as("128x4").view(torch.uint8))
    memory[: a.scale.numel()] = a.scale.view(torch.uint8).flatten()
    c = product(as_tiles(a, memory), b.mT)
    assert cause_of(testing.assert_product, c, a, b) == "plain_scales_read_as_tiles"


@pytest.mark.parametrize("rows", [M, 128])
def test_exchanged_scales_are_named(rows):
    a, b = testing.operands("mxfp8", rows, N, K)
    c = product(as_tiles(a, b.scales_as("128x4")), as_tiles(b.mT, a.scales_as("128x4")))
    assert cause_of(testing.assert_product, c, a, b) == "scales_exchanged"


@pytest.mark.parametrize(("depth", "summed"), [(544, 512), (512, 384), (512, 256), (4128, 4096)])
def test_a_dropped_end_of_k_is_named(depth, summed):
    a, b = testing.operands("nvfp4", 64, 64, depth)
    c = product(a[:, :summed], b.mT[:, :summed])
    assert cause_of(testing.assert_product, c, a, b) == "k_tail_dropped"


def test_a_mistake_is_named_in_a_batch_with_a_plain_operand():
    x, (_, b) = torch.randn(3, 5, K), testing.operands("nvfp4", 1, N, K)
    c = x @ swapped_nibbles(b.mT).dequantize().mT
    assert cause_of(testing.assert_product, c, x, b) == "nibbles_swapped"


@pytest.mark.parametrize("cause", [cause for cause in MISTAKES if cause != "global_scale_dropped"])
def test_a_quantizers_mistake_is_named(cause):
    x = spread(M, K)
    right = db.quantize(x, scheme_for(cause))
    wrong = MISTAKES[cause](right)
    assert cause_of(testing.assert_quantized, wrong, x) == cause
    assert cause_of(testing.assert_equal, wrong, right) == cause


def test_a_quantizer_that_leaves_the_global_scale_out_is_named():
    x = spread(M, K)
    wrong = with_parts(db.quantize(x, "nvfp4", global_scale=1.0), global_scale=0.01)
    assert cause_of(testing.assert_quantized, wrong, x) == "global_scale_dropped"


def buffer_of(q, layout):
    """The scales as they lie in memory, by our quantizer's own layouts."""
    if layout == "plain":
        return q.scale.float().flatten().numpy()
    if layout == "padded":
        rows, blocks = q.scale.shape[-2:]
        padding = 0, -blocks % 4, 0, -rows % 128
        return torch.nn.functional.pad(q.scale.float(), padding).flatten().numpy()
    return q.scales_as(layout).float().flatten().numpy()


@pytest.mark.parametrize("layout", ["plain", "padded", "8x4", "128x4"])
@pytest.mark.parametrize("shape", [(137, 80), (3, 11, 144)])
def test_each_scale_is_looked_for_where_its_layout_puts_it(layout, shape):
    q = db.quantize(torch.randn(shape) * torch.rand(shape).pow(8), "nvfp4")
    memory, buffer = buffer_of(q, layout), mistakes._buffer(layout, tuple(q.scale.shape))
    assert buffer.size == len(memory)
    assert np.array_equal(memory[buffer.offsets], q.scale.float().numpy())


def misread(cause, q, undo=False):
    return [reading.values() for reading in mistakes.MISREADINGS[cause](reading_of(q), undo)]


def test_a_tensors_only_scale_can_be_dropped_or_inverted():
    q = db.quantize(torch.tensor([[3.0, -6.0, 9.0]]), "int8", scale=3.0)
    assert [x.tolist() for x in misread("global_scale_dropped", q)] == [[[1, -2, 3]]]
    (inverted,) = misread("global_scale_inverted", q)
    assert inverted[0].tolist() == pytest.approx([1 / 3, -2 / 3, 1])


def test_a_wrong_bias_doubles_or_halves():
    q = db.quantize(torch.tensor([[48.0, -16.0]]), "mxfp4")
    assert [x.tolist() for x in misread("e8m0_bias", q)] == [[[96, -32]], [[24, -8]]]


def test_the_last_code_of_an_odd_row_is_swapped_with_the_padding():
    q = db.quantize(torch.tensor([[1.0, 2.0, 3.0, 4.0, 6.0]]), "mxfp4")
    assert [x.tolist() for x in misread("nibbles_swapped", q)] == [[[2, 1, 4, 3, 0]]]


@pytest.mark.parametrize(
    ("scheme", "possible"),
    [
        ("fp8", {"global_scale_dropped", "global_scale_inverted"}),
        ("fp8_row", {"plain_scales_read_as_tiles", "tiles_read_as_plain", "wrong_tile_size"}),
        (
            "mxfp8",
            {"e8m0_bias", "plain_scales_read_as_tiles", "tiles_read_as_plain", "wrong_tile_size"},
        ),
        ("nvfp4", set(mistakes.MISREADINGS) - {"e8m0_bias"}),
    ],
)
def test_only_the_mistakes_that_a_scheme_allows_are_tried(scheme, possible):
    q = db.quantize(torch.randn(1, 32), scheme)
    assert {cause for cause in mistakes.MISREADINGS if misread(cause, q)} == possible


def test_what_is_read_past_the_buffer_is_unknown_or_zero():
    q = db.quantize(torch.tensor([[6.0] * 32, [12.0] * 32]), "mxfp4")
    unknown, zeros, *_ = misread("plain_scales_read_as_tiles", q)
    assert unknown[1].isnan().all() and zeros[:, 0].tolist() == [6, 0]
    in_padding = misread("tiles_read_as_plain", q)[0]
    assert in_padding[:, 0].tolist() == [6, 0]


@pytest.mark.parametrize(
    ("schemes", "count"),
    [("mxfp8 mxfp4", 2), ("mxfp4 nvfp4", 0), ("fp8 fp8_row", 0), ("fp8_row fp8", 0)],
)
def test_only_block_scales_of_one_type_can_be_exchanged(schemes, count):
    a, b = (reading_of(db.quantize(torch.randn(3, 32), scheme)) for scheme in schemes.split())
    assert len(list(mistakes.with_scales_of(a, b))) == count


@pytest.mark.parametrize(
    ("depth", "ends"),
    [
        (1024, [1008, 992, 960, 896, 768, 512]),
        (545, [544, 512, 272]),
        (17, [16, 8]),
        (3, [1]),
        (1, []),
    ],
)
def test_a_sum_may_lack_its_last_tile_or_half(depth, ends):
    assert mistakes.shortened_depths(depth) == ends
