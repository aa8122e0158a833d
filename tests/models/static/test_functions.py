import operator

import pytest
import torch
from converted_models import as_int8, calibrated_plan
from networks import Function
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from dtype_bridge import models

SPELLINGS = [
    ("add", operator.add),
    ("add", lambda a, b: torch.add(input=a, other=b, alpha=2)),
    ("add", lambda a, b: operator.iadd(a.clone(), b)),
    ("add", lambda a, b: a.clone().add_(b)),
    ("mul", operator.mul),
    ("mul", lambda a, b: a.clone().mul_(b)),
    ("matmul", operator.matmul),
    ("matmul", lambda a, b: torch.matmul(a, other=b.mT)),
    ("bmm", lambda a, b: a.bmm(mat2=b)),
]


@pytest.mark.parametrize(("kind", "function"), SPELLINGS)
def test_each_spelling_is_the_same_operator(kind, function):
    a, b = torch.randn(2, 2, 6, 6)
    model = Function(lambda self, a, b: function(a, b) * 2 + 1)
    plan = calibrated_plan(model, [(a, b)])
    assert list(plan.operators) == [f":{kind}#0"]
    assert_close(models.convert(model, plan)(a, b), function(as_int8(a), as_int8(b)) * 2 + 1)


def test_nested_arguments_are_reached():
    model = Function(lambda self, pair: torch.cat(tensors=[pair["a"], pair["b"][0]], dim=1))
    pair = {"a": torch.randn(2, 3), "b": [torch.randn(2, 4)]}
    expected = as_int8(model(pair))
    assert_close(models.convert(model, calibrated_plan(model, [{"pair": pair}]))(pair), expected)


@pytest.mark.parametrize(
    ("function", "w", "x", "axes"),
    [
        (functional.linear, (4, 8), (3, 8), 1),
        (
            lambda x, w: functional.conv2d(x, w, None, 2, padding=1),
            (4, 3, 3, 3),
            (2, 3, 6, 6),
            (1, 2, 3),
        ),
        (lambda x, w: functional.conv_transpose1d(x, weight=w), (3, 4, 2), (2, 3, 6), (0, 2)),
        (lambda x, w: functional.embedding_bag(torch.tensor([[0, 3]]), w), (4, 8), (1,), 1),
    ],
)
def test_functional_weights_are_quantized_per_channel(function, w, x, axes):
    w, x = torch.randn(w), torch.randn(x)
    model = Function(lambda self, x: function(x, self.w), w=w)
    models.convert(model, calibrated_plan(model, [x]))
    for recording in (True, False):
        with torch.set_grad_enabled(recording):
            assert_close(model(x), function(as_int8(x), as_int8(w, axes)))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("inputs", ["int8", "uint8"])
def test_a_static_sum_is_rounded_alike_when_it_is_compiled(inputs):
    model, x = (
        Function(lambda self, x: (x + x.mT, self.layer(x)), layer=nn.Linear(64, 1)),
        torch.randn(64, 64),
    )
    models.convert(
        model, models.calibrate(model, models.plan(model, "int8_row", activations=inputs), [x])
    )
    x = x * 2
    x[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, fullgraph=True)(x)[0], model(x)[0])
    assert not torch.equal(model(x)[0][3:, 3:], (x + x.mT)[3:, 3:])
