import importlib

import pytest
import torch
from families import mixture
from torch import nn

from dtype_bridge._compat import transformers as hf


def experts():
    return mixture("Qwen3Moe").model.layers[0].mlp.experts


@pytest.mark.parametrize("path", [hf.CONV1D_CLASS, hf.LLAMA4_EXPERTS_CLASS])
def test_the_class_is_still_defined_in(path):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(module), name).__module__ == module


def test_the_stock_forward_of_experts_is_recognised():
    assert hf.has_stock_experts_forward(type(experts()))
    assert not hf.has_stock_experts_forward(nn.Linear)


@pytest.mark.parametrize(
    "name", ["PrefixChange", "MergeModulelist", "SplitModulelist", "Concatenate", "Transpose"]
)
def test_transformers_still_has_the_transform(name):
    assert hasattr(importlib.import_module("transformers.core_model_loading"), name)


def test_the_stacking_of_experts_is_recognised_in_both_directions():
    transforms = hf.weight_transforms(mixture("Qwen3Moe"))
    assert sum(map(hf.stacks_experts, transforms)) == 2
    parts = filter(None, map(hf.expert_parts, hf.reversed_transforms(transforms)))
    assert sorted(parts) == [["down_proj"], ["gate_proj", "up_proj"]]


def test_the_auto_classes_are_still_listed():
    assert "LlamaForCausalLM" in hf.class_names_for("llama")


def test_a_module_marked_as_loaded_keeps_its_weights():
    model = mixture("Qwen3Moe")
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    kept, other = model.model.layers[0].self_attn.q_proj, model.model.layers[0].self_attn.k_proj
    for layer in kept, other:
        layer.weight = nn.Parameter(torch.zeros_like(layer.weight))
    hf.mark_as_loaded(kept)
    model.initialize_weights()
    assert not kept.weight.any() and other.weight.any()
