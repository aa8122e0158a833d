import copy
import math

import pytest
import torch
from helpers import sqnr
from networks import Function, llama
from torch import nn
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge import models


def with_an_idle_layer():
    return Function(lambda self, x: self.used(x), used=nn.Linear(64, 64), idle=nn.Linear(64, 64))


def test_compare_gives_no_figure_for_a_layer_that_it_did_not_reach():
    original = with_an_idle_layer()
    converted = models.convert(copy.deepcopy(original), "nvfp4")
    with pytest.warns(UserWarning, match="error is unknown: idle"):
        assert list(models.compare(original, converted, [torch.randn(8, 64)]).layers) == ["used"]


def test_compare_gives_what_torch_computes_and_ranks_the_layers():
    model, tokens = llama(), torch.randint(96, (8, 64))
    mask = (torch.arange(64) < 50).expand(8, 64)
    quantized = models.convert(
        copy.deepcopy(model), "int8_row", overrides={"1.mlp.down_proj": "mxfp4"}
    )
    batches = [
        {"input_ids": t, "attention_mask": m}
        for t, m in zip(tokens.chunk(2), mask.chunk(2), strict=True)
    ]
    report = models.compare(model, quantized, batches)
    exact, approximate = (m(tokens).logits[mask].detach().double() for m in (model, quantized))
    kl = functional.kl_div(
        approximate.log_softmax(1), exact.softmax(1), reduction="batchmean"
    ).item()
    assert (report.kl, report.sqnr) == pytest.approx((kl, sqnr(exact, approximate)), rel=0.01)
    assert report.top1 == (exact.argmax(1) == approximate.argmax(1)).double().mean()
    worst, worst_kl = next(iter(report.layers.items()))
    assert (worst, worst_kl) == ("model.layers.1.mlp.down_proj", pytest.approx(kl, rel=0.3))
    assert worst in str(report) and all(p.grad is None for p in model.parameters())


def test_compare_never_gives_a_perfect_score_by_default():
    reference, x = nn.Sequential(nn.Linear(64, 1)), torch.randn(8, 64)
    report = models.compare(reference, models.convert(copy.deepcopy(reference), "nvfp4"), x)
    assert math.isnan(report.kl) and math.isnan(report.top1) and "n/a" in repr(report)
    with pytest.raises(db.ArgumentError, match="same model"):
        models.compare(reference, reference, x)
