"""A nested input gives an output that is nested in the same way."""

import pytest
import torch
from converted_models import (
    X,
)
from torch import nn
from torch.testing import assert_close

from dtype_bridge import models, training
from dtype_bridge.models.layers import nested


def on_a_recipe(layer):
    return training.convert(layer, "mxfp8")


@pytest.mark.parametrize("convert", [lambda layer: models.convert(layer, "int8_row"), on_a_recipe])
@pytest.mark.parametrize("heads", [False, True])
def test_a_jagged_input_gives_a_jagged_output(convert, heads):
    sequences = [torch.randn(3, 2, 32), torch.randn(7, 2, 32)]
    x = torch.nested.nested_tensor(sequences, layout=torch.jagged, requires_grad=True)
    x = x.transpose(1, 2) if heads else x
    layer = convert(nn.Linear(32, 32))
    y = x + layer(x)
    assert_close(y.unbind(), [part + layer(part) for part in x.unbind()])
    assert y.requires_grad


def test_an_embedding_takes_jagged_indices():
    table = models.convert(nn.Embedding(9, 32), "nvfp4", embeddings=True)
    indices = torch.nested.nested_tensor(
        [torch.tensor([1, 8]), torch.tensor([3])], layout=torch.jagged
    )
    assert torch.equal(table(indices).values(), table.weight[[1, 8, 3]])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_each_sequence_keeps_its_length_and_its_layout(layout):
    x = torch.nested.nested_tensor([X[:3], X[3:]], layout=layout)
    y = nested.over_nested(lambda dense: dense[:, :5] * 2, x)
    assert y.layout == layout
    assert_close(y.unbind(), (X[:3, :5] * 2, X[3:, :5] * 2))


def test_holes_between_sequences_stay():
    x = torch.nested.nested_tensor_from_jagged(X, torch.tensor([0, 3, 8]), torch.tensor([2, 4]))
    assert_close(nested.over_nested(torch.neg, x).unbind(), (-X[:2], -X[3:7]))
