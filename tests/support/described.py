"""Runs what would run on a card, on the CPU: the interpreter replaces only the launch."""

import contextlib
from unittest import mock

import cudnn_interpreter
import torch

from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.routes.cudnn import launch, library, offers, plans


def target(gpu):
    return gpus.target_for(gpu, ("cuda", "matmul"))._replace(device=torch.device("cpu"))


@contextlib.contextmanager
def interpreting(tamper=lambda graph: None):
    """Yields a list of the buffers that each launch was given."""
    launches = []

    def execute(plan, bound, workspace, overrides):
        if not workspace.is_meta:
            graph = cudnn_interpreter.parsed(plan.request.build())
            cudnn_interpreter.override(graph, **overrides)
            tamper(graph)
            cudnn_interpreter.interpret(graph, bound)
            launches.append(bound)

    with mock.patch.object(launch, "execute", execute):
        yield launches


def uncompiled(request, where):
    """Stands in for `plans.plans`, for graphs that need only be interpreted."""
    yield plans.Plan(request, "eng0", request.text, 0, None, b"")


def cudnn_runs(problem, gpus=gpus.USUAL_CARDS):
    """The offer and the prepared call of each distinct way in which some card would use cuDNN."""
    found = {}
    with (
        mock.patch.object(offers, "plans", uncompiled),
        mock.patch.object(library, "require_driver"),
    ):
        for gpu in gpus:
            for offer in offers.offers(problem.bucketed, target(gpu)):
                for kernel in offer.kernels():
                    found.setdefault((offer.name, kernel.key), (offer, kernel))
    with mock.patch.object(library, "planned", lambda graph: graph):
        for offer, kernel in found.values():
            yield offer, kernel.prepare(problem)
