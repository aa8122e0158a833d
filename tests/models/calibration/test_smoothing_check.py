import copy

import pytest
import torch
from helpers import sqnr
from networks import Function
from outliers import outlier_norm, smoothed_only
from torch import nn


class Block(nn.Module):
    """`hidden` reads the norm's output in a way that no analysis in Python can see."""

    def __init__(self, hidden=None):
        super().__init__()
        self.norm, self.dense, self.hidden = outlier_norm(), nn.Linear(64, 64), hidden

    def forward(self, x):
        normalized = self.norm(x)
        return x + self.dense(normalized) + (self.hidden(normalized) if self.hidden else 0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_a_run_finds_the_one_group_that_changes_the_outputs(precision):
    hidden = torch.jit.CompilationUnit("def third(x):\n  return x / 3\n").third
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = nn.Sequential(*[Block(hidden if index == 3 else None) for index in range(6)]).to(dtype)
    x = torch.randn(512, 64, dtype=dtype)
    expected, before = model(x), copy.deepcopy([block.norm.weight for block in model])
    run = torch.autocast("cpu", enabled=precision == "autocast")(lambda model, x: model(x))
    with pytest.warns(UserWarning, match=r"outputs stay the same: 3\.norm\.$"):
        smoothed_only(model, x.split(128), run=run)
    unchanged = [
        torch.equal(block.norm.weight, old) for block, old in zip(model, before, strict=True)
    ]
    assert unchanged == [index == 3 for index in range(6)] and sqnr(expected, model(x)) > 30


def test_a_group_that_only_a_later_batch_reaches_is_checked_too():
    hidden = torch.jit.CompilationUnit("def same(x):\n  return x + 0\n").same
    model = Function(
        lambda self, x, which: self.blocks[which](x), blocks=nn.ModuleList([Block(), Block(hidden)])
    )
    with pytest.warns(UserWarning, match=r"stay the same: blocks\.1\.norm\.$"):
        smoothed_only(model, [(torch.randn(64, 64), which) for which in (0, 0, 1)])


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_model_that_draws_noise_passes_the_check():
    def forward(self, x, generator):
        return self.block(x + torch.randn(x.shape, generator=generator) + torch.randn_like(x))

    model = Function(forward, block=Block())
    smoothed_only(model, [(torch.randn(256, 64), torch.Generator())])
    assert model.block.norm.weight.max() < 10
