"""Choosing, probing and tuning a kernel."""

import time
import warnings
from types import SimpleNamespace

import described
import pytest
import torch
from cases import BF16
from cudnn_launch import tensors
from helpers import python, sqnr

import dtype_bridge as db
from dtype_bridge.graphs import routes
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.ops.arithmetic import Arithmetic
from dtype_bridge.graphs.runtime import selection
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.graphs.runtime.route import Candidate, Fusion, Kernel, Upcast, computed_with
from dtype_bridge.graphs.runtime.selection import Policy

X, W = torch.arange(24.0).view(3, 8) - 9, torch.arange(40.0).view(5, 8) % 7


@pytest.fixture
def add_route(monkeypatch, empty_cache):
    """Puts a route first. Its kernels apply these functions to the right product."""

    def add(**kernels):
        calls = []

        def kernel(name, change):
            def multiply(x, w, offsets, bias, dtype):
                calls.append(name)
                return change(x @ w.mT)

            return Kernel(name, computed_with(lambda problem: Arithmetic(torch.float32, multiply)))

        found = [kernel(*pair) for pair in kernels.items()]
        candidate = Candidate("only", Upcast.NONE, Fusion.WHOLE, "", lambda: iter(found))
        route = SimpleNamespace(NAME="test", candidates=lambda problem, target: iter([candidate]))
        monkeypatch.setattr(selection, "ROUTES", [route, *routes.ROUTES])
        return calls

    return add


def last_column_wrong(y):
    return torch.cat([y[:, :-1], y[:, :1]], 1)


def raises(y):
    raise RuntimeError("an illegal instruction")


@pytest.mark.parametrize("fault", [lambda y: y * 1.01, last_column_wrong, lambda y: y / 0, torch.t])
def test_a_wrong_kernel_is_dropped_and_stays_so_in_later_processes(fault, add_route):
    calls = add_route(wrong=fault, right=lambda y: y)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="test/only/wrong is dropped"):
            assert torch.equal(db.linear(X, W), X @ W.mT)
        CACHE.forget()
        calls.append("next process")
    assert calls[0] == "wrong" and calls[-3:] == ["next process", "right", "next process"]


def test_a_route_with_no_sound_kernel_falls_to_the_next_unless_it_is_forced(add_route):
    add_route(broken=raises)
    with pytest.warns(RuntimeWarning, match="illegal instruction"):
        assert torch.equal(db.linear(X, W), X @ W.mT)
    with pytest.raises(db.UnsupportedGraphError, match="'test' has no kernel.*illegal instruction"):
        db.linear(X, W, route="test")


def test_a_probe_leaves_the_random_state_alone(add_route):
    add_route(right=lambda y: y)
    state = torch.get_rng_state()
    db.linear(X, W)
    assert torch.equal(state, torch.get_rng_state())


def test_autotune_compares_across_routes_and_keeps_its_choice_on_disk(add_route, monkeypatch):
    calls = add_route(slow=lambda y: time.sleep(0.02) or y, wrong=torch.zeros_like)
    graph = db.graph(db.linear, X, W)
    graph(X, W)
    assert calls[-1] == "slow"
    with pytest.warns(RuntimeWarning, match="wrong is dropped"):
        assert graph.autotune(X, W, repeats=1) is graph
    calls.clear()
    for _ in range(2):
        assert torch.equal(db.linear(X, W), X @ W.mT) and not calls
        CACHE.forget()
    db.clear_cache()
    db.linear(X, W)
    assert calls[-1] == "slow"


def run_on(gpu, function, *operands, policy=Policy(), **options):  # noqa: B008
    call = call_of(function, *operands, **options)
    problem = db.graph(function, *operands, **options)._problem
    search = selection.Search(problem, described.target(gpu), policy, call.operands)
    return search.choice(), search.first_run(None)[1][0]


def layer(scheme, rows):
    x, w = (db.quantize(torch.randn(n, 512).to(BF16), scheme) for n in (rows, 384))
    return (
        x,
        w,
        torch.nn.functional.silu(x.dequantize(torch.float64) @ w.dequantize(torch.float64).mT),
    )


@pytest.mark.driver
@pytest.mark.parametrize(
    ("gpu", "scheme", "padded"), [("h100", "fp8_row", 224), ("b200", "nvfp4", 200)]
)
@pytest.mark.newest_torch
def test_a_compiled_plan_passes_its_probe_and_runs_on_a_buckets_rows(gpu, scheme, padded):
    x, w, expected = layer(scheme, 200)
    with described.interpreting() as launches, warnings.catch_warnings(action="error"):
        choice, y = run_on(gpu, db.linear, x, w, activation="silu")
    assert choice.route == "cudnn" and sqnr(expected, y) > 50
    assert list(launches[-1].values())[-1].shape == (padded, 384)


@pytest.mark.driver
@pytest.mark.newest_torch
def test_a_plan_that_reads_its_scales_wrongly_gives_way_to_another_route(empty_cache, monkeypatch):
    def forget_scale(graph):
        for tensor in tensors(graph):
            tensor.strides = (0, 0, 0) if tensor.name == "a.scale" else tensor.strides

    x, w, expected = layer("fp8_row", 200)
    every_kernel = selection.Search.built
    monkeypatch.setattr(
        selection.Search, "built", lambda self, candidates: every_kernel(self, candidates, 1)
    )
    with described.interpreting(forget_scale), pytest.warns(RuntimeWarning, match="cudnn/fp8"):
        choice, y = run_on("h100", db.linear, x, w, activation="silu")
    assert choice.route == "torch" and sqnr(expected, y) > 45


def test_emulation_warns_and_strict_refuses_it(empty_cache):
    x, w = torch.randn(4, 64).to(BF16), db.quantize(torch.randn(16, 64), "mxfp6")
    with pytest.warns(db.EmulationWarning, match="upcast to bfloat16"):
        run_on("h100", db.linear, x, w, policy=Policy("torch"))
    with pytest.raises(db.UnsupportedGraphError, match="strict=True"):
        run_on("h100", db.linear, x, w, policy=Policy(None, True))


@pytest.mark.slow
def test_a_process_that_is_forked_while_a_thread_chooses_a_kernel_does_not_hang():
    code = """
        import os, signal, threading, torch, dtype_bridge as db
        from unittest import mock
        from dtype_bridge.graphs.ops.matmul import Linear

        def pause(*arguments, real=Linear.padded):
            if threading.current_thread() is not threading.main_thread():
                paused.set(), forked.wait()
            return real(*arguments)

        torch.set_num_threads(1)
        x, statuses = torch.ones(4, 8), []
        for rows, name in enumerate(["padded", "products"], 1):
            paused, forked, real = threading.Event(), threading.Event(), getattr(Linear, name)
            with mock.patch.object(Linear, name, lambda *given: pause(*given, real=real)):
                thread = threading.Thread(target=db.linear, args=(x, db.quantize(x[:rows], "fp8")))
                thread.start(), paused.wait()
                if os.fork() == 0:
                    signal.alarm(20)
                    os._exit(int(db.linear(x[0, :3], x[:1, :3]).item() != 3))
                forked.set(), thread.join()
            statuses.append(os.wait()[1])
        print(statuses)
    """
    assert python(code) == "[0, 0]"
