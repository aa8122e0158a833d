"""Writes into a cache with torch's operations."""

import contextlib
from unittest import mock

import dry_run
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
def test_on_the_cpu(kind):
    assert_written(new_cache(kind, 3, 8, 64), [5, 0, 2])
    assert_written(new_cache(kind, 6, 4, 80), [3, 1, -1], TABLE)


@pytest.mark.parametrize("positions", [[3, 2, 7], [-1, 5, 2**63 - 1]])
def test_nor_do_torchs_operations_where_they_cannot_check(positions):
    slots = in_torch._slots
    unchecked = mock.patch.object(in_torch, "_slots", lambda job, is_checked: slots(job, False))
    assert_written(new_cache("nvfp4", 6, 4, 32), positions, TABLE, unchecked)


@pytest.mark.parametrize("is_interpreted", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_scale_for_each_page_and_head(is_interpreted):
    cache = db.quantize(torch.randn(6, 2, 4, 32), "fp8", batch_dims=2)
    values = torch.randn(1, 2, 2, 32)
    with dry_run.triton_on("cpu") if is_interpreted else contextlib.nullcontext():
        db.write_cache(cache, values, torch.tensor([3]), TABLE[:1])
    for token, (page, slot) in enumerate([(5, 3), (0, 0)]):
        scale = cache.scale[page, :, None]
        expected = (values[0, :, token] / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        assert torch.equal(cache.data[page, :, slot].float(), expected.float())
