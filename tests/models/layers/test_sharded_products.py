"""Each rank multiplies or looks up its own part, and the result says how the parts join."""

import copy
import functools
from unittest import mock

import pytest
import torch
from ranks import mesh_of, on_ranks
from sharded_models import assert_runs_alike, converted_as, network, second_of_three_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.testing import assert_close

from dtype_bridge import models
from dtype_bridge.models.layers import sharded_products


@pytest.mark.slow
@pytest.mark.parametrize("converts_first", [True, False])
@pytest.mark.parametrize(("name", "hidden"), [("swizzled", 96), ("swizzled", 63), ("rows", 33)])
@on_ranks(2)
def test_a_cut_may_be_uneven_or_fall_inside_a_tile_of_swizzled_scales(name, hidden, converts_first):
    original, x = network(hidden), torch.randn(5, 64)
    one = converted_as(copy.deepcopy(original), name)
    # An uneven output has to stay a DTensor, as torch cannot tell its size from one rank's part.
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    if converts_first:
        model = parallelize_module(converted_as(original, name), mesh_of(tp=2), plan)
    else:
        model = converted_as(parallelize_module(original, mesh_of(tp=2), plan), name)
    assert_runs_alike(model, one, x)


@pytest.mark.slow
@pytest.mark.parametrize("converts_first", [True, False])
@pytest.mark.parametrize("style", ["rows", "columns"])
@pytest.mark.parametrize("scheme", ["nvfp4", "int8_row", "fp8", "bf16"])
@on_ranks(2)
def test_an_embedding_is_cut_either_way(scheme, style, converts_first):
    table, indices = nn.Embedding(51, 64), torch.tensor([[50, 0, 26], [25, 7, 7]])
    one = models.convert(copy.deepcopy(table), scheme, embeddings=True)
    plan = (
        RowwiseParallel(input_layouts=Replicate())
        if style == "rows"
        else ColwiseParallel(output_layouts=Replicate())
    )
    steps = [
        lambda: models.convert(table, scheme, embeddings=True),
        lambda: parallelize_module(table, mesh_of(tp=2), plan),
    ]
    for step in steps if converts_first else reversed(steps):
        step()
    assert torch.equal(table(indices) + 0, one(indices))


@pytest.fixture
def mesh():
    with second_of_three_ranks() as mesh:
        yield mesh


def whole_on_each_rank(x, mesh):
    return DTensor.from_local(x, mesh, [Replicate()])


@pytest.mark.parametrize("in_axis", [0, 1])
@pytest.mark.parametrize("leading", [(4,), (2, 4), (2, 1, 4)])
@pytest.mark.parametrize("cut", ["inputs", "outputs", "nothing"])
def test_a_rank_multiplies_its_part(cut, leading, in_axis, mesh):
    x, w = torch.randn(*leading, 9), torch.randn(9, 7)
    placement, own_x, own_w, expected_placement = {
        "inputs": (Shard(in_axis), x[..., 3:6], w[3:6], Partial()),
        "outputs": (Shard(1 - in_axis), x, w[:, 3:6], Shard(len(leading))),
        "nothing": (Replicate(), x, w, Replicate()),
    }[cut]
    matrix = sharded_products.CutMatrix(mesh, [placement], (7, 9) if in_axis else (9, 7), in_axis)
    y = sharded_products.sharded_product(
        lambda x, bias: x @ own_w, whole_on_each_rank(x, mesh), None, matrix
    )
    assert (y.shape, y.placements) == ((*leading, 7), (expected_placement,))
    assert_close(y.to_local(), own_x @ own_w)


def test_a_bias_goes_into_the_product_unless_that_is_a_partial_sum(mesh):
    x, bias = whole_on_each_rank(torch.ones(4, 9), mesh), torch.arange(1.0, 7)
    multiply = mock.Mock(return_value=torch.zeros(4, 2))
    by_outputs = sharded_products.CutMatrix(mesh, [Shard(0)], (6, 9), 1)
    sharded_products.sharded_product(
        multiply, x, distribute_tensor(bias, mesh, [Shard(0)], src_data_rank=None), by_outputs
    )
    assert multiply.call_args.args[1].tolist() == [3, 4]
    multiply.return_value = torch.zeros(4, 6)
    y = sharded_products.sharded_product(
        multiply, x, whole_on_each_rank(bias, mesh), by_outputs._replace(placements=[Shard(1)])
    )
    assert multiply.call_args.args[1] is None
    assert_close(y.to_local()[0] * (3 if y.placements[0].is_partial() else 1), bias)


def test_a_rank_gives_zeros_for_the_rows_of_others(mesh):
    table, indices = torch.randn(8, 5), torch.tensor([[2, 3, 4], [5, 6, 0]])
    matrix = sharded_products.CutMatrix(mesh, [Shard(0)], (8, 5), 0)
    look_up = functools.partial(functional.embedding, weight=table[3:6])
    y = sharded_products.sharded_lookup(look_up, whole_on_each_rank(indices, mesh), matrix)
    assert y.placements == (Partial(),)
    assert torch.equal(
        y.to_local(), table[indices] * torch.tensor([[0, 1, 1], [1, 0, 0]])[..., None]
    )


def test_a_rank_with_some_columns_has_them_for_every_row(mesh):
    table, indices = torch.randn(8, 5), torch.tensor([7, 0, 3])
    matrix = sharded_products.CutMatrix(mesh, [Shard(1)], (8, 5), 0)
    y = sharded_products.sharded_lookup(
        lambda rows: table[rows, 2:4], whole_on_each_rank(indices, mesh), matrix
    )
    assert (y.shape, y.placements) == ((3, 5), (Shard(1),))
    assert torch.equal(y.to_local(), table[indices, 2:4])
