"""The safetensors files of a checkpoint, as one set of raw tensors."""

import math
import re
import threading
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import DTypeBridgeError
from dtype_bridge.dtypes.registry import named
from dtype_bridge.models.files import read_json
from dtype_bridge.tensors.storage import FP4_PAIRS, TORCH_DTYPES

INDEX = "model.safetensors.index.json"
_MAPPED = 64 << 20  # A file is reopened after this many bytes, which lets its pages go.


class CheckpointError(DTypeBridgeError, ValueError):
    """A checkpoint is damaged, does not fit the model, or cannot express it."""


class Header(NamedTuple):
    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _open(file: Path) -> Any:
    try:
        return safetensors.safe_open(file, "pt")
    except (safetensors.SafetensorError, OSError, RuntimeError) as error:
        raise CheckpointError(
            f"{file} is truncated, unreadable or no safetensors file: {error}"
        ) from error


def _headers(file: Path) -> dict[str, Header]:
    found, handle = {}, _open(file)
    for name in handle.keys():  # noqa: SIM118
        view = handle.get_slice(name)
        record, shape = named(view.get_dtype(), "safetensors"), view.get_shape()
        if record is None or record.name not in TORCH_DTYPES:
            raise CheckpointError(f"{name} in {file} is {view.get_dtype()}, which torch lacks.")
        if len(shape) > 64 or math.prod(filter(None, shape)) >= 2**48:
            raise CheckpointError(f"{name} in {file} has the absurd shape {shape!r:.80}.")
        dtype = TORCH_DTYPES[record.name]
        if dtype == FP4_PAIRS and shape:
            shape[-1] //= 2
        found[name] = Header(file, dtype, tuple(shape))
    return found


def _indexed(index: Path) -> dict[str, Path]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(f, str) for f in places.values()):
        raise CheckpointError(f"{index} has no weight_map from names to files.")
    files = {file: index.parent / file for file in places.values()}
    for file, path in files.items():
        # Links are followed, because a Hugging Face cache is made of them.
        if PurePath(file).anchor or ".." in PurePath(file).parts:
            raise CheckpointError(f"{index} points outside its folder, to {file!r}.")
        if not path.is_file():
            raise CheckpointError(f"The shard {file}, which {index} lists, is missing.")
    return {name: files[file] for name, file in places.items()}


def _visible(folder: Path, pattern: str) -> list[Path]:
    found = sorted(p for p in folder.glob(pattern) if not p.name.startswith(".") and p.is_file())
    usual = folder / pattern.replace("*", "model")
    return [usual] if usual in found else found


def _files(path: Path) -> tuple[list[Path], dict[str, Path]]:
    """The shards, and where the index, if there is one, puts each tensor."""
    if not path.exists():
        raise CheckpointError(f"There is no file or folder {path}.")
    indexes = _visible(path, "*.safetensors.index.json") or [path] * (path.suffix == ".json")
    if len(indexes) > 1:
        raise CheckpointError(f"{path} has several indexes. Name one, such as {indexes[0]}.")
    if indexes:
        places = _indexed(indexes[0])
        return sorted(set(places.values())), places
    files = _visible(path, "*.safetensors") if path.is_dir() else [path] * path.is_file()
    if not files:
        raise CheckpointError(f"{path} holds no .safetensors file. Pickled weights are not read.")
    counts = [re.search(r"-of-(\d+)\.safetensors$", file.name) for file in files]
    if path.is_dir() and counts[0] and len(files) < int(counts[0][1]):
        raise CheckpointError(
            f"A shard is missing: {path} has {len(files)} of {int(counts[0][1])}."
        )
    return files, {}


class Shards:
    def __init__(self, path: Path) -> None:
        files, places = _files(path)
        self.headers: dict[str, Header] = {}
        for file in files:
            for name, header in _headers(file).items():
                if (
                    places.get(name, file) == file
                    and self.headers.setdefault(name, header) != header
                ):
                    raise CheckpointError(
                        f"{name} is in both {self.headers[name].file} and {file}."
                    )
        for name in sorted(places.keys() - self.headers.keys()):
            raise CheckpointError(f"The index puts {name} in {places[name]}, which lacks it.")
        self._lock = threading.Lock()
        self._file: Path | None = None
        self._handle: Any = None
        self._served = 0

    def read(self, name: str) -> Tensor:
        """A copy, which no later change to the file can reach."""
        header = self.headers[name]
        with self._lock:
            if self._file != header.file:
                self._handle, self._served = _open(header.file), 0
            try:
                mapped = self._handle.get_tensor(name)
            except safetensors.SafetensorError as error:
                raise CheckpointError(
                    f"{name} cannot be read from {header.file}: {error}"
                ) from error
            self._served += header.nbytes
            self._file = header.file if self._served < _MAPPED else None
            self._handle = self._handle if self._file else None
        if (mapped.dtype, mapped.shape) != (header.dtype, header.shape):
            raise CheckpointError(f"{header.file} has changed since it was opened.")
        tensor: Tensor = mapped.view(torch.uint8) if header.dtype.itemsize == 1 else mapped
        return tensor.clone().view(header.dtype)

    def placeholder(self, name: str) -> Tensor:
        header = self.headers[name]
        return torch.empty(header.shape, dtype=header.dtype, device="meta")

    def close(self) -> None:
        with self._lock:
            self._file = self._handle = None
