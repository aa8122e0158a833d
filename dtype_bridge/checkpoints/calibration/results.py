"""What calibration has made of each block. It lies on disk until the checkpoint is written."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import torch

from dtype_bridge.layouts.stored import Value
from dtype_bridge.models.plans.entries import Range


class CalibratedBlock(NamedTuple):
    tensors: dict[str, Value]  # Those that GPTQ or smoothing made, by their stored names.
    reached: dict[str, Range | None]  # The stored weights that ran, and their inputs' ranges.
    caches: dict[str, tuple[float | None, float | None]]  # The amax of the keys and of the values.


class Results:
    """One file for each block. Only the last one that was read is mapped into memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._block_of_tensor: dict[str, str] = {}
        self._latest: tuple[str, CalibratedBlock] | None = None

    def _file(self, block: str) -> Path:
        return self._folder / f"{hashlib.sha256(block.encode()).hexdigest()[:16]}.pt"

    def has_block(self, block: str) -> bool:
        return self._file(block).exists()

    def write(self, block: str, result: CalibratedBlock) -> None:
        draft = self._file(block).with_suffix(".partial")
        with draft.open("wb") as stream:
            torch.save(tuple(result), stream)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(self._file(block))

    def read(self, block: str) -> CalibratedBlock:
        if self._latest is None or self._latest[0] != block:
            result = CalibratedBlock(*torch.load(self._file(block), weights_only=True, mmap=True))
            self._block_of_tensor |= dict.fromkeys(result.tensors, block)
            self._latest = block, result
        return self._latest[1]

    def __contains__(self, name: str) -> bool:
        """Whether a block that was read has a tensor of this stored name."""
        return name in self._block_of_tensor

    def __getitem__(self, name: str) -> Value:
        return self.read(self._block_of_tensor[name]).tensors[name]
