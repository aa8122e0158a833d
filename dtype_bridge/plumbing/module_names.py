"""The dotted names of modules and tensors."""

import re
import unicodedata

from dtype_bridge.dtypes.errors import ArgumentError


def lineage(name: str) -> list[str]:
    """Returns the names from the root down to this module: "a.b" gives ["", "a", "a.b"]."""
    parts = name.split(".") if name else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def joined(module: str, child: str) -> str:
    return f"{module}.{child}" if module else child


def in_unicode_nfc(name: str) -> str:
    """Returns the name in Unicode's NFC, since an accent can be typed in two ways."""
    return unicodedata.normalize("NFC", name)


def regex(source: str, entry: str) -> re.Pattern[str]:
    """Compiles the pattern `source`. If it is invalid, the error quotes the user's `entry`."""
    try:
        return re.compile(source)
    except (re.error, RecursionError, OverflowError) as error:
        raise ArgumentError(f"{entry!r} is not a valid pattern: {error}.") from error


def shown(name: str) -> str:
    """Returns a module's name for a message. The root's own name is empty."""
    return name or "(the model)"
