import copy

import pytest
import torch
from converted_models import X, calibrated_plan, in_static_int8
from helpers import sqnr
from networks import Function
from torch import nn
from torch.utils.checkpoint import checkpoint

from dtype_bridge import models


def branching(self, x, path):
    y = self.other(x) if path == "other" else self.fc(x)
    return y if path == "bare" else y * x if path == "mul" else y + x


def test_another_path_names_the_place_and_what_was_expected():
    model = nn.ModuleDict({"block": Function(branching, fc=nn.Linear(4, 4), other=nn.Linear(4, 4))})
    x, run = torch.randn(3, 4), lambda model, batch: model.block(*batch)
    with pytest.warns(UserWarning, match="stay unquantized: block.other"):
        plan = calibrated_plan(model, [(x, "add")], run=run)
    one = models.convert(copy.deepcopy(model), plan)
    with pytest.raises(models.PathError, match=r"block .* at its start, add\(\) was expected"):
        one.block(x, "mul")
    assert sqnr(model.block(x, "other"), one.block(x, "other")) > 20
    expected = model.block(x, "mul")
    assert (
        sqnr(
            expected,
            models.convert(copy.deepcopy(model), plan.without("block:add#0")).block(x, "mul"),
        )
        > 30
    )
    both = models.convert(model, calibrated_plan(model, [(x, "add"), (x, "mul")], run=run))
    assert sqnr(expected, both.block(x, "mul")) > 30


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_right_gradient_or_an_error(reentrant):
    def inside(self, x):
        return checkpoint(lambda x: self.a(x) * self.b(x), x, use_reentrant=reentrant)

    x = X.clone().requires_grad_()
    with pytest.warns(UserWarning) if reentrant else torch.enable_grad():
        model = in_static_int8(Function(inside, a=nn.Linear(64, 64), b=nn.Linear(64, 64)))
    with pytest.raises(models.PathError, match="Checkpoint a whole module"):
        model(x).sum().backward()
    model.function = lambda self, x: self.a(x) * self.b(x)
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert torch.equal(x.grad, expected)
