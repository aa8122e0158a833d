"""Puts a finished draft in its folder, whole, and touches no file that is not the checkpoint's."""

import contextlib
import json
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

from dtype_bridge.checkpoints.files.shards import JOURNAL, ROOM, STEMS, CheckpointError, is_shard
from dtype_bridge.checkpoints.hf import adapters
from dtype_bridge.checkpoints.reader import NOTES
from dtype_bridge.models.interrupts import uninterrupted
from dtype_bridge.models.json_files import write_whole
from dtype_bridge.models.plans.hf_config import SIDECAR

_Move = tuple[str, str]  # From and to, relative to the folder.


def holds_weights(name: str) -> bool:
    return any(is_shard(name, stem) or name == f"{stem}.safetensors.index.json" for stem in STEMS)


def check_free(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file, and a checkpoint is a folder.")
    if not overwrite and folder.exists() and any(path.name != ROOM for path in folder.iterdir()):
        raise CheckpointError(f"{folder} exists. To replace it, pass overwrite=True (--overwrite).")


def _moves(folder: Path, draft: Path) -> list[_Move]:
    """The old weights leave first and the new ones come last, so no mixture has weights to load."""
    new = sorted(path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
    old = {path for path in new if os.path.lexists(folder / path)}
    for part in {path.parent for path in new if holds_weights(path.name)}:
        names = os.listdir(folder / part) if (folder / part).is_dir() else []
        old |= {part / name for name in names if holds_weights(name) or name in (NOTES, SIDECAR)}
    for name in adapters.listed(folder):
        files = [adapters.folder_of(Path(), name) / f for f in (adapters.CONFIG, adapters.WEIGHTS)]
        old |= {path for path in files if os.path.lexists(folder / path)}
    if (folder / adapters.CONFIG).exists() and Path(adapters.CONFIG) not in old:
        message = f"{folder} keeps a peft adapter of yours, which loaders apply to the new weights."
        warnings.warn(message, stacklevel=2)
    for path in (*new, *old):
        parents = [folder / parent for parent in path.parents][:-1]
        if (folder / path).is_dir() or any(p.is_symlink() or p.is_file() for p in parents):
            raise CheckpointError(
                f"{folder / path} cannot be written: a folder, file or link is in the way."
            )
    for path in old.intersection(new):
        if not (folder / path).is_symlink():
            shutil.copymode(folder / path, draft / path)

    def turn(path: Path) -> tuple[bool, bool, Path]:
        return holds_weights(path.name), path.suffix == ".json", path

    leaving = [(str(p), f"{ROOM}/old/{p}") for p in sorted(old, key=turn, reverse=True)]
    return [*leaving, *[(f"{ROOM}/new/{p}", str(p)) for p in sorted(new, key=turn)]]


def _undo(folder: Path) -> None:
    """Puts back the old checkpoint, if a swap did not finish."""
    if (journal := folder / ROOM / JOURNAL).exists():
        for source, target in reversed(json.loads(journal.read_bytes())):
            ends = folder / source, folder / target
            inside = all(end.parent.resolve().is_relative_to(folder) for end in ends)
            if inside and os.path.lexists(ends[1]) and not os.path.lexists(ends[0]):
                ends[1].rename(ends[0])
        journal.unlink()


def _swap(folder: Path, draft: Path) -> None:
    moves, journal = _moves(folder, draft), folder / ROOM / JOURNAL
    write_whole(journal, json.dumps(moves))
    try:
        for source, target in moves:
            (folder / target).parent.mkdir(parents=True, exist_ok=True)
            (folder / source).rename(folder / target)
        journal.unlink()
    finally:
        _undo(folder)


@contextlib.contextmanager
def _locked(room: Path, folder: Path) -> Iterator[None]:
    lock, busy = room / "lock", CheckpointError(f"Another process is writing {folder}.")
    with contextlib.ExitStack() as stack:
        try:  # The last writer removes the room as it leaves, which may be at any point of this.
            room.mkdir(parents=True, exist_ok=True)
            lock.touch()
            before = os.fstat(stack.enter_context(lock.open()).fileno())
            stack.enter_context(filelock.FileLock(lock, timeout=0))
            if not os.path.samestat(before, lock.stat()):
                raise busy
        except (filelock.Timeout, FileNotFoundError, FileExistsError) as error:
            raise busy from error
        try:
            yield
        finally:
            if not (room / JOURNAL).exists():  # Otherwise it still holds the old checkpoint.
                _clear(room)
                with contextlib.suppress(OSError):
                    lock.unlink()
                    room.rmdir()


def _clear(room: Path) -> None:
    for name in ("new", "old"):
        shutil.rmtree(room / name, ignore_errors=True)


@contextlib.contextmanager
def drafting(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Gives an empty folder to write in. It also clears up after a run that was killed.

    A new folder appears by one rename. In one that exists, which may be a mount point, the draft is
    built inside, and then the files are swapped one by one under a journal.
    """
    folder = folder.resolve()
    check_free(folder, overwrite)
    is_new = not folder.exists()
    room = folder.with_name(f".{folder.name}.partial") if is_new else folder / ROOM
    with _locked(room, folder):
        if is_new and folder.exists():
            raise CheckpointError(f"Another process has just written {folder}.")
        _undo(folder)
        _clear(room)
        check_free(folder, overwrite)
        (draft := room / "new").mkdir()
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
        with uninterrupted():
            if not is_new:
                _swap(folder, draft)
            elif folder.exists() and any(folder.iterdir()):
                raise CheckpointError(f"Something else wrote in {folder} meanwhile.")
            else:
                draft.rename(folder)
