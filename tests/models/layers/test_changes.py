import copy

import pytest
import torch
from converted_models import X, in_static_int8
from helpers import sqnr
from networks import mlp
from torch import nn
from torch.nn.utils import parametrize

from dtype_bridge import models


def odd_models():
    scripted, parametrized, shared = mlp().append(torch.jit.script(nn.Linear(32, 8))), mlp(), mlp()
    parametrize.register_parametrization(parametrized[0], "bias", nn.Tanh())
    shared[1].bias = shared[0].bias
    with torch.inference_mode():
        inferred = mlp().requires_grad_(False)
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(64, 64), nn.ReLU()))
    return scripted, parametrized, shared, inferred, traced


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("convert", [in_static_int8, lambda model: models.convert(model, "bf16")])
@torch.no_grad()
def test_odd_but_ordinary_models_convert_and_come_back(convert):
    for model in odd_models():
        expected = model(X)
        assert 30 < sqnr(expected, copy.deepcopy(convert(model))(X)) < 80
        assert 30 < sqnr(expected, models.restore(model)(X)) < 80
