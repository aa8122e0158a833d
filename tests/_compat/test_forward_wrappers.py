import copy

import pytest
from helpers import sqnr
from networks import flux
from offloaded_models import (
    OFFLOADS,
)
from torch import nn

from dtype_bridge import models, training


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
