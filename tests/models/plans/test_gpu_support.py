import re

import dry_run
import pytest
import torch
from helpers import sqnr
from networks import llama
from torch import nn

import dtype_bridge as db
from dtype_bridge import models


@pytest.mark.driver
def test_check_gives_each_layers_support_and_checks_a_problem_once(monkeypatch):
    model, calls, check = llama().bfloat16(), [], db.Graph.check
    monkeypatch.setattr(db.Graph, "check", lambda *a: calls.append(1) or check(*a))
    weight_only = models.plan(model, "fp8_row").check("h100")
    assert ({s.status for s in weight_only.values()}, len(weight_only), len(calls)) == (
        {"emulated"},
        14,
        3,
    )
    both = models.plan(model, "fp8_row", activations="fp8_row").check("h100", rows=64)
    assert {s.status for s in both.values()} == {"native"}
    assert "model.layers.{0-1}.mlp.up_proj (x2)" in str(both)


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.newest_torch
@pytest.mark.parametrize(
    ("gpu", "weights", "inputs", "is_static", "launches"),
    [
        ("b200", "nvfp4", "nvfp4", True, 2),
        ("b200", "nvfp4", "nvfp4", False, 3),
        ("rtx5090", "mxfp8", "mxfp8", False, 2),
        ("h100", "fp8_row", "fp8", True, 2),
        ("h100", "int8_row", "int8_row", False, 2),
        ("a100", "int8_row", "int8", True, 2),
    ],
)
def test_check_counts_what_the_layers_launch(gpu, weights, inputs, is_static, launches):
    model = nn.Sequential(*[nn.Linear(256, 256, bias=False) for _ in range(2)]).bfloat16()
    x, plan = torch.randn(3, 256).bfloat16(), models.plan(model, weights, activations=inputs)
    plan = models.calibrate(model, plan, [x]) if is_static else plan
    table = plan.check(gpu, rows=3)
    assert [support.launches for support in table.values()] == [launches] * 2
    assert re.search(rf"total +{2 * launches} ", repr(table))
    expected = models.convert(model, plan).requires_grad_(False)(x)
    with dry_run.on(gpu) as launched:
        model(x)
        for kind in vars(launched).values():
            kind.clear()
        assert sqnr(expected, model(x)) > 25
    assert sum(map(len, vars(launched).values())) == table.launches
