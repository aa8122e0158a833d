import dataclasses
import types

import pytest
import torch
from helpers import sqnr
from networks import Function
from outliers import outlier_norm, smoothed_only
from torch import nn

from dtype_bridge import models


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.fc(y := self.norm(x)) + y,
        lambda self, x: self.fc(self.norm(x).tanh()),
        lambda self, x: self.fc(self.norm(x)) + self.norm.weight,
        lambda self, x: self.fc(self.norm(x)) + self.fc(x),
        lambda self, x: self.fc(self.norm(x).flip(-1)),
    ],
)
def test_a_norm_that_anything_else_reads_is_not_smoothed(forward):
    model, x = Function(forward, norm=nn.LayerNorm(32), fc=nn.Linear(32, 32)), torch.randn(64, 32)
    model.norm.weight.data[::8] = 10
    expected = model(x)
    with pytest.warns(UserWarning, match="Nothing was smoothed"):
        models.convert(model, "int8_row", batches=[x], smooth=True)
    assert sqnr(expected, model(x)) > 35


@dataclasses.dataclass
class Outputs:
    embedding: torch.Tensor
    logits: torch.Tensor


@pytest.mark.parametrize("container", [Outputs, types.SimpleNamespace])
@pytest.mark.parametrize("run", [lambda model, x: model(x), lambda model, x: model(x).logits])
def test_a_norm_whose_output_is_returned_is_not_smoothed(container, run):
    def forward(self, x):
        embedding = self.norm(x)
        return container(embedding=embedding, logits=self.head(embedding))

    model, x = Function(forward, norm=outlier_norm(), head=nn.Linear(64, 8)), torch.randn(256, 64)
    expected = model(x).embedding
    with pytest.warns(UserWarning, match="Nothing was smoothed"):
        smoothed_only(model, [x], run=run)
    assert torch.equal(model(x).embedding, expected)
