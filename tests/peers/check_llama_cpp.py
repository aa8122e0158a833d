"""llama.cpp's converter reads our folder, and its output runs. .ci/llama-cpp runs these."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from helpers import ROOT

from dtype_bridge import Scheme, checkpoints

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
HOME = Path(os.environ["LLAMA_CPP"])
MODEL, CONTEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", 128
# The two tokenizers split runs of spaces and digits differently.
TEXT = " ".join(re.findall(r"[A-Za-z,]+", (ROOT / "LICENSE").read_text()))


def to_gguf(folder):
    command = [sys.executable, HOME / "llama.cpp/convert_hf_to_gguf.py", folder, "--outtype", "f16"]
    command += ["--outfile", folder / "model.gguf"]
    environment = os.environ | {"PYTHONPATH": str(HOME / "python")}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def their_perplexity(folder):
    command = [HOME / "bin/llama-perplexity", "--model", folder / "model.gguf", "--prompt", TEXT]
    command += ["--ctx-size", str(CONTEXT), "--chunks", "1"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1])


@torch.no_grad()
def our_perplexity(folder):
    """llama.cpp scores the second half of a window."""
    tokens = tf.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
    window, half = tokens.input_ids[0, :CONTEXT], CONTEXT // 2
    model = checkpoints.from_pretrained(folder, dtype=torch.float32, activations=False)
    logits = model(window[None]).logits[0]
    return float(torch.nn.functional.cross_entropy(logits[half:-1], window[half + 1 :]).exp())


@pytest.mark.parametrize(
    "scheme",
    [
        "nvfp4",
        Scheme("int4", 64),
        Scheme("int8", 64),
        "W8A8",
        "FP8_DYNAMIC",
        "fp8_row",
        "fp8_block",
    ],
    ids=str,
)
def test_it_computes_what_we_do_with_unquantized_inputs(tmp_path, scheme):
    checkpoints.convert(MODEL, tmp_path / "out", scheme)
    done = to_gguf(tmp_path / "out")
    assert done.returncode == 0, done.stderr
    expected = our_perplexity(tmp_path / "out")
    assert their_perplexity(tmp_path / "out") == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [*[(name, {}) for name in ("fp8", "int8_row", "mxfp4", "mxfp8")], ("W8A8", {"rotate": 32})],
    ids=str,
)
def test_it_refuses_the_rest(tmp_path, scheme, options):
    checkpoints.convert(MODEL, tmp_path / "out", scheme, **options)
    assert to_gguf(tmp_path / "out").returncode != 0
