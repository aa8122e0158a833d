import copy
import dataclasses
import math
import re
from dataclasses import replace

import pytest
import torch
from helpers import sqnr
from networks import Function, llama
from small_runs import bars_of
from torch import nn
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.calibration import comparison
from dtype_bridge.models.calibration.comparison import Comparison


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


def picking(index):
    return Function(lambda self, *outputs: outputs[index])


def compared(*batches, **options):
    """Each batch is the reference's output and the other model's."""
    return models.compare(picking(0), picking(1), batches, **options)


def test_the_figures_are_means_over_the_tokens_of_all_batches(monkeypatch):
    bars = bars_of(comparison, monkeypatch)
    p, q = torch.randn(2, 7, 5).double()
    q[:3] = 3 * p[:3]
    result = compared((p[:3], q[:3]), (p[3:], q[3:]))
    kl = functional.kl_div(q.log_softmax(1), p.softmax(1), reduction="batchmean").item()
    top1 = (p.argmax(1) == q.argmax(1)).sum().item() / 7
    assert (result.kl, result.top1, result.sqnr) == pytest.approx((kl, top1, sqnr(p, q)), rel=1e-5)
    assert result.layers == {} and bars == [(2, 2)]


def test_classes_that_the_reference_rules_out_count_for_nothing():
    p, q = torch.randn(2, 7, 5)
    masked = [functional.pad(logits, (0, 2), value=-math.inf) for logits in (p, q)]
    assert dataclasses.astuple(compared(masked))[:3] == pytest.approx(
        dataclasses.astuple(compared((p, q)))[:3], rel=1e-5
    )


def test_equal_outputs_have_no_kl_and_an_output_with_no_classes_has_only_an_sqnr():
    x = torch.randn(7, 5)
    assert compared((x, x)) == Comparison(kl=0, top1=1, sqnr=200, layers={})
    result = compared((x, 1.1 * x), class_axis=None)
    assert math.isnan(result.kl) and math.isnan(result.top1) and result.sqnr == pytest.approx(20)


def test_a_reference_that_changes_its_input_does_not_change_the_other_models():
    reference, other = Function(lambda self, x: x.mul_(2)), Function(lambda self, x: x * 2)
    assert models.compare(reference, other, [torch.randn(3, 5)]).sqnr == 200


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([(torch.ones(3, 5), torch.ones(3, 4))], {}, r"rows of \(3, 5\) and \(3, 4\)"),
        ([(torch.ones(3, 4), torch.ones(3, 5))], {}, "differ in shape"),
        ([(torch.ones(0, 5), torch.ones(0, 5))], {}, "at least one batch"),
        ([], {"class_axis": "last"}, "class_axis is an axis"),
    ],
)
def test_what_cannot_be_compared_is_refused(batches, options, message):
    with pytest.raises(db.ArgumentError, match=message):
        compared(*batches, **options)


def test_the_worst_layer_comes_first_and_only_a_converted_one_is_missed():
    layers = {name: nn.Linear(16, 5) for name in ("a", "b", "c", "idle", "left")}
    model = Function(lambda self, x: self.a(x) + 9 * self.b(x) + self.c(x) / 9, **layers)
    converted = models.convert(copy.deepcopy(model), "fp8", skip="left")
    converted.extra = nn.Linear(3, 3)
    with pytest.warns(UserWarning, match="unknown: idle.$") as caught:
        result = models.compare(model, converted, [torch.randn(32, 16)])
    assert list(result.layers) == ["b", "a", "c"] and caught[0].filename == __file__
    assert models.compare(model, converted, [torch.randn(32, 16)], layers=False).layers == {}


def cells(result):
    return [re.split(" {2,}", line.strip()) for line in repr(result).splitlines()]


def test_it_prints_its_figures_and_each_layers_share():
    result = Comparison(0.01234, 0.9876, 31.26, {"b": 0.375, "": 0.125, "exact": 0.0})
    assert cells(result) == [
        ["KL", "top-1", "SQNR"],
        ["0.0123", "98.8%", "31.3 dB"],
        [""],
        ["layer", "KL alone", "share"],
        ["b", "0.38", "75.0%"],
        ["(the model)", "0.12", "25.0%"],
    ]
    assert len(cells(replace(result, layers={"exact": 0.0}))) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.kl = 0


def test_it_prints_ten_layers_at_most_and_no_kl_without_classes():
    lines = cells(Comparison(math.nan, math.nan, 5, {f"fc{n}": 1.0 for n in range(20)}))
    assert lines[1] == ["n/a", "n/a", "5.0 dB"] and lines[3][1] == "error alone"
    assert lines[4:] == [[f"fc{n}", "1", "5.0%"] for n in range(10)]
