"""Which of the files beside a checkpoint's weights belong to the model, and copying them."""

import os
from pathlib import Path

import pytest
import torch
from checkpoint_cases import add_files, folder_with_a_source
from files import contents
from networks import mlp
from safetensors.torch import save_file

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import CheckpointError


def test_convert_carries_linked_folders_and_tensors_that_it_does_not_convert(tmp_path):
    model = mlp()
    model.register_buffer("input_scale", torch.tensor(3.0))
    model[0].register_buffer("k_scale", torch.tensor(0.5))
    checkpoints.save(models.convert(model, "fp8"), source := tmp_path / "source")
    (tmp_path / "shared").mkdir(), (tmp_path / "shared/vocab.txt").write_text("a")
    (source / "tokenizer").symlink_to("../shared"), (source / "loop").symlink_to(".")
    save_file({"v": torch.ones(1)}, source / "value_head.safetensors")
    checkpoints.convert(source, out := tmp_path / "out", "mxfp8")
    assert (out / "tokenizer/vocab.txt").read_text() == "a" and (
        out / "value_head.safetensors"
    ).exists()
    assert [checkpoints.open(out)[name].item() for name in ("input_scale", "0.k_scale")] == [3, 0.5]


def test_extra_heads_are_carried_over_and_an_edited_model_card_is_kept(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    checkpoints.save(mlp(), source)
    heads = "sparse_linear.pt", "2_Dense/pytorch_model.bin"
    copies = "pytorch_model.bin", "original/consolidated.00.pth", "model.onnx"
    for name in (*heads, *copies, "README.md"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("theirs")
    checkpoints.convert(source, out, "fp8_row")
    assert [(out / name).exists() for name in (*heads, *copies)] == [True] * 2 + [False] * 3
    (out / "README.md").write_text("mine")
    with pytest.warns(UserWarning, match="README.md differs"):
        checkpoints.convert(source, out, "int8_row", overwrite=True)
    assert (out / "README.md").read_text() == "mine"


@pytest.fixture
def in_a_folder_with_a_source(tmp_path):
    with folder_with_a_source(tmp_path):
        yield


@pytest.mark.usefixtures("in_a_folder_with_a_source")
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("leads_on", [False, True])
def test_a_source_that_links_into_the_destination_is_refused(name, leads_on):
    add_files("source", "tokenizer.json")
    os.mkdir("out")
    os.rename(f"source/{name}", "blob" if leads_on else f"out/{name}")
    if leads_on:
        os.symlink("../blob", f"out/{name}")
    os.symlink(f"../out/{name}", f"source/{name}")
    before = contents(Path("source"))
    with pytest.raises(CheckpointError, match="links into it"):
        checkpoints.convert("source", "out", "fp8_row", overwrite=True)
    assert contents(Path("source")) == before


@pytest.mark.usefixtures("in_a_folder_with_a_source")
def test_only_the_models_files_are_copied_and_the_rest_are_named():
    own = "vocoder.ckpt", "speech_tokenizer.onnx", "merges.txt", "1_Pooling/config.json", "LICENSE"
    others = "hf_token.txt", "results.json", "train.py", "optimizer.pt", "onnx/model.onnx"
    own += "vocab-src.json", "language_model/attrs.json", "speech/config.json", "speech/model.pt"
    others += "aws_config.json", "secrets/config.json", "photos/me.jpg", "backup/model.safetensors"
    add_files("source", *own, *others, ".env")
    with pytest.warns(UserWarning, match="Left out") as caught:
        checkpoints.convert("source", "out", "fp8_row")
    assert all(Path("out", name).exists() for name in own)
    assert not any(Path("out", name).exists() for name in (*others, ".env"))
    assert all(name in str(caught[0].message) for name in others)


@pytest.mark.usefixtures("in_a_folder_with_a_source")
def test_a_models_own_code_is_copied():
    add_files("source", "parts/layers.py", "train.py")
    add_files("source", "modeling_toy.py", text="from .parts.layers import Layer")
    add_files("source", "config.json", text='{"auto_map": {"AutoModel": "modeling_toy.Toy"}}')
    checkpoints.convert("source", "out", "fp8_row")
    assert sorted(map(str, Path("out").rglob("*.py"))) == [
        "out/modeling_toy.py",
        "out/parts/layers.py",
    ]


@pytest.mark.usefixtures("in_a_folder_with_a_source")
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_broken_link_is_named(name):
    Path("source", name).unlink(missing_ok=True)
    os.symlink("../blobs/gone", f"source/{name}")
    with pytest.raises(CheckpointError, match=f"{name} is a broken link, to ../blobs/gone"):
        checkpoints.convert("source", "out", "fp8_row")
    assert not Path("out").exists()
