import math

import pytest
import torch
from helpers import (
    raw,
)
from torchao.prototype.mx_formats.utils import to_blocked

import dtype_bridge as db
from dtype_bridge.tensors.swizzle import as_atoms, in_tile_order, padded_grid, swizzled_shape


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


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "depth", "batch"), [(200, 96, 2), (1, 160, 3)])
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


def random_scales(*shape):
    return torch.randint(1, 255, shape, dtype=torch.uint8)


def test_a_grid_is_padded_to_whole_tiles():
    assert [padded_grid(*grid) for grid in ((0, 1), (128, 4), (129, 5), (383, 11))] == [
        (0, 4),
        (128, 4),
        (256, 8),
        (384, 12),
    ]
    assert [swizzled_shape(shape) for shape in ((), (5,), (3, 7, 129, 9))] == [
        (512,),
        (1024,),
        (3, 7, 3072),
    ]


@pytest.mark.parametrize("shape", [(), (5,)])
def test_a_scalar_or_a_vector_is_one_row(shape):
    scales = random_scales(*shape)
    tiles = db.swizzle_scales(scales)
    assert torch.equal(tiles, to_blocked(scales.view(1, -1)))
    assert torch.equal(db.unswizzle_scales(tiles, shape), scales)
    assert as_atoms(tiles, shape).shape == (32, 4, 1, 4, len(tiles) // 512, 1)


def test_atoms_are_indexed_by_the_digits_of_the_row_and_the_column():
    scales = random_scales(2, 3, 300, 18)
    atoms = as_atoms(db.swizzle_scales(scales.view(torch.float8_e8m0fnu)), scales.shape)
    assert (atoms.shape, atoms.dtype) == ((32, 4, 3, 4, 5, 6), torch.float8_e8m0fnu)
    entry, row, column = torch.meshgrid(*map(torch.arange, (6, 300, 18)), indexing="ij")
    read = raw(atoms)[row % 32, row % 128 // 32, row // 128, column % 4, column // 4, entry]
    assert torch.equal(read, scales.view(6, 300, 18))


@pytest.mark.parametrize("grid", [(300, 18), (32 * 128, 16)])
def test_atoms_are_read_back_with_or_without_their_batch_axis(grid):
    scales = random_scales(2, *grid)
    atoms = as_atoms(db.swizzle_scales(scales), scales.shape)
    for given_atoms in atoms, atoms.contiguous():
        assert torch.equal(db.unswizzle_scales(given_atoms, scales.shape), scales)
    assert torch.equal(db.unswizzle_scales(atoms[..., 1], grid), scales[1])


def test_contiguous_tiles_are_atoms_only_if_their_shape_can_be_nothing_else():
    scales = random_scales(32 * 128, 16)
    assert torch.equal(
        db.unswizzle_scales(db.swizzle_scales(scales).view(32, 4, 32, 4, 4), scales.shape), scales
    )
    for grid in (300, 18), (33 * 128, 16):
        scales = random_scales(*grid)
        atoms = as_atoms(db.swizzle_scales(scales), grid)[..., 0].contiguous()
        assert torch.equal(db.unswizzle_scales(atoms, grid), scales)


def test_tiles_in_any_other_shape_have_to_be_in_the_order_of_their_memory():
    tiles = random_scales(3, 2, 32, 4, 4)
    same_strides = tiles.as_strided((2, 2), (1, 1))
    for fine in (
        tiles,
        tiles[::2],
        tiles[:1].transpose(0, 1),
        tiles.expand(7, *tiles.shape),
        tiles[:0].mT,
        same_strides,
        random_scales(33, 4, 2, 4, 2),
        random_scales(32, 4, 2, 4),
    ):
        assert in_tile_order(fine) is fine
    for permuted in tiles.transpose(0, 1), tiles.mT:
        with pytest.raises(db.ArgumentError, match="permuted view"):
            in_tile_order(permuted)


def test_flat_tiles_of_the_right_shape_may_have_any_strides():
    scales = random_scales(3, 5, 2)
    tiles = db.swizzle_scales(scales).T.contiguous().T
    assert torch.equal(db.unswizzle_scales(tiles, scales.shape), scales)


@pytest.mark.parametrize(("count", "shape"), [(1024, (128, 4)), (0, (-1, 4)), (511, (1, 1))])
def test_a_shape_that_does_not_give_these_bytes_is_refused(count, shape):
    with pytest.raises(db.ArgumentError, match=f"do not swizzle to {count} bytes"):
        db.unswizzle_scales(random_scales(count), shape)
