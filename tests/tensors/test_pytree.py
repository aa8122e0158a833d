from unittest import mock

import pytest
import torch
from helpers import (
    assert_same_quantized,
    raw,
)
from quantized_samples import (
    assert_holds,
    sample,
    varied,
)
from torch.utils._pytree import (
    keystr,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_unflatten,
    treespec_dumps,
    treespec_loads,
)

import dtype_bridge as db
from dtype_bridge.tensors import pytree


def test_tree_map_follows_the_shapes_of_the_leaves():
    q = db.quantize(varied(4, 8, 70), "mxfp4")
    for function in (lambda t: t[:2], lambda t: t[1], lambda t: t[None], lambda t: t[:, 3:]):
        assert torch.equal(tree_map(function, q).dequantize(), function(q.dequantize()))
    for other in (q, q.swizzle(), db.quantize(varied(8, 8), "fp8_row")):
        with pytest.raises(db.ArgumentError, match="Index, split or reshape"):
            tree_map(lambda t: t[..., 1:], other)


def test_the_leaves_are_named_and_may_be_replaced_by_anything():
    q = sample("nvfp4", 3, 16)
    assert [keystr(path) for path, _ in tree_flatten_with_path(q)[0]] == [
        ".data",
        ".scale",
        ".global_scale",
    ]
    assert tree_map(torch.Tensor.dim, q).scale == 2
    assert tree_map(lambda t: t if t.dim() else None, q).global_scale is None


def test_structures_are_equal_whatever_the_links():
    q = sample("fp8", 4, 16)
    assert len({tree_flatten(q[:2])[1].context, tree_flatten(q[:2].clone())[1].context}) == 1
    assert tree_flatten(q[:2])[1] != tree_flatten(q)[1]


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        (db.Scheme("uint4", 4, zero_point=True), {"axis": 1}),
        (db.Scheme("int8", (2, 4)), {}),
        ("nvfp4", {"batch_dims": 1}),
        ("mxfp8", {"swizzle": True}),
        ("uint8", {"batch_dims": 1}),
    ],
    ids=str,
)
def test_leading_axes_may_come_go_or_be_cut(scheme, options):
    q = sample(scheme, 3, 5, 7, **options)
    for function in lambda t: t[1:], lambda t: t[2], lambda t: t[None, None]:
        assert_holds(tree_map(function, q), function(q.dequantize()))


def test_a_cut_of_the_packed_axis_counts_every_code():
    q = sample(db.Scheme("e2m3", 4), 3, 11)
    cut = tree_map(lambda t: t[:, : t.shape[1] * 2 // 3], q)
    assert_holds(cut, q.dequantize()[:, :8])
    longer = tree_map(lambda t: torch.cat([t, t], 1), sample(db.Scheme("e2m3", 4), 3, 4))
    assert longer.shape == (3, 8)


def with_leaves(q, **functions):
    leaves, structure = tree_flatten_with_path(q)
    return tree_unflatten(
        [functions.get(path[0].name, lambda t: t)(t) for path, t in leaves], structure
    )


def first_two(t):
    return t[:2]


@pytest.mark.parametrize(
    "call",
    [
        lambda: tree_map(lambda t: t[0], sample("mxfp8", 32, 3, axis=0)),
        lambda: with_leaves(sample("mxfp8", 3, 32), data=first_two),
        lambda: with_leaves(sample("mxfp8", 3, 32), data=lambda t: t.repeat(2, 1)),
        lambda: with_leaves(sample("mxfp6", 3, 32), data=lambda t: t[:, :4]),
        lambda: with_leaves(sample("mxfp8", 3, 32, swizzle=True), data=first_two),
        lambda: with_leaves(sample("mxfp8", 3, 32, swizzle=True), data=lambda t: t.repeat(2, 1)),
        lambda: with_leaves(sample("mxfp8", 3, 20, 32, swizzle=True), data=lambda t: t[0, 0]),
        lambda: with_leaves(
            sample("nvfp4", 3, 5, 16, batch_dims=1), data=first_two, scale=first_two
        ),
        lambda: with_leaves(sample("fp8", 3, 3, batch_dims=1), data=lambda t: t[0]),
        lambda: with_leaves(
            sample(db.Scheme("int8", 4, zero_point=True), 3, 4), data=first_two, scale=first_two
        ),
    ],
)
def test_leaves_that_do_not_belong_together_are_refused(call):
    with pytest.raises(db.ArgumentError, match="Index, split or reshape"):
        call()


def test_a_cut_marks_the_scale_that_it_shares_and_a_plain_map_keeps_the_gradient():
    q = db.quantize(torch.ones(3, 5, requires_grad=True), "fp8")
    assert with_leaves(q, data=first_two)._links.shared == ("scale",)
    assert tree_map(lambda t: t.to("meta"), q).dequantize().requires_grad


def test_an_export_holds_bytes_and_gives_the_dtypes_back(monkeypatch):
    q = sample("mxfp4", 3, 32, swizzle=True)
    monkeypatch.setattr(pytree, "is_exporting", lambda: True)
    leaves, structure = tree_flatten(q)
    assert [leaf.dtype for leaf in leaves] == [torch.uint8, torch.uint8]
    assert tree_flatten(tree_map(lambda t: 1, q))[0] == [1, 1]
    assert_same_quantized(tree_unflatten(leaves, structure), q)
    monkeypatch.undo()
    assert structure == tree_flatten(q)[1] and tree_leaves(q)[0] is q.data


def test_a_saved_structure_takes_its_sizes_from_the_leaves():
    structure = treespec_loads(
        treespec_dumps(tree_flatten(sample("mxfp4", 3, 32, swizzle=True))[1])
    )
    for rows in 3, 7:
        q = sample("mxfp4", rows, 32, swizzle=True)
        assert_same_quantized(tree_unflatten([raw(q.data), raw(q.scale)], structure), q)


def test_a_symbolic_size_is_saved_as_0():
    spec = sample("fp8", 3, 5)._spec._replace(shape=(mock.Mock(spec=torch.SymInt), 5))
    assert pytree._to_json(pytree._Context(spec, None))["shape"] == [0, 5]
