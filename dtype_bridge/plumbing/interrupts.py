"""Delays Ctrl-C while a change must not stop halfway."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back, so that it cannot leave a model or a folder half changed.

    A Ctrl-C that came meanwhile is raised after the block, unless the block itself raised.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    # Only the main thread can set a handler. getsignal() is falsy for SIG_DFL, and for a handler
    # that Python did not install, and those are left in place.
    if not is_main_thread or not signal.getsignal(signal.SIGINT):
        yield
        return
    pending = []
    previous_handler = signal.signal(signal.SIGINT, lambda *_: pending.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if pending:
        signal.raise_signal(signal.SIGINT)
