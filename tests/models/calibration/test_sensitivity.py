import copy

import pytest
import torch
from networks import Function
from torch import nn

from dtype_bridge import models


def only_read(self, x):
    return x @ self.layer.weight.T


def in_a_tuple(self, x):
    return self.layer(x)[0]


class WithBias(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight), self.bias


def attention():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    layer.self_attn.out_proj.weight.data *= 10
    return layer


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (attention, "self_attn.out_proj"),
        (lambda: Function(only_read, layer=nn.Linear(64, 32)), "layer"),
        (lambda: Function(in_a_tuple, layer=WithBias(64, 32)), "layer"),
    ],
)
def test_a_layer_alone_is_blamed_for_the_whole_kl_however_it_is_used(make, name):
    original = make()
    converted = models.convert(copy.deepcopy(original), None, overrides={name: "nvfp4"})
    result = models.compare(original, converted, list(torch.randn(64, 1, 16, 64)))
    assert result.layers[name] == pytest.approx(result.kl, rel=0.5) and result.kl > 1e-4
