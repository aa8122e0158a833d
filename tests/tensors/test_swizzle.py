import math

import pytest
import torch
from helpers import raw
from torchao.prototype.mx_formats.utils import to_blocked

import dtype_bridge as db


def test_130_by_5_scales_take_2048_bytes_with_zero_padding():
    swizzled = db.swizzle_scales(torch.ones(130, 5, dtype=torch.uint8))
    assert (swizzled.shape, swizzled.sum()) == ((2048,), 650)


@pytest.mark.parametrize("shape", [(1, 1), (130, 5), (256, 16), (2, 3, 200, 6)])
def test_the_layout_is_torchaos_for_each_matrix(shape):
    scales = torch.randint(1, 255, shape, dtype=torch.uint8)
    swizzled = db.swizzle_scales(scales.view(torch.float8_e8m0fnu))
    expected = torch.stack([to_blocked(matrix) for matrix in scales.view(-1, *shape[-2:])])
    assert swizzled.dtype == torch.float8_e8m0fnu
    assert torch.equal(raw(swizzled).flatten(), expected.flatten())
    assert torch.equal(db.unswizzle_scales(expected, shape), scales)


@pytest.mark.parametrize(("rows", "depth", "batch"), [(256, 256, 1), (200, 96, 2), (1, 160, 3)])
def test_the_layout_is_cutlasss(rows, depth, batch):
    import cutlass
    from cutlass import cute
    from cutlass.cute.runtime import from_dlpack
    from cutlass.utils.blockscaled_layout import tile_atom_to_shape_SF

    @cute.jit
    def read(tiles: cute.Tensor, grid: cute.Tensor):
        view = cute.make_tensor(tiles.iterator, tile_atom_to_shape_SF((rows, depth, batch), 16))
        for entry in cutlass.range(batch):
            for row in cutlass.range(rows):
                for column in cutlass.range(depth // 16):
                    grid[entry, row, column] = view[row, column * 16, entry]

    q = db.quantize(torch.randn(batch, rows, depth), "nvfp4", swizzle=True)
    grid = torch.zeros(batch, rows, depth // 16, dtype=torch.uint8)
    read(from_dlpack(raw(q.scale).flatten()), from_dlpack(grid))
    assert torch.equal(grid, raw(db.unswizzle_scales(q.scale, grid.shape)))
    assert grid.unique().numel() > 3


@pytest.mark.parametrize("shape", [(5,), (0, 4), (4, 0), (0, 3, 3)])
def test_odd_shapes_come_back(shape):
    scales = torch.arange(math.prod(shape), dtype=torch.uint8).view(shape)
    assert torch.equal(db.unswizzle_scales(db.swizzle_scales(scales), shape), scales)


def test_bad_input_names_its_cause():
    with pytest.raises(db.DTypeBridgeError, match="8-bit"):
        db.swizzle_scales(torch.ones(4, 4))
    with pytest.raises(db.DTypeBridgeError, match="grid of scales"):
        db.unswizzle_scales(torch.ones(512, dtype=torch.uint8), (128, 128))
