import copy

import pytest
import torch
import transformers as tf
from families import experts_of, mixture
from helpers import assert_same_quantized
from networks import held_bytes
from offloaded_models import (
    OFFLOADS,
)
from ranks import bytes_on_this_rank, mesh_of, on_ranks
from sharded_models import (
    assert_runs_alike,
    converted_as,
    network,
    parallel,
)
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

import dtype_bridge as db
from dtype_bridge import models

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
