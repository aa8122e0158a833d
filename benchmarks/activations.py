"""SmolLM2 with quantized weights and activations, and the time that calibration takes.

`python benchmarks/activations.py PYTHON [WORD...]`, where PYTHON has llm-compressor, and the words
pick the trials whose titles have them all. Each trial is a process with one thread, and goes from
the checkpoint on disk to a calibrated model.
"""

import importlib
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from texts import SMOL, divergence, loaded, windows
from timing import duration, in_new_process, print_table


class Trial(NamedTuple):
    format: str
    library: str
    recipe: str


OURS, THEIRS = "ours", "llm-compressor"
# A format -> our schemes of the weights and the activations, and llm-compressor's name for them.
FORMATS = {
    "NVFP4 W4A16": ("nvfp4", None, "NVFP4A16"),
    "NVFP4 W4A4": ("nvfp4", "nvfp4", "NVFP4"),
    "MXFP4 W4A4": ("mxfp4", "mxfp4", "MXFP4"),
    "INT8 W8A8": ("int8_row", "int8_row", "W8A8"),
    "FP8 W8A8": ("fp8_row", "fp8_row", "FP8_DYNAMIC"),
}
TRIALS = [
    Trial("NVFP4 W4A16", OURS, "GPTQ"),
    Trial("NVFP4 W4A16", THEIRS, "GPTQ"),
    Trial("NVFP4 W4A4", OURS, "smoothing, GPTQ"),
    Trial("NVFP4 W4A4", THEIRS, "smoothing, GPTQ"),
    Trial("MXFP4 W4A4", OURS, "smoothing, rotation, GPTQ"),
    Trial("MXFP4 W4A4", THEIRS, "smoothing, rotation, GPTQ"),
    Trial("INT8 W8A8", OURS, "smoothing, GPTQ"),
    Trial("INT8 W8A8", THEIRS, "smoothing, GPTQ"),
    Trial("FP8 W8A8", OURS, "smoothing, GPTQ"),
]


def by_us(trial: Trial, folder: Path) -> Any:
    from dtype_bridge import checkpoints

    weights, activations, _ = FORMATS[trial.format]
    checkpoints.convert(
        SMOL,
        folder,
        weights,
        activations=activations,
        calibration=windows(SMOL, "calibration"),
        smooth="smoothing" in trial.recipe,
        rotate=32 if "rotation" in trial.recipe else None,
    )
    return checkpoints.from_pretrained(folder, dtype="float32")


def by_llm_compressor(trial: Trial, folder: Path) -> Any:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers import transform
    from llmcompressor.modifiers.quantization import GPTQModifier

    # Its own mappings leave down_proj out, which ours smooths.
    mappings = [
        (["re:.*q_proj", "re:.*k_proj", "re:.*v_proj"], "re:.*input_layernorm"),
        (["re:.*gate_proj", "re:.*up_proj"], "re:.*post_attention_layernorm"),
        (["re:.*down_proj"], "re:.*up_proj"),
    ]
    steps = {
        "smoothing": lambda: transform.SmoothQuantModifier(mappings=mappings),
        "rotation": lambda: transform.QuIPModifier(
            rotations=["v"], transform_type="hadamard", transform_block_size=32
        ),
        "GPTQ": lambda: GPTQModifier(
            targets="Linear", scheme=FORMATS[trial.format][2], ignore=["lm_head"]
        ),
    }
    batches = windows(SMOL, "calibration")
    rows = [{"input_ids": w[0].tolist(), "attention_mask": [1] * w.shape[1]} for w in batches]
    return oneshot(
        model=loaded(SMOL),
        dataset=Dataset.from_list(rows),
        recipe=[steps[name]() for name in trial.recipe.split(", ")],
        max_seq_length=512,
        num_calibration_samples=len(rows),
    )


def measure(index: int) -> list[float]:
    """Returns the KL divergence on the two texts, and the seconds of the calibration."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    trial, original = TRIALS[index], loaded(SMOL)
    calibrate = by_us if trial.library == OURS else by_llm_compressor
    # Importing is not part of the time.
    importlib.import_module(
        "dtype_bridge.checkpoints" if trial.library == OURS else "llmcompressor"
    )
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        model = calibrate(trial, Path(scratch, "converted"))
        seconds = time.perf_counter() - start
    kls = [divergence(original, model, windows(SMOL, kind)) for kind in ("test", "other")]
    return [*kls, seconds]


def row(trial: Trial) -> list[str]:
    code = f"""
import os, sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
print("\\n", *__import__("activations").measure({TRIALS.index(trial)}), flush=True)
os._exit(0)
"""
    python = sys.executable if trial.library == OURS else sys.argv[1]
    same, other, seconds = in_new_process(code, python)
    return [*trial, f"{same:.3f}", f"{other:.3f}", duration(seconds)]


if __name__ == "__main__":
    chosen = [trial for trial in TRIALS if all(word in " ".join(trial) for word in sys.argv[2:])]
    headings = ["Format", "Library", "Recipe", "KL, same kind", "KL, other", "Time"]
    with ThreadPoolExecutor(2) as pool:
        print_table(headings, pool.map(row, chosen))
