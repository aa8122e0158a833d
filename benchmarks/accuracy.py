"""Our GPTQ beside llm-compressor's, and how much KL divergence `models.fit` removes.

llm-compressor pins other versions of our test libraries, so it has an environment of its own:
`python benchmarks/accuracy.py ITS_PYTHON`. Each trial is a process with one thread.
"""

import copy
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from texts import GPT2, SMOL, divergence, loaded, perplexity, windows
from timing import duration, in_new_process, print_table
from torch import Tensor


def search(model: Any, scheme: str, batches: list[Tensor]) -> None:
    from dtype_bridge import models

    models.convert(model, scheme, scale_rule="search")


def for_the_inputs(model: Any, scheme: str, batches: list[Tensor]) -> None:
    from dtype_bridge import models

    models.convert(model, scheme, batches=batches)


def llm_compressor(model: Any, scheme: str, batches: list[Tensor]) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    rows = [{"input_ids": w[0].tolist(), "attention_mask": [1] * w.shape[1]} for w in batches]
    recipe = GPTQModifier(targets="Linear", scheme=f"{scheme.upper()}A16", ignore=["lm_head"])
    oneshot(
        model=model, dataset=Dataset.from_list(rows), recipe=recipe,
        max_seq_length=512, num_calibration_samples=len(rows),
    )  # fmt: skip


METHODS = {'`"search"`': search, "`batches=`": for_the_inputs, "llm-compressor": llm_compressor}


def trial(name: str, scheme: str, method: str) -> list[float]:
    torch.set_num_threads(1)
    wide, model, batches = loaded(name), loaded(name), windows(name, "calibration")
    start = time.perf_counter()
    METHODS[method](model, scheme, batches)
    seconds, test, other = (
        time.perf_counter() - start,
        windows(name, "test"),
        windows(name, "other"),
    )
    kls = [divergence(wide, model, text) for text in (test, other)]
    return [perplexity(model, test), *kls, seconds]


def row(name: str, scheme: str, method: str) -> list[str]:
    python = sys.argv[1] if method == "llm-compressor" else sys.executable
    code = f"""
import os, sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
print("\\n", *__import__("accuracy").trial(*{(name, scheme, method)!r}), flush=True)
os._exit(0)
"""
    found, same, other, seconds = in_new_process(code, python)
    figures = [f"{found:.2f}", f"{same:.3f}", f"{other:.3f}", duration(seconds)]
    return [name.split("/")[1].split("-")[0], scheme, method, *figures]


def fitted(name: str) -> Iterator[list[str]]:
    """Yields rows for `models.fit`, whose budget is a quarter of the way from nvfp4 to fp8_row."""
    from dtype_bridge import models

    wide = loaded(name)
    small, large = (models.plan(wide, scheme) for scheme in ("nvfp4", "fp8_row"))
    budget = small.nbytes + (large.nbytes - small.nbytes) / 4
    plans = [small, models.fit(wide, windows(name, "calibration")[::8], budget), large]
    converted = [models.convert(copy.deepcopy(wide), plan) for plan in plans]
    for kind in ("test", "other"):
        worst, ours, best = kls = [divergence(wide, m, windows(name, kind)) for m in converted]
        won = f"{(worst - ours) / (worst - best):.0%}"
        yield [name.split("/")[1].split("-")[0], kind, *[f"{kl:.3f}" for kl in kls], won]


if __name__ == "__main__":
    methods = list(METHODS)[: 2 + (len(sys.argv) > 1)]
    trials = [(SMOL, scheme, method) for scheme in ("nvfp4", "mxfp4") for method in methods]
    trials += [(GPT2, scheme, method) for scheme in ("nvfp4", "mxfp4") for method in methods[:2]]
    with ThreadPoolExecutor(2) as pool:
        print_table(
            ["Model", "Scheme", "Rounding", "Perplexity", "KL, same kind", "KL, other", "Time"],
            pool.map(lambda arguments: row(*arguments), trials),
        )
    headings = ["Model", "Text", "KL in nvfp4", "KL of the fit", "KL in fp8_row", "Won back"]
    print_table(headings, (cells for name in (SMOL, GPT2) for cells in fitted(name)))
