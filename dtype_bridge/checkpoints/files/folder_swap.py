"""Puts a finished draft in its folder, whole, and touches no file that is not the checkpoint's.

A draft is the new checkpoint while it is written. It lies in a hidden work folder, as "new", beside
the files that it has replaced, in "old". The journal there lists the renames of a swap, and exists
only until they are all done.
"""

import contextlib
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from dtype_bridge.checkpoints.files.permissions import restrict
from dtype_bridge.checkpoints.files.shards import JOURNAL, STEMS, WORK_FOLDER, is_shard
from dtype_bridge.checkpoints.reader import NOTES
from dtype_bridge.checkpoints.readers import adapters
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts.config import SIDECAR
from dtype_bridge.plumbing.interrupts import uninterrupted
from dtype_bridge.plumbing.json_files import write_whole

# Only these exact names, since an overwrite removes them.
TOKENIZER_FILES = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|chat_template|tekken|vocab)\.json"
    r"|(vocab|merges)\.txt|chat_template\.jinja|(tokenizer|spiece|sentencepiece\.bpe)\.model"
)
MORE_TEMPLATES = "additional_chat_templates"  # A folder beside a tokenizer's files.
_PROGRESS = "calibrated"


class _Move(NamedTuple):
    """A rename, with paths relative to the folder. The journal holds it as a pair."""

    source: str
    target: str


def holds_weights(name: str) -> bool:
    """Returns whether a file of this name is a checkpoint's shard or index."""
    return any(is_shard(name, stem) or name == f"{stem}.safetensors.index.json" for stem in STEMS)


def check_free(folder: Path, overwrite: bool) -> None:
    """Raises unless a checkpoint may be written to this folder.

    It may if the folder is absent, holds nothing but our work folder, or is to be overwritten.
    """
    if folder.suffix.lower() == ".gguf":
        raise CheckpointError(
            f"{folder} is named as a GGUF file, and GGUF is not written: a checkpoint is a folder "
            "of safetensors. llama.cpp's convert_hf_to_gguf.py makes GGUF from the source."
        )
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file, and a checkpoint is a folder.")
    if overwrite or not folder.exists():
        return
    if any(path.name != WORK_FOLDER for path in folder.iterdir()):
        raise CheckpointError(f"{folder} exists. To replace it, pass overwrite=True (--overwrite).")


def _weight_files(folder: Path) -> list[Path]:
    """Returns a folder's shards, with their index and the JSON files that describe them."""
    if not folder.is_dir():
        return []
    names = os.listdir(folder)
    return [folder / name for name in names if holds_weights(name) or name in (NOTES, SIDECAR)]


def _tokenizer_files(folder: Path) -> list[Path]:
    """Returns the files of a folder's tokenizer, with its further chat templates."""
    files = [path for path in folder.glob("*") if TOKENIZER_FILES.fullmatch(path.name)]
    return [*files, *(folder / MORE_TEMPLATES).glob("*.jinja")]


def _our_adapter_files(folder: Path) -> list[Path]:
    """Returns the files of the peft adapters that we wrote in a folder, but none of the user's."""
    files = []
    for adapter in adapters.listed(folder):
        adapter_folder = adapters.folder_of(folder, adapter)
        files += [adapter_folder / adapters.CONFIG, adapter_folder / adapters.WEIGHTS]
    return [file for file in files if os.path.lexists(file)]


def _replaced_files(folder: Path, new_files: list[Path]) -> set[Path]:
    """Returns the old checkpoint's files, and any others that a new file would overwrite.

    All paths are relative to `folder`.
    """
    new_weight_folders = {path.parent for path in new_files if holds_weights(path.name)}
    new_tokenizer_folders = {
        path.parent for path in new_files if TOKENIZER_FILES.fullmatch(path.name)
    }

    old_files = [folder / path for path in new_files if os.path.lexists(folder / path)]
    for subfolder in new_weight_folders:
        old_files += _weight_files(folder / subfolder)
    # A tokenizer is replaced as a whole, since a file of the old one would override the new one.
    for subfolder in new_tokenizer_folders:
        old_files += _tokenizer_files(folder / subfolder)
    old_files += _our_adapter_files(folder)
    return {file.relative_to(folder) for file in old_files}


def _arrival_order(path: Path) -> tuple[bool, bool, Path]:
    """Returns the sort key for moving files in: other files first, then shards, then the index."""
    is_shard_or_index = holds_weights(path.name)
    is_json = path.suffix == ".json"  # Of those, only the index is.
    return is_shard_or_index, is_json, path


def _successors(old: Path, new_files: list[Path]) -> list[Path]:
    """Returns the new files that take an old one's place.

    The shards may be split differently, so an old one is succeeded by every new one beside it.
    """
    if holds_weights(old.name):
        return [new for new in new_files if holds_weights(new.name) and new.parent == old.parent]
    return [old] if old in new_files else []


def _keep_private(folder: Path, draft: Path, old_files: set[Path], new_files: list[Path]) -> None:
    """Makes each new file as private as those that it replaces.

    Each of `old_files` is relative to `folder`, and each of `new_files` to `draft`.
    """
    for old in old_files:
        if not (folder / old).exists():  # A broken link has no permissions to hand on.
            continue
        for new in _successors(old, new_files):
            # It takes from the group and others what they may not do with the old file.
            restrict(draft / new, folder / old)


def _check_nothing_in_the_way(folder: Path, path: Path) -> None:
    """Raises if `path` in `folder` is a folder itself, or lies below a link or a file."""
    subfolders = [folder / parent for parent in path.parents[:-1]]  # The last parent is ".".
    is_blocked = any(subfolder.is_symlink() or subfolder.is_file() for subfolder in subfolders)
    if is_blocked or (folder / path).is_dir():
        raise CheckpointError(
            f"{folder / path} cannot be written: a folder, file or link is in the way."
        )


def _moves(folder: Path, draft: Path) -> list[_Move]:
    """Returns the renames that move the old files to the work folder, and the draft's in.

    Old weights leave first and new ones come last, so no weights lie beside another's config.

    It also makes the draft's files as private as those that they replace, warns of an adapter that
    stays, and raises if something is in a file's way.
    """
    new_files = sorted(path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
    old_files = _replaced_files(folder, new_files)
    has_adapter = (folder / adapters.CONFIG).exists()
    keeps_users_adapter = has_adapter and Path(adapters.CONFIG) not in old_files
    if keeps_users_adapter:
        message = f"{folder} keeps a peft adapter of yours, which loaders apply to the new weights."
        warnings.warn(message, stacklevel=2)
    for path in (*new_files, *old_files):
        _check_nothing_in_the_way(folder, path)
    _keep_private(folder, draft, old_files, new_files)

    leaving = sorted(old_files, key=_arrival_order, reverse=True)
    arriving = sorted(new_files, key=_arrival_order)
    moves = [_Move(source=str(path), target=f"{WORK_FOLDER}/old/{path}") for path in leaving]
    moves += [_Move(source=f"{WORK_FOLDER}/new/{path}", target=str(path)) for path in arriving]
    return moves


def _undo_unfinished_swap(folder: Path) -> None:
    """Puts back the old checkpoint, if a swap did not finish.

    It reverses each rename in the journal that was done, the last first, and deletes the journal.
    """
    journal = folder / WORK_FOLDER / JOURNAL
    if not journal.exists():
        return
    moves = json.loads(journal.read_bytes())
    for source_name, target_name in reversed(moves):
        source = folder / source_name
        target = folder / target_name
        # The journal is read from disk, so no path in it is trusted to stay in the folder.
        is_inside = all(end.parent.resolve().is_relative_to(folder) for end in (source, target))
        if not is_inside:
            continue
        was_moved = os.path.lexists(target) and not os.path.lexists(source)
        if was_moved:
            target.rename(source)
    journal.unlink()


def _swap(folder: Path, draft: Path) -> None:
    """Moves the old files out and the draft's in, and moves them back if any step fails."""
    moves = _moves(folder, draft)
    journal = folder / WORK_FOLDER / JOURNAL
    write_whole(journal, json.dumps(moves))
    try:
        for source, target in moves:
            (folder / target).parent.mkdir(parents=True, exist_ok=True)
            (folder / source).rename(folder / target)
        journal.unlink()
    finally:
        _undo_unfinished_swap(folder)  # It does nothing once the journal is gone.


@contextlib.contextmanager
def _locked(work_folder: Path, folder: Path) -> Iterator[None]:
    """Holds the lock on writing `folder`, and removes the work folder afterwards if it can.

    Raises at once if another process has the lock.

    The lock is a file in `work_folder`, which this creates. That folder stays if it holds an old
    checkpoint that was not put back, or a calibration's results.
    """
    lock = work_folder / "lock"
    busy = CheckpointError(f"Another process is writing {folder}.")
    with contextlib.ExitStack() as stack:
        # A writer that is finishing may delete the lock file and work folder during these steps.
        try:
            work_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock.touch()
            opened_lock = stack.enter_context(lock.open())
            stat_before_locking = os.fstat(opened_lock.fileno())
            stack.enter_context(filelock.FileLock(lock, timeout=0))
            was_replaced = not os.path.samestat(stat_before_locking, lock.stat())
            if was_replaced:  # A lock on a deleted file would keep nobody out.
                raise busy
        except (filelock.Timeout, FileNotFoundError, FileExistsError) as error:
            raise busy from error
        try:
            yield
        finally:
            holds_old_checkpoint = (work_folder / JOURNAL).exists()  # A swap was not undone.
            if not holds_old_checkpoint:
                _remove_draft_and_backup(work_folder)
                with contextlib.suppress(OSError):
                    lock.unlink()
                    work_folder.rmdir()


def _work_folder_beside(folder: Path) -> Path:
    return folder.parent / f".{folder.name}.partial"


def _work_folder_of(folder: Path) -> Path:
    """Returns the hidden folder for drafts: inside `folder` if that exists, and else beside it."""
    return folder / WORK_FOLDER if folder.exists() else _work_folder_beside(folder)


def _remove_draft_and_backup(work_folder: Path) -> None:
    for name in ("new", "old"):
        shutil.rmtree(work_folder / name, ignore_errors=True)


def _remove_calibration_results(folder: Path) -> None:
    """Removes a calibration's results, in the folder and beside it.

    The job may have begun before the folder was there, and so may have worked beside it.
    """
    for work_folder in _work_folder_beside(folder), folder / WORK_FOLDER:
        for results in work_folder.glob(f"{_PROGRESS}-*"):
            shutil.rmtree(results, ignore_errors=True)
        with contextlib.suppress(OSError):
            work_folder.rmdir()  # Only if it is empty, and so not locked.


def _flush_to_disk(draft: Path) -> None:
    """Waits until every file of the draft is on the disk."""
    for file in filter(Path.is_file, draft.rglob("*")):
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())


def _rename_to_new_folder(draft: Path, folder: Path) -> None:
    """Renames the draft to `folder`, which was absent. Raises if that has since been filled."""
    if folder.exists() and any(folder.iterdir()):
        raise CheckpointError(f"Something else wrote in {folder} meanwhile.")
    draft.rename(folder)


@contextlib.contextmanager
def drafting(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Gives an empty folder to write in, and puts it in place if the block ends without an error.

    A new folder appears by one rename. In one that exists, which may be a mount point, the draft is
    built inside, and then the files are swapped one by one under a journal. It also clears up after
    a run that was killed.
    """
    folder = folder.resolve()
    check_free(folder, overwrite)
    is_new = not folder.exists()
    work_folder = _work_folder_of(folder)  # Beside a new folder, and inside one that exists.
    with _locked(work_folder, folder):
        if is_new and folder.exists():
            raise CheckpointError(f"Another process has just written {folder}.")
        # What a killed run has left is undone and removed.
        _undo_unfinished_swap(folder)
        _remove_draft_and_backup(work_folder)
        check_free(folder, overwrite)  # Again, under the lock and with any old files put back.
        draft = work_folder / "new"
        draft.mkdir()
        yield draft

        _flush_to_disk(draft)  # Before it takes the old files' place.
        with uninterrupted():  # Ctrl-C waits until the end of this block.
            if is_new:
                _rename_to_new_folder(draft, folder)
            else:
                _swap(folder, draft)
            _remove_calibration_results(folder)  # They were kept only to resume a stopped run.


@contextlib.contextmanager
def keeping_progress(folder: Path, overwrite: bool, job: str) -> Iterator[Path]:
    """Gives a folder for a long job's results, which a later run of the same job finds there.

    The results of any other job are removed. So are these, once the folder is written.

    `folder` is the checkpoint's destination, which is locked meanwhile. `job` is a hash of the
    work, and becomes part of the name of the results' folder.
    """
    folder = folder.resolve()
    check_free(folder, overwrite)
    work_folder = _work_folder_of(folder)
    with _locked(work_folder, folder):
        for other in work_folder.glob(f"{_PROGRESS}-*"):
            if other.name != f"{_PROGRESS}-{job}":
                shutil.rmtree(other)
        results = work_folder / f"{_PROGRESS}-{job}"
        results.mkdir(exist_ok=True)
        try:
            yield results
        finally:
            with contextlib.suppress(OSError):
                results.rmdir()  # Only if it is empty.
