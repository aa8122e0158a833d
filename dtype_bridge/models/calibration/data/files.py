"""Finds the records in a file, a folder or a list."""

import csv
import io
import itertools
import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from torch import Tensor
from torch.utils.data import IterableDataset

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.batches import copied
from dtype_bridge.models.calibration.data.media import kind_of_file
from dtype_bridge.models.calibration.data.records import is_chat
from dtype_bridge.plumbing.json_files import as_path

_MAX_FILE_BYTES = 2 << 30
_JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_TEXT_SUFFIXES = *_JSON_SUFFIXES, ".txt", ".md", ".csv"
_METADATA = "metadata.jsonl", "metadata.csv"  # Of a folder of images or audio, as on the hub.


class Located(NamedTuple):
    """One item of the calibration data, which may name image or audio files by relative paths."""

    record: Any
    folder: Path  # Where its relative paths start.


def _text_of(path: Path) -> str:
    """Returns a file's text. Raises if it is too large, or is not UTF-8."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ArgumentError(f"{path} is larger than 2 GiB. A few megabytes of it are enough.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{path} is not UTF-8 text: {error}.") from error
    if "\0" in text:
        raise ArgumentError(f"{path} is not UTF-8 text: it holds NUL bytes.")
    return text


def _json_values(text: str, path: Path) -> list[Any]:
    """Returns the values that follow each other in the text, on one line each or on several."""
    values: list[Any] = []
    decoder = json.JSONDecoder()
    text = text.strip()
    position = 0
    try:
        while position < len(text):
            value, position = decoder.raw_decode(text, position)
            values.append(value)
            while text[position : position + 1].isspace():
                position += 1
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not valid JSONL: {error}.") from error
    return values


def _records_in_file(path: Path) -> list[Any]:
    """Returns the rows of a CSV, the values of a JSON file, or else the file as one record.

    An image gives [{"image": "cat.png"}], and a text [{"text": ...}]. A JSON file that is one array
    gives its items, unless they are the turns of one chat.
    """
    if kind := kind_of_file(path):  # "image" or "audio", by the suffix.
        return [{kind: path.name}]
    text = _text_of(path)
    if path.suffix.lower() == ".csv":
        try:
            return list(csv.DictReader(io.StringIO(text, newline="")))
        except csv.Error as error:
            raise ArgumentError(f"{path} is not valid CSV: {error}.") from error
    is_json = path.suffix.lower() in _JSON_SUFFIXES or text.lstrip().startswith('{"')
    if not is_json:
        return [{"text": text}]
    values = _json_values(text, path)
    is_one_array = len(values) == 1 and isinstance(values[0], list) and not is_chat(values[0])
    return values[0] if is_one_array else values


def _visible_files(folder: Path) -> list[Path]:
    """Returns the files at any depth, sorted, except hidden ones and those in hidden folders."""
    visible = []
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.is_file() and not is_hidden:
            visible.append(path)
    return visible


def _files_in(folder: Path) -> list[Path]:
    """Returns the folder's metadata, or else its images and audio, or else its texts.

    Hidden files do not count. Without metadata, it warns of the files that it leaves out, and
    raises if it finds none to use.
    """
    visible = _visible_files(folder)
    metadata = [path for path in visible if path.name in _METADATA]
    if metadata:
        return metadata
    media = [path for path in visible if kind_of_file(path)]
    texts = [path for path in visible if path.suffix.lower() in _TEXT_SUFFIXES]
    chosen = media or texts
    if not chosen:
        raise ArgumentError(f"{folder} holds no images, audio, text or JSONL.")
    others = sorted(set(visible) - set(chosen))
    if others:
        more = f" and {len(others) - 1} more files" if len(others) > 1 else ""
        warnings.warn(f"Calibration leaves out {others[0]}{more}.", stacklevel=2)
    return chosen


def _records_at_path(path: Path) -> list[Located]:
    """Returns the records of a file, or of the files in a folder. Raises if there is neither."""
    if not (path.is_file() or path.is_dir()):
        raise ArgumentError(f"There is no file or folder {path} to calibrate on.")
    files = _files_in(path) if path.is_dir() else [path]
    return [Located(record, file.parent) for file in files for record in _records_in_file(file)]


def _records_in_items(items: Iterable[Any], is_stream: bool) -> list[Located]:
    """Returns the records in a list or a stream, each with the folder where its paths start.

    An item that is a Path gives all the records in that file or folder. Any other item, a string
    included, is one record, and its relative paths (to an image, say) start at the working folder.
    """
    working_folder = Path()
    records = []
    for item in items:
        if isinstance(item, os.PathLike):
            records += _records_at_path(as_path(item))
        elif is_stream:  # A stream may refill the same tensors for its next item, so copy them.
            records.append(Located(copied(item), working_folder))
        else:
            records.append(Located(item, working_folder))
    return records


class _Rows:
    """A data set that is read only where it is asked for, since a row may decode an image."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Located:
        return Located(self._rows[index], Path())


def records_of(given: object, most_from_a_stream: int) -> list[Located] | _Rows:
    """Returns the records in a file, a folder, a data set, a list or a stream.

    A single tensor, dict or chat is one record. A path in a list or a stream is replaced by its
    records. At most `most_from_a_stream` items are read from a stream. Raises for anything else.
    Each record comes with the folder where its relative paths start: the working directory, unless
    it was read from a file.
    """
    if isinstance(given, str | os.PathLike):
        return _records_at_path(as_path(given))
    if isinstance(given, Tensor | numpy.ndarray | Mapping) or is_chat(given):
        return [Located(given, Path())]
    if isinstance(given, list | tuple):
        return _records_in_items(given, is_stream=False)
    is_indexed = isinstance(given, Sized) and hasattr(given, "__getitem__")
    if is_indexed and not isinstance(given, IterableDataset):
        return _Rows(given)  # A data set, whose rows are read only when they are asked for.
    if not isinstance(given, Iterable):
        raise ArgumentError(f"calibration is a file, a folder or a list, not {given!r:.80}.")
    return _records_in_items(itertools.islice(given, most_from_a_stream), is_stream=True)
