"""triton_operand, against the indexing of Triton's tutorial, and in a kernel that compiles."""

import runpy

import pytest
import torch
from helpers import ROOT

import dtype_bridge as db
from dtype_bridge import testing

M, N, K = 256, 256, 512

TRITON_EXAMPLE = runpy.run_path(ROOT / "examples/triton_kernel.py")


SCHEMES = ["nvfp4", "mxfp8", "mxfp4", ("mxfp8", "mxfp4")]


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


@pytest.mark.parametrize(
    ("q", "block", "message"),
    [
        (db.quantize(torch.ones(16, 64), "nvfp4"), (64, 128), "128 or 256 rows"),
        (db.quantize(torch.ones(16, 64), "nvfp4"), (128, 32), "K of"),
        (db.quantize(torch.ones(4, 64), "mxfp6"), (128, 128), "not mxfp6"),
    ],
)
def test_what_dot_scaled_cannot_take_is_refused(q, block, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        db.triton_operand(q, block)
