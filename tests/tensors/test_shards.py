import pytest
import torch
from helpers import assert_same_quantized
from quantized_samples import varied
from torch.distributed.tensor import DTensor, Replicate, Shard

import dtype_bridge as db
from dtype_bridge.tensors import shards
from dtype_bridge.tensors.scaling import ScaleOptions
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.tensors.shards import Cuts, quantize_part, whole_extremes


@pytest.fixture
def on_each_part(monkeypatch):
    """Runs a function for each of several ranks in turn, with their all-gather played back."""

    def run(function, parts):
        sent = []

        def record(local, mesh, placements):
            sent.append(local)
            return local

        def gather(local, mesh, placements):
            axes = [placement.dim for placement in placements if placement.is_shard()]
            return torch.cat(sent, axes[0]) if axes else local

        monkeypatch.setattr(shards, "gathered", lambda tensor: tensor)
        monkeypatch.setattr(DTensor, "from_local", record)
        for part in parts:
            function(part)
        monkeypatch.setattr(DTensor, "from_local", gather)
        return [function(part) for part in parts]

    return run


def test_cuts_follow_their_axes_or_vanish():
    cuts = Cuts.of("mesh", [Shard(1), Replicate(), Shard(0)])
    assert cuts == ("mesh", (1, None, 0))
    assert cuts.moved({1: 0}) == ("mesh", (0, None, None))
    assert cuts.moved({2: 0}) is None


def test_the_extremes_of_an_uncut_tensor_are_its_own():
    assert whole_extremes(torch.tensor([[3.0, -1], [7, 2]]), None).tolist() == [-1, 7]
    assert whole_extremes(torch.tensor([[5.0]]), None).tolist() == [5, 5]
    assert whole_extremes(torch.ones(0, 3), None).tolist() == [0, 0]


@pytest.mark.parametrize("axis", [0, 1, -1, -3])
@pytest.mark.parametrize(
    "scheme",
    [
        "fp8",
        "uint8",
        "fp8_row",
        "nvfp4",
        "mxfp8",
        db.Scheme("int8", (-1, 16)),
        db.Scheme("int8", -1, zero_point=True),
    ],
    ids=str,
)
def test_each_part_gets_the_scales_of_the_whole(on_each_part, scheme, axis):
    x, scheme = varied(35, 37, 70), PRESETS.get(scheme, scheme)
    cuts = Cuts("mesh", (None, axis))
    parts = x.split([32, x.shape[axis] - 32, 0], axis)
    results = on_each_part(lambda part: quantize_part(part, scheme, cuts, ScaleOptions()), parts)
    assert torch.equal(
        torch.cat([q.dequantize() for q in results], axis), db.quantize(x, scheme).dequantize()
    )


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_have_no_say_in_the_global_scale(on_each_part, special):
    x = torch.tensor([[special, 0.125], [0.25, 0]])
    results = on_each_part(
        lambda part: quantize_part(part, PRESETS["nvfp4"], Cuts("mesh", (0,)), ScaleOptions()),
        x.split(1),
    )
    assert [q.global_scale for q in results] == [torch.tensor(0.25 / (6 * 448))] * 2


@pytest.mark.parametrize(
    ("scheme", "axis", "options"),
    [
        ("fp8", 0, {"scale": 0.5}),
        ("nvfp4", 0, {"global_scale": 0.5}),
        ("fp8_row", 0, {}),
        ("mxfp8", 1, {}),
        ("fp8", None, {}),
    ],
)
def test_scales_that_are_given_or_lie_within_a_part_need_no_other_rank(scheme, axis, options):
    x = varied(3, 32)
    q = quantize_part(x, PRESETS[scheme], Cuts("no mesh", (axis,)), ScaleOptions(**options))
    assert_same_quantized(q, db.quantize(x, scheme, **options))


def test_an_uncut_tensor_is_quantized_along_its_last_axis():
    x = varied(3, 5, 32)
    q = quantize_part(x, PRESETS["nvfp4"], None, ScaleOptions(), swizzle=True)
    assert_same_quantized(q, db.quantize(x, "nvfp4", swizzle=True))
