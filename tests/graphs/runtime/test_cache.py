"""What is kept in memory between calls."""

from concurrent.futures import ThreadPoolExecutor

import torch

import dtype_bridge as db
from dtype_bridge.graphs.runtime.cache import CACHE


def test_memory_is_bounded_serves_threads_and_keeps_a_cards_kernels(empty_cache, monkeypatch):
    monkeypatch.setattr(CACHE.calls[False], "limit", 50)
    monkeypatch.setattr(CACHE.choices[False], "limit", 50)
    CACHE.choices[True].keep("tuned", "a GPU's kernel")
    sizes = [n // 2 + 1 for n in range(300)]
    sums = ThreadPoolExecutor(8).map(lambda n: db.matmul(torch.ones(n), torch.ones(n)), sizes)
    assert list(sums) == sizes
    assert len(CACHE.calls[False]) == len(CACHE.choices[False]) == 50
    assert "tuned" in CACHE.choices[True]
