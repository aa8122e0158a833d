"""What routes share."""

import dataclasses

import pytest
import torch
from cases import meta
from operator_calls import problem_of, recording_arithmetic

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import (
    Candidate,
    Fusion,
    RunWithShortcut,
    Upcast,
    computed_with,
    fusion_of,
    why_emulated,
    why_native,
)

X = torch.arange(6.0).view(2, 3)


def test_a_route_that_supplies_the_products_leaves_the_rest_to_the_operator():
    call, (arithmetic, asked) = call_of(db.linear, X, -X, X[0, :2], "relu"), recording_arithmetic()
    problem = Problem.of(*call[:3])
    run = computed_with({problem: arithmetic}.__getitem__)(problem)
    torch.testing.assert_close(run(call.operands, None), [(X @ -X.mT + X[0, :2]).relu()])
    assert len(asked) == 1


def test_a_product_is_the_whole_problem_if_only_its_bias_follows():
    assert fusion_of(problem_of(db.linear, X, X, X[0, :2])) is Fusion.WHOLE
    assert fusion_of(problem_of(db.linear, X, X, activation="relu")) is Fusion.PRODUCTS


def test_upcasts_and_fusions_rise_from_the_best_which_is_false():
    assert not Upcast.NONE and Upcast.NONE < Upcast.IN_REGISTERS < Upcast.IN_MEMORY
    assert not Fusion.WHOLE and Fusion.WHOLE < Fusion.PRODUCTS < Fusion.LAST_RESORT


def test_a_candidate_claims_nothing_by_default():
    candidate = Candidate("name", Upcast.NONE, Fusion.WHOLE, "", list)
    assert not (candidate.needs_real_gpu or candidate.is_proven or candidate.leaves_gpu_idle)


def test_a_run_with_a_shortcut_is_still_a_run():
    run = RunWithShortcut(lambda operands, out: [out, *operands], list)
    assert run((1, 2), 3) == [3, 1, 2]
    with pytest.raises(dataclasses.FrozenInstanceError):
        run.run = None


@pytest.mark.parametrize(
    ("kinds", "cause", "dtype"),
    [
        (["nvfp4", "nvfp4"], "This GPU has no kernel for this product of nvfp4", "bfloat16"),
        (
            ["fp8", "int8", "mxfp8"],
            "This GPU has no kernel for this product of fp8 by int8",
            "bfloat16",
        ),
        ([torch.float16, "fp8"], "No tensor core multiplies float16 by fp8", "float16"),
    ],
)
def test_a_reason_names_the_first_two_factors_and_their_upcast(kinds, cause, dtype):
    reason = why_emulated([meta(kind, 2, 32) for kind in kinds])
    assert reason == f"{cause}, so quantized operands are upcast to {dtype}."
    assert why_native(dtype) == f"The GPU multiplies in {dtype}."
