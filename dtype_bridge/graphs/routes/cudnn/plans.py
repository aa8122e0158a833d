"""A graph's plans, best first: read from the cache, or else ranked, compiled and put there.

A plan is one of cuDNN's engines with its knobs set, named like "eng3_k24=1". Its blob is the
compiled plan as bytes. A described GPU is absent, and known only by its recorded properties, so
its `target.device` is None.
"""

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
_PRODUCTS_PER_LOAD = 64  # About how many a multiprocessor computes while it loads one value.
# No further plan is compiled once a tile costs no more than one wave of 128 x 128 tiles, or is
# within this factor of the best of the usual tiles.
_ONE_WAVE_COST = 256
_NEAR_THE_BEST = 1.3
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
    full_float32: bool = False  # It multiplies float32, so TF32 needs torch's permission.
    features: frozenset[Feature] = frozenset()  # What decides which known faults apply.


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
    """Returns whether the error only says that cuDNN has no kernel."""
    is_declined = isinstance(error, library.frontend().cudnnGraphNotSupportedError)
    return is_declined or (isinstance(error, RuntimeError) and compat.is_refusal(error))


def reason_of(refusal: Exception) -> str:
    """Returns cuDNN's own words, on one line."""
    line = " ".join(str(refusal).split())
    return line[:_LONGEST_REASON].rstrip(".") + "."


@contextlib.contextmanager
def unless_refused(*failures: type[Exception]) -> Iterator[list[Exception]]:
    """Catches the errors by which cuDNN declines a graph, and appends them to the yielded list.

    - If cuDNN only has no kernel, the block ends silently.
    - If an engine is broken, the block ends with a warning. That is a NotImplementedError or an
      ImportError, which the frontend's Python engines raise, or one of the types in `failures`.
    - Any other error is raised, and so is running out of memory.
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
    """Returns the time that tiles of this size take over a product, in arbitrary units.

    `product` is (batch, M, N). The tiles run in waves, one on each multiprocessor. A wave takes as
    long as one tile's arithmetic or its loads, whichever is slower.
    """
    batch, rows, columns = product
    height, width = tile
    tiles = batch * ceil_div(rows, height) * ceil_div(columns, width)
    waves = ceil_div(tiles, processors)
    multiplying = height * width / _PRODUCTS_PER_LOAD
    loading = min(height, rows) + min(width, columns)
    return waves * max(multiplying, loading)


def _good_enough_cost(product: tuple[int, int, int], processors: int) -> float:
    """Returns the `tile_cost` at which a better tile is not worth more compiles."""
    least = min(tile_cost(product, tile, processors) for tile in _USUAL_TILES)
    return max(_ONE_WAVE_COST, _NEAR_THE_BEST * least)


def _wrong_plan_patterns(request: PlanRequest, target: Target) -> tuple[str, ...]:
    """Returns patterns for the names of the plans that would compute the graph wrongly."""
    version = library.frontend().backend_version()
    return wrong_plans(request.features, target.nvidia_gpu.capability, version)


def _is_frontend_plan(name: str) -> bool:
    """Returns whether a plan is from one of the frontend's own engines, which have no number.

    Those compile for the GPU in this machine, so they are of no use for a described GPU.
    """
    return compat.engine_of(name) is None


class _Compiler:
    """cuDNN's list of plans for one request."""

    def __init__(self, request: PlanRequest, target: Target) -> None:
        """Builds the graph and lists its plans. If cuDNN refuses the graph, there are none."""
        self.request = request
        self.gpu = target.nvidia_gpu
        self.indexes: dict[str, int] = {}  # A plan's name -> its index in cuDNN's list.
        self.blobs: dict[str, bytes | None] = {}  # None for a plan that does not build.
        self.refusals: list[Exception] = []
        with unless_refused() as refusals:
            self.graph = request.build()
            self._filter_by_notes(target)
            self._list_plans(target)
        self.refusals += refusals

    def _filter_by_notes(self, target: Target) -> None:
        """Has cuDNN refuse the plans that torch's settings or the request rule out.

        A note is cuDNN's label on a plan, such as that it is nondeterministic or calls cuBLASLt.
        """
        cudnn = library.frontend()
        unwanted = []
        if target.settings.deterministic:
            unwanted.append(cudnn.numerical_note.NONDETERMINISTIC)
        if self.request.full_float32 and not target.settings.tf32:
            unwanted.append(cudnn.numerical_note.TENSOR_CORE)  # The one note that removes TF32.
        self.graph.deselect_numeric_notes(unwanted)
        # True keeps only the plans of cuBLASLt, False bars them, and None leaves them in.
        if self.request.cublas:
            self.graph.select_behavior_notes([cudnn.behavior_note.CUBLASLT_DEPENDENCY])
        elif self.request.cublas is not None:
            self.graph.deselect_behavior_notes([cudnn.behavior_note.CUBLASLT_DEPENDENCY])

    def _list_plans(self, target: Target) -> None:
        """Fills `indexes` with the plans that may run on the target, in cuDNN's order.

        It leaves out those known to compute this graph wrongly. For a described GPU it also leaves
        out the frontend's own engines, which compile only for a GPU that is present.
        """
        wrong_patterns = _wrong_plan_patterns(self.request, target)
        for index in range(self.graph.get_execution_plan_count()):
            name = self.graph.get_plan_name_at_index(index)
            is_described = target.device is None
            needs_present_gpu = is_described and _is_frontend_plan(name)
            if name == compat.OPAQUE_PLAN:  # This name hides the engine, so any fault may apply.
                is_wrong = bool(wrong_patterns)
            else:
                is_wrong = any(re.search(pattern, name) for pattern in wrong_patterns)
            if not needs_present_gpu and not is_wrong:
                self.indexes.setdefault(name, index)

    @property
    def may_build_later(self) -> bool:
        """Whether a plan failed for a reason that may pass, such as a fault of the compiler."""
        return any(
            not _is_refusal(error) or compat.is_compile_failure(error) for error in self.refusals
        )

    def blob(self, name: str) -> bytes | None:
        """Compiles a plan once, and returns its serialized form.

        That is None if the plan does not build, and empty if it builds and cannot be serialized.
        """
        if name not in self.blobs:
            # If building raises, None stays stored. If serializing raises, b"" does.
            self.blobs[name] = None
            with unless_refused(RuntimeError) as refusals:
                self.graph.build_plan_at_index(self.indexes[name])
                self.blobs[name] = b""
                CACHE.counts["compiled"] += 1
                self.blobs[name] = bytes(self.graph.serialize())
            self.refusals += refusals
        return self.blobs[name]

    def kernel_name(self, name: str) -> compat.KernelName | None:
        """Returns a plan's architecture and tile, or None if it does not build or names no kernel.

        This compiles the plan, unless the answer is cached from a graph of the same family.
        """
        key = self.gpu.capability, self.request.family, name
        if key not in CACHE.kernel_names and (blob := self.blob(name)) is not None:
            CACHE.kernel_names.keep(key, compat.kernel_name_in(blob))
        return CACHE.kernel_names.get(key)

    def _is_cublas(self, name: str) -> bool:
        """Returns whether a plan builds, and runs through cuBLASLt."""
        notes = []
        if self.blob(name) is not None:
            with unless_refused():
                notes = self.graph.get_behavior_notes_for_plan_at_index(self.indexes[name])
        return library.frontend().behavior_note.CUBLASLT_DEPENDENCY in notes

    def is_barred(self, name: str) -> bool:
        """Returns whether the request needs a kernel written for this GPU, and this may not be one.

        Finding that out may compile the plan, or the first plan of its engine.
        """
        if not self.request.own_architecture:  # A kernel for an older GPU will do.
            return False
        # Plans are named like "eng3_k24=1": the engine, and then its knobs. All the plans of an
        # engine are for one architecture, so only its first has to be compiled.
        engine = name.partition("_")[0]
        first_of_engine = next(other for other in self.indexes if other.partition("_")[0] == engine)
        # `kernel_name` gives a plan's architecture and tile, or None if it cannot tell them.
        kernel = self.kernel_name(first_of_engine) or self.kernel_name(name)
        if kernel is None:  # Of plans that name no kernel, only cuBLASLt's are trusted.
            return not self._is_cublas(name)
        generation = kernel.architecture // 10  # 90 becomes 9.
        return generation != self.gpu.generation

    def _plans_worth_trying(self, names: list[str]) -> Iterator[str]:
        """Yields the plans in `names` that are not ruled out, in order. One may still not build.

        It skips a plan that has already failed to build, and one that `is_barred`: the request
        needs a kernel for this GPU's architecture, and the plan is not known to have one.

        It is lazy because `is_barred` may compile. A caller that stops at a good plan then pays
        for none of the later ones.
        """
        for name in names:
            # `blobs` has no entry for an untried plan, and None for one whose build failed.
            has_failed_to_build = name in self.blobs and self.blobs[name] is None
            if has_failed_to_build:
                continue
            if not self.is_barred(name):
                yield name

    def _best_by_tile(self, names: list[str], product: tuple[int, int, int]) -> str | None:
        """Returns the name of the plan with the lowest `tile_cost`, or None if none is usable.

        Learning a plan's tile may take a compile, so this goes through `names` in order and stops
        at the first whose cost is good enough. It also stops if the first two cost the same. If
        the first plan that builds does not tell its tile, that plan is returned.

        `product` is (batch, M, N), and a tile is the part of M x N that one thread block computes.
        """
        good_enough = _good_enough_cost(product, self.gpu.processors)
        cost_by_plan: dict[str, float] = {}
        for name in self._plans_worth_trying(names):
            # The kernel's architecture and tile.
            kernel = self.kernel_name(name)
            if kernel is None:  # It does not build, or its tile is unknown.
                comes_first = not cost_by_plan
                if comes_first and self.blob(name) is not None:
                    return name
                continue
            cost = tile_cost(product, kernel.tile, self.gpu.processors)
            repeats_the_only_cost = set(cost_by_plan.values()) == {cost}
            if repeats_the_only_cost:
                break  # This engine's plans differ in something other than their tile.
            cost_by_plan[name] = cost
            if cost <= good_enough:
                break
        return min(cost_by_plan, key=cost_by_plan.__getitem__, default=None)

    def best(self, names: list[str]) -> str | None:
        """Returns cuDNN's first plan, unless a later one's tile suits the problem much better.

        It returns None if no plan is usable. Plans are compiled as they are looked at.
        """
        if self.request.product is not None:  # It is a matmul's (batch, M, N), to rank tiles by.
            return self._best_by_tile(names, self.request.product)
        for name in self._plans_worth_trying(names):
            builds = self.blob(name) is not None  # This compiles it.
            if builds:
                return name
        return None

    def next_plan(self, taken: list[str]) -> str | None:
        """Compiles and returns the best plan that is not taken, or None once none is left."""
        remaining = [name for name in self.indexes if name not in taken]
        # A tile may be known from another graph of the family, so the best may yet fail to build.
        # `blob` records such a failure, and `best` skips that plan on the next turn.
        while name := self.best(remaining):
            if self.blob(name) is not None:
                return name
        return None


def loaded(blob: bytes, target: Target) -> Any:
    """Loads a serialized plan, and returns it as a pygraph that is ready to execute.

    That is None if cuDNN refuses it, for its own version, the driver or the GPU's limits.
    """
    graph = library.blank_graph(target)
    handle_arguments = []  # The first argument of `deserialize`, which a described GPU leaves out.
    if target.is_real_gpu and target.device is not None:
        handle_arguments = [handle_on(target.device.index)]
    try:
        graph.deserialize(*handle_arguments, list(blob), enforce_precompiled=True)
    except (library.frontend().cudnnGraphNotSupportedError, RuntimeError, ValueError, ImportError):
        return None
    CACHE.counts["loaded"] += 1
    return graph


def _digest(request: PlanRequest, target: Target) -> str:
    """Returns the cache key of a list of plans: a hash of all that decides them and their order."""
    cudnn = library.frontend()
    rules = request.product, request.cublas, request.own_architecture, request.full_float32
    machine = (
        target.nvidia_gpu.key,
        tuple(target.settings),
        cudnn.backend_version(),
        cudnn.__version__,
    )
    text = repr((request.text, rules, _wrong_plan_patterns(request, target), machine))
    return hashlib.sha256(text.encode()).hexdigest()


class _PlanList:
    """A request's plans by their place in our order, from the disk or else from the compiler.

    Place 0 is the best plan. The place after the last plan holds a list of strings instead: cuDNN's
    reasons for refusing the others.
    """

    def __init__(self, request: PlanRequest, target: Target) -> None:
        self.request = request
        self.target = target
        self.digest = _digest(request, target)
        self.is_present = target.device is not None  # Or else the GPU is only described.
        self.taken: list[str] = []  # The names of the plans at earlier places.
        self._compiler: _Compiler | None = None  # The graph is built only if the disk lacks a plan.

    def _plan(
        self, name: str, workspace: int, execute: Callable[..., None], blob: bytes
    ) -> ExecutionPlan:
        return ExecutionPlan(self.request, name, f"{self.digest}/{name}", workspace, execute, blob)

    def _from_disk(self, place: int) -> ExecutionPlan | list[str] | None:
        """Returns the plan at this place on the disk, or cuDNN's reasons if the list ends there.

        It returns None if the disk has no entry, or one that does not hold for this target.
        """
        entry = disk.read((self.digest, place))
        if entry is None:
            return None
        header, blob = entry
        name = header["name"]
        if name is None:  # The entry marks the end of the list.
            # "present" says whether the GPU was there when the entry was written. One that is has
            # engines that a described one lacks, so their lists end at different places.
            is_same_list = header["present"] == self.is_present
            return header.get("reasons") if is_same_list else None
        if name in self.taken:  # It has been given out at an earlier place.
            return None
        needs_present_gpu = not self.is_present and _is_frontend_plan(name)
        if needs_present_gpu:
            return None
        graph = loaded(blob, self.target)
        if graph is None:  # cuDNN refuses to load it here.
            return None
        return self._plan(name, header["workspace"], graph.execute, blob)

    def _end_of_list(self, place: int, compiler: _Compiler) -> list[str]:
        """Returns cuDNN's reasons for the plans that it has refused, each once and in order.

        It also marks the end on the disk, unless one of those plans may build another time.
        """
        reasons = list(dict.fromkeys(map(reason_of, compiler.refusals)))
        if not compiler.may_build_later:
            # An entry with no name marks the end of the list, for `_from_disk`.
            header = {"name": None, "present": self.is_present, "reasons": reasons}
            disk.write((self.digest, place), header)
        return reasons

    def _compiled(self, place: int) -> ExecutionPlan | list[str]:
        """Compiles and returns the plan for this place, or cuDNN's reasons if none is left.

        The outcome is written to the disk, unless the plan cannot be serialized or a failure may
        pass.
        """
        if self._compiler is None:
            self._compiler = _Compiler(self.request, self.target)
        compiler = self._compiler
        name = compiler.next_plan(self.taken)
        if name is None:
            return self._end_of_list(place, compiler)
        index = compiler.indexes[name]
        workspace = compiler.graph.get_workspace_size_plan_at_index(index)
        # The plan is built by now. Its blob is empty if it cannot be serialized.
        blob = compiler.blob(name) or b""
        if blob:
            disk.write((self.digest, place), {"name": name, "workspace": workspace}, blob)
        execute = functools.partial(compiler.graph.execute_plan_at_index, index=index)
        return self._plan(name, workspace, execute, blob)

    def at(self, place: int) -> ExecutionPlan | list[str]:
        """Returns the plan at this place, or cuDNN's reasons if the list ends there.

        It tries the memory, the disk and the compiler in turn, and keeps the answer in memory.
        """
        key = self.digest, place, self.target.device
        found = CACHE.kernels.get(key)
        if found is not None:
            return found
        found = self._from_disk(place)
        if found is None:
            found = self._compiled(place)
        return CACHE.kernels.keep(key, found)


def plans(
    request: PlanRequest, target: Target, reasons: list[str] | None = None
) -> Iterator[ExecutionPlan]:
    """Yields a request's plans, best first. Each is compiled only when it is asked for.

    After the last plan, cuDNN's reasons for those that it has refused are added to `reasons`.
    """
    plan_list = _PlanList(request, target)
    for place in itertools.count():
        found = plan_list.at(place)
        if not isinstance(found, ExecutionPlan):  # No plan is left, and these are the reasons.
            if reasons is not None:
                reasons += found
            return
        plan_list.taken.append(found.name)
        yield found
