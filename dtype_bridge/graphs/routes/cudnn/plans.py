"""A graph's plans, best first: read from the cache, or else ranked, compiled and put there."""

import contextlib
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dtype_bridge.graphs import disk
from dtype_bridge.graphs.cache import CACHE
from dtype_bridge.graphs.cards import Target
from dtype_bridge.graphs.routes.cudnn import library
from dtype_bridge.tensors.storage import ceil_div

# A compiled kernel is named for the architecture that it was written for, and for its tile. Engine
# numbers would not do: they and their order move between versions of cuDNN.
_KERNEL_NAME = re.compile(rb"cudnn_generated\w*?_sm(\d+)_\w*?(\d+)x(\d+)x\d+")
_USUAL_TILES = list(itertools.product((64, 128, 256), (32, 64, 128)))
_REFUSALS = "NOT_SUPPORTED", "COMPILATION_FAILED", "No valid engine configs"


class Request(NamedTuple):
    """A graph to build, and the rules that its plans have to meet."""

    build: Callable[[], Any]  # Gives the pygraph, with its list of plans.
    text: str  # All that `build` tells cuDNN.
    family: (
        str  # Its products and their types. Plans of one name have one tile throughout a family.
    )
    product: tuple[int, int, int] | None = None  # Batch, M and N.
    cublas: bool | None = None  # Whether cuBLASLt's engine is the only one, is barred, or may be.
    own_architecture: bool = False  # Kernels written for older cards are barred.
    full_float32: bool = False


class Plan(NamedTuple):
    request: Request
    name: str  # Its engine and knobs.
    key: str
    workspace: int  # In bytes.
    execute: Callable[..., None]  # (buffers by uid, workspace, handle=, overrides)
    blob: bytes  # Its serialized form, if it has one.

    @property
    def engine(self) -> int | None:
        found = re.match(r"eng(\d+)", self.name)
        return int(found[1]) if found else None


class _Shape(NamedTuple):
    architecture: int
    tile: tuple[int, int]


_shapes: dict[tuple[Any, ...], _Shape | None] = {}  # By card, family and plan name.


@contextlib.contextmanager
def unless_refused() -> Iterator[None]:
    """Ends quietly where cuDNN has no kernel. Any other error is ours, and is raised."""
    try:
        yield
    except library.frontend().cudnnGraphNotSupportedError:
        pass
    except RuntimeError as error:
        if not any(word in str(error) for word in _REFUSALS):
            raise


def tile_cost(product: tuple[int, int, int], tile: tuple[int, int], processors: int) -> float:
    """Waves of tiles, times a tile's multiplying or its loading, whichever takes longer."""
    (batch, rows, columns), (height, width) = product, tile
    waves = ceil_div(batch * ceil_div(rows, height) * ceil_div(columns, width), processors)
    return waves * max(height * width / 64, min(height, rows) + min(width, columns))


class _Compiler:
    """cuDNN's list of plans for one request."""

    def __init__(self, request: Request, target: Target) -> None:
        assert target.card is not None
        self.request, self.card = request, target.card
        self.names: dict[str, int] = {}
        self.blobs: dict[str, bytes | None] = {}  # None for a plan that does not build.
        cudnn = library.frontend()
        notes = [cudnn.numerical_note.NONDETERMINISTIC] * target.settings.deterministic
        if request.full_float32 and not target.settings.tf32:
            notes.append(cudnn.numerical_note.TENSOR_CORE)  # The one note that removes TF32.
        with unless_refused():
            self.graph = graph = request.build()
            graph.deselect_numeric_notes(notes)
            if request.cublas is not None:
                keep = (
                    graph.select_behavior_notes if request.cublas else graph.deselect_behavior_notes
                )
                keep([cudnn.behavior_note.CUBLASLT_DEPENDENCY])
            for index in range(graph.get_execution_plan_count()):
                self.names.setdefault(graph.get_plan_name_at_index(index), index)

    def blob(self, name: str) -> bytes | None:
        """Compiles a plan. One that cannot be serialized gives no bytes."""
        if name not in self.blobs:
            self.blobs[name] = None
            with unless_refused():
                self.graph.build_plan_at_index(self.names[name])
                self.blobs[name] = b""
                CACHE.counts["compiled"] += 1
                self.blobs[name] = bytes(self.graph.serialize())
        return self.blobs[name]

    def shape(self, name: str) -> _Shape | None:
        key = self.card.version, self.request.family, name
        if key not in _shapes and (blob := self.blob(name)) is not None:
            found = _KERNEL_NAME.search(blob)
            _shapes[key] = found and _Shape(int(found[1]), (int(found[2]), int(found[3])))
        return _shapes.get(key)

    def is_barred(self, name: str) -> bool:
        if not self.request.own_architecture:
            return False
        # One plan tells the architecture of its whole engine.
        engine = name.partition("_")[0]
        sibling = next(other for other in self.names if other.partition("_")[0] == engine)
        shape = self.shape(sibling) or self.shape(name)
        return shape is not None and shape.architecture // 10 != self.card.version // 100

    def best(self, names: list[str]) -> str | None:
        """cuDNN's first plan, unless a later one's tile suits the problem much better."""
        product, processors = self.request.product, self.card.processors
        costs: dict[str, float] = {}
        for name in names:
            if self.blobs.get(name, b"") is None or self.is_barred(name):
                continue
            shape = self.shape(name) if product else None
            if product is None or shape is None:
                if not costs and self.blob(name) is not None:
                    return name
                continue
            cost = tile_cost(product, shape.tile, processors)
            if cost in costs.values() and len(set(costs.values())) == 1:
                break  # This engine's plans differ in something other than their tile.
            costs[name] = cost
            # Up to one wave of 128 x 128 tiles, a better tile is not worth more compiles.
            if cost <= max(
                256, 1.3 * min(tile_cost(product, tile, processors) for tile in _USUAL_TILES)
            ):
                break
        return min(costs, key=costs.__getitem__, default=None)

    def next_plan(self, taken: list[str]) -> str | None:
        while name := self.best([name for name in self.names if name not in taken]):
            if self.blob(name) is not None:
                return name
        return None


def loaded(blob: bytes, target: Target) -> Any:
    """None if cuDNN refuses it: it checks its own version, the driver's and the card's limits."""
    graph = library.blank_graph(target)
    handle = [library.handle(target.device.index)] if target.is_real_card and target.device else []
    try:
        graph.deserialize(*handle, list(blob), enforce_precompiled=True)
    except (library.frontend().cudnnGraphNotSupportedError, RuntimeError, ValueError):
        return None
    CACHE.counts["loaded"] += 1
    return graph


def plans(request: Request, target: Target) -> Iterator[Plan]:
    """Each is compiled when it is asked for. The cache holds them by their place in this order."""
    assert target.card is not None
    cudnn = library.frontend()
    versions = cudnn.backend_version(), cudnn.__version__
    facts = request[1], request[3:], target.card.key, tuple(target.settings), versions
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()
    compiler = functools.cache(lambda: _Compiler(request, target))
    taken: list[str] = []

    def plan_at(place: int) -> Plan | None:
        if (entry := disk.read((digest, place))) is not None:
            name, blob = entry[0]["name"], entry[1]
            # A real card has engines that a described one lacks.
            if name is None and entry[0]["real"] == target.is_real_card:
                return None
            if name is not None and name not in taken and (graph := loaded(blob, target)):
                return Plan(
                    request, name, f"{digest}/{name}", entry[0]["workspace"], graph.execute, blob
                )
        name = compiler().next_plan(taken)
        if name is None:
            disk.write((digest, place), {"name": None, "real": target.is_real_card})
            return None
        graph, index = compiler().graph, compiler().names[name]
        workspace = graph.get_workspace_size_plan_at_index(index)
        if blob := compiler().blob(name) or b"":
            disk.write((digest, place), {"name": name, "workspace": workspace}, blob)
        execute = functools.partial(graph.execute_plan_at_index, index=index)
        return Plan(request, name, f"{digest}/{name}", workspace, execute, blob)

    for place in itertools.count():
        key = digest, place, target.device, target.is_real_card
        (plan,) = CACHE.kernels.get(key) or CACHE.kernels.keep(key, (plan_at(place),))
        if plan is None:
            return
        taken.append(plan.name)
        yield plan
