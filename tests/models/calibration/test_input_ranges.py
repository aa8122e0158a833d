import copy
from dataclasses import replace

import pytest
import torch
from networks import Function, llama
from small_runs import entry_of, runner_of, with_another_rank
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.calibration.input_ranges import (
    RangeObserver,
    ReachObserver,
    note_on_unreached,
    with_input_range,
)
from dtype_bridge.models.calibration.value_range import ValueRange
from dtype_bridge.models.layers.smoothing import Smoothing
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.slow
def test_padding_counts_in_no_statistic():
    model, tokens = llama(), torch.randint(3, 96, (4, 16))
    model.model.embed_tokens.weight.data[0] = torch.eye(128)[3]
    padded = torch.cat([tokens, torch.zeros(4, 8, dtype=torch.long)], 1)
    plan = models.plan(model, "fp8", activations="fp8", kv_cache="fp8")
    results = []
    for batch in (
        {"input_ids": tokens},
        {"input_ids": padded, "attention_mask": (padded > 0).long()},
    ):
        calibrated = models.calibrate(model, plan, [batch], operators=False)
        ranges = [entry.input_range for entry in calibrated.layers.values() if entry.scheme]
        ranges += [(cache.key_amax, cache.value_amax) for cache in calibrated.caches.values()]
        smoothed = models.convert(copy.deepcopy(model), "fp8", batches=[batch], smooth=True)
        results.append((torch.tensor(ranges), smoothed.model.layers[0].input_layernorm.weight))
    torch.testing.assert_close(*results)


def test_a_layer_is_reached_if_it_is_called_or_its_weight_is_used_on_any_rank():
    def forward(self, x):
        return self.called(x), x @ self.read.weight.T, x.to(self.asked.weight.dtype)

    names = "called", "read", "asked", "idle", "tied", "elsewhere"
    model = Function(forward, **{name: nn.Linear(3, 3) for name in names})
    model.called.forward = lambda x: x
    model.tied.weight = model.called.weight
    runner = runner_of(model, [torch.ones(3)])
    reach = ReachObserver(runner, runner.survey.layers)
    runner.run([reach])
    assert reach.unreached() == ["asked", "idle", "elsewhere"]
    with_another_rank(runner, lambda _: {"elsewhere"})
    assert reach.unreached() == ["asked", "idle"]


def observed(batches, entry=None, **options):
    model = Function(lambda self, x, **_: self.fc(x), fc=nn.Linear(4, 3), idle=nn.Linear(4, 3))
    runner = runner_of(model, batches)
    layers = runner.survey.layers | ({"fc": entry} if entry else {})
    ranges = RangeObserver(runner, layers, [], **options)
    runner.run([ranges])
    return runner, ranges


X = torch.tensor([[1.0, -2.0, 3.0, 8.0], [-5.0, 0.0, 0.0, 9.0]])


def test_a_range_spans_the_real_tokens_of_every_batch_and_rank():
    runner, ranges = observed([{"x": X, "attention_mask": torch.tensor([1, 0])}, X[:1] * 1.5])
    assert ranges.input_ranges() == {"fc": (-3, 12), "idle": None}
    other = ValueRange()
    other.observe(torch.tensor([-7.0, 1.0]))
    with_another_rank(runner, lambda _: {"fc": other})
    assert ranges.input_ranges()["fc"] == (-7, 12)


def test_a_range_is_taken_after_smoothing_and_then_rotation():
    smoothing = Smoothing(input_scales={"fc": torch.tensor([1.0, 2.0, 3.0, 4.0])})
    _, ranges = observed([X[0]], entry_of(rotate=4), smoothing=smoothing)
    # Half of the sums of 1, -1, 1 and 2, with the signs ++++, +-+-, ++-- and +--+.
    assert ranges.input_ranges()["fc"] == pytest.approx((-1.5, 1.5))


def test_a_percentile_clips_the_range():
    assert observed([X], percentile=80)[1].input_ranges()["fc"] == pytest.approx((-2, 8), rel=0.01)


def test_an_input_that_is_not_finite_is_named():
    with pytest.raises(db.ArgumentError, match="The input of fc held NaN or infinity"):
        observed([X / 0])[1].input_ranges()


class Attention(nn.Module):
    def forward(self, keys, values, attention_mask, past_key_values=None):
        return past_key_values.update(keys, values, 0)


def caches_of(keys, values):
    mask = torch.tensor([[1, 1, 0]])
    runner = runner_of(Attention(), {"keys": keys, "values": values, "attention_mask": mask})
    ranges = RangeObserver(runner, {}, [""])
    runner.run([ranges])
    return ranges.caches()


def test_a_cache_has_the_largest_magnitudes_of_its_real_tokens():
    keys = torch.arange(60.0).view(1, 4, 3, 5)  # [batch, heads, tokens, size]
    (cache,) = caches_of(keys, 10 - 2 * keys).values()
    assert (cache.key_amax, cache.value_amax) == (54, 98)
    with pytest.raises(db.ArgumentError, match=r"The values of \(the model\) held NaN"):
        caches_of(keys, keys / 0)


def test_a_layer_with_no_range_takes_unquantized_inputs():
    entry = entry_of(activations=PRESETS["fp8"], input_range=(0, 1))
    assert with_input_range(entry, (-2, 3)) == replace(entry, input_range=(-2, 3))
    assert with_input_range(entry, None) == entry_of()
    assert note_on_unreached(["a.0", "a.1"]).endswith("stay unquantized: a.{0-1} (x2).")
