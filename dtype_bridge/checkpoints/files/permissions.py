"""No file becomes more readable than the one that it comes from or replaces."""

import stat
from pathlib import Path


def restrict(path: Path, original: Path) -> None:
    """Takes from the group and from others whatever they may not do with `original`."""
    # The owner's rights and the setgid bit are never taken away.
    allowed = original.stat().st_mode | stat.S_IRWXU | stat.S_ISGID
    path.chmod(stat.S_IMODE(path.stat().st_mode & allowed))
