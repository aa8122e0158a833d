import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dtype_bridge import models, training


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
