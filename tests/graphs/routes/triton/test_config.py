"""The constants of the product's kernel, worked out by hand."""

import pytest
import torch
from cases import meta

import dtype_bridge as db
from dtype_bridge.graphs.gpus import find_gpu
from dtype_bridge.graphs.routes.stored_matrix import stored_matrix
from dtype_bridge.graphs.routes.triton import config
from dtype_bridge.graphs.routes.triton.config import (
    DOT_SCALED,
    FP8_BLOCKS,
    GENERAL,
    PACKED,
    WHOLE_ROWS,
    Tile,
)

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
A100, L40S, H100, B200, RTX5090 = map(find_gpu, ("a100", "l40s", "h100", "b200", "rtx5090"))
TILE = Tile(rows=16, columns=32, depth=128, warps=4, stages=3)


def matrix(scheme, *shape, **options):
    options = {"batch_dims": len(shape) - 2} | options
    return stored_matrix(meta(scheme, *shape, **options))


def config_of(w, method=GENERAL, dtype=BF16, gpu=None, tile=TILE, rows=5):
    return config.product_config(method, w, None, rows, dtype, None, tile, gpu)


@pytest.mark.parametrize(
    ("scheme", "name", "pack", "pack_bytes", "row_bytes", "grid_columns", "scale_bits"),
    [
        ("nvfp4", "e2m1", 2, 1, 151, 19, 8),
        ("mxfp6", "", 4, 3, 228, 10, 8),
        ("fp8_group", "e4m3", 1, 1, 301, 3, None),
        ("e5m2", "e5m2", 1, 1, 301, 1, None),
        (db.Scheme("int2", 64), "", 4, 1, 76, 5, None),
    ],
    ids=str,
)
def test_a_row_of_301_codes_ends_in_a_whole_pack_and_a_short_block(
    scheme, name, pack, pack_bytes, row_bytes, grid_columns, scale_bits
):
    found = config.matrix_config(matrix(scheme, 70, 301))
    assert (found.format, found.pack, found.pack_bytes) == (name, pack, pack_bytes)
    assert (found.row_bytes, found.grid_columns) == (row_bytes, grid_columns)
    assert (found.scale and found.scale.bits) == scale_bits


@pytest.mark.parametrize(
    ("w", "scales", "global_scales"),
    [
        (matrix("nvfp4", 70, 300), 0, 0),
        (matrix("nvfp4", 2, 70, 300), 70 * 19, 1),
        (matrix("nvfp4", 3, 70, 300, batch_dims=0), 70 * 19, 0),
        (matrix("mxfp4", 3, 130, 300, swizzle=True), 256 * 12, 0),
        (matrix("fp8_block", 3, 300, 600), 3 * 5, 0),
        (matrix("fp8", 3, 70, 300), 1, 0),
        (matrix("fp8", 3, 70, 300, batch_dims=0), 0, 0),
    ],
)
def test_experts_lie_apart_by_the_scales_that_each_has_to_itself(w, scales, global_scales):
    found = config.matrix_config(w)
    assert (found.scales_per_expert, found.global_scales_per_expert) == (scales, global_scales)
    assert found.swizzled == w.swizzled


@pytest.mark.parametrize(
    ("scheme", "depth", "expected"),
    [
        ("nvfp4", 64, True),
        ("mxfp4", 192, True),
        ("mxfp4", 96, False),
        ("mxfp4", 32, False),
        (db.Scheme("fp4", 32, "e4m3"), 192, False),
        (db.Scheme("fp4", 16, "e8m0"), 192, False),
        ("fp4", 192, False),
        ("fp8_row", 320, True),
        ("int4_group", 192, True),
        (db.Scheme("int4", 64), 192, True),
        (db.Scheme("int4", 63), 192, False),
        (db.Scheme("int4", 64, zero_point=True), 192, False),
        (db.Scheme("e4m3", 64, "e8m0"), 192, False),
        (db.Scheme("e4m3", 320, "e8m0"), 320, True),
        (db.Scheme("e4m3", 512, "e8m0"), 320, True),
        ("int8_row", 192, False),
        ("e5m2", 192, False),
    ],
    ids=str,
)
def test_ptx_decodes_whole_tiles_of_the_usual_formats_to_bfloat16(scheme, depth, expected):
    w = matrix(scheme, 70, depth)
    assert config.has_packed_decoder(w, BF16) == expected
    assert not config.has_packed_decoder(w, F16) and not config.has_packed_decoder(w, F32)


@pytest.mark.parametrize(
    ("scheme", "method", "dtype", "gpu", "expected"),
    [
        ("fp8", GENERAL, BF16, None, ""),
        ("fp8", GENERAL, F32, H100, ""),
        ("fp8", GENERAL, F16, L40S, "gpu"),
        ("fp8", PACKED, BF16, A100, "pairs"),
        ("e5m2", GENERAL, BF16, H100, ""),
        ("mxfp6", PACKED, BF16, B200, ""),
        ("int8", GENERAL, BF16, B200, ""),
        ("int4_group", PACKED, BF16, B200, "pairs"),
        (db.Scheme("int4", 64, zero_point=True), GENERAL, BF16, B200, ""),
        ("nvfp4", PACKED, BF16, H100, "pairs"),
        ("nvfp4", GENERAL, F16, B200, "pairs"),
        ("nvfp4", WHOLE_ROWS, BF16, B200, "pairs"),
        ("nvfp4", PACKED, BF16, B200, "gpu"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_the_decoder_is_the_gpus_own_where_it_has_one(
    scheme, method, dtype, gpu, expected, monkeypatch
):
    monkeypatch.setattr(config, "can_convert_fp4_to_bfloat16", lambda: True)
    assert config_of(matrix(scheme, 70, 256), method, dtype, gpu).decoder == expected


def test_fp4_is_decoded_in_pairs_by_a_triton_that_cannot_assemble_the_conversion(monkeypatch):
    monkeypatch.setattr(config, "can_convert_fp4_to_bfloat16", lambda: False)
    assert config_of(matrix("nvfp4", 70, 256), PACKED, BF16, B200).decoder == "pairs"


@pytest.mark.parametrize(
    ("scheme", "depth", "method", "expected"),
    [
        (db.Scheme("int4", 32), 600, GENERAL, 32),
        (db.Scheme("int4", 31), 600, GENERAL, 128),
        (db.Scheme("int4", 64), 600, GENERAL, 64),
        (db.Scheme("int4", 256), 600, GENERAL, 128),
        (db.Scheme("int4", 64), 64, GENERAL, 128),
        (db.Scheme("int4", 64), 50, GENERAL, 128),
        ("mxfp8", 600, GENERAL, 128),
        ("mxfp6", 600, GENERAL, 64),
        ("nvfp4", 320, GENERAL, 128),
        ("nvfp4", 320, PACKED, 64),
        ("nvfp4", 384, PACKED, 128),
        ("int8", 320, WHOLE_ROWS, 128),
    ],
    ids=str,
)
def test_a_tile_is_no_deeper_than_its_method_and_scales_allow(scheme, depth, method, expected):
    assert config_of(matrix(scheme, 70, depth), method).tile_depth == expected


@pytest.mark.parametrize(
    ("w", "rows", "processors", "expected"),
    [
        # 3 row tiles x 3 column tiles x 4 warps are 36 warps, and a processor wants 6.
        (matrix("int8", 90, 9000), 40, 6, 1),
        (matrix("int8", 90, 9000), 40, 7, 2),
        (matrix("int8", 90, 9000), 40, 24, 4),
        (matrix("int8", 90, 9000), 40, 25, 8),
        (matrix("int8", 90, 9000), 40, 999, 16),
        # A split of 40 rows moves 320 bytes of partial sums for each column.
        (matrix("int8", 90, 1600), 40, 999, 5),
        (matrix("int8", 90, 1599), 40, 999, 4),
        (matrix("int8", 90, 319), 40, 999, 1),
        (matrix("int4", 90, 1920), 40, 999, 3),
        # Only the experts that can have a row are read.
        (matrix("int8", 3, 90, 800), 40, 999, 7),
        (matrix("int8", 5, 90, 56), 3, 999, 7),
    ],
)
def test_sums_are_split_to_fill_the_gpu_while_their_parts_stay_small(w, rows, processors, expected):
    assert config._splits(w, rows, 3, TILE, A100._replace(processors=processors)) == expected


@pytest.mark.parametrize(
    ("shape", "gpu", "steps_per_split", "splits"),
    [
        ((90, 4100), None, 33, 1),
        # 40 rows are 3 tiles, and 25 processors want 8 splits. Of 33 steps, those take 5 each.
        ((90, 4100), A100._replace(processors=25), 5, 7),
        # Two experts add 2 tiles, so that 4 splits are enough.
        ((2, 90, 4100), A100._replace(processors=25), 9, 4),
    ],
)
def test_no_split_is_left_without_steps(shape, gpu, steps_per_split, splits):
    found = config_of(matrix("int8", *shape), gpu=gpu, rows=40)
    assert (found.steps_per_split, found.splits) == (steps_per_split, splits)


@pytest.mark.parametrize(
    ("rows", "experts", "expected"), [(48, None, 3), (49, None, 4), (49, 5, 9), (3, 5, 3)]
)
def test_each_expert_may_add_a_tile_but_no_tile_is_without_a_row(rows, experts, expected):
    assert config.row_tiles_of(rows, experts, 16) == expected


@pytest.mark.parametrize(("experts", "span"), [(1, 2), (3, 4), (4, 8), (7, 8), (256, 512)])
def test_the_span_of_experts_has_room_for_the_rows_that_have_none(experts, span):
    assert config_of(matrix("int8", experts, 70, 300)).expert_span == span


def test_the_config_has_the_problems_sizes_and_a_quantized_inputs_layout():
    w, x = matrix("mxfp4", 3, 70, 384), matrix("mxfp8", 5, 384)
    found = config.product_config(DOT_SCALED, w, x, 5, BF16, "gelu", TILE, None)
    assert (found.experts, found.columns, found.depth, found.activation) == (3, 70, 384, "gelu")
    assert (found.w.row_bytes, found.x.row_bytes) == (192, 384)
    assert (found.tile_rows, found.tile_columns) == (16, 32)
    assert (config_of(w).x, config_of(w).activation) == (None, "")


LARGE = db.Scheme("e4m3", 64, "e4m3", global_scale=True)  # 448 x 448 is past float16's 65504.


@pytest.mark.parametrize(
    ("scheme", "depth", "method", "tile_depth", "expected"),
    [
        (LARGE, 300, GENERAL, 128, True),
        (LARGE, 300, GENERAL, 64, False),
        (LARGE, 300, GENERAL, 32, False),
        (LARGE, 64, GENERAL, 128, False),
        (LARGE, 384, PACKED, 128, False),
        (LARGE, 384, DOT_SCALED, 128, False),
        (db.Scheme("e4m3", 64, "e4m3"), 300, GENERAL, 128, False),
        ("nvfp4", 300, GENERAL, 128, False),
    ],
    ids=str,
)
def test_the_global_scale_comes_first_where_a_scaled_code_could_overflow(
    scheme, depth, method, tile_depth, expected
):
    found = config_of(matrix(scheme, 70, depth), method, tile=TILE._replace(depth=tile_depth))
    assert found.overflows_half == expected


@pytest.mark.parametrize(
    ("scheme", "dtype", "expected"),
    [("mxfp4", BF16, True), ("mxfp4", F16, False), ("nvfp4", F16, True), (LARGE, F16, False),
     ("int4_group", BF16, False)],
    ids=str,
)  # fmt: skip
def test_scales_are_applied_in_16_bits_where_that_is_exact(scheme, dtype, expected):
    assert config_of(matrix(scheme, 70, 300), dtype=dtype).scales_in_half == expected


@pytest.mark.parametrize(
    ("method", "rows", "expected"),
    [(FP8_BLOCKS, 63, False), (FP8_BLOCKS, 64, True), (FP8_BLOCKS, 128, True),
     (WHOLE_ROWS, 64, False), (DOT_SCALED, 64, False)],
)  # fmt: skip
def test_tall_tiles_of_fp8_blocks_keep_their_sums_transposed(method, rows, expected):
    found = config_of(matrix("fp8_block", 70, 256), method, tile=TILE._replace(rows=rows))
    assert found.rows_first == expected


FEW_ROWS = "16x32x256/2/3 16x16x256/1/3 16x64x128/4/4"
# A method, a scheme, the fewest and most rows, a GPU, whether it is gated, and its tiles as
# rows x columns x depth / warps / stages.
TILES = [
    (DOT_SCALED, "mxfp8", (1, 999), B200, False, "128x128x128/4/3"),
    (DOT_SCALED, "mxfp8", (1, 999), B200, True, "128x128x128/8/3"),
    (DOT_SCALED, "mxfp8", (1, 32), RTX5090, False, "32x128x128/4/3"),
    (DOT_SCALED, "mxfp8", (33, 999), RTX5090, False, "64x128x128/4/3"),
    (WHOLE_ROWS, "fp8", (1, 16), H100, False, "16x64x128/4/4 16x128x128/4/4"),
    (FP8_BLOCKS, "fp8_block", (17, 999), H100, False, "64x128x128/4/3 128x128x128/8/3"),
    (FP8_BLOCKS, "fp8_block", (17, 999), L40S, True, "64x64x128/8/3 128x128x128/8/3"),
    (PACKED, "int4_group", (1, 8), A100, False, "8x128x128/2/3 8x64x128/2/4"),
    (PACKED, "int4_group", (9, 16), A100, False, "16x128x128/2/3 16x64x128/2/4"),
    (PACKED, "nvfp4", (1, 8), H100, True, "8x64x256/2/3 8x32x256/2/4"),
    (GENERAL, "mxfp6", (1, 16), A100, False, FEW_ROWS),
    (PACKED, "nvfp4", (17, 64), H100, False, "64x64x128/4/3 32x64x128/4/4"),
    (GENERAL, "mxfp6", (17, 64), A100, True, "64x64x128/4/3 32x64x128/4/4"),
    (GENERAL, "mxfp6", (17, 64), A100, False, "64x128x32/4/4 32x64x128/4/4"),
    (GENERAL, "mxfp6", (65, 999), H100, True, "64x128x64/8/3"),
    (PACKED, "nvfp4", (65, 999), B200, False, "128x128x64/8/3 64x128x64/8/4"),
    (PACKED, "nvfp4", (65, 999), L40S, False, "64x128x32/4/4 128x128x64/8/3"),
    (GENERAL, "nvfp4", (65, 999), None, False, "64x128x32/4/4 128x128x64/8/3"),
]


def spelled(tiles):
    return " ".join("{}x{}x{}/{}/{}".format(*tile) for tile in tiles)


@pytest.mark.parametrize(("method", "scheme", "row_range", "gpu", "is_gated", "expected"), TILES)
def test_tiles_follow_the_rows_and_the_gpus_kind_of_tensor_core(
    method, scheme, row_range, gpu, is_gated, expected
):
    w = matrix(scheme, 70, 256)
    for rows in row_range:
        assert spelled(config.tiles_for(method, w, rows, BF16, gpu, is_gated)) == expected


def test_float32_takes_small_tiles_on_a_gpu_but_not_in_the_interpreter():
    w = matrix("nvfp4", 70, 256)
    assert spelled(config.tiles_for(GENERAL, w, 999, F32, H100, False)) == "16x64x16/4/2"
    assert spelled(config.tiles_for(GENERAL, w, 5, F32, None, False)) == FEW_ROWS
