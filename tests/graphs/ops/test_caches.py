"""The reference's view of a cache, and the hard caches of the first-use check."""

import pytest
import torch
from cases import BF16, E4M3

import dtype_bridge as db
from dtype_bridge.graphs.ops import caches


def test_a_sequences_pages_are_joined_in_order_and_their_numbers_clamped():
    cache = db.quantize(torch.randn(7, 3, 4, 5), "fp8_row")
    pages = cache.dequantize(torch.float64)
    expected = torch.stack([torch.cat(list(pages[own]), 1) for own in ([5, 0, 2], [6, 0, 6])])
    table = torch.tensor([[5, 0, 2], [6, -3, 99]])
    torch.testing.assert_close(caches.unpaged(cache, table, torch.float64), expected)


@pytest.mark.parametrize(
    ("scheme", "axis", "count", "kept"),
    [
        ("fp8", 2, 19, 19),
        ("fp4", 3, 19, 19),
        ("fp4", 2, 19, 24),
        ("int3", 2, 24, 24),
        ("int3", 2, 25, 32),
    ],
)
def test_the_first_keys_end_at_a_whole_pack_of_codes(scheme, axis, count, kept):
    k, v = torch.randn(2, 3, 40, 8), db.quantize(torch.randn(2, 3, 40, 8), scheme, axis)
    first_k, first_v = caches.first_keys(k, v, count)
    assert torch.equal(first_k, k[:, :, :kept]) and first_k.data_ptr() == k.data_ptr()
    assert torch.equal(first_v.dequantize(), v.dequantize()[:, :, :kept])


@pytest.mark.parametrize(
    ("batch", "capacity", "lengths"),
    [
        (7, 1000, [667, 223, 133, 95, 667, 223, 0]),  # Two thirds, over 1, 3, 5 and 7.
        (2, 768, [513, 0]),
        (1, 30, [21]),
        (1, 2, [2]),
    ],
)
def test_hard_lengths_are_odd_and_the_last_of_several_is_zero(batch, capacity, lengths):
    found = caches.hard_lengths(batch, capacity)
    assert found.tolist() == lengths and found.dtype == torch.int64


def test_a_hard_block_table_deals_the_pages_out_from_the_last():
    table = caches.hard_block_table(torch.Size([3, 4]), page_count=10)
    assert table.tolist() == [[9, 6, 3, 0], [8, 5, 2, 9], [7, 4, 1, 8]]


def assert_nan_after(part, counts):
    is_unused = torch.arange(part.shape[2]) >= torch.tensor(counts)[:, None]
    assert torch.equal(part.float().isnan(), is_unused[:, None, :, None].expand(part.shape))


@pytest.mark.parametrize("dtype", [E4M3, BF16, torch.float32, torch.float64])
def test_all_past_each_length_becomes_nan(dtype):
    cache = torch.ones(3, 2, 5, 4).to(dtype)
    caches.fill_unused_with_nan(cache, torch.tensor([3, 0, 5]), None)
    assert_nan_after(cache, [3, 0, 5])


def test_a_page_keeps_what_any_sequence_uses():
    cache, table = torch.ones(6, 2, 5, 4), torch.tensor([[4, 0, 2, 5], [2, 1, 3, 3]]).int()
    caches.fill_unused_with_nan(cache, torch.tensor([16, 7]), table)
    assert_nan_after(cache, [5, 2, 5, 0, 5, 1])
    cache = torch.ones(6, 2, 5, 4)
    caches.fill_unused_with_nan(cache, torch.tensor([12, 3]), table)
    assert_nan_after(cache, [5, 0, 3, 0, 5, 0])


def test_memory_that_sequences_share_keeps_what_the_longest_uses():
    cache = torch.ones(1, 2, 5, 4).expand(3, 2, 5, 4)
    caches.fill_unused_with_nan(cache, torch.tensor([1, 3, 2]), None)
    assert_nan_after(cache, [3, 3, 3])


@pytest.mark.parametrize(
    ("scheme", "options", "spoils_codes", "spoils_scales"),
    [
        ("fp8", {}, True, False),
        ("fp8_row", {}, True, True),
        ("int8_row", {}, False, True),
        ("mxfp8", {"swizzle": True}, True, False),
        ("mxfp8", {"axis": 2}, True, False),
        (db.Scheme("fp8", 8, "e8m0"), {}, True, True),
    ],
)
def test_codes_and_scales_are_spoiled_if_they_have_a_nan_and_are_one_keys_own(
    scheme, options, spoils_codes, spoils_scales
):
    cache = db.quantize(torch.ones(2, 3, 5, 32), scheme, **options)
    caches.fill_unused_with_nan(cache, torch.tensor([3, 0]), None)
    for part, is_spoiled in (cache.data, spoils_codes), (cache.scale, spoils_scales):
        if is_spoiled:
            assert_nan_after(part, [3, 0])
        else:
            assert part.float().isfinite().all() and (part.float() != 0).any()
