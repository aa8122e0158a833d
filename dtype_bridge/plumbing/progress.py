"""A progress bar for long work, shown only on a terminal."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator

_is_shown = contextvars.ContextVar("is_shown", default=False)  # True while a bar is up.


def _is_interactive() -> bool:
    is_terminal = bool(sys.stderr and sys.stderr.isatty())
    return is_terminal or "ipykernel" in sys.modules


@contextlib.contextmanager
def progress(title: str, total: int | None, wanted: bool = True) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step.

    It does nothing if the bar is not `wanted`, if there is no terminal or notebook, or if another
    bar is shown already. `total` counts the steps, or is None if their number is unknown.
    """
    if not (wanted and _is_interactive()) or _is_shown.get():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        token = _is_shown.set(True)
        try:
            yield lambda: bar.advance(task)
        finally:
            _is_shown.reset(token)
