"""Loads the extension, and finds the header that is installed beside it."""

import importlib
import os
from typing import TYPE_CHECKING

from dtype_bridge.dtypes.errors import MissingLibraryError

__all__ = ["extension", "get_include"]

# Must equal kInterface in csrc/python. This catches a binary left over from an older install.
_INTERFACE = 7
_REBUILD = "Build it with `pip install .` in the checkout."

if TYPE_CHECKING:
    import dtype_bridge._C as extension
else:
    try:
        extension = importlib.import_module("dtype_bridge._C")
    except ImportError as error:
        raise MissingLibraryError(f"dtype_bridge's extension does not load. {_REBUILD}") from error

if extension.INTERFACE != _INTERFACE:
    raise MissingLibraryError(f"{extension.__file__} is from another version. {_REBUILD}")


def get_include() -> str:
    """Returns the folder to pass to a C++ compiler for `#include <dtype_bridge/data_type.h>`."""
    return os.path.join(os.path.dirname(extension.__file__), "include")
