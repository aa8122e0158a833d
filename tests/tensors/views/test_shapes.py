import itertools

import numpy as np
import pytest
import torch
from helpers import (
    raw,
)
from quantized_samples import (
    assert_holds,
    sample,
    shares_memory,
)
from torch.utils._pytree import tree_leaves, tree_map

import dtype_bridge as db
from dtype_bridge import testing
from dtype_bridge.tensors.views import shapes

CUTS = {
    "tree_map": lambda q: tree_map(lambda t: t[:64] if t.dim() else t, q),
    "tree_map of a view": lambda q: tree_map(lambda t: t, q[:64]),
    "torchao": lambda q: db.from_torchao(db.to_torchao(q[:64])),
}


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8", "int8", "mxfp8", "fp8_row"])
@pytest.mark.parametrize("cut", CUTS)
def test_a_view_that_another_library_made_leaves_the_rest_alone(scheme, cut):
    x = torch.randn(128, 64)
    q = db.quantize(x, scheme)
    rest = q.dequantize()[64:]
    CUTS[cut](q).copy_(x[:64] * 0.5)
    assert torch.equal(q.dequantize()[64:], rest)
    assert (q.dequantize()[:64] - x[:64] * 0.5).norm() < 0.12 * (x[:64] * 0.5).norm()


def test_a_whole_tensor_from_torchao_gets_a_new_scale():
    q = db.from_torchao(db.to_torchao(db.quantize(torch.randn(128, 64), "nvfp4")))
    x = torch.randn(128, 64) * 100
    testing.assert_quantized(q.copy_(x), x)


Q = db.quantize(torch.ones(8, 64), "mxfp4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Q.reshape(32, 16), "split its blocks"),
        (lambda: Q.reshape(7, -1), "cannot be reshaped"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.ArgumentError, match=message):
        call()


INT8_BLOCKS = db.Scheme("int8", 4, zero_point=True)
TILES = db.Scheme("int8", (3, 4))


@pytest.mark.parametrize(
    ("scheme", "old", "options", "new", "axis"),
    [
        ("fp8", (6, 10), {}, (4, 3, 5), 2),
        ("fp8", (6, 10), {"axis": 0}, (60,), 0),
        ("fp8", (1, 1), {}, (), 0),
        ("fp8", (), {}, (1, 1, 1), 2),
        ("int4", (6, 10), {}, (15, 4), 1),
        ("int4", (6, 5), {}, (2, 3, 5), 2),
        ("int4", (6, 10), {}, (12, 5), None),
        ("int4", (6, 5), {}, (3, 10), None),
        ("int4", (6, 5), {"axis": 0}, (3, 2, 5), 1),
        (INT8_BLOCKS, (6, 12), {}, (9, 8), 1),
        (INT8_BLOCKS, (6, 12), {}, (72,), 0),
        (INT8_BLOCKS, (6, 12), {}, (6, 12, 1), 1),
        (INT8_BLOCKS, (6, 12), {}, (18, 4, 1), 1),
        (INT8_BLOCKS, (6, 1), {}, (6, 1, 1), 2),
        (INT8_BLOCKS, (6, 12), {}, (12, 6), None),
        (INT8_BLOCKS, (6, 10), {}, (5, 12), None),
        (INT8_BLOCKS, (12, 6), {"axis": 0}, (3, 4, 2, 3), 1),
        (INT8_BLOCKS, (12, 6), {"axis": 0}, (24, 3), None),
        (INT8_BLOCKS, (12, 6), {"axis": 0}, (4, 18), None),
        (db.Scheme("int8", 1), (5, 3), {}, (15, 1, 1), 0),
        (db.Scheme("e2m3", 6), (2, 36), {}, (6, 12), 1),
        (db.Scheme("e2m3", 6), (2, 36), {}, (4, 18), None),
        (TILES, (6, 8), {}, (2, 3, 8), (1, 2)),
        (TILES, (6, 8), {}, (3, 2, 8), None),
        (TILES, (6, 8), {}, (12, 4), None),
        (TILES, (8,), {}, (2, 4), 1),
        (TILES, (1, 1), {}, (1,), None),
        ("int8_row", (6, 10), {}, (2, 3, 10), 2),
        ("int8_row", (6, 10), {}, (6, 2, 5), (1, 2)),
        ("int8_row", (6, 10), {}, (6, 1, 2, 5, 1), (2, 3)),
        ("int8_row", (6, 10), {}, (3, 20), None),
        ("int8_row", (6, 10), {}, (12, 5), None),
        ("int8_row", (3, 4, 5, 7), {"axis": (1, 2, 3)}, (3, 140), 1),
        ("int8_row", (3, 4, 5, 7), {"axis": (1, 2)}, (3, 10, 2, 7), (1, 2)),
        ("int8_row", (3, 4, 5, 6), {"axis": (1, 2)}, (3, 20, 2, 3), 1),
        ("int8_row", (3, 4, 5, 6), {"axis": (1, 2)}, (3, 40, 3), None),
        ("int8_row", (3, 4, 5), {"axis": (0, 2)}, (60,), None),
        ("int8_row", (3, 4, 5), {"axis": (0, 2)}, (3, 2, 2, 5), (0, 3)),
        (db.Scheme("int4", -1), (3, 12), {}, (3, 3, 4), (1, 2)),
        (db.Scheme("int4", -1), (3, 12), {}, (3, 4, 3), None),
        ("fp8", (6, 5, 4), {"batch_dims": 1}, (2, 3, 20), 2),
        ("nvfp4", (2, 3, 5, 16), {"batch_dims": 2}, (6, 5, 16), 2),
        ("nvfp4", (1, 5, 16), {"batch_dims": 1}, (5, 16), 1),
        ("nvfp4", (6, 5, 16), {"batch_dims": 1}, (30, 16), None),
        ("fp8", (6, 1), {"batch_dims": 1}, (6,), None),
        (INT8_BLOCKS, (0, 6), {}, (5, 0, 7), 2),
        (TILES, (0, 6), {}, (5, 0, 7), (1, 2)),
    ],
    ids=str,
)
def test_a_reshape_keeps_blocks_bytes_and_batches_whole_or_is_refused(
    scheme, old, options, new, axis
):
    q = sample(scheme, *old, **options)
    if axis is None:
        with pytest.raises(db.ArgumentError, match="would split its blocks"):
            q.reshape(new)
        return
    result = q.reshape(new)
    assert_holds(result, q.dequantize().reshape(new))
    assert result.axis == axis


@pytest.mark.parametrize(
    ("old", "swizzle", "new", "tiles", "is_view"),
    [
        ((2, 3, 20, 64), True, (6, 20, 64), (6, 512), True),
        ((6, 20, 64), True, (2, 3, 20, 64), (2, 3, 512), True),
        ((3, 128, 64), True, (384, 64), (1536,), True),
        ((3, 256, 64), True, (6, 128, 64), (6, 512), True),
        ((60, 64), True, (3, 20, 64), (512,), True),
        ((3, 20, 64), "rows", (60, 64), (512,), True),
        ((3, 20, 64), True, (60, 64), (512,), False),
        ((3, 128, 64), True, (6, 64, 64), (6, 512), False),
        ((6, 64, 64), True, (3, 128, 64), (3, 512), False),
        ((128, 64), True, (256, 32), (1024,), False),
        ((256, 32), True, (128, 64), (512,), False),
        ((20, 64), True, (20, 64, 1), (512,), False),
    ],
    ids=str,
)
def test_a_reshape_shares_swizzled_scales_whose_tiles_stay_the_same(
    old, swizzle, new, tiles, is_view
):
    q = sample("mxfp4", *old, swizzle=swizzle)
    result = q.reshape(new)
    assert_holds(result, q.dequantize().reshape(new))
    assert (result.scale.shape, shares_memory(result, q)) == (tiles, is_view)
    assert bool(result._links and result._links.is_copy) != is_view


def test_swizzled_scales_along_another_axis_are_laid_out_again():
    q = sample("mxfp8", 32, 3, 5, axis=0, swizzle="rows")
    assert_holds(q.reshape(32, 15), q.dequantize().reshape(32, 15))
    q = sample("mxfp8", 32, 1, axis=0, swizzle=True)
    assert_holds(q.reshape(1, 32), q.dequantize().reshape(1, 32))


def test_sizes_are_given_as_to_torch():
    q = sample("fp8", 6, 10)
    for sizes in (-1,), (4, -1, 3), ((np.int64(4), torch.tensor(15)),), (-1, 1):
        assert q.reshape(*sizes).shape == torch.empty(60).reshape(*sizes).shape
    assert q.reshape(6, 10) is q
    for sizes in (-1, -1), (-6, -10), (0, -1), (61,), (59,), (6.0, 10), (-1, -1, 60):
        with pytest.raises(db.ArgumentError, match="cannot be reshaped"):
            q.reshape(sizes)
    with pytest.raises(db.ArgumentError, match="cannot be reshaped"):
        q[:0].reshape(0, -1)


def test_a_reshape_that_has_to_copy_the_codes_copies_the_scales_too_and_takes_writes():
    q = sample("fp8", 6, 10).mT
    flat = q.reshape(60)
    assert not shares_memory(flat, q)
    assert torch.equal(flat.copy_(torch.full((60,), 448.0)).dequantize(), torch.full((60,), 448.0))


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("uint8", {}),
        (INT8_BLOCKS, {}),
        ("nvfp4", {"axis": 1}),
        (TILES, {}),
        ("mxfp4", {"swizzle": True}),
        ("mxfp4", {"swizzle": "rows", "axis": 0}),
    ],
    ids=str,
)
def test_any_order_of_axes_holds_the_same_values(scheme, options):
    q = sample(scheme, 3, 17, 5, **options)
    for order in map(list, itertools.permutations(range(3))):
        result = shapes.permuted(q, order)
        assert_holds(result, q.dequantize().permute(order))
        rows = [axis for axis in order if axis != q.axis]
        assert shares_memory(result, q) == (not q.swizzled or rows == sorted(rows))
        assert bool(result._links and result._links.is_copy) != shares_memory(result, q)


def test_batch_axes_stay_in_front():
    q = sample("fp8", 3, 4, 5, 6, batch_dims=2)
    assert_holds(q.mT, q.dequantize().mT)
    for order in [1, 0, 2, 3], [0, 2, 1, 3]:
        with pytest.raises(db.ArgumentError, match="stay in front"):
            shapes.permuted(q, order)


@pytest.mark.parametrize("rows", [20, 64, 128])
def test_any_tiling_turns_into_any_other(rows):
    q = sample("mxfp4", 2, 3, rows, 160, axis=-1)
    by_matrix = {0: (6 * rows, 5), 1: (2, 3 * rows, 5), 2: (2, 3, rows, 5)}
    for first, second in itertools.product([None, 0, 1, 2], repeat=2):
        result = shapes.with_scale_tiles(shapes.with_scale_tiles(q, first), second)
        expected = q.scale if second is None else db.swizzle_scales(q.scale.view(by_matrix[second]))
        assert torch.equal(raw(result.scale), raw(expected))
        assert shapes.tile_batch_dims_of(result) == second and result.data is q.data


def test_a_tiling_leaves_two_axes_to_a_matrix_and_spans_no_batch():
    q = sample("nvfp4", 2, 3, 4, 5, 16, batch_dims=2)
    assert [
        shapes.tile_batch_dims_of(shapes.with_scale_tiles(q, tile_batch_dims))
        for tile_batch_dims in (0, 3, 9)
    ] == [2, 3, 3]
    assert shapes.tile_batch_dims_of(shapes.with_scale_tiles(sample("mxfp4", 32), 1)) == 0
    assert shapes.with_scale_tiles(q, None) is q


@pytest.mark.parametrize(
    ("scheme", "packs"),
    [("mxfp4", [1, 2, 1]), ("mxfp6", [1, 4, 1]), ("int7", [1, 8, 1]), ("mxfp8", [1, 1, 1])],
)
def test_codes_are_packed_along_the_quantized_axis_alone(scheme, packs):
    q = sample(scheme, 3, 8, 5, axis=1)
    assert [shapes.pack_size_along(q, axis) for axis in range(3)] == packs
    assert shapes.is_packed(q) == (packs[1] > 1) and shapes.depends_on_axis(q)
    assert not shapes.depends_on_axis(sample("int8", 3))


@pytest.mark.parametrize("scheme", ["nvfp4", "uint8", "mxfp6"])
def test_a_clone_shares_nothing_and_is_no_longer_a_part(scheme):
    q = sample(scheme, 3, 32, 5, axis=1)[1:]
    clone = q.clone()
    assert_holds(clone, q.dequantize())
    for ours, theirs in zip(tree_leaves(clone), tree_leaves(q), strict=True):
        assert ours.untyped_storage() is not theirs.untyped_storage()
    assert clone._links is None
    assert scheme == "uint8" or clone.data.stride(1) == 1


@pytest.mark.parametrize("swizzle", [False, True])
def test_contiguous_packed_codes_lie_along_their_axis(swizzle):
    q = sample("mxfp4", 3, 128, 5, axis=1, swizzle=swizzle)
    assert q.contiguous() is q
    dense = q[::2].contiguous()
    assert_holds(dense, q.dequantize()[::2])
    assert dense.data.stride() == (320, 1, 64) and not shares_memory(dense, q)
    assert dense.scale.stride() == ((512, 1) if swizzle else (20, 1, 4))


@pytest.mark.parametrize("scheme", [INT8_BLOCKS, "uint8"], ids=str)
def test_contiguous_bytes_are_in_row_major_order(scheme):
    q = sample(scheme, 3, 8, 5).mT
    dense = q.contiguous()
    assert_holds(dense, q.dequantize())
    assert all(leaf.is_contiguous() for leaf in tree_leaves(dense))
    assert not shares_memory(dense, q) and dense.contiguous() is dense


@pytest.mark.parametrize(
    ("shape", "options"), [((), {}), ((3, 5, 4), {"batch_dims": 1, "axis": 1}), ((6,), {})]
)
def test_packed_codes_under_one_scale_are_contiguous_as_they_are_made(shape, options):
    q = sample("fp4", *shape, **options)
    assert q.contiguous() is q


def test_packed_codes_are_made_adjacent_only_if_they_are_not():
    q = sample("int4_group", 8, 3, axis=0)
    assert shapes.packed_in_order(q) is q
    assert shapes.packed_in_order(q._with(data=q.data.contiguous())).data.stride() == (1, 4)
    plain = sample("int8", 8, 3).mT
    assert shapes.packed_in_order(plain) is plain


@pytest.mark.parametrize(
    ("block", "width", "expected"),
    [((3, 12), None, (12,)), ((3, 12), 4, (4,)), ((-1, 12), 3, (3,)), (12, 4, (4,)), (-1, 5, (5,))],
)
def test_scales_are_repeated_for_each_row_and_each_narrower_block(block, width, expected):
    q = sample(db.Scheme("uint4", block, zero_point=True), 2, 7, 26)
    finer = shapes.with_row_scales(q, width)
    assert_holds(finer, q.dequantize())
    assert (finer.scheme.block, finer.axis) == (expected, 2)


def test_row_scales_stay_as_they_are():
    for q, width in (
        (sample("mxfp4", 3, 32, swizzle=True), 32),
        (sample("fp8", 3, 5), None),
        (sample("int8_row", 3, 5), None),
    ):
        assert shapes.with_row_scales(q, width) is q


@pytest.mark.parametrize(
    ("scheme", "shared"),
    [("uint8", ("scale", "zero_point")), ("nvfp4", ("global_scale",)), ("mxfp4", ())],
)
def test_scales_that_were_not_cut_with_the_codes_are_marked_as_shared(scheme, shared):
    q = sample(scheme, 5, 32)
    assert shapes.noting_shared_scales(q) is q
    part = shapes.noting_shared_scales(q[:3]._with(_links=None))
    assert (part._links.shared if part._links else ()) == shared


@pytest.mark.parametrize(
    "operation", [lambda t: t.mT, lambda t: t.reshape(6, 16), lambda t: t.clone()]
)
def test_the_gradient_follows_the_values(operation):
    x = torch.randn(3, 32, requires_grad=True)
    weights = torch.randn_like(operation(x))
    (ours,) = torch.autograd.grad(operation(db.quantize(x, "nvfp4")).dequantize(), x, weights)
    assert torch.equal(ours, torch.autograd.grad(operation(x), x, weights)[0])


def test_a_tensor_without_memory_is_not_taken_for_a_part():
    part = sample("fp8", 5, 32).to("meta")[:3]._with(_links=None)
    assert shapes.noting_shared_scales(part) is part


def test_the_two_axes_of_a_tile_do_not_merge_into_one():
    q = db.quantize(torch.randn(4, 1), db.Scheme("e4m3", (2, 1)))
    with pytest.raises(db.ArgumentError, match="would split"):
        q.reshape(4)
