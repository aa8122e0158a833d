"""The driver asks the sink first, calibrates each stage once, and then hands over the result."""

import contextlib
import logging
import warnings
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models import driver
from dtype_bridge.models.calibration.block_order import REST
from dtype_bridge.models.calibration.stages import CalibratedStage
from dtype_bridge.models.model_source import ModelSource
from dtype_bridge.models.plans.entries import CachePlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.sources import cache_scales_of


class Sink:
    def __init__(self, *unwritable):
        self.unwritable = mock.Mock(return_value=unwritable)
        self.write = mock.Mock()


def found(**fields):
    nothing = {
        "tensors": {},
        "reached": [],
        "input_ranges": {},
        "cache_amax": {},
        "is_smoothed": False,
        "not_smoothed": [],
    }
    return CalibratedStage(**nothing | fields)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.k_proj = nn.Identity()

    def forward(self, x, past_key_values=None):
        return x


def driven(
    sink, stages=None, smooth=False, earlier=None, caches=None, scheme="int8_row", **options
):
    """Drives a model of three layers and two attentions, whose stages find what is given."""
    model = nn.Sequential(*[nn.Linear(8, 8) for _ in range(3)], Attention(), Attention())
    plan = replace(models.plan(model, scheme, **options), caches=caches or {})
    if stages is None:
        return driver.drive(ModelSource(Survey(model)), plan, sink)
    calibration = driver.Calibration((SimpleNamespace(name=name) for name in stages), smooth)
    if earlier is not None:
        calibration = calibration._replace(results=lambda job: contextlib.nullcontext(earlier))

    def calibrated_stage(stage, *others):
        assert not (torch.is_grad_enabled() or torch.is_inference_mode_enabled())
        return stages[stage.name]

    with mock.patch.object(driver, "calibrated_stage", calibrated_stage):
        return driver.drive(ModelSource(Survey(model)), plan, sink, calibration)


def test_the_layers_that_the_sink_cannot_hold_are_left_out():
    sink = Sink("1")
    assert driven(sink) == ((), 0)
    assert list(sink.unwritable.call_args.args[1].layers) == ["0", "1", "2"]
    assert list(sink.write.call_args.args[1].layers) == ["0", "2"]
    driven(sink := Sink(), skip=nn.Linear)
    assert sink.write.called and not sink.unwritable.called


def test_the_sink_is_asked_with_stand_ins_and_written_with_what_the_stages_found():
    caches = {"3": CachePlan(), "4": CachePlan(key_amax=5.0, value_amax=6.0)}
    stages = {
        "first": found(reached=["2"], tensors={"2.weight": "codes"}, cache_amax={"3": (3.0, 4.0)}),
        REST: found(reached=["0"], tensors={"norm": "gain"}, input_ranges={"0": (-2.0, 7.0)}),
    }
    overrides = {"0": {"activations": "int8"}, "1": "bf16"}
    sink = Sink()
    with warnings.catch_warnings(action="error"):
        assert driven(sink, stages, caches=caches, overrides=overrides) == ((), 0)
    plan, expected = sink.unwritable.call_args.args
    assert [each.is_static for each in expected.layers.values()] == [True, False, False]
    assert (
        expected.input_scales("0")["scale"] > 0 and cache_scales_of(plan.caches)["3"]["v_scale"] > 0
    )
    plan, result = sink.write.call_args.args
    assert plan.caches == caches | {"3": CachePlan(key_amax=3.0, value_amax=4.0)}
    assert [(name, each.input_range) for name, each in result.layers.items()] == [
        ("0", (-2, 7)),
        ("1", None),
        ("2", None),
    ]
    assert dict(result.calibrated) == {"2.weight": "codes", "norm": "gain"}
    assert (
        len(result.calibrated) == 2 and "norm" in result.calibrated and "0" not in result.calibrated
    )


def test_the_stages_of_an_earlier_run_are_taken_over_and_its_blocks_counted(caplog):
    earlier = {"a": found(reached=["0"]), "b": found(), REST: found(reached=["1"])}
    with caplog.at_level(logging.INFO, "dtype_bridge"):
        outcome = driven(
            Sink(), dict.fromkeys(earlier) | {"c": found(reached=["2"])}, earlier=earlier
        )
    assert outcome == ((), 2) and earlier["c"].reached == ["2"]
    assert caplog.messages[1:3] == ["Calibrated b.", "Calibrated the layers outside any block."]


ALL = ["0", "1", "2"]


@pytest.mark.parametrize(
    ("first", "smooth", "message"),
    [
        (found(reached=["0", "2"], is_smoothed=True), True, "which stay unquantized: 1"),
        (found(reached=ALL), True, "Nothing was smoothed"),
        (found(reached=ALL, not_smoothed=["norm"]), True, "outputs stay the same: norm"),
    ],
)
def test_what_calibration_could_not_do_is_warned_of_once(first, smooth, message):
    with pytest.warns(UserWarning, match=message) as notes:
        outcome = driven(sink := Sink(), {"a": first, "b": found()}, smooth)
    assert [note.filename for note in notes] == [__file__]
    assert list(sink.write.call_args.args[1].layers) == first.reached
    assert sorted([*outcome.unreached, *first.reached]) == ALL


def test_two_smoothed_stages_give_no_warning():
    with warnings.catch_warnings(action="error"):
        stages = dict.fromkeys("ab", found(reached=ALL, is_smoothed=True))
        assert driven(Sink(), stages, smooth=True).unreached == ()


def test_calibration_needs_something_to_calibrate_and_batches_that_reach_it():
    with pytest.raises(db.ArgumentError, match="the plan quantizes nothing"):
        driven(Sink(), {}, scheme="bf16")
    for options in {}, {"scheme": "bf16", "activations": "int8"}:
        with pytest.raises(db.ArgumentError, match="No batch reached any of the layers"):
            driven(Sink(), {"a": found()}, caches={"3": CachePlan()}, **options)
    driven(
        sink := Sink(),
        {"a": found(cache_amax={"3": (1.0, 2.0)})},
        caches={"3": CachePlan()},
        skip=nn.Linear,
    )
    assert sink.write.call_args.args[0].caches["3"].value_amax == 2
