"""Converted layers and models on one CPU thread, as speed over eager float32, beside their peers.

    python benchmarks/whole_models.py [layers] [encoder] [decoder]

With LLAMA_BENCH set to llama.cpp's llama-bench, and GGUF to SmolLM2 in Q4_0, that is timed too.
"""

import copy
import functools
import json
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from texts import SMOL, loaded, windows
from timing import decibels, on_one_thread, print_table, race
from torch import Tensor, nn
from torch.ao.quantization import quantize_dynamic
from transformers import AutoModel, StaticCache

from dtype_bridge import Scheme, models

BERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
INT4 = Scheme("int4", 64)  # SmolLM2's 576 columns are no multiple of 128.


def converted(model: Any, scheme: object, **options: Any) -> Any:
    return models.convert(copy.deepcopy(model), scheme, **options)


def fused(model: Any) -> Any:
    return torch.compile(model, backend="dtype_bridge", fullgraph=True, dynamic=False)


def speeds(plain: Callable[[], object], *others: Callable[[], object]) -> list[str]:
    plain_seconds, *seconds = race(plain, *others, rounds=11)
    return [f"{plain_seconds / taken:.2f}" for taken in seconds]


def layers() -> None:
    rows = []
    for columns, depth in (768, 768), (3072, 768), (4096, 4096):
        plain = nn.Sequential(nn.Linear(depth, columns))
        both = converted(plain, "W8A8"), quantize_dynamic(plain)
        for count in 1, 16, 128, 512:
            x = torch.randn(count, depth)
            ours, theirs = speeds(*[functools.partial(each, x) for each in (plain, *both)])
            our_error, their_error = (decibels(plain(x), each(x)) for each in both)
            rows.append([f"{count} x {columns} x {depth}", ours, our_error, theirs, their_error])
    print_table(["M x N x K", "W8A8", "SQNR", "torch.ao dynamic int8", "SQNR"], rows)

    tiny, x = nn.Sequential(*[nn.Linear(64, 64) for _ in range(200)]), torch.randn(1, 64)
    small, row = nn.Sequential(*[nn.Linear(576, 576) for _ in range(24)]), torch.randn(1, 576)
    eager = converted(small, "nvfp4")
    pairs = {
        "nvfp4 over nn.Linear, 64 x 64": (converted(tiny, "nvfp4"), tiny, x),
        "W8A8 over int8_row, 576 x 576": (
            converted(small, "W8A8"),
            converted(small, "int8_row"),
            row,
        ),
        "nvfp4 compiled over eager, 576 x 576": (torch.compile(eager, fullgraph=True), eager, row),
    }
    rows = []
    for name, (first, second, given) in pairs.items():
        times = race(functools.partial(first, given), functools.partial(second, given), rounds=11)
        rows.append([name, f"{times[0] / times[1]:.2f}"])
    print_table(["One row", "Time"], rows)


def encoder() -> None:
    plain, tokens = AutoModel.from_pretrained(BERT), windows(BERT, "test")[0][:, :128]
    ours = converted(plain, "W8A8")
    candidates = {
        "W8A8, eager": ours,
        "W8A8, compiled": fused(ours),
        "torch.ao dynamic int8": quantize_dynamic(plain),
    }
    found = speeds(*[functools.partial(each, tokens) for each in (plain, *candidates.values())])
    errors = [decibels(plain(tokens)[0], each(tokens)[0]) for each in candidates.values()]
    print_table(
        ["distilbert, 128 tokens", "Speed", "SQNR"], zip(candidates, found, errors, strict=True)
    )


def stepper(model: Any, prompt: Tensor, compiles: bool) -> Callable[[], object]:
    """Returns a function that decodes one token, always after the same prompt."""
    if not compiles:
        cache = model(prompt).past_key_values

        def step() -> None:
            model(prompt[:, -1:], past_key_values=cache).logits.argmax(-1)
            cache.crop(-1)

        return step
    static = StaticCache(config=model.config, max_cache_len=64)
    model(prompt, past_key_values=static)
    forward = fused(lambda token: model(token, past_key_values=static).logits.argmax(-1))
    token = prompt[:, -1:].clone()

    def compiled_step() -> None:
        forward(token)
        for layer in static.layers:
            layer.cumulative_length.fill_(prompt.shape[1])

    return compiled_step


def llama_cpp_seconds() -> float:
    command = [os.environ["LLAMA_BENCH"], "--model", os.environ["GGUF"], "--threads", "1"]
    command += ["--n-prompt", "0", "--n-gen", "64", "--output", "json"]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return 1 / result["avg_ts"]


def decoder() -> None:
    plain, text = loaded(SMOL), windows(SMOL, "test")[0][:, :128]
    prompt, exact = text[:, :32], plain(text).logits
    plain_step = stepper(plain, prompt, compiles=False)
    recipes = {
        "nvfp4": ("nvfp4", None),
        "int4 in groups of 64": (INT4, None),
        "W8A8": ("int8_row", "int8_row"),
        "W4A8": (INT4, "int8_row"),
    }
    rows = []
    for name, (scheme, activations) in recipes.items():
        torch.compiler.reset()
        model = converted(plain, scheme, activations=activations, embeddings=True)
        steps = [stepper(model, prompt, compiles) for compiles in (False, True)]
        rows.append([name, *speeds(plain_step, *steps), decibels(exact, model(text).logits)])
    peer = quantize_dynamic(plain)
    (speed,) = speeds(plain_step, stepper(peer, prompt, compiles=False))
    rows.append(["torch.ao dynamic int8", speed, "", decibels(exact, peer(text).logits)])
    if "LLAMA_BENCH" in os.environ:
        rows.append(
            ["llama.cpp in Q4_0", "", f"{race(plain_step)[0] / llama_cpp_seconds():.2f}", ""]
        )
    print_table(["SmolLM2, one token", "Eager", "Compiled", "SQNR of the logits"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # torch.ao.quantization is deprecated.
    print(on_one_thread())
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    parts = {"layers": layers, "encoder": encoder, "decoder": decoder}
    for part in sys.argv[1:] or parts:
        parts[part]()
