"""Runs a test on several gloo ranks. Their processes are kept from one test to the next."""

import atexit
import datetime
import functools
import multiprocessing
import runpy
import tempfile
import traceback
import warnings

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

_TIMEOUT = datetime.timedelta(seconds=120)  # A rank that waits longer for another one fails.
_pools = {}


def _serve(rank, count, store, pipe):
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{store}", world_size=count, rank=rank, timeout=_TIMEOUT
    )
    names_in = functools.cache(runpy.run_path)
    while True:
        try:
            file, name, arguments = pipe.recv()
        except EOFError:
            return
        try:
            torch.manual_seed(0)
            with warnings.catch_warnings(), torch.enable_grad():
                names_in(file)[name].__wrapped__(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"Rank {rank}: {traceback.format_exc()}")


class _Pool:
    def __init__(self, count):
        context = multiprocessing.get_context("spawn")
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            arguments = rank, count, f"{self.folder.name}/store", theirs
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def first_failure(self, job):
        for pipe in self.pipes:
            pipe.send(job)
        waiting = list(self.pipes)
        while waiting:
            for pipe in multiprocessing.connection.wait(waiting):
                if failure := pipe.recv():
                    return failure
                waiting.remove(pipe)
        return None

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


@atexit.register
def close_pools():
    while _pools:
        _pools.popitem()[1].close()


def on_ranks(count):
    """The test's arguments have to pickle."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            if count not in _pools:
                close_pools()
                _pools[count] = _Pool(count)
            failure = "The test was stopped."
            try:
                job = test.__code__.co_filename, test.__name__, arguments
                failure = _pools[count].first_failure(job)
            finally:
                if failure:  # The other ranks may be waiting for the one that failed.
                    close_pools()
            if failure:
                pytest.fail(failure, pytrace=False)

        return run

    return decorate


@functools.cache
def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def bytes_on_this_rank(model):
    tensors = [*model.parameters(), *model.buffers()]
    own = [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in own}
    return sum(storages.values())
