"""The language models and texts of the accuracy benchmarks, and the two measures taken on them."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"


def _documentation(*names: str) -> str:
    return " ".join(topics[name] for name in names)


# Each with its number of windows.
TEXTS = {
    "calibration": (
        _documentation("specialnames", "string-methods", "formatstrings", "debugger"),
        32,
    ),
    "test": (_documentation("execmodel", "objects", "calls"), 4),
    "other": ((Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8"), 3),
}


def loaded(name: str, dtype: str = "float32") -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def windows(name: str, kind: str) -> list[Tensor]:
    """Returns batches that each hold one window of 512 tokens."""
    text, count = TEXTS[kind]
    tokens = AutoTokenizer.from_pretrained(name)(" ".join(text.split()), return_tensors="pt")
    return list(tokens.input_ids[0, : count * 512].view(count, 1, 512))


@torch.no_grad()
def perplexity(model: Any, batches: list[Tensor]) -> float:
    return torch.stack([model(w, labels=w).loss for w in batches]).mean().exp().item()


@torch.no_grad()
def divergence(wide: Any, model: Any, batches: list[Tensor]) -> float:
    """Returns the KL divergence from the unquantized model, in nats per token."""
    total = 0.0
    for batch in batches:
        expected, found = (m(batch).logits.log_softmax(-1) for m in (wide, model))
        total += (expected.exp() * (expected - found)).sum(-1).mean().item()
    return total / len(batches)
