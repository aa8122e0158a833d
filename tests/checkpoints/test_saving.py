"""save: a model to a folder that its own library and vLLM can load."""

import copy
import os
from pathlib import Path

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
    generated_image,
)
from helpers import sqnr
from networks import held_bytes, llama, mlp, stable_diffusion
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_layer_that_the_layout_cannot_hold_is_written_dequantized(tmp_path):
    model, fresh = (nn.Sequential(nn.ConvTranspose1d(4, 4, 2, groups=2)) for _ in range(2))
    with pytest.warns(UserWarning, match="written unquantized"):
        checkpoints.save(models.convert(model, "int8_row"), tmp_path)
    assert_close(checkpoints.load(fresh, tmp_path)[0].weight, models.restore(model)[0].weight)


def test_by_default_only_the_denoiser_is_converted():
    original = stable_diffusion()
    converted = models.convert(copy.deepcopy(original), "fp8")
    unet, *others = byte_shares(converted, original)
    assert unet < 0.35 and others == [1, 1]
    assert byte_shares(models.restore(converted), original) == [1, 1, 1]
    with pytest.raises(db.ArgumentError, match="text_encoder"):
        models.convert(original, "fp8", parts="text_encodr")


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8", "int8_row", "nvfp4"])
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
