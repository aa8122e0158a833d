"""JSON files, read and written with errors that name them."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from dtype_bridge.dtypes.errors import ArgumentError

PathLike = str | os.PathLike[str]
_MAX_BYTES = 256 << 20


def as_path(path: PathLike) -> Path:
    """Returns a user's path with `~` expanded, and refuses an empty string or another type."""
    if not isinstance(path, str | os.PathLike) or path == "":
        raise ArgumentError(f"A path is needed, not {path!r}.")
    return Path(os.path.expanduser(path))


def _refuse_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns a JSON object as a dict. A key may be repeated only with the same value."""
    content: dict[str, Any] = {}
    for key, value in pairs:
        first = content.setdefault(key, value)
        if first is not value and first != value:  # `is` lets NaN pass, which equals nothing.
            raise ValueError(f"{key!r} is given twice")
    return content


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file. One that is absent, huge or invalid is refused."""
    if not path.is_file():
        raise ArgumentError(f"There is no file {path}.")
    if path.stat().st_size > _MAX_BYTES:
        raise ArgumentError(f"{path} is larger than {_MAX_BYTES >> 20} MiB, the limit for JSON.")
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_refuse_conflicts)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ArgumentError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def write_whole(path: Path, text: str) -> None:
    """Writes the file atomically: a failure leaves the old file as it was."""
    path = path.resolve()  # So that a symbolic link is written through, and not replaced.
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        draft.write_text(text, encoding="utf-8")
        if path.is_file():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:  # The error should name the file, and not its draft.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
