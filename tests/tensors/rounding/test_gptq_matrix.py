import itertools

import ml_dtypes
import pytest
import torch
from quantized_samples import correlated_inputs
from textbook_gptq import SHRINK_FACTORS, textbook_gptq

import dtype_bridge as db
from dtype_bridge.tensors.rounding.gptq_matrix import (
    BlockScales,
    MatrixRounder,
    candidate_scales,
    damped_and_factored,
    normalized,
    reduce_in_groups,
    round_to_nearest,
)
from dtype_bridge.tensors.schemes import PRESETS


def scales(step, zero_point=0.0):
    return BlockScales(torch.tensor(step), torch.tensor(step), torch.tensor(zero_point))


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float6_e3m2fn", "float8_e4m3fn", "float8_e5m2"])
def test_floats_round_as_in_ml_dtypes_and_saturate(name):
    x = torch.randn(3000) * 2.0 ** torch.randint(-18, 18, (3000,))
    top = float(ml_dtypes.finfo(name).max)
    nearest = (x / 0.375).clamp(-top, top).numpy().astype(name).astype("float32")
    before = x.clone()
    rounded = round_to_nearest(x, scales(0.375), db.info(name))
    assert torch.equal(rounded, torch.from_numpy(nearest) * 0.375)
    assert torch.equal(x, before)


def test_integers_round_within_the_range_that_the_zero_point_leaves():
    x = torch.tensor([-9, -1.3, 0.8, 5.9, 9])
    rounded = round_to_nearest(x, scales(0.5, zero_point=3.0), db.info("uint4"))
    assert rounded.tolist() == [-1.5, -1.5, 1, 6, 6]


def candidates(low, high, scheme, global_scale=1.0):
    bounds = torch.tensor(low), torch.tensor(high)
    return candidate_scales(*bounds, PRESETS.get(scheme, scheme), torch.tensor(global_scale))


def test_float32_candidates_shrink_the_usual_scale():
    found = candidates([-21.0, -1.0], [3.0, 35.0], "int4_group")
    torch.testing.assert_close(
        found.step, torch.outer(torch.tensor(SHRINK_FACTORS), torch.tensor([3.0, 5.0]))
    )
    assert torch.equal(found.stored, found.step) and not found.zero_point.any()


def test_affine_candidates_keep_zero_in_its_place():
    found = candidates([-12.0], [33.0], db.Scheme("uint4", 8, zero_point=True))
    torch.testing.assert_close(found.step[:, 0], torch.tensor(SHRINK_FACTORS) * 3)
    assert found.zero_point[:, 0].tolist() == [4] * 8


def test_e4m3_candidates_are_the_codes_around_the_usual_one():
    # 9 / 6 / 0.75 is 2, whose code is 0x40.
    found = candidates([-9.0, -1.0], [4.0, 9.0], "nvfp4", global_scale=0.75)
    assert found.stored[0].tolist() == [0x40, 0x40]
    assert sorted(found.stored[:, 0].tolist()) == list(range(0x40 - 3, 0x40 + 8))
    assert torch.equal(found.step, found.stored.view(torch.float8_e4m3fn).float() * 0.75)


def test_a_candidate_is_never_zero_or_nan():
    found = candidates([0.0, 0.0], [1e-30, 1e9], "nvfp4")
    assert (found.stored[:, 0].min(), found.stored[:, 1].max()) == (1, 0x7E)
    assert candidates([0.0], [1e-44], "nvfp4", global_scale=1e-44).step.min() == 2.0**-126


def test_e8m0_candidates_are_the_usual_power_of_two_and_half_of_it():
    found = candidates([-1.0], [40.0], "mxfp4")
    assert (found.step.tolist(), found.stored.tolist()) == ([[8], [4]], [[130], [129]])


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float64, 1e300), (torch.float32, 1e-30), (torch.float16, 3)]
)
def test_a_hessian_is_scaled_to_1_before_it_loses_its_range(dtype, size):
    hessian = torch.tensor([[1, -3], [-3, 2]], dtype=dtype) * size
    expected = torch.tensor([[1 / 3, -1], [-1, 2 / 3]])
    torch.testing.assert_close(normalized(hessian, torch.device("cpu")), expected)


def test_a_hessian_of_zeros_counts_every_column_the_same():
    damped, upper = damped_and_factored(normalized(torch.zeros(3, 3), torch.device("cpu")))
    assert torch.equal(damped, torch.eye(3)) and torch.equal(upper, torch.eye(3))


@pytest.mark.parametrize("size", [0.25, 3])
@pytest.mark.parametrize(("coupling", "damping"), [(0.5, 0.01), (1, 0.01), (1.05, 0.1), (1.9, 1)])
def test_the_damping_is_the_least_under_which_the_hessian_factorizes(coupling, damping, size):
    # Its least eigenvalue is 1 - coupling.
    hessian = torch.tensor([[1, coupling, 0], [coupling, 1, 0], [0, 0, 1.0]])
    damped, upper = damped_and_factored(hessian * size)
    torch.testing.assert_close(damped, hessian + damping * torch.eye(3))
    assert torch.equal(upper, upper.triu())
    torch.testing.assert_close(upper.T @ upper @ damped, torch.eye(3), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "rows", [[[1, 2.1], [2.1, 1]], [[-0.5, 0], [0, -0.5]], [[0, 1.0], [1, 0]], [[0.0, 0], [0, -1]]]
)
def test_a_matrix_that_no_damping_mends_is_refused(rows):
    with pytest.raises(db.ArgumentError, match="not positive semi-definite"):
        damped_and_factored(torch.tensor(rows))


def test_each_entry_gets_the_sum_or_the_extreme_of_its_group():
    values, groups = torch.tensor([[3.0, 5, 7, 9], [1, 2, 4, 8]]), torch.tensor([1, 0, 1, 1])
    assert reduce_in_groups(values, groups, "sum").tolist() == [[19, 5, 19, 19], [13, 2, 13, 13]]
    assert reduce_in_groups(values[0], groups, "amin").tolist() == [3, 5, 3, 3]
    assert reduce_in_groups(values, None, "sum") is values


def rounded_by(weight, hessian, sizes, *, step=None, rows_per_scale=1, sweeps=2):
    groups = torch.arange(len(weight)) // rows_per_scale if rows_per_scale > 1 else None
    rounder = MatrixRounder(weight.T.clone(), hessian, db.Scheme("int4", 8), torch.ones(()), groups)
    fixed = None if step is None else scales([[step] * len(weight)], [[0.0] * len(weight)])
    for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)]):
        chosen = rounder.round_block(start, end, fixed)
        codes = rounder.weight[start:end] / chosen.stored
        torch.testing.assert_close(codes, codes.round())
    for _ in range(sweeps):
        rounder.refine()
    return rounder.weight.T


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ([5, 9, 3], {"sweeps": 0}),
        ([32, 33, 7], {}),
        ([7, 31, 40], {"rows_per_scale": 3}),
        ([45, 70, 13, 1, 20], {"sweeps": 1}),
        ([150, 3, 140], {"step": 0.375}),
    ],
    ids=str,
)
def test_it_equals_the_textbooks_loops(sizes, options):
    x = correlated_inputs(400, sum(sizes))
    weight, hessian = torch.randn(7, sum(sizes)), x.T @ x
    blocks = [block.tolist() for block in torch.arange(sum(sizes)).split(sizes)]
    expected = textbook_gptq(weight, hessian, blocks, **options)
    actual = rounded_by(weight, hessian, sizes, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_range_of_a_row_of_one_sign_reaches_to_zero(sign):
    weight = torch.tensor([[0.5], [0.75], [0.9375]]) * sign
    scheme = db.Scheme("uint4", 3, zero_point=True)
    rounder = MatrixRounder(weight.clone(), torch.eye(3), scheme, torch.ones(()), None)
    chosen = rounder.round_block(0, 3, None)
    assert (chosen.step.item(), chosen.zero_point.item()) == (1 / 16, 0 if sign > 0 else 15)
    assert torch.equal(rounder.weight, weight)
