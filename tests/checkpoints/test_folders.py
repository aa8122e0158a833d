"""Writing touches nothing but the checkpoint, and a crash leaves no mixture."""

import json
import os
import pathlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from files import contents
from networks import mlp
from safetensors.torch import save_file

from dtype_bridge import checkpoints, models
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
