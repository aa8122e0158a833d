"""What a plan makes of each weight, whatever its source holds."""

import pytest
import torch
from converted_models import (
    as_int8,
    entry,
    tied_pair,
)
from networks import mlp
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models import sources
from dtype_bridge.models.model_source import ModelSource
from dtype_bridge.models.plans.entries import CachePlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.tensors.rounding.gptq import HEADROOM


def test_a_bias_that_overflows_changes_nothing():
    model = mlp()
    model[3].bias.data[0] = 1e6
    with pytest.raises(db.ArgumentError, match="3: Its bias values span"):
        models.convert(model, "fp16")
    assert all(p.dtype == torch.float32 for p in model.parameters())


def test_calibration_rounds_each_weight_once_and_copies_a_reused_buffer(monkeypatch):
    def batches():
        buffer = torch.empty(8, 64)
        yield from (buffer.fill_(size) for size in (100, 1, 1))

    model, calls, rounded = mlp(), [], sources.rounded
    monkeypatch.setattr(sources, "rounded", lambda *a: calls.append(1) or rounded(*a))
    plan = models.calibrate(model, models.plan(model, "int8", activations="int8"), batches())
    assert (plan.layers["0"].input_range, len(calls)) == ((1, 100), 2)


def conversion_of(model, scheme, calibrated=None, headroom=False, **options):
    layers = models.plan(model, scheme, **options).layers
    keywords = {"headroom": True} if headroom else {}
    return sources.Conversion(ModelSource(Survey(model)), layers, calibrated, **keywords)


def test_a_weight_is_rounded_from_its_values_and_keeps_its_dtype_and_memory_format():
    layer = nn.Conv2d(4, 3, 2).to(torch.float64, memory_format=torch.channels_last)
    conversion = conversion_of(layer, "int8_row")
    weight, outline = conversion.for_layer(""), conversion.outline("")
    assert_close(
        weight.quantized.dequantize(), as_int8(layer.weight, (1, 2, 3)), rtol=1e-6, atol=1e-6
    )
    assert weight[1:] == (torch.float64, torch.device("cpu"), {}, torch.channels_last)
    assert (outline.data.is_meta, outline.dtype, outline.scale.shape) == (
        True,
        torch.float64,
        (3, 1, 1, 1),
    )
    assert (
        conversion_of(models.convert(layer, "int8"), "fp8").for_layer("").memory_format
        == torch.channels_last
    )
    assert sources.memory_format_of(None) == torch.contiguous_format


def test_a_plain_dtype_gives_no_codes_and_checks_only_floating_parameters():
    layer = nn.Linear(8, 3)
    layer.count = nn.Parameter(torch.tensor([1 << 20]), requires_grad=False)
    assert conversion_of(layer, "fp16").for_layer("")[:3] == (
        None,
        torch.float32,
        torch.device("cpu"),
    )
    layer.weight.data[0, 0] = 1e6
    with pytest.raises(db.ArgumentError, match="Its weights span"):
        conversion_of(layer, "fp16").for_layer("")


def test_a_calibrated_weight_is_taken_for_every_layer_of_its_tie():
    ready = db.quantize(torch.randn(32, 32), "int8_row")
    conversion = conversion_of(tied_pair(), "int8_row", {"0.weight": ready})
    assert conversion.quantized("0") is conversion.quantized("1") is ready
    assert torch.equal(conversion.quantized("1", slice(2, 5)).dequantize(), ready.dequantize()[2:5])


def test_codes_that_fit_are_kept_unless_gptq_is_to_round_them():
    layer = models.convert(nn.Linear(8, 3), db.Scheme("int4", -1))
    conversion = conversion_of(layer, "int8_row")
    assert conversion.quantized("").data.view(torch.int8).abs().max() <= 8
    assert conversion.quantized("", hessian=torch.eye(8)).data.view(torch.int8).abs().max() > 100


@pytest.mark.parametrize(
    ("second", "headroom", "expected"),
    [("mxfp4", False, 2**-5), ("mxfp8", False, 6 / 2688), ("mxfp8", True, HEADROOM * 6 / 2688)],
)
def test_a_group_keeps_its_mxfp4_codes_only_if_all_of_it_has_such(second, headroom, expected):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    nn.init.constant_(model[0].weight, 1.5), nn.init.constant_(model[1].weight, 6)
    models.convert(model, "mxfp4", overrides={"1": second})
    conversion = conversion_of(model, "nvfp4", headroom=headroom, groups=[["0", "1"]])
    first = conversion.quantized("0")
    models.restore(model[0])  # A model's layers change one after another.
    assert first.global_scale == conversion.quantized("1").global_scale == pytest.approx(expected)


@pytest.mark.parametrize(
    ("inputs", "span", "expected"),
    [
        ("int8", (0.0, 254.0), {"scale": 2}),
        ("int8", (), {}),
        ("int8", None, {}),
        ("int8_row", (0.0, 254.0), {}),
        (None, (0.0, 254.0), {}),
    ],
)
def test_only_a_static_input_with_a_range_has_scales(inputs, span, expected):
    assert (
        sources.Conversion(None, {"fc": entry(activations=inputs, input_range=span)}).input_scales(
            "fc"
        )
        == expected
    )


def test_each_attention_gets_its_caches_scales():
    scales = sources.cache_scales_of({"attention": CachePlan(key_amax=448.0, value_amax=896.0)})
    assert scales == {"attention": {"k_scale": 1, "v_scale": 2}}
