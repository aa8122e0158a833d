"""What is kept in memory between calls."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dtype_bridge as db
from dtype_bridge.graphs.runtime import disk
from dtype_bridge.graphs.runtime.cache import CACHE, Shelf
from dtype_bridge.tensors.kernels.failures import warn_once


def test_the_oldest_entry_leaves_a_full_shelf():
    shelf = Shelf(3)
    assert [shelf.keep(key, key * 2) for key in "abc"] == ["aa", "bb", "cc"]
    assert list(shelf) == ["a", "b", "c"]
    shelf.keep("b", 0), shelf.keep("d", 1)
    assert shelf == {"b": 0, "c": "cc", "d": 1}


def test_a_shelf_that_is_over_its_limit_does_not_grow():
    shelf = Shelf(1)
    shelf.update(a=0, b=0, c=0)
    shelf.keep("d", 0)
    assert list(shelf) == ["b", "c", "d"]


def test_forgetting_empties_each_shelf_and_repeats_warnings_but_keeps_the_counts(empty_cache):
    shelves = [*CACHE.calls, *CACHE.choices, CACHE.kernels, CACHE.kernel_names, CACHE.faults]
    CACHE.counts["compiled"] = 3
    for _ in range(2):
        for shelf in shelves:
            shelf.keep("key", "value")
        with pytest.warns(UserWarning, match="once"):
            warn_once("key", "once", UserWarning)
        CACHE.forget()
        assert not any(shelves) and CACHE.counts["compiled"] == 3


def test_the_info_counts_what_is_on_disk_and_in_memory_until_it_is_cleared(
    empty_cache, monkeypatch
):
    monkeypatch.setenv("DTYPE_BRIDGE_CACHE_BYTES", "9000")
    disk.write("one", {}), disk.write("two", {}, b"code")
    for key in range(5):
        CACHE.choices[key % 2].keep(key, None)
    CACHE.counts.update(compiled=7, loaded=11)
    files = list(empty_cache.glob("*/*"))
    nbytes = sum(len(file.read_bytes()) for file in files)
    assert db.cache_info() == (empty_cache, 2, nbytes, 9000, 5, 7, 11)
    files[0].unlink(), files[1].write_bytes(b"1")
    db.clear_cache()
    assert db.cache_info() == (empty_cache, 0, 0, 9000, 0, 0, 0)


def test_memory_is_bounded_serves_threads_and_keeps_a_gpus_kernels(empty_cache, monkeypatch):
    monkeypatch.setattr(CACHE.calls[False], "limit", 50)
    monkeypatch.setattr(CACHE.choices[False], "limit", 50)
    CACHE.choices[True].keep("tuned", "a GPU's kernel")
    sizes = [n // 2 + 1 for n in range(300)]
    sums = ThreadPoolExecutor(8).map(lambda n: db.matmul(torch.ones(n), torch.ones(n)), sizes)
    assert list(sums) == sizes
    assert len(CACHE.calls[False]) == len(CACHE.choices[False]) == 50
    assert "tuned" in CACHE.choices[True]
