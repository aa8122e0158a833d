"""A module's tensors are read whole, wherever they are kept."""

from types import SimpleNamespace

import pytest
import torch
from converted_models import (
    as_int8,
)
from sharded_models import second_of_three_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.testing import assert_close

from dtype_bridge import models
from dtype_bridge.models.layers import whole_tensors


def test_own_parameters_and_buffers_are_read_without_their_gradients():
    layer = nn.Linear(8, 3, bias=False)
    layer.register_buffer("table", torch.ones(2))
    layer.child = nn.Linear(2, 2)
    tensors = whole_tensors.WholeTensors(layer)
    assert (list(tensors), len(tensors), tensors.is_sharded) == (["weight", "table"], 2, False)
    assert torch.equal(tensors["weight"], layer.weight) and not tensors["weight"].requires_grad


def test_a_given_value_goes_before_the_offloaded_one_in_the_copy_alone():
    place = SimpleNamespace(read=lambda name: torch.tensor(len(name)))
    tensors = whole_tensors.WholeTensors(nn.Linear(8, 3), place)
    assert dict(tensors.with_values({"bias": torch.tensor(-1)})) == {"weight": 6, "bias": -1}
    assert dict(tensors) == {"weight": 6, "bias": 4}


@pytest.mark.parametrize(
    ("scheme", "rounded"),
    [("bf16", lambda w: w.bfloat16().float()), ("int8_row", lambda w: as_int8(w, 1))],
)
def test_an_ordinary_weight_has_the_rounded_values_in_the_old_dtype(scheme, rounded):
    layer = nn.Linear(8, 3)
    expected = rounded(layer.weight.detach())
    assert_close(
        whole_tensors.WholeTensors(models.convert(layer, scheme)).ordinary("weight"), expected
    )


def test_once_shards_are_gathered_no_other_rank_is_needed():
    layer = nn.Linear(8, 3)
    with second_of_three_ranks() as mesh:
        layer.bias = nn.Parameter(DTensor.from_local(torch.ones(3), mesh, [Replicate()]))
        tensors = whole_tensors.WholeTensors(layer)
        gathered = tensors.with_shards_gathered()
    assert tensors.is_sharded and not gathered.is_sharded and gathered["bias"].tolist() == [1, 1, 1]
