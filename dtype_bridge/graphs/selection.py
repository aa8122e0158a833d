"""Which kernel runs a problem. Running, `check` and `autotune` all walk the same ranked offers."""

import contextlib
import functools
import importlib.metadata
import itertools
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import dtype_bridge
from dtype_bridge.dtypes.errors import ArgumentError, UnsupportedGraphError, suggest
from dtype_bridge.graphs import disk, probe, routes
from dtype_bridge.graphs.cache import CACHE
from dtype_bridge.graphs.cards import Target
from dtype_bridge.graphs.operator import Operands
from dtype_bridge.graphs.problem import Problem
from dtype_bridge.graphs.routes.route import Kernel, Offer, Route, Widening

_choosing = threading.RLock()  # Threads that want the same kernel wait for one compile.


class EmulationWarning(UserWarning):
    """Operands were widened, because the card cannot multiply them as they are."""


class Policy(NamedTuple):
    """What a caller asks of the way to run, as opposed to the result."""

    route: str | None = None
    strict: bool = False


class Choice(NamedTuple):
    route: str
    offer: Offer
    kernel: Kernel

    @property
    def name(self) -> str:
        return f"{self.route}/{self.offer.name}/{self.kernel.name}"


def _routes(name: object) -> list[Route]:
    known = {route.NAME: route for route in routes.ROUTES}
    key = name.strip().lower() if isinstance(name, str) else name
    if key is not None and key not in list(known):
        raise ArgumentError(f"Unknown route {name!r}. {suggest(str(key), list(known))}")
    return [route for title, route in known.items() if key in (None, title)]


def check_policy(policy: Policy) -> None:
    _routes(policy.route)


def ranked_offers(problem: Problem, target: Target, route: str | None) -> list[tuple[str, Offer]]:
    chosen = _routes(route)
    chosen = _routes("torch") if problem.is_empty else chosen  # No kernel runs, on any route.
    found = [(way.NAME, offer) for way in chosen for offer in way.offers(problem.bucketed, target)]
    return sorted(found, key=lambda pair: (pair[1].widening, pair[1].fusion))


def no_kernel(problem: Problem, target: Target, route: str | None) -> str:
    who = "No route has a" if route is None else f"The route {route!r} has no"
    return f"{who} kernel for {problem} on {target.card.name if target.card else target.device}."


@functools.cache
def _versions() -> tuple[str, ...]:
    """Those of everything that a route's kernels come from."""
    found = [dtype_bridge.__version__, torch.__version__]
    for package in ("triton", "nvidia-cudnn-frontend"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(importlib.metadata.version(package))
    return tuple(found)


def _record_key(kind: object, problem: Problem, target: Target) -> tuple[Any, ...]:
    where = target.card[:4] if target.card else target.device and target.device.type
    return kind, problem.bucketed.key, where, tuple(target.settings), _versions()


def _is_sound(choice: Choice, problem: Problem, target: Target) -> bool:
    """Probes a kernel the first time that any process uses it on this kind of device."""
    if choice.offer.is_proven:
        return True
    assert target.device is not None
    key = _record_key(("probe", choice.name, choice.kernel.key), problem, target)
    if (record := disk.read(key)) is not None:
        fault = record[0]["fault"]
    else:
        try:
            fault = probe.fault_of(
                choice.kernel.prepare(problem), problem, target.device, target.settings.tf32
            )
            disk.write(key, {"fault": fault})
        except torch.OutOfMemoryError:
            warnings.warn(
                f"{choice.name} runs untested: there is no memory for its probe.", stacklevel=1
            )
            return True
        except (RuntimeError, ValueError) as error:  # Not recorded, since it may not last.
            fault = f"it raised {error!r:.200}"
    if fault is not None:
        warnings.warn(
            f"The kernel {choice.name} is dropped for {problem}: {fault}.",
            RuntimeWarning,
            stacklevel=1,
        )
    return fault is None


def _choices(offers: list[tuple[str, Offer]], each: int | None = None) -> Iterator[Choice]:
    for route, offer in offers:
        for kernel in itertools.islice(offer.kernels(), each):
            yield Choice(route, offer, kernel)


def _tuned(offers: list[tuple[str, Offer]], key: object) -> Iterator[Choice]:
    name = (disk.read(key) or ({},))[0].get("name", "")
    own = [(route, offer) for route, offer in offers if name.startswith(f"{route}/{offer.name}/")]
    return itertools.islice((choice for choice in _choices(own) if choice.name == name), 1)


def _on_device(target: Target) -> Any:
    if not target.is_real_card:
        return contextlib.nullcontext()
    if torch.cuda.is_current_stream_capturing():
        raise UnsupportedGraphError("Run this call once, on this thread, before capturing it.")
    return torch.cuda.device(target.device)


def _shelf(target: Target) -> Any:
    return CACHE.choices[target.card is not None]


def choose(problem: Problem, target: Target, policy: Policy) -> Choice:
    """The tuned kernel of the problem's bucket, or else the best one that passes its probe."""
    key, on_card = (problem.bucketed, target, policy), target.card is not None
    if (choice := _shelf(target).get(key)) is not None:
        return choice
    with _choosing, _on_device(target):
        if (choice := _shelf(target).get(key)) is not None:
            return choice
        offers = ranked_offers(problem, target, policy.route)
        allowed = [pair for pair in offers if not (on_card and policy.strict and pair[1].widening)]
        tuned = _tuned(allowed, _record_key(("tuned", policy.route), problem, target))
        for choice in itertools.chain(tuned, _choices(allowed)):
            if _is_sound(choice, problem, target):
                if on_card and choice.offer.widening:
                    warnings.warn(choice.offer.reason, EmulationWarning, stacklevel=1)
                return _shelf(target).keep(key, choice)
    if len(allowed) < len(offers):
        raise UnsupportedGraphError(f"{offers[-1][1].reason} strict=True refuses that.")
    raise UnsupportedGraphError(no_kernel(problem, target, policy.route))


def seconds(run: Callable[[], object], device: torch.device, repeats: int) -> float:
    """For one call: the median of three laps, after one to warm up."""

    def lap() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() - start

    return statistics.median([lap() for _ in range(4)][1:]) / repeats


def autotune(
    problem: Problem, target: Target, policy: Policy, operands: Operands, each: int, repeats: int
) -> None:
    """Times up to `each` kernels of every offer, on every route, and keeps the fastest."""
    assert target.device is not None
    # A call that is native stays so: widening would change its rounding.
    native = choose(problem, target, policy).offer.widening == Widening.NONE
    offers = [
        pair
        for pair in ranked_offers(problem, target, policy.route)
        if not (native and pair[1].widening)
    ]
    with _choosing, _on_device(target), torch.no_grad():
        times = {
            choice.name: seconds(
                functools.partial(choice.kernel.prepare(problem), operands, None),
                target.device,
                repeats,
            )
            for choice in _choices(offers, each)
            if _is_sound(choice, problem, target)
        }
        name = min(times, key=times.__getitem__)
        disk.write(
            _record_key(("tuned", policy.route), problem, target), {"name": name, "seconds": times}
        )
        for strict in (False, True)[: 1 + native]:
            best = next(choice for choice in _choices(offers, each) if choice.name == name)
            _shelf(target).keep((problem.bucketed, target, policy._replace(strict=strict)), best)
        CACHE.calls[target.device.type == "cuda"].clear()


def verdict(problem: Problem, target: Target, route: str | None) -> tuple[Choice | None, bool]:
    """What a run would take if every probe passed, and whether the real card might do better."""
    doubts = []
    for name, offer in ranked_offers(problem, target, route):
        if offer.needs_card and not target.is_real_card:
            doubts.append(offer.widening)
        if (choice := next(_choices([(name, offer)]), None)) is not None:
            return choice, bool(offer.widening) and Widening.NONE in doubts
    return None, bool(doubts)


def standby(problem: Problem, target: Target, route: str | None) -> list[Choice]:
    """The first choice and, if that compiles nothing, the first as native that does."""
    found: list[Choice] = []
    for pair in ranked_offers(problem, target, route):
        if found and (found[-1].kernel.key or pair[1].widening > found[0].offer.widening):
            break
        found += _choices([pair], 1)
    return found
