"""How a change is described, and what applying it does to a layer's tables."""

import copy

import pytest
import torch
from converted_models import (
    X,
    entry,
    in_static_int8,
    tied_pair,
)
from helpers import sqnr
from networks import mlp
from sharded_models import cut_here, second_of_three_ranks
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel
from torch.nn.utils import parametrize
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.layers import changes
from dtype_bridge.models.layers.storage import stored_weights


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


DTYPE, CODES = "stored_weight_dtype", "stored_weight_data_int8"
SCALES = "stored_weight_scale_float32_per_row"
INPUT_SCALE = "stored_weight_input_scale_for_int8_float32_per_tensor"


def rounded(layer):
    q = db.quantize(layer.weight.detach(), "int8_row")
    return changes.RoundedWeight(q, torch.float16, q.device, {"scale": torch.tensor(1.0)})


def quantizing(layer):
    weight = rounded(layer)
    stored = changes.record_for(entry(shape=(3, 8), activations="int8"), weight)
    values = changes.side_tensors(stored, weight) | stored.held_tensors(weight.quantized)
    return changes.change_of(layer, {"weight": stored}, values)


def give(layer, applier=None, **values):
    (applier or changes.ChangeApplier()).apply(layer, changes.change_of(layer, {}, values))


def test_a_record_names_codes_only_for_a_quantized_weight():
    weight = rounded(nn.Linear(8, 3))._replace(memory_format=torch.channels_last)
    stored = changes.record_for(entry(activations="int8"), weight)
    assert stored.tensor_names == [DTYPE, CODES, SCALES, INPUT_SCALE]
    assert stored.memory_format == "channels_last"
    plain = changes.RoundedWeight(None, torch.float32, "cpu")
    assert changes.record_for(entry("bf16"), plain).tensor_names == [DTYPE]


def test_the_dtype_is_held_by_an_empty_tensor_and_an_input_scale_as_a_copy_of_its_bits():
    weight = rounded(nn.Linear(8, 3))._replace(quantized=None)
    stored = changes.record_for(entry("bf16", (3, 8, 5), "int8"), weight)
    tensors = changes.side_tensors(stored, weight)
    weight.input_scales["scale"].zero_()
    assert (tensors[DTYPE].shape, tensors[DTYPE].dtype) == ((0, 0, 0), torch.float16)
    assert tensors[INPUT_SCALE].item() == 0x3F800000


def test_stored_tensors_take_the_weights_place_and_give_it_back():
    layer = nn.Linear(8, 3)
    bias, change = layer.bias, quantizing(layer)
    assert (change.tensors.buffers, change.tensors.outdated) == ([INPUT_SCALE], ["weight"])
    changes.ChangeApplier().apply(layer, change)
    assert list(layer._parameters) == [DTYPE, CODES, SCALES, "bias"] and layer.bias is bias
    assert list(layer._buffers) == [INPUT_SCALE] and stored_weights(layer) == change.weights
    assert not layer.requires_grad_(True).stored_weight_dtype.requires_grad

    back = changes.change_of(layer, {}, {"weight": torch.ones(3, 8)})
    assert back.tensors.outdated == [DTYPE, CODES, SCALES, INPUT_SCALE]
    changes.ChangeApplier().apply(layer, back)
    assert list(layer.state_dict()) == ["weight", "bias"] and not stored_weights(layer)
    assert layer.weight.requires_grad and layer.weight.all()


def test_a_cast_weight_stays_a_parameter_after_the_one_that_holds_its_dtype():
    assert list(models.convert(nn.Linear(8, 3), "bf16")._parameters) == [DTYPE, "weight", "bias"]


def test_a_buffer_stays_one():
    norm, mean = nn.BatchNorm1d(3), torch.ones(3)
    give(norm, running_mean=mean)
    assert norm._buffers["running_mean"] is mean and list(norm._parameters) == ["weight", "bias"]


@pytest.mark.parametrize(
    ("dtype", "keeps_memory"),
    [(torch.float32, True), (torch.float16, False), (torch.float64, False)],
)
@pytest.mark.parametrize("is_inference", [False, True])
def test_a_parameter_stays_the_same_object(dtype, keeps_memory, is_inference):
    with torch.inference_mode(is_inference):
        layer = nn.Linear(8, 3).requires_grad_(False)
        layer.bias.grad = torch.ones(3)
    bias, memory, values = layer.bias, layer.bias.data, torch.ones(3, dtype=dtype)
    give(layer, bias=values)
    assert layer.bias is bias and bias.dtype == dtype and torch.equal(bias, values)
    assert (bias.data_ptr() == memory.data_ptr()) == keeps_memory == (bias.grad is not None)
    assert bias.is_inference() == is_inference


@pytest.mark.parametrize(("old", "new"), [("meta", "cpu"), ("cpu", "meta")])
def test_a_parameter_that_leaves_or_enters_the_meta_device_is_replaced(old, new):
    layer = nn.Linear(8, 3, device=old).requires_grad_(False)
    give(layer, bias=torch.ones(3, device=new))
    assert layer.bias.device.type == new and not layer.bias.requires_grad


def test_layers_share_a_parameter_exactly_if_they_get_the_same_tensor():
    model, applier = tied_pair(), changes.ChangeApplier()
    bias = torch.ones(32)
    give(model[0], applier, weight=torch.ones(32, 32), bias=bias)
    give(model[1], applier, weight=torch.zeros(32, 32), bias=bias)
    assert model[0].bias is model[1].bias
    assert model[0].weight.all() and not model[1].weight.any()


@pytest.fixture
def mesh():
    with second_of_three_ranks() as mesh:
        yield mesh


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_sharded_parameter_is_replaced_only_to_be_cast(dtype, mesh):
    layer = cut_here(nn.Linear(8, 6), mesh, ColwiseParallel())
    old = layer.bias
    give(layer, bias=torch.ones_like(old, dtype=dtype))
    assert (layer.bias is old) == (dtype == torch.float32)
    assert_close(layer.bias.to_local(), torch.ones(2, dtype=dtype))
