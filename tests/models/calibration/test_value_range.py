import math

import pytest
import torch

from dtype_bridge.models.calibration.value_range import ValueRange


def seen(*batches, percentile=None):
    values = ValueRange(percentile)
    for batch in batches:
        values.observe(torch.as_tensor(batch))
    return values


def outer_edge(value):
    """Returns the float32 just short of the next bfloat16 away from zero."""
    start = torch.tensor(value, dtype=torch.bfloat16)
    return torch.nextafter(start, 2 * start).float().nextafter(torch.tensor(0.0)).item()


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        ([[3.0, 5.0], [4.0, 7.0], [], [6.0]], (3, 7)),
        ([[-3.0], [-5.0]], (-5, -3)),
        ([[2.5]], (2.5, 2.5)),
        ([[]], (0, 0)),
    ],
)
def test_the_range_spans_all_batches(batches, expected):
    assert seen(*batches).range() == expected


@pytest.mark.parametrize("percentile", [None, 99])
def test_with_no_values_the_range_is_zero_and_finite(percentile):
    assert seen(percentile=percentile).range() == (0, 0) and seen().is_finite


@pytest.mark.parametrize(
    ("value", "is_finite"),
    [(math.nan, False), (math.inf, False), (-math.inf, False), (1e39, False), (-1e39, False)]
    + [(sign * (2 - 2**-23) * 2**127, True) for sign in (1, -1)],
)
def test_only_what_float32_holds_is_finite(value, is_finite):
    assert seen(torch.tensor([1, value], dtype=torch.float64), [3.0]).is_finite is is_finite


def test_a_nan_widens_both_ends():
    assert seen([1.0, math.nan]).range() == (-math.inf, math.inf)


@pytest.mark.parametrize(("percentile", "tail"), [(98, 4), (97.3, 5), (99.5, 1), (60, 80)])
@pytest.mark.parametrize("first", [1, -90, -201])
def test_a_percentile_drops_each_tail_and_ends_at_the_outer_edge_of_a_bin(first, percentile, tail):
    values = [float(value) for value in range(first, first + 201) if value][:200]
    shuffled = torch.tensor(values)[torch.randperm(200)].bfloat16().view(4, 5, 10)
    expected = outer_edge(values[tail]), outer_edge(values[-1 - tail])
    assert seen(*shuffled, percentile=percentile).range() == expected


@pytest.mark.parametrize("values", [[-3.0, 1.0, 5.0], [3.0, 3.0], [-3.0, -3.0]])
def test_an_edge_never_lies_beyond_the_extremes(values):
    assert seen(values, percentile=100).range() == (values[0], values[-1])


def test_merging_adds_the_counts_and_joins_the_extremes():
    merged = seen([-7.0] + [3.0] * 4, percentile=80)
    merged.merge(seen([3.0] * 4 + [9.0], percentile=80))
    assert merged.range() == (outer_edge(3.0), outer_edge(3.0))
    assert (merged.low, merged.high) == (-7, 9)
