"""A folder that appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from dtype_bridge.checkpoints.reader import NOTES
from dtype_bridge.checkpoints.shards import CheckpointError
from dtype_bridge.models.plans.hf_config import SIDECAR


def is_ours_to_replace(path: Path) -> bool:
    """Whether a file of an old checkpoint would contradict the new one."""
    return path.name in (NOTES, SIDECAR) or path.name.endswith(
        (".safetensors", ".safetensors.index.json")
    )


def _check_free(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file, and a checkpoint is a folder.")
    if not overwrite and folder.exists() and any(folder.iterdir()):
        raise CheckpointError(f"{folder} exists. To replace it, pass overwrite=True (--overwrite).")
    if Path.cwd().is_relative_to(folder):
        raise CheckpointError(f"{folder} holds the working directory, so it cannot be replaced.")


def _keep_others(old: Path, new: Path) -> None:
    for path in old.iterdir():
        if not is_ours_to_replace(path) and not (kept := new / path.name).exists():
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, kept, symlinks=True)
            else:
                shutil.copy2(path, kept, follow_symlinks=False)


def flush(file: Path) -> None:
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())


@contextlib.contextmanager
def drafting(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Gives a draft beside the folder, and renames it at the end. Clears a killed run's draft."""
    folder = folder.resolve()
    _check_free(folder, overwrite)
    room = folder.with_name(f".{folder.name}.partial")
    room.mkdir(parents=True, exist_ok=True)
    draft, old, lock = room / "new", room / "old", filelock.FileLock(room / "lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise CheckpointError(f"Another process is writing {folder}.") from error
    try:
        if old.exists() and not folder.exists():  # Killed between the two renames.
            old.rename(folder)
        for stale in (draft, old):
            shutil.rmtree(stale, ignore_errors=True)
        _check_free(folder, overwrite)
        draft.mkdir()
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            flush(file)
        _check_free(folder, overwrite)
        if folder.exists():
            _keep_others(folder, draft)
            folder.rename(old)
        draft.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(room, ignore_errors=True)
        lock.release()
