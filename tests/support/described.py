"""Runs what would run on a GPU, on the CPU: the reference replaces only the launch."""

import contextlib
from unittest import mock

import cudnn_launch
import torch

from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.routes.cudnn import candidates, launch, library, plans


def target(gpu):
    return gpus.target_for(gpu, ("cuda", "matmul"))._replace(device=torch.device("cpu"))


@contextlib.contextmanager
def interpreting(tamper=lambda graph: None):
    """Yields a list of the buffers that each launch was given."""
    launches = []

    def execute(plan, bound, workspace, overrides):
        if not workspace.is_meta:
            cudnn_launch.interpret(plan, bound, workspace, overrides, tamper)
            launches.append(bound)

    with mock.patch.object(launch, "execute", execute):
        yield launches


def uncompiled(request, where):
    """Stands in for `plans.plans`, for graphs that need only be interpreted."""
    if "sdpa" in request.text:  # The frontend refuses some head sizes on some GPUs.
        with (
            plans.unless_refused() as refusals,
            mock.patch.object(library, "planned", lambda graph: graph),
        ):
            request.build().key()
        if refusals:
            return
    yield plans.ExecutionPlan(request, "eng0", request.text, 0, None, b"")


def cudnn_runs(problem, names=gpus.USUAL_GPUS):
    """Yields the candidate and prepared call of each distinct way in which some GPU uses cuDNN."""
    found = {}
    with (
        mock.patch.object(candidates, "plans", uncompiled),
        mock.patch.object(library, "require_driver"),
    ):
        for gpu in names:
            for candidate in candidates.candidates(problem.bucketed, target(gpu)):
                for kernel in candidate.kernels():
                    found.setdefault((candidate.name, kernel.key), (candidate, kernel))
    with mock.patch.object(library, "planned", lambda graph: graph):
        for candidate, kernel in found.values():
            yield candidate, kernel.prepare(problem)
