"""The errors that dtype_bridge raises."""

import contextlib
from collections.abc import Iterator


class DTypeBridgeError(Exception):
    """The base of every error of this package."""


class UnknownTypeError(DTypeBridgeError, ValueError):
    """The object or name is not a type, scheme or library that we know."""


class NoEquivalentError(DTypeBridgeError, ValueError):
    """The library has no type that is exactly this one."""


class MissingLibraryError(DTypeBridgeError, ImportError):
    """A library that the call needs is absent or does not load."""


class UnsupportedGraphError(DTypeBridgeError):
    """cuDNN cannot run the graph as asked."""


class ArgumentError(DTypeBridgeError, ValueError):
    """An argument breaks a rule, which the message names."""


class CheckpointError(DTypeBridgeError, ValueError):
    """A checkpoint is damaged, does not fit the model, or cannot express it."""


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Re-raises any of our errors as the same class, with "`place`: " before its message."""
    try:
        yield
    except DTypeBridgeError as error:
        raise type(error)(f"{place}: {error}") from error


@contextlib.contextmanager
def errors_about(subject: object) -> Iterator[None]:
    """Turns any of our errors into a CheckpointError that begins with the subject."""
    try:
        yield
    except DTypeBridgeError as error:
        raise CheckpointError(f"{subject}: {error}") from error


def suggest(name: str, known: list[str]) -> str:
    """Returns a sentence that offers the known names nearest to `name`, or else the first few."""
    import difflib  # Slow to import, and only errors need it.

    known = list(dict.fromkeys(known))
    completions = [other for other in known if other.startswith(f"{name}_")]
    nearest = completions[:3] or difflib.get_close_matches(name, known, cutoff=0.5)
    if nearest:
        return f"Did you mean {' or '.join(map(repr, nearest))}?"
    return f"Known names include {', '.join(known[:12])}."
