"""The cache's part on disk. Its entries are code, so only the user's own files are ever read."""

import contextlib
import hashlib
import json
import os
import stat
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from dtype_bridge.dtypes.errors import ArgumentError

_FORMAT = 1  # Part of every key, so that entries of another format are never found.
_DEFAULT_LIMIT = 256 << 20
_ENTRY = ".entry"
_DRAFT = ".draft"  # An entry that is still being written.
_CHECKSUM_BYTES = 32


class DiskEntry(NamedTuple):
    header: dict[str, Any]  # JSON.
    blob: bytes


class _CacheFile(NamedTuple):
    last_used: float
    nbytes: int
    path: Path


def root() -> Path:
    """Returns the cache's folder, which need not exist."""
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dtype_bridge")
    folder = os.environ.get("DTYPE_BRIDGE_CACHE") or usual
    return Path(os.path.abspath(os.path.expanduser(folder)))


def limit() -> int:
    """Returns the most bytes that the entries may take. A malformed setting is an ArgumentError."""
    given = os.environ.get("DTYPE_BRIDGE_CACHE_BYTES", "").strip() or str(_DEFAULT_LIMIT)
    if not given.isdecimal():
        raise ArgumentError(f"DTYPE_BRIDGE_CACHE_BYTES is a whole number of bytes, not {given!r}.")
    return int(given)


def _folder() -> Path:
    # A folder for each user lets several users name the same root.
    return root() / f"kernels-{os.getuid()}"


def _is_private(status: os.stat_result) -> bool:
    """Returns whether a file or folder is the user's own, and nobody else may write to it."""
    others_may_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid == os.getuid() and not others_may_write


def _path(key: object) -> Path:
    """Returns the file of the entry with this key, which is named by the key's hash."""
    digest = hashlib.sha256(repr((_FORMAT, key)).encode()).hexdigest()
    return _folder() / (digest + _ENTRY)


def _checksum(path: Path, payload: bytes) -> bytes:
    """Returns a hash of an entry's name and content. cuDNN would load a damaged kernel silently."""
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read_if_private(path: Path) -> bytes | None:
    """Returns a file's content, or None if it is unreadable, or it or its folder is not private."""
    try:
        # Without O_NONBLOCK, a named pipe in the entry's place would hang the process.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if not (_is_private(status) and _is_private(path.parent.stat())):
                return None
            # A file over the limit is cut short, and so fails its checksum.
            return file.read(min(status.st_size, limit()))
    except OSError:
        return None


def read(key: object) -> DiskEntry | None:
    """Returns an entry, or None if it is missing, damaged or not the user's own."""
    path = _path(key)
    content = _read_if_private(path)
    if content is None:
        return None
    # A file is a checksum, then the compressed payload: a line of JSON, and the blob after it.
    checksum = content[:_CHECKSUM_BYTES]
    payload = content[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Entries leave in the order of their last use.
    header, _, blob = zlib.decompress(payload).partition(b"\n")
    return DiskEntry(json.loads(header), blob)


def write(key: object, header: dict[str, Any], blob: bytes = b"") -> None:
    """Stores an entry, which appears whole, by a rename. A failure to write it is ignored.

    It then trims the cache to its limit. Nothing is written to a folder that is not private.
    """
    path = _path(key)
    payload = zlib.compress(json.dumps(header).encode() + b"\n" + blob)
    with contextlib.suppress(OSError):
        root().mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700, exist_ok=True)
        if not _is_private(path.parent.stat()):
            return
        descriptor, draft = tempfile.mkstemp(suffix=_DRAFT, dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(path, payload) + payload)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)  # It is still there only if the write failed.
        trim(limit())


def _files(suffix: str) -> list[_CacheFile]:
    """Returns the files with this suffix. Another process may remove any of them at any time."""
    files = []
    with contextlib.suppress(OSError):
        for path in _folder().glob(f"*{suffix}"):
            with contextlib.suppress(OSError):
                status = path.stat()
                files.append(_CacheFile(status.st_mtime, status.st_size, path))
    return files


def sizes() -> list[int]:
    """Returns the bytes of each entry."""
    return [file.nbytes for file in _files(_ENTRY)]


def trim(max_bytes: int) -> None:
    """Removes the entries used longest ago, until the rest take at most `max_bytes`.

    It also removes drafts, or half-written entries, from over an hour ago. Their writers died.
    """
    an_hour_ago = time.time() - 3600
    expired = [draft.path for draft in _files(_DRAFT) if draft.last_used < an_hour_ago]
    running_bytes = 0
    for file in sorted(_files(_ENTRY), reverse=True):  # The most recently used first.
        running_bytes += max(file.nbytes, 1)  # So that a limit of 0 removes empty files too.
        if running_bytes > max_bytes:
            expired.append(file.path)
    for path in expired:
        with contextlib.suppress(OSError):
            path.unlink()
