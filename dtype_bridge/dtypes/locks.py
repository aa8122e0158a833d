"""A lock that a forked process can take, whichever thread of its parent held it."""

import os
import threading
import weakref


class ForkSafeLock:
    """A reentrant lock for `with`. What it guards must be usable at any point of an update."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _every_lock.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def _renew_after_fork(self) -> None:
        """Replaces the lock if another thread held it, since the child has no such thread."""
        if self._lock.acquire(blocking=False):  # It is free, or the forking thread holds it.
            self._lock.release()
        else:
            self._lock = threading.RLock()


_every_lock: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _renew_every_lock() -> None:
    for lock in _every_lock:
        lock._renew_after_fork()


os.register_at_fork(after_in_child=_renew_every_lock)
