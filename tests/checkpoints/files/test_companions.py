"""Which of the files beside a checkpoint's weights belong to the model, and copying them."""

import os
from pathlib import Path

import pytest
import torch
from checkpoint_cases import (
    add_files,
    folder_with_a_source,
    is_private,
    messages,
    recorded_warnings,
)
from files import contents, tree, written
from networks import mlp
from safetensors.torch import save_file

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.files import companions
from dtype_bridge.checkpoints.files.companions import (
    Companions,
    check_apart,
    code_of,
    companions_of,
    notes_on_left_out,
    visible_files,
)


def sorted_files(folder, *names, root=None, without=()):
    """Returns the names of the files that are copied, and of those that are left out."""
    folder.mkdir(exist_ok=True)
    root = root or folder
    add_files(root, *names)
    found = companions_of(checkpoints.open(written(folder, {"a": torch.ones(1)})), root, without)
    return set(map(str, found.own)), set(map(str, found.left_out))


@pytest.mark.parametrize(
    ("own", "left_out"),
    [
        (
            "README.md tokenizer.json vocoder.pt modules.json",
            "notes.txt pytorch_model.bin optimizer.pt customers.pt passport.jpg",
        ),
        ("original/tokenizer.model", "original/params.json onnx/tokenizer.json runs/vocab.txt"),
        ("speaker_embeddings/a.npy", "assets/notes.txt assets/logo.png pictures/logo.png"),
        ("head/config.json head/model.bin head/hf_quant_config.json", "a/config.json b/model.bin"),
        (
            "2_Dense/model.safetensors 2_Dense/extra.pt",
            "2_Dense/pytorch_model.bin 2_Dense/optimizer.pt",
        ),
    ],
)
def test_each_file_is_the_models_own_or_left_out(tmp_path, own, left_out):
    rewritten = (
        "config.json",
        "quantize_config.json",
        "pytorch_model.bin.index.json",
        "model-1-of-2.safetensors",
    )
    own, left_out = set(own.split()), set(left_out.split())
    assert sorted_files(tmp_path, *own, *left_out, *rewritten, ".git/config") == (own, left_out)


def test_images_and_other_weights_are_copied_if_the_model_names_them(tmp_path):
    add_files(tmp_path, "README.md", text="![](assets/logo.png)")
    add_files(tmp_path, "generation_config.json", text='{"voices": "voices.npz"}')
    own, left_out = sorted_files(tmp_path, "assets/logo.png", "voices.npz", "calls.npz")
    assert own > {"assets/logo.png", "voices.npz"} and left_out == {"calls.npz"}


def test_a_pipelines_other_parts_are_copied_but_not_the_whole_as_one_file(tmp_path):
    own = {
        "model_index.json",
        "scheduler/scheduler_config.json",
        "vae/model.safetensors",
        "vae/config.json",
    }
    names = *own, "whole.safetensors", "unet/config.json", "refiner/config.json"
    found = sorted_files(tmp_path / "unet", *names, root=tmp_path, without=["refiner"])
    assert found == (own, {"whole.safetensors"})


def test_a_lone_file_has_only_its_tokenizer(tmp_path):
    add_files(written(tmp_path, {"a": torch.ones(1)}), "vocab.txt", "README.md", "a/vocab.txt")
    file = tmp_path / "model.safetensors"
    source = checkpoints.open(file)
    found = companions_of(source, file)
    assert found == (tmp_path, [Path("vocab.txt")], [])
    check_apart(source, found, tmp_path / "out")
    (tmp_path / "vocab.txt").unlink(), (tmp_path / "vocab.txt").symlink_to("a/vocab.txt")
    with pytest.raises(CheckpointError, match="vocab.txt lies in .* or links into it"):
        check_apart(source, found, tmp_path / "a")


@pytest.mark.parametrize("destination", ["", "source", "source/inner"])
def test_a_destination_above_or_below_the_source_is_refused(tmp_path, destination):
    (tmp_path / "source").mkdir()
    source = checkpoints.open(written(tmp_path / "source", {"a": torch.ones(1)}))
    with pytest.raises(CheckpointError, match="overlaps the source"):
        check_apart(source, companions_of(source, tmp_path / "source"), tmp_path / destination)


def test_links_are_followed_unless_they_lead_back_up(tmp_path):
    add_files(tmp_path, "root/.hidden", "root/a/file", "other/shared")
    for name, target in {
        "a/up": "..",
        "above": "..",
        "linked": "../other",
        "broken": "gone",
    }.items():
        (tmp_path / "root" / name).symlink_to(target)
    found = [str(path.relative_to(tmp_path / "root")) for path in visible_files(tmp_path / "root")]
    assert found == ["a/file", "broken", "linked/shared"]


def test_code_is_what_the_configs_name_and_all_that_it_imports_from_the_folder(tmp_path):
    root = tmp_path / "model"
    add_files(root, "config.json", text='{"a": "owner/name--main.Model"}')
    add_files(root, "model_index.json", text='{"vae": ["coder", "Coder"]}')
    add_files(
        root,
        "main.py",
        text="from . import first\nfrom .pack import (\n Layer)\nfrom ..outside import x",
    )
    add_files(
        root,
        "pack/__init__.py",
        text="from ..second import y\nfrom .inner import z\nfrom ..main import Model",
    )
    imported = "first.py", "second.py", "pack/inner.py", "vae/coder.py"
    add_files(root, *imported, "train.py", "mai.py", "inner.py", "../outside.py")
    assert code_of(root) == {root / name for name in (*imported, "main.py", "pack/__init__.py")}


@pytest.mark.parametrize(
    ("count", "ending"),
    [(1, ": 0."), (12, "10, 11."), (13, "10, 11, and 1 more."), (29, "11, and 17 more.")],
)
def test_a_warning_names_twelve_of_the_files_that_are_left_out(count, ending):
    (note,) = notes_on_left_out(Companions(Path(), [], [Path(str(n)) for n in range(count)]))
    assert note.endswith(ending)
    assert not list(notes_on_left_out(Companions(Path(), [Path("a")], [])))


def test_copying_keeps_the_folders_documents_and_a_private_folders_privacy(tmp_path):
    names = "LICENSE", "README.md", "NOTICE", "vocab.txt", "a/b/vocab.txt", "a/b/merges.txt"
    add_files(tmp_path / "source", *names, text="theirs")
    add_files(tmp_path / "out", "LICENSE", text="theirs")
    add_files(tmp_path / "out", "README.md", "vocab.txt", text="edited")
    for folder in "source", "out":  # The same size and date do not make the same file.
        os.utime(tmp_path / folder / "README.md", (0, 0))
    (tmp_path / "source/a").chmod(0o700)
    with recorded_warnings() as caught:
        companions.copy(
            Companions(tmp_path / "source", list(map(Path, names)), []),
            tmp_path / "out",
            tmp_path / "draft",
        )
    assert messages(caught) == [f"{tmp_path}/out/README.md differs from the source's, and is kept."]
    assert tree(tmp_path / "draft") == dict.fromkeys(names[2:], "theirs")
    assert is_private(tmp_path / "draft/a/b/vocab.txt")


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
