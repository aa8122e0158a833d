import copy

import peft
import pytest
import torch
import transformers as tf
from helpers import sqnr
from networks import held_bytes
from outliers import outlier_norm, smoothed_only
from torch import nn

from dtype_bridge import models

TOKENS = torch.randint(96, (4, 32), generator=torch.Generator().manual_seed(0))


SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}


def with_outliers(family):
    """A few channels of each norm are far larger, and their weights as much smaller."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(family, **SIZES, **heads))
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        if parameter.dim() == 1 and ("norm" in name or "ln_" in name):
            parameter.uniform_(0.5, 1.5)[::16] *= 30
        elif parameter.dim() == 2 and any(
            word in name for word in ("q_", "k_", "v_", "gate", "up_", "fc1")
        ):
            parameter[:, ::16] /= 30
    return model


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma", "opt"])
def test_smoothing_helps_and_adds_nothing_to_the_model(family):
    model = with_outliers(family)
    options = {"activations": "int8_row", "skip": "lm_head", "batches": [TOKENS]}
    plain, smoothed = (
        models.convert(copy.deepcopy(model), "int8_row", smooth=smooth, **options)
        for smooth in (False, True)
    )
    errors = [
        sqnr(model(TOKENS).logits, converted(TOKENS).logits) for converted in (plain, smoothed)
    ]
    assert errors[1] > errors[0] + 6
    assert held_bytes(smoothed) == held_bytes(plain) and repr(smoothed) == repr(plain)


def test_an_inactive_adapter_survives_smoothing():
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(with_outliers("llama"), config)
    model.add_adapter("other", config)
    smoothed = models.convert(copy.deepcopy(model), "int8_row", batches=[TOKENS], smooth=True)
    for each in model, smoothed:
        each.set_adapter("other")
    assert sqnr(model(TOKENS).logits, smoothed(TOKENS).logits) > 25


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_norm_that_adds_one_to_large_weights_is_smoothed_rightly():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 96}
    config = tf.Gemma3TextConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    model = tf.Gemma3ForCausalLM(config).eval().requires_grad_(False)
    norm, v_proj = model.model.layers[0].input_layernorm, model.model.layers[0].self_attn.v_proj
    norm.weight.copy_(torch.logspace(0, 2.5, 64) - 0.9)
    before, expected = norm.weight.clone(), v_proj(norm(torch.eye(64)))
    smoothed_only(model, list(torch.randint(96, (4, 1, 64))), skip=["v_proj"])
    assert not torch.equal(norm.weight, before)
    torch.testing.assert_close(v_proj(norm(torch.eye(64))), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "tie", ["linears", "norms", "one layer called twice", "beside a skipped one"]
)
def test_tied_layers_are_smoothed_together(tie):
    layers = [outlier_norm(), nn.Linear(64, 64), nn.Tanh(), outlier_norm(3), nn.Linear(64, 64)]
    model, x = nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(512, 64)
    if tie == "linears":
        model[4].weight = model[1].weight
    elif tie == "one layer called twice":
        model[4] = model[1]
    else:
        model[3].weight = model[0].weight
    expected, before = model(x), [model[index].weight.clone() for index in (0, 3)]
    smoothed_only(model, x.split(128), skip=["4"] if "skipped" in tie else [])
    assert sqnr(expected, model(x)) > 33
    assert not any(map(torch.equal, before, [model[0].weight, model[3].weight]))
