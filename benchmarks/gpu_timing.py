"""Times work on a GPU as a server runs it: inside a CUDA graph, and with a cold L2 cache."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from timing import Work

_CACHES_TO_FILL = 4  # The copies together are so many times the size of the L2 cache.
_FEWEST_CALLS, _MOST_COPIES = 8, 256
_ROUNDS = 15


class Contender(NamedTuple):
    name: str
    make: Callable[[], Work]  # Returns a call on operands of its own.
    nbytes: int  # Of the operands that a model would read from memory and not from the cache.


def seconds_of(contender: Contender) -> float:
    """Returns the median time of one call. Each call in the graph has another copy of a weight."""
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    copies = min(_CACHES_TO_FILL * cache_bytes // contender.nbytes + 2, _MOST_COPIES)
    works = [contender.make() for _ in range(copies)]
    calls = works * (_FEWEST_CALLS // copies + 1)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for work in works:  # Compiles the kernel and checks it, neither of which a graph can hold.
            work()
    with torch.cuda.graph(graph, stream=stream):
        for work in calls:
            work()

    milliseconds = []
    for _ in range(_ROUNDS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        milliseconds.append(start.elapsed_time(end))
    return statistics.median(milliseconds) / 1000 / len(calls)
