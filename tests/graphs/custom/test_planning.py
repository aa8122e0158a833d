"""Reading a user's graph, and asking cuDNN for its kernels."""

from unittest import mock

import cudnn
import pytest
import torch
from cases import meta
from user_graphs import BF16, shifted_product

import dtype_bridge as db
from dtype_bridge.graphs.custom import planning
from dtype_bridge.graphs.custom.record import record_of
from dtype_bridge.graphs.routes.cudnn import library, plans
from dtype_bridge.graphs.routes.cudnn.known_faults import Feature
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.graphs.runtime.route import Upcast

NO_KERNEL = "cuDNN has no kernel for this graph on this GPU."


@pytest.fixture
def requests(monkeypatch):
    """Lists what cuDNN is asked for. In its place, each request gets two plans."""
    requests = []

    def two_plans(request, target, reasons=None):
        requests.append(request)
        kind = "own" if request.own_architecture else "any"
        return iter([f"{kind} 0", f"{kind} 1"])

    monkeypatch.setattr(plans, "plans", two_plans)
    monkeypatch.setattr(library, "require_compiler", mock.Mock())
    return requests


def product(gpu="h100", x_kind=BF16, w_kind=None, mode="relu"):
    graph = db.pygraph(gpu)
    y = db.cudnn_matmul(graph, meta(x_kind, 48, 128), meta(w_kind or x_kind, 256, 128).mT)
    db.cudnn_output(graph, getattr(graph, mode)(y), "y", "bf16")
    return graph, record_of(graph)


def for_the_frontend_alone():
    graph = db.pygraph("b200")
    ports = {name: db.cudnn_tensor(graph, meta(BF16, 128, 4, 128), name) for name in "qkv"}
    ports |= {
        name: db.cudnn_tensor(graph, meta(torch.float32, 128, 4), name) for name in ("g", "beta")
    }
    y, *_ = graph.gdn(**ports, cu_seqlens=db.cudnn_tensor(graph, meta(torch.int32, 2), "starts"))
    db.cudnn_output(graph, y, "y", "bf16")
    return graph, record_of(graph)


def as_if_present(record):
    """A GPU that is present has no description."""
    record.target = record.target._replace(gpu=record.target.gpu._replace(properties=None))


def test_a_graph_is_built_and_read_once():
    graph, record = product()
    first = planning.read_once(graph, record)
    assert [each.kind for each in first.nodes] == ["MATMUL", "POINTWISE"]
    assert planning.read_once(graph, record) is first
    assert (record.refusals, record.is_planned) == ([], False)


@pytest.mark.parametrize("error", [ValueError, RuntimeError])
def test_a_graph_that_the_frontend_finds_invalid_is_the_users_error(error, requests, monkeypatch):
    graph, record = product()
    with (
        mock.patch.object(type(graph), "validate", side_effect=error("no dims")),
        pytest.raises(db.ArgumentError, match="not valid: no dims"),
    ):
        planning.read_once(graph, record)
    monkeypatch.setattr(plans, "plans", mock.Mock(side_effect=error("no layout")))
    with pytest.raises(db.ArgumentError, match="not valid: no layout"):
        planning.best_kernel(graph, record)


def test_a_graph_with_no_output_is_refused():
    graph = db.pygraph("b200")
    db.cudnn_matmul(graph, meta(BF16, 64, 64), meta(BF16, 64, 64))
    with pytest.raises(db.ArgumentError, match="set_output"):
        db.check(graph)


@pytest.mark.parametrize("hazard", ["too_many_branches", "crash_in"])
def test_a_graph_with_a_hazard_is_never_planned(hazard, requests, monkeypatch):
    graph, record = product()
    monkeypatch.setattr(planning.hazards, hazard, lambda graph: "It would crash.")
    assert planning.best_kernel(graph, record) is None and not requests
    assert planning.without_kernel(graph, record).reason == f"{NO_KERNEL} It would crash."


def test_a_graph_that_cudnn_refuses_to_build_is_read_but_never_planned(requests):
    graph, record = product()
    refusal = cudnn.cudnnGraphNotSupportedError("No such\n  fusion")
    with mock.patch.object(type(graph), "build_operation_graph", side_effect=refusal):
        assert planning.best_kernel(graph, record) is None and not requests
    assert len(record.graph.nodes) == 2 and record.refusals == ["No such fusion."]


def test_the_best_kernel_is_the_first_and_is_looked_for_once(requests):
    graph, record = product()
    assert [planning.best_kernel(graph, record).plan for _ in range(2)] == ["any 0"] * 2
    assert len(requests) == library.require_compiler.call_count == 1


@pytest.mark.parametrize(
    ("options", "cublas", "full_float32"),
    [
        ({}, None, False),
        ({"mode": "abs"}, None, False),
        ({"mode": "gelu_approx_tanh"}, None, False),
        ({"mode": "gelu"}, False, False),
        ({"x_kind": torch.float32}, None, True),
        ({"x_kind": "fp8_group", "w_kind": "fp8_block", "mode": "gelu"}, True, False),
    ],
    ids=str,
)
def test_the_request_has_the_rules_for_cublaslt_and_tf32(options, cublas, full_float32, requests):
    planning.best_kernel(*product(**options))
    (request,) = requests
    assert (request.cublas, request.full_float32) == (cublas, full_float32)
    assert request.product == (1, 48, 256) and not request.own_architecture


def test_equal_graphs_make_equal_requests(requests):
    for mode in "relu", "relu", "tanh":
        planning.best_kernel(*product(mode=mode))
    assert requests[0].text == requests[1].text != requests[2].text


def test_the_request_has_the_features_on_which_plans_fail(requests, monkeypatch):
    monkeypatch.setattr(planning.hazards, "features_of", lambda graph: {Feature.ONE_QUERY})
    planning.best_kernel(*product())
    assert requests[0].features == {Feature.ONE_QUERY}


@pytest.mark.parametrize("has_plans", [False, True])
def test_the_frontend_lists_a_graphs_plans_only_once(has_plans, requests, monkeypatch):
    graph, record = product()
    planning.best_kernel(graph, record)
    monkeypatch.setattr(planning.compat, "has_plans", lambda graph: has_plans)
    monkeypatch.setattr(library, "planned", lambda graph: "planned")
    assert requests[0].build() == (graph if has_plans else "planned")


@pytest.mark.parametrize(
    ("gpu", "kinds", "own", "upcast"),
    [
        ("h100", ("fp8", "fp8_row"), True, Upcast.IN_REGISTERS),
        ("b200", ("e5m2", "e5m2"), True, Upcast.IN_REGISTERS),
        ("l40s", ("fp8", "fp8_row"), False, Upcast.NONE),
        ("h100", (BF16, BF16), False, Upcast.NONE),
        ("h100", (BF16, "nvfp4"), False, Upcast.IN_MEMORY),
    ],
    ids=str,
)
def test_where_old_kernels_upcast_fp8_only_the_gpus_own_are_native(
    gpu, kinds, own, upcast, requests
):
    found = list(planning.kernels(*product(gpu, *kinds)))
    native = [("own 0", Upcast.NONE), ("own 1", Upcast.NONE)] if own else []
    assert [kernel[:2] for kernel in found] == [*native, ("any 0", upcast), ("any 1", upcast)]
    assert ("is known to multiply in FP8" in found[-1].reason) == own


def test_a_graph_that_upcasts_anyway_keeps_its_reason(requests):
    graph, record = product("h100", "fp8")
    record.products.upcast, record.products.reason = Upcast.IN_MEMORY, "It is staged."
    assert next(planning.kernels(graph, record)) == ("any 0", Upcast.IN_MEMORY, "It is staged.")


def test_the_frontends_own_engines_are_asked_only_on_a_real_gpu(requests):
    graph, record = for_the_frontend_alone()
    assert db.check(graph)[:2] == ("unknown", None) and not requests
    assert "frontend's own engines" in db.check(graph).reason
    as_if_present(record)
    assert planning.best_kernel(graph, record).plan == "any 0"


@pytest.mark.parametrize("kinds", [(torch.float32,), ("fp8_group", "fp8_block")], ids=str)
def test_what_only_cublaslt_may_take_is_unknown_unless_the_gpu_is_present(kinds):
    graph, record = product("h100", *kinds)
    support = planning.without_kernel(graph, record)
    assert (support.status, support.route) == ("unknown", "cudnn") and "cuBLASLt" in support.reason
    as_if_present(record)
    assert planning.without_kernel(graph, record) == ("unsupported", None, NO_KERNEL)


def test_a_refusal_gives_cudnns_first_three_distinct_reasons(requests, monkeypatch):
    def no_plans(request, target, reasons):
        reasons += ["A.", "B.", "A.", "C.", "D."]
        return iter(())

    monkeypatch.setattr(plans, "plans", no_plans)
    assert db.check(product()[0]) == ("unsupported", None, f"{NO_KERNEL} A. B. C.")


@pytest.mark.slow
@pytest.mark.driver
def test_an_equal_graph_comes_from_the_cache():
    a, b = meta("mxfp8", 200, 256), meta("mxfp8", 128, 256).mT
    db.check(shifted_product("b200", a, b))
    before = db.cache_info().compiled
    assert db.check(shifted_product("b200", a, b)).status == "native"
    assert db.cache_info().compiled == before


@pytest.mark.driver
def test_a_refusal_has_cudnns_reasons_also_from_the_cache():
    for _ in range(2):
        graph = db.pygraph("a100")
        a, b = (
            db.cudnn_tensor(graph, meta(torch.float4_e2m1fn_x2, 1, 64, 32)[:, :, :n], name)
            for name, n in (("a", 32), ("b", 16))
        )
        db.cudnn_output(graph, graph.matmul(a, b), "y", "bf16")
        support = db.check(graph)
        assert support.status == "unsupported" and len(support.reason) > 80
        CACHE.forget()
