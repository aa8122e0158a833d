"""Writes a checkpoint one tensor at a time, alone or shared out among ranks."""

import contextlib
import json
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from checkpoint_cases import group_of, sharded_llama
from files import contents, fp8
from networks import mlp
from safetensors.torch import load_file
from torch import nn

import dtype_bridge as db
from dtype_bridge import ArgumentError, checkpoints, models
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.files import writer
from dtype_bridge.checkpoints.files.writer import OutputFolder, PendingTensor, _shards, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pending(name, value, **fields):
    return PendingTensor(name, value, lambda: value, **fields)


def write_folder(folder, tensors, config=None, quantization=None, notes=None, **options):
    def add_readme(draft):
        (draft / "README").write_text("added")

    write(OutputFolder(folder, **options), tensors, config, quantization, add_readme, notes or {})


@pytest.mark.parametrize(
    ("sizes", "limit", "groups"),
    [
        ([3, 4, 5], 12, ["abc"]), ([3, 4, 5], 11, ["ab", "c"]), ([3, 4, 5], 7, ["ab", "c"]),
        ([3, 4, 5], 6.5, ["a", "b", "c"]), ([9, 3, 4, 7, 1], 7, ["a", "bc", "d", "e"]),
        ([3, 4], 1, ["a", "b"]), ([], 5, [""]),
    ],
)  # fmt: skip
def test_shards_are_filled_in_order_up_to_the_limit(tmp_path, sizes, limit, groups):
    tensors = [
        pending(name, torch.ones(size, dtype=torch.uint8))
        for name, size in zip("abcde", sizes, strict=False)
    ]
    write_folder(tmp_path, tensors, shard_bytes=limit)
    files = sorted(tmp_path.glob("*.safetensors"))
    assert ["".join(sorted(load_file(file))) for file in files] == groups
    index = tmp_path / "model.safetensors.index.json"
    if len(groups) == 1:
        assert files == [tmp_path / "model.safetensors"] and not index.exists()
        return
    weight_map = {
        name: f"model-0000{number + 1}-of-0000{len(groups)}.safetensors"
        for number, group in enumerate(groups)
        for name in group
    }
    assert json.loads(index.read_text()) == {
        "metadata": {"total_size": sum(sizes)},
        "weight_map": weight_map,
    }


def test_a_shard_holds_two_gigabytes_by_default():
    tensors = [
        pending(str(n), torch.empty(n, dtype=torch.uint8, device="meta"))
        for n in (1, 1_999_999_999, 1)
    ]
    shards = _shards(tensors, OutputFolder(Path()).shard_bytes, "model")
    assert [len(shard) for shard in shards.values()] == [2, 1]


@pytest.mark.parametrize("limit", [0, -1, math.nan, "5GB"])
def test_a_limit_that_is_no_positive_number_is_refused(tmp_path, limit):
    with pytest.raises(ArgumentError, match="shard_bytes is a positive number"):
        write_folder(tmp_path, [], shard_bytes=limit)


def test_a_diffusers_model_goes_to_its_subfolder_with_its_config_and_our_notes(tmp_path):
    config, block = {"_class_name": "UNet", "path": Path("x")}, {"quant_method": "fp8"}
    write_folder(
        tmp_path, [pending("a", torch.ones(1))], config, block, {"own": 3}, subfolder="unet"
    )
    assert (
        sorted(os.listdir(tmp_path)) == ["README", "unet"] and "quantization_config" not in config
    )
    assert list(load_file(tmp_path / "unet/diffusion_pytorch_model.safetensors")) == ["a"]
    expected = {"_class_name": "UNet", "path": "x", "quantization_config": block}
    assert (tmp_path / "unet/config.json").read_text() == json.dumps(expected, indent=2) + "\n"
    notes = json.loads((tmp_path / "unet/dtype_bridge.json").read_text())
    assert notes == {"version": 4, "global_scales": {}, "own": 3}


def test_with_no_config_the_folders_own_is_kept_without_its_block(tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(CheckpointError, match="overwrite=True"):
        write_folder(tmp_path, [])
    with pytest.raises(CheckpointError, match="has to be kept"):
        write_folder(tmp_path, [], overwrite=True)
    (tmp_path / "config.json").write_text('{"a": 1, "quantization_config": {"b": 2}}')
    write_folder(tmp_path, [], overwrite=True)
    assert json.loads((tmp_path / "config.json").read_text()) == {"a": 1}


def nvfp4_weight(name, global_scale):
    q = db.quantize(torch.ones(2, 16), "nvfp4", scale=global_scale)
    return pending(name, q, split=group_of("nvfp4").tensors)


def test_only_global_scales_that_their_reciprocals_lose_are_noted(tmp_path):
    scales = numpy.arange(1, 120, dtype=numpy.float32)
    errors = 1 / (1 / scales) - scales
    assert errors.min() < 0 < errors.max()
    write_folder(tmp_path, [nvfp4_weight(f"{int(scale)}.weight", float(scale)) for scale in scales])
    noted = json.loads((tmp_path / "dtype_bridge.json").read_text())["global_scales"]
    assert noted == {f"{int(scale)}.weight": scale for scale in scales[errors != 0]}


def test_fused_layers_with_their_own_global_scales_give_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="vLLM .* fuses w1 and w3"):
        write_folder(tmp_path, [nvfp4_weight("w1.weight", 1.0), nvfp4_weight("w3.weight", 2.0)])


@pytest.mark.parametrize("is_listed", [True, False])
def test_plain_tensors_must_not_read_back_as_a_quantized_weight(tmp_path, is_listed):
    tensors = [
        pending("fc.weight", fp8(2, 4), is_listed=is_listed),
        pending("fc.scale", torch.ones(1), is_listed=False),
    ]
    if is_listed:
        with pytest.raises(CheckpointError, match="its own use for the name fc.weight"):
            write_folder(tmp_path, tensors)
    else:
        write_folder(tmp_path, tensors)
    assert (tmp_path / "model.safetensors").exists() != is_listed


@pytest.mark.parametrize("rows", [1, 3])
def test_a_weight_must_read_back_in_its_shape(tmp_path, rows):
    def split(name, q):
        return {name: torch.ones(rows, 4).to(torch.float8_e4m3fn), "fc.scale": torch.ones(1)}

    with pytest.raises(CheckpointError, match="would not read back"):
        write_folder(
            tmp_path, [pending("fc.weight", db.quantize(torch.ones(2, 4), "fp8"), split=split)]
        )


def test_a_later_rank_writes_only_its_own_shards_into_the_first_ranks_draft(tmp_path, monkeypatch):
    def gather(work):
        result = work()
        return [tmp_path, None, None] if result is None else [result]

    ranks = SimpleNamespace(rank=1, size=3, gather=gather, check_same_job=lambda job: None)
    monkeypatch.setattr(writer, "joined_ranks", lambda _: contextlib.nullcontext(ranks))
    write_folder(
        tmp_path / "out", [pending(name, torch.ones(1)) for name in "abcde"], shard_bytes=4
    )
    assert sorted(os.listdir(tmp_path)) == [f"model-0000{n}-of-00005.safetensors" for n in (2, 5)]


def test_a_name_that_the_layout_uses_is_refused(tmp_path):
    model = mlp()
    model[0].weight_zero_point = nn.Parameter(torch.ones(1))
    with pytest.raises(
        checkpoints.CheckpointError, match="would not read back.*0.weight_zero_point"
    ):
        checkpoints.save(models.convert(model, "fp8"), tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.fixture
def source(tmp_path):
    return sharded_llama(tmp_path / "source")


@pytest.mark.slow
def test_two_ranks_write_the_same_bytes_as_one(source, tmp_path):
    checkpoints.convert(source, tmp_path / "one", "nvfp4", shard_bytes=50_000)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += [
        "--local-addr=127.0.0.1",
        "-m",
        "--",
        "dtype_bridge",
        "convert",
        source,
        tmp_path / "two",
    ]
    done = subprocess.run(
        [*command, "--to=nvfp4", "--shard-bytes=50000"], capture_output=True, timeout=200
    )
    assert done.stdout.count(b"Wrote") == 1, done.stderr
    assert len(list((tmp_path / "two").glob("*.safetensors"))) > 2
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("accident", "status", "error"),
    [
        # As a full disk does.
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))", 1, "could not be written"),
        ("writer._write_notes = lambda *_: os.kill(os.getpid(), 9)", -9, ""),
    ],
)
def test_an_accident_leaves_the_old_checkpoint_whole(source, tmp_path, accident, status, error):
    checkpoints.convert(source, out := tmp_path / "out", "fp8")
    before = contents(out)
    code = textwrap.dedent(f"""
        import os, resource
        from dtype_bridge import checkpoints
        from dtype_bridge.checkpoints.files import writer
        {accident}
        checkpoints.convert({str(source)!r}, {str(out)!r}, "int8", overwrite=True)
    """)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=600)
    assert done.returncode == status and error in done.stderr
    assert contents(out) == before
    checkpoints.convert(source, out, "int8", overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["out", "source"] and not list(out.glob(".*"))


@pytest.mark.parametrize("shard_bytes", [1, 10**6])
@pytest.mark.parametrize("shape", [(3,), (8, 1)])  # The second is that of the weight's scales.
def test_a_models_own_tensor_with_the_name_of_a_weights_scales_is_refused(
    tmp_path, shape, shard_bytes
):
    model = nn.Sequential(nn.Linear(64, 8))
    model[0].register_buffer("weight_scale", torch.ones(shape))
    models.convert(model, "int8_row")
    with pytest.raises(CheckpointError, match="would both store a tensor as 0.weight_scale"):
        checkpoints.save(model, tmp_path / "out", shard_bytes=shard_bytes)
    assert not list(tmp_path.iterdir())
