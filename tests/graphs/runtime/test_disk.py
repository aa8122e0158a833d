"""What is kept on disk between processes."""

import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from operator_calls import refusal

import dtype_bridge as db
from dtype_bridge.graphs.runtime import disk


def test_the_folder_is_the_one_named_or_else_under_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DTYPE_BRIDGE_CACHE", "~/mine/../kernels")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert disk.root() == tmp_path / "kernels"
    monkeypatch.setenv("DTYPE_BRIDGE_CACHE", "")
    assert disk.root() == tmp_path / "xdg/dtype_bridge"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert disk.root() == tmp_path / ".cache/dtype_bridge"
    disk.write("key", {})
    assert stat.S_IMODE(disk.root().stat().st_mode) == 0o700 and disk.read("key") == ({}, b"")


@pytest.mark.parametrize(("given", "limit"), [("", 256 * 1024**2), (" 0 ", 0), ("5000", 5000)])
def test_the_limit_is_256_mib_unless_it_is_given(given, limit, monkeypatch):
    monkeypatch.setenv("DTYPE_BRIDGE_CACHE_BYTES", given)
    assert disk.limit() == limit


@pytest.mark.parametrize("given", ["-1", "1e6", "5 MB"])
def test_a_limit_that_is_no_whole_number_is_refused(given, monkeypatch):
    monkeypatch.setenv("DTYPE_BRIDGE_CACHE_BYTES", given)
    with refusal(f"a whole number of bytes, not {given!r}."):
        disk.limit()


def test_a_missing_entry_is_a_miss_and_a_blob_may_hold_newlines(empty_cache):
    assert disk.read("key") is None and disk.sizes() == []
    disk.write("key", {"text": "a\nb"}, b"\n1\n")
    assert disk.read("key") == ({"text": "a\nb"}, b"\n1\n") and disk.read("other") is None


@pytest.mark.parametrize(("mode", "is_used"), [(0o755, True), (0o720, False), (0o702, False)])
def test_a_folder_that_others_can_write_is_not_used(mode, is_used, empty_cache):
    disk.write("one", {})
    entries(empty_cache)[0].parent.chmod(mode)
    disk.write("two", {})
    assert (len(entries(empty_cache)) == 2) is (disk.read("one") is not None) is is_used


@pytest.mark.parametrize("difference", [-1, 1])
def test_another_users_entry_is_a_miss(difference, empty_cache, monkeypatch):
    disk.write("key", {})
    folder, other_user = entries(empty_cache)[0].parent, os.getuid() + difference
    folder.rename(folder.with_name(f"kernels-{other_user}"))
    monkeypatch.setattr(os, "getuid", lambda: other_user)
    assert len(disk.sizes()) == 1 and disk.read("key") is None


def test_a_pipe_in_an_entrys_place_is_a_miss(empty_cache):
    disk.write("key", {})
    (entry,) = entries(empty_cache)
    entry.unlink(), os.mkfifo(entry, 0o600)
    assert disk.read("key") is None


def test_a_disk_that_cannot_be_written_is_still_read_and_keeps_no_draft(empty_cache):
    disk.write("one", {})
    refusing = mock.Mock(side_effect=PermissionError())
    with mock.patch.multiple(os, utime=refusing, replace=refusing):
        disk.write("two", {})
        assert disk.read("one") == ({}, b"") and disk.read("two") is None
    with mock.patch.object(Path, "unlink", refusing):
        disk.trim(0)
    assert len(list(empty_cache.glob("*/*"))) == 1


def files_of(empty_cache, suffix, sizes_and_ages):
    """Writes files of these sizes, last used so many seconds before the second 10000."""
    folder = empty_cache / f"kernels-{os.getuid()}"
    folder.mkdir(parents=True)
    paths = [folder / f"{number}{suffix}" for number in range(len(sizes_and_ages))]
    for path, (size, age) in zip(paths, sizes_and_ages, strict=True):
        path.write_bytes(bytes(size))
        os.utime(path, (0, 10000 - age))
    return paths


@pytest.mark.parametrize(("limit", "kept"), [(0, 0), (1, 1), (30, 1), (31, 2), (50, 2), (51, 3)])
def test_trimming_keeps_the_newest_entries_that_fit(limit, kept, empty_cache):
    paths = files_of(empty_cache, ".entry", [(0, 1), (30, 2), (20, 3)])
    disk.trim(limit)
    assert entries(empty_cache) == paths[:kept]


def test_a_draft_is_removed_after_an_hour(empty_cache):
    paths = files_of(empty_cache, ".draft", [(5, 3599), (5, 3600), (5, 3601)])
    with mock.patch.object(time, "time", return_value=10000):
        disk.trim(0)
    assert [path.exists() for path in paths] == [True, True, False]


def test_an_entry_that_vanishes_is_not_counted(empty_cache):
    (path,) = files_of(empty_cache, ".entry", [(5, 0)])
    for name in "az":
        path.with_stem(name).symlink_to(empty_cache / "gone")
    assert disk.sizes() == [5]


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
