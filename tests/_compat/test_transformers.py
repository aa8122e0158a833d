"""transformers and diffusers still have the private names that are used, with their meanings."""

import copy
import importlib
import operator
import pkgutil
import re
from types import SimpleNamespace

import diffusers
import peft
import pytest
import torch
import transformers as tf
from families import mixture
from networks import llama
from private_names import dotted_names
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaAttention, eager_attention_forward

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


def test_transformers_still_has_every_name_that_is_used():
    assert all(pkgutil.resolve_name(name) is not None for name in dotted_names("transformers"))


OWNERS = {
    "_from_config _init_weights _keep_in_fp32_modules _keep_in_fp32_modules_strict": lambda: (
        tf.PreTrainedModel
    ),
    "_skip_layerwise_casting_patterns": lambda: diffusers.ModelMixin,
    "_no_split_modules": lambda: tf.LlamaModel,
    "_apply_gate is_transposed has_gate has_bias": experts,
}


@pytest.mark.parametrize("names", OWNERS)
def test_the_object_still_has(names):
    owner = OWNERS[names]()
    assert [name for name in names.split() if not hasattr(owner, name)] == []


def transform_of(*operations):
    return SimpleNamespace(
        operations=[type(name, (), {})() for name in operations],
        target_patterns=["experts.*.w1.weight"],
    )


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (None, (False, False, False, None)),
        (transform_of("Transpose"), (True, False, True, None)),
        (transform_of("Chunk"), (True, False, False, None)),
        (transform_of("MergeModulelist"), (True, True, False, None)),
        (transform_of("Transpose", "MergeModulelist"), (True, False, False, None)),
        (transform_of("Chunk", "SplitModulelist"), (True, False, False, ["w1"])),
        (transform_of("Transpose", "Chunk", "SplitModulelist"), (True, False, False, None)),
    ],
)
def test_a_transform_is_known_by_its_operations(transform, expected):
    questions = hf.rearranges, hf.stacks_experts, hf.only_transposes, hf.expert_parts
    assert tuple(ask(transform) for ask in questions) == expected


def test_transforms_are_undone_from_the_last_and_a_prefix_is_not():
    transforms = [
        type(name, (), {"reverse_transform": lambda self: type(self).__name__})()
        for name in ("A", "PrefixChange", "Z")
    ]
    assert (
        hf.reversed_transforms(transforms) == ["Z", "A"] and hf.weight_transforms(nn.ReLU()) == []
    )


def test_a_stack_is_saved_expert_by_expert_and_put_together_again():
    model, name = mixture("Qwen3Moe"), "model.layers.0.mlp.experts.down_proj"
    saved = hf.as_saved(model, {name: model.get_parameter(name)})
    first = "model.layers.0.mlp.experts.0.down_proj.weight"
    (transform,) = [
        each for each in hf.weight_transforms(model) if hf.renamed_by(each, first)[0] == name
    ]
    sources = [(key, hf.renamed_by(transform, key)[1], tensor) for key, tensor in saved.items()]
    assert len(saved) == 4 and torch.equal(
        hf.rearranged(transform, model, name, sources)[name], model.get_parameter(name)
    )


@pytest.fixture
def model():
    return llama(hidden_size=32, intermediate_size=32, num_hidden_layers=1)


def test_a_language_model_answers_for_its_parts(model):
    assert (
        hf.block_class_names(model) == {"LlamaDecoderLayer"}
        and hf.output_head(model) is model.lm_head
    )
    assert [hf.generates(each) for each in (model, model.model, nn.ReLU())] == [True, False, False]
    assert hf.initializer_of(model) == model._init_weights and hf.initializer_of(nn.ReLU()) is None
    assert hf.model_from_config(type(model), model.config, torch.float16).dtype == torch.float16
    assert not hf.is_diffusers_model(model) and not hf.is_transformers_model(nn.Sequential())
    for pattern in "a", "b":
        hf.ignore_unexpected_keys(model, [pattern])
    assert model._keys_to_ignore_on_load_unexpected >= {"a", "b"}


def test_an_attention_class_shows_its_cache_and_its_functions():
    keyword, place = hf.cache_argument(LlamaAttention)
    assert place == 3 and keyword in ("cache", "past_key_values")
    assert hf.cache_argument(nn.Linear) == ("", 0)
    assert hf.has_attention_interface(LlamaAttention) and not hf.has_attention_interface(nn.Linear)
    assert hf.eager_attention_of(LlamaAttention) is eager_attention_forward
    assert [
        hf.attention_choice(SimpleNamespace(_attn_implementation=name)) for name in ("sdpa", None)
    ] == ["sdpa", "eager"]


def test_only_phi_3_drops_long_caches():
    classes = tf.Phi3ForCausalLM, tf.LlamaForCausalLM, nn.ReLU
    assert [hf.drops_long_caches(object.__new__(cls)) for cls in classes] == [True, False, False]


def test_a_choosing_config_changes_only_the_attention_function():
    config = hf.ChoosingConfig(SimpleNamespace(_attn_implementation="sdpa", heads=3, size=5))
    with pytest.raises(NotImplementedError):
        config.other_choice()
    for choice, expected in (None, "sdpa"), ("ours", "ours"):
        config.other_choice = lambda choice=choice: choice
        twin = copy.copy(config)
        assert (twin._attn_implementation, twin.heads, twin.size) == (expected, 3, 5)


class Denoiser(diffusers.ModelMixin, diffusers.ConfigMixin):
    _skip_layerwise_casting_patterns = ("time",)


def test_no_sign_of_a_quantizer_is_left(model):
    denoiser = Denoiser()
    denoiser.register_to_config(quantization_config={}, size=3)
    model.config.quantization_config = model.config._is_quantized = True
    for each in model, denoiser:
        each.hf_quantizer = each.is_quantized = True
        hf.forget_quantizer(each)
        assert not [name for name in (*vars(each), *vars(each.config)) if "quantiz" in name]
    assert dict(denoiser.config) == {"size": 3}


def test_our_config_goes_before_a_folders_and_others_are_merged_as_before():
    class AutoQuantizer:
        merge_quantization_configs = staticmethod(lambda of_folder, given: (of_folder, given))

    hf.prefer_config(AutoQuantizer, int)
    assert AutoQuantizer.merge_quantization_configs("folder", 3) == 3
    assert AutoQuantizer.merge_quantization_configs("folder", "other") == ("folder", "other")


def test_adapters_are_told_from_the_models_own_children(model):
    assert not hf.has_own_adapters(model)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    assert hf.has_own_adapters(model) and "lora_A" in hf.adapter_children(
        model.model.layers[0].self_attn.q_proj
    )
    of_peft = type("Peft", (nn.ModuleDict,), {"get_base_model": None})
    modules = [cls({"prompt_encoder": nn.ReLU()}) for cls in (of_peft, nn.ModuleDict)]
    assert [hf.adapter_children(each) for each in (*modules, None)] == [
        ("prompt_encoder", "word_embeddings"),
        (),
        (),
    ]


def test_a_model_names_the_layers_to_keep_in_high_precision(model):
    model._keep_in_fp32_modules, model._keep_in_fp32_modules_strict = ["wo"], ["mlp.gate"]
    names = (
        "a.wo",
        "wo.b",
        "two",
        "a.mlp.gate",
        "mlp_gate",
        "norm1",
        "time_proj",
        "proj_in",
        "a.proj_in",
    )

    def kept(model):
        return [
            name
            for name in names
            if any(re.search(each, name) for each in hf.high_precision_patterns(model))
        ]

    assert kept(model) == ["a.wo", "wo.b", "a.mlp.gate"]
    assert kept(Denoiser()) == ["norm1", "time_proj", "proj_in"]


def test_the_experts_own_gate_and_norm_are_applied():
    gate, up = torch.randn(2, 3, 5)
    assert_close(hf.apply_gate(experts(), torch.cat([gate, up], 1)), functional.silu(gate) * up)
    assert (
        hf.apply_post_expert_norm(SimpleNamespace(_apply_post_expert_norm=operator.sub), 5, 3) == 2
    )
