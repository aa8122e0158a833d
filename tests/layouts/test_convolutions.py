"""Our own layout for convolutions, which compressed-tensors cannot hold."""

import copy
import json

import pytest
import torch
from files import read_weights, shards_of
from networks import resnet
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import Scheme, checkpoints, models
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.layouts import convolutions
from dtype_bridge.layouts.config import LayerConfig
from dtype_bridge.layouts.convolutions import choice_of, description
from dtype_bridge.tensors.schemes import PRESETS


def stored_convolution(scheme, axis=1):
    q = db.quantize(torch.randn(6, 32, 3, 5), scheme, axis=axis)
    notes = json.loads(json.dumps({"convolutions": {"c.weight": description(q, None, False)}}))
    return q, convolutions.tensors("c.weight", q), notes


@pytest.mark.parametrize(
    ("scheme", "axis", "codes_shape", "suffixes"),
    [
        ("nvfp4", 1, (6, 3, 5, 16), ["", "_scale", "_global_scale"]),
        ("uint8", 1, None, ["", "_scale", "_zero_point"]),
        (Scheme("e4m3", (2, 8)), (0, 1), (6, 3, 5, 32), ["", "_scale"]),
    ],
    ids=str,
)
def test_codes_are_stored_with_their_packed_axis_last_and_read_back(
    scheme, axis, codes_shape, suffixes
):
    q, stored, notes = stored_convolution(scheme, axis)
    assert list(stored) == [f"c.weight_codes{suffix}" for suffix in suffixes]
    assert codes_shape in (None, stored["c.weight_codes"].shape)
    read = read_weights(convolutions.weights(shards_of(stored), notes), stored, q.scheme)
    assert torch.equal(read["c.weight"].dequantize(), q.dequantize())


@pytest.mark.parametrize(("activations", "static"), [(None, False), (PRESETS["uint8"], True)])
def test_a_description_gives_back_the_layers_schemes(activations, static):
    q = db.quantize(torch.randn(2, 4, 3), "int8")
    described = json.loads(json.dumps(description(q, activations, static)))
    assert choice_of(described) == LayerConfig(PRESETS["int8"], activations, static)


@pytest.mark.parametrize("described", [3, {"activations": None}])
def test_a_damaged_scheme_is_refused(described):
    with pytest.raises(CheckpointError, match="description is damaged"):
        choice_of(described)


@pytest.mark.parametrize("described", [{}, {"axis": 1, "shape": []}, {"axis": [], "shape": []}])
def test_a_damaged_axis_is_refused(described):
    q, stored, _ = stored_convolution("int8")
    found = convolutions.weights(shards_of(stored), {"convolutions": {"c.weight": described}})
    with pytest.raises(CheckpointError, match="Its description is damaged"):
        read_weights(found, stored, q.scheme)


def test_a_convolution_needs_its_codes_its_scales_and_a_description():
    _, stored, notes = stored_convolution("int8")
    assert not list(convolutions.weights(shards_of(stored), {"convolutions": ["c.weight"]}))
    for name, tensor in stored.items():
        assert not list(convolutions.weights(shards_of({name: tensor}), notes))


def test_convolutions_are_written_quantized_and_functional_operators_are_not(tmp_path):
    model, x = resnet(), torch.randn(4, 3, 12, 12)
    plan = models.calibrate(model, models.plan(model, "int8_row", activations="int8"), [x])
    expected = models.convert(copy.deepcopy(model), plan.without(*plan.operators))(x)
    with pytest.warns(UserWarning, match="operators"):
        checkpoints.save(models.convert(model, plan), tmp_path)
    assert_close(checkpoints.load(resnet(), tmp_path)(x), expected)
