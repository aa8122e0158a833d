import copy
import pickle

import peft
import pytest
import torch
from converted_models import X, in_static_int8
from torch import nn

from dtype_bridge import models


@pytest.mark.parametrize("cls", [nn.Conv1d, nn.Conv2d, nn.Conv3d])
def test_lora_trains_on_a_converted_convolution(cls):
    converted = models.convert(nn.Sequential(cls(8, 8, 3)), "fp8_row")
    x, results = torch.randn(2, 8, *[5] * int(cls.__name__[-2])), []
    for model in models.restore(copy.deepcopy(converted)), converted:
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False)
        y = peft.get_peft_model(model, config)(x)
        results.append([y, *torch.autograd.grad(y.sum(), model[0].lora_A.default.weight)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


class Nested(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.inner, self.act = nn.Linear(64, 64), nn.ReLU()

    def forward(self, x):
        return self.act(self.inner(super().forward(x)))


def test_converting_adds_no_name_that_a_user_could_have():
    model = nn.Sequential(
        Nested(), nn.Unflatten(1, (64, 1)), nn.Conv1d(64, 4, 1), nn.BatchNorm1d(4)
    )
    before = {module: set(dir(module)) for module in model.eval().modules()}
    in_static_int8(model)
    added = set().union(*[set(dir(module)) - names for module, names in before.items()])
    assert "stored_weight_dtype" in added
    assert not {name for name in added if not name.startswith(("_dtype_bridge_", "stored_", "__"))}
    assert torch.equal(pickle.loads(pickle.dumps(model))(X), model(X))
    (layer := nn.Linear(4, 4)).stored_weight_scale = 3
    assert "stored_weight_scale of its own" in models.plan(layer, "fp8").layers[""].reason


def test_a_class_that_registers_its_subclasses_is_not_told_of_ours():
    class Registered(nn.Linear):
        def __init_subclass__(cls, *, key):
            cls.key = key

    class Mine(Registered, key="mine"):
        pass

    assert models.convert(Mine(64, 4), "fp8").key == "mine"
