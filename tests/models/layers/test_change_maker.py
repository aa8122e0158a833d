"""Which of a layer's tensors change, and which of them tied layers share."""

import copy
import weakref

import pytest
import torch
from converted_models import (
    tied_pair,
)
from networks import mlp
from sharded_models import cut_here, second_of_three_ranks
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.layers import change_maker
from dtype_bridge.models.model_source import ModelSource
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.sources import Conversion


def test_a_plain_dtype_casts_the_layers_and_leaves_the_norms():
    model, x = mlp(), torch.randn(4, 64)
    expected = copy.deepcopy(model)
    expected[0].bfloat16().float(), expected[3].bfloat16().float()
    models.convert(model, "bf16")
    dtypes = [p.dtype for p in model.parameters() if p.numel()]
    assert dtypes == [torch.bfloat16] * 2 + [torch.float32] * 2 + [torch.bfloat16] * 2
    assert_close(model(x), expected(x))
    assert_close(models.restore(model).state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_converting_again_changes_the_scheme_and_restore_undoes_it():
    model = mlp()
    model[3].requires_grad_(False)
    keys, w = list(model.state_dict()), model[0].weight.detach()
    models.restore(models.convert(models.convert(model, "int8_row"), "mxfp4"))
    assert [type(m) for m in model] == [type(m) for m in mlp()]
    assert list(model.state_dict()) == keys
    assert (model[0].weight.requires_grad, model[3].weight.requires_grad) == (True, False)
    expected = db.quantize(db.quantize(w, "int8_row").dequantize(), "mxfp4").dequantize()
    assert torch.equal(model[0].weight, expected)


def maker_for(model, scheme=None, new_values=None, **options):
    survey = Survey(model)
    layers = models.plan(model, scheme, **options).layers if scheme else {}
    weight_of = Conversion(ModelSource(survey), layers).for_layer
    return change_maker.ChangeMaker(survey, layers, weight_of, new_values or {})


CODES = "stored_weight_data_int8"


def test_quantizing_changes_only_the_weight_and_touches_no_layer():
    model = nn.Sequential(nn.Linear(8, 3).requires_grad_(False))
    change = maker_for(model, "int8_row")(model[0], ["0"])
    scales = "stored_weight_scale_float32_per_row"
    assert list(change.tensors.values) == ["stored_weight_dtype", CODES, scales]
    assert not change.weights["weight"].trainable and not change.weights["weight"].tie.is_shared
    assert list(model.state_dict()) == ["0.weight", "0.bias"]


def test_tied_layers_get_the_same_codes_and_each_its_own_dtype():
    model = tied_pair()
    make = maker_for(model, "int8_row")
    first, second = make(model[0], ["0"]), make(model[1], ["1"])
    assert first.tensors.values[CODES] is second.tensors.values[CODES]
    assert (
        first.tensors.values["stored_weight_dtype"]
        is not second.tensors.values["stored_weight_dtype"]
    )
    assert first.weights["weight"].tie is second.weights["weight"].tie
    assert second.weights["weight"].entry.module == "1"


@pytest.mark.parametrize(("scheme", "name"), [("int8_row", CODES), ("bf16", "weight")])
def test_the_tensors_of_an_untied_layer_are_not_kept(scheme, name):
    layer = nn.Linear(8, 3)
    make = maker_for(layer, scheme)
    tensor = weakref.ref(make(layer, [""]).tensors.values[name])
    assert tensor() is None


@pytest.mark.parametrize("count", [2, 3])
def test_tied_weights_are_cast_and_restored_as_one(count):
    model = nn.Sequential(*[nn.Linear(8, 8) for _ in range(count)])
    for layer in model:
        layer.weight = model[0].weight
    for step in lambda: models.convert(model, "bf16"), lambda: models.restore(model):
        step()
        assert len({id(layer.weight) for layer in model}) == 1
        assert len({id(layer.bias) for layer in model}) == count
    assert model[0].weight.dtype == model[0].bias.dtype == torch.float32


def test_different_new_values_part_a_tie():
    model, ones, zeros = tied_pair(), torch.ones(32, 32), torch.zeros(32, 32)
    make = maker_for(model, new_values={model[0]: {"weight": ones}, model[1]: {"weight": zeros}})
    assert make(model[0], []).tensors.values["weight"] is ones
    assert make(model[1], []).tensors.values["weight"] is zeros


def test_a_plain_dtype_casts_floating_parameters_and_no_buffer_or_integer():
    layer = nn.Linear(8, 3)
    layer.count = nn.Parameter(torch.tensor([5]), requires_grad=False)
    layer.register_buffer("table", torch.zeros(2))
    make = maker_for(layer, "bf16", new_values={layer: {"table": torch.ones(2)}})
    assert {name: x.dtype for name, x in make(layer, [""]).tensors.values.items()} == {
        "stored_weight_dtype": torch.float32,
        "table": torch.float32,
        "weight": torch.bfloat16,
        "bias": torch.bfloat16,
    }


def test_a_layer_goes_from_codes_to_a_plain_dtype_and_back():
    layer = models.convert(models.convert(nn.Linear(8, 3), "int8_row"), "bf16")
    assert layer.weight.dtype == layer.bias.dtype == torch.bfloat16
    assert models.convert(layer, "int8_row").bias.dtype == torch.float32


@pytest.fixture
def mesh():
    with second_of_three_ranks() as mesh:
        yield mesh


@pytest.mark.parametrize(("scheme", "name"), [("int8_row", CODES), ("bf16", "weight")])
def test_a_sharded_layer_gets_this_ranks_rows(scheme, name, mesh):
    layer = cut_here(nn.Linear(8, 6), mesh, ColwiseParallel())
    change = maker_for(layer, scheme)(layer, [""])
    assert change.weights["weight"].sharding.local_shape == (2, 8)
    assert change.tensors.values[name].to_local().shape == (2, 8)
