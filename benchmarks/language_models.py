"""Perplexity, speed and conversion time of two language models, beside torchao."""

import copy
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import peers
import texts
import torch
import torchao.quantization as ao
from texts import GPT2, SMOL, loaded, perplexity
from timing import duration, print_table, race
from torch import nn
from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig

from dtype_bridge import models


def rounded_by_torchao(model: Any, scheme: str) -> Any:
    """Returns a copy rounded by torchao's tensor classes: it has no weight-only config for MX."""
    model = copy.deepcopy(model)
    for layer in model.model.layers.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = peers.QUANTIZERS[scheme](layer.weight.data).dequantize(
                torch.float32
            )
    return model


def smol_rows(model: Any, windows: list[torch.Tensor]) -> Iterator[list[str]]:
    yield ["SmolLM2, unconverted", f"{perplexity(model, windows):.3f}", "", ""]
    for scheme in ("int8_row", "fp8_row", "mxfp8", "nvfp4"):
        ours = models.convert(copy.deepcopy(model), scheme)
        pair = [perplexity(m, windows) for m in (ours, rounded_by_torchao(model, scheme))]
        mine, plain = race(
            *[functools.partial(m, windows[0]) for m in (ours, model)], rounds=3, warm=0
        )
        yield [f"SmolLM2, {scheme}", *[f"{p:.3f}" for p in pair], f"{mine / plain:.2f}x"]
    ours = models.convert(copy.deepcopy(model), "nvfp4", scale_rule="search")
    yield ['SmolLM2, nvfp4 with "search"', f"{perplexity(ours, windows):.3f}", "", ""]


def gpt2_rows(model: Any, windows: list[torch.Tensor]) -> Iterator[list[str]]:
    yield ["distilgpt2, unconverted", f"{perplexity(model, windows):.3f}", "", ""]
    ours = models.convert(copy.deepcopy(model), "fp8_row")
    assert ours.lm_head.weight is ours.transformer.wte.weight
    ao.quantize_(model, ao.Float8WeightOnlyConfig())
    yield [
        "distilgpt2, fp8_row, defaults",
        *[f"{perplexity(m, windows):.3f}" for m in (ours, model)],
        "",
    ]


def seconds(convert: Callable[[Any], object], model: Any) -> float:
    def once(fresh: Any) -> float:
        start = time.perf_counter()
        convert(fresh)
        return time.perf_counter() - start

    return sorted(once(copy.deepcopy(model)) for _ in range(3))[1]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    smol, windows = loaded(SMOL), texts.windows(SMOL, "test")
    headings = ["Model", "Perplexity", "torchao's", "Forward time over unconverted"]
    gpt2 = gpt2_rows(loaded(GPT2), texts.windows(GPT2, "test"))
    print_table(headings, [*smol_rows(smol, windows), *gpt2])
    ours = seconds(lambda m: models.convert(m, "nvfp4"), smol.bfloat16())
    theirs = seconds(lambda m: ao.quantize_(m.model.layers, NVFP4WeightOnlyConfig()), smol)
    row = ["SmolLM2 to nvfp4", duration(ours), duration(theirs), f"{theirs / ours:.1f}x"]
    print_table(["Conversion", "Ours", "torchao", "Speed-up"], [row])
