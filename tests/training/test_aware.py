from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from families import TOKENS
from helpers import assert_same_quantized
from small_runs import entry_of
from torchao_training import distance, three_products
from training_steps import QAT, gradients, in_recipe, llama, operands

import dtype_bridge as db
from dtype_bridge import checkpoints, models, training
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.tensors.shards import Cuts
from dtype_bridge.training import aware
from dtype_bridge.training.aware import Details, forward_operands
from dtype_bridge.training.casts import Caster, Hardware


def test_quantization_aware_gradients_are_those_of_the_rounded_operands():
    x, w, dy = operands()
    left, right = (db.quantize(t, "nvfp4").dequantize() for t in (x, w))
    expected = left @ right.T, dy @ right, dy.T @ left
    assert max(map(distance, three_products(in_recipe(QAT), x, w, dy), expected)) < 1e-6


def tuned_logits(model):
    optimizer, first_loss = torch.optim.Adam(model.parameters()), model(TOKENS, labels=TOKENS).loss
    for _ in range(5):
        gradients(model)
        optimizer.step()
    output = model(TOKENS, labels=TOKENS)
    assert output.loss < 0.8 * first_loss
    return output.logits


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("inputs", "weights"), [("mxfp4", "mxfp4"), (None, "nvfp4"), (None, "int4_group")]
)
def test_quantization_aware_training_gives_a_checkpoint_with_its_forward_values(
    inputs, weights, tmp_path
):
    model = training.convert(llama(), training.Recipe(inputs, weights, None), skip="lm_head")
    logits = tuned_logits(model)
    models.convert(model, weights, activations=inputs, skip="lm_head")
    checkpoints.save(model, tmp_path / "tuned")
    torch.testing.assert_close(
        checkpoints.from_pretrained(tmp_path / "tuned")(TOKENS).logits, logits
    )
    assert "recipe" not in repr(models.restore(model))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"rotate": 32, "scale_rule": "search"}])
def test_training_for_a_calibrated_plan_keeps_its_static_scales(options, tmp_path):
    model = llama()
    plan = models.plan(model, "nvfp4", activations="nvfp4", skip="lm_head", **options)
    plan = models.calibrate(model, plan, [TOKENS])
    logits = tuned_logits(training.convert(model, plan))
    checkpoints.save(models.convert(training.restore(model), plan), tmp_path / "tuned")
    torch.testing.assert_close(
        checkpoints.from_pretrained(tmp_path / "tuned")(TOKENS).logits, logits
    )


def cast(x, w, inputs, weights, details=None, fused=(), has_block_scaling=False, cuts=None):
    caster = Caster(training.Recipe(inputs, weights, None), Hardware(True, has_block_scaling), cuts)
    return forward_operands(x, w, caster, details or Details(), fused)


def test_details_hold_the_static_scales_of_a_calibrated_entry():
    entry = entry_of(
        activations=PRESETS["uint8"], input_range=(-10, 500), scale_rule="nearest", rotate=8
    )
    details = Details.of(entry)
    assert details == ((("scale", 2), ("zero_point", 5)), "nearest", 8)
    assert details.with_unit_scales() == ((("scale", 1), ("zero_point", 1)), "nearest", 8)
    for change in (
        {"input_range": None},
        {"input_range": ()},
        {"activations": PRESETS["fp8_row"]},
        {"activations": None},
    ):
        assert Details.of(replace(entry, **change)).input_scales == ()


def test_a_static_scale_is_used_whatever_the_input():
    x, w, _ = operands(5, 32, 7)
    left, right = cast(x, w, "int8", "fp8", Details((("scale", torch.tensor(0.3)),)))
    assert_same_quantized(left, db.quantize(x, "int8", scale=0.3))
    assert_same_quantized(right, db.quantize(w, "fp8"))
    assert cast(x, w, None, "fp8")[0] is x


def test_both_operands_are_rotated_and_only_the_weight_follows_the_scale_rule():
    x, w, _ = operands(5, 64, 7, torch.bfloat16)
    left, right = cast(x, w, "mxfp4", "mxfp4", Details(scale_rule="floor", rotate=16))
    assert_same_quantized(left, db.quantize(db.hadamard(x, 16), "mxfp4"))
    assert_same_quantized(
        right, db.quantize(db.hadamard(w.float(), 16), "mxfp4", scale_rule="floor")
    )


@pytest.mark.parametrize(
    ("has_block_scaling", "inputs", "weights", "expected"),
    [
        (True, "mxfp8", "mxfp4", [True, True]),
        (True, "fp8", "mxfp4", [False, True]),
        (True, "mxfp8", "fp8", [True, False]),
        (True, None, "mxfp4", [False, False]),
        (False, "mxfp8", "mxfp4", [False, False]),
    ],
)
def test_scales_are_swizzled_for_a_block_scaled_product(
    has_block_scaling, inputs, weights, expected
):
    results = cast(*operands(5, 32, 7)[:2], inputs, weights, has_block_scaling=has_block_scaling)
    assert [getattr(result, "swizzled", False) for result in results] == expected


@pytest.mark.parametrize("largest", range(3))
@pytest.mark.parametrize(
    ("scheme", "details", "field"),
    [
        ("nvfp4", Details(scale_rule="search", rotate=16), "global_scale"),
        (db.Scheme("e4m3", (), "e8m0"), Details(scale_rule="floor"), "scale"),
    ],
)
def test_fused_weights_get_the_scale_of_all_of_them_together(scheme, details, field, largest):
    weights = torch.rand(3, 7, 32)
    weights[largest, 0, 0] = -63
    _, ours = cast(weights[0], weights[0], None, scheme, details, list(weights[1:]))
    whole = db.hadamard(weights, 16) if details.rotate else weights
    expected = db.quantize(whole.flatten(0, 1), scheme, scale_rule=details.scale_rule)
    assert getattr(ours, field).item() == getattr(expected, field).item()


@pytest.mark.parametrize(("axis", "of_input"), [(0, None), (1, Cuts("mesh", (-1,)))])
def test_the_input_is_cut_only_where_the_weights_inputs_are(axis, of_input, monkeypatch):
    monkeypatch.setattr(aware, "quantize_part", lambda x, scheme, cuts, *_: cuts)
    x, cuts = torch.ones(3, 3), Cuts("mesh", (axis,))
    assert cast(x, x, "fp8", "fp8", cuts=cuts) == (of_input, cuts)


@pytest.mark.parametrize(
    ("rotate", "values", "cuts"), [(None, 3, Cuts("mesh", (0,))), (1, 5, None)]
)
def test_a_sharded_sibling_is_gathered_only_to_be_rotated(rotate, values, cuts, monkeypatch):
    shards = mock.Mock(device_mesh="mesh", placements=[SimpleNamespace(dim=0)])
    shards.detach.return_value = shards
    shards.to_local.return_value = torch.ones(3)
    extremes = mock.Mock(return_value=torch.ones(2))
    monkeypatch.setattr(aware, "is_dtensor", lambda x: x is shards)
    monkeypatch.setattr(aware, "gathered", lambda x: torch.ones(5) if x is shards else x)
    monkeypatch.setattr(aware, "rotated", lambda x, size: x)
    monkeypatch.setattr(aware, "whole_extremes", extremes)
    aware._range_of_fused([shards], torch.ones(7), None, rotate)
    assert (len(extremes.call_args.args[0]), extremes.call_args.args[1]) == (values, cuts)
