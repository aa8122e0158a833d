"""Which rows belong to which expert."""

import math

import pytest
import torch

from dtype_bridge.graphs.ops import experts

WILD = torch.tensor([-4, 3, 1, 3, 4, 99])


def test_whatever_the_offsets_the_ends_rise_and_stay_within_the_rows():
    ends = experts.expert_ends(WILD, 7)
    assert ends.dtype == torch.int32 and ends.tolist() == [0, 3, 3, 3, 4, 7]
    assert experts.expert_edges(WILD, 7).tolist() == [0, 0, 3, 3, 3, 4, 7]


def test_only_experts_with_rows_are_listed():
    assert list(experts.each_expert(WILD, 7)) == [(1, 0, 3), (4, 3, 4), (5, 4, 7)]


def test_a_row_past_the_last_offset_has_the_number_of_experts():
    assert experts.expert_of_each_row(torch.tensor([2, 2, 3]), 5).tolist() == [0, 0, 2, 3, 3]


def test_each_expert_starts_a_tile_of_128_rows():
    counts = torch.tensor([3, 0, 128, 129, 1, 300])
    starts, places = experts.places_on_tiles(counts.cumsum(0), 563)
    assert starts.tolist() == [0, 128, 128, 256, 512, 640, 1024]
    runs = (0, 3), (128, 256), (256, 385), (512, 513), (640, 940), (1024, 1026)
    assert places.tolist() == [place for run in runs for place in range(*run)]
    assert starts.dtype == places.dtype == torch.int32


@pytest.mark.parametrize(
    ("rows", "count", "tiles"), [(3, 40, 1 + 3), (128, 5, 1 + 5), (129, 5, 2 + 5), (700, 3, 6 + 3)]
)
def test_there_is_room_for_the_rows_and_a_spare_tile_for_each_expert_with_any(rows, count, tiles):
    assert experts.tiled_height(rows, count) == 128 * tiles


def test_rows_past_the_last_end_are_cleared_in_place():
    y = torch.full((6, 3), 7.0)
    y[5] = math.nan
    assert experts.zero_unrouted_rows(y, torch.tensor([1, 2, 4])) is y
    assert y.tolist() == [[7] * 3] * 4 + [[0] * 3] * 2
