"""What counts as a kernel's failure, and how the user hears of one."""

import warnings
from collections.abc import Hashable

import torch

from dtype_bridge.dtypes.errors import ArgumentError

# A fallback would meet these errors too. A Warning is raised if the user's filters say so.
NOT_THE_KERNELS_FAULT = (torch.OutOfMemoryError, MemoryError, ArgumentError, Warning)
_warned: set[Hashable] = set()


def cause_of(error: BaseException) -> str:
    """Returns one line on what went wrong. Compilers wrap that in errors that quote the source."""
    while error.__cause__ is not None:
        error = error.__cause__
    # Triton's compile errors have their message, without the source, in `error_message`.
    text = getattr(error, "error_message", None) or str(error)
    one_line = " ".join(text.split())
    cause = f"{type(error).__name__}: {one_line[:300]}"
    if isinstance(error, OSError) and error.filename is not None:
        return f"{cause} (Triton needs a folder that it can write: see TRITON_CACHE_DIR)"
    return cause


def warn_once(key: Hashable, message: str, category: type[Warning]) -> None:
    """Warns once for each key, so that the layers of a model do not all report one cause."""
    if key not in _warned:
        warnings.warn(message, category, stacklevel=2)
        _warned.add(key)


def forget_warnings() -> None:
    _warned.clear()
