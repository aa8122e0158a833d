"""The kernel that writes new keys, interpreted, against quantizing the same values alone."""

from unittest import mock

import dry_run
import pytest
import torch
from cache_writes import SCHEMES, TABLE, assert_written, new_cache

from dtype_bridge.tensors.caches import in_torch


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*SCHEMES, torch.float16, torch.float8_e4m3fn], ids=str)
def test_the_kernel_writes_nothing_outside_the_cache(triton_device, kind):
    for size, positions, table in (64, [6, -2, 2**40], None), (80, [3, 2, 7], TABLE):
        cache = new_cache(kind, *((3, 8) if table is None else (6, 4)), size)
        with mock.patch.object(in_torch, "write", None):
            assert_written(cache, positions, table, dry_run.triton_on(triton_device), triton_device)
