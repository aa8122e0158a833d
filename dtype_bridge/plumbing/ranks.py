"""The processes that share a job, under torchrun or torch.distributed."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch import distributed

from dtype_bridge.dtypes.errors import CheckpointError

_Result = TypeVar("_Result")


class Ranks(NamedTuple):
    """This process's rank, and the number of ranks. The defaults are for a lone process."""

    rank: int = 0
    size: int = 1

    def gather(self, work: Callable[[], _Result]) -> list[_Result]:
        """Runs `work`, and returns every rank's result. Every rank has to call it.

        If `work` raises on one rank, that rank raises the same error and the others raise a
        CheckpointError, so none is left waiting.
        """
        if self.size == 1:
            return [work()]
        results: list[Any] = [None] * self.size
        try:
            own_result = work()
        except Exception as error:
            # The others are waiting in the gather below, and get this error as the result.
            distributed.all_gather_object(results, CheckpointError(f"Rank {self.rank}: {error}"))
            raise
        distributed.all_gather_object(results, own_result)
        for result in results:
            if isinstance(result, CheckpointError):
                raise result
        return results

    def check_same_job(self, job: object) -> None:
        """Raises unless every rank passes an equal `job`. Every rank has to call it."""
        if any(other != job for other in self.gather(lambda: job)):
            raise CheckpointError(
                "The ranks share out one conversion, but their sources, destinations or options "
                "differ. To give each rank its own, pass across_ranks=False."
            )


def is_launched() -> bool:
    """Returns whether torchrun started this process. RANK alone may be left over from anything."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_first_rank() -> bool:
    return not is_launched() or os.environ.get("RANK") == "0"


@contextlib.contextmanager
def joined_ranks(across_ranks: bool) -> Iterator[Ranks]:
    """Yields this process's rank and the number of ranks, or a lone rank if there is no group.

    Without `across_ranks` it is always alone. Under torchrun, it starts a process group if there is
    none, and destroys that one afterwards.
    """
    if not (across_ranks and distributed.is_available()):
        yield Ranks()
        return
    with contextlib.ExitStack() as stack:
        if is_launched() and not distributed.is_initialized():
            distributed.init_process_group("gloo")
            stack.callback(distributed.destroy_process_group)
        if distributed.is_initialized():
            yield Ranks(distributed.get_rank(), distributed.get_world_size())
        else:
            yield Ranks()
