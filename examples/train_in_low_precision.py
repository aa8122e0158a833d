"""Trains a small transformer on Python's documentation in each recipe, and plots the losses.

    python examples/train_in_low_precision.py [STEPS] [PICTURE]

It runs on a CPU in a few minutes, and needs matplotlib.
"""

import math
import sys
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

from dtype_bridge import training

RECIPES = "float32", "fp8", "fp8_row", "fp8_block", "mxfp8", "nvfp4"
WIDTH, HEADS, LENGTH, BATCH = 128, 4, 64, 8


def rotary(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2])[:, None] / 1000 ** (torch.arange(half) / half)
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.projection = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH, bias=False),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        by_head = self.qkv(self.attention_norm(x)).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2)
        q, k, v = by_head.chunk(3, 1)
        attended = functional.scaled_dot_product_attention(rotary(q), rotary(k), v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ByteModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.blocks = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text: Tensor) -> Tensor:
        """Returns the loss of predicting each byte from those before it."""
        logits = self.head(self.blocks(self.embedding(text[:, :-1])))
        return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def new_model(recipe: str, seed: int = 0) -> ByteModel:
    torch.manual_seed(seed)
    model = ByteModel()
    if recipe != "float32":
        training.convert(model, recipe, skip=["head"])  # This is the one line.
    return model


def batches(count: int, seed: int, held_out: bool = False) -> Iterator[Tensor]:
    """Yields random windows of the text, of which every tenth kilobyte is held out."""
    everything = torch.tensor(list("".join(text for _, text in sorted(topics.items())).encode()))
    is_held_out = torch.arange(len(everything)) // 1024 % 10 == 0
    windows = everything[is_held_out == held_out].unfold(0, LENGTH + 1, 1)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        yield windows[torch.randint(len(windows), (BATCH,), generator=generator)]


def train(model: ByteModel, steps: int, seed: int = 0) -> Iterator[float]:
    """Yields the loss of each step."""
    optimizer = torch.optim.AdamW(
        model.parameters(), 3e-3, (0.9, 0.95), weight_decay=0.1, fused=True
    )

    def warm_up_and_decay(step: int) -> float:
        return min(20 * (step + 1) / steps, 0.5 + 0.5 * math.cos(math.pi * step / steps))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_and_decay)
    for batch in batches(steps, seed):
        loss = model(batch)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        yield loss.item()


@torch.no_grad()
def held_out_loss(model: ByteModel) -> float:
    return torch.stack([model(batch) for batch in batches(48, 99, held_out=True)]).mean().item()


def main(steps: int, picture: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    losses_plot, gaps_plot = figure.subplots(1, 2)
    window = max(steps // 20, 1)
    curves = {}
    for recipe in RECIPES:
        model = new_model(recipe)
        losses = torch.tensor(list(train(model, steps)))
        print(f"{recipe:10} held-out loss {held_out_loss(model):.3f}", flush=True)
        curves[recipe] = losses.unfold(0, window, window).mean(1)
        ends = range(window, steps + 1, window)
        losses_plot.plot(ends, curves[recipe], label=recipe)
        gaps_plot.plot(ends, curves[recipe] - curves["float32"])
    losses_plot.set(xlabel="Step", ylabel="Training loss, nats a byte")
    gaps_plot.set(xlabel="Step", ylabel="Above float32")
    losses_plot.legend()
    figure.savefig(picture)
    print(f"The losses are plotted in {picture}.")


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 400
    main(steps, picture=sys.argv[2] if len(sys.argv) > 2 else "losses.svg")
