"""Moving a converted model moves its codes and scales, and casting it leaves them alone."""

import copy

import peft
import pytest
import torch
from converted_models import (
    X,
    entry,
    tied_pair,
)
from networks import Function, held_bytes, llama
from sharded_models import cut_here, second_of_three_ranks
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel
from torch.testing import assert_close

from dtype_bridge import models
from dtype_bridge.models.layers import moving
from dtype_bridge.models.layers.storage import StoredWeight


def test_a_cast_that_reaches_integers_changes_no_code_and_no_scale():
    model = Function(lambda self, x: self.a(x) + self.b(x), a=nn.Linear(64, 8), b=nn.Linear(64, 8))
    plan = models.calibrate(model, models.plan(model, "fp8_row", activations="uint8"), [X])
    expected = copy.deepcopy(models.convert(model, plan)).half()(X.half())
    assert plan.operators and torch.equal(model.type(torch.float16)(X.half()), expected)


def test_peft_prepares_a_converted_model_for_training():
    model = peft.prepare_model_for_kbit_training(models.convert(llama().bfloat16(), "nvfp4"))
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float32


def test_generate_and_ties_survive():
    model, prompt = models.convert(llama(), "nvfp4", embeddings=True), torch.tensor([[1, 5, 9]])
    size = held_bytes(model)
    assert held_bytes(copy.deepcopy(model).to("meta")) == size
    tokens = model.generate(prompt, max_new_tokens=5, do_sample=False)
    models.restore(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(tokens, model.generate(prompt, max_new_tokens=5, do_sample=False))


@pytest.mark.slow
def test_a_converted_model_is_made_channels_last():
    layer, x = models.convert(nn.Conv2d(32, 8, 3), "nvfp4"), torch.randn(2, 32, 6, 6)
    y = layer.to(memory_format=torch.channels_last)(x)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert y.is_contiguous(memory_format=torch.channels_last) and compiled.stride() == y.stride()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_bits_keep_their_dtype_and_strides_whatever_the_transform(dtype):
    bits = torch.arange(120, dtype=torch.int32).view(2, 3, 4, 5)
    for transform in lambda x: x.type(dtype), lambda x: x.mT.contiguous().mT if x.dim() > 1 else x:
        moved = moving.moved_only(bits, transform)
        assert_close(moved, bits, check_stride=True)
    moved = moving.moved_only(bits, lambda x: x.to("meta", dtype))
    assert (moved.is_meta, moved.dtype) == (True, torch.int32)


def test_a_transform_that_only_copies_is_applied():
    bits = torch.arange(6).view(2, 3)
    assert moving.moved_only(bits, torch.clone).data_ptr() != bits.data_ptr()


def test_a_cast_reaches_only_the_dtypes_tensor_and_the_bias():
    layer = models.convert(nn.Linear(8, 3), "int8_row").type(torch.float16)
    dtypes = [torch.float16, torch.uint8, torch.int32, torch.float16]
    assert [parameter.dtype for parameter in layer.parameters()] == dtypes


def test_tied_codes_and_scales_stay_one_object_on_every_device():
    model = models.convert(tied_pair(), "nvfp4")
    names = "stored_weight_data_float4_e2m1fn", "stored_weight_global_scale"
    for move, device in [
        (model.half, "cpu"),
        (lambda: model.to("meta"), "meta"),
        (lambda: model.to_empty(device="cpu"), "cpu"),
    ]:
        move()
        codes, scale = [getattr(model[0], name) for name in names]
        assert getattr(model[1], names[0]) is codes and getattr(model[1], names[1]) is scale
        assert isinstance(codes, nn.Parameter) and not isinstance(scale, nn.Parameter)
        assert codes.device.type == scale.device.type == device


@pytest.mark.parametrize(
    ("cls", "memory_format"),
    [(nn.Conv2d, torch.channels_last), (nn.Conv3d, torch.channels_last_3d)],
)
def test_a_weight_follows_the_memory_format_and_keeps_it_through_a_cast(cls, memory_format):
    layer = models.convert(cls(6, 4, 3), "int8_row").to(memory_format=memory_format).half()
    assert layer.weight.stride() == cls(6, 4, 3).to(memory_format=memory_format).weight.stride()
    assert all(parameter.is_contiguous() for parameter in layer.parameters())
    assert layer.to(memory_format=torch.contiguous_format).weight.is_contiguous()


@pytest.mark.parametrize("shape", [(3, 5, 7), (3, 5, 7, 1, 1, 1)])
def test_a_weight_of_another_rank_has_no_memory_format_to_follow(shape):
    stored = StoredWeight(entry=entry(shape=shape), dtype_name="dtype")
    assert moving.with_memory_format(stored, None) is stored


def test_a_sharded_layer_is_cast_without_flattening_its_uneven_parts():
    with second_of_three_ranks() as mesh:
        layer = cut_here(models.convert(nn.Linear(8, 7), "int8_row"), mesh, ColwiseParallel())
        expected = layer.weight.to_local().half()
        assert torch.equal(layer.half().weight.to_local(), expected)
