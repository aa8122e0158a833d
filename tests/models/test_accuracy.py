"""Rounding for the inputs, and deciding with numbers: compare, fit and plan.check."""

import copy
import math
import subprocess
import sys

import pytest
import torch
from families import mixture
from helpers import ROOT, sqnr
from networks import Function, held_bytes, llama, mlp
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models import conversion
from dtype_bridge.models.calibration import hessians
from dtype_bridge.models.calibration.batches import Batches, call
from dtype_bridge.models.calibration.runner import Runner, Stage
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.tensors.schemes import PRESETS


def correlated(*shape):
    """Every value shares a part with the others of its sample."""
    return torch.randn(shape) * 0.1 + torch.randn(shape[0], *[1] * (len(shape) - 1))


@pytest.mark.parametrize("scheme", ["mxfp4", db.Scheme("int4", -1)], ids=str)
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(64, 24), (4000, 64)),
        (lambda: Conv1D(64, 64), (2000, 2, 64)),
        (lambda: nn.Conv1d(32, 8, 4, padding=1, padding_mode="reflect"), (500, 32, 9)),
        (lambda: nn.Conv2d(16, 8, 3, 2, 1, dilation=2, groups=2), (300, 16, 7, 7)),
        (lambda: nn.ConvTranspose2d(64, 8, 2, 2, groups=2), (300, 64, 3, 3)),
    ],
)
@torch.no_grad()
def test_gptq_brings_a_layer_closer_on_new_inputs(make, shape, scheme):
    layer, x = make(), correlated(*shape)
    plain, ours = (
        models.convert(copy.deepcopy(layer), scheme, batches=b)
        for b in (None, correlated(*shape).chunk(3))
    )
    assert held_bytes(ours) == held_bytes(plain)
    assert sqnr(layer(x), ours(x)) > sqnr(layer(x), plain(x)) + 6


@pytest.mark.parametrize("scheme", PRESETS)
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
@torch.no_grad()
def test_gptq_helps_a_convolution_in_every_scheme(kind, scheme):
    layer, x = kind(32, 8, 2, 2), correlated(500, 32, 4)
    plain, ours = (models.convert(copy.deepcopy(layer), scheme, batches=b) for b in (None, [x]))
    assert sqnr(layer(x), ours(x)) > sqnr(layer(x), plain(x)) + 3


def test_few_tokens_are_no_worse_than_rounding_to_nearest():
    layer, x = nn.Linear(256, 64), torch.randn(999, 256)
    plain, ours = (
        models.convert(copy.deepcopy(layer), "nvfp4", batches=b) for b in (None, [x[:8]])
    )
    assert sqnr(layer(x), ours(x)) > sqnr(layer(x), plain(x))


def test_hessians_are_shared_and_few_are_held_at_once(monkeypatch):
    model, batches, held = llama(), list(torch.randint(96, (3, 2, 32))), []
    expected = models.convert(copy.deepcopy(model), "nvfp4", batches=batches).state_dict()
    new_round = hessians._Round
    # This has room for one block's Hessians, were none shared.
    monkeypatch.setattr(conversion, "MIN_SPARE_BYTES", 10 * 4 * 128**2)
    monkeypatch.setattr(hessians, "_Round", lambda *a: held.append(new_round(*a)) or held[-1])
    models.convert(model, "nvfp4", batches=iter(batches))
    assert [sorted(map(len, one_round.sums)) for one_round in held] == [[1, 1, 2, 3]] * 2
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_bad_batches_are_named_and_change_nothing():
    model = Function(lambda self, x: self.used(x), used=nn.Linear(16, 4), idle=nn.Linear(16, 4))
    for batches, message in (
        ([], "at least one batch"),
        ([torch.ones(2, 16) / 0], "used: hessian holds NaN"),
    ):
        with pytest.raises(db.ArgumentError, match=message):
            models.convert(model, "nvfp4", batches=batches)
    assert type(model.used) is nn.Linear
    with pytest.raises(db.ArgumentError, match="reached any of the layers to convert: idle"):
        models.convert(model, "nvfp4", batches=[torch.ones(2, 16)], skip="used")
    with pytest.warns(UserWarning, match="stay unquantized: idle"):
        models.convert(model, "nvfp4", batches=[torch.ones(2, 16)])
    assert type(model.idle) is nn.Linear and type(model.used) is not nn.Linear


RANK = """
import sys, torch, networks
from dtype_bridge import models
rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
torch.manual_seed(0)
model, batches = networks.mlp(), torch.randint(-4, 4, (2, 300, 64)).float()
torch.save(models.convert(model[0], "nvfp4", batches=[batches[rank]]).weight, f"{folder}/{rank}")
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_two_ranks_round_as_one_process_with_all_the_batches(tmp_path):
    command, support = [sys.executable, "-c", RANK], ROOT / "tests/support"
    ranks = [subprocess.Popen([*command, str(n), tmp_path], cwd=support) for n in range(2)]
    model, batches = mlp(), torch.randint(-4, 4, (2, 300, 64)).float()
    expected = models.convert(model[0], "nvfp4", batches=list(batches)).weight
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    assert all(torch.equal(torch.load(tmp_path / str(n)), expected) for n in range(2))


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


def test_fit_gives_more_bits_to_the_layer_that_moves_the_output_most():
    layers = {name: nn.Linear(64, 64) for name in "abc"}
    model = Function(lambda self, x: self.a(x) + 5 * self.b(x) + self.c(x) / 5, **layers)
    small, large = (models.plan(model, scheme).nbytes for scheme in ("nvfp4", "fp8_row"))
    for thirds, expected in enumerate(["", "b", "ab", "abc"]):
        plan = models.fit(
            model, [torch.randn(256, 64)], budget := small + (large - small) * thirds // 3
        )
        assert plan.nbytes == budget
        assert "".join(n for n, e in plan.layers.items() if str(e.scheme) == "fp8_row") == expected
    with pytest.raises(db.ArgumentError, match=f"at least {small} bytes"):
        models.fit(model, [torch.randn(2, 64)], small - 1)


def test_fit_keeps_fused_layers_together():
    model, schemes = llama(), ["nvfp4", "fp8_row", None]
    budget = models.plan(model, "fp8_row").nbytes
    plan = models.fit(model, [torch.randint(96, (4, 64))], budget, schemes)
    for block in ("model.layers.0", "model.layers.1"):
        for parts in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
            assert len({plan.layers[f"{block}.{part}_proj"].scheme for part in parts}) == 1
    assert len({entry.scheme for entry in plan.layers.values()}) > 1
    assert held_bytes(models.convert(model, plan)) == plan.nbytes <= budget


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
@pytest.mark.parametrize("family", ["Mixtral", "Llama4"])
def test_padding_does_not_reach_the_experts_or_layers_with_flattened_tokens(family):
    tokens, mask = torch.randint(60, (2, 24)), (torch.arange(24) < 12).long().expand(2, -1)
    logits = []
    for padding in (3, 7):
        batch = {"input_ids": tokens.masked_fill(mask == 0, padding), "attention_mask": mask}
        logits.append(models.convert(mixture(family), "nvfp4", batches=batch)(tokens).logits)
    assert torch.equal(*logits)


def test_compare_never_gives_a_perfect_score_by_default():
    reference, x = nn.Sequential(nn.Linear(64, 1)), torch.randn(8, 64)
    report = models.compare(reference, models.convert(copy.deepcopy(reference), "nvfp4"), x)
    assert math.isnan(report.kl) and math.isnan(report.top1) and "n/a" in repr(report)
    with pytest.raises(db.ArgumentError, match="same model"):
        models.compare(reference, reference, x)


def test_a_hessian_of_few_tokens_is_damped_by_the_inputs_for_each_token():
    """Undamped, GPTQ fits chance correlations, and loses to rounding to nearest on other tokens."""
    layer, x, seen = nn.Linear(256, 64), torch.randn(4096, 256), []
    few = x[:128]
    runner = Runner(Survey(layer), Batches(layer, [few], call, across_ranks=False))
    stage = Stage("", runner, [""], spare_bytes=1e9)
    entries = models.plan(layer, "nvfp4").layers
    hessians.each_hessian(stage, entries, lambda _, hessian, __: seen.append(hessian))
    gram = few.T @ few
    torch.testing.assert_close(seen[0], gram + (256 / 128) * gram.diag().diag())

    plain = models.convert(copy.deepcopy(layer), "nvfp4")
    ours = models.convert(copy.deepcopy(layer), "nvfp4", batches=[few])
    assert sqnr(layer(x), ours(x)) > sqnr(layer(x), plain(x))
