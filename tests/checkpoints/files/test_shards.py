"""The safetensors files of a checkpoint, as one set of raw tensors."""

import json
import os
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors
import torch
import transformers as tf
from checkpoint_cases import add_files, folder_with_a_source
from files import fp4, written
from networks import llama
from safetensors.torch import save_file

from dtype_bridge import checkpoints
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.files.shards import Shards, shard_files


def add_shards(folder, *names):
    for name in names:
        if name.endswith(".json"):
            weight_map = {name: f"of-{name}.safetensors"}
            save_file({name: torch.ones(1)}, folder / weight_map[name])
            (folder / name).write_text(json.dumps({"weight_map": weight_map}))
        else:
            save_file({name: torch.ones(1)}, folder / name)


MODEL, DIFFUSION = "model.safetensors", "diffusion_pytorch_model.safetensors"
SERIES = ["model-1-of-2.safetensors", "model-2-of-2.safetensors"]


@pytest.mark.parametrize(
    ("names", "read"),
    [
        ([MODEL, f"{MODEL}.index.json", DIFFUSION], [MODEL]),
        ([DIFFUSION, f"{DIFFUSION}.index.json"], [f"{DIFFUSION}.index.json"]),
        ([*SERIES, f"{MODEL}.index.json"], [f"{MODEL}.index.json"]),
        ([*SERIES, DIFFUSION, "head.safetensors"], SERIES),
        (["a.safetensors", "b.safetensors.index.json"], ["b.safetensors.index.json"]),
        (
            ["a.safetensors", "b.safetensors", ".c.safetensors", "d.bin", "e.zip"],
            ["a.safetensors", "b.safetensors"],
        ),
        (
            ["a-1-of-1.safetensors", "a-2-of-1.safetensors"],
            ["a-1-of-1.safetensors", "a-2-of-1.safetensors"],
        ),
    ],
)
def test_the_files_that_the_libraries_read_are_chosen(tmp_path, names, read):
    add_shards(tmp_path, *names)
    (tmp_path / "folder.safetensors").mkdir()
    assert list(Shards(tmp_path).headers) == read


def test_one_file_of_a_series_can_be_named(tmp_path):
    add_shards(tmp_path, SERIES[0])
    assert shard_files(tmp_path / SERIES[0]) == [tmp_path / SERIES[0]]
    with pytest.raises(CheckpointError, match=f"{tmp_path} has 1 of 2"):
        shard_files(tmp_path)


def test_several_indexes_are_refused(tmp_path):
    add_shards(tmp_path, "a.safetensors.index.json", "b.safetensors.index.json")
    with pytest.raises(CheckpointError, match=r"several indexes. Name one, such as .*/a\.safe"):
        Shards(tmp_path)


def test_a_missing_path_a_broken_link_and_a_swap_in_progress_are_told_apart(tmp_path):
    with pytest.raises(CheckpointError, match="There is no file or folder"):
        Shards(tmp_path / MODEL)
    (tmp_path / MODEL).symlink_to("gone")
    for path in tmp_path, tmp_path / MODEL:
        with pytest.raises(CheckpointError, match="is a broken link, to gone"):
            Shards(path)
    add_shards(tmp_path, "gone")
    assert list(Shards(tmp_path).headers) == ["gone"]
    add_files(tmp_path, ".dtype_bridge.partial/moves.json")
    for path in tmp_path, tmp_path / MODEL:
        with pytest.raises(CheckpointError, match="is being replaced"):
            Shards(path)


def test_a_tensor_in_two_files_is_refused_unless_the_index_chooses(tmp_path):
    for number, name in enumerate("abc"):
        save_file(
            {"w": torch.tensor(number), name: torch.ones(1)},
            tmp_path / f"{name}.safetensors",
            {name: "x"},
        )
    with pytest.raises(CheckpointError, match="w is in both .*a.safetensors and .*b.safetensors"):
        Shards(tmp_path)
    weight_map = {"a": "a.safetensors", "c": "c.safetensors", "w": "b.safetensors"}
    (tmp_path / f"{MODEL}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    shards = Shards(tmp_path)
    assert [shards.read(name).item() for name in "cwabw"] == [1] * 5
    assert shards.metadata == {"a": "x", "b": "x", "c": "x"}


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [({"a": 3}, "no weight_map"), (["a"], "no weight_map"), ({"a": "a\0"}, "outside its folder")],
)
def test_an_index_maps_names_to_files(tmp_path, weight_map, message):
    (tmp_path / f"{MODEL}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(CheckpointError, match=message):
        Shards(tmp_path)


def test_fp4_is_read_from_anywhere_in_a_file(tmp_path):
    pairs = {"a": fp4(2, 3, 5)[0], "b": fp4(7)[0], "c": fp4(3, 2)[0]}
    tensors = {name: data.view(torch.float4_e2m1fn_x2) for name, data in pairs.items()}
    shards = Shards(written(tmp_path, tensors | {"d": torch.ones(3), "e": torch.ones(5).bool()}))
    for name, data in pairs.items():
        assert shards.read(name).dtype == torch.float4_e2m1fn_x2
        assert torch.equal(shards.read(name).view(torch.uint8), data)
    placeholder = shards.placeholder("a")
    assert placeholder.is_meta and placeholder.shape == (2, 3, 5)
    shards.close()
    assert shards.read("d").tolist() == [1, 1, 1]


def with_empty_tensor(folder, shape, dtype="U8"):
    header = json.dumps({"a": {"dtype": dtype, "shape": shape, "data_offsets": [0, 0]}}).encode()
    (folder / MODEL).write_bytes(struct.pack("<Q", len(header)) + header)
    return folder


@pytest.mark.parametrize(
    ("largest", "absurd"), [([0] * 64, [0] * 65), ([0, 2**48 - 1], [2**24, 0, 2**24])]
)
def test_a_shape_has_at_most_64_axes_and_under_2_to_the_48_values(tmp_path, largest, absurd):
    assert Shards(with_empty_tensor(tmp_path, largest)).headers["a"].shape == tuple(largest)
    with pytest.raises(CheckpointError, match="absurd shape"):
        Shards(with_empty_tensor(tmp_path, absurd))


def test_a_dtype_that_torch_lacks_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="is F6_E2M3, which torch lacks"):
        Shards(with_empty_tensor(tmp_path, [0], "F6_E2M3"))


@pytest.mark.parametrize("error", [OSError, safetensors.SafetensorError])
def test_a_failure_to_read_names_the_tensor_or_the_file(tmp_path, monkeypatch, error):
    def fail(*_, **__):
        raise error("no luck")

    opened = Shards(written(tmp_path, {"a": torch.ones(1)}))
    monkeypatch.setattr(safetensors, "safe_open", lambda *_, **__: SimpleNamespace(get_tensor=fail))
    with pytest.raises(CheckpointError, match="a cannot be read from .*: no luck"):
        opened.read("a")
    monkeypatch.setattr(safetensors, "safe_open", fail)
    with pytest.raises(CheckpointError, match="unreadable or no safetensors file: no luck"):
        Shards(tmp_path)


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
