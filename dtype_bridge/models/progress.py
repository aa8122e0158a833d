"""A progress bar for long work, shown only on a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator


def _is_interactive() -> bool:
    is_terminal = bool(sys.stderr and sys.stderr.isatty())
    return is_terminal or "ipykernel" in sys.modules


@contextlib.contextmanager
def progress(title: str, total: int | None, wanted: bool = True) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step."""
    if not (wanted and _is_interactive()):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda: bar.advance(task)
