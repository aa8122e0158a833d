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


def _torch_dtype(file: Path, name: str, stored_dtype: str) -> torch.dtype:
    """Returns torch's dtype for a tensor's in safetensors, such as "F8_E4M3", or raises."""
    number_format = named(stored_dtype, "safetensors")
    if number_format is None or number_format.name not in TORCH_DTYPES:
        raise CheckpointError(f"{name} in {file} is {stored_dtype}, which torch lacks.")
    return TORCH_DTYPES[number_format.name]


def _is_absurd(shape: list[int]) -> bool:
    """Returns whether a header's shape has more axes or elements than any real tensor."""
    nonzero_sizes = filter(None, shape)  # A size of 0 would hide the others.
    return len(shape) > _MAX_RANK or math.prod(nonzero_sizes) >= _ABSURD_NUMEL


def _headers(file: Path, handle: Any) -> dict[str, Header]:
    """Returns the header of each tensor in an open file, sorted by name.

    Raises for a dtype that torch lacks, and for an absurd shape.

    `handle` is the file as `safetensors.safe_open` returns it.
    """
    headers = {}
    bytes_that_follow = 0
    for name in reversed(handle.offset_keys()):  # From the file's last tensor to its first.
        view = handle.get_slice(name)
        dtype = _torch_dtype(file, name, view.get_dtype())
        shape = view.get_shape()
        if _is_absurd(shape):
            raise CheckpointError(f"{name} in {file} has the absurd shape {shape!r:.80}.")
        if dtype == FP4_PAIRS and shape:
            shape[-1] //= 2  # safetensors counts values where torch counts pairs.
        headers[name] = Header(file, dtype, tuple(shape), from_end=bytes_that_follow)
        bytes_that_follow += headers[name].nbytes
    return dict(sorted(headers.items()))


def _read_fp4_pairs(header: Header) -> Tensor:
    """Reads FP4, which safetensors 0.8 cannot do from a file that it has not mapped."""
    pairs = torch.empty(header.shape, dtype=torch.uint8, device="cpu")
    with header.file.open("rb") as stream:
        # `from_end` counts the bytes between the tensor's end and the file's.
        stream.seek(-header.from_end - header.nbytes, os.SEEK_END)
        stream.readinto(pairs.numpy().data)
    return pairs.view(FP4_PAIRS)


def _listed_shard(index: Path, file: str) -> Path:
    """Returns the path of a shard that an index names. Raises if it is missing or lies outside."""
    # Only the name is checked: it may not be absolute or lead upwards. A link may lead anywhere,
    # because a Hugging Face cache is made of them.
    if "\0" in file or PurePath(file).anchor or ".." in PurePath(file).parts:
        raise CheckpointError(f"{index} points outside its folder, to {file!r}.")
    path = index.parent / file
    check_link(path)
    if not path.is_file():
        raise CheckpointError(f"The shard {file}, which {index} lists, is missing.")
    return path


def _read_index(index: Path) -> dict[str, Path]:
    """Returns the shard of each tensor. Raises if the index is damaged or a shard is missing."""
    with errors_about("The index is damaged"):
        # From a tensor's name to its shard's, such as "model-00001-of-00002.safetensors".
        weight_map = read_json(index).get("weight_map") or {}
    files = weight_map.values() if isinstance(weight_map, dict) else ()
    if not files or not all(isinstance(file, str) for file in files):
        raise CheckpointError(f"{index} has no weight_map from names to files.")
    distinct_files = dict.fromkeys(files)
    path_by_file = {file: _listed_shard(index, file) for file in distinct_files}
    return {name: path_by_file[file] for name, file in weight_map.items()}


def is_shard(name: str, stem: str) -> bool:
    return bool(re.fullmatch(rf"{stem}(-\d+-of-\d+)?\.safetensors", name))


def _files_with_stem(files: list[Path], stem: str) -> list[Path]:
    """Returns those of a folder's `files` from which the weights are read, or [] if none fits.

    For the `stem` "model", that is model.safetensors or model.safetensors.index.json, as a list of
    one. If there is neither, it is all the shards, such as model-00001-of-00002.safetensors.
    """
    single = [file for file in files if file.name == f"{stem}.safetensors"]
    index = [file for file in files if file.name == f"{stem}.safetensors.index.json"]
    shards = [file for file in files if is_shard(file.name, stem)]
    # Where both are there, transformers reads the single file, and diffusers the index.
    if stem == DIFFUSERS_STEM:
        return index or single or shards
    return single or index or shards


def _index_or_shards(folder: Path) -> list[Path]:
    """Returns a folder's index as a list of one, or else its shards, or else an empty list.

    The usual names, such as model.safetensors, are looked for first. Only if there are none does
    any other index or safetensors file count. Raises if there are several such indexes.
    """
    visible = [path for path in folder.iterdir() if not path.name.startswith(".")]
    files = sorted(path for path in visible if not path.is_dir())
    for stem in STEMS:
        usual_files = _files_with_stem(files, stem)
        if usual_files:
            return usual_files
    indexes = [file for file in files if file.name.endswith(".safetensors.index.json")]
    if len(indexes) > 1:
        raise CheckpointError(f"{folder} has several indexes. Name one, such as {indexes[0]}.")
    return indexes or [file for file in files if file.suffix == ".safetensors"]


def _check_no_shard_is_missing(files: list[Path]) -> None:
    """Raises if files named like model-00001-of-00003 are fewer than their names say."""
    counts: Counter[tuple[str, int]] = Counter()  # The files found, by their stem and total.
    for file in files:
        if match := re.fullmatch(r"(?P<stem>.*)-\d+-of-(?P<total>\d{1,9})\.safetensors", file.name):
            counts[match["stem"], int(match["total"])] += 1
    for (_, total), count in counts.items():
        if count < total:
            raise CheckpointError(f"A shard is missing: {files[0].parent} has {count} of {total}.")


def _check_is_settled(path: Path) -> None:
    """Raises if a file or folder is missing, is a broken link, or is being replaced."""
    check_link(path)
    if not path.exists():
        raise CheckpointError(f"There is no file or folder {path}.")
    folder = path if path.is_dir() else path.parent
    if (folder / WORK_FOLDER / JOURNAL).exists():
        raise CheckpointError(
            f"{path} is being replaced, or its writer was killed. Writing it again mends that."
        )


def _files(path: Path) -> tuple[list[Path], dict[str, Path]]:
    """Returns the shards, and where the index, if there is one, puts each tensor.

    `path` is a folder, an index or one shard. Raises if a shard is missing, if a link is broken,
    or if the folder is being replaced.
    """
    _check_is_settled(path)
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
        _check_no_shard_is_missing(files)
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
            self._add_headers(file, weight_map)
        missing = weight_map.keys() - self.headers.keys()
        if missing:
            name = min(missing)
            raise CheckpointError(f"The index puts {name} in {weight_map[name]}, which lacks it.")
        self._lock = ForkSafeLock()
        self._open_file: Path | None = None  # One file is kept open: the last that was read.
        self._handle: Any = None

    def _add_headers(self, file: Path, weight_map: dict[str, Path]) -> None:
        """Adds a file's metadata and headers. Raises if an earlier file has one of its tensors."""
        handle = _open(file)
        self.metadata |= handle.metadata() or {}
        for name, header in _headers(file, handle).items():
            # A copy in a file other than the one that the index names is passed over.
            is_listed_elsewhere = name in weight_map and weight_map[name] != file
            if is_listed_elsewhere:
                continue
            if name in self.headers:
                raise CheckpointError(f"{name} is in both {self.headers[name].file} and {file}.")
            self.headers[name] = header

    def check_unchanged(self, file: Path) -> None:
        if _signature(file) != self._signatures[file]:
            raise CheckpointError(f"{file} has changed since it was opened. Open it again.")

    def read(self, name: str) -> Tensor:
        """Reads a stored tensor into memory of its own.

        The file is not memory-mapped, as a mapped file that shrinks kills the process. Raises if
        the file has changed since it was opened, even in the course of this read.
        """
        file = self.headers[name].file
        with self._lock:
            self.check_unchanged(file)
            if self._open_file != file:
                self._handle = _open(file)
                self._open_file = file
            try:
                if self.headers[name].dtype == FP4_PAIRS:
                    return _read_fp4_pairs(self.headers[name])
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
