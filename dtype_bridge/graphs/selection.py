"""The cache of plans, and one call's way through it."""

import functools
import itertools
import threading
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import UnsupportedGraphError
from dtype_bridge.graphs.lowering import descriptions, is_empty
from dtype_bridge.graphs.ops import epilogue as eager
from dtype_bridge.graphs.problem import Operands, Options, Output, compute_dtype, output_of
from dtype_bridge.graphs.routes.cudnn import launch as cuda
from dtype_bridge.graphs.routes.cudnn import plans as backend
from dtype_bridge.graphs.routes.cudnn.plans import Plan, Settings, current_settings
from dtype_bridge.graphs.signature import Signature, sample, signature

NO_PLAN = "cuDNN has no kernel for this problem on this card."


class EmulationWarning(UserWarning):
    """Operands were widened, because the card cannot multiply them as they are."""


class Runner:
    """One problem, with these strides and alignments, on one device."""

    def __init__(self, options: Options, settings: Settings, operands: Operands) -> None:
        self.options, self.settings = options, settings
        self.output = output_of(options, operands)
        self.samples = Operands(*[sample(signature(x)) for x in operands])
        self.plan: Plan | None = None  # With none, torch's operators run.
        self._ready = operands.a.device.type != "cuda" or is_empty(operands, self.output)
        self._lock = threading.Lock()

    def _plans(self, device: int, each: int) -> Iterator[Plan]:
        """Up to `each` plans of every description that is as native as the best."""
        status = None
        for graph in descriptions(self.options, self.samples, self.output, cuda.card(device)):
            if status in (None, graph.status):
                found = backend.plans(graph, cuda.handle(device), self.settings)
                for plan in itertools.islice(found, each):
                    status = graph.status
                    yield plan

    def adopt(self, plan: Plan | None) -> None:
        # cuDNN has few kernels for full float32 and for float64. torch's are as exact.
        if plan is None and compute_dtype(self.samples).itemsize < 4:
            raise UnsupportedGraphError(NO_PLAN)
        chosen = plan.description if plan else descriptions(*self.problem, 0)[0]
        if chosen.status == "emulated":
            if self.options.strict:
                raise UnsupportedGraphError(f"{chosen.reason} strict=True refuses that.")
            warnings.warn(chosen.reason, EmulationWarning, stacklevel=1)
        self.plan, self._ready = plan, True

    @property
    def problem(self) -> tuple[Options, Operands, Output]:
        return self.options, self.samples, self.output

    def run(self, operands: Operands) -> list[Tensor]:
        device = operands.a.device
        if not self._ready:
            with self._lock, torch.cuda.device(device):
                if not self._ready:
                    cuda.refuse_capture()
                    self.adopt(next(self._plans(device.index, 1), None))
        if self.plan is None:
            return eager.run(self.options, self.output, operands)
        return _launch(self.plan, operands, device)

    def autotune(self, operands: Operands, each: int, repeats: int) -> None:
        self.run(operands)
        if self.plan is not None:
            device = operands.a.device

            def cost(plan: Plan) -> float:
                return cuda.milliseconds(lambda: _launch(plan, operands, device), repeats)

            with self._lock, torch.cuda.device(device):
                self.plan = min(self._plans(device.index, each), key=cost)


def _launch(plan: Plan, operands: Operands, device: torch.device) -> list[Tensor]:
    buffers = plan.description.bind(operands, device)
    cuda.execute(plan, buffers, device)
    return plan.description.results(buffers, operands)


@functools.lru_cache(maxsize=1024)
def _slot(options: Options, settings: Settings, *signatures: Signature) -> list[Runner]:
    return []


def runner_for(options: Options, operands: Operands) -> Runner:
    settings = current_settings(options.is_conv)
    a, b, bias, out_scale = operands
    slot = _slot(
        options, settings, signature(a), signature(b), signature(bias), signature(out_scale)
    )
    if not slot:
        slot.append(Runner(options, settings, operands))
    return slot[0]
