"""The model that a config describes, with no weights. transformers or diffusers builds it."""

import json

import pytest
import torch
from checkpoint_cases import add_files, small_llama, t5
from networks import llama

from dtype_bridge import ArgumentError, checkpoints
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.readers.architectures import (
    BuildOptions,
    blank_model,
    is_causal,
    known_model,
    library_of,
    model_class,
    stated_dtype,
)


def llama_config(**changes):
    return small_llama().config.to_dict() | {"architectures": ["LlamaForCausalLM"]} | changes


VAE = {"_class_name": "AutoencoderKL", "block_out_channels": [32]}


def test_a_config_tells_its_library_its_task_and_its_dtype():
    assert (library_of(VAE), library_of({})) == ("diffusers", "transformers")
    names = "LlamaForCausalLM", "GPT2LMHeadModel", "BertModel"
    assert [is_causal({"architectures": [name]}) for name in names] == [True, True, False]
    assert stated_dtype({"dtype": "a", "torch_dtype": "b"}) == "a"
    assert stated_dtype({"dtype": None, "torch_dtype": "b"}) == "b"


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"architectures": ["LlamaModel", "BertModel"], "model_type": "llama"}, "LlamaModel"),
        ({"architectures": ["LLaMAForCausalLM"], "model_type": "llama"}, "LlamaForCausalLM"),
        (VAE | {"architectures": ["BertModel"]}, "AutoencoderKL"),
    ],
)
def test_the_class_is_the_first_named_or_its_new_name(config, name, tmp_path):
    assert model_class(config).__name__ == name
    assert (
        model_class(config | {"auto_map": {"a": "own.Other", "b": [None]}}, tmp_path).__name__
        == name
    )


@pytest.mark.parametrize(
    ("config", "is_trusted", "message"),
    [
        ({}, False, "names no architecture"),
        ({"architectures": []}, False, "names no architecture"),
        ({"architectures": "LlamaModel"}, False, "names no architecture"),
        ({"architectures": ["LlamaConfig"]}, False, "no model LlamaConfig. Build"),
        (
            {"architectures": ["OwnForDancing"], "model_type": "llama"},
            False,
            "no model OwnForDancing. Build",
        ),
        ({"architectures": ["Own"], "auto_map": {"a": "own.Own"}}, False, "trust_remote_code=True"),
        ({"architectures": ["Own"], "auto_map": ["own.Own"]}, True, "no model Own. Build"),
    ],
)
def test_a_config_with_no_known_class_is_refused(tmp_path, config, is_trusted, message):
    with pytest.raises(CheckpointError, match=message):
        model_class(config, tmp_path if is_trusted else None)
    assert known_model(config) is None


def test_a_trusted_folders_class_comes_before_the_librarys(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    add_files(tmp_path, "own/own.py", text="import torch\nclass BertModel(torch.nn.Module): pass")
    config = {"architectures": ["BertModel"], "auto_map": {"AutoModel": "own.BertModel"}}
    assert model_class(config, tmp_path / "own").__module__.endswith(".own")


@pytest.mark.parametrize("make_config", [llama_config, VAE.copy])
def test_a_blank_model_has_the_dtype_and_no_values_and_takes_settings(make_config):
    config = make_config() | {"quantization_config": {"quant_method": "fp8"}, "unknown_field": 1}
    model = blank_model(
        config,
        torch.float16,
        BuildOptions(settings={"vocab_size": 7} if "vocab_size" in config else {"sample_size": 7}),
    )
    assert {(each.device.type, each.dtype, each.requires_grad) for each in model.parameters()} == {
        ("meta", torch.float16, True)
    }
    assert not model.training and not hasattr(model.config, "quantization_config")
    assert getattr(model.config, "vocab_size", None) or model.config.sample_size == 7
    assert next(known_model(config).parameters()).dtype == torch.bfloat16
    with pytest.raises(
        ArgumentError, match=f"no option colour. For all that {library_of(config)} takes"
    ):
        blank_model(config, torch.float32, BuildOptions(settings={"colour": 1}))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_t5_keeps_its_output_projections_out_of_float16(dtype):
    model = blank_model(t5().config.to_dict() | {"architectures": ["T5EncoderModel"]}, dtype)
    block = model.encoder.block[0].layer[1].DenseReluDense
    assert (block.wi.weight.dtype, block.wo.weight.dtype) == (
        dtype,
        torch.float32 if dtype == torch.float16 else dtype,
    )


def test_a_config_with_two_bad_fields_is_refused_with_the_librarys_error():
    config = {
        "architectures": ["LlamaModel"],
        "hidden_act": "x",
        "vocab_size": -1,
        "num_hidden_layers": 1,
    }
    with pytest.raises(
        CheckpointError, match=r"transformers cannot build the model of this config.json: \w+Error"
    ):
        blank_model(config, torch.float32)


def test_a_library_that_is_not_installed_knows_no_model(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert known_model(VAE) is None


@pytest.mark.parametrize(("field", "value"), [("hidden_act", "SiLU"), ("num_attention_heads", 0)])
def test_a_bad_config_is_named_with_its_field(tmp_path, field, value):
    llama().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {field: value}))
    with pytest.raises(checkpoints.CheckpointError, match=f"config.json, at .*{field}={value!r}"):
        checkpoints.from_pretrained(tmp_path)
