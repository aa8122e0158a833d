"""Puts a finished draft in its folder, whole, and touches no file that is not the checkpoint's."""

import contextlib
import json
import os
import pathlib
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from checkpoint_cases import add_files, folder_with_a_source
from files import contents, mode_of, tree
from networks import mlp
from safetensors.torch import save_file

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.files import folder_swap
from dtype_bridge.checkpoints.files.folder_swap import (
    _moves,
    check_free,
    drafting,
    holds_weights,
    keeping_progress,
)


def replace_with(folder, *names, overwrite=True):
    with drafting(folder, overwrite) as draft:
        add_files(draft, *names, text="new")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model.safetensors", True), ("diffusion_pytorch_model-1-of-2.safetensors", True),
        ("model.safetensors.index.json", True), ("model.fp16.safetensors", False),
        ("config.json", False), ("z.safetensors.index.json", False),
    ],
)  # fmt: skip
def test_weights_are_the_libraries_shards_and_indexes(name, expected):
    assert holds_weights(name) == expected


def test_a_folder_is_free_if_it_is_new_empty_or_has_only_a_stopped_job(tmp_path):
    replace_with(tmp_path / "a/b/new", "file", overwrite=False)
    add_files(tmp_path, "stopped/.dtype_bridge.partial/new/left over")
    replace_with(tmp_path / "stopped", "file", overwrite=False)
    assert tree(tmp_path) == {"a/b/new/file": "new", "stopped/file": "new"}
    assert not list(tmp_path.rglob(".*"))
    add_files(tmp_path, "hidden/.a")
    for name, message in [
        ("stopped", "exists"),
        ("hidden", "exists"),
        ("stopped/file", "is a file"),
        ("a.GGUF", "GGUF"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            check_free(tmp_path / name, overwrite=False)


def test_new_weights_replace_those_of_their_own_subfolder_and_what_describes_them(tmp_path):
    stale = "unet/model-1-of-2.safetensors", "unet/dtype_bridge.json", "unet/hf_quant_config.json"
    kept = "vae/model.safetensors", "unet/tokenizer.json", "vae/dtype_bridge.json"
    add_files(tmp_path, *stale, *kept, "vae/config.json", text="old")
    new = "unet/model.safetensors", "vae/config.json", "more/deep/model.safetensors"
    replace_with(tmp_path, *new)
    assert tree(tmp_path) == dict.fromkeys(kept, "old") | dict.fromkeys(new, "new")


def test_the_old_checkpoints_adapters_leave_and_the_users_stays_with_a_warning(tmp_path):
    add_files(
        tmp_path, "sql/adapter_config.json", "sql/adapter_model.safetensors", "adapter_config.json"
    )
    add_files(tmp_path, "dtype_bridge.json", text='{"adapters": {"sql": true}}')
    with pytest.warns(UserWarning, match="keeps a peft adapter of yours"):
        replace_with(tmp_path, "model.safetensors")
    assert sorted(tree(tmp_path)) == ["adapter_config.json", "model.safetensors"]
    add_files(tmp_path, "dtype_bridge.json", text='{"adapters": {"default": true}}')
    with warnings.catch_warnings(action="error"):
        replace_with(tmp_path, "model.safetensors")
    assert sorted(tree(tmp_path)) == ["model.safetensors"]


def test_the_index_leaves_first_and_arrives_last(tmp_path):
    names = ["z.txt", "config.json", "model-1-of-1.safetensors", "model.safetensors.index.json"]
    add_files(tmp_path / "out", *names), add_files(tmp_path / "draft", *names)
    moves = _moves(tmp_path / "out", tmp_path / "draft")
    assert [move.source for move in moves[:4]] == names[::-1]
    assert [move.target for move in moves[4:]] == names


@pytest.mark.parametrize("obstacle", ["folder", "file", "link"])
def test_nothing_is_written_if_something_is_in_the_way(tmp_path, obstacle):
    add_files(tmp_path, "elsewhere/mine", "out/mine")
    if obstacle == "link":
        (tmp_path / "out/a").symlink_to("../elsewhere")
    else:
        add_files(tmp_path, "out/a" if obstacle == "file" else "out/a/b/mine")
    before = tree(tmp_path)
    with pytest.raises(CheckpointError, match="a/b cannot be written"):
        replace_with(tmp_path / "out", "a/b")
    assert tree(tmp_path) == before


def test_a_new_file_is_as_private_as_the_one_that_it_replaces(tmp_path):
    add_files(tmp_path, "b/model-1-of-1.safetensors", "private", "b/dtype_bridge.json")
    for name in tree(tmp_path):
        (tmp_path / name).chmod(0o600)
    (tmp_path / "broken").symlink_to("gone")
    private, others = (
        ["b/model.safetensors", "private"],
        ["a/model.safetensors", "c/model.safetensors", "broken"],
    )
    with drafting(tmp_path, True) as draft:
        assert mode_of(draft.parent) == 0o700
        add_files(draft, *private, *others)
        for name in tree(draft):
            (draft / name).chmod(0o644)
    assert [mode_of(tmp_path / name) for name in private + others] == [0o600] * 2 + [0o644] * 3


def test_a_journal_is_undone_only_inside_its_folder_and_over_nothing(tmp_path):
    old = ".dtype_bridge.partial/old"
    moves = [["a", f"{old}/a"], ["b", f"{old}/b"], ["../stolen", "mine"], ["taken", "../outside"]]
    add_files(tmp_path, "outside", "out/mine", "out/b", f"out/{old}/a")
    add_files(tmp_path, f"out/{old}/b", text="other")
    add_files(tmp_path, "out/.dtype_bridge.partial/moves.json", text=json.dumps(moves))
    replace_with(tmp_path / "out")
    assert tree(tmp_path) == dict.fromkeys(["outside", "out/mine", "out/a", "out/b"], "{}")


def test_a_second_writer_is_told_and_disturbs_nothing(tmp_path):
    with drafting(tmp_path / "out", False) as draft:
        add_files(draft, "first")
        with pytest.raises(CheckpointError, match="Another process is writing"):
            replace_with(tmp_path / "out", "second")
    assert list(tree(tmp_path)) == ["out/first"]


@pytest.mark.parametrize("error", [FileNotFoundError, FileExistsError])
def test_a_work_folder_that_another_writer_is_removing_counts_as_busy(tmp_path, monkeypatch, error):
    def fail(path):
        raise error

    monkeypatch.setattr(Path, "touch", fail)
    with pytest.raises(CheckpointError, match="Another process is writing"):
        replace_with(tmp_path)


def test_a_folder_that_another_writer_finished_before_the_lock_was_taken_is_kept(
    tmp_path, monkeypatch
):
    touch = Path.touch
    monkeypatch.setattr(
        Path, "touch", lambda lock: (touch(lock), add_files(tmp_path, "out/theirs"))
    )
    with pytest.raises(CheckpointError, match="has just written"):
        replace_with(tmp_path / "out", "ours")
    assert list(tree(tmp_path)) == ["out/theirs"]


def test_a_lock_file_that_was_replaced_as_it_was_taken_counts_as_busy(tmp_path, monkeypatch):
    def replaced(lock, timeout):
        lock.unlink(), lock.touch()
        return contextlib.nullcontext()

    monkeypatch.setattr(folder_swap.filelock, "FileLock", replaced)
    with pytest.raises(CheckpointError, match="Another process is writing"):
        replace_with(tmp_path)


def test_a_folder_that_appears_meanwhile_is_replaced_only_if_it_is_empty(tmp_path):
    with drafting(tmp_path / "empty", False) as draft:
        add_files(draft, "ours"), (tmp_path / "empty").mkdir()
    with (
        pytest.raises(CheckpointError, match="Something else wrote"),
        drafting(tmp_path / "full", True),
    ):
        add_files(tmp_path, "full/theirs")
    assert sorted(tree(tmp_path)) == ["empty/ours", "full/theirs"]


@pytest.mark.parametrize("folder_exists", [False, True])
def test_a_jobs_results_last_until_another_job_starts(tmp_path, folder_exists):
    out = tmp_path if folder_exists else tmp_path / "out"
    found = []
    for job in "bbabcb":
        with keeping_progress(out, False, job) as results:
            found.append(len(os.listdir(results)))
            add_files(results, "block")
    assert found == [0, 1, 0, 0, 0, 0]
    with keeping_progress(out, False, "with no results"):
        pass
    assert os.listdir(tmp_path) == []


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


@pytest.mark.slow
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
