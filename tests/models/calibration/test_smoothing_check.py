import copy
import math
from types import SimpleNamespace

import pytest
import torch
from helpers import sqnr
from networks import Function
from outliers import outlier_norm, smoothed_only
from small_runs import runner_of, with_another_rank
from torch import nn

from dtype_bridge.models.calibration.smoothing_check import (
    SmoothingCheck,
    _excerpt,
    _relative_error,
)
from dtype_bridge.models.layers.smoothing import Smoothing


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


@pytest.mark.parametrize(
    ("shape", "steps"), [((256, 1024), (1, 1)), ((257, 1025), (2, 2)), ((3, 200, 7), (3, 1))]
)
def test_an_excerpt_has_at_most_256_rows_and_1024_columns_from_all_over(shape, steps):
    output = torch.randn(shape)
    expected = output.flatten(0, -2)[:: steps[0], :: steps[1]].clone()
    excerpt = _excerpt(output)
    output.zero_()
    assert torch.equal(excerpt, expected)


def test_an_excerpt_has_zero_for_what_is_not_finite():
    assert _excerpt(torch.tensor([math.nan, math.inf, -math.inf, 3])).tolist() == [[0, 0, 0, 3]]


def test_the_error_is_the_upper_quartile_of_the_rows_that_are_not_zero():
    expected = torch.tensor([[0.5], [0.0], [-3.0], [2.0], [7.0], [0.1]]).expand(6, 3)
    errors = torch.tensor([[0.1], [0.0], [9.0], [0.3], [0.2], [0.4]])
    assert _relative_error(expected, expected * (1 + errors)) == pytest.approx(0.4)
    assert _relative_error(torch.zeros(2, 3), torch.ones(2, 3)) == 0
    assert (
        _relative_error(expected, expected[:5])
        == _relative_error(expected[:5], expected)
        == math.inf
    )


def test_an_outlier_hides_no_error_and_a_tiny_column_makes_none():
    expected = torch.tensor([[1000.0, 3.0, 0.0]])
    for change in [100, 0, 0], [0, 0.3, 0], [0, 0, 0.3]:
        error = _relative_error(expected, expected + torch.tensor(change))
        assert error == pytest.approx(0.1 / 2**0.5, rel=1e-4)


def times(factor, name="w"):
    return Smoothing(factors={name: [torch.tensor(factor)]})


def check_of(forward=lambda self, x: x * self.w, epsilon=0.0, max_bytes=1e9, **options):
    model = Function(forward, **{name: torch.full([8], 3.0) for name in "abcdw"})
    return SmoothingCheck(runner_of(model, [torch.rand(5, 8) + 1], **options), epsilon, max_bytes)


@pytest.mark.parametrize(
    ("uses_tf32", "epsilon", "limit"),
    [
        (False, 0, 1e-4),
        (False, 3e-4, 7e-4),
        (False, 0.03, 0.0601),
        (False, 0.4, 0.5),
        (True, 1e-7, 2 / 1024 + 1e-4),
        (True, 0.03, 0.0601),
    ],
)
def test_a_change_may_be_twice_the_noise_and_a_little_more(uses_tf32, epsilon, limit, monkeypatch):
    precision = SimpleNamespace(fp32_precision="tf32" if uses_tf32 else "ieee")
    monkeypatch.setattr(torch.backends.cuda, "matmul", precision)
    check = check_of(epsilon=epsilon)
    assert check.failures({"norm": times(1 + 0.98 * limit)}) == []
    assert check.failures({"norm": times(1 + 1.02 * limit)}) == ["norm"]
    assert check._runner.survey.model.w.tolist() == [3] * 8


def test_the_noise_moves_half_the_values_up_and_half_down():
    nudged = check_of(epsilon=0.25)._nudged("w", torch.full([4000], 12.0))
    assert set(nudged.tolist()) == {9, 15} and nudged.mean() == pytest.approx(12, abs=0.2)


@pytest.mark.parametrize(
    ("culprits", "max_bytes", "runs"),
    [("", 160, 1), ("", 999, 1), ("", 159, 2), ("", 0, 5), ("c", 160, 1 + 3 * 2 + 1), ("aw", 0, 7)],
)
def test_halving_finds_the_culprits_and_copies_few_bytes_at_once(culprits, max_bytes, runs):
    """Each parameter has 32 bytes. A failure takes a second run, which measures the noise."""
    calls = []

    def forward(self, x):
        calls.append(x)
        return x * math.prod(self.parameters())

    check = check_of(forward, max_bytes=max_bytes)
    candidates = {name: times(2.0 if name in culprits else 1.0, name) for name in "abcdw"}
    assert check.failures(candidates) == list(culprits)
    assert len(calls) == 1 + runs


@pytest.mark.parametrize(
    ("forward", "run"),
    [
        (lambda self, x: (x, x * self.w), lambda model, x: model(x)[0]),
        (lambda self, x: x, lambda model, x: model(x) * model.w),
        (lambda self, x: list(x.expand(int(self.w[0]), 5, 8)), lambda model, x: model(x)),
        (lambda self, x: list(x.expand(int(9 - self.w[0]), 5, 8)), lambda model, x: model(x)),
        (lambda self, x: (x.long(), x[:0]), lambda model, x: model(x)),
    ],
)
def test_any_output_that_changes_fails_and_so_does_having_none(forward, run):
    assert check_of(forward, run=run).failures({"norm": times(2.0)}) == ["norm"]


def test_only_the_first_call_of_the_model_in_a_run_is_judged():
    check = check_of(lambda self, x: x, run=lambda model, x: (model(x), model(x * model.w))[0])
    assert check.failures({"norm": times(2.0)}) == []


def test_a_failure_on_another_rank_counts():
    check = check_of()
    with_another_rank(check._runner, lambda _: False)
    assert check.failures({"norm": times(1.0)}) == ["norm"]


def test_a_parameter_that_was_made_for_inference_is_put_back():
    with torch.inference_mode():
        model = Function(lambda self, x: x * self.w, w=torch.ones(8))
    check = SmoothingCheck(runner_of(model, [torch.ones(5, 8)]), 0.0, 1e9)
    assert check.failures({"norm": times(2.0)}) == ["norm"] and model.w.tolist() == [1] * 8
