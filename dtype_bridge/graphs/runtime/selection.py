"""Which kernel runs a problem. Running, `check` and `autotune` walk the same ranked candidates.

A problem is an operator with its options and its operands' types, shapes and strides. Its bucket is
the same problem with its sizes rounded up, and its family is all problems of the same layer, at any
batch size. The target is the device, with torch's settings. A route is a back end, such as "cudnn".
A candidate is one of a route's methods, and has kernels, which are compiled on demand. A choice is
one kernel, with its candidate and route.

A candidate is native if it multiplies the operands as they are stored, and emulated if it upcasts
them to floats first. The first-use check, or probe, runs a kernel once and compares it with torch.
"""

import contextlib
import functools
import importlib.metadata
import itertools
import math
import statistics
import time
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, UnsupportedGraphError, suggest
from dtype_bridge.dtypes.locks import ForkSafeLock
from dtype_bridge.dtypes.version import __version__
from dtype_bridge.graphs.gpus import Target
from dtype_bridge.graphs.ops.operands import Operand, Operands
from dtype_bridge.graphs.runtime import disk, probe
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import ROUTES, Candidate, Fusion, Kernel, Route, Run, Upcast
from dtype_bridge.tensors.kernels.failures import NOT_THE_KERNELS_FAULT, cause_of, warn_once

# From so many rows, upcasting a weight once in memory costs less than doing it in every tile.
_MANY_ROWS = 512
_choosing = ForkSafeLock()  # Threads that want the same kernel wait for one compile.


class EmulationWarning(UserWarning):
    """Operands were upcast, because the GPU cannot multiply them as they are."""


class Policy(NamedTuple):
    """How a caller wants a call to run: on which route, and whether upcasting is refused."""

    route: str | None = None
    strict: bool = False


class RouteCandidate(NamedTuple):
    """A candidate, with the name of the route that lists it."""

    route: str
    candidate: Candidate

    @property
    def name(self) -> str:
        return f"{self.route}/{self.candidate.name}"


class KernelChoice(NamedTuple):
    """One kernel, with the candidate and the name of the route that it comes from."""

    route: str
    candidate: Candidate
    kernel: Kernel

    @property
    def name(self) -> str:
        return f"{self.route}/{self.candidate.name}/{self.kernel.name}"


class _KernelRaisedError(Exception):
    """Tells an error of the kernel from one of the check around it."""


def _routes(name: object) -> list[Route]:
    """Returns the route with this name, or all for None. An unknown name is an ArgumentError."""
    if name is None:
        return ROUTES
    known = {route.NAME: route for route in ROUTES}
    key = str(name).strip().lower()
    if key not in known:
        raise ArgumentError(f"Unknown route {name!r}. {suggest(key, list(known))}")
    return [known[key]]


def check_policy(policy: Policy) -> None:
    """Raises ArgumentError if the policy names an unknown route."""
    _routes(policy.route)


def _rows_per_weight(problem: Problem) -> int:
    """Returns how many rows of the bucket a weight multiplies, or an expert does on average.

    It is 0 for an empty problem, and for one that has no product with a weight.
    """
    if not problem.products or problem.is_empty:
        return 0
    x, w, *_ = problem.bucketed.products[0]  # The padded input and the weight, as meta tensors.
    rows = math.prod(x.shape[:-1])
    experts = math.prod(w.shape[:-2])  # 1 for a single weight.
    return rows // experts


def _rank(candidate: Candidate, has_many_rows: bool) -> tuple[int, ...]:
    """Returns a key to sort by, the best first. Among equals, the order of the routes decides.

    With `has_many_rows`, upcasting a weight once in memory beats upcasting it in every tile.
    """
    best_upcast = Upcast.IN_MEMORY if has_many_rows else Upcast.IN_REGISTERS
    is_emulated = candidate.upcast != Upcast.NONE
    is_last_resort = candidate.fusion == Fusion.LAST_RESORT
    is_slower_upcast = candidate.upcast != best_upcast
    return (
        is_emulated,
        is_last_resort,
        is_slower_upcast,
        candidate.leaves_gpu_idle,
        candidate.fusion,
    )


def ranked_candidates(
    problem: Problem, target: Target, route_name: str | None
) -> list[RouteCandidate]:
    """Returns the methods that could run the problem at its rounded-up sizes, the best first.

    They come from the route `route_name`, or from all routes if that is None. Nothing is compiled.
    """
    allowed = _routes(route_name)
    if problem.is_empty:  # It needs no kernel, so torch takes it whichever route is named.
        allowed = _routes("torch")
    candidates = []
    for route in allowed:
        for candidate in route.candidates(problem.bucketed, target):
            candidates.append(RouteCandidate(route.NAME, candidate))
    has_many_rows = target.gpu is not None and _rows_per_weight(problem) >= _MANY_ROWS
    return sorted(candidates, key=lambda entry: _rank(entry.candidate, has_many_rows))


def _native_only(candidates: list[RouteCandidate]) -> list[RouteCandidate]:
    """Returns the candidates that do not upcast their operands."""
    return [entry for entry in candidates if entry.candidate.upcast == Upcast.NONE]


def no_kernel(problem: Problem, target: Target, route: str | None) -> str:
    """Returns the message for a problem that has no kernel."""
    who = "No route has a" if route is None else f"The route {route!r} has no"
    where = target.gpu.name if target.gpu else target.device
    return f"{who} kernel for {problem} on {where}."


@functools.cache
def _versions() -> tuple[str, ...]:
    """Returns the versions of everything that a route's kernels come from."""
    versions = [__version__, str(torch.__version__)]
    for package in ("triton", "nvidia-cudnn-frontend"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(importlib.metadata.version(package))
    return tuple(versions)


def _machine_key(target: Target) -> Hashable:
    """Returns the device, settings and library versions, as part of a key of the disk cache."""
    assert target.device is not None
    processor = (target.gpu.name, *target.gpu.key) if target.gpu else target.device.type
    return processor, tuple(target.settings), _versions()


def _kernel_choices(entry: RouteCandidate) -> Iterator[KernelChoice]:
    """Yields a candidate's kernels, each compiled when it is asked for."""
    kernels = entry.candidate.kernels()
    return (KernelChoice(entry.route, entry.candidate, kernel) for kernel in kernels)


def _on_device(target: Target) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which the target is CUDA's current device, if it is a real GPU.

    Raises UnsupportedGraphError while a CUDA graph is being captured.
    """
    if not target.is_real_gpu:
        return contextlib.nullcontext()
    if torch.cuda.is_current_stream_capturing():
        raise UnsupportedGraphError("Run this call once, on this thread, before capturing it.")
    return torch.cuda.device(target.device)


class Search:
    """Looks for a kernel for one call, and keeps the reason why each better one was dropped."""

    def __init__(
        self, problem: Problem, target: Target, policy: Policy, operands: Operands
    ) -> None:
        self.problem = problem
        self.target = target
        self.policy = policy
        self.operands = operands
        self.dropped: dict[str, str] = {}  # The name of a kernel or a candidate -> the cause.
        is_gpu = target.gpu is not None
        self._choice_cache = CACHE.choices[is_gpu]  # Shared by all searches in this process.
        self._choice_key = problem.bucketed, target, policy

    def first_run(self, out: Tensor | None) -> tuple[Run, list[Operand]]:
        """Runs the call. Returns the function that ran it, for later calls, and the results.

        Triton compiles a kernel only at its first launch, so even one that passed its check in an
        earlier process may fail here. It is then dropped, and the next best is tried. This warns of
        dropped kernels, and of upcasting on a GPU.
        """
        while True:
            choice = self.choice()
            try:
                run = choice.kernel.prepare(self.problem)  # A function, for this problem's sizes.
                results = run(self.operands, out)
                break
            except NOT_THE_KERNELS_FAULT:  # Such as lack of memory, which any kernel would meet.
                raise
            except Exception as error:
                if choice.candidate.fusion == Fusion.LAST_RESORT:  # Nothing is left to try.
                    raise
                self.dropped[choice.name] = cause_of(error)
        self._warn_of_dropped(choice)
        self._warn_if_emulated(choice)
        return run, results

    def choice(self) -> KernelChoice:
        """Returns the bucket's tuned kernel, or else the best one that passes its check.

        The choice is kept for later calls. Raises UnsupportedGraphError if there is none.
        """
        if (known := self._known_choice()) is not None:
            return known
        # The lock makes threads that want the same kernel wait for one compile.
        with _choosing, _on_device(self.target):
            # Another thread may have chosen while this one waited for the lock.
            if (known := self._known_choice()) is not None:
                return known
            candidates = ranked_candidates(self.problem, self.target, self.policy.route)
            allowed = candidates
            # `strict` refuses to upcast, but only on a GPU.
            if self.policy.strict and self.target.gpu is not None:
                allowed = _native_only(candidates)
            # Both iterators are lazy: a kernel is compiled only if all before it have failed.
            for choice in itertools.chain(self._tuned_choice(allowed), self.built(allowed)):
                if self.passes_check(choice):
                    return self._choice_cache.keep(self._choice_key, choice)
        raise UnsupportedGraphError(self._why_no_kernel(candidates, allowed))

    def _why_no_kernel(
        self, candidates: list[RouteCandidate], allowed: list[RouteCandidate]
    ) -> str:
        """Returns the message for a failed search, with one example for each cause of failure.

        `candidates` are ranked, and `allowed` are those of them that `strict` does not refuse.
        """
        strict_refused_some = len(allowed) < len(candidates)
        if strict_refused_some:
            emulated = candidates[-1].candidate  # Emulated candidates rank last.
            message = f"{emulated.reason} strict=True refuses that."
        else:
            message = no_kernel(self.problem, self.target, self.policy.route)
        for name, cause in self._one_drop_per_cause():
            message += f" {name} failed: {cause}."
        return message

    def _known_choice(self) -> KernelChoice | None:
        """Returns the kernel that this process has already chosen for these rounded-up sizes.

        Returns None if there is none, or if it has failed during this search.
        """
        choice = self._choice_cache.get(self._choice_key)
        return None if choice is None or choice.name in self.dropped else choice

    def built(
        self, candidates: list[RouteCandidate], each: int | None = None
    ) -> Iterator[KernelChoice]:
        """Builds the candidates' kernels one at a time, and yields those that have not failed.

        `each` limits how many are built of every candidate, and None is no limit. If building
        raises, the rest of that candidate is skipped, and `self.dropped` records the cause.
        """
        for entry in candidates:
            try:
                for choice in itertools.islice(_kernel_choices(entry), each):
                    if choice.name not in self.dropped:
                        yield choice
            except NOT_THE_KERNELS_FAULT:
                raise
            except Exception as error:
                self.dropped[entry.name] = cause_of(error)

    @property
    def _tuning_key(self) -> Hashable:
        """The key under which the disk cache holds the name of the bucket's fastest kernel."""
        return "tuned", self.policy.route, self.problem.bucketed.key, _machine_key(self.target)

    def _tuned_choice(self, candidates: list[RouteCandidate]) -> Iterator[KernelChoice]:
        """Yields the kernel that autotuning found fastest, whose name is in the disk cache.

        It yields nothing if there is no such entry, or if `candidates` no longer build that kernel.
        """
        if (stored := disk.read(self._tuning_key)) is None:
            return iter(())
        tuned_name = stored.header["name"]  # route/candidate/kernel
        its_candidates = [entry for entry in candidates if tuned_name.startswith(f"{entry.name}/")]
        matches = (choice for choice in self.built(its_candidates) if choice.name == tuned_name)
        return itertools.islice(matches, 1)

    def passes_check(self, choice: KernelChoice) -> bool:
        """Returns whether a kernel agrees with the reference. If not, `dropped` gets the cause."""
        if choice.candidate.is_proven:  # Our tests run it on this kind of device, so it is trusted.
            return True
        try:
            fault = self._fault_of(choice)
        except _KernelRaisedError as error:  # It may be temporary, so it is not cached.
            fault = cause_of(error)
        if fault is not None:
            self.dropped[choice.name] = fault
        return fault is None

    def _fault_of(self, choice: KernelChoice) -> str | None:
        """Returns what is wrong with a kernel, or None if it passes its first-use check.

        The answer is kept in memory and on disk, so the check runs once on each kind of device.
        Raises _KernelRaisedError if the kernel itself raises.
        """
        key = (
            "probe",
            choice.name,
            choice.kernel.key,  # Tells compiled kernels apart.
            self.problem.family,
            _machine_key(self.target),
        )
        if key in CACHE.faults:
            return CACHE.faults[key]
        if (entry := disk.read(key)) is not None:
            return CACHE.faults.keep(key, entry.header["fault"])
        assert self.target.device is not None
        run = functools.partial(self._run_for_check, choice)
        tf32 = self.target.settings.tf32
        # Seeded operands are random ones with the shapes and strides of the caller's.
        with contextlib.suppress(torch.OutOfMemoryError):
            fault = probe.fault_on_seeded_operands(run, self.problem, self.target.device, tf32)
            disk.write(key, {"fault": fault})
            return CACHE.faults.keep(key, fault)
        # Seeded operands did not fit in memory. The caller's may prove less, so this answer is not
        # written to disk, and later processes check again.
        fault = probe.fault_on_own_operands(run, self.problem, self.operands, tf32)
        return CACHE.faults.keep(key, fault)

    def _run_for_check(self, choice: KernelChoice, operands: Operands) -> list[Operand]:
        """Returns a kernel's results. An error that it causes is raised as _KernelRaisedError."""
        try:
            return choice.kernel.prepare(self.problem)(operands, None)
        except NOT_THE_KERNELS_FAULT:
            raise
        except Exception as error:
            raise _KernelRaisedError from error

    def _one_drop_per_cause(self) -> list[tuple[str, str]]:
        """Returns (name, cause) for the first kernel or candidate dropped for each cause."""
        first_names: dict[str, str] = {}
        for name, cause in self.dropped.items():
            first_names.setdefault(cause, name)
        return [(name, cause) for cause, name in first_names.items()]

    def _warn_if_emulated(self, choice: KernelChoice) -> None:
        """Warns if `choice` upcasts its operands on a GPU, once for all sizes of a layer."""
        if self.target.gpu is None or choice.candidate.upcast == Upcast.NONE:
            return
        reason = choice.candidate.reason
        warn_once((self.problem.family, reason), reason, EmulationWarning)

    def _warn_of_dropped(self, choice: KernelChoice) -> None:
        """Warns that `choice` runs in place of a dropped kernel, once for a route and cause."""
        if not self.dropped:
            return
        drops = self._one_drop_per_cause()
        name, cause = drops[0]
        has_other_causes = len(drops) > 1
        more = f" {len(self.dropped) - 1} more failed too." if has_other_causes else ""
        message = (
            f"The kernel {name} is dropped for {self.problem}: {cause}.{more} "
            f"{choice.name} runs in its place."
        )
        route_name, _, _ = name.partition("/")
        warn_once(("dropped", route_name, cause), message, RuntimeWarning)

    def tune(self, each: int, repeats: int) -> None:
        """Times up to `each` kernels of every candidate, on every route, and keeps the fastest.

        A route that the policy names is the only one tried, and a kernel that fails its check is
        left out. `repeats` is the number of calls in one timing. The fastest kernel is kept in
        memory for this process, and its name on disk for later ones.
        """
        assert self.target.device is not None
        # A call that is native stays so: upcasting would change its rounding.
        is_native = self.choice().candidate.upcast == Upcast.NONE
        candidates = ranked_candidates(self.problem, self.target, self.policy.route)
        if is_native:
            candidates = _native_only(candidates)
        seconds_by_name = {}
        choices_by_name = {}
        # `_choosing` is the lock under which kernels are compiled and chosen.
        with _choosing, _on_device(self.target), torch.no_grad():
            for choice in filter(self.passes_check, self.built(candidates, each)):
                run = choice.kernel.prepare(self.problem)
                call = functools.partial(run, self.operands, None)  # None is for `out`.
                seconds_by_name[choice.name] = seconds(call, self.target.device, repeats)
                choices_by_name[choice.name] = choice
            fastest_name = min(seconds_by_name, key=lambda name: seconds_by_name[name])
            fastest = choices_by_name[fastest_name]
            disk.write(self._tuning_key, {"name": fastest.name, "seconds": seconds_by_name})
            self._keep_tuned(fastest, is_native)
        self._warn_of_dropped(fastest)

    def _keep_tuned(self, fastest: KernelChoice, is_native: bool) -> None:
        """Makes this process use the fastest kernel for these sizes from now on.

        Calls with strict=True get it too only if `is_native`, which says that it does not upcast.
        """
        assert self.target.device is not None
        policies = [self.policy._replace(strict=False)]
        if is_native:
            policies.append(self.policy._replace(strict=True))
        for policy in policies:
            choice_key = self.problem.bucketed, self.target, policy
            self._choice_cache.keep(choice_key, fastest)
        is_cuda = self.target.device.type == "cuda"
        CACHE.calls[is_cuda].clear()  # Cached calls would still run the kernel chosen before.


def seconds(run: Callable[[], object], device: torch.device, repeats: int) -> float:
    """Returns the seconds of one call: the median of three laps, after one to warm up.

    A lap is `repeats` calls, and ends when the device has finished them.
    """

    def lap() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() - start

    lap()
    return statistics.median(lap() for _ in range(3)) / repeats


class Forecast(NamedTuple):
    """What `forecast` expects a run to do, with no kernel launched."""

    choice: KernelChoice | None  # What a run would take if every probe passed.
    real_gpu_may_do_better: bool


def forecast(problem: Problem, target: Target, route: str | None) -> Forecast:
    """Builds the kernel that a run would try first, and says whether a real GPU may do better.

    Some candidates have kernels only on a GPU that is present. For an absent one, the real GPU may
    do better if such a candidate is native and the kernel built is emulated, or if none was built.
    """
    # The `upcast` of each candidate so far that needs the real GPU. Upcast.NONE is native.
    unbuilt_upcasts: list[Upcast] = []
    for entry in ranked_candidates(problem, target, route):
        if entry.candidate.needs_real_gpu and not target.is_real_gpu:
            unbuilt_upcasts.append(entry.candidate.upcast)
        if (choice := next(_kernel_choices(entry), None)) is not None:
            is_emulated = entry.candidate.upcast != Upcast.NONE
            may_be_native = Upcast.NONE in unbuilt_upcasts
            return Forecast(choice, real_gpu_may_do_better=is_emulated and may_be_native)
    return Forecast(None, real_gpu_may_do_better=bool(unbuilt_upcasts))


def choice_and_fallbacks(problem: Problem, target: Target, route: str | None) -> list[KernelChoice]:
    """Returns the kernel that a run would try first, and then its fallbacks, for `precompile`.

    Each is its candidate's first kernel. The list ends with the first that needs compiling, as a
    cuDNN kernel does and torch's operator does not, or before one that upcasts more than the first.
    It is empty if no route has a kernel.
    """
    choices: list[KernelChoice] = []
    for entry in ranked_candidates(problem, target, route):
        if choices:
            # Only a compiled kernel has a key.
            last_is_compiled = choices[-1].kernel.key is not None
            # The order is NONE, IN_REGISTERS, IN_MEMORY.
            upcasts_more = entry.candidate.upcast > choices[0].candidate.upcast
            if last_is_compiled or upcasts_more:
                break
        choices += itertools.islice(_kernel_choices(entry), 1)  # A candidate may have no kernel.
    return choices
