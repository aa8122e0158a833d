import functools
import itertools

import peft
import pytest
from families import experts_of, mixture
from networks import Function
from small_runs import linears, small_experts
from torch import nn
from transformers.core_model_loading import Chunk, WeightConverter, WeightRenaming

from dtype_bridge._compat import transformers as hf
from dtype_bridge.models.plans.disk_names import Destination, DiskNames, unwrapped
from dtype_bridge.models.plans.inventory import Survey

IN_MEMORY, ON_DISK = "model.layers.0.mlp", "model.layers.0.block_sparse_moe"
family = functools.cache(mixture)


def test_wrappers_are_taken_off_a_model_and_off_its_names():
    model = linears("q")
    names = DiskNames(model)
    assert unwrapped(model) is model and not names.has_adapters and not names.has_stacks
    assert names.bare("_orig_mod.a._fsdp_wrapped_module.b._checkpoint_wrapped_module") == "a.b"
    for name in "a_orig_mod._orig_mod2", "q.base_layer.weight":
        assert names.bare(name) == name

    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q"]))
    names = DiskNames(adapted)
    assert names.model is unwrapped(adapted) is model and names.has_adapters
    assert names.on_disk("base_model.model.q.base_layer.weight") == "q.weight"
    assert names.bare("base_model.model.base_layers.original_module") == "base_layers"


def test_a_model_with_transformers_own_adapters_loses_their_layers_names():
    model = linears("q")
    model._hf_peft_config_loaded = True
    assert DiskNames(model).bare("q.base_layer.weight") == "q.weight"


def test_mixtrals_names_go_both_ways():
    model = family("Mixtral")
    names = DiskNames(model)
    router, stack = f"{IN_MEMORY}.gate.weight", f"{IN_MEMORY}.experts.gate_up_proj"
    assert names.has_stacks and names.on_disk(router) == f"{ON_DISK}.gate.weight"
    assert names.in_memory(f"{ON_DISK}.gate.weight") == Destination(router)
    name, converter, pattern = names.in_memory(f"{ON_DISK}.experts.3.w3.weight")
    assert name == stack and hf.stacks_experts(converter) and "w3" in pattern
    assert names.reverse_converter(router) is None
    layers = [f"{ON_DISK}.experts.*.{part}" for part in ("w1", "w3")]
    assert names.expert_layers(stack, experts_of(model)) == layers


def test_a_stack_goes_by_its_first_experts_layers_its_own_name_and_its_modules():
    model = family("Mixtral")
    spellings = DiskNames(model).spellings(f"{IN_MEMORY}.experts.down_proj", experts_of(model))
    own = [
        f"{ON_DISK}.experts.0.w2",
        f"{ON_DISK}.experts.0.down_proj",
        f"{IN_MEMORY}.experts.0.w2",
        f"{IN_MEMORY}.experts.0.down_proj",
        f"{ON_DISK}.experts.down_proj",
        f"{ON_DISK}.experts",
        f"{IN_MEMORY}.experts",
    ]
    assert spellings[:7] == own
    assert f"model.language_model.{own[0][6:]}" in spellings and own[0][6:] in spellings


@pytest.mark.parametrize(
    ("attributes", "options", "is_split"),
    [
        ({}, {}, False),
        ({}, {"splits_experts": True}, True),
        ({"is_concatenated": False}, {"splits_experts": True}, False),
        ({"has_bias": True}, {"splits_experts": True}, False),
    ],
)
def test_a_plain_stack_is_split_on_request(attributes, options, is_split):
    names, experts = DiskNames(nn.Module(), **options), Function(None, **attributes)
    layers = [
        names.expert_layers(f"a.b.{weight}", experts) for weight in ("gate_up_proj", "down_proj")
    ]
    split = [["a.b.*.gate_proj", "a.b.*.up_proj"], ["a.b.*.down_proj"]]
    assert layers == (split if is_split else [None, None])


def test_llama_4s_experts_are_always_split():
    experts = type("Llama4TextExperts", (nn.Module,), {})()
    assert DiskNames(nn.Module()).expert_layers("a.down_proj", experts) == ["a.*.down_proj"]


def test_a_stack_that_stays_whole_still_goes_by_the_usual_layers():
    spellings = DiskNames(nn.Module()).spellings("language_model.e.gate_up_proj", nn.Module())
    leaves = ".0.gate_proj", ".0.up_proj", ".gate_up_proj", ""
    assert spellings == [f"language_model.e{leaf}" for leaf in leaves]


def test_a_layer_goes_by_its_names_in_a_multimodal_checkpoint_and_with_or_without_the_prefix():
    names = DiskNames(Function(None, base_model_prefix="base"))
    assert names.spellings("base.fc.weight") == [
        "base.fc",
        "language_model.base.fc",
        "model.language_model.base.fc",
        "fc",
        "base.base.fc",
    ]
    assert DiskNames(nn.Module()).spellings("model.fc.weight") == [
        "model.fc",
        "language_model.model.fc",
        "model.language_model.fc",
    ]


def with_transforms(monkeypatch, *transforms):
    monkeypatch.setattr(hf, "weight_transforms", lambda model: list(transforms))
    return DiskNames(nn.Module())


def test_a_renamed_layer_goes_by_every_name_that_would_load_into_it(monkeypatch):
    names = with_transforms(
        monkeypatch, WeightRenaming("old_block", "block"), WeightRenaming("w_in", "up")
    )
    spellings = names.spellings("language_model.block.up.weight")
    assert spellings[0] == "language_model.old_block.w_in"
    pairs = itertools.product(["old_block", "block"], ["w_in", "up"])
    assert set(spellings) == {f"language_model.{block}.{leaf}" for block, leaf in pairs}


def test_a_name_that_would_load_into_another_layer_is_no_spelling(monkeypatch):
    names = with_transforms(monkeypatch, WeightRenaming("xx", "aa"), WeightRenaming("yy", "xx"))
    assert names._possible_on_disk("xx.weight") == ["yy.weight"]
    names = with_transforms(monkeypatch, WeightRenaming("xx", "zz"), WeightRenaming("yy", "xx"))
    assert names._possible_on_disk("xx.weight") == ["yy.weight"]


def test_a_layer_that_is_cut_from_a_fused_one_goes_by_that_first(monkeypatch):
    converter = WeightConverter("wqk.weight", ["q.weight", "k.weight"], operations=[Chunk(dim=0)])
    names = with_transforms(monkeypatch, converter, WeightRenaming("old", "new"))
    stem = "language_model."
    spellings = names.spellings(f"{stem}new.k.weight")
    assert spellings == [stem + name for name in ("old.wqk", "new.wqk", "new.k", "old.k")]
    assert names.on_disk("new.k.weight") == "old.k.weight"


def test_layers_get_vllms_name_for_what_it_fuses_and_accents_are_composed():
    model = linears("e\u0301.q_proj", "e\u0301.k_proj", "e\u0301.o_proj")
    model.stack = small_experts()
    q, k, o, _, down = DiskNames(model).spellings_of_layers(Survey(model)).values()
    assert (q[0], q[-1], k[-1]) == ("\xe9.q_proj", "\xe9.qkv_proj", "\xe9.qkv_proj")
    assert "\xe9.qkv_proj" not in o and down[0] == "stack.0.down_proj"
