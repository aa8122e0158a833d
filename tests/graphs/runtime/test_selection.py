"""Choosing, probing and tuning a kernel."""

import importlib.metadata
import warnings
from types import SimpleNamespace
from unittest import mock

import described
import pytest
import torch
from cases import BF16
from cudnn_launch import tensors
from fake_routes import fake_candidate, fake_kernel, only_routes
from helpers import python, sqnr
from operator_calls import blank, problem_of, refusal

import dtype_bridge as db
from dtype_bridge.graphs import gpus, routes
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.ops.arithmetic import Arithmetic
from dtype_bridge.graphs.ops.matmul import LINEAR
from dtype_bridge.graphs.runtime import probe, selection
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.graphs.runtime.route import Candidate, Fusion, Kernel, Upcast, computed_with
from dtype_bridge.graphs.runtime.selection import Policy

X, W = torch.arange(24.0).view(3, 8) - 9, torch.arange(40.0).view(5, 8) % 7

PROBLEM = problem_of(db.linear, X, W)
H100, ON_CPU = (
    described.target("h100"),
    gpus.target_for_device(torch.device("cpu"), LINEAR.tf32_switch),
)
REAL_H100 = H100._replace(gpu=H100.gpu._replace(properties=None))
RIGHT, WRONG = fake_kernel("right"), fake_kernel("wrong", torch.zeros_like)
IN_REGISTERS, IN_MEMORY = {"upcast": Upcast.IN_REGISTERS}, {"upcast": Upcast.IN_MEMORY}


def search(target=ON_CPU, route=None, strict=False):
    return selection.Search(PROBLEM, target, Policy(route, strict), (X, W, None, None, None))


def failing(name, error):
    return fake_kernel(name, mock.Mock(side_effect=error))


def ranking(problem, target):
    first = [
        fake_candidate("last resort", fusion=Fusion.LAST_RESORT, **IN_MEMORY),
        fake_candidate("memory", **IN_MEMORY),
        fake_candidate("registers", fusion=Fusion.PRODUCTS, leaves_gpu_idle=True, **IN_REGISTERS),
        fake_candidate("native last resort", fusion=Fusion.LAST_RESORT),
        fake_candidate("idle", leaves_gpu_idle=True),
        fake_candidate("unfused", fusion=Fusion.PRODUCTS),
        fake_candidate("fused"),
    ]
    with only_routes(b=first, a=[fake_candidate("fused too")]):
        return [entry.name for entry in selection.ranked_candidates(problem, target, None)]


def test_native_comes_first_then_a_busy_gpu_then_fusion_then_the_order_of_the_routes():
    assert ranking(PROBLEM, H100) == [
        "b/fused", "a/fused too", "b/unfused", "b/idle", "b/native last resort",
        "b/registers", "b/memory", "b/last resort",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("function", "shapes", "target", "better"),
    [
        (db.linear, [(448, 8), (5, 8)], H100, "b/registers"),
        (db.linear, [(449, 8), (5, 8)], H100, "b/memory"),  # Its bucket has 512 rows.
        (db.linear, [(3, 900, 8), (5, 8)], H100, "b/memory"),
        (db.linear, [(900, 8), (5, 8)], ON_CPU, "b/registers"),
        (db.linear, [(511, 8), (5, 8), (511, 5)], H100, "b/registers"),
        (db.matmul, [(900, 8), (2, 8, 5)], H100, "b/registers"),
        (db.grouped_linear, [(1280, 8), (3, 5, 8), (3,)], H100, "b/registers"),
        (db.grouped_linear, [(1536, 8), (3, 5, 8), (3,)], H100, "b/memory"),
    ],
)
def test_from_512_rows_a_gpu_upcasts_a_weight_once_in_memory(function, shapes, target, better):
    operands = [blank(*shape, dtype=torch.int32 if shape == (3,) else None) for shape in shapes]
    assert ranking(problem_of(function, *operands), target)[5] == better


def test_a_route_may_be_named_as_typed_but_an_empty_problem_goes_to_torch():
    empty = problem_of(db.grouped_linear, X, W[None, :0], torch.tensor([3]))
    with only_routes(torch=[fake_candidate("one")], other=[fake_candidate("two")]):
        for problem, name in (PROBLEM, "other/two"), (empty, "torch/one"):
            (entry,) = selection.ranked_candidates(problem, H100, " Other")
            assert entry.name == name
        with refusal("Unknown route 'othr'. Did you mean 'other'"):
            selection.check_policy(Policy("othr"))


def test_a_choice_is_kept_for_its_bucket_on_its_own_kind_of_device(empty_cache):
    with only_routes(a=[fake_candidate("c", RIGHT)]):
        choices = search().choice(), search(H100).choice()
    assert [list(shelf.values()) for shelf in CACHE.choices] == [[choices[0]], [choices[1]]]
    longer = selection.Search(PROBLEM.resized_to_rows(4), ON_CPU, Policy(), ())
    assert longer.choice() is choices[0] and choices[0].name == "a/c/right"


def test_a_thread_that_waited_for_another_takes_its_choice(empty_cache):
    with only_routes(a=[fake_candidate("c", RIGHT)]):
        choice = search().choice()
    with mock.patch.object(CACHE.choices[False], "get", side_effect=[None, choice]):
        assert search().choice() is choice


def test_a_proven_kernel_is_not_probed_and_any_other_once_on_each_machine(empty_cache):
    def is_probed(target, **flags):
        CACHE.choices[0].clear(), CACHE.choices[1].clear()
        spy = mock.Mock(side_effect=lambda y: y)
        with only_routes(a=[fake_candidate("c", fake_kernel("k", spy), **flags)]):
            search(target).choice()
        return spy.called

    with_tf32 = H100._replace(settings=gpus.Settings(True, False))
    targets = ON_CPU, ON_CPU, H100, described.target("h200"), with_tf32, H100
    assert not is_probed(ON_CPU, is_proven=True)
    assert [is_probed(target) for target in targets] == [True, False, True, True, True, False]
    CACHE.forget()
    assert not is_probed(H100)
    for version in "another", importlib.metadata.PackageNotFoundError():
        selection._versions.cache_clear()
        with mock.patch.object(importlib.metadata, "version", side_effect=[version] * 2):
            assert is_probed(H100)
        selection._versions.cache_clear()


@pytest.mark.parametrize(
    ("kernels", "start"),
    [
        (
            [WRONG],
            "a/c/wrong is dropped for {}: its result is off by 1, where rounding explains 0.0001.",
        ),
        ([OSError("no gcc")], "a/c is dropped for {}: OSError: no gcc."),
        ([failing(name, KeyError(1)) for name in "xy"], "a/c/x is dropped for {}: KeyError: 1."),
        (
            [failing(name, KeyError(number)) for number, name in enumerate("uvwxyz")],
            "a/c/u is dropped for {}: KeyError: 0. 5 more failed too.",
        ),
    ],
)
def test_one_warning_names_the_first_kernel_that_was_dropped(kernels, start, empty_cache):
    with (
        only_routes(a=[fake_candidate("c", *kernels)], b=[fake_candidate("d", RIGHT)]),
        pytest.warns(RuntimeWarning) as caught,
    ):
        run, (y,) = search().first_run(None)
    assert [str(each.message) for each in caught] == [
        f"The kernel {start.format(PROBLEM)} b/d/right runs in its place."
    ]
    assert torch.equal(y, X @ W.mT) and torch.equal(run((W, X), None)[0], y.mT)


def test_each_route_warns_once_of_a_cause(empty_cache):
    def warns(route, candidate):
        CACHE.choices[False].clear()
        broken = {route: [fake_candidate(candidate, OSError("no gcc"))]}
        with (
            only_routes(**broken, z=[fake_candidate("d", RIGHT)]),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            search().first_run(None)
        return bool(caught)

    assert [warns("a", "c"), warns("a", "e"), warns("b", "c")] == [True, False, True]


def test_a_kernel_that_fails_at_its_first_run_gives_way_unless_it_is_the_last_resort(empty_cache):
    kernels = failing("k", KeyError("late")), RIGHT
    with (
        only_routes(a=[fake_candidate("c", *kernels, is_proven=True)]),
        pytest.warns(RuntimeWarning, match="a/c/k is dropped.*late"),
    ):
        assert torch.equal(search().first_run(None)[1][0], X @ W.mT)
    last = fake_candidate("c", *kernels, fusion=Fusion.LAST_RESORT, is_proven=True)
    with only_routes(a=[last]), pytest.raises(KeyError, match="late"):
        search(route="a").first_run(None)


@pytest.mark.parametrize("step", ["build", "check", "run"])
def test_an_error_that_any_kernel_would_meet_drops_none(step, empty_cache):
    error = db.ArgumentError("the caller's")
    kernel = error if step == "build" else failing("k", error)
    with (
        only_routes(a=[fake_candidate("c", kernel, RIGHT, is_proven=step == "run")]),
        refusal("the caller's"),
    ):
        search().first_run(None)
    assert not CACHE.faults


@pytest.mark.parametrize(("kernel", "is_used"), [(RIGHT, True), (WRONG, False)])
def test_with_no_memory_the_callers_operands_decide_for_this_process(kernel, is_used, empty_cache):
    choice = selection.KernelChoice("a", fake_candidate("c"), kernel)
    with mock.patch.object(probe, "seeded_operands", side_effect=torch.OutOfMemoryError()) as spy:
        assert [search().passes_check(choice) for _ in range(2)] == [is_used] * 2
    assert spy.call_count == 1 and db.cache_info().entries == 0


def test_only_a_gpu_warns_of_an_upcast_or_refuses_it(empty_cache):
    native = fake_candidate("native", failing("x", KeyError(1)), failing("y", KeyError(1)))
    with only_routes(a=[fake_candidate("upcast", RIGHT, **IN_MEMORY)], b=[native]):
        with warnings.catch_warnings(action="error"):
            search(route="a", strict=True).first_run(None)
        with pytest.warns(db.EmulationWarning, match="Because of upcast."):
            search(H100, route="a").first_run(None)
        with pytest.raises(db.UnsupportedGraphError) as caught:
            search(H100, strict=True).choice()
    assert str(caught.value) == (
        "Because of upcast. strict=True refuses that. b/native/x failed: KeyError: 1."
    )
    with only_routes(a=[fake_candidate("c", RIGHT)]), warnings.catch_warnings(action="error"):
        search(H100, strict=True).first_run(None)


def test_with_no_kernel_the_error_names_the_route_and_the_device(empty_cache):
    with only_routes(a=[]):
        with refusal(f"No route has a kernel for {PROBLEM} on h100.", db.UnsupportedGraphError):
            search(H100, strict=True).choice()
        with refusal(
            f"The route 'a' has no kernel for {PROBLEM} on cpu.", db.UnsupportedGraphError
        ):
            search(route="a").choice()


def test_nothing_is_compiled_while_a_cuda_graph_is_captured(empty_cache):
    with (
        mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True),
        refusal("before capturing it", db.UnsupportedGraphError),
    ):
        search(REAL_H100).choice()


@pytest.mark.filterwarnings("ignore:The kernel a/first/wrong is dropped")
@pytest.mark.parametrize(("upcast", "best"), [({}, "b/second/y"), (IN_MEMORY, "b/upcast/z")])
def test_tuning_keeps_the_fastest_right_kernel_that_rounds_alike(upcast, best, empty_cache):
    def taking(name, seconds):
        return fake_kernel(name, lambda y: times.append(seconds) or y)

    times = []
    a = [fake_candidate("first", taking("w", 5), WRONG, taking("not timed", 0), **upcast)]
    b = [fake_candidate("second", taking("x", 4), taking("y", 3), **upcast)]
    b.append(fake_candidate("upcast", taking("z", 1), **IN_MEMORY))
    timer = mock.patch.object(selection, "seconds", lambda run, *_: run() and times[-1])
    CACHE.calls[False].keep("key", None), CACHE.calls[True].keep("key", None)
    with only_routes(a=a, b=b), timer:
        search(H100).tune(each=2, repeats=1)
        assert [len(shelf) for shelf in CACHE.calls] == [0, 1]
        kept = {key[2].strict: choice.name for key, choice in CACHE.choices[True].items()}
        assert kept == dict.fromkeys([False] if upcast else [False, True], best)
        CACHE.forget()
        assert search(H100).choice().name == best
        assert search(H100, route="a").choice().name == "a/first/w"
    CACHE.forget()
    with only_routes(a=a):
        assert search(H100).choice().name == "a/first/w"


def test_a_time_is_the_median_of_three_laps_after_a_first():
    run, clock = mock.Mock(), [0, 100, 100, 130, 130, 132, 200, 209]
    for device, waits in ("cpu", 0), ("cuda", 4):
        with (
            mock.patch.object(
                selection, "time", SimpleNamespace(perf_counter=iter(clock).__next__)
            ),
            mock.patch.object(torch.accelerator, "synchronize") as synchronize,
        ):
            assert selection.seconds(run, torch.device(device), repeats=6) == 9 / 6
        assert synchronize.call_count == waits
    assert run.call_count == 2 * 4 * 6


@pytest.mark.parametrize(
    ("undecided", "built", "target", "may_do_better"),
    [
        ({}, IN_MEMORY, H100, True),
        ({}, IN_MEMORY, REAL_H100, False),
        ({}, {}, H100, False),
        (IN_REGISTERS, IN_MEMORY, H100, False),
        (IN_REGISTERS, None, H100, True),
        ({}, None, REAL_H100, False),
    ],
)
def test_a_forecast_is_open_if_only_the_real_gpu_can_build_a_better_kind_of_kernel(
    undecided, built, target, may_do_better
):
    found = [fake_candidate("refused"), fake_candidate("open", needs_real_gpu=True, **undecided)]
    if built is not None:
        found.append(fake_candidate("built", RIGHT, KeyError("not built"), **built))
    with only_routes(a=found):
        choice, is_open = selection.forecast(PROBLEM, target, None)
    assert is_open is may_do_better
    assert choice is None if built is None else choice.name == "a/built/right"


@pytest.mark.parametrize(
    ("kinds", "taken"),
    [
        ([(None, {}), (None, {}), ("key", {}), ("key", {})], 3),
        ([("key", {}), ("key", {})], 1),
        ([(None, {}), ("key", IN_REGISTERS)], 1),
        ([(None, IN_REGISTERS), (None, IN_REGISTERS), ("key", IN_MEMORY)], 2),
    ],
)
def test_fallbacks_are_as_native_and_end_with_a_compiled_kernel(kinds, taken):
    found = [
        fake_candidate(str(number), fake_kernel("k", key=key), WRONG, **upcast)
        for number, (key, upcast) in enumerate(kinds)
    ]
    with only_routes(a=[fake_candidate("refused"), *found]):
        choices = selection.choice_and_fallbacks(PROBLEM, H100, None)
    assert [choice.name for choice in choices] == [f"a/{number}/k" for number in range(taken)]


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


def run_on(gpu, function, *operands, **options):
    call = call_of(function, *operands, **options)
    problem = db.graph(function, *operands, **options)._problem
    search = selection.Search(problem, described.target(gpu), Policy(), call.operands)
    return search.choice(), search.first_run(None)[1][0]


def layer(scheme, rows):
    x, w = (db.quantize(torch.randn(n, 512).to(BF16), scheme) for n in (rows, 384))
    return (
        x,
        w,
        torch.nn.functional.silu(x.dequantize(torch.float64) @ w.dequantize(torch.float64).mT),
    )


@pytest.mark.slow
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


@pytest.mark.slow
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
