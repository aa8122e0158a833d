"""Writes into a cache with torch's operations."""

from unittest import mock

import pytest
import torch
from cache_writes import SCHEMES, TABLE, assert_written, new_cache

import dtype_bridge as db
from dtype_bridge.tensors.caches import in_torch


@pytest.mark.parametrize(
    "kind",
    [*SCHEMES, torch.bfloat16, torch.float8_e4m3fn, db.Scheme("uint4", 24, zero_point=True)],
    ids=str,
)
def test_each_kind_of_cache_gets_its_codes_and_scales(kind):
    assert_written(new_cache(kind, 3, 8, 64), [5, 0, 2])
    assert_written(new_cache(kind, 6, 4, 80), [3, 1, -1], TABLE)


def unchecked():
    """As on a GPU, where reading the positions would wait."""
    slots = in_torch._slots
    return mock.patch.object(in_torch, "_slots", lambda job, is_checked: slots(job, False))


@pytest.mark.parametrize("positions", [[3, 2, 7], [-1, 5, 2**63 - 1], [-2, 4, 0], [-1, 8, -3]])
def test_where_it_cannot_check_it_drops_the_tokens_outside_the_cache(positions):
    assert_written(new_cache("nvfp4", 6, 4, 32), positions, TABLE, unchecked())
    assert_written(new_cache(torch.float32, 3, 8, 5), positions, None, unchecked())


@pytest.mark.parametrize("pages", [7, 8])
def test_where_it_cannot_check_it_drops_the_tokens_of_pages_that_do_not_exist(pages):
    table = torch.tensor([[4, 7, 0], [1, -1, 5], [3, 9, 6]])
    assert_written(new_cache(torch.float32, pages, 5, 5), [9, 8, 13], table, unchecked())


def test_a_write_may_fill_a_sequence_but_not_overflow_it():
    assert_written(new_cache(torch.float32, 3, 10, 5), [0, 7, 2])
    with pytest.raises(db.ArgumentError, match="room for 10 keys.* 3 more .* position 8"):
        assert_written(new_cache(torch.float32, 3, 10, 5), [0, 8, -1])
    with pytest.raises(db.ArgumentError, match="room for 2 keys.* position 0"):
        assert_written(new_cache(torch.float32, 3, 2, 5), [0, 0, 0])


def test_sequences_that_are_skipped_need_neither_room_nor_pages():
    assert_written(new_cache(torch.float32, 3, 1, 5), [-1, -1, -1])
    assert_written(new_cache(torch.float32, 6, 4, 5), [0, -1, 0], torch.tensor([[5], [99], [1]]))
    with pytest.raises(db.ArgumentError, match="names the page 9"):
        assert_written(new_cache(torch.float32, 6, 4, 5), [-1, 2, 0], TABLE)


@pytest.mark.parametrize("batch_dims", [1, 2])
def test_each_page_or_each_of_its_heads_has_its_own_scale(batch_dims):
    cache = db.quantize(torch.randn(6, 5, 4, 32), "fp8", batch_dims=batch_dims)
    values = torch.randn(1, 5, 3, 32)
    db.write_cache(cache, values, torch.tensor([3]), TABLE[:1])
    for token, (page, slot) in enumerate([(5, 3), (0, 0), (0, 1)]):
        scaled = values[0, :, token] / cache.scale[page].reshape(-1, 1)
        expected = scaled.clamp(-448, 448).to(torch.float8_e4m3fn)
        assert torch.equal(cache.data[page, :, slot].float(), expected.float())
