"""Writes a checkpoint one tensor at a time, alone or shared out among ranks."""

import os
import subprocess
import sys

import pytest
import torch
from checkpoint_cases import sharded_llama
from files import contents
from helpers import python
from networks import mlp
from torch import nn

from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_name_that_the_layout_uses_is_refused(tmp_path):
    model = mlp()
    model[0].weight_scale = nn.Parameter(torch.ones(1))
    with pytest.raises(checkpoints.CheckpointError, match="would not read back.*0.weight_scale"):
        checkpoints.save(models.convert(model, "fp8"), tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.fixture
def source(tmp_path):
    return sharded_llama(tmp_path / "source")


@pytest.mark.slow
@pytest.mark.parametrize(
    "accident",
    [
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))",  # As a full disk does.
        "checkpoints.writer._write_index = lambda *_: os.kill(os.getpid(), 9)",
    ],
)
def test_an_accident_leaves_the_old_checkpoint_whole(source, tmp_path, accident):
    checkpoints.convert(source, out := tmp_path / "out", "fp8")
    before = contents(out)
    with pytest.raises(
        AssertionError, match="could not be written" if "FSIZE" in accident else None
    ):
        python(f"""
            import os, resource
            from dtype_bridge import checkpoints
            {accident}
            checkpoints.convert({str(source)!r}, {str(out)!r}, "int8", overwrite=True)
        """)
    assert contents(out) == before
    checkpoints.convert(source, out, "int8", overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["out", "source"] and not list(out.glob(".*"))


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
