"""A static input scale is read under each publisher's name."""

import math

import pytest
import torch

from dtype_bridge import Scheme, quantize
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.layouts.input_scales import input_scale_names, static_input_scale
from dtype_bridge.tensors.schemes import PRESETS


def test_a_scale_lies_beside_a_weight_or_after_the_name_of_a_stack():
    stored = dict.fromkeys(["fc.input_scale", "fc.input_zero_point", "e.up_proj_activation_scale"])
    assert input_scale_names(stored, "fc.weight") == {
        "input_scale": "fc.input_scale",
        "input_zero_point": "fc.input_zero_point",
    }
    assert input_scale_names(stored, "e.up_proj") == {
        "activation_scale": "e.up_proj_activation_scale"
    }


@pytest.mark.parametrize(
    ("suffix", "scheme", "expected"),
    [
        ("input_scale", "fp8", {"scale": 4}), ("activation_scale", "fp8", {"scale": 4}),
        ("scale_input", "fp8", {"scale": 4}), ("input_scale", "nvfp4", {"global_scale": 4}),
        ("input_global_scale", "nvfp4", {"global_scale": 8}),
    ],
)  # fmt: skip
def test_experts_take_the_largest_multiplier(suffix, scheme, expected):
    stored = {
        f"a.{suffix}": torch.tensor([0.125, 0.5]),
        f"b.{suffix}": torch.tensor([4.0, 2.0]).half(),
    }
    assert static_input_scale(stored, ["a.weight", "b.weight"], PRESETS[scheme]) == expected


@pytest.mark.parametrize(
    ("element", "zero_point", "code"),
    [("int8", [-3, 1], 253), ("int4", [-1], 15), ("int4", [6], 6), ("int8", None, 0)],
)
def test_a_zero_point_becomes_its_twos_complement_code(element, zero_point, code):
    stored = {"input_scale": torch.tensor(0.5)}
    if zero_point:
        stored["input_zero_point"] = torch.tensor([zero_point], dtype=torch.int8)
    arguments = static_input_scale(stored, ["weight"], Scheme(element, zero_point=True))
    assert arguments == {"scale": 0.5, "zero_point": code}


@pytest.mark.parametrize(
    ("values", "message"),
    [(None, "it is missing"), ([], "it is missing"),
     *[([value], "fc.input_scale is not a positive") for value in (0.0, -0.5, math.inf, math.nan)]],
)  # fmt: skip
def test_a_missing_or_unusable_scale_is_refused(values, message):
    stored = {} if values is None else {"fc.input_scale": torch.tensor(values)}
    with pytest.raises(CheckpointError, match=message):
        static_input_scale(stored, ["fc.weight"], PRESETS["fp8"])


def test_experts_with_zero_points_of_their_own_share_a_range_that_holds_all():
    stored = {}
    for name, scale, zero_point in ("a", 2.0, -128), ("b", 1.0, 127):  # [0, 510] and [-255, 0]
        stored[f"{name}.input_scale"] = torch.tensor(scale)
        stored[f"{name}.input_zero_point"] = torch.tensor([zero_point], dtype=torch.int8)
    scheme = Scheme("int8", zero_point=True)
    arguments = static_input_scale(stored, ["a.weight", "b.weight"], scheme)
    x = torch.tensor([-255.0, 3.0, 510.0])
    assert torch.equal(quantize(x, scheme, **arguments).dequantize(), x)
