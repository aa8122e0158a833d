"""What is kept on disk between processes."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import dtype_bridge as db
from dtype_bridge.graphs.runtime import disk


def entries(folder):
    return sorted(folder.glob("*/*.entry"))


def test_entries_are_private_and_those_that_others_could_write_are_not_read(empty_cache):
    disk.write("key", {"a": 1}, b"code")
    (entry,) = entries(empty_cache)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (entry, entry.parent)] == [0o600, 0o700]
    assert disk.read("key") == ({"a": 1}, b"code")
    for path in entry, entry.parent:
        mode = path.stat().st_mode
        path.chmod(mode | 0o002)
        assert disk.read("key") is None
        path.chmod(mode)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:40] + bytes([b[40] ^ 1]) + b[41:]]
)
def test_a_damaged_entry_is_a_miss(damage, empty_cache):
    disk.write("key", {}, os.urandom(100))
    (entry,) = entries(empty_cache)
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk.read("key") is None


def test_an_entry_under_another_name_is_a_miss(empty_cache):
    disk.write("one", {}, b"1"), disk.write("two", {}, b"2")
    first, second = entries(empty_cache)
    first.replace(second)
    assert disk.read("one") is disk.read("two") is None


def test_the_disk_is_bounded_and_keeps_what_was_used_last(empty_cache, monkeypatch):
    monkeypatch.setenv("DTYPE_BRIDGE_CACHE_BYTES", "3500")
    for key in range(3):
        disk.write(key, {}, os.urandom(1000))
    for entry in entries(empty_cache):
        os.utime(entry, (0, 0))
    disk.read(0), disk.read(2), disk.write(3, {}, os.urandom(1000))
    assert [disk.read(key) is not None for key in range(4)] == [True, False, True, True]
    info = db.cache_info()
    assert (info.folder, info.entries, info.max_bytes) == (empty_cache, 3, 3500)
    (empty_cache / "notes.txt").write_text("mine")
    db.clear_cache()
    assert db.cache_info().nbytes == 0 and (empty_cache / "notes.txt").read_text() == "mine"


def test_writers_of_one_entry_never_show_a_reader_half_of_it(empty_cache):
    def work(n):
        disk.write("key", {"n": n}, bytes([n]) * 100_000)
        facts, blob = disk.read("key")
        return blob == bytes([facts["n"]]) * 100_000

    assert all(ThreadPoolExecutor(8).map(work, range(200)))
    assert len(list(empty_cache.glob("*/*"))) == 1
