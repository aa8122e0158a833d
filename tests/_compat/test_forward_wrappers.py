"""The forward that a library's wrapper keeps is found, and an unknown wrapper is not trusted."""

import copy
import functools
from types import SimpleNamespace

import accelerate
import pytest
import torch
from converted_models import X
from diffusers.hooks import HookRegistry, ModelHook
from helpers import sqnr
from networks import flux
from offloaded_models import OFFLOADS
from torch import nn
from transformers.distributed.tensor_parallel import TensorParallelLayer

from dtype_bridge import models, training
from dtype_bridge._compat import forward_wrappers


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["device_map", "cpu", "leaves on disk"])
def test_an_offloaded_model_goes_on_a_recipe_and_comes_off_it(kind, tmp_path):
    make, offload = OFFLOADS[kind]
    model, inputs = make()
    twin = copy.deepcopy(model)
    model = offload(model, tmp_path)
    for recipe in training.Recipe(None, "nvfp4", None), "mxfp8":
        outputs = [training.convert(each, recipe)(*inputs)[0] for each in (model, twin)]
        assert sqnr(*outputs) > (40 if make is flux and recipe == "mxfp8" else 110)
    assert sqnr(outputs[0], training.restore(model)(*inputs)[0]) < 60
    assert sqnr(training.restore(twin)(*inputs)[0], model(*inputs)[0]) > 110


def test_a_layer_under_an_unknown_hook_is_named():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].forward = lambda x: x
    with pytest.warns(UserWarning, match="replaced the forward: 1"):
        models.plan(model, "fp8")


class Replacing(ModelHook):
    def new_forward(self, module, x):
        return self.fn_ref.original_forward(x)


def by_accelerate(module):
    accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())


def by_diffusers(module, name="group_offloading", hook=ModelHook):
    HookRegistry.check_if_exists_or_initialize(module).register_hook(hook(), name)


def by_transformers(module):
    TensorParallelLayer().install_forward(module, None)


@pytest.mark.parametrize(
    "wrappers",
    [
        [by_accelerate],
        [by_diffusers],
        [functools.partial(by_diffusers, hook=Replacing)],
        [by_transformers],
        [by_transformers, by_accelerate, by_diffusers],
    ],
)
def test_the_innermost_slot_makes_the_wrappers_call_a_new_class(wrappers):
    module = nn.Identity()
    for wrap in wrappers:
        wrap(module)
    slot, outermost = forward_wrappers.innermost_slot(module), module.forward
    assert forward_wrappers.reaches_own_forward(module)
    module.__class__ = nn.Tanh
    slot.point_at(module)
    assert module.forward is outermost and torch.equal(module(X), X.tanh())


def test_a_module_with_no_wrapper_has_no_slot_and_reaches_its_forward():
    assert forward_wrappers.innermost_slot(nn.ReLU()) is None
    assert forward_wrappers.reaches_own_forward(nn.ReLU())


@pytest.mark.parametrize("library", ["users", "accelerate", "diffusers", "transformers", "a"])
def test_another_function_of_any_library_is_unknown(library):
    module = nn.Identity()
    module._old_forward = module.forward
    module.forward = eval("lambda x: x", {"__name__": library})
    assert not forward_wrappers.reaches_own_forward(module)


@pytest.mark.parametrize("library", ["users", "a"])
def test_a_function_that_only_looks_like_a_librarys_is_unknown(library):
    module = nn.Identity()
    module._old_forward = original_forward = module.forward
    function_reference = SimpleNamespace(original_forward=original_forward)

    def new_forward(x):
        return original_forward(x), function_reference

    module.forward = type(new_forward)(
        new_forward.__code__, {"__name__": library}, closure=new_forward.__closure__
    )
    assert forward_wrappers.innermost_slot(module) is None


def test_a_builtin_another_method_and_another_modules_forward_are_unknown():
    module = nn.Identity()
    for forward in torch.relu, module.extra_repr, nn.Identity().forward:
        module.forward = forward
        assert forward_wrappers.innermost_slot(module) is None


def test_only_the_hooks_of_diffusers_that_offload_leave_the_forward_as_it_is():
    module = nn.Identity()
    for name in "group_offloading", "layer_execution_tracker", "lazy_prefetch_group_offloading":
        by_diffusers(module, name)
    assert forward_wrappers.reaches_own_forward(module)
    by_diffusers(module, "layerwise_casting")
    assert not forward_wrappers.reaches_own_forward(module)
