"""A model in memory is read as a conversion or a checkpoint needs it."""

from dataclasses import replace

import accelerate
import pytest
import torch
from converted_models import (
    in_static_int8,
)
from helpers import assert_same_quantized
from networks import Function, mlp
from torch import nn

import dtype_bridge as db
from dtype_bridge import models, training
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.models import model_source
from dtype_bridge.models.layers import kv_cache
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.tensors.schemes import PRESETS


def source_of(model, state=None):
    return model_source.ModelSource(Survey(model), state)


def held(source, name="weight"):
    return source.held(next(each for each in source.survey.saved_tensors() if each.name == name))


def test_codes_are_read_as_they_are_with_their_scales_unswizzled():
    layer = nn.Linear(64, 5)
    expected = db.quantize(layer.weight.detach(), "mxfp4")
    source = source_of(models.convert(layer, "mxfp4", activations="mxfp4"))
    assert_same_quantized(source.read("weight"), expected)
    assert torch.equal(source.read("weight", slice(1, 3)).dequantize(), expected.dequantize()[1:3])
    assert torch.equal(source.read("bias"), layer.bias) and model_source.converted_weights(
        layer
    ) == ["weight"]
    weight = held(source)
    assert_same_quantized(weight.read(), expected)
    assert torch.equal(weight.read_unquantized(), expected.dequantize())
    assert weight.like.scale.is_meta and weight.like.scale.shape == (5, 2)
    assert weight[3:] == (PRESETS["mxfp4"], {}, None, False)


@pytest.mark.parametrize(
    ("make", "rotate", "is_grouped"),
    [
        (lambda: nn.Linear(8, 3), 8, False),
        (lambda: nn.ConvTranspose1d(6, 4, 3, groups=2), None, True),
    ],
)
def test_a_rotated_or_grouped_weight_is_read_as_the_ordinary_layer_holds_it(
    make, rotate, is_grouped
):
    layer = models.convert(make(), "int8_row", rotate=rotate)
    source = source_of(layer)
    assert torch.equal(source.read("weight"), layer.weight)
    assert (held(source).rotate, held(source).has_grouped_rows) == (rotate, is_grouped)


@pytest.mark.parametrize(
    ("span", "scheme", "scales"), [((0.0, 254.0), PRESETS["int8"], {"scale": 2}), ((), None, {})]
)
def test_static_inputs_are_saved_only_with_their_scales(span, scheme, scales):
    plan = models.plan(layer := nn.Linear(8, 3), "int8_row", activations="int8")
    models.convert(layer, replace(plan, layers={"": replace(plan.layers[""], input_range=span)}))
    assert held(source_of(layer))[3:5] == (scheme, scales)


def test_a_given_state_is_saved_in_place_of_the_models_unless_it_is_on_meta():
    layer = nn.Linear(8, 3)
    state = {"1.bias": torch.ones(3), "0.weight": torch.ones(3, 8, device="meta")}
    source = source_of(nn.Sequential(layer, layer), state)
    bias = held(source, "0.bias")
    assert bias.read().tolist() == [1, 1, 1] and (bias.like.is_meta, bias.like.shape) == (
        True,
        (3,),
    )
    assert bias[3:] == (None, {}, None, False) and not source.is_sharded
    assert torch.equal(held(source, "0.weight").read(), layer.weight)


def test_only_a_saved_tensor_that_is_not_offloaded_needs_values():
    model = nn.Sequential(accelerate.cpu_offload(nn.Linear(8, 3), torch.device("cpu")))
    model.register_buffer("unsaved", torch.ones(1, device="meta"), persistent=False)
    source = source_of(model)
    assert held(source, "0.bias").read().is_cpu and source.readers is source.readers
    with pytest.raises(CheckpointError, match="1.weight holds no values to save"):
        held(source_of(model.append(nn.Linear(3, 3, device="meta"))), "0.bias")


def test_cache_scales_and_compute_dtypes_are_named_as_tensors():
    model = models.convert(mlp(), "int8_row", overrides={"3": {"compute": "bf16"}})
    kv_cache.attach(model[1], {"k_scale": torch.tensor([3.0])}, "cpu")
    assert source_of(model).cache_scales() == {"1.k_scale": 3}
    assert source_of(model).compute_dtypes() == {"3.weight": torch.bfloat16}


@pytest.mark.parametrize(
    ("convert", "beginnings"),
    [
        (lambda model: models.convert(model, "int8_row", activations="int8_row"), []),
        (lambda model: models.convert(model, "bf16"), []),
        (lambda model: training.convert(model, "mxfp8"), []),
        (in_static_int8, ["Quantized functional"]),
        (
            lambda model: training.convert(model, training.Recipe(None, "nvfp4", None)),
            ["Layers in"],
        ),
        (lambda model: models.convert(model, "bf16", activations="fp8_row"), ["Quantized inputs"]),
    ],
)
def test_what_a_checkpoint_cannot_express_is_named(convert, beginnings):
    model = convert(Function(lambda self, x: self.fc(x) + x, fc=nn.Linear(64, 64)))
    assert [
        " ".join(note.split()[:2]) for note in source_of(model).unsaved_features()
    ] == beginnings


def test_each_kind_of_loss_is_named_once():
    model = nn.Sequential(*[nn.Linear(32, 32) for _ in range(4)])
    training.convert(model[:2], training.Recipe(None, "mxfp4", None))
    models.convert(model[2:], "bf16", activations="fp8_row")
    aware, inputs = source_of(model).unsaved_features()
    assert "training, such as 0," in aware and "plain weight, as in 2," in inputs
