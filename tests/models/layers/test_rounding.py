"""A weight is rounded along its plan's axes, under any scale that it shares."""

import copy
from unittest import mock

import pytest
import torch
from converted_models import (
    as_int8,
    entry,
    hadamard_matrix,
)
from helpers import sqnr
from networks import llama
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.layers import rounding
from dtype_bridge.tensors.rounding.gptq import HEADROOM
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.parametrize(
    ("scheme", "field", "top"), [("fp8", "scale", 448), ("nvfp4", "global_scale", 6 * 448)]
)
def test_a_group_shares_its_tensor_level_scale(scheme, field, top):
    model, names = llama(), ["q_proj", "k_proj", "v_proj"]
    trios = [[getattr(block.self_attn, name) for name in names] for block in model.model.layers]
    largest = [max(layer.weight.abs().max() for layer in trio) for trio in trios]
    models.convert(model, scheme, groups=[names])
    for trio, amax in zip(trios, largest, strict=True):
        assert {getattr(models.quantized_weight(m), field).item() for m in trio} == {
            (amax / top).item()
        }


@pytest.mark.parametrize("groups", [4, 16])
@pytest.mark.parametrize("gptq", [False, True])
def test_a_grouped_transposed_convolution_has_a_scale_for_each_output_channel(groups, gptq):
    original, x = (
        nn.ConvTranspose2d(16, 16, 4, 2, groups=groups, bias=False),
        torch.randn(2, 16, 8, 8),
    )
    sizes = torch.logspace(0, -3, groups).repeat_interleave(16 // groups)
    original.weight.data *= sizes.view(16, 1, 1, 1)
    layer = models.convert(copy.deepcopy(original), "int8_row", batches=[x] if gptq else None)
    assert min(map(sqnr, original(x).unbind(1), layer(x).unbind(1))) > 35


def test_extremes_are_the_least_and_the_greatest_value_or_zeros_if_there_is_none():
    assert rounding.extremes(torch.tensor([2.0, -3.0, 5.0])) == (-3, 5)
    assert rounding.extremes(torch.tensor([7.0])) == (7, 7)
    assert (
        rounding.extremes(torch.ones(0, 3))
        == rounding.extremes(torch.ones(3, device="meta"))
        == (0, 0)
    )


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(65505, torch.float16), (-65505, torch.float16), (1e39, PRESETS["fp8"]), (torch.nan, None)],
)
def test_a_value_beyond_the_dtype_is_refused(value, dtype):
    assert rounding.extremes(torch.tensor([-65504.0, 65504.0]), torch.float16) == (-65504, 65504)
    with pytest.raises(db.ArgumentError, match="Its weights span .* not finite in torch.float"):
        rounding.extremes(torch.tensor([value, 0.0], dtype=torch.float64), dtype)


def test_a_groups_range_covers_all_its_members_and_is_read_once():
    weights = {
        "a": torch.tensor([-5.0, 1]),
        "b": torch.tensor([-2.0, 3]),
        "c": torch.tensor([[1.0] * 4]),
    }
    layers = {
        "a": entry("fp8", group="ab"),
        "b": entry("fp8", group="ab"),
        "c": entry("nvfp4", group="rotated", rotate=4),
        "alone": entry("fp8"),
        "by rows": entry("fp8_row", group="rows"),
        "cast": entry("bf16", group="cast"),
    }
    ranges = rounding.SharedRanges(layers, weights.pop)
    assert [ranges.of(name) for name in layers] == [(-5, 3), (-5, 3), (0, 2), None, None, None]
    assert ranges.members("b") == ["a", "b"]


def test_the_member_whose_weight_is_not_finite_is_named():
    weights = {"a": torch.ones(1), "b": torch.tensor([torch.inf])}
    with pytest.raises(db.ArgumentError, match="b: Its weights span inf"):
        rounding.SharedRanges(dict.fromkeys("ab", entry("fp8", group="ab")), weights.get).of("a")


def test_a_shared_range_fixes_the_scale_and_headroom_raises_only_a_global_one():
    w = torch.randn(6, 32)
    assert rounding.rounded(w, entry("int8"), (-254.0, 1.0), headroom=True).scale == 2
    assert rounding.rounded(w, entry("nvfp4"), (0.0, 3 * 2688.0)).global_scale == 3
    assert (
        rounding.rounded(w, entry("nvfp4"), (0.0, 3 * 2688.0), headroom=True).global_scale
        == 3 * HEADROOM
    )


@pytest.mark.parametrize(("rule", "scale"), [("up", 2), ("floor", 1)])
def test_the_plans_rule_chooses_a_shared_scale(rule, scale):
    plan = entry(db.Scheme("fp4", (), "e8m0"), scale_rule=rule)
    assert rounding.rounded(torch.ones(6, 32), plan, (0.0, 7.0)).scale.float() == scale


def test_a_rotated_weight_keeps_its_dtype():
    w = torch.randn(8, 6).half()
    q = rounding.rounded(w, entry(shape=(8, 6), rotate=8, in_axis=0, out_axes=(1,)), None)
    assert q.dtype == torch.float16
    assert_close(q.dequantize(torch.float32), as_int8(hadamard_matrix(8) @ w.float(), 0))


def test_gptq_gets_the_hessian_of_the_rotated_inputs():
    w, x, rotation = torch.randn(6, 8), torch.randn(20, 8), hadamard_matrix(8)
    with mock.patch.object(rounding, "quantize", wraps=db.quantize) as quantize:
        rounding.rounded(w, entry(shape=(6, 8), rotate=8), None, x.T @ x)
    assert_close(quantize.call_args.kwargs["hessian"], (x @ rotation).T @ (x @ rotation))


@pytest.mark.parametrize("has_hessian", [False, True])
def test_each_group_of_a_transposed_convolution_is_rounded_with_its_own_inputs(has_hessian):
    w, x = torch.randn(20, 3, 2, 7), torch.randn(30, 20) @ torch.randn(20, 20)
    plan = entry(db.Scheme("int4", -1), w.shape, out_axes=(1,), in_axis=0, transposed_groups=4)
    q = rounding.rounded(w, plan, None, x.T @ x if has_hessian else None)
    for index, (group, inputs) in enumerate(zip(w.chunk(4), x.chunk(4, 1), strict=True)):
        hessian = inputs.T @ inputs if has_hessian else None
        assert_close(
            q.dequantize()[index],
            db.quantize(group, plan.scheme, (0, 2, 3), hessian=hessian).dequantize(),
        )
