"""Writes a safetensors file a tensor at a time. The library's own writer needs them all at once."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import CheckpointError, errors_about
from dtype_bridge.dtypes.registry import library_type
from dtype_bridge.tensors.storage import FP4_PAIRS, as_bytes

_WORD = 8  # The bytes of the header's length, and the alignment of the data after the header.


def _header_entry(like: Tensor, offset: int) -> dict[str, Any]:
    """Returns what the header says of a tensor that begins `offset` bytes into the data."""
    dtype_name = library_type(like.dtype, "safetensors")  # Such as "BF16".
    shape = list(like.shape)
    if like.dtype == FP4_PAIRS and shape:
        shape[-1] *= 2  # safetensors counts values where torch counts pairs.
    return {"dtype": dtype_name, "shape": shape, "data_offsets": [offset, offset + like.nbytes]}


def _header(file: Path, outline: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns the file's header. The widest elements come first, so every tensor is aligned.

    `outline` has every tensor by name, and may be on the meta device. `file` is only for errors.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    widest_first = sorted(outline, key=lambda name: (-outline[name].itemsize, name))
    for name in widest_first:
        like = outline[name]
        is_reserved_name = name in header  # Only "__metadata__" can be.
        if like.layout != torch.strided or is_reserved_name:
            raise CheckpointError(f"{file.name} could not be written: it cannot hold {name}.")
        with errors_about(f"{file.name} could not be written: {name}"):
            header[name] = _header_entry(like, offset)
        offset += like.nbytes
    return header


def _encoded(header: dict[str, Any]) -> bytes:
    """Returns how the file begins: the header's length, and then its JSON padded with spaces."""
    text = json.dumps(header, separators=(",", ":")).encode()
    padding = -len(text) % _WORD
    text += b" " * padding
    return len(text).to_bytes(_WORD, "little") + text


def _raw_bytes(tensor: Tensor) -> memoryview:
    """Returns the bytes of a tensor that is not empty, in row-major order."""
    # torch may hold a conjugation or a negation as a flag, which the bytes do not show.
    # `as_bytes` views a dtype of one byte as uint8, and leaves wider ones alone.
    values = as_bytes(tensor.resolve_conj().resolve_neg()).contiguous()
    # Not reshape, which may leave a single element with a stride other than 1.
    flat = values.as_strided([values.numel()], [1])
    return flat.view(torch.uint8).numpy().data


@contextlib.contextmanager
def _naming_failures(file: Path) -> Iterator[None]:
    """Turns an OSError in the block into a CheckpointError that names the file."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{file.name} could not be written: {error}") from error


@contextlib.contextmanager
def writing(file: Path, outline: Mapping[str, Tensor]) -> Iterator[Callable[[str, Tensor], None]]:
    """Creates a safetensors file, and yields `write_tensor(name, tensor)` to fill it.

    `outline` gives the shape and dtype of every tensor by name, and may be on the meta device. It
    fixes each tensor's place in the file, so they can be written in any order.
    """
    header = _header(file, outline)
    encoded_header = _encoded(header)
    data_start = len(encoded_header)

    with _naming_failures(file), file.open("wb") as stream:

        def write_tensor(name: str, tensor: Tensor) -> None:
            like = outline[name]
            assert (tensor.shape, tensor.dtype) == (like.shape, like.dtype), name
            if tensor.numel():
                start, _end = header[name]["data_offsets"]
                stream.seek(data_start + start)
                stream.write(_raw_bytes(tensor))

        stream.write(encoded_header)
        yield write_tensor
