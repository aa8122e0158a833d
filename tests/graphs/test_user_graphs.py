"""A user's own cuDNN graph."""

import cudnn
import described
import pytest
import torch
from cases import BF16, meta
from helpers import sqnr

import dtype_bridge as db
from dtype_bridge.graphs import user_graphs

pytestmark = pytest.mark.driver


def shifted_product(gpu, a, b):
    graph = db.pygraph(gpu)
    y = db.cudnn_matmul(graph, a, b)
    shift = db.cudnn_tensor(graph, meta(BF16, 1, 1, b.shape[-1]), name="shift")
    graph.relu(graph.add(y, shift)).set_output(True).set_data_type(
        cudnn.data_type.BFLOAT16
    ).set_name("y")
    return graph


def operands(scheme, device="cpu"):
    a, w = (
        db.quantize(torch.randn(rows, 256, device=device).to(BF16), scheme) for rows in (200, 128)
    )
    shift = torch.randn(1, 1, 128, device=device).to(BF16)
    expected = torch.relu(a.dequantize(torch.float64) @ w.dequantize(torch.float64).mT + shift)
    return {"a": a, "b": w.mT, "shift": shift}, expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "gpu", "status"),
    [
        ("nvfp4", "b200", "native"),
        pytest.param("fp8_row", "h100", "native", marks=pytest.mark.newest_torch),
        ("nvfp4", "h100", "emulated"),
    ],
)
def test_it_gets_a_verdict_and_its_bytes_give_the_right_answer(scheme, gpu, status, monkeypatch):
    tensors, expected = operands(scheme)
    graph = shifted_product(gpu, tensors["a"], tensors["b"])
    assert db.check(graph).status == status
    with pytest.raises(
        db.UnsupportedGraphError, match=f"compiled for {gpu}, and does not load on cpu"
    ):
        db.compile(graph)(**tensors)
    record = user_graphs._records[graph]
    record.target = record.target._replace(device=torch.device("cpu"))
    with described.interpreting():
        assert sqnr(expected, db.compile(graph)(**tensors)["y"]) > 45


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["fp8_row", "nvfp4"])
def test_it_runs_on_the_card(scheme):
    tensors, expected = operands(scheme, "cuda")
    run = db.compile(shifted_product(None, tensors["a"], tensors["b"]))
    assert sqnr(expected, run(**tensors)["y"]) > 40


def test_an_equal_graph_comes_from_the_cache():
    a, b = meta("mxfp8", 200, 256), meta("mxfp8", 128, 256).mT
    db.check(shifted_product("b200", a, b))
    before = db.cache_info().compiled
    assert db.check(shifted_product("b200", a, b)).status == "native"
    assert db.cache_info().compiled == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"other": meta(BF16, 1)}, "takes a, b, shift"),
        ({"a": meta("nvfp4", 100, 256)}, r"built for nvfp4\[200, 256\]"),
        ({"shift": meta(torch.float16, 1, 1, 128)}, "declared as bfloat16"),
        ({"shift": meta(BF16, 1, 1, 129)[..., 1:]}, "not aligned"),
        ({"shift": meta(BF16, 1, 1, 128).requires_grad_()}, "this graph has none"),
        ({"shift": torch.ones(1, 1, 128, dtype=BF16)}, "on both"),
    ],
)
def test_a_tensor_that_does_not_fit_never_reaches_cudnn(changes, message):
    tensors = {"a": meta("nvfp4", 200, 256), "b": meta("nvfp4", 128, 256).mT}
    run = db.compile(shifted_product("b200", **tensors))
    with pytest.raises(db.ArgumentError, match=message):
        run(**tensors | {"shift": meta(BF16, 1, 1, 128)} | changes)


def test_a_graph_with_no_output_and_bad_names_are_refused():
    graph, a = db.pygraph("b200"), meta(BF16, 64, 64)
    with pytest.raises(db.ArgumentError, match="two different strings"):
        db.cudnn_matmul(graph, a, a, names=None)
    db.cudnn_matmul(graph, a, a)
    with pytest.raises(db.ArgumentError, match="set_output"):
        db.check(graph)


def test_scales_declared_without_their_padding_are_refused():
    graph, kind = db.pygraph("b200"), cudnn.data_type
    tiles = {"reordering_type": cudnn.tensor_reordering.F8_128x4}
    codes = graph.tensor([1, 200, 256], [51200, 256, 1], kind.FP4_E2M1, name="codes")
    scales = graph.tensor([1, 200, 16], [3200, 16, 1], kind.FP8_E4M3, name="scales", **tiles)
    a = graph.block_scale_dequantize(codes, scales, block_size=[1, 16])
    b = graph.tensor([1, 256, 64], [16384, 1, 256], kind.BFLOAT16, name="b")
    graph.matmul(a, b).set_output(True).set_data_type(kind.BFLOAT16).set_name("y")
    with pytest.raises(db.ArgumentError, match=r"whole tiles .* are \[1, 256, 16\]"):
        db.check(graph)


def test_graphs_that_are_not_ours_or_not_whole_are_named():
    with pytest.raises(db.ArgumentError, match="not a graph from dtype_bridge.pygraph"):
        db.check(object())
    with pytest.raises(db.ArgumentError, match="empty"):
        db.cudnn_matmul(db.pygraph("b200"), meta(BF16, 0, 8), meta(BF16, 8, 8))
    graph = db.pygraph("b200")
    db.cudnn_matmul(graph, meta(BF16, 8, 8), meta(BF16, 8, 8))
    with pytest.raises(db.ArgumentError, match="Pass names="):
        db.cudnn_matmul(graph, meta(BF16, 8, 8), meta(BF16, 8, 8))


def test_an_output_whose_values_would_share_memory_is_refused():
    x, w, other = meta(BF16, 64, 128), meta(BF16, 32, 128), meta(BF16, 1, 1, 32).expand(1, 64, 32)
    graph = db.pygraph("h100")
    y = graph.add(db.cudnn_matmul(graph, x, w.mT), db.cudnn_tensor(graph, other, "other"))
    y.set_output(True).set_data_type(db.library_type("bf16")).set_name("y")
    with pytest.raises(db.ArgumentError, match="share memory.*unexpanded"):
        db.compile(graph)


@pytest.mark.slow
def test_check_and_compile_take_our_own_graph_too(empty_cache):
    x, w = (db.quantize(torch.randn(rows, 256).to(BF16), "nvfp4") for rows in (64, 128))
    graph = db.graph(db.linear, x, w, activation="relu")
    assert [db.check(graph, gpu).status for gpu in ("b200", "a100")] == ["native", "emulated"]
    db.clear_cache()
    run = db.compile(graph, "b200")
    assert db.cache_info().compiled > 0
    assert torch.equal(run(x, w), db.linear(x, w, activation="relu"))


def test_a_graph_made_for_one_gpu_is_not_checked_for_another():
    graph = shifted_product("b200", meta("mxfp8", 200, 256), meta("mxfp8", 128, 256).mT)
    with pytest.raises(db.ArgumentError, match="made for b200"):
        db.check(graph, "h100")
