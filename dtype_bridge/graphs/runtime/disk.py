"""The cache's part on disk. Its entries are code, so only the user's own files are ever read."""

import contextlib
import hashlib
import json
import os
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

from dtype_bridge.dtypes.errors import ArgumentError

_FORMAT = 1  # Part of every key, so that entries of another format are never found.
_DEFAULT_LIMIT = 256 << 20
_ENTRY, _DRAFT = ".entry", ".draft"


def root() -> Path:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dtype_bridge")
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("DTYPE_BRIDGE_CACHE") or usual)))


def limit() -> int:
    given = os.environ.get("DTYPE_BRIDGE_CACHE_BYTES", "").strip() or str(_DEFAULT_LIMIT)
    if not given.isdecimal():
        raise ArgumentError(f"DTYPE_BRIDGE_CACHE_BYTES is a whole number of bytes, not {given!r}.")
    return int(given)


def _folder() -> Path:
    # A folder for each user lets several users name the same root.
    return root() / f"kernels-{os.getuid()}"


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


def _path(key: object) -> Path:
    return _folder() / (hashlib.sha256(repr((_FORMAT, key)).encode()).hexdigest() + _ENTRY)


def _checksum(path: Path, payload: bytes) -> bytes:
    """It covers the name too. cuDNN would load a damaged kernel without complaint."""
    return hashlib.sha256(path.name.encode() + payload).digest()


def read(key: object) -> tuple[dict[str, Any], bytes] | None:
    """An entry's facts and its blob. One that is damaged, or not the user's own, is a miss."""
    path = _path(key)
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if not (_is_private(status) and _is_private(path.parent.stat())):
                return None
            content = file.read(min(status.st_size, limit()))
    except OSError:
        return None
    if content[:32] != _checksum(path, content[32:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Entries leave in the order of their last use.
    facts, _, blob = zlib.decompress(content[32:]).partition(b"\n")
    return json.loads(facts), blob


def write(key: object, facts: dict[str, Any], blob: bytes = b"") -> None:
    """The entry appears whole, by a rename. If it cannot be written, it is left out."""
    path, payload = _path(key), zlib.compress(json.dumps(facts).encode() + b"\n" + blob)
    with contextlib.suppress(OSError):
        root().mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700, exist_ok=True)
        if not _is_private(path.parent.stat()):
            return
        descriptor, draft = tempfile.mkstemp(_DRAFT, dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(path, payload) + payload)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        trim(limit())


def _files(suffix: str) -> list[tuple[float, int, Path]]:
    """Each one's time of last use, bytes and path. Another process may remove any at any time."""
    found = []
    with contextlib.suppress(OSError):
        for path in _folder().glob(f"*{suffix}"):
            with contextlib.suppress(OSError):
                status = path.stat()
                found.append((status.st_mtime, status.st_size, path))
    return found


def sizes() -> list[int]:
    return [size for _, size, _ in _files(_ENTRY)]


def trim(most: int) -> None:
    """Removes the entries used longest ago, and the drafts of processes that were killed."""
    doomed = [path for when, _, path in _files(_DRAFT) if when < time.time() - 3600]
    total = 0
    for _, size, path in sorted(_files(_ENTRY), reverse=True):
        total += max(size, 1)
        doomed += [path] * (total > most)
    for path in doomed:
        with contextlib.suppress(OSError):
            path.unlink()
