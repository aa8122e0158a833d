"""A quantized KV cache: SmolLM2 on one CPU thread, and counts for GPUs, which are estimates.

python benchmarks/kv_cache.py [model] [counts]
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from disassembly import listing_of, main_loop
from product_counts import GPUS, launch_of, meta
from texts import SMOL, loaded, windows
from timing import on_one_thread, print_table, race
from torch import Tensor
from transformers import DynamicCache

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.graphs import gpus
from dtype_bridge.integrations.decoding.cache import KVCache

CONTEXT, CAPACITIES = 2048, (2049, 32768)
SCHEMES = "fp8", "fp8_row", "int8_row", "mxfp8", "nvfp4", "mxfp4"


def stepper(model: Any, cache: Any, prompt: Tensor) -> Callable[[], None]:
    """Returns a function that decodes one token, always after the same prompt."""
    for chunk in prompt.split(256, 1):
        model(chunk, past_key_values=cache, logits_to_keep=1)

    def step() -> None:
        model(prompt[:, -1:], past_key_values=cache)
        cache.crop(-1)

    return step


def divergence(plain: Any, model: Any, scheme: str) -> float:
    batches, total = windows(SMOL, "test"), 0.0
    for batch in batches:
        expected = plain(batch).logits.log_softmax(-1)
        found = model(batch, past_key_values=KVCache(model, 512, scheme)).logits.log_softmax(-1)
        total += (expected.exp() * (expected - found)).sum(-1).mean().item()
    return total / len(batches)


def bytes_over_bfloat16(model: Any, scheme: str) -> float:
    cache, config = KVCache(model, CONTEXT, scheme), model.config
    model(torch.ones(1, 1, dtype=torch.int64), past_key_values=cache)
    values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * CONTEXT
    return cache.nbytes / (2 * values)


def whole_model() -> None:
    plain, batches = loaded(SMOL), windows(SMOL, "calibration")[:4]
    # Scales are calibrated along with some weights, so both sides get the same 8-bit ones.
    plan = models.calibrate(plain, models.plan(plain, "int8_row", kv_cache="fp8"), batches)
    with_fp8_scales = models.convert(loaded(SMOL), "int8_row"), models.convert(loaded(SMOL), plan)
    rows = []
    for scheme in SCHEMES:
        reference, model = with_fp8_scales if scheme == "fp8" else (plain, plain)
        size, loss = bytes_over_bfloat16(model, scheme), divergence(reference, model, scheme)
        rows.append([scheme, f"{size:.3f}", f"{loss:.4f}"])
    print_table(["SmolLM2's cache", "Bytes over bf16's", "KL divergence"], rows)

    prompt, rows = torch.cat(windows(SMOL, "test"), 1), []
    for dtype in "float32", "bfloat16":
        ordinary, model = loaded(SMOL, dtype), loaded(SMOL, dtype)
        ordinary_step = stepper(ordinary, DynamicCache(), prompt)
        for scheme in "fp8_row", "nvfp4":
            steps = [stepper(model, KVCache(model, size, scheme), prompt) for size in CAPACITIES]
            usual, *times = race(ordinary_step, *steps, rounds=11)
            rows.append([f"{dtype}, {scheme}", *[f"{usual / taken:.2f}" for taken in times]])
    print_table(["Speed over the ordinary cache's", *[f"Room for {n:,}" for n in CAPACITIES]], rows)


def decoding(scheme: str | None, queries: int = 1, is_paged: bool = False) -> tuple[db.Graph, int]:
    """Returns a step of 8 sequences of 8,192 keys, and the bytes of their keys and values."""
    cache = meta(scheme, 4096, 8, 16, 128) if is_paged else meta(scheme, 8, 8, 8192, 128)
    table = torch.empty(8, 512, dtype=torch.int32, device="meta") if is_paged else None
    q, lengths = meta(None, 8, 32, queries, 128), torch.empty(8, dtype=torch.int32, device="meta")
    arguments = q, cache, cache, "bottom_right"
    return db.graph(db.attention, *arguments, lengths=lengths, block_table=table), 2 * cache.nbytes


def per_value(scheme: str, gpu: str) -> str:
    launch = launch_of(decoding(scheme)[0], gpu)
    loop = main_loop(listing_of(launch.compile_for(gpus.find_gpu(gpu).capability)))
    values = 2 * launch.arguments[-1].tile_keys * 128
    return f"{len(loop) * 32 * launch.options['num_warps'] / values:.1f}"


def counts() -> None:
    rows = [[scheme, *[per_value(scheme, gpu) for gpu in GPUS]] for scheme in SCHEMES]
    print_table(["Instructions for each value of the cache", *GPUS], rows)
    steps = {
        "bf16": decoding(None),
        "bf16, paged": decoding(None, is_paged=True),
        "fp8_row, paged": decoding("fp8_row", is_paged=True),
        "fp8_row, 128 queries": decoding("fp8_row", queries=128),
    }
    rows = []
    for name, (graph, nbytes) in steps.items():
        supports = [graph.check(gpu) for gpu in GPUS]
        rows.append([name, *[f"{s.route}, {s.staged_bytes / nbytes:.1%}" for s in supports]])
    print_table(["Route, and bytes staged over the cache's", *GPUS], rows)


if __name__ == "__main__":
    print(on_one_thread())
    torch.set_grad_enabled(False)
    parts = {"model": whole_model, "counts": counts}
    for part in sys.argv[1:] or parts:
        parts[part]()
