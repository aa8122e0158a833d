import copy

import pytest
import torch
from ranks import mesh_of, on_ranks
from sharded_models import (
    assert_runs_alike,
    converted_as,
    network,
)
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from dtype_bridge import models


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
