"""triton_operand, against the indexing of Triton's tutorial, and in a kernel that compiles."""

import runpy

import pytest
import torch
from helpers import ROOT, raw

import dtype_bridge as db
from dtype_bridge import testing

M, N, K = 256, 256, 512

TRITON_EXAMPLE = runpy.run_path(ROOT / "examples/triton_kernel.py")


SCHEMES = ["nvfp4", "mxfp8", "mxfp4", ("mxfp8", "mxfp4")]


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("schemes", SCHEMES, ids=str)
def test_dot_scaled_compiles_to_the_block_scaled_instruction(schemes):
    a, b = testing.operands(schemes, M, N, K)
    ptx = TRITON_EXAMPLE["ptx_for_b200"](TRITON_EXAMPLE["arguments"](a, b, torch.empty(M, N)))
    assert any("tcgen05.mma" in line and "block_scale" in line for line in ptx.splitlines())


@pytest.mark.gpu
@pytest.mark.parametrize("schemes", SCHEMES[:3])
def test_dot_scaled_gives_the_product(schemes):
    if torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("needs a Blackwell GPU")
    a, b = testing.operands(schemes, M, N, K, device="cuda")
    c = torch.empty(M, N, device="cuda")
    TRITON_EXAMPLE["product"][2, 2](*TRITON_EXAMPLE["arguments"](a, b, c))
    testing.assert_product(c, a, b)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("shape", [(256, 512), (200, 160)])
def test_a_load_through_the_descriptors_gives_a_tile_and_its_scales(scheme, shape):
    """By the indexing of Triton's own tutorial on block-scaled products."""
    q, _ = testing.operands(scheme, shape[0], 1, shape[1])
    operand = db.triton_operand(q.mT, (128, 128))
    width, (_, _, tiles, _, _) = operand.codes.block_shape[1], operand.scales.block_shape
    assert width * 8 // db.info(q).bits == 128 == tiles * 4 * q.scheme.block[0]
    assert torch.equal(operand.codes.base.view(torch.uint8), q.data.view(torch.uint8))
    loaded = operand.scales.base.view(torch.uint8)[0, 1:2, tiles : 2 * tiles]
    grid = loaded.reshape(1, -1, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(128, -1)
    expected = q.scale.view(torch.uint8)[128:256, 4 * tiles : 8 * tiles]
    assert torch.equal(grid[: len(expected), : expected.shape[1]], expected)


def ones(scheme, *shape):
    return db.quantize(torch.ones(shape or (4, 64)), scheme)


@pytest.mark.parametrize(
    ("scheme", "block", "name", "box", "tiles", "tiles_box", "dtypes"),
    [
        (
            "nvfp4",
            (256, 512),
            "e2m1",
            [256, 256],
            7,
            [1, 2, 8, 2, 256],
            (torch.uint8, torch.float8_e4m3fn),
        ),
        (
            "nvfp4",
            (128, 64),
            "e2m1",
            [128, 32],
            7,
            [1, 1, 1, 2, 256],
            (torch.uint8, torch.float8_e4m3fn),
        ),
        ("mxfp4", (128, 256), "e2m1", [128, 128], 4, [1, 1, 2, 2, 256], (torch.uint8, torch.uint8)),
        (
            "mxfp8",
            [256, 128],
            "e4m3",
            [256, 128],
            4,
            [1, 2, 1, 2, 256],
            (torch.float8_e4m3fn, torch.uint8),
        ),
        (
            db.Scheme("e5m2", 32, "e8m0"),
            (128, 256),
            "e5m2",
            [128, 256],
            4,
            [1, 1, 2, 2, 256],
            (torch.float8_e5m2, torch.uint8),
        ),
    ],
    ids=str,
)
def test_the_boxes_cover_one_block_of_codes_and_its_tiles(
    scheme, block, name, box, tiles, tiles_box, dtypes
):
    q = ones(scheme, 257, 416)
    codes, scales, found_name, global_scale = db.triton_operand(q, block)
    assert (found_name, global_scale) == (name, q.global_scale)
    assert (codes.block_shape, scales.block_shape) == (box, tiles_box)
    assert tuple(scales.shape) == (1, 3, tiles, 2, 256)
    assert (codes.base.dtype, scales.base.dtype) == dtypes
    assert codes.base.data_ptr() == q.data.data_ptr()


def test_a_batch_is_loaded_one_matrix_at_a_time_in_blocks_of_128_by_default():
    q = ones("mxfp8", 5, 384, 160)
    for operand in db.triton_operand(q), db.triton_operand(q.mT):
        assert (tuple(operand.codes.shape), operand.codes.block_shape) == (
            (5, 384, 160),
            [1, 128, 128],
        )
        assert tuple(operand.scales.shape) == (5, 3, 2, 2, 256)
        assert operand.codes.base.data_ptr() == q.data.data_ptr()


def test_rows_that_tma_cannot_read_are_padded_in_memory():
    q = db.quantize(torch.randn(5, 40), "mxfp8")
    codes = db.triton_operand(q).codes
    assert tuple(codes.strides) == (48, 1) and torch.equal(raw(codes.base), raw(q.data))


@pytest.mark.parametrize(
    ("q", "block", "message"),
    [
        (ones("nvfp4"), (64, 128), r"128 or 256 rows and a K of \[64, 128, 256, 512\], not \(64"),
        (ones("mxfp4"), (128, 64), r"K of \[128, 256, 512\]"),
        (ones("mxfp8"), (128, 512), r"K of \[128, 256\]"),
        (ones("mxfp8"), 128, "not 128"),
        (ones("mxfp8"), (128,), "the rows and the K"),
        (ones("mxfp8"), (128, 128, 128), "the rows and the K"),
        (ones("mxfp6"), (128, 128), "not mxfp6"),
        (ones(db.Scheme("fp4", 16, "e8m0")), (128, 128), "takes MXFP8, MXFP4 and NVFP4"),
        (ones("mxfp8", 64), (128, 128), "2 or 3 axes"),
        (ones("mxfp8", 2, 3, 4, 64), (128, 128), "2 or 3 axes"),
        (torch.ones(4, 64), (128, 128), "takes a QuantizedTensor"),
        (db.quantize(torch.ones(64, 3, 4), "mxfp8", 0), (128, 128), "along K"),
    ],
)
def test_what_dot_scaled_cannot_take_is_refused(q, block, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        db.triton_operand(q, block)
