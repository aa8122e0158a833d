"""A module takes a role as a subclass of its own class, and sheds it again."""

import copy
import pickle

import accelerate
import peft
import pytest
import torch
from converted_models import (
    X,
    in_static_int8,
)
from torch import nn

from dtype_bridge import models, training
from dtype_bridge.models import subclasses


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


class Doubling(subclasses.Derived):
    def forward(self, x):
        return 2 * super().forward(x)


class Named(subclasses.Derived):
    @classmethod
    def _dtype_bridge_members(cls, base, *details):
        return {"__name__": "_".join(details)}


def with_two_roles():
    layer = nn.ReLU()
    subclasses.set_class(layer, subclasses.derived(Doubling, nn.ReLU))
    subclasses.set_class(layer, subclasses.derived(Named, type(layer), "a", "b"))
    return layer


def test_a_class_is_made_once_and_passes_for_its_base():
    cls = subclasses.derived(Doubling, nn.ReLU)
    assert cls is subclasses.derived(Doubling, nn.ReLU)
    assert (cls.__name__, cls.__module__) == ("ReLU", "torch.nn.modules.activation")


def test_roles_stack_and_come_off_one_by_one():
    layer = with_two_roles()
    assert type(layer).__name__ == "a_b" and subclasses.original_class(layer) is nn.ReLU
    subclasses.revert(layer)
    assert layer(torch.ones(1)) == 2
    subclasses.revert(layer)
    assert type(layer) is nn.ReLU


def test_a_copy_has_the_same_roles():
    layer = with_two_roles()
    _, construction, _ = layer.__reduce_ex__(2)
    assert construction == (Named, (Doubling, nn.ReLU), "a", "b")
    assert type(copy.deepcopy(layer)) is type(layer)


def test_calling_the_class_with_arguments_gives_an_ordinary_layer():
    cls = type(with_two_roles())
    assert type(cls(True)) is type(cls(inplace=True)) is nn.ReLU and type(cls()) is cls
    users_subclass = type("Own", (cls,), {})
    assert type(users_subclass(True)) is users_subclass


def test_an_offloading_hook_calls_the_new_classs_forward():
    layer = accelerate.cpu_offload(nn.Linear(64, 3), torch.device("cpu"))
    expected = 2 * layer(X)
    subclasses.set_class(layer, subclasses.derived(Doubling, nn.Linear))
    assert torch.equal(layer(X), expected)


def test_a_shallow_copy_shares_tensors_and_has_its_own_tables():
    norm = nn.BatchNorm1d(3)
    twin = subclasses.shallow_copy(norm)
    assert (
        twin.weight is norm.weight and type(subclasses.shallow_copy(norm, nn.Module)) is nn.Module
    )
    twin.weight = twin.running_mean = None
    twin.child = nn.ReLU()
    assert len(norm.state_dict()) == 5 and not [*norm.children()]


def test_a_recipe_comes_off_with_its_class_unless_a_later_class_lies_over_it():
    layer, wrapped, left_out = [training.convert(nn.Linear(32, 32), "mxfp8") for _ in range(2)] + [
        with_two_roles()
    ]
    wrapped.__class__ = later = type("Sharded", (type(wrapped),), {})
    left_out._dtype_bridge_left_out = "a reason"
    assert [subclasses.take_off_recipe(each) for each in (layer, wrapped, left_out, layer)] == [
        True,
        True,
        False,
        False,
    ]
    assert (type(layer), type(wrapped), type(left_out).__name__) == (nn.Linear, later, "a_b")
    assert not hasattr(left_out, "_dtype_bridge_left_out")
