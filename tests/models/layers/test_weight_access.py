"""A converted layer's weight is read as a tensor, or as the QuantizedTensor that it holds."""

import contextlib
import copy
from unittest import mock

import accelerate
import pytest
import torch
import transformers as tf
from converted_models import (
    X,
    as_int8,
)
from families import experts_of, mixture
from helpers import assert_same_quantized
from networks import held_bytes
from offloaded_models import OFFLOADS
from ranks import bytes_on_this_rank, mesh_of, on_ranks
from sharded_models import (
    assert_runs_alike,
    converted_as,
    network,
    parallel,
    second_of_three_ranks,
)
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.layers import weight_access

WEIGHTS = {  # A layer, its weight, and the axis of its inputs.
    "linear": (lambda: nn.Linear(64, 24), "weight", 1),
    "gpt2": (lambda: tf.pytorch_utils.Conv1D(24, 64), "weight", 0),
    "convolution": (lambda: nn.Conv2d(32, 8, 3), "weight", 1),
    "transposed": (lambda: nn.ConvTranspose2d(32, 8, 3), "weight", 0),
    "embedding": (lambda: nn.Embedding(24, 64), "weight", 1),
    "experts": (lambda: experts_of(mixture("Mixtral")), "down_proj", 2),
    "transposed experts": (lambda: experts_of(mixture("GptOss")), "gate_up_proj", 1),
}


@pytest.mark.parametrize(
    "scheme", ["nvfp4", "mxfp8", db.Scheme("uint4", 32, zero_point=True)], ids=str
)
@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_layer_holds_its_codes_itself_and_quantized_weight_shares_them(kind, scheme):
    make, name, axis = WEIGHTS[kind]
    layer = make()
    children, batch_dims = list(layer.children()), int("experts" in kind)
    expected = db.quantize(getattr(layer, name).detach(), scheme, axis, batch_dims=batch_dims)
    models.convert(layer, scheme, embeddings=True)
    q = models.quantized_weight(layer, name)
    assert_same_quantized(q, expected)
    assert list(layer.children()) == children
    own = dict(layer.named_parameters(recurse=False))
    assert all(p.is_contiguous() for p in own.values())
    assert not any(p.requires_grad for key, p in own.items() if key.startswith("stored_"))
    assert {q.data.data_ptr(), q.scale.data_ptr()} <= {p.data_ptr() for p in own.values()}
    q.copy_(torch.zeros(q.shape))
    assert not getattr(layer, name).any()


def test_quantized_weight_says_what_the_layer_has():
    with pytest.raises(db.ArgumentError, match="no quantized 'weight'. It has 'gate_up_proj' and"):
        models.quantized_weight(models.convert(experts_of(mixture("Mixtral")), "mxfp4"))
    for layer in nn.Linear(8, 8), models.convert(nn.Linear(8, 8), "bf16"):
        with pytest.raises(db.ArgumentError, match="models.convert"):
            models.quantized_weight(layer)


@pytest.mark.parametrize("kind", ["cpu", "disk", "leaves on disk"])
def test_an_offloaded_layers_weight_is_read_from_where_it_is(kind, tmp_path):
    make, offload = OFFLOADS[kind]
    model = models.convert(make()[0], "nvfp4")
    layer = next(layer for layer in model.modules() if "ConvertedLinear" in type(layer).__name__)
    expected = layer.weight.clone()
    offload(model, tmp_path)
    assert torch.equal(layer.weight, expected)
    assert torch.equal(models.quantized_weight(layer).dequantize(), expected)
    with pytest.raises(db.ArgumentError, match="copy"):
        models.quantized_weight(layer).copy_(expected)


@pytest.mark.slow
@on_ranks(2)
def test_quantized_weight_is_this_ranks_part_and_weight_refuses_writes():
    one = converted_as(network(), "nvfp4")
    model, rank = parallel(copy.deepcopy(one)), distributed.get_rank()
    for index, axis in (0, 0), (2, 1):
        expected = models.quantized_weight(one[index]).chunk(2, axis)[rank]
        assert_same_quantized(models.quantized_weight(model[index]), expected)
        with torch.no_grad(), pytest.raises(db.ArgumentError, match="restore"):
            model[index].weight.mul_(2)
    model.requires_grad_(True)
    assert [name for name, p in model.named_parameters() if p.requires_grad] == ["0.bias", "2.bias"]


def test_quantized_weight_takes_only_a_layer():
    with pytest.raises(db.ArgumentError, match="takes a layer, not a Tensor"):
        models.quantized_weight(X)


def test_a_weight_is_decoded_for_a_transform_and_for_onnx_as_for_anyone(monkeypatch):
    layer = nn.Linear(8, 3)
    expected = as_int8(layer.weight.detach(), 1)
    models.convert(layer, "int8_row")
    assert type(layer.weight) is not torch.Tensor and isinstance(layer.weight, nn.Parameter)
    assert_close(torch.func.grad(lambda x: (x * layer.weight).sum())(torch.ones(3, 8)), expected)
    monkeypatch.setattr(weight_access, "is_exporting_to_onnx", lambda: True)
    assert type(layer.weight) is torch.Tensor
    assert_close(layer.weight, expected)


def test_an_offloaded_weight_is_on_the_device_where_its_layer_computes():
    layer = models.convert(nn.Linear(8, 3), "int8_row")
    expected = layer.weight.clone()
    accelerate.cpu_offload(layer, torch.device("cpu"))
    assert layer.weight.is_cpu and torch.equal(layer.weight, expected)
    with pytest.raises(db.ArgumentError, match="copy"):
        models.quantized_weight(layer).copy_(expected)


@pytest.fixture
def mesh():
    with second_of_three_ranks() as mesh:
        yield mesh


@pytest.mark.parametrize("inputs", [None, "nvfp4"])
def test_a_sharded_weight_is_this_ranks_part_and_a_copy_if_the_cut_splits_its_tiles(inputs, mesh):
    layer = nn.Linear(32, 9)
    whole_weight = layer.weight.detach()
    expected = db.quantize(whole_weight, "nvfp4").dequantize()[3:6]
    layer.weight = nn.Parameter(
        distribute_tensor(layer.weight, mesh, [Shard(0)], src_data_rank=None)
    )
    with mock.patch.object(DTensor, "full_tensor", lambda self: whole_weight):
        weight = models.convert(layer, "nvfp4", activations=inputs).weight
    assert (weight.shape, weight.placements, weight._is_hf_initialized) == (
        (9, 32),
        (Shard(0),),
        True,
    )
    assert weight.to_local().shape == (3, 32) and torch.equal(weight.to_local(), expected)
    with pytest.raises(db.ArgumentError, match="copy") if inputs else contextlib.nullcontext():
        models.quantized_weight(layer).copy_(expected)


def test_a_weight_that_fsdp_holds_is_gathered_whole(mesh):
    layer = models.convert(nn.Linear(32, 9), "int8_row")
    expected = layer.weight.clone()
    for name, parameter in layer.named_parameters():
        layer._parameters[name] = DTensor.from_local(parameter.detach(), mesh, [Replicate()])
    assert layer.weight.placements == (Replicate(),) and torch.equal(
        layer.weight.to_local(), expected
    )


@pytest.mark.slow
@pytest.mark.newest_torch
@on_ranks(4)
def test_fsdp2_goes_on_top_of_tensor_parallelism():
    mesh, x = mesh_of(dp=2, tp=2), torch.randn(5, 64)
    for name in "rows", "swizzled":
        one = converted_as(network(), name)
        model = parallel(copy.deepcopy(one), mesh["tp"])
        fully_shard(model, mesh=mesh["dp"])
        assert bytes_on_this_rank(model) < 0.35 * held_bytes(one)
        assert torch.equal(model[2].weight.full_tensor(), one[2].weight)
        assert_runs_alike(model, one, x)
