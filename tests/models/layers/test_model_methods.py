import copy
import io

import diffusers
import pytest
import torch
from families import mixture
from helpers import sqnr
from networks import flux, llama

from dtype_bridge import models


@pytest.mark.slow
@pytest.mark.parametrize("embeddings", [False, True])
@pytest.mark.parametrize("scheme", ["nvfp4", "int8_row", "fp16"])
@pytest.mark.parametrize("make", [llama, lambda: mixture("GptOss"), lambda: flux()[0]])
def test_a_model_gives_the_originals_count_and_dtype_and_its_true_bytes(make, scheme, embeddings):
    original = make()
    plan = models.plan(original, scheme, embeddings=embeddings)
    model = models.convert(copy.deepcopy(original), plan)
    for each in model, copy.deepcopy(model):
        assert each.num_parameters() == original.num_parameters()
        assert each.num_parameters(exclude_embeddings=True) == original.num_parameters(
            exclude_embeddings=True
        )
        assert each.get_memory_footprint() == plan.nbytes
        assert each.dtype == torch.float32
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert model.num_parameters(only_trainable=True) == trainable
    assert model.bfloat16().dtype == torch.bfloat16
    assert "num_parameters" not in vars(models.restore(model))


@torch.no_grad()
def test_flux_loads_one_lora_and_then_another():
    converted, inputs = flux()
    keys = list(models.convert(converted, "fp8").state_dict())
    layer = "transformer.transformer_blocks.0.attn.to_q"
    lora = {
        f"{layer}.lora_A.weight": torch.randn(4, 64),
        f"{layer}.lora_B.weight": torch.randn(64, 4),
    }
    before, outputs = converted(*inputs).sample, []
    for model in models.restore(copy.deepcopy(converted)), copy.deepcopy(converted):
        pipeline = diffusers.FluxPipeline(
            diffusers.FlowMatchEulerDiscreteScheduler(), *[None] * 5, model
        )
        for name in "first", "second":
            pipeline.load_lora_weights(dict(lora), adapter_name=name)
        outputs.append(model(*inputs).sample)
    assert sqnr(*outputs) > 60 > sqnr(before, outputs[1])

    file = io.BytesIO()
    torch.save(converted.state_dict(), file)
    assert list(torch.load(io.BytesIO(file.getvalue()))) == keys
