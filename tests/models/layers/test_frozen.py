import copy
import pickle

import pytest
from networks import mlp
from torch import nn

from dtype_bridge import models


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
