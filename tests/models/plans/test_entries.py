import dataclasses

import pytest
import torch
from helpers import SCHEMES
from networks import held_bytes, resnet
from small_runs import entry_of
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.plans.entries import (
    CachePlan,
    ConvolutionCall,
    OperatorPlan,
    as_target,
    by_module,
    caller_and_kind,
    grouped_shape,
    operator_name,
    target_name,
)
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [*SCHEMES, "bf16"], ids=str)
def test_nbytes_is_what_the_converted_model_holds(scheme):
    table, head = nn.Embedding(50, 40), nn.Linear(40, 50)
    head.weight = table.weight
    model = nn.Sequential(table, head, resnet(), nn.ConvTranspose2d(6, 4, 3, groups=2), head)
    for target in (scheme, "mxfp6", "fp16", scheme):
        skip = ["conv1"] if target == "mxfp6" else []
        plan = models.plan(model, target, embeddings=True, skip=skip)
        assert held_bytes(models.convert(model, plan)) == plan.nbytes


FP8, ROWS, UINT8, MXFP8, NVFP4 = (PRESETS[n] for n in ("fp8", "fp8_row", "uint8", "mxfp8", "nvfp4"))
STACK = {"shape": (3, 5, 96), "out_axes": (0, 1), "in_axis": 2, "batch_dims": 1}
TRANSPOSED = {"shape": (12, 5, 7), "out_axes": (1,), "in_axis": 0, "transposed_groups": 3}


@pytest.mark.parametrize(
    ("given", "target", "name"),
    [
        ("NVFP4", NVFP4, "nvfp4"),
        (ROWS, ROWS, "fp8_row"),
        (torch.float8_e4m3fn, FP8, "fp8"),
        ("int8", PRESETS["int8"], "int8"),
        ("bf16", torch.bfloat16, "bfloat16"),
        (torch.float32, torch.float32, "float32"),
    ],
)
def test_a_target_is_a_scheme_or_a_wide_float(given, target, name):
    assert as_target(given) == target and target_name(target) == name


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"held_bytes": 77}, 77),
        ({"scheme": torch.float64, "bias_values": 5, "bias_bytes": 20}, (480 + 5) * 8),
        ({"scheme": torch.float64, "bias_values": 5, "tied_to": "a"}, 5 * 8),
        ({"scheme": FP8, "bias_values": 5, "bias_bytes": 20}, 480 + 4 + 20),
        ({"scheme": FP8, "bias_bytes": 20, "tied_to": "a"}, 20),
        ({"scheme": ROWS}, 480 + 5 * 4),
        ({"scheme": db.Scheme("uint4", 32, zero_point=True)}, 240 + 15 * (4 + 1)),
        ({"scheme": NVFP4}, 240 + 30 + 4),
        ({"scheme": NVFP4, "activations": NVFP4}, 240 + 128 * 8 + 4),
        ({"scheme": NVFP4, **STACK}, 3 * (240 + 30 + 4)),
        ({"scheme": FP8, **STACK}, 3 * (480 + 4)),
        ({"scheme": ROWS, **TRANSPOSED}, 420 + 15 * 4),
        ({"scheme": FP8, "activations": FP8, "input_range": (0, 1)}, 484 + 4),
        ({"scheme": FP8, "activations": UINT8, "input_range": (0, 1)}, 484 + 5),
        ({"scheme": FP8, "activations": NVFP4, "input_range": (0, 1)}, 484 + 4),
        ({"scheme": FP8, "activations": ROWS, "input_range": (0, 1)}, 484),
        ({"scheme": FP8, "activations": FP8, "input_range": ()}, 484),
        ({"scheme": FP8, "activations": FP8}, 484),
    ],
)
def test_the_bytes_are_those_of_codes_scales_and_bias(fields, expected):
    """The weight has 5 x 96 = 480 values."""
    assert entry_of(**fields).nbytes == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"rotate": 32}, True),
        ({"rotate": 64}, False),
        ({"rotate": 128}, False),
        ({"shape": (5, 7)}, True),
        ({"rotate": 2, "shape": (4, 7)}, False),
        ({"rotate": 32, "in_axis": 0}, False),
        ({"scheme": torch.float16}, False),
        ({"shape": (5, 96, 1)}, False),
        ({"shape": (96,), "in_axis": 0}, False),
    ],
)
def test_a_quantized_matrix_takes_a_rotation_that_divides_its_inputs(fields, expected):
    assert entry_of(**{"scheme": FP8} | fields).takes_rotation is expected


@pytest.mark.parametrize(
    ("scheme", "activations", "fields", "expected"),
    [
        (MXFP8, db.Scheme("e4m3", 32, "e8m0"), {}, True),
        (PRESETS["mxfp4"], PRESETS["mxfp4"], STACK, True),
        (MXFP8, NVFP4, {}, False),
        (FP8, FP8, {}, False),
        (MXFP8, MXFP8, {"shape": (5, 96, 3)}, False),
        (MXFP8, MXFP8, {"batch_dims": 1}, False),
    ],
)
def test_scales_are_swizzled_for_block_scaled_products(scheme, activations, fields, expected):
    assert entry_of(scheme=scheme, activations=activations, **fields).is_swizzled is expected


@pytest.mark.parametrize(
    ("scheme", "groups", "shape", "axis"),
    [
        (ROWS, 3, (3, 4, 5, 7), (1, 3)),
        (ROWS, 2, (2, 6, 5, 7), (1, 3)),
        (ROWS, 1, (12, 5, 7), (0, 2)),
        (MXFP8, 3, (12, 5, 7), 0),
        (FP8, 3, (12, 5, 7), 0),
    ],
)
def test_a_transposed_convolution_holds_its_groups_apart_only_for_rows(scheme, groups, shape, axis):
    entry = entry_of(scheme=scheme, **TRANSPOSED | {"transposed_groups": groups})
    assert (entry.held_shape, entry.axis(scheme)) == (shape, axis)
    assert all(type(size) is int for size in grouped_shape((12, 5), groups))


def test_an_entry_says_what_it_is():
    entry = entry_of()
    assert (entry.tensor_name, entry.fuse, entry.held_shape) == ("fc.weight", True, (5, 96))
    assert entry_of(scheme=ROWS).held_groups == 1 and entry.nbytes == 0
    assert entry_of(scheme=torch.float16).nbytes == 960
    reasons = "Skipped".lower(), "", "tied"
    assert [entry_of(reason=reason).is_skipped for reason in reasons] == [True, False, False]
    assert entry_of(activations=FP8, input_range=()).is_static
    assert not entry_of(activations=FP8).is_static


def test_entries_are_frozen_and_take_keywords_only():
    call = ConvolutionCall(input_shape=(), stride=(), padding=(), dilation=(), groups=1)
    for entry in entry_of(), OperatorPlan(), CachePlan(), call:
        assert all(field.kw_only for field in dataclasses.fields(entry))
        with pytest.raises(dataclasses.FrozenInstanceError):
            entry.other = 1


def test_an_operator_holds_two_floats_for_each_input_and_a_cache_two_in_all():
    ranges = (0.0, 1.0), (-2.0, 3.0), (5.0, float("5"))
    operator = OperatorPlan(activations=FP8, input_ranges=ranges)
    assert (operator.nbytes, OperatorPlan(input_ranges=ranges).nbytes, CachePlan().nbytes) == (
        24,
        0,
        8,
    )
    assert operator.has_constant_input
    assert not OperatorPlan(input_ranges=ranges[:2]).has_constant_input


def test_names_are_made_and_taken_apart():
    assert operator_name("a:b.0", "add", 3) == "a:b.0:add#3"
    assert caller_and_kind("a:b.0:add#3") == ("a:b.0", "add")
    layers = {"x": entry_of(module="m"), "y": entry_of(), "z": entry_of(module="m")}
    assert by_module(layers) == {"m": ["x", "z"], "fc": ["y"]}
