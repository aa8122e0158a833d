"""Routes whose candidates and kernels are made to order, for tests of how one is chosen."""

from types import SimpleNamespace
from unittest import mock

from dtype_bridge.graphs.runtime import selection
from dtype_bridge.graphs.runtime.route import Candidate, Fusion, Kernel, Upcast


def fake_kernel(name, change=lambda y: y, key=None, engine=None):
    """It computes a bare `linear`, and applies `change` to the result."""

    def run(operands, out):
        x, w, *_ = operands
        return [change(x @ w.mT)]

    return Kernel(name, lambda problem: run, engine, key)


def fake_candidate(name, *kernels, upcast=Upcast.NONE, fusion=Fusion.WHOLE, **flags):
    """An exception among its kernels is raised when that one is to be built."""

    def build():
        for kernel in kernels:
            if isinstance(kernel, Exception):
                raise kernel
            yield kernel

    return Candidate(name, upcast, fusion, f"Because of {name}.", build, **flags)


def only_routes(**routes):
    """Replaces all routes. Each is a list of candidates, or a function from the problem to one."""

    def route(name, found):
        def candidates(problem, target):
            return found(problem) if callable(found) else found

        return SimpleNamespace(NAME=name, candidates=candidates)

    return mock.patch.object(selection, "ROUTES", [route(*pair) for pair in routes.items()])
