"""Each layout against its rule, written out index by index. test_cute_gemm.py has CUTLASS's."""

import itertools

import pytest
import torch
from helpers import raw

import dtype_bridge as db
from dtype_bridge import testing
from dtype_bridge.tensors.interop.scale_layouts import ScaledValues, layout_hint

UE8M0_GROUPS = db.Scheme("e4m3", 128, "e8m0")
UE8M0_BLOCKS = db.Scheme("e4m3", (128, 128), "e8m0")
SQUARE_NVFP4 = db.Scheme("e2m1", (16, 16), "e4m3", global_scale=True)
EIGHT_BIT = ["128x4", "atoms", "8x4", "padded", "mn_major"]
PAIRS = [
    *itertools.product(["nvfp4", "mxfp8", SQUARE_NVFP4], EIGHT_BIT),
    *itertools.product(["mxfp4", UE8M0_GROUPS, UE8M0_BLOCKS], ["mn_major_packed"]),
    *itertools.product(["fp8_group", "fp8_block", "int4_group"], ["padded", "mn_major"]),
]


def varied(scheme, shape, axis=-1, **options):
    x = torch.randn(shape) * torch.randn(shape).mul(3).exp2()
    return db.quantize(x, scheme, axis, **options)


def wrapped(q, scale, **options):
    return db.QuantizedTensor(
        q.data, scale, q.scheme, global_scale=q.global_scale, shape=q.shape, axis=q.axis, **options
    )


def cells(q):
    codes = q.scale.view(torch.uint8)
    return [
        (row, block, codes[row, block])
        for row in range(len(codes))
        for block in range(codes.shape[1])
    ]


@pytest.mark.parametrize(("scheme", "layout"), PAIRS, ids=str)
def test_what_is_written_reads_back(scheme, layout):
    for shape, axis in (
        ((140, 416), -1),
        ((416, 130), 0),
        ((2, 37, 160), -1),
        ((9, 3, 64), -1),
        ((3, 160, 5), 1),
        ((96,), -1),
        ((0, 64), -1),
    ):
        q = varied(scheme, shape, axis)
        testing.assert_equal(wrapped(q, q.scales_as(layout), scale_layout=layout), q)


@pytest.mark.parametrize("layout", EIGHT_BIT)
def test_swizzled_and_plain_scales_give_the_same(layout):
    q = varied("nvfp4", (2, 200, 96))
    assert torch.equal(q.scales_as(layout).float(), q.swizzle().scales_as(layout).float())


def test_flashinfers_small_tiles():
    q = varied("nvfp4", (19, 96))
    tiles = q.scales_as("8x4").view(torch.uint8)
    assert tiles.shape == (24 * 8,)
    for row, block, code in cells(q):
        assert tiles[(row // 8 * 2 + block // 4) * 32 + row % 8 * 4 + block % 4] == code


def test_transformer_engines_padding_by_rows_and_by_columns():
    by_rows, by_columns = varied("mxfp8", (160, 96)), varied("mxfp8", (160, 96), 0)
    for q, shape in (by_rows, (256, 4)), (by_columns, (8, 128)):
        padded, (rows, columns) = q.scales_as("padded").view(torch.uint8), q.scale.shape
        assert padded.shape == shape
        assert torch.equal(padded[:rows, :columns], q.scale.view(torch.uint8))
        assert padded.count_nonzero() == rows * columns


def test_deepgemms_columns_start_at_multiples_of_16_bytes():
    q = varied("fp8_group", (3, 37, 384))
    scales = q.scales_as("mn_major")
    assert torch.equal(scales, q.scale) and scales.stride() == (120, 1, 40)


def test_deepgemms_words_hold_four_exponents_each():
    q = varied(UE8M0_GROUPS, (37, 640))
    words = q.scales_as("mn_major_packed")
    assert (words.dtype, words.shape, words.stride()) == (torch.int32, (37, 2), (1, 40))
    for row, block, code in cells(q):
        assert words[row, block // 4] >> 8 * (block % 4) & 255 == code
    as_float32 = db.QuantizedTensor(q.data, words, "fp8_group", scale_layout="mn_major_packed")
    assert torch.equal(as_float32.dequantize(), q.dequantize())


def test_deepgemms_int8_codes_are_fp4_pairs():
    q = varied("mxfp4", (8, 128))
    testing.assert_equal(db.QuantizedTensor(q.data.view(torch.int8), q.scale, "mxfp4"), q)


@pytest.mark.parametrize("batch_axis", [True, False])
def test_the_view_of_atoms_is_read_by_its_meaning_and_not_copied(batch_axis):
    q = varied("nvfp4", (256, 512), swizzle=True)
    atoms = q.scale.view(1, 2, 8, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)
    atoms = atoms if batch_axis else atoms[..., 0]
    assert wrapped(q, atoms, swizzled=True).scale.data_ptr() == q.scale.data_ptr()
    for given in atoms, atoms.view(torch.uint8).contiguous():
        testing.assert_equal(wrapped(q, given, swizzled=True), q)
        plain = db.unswizzle_scales(given, (256, 32)).view(torch.uint8)
        assert torch.equal(plain, q.unswizzle().scale.view(torch.uint8))


Q = varied("mxfp8", (200, 96))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: wrapped(Q, Q.scales_as("8x4"), scale_layout="128x4"),
            "would fit scale_layout='8x4'",
        ),
        (
            lambda: wrapped(Q, Q.scales_as("atoms"), scale_layout="padded"),
            "would fit scale_layout='atoms'",
        ),
        (lambda: wrapped(Q, Q.scales_as("padded")), "would fit .*scale_layout='padded'"),
        (
            lambda: wrapped(Q, Q.scales_as("mn_major_packed")),
            "would fit scale_layout='mn_major_packed'",
        ),
        (lambda: wrapped(Q, Q.scale, scale_layout="atoms"), "plain grid"),
        (
            lambda: wrapped(Q, Q.scales_as("mn_major") * 3, scale_layout="mn_major"),
            "not all float8_e8m0fnu",
        ),
        (lambda: wrapped(Q, Q.scales_as("128x4").view(256, 4).mT, swizzled=True), "permuted view"),
        (lambda: wrapped(Q, Q.scales_as("8x4"), scale_layout="8x4", swizzled=True), "contradicts"),
        (
            lambda: wrapped(Q, torch.ones(9), scale_layout="padded"),
            r"are torch.float8_e8m0fnu\[256, 4\], not torch.float32\[9\].$",
        ),
        (lambda: wrapped(Q, torch.ones(256, 4), scale_layout="padded"), "not torch.float32"),
        (
            lambda: wrapped(Q, torch.ones(200, 1), scale_layout="mn_major_packed"),
            r"are torch.int32\[200, 1\]",
        ),
        (
            lambda: wrapped(Q, torch.ones(200, 4), scale_layout="mn_major"),
            r"are torch.float32\[200, 3\]",
        ),
        (
            lambda: wrapped(Q, Q.scales_as("atoms"), scale_layout="128x4"),
            "would fit scale_layout='atoms'.$",
        ),
        (
            lambda: wrapped(varied("fp8_group", (4, 128)), torch.ones(512), scale_layout="8x4"),
            "holds 8-bit scales",
        ),
        (
            lambda: wrapped(
                varied("fp8_group", (4, 128)), torch.ones(128, 4).byte(), scale_layout="padded"
            ),
            "not torch.uint8",
        ),
        (
            lambda: wrapped(varied("fp8", (4, 128)), torch.ones(4), scale_layout="padded"),
            "blocks along one axis",
        ),
        (lambda: varied("fp8_row", (4, 3, 5), (1, 2)).scales_as("padded"), "blocks along one axis"),
        (lambda: Q.scales_as("atom"), "atoms"),
        (lambda: varied("fp8_group", (4, 128)).scales_as("128x4"), "These fit: padded, mn_major"),
        (lambda: varied("nvfp4", (4, 128)).scales_as("mn_major_packed"), "holds float8_e8m0fnu"),
        (lambda: varied("fp8", (4, 128)).scales_as("padded"), "blocks along one axis"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(call, message):
    with pytest.raises(db.ArgumentError, match=message):
        call()


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("128x4", (2, 3, 3072)),
        (" Atoms", (32, 4, 3, 4, 2, 6)),
        ("8 x 4", (2, 3, 2112)),
        ("padded", (2, 3, 384, 8)),
        ("MN-major", (2, 3, 257, 5)),
        ("mn_major_packed", (2, 3, 257, 2)),
    ],
)
def test_each_layout_pads_a_grid_of_257_by_5_in_its_own_way(layout, shape):
    q = varied("mxfp8", (2, 3, 257, 160))
    assert q.scales_as(layout).shape == shape
    testing.assert_equal(wrapped(q, q.scales_as(layout), scale_layout=layout), q)


@pytest.mark.parametrize(
    ("layout", "shape"),
    [("atoms", (32, 4, 2, 4, 3, 1)), ("8x4", (3072,)), ("mn_major_packed", (256, 3))],
)
def test_a_grid_of_whole_tiles_is_not_padded(layout, shape):
    q = varied("mxfp8", (256, 384))
    assert q.scales_as(layout).shape == shape
    testing.assert_equal(wrapped(q, q.scales_as(layout), scale_layout=layout), q)


@pytest.mark.parametrize("layout", ["128x4", "atoms", "8x4"])
@pytest.mark.parametrize("scheme", ["nvfp4", SQUARE_NVFP4], ids=str)
def test_flat_layouts_may_hold_all_the_leading_axes_as_rows(scheme, layout):
    q = varied(scheme, (5, 3, 96))
    by_row = raw(q.scale).repeat_interleave(3 // q.scale.shape[1], 1).reshape(15, 6)
    tall = db.QuantizedTensor(q.data.view(15, 48), by_row, "nvfp4", global_scale=1.0)
    testing.assert_equal(wrapped(q, tall.scales_as(layout), scale_layout=layout), q)


def test_swizzled_scales_are_handed_over_and_taken_as_they_are():
    q = varied("mxfp8", (3, 5, 96), swizzle="rows")
    assert q.scales_as("128x4") is q.scale
    for layout in "128x4", "atoms":
        back = wrapped(q, q.scales_as(layout), scale_layout=layout)
        assert back.swizzled and back.scale.data_ptr() == q.scale.data_ptr()


@pytest.mark.parametrize("height", [3, -1])
def test_a_blocks_scale_comes_for_each_of_its_rows_and_they_have_to_agree(height):
    q = varied(db.Scheme("e4m3", (height, 32)), (8, 96))
    padded = q.scales_as("padded")
    assert torch.equal(padded[:8, :3], q.scale.repeat_interleave(3 if height == 3 else 8, 0)[:8])
    assert torch.equal(q.scales_as("mn_major"), q.scale)
    testing.assert_equal(wrapped(q, padded, scale_layout="padded"), q)
    padded[7, 1] *= 2
    with pytest.raises(db.ArgumentError, match="have different scales"):
        wrapped(q, padded, scale_layout="padded")


def test_scales_keep_their_dtype_and_another_is_noticed():
    assert {Q.scales_as(name).dtype for name in EIGHT_BIT[:4]} == {torch.float8_e8m0fnu}
    with pytest.raises(db.ArgumentError, match="not torch.float8_e4m3fn"):
        wrapped(Q, Q.scales_as("padded").view(torch.float8_e4m3fn), scale_layout="padded")


def test_a_number_or_the_scale_of_a_whole_tensor_gets_no_hint():
    assert layout_hint(1.0, ScaledValues((200, 96), Q.scheme, 1)) == ""
    assert layout_hint(torch.ones(1, 1), ScaledValues((1, 96), db.Scheme("e4m3"), 1)) == ""
