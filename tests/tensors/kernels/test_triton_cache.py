"""The kernel that writes new keys, interpreted, against quantizing the same values alone."""

import dry_run
import numpy as np
import pytest
import torch
from cache_writes import TABLE, assert_written, new_cache
from kernel_jobs import varied

import dtype_bridge as db
from dtype_bridge.tensors.caches import in_torch

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    monkeypatch.setattr(in_torch, "write", None)


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("fp8", 64),
        ("fp8_row", 80),
        ("fp8_group", 160),
        ("int8_row", 64),
        ("uint8", 80),
        ("int4_group", 81),
        ("mxfp8", 96),
        ("mxfp6", 78),
        ("mxfp4", 64),
        ("nvfp4", 80),
        (db.Scheme("int3", 16), 40),
        (torch.float16, 80),
        (torch.float8_e4m3fn, 20),
    ],
    ids=str,
)
def test_each_kind_of_cache_gets_its_codes_and_scales(triton_device, kind, size):
    cache = new_cache(kind, 6, 4, size)
    assert_written(cache, [3, 2, 7], TABLE, dry_run.triton_on(triton_device), triton_device)


@pytest.mark.parametrize("positions", [[6, -2, 2**40], [0, 5, -1], [8, 2**63 - 1, 7]])
def test_a_token_outside_its_sequence_is_dropped(triton_device, positions):
    cache = new_cache(torch.float32, 3, 8, 20)
    assert_written(cache, positions, None, dry_run.triton_on(triton_device), triton_device)


def test_a_token_whose_page_is_outside_the_cache_is_dropped(triton_device):
    table = torch.tensor([[4, 7, 0], [1, -1, 5], [3, 2, 6]])
    cache = new_cache(torch.float32, 7, 5, 20)
    assert_written(cache, [9, 8, 13], table, dry_run.triton_on(triton_device), triton_device)


@pytest.mark.parametrize("batch_dims", [1, 2])
def test_each_page_or_each_of_its_heads_has_its_own_scale(batch_dims):
    cache = db.quantize(varied((7, 5, 4, 32)), "fp8", batch_dims=batch_dims)
    values, table = varied((2, 5, 3, 32)), torch.tensor([[5, 0], [2, 6]])
    expected = cache.data.float()
    with dry_run.triton_on("cpu"):
        db.write_cache(cache, values, torch.tensor([3, 2]), table)
    places = [(5, 3), (0, 0), (0, 1)], [(2, 2), (2, 3), (6, 0)]
    for entry, token in np.ndindex(2, 3):
        page, slot = places[entry][token]
        scaled = values[entry, :, token] / cache.scale[page].reshape(-1, 1)
        expected[page, :, slot] = scaled.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(cache.data.float(), expected)
