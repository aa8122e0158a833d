"""save: a model to a folder that its own library and vLLM can load."""

import copy
import json
import os
from pathlib import Path
from types import SimpleNamespace

import diffusers
import peft
import pytest
import torch
import transformers as tf
from checkpoint_cases import (
    PIPELINE_PARTS,
    PROMPT,
    add_files,
    by_transformers,
    byte_shares,
    folder_with_a_source,
    fused_attention,
    generated_image,
    saved,
    small_llama,
)
from families import mixture
from helpers import sqnr
from networks import held_bytes, llama, mlp, stable_diffusion
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import CheckpointError, saving
from dtype_bridge.checkpoints.saving import save_pretrained
from dtype_bridge.layouts.stored import dequantized

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_the_config_names_the_class_and_the_dtype_and_the_old_block_goes(tmp_path):
    model = small_llama().half()
    model.config.quantization_config, model.generation_config.max_new_tokens = (
        {"quant_method": "fp8"},
        7,
    )
    config = json.loads((saved(model, tmp_path) / "config.json").read_text())
    assert (config["architectures"], config["dtype"]) == (["LlamaForCausalLM"], "float16")
    assert "quantization_config" not in config
    assert tf.GenerationConfig.from_pretrained(tmp_path).max_new_tokens == 7
    with pytest.raises(CheckpointError, match="overwrite=True"):
        checkpoints.save(model, tmp_path)


@pytest.mark.parametrize(
    ("first", "scheme", "names", "quantized"),
    [
        (nn.Linear, None, ["0"], []),
        (nn.Linear, "int8_row", ["0", "1", "2"], ["0", "1", "2"]),
        (nn.Embedding, "int8_row", ["0"], []),
    ],
)
def test_a_tied_weight_is_written_once_unless_it_stays_quantized(
    tmp_path, first, scheme, names, quantized
):
    model = nn.Sequential(first(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[2].weight = model[0].weight
    checkpoint = checkpoints.open(saved(model, tmp_path, scheme, embeddings=True))
    assert [name[0] for name in checkpoint if name.endswith("weight")] == names
    assert [name[0] for name in checkpoint._quantized] == quantized


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_embedding_is_written_quantized_only_if_it_is_not_tied(tmp_path, is_tied):
    saved(small_llama(is_tied), tmp_path, "int8_row", embeddings=True)
    assert ("model.embed_tokens.weight" in checkpoints.open(tmp_path)._quantized) != is_tied


def test_what_transformers_rearranges_is_written_its_way_and_unquantized(tmp_path):
    model = models.convert(fused_attention(), "int8_row")
    with pytest.warns(
        UserWarning, match="q_proj.weight: written unquantized, as transformers rearranges"
    ):
        saved(model, tmp_path / "ours")
    models.restore(model).save_pretrained(tmp_path / "theirs")
    ours = {name: dequantized(value) for name, value in checkpoints.open(tmp_path / "ours").items()}
    assert_close(ours, load_file(tmp_path / "theirs/model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "options", "is_quantized"),
    [("Mixtral", {}, True), ("GraniteMoe", {}, False), ("GraniteMoe", {"for_vllm": True}, True)],
)
@pytest.mark.parametrize("write", [checkpoints.save, save_pretrained])
def test_some_families_experts_stay_quantized_only_for_vllm(
    tmp_path, write, family, options, is_quantized
):
    write(models.convert(mixture(family), "fp8"), tmp_path, **options)
    assert any("experts" in name for name in checkpoints.open(tmp_path)._quantized) == is_quantized


def test_extra_state_is_refused(tmp_path):
    class Stateful(nn.Module):
        def get_extra_state(self):
            return 3

    with pytest.raises(CheckpointError, match="has extra state"):
        checkpoints.save(nn.Sequential(nn.Linear(2, 2), Stateful()), tmp_path)


def test_a_wrapper_of_a_transformers_model_saves_itself(tmp_path):
    class Wrapper(nn.Sequential):
        def save_pretrained(self, folder):
            add_files(folder, "own")

    assert os.listdir(saved(Wrapper(small_llama()), tmp_path / "a")) == ["own"]
    assert "model.safetensors" in os.listdir(saved(Wrapper(mlp()), tmp_path / "b"))
    assert "model.safetensors" in os.listdir(saved(nn.Sequential(small_llama()), tmp_path / "c"))


def test_a_peft_model_is_written_as_its_base_and_its_adapter(tmp_path):
    names = set(small_llama().state_dict())
    saved(peft.get_peft_model(small_llama(), peft.LoraConfig(target_modules=["up_proj"])), tmp_path)
    assert (
        set(checkpoints.open(tmp_path)) == names
        and (tmp_path / "adapter_model.safetensors").exists()
    )


def test_a_pipelines_plain_parts_are_saved_by_their_libraries(tmp_path):
    vae = diffusers.AutoencoderKL(block_out_channels=[32])
    pipeline = diffusers.DiTPipeline(
        models.convert(copy.deepcopy(vae), "fp8"), vae, diffusers.DDIMScheduler()
    )
    saved(pipeline, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["model_index.json", "scheduler", "transformer", "vae"]
    assert [path.parent.name for path in tmp_path.rglob("dtype_bridge.json")] == ["transformer"]
    assert checkpoints.open(tmp_path / "transformer").config["_class_name"] == "AutoencoderKL"


@pytest.mark.parametrize("for_vllm", [False, True])
def test_a_pipelines_experts_stay_quantized_for_vllm_too(tmp_path, for_vllm):
    part = models.convert(mixture("GraniteMoe"), "fp8")
    vae = diffusers.AutoencoderKL(block_out_channels=[32])
    pipeline = diffusers.DiTPipeline(part, vae, diffusers.DDIMScheduler())
    checkpoints.save(pipeline, tmp_path, for_vllm=for_vllm)
    quantized = checkpoints.open(tmp_path / "transformer")._quantized
    assert any("experts" in name for name in quantized) == for_vllm


@pytest.mark.parametrize(("size", "count"), [(None, 1), ("30KB", 2), (30_000, 2)])
def test_save_pretrained_overwrites_and_takes_its_librarys_shard_size(tmp_path, size, count):
    usual = {
        "variant": None,
        "push_to_hub": False,
        "safe_serialization": True,
        "use_flashpack": False,
        "distributed_checkpoint": False,
    }
    add_files(tmp_path, "mine")
    save_pretrained(mlp(), tmp_path, max_shard_size=size, token="any", **usual)
    assert len(list(tmp_path.glob("*.safetensors"))) == count


@pytest.mark.parametrize(
    "options", [{"variant": "fp16"}, {"use_flashpack": True}, {"safe_serialization": False}]
)
def test_save_pretrained_refuses_other_names_and_formats(tmp_path, options):
    with pytest.raises(CheckpointError, match=f"not with {next(iter(options))}="):
        save_pretrained(mlp(), tmp_path, **options)


@pytest.mark.parametrize(
    ("is_main", "rank", "writes"), [(False, None, False), (True, 0, True), (True, 1, False)]
)
def test_only_the_main_process_on_the_first_rank_saves(
    tmp_path, monkeypatch, is_main, rank, writes
):
    ranks = SimpleNamespace(
        is_available=lambda: True, is_initialized=lambda: rank is not None, get_rank=lambda: rank
    )
    monkeypatch.setattr(saving, "distributed", ranks)
    save_pretrained(mlp(), tmp_path, is_main)
    assert any(tmp_path.iterdir()) == writes


def test_a_layer_that_the_layout_cannot_hold_is_written_dequantized(tmp_path):
    model, fresh = (nn.Sequential(nn.ConvTranspose1d(4, 4, 2, groups=2)) for _ in range(2))
    with pytest.warns(UserWarning, match="written unquantized"):
        checkpoints.save(models.convert(model, "int8_row"), tmp_path)
    assert_close(checkpoints.load(fresh, tmp_path)[0].weight, models.restore(model)[0].weight)


@pytest.mark.slow
def test_by_default_only_the_denoiser_is_converted():
    original = stable_diffusion()
    converted = models.convert(copy.deepcopy(original), "fp8")
    unet, *others = byte_shares(converted, original)
    assert unet < 0.35 and others == [1, 1]
    assert byte_shares(models.restore(converted), original) == [1, 1, 1]
    with pytest.raises(db.ArgumentError, match="text_encoder"):
        models.convert(original, "fp8", parts="text_encodr")


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8_row", "nvfp4"])
def test_the_named_parts_are_saved_and_loaded_quantized(tmp_path, scheme):
    original = stable_diffusion()
    converted = models.convert(copy.deepcopy(original), scheme, parts=PIPELINE_PARTS)
    checkpoints.save(converted, tmp_path / "out")
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    assert byte_shares(loaded, original) == byte_shares(converted, original)
    assert max(byte_shares(loaded, original)) < 0.4
    assert (
        sqnr(generated_image(converted), generated_image(loaded)) > 80
        and sqnr(generated_image(original), generated_image(loaded)) > 15
    )


@pytest.fixture
def in_a_folder_with_a_source(tmp_path):
    with folder_with_a_source(tmp_path):
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("in_a_folder_with_a_source")
@pytest.mark.parametrize(
    "load", [tf.AutoModelForCausalLM.from_pretrained, checkpoints.from_pretrained]
)
def test_a_saved_folder_has_the_tokenizer_of_the_one_that_was_loaded(load):
    llama().save_pretrained("original")
    add_files("original", "tokenizer.json", "chat_template.jinja", "notes.txt")
    checkpoints.save(model := models.convert(load("original"), "int8_row"), "out")
    assert {"tokenizer.json", "chat_template.jinja"} <= set(os.listdir("out"))
    assert not Path("out/notes.txt").exists()
    add_files("out", "tokenizer.json", text="with more tokens")
    checkpoints.save(model, "out", overwrite=True)
    assert Path("out/tokenizer.json").read_text() == "with more tokens"


AFFINE = db.Scheme("int4", 32, zero_point=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "activations"),
    [
        *[(s, None) for s in ("fp8", "fp8_row", "fp8_block", "int8", "int8_row", "int4_group")],
        *[(s, None) for s in ("uint8", AFFINE, "mxfp8", "mxfp4", "nvfp4")],
        (db.Scheme("e4m3", (128, 128), "e8m0"), None),
        ("fp8_row", "fp8_row"), ("fp8", "fp8"), ("int8_row", "uint8"), ("nvfp4", "nvfp4"),
    ],
    ids=str,
)  # fmt: skip
def test_transformers_and_we_load_what_we_save(tmp_path, scheme, activations):
    model = llama(hidden_size=192 if scheme == "fp8_block" else 128).bfloat16()
    plan = models.plan(model, scheme, ["layers.0.mlp"], activations=activations)
    models.convert(model, models.calibrate(model, plan, [PROMPT], operators=False))
    checkpoints.save(model, tmp_path / "saved", shard_bytes=100_000)
    theirs = by_transformers(tmp_path / "saved")
    # transformers rounds float32 scales to bfloat16, which moves a weight by up to one step.
    exact = "mx" in str(scheme) or "e8m0" in str(scheme)
    for name in plan.layers:
        expected = model.get_submodule(name).weight
        assert_close(
            theirs.get_submodule(name).weight, expected, rtol=0 if exact else 2**-6, atol=0
        )
    assert sqnr(model(PROMPT).logits, theirs(PROMPT).logits) > 15
    with torch.device("meta"):
        ours = type(model)(model.config).eval()
    checkpoints.load(ours.bfloat16(), tmp_path / "saved")
    ours.model.rotary_emb.bfloat16()
    assert torch.equal(ours(PROMPT).logits, model(PROMPT).logits)
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert held_bytes(ours) == pytest.approx(held_bytes(model), rel=0.001)


@pytest.mark.parametrize(
    ("model", "scheme", "message"),
    [
        (mlp(), "mxfp6", "0: .* no mxfp6"),
        (mlp(), "int4_group", "0: .* whole groups of 128"),
    ],
)
def test_what_the_layout_cannot_express_is_refused_with_the_way_out(
    tmp_path, model, scheme, message
):
    with pytest.raises(checkpoints.CheckpointError, match=f"{message}.*state_dict"):
        checkpoints.save(models.convert(model, scheme), tmp_path / "saved")
    assert not any(tmp_path.iterdir())
