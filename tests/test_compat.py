"""Looks up every private name that `_compat` uses, so that a failure says which one has gone."""

import ast
import importlib
import pkgutil
import re
from pathlib import Path

import accelerate
import diffusers
import pytest
import torch
import transformers
from families import mixture
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import _common_utils as fsdp

from dtype_bridge._compat import torch as compat
from dtype_bridge._compat import transformers as hf

FOLDER = Path(compat.__file__).parent


def dotted_names(library):
    """Such as torch._C._is_tracing, from the source of the library's file."""
    tree = ast.parse((FOLDER / f"{library}.py").read_text())
    names = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return sorted(name for name in names if re.fullmatch(rf"{library}(\.\w+)+", name))


@pytest.mark.parametrize(
    "name",
    [name for library in ("torch", "triton", "transformers") for name in dotted_names(library)],
)
def test_the_library_still_has(name):
    pkgutil.resolve_name(name)


def experts():
    return mixture("Qwen3Moe").model.layers[0].mlp.experts


OWNERS = {
    "_version _base": lambda: torch.zeros(1),
    "_schema": lambda: torch.ops.aten.add.Tensor,
    "_modules _parameters _buffers _non_persistent_buffers_set _version _apply": nn.Module,
    "_forward_hooks _forward_pre_hooks _forward_hooks_always_called": nn.Module,
    "_save_to_state_dict _load_from_state_dict": nn.Module,
    "_reversed_padding_repeated_twice _conv_forward": lambda: nn.Conv1d(1, 1, 1),
    "_output_padding": lambda: nn.ConvTranspose1d(1, 1, 1),
    "_orig_mod": lambda: torch.compile(nn.ReLU()),
    "_checkpoint_wrapped_module": lambda: checkpoint_wrapper(nn.ReLU()),
    "_from_config _init_weights _keep_in_fp32_modules _keep_in_fp32_modules_strict": lambda: (
        transformers.PreTrainedModel
    ),
    "_skip_layerwise_casting_patterns": lambda: diffusers.ModelMixin,
    "_no_split_modules": lambda: transformers.LlamaModel,
    "_to_cpu": lambda: diffusers.hooks.group_offloading.ModuleGroup,
    "_hf_hook _old_forward": lambda: accelerate.cpu_offload(nn.Linear(1, 1), torch.device("cpu")),
    "_dynamo_marked_constant": lambda: torch.compiler.assume_constant_result(lambda: None),
    "_apply_gate is_transposed has_gate has_bias": experts,
}


@pytest.mark.parametrize(
    ("name", "make_owner"),
    [(name, make) for names, make in OWNERS.items() for name in names.split()],
)
def test_the_object_still_has(name, make_owner):
    assert hasattr(make_owner(), name)


def test_fsdp_names_its_child_as_expected():
    assert fsdp.FSDP_WRAPPED_MODULE in compat.WRAPPER_CHILDREN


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
