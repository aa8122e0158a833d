"""Perplexity, conversion time and forward time of two language models, beside torchao.

The text is three topics of Python's own documentation: 2,048 tokens in four windows, float32.
"""

import copy
import functools
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import peers
import torch
import torchao.quantization as ao
from timing import duration, print_table, race
from torch import nn
from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from dtype_bridge import models

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
TEXT = " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "calls")).split())


def loaded(name: str) -> tuple[Any, torch.Tensor]:
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(name, dtype="float32"), tokens[0, :2048].view(
        4, 512
    )


def perplexity(model: Any, windows: torch.Tensor) -> float:
    return torch.stack([model(w[None], labels=w[None]).loss for w in windows]).mean().exp().item()


def rounded_by_torchao(model: Any, scheme: str) -> Any:
    """It has no weight-only configuration for MX, so its tensors are used directly throughout."""
    model = copy.deepcopy(model)
    for layer in model.model.layers.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = peers.QUANTIZERS[scheme](layer.weight.data).dequantize(
                torch.float32
            )
    return model


def smol_rows(model: Any, windows: torch.Tensor) -> Iterator[list[str]]:
    yield ["SmolLM2, unconverted", f"{perplexity(model, windows):.3f}", "", ""]
    for scheme in ("int8_row", "fp8_row", "mxfp8", "nvfp4"):
        ours = models.convert(copy.deepcopy(model), scheme)
        pair = [perplexity(m, windows) for m in (ours, rounded_by_torchao(model, scheme))]
        mine, plain = race(
            *[functools.partial(m, windows[:1]) for m in (ours, model)], rounds=3, warm=0
        )
        yield [f"SmolLM2, {scheme}", *[f"{p:.3f}" for p in pair], f"{mine / plain:.2f}x"]
    ours = models.convert(copy.deepcopy(model), "nvfp4", scale_rule="search")
    yield ['SmolLM2, nvfp4 with "search"', f"{perplexity(ours, windows):.3f}", "", ""]


def gpt2_rows(model: Any, windows: torch.Tensor) -> Iterator[list[str]]:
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
    smol, windows = loaded(SMOL)
    headings = ["Model", "Perplexity", "torchao's", "Forward time over unconverted"]
    print_table(headings, [*smol_rows(smol, windows), *gpt2_rows(*loaded(GPT2))])
    ours = seconds(lambda m: models.convert(m, "nvfp4"), smol.bfloat16())
    theirs = seconds(lambda m: ao.quantize_(m.model.layers, NVFP4WeightOnlyConfig()), smol)
    row = ["SmolLM2 to nvfp4", duration(ours), duration(theirs), f"{theirs / ours:.1f}x"]
    print_table(["Conversion", "Ours", "torchao", "Speed-up"], [row])
