"""The safetensors files of a checkpoint, as one set of raw tensors."""

import math
import os
import re
from collections import Counter
from pathlib import Path, PurePath
from typing import Any

import safetensors
import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import CheckpointError, errors_about
from dtype_bridge.dtypes.locks import ForkSafeLock
from dtype_bridge.dtypes.registry import named
from dtype_bridge.layouts.stored import Header
from dtype_bridge.plumbing.json_files import read_json
from dtype_bridge.tensors.storage import FP4_PAIRS, TORCH_DTYPES

TRANSFORMERS_STEM = "model"
DIFFUSERS_STEM = "diffusion_pytorch_model"
STEMS = TRANSFORMERS_STEM, DIFFUSERS_STEM  # How the names of the weights' files begin.
WORK_FOLDER = ".dtype_bridge.partial"  # Inside a folder, where its next checkpoint is written.
JOURNAL = "moves.json"  # In the work folder, for as long as files are being swapped.
_MAX_RANK = 64
_ABSURD_NUMEL = 2**48


def check_link(path: Path) -> None:
    """Raises if the path is a link to nothing."""
    if path.is_symlink() and not path.exists():
        raise CheckpointError(f"{path} is a broken link, to {os.readlink(path)}.")


def _open(file: Path) -> Any:
    try:
        return safetensors.safe_open(file, "pt", backend="pread")
    except (safetensors.SafetensorError, OSError, RuntimeError) as error:
        raise CheckpointError(
            f"{file} is truncated, unreadable or no safetensors file: {error}"
        ) from error


def _signature(file: Path) -> tuple[int, ...] | None:
    """Returns what changes when a file is written or replaced, or None if it is out of reach."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _headers(file: Path, handle: Any) -> dict[str, Header]:
    """Returns the header of each tensor in an open file, sorted by name.

    Raises for a dtype that torch lacks, and for an absurd shape.

    `handle` is the file as `safetensors.safe_open` returns it.
    """
    headers = {}
    from_end = 0  # The bytes that follow a tensor, so the loop starts with the file's last.
    for name in reversed(handle.offset_keys()):
        view = handle.get_slice(name)
        # Our description of a dtype that safetensors names, such as "F8_E4M3", or None.
        dtype_format = named(view.get_dtype(), "safetensors")
        shape = view.get_shape()
        if dtype_format is None or dtype_format.name not in TORCH_DTYPES:
            raise CheckpointError(f"{name} in {file} is {view.get_dtype()}, which torch lacks.")
        nonzero_sizes = filter(None, shape)  # A size of 0 would hide the others.
        if len(shape) > _MAX_RANK or math.prod(nonzero_sizes) >= _ABSURD_NUMEL:
            raise CheckpointError(f"{name} in {file} has the absurd shape {shape!r:.80}.")
        dtype = TORCH_DTYPES[dtype_format.name]
        # torch's FP4 dtype holds two values in each element.
        if dtype == FP4_PAIRS and shape:
            shape[-1] //= 2  # safetensors counts values where torch counts pairs.
        headers[name] = Header(file, dtype, tuple(shape), from_end)
        from_end += headers[name].nbytes
    return dict(sorted(headers.items()))


def _read_pairs(header: Header) -> Tensor:
    """Reads FP4, which safetensors 0.8 cannot do from a file that it has not mapped."""
    pairs = torch.empty(header.shape, dtype=torch.uint8, device="cpu")
    with header.file.open("rb") as stream:
        stream.seek(-header.from_end - header.nbytes, os.SEEK_END)
        stream.readinto(pairs.numpy().data)
    return pairs.view(FP4_PAIRS)


def _read_index(index: Path) -> dict[str, Path]:
    """Returns the shard of each tensor. Raises if the index is damaged or a shard is missing."""
    with errors_about("The index is damaged"):
        # From a tensor's name to its shard's, such as "model-00001-of-00002.safetensors".
        weight_map = read_json(index).get("weight_map") or {}
    files = weight_map.values() if isinstance(weight_map, dict) else ()
    if not files or not all(isinstance(file, str) for file in files):
        raise CheckpointError(f"{index} has no weight_map from names to files.")
    paths = {file: index.parent / file for file in files}
    for file, path in paths.items():
        # Only the name is checked: it may not be absolute or lead upwards. A link may lead
        # anywhere, because a Hugging Face cache is made of them.
        if "\0" in file or PurePath(file).anchor or ".." in PurePath(file).parts:
            raise CheckpointError(f"{index} points outside its folder, to {file!r}.")
        check_link(path)  # It raises for a broken link.
        if not path.is_file():
            raise CheckpointError(f"The shard {file}, which {index} lists, is missing.")
    return {name: paths[file] for name, file in weight_map.items()}


def is_shard(name: str, stem: str) -> bool:
    return bool(re.fullmatch(rf"{stem}(-\d+-of-\d+)?\.safetensors", name))


def _index_or_shards(folder: Path) -> list[Path]:
    """Returns a folder's index as a list of one, or else its shards, or else an empty list.

    The usual names, such as model.safetensors, are looked for first. Only if there are none does
    any other index or safetensors file count. Raises if there are several such indexes.
    """
    visible = [path for path in folder.iterdir() if not path.name.startswith(".")]
    files = sorted(path for path in visible if not path.is_dir())
    for stem in STEMS:
        names = [f"{stem}.safetensors", f"{stem}.safetensors.index.json"]
        # Where both are there, transformers reads the single file, and diffusers the index.
        if stem == DIFFUSERS_STEM:
            names.reverse()
        for name in names:
            if folder / name in files:
                return [folder / name]
        if shards := [file for file in files if is_shard(file.name, stem)]:
            return shards
    indexes = [file for file in files if file.name.endswith(".safetensors.index.json")]
    if len(indexes) > 1:
        raise CheckpointError(f"{folder} has several indexes. Name one, such as {indexes[0]}.")
    return indexes or [file for file in files if file.suffix == ".safetensors"]


def _check_series(files: list[Path]) -> None:
    """Raises if files named like model-00001-of-00003 are fewer than their names say."""
    counts: Counter[tuple[str, int]] = Counter()  # The files found, by their stem and total.
    for file in files:
        if match := re.fullmatch(r"(?P<stem>.*)-\d+-of-(?P<total>\d{1,9})\.safetensors", file.name):
            counts[match["stem"], int(match["total"])] += 1
    for (_, total), count in counts.items():
        if count < total:
            raise CheckpointError(f"A shard is missing: {files[0].parent} has {count} of {total}.")


def _files(path: Path) -> tuple[list[Path], dict[str, Path]]:
    """Returns the shards, and where the index, if there is one, puts each tensor.

    `path` is a folder, an index or one shard. Raises if a shard is missing, if a link is broken,
    or if the folder is being replaced.
    """
    check_link(path)
    if not path.exists():
        raise CheckpointError(f"There is no file or folder {path}.")
    folder = path if path.is_dir() else path.parent
    if (folder / WORK_FOLDER / JOURNAL).exists():
        raise CheckpointError(
            f"{path} is being replaced, or its writer was killed. Writing it again mends that."
        )
    files = _index_or_shards(path) if path.is_dir() else [path]
    for file in files:
        check_link(file)
    if not files or not all(file.is_file() for file in files):
        raise CheckpointError(f"{path} holds no .safetensors file. Pickled weights are not read.")
    is_index = files[0].suffix == ".json"
    if is_index:
        weight_map = _read_index(files[0])
        return sorted(set(weight_map.values())), weight_map
    if path.is_dir():
        # With no index, names such as model-00001-of-00003 are all that shows a missing shard.
        _check_series(files)
    return files, {}


def shard_files(path: Path) -> list[Path]:
    files, _ = _files(path)
    return files


class Shards:
    """The headers of a checkpoint's files. It reads a tensor when asked, from any thread."""

    def __init__(self, path: Path) -> None:
        """Reads every file's header. Raises if a tensor is stored twice or is missing."""
        # `weight_map` has the file of each tensor, and is empty if there is no index.
        self.files, weight_map = _files(path)
        self.headers: dict[str, Header] = {}
        self.metadata: dict[str, str] = {}
        # Each file's inode, size and times, by which a later read tells that it has changed.
        self._signatures = {file: _signature(file) for file in self.files}
        for file in self.files:
            handle = _open(file)
            self.metadata |= handle.metadata() or {}
            for name, header in _headers(file, handle).items():
                is_listed_here = weight_map.get(name, file) == file
                if not is_listed_here:  # The index puts it in another file.
                    continue
                first_header = self.headers.setdefault(name, header)
                # A header names its file, so this means that an earlier file has the tensor too.
                if first_header != header:
                    raise CheckpointError(
                        f"{name} is in both {self.headers[name].file} and {file}."
                    )
        if missing := weight_map.keys() - self.headers.keys():
            name = min(missing)
            raise CheckpointError(f"The index puts {name} in {weight_map[name]}, which lacks it.")
        self._lock = ForkSafeLock()
        self._open_file: Path | None = None  # One file is kept open: the last that was read.
        self._handle: Any = None

    def check_unchanged(self, file: Path) -> None:
        if _signature(file) != self._signatures[file]:
            raise CheckpointError(f"{file} has changed since it was opened. Open it again.")

    def read(self, name: str) -> Tensor:
        """Returns a copy. The file is not mapped: a mapped file that shrinks kills the process.

        Raises if the file has changed since it was opened, even in the course of this read.
        """
        file = self.headers[name].file
        with self._lock:
            self.check_unchanged(file)
            if self._open_file != file:
                self._handle = _open(file)
                self._open_file = file
            try:
                if self.headers[name].dtype == FP4_PAIRS:
                    return _read_pairs(self.headers[name])
                return self._handle.get_tensor(name)
            except (safetensors.SafetensorError, OSError) as error:
                raise CheckpointError(f"{name} cannot be read from {file}: {error}") from error
            finally:
                self.check_unchanged(file)

    def placeholder(self, name: str) -> Tensor:
        """Returns the tensor on the meta device."""
        header = self.headers[name]
        return torch.empty(header.shape, dtype=header.dtype, device="meta")

    def close(self) -> None:
        with self._lock:
            self._open_file = None
            self._handle = None
