"""from_pretrained: a checkpoint as its library's own model, with the weights kept quantized."""

import json

import pytest
import torch
from checkpoint_cases import PROMPT
from families import TOKENS
from helpers import assert_same_bits
from networks import held_bytes, llama

import dtype_bridge as db
from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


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


def test_a_models_code_runs_only_if_it_is_trusted(model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    checkpoints.save(model, folder := tmp_path / "model")
    (folder / "modeling_own.py").write_text(CODE.format(mark=str(tmp_path / "ran")))
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "architectures": ["OwnModel"],
        "auto_map": {"AutoModelForCausalLM": "modeling_own.OwnModel"},
    }
    (folder / "config.json").write_text(json.dumps(config))

    with pytest.raises(checkpoints.CheckpointError, match="trust_remote_code=True"):
        checkpoints.from_pretrained(folder)
    checkpoints.verify(folder)
    assert not (tmp_path / "ran").exists()
    loaded = checkpoints.from_pretrained(folder, trust_remote_code=True)
    assert type(loaded).__name__ == "OwnModel"
    assert_same_bits(loaded, model)
