"""What is kept between calls: in memory for this process, and on disk for the next."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from dtype_bridge.dtypes.locks import ForkSafeLock
from dtype_bridge.graphs.runtime import disk
from dtype_bridge.tensors.kernels.failures import forget_warnings


class CacheInfo(NamedTuple):
    folder: Path
    entries: int  # On disk.
    nbytes: int
    max_bytes: int
    problems: int  # In memory, with a kernel chosen.
    compiled: int  # The kernels that this process has compiled,
    loaded: int  # and those that it has read from the disk instead.


class Shelf(dict[Any, Any]):
    """A bounded dict. Reading it takes no lock, and the oldest entry leaves first."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._lock = ForkSafeLock()

    def keep(self, key: Any, value: Any) -> Any:
        """Stores a value and returns it. Past the limit, the oldest entry is dropped."""
        with self._lock:
            self[key] = value
            if len(self) > self.limit:
                oldest_key = next(iter(self))
                del self[oldest_key]
        return value

    def clear(self) -> None:
        with self._lock:
            super().clear()


class Cache:
    """What this process remembers of calls, kernels and their checks.

    `calls` and `choices` are pairs of shelves, indexed by a bool: [True] is for GPUs, and [False]
    for all other devices.
    """

    def __init__(self) -> None:
        self.calls = Shelf(4096), Shelf(16384)  # A call's exact key -> what runs it.
        self.choices = Shelf(1024), Shelf(4096)  # A bucket's problem -> its kernel.
        self.kernels = Shelf(1024)  # A compiled kernel's key -> the kernel.
        self.kernel_names = Shelf(16384)  # A GPU, family and cuDNN plan -> what its name says.
        self.faults = Shelf(4096)  # A kernel -> what its first-use check found wrong, or None.
        self.counts: Counter[str] = Counter()

    def forget(self) -> None:
        """Drops all that is in memory but the counts, and lets each warning be given again."""
        for shelf in (*self.calls, *self.choices, self.kernels, self.kernel_names, self.faults):
            shelf.clear()
        forget_warnings()


CACHE = Cache()


def cache_info() -> CacheInfo:
    """Returns where the kernel cache is, how much it holds, and how many compiles it has spared."""
    sizes = disk.sizes()
    return CacheInfo(
        folder=disk.root(),
        entries=len(sizes),
        nbytes=sum(sizes),
        max_bytes=disk.limit(),
        problems=sum(len(shelf) for shelf in CACHE.choices),
        compiled=CACHE.counts["compiled"],
        loaded=CACHE.counts["loaded"],
    )


def clear_cache() -> None:
    """Drops every kernel and tuned choice, in memory and on disk. Other files there are left."""
    CACHE.forget()
    CACHE.counts.clear()
    disk.trim(0)
