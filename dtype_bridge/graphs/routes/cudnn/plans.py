"""A graph's plans, best first: read from the cache, or else ranked, compiled and put there."""

import contextlib
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from dtype_bridge._compat import cudnn as compat
from dtype_bridge.graphs.gpus import Target
from dtype_bridge.graphs.routes.cudnn import library
from dtype_bridge.graphs.routes.cudnn.handles import handle_on
from dtype_bridge.graphs.routes.cudnn.known_faults import Feature, wrong_plans
from dtype_bridge.graphs.runtime import disk
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.tensors.kernels.failures import cause_of, warn_once
from dtype_bridge.tensors.storage import ceil_div

_USUAL_TILES = list(itertools.product((64, 128, 256), (32, 64, 128)))
_LONGEST_REASON = 400


class PlanRequest(NamedTuple):
    """A graph to build, and the rules that its plans have to meet."""

    build: Callable[[], Any]  # Gives the pygraph, with its list of plans.
    text: str  # All that `build` tells cuDNN.
    # Its products and their types. Plans of one name have one tile throughout a family.
    family: str
    product: tuple[int, int, int] | None = None  # Batch, M and N.
    cublas: bool | None = None  # Whether cuBLASLt's engine is the only one, is barred, or may be.
    own_architecture: bool = False  # A kernel must be known to be written for this GPU.
    full_float32: bool = False
    features: frozenset[Feature] = frozenset()


class ExecutionPlan(NamedTuple):
    request: PlanRequest
    name: str  # Its engine and knobs.
    key: str
    workspace: int  # In bytes.
    execute: Callable[..., None]  # (buffers by uid, workspace, handle=, overrides)
    blob: bytes  # Its serialized form, if it has one.

    @property
    def engine(self) -> int | None:
        return compat.engine_of(self.name)


def _is_refusal(error: Exception) -> bool:
    is_declined = isinstance(error, library.frontend().cudnnGraphNotSupportedError)
    return is_declined or (isinstance(error, RuntimeError) and compat.is_refusal(error))


def reason_of(refusal: Exception) -> str:
    """Returns cuDNN's own words, on one line."""
    return " ".join(str(refusal).split())[:_LONGEST_REASON].rstrip(".") + "."


@contextlib.contextmanager
def unless_refused(*failures: type[Exception]) -> Iterator[list[Exception]]:
    """Ends quietly where cuDNN has no kernel, and leaves its refusal in the list that it yields.

    An engine that breaks ends it with a warning. The frontend's Python engines do so with the
    errors below, and `failures` names any others that mean no more than that.
    """
    refusals: list[Exception] = []
    try:
        yield refusals
    except Exception as error:
        refusals.append(error)
        if _is_refusal(error):
            return
        is_broken = isinstance(error, (NotImplementedError, ImportError, *failures))
        if not is_broken or isinstance(error, torch.OutOfMemoryError):
            raise
        cause = cause_of(error)
        message = f"One of cuDNN's engines could not be built, so the next is tried: {cause}."
        warn_once(("cudnn", cause), message, RuntimeWarning)


def tile_cost(product: tuple[int, int, int], tile: tuple[int, int], processors: int) -> float:
    """Waves of tiles, times a tile's multiplying or its loading, whichever takes longer."""
    (batch, rows, columns), (height, width) = product, tile
    waves = ceil_div(batch * ceil_div(rows, height) * ceil_div(columns, width), processors)
    return waves * max(height * width / 64, min(height, rows) + min(width, columns))


def _wrong_plans(request: PlanRequest, target: Target) -> tuple[str, ...]:
    version = library.frontend().backend_version()
    return wrong_plans(request.features, target.nvidia_gpu.capability, version)


class _Compiler:
    """cuDNN's list of plans for one request."""

    def __init__(self, request: PlanRequest, target: Target) -> None:
        self.request, self.gpu = request, target.nvidia_gpu
        self.indexes: dict[str, int] = {}  # By the plan's name.
        self.blobs: dict[str, bytes | None] = {}  # None for a plan that does not build.
        self.refusals: list[Exception] = []
        with unless_refused() as refusals:
            self.graph = request.build()
            self._filter_by_notes(target)
            self._list_plans(target)
        self.refusals += refusals

    def _filter_by_notes(self, target: Target) -> None:
        cudnn, unwanted = library.frontend(), []
        if target.settings.deterministic:
            unwanted.append(cudnn.numerical_note.NONDETERMINISTIC)
        if self.request.full_float32 and not target.settings.tf32:
            unwanted.append(cudnn.numerical_note.TENSOR_CORE)  # The one note that removes TF32.
        self.graph.deselect_numeric_notes(unwanted)
        if self.request.cublas:
            self.graph.select_behavior_notes([cudnn.behavior_note.CUBLASLT_DEPENDENCY])
        elif self.request.cublas is not None:
            self.graph.deselect_behavior_notes([cudnn.behavior_note.CUBLASLT_DEPENDENCY])

    def _list_plans(self, target: Target) -> None:
        wrong = _wrong_plans(self.request, target)
        for index in range(self.graph.get_execution_plan_count()):
            name = self.graph.get_plan_name_at_index(index)
            # The frontend's own engines follow the GPU that is present, and not a described one.
            is_for_host = target.device is None and compat.engine_of(name) is None
            hides_its_knobs = name == compat.OPAQUE_PLAN
            is_wrong = any(hides_its_knobs or re.search(pattern, name) for pattern in wrong)
            if not is_for_host and not is_wrong:
                self.indexes.setdefault(name, index)

    @property
    def may_build_later(self) -> bool:
        """Whether a plan failed for a reason that may pass, such as a fault of the compiler."""
        return any(
            not _is_refusal(error) or compat.is_compile_failure(error) for error in self.refusals
        )

    def blob(self, name: str) -> bytes | None:
        """Compiles a plan. One that cannot be serialized gives no bytes."""
        if name not in self.blobs:
            self.blobs[name] = None
            with unless_refused(RuntimeError) as refusals:
                self.graph.build_plan_at_index(self.indexes[name])
                self.blobs[name] = b""
                CACHE.counts["compiled"] += 1
                self.blobs[name] = bytes(self.graph.serialize())
            self.refusals += refusals
        return self.blobs[name]

    def kernel_name(self, name: str) -> compat.KernelName | None:
        key = self.gpu.capability, self.request.family, name
        if key not in CACHE.kernel_names and (blob := self.blob(name)) is not None:
            CACHE.kernel_names.keep(key, compat.kernel_name_in(blob))
        return CACHE.kernel_names.get(key)

    def _is_cublas(self, name: str) -> bool:
        notes = []
        if self.blob(name) is not None:
            with unless_refused():
                notes = self.graph.get_behavior_notes_for_plan_at_index(self.indexes[name])
        return library.frontend().behavior_note.CUBLASLT_DEPENDENCY in notes

    def is_barred(self, name: str) -> bool:
        if not self.request.own_architecture:
            return False
        # One plan tells the architecture of its whole engine.
        engine = name.partition("_")[0]
        sibling = next(other for other in self.indexes if other.partition("_")[0] == engine)
        kernel = self.kernel_name(sibling) or self.kernel_name(name)
        if kernel is None:  # cuBLASLt's plans hold no kernel. Any other is not proven.
            return not self._is_cublas(name)
        return kernel.architecture // 10 != self.gpu.generation

    def best(self, names: list[str]) -> str | None:
        """cuDNN's first plan, unless a later one's tile suits the problem much better."""
        product, processors = self.request.product, self.gpu.processors
        costs: dict[str, float] = {}
        for name in names:
            has_failed = name in self.blobs and self.blobs[name] is None
            if has_failed or self.is_barred(name):
                continue
            kernel = self.kernel_name(name) if product else None
            if product is None or kernel is None:
                if not costs and self.blob(name) is not None:
                    return name
                continue
            cost = tile_cost(product, kernel.tile, processors)
            if set(costs.values()) == {cost}:
                break  # This engine's plans differ in something other than their tile.
            costs[name] = cost
            # Up to one wave of 128 x 128 tiles, a better tile is not worth more compiles.
            least = min(tile_cost(product, tile, processors) for tile in _USUAL_TILES)
            if cost <= max(256, 1.3 * least):
                break
        return min(costs, key=costs.__getitem__, default=None)

    def next_plan(self, taken: list[str]) -> str | None:
        while name := self.best([name for name in self.indexes if name not in taken]):
            if self.blob(name) is not None:
                return name
        return None


def loaded(blob: bytes, target: Target) -> Any:
    """Returns None if cuDNN refuses it, for its own version, the driver or the GPU's limits."""
    graph = library.blank_graph(target)
    handle = [handle_on(target.device.index)] if target.is_real_gpu and target.device else []
    try:
        graph.deserialize(*handle, list(blob), enforce_precompiled=True)
    except (library.frontend().cudnnGraphNotSupportedError, RuntimeError, ValueError, ImportError):
        return None
    CACHE.counts["loaded"] += 1
    return graph


def _digest(request: PlanRequest, target: Target) -> str:
    """Returns a name for all that decides which plans there are, and in which order."""
    cudnn = library.frontend()
    rules = request.product, request.cublas, request.own_architecture, request.full_float32
    machine = (
        target.nvidia_gpu.key,
        tuple(target.settings),
        cudnn.backend_version(),
        cudnn.__version__,
    )
    text = repr((request.text, rules, _wrong_plans(request, target), machine))
    return hashlib.sha256(text.encode()).hexdigest()


def plans(
    request: PlanRequest, target: Target, reasons: list[str] | None = None
) -> Iterator[ExecutionPlan]:
    """Each is compiled when it is asked for. The cache holds them by their place in this order.

    Once there is no other, `reasons` gets cuDNN's for what it has refused.
    """
    digest = _digest(request, target)
    compiler = functools.cache(lambda: _Compiler(request, target))
    is_present = target.device is not None
    taken: list[str] = []

    def compiled_plan(place: int) -> ExecutionPlan | list[str]:
        name = compiler().next_plan(taken)
        if name is None:
            given = list(dict.fromkeys(map(reason_of, compiler().refusals)))
            if not compiler().may_build_later:
                disk.write((digest, place), {"name": None, "present": is_present, "reasons": given})
            return given
        graph, index = compiler().graph, compiler().indexes[name]
        workspace = graph.get_workspace_size_plan_at_index(index)
        if blob := compiler().blob(name) or b"":
            disk.write((digest, place), {"name": name, "workspace": workspace}, blob)
        execute = functools.partial(graph.execute_plan_at_index, index=index)
        return ExecutionPlan(request, name, f"{digest}/{name}", workspace, execute, blob)

    def plan_at(place: int) -> ExecutionPlan | list[str]:
        entry = disk.read((digest, place))
        if entry is None:
            return compiled_plan(place)
        header, blob = entry
        name = header["name"]
        if name is None:  # A GPU that is present has engines that a described one lacks.
            is_known = header["present"] == is_present and "reasons" in header
            return header["reasons"] if is_known else compiled_plan(place)
        is_usable = name not in taken and (is_present or compat.engine_of(name) is not None)
        if is_usable and (graph := loaded(blob, target)):
            return ExecutionPlan(
                request, name, f"{digest}/{name}", header["workspace"], graph.execute, blob
            )
        return compiled_plan(place)

    for place in itertools.count():
        key = digest, place, target.device
        try:
            plan = CACHE.kernels[key]
        except KeyError:
            plan = CACHE.kernels.keep(key, plan_at(place))
        if not isinstance(plan, ExecutionPlan):
            if reasons is not None:
                reasons += plan
            return
        taken.append(plan.name)
        yield plan
