"""from_pretrained: a checkpoint as its library's own model, with the weights kept quantized."""

import json
from unittest.mock import Mock

import diffusers
import peft
import pytest
import torch
from checkpoint_cases import PROMPT, add_files, saved, small_llama
from families import TOKENS
from helpers import assert_same_bits
from networks import held_bytes, llama
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import ArgumentError, checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float16), ({"dtype": "auto"}, torch.float16),
        ({"dtype": "bf16"}, torch.bfloat16),
        ({"torch_dtype": "float64", "low_cpu_mem_usage": True}, torch.float64),
        ({"dtype": "bf16", "torch_dtype": None}, torch.bfloat16),
        ({"dtype": {"unet": "bf16"}}, torch.float32),
    ],
)  # fmt: skip
def test_the_dtype_is_the_checkpoints_unless_one_is_given(tmp_path, options, dtype):
    loaded = checkpoints.from_pretrained(saved(small_llama().half(), tmp_path), **options)
    assert (loaded.dtype, loaded.config.name_or_path) == (dtype, str(tmp_path))


def test_a_device_and_a_device_map_are_not_taken_together(tmp_path):
    with pytest.raises(ArgumentError, match="either device or device_map"):
        checkpoints.from_pretrained(tmp_path, device="cpu", device_map="auto")
    assert (
        checkpoints.from_pretrained(saved(small_llama(), tmp_path), device="meta").device.type
        == "meta"
    )


def test_inputs_are_quantized_unless_they_are_to_stay(tmp_path):
    model = models.convert(small_llama(), "fp8_row", activations="fp8_row")
    (saved(model, tmp_path) / "generation_config.json").unlink()
    assert torch.equal(checkpoints.from_pretrained(tmp_path)(PROMPT).logits, model(PROMPT).logits)
    plain = checkpoints.from_pretrained(tmp_path / "model.safetensors", activations=False)
    assert_close(plain(PROMPT).logits, models.restore(model)(PROMPT).logits)


def test_a_model_with_an_adapter_is_a_peft_model(tmp_path):
    saved(peft.get_peft_model(small_llama(), peft.LoraConfig(target_modules=["up_proj"])), tmp_path)
    assert isinstance(checkpoints.from_pretrained(tmp_path), peft.PeftModel)


@pytest.fixture
def diffusers_loader(tmp_path, monkeypatch):
    """Stands in for diffusers' loader of a pipeline, whose two denoisers are in the folder."""
    add_files(tmp_path, "model_index.json", text='{"_dtype_bridge_dtypes": {"unet_2": "float16"}}')
    saved(small_llama(), tmp_path / "unet"), saved(small_llama(), tmp_path / "unet_2")
    loader = Mock(return_value=Mock(hf_device_map=None))
    monkeypatch.setattr(diffusers.DiffusionPipeline, "from_pretrained", loader)
    return loader


def test_diffusers_gets_our_parts_in_their_dtypes(tmp_path, diffusers_loader):
    assert checkpoints.from_pretrained(tmp_path) is diffusers_loader.return_value
    given = diffusers_loader.call_args.kwargs
    assert (given.pop("unet").dtype, given.pop("unet_2").dtype) == (torch.float32, torch.float16)
    assert given == {
        "torch_dtype": {"default": torch.float32, "unet_2": torch.float16},
        "variant": None,
    }


def test_diffusers_gets_the_users_options_and_parts(tmp_path, diffusers_loader):
    options = {"unet": None, "unet_2": 3, "trust_remote_code": True, "variant": "ema"}
    pipeline = checkpoints.from_pretrained(tmp_path, dtype="bf16", device="cpu", **options)
    assert diffusers_loader.call_args.kwargs == options | {
        "torch_dtype": {"default": torch.bfloat16}
    }
    assert pipeline is diffusers_loader.return_value.to.return_value


@pytest.mark.parametrize("device_map", ["meta", {"unet": "meta", "unet_2": "meta"}], ids=str)
def test_our_parts_go_where_diffusers_maps_them(tmp_path, diffusers_loader, device_map):
    diffusers_loader.return_value.hf_device_map = device_map
    checkpoints.from_pretrained(tmp_path, device_map="balanced")
    given = diffusers_loader.call_args.kwargs
    assert (given["device_map"], given["unet"].device.type, given["unet_2"].device.type) == (
        "balanced",
        "meta",
        "meta",
    )


def test_from_pretrained_generates_and_holds_the_weights_quantized(tmp_path):
    model = models.convert(llama().bfloat16(), "nvfp4")
    model.generation_config.max_new_tokens = 3
    checkpoints.save(model, tmp_path)
    loaded = checkpoints.from_pretrained(tmp_path)
    assert torch.equal(loaded.generate(PROMPT), model.generate(PROMPT)) and not loaded.training
    assert held_bytes(loaded) == pytest.approx(held_bytes(model), rel=0.001)


COMMIT = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture
def model():
    return models.convert(llama(), "nvfp4")


def test_a_revision_and_a_subfolder_of_a_hub_name(model, tmp_path):
    repository = tmp_path / "models--owner--name"
    checkpoints.save(model, repository / "snapshots" / COMMIT / "inner")
    (repository / "refs").mkdir()
    (repository / "refs/small").write_text(COMMIT)
    options = {
        "cache_dir": tmp_path,
        "local_files_only": True,
        "token": False,
        "subfolder": "inner",
    }
    assert_same_bits(checkpoints.from_pretrained("owner/name", revision="small", **options), model)
    with pytest.raises(checkpoints.CheckpointError, match="owner/name"):
        checkpoints.from_pretrained("owner/name", revision="other", **options)


def test_the_options_of_the_model(model, tmp_path):
    checkpoints.save(model, tmp_path)
    loaded = checkpoints.from_pretrained(tmp_path, attn_implementation="eager", use_cache=False)
    output = loaded(TOKENS, output_attentions=True)
    assert len(output.attentions) == 2 and output.past_key_values is None
    with pytest.raises(db.ArgumentError, match="no option atn_implementation"):
        checkpoints.from_pretrained(tmp_path, atn_implementation="eager")


@pytest.mark.slow
@pytest.mark.parametrize(
    "device_map", ["auto", "cpu", {"model": "disk", "lm_head": "cpu"}], ids=str
)
def test_a_device_map(tmp_path, device_map):
    checkpoints.save(model := models.convert(llama(tied=False), "nvfp4"), tmp_path / "model")
    loaded = checkpoints.from_pretrained(
        tmp_path / "model", device_map=device_map, offload_folder=tmp_path / "spill"
    )
    assert next(loaded.model.layers.parameters()).is_meta == isinstance(device_map, dict)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


CODE = """
import pathlib
from transformers import LlamaForCausalLM

pathlib.Path({mark!r}).touch()

class OwnModel(LlamaForCausalLM):
    pass
"""


@pytest.fixture
def give_own_code(tmp_path, monkeypatch):
    """Returns a function that gives a saved model a class of its own, which touches "ran"."""
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )

    def give(folder):
        (folder / "modeling_own.py").write_text(CODE.format(mark=str(tmp_path / "ran")))
        config = json.loads((folder / "config.json").read_text())
        config |= {
            "architectures": ["OwnModel"],
            "auto_map": {"AutoModelForCausalLM": "modeling_own.OwnModel"},
        }
        (folder / "config.json").write_text(json.dumps(config))

    return give


def test_a_models_code_runs_only_if_it_is_trusted(model, tmp_path, give_own_code):
    checkpoints.save(model, folder := tmp_path / "model")
    give_own_code(folder)
    with pytest.raises(checkpoints.CheckpointError, match="trust_remote_code=True"):
        checkpoints.from_pretrained(folder)
    checkpoints.verify(folder)
    assert not (tmp_path / "ran").exists()
    loaded = checkpoints.from_pretrained(folder, trust_remote_code=True)
    assert type(loaded).__name__ == "OwnModel"
    assert_same_bits(loaded, model)


def test_a_parts_code_runs_only_if_it_is_trusted(tmp_path, diffusers_loader, give_own_code):
    give_own_code(tmp_path / "unet")
    with pytest.raises(checkpoints.CheckpointError, match="trust_remote_code=True"):
        checkpoints.from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()
    checkpoints.from_pretrained(tmp_path, trust_remote_code=True)
    assert type(diffusers_loader.call_args.kwargs["unet"]).__name__ == "OwnModel"
