"""Puts a finished draft in its folder, whole, and touches no file that is not the checkpoint's."""

import json
import os
import pathlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from checkpoint_cases import add_files, folder_with_a_source
from files import contents
from networks import mlp
from safetensors.torch import save_file

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.files import folder_swap


def test_overwriting_leaves_every_other_file_as_it_is(tmp_path):
    checkpoints.save(models.convert(mlp(), "fp8"), tmp_path, shard_bytes=5000)
    (tmp_path / "runs/a").mkdir(parents=True)
    mine = [
        tmp_path / name for name in ("optimizer.safetensors", "runs/a/model.safetensors", "log")
    ]
    for file in mine:
        save_file({"m": torch.ones(2)}, file)
    (config := tmp_path / "config.json").write_text('{"hidden": 64, "quantization_config": {}}')
    config.chmod(0o600), tmp_path.chmod(0o700)
    before = [(p.stat().st_ino, p.stat().st_mode) for p in (*mine, tmp_path)]
    checkpoints.save(mlp(), tmp_path, overwrite=True)
    assert [(p.stat().st_ino, p.stat().st_mode) for p in (*mine, tmp_path)] == before
    assert (json.loads(config.read_text()), config.stat().st_mode & 0o777) == (
        {"hidden": 64},
        0o600,
    )
    assert [p.name for p in tmp_path.glob("model*")] == ["model.safetensors"]
    assert list(checkpoints.open(tmp_path)) == sorted(mlp().state_dict())


def test_nothing_is_moved_across_the_folders_edge_so_it_may_be_a_mount_point(tmp_path, monkeypatch):
    moved, rename = [], pathlib.Path.rename
    monkeypatch.setattr(pathlib.Path, "rename", lambda a, b: moved.extend([a, b]) or rename(a, b))
    monkeypatch.chdir(tmp_path)
    checkpoints.save(mlp(), ".")
    assert moved and all(tmp_path in path.parents for path in moved)


def test_a_crash_at_any_step_of_the_swap_leaves_nothing_mixed_that_opens(tmp_path, monkeypatch):
    checkpoints.save(models.convert(mlp(), "int8_row"), out := tmp_path / "out", shard_bytes=5000)
    old, crashes, rename = contents(out), [], pathlib.Path.rename

    def copied_then_renamed(source, target):
        crashes.append(shutil.copytree(out, tmp_path / str(len(crashes))))
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(pathlib.Path, "rename", copied_then_renamed)
        checkpoints.save(models.convert(mlp(), "fp8_row"), out, overwrite=True, shard_bytes=5000)
    assert len(crashes) > 8
    for folder in crashes:
        with pytest.raises(checkpoints.CheckpointError, match="writer was killed"):
            checkpoints.open(folder)
        # Other loaders know nothing of the journal, and start from the index.
        assert "model.safetensors.index.json" not in contents(folder) or contents(folder) == old
        with pytest.raises(KeyError), folder_swap.drafting(folder, True):
            raise KeyError
        assert contents(folder) == old and not list(folder.glob(".*"))


def test_a_failure_in_the_swap_puts_the_old_checkpoint_back(tmp_path, monkeypatch):
    checkpoints.save(mlp(), tmp_path)
    old, rename = contents(tmp_path), pathlib.Path.rename

    def failing(source, target):
        if (source.parent.name, source.name) == ("new", "model.safetensors"):
            raise OSError(28, "No space left on device")
        return rename(source, target)

    monkeypatch.setattr(pathlib.Path, "rename", failing)
    with pytest.raises(OSError, match="No space"):
        checkpoints.save(models.convert(mlp(), "fp8"), tmp_path, overwrite=True)
    assert contents(tmp_path) == old and sorted(os.listdir(tmp_path)) == sorted(old)


def test_writers_at_once_either_write_or_are_told(tmp_path):
    def attempt(model):
        try:
            checkpoints.save(model, tmp_path / "out", overwrite=True)
        except checkpoints.CheckpointError as error:
            return "Another process" in str(error) or error
        return True

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(attempt, [mlp()] * 200)) == {True}
    assert len(checkpoints.open(tmp_path / "out")) == 6


@pytest.fixture
def in_a_folder_with_a_source(tmp_path):
    with folder_with_a_source(tmp_path):
        yield


@pytest.mark.usefixtures("in_a_folder_with_a_source")
@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_destination_that_links_to_the_source_is_replaced_and_not_written_through(link):
    add_files("source", "tokenizer.json")
    before = contents(Path("source"))
    os.mkdir("out")
    for name in before:
        link(Path("source", name).resolve(), f"out/{name}")
    checkpoints.convert("source", "out", "fp8_row", overwrite=True)
    assert contents(Path("source")) == before and checkpoints.open("out")._quantized


@pytest.mark.usefixtures("in_a_folder_with_a_source")
def test_overwriting_replaces_the_whole_tokenizer_and_keeps_the_users_results():
    checkpoints.save(mlp(), "out")
    stale = "chat_template.jinja", "additional_chat_templates/tools.jinja", "added_tokens.json"
    add_files("out", *stale, "results.json", "medical_vocab.txt", text="old")
    add_files("source", "tokenizer_config.json", "results.json")
    checkpoints.convert("source", "out", "fp8_row", overwrite=True)
    assert not any(Path("out", name).exists() for name in stale)
    assert (
        Path("out/results.json").read_text() == Path("out/medical_vocab.txt").read_text() == "old"
    )


@pytest.mark.usefixtures("in_a_folder_with_a_source")
def test_a_gguf_destination_is_refused():
    with pytest.raises(CheckpointError, match="GGUF is not written"):
        checkpoints.convert("source", "model.GGUF", "int8_row")
