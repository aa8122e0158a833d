"""The training recipes on the model of examples/train_in_low_precision.py, with one thread.

`python benchmarks/training.py [TABLE...]`, of torchao, speed, gradients and losses.
"""

import dataclasses
import functools
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from timing import duration, print_table, race
from torch import Tensor, nn

from dtype_bridge import quantize, training
from dtype_bridge.training.recipes import PRESETS

ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT / "examples"), str(ROOT / "tests/support")]
import torchao_training  # noqa: E402
import train_in_low_precision as example  # noqa: E402
from torchao_training import distance, three_products  # noqa: E402

STEPS, SEEDS, DRAWS = 400, (0, 1, 2), 32
Rows = Iterator[list[str]]


@functools.cache
def trained(recipe: str, seed: int) -> example.ByteModel:
    model = example.new_model(recipe, seed)
    for _ in example.train(model, STEPS, seed):
        pass
    return model


def products(recipe: object, x: Tensor, w: Tensor, dy: Tensor) -> list[Tensor]:
    return three_products(lambda x, w: training.linear(x, w, None, recipe), x, w, dy)


@functools.cache
def operands() -> list[tuple[Tensor, Tensor, Tensor]]:
    """Returns x, W and dy of each quantized layer, in one more step of the float32 model."""
    model, seen = trained("float32", 0), []

    def note(layer: nn.Linear, inputs: tuple[Tensor], y: Tensor) -> None:
        x = inputs[0].detach().flatten(0, 1)
        y.register_hook(lambda dy: seen.append((x, layer.weight.detach(), dy.flatten(0, 1))))

    layers = [layer for layer in model.blocks.modules() if isinstance(layer, nn.Linear)]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    model(next(example.batches(1, seed=7))).backward()
    for hook in hooks:
        hook.remove()
    return seen


def beside_torchao() -> Rows:
    for name, theirs in torchao_training.RECIPES.items():
        by_layer = [
            list(map(distance, products(name, *given), three_products(theirs, *given)))
            for given in operands()
        ]
        by_product = zip(*by_layer, strict=True)
        yield [name, *[f"{statistics.median(each):.0e}, {max(each):.0e}" for each in by_product]]


def step_times() -> Rows:
    steps = [example.train(example.new_model(recipe), 10**4) for recipe in example.RECIPES]
    times = race(*[functools.partial(next, each) for each in steps], rounds=41)
    for recipe, seconds in zip(example.RECIPES, times, strict=True):
        yield [recipe, duration(seconds), f"{seconds / times[0]:.2f}x"]


def error_and_bias(draws: list[Tensor], exact: Tensor) -> tuple[float, float]:
    """Returns one draw's relative error, and what averaging would leave of it."""
    stacked = torch.stack(draws).double()
    noise = stacked.var(0).sum() / len(draws) if len(draws) > 1 else 0
    bias = ((stacked.mean(0) - exact).square().sum() - noise).clamp(min=0).sqrt() / exact.norm()
    return statistics.mean(distance(draw, exact) for draw in draws), bias.item()


def gradient_errors() -> Rows:
    nearest = dataclasses.replace(PRESETS["nvfp4"], stochastic=False)
    for name, recipe in (PRESETS | {"nvfp4, rounded to nearest": nearest}).items():
        by_layer = []
        for x, w, dy in operands():
            draws = [products(recipe, x, w, dy) for _ in range(DRAWS if recipe.stochastic else 1)]
            dx_error, _ = error_and_bias([dx for _, dx, _ in draws], dy @ w)
            by_layer.append([dx_error, *error_and_bias([dw for *_, dw in draws], dy.T @ x)])
        yield [name, *[f"{figure:.3f}" for figure in torch.tensor(by_layer).mean(0)]]

    gains = []
    for x, _, dy in operands():
        exact = dy.T @ x
        draws = [quantize(dy.T, "nvfp4", rounding="stochastic").dequantize() for _ in range(DRAWS)]
        mean = torch.stack(draws).mean(0) @ x
        gains.append(((mean * exact).sum() / exact.square().sum()).item())
    print(f"\nThe gain of dW from stochastic rounding alone is {statistics.mean(gains):.4f}.")


def losses() -> Rows:
    plain = [example.held_out_loss(trained("float32", seed)) for seed in SEEDS]
    for recipe in example.RECIPES:
        own = [example.held_out_loss(trained(recipe, seed)) for seed in SEEDS]
        gaps = [loss - reference for loss, reference in zip(own, plain, strict=True)]
        by_seed = ", ".join(f"{gap:.3f}" for gap in gaps)
        yield [recipe, f"{statistics.mean(own):.3f}", f"{statistics.mean(gaps):.3f}", by_seed]


TABLES = {
    "torchao": (["Distance from torchao: median, worst", "y", "dx", "dW"], beside_torchao),
    "speed": (["Recipe", "A step", "Over float32"], step_times),
    "gradients": (["Recipe", "Error of dx", "Error of dW", "Bias of dW"], gradient_errors),
    "losses": (["Recipe", "Held-out loss", "Above float32", "By seed"], losses),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for table in sys.argv[1:] or TABLES:
        headings, rows = TABLES[table]
        print_table(headings, rows())
