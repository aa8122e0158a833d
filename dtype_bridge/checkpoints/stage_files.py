"""What calibration has made of each block. It lies on disk until the checkpoint is written.

A stage is one block, or all that lies outside the blocks. `ranks.gather(work)` runs `work` on every
rank, and gives each all the results.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dtype_bridge.checkpoints.files.folder_swap import keeping_progress
from dtype_bridge.checkpoints.files.writer import OutputFolder
from dtype_bridge.plumbing.ranks import Ranks


class StageFiles:
    """One file for each stage, which the first rank writes. The last one read stays mapped."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self._folder = folder
        self._ranks = ranks
        self._latest: tuple[str, tuple[Any, ...]] | None = None  # A stage and its result.

    def _file(self, stage: str) -> Path:
        """Returns the stage's file. It is named by a hash, so that any stage name is safe."""
        return self._folder / f"{hashlib.sha256(stage.encode()).hexdigest()[:16]}.pt"

    def __contains__(self, stage: str) -> bool:
        """Returns whether every rank sees the stage's file. All ranks must ask together."""
        return all(self._ranks.gather(self._file(stage).exists))

    def _write(self, stage: str, result: tuple[Any, ...]) -> None:
        """Writes a stage's file on the first rank. It is there whole or not at all."""
        if self._ranks.rank != 0:
            return
        draft = self._file(stage).with_suffix(".partial")
        with draft.open("wb") as stream:
            torch.save(tuple(result), stream)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(self._file(stage))

    def __setitem__(self, stage: str, result: tuple[Any, ...]) -> None:
        """Has the first rank write the result. The others wait for it, and fail if it fails."""
        self._ranks.gather(lambda: self._write(stage, result))

    def __getitem__(self, stage: str) -> tuple[Any, ...]:
        """Returns a stage's result, memory-mapped. The last one that was read is cached."""
        if self._latest is None or self._latest[0] != stage:
            fields = torch.load(self._file(stage), "cpu", weights_only=True, mmap=True)
            self._latest = stage, fields
        return self._latest[1]


@contextlib.contextmanager
def stage_files(output: OutputFolder, ranks: Ranks, digest: str) -> Iterator[StageFiles]:
    """Yields the store for a calibration's results, with any that an earlier run of it has saved.

    `digest` is a hash that identifies the calibration, and the results of any other are removed.
    The files are in a hidden work folder of `output`, which the first rank keeps locked meanwhile.
    Every rank has to make the call, with the same digest.
    """
    ranks.check_same_job((digest, output.folder.resolve()))
    with contextlib.ExitStack() as stack:

        def folder_for_all() -> Path | None:
            if ranks.rank != 0:
                return None
            return stack.enter_context(keeping_progress(output.folder, output.overwrite, digest))

        folder = ranks.gather(folder_for_all)[0]  # Every rank gets the first rank's folder.
        assert folder is not None
        yield StageFiles(folder, ranks)
