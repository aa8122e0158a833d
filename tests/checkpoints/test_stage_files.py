"""What calibration has made of each block. It lies on disk until the checkpoint is written."""

import pytest
from checkpoint_cases import WINDOWS
from files import contents
from networks import llama

from dtype_bridge import checkpoints
from dtype_bridge.checkpoints.stage_files import StageFiles

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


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
