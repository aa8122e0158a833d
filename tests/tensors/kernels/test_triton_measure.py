"""The kernel that finds a long run's range, interpreted, against torch's reductions."""

import math

import kernel_probes
import pytest
import torch
from helpers import assert_same_values
from kernel_jobs import (
    interpret,
)

from dtype_bridge.tensors.kernels import (
    triton_measure,
)

pytestmark = pytest.mark.slow
SIZE = 8  # The values that a program takes at a time.


def measured(x, measurers, finite_only=False, signed=False):
    """Returns the two magnitudes that each program found, as [runs, measurers, 2]."""
    runs, length = x.shape
    extremes = torch.full((runs, measurers, 2), -1, dtype=torch.int32)
    arguments = x, extremes, length, measurers, finite_only, signed, SIZE
    interpret(triton_measure.measure, *arguments, programs=runs * measurers)
    return extremes.view(torch.float32)


@pytest.mark.parametrize(
    ("length", "measurers", "signed"), [(83, 3, False), (81, 3, True), (80, 7, True), (7, 1, False)]
)
def test_the_programs_of_a_run_take_its_parts_in_turn(length, measurers, signed):
    x = torch.randn(5, length) / 8
    x[:, 0], x[1, -1], x[2, -1] = torch.arange(5), 50, -60
    found = measured(x, measurers, signed=signed)
    for measurer in range(measurers):
        share = x[:, torch.arange(length) // SIZE % measurers == measurer]
        below, above = (-share).amax(1).clamp(min=0), share.amax(1).clamp(min=0)
        if not signed:
            below, above = torch.zeros(5), share.abs().amax(1)
        assert torch.equal(found[:, measurer], torch.stack([below, above], 1))


def test_nan_and_infinity_count_unless_only_finite_values_do():
    x = torch.tensor(
        [[0.25, math.nan, -0.5], [0.25, -math.inf, -0.5], [-0.25, -0.5, -0.125], [0.25, 0.5, 0.125]]
    )
    assert measured(x, 1, finite_only=True).flatten(1).tolist() == [[0, 0.5]] * 4
    expected = torch.tensor([[0.5, math.nan], [math.inf, 0.25], [0.5, 0], [0, 0.5]])
    assert_same_values(measured(x, 1, signed=True).flatten(1), expected)


@pytest.mark.parametrize("measurers", [1, 5, 256])
def test_the_results_of_a_runs_measurers_are_joined(measurers):
    extremes = torch.randint(1, 1000, (3, measurers, 2), dtype=torch.int32)
    extremes[1, -1, 0], extremes[2, 0, 0], extremes[..., 1] = 2000, 3000, 9999
    results = torch.full((4,), -1, dtype=torch.int32)
    interpret(kernel_probes.largest_measured, extremes, results, 3, measurers, 4)
    assert results.tolist() == [extremes[0, :, 0].max(), 2000, 3000, 0]
