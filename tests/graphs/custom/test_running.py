"""check and compile, and the first calls of a user's graph."""

import math
import warnings
from types import SimpleNamespace
from unittest import mock

import dry_run
import pytest
import torch
from cases import meta
from helpers import python, sqnr
from user_graphs import BF16, epilogue, equal, shifted_product

import dtype_bridge as db
from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.custom import planning, running
from dtype_bridge.graphs.custom.record import GraphKernel, record_of
from dtype_bridge.graphs.graph import Graph
from dtype_bridge.graphs.routes.cudnn import launch, library, plans
from dtype_bridge.graphs.runtime.route import Upcast

CPU = torch.device("cpu")
X = torch.arange(16.0).view(1, 2, 8)


class FakeGpu:
    """CPU tensors stand for a GPU's. The kernel of plan n multiplies x by gains[n]."""

    def __init__(self, monkeypatch):
        self.gains, self.launched, self.upcast, self.reason = [-1], [], Upcast.NONE, ""
        self.target = gpus.target_for("h100", ("cuda", "matmul"))._replace(device=CPU)
        self.count_launch = launch.execute
        monkeypatch.setattr(library, "require_compiler", lambda: None)
        monkeypatch.setattr(planning, "kernels", self.kernels)
        monkeypatch.setattr(gpus, "target_for_device", lambda *_: self.target)
        monkeypatch.setattr(launch, "execute", self.execute)
        monkeypatch.setattr(plans, "loaded", lambda blob, target: SimpleNamespace(execute=blob))

    def kernels(self, graph, record):
        for number in range(len(self.gains)):
            plan = plans.ExecutionPlan(None, f"eng{number}", f"key{number}", 48, "built", b"loaded")
            yield GraphKernel(plan, self.upcast, self.reason)

    def execute(self, plan, buffers, workspace, overrides):
        if workspace.is_meta:
            return self.count_launch(plan, buffers, workspace, overrides)
        self.launched.append(plan.engine)
        self.last_plan = plan
        x, y = buffers.values()
        return y.copy_(x * self.gains[plan.engine])


@pytest.fixture
def gpu(monkeypatch, empty_cache):
    return FakeGpu(monkeypatch)


def negating():
    graph = db.pygraph("h100")
    db.cudnn_output(graph, graph.neg(db.cudnn_tensor(graph, X, "x")), "y", "fp32")
    return graph


def as_if_present(target):
    return target._replace(gpu=target.gpu._replace(properties=None), device=CPU)


@pytest.mark.parametrize(
    ("upcast", "reason", "expected"),
    [
        (Upcast.NONE, "", ("native", 0, "cuDNN compiled a kernel for it.")),
        (Upcast.IN_REGISTERS, "It upcasts.", ("emulated", 0, "It upcasts.")),
    ],
)
def test_check_gives_the_kernels_status_and_the_cost_of_a_call(upcast, reason, expected, gpu):
    gpu.upcast, gpu.reason = upcast, reason
    support = db.check(negating())
    assert support == expected
    assert (support.route, support.launches, support.staged_bytes) == ("cudnn", 1, 48)


def test_without_a_kernel_a_graph_runs_only_on_the_cpu(gpu):
    gpu.gains = []
    assert db.check(negating()).status == "unsupported"
    run = db.compile(negating())
    for x in X, X.to("meta"):
        with pytest.raises(db.UnsupportedGraphError, match="has no kernel"):
            run(x=x)
    gpu.target = gpu.target._replace(gpu=None)
    equal(run(x=X)["y"], -X)
    assert not gpu.launched


@pytest.mark.parametrize("gains", [[], [-1]])
def test_for_a_gpu_that_is_present_compile_needs_a_kernel(gains, gpu):
    gpu.gains, graph = gains, negating()
    record_of(graph).target = as_if_present(gpu.target)
    if gains:
        equal(db.compile(graph)(x=X)["y"], -X)
        assert gpu.last_plan.execute == "built"
    else:
        with pytest.raises(db.UnsupportedGraphError, match="has no kernel"):
            db.compile(graph)


def test_compile_builds_the_kernel_if_there_is_a_compiler(gpu, monkeypatch):
    db.compile(graph := negating())
    assert record_of(graph).kernel.plan.name == "eng0"
    monkeypatch.setattr(library, "require_compiler", mock.Mock(side_effect=db.MissingLibraryError))
    gpu.target = gpu.target._replace(gpu=None)
    equal(db.compile(negating())(x=X)["y"], -X)


def test_a_kernel_for_a_described_gpu_is_loaded_on_the_one_at_hand(gpu, monkeypatch):
    db.compile(negating())(x=X)
    assert gpu.last_plan.execute == b"loaded"
    monkeypatch.setattr(plans, "loaded", lambda blob, target: None)
    with pytest.raises(
        db.UnsupportedGraphError, match="compiled for h100, and does not load on cpu"
    ):
        db.compile(negating())(x=X)


def test_a_kernel_is_checked_once_and_later_graphs_trust_the_disk(gpu):
    run = db.compile(negating())
    for launches in 2, 3:
        equal(run(x=X)["y"], -X)
        assert len(gpu.launched) == launches
    db.compile(negating())(x=X)
    assert len(gpu.launched) == 4


def test_zeros_prove_nothing_so_the_next_call_is_checked(gpu):
    gpu.gains = [5]
    run = db.compile(negating())
    run(x=0 * X)
    assert gpu.launched == [0]
    with pytest.raises(db.UnsupportedGraphError, match="eng0 is dropped: y is off by 6"):
        run(x=X)


def test_a_wrong_kernel_gives_way_to_the_next_with_a_warning_at_the_callers_line(gpu):
    gpu.gains = [5, 6, 7, -1, -1]
    run = db.compile(negating())
    with pytest.warns(RuntimeWarning, match="eng0 is dropped.* eng3 runs in its place") as caught:
        equal(run(x=X)["y"], -X)
    run(x=X)
    assert gpu.launched == [0, 1, 2, 3, 3, 3] and caught[0].filename == __file__


def test_four_kernels_are_tried_at_most(gpu):
    gpu.gains = [5, 6, 7, 8, -1]
    with pytest.raises(db.UnsupportedGraphError, match="No kernel passed.*eng0.*eng3"):
        db.compile(negating())(x=X)
    assert gpu.launched == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("error", "messages"),
    [
        (db.UnsupportedGraphError, []),
        (torch.OutOfMemoryError, ["There is no memory to check this graph's kernel."]),
    ],
)
def test_where_the_reference_cannot_run_the_kernel_goes_unchecked(
    error, messages, gpu, monkeypatch
):
    monkeypatch.setattr(running, "Evaluation", mock.Mock(side_effect=error("cannot")))
    run = db.compile(negating())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(x=X)
        run(x=X)
    assert [(str(each.message), each.filename) for each in caught] == [
        (m, __file__) for m in messages
    ]
    assert gpu.launched == [0, 0] and running.Evaluation.call_count == 1


def test_only_a_checked_graph_can_be_captured(gpu, monkeypatch):
    gpu.target, run = as_if_present(gpu.target), db.compile(negating())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", mock.Mock(return_value=True))
    with pytest.raises(db.UnsupportedGraphError, match="before capturing it"):
        run(x=X)
    torch.cuda.is_current_stream_capturing.side_effect = [False, True]
    for _ in range(2):
        equal(run(x=X)["y"], -X)


@pytest.mark.parametrize(
    ("name", "is_present", "compiles"),
    [("b200", False, True), (None, True, True), (None, False, False)],
)
def test_our_own_graph_is_compiled_for_a_gpu_that_is_named_or_present(
    name, is_present, compiles, monkeypatch
):
    graph = db.graph(db.linear, meta(BF16, 8, 8), meta(BF16, 8, 8))
    monkeypatch.setattr(gpus, "is_gpu_present", lambda: is_present)
    with mock.patch.object(Graph, "precompile") as precompile:
        assert db.compile(graph, name) is graph
    assert precompile.call_args_list == ([mock.call(name)] if compiles else [])


def test_our_own_graph_is_checked_for_the_gpu_that_is_named():
    graph = db.graph(db.linear, meta(BF16, 8, 8), meta(BF16, 8, 8))
    with mock.patch.object(Graph, "check", lambda graph, gpu: f"the result on {gpu}"):
        assert db.check(graph, "a100") == "the result on a100"


def operands(scheme, device="cpu"):
    a, w = (
        db.quantize(torch.randn(rows, 256, device=device).to(BF16), scheme) for rows in (200, 128)
    )
    shift = torch.randn(1, 1, 128, device=device).to(BF16)
    expected = torch.relu(a.dequantize(torch.float64) @ w.dequantize(torch.float64).mT + shift)
    return {"a": a, "b": w.mT, "shift": shift}, expected


@pytest.mark.driver
@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "gpu", "status"),
    [
        ("nvfp4", "b200", "native"),
        pytest.param("fp8_row", "h100", "native", marks=pytest.mark.newest_torch),
        ("nvfp4", "h100", "emulated"),
    ],
)
def test_it_gets_a_verdict_and_its_bytes_give_the_right_answer(scheme, gpu, status):
    tensors, expected = operands(scheme)
    graph = shifted_product(gpu, tensors["a"], tensors["b"])
    assert db.check(graph).status == status
    assert sqnr(expected, db.compile(graph)(**tensors)["y"]) > 45
    with dry_run.on(gpu) as launches:
        assert sqnr(expected, db.compile(graph)(**tensors)["y"]) > 45
    assert launches.cudnn


@pytest.mark.driver
@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["fp8_row", "nvfp4"])
def test_it_runs_on_a_gpu(scheme):
    tensors, expected = operands(scheme, "cuda")
    run = db.compile(shifted_product(None, tensors["a"], tensors["b"]))
    assert sqnr(expected, run(**tensors)["y"]) > 40


@pytest.mark.driver
@pytest.mark.slow
def test_check_and_compile_take_our_own_graph_too(empty_cache):
    x, w = (db.quantize(torch.randn(rows, 256).to(BF16), "nvfp4") for rows in (64, 128))
    graph = db.graph(db.linear, x, w, activation="relu")
    assert [db.check(graph, gpu).status for gpu in ("b200", "a100")] == ["native", "emulated"]
    db.clear_cache()
    run = db.compile(graph, "b200")
    assert db.cache_info().compiled > 0
    assert torch.equal(run(x, w), db.linear(x, w, activation="relu"))


@pytest.mark.slow
@pytest.mark.driver
def test_cudnns_next_plan_replaces_one_that_fails_its_check(empty_cache):
    x = torch.randn(64, 64).to(BF16)
    run, seen = db.compile(epilogue("a100", x, x, "bf16")), []
    with dry_run.on("a100"):
        real = launch.execute

        def execute(plan, bound, *rest):
            real(plan, bound, *rest)
            seen.append(plan.name)
            if plan.name == seen[0]:
                list(bound.values())[-1].mul_(0.9)

        with (
            mock.patch.object(launch, "execute", execute),
            pytest.warns(RuntimeWarning, match="is dropped: y is off by 0.1"),
        ):
            y = run(a=x, b=x.mT)["y"]
    assert sqnr((x.float() @ x.float().T).relu()[None], y) > 45


@pytest.mark.slow
def test_it_needs_no_driver():
    code = """
        import torch, dtype_bridge as db
        x, graph = torch.eye(16).bfloat16(), db.pygraph("b200")
        db.cudnn_output(graph, graph.tanh(db.cudnn_matmul(graph, x, x)), "y", "fp32")
        print(float(db.compile(graph)(a=x, b=x)["y"].sum()))
    """
    assert float(python(code, env={"PATH": "/usr/bin"})) == pytest.approx(16 * math.tanh(1))
