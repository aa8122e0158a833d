"""The self-test and the README's SmolLM2 example, on the CPU and in the dry run for each GPU.

They take too long for the suite, so .ci/end-to-end names this file to pytest.
"""

import contextlib
import os
import subprocess
import sys

import dry_run
import pytest
import torch
from helpers import ROOT, sqnr
from transformers import AutoTokenizer

import dtype_bridge as db
from dtype_bridge.cli import selftest

pytestmark = [
    pytest.mark.timeout(1800),
    pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning"),
]
GPUS = os.environ.get("GPUS", "").split() or dry_run.GPUS


@pytest.mark.parametrize("gpu", [None, *GPUS])
def test_the_selftest_passes(gpu, monkeypatch):
    monkeypatch.setattr(selftest, "seconds", lambda *_: 1.0)  # An interpreter's time says nothing.
    with dry_run.on(gpu) if gpu else contextlib.nullcontext():
        cases = selftest.report("cpu")["cases"]
    assert [case for case in cases if not case["ok"]] == []
    assert any(case["route"] == "cudnn" for case in cases) == (gpu is not None)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """The model that the README's command writes, a prompt, and its logits on the CPU."""
    folder = tmp_path_factory.mktemp("readme")
    (folder / "text.txt").write_text((ROOT / "LICENSE").read_text())
    lines = (ROOT / "README.md").read_text().splitlines()
    command = next(line for line in lines if line.startswith("dtype-bridge convert")).split()
    subprocess.run([sys.executable, "-m", "dtype_bridge", *command[1:]], cwd=folder, check=True)
    model = db.checkpoints.from_pretrained(folder / "smol-nvfp4")
    tokenizer = AutoTokenizer.from_pretrained(folder / "smol-nvfp4")
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    with torch.no_grad():
        return model, tokenizer, prompt, model(**prompt).logits[:, -1]


@pytest.mark.parametrize("gpu", [None, *GPUS])
def test_smollm2_generates(gpu, smollm2):
    model, tokenizer, prompt, expected = smollm2
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with dry_run.on(gpu) if gpu else contextlib.nullcontext() as launches:
        output = model.generate(**prompt, max_new_tokens=1, **options)
    assert tokenizer.decode(output.sequences[0, -1]) == " Paris"
    assert sqnr(expected, output.logits[0]) > 20
    assert gpu is None or len(launches.triton) >= 7 * model.config.num_hidden_layers
