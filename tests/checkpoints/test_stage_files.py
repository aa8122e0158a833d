"""What calibration has made of each block. It lies on disk until the checkpoint is written."""

import os
import pickle
from types import SimpleNamespace

import pytest
import torch
from checkpoint_cases import WINDOWS
from files import contents
from networks import llama

from dtype_bridge import checkpoints
from dtype_bridge.checkpoints.files.writer import OutputFolder
from dtype_bridge.checkpoints.stage_files import StageFiles, stage_files
from dtype_bridge.plumbing.ranks import Ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_stages_result_is_found_again_only_by_the_same_job(tmp_path):
    output = OutputFolder(tmp_path / "out")
    with stage_files(output, Ranks(), "job") as results:
        for number, stage in enumerate("abc"):
            results[stage] = [torch.full((3,), number)]
    with stage_files(output, Ranks(), "job") as results:
        assert "a" in results and "d" not in results
        assert [results[stage][0].tolist() for stage in "baac"] == [
            [1] * 3,
            [0] * 3,
            [0] * 3,
            [2] * 3,
        ]
        assert results["b"] is results["b"]
    with stage_files(output, Ranks(), "other") as results:
        assert "a" not in results


def test_a_later_rank_writes_nothing_and_reads_the_first_ranks_folder(tmp_path):
    StageFiles(tmp_path, Ranks())["a"] = (3,)
    later = SimpleNamespace(
        rank=1, check_same_job=lambda job: None, gather=lambda work: [work() or tmp_path, None]
    )
    before = contents(tmp_path)
    with stage_files(OutputFolder(tmp_path / "out"), later, "job") as results:
        results["b"] = (4,)
        assert results["a"] == (3,) and "a" not in results  # Another rank does not see it.
    assert contents(tmp_path) == before and len(os.listdir(tmp_path)) == 1


def test_a_result_that_holds_code_is_not_loaded(tmp_path):
    results = StageFiles(tmp_path, Ranks())
    results["a"] = (print,)
    with pytest.raises(pickle.UnpicklingError):
        results["a"]


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_files(tmp_path, monkeypatch):
    llama(num_hidden_layers=3).save_pretrained(tmp_path / "source")
    write = StageFiles.__setitem__

    def convert(name, windows=WINDOWS):
        options = {"activations": "nvfp4", "smooth": True, "kv_cache": "fp8"}
        return checkpoints.convert(
            tmp_path / "source", tmp_path / name, "nvfp4", calibration=windows, **options
        )

    def stopping(results, block, result):
        if block.endswith("2"):
            raise KeyboardInterrupt
        write(results, block, result)

    with monkeypatch.context() as patch:
        patch.setattr(StageFiles, "__setitem__", stopping)
        for name in "resumed", "other data":
            with pytest.raises(KeyboardInterrupt):
                convert(name)
    assert not (tmp_path / "resumed/config.json").exists()
    assert (convert("resumed").resumed_blocks, convert("whole").resumed_blocks) == (2, 0)
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")
    assert convert("other data", WINDOWS[:2]).resumed_blocks == 0
    assert {path.name for path in tmp_path.rglob("*")} == {
        "source",
        "resumed",
        "whole",
        "other data",
        *contents(tmp_path / "whole"),
    }
