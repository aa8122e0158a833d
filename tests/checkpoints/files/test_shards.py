"""The safetensors files of a checkpoint, as one set of raw tensors."""

import json
import os
import struct
from pathlib import Path

import pytest
import torch
import transformers as tf
from checkpoint_cases import folder_with_a_source
from files import written
from networks import llama
from safetensors.torch import save_file

from dtype_bridge import checkpoints


def with_a_shard(folder):
    (written(folder, {"a": torch.ones(1)}) / "model.safetensors").rename(
        folder / "shard.safetensors"
    )
    return folder


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("../model.safetensors", "outside its folder"),
        ("/model.safetensors", "outside its folder"),
        ("absent.safetensors", "shard absent.safetensors, .* is missing"),
        ("shard.safetensors", "puts b in .* lacks it"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, file, message):
    index = {"weight_map": {"a": "shard.safetensors", "b": file}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(checkpoints.CheckpointError, match=message):
        checkpoints.open(with_a_shard(tmp_path))


def test_damaged_files_and_pickles_are_refused(tmp_path):
    file = written(tmp_path, {"a": torch.ones(100)}) / "model.safetensors"
    header = json.dumps(
        {"a": {"dtype": "U8", "shape": [0, 2**62], "data_offsets": [0, 0]}}
    ).encode()
    for content in (file.read_bytes()[:-1], b"", struct.pack("<Q", len(header)) + header):
        file.write_bytes(content)
        with pytest.raises(checkpoints.CheckpointError, match="truncated|absurd"):
            checkpoints.open(file)
    file.unlink()
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(checkpoints.CheckpointError, match="Pickled weights are not read"):
        checkpoints.open(tmp_path)


@pytest.mark.parametrize("index", ["", "{", "[]", '{"weight_map": {}}'])
def test_a_damaged_or_empty_index_is_refused(tmp_path, index):
    (tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(checkpoints.CheckpointError, match="index"):
        checkpoints.open(with_a_shard(tmp_path))


def test_a_missing_shard_is_noticed_with_no_index(tmp_path):
    for name in ("model-00001-of-00003", "model-00003-of-00003", "value_head"):
        save_file({name: torch.ones(1)}, tmp_path / f"{name}.safetensors")
    with pytest.raises(checkpoints.CheckpointError, match="has 2 of 3"):
        checkpoints.open(tmp_path)


@pytest.mark.parametrize("change", ["truncated", "rewritten", "replaced", "removed"])
def test_a_file_that_changes_after_open_is_an_error(tmp_path, change):
    tensors = {"a": torch.ones(9999), "b": torch.ones(9999)}
    opened, file = checkpoints.open(written(tmp_path, tensors)), tmp_path / "model.safetensors"
    first, content = opened["a"], file.read_bytes()
    if change in ("replaced", "removed"):
        file.unlink()
    if change != "removed":
        file.write_bytes(content[:1000] if change == "truncated" else content[:-4] + bytes(4))
        os.utime(file, ns=(0, 0))  # A clock may not have ticked yet.
    with pytest.raises(checkpoints.CheckpointError, match="has changed"):
        opened["b"]
    assert torch.equal(first, tensors["a"])


@pytest.fixture
def in_a_folder_with_a_source(tmp_path):
    with folder_with_a_source(tmp_path):
        yield


@pytest.mark.usefixtures("in_a_folder_with_a_source")
@pytest.mark.parametrize("keeps_shards", [False, True])
def test_a_single_file_beside_an_older_index_is_read_as_transformers_reads_it(keeps_shards):
    (model := llama(tied=False)).save_pretrained("both", max_shard_size="100KB")
    model.lm_head.weight.data *= 3
    save_file(model.state_dict(), "both/model.safetensors", {"format": "pt"})
    for shard in () if keeps_shards else Path("both").glob("model-*"):
        shard.unlink()
    expected = tf.AutoModelForCausalLM.from_pretrained("both").lm_head.weight
    assert torch.equal(checkpoints.open("both")["lm_head.weight"], expected)
