"""JSON files, read and written with errors that name them."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from dtype_bridge.dtypes.errors import ArgumentError

PathLike = str | os.PathLike[str]
_LARGEST = 256 << 20


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "":
        raise ArgumentError(f"A path is needed, not {path!r}.")
    return Path(os.path.expanduser(path))


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise ValueError(f"{key!r} is given twice")
    return found


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ArgumentError(f"There is no file {path}.")
    if path.stat().st_size > _LARGEST:
        raise ArgumentError(f"{path} is larger than {_LARGEST >> 20} MiB, the limit for JSON.")
    try:
        found = json.loads(path.read_bytes(), object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(found, dict):
        raise ArgumentError(f"{path} must hold a JSON object, not a {type(found).__name__}.")
    return found


def write_whole(path: Path, text: str) -> None:
    """A failure leaves the old file as it was."""
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
