import copy

import accelerate
import peft
import pytest
import torch
from families import TOKENS
from networks import llama
from offloaded_models import (
    by_device_map,
)
from torch.testing import assert_close

from dtype_bridge import models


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
