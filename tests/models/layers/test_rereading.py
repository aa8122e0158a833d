"""An offloaded layer's backward pass reads its codes again, and keeps none."""

import contextlib
import copy

import accelerate
import peft
import pytest
import torch
import transformers as tf
from converted_models import (
    X,
)
from families import TOKENS
from networks import llama
from offloaded_models import by_device_map
from torch import nn
from torch.testing import assert_close

from dtype_bridge import models
from dtype_bridge._compat.offloading.accelerate import _AcceleratePlace
from dtype_bridge.models.layers import rereading


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_lora_trains_and_the_backward_pass_reads_the_codes_again(
    checkpointing, tmp_path, monkeypatch
):
    twin, results, reads = llama(), [], []
    model = by_device_map(copy.deepcopy(twin), tmp_path, ["model.layers.0", "model.layers.1"])
    loader = accelerate.utils.OffloadedWeightsLoader
    monkeypatch.setattr(
        loader,
        "__getitem__",
        lambda self, key, read=loader.__getitem__: reads.append(key) or read(self, key),
    )
    for each in twin, model:
        models.convert(each, "nvfp4", activations="nvfp4").train()
        if checkpointing:
            each.gradient_checkpointing_enable()
        embedding = each.model.embed_tokens.weight
        loss = each(TOKENS, labels=TOKENS).loss
        reads.clear()
        results.append(torch.autograd.grad(loss, embedding))
    assert_close(*results, rtol=0, atol=0)
    assert sum("_data_" in key for key in reads) == 14

    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    adapted(TOKENS, labels=TOKENS).loss.backward()
    assert all(p.grad.any() for name, p in adapted.named_parameters() if "lora_B" in name)


def keys_read_by_backward(layer, monkeypatch, context=contextlib.nullcontext):
    x = X.clone().requires_grad_()
    (expected,) = torch.autograd.grad(layer(x).square().sum(), x)
    accelerate.cpu_offload(layer, torch.device("cpu"))
    with context():
        y = layer(x)
    reads, read = [], _AcceleratePlace.read
    monkeypatch.setattr(
        _AcceleratePlace, "read", lambda self, name: reads.append(name) or read(self, name)
    )
    assert torch.equal(torch.autograd.grad(y.square().sum(), x)[0], expected)
    return [name.split("_")[2] for name in reads]


@pytest.mark.parametrize(
    ("make", "scheme", "expected"),
    [
        (lambda: nn.Linear(64, 2), "int8_row", ["data", "scale"]),
        (lambda: nn.Linear(64, 1), "int8_row", ["data"]),
        (lambda: tf.pytorch_utils.Conv1D(5, 64), "nvfp4", ["data", "scale"]),
    ],
)
def test_each_stored_tensor_of_more_than_one_value_is_read_again(
    make, scheme, expected, monkeypatch
):
    assert keys_read_by_backward(models.convert(make(), scheme), monkeypatch) == expected


def test_the_users_own_hooks_for_saved_tensors_are_left_in_charge(monkeypatch):
    layer = models.convert(nn.Linear(64, 5), "int8_row")
    assert keys_read_by_backward(layer, monkeypatch, torch.autograd.graph.save_on_cpu) == []


def test_a_layer_that_is_not_offloaded_gets_no_hooks():
    assert isinstance(rereading.rereading(nn.Linear(3, 3)), contextlib.nullcontext)
