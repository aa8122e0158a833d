"""Reads an image or a recording, from a file or as data sets hold one."""

import base64
import contextlib
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy
from numpy.typing import NDArray
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, MissingLibraryError
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.plumbing.json_files import as_path

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"}
)
AUDIO_SUFFIXES = frozenset({".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif"})
Waveform = NDArray[numpy.float32]


class Media(NamedTuple):
    """An image or a recording that is not read yet."""

    kind: Literal["image", "audio"]
    given: Any  # A path, bytes, a data URL, a data set's dict or the thing itself.
    folder: Path = Path()  # Where a relative path starts.


def kind_of_file(path: Path) -> Literal["image", "audio"] | None:
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return "image"
    return "audio" if suffix in AUDIO_SUFFIXES else None


def _file_of(media: Media) -> Path | io.BytesIO:
    """Returns the path of an image or a recording, or its bytes as a file. Raises for a web URL."""
    given = media.given
    if isinstance(given, Mapping):  # As a data set or a chat holds it: {"path": "cat.png"}.
        given = given.get("bytes") or given.get("path") or given.get("url")
    if isinstance(given, bytes):
        return io.BytesIO(given)
    if isinstance(given, str) and given.startswith("data:"):  # "data:image/png;base64,<bytes>"
        return io.BytesIO(base64.b64decode(given.partition(",")[2]))
    if isinstance(given, str) and given.startswith(("http://", "https://")):
        raise ValueError("calibration fetches nothing. Download it, and give its path")
    if isinstance(given, str):
        given = given.removeprefix("file://")
    return media.folder / as_path(given)


@contextlib.contextmanager
def _reading(media: Media) -> Iterator[None]:
    """Turns any failure into an ArgumentError that names the image or recording."""
    try:
        yield
    except MissingLibraryError:
        raise
    except Exception as error:  # Each decoder has its own errors.
        what = media.given if isinstance(media.given, str | Path) else repr(media.given)
        raise ArgumentError(f"The {media.kind} {what!s:.200} cannot be read: {error}") from error


def read_image(media: Media) -> Any:
    """Returns the image in RGB, and upright as its camera noted. An array stays as it is."""
    pillow = require("PIL.Image", "pillow")
    if isinstance(media.given, Tensor | numpy.ndarray):
        return media.given
    with _reading(media):
        image = media.given
        if not isinstance(image, pillow.Image):
            image = pillow.open(_file_of(media))
        return require("PIL.ImageOps", "pillow").exif_transpose(image).convert("RGB")


def _waveform_and_rate(media: Media, rate: int) -> tuple[Any, int]:
    """Returns the samples, with any channels first, and how many of them make a second.

    A bare array is taken to have `rate`, which is the model's.
    """
    given = media.given
    if isinstance(given, Tensor | numpy.ndarray):
        return given, rate
    if isinstance(given, Mapping):
        is_decoded = "array" in given
    else:  # The decoder that `datasets` gives is indexed like the dict.
        is_decoded = hasattr(given, "get_all_samples")
    if is_decoded:
        return given["array"], given["sampling_rate"]
    frames, own_rate = require("soundfile", "soundfile").read(_file_of(media), dtype="float32")
    return frames.T, own_rate


def read_audio(media: Media, rate: int) -> Waveform:
    """Returns the recording in mono, with this many samples a second."""
    with _reading(media):
        channels, own_rate = _waveform_and_rate(media, rate)
        mono: Waveform = numpy.atleast_2d(numpy.asarray(channels, numpy.float32)).mean(0)
        return mono if own_rate == rate else require("soxr", "soxr").resample(mono, own_rate, rate)
