import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from quantized_samples import (
    assert_holds,
    can_swizzle,
    sample,
    shares_memory,
    varied,
)

import dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.tensors.views import shapes, slicing

every_preset = pytest.mark.parametrize("scheme", PRESETS)


@every_preset
@pytest.mark.parametrize("form", ["plain", "transposed", "swizzled"])
def test_cuts_between_blocks_are_never_refused(scheme, form):
    q = db.quantize(varied(2, 384, 256), scheme, swizzle=form == "swizzled" and can_swizzle(scheme))
    q = q.mT if form == "transposed" else q
    x = q.dequantize()
    for operation in (
        lambda t: t[1, 128:, :128],
        lambda t: t[..., None, 128:256, :][0],
        lambda t: t.reshape(1, 2, *t.shape[1:]),
        lambda t: t.split([128, t.shape[2] - 128], 2)[1].contiguous(),
        lambda t: t[torch.tensor([1, 1, 0])],
    ):
        assert torch.equal(operation(q).dequantize(), operation(x))
    for dim in range(3):
        parts = q.split(128 if dim else 1, dim)
        assert torch.equal(db.cat(parts, dim).dequantize(), x)


@every_preset
def test_slices_and_reshapes_are_views(scheme):
    q = db.quantize(varied(256, 256), scheme, swizzle=can_swizzle(scheme))
    parts = [q[128:], q.chunk(2)[0], q.reshape(2, 128, 256), q.mT[:, :128], q.contiguous()]
    parts += [] if q.swizzled else [q[:, 128:]]
    copy, before = q.clone(), q.dequantize()
    x = q.copy_(db.quantize(varied(256, 256), scheme)).dequantize()
    expected = [x[128:], x[:128], x.reshape(2, 128, 256), x.mT[:, :128], x, x[:, 128:]]
    for part, values in zip(parts, expected, strict=False):
        assert torch.equal(part.dequantize(), values)
    assert torch.equal(copy.dequantize(), before) and not torch.equal(x, before)


@pytest.mark.slow
def test_slices_of_any_size_compile_to_one_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def tail(x):
        q = db.quantize(x, "mxfp8")
        return q[2 : len(x) - 1, :32].dequantize() + q[-1, 32:].dequantize()

    compiled = torch.compile(tail, backend=backend, fullgraph=True, dynamic=True)
    for x in [varied(rows, 64) for rows in (7, 9, 20)]:
        assert torch.equal(compiled(x), tail(x))
    assert len(graphs) == 1


@pytest.mark.parametrize(("size", "dim"), [(64, 0), (32, 1)])
def test_a_split_unswizzles_the_scales_once(size, dim):
    q = db.quantize(torch.randn(1024, 512), "nvfp4", swizzle=True)
    with mock.patch.object(shapes, "unswizzle_scales", wraps=shapes.unswizzle_scales) as unswizzle:
        parts = q.split(size, dim)
    assert unswizzle.call_count == 1
    assert torch.equal(torch.cat([part.dequantize() for part in parts], dim), q.dequantize())


Q = db.quantize(torch.ones(8, 64), "mxfp4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Q[:, 16:], "blocks of 32.* multiples of 32"),
        (lambda: Q[:, :5], "packs of 2"),
        (lambda: Q[:, 3], "takes slices"),
        (lambda: Q[8], "Index 8 is out of range"),
        (lambda: Q[9], "Index 9 is out of range"),
        (lambda: Q[-9], "Index -9 is out of range"),
        (lambda: Q[[8]], "An index is out of range"),
        (lambda: Q[[-9]], "An index is out of range"),
        (lambda: Q[[0.5]], "int32, int64, or a mask"),
        (lambda: Q[[True] * 7], "int32, int64, or a mask"),
        (lambda: Q[[True] * 9], "int32, int64, or a mask"),
        (lambda: Q[..., ...], "too many"),
        (lambda: Q[::0], "positive"),
        (lambda: Q[[0], [0]], "one tensor"),
        (lambda: Q[True], "integers, slices"),
        (lambda: Q.split([5, 5]), "add up"),
        (lambda: Q.split([9, -1]), "add up"),
        (lambda: Q.split(0), "add up"),
        (lambda: Q.split(-2), "add up"),
        (lambda: Q.chunk(2.0), "from 1 up"),
        (lambda: Q.chunk(2, -3), "not an axis"),
        (lambda: Q.chunk(2, 3), "not an axis"),
        (lambda: Q.chunk(2, 0.0), "not an axis"),
        (lambda: Q[[0, 9]], "out of range"),
        (lambda: Q[0, :, 0], "too many"),
        (lambda: Q[::-1], "positive"),
        (lambda: Q["a"], "integers, slices"),
        (lambda: Q.split([3, 3]), "add up"),
        (lambda: Q.chunk(0), "from 1 up"),
        (lambda: Q.chunk(2, 2), "not an axis"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.ArgumentError, match=message):
        call()


def shared_fields(q):
    return q._links.shared if q._links else ()


@pytest.mark.parametrize(
    ("scheme", "block", "pack"),
    [
        (db.Scheme("int8", 3, zero_point=True), 3, 1),
        (db.Scheme("int4", 4), 4, 2),
        (db.Scheme("e2m3", 6), 6, 4),
        (db.Scheme("int8", 1), 1, 1),
        (db.Scheme("int8", 2), 2, 1),
        (db.Scheme("int4", -1), 99, 2),
    ],
    ids=str,
)
def test_a_slice_is_exact_if_it_keeps_blocks_and_bytes_and_is_refused_if_not(scheme, block, pack):
    q = sample(scheme, 2, 13)
    x = q.dequantize()
    for start, stop in itertools.combinations_with_replacement(range(14), 2):
        for step in 1, 2, 3:
            taken = list(range(start, stop, step))
            is_run = len(taken) < 2 or step == 1
            end = start + len(taken) if len(taken) < 2 else stop
            in_one_block = len(taken) < 2 or start // block == (stop - 1) // block
            keeps_blocks = block == 1 or in_one_block or (is_run and start % block == 0)
            keeps_bytes = (
                pack == 1
                or not taken
                or (is_run and start % pack == 0 and (end % pack == 0 or end == 13))
            )
            if not (keeps_blocks and keeps_bytes):
                unit = f"packs of {pack}" if keeps_blocks else f"blocks of {block}"
                with pytest.raises(db.ArgumentError, match=unit):
                    q[:, start:stop:step]
                continue
            part = q[:, start:stop:step]
            assert torch.equal(part.dequantize(), x[:, taken])
            assert part.data.shape[1] == math.ceil(len(taken) / pack) * pack * db.info(q).bits // 8
            if taken:
                blocks = {n // block for n in taken}
                others = {n // block for n in range(13) if n not in taken}
                assert ("scale" in shared_fields(part)) == bool(blocks & others)


def test_a_refusal_shows_the_cut_and_a_multiple_that_works():
    q = sample(db.Scheme("e2m3", 6), 3, 30)
    with pytest.raises(db.ArgumentError, match="cut 4:9 would split. Cut at multiples of 12"):
        q[:, 4:9]
    with pytest.raises(db.ArgumentError, match="cut 0:30:2 would"):
        q[:, ::2]
    assert_holds(q[:, 12:24], q.dequantize()[:, 12:24])


INDEXES = [
    2,
    -5,
    (1, -1),
    (slice(None), 6),
    slice(-99, 99),
    slice(4, 2),
    slice(-3, -1),
    slice(1, None, 3),
    slice(-6, 1),
    slice(np.int64(1), torch.tensor(4)),
    (..., 3, slice(None)),
    (..., slice(0, 8)),
    (None, 1),
    (1, None),
    (..., None),
    (1, ..., None, slice(None)),
    (1, 2, ...),
    torch.tensor(3),
    np.int32(3),
    np.array(3),
    [4, 0, -5, -1],
    range(3),
    [],
    np.array([[1, 2, 0], [3, 4, 4]]),
    torch.tensor([1], dtype=torch.int32),
    torch.tensor([True, False, True, True, False]),
    (slice(1, 3), [6, 0, 2]),
    (2, torch.tensor([[0, 1, 6]])),
    (None, [1, 2], slice(0, 3)),
    ([1, 2], None),
    ([1, 2], 3),
]


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("uint8", {}),
        ("uint8", {"batch_dims": 2}),
        ("nvfp4", {"batch_dims": 1}),
        ("mxfp4", {"swizzle": True}),
        ("mxfp8", {"swizzle": "rows"}),
        (db.Scheme("int8", -1, zero_point=True), {}),
        (db.Scheme("fp4", (), "e4m3", global_scale=True), {}),
    ],
    ids=str,
)
def test_every_kind_of_index_gives_what_torch_gives(scheme, options):
    q = sample(scheme, 5, 7, 40, **options)
    for index in INDEXES:
        assert_holds(q[index], q.dequantize()[index])


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("swizzle", [False, True])
def test_the_quantized_axis_is_followed_as_other_axes_come_and_go(axis, swizzle):
    q = sample(db.Scheme("fp4", 4, "e8m0"), 5, 6, 7, 3, axis=axis, swizzle=swizzle)
    x = q.dequantize()
    for dim in range(5):
        longer = slicing.unsqueezed(q, dim)
        assert_holds(longer, x.unsqueeze(dim))
        assert shares_memory(longer, q)
    for dim in {0, 1, 2, 3} - {axis}:
        assert_holds(slicing.selected(q, dim, 2), x.select(dim, 2))
        assert_holds(
            slicing.gathered(q, dim, torch.tensor([2, 0])),
            x.index_select(dim, torch.tensor([2, 0])),
        )


@pytest.mark.parametrize(
    ("dim", "own_scale", "tiles"),
    [(0, False, (1, 3, 512)), (1, False, (3, 512)), (1, True, (3, 1, 512)), (2, True, (3, 512))],
)
def test_a_new_axis_counts_matrices_or_rows(dim, own_scale, tiles):
    q = sample("mxfp8", 3, 20, 32, swizzle=True)
    assert slicing.unsqueezed(q, dim, own_scale).scale.shape == tiles


@pytest.mark.parametrize(
    ("dim", "own_scale", "shape"),
    [(0, False, (1, 3)), (1, False, (3,)), (1, True, (3, 1)), (2, True, (3,))],
)
def test_a_new_axis_joins_the_batch_if_it_lies_within_it_or_is_asked_to(dim, own_scale, shape):
    q = sample("nvfp4", 3, 5, 16, batch_dims=1)
    assert slicing.unsqueezed(q, dim, own_scale).global_scale.shape == shape


@pytest.mark.parametrize("scheme", ["fp8", "mxfp4"])
def test_a_scalar_gains_an_axis(scheme):
    assert_holds(db.quantize(torch.tensor(3.0), scheme, scale=1.0)[None], torch.tensor([3.0]))


@pytest.mark.parametrize("batch_dims", [0, 1])
def test_under_one_scale_any_axis_of_bytes_takes_single_indexes(batch_dims):
    q = sample("fp8", 3, 4, 5, 7, batch_dims=batch_dims)
    for index in (..., 2), (1, 2, 3, 4), (..., [6, 1]):
        assert_holds(q[index], q.dequantize()[index])
    assert (q[..., 2].axis, q[1, 2, 3, 4].axis) == (2, 0)


def test_the_last_axis_after_a_batch_takes_a_list_but_no_integer():
    q = sample("fp8", 3, 5, batch_dims=1)
    assert_holds(q[:, [2]], q.dequantize()[:, [2]])
    with pytest.raises(db.ArgumentError, match="takes slices"):
        q[:, 2]


def test_any_values_of_a_row_keep_its_scale():
    q = sample("int8_row", 3, 7)
    assert_holds(q[:, [6, 0, 3]], q.dequantize()[:, [6, 0, 3]])
    for other in sample(db.Scheme("int8", 4), 3, 7), sample(db.Scheme("int4", -1), 3, 7):
        with pytest.raises(db.ArgumentError, match="takes slices"):
            other[:, [1]]
    with pytest.raises(db.ArgumentError, match="takes slices"):
        q[:, 1]


@pytest.mark.parametrize("block", [(3, 5), (-1, 5), (3, -1), (3, 1)], ids=str)
@pytest.mark.parametrize("axis", [(1, 2), (2, 1)], ids=str)
def test_single_rows_or_columns_of_tiles_have_blocks_along_the_other_axis(block, axis):
    q = sample(db.Scheme("int8", block), 2, 11, 13, axis=axis)
    for index in 1, (1, 7), (..., 7), (1, [10, 0, 4]), (..., [12, 0, 6]):
        assert_holds(q[index], q.dequantize()[index])
    assert q[1].scheme.block == block


@pytest.mark.parametrize(
    ("shape", "swizzle", "index", "is_view"),
    [
        ((300, 160), True, np.s_[128:256], True),
        ((300, 160), True, np.s_[256:], True),
        ((300, 160), True, np.s_[:0], True),
        ((300, 160), True, np.s_[:129], False),
        ((300, 160), True, np.s_[64:256], False),
        ((300, 160), True, np.s_[:256:2], False),
        ((128, 256), True, np.s_[:, :128], False),
        ((5, 20, 32), True, np.s_[1::2], True),
        ((5, 20, 32), True, np.s_[3], True),
        ((3, 4, 20, 32), True, np.s_[:, 2], True),
        ((3, 4, 20, 32), True, np.s_[:, :, 2], False),
        ((3, 1, 32), True, np.s_[:, 0], False),
        ((3, 200, 32), True, np.s_[:, 128:], True),
        ((9, 32, 32), "rows", np.s_[4:8], True),
        ((9, 32, 32), "rows", np.s_[8:], True),
        ((9, 32, 32), "rows", np.s_[4:7], False),
        ((3, 128, 32), "rows", np.s_[1], True),
        ((3, 256, 32), "rows", np.s_[:, :128], False),
    ],
    ids=str,
)
def test_swizzled_scales_are_cut_as_a_view_between_bands_of_128_rows(
    shape, swizzle, index, is_view
):
    q = sample("mxfp8", *shape, swizzle=swizzle)
    part = q[index]
    assert_holds(part, q.dequantize()[index])
    assert part.swizzled and shares_memory(part, q) == is_view
    assert bool(part._links and part._links.is_copy) != is_view


def test_a_part_lists_once_each_scale_that_it_shares():
    q = sample("nvfp4", 3, 5, 32, batch_dims=1)
    assert shared_fields(q[1:]) == shared_fields(q[1]) == ()
    assert shared_fields(q[:, 1:]) == shared_fields(q[:, 1:, 16:]) == ("global_scale",)
    assert shared_fields(q[..., 16:][..., :8]) == ("global_scale", "scale")
    assert shared_fields(sample("uint8", 5, 3)[1:]) == ("scale", "zero_point")
    assert q[:] is q and not shares_memory(q[:, [1, 2]], q) and shared_fields(q[:, 1:][[0]]) == ()


@pytest.mark.parametrize("index", [np.s_[1:4:2], 2, np.s_[None, :, 16:], [3, 3, 0]], ids=str)
def test_the_gradient_reaches_the_values_that_were_taken(index):
    x = torch.randn(5, 32, requires_grad=True)
    weights = torch.randn_like(x[index])
    (ours,) = torch.autograd.grad(db.quantize(x, "nvfp4")[index].dequantize(), x, weights)
    assert torch.equal(ours, torch.autograd.grad(x[index], x, weights)[0])


@pytest.mark.parametrize("size", [0, 1, 6, 7])
@pytest.mark.parametrize("swizzle", [False, True])
def test_split_and_chunk_make_torchs_parts(size, swizzle):
    q = sample("mxfp8", size, 32, swizzle=swizzle)
    x = q.dequantize()
    for cut in (
        lambda t: t.split(1),
        lambda t: t.split(3, -2),
        lambda t: t.split([0, size]),
        lambda t: t.chunk(1),
        lambda t: t.chunk(3),
        lambda t: t.chunk(4),
    ):
        for part, values in zip(cut(q), cut(x), strict=True):
            assert torch.equal(part.dequantize(), values)


def test_a_split_of_swizzled_scales_gives_views_where_it_can():
    q = sample("mxfp8", 400, 32, swizzle=True)
    assert [shares_memory(part, q) for part in q.split([128, 128, 5, 139])] == [
        True,
        True,
        False,
        False,
    ]
    assert q.split(32, 1)[0] is q


def test_only_arrays_give_copies():
    assert slicing.gives_view((1, None, ..., slice(2), torch.tensor(1))) and slicing.gives_view(1)
    assert not any(
        map(slicing.gives_view, [[1], (1, [1]), torch.tensor([1]), torch.tensor(1.0), True])
    )


def test_indexes_on_another_device_are_not_read():
    assert Q.to("meta")[torch.tensor([99, 1, 2], device="meta")].shape == (3, 64)
