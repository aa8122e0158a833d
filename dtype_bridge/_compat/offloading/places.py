"""What it takes to read a module's offloaded tensors, and to replace them.

The hooks stay on throughout. New tensors for the disk go into files of our own, so the user's
files are never written to, and a change that fails has touched nothing.
"""

import atexit
import itertools
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import safetensors.torch
import torch
from torch import Tensor


class SpillFiles:
    """The files that one change of a model writes. They last until the process ends."""

    def __init__(self) -> None:
        self._folders: dict[object, Path] = {}
        self._numbers = itertools.count()

    def write(self, offload_folder: str | None, tensors: Mapping[str, Tensor]) -> Path:
        """Writes the tensors to a new file, and returns its path.

        The file is in a folder of our own within `offload_folder`, which is removed at exit.
        """
        if offload_folder not in self._folders:
            folder = tempfile.mkdtemp(prefix="dtype_bridge-", dir=offload_folder)
            self._folders[offload_folder] = Path(folder).resolve()
            atexit.register(shutil.rmtree, self._folders[offload_folder], ignore_errors=True)
        file = self._folders[offload_folder] / f"{next(self._numbers)}.safetensors"
        dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(dense, file, {"format": "pt"})
        return file

    def discard(self) -> None:
        """Deletes all the files that have been written."""
        for folder in self._folders.values():
            shutil.rmtree(folder, ignore_errors=True)


class NewTensors(NamedTuple):
    """A change to a module's own tensors."""

    values: Mapping[str, Tensor]
    buffers: Collection[str]  # Those of `values` that are no parameters.
    outdated: Collection[str]  # The module's present tensors that go, or get new values.


class StagedOffload(NamedTuple):
    """A module's new tensors, ready to be offloaded."""

    placeholders: NewTensors  # What the module holds between its calls.
    offloaded: Mapping[str, Tensor | Path]  # The values, or the file that has them.


class Place(Protocol):
    """Where one module's tensors are offloaded."""

    @property
    def is_on_disk(self) -> bool: ...

    @property
    def device(self) -> torch.device:
        """The device on which the module computes."""

    def read(self, name: str) -> Tensor:
        """Returns the values of one of the module's own tensors."""

    def stage(self, new: NewTensors, files: SpillFiles) -> StagedOffload:
        """Returns the new tensors, ready for `commit`. It leaves the module and its hook alone."""

    def finish_staging(self, files: SpillFiles) -> None:
        """Is called once every module is staged. Like `stage`, it may write to `files`."""

    def commit(self, staged: StagedOffload) -> None:
        """Is called once the module holds the placeholders. It cannot fail."""
