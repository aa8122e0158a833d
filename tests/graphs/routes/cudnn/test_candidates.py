"""cuDNN's candidates: their requests for plans, and their runs, with the reference as the GPU."""

from unittest import mock

import cudnn
import described
import pytest
import torch
from cases import BF16, Case, exact, fused, meta
from cudnn_launch import tensors
from lowered import best_graph, graphs_of, lowered_results
from route_problems import assert_near, problem_and_operands, problem_of, varied

import dtype_bridge as db
from dtype_bridge.graphs.routes.cudnn import candidates, library
from dtype_bridge.graphs.routes.cudnn.plans import ExecutionPlan
from dtype_bridge.graphs.runtime.route import Upcast


def tensor(graph, name):
    return next(each for each in tensors(graph) if each.name == name)


def swap_strides(graph):
    tensor(graph, "a").strides = tensor(graph, "a").strides[0], 1, 96


def halve_k(graph):
    a, b = tensor(graph, "a"), tensor(graph, "b")
    a.dims, b.dims = (*a.dims[:2], 64), (1, 64, 80)
    for each in tensors(graph):
        each.dims = None if each.is_virtual else each.dims


def drop_scale(graph):
    node = next(node for node in graph.nodes if node.attributes.get("mode") == "mul")
    node.attributes["mode"] = "identity"
    del node.inputs["IN_1"]


def forget_tiles(graph):
    tensor(graph, "b.scale").reordering = None


@pytest.mark.parametrize("fault", [swap_strides, halve_k, drop_scale, forget_tiles])
def test_the_reference_catches(fault):
    a, b = (db.quantize(torch.randn(rows, 128), "nvfp4") for rows in (96, 80))
    case = Case(db.matmul, (a, b.mT), {}, fused(torch.matmul))
    with described.interpreting():
        case.assert_right(next(lowered_results(case, ["b200"]))[1], widened=False)
    with described.interpreting(fault):
        wrong = next(lowered_results(case, ["b200"]))[1]
    with pytest.raises(AssertionError):
        case.assert_right(wrong, widened=True)


@pytest.fixture
def requests(monkeypatch):
    """Those for plans. Each is given one plan, uncompiled, as on a cuDNN that takes overrides."""
    made = []

    def plans(request, target):
        made.append(request)
        yield ExecutionPlan(request, "eng7_k2=1", "a key", 48, None, b"")

    monkeypatch.setattr(candidates, "plans", plans)
    monkeypatch.setattr(library, "require_driver", lambda: None)
    monkeypatch.setattr(library, "planned", lambda graph: graph)
    monkeypatch.setattr(cudnn, "backend_version", lambda: 92301)
    return made


def candidates_of(function, *operands, gpu="b200", **options):
    problem = problem_of(function, *operands, **options).bucketed
    return {each.name: each for each in candidates.candidates(problem, described.target(gpu))}


def request_of(kind, gpu, overrides=False, place=0, columns=128, **options):
    x, w = varied(kind, 4, 128), varied(kind, columns, 128)
    graph = graphs_of(db.linear, x, w, gpu=gpu, **options)[place]
    return candidates.request_for(graph.description, graph.target, overrides)


@pytest.mark.parametrize(
    ("kind", "gpu", "options", "cublas", "own_architecture", "full_float32"),
    [
        (BF16, "h100", {}, None, False, False),
        (BF16, "h100", {"activation": "gelu"}, False, False, False),
        (BF16, "h100", {"activation": "gelu_tanh"}, None, False, False),
        (BF16, "a100", {"overrides": True}, False, True, False),
        (torch.float32, "h100", {}, None, False, True),
        (torch.float64, "h100", {}, None, False, False),
        ("fp8", "h100", {}, None, True, False),
        ("fp8", "h100", {"place": 1}, None, False, False),
        ("fp8", "l40s", {}, None, False, False),
        ("fp8_block", "h100", {}, True, True, False),
    ],
)
def test_a_request_bars_the_engines_that_would_be_inexact_or_upcast(
    kind, gpu, options, cublas, own_architecture, full_float32
):
    request = request_of(kind, gpu, **options)
    assert (request.cublas, request.own_architecture, request.full_float32) == (
        cublas,
        own_architecture,
        full_float32,
    )
    assert request.product == (1, 4, 128)


def test_a_family_is_the_products_and_their_types_whatever_the_sizes_and_the_epilogue():
    usual = request_of("fp8", "b200")
    other = request_of("fp8", "b200", columns=64, activation="relu", out_dtype=BF16)
    assert usual.family == other.family and usual.text != other.text
    assert usual.text != request_of("fp8", "b200", overrides=True).text
    assert usual.family != request_of("fp8", "b200", place=1).family
    assert request_of("mxfp8", "b200").family != request_of("mxfp4", "b200").family
    x = varied("fp8", 4, 128)
    families = set()
    for inputs in x, varied("e5m2", 4, 128):
        graph = best_graph(db.linear, inputs, x)
        families.add(candidates.request_for(graph.description, graph.target).family)
    assert len(families) == 2


def test_each_graph_is_a_candidate_for_any_rows_and_then_one_that_pads(requests):
    found = candidates_of(
        db.linear, varied("fp8_block", 4, 128), varied("fp8_block", 128, 128), gpu="h100"
    )
    assert [(name, each.upcast, each.needs_real_gpu) for name, each in found.items()] == [
        ("fp8_blocks, any rows", Upcast.NONE, False),
        ("fp8_blocks", Upcast.NONE, True),
        ("dense, any rows", Upcast.IN_MEMORY, False),
        ("dense", Upcast.IN_MEMORY, False),
    ]
    assert candidates_of(db.linear, torch.ones(4, 8), torch.ones(8, 8))["dense"].needs_real_gpu
    assert requests == []


def test_a_kernel_that_pads_is_built_for_its_bucket(requests):
    (kernel,) = candidates_of(db.linear, meta(BF16, 5, 32), meta(BF16, 16, 32))["dense"].kernels()
    assert (kernel.name, kernel.engine, kernel.key) == ("eng7_k2=1", 7, "a key")
    assert requests[0].product == (1, 8, 16) and not requests[0].own_architecture


def test_there_is_no_candidate_with_no_gpu_no_driver_or_an_axis_too_long(requests, monkeypatch):
    w = meta(BF16, 8, 8)
    assert candidates_of(db.linear, meta(BF16, 2**31, 8), w) == {}
    cpu = described.target("b200")._replace(gpu=None)
    assert list(candidates.candidates(problem_of(db.linear, w, w), cpu)) == []
    monkeypatch.setattr(
        library, "require_driver", mock.Mock(side_effect=db.MissingLibraryError(""))
    )
    assert candidates_of(db.linear, w, w) == {}


@pytest.mark.parametrize(("rows", "built_rows"), [(5, 128), (200, 4096)])
def test_a_kernel_for_any_rows_is_built_at_one_of_a_few_sizes(requests, rows, built_rows):
    found = candidates_of(db.linear, meta(BF16, rows, 32), meta(BF16, 16, 32))
    (kernel,) = found["dense, any rows"].kernels()
    assert (kernel.name, kernel.engine, kernel.key) == ("eng7_k2=1, any rows", 7, "a key")
    assert requests[0].product == (1, built_rows, 16) and requests[0].cublas is False


@pytest.mark.parametrize(
    ("version", "gpu", "kind", "options", "count"),
    [
        (92301, "b200", BF16, {}, 1),
        (92900, "a100", BF16, {}, 1),
        (92300, "b200", BF16, {}, 0),
        (92301, "h100", BF16, {}, 0),
        (92301, "b200", torch.float32, {}, 0),
        (92301, "b200", BF16, {"return_amax": True}, 0),
        (92301, "b200", BF16, {"bias": meta(BF16, 4, 16)}, 0),
    ],
)
def test_rows_are_overridden_only_where_cudnn_can(
    requests, monkeypatch, version, gpu, kind, options, count
):
    monkeypatch.setattr(cudnn, "backend_version", lambda: version)
    found = candidates_of(db.linear, meta(kind, 4, 32), meta(kind, 16, 32), gpu=gpu, **options)
    assert len(list(found["dense, any rows"].kernels())) == count


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "is_idle"),
    [
        (16, 2048, 2048, True),
        (1, 4096, 2048, True),
        (17, 2048, 2048, False),
        (16, 2048, 2047, False),
        (16, 108 * 256 - 1, 256, True),
        (16, 108 * 256, 256, False),
        (16, 109 * 256, 256, False),
    ],
)
def test_few_rows_and_fewer_tiles_than_multiprocessors_leave_the_gpu_idle(
    requests, rows, columns, depth, is_idle
):
    found = candidates_of(
        db.linear, meta(BF16, rows, depth), meta(BF16, columns, depth), gpu="a100"
    )
    assert {each.leaves_gpu_idle for each in found.values()} == {is_idle}


def test_experts_and_convolutions_are_never_called_idle(requests):
    x, w = meta(BF16, 1, 2048), meta(BF16, 2, 2048, 2048)
    assert not candidates_of(db.grouped_linear, x, w, meta(torch.int32, 2))["dense"].leaves_gpu_idle
    assert not candidates_of(db.conv, w, w)["dense"].leaves_gpu_idle


def run(name, function, *arguments, out=None, **options):
    """Returns the results of a candidate's first kernel, and the buffers of its launch."""
    kernel = next(candidates_of(function, *arguments, **options)[name].kernels())
    problem, operands = problem_and_operands(function, *arguments, **options)
    with described.interpreting() as launches:
        results = kernel.prepare(problem)(operands, out)
    (buffers,) = launches
    return results, buffers


@pytest.mark.parametrize(
    ("name", "leading", "launched_rows", "writes_out"),
    [
        ("dense", (8,), 8, True),
        ("dense", (2, 4), 8, True),
        ("dense", (2, 3), 8, False),
        ("dense", (2, 160), 320, True),
        pytest.param("dense, any rows", (2, 3), 6, True, marks=pytest.mark.newest_torch),
        pytest.param("dense, any rows", (5,), 5, True, marks=pytest.mark.newest_torch),
    ],
)
def test_rows_are_padded_unless_overridden_and_out_is_written_if_they_are_not(
    requests, name, leading, launched_rows, writes_out
):
    x, w, out = varied(BF16, *leading, 32), varied(BF16, 16, 32), torch.zeros(*leading, 16)
    (y,), buffers = run(name, db.linear, x, w, out_dtype=torch.float32, out=out)
    assert list(buffers) == [1, 2, 3] and buffers[1].shape == (launched_rows, 32)
    assert (y.data_ptr() == out.data_ptr()) == writes_out
    assert_near(y, exact(x) @ exact(w).mT)


def test_out_is_not_written_by_a_graph_that_torch_finishes(requests):
    x, w, out = varied(BF16, 8, 32), varied(BF16, 16, 32), torch.zeros(8, 16)
    options = {"activation": "relu", "out_dtype": torch.float32, "out": out}
    (y,), _ = run("dense, finished by torch", db.linear, x, w, **options)
    assert not out.any()
    assert_near(y, (exact(x) @ exact(w).mT).relu())


def test_a_second_output_has_a_buffer_of_its_own(requests):
    x, w = varied(BF16, 5, 32), varied(BF16, 16, 32)
    (y, amax), _ = run("dense", db.linear, x, w, out_dtype=torch.float32, return_amax=True)
    assert_near(y, exact(x) @ exact(w).mT)
    assert amax == y.abs().max()


def test_values_that_steps_share_are_computed_before_the_launch(requests):
    x, w = varied("mxfp8", 4, 32), varied("mxfp8", 2, 16, 32)
    (y,), _ = run("block_scaled", db.grouped_linear, x, w, torch.tensor([0, 4]))
    assert_near(y, exact(x) @ exact(w)[1].mT)
