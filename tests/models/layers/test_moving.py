import copy

import peft
import torch
from converted_models import X
from networks import Function, held_bytes, llama
from torch import nn

from dtype_bridge import models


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


def test_a_converted_model_is_made_channels_last():
    layer, x = models.convert(nn.Conv2d(32, 8, 3), "nvfp4"), torch.randn(2, 32, 6, 6)
    y = layer.to(memory_format=torch.channels_last)(x)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert y.is_contiguous(memory_format=torch.channels_last) and compiled.stride() == y.stride()
