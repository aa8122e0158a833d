"""Nothing makes the Parameters that hold codes and scales trainable."""

import copy
import pickle

import pytest
import torch
from networks import mlp
from sharded_models import second_of_three_ranks
from torch import nn
from torch.distributed.tensor import DTensor

from dtype_bridge import models
from dtype_bridge.models.layers import frozen


def set_one_by_one(model):
    for parameter in model.parameters():
        parameter.requires_grad = True


@pytest.mark.parametrize("unfreeze", [lambda model: model.requires_grad_(True), set_one_by_one])
@pytest.mark.parametrize(
    "treat",
    [
        lambda model: model,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.to("meta").to_empty(device="cpu"),
        lambda model: model.load_state_dict(model.state_dict(), assign=True) and model,
    ],
)
def test_asking_for_gradients_leaves_the_codes_frozen(treat, unfreeze):
    model = treat(models.convert(mlp().requires_grad_(False), "nvfp4"))
    unfreeze(nn.Sequential(model))
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert trainable == ["0.bias", "1.weight", "1.bias", "3.bias"]


def test_a_frozen_parameter_passes_over_every_request_for_a_gradient():
    parameter = frozen.FrozenParameter(torch.ones(3, requires_grad=True), requires_grad=True)
    parameter.requires_grad = True
    assert parameter.requires_grad_() is parameter and parameter.requires_grad is False
    assert not (parameter * 2).requires_grad


def test_freezing_keeps_the_object_and_stops_autograd():
    parameter = nn.Parameter(torch.ones(3))
    frozen.freeze(parameter)
    assert not (parameter.requires_grad_() * 2).requires_grad


def test_a_tensor_of_another_class_keeps_it_and_a_distributed_one_stays_frozen():
    plain = torch.ones(3)
    frozen.freeze(plain)
    assert type(plain) is torch.Tensor and plain.requires_grad_().requires_grad
    with second_of_three_ranks() as mesh:
        parameter = nn.Parameter(DTensor.from_local(torch.ones(3), mesh), requires_grad=False)
        frozen.freeze(parameter)
        parameter.requires_grad_(True)
    assert isinstance(parameter, DTensor) and not parameter.requires_grad
