"""A user's own cuDNN graph."""

from unittest import mock

import cudnn
import dry_run
import numpy
import pytest
import torch
from cases import BF16, meta
from helpers import sqnr

import dtype_bridge as db
from dtype_bridge.graphs.routes.cudnn import launch
from dtype_bridge.graphs.runtime.cache import CACHE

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
def test_it_gets_a_verdict_and_its_bytes_give_the_right_answer(scheme, gpu, status):
    tensors, expected = operands(scheme)
    graph = shifted_product(gpu, tensors["a"], tensors["b"])
    assert db.check(graph).status == status
    assert sqnr(expected, db.compile(graph)(**tensors)["y"]) > 45
    with dry_run.on(gpu) as launches:
        assert sqnr(expected, db.compile(graph)(**tensors)["y"]) > 45
    assert launches.cudnn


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


def epilogue(gpu, x, w, dtype, scale=None):
    graph = db.pygraph(gpu)
    db.cudnn_output(graph, graph.relu(db.cudnn_matmul(graph, x, w.mT)), "y", dtype, scale)
    return graph


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "scale"),
    [("mxfp8", None), ("mxfp4", None), ("nvfp4", 0.5), ("fp8", torch.tensor(0.25))],
)
def test_a_quantized_output_is_a_right_rounding_and_can_be_written_again(scheme, scale):
    x, w = (db.quantize(torch.randn(rows, 128), "mxfp8") for rows in (70, 96))
    graph, exact = epilogue("b200", x, w, scheme, scale), (x.dequantize() @ w.dequantize().T).relu()
    assert db.check(graph).status == "native"
    run = db.compile(graph)
    y = run(a=x, b=w.mT)["y"]
    db.testing.assert_quantized(y, exact[None], check_scales=scale is None)
    room = db.quantize(torch.ones(1, 70, 96), scheme, swizzle=y.swizzled)
    assert run(a=x, b=w.mT, out={"y": room})["y"] is room
    db.testing.assert_equal(room, y)


def test_a_meta_scale_is_given_at_each_call():
    x = torch.randn(16, 16).to(BF16)
    run = db.compile(epilogue("h100", x, x, "fp8", torch.empty((), device="meta")))
    y = run(a=x, b=x.mT, y_scale=torch.tensor(0.5))["y"]
    assert y.scale == 0.5 and sqnr((x @ x.T).relu()[None], y.dequantize()) > 28


@pytest.mark.parametrize(
    ("dtype", "scale", "message"),
    [("nvfp4", None, "needs scale="), ("fp8", None, "needs scale="),
     ("mxfp8", 1.0, "takes no scale"),
     ("fp8_row", None, "has others"), ("mxfp4", None, "whole runs of 32"), ("fp8", -1, "positive")],
)  # fmt: skip
def test_an_output_that_cudnn_cannot_write(dtype, scale, message):
    with pytest.raises(db.ArgumentError, match=message):
        epilogue("b200", meta(BF16, 16, 16), meta(BF16, 16, 16), dtype, scale)


def test_a_buffer_for_an_output_has_to_fit():
    x = torch.randn(16, 16).to(BF16)
    run = db.compile(epilogue("h100", x, x, "bf16"))
    for out, message in [
        ({"z": x}, "outputs y"), ({"y": x.float()}, "declared as"),
        ({"y": x[None]}, "shares its memory"),
    ]:  # fmt: skip
        with pytest.raises(db.ArgumentError, match=message):
            run(a=x, b=x.mT, out=out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "weights", "status"),
    [("fp8", "fp8_row", "native"), ("bf16", "int8_row", "emulated")],
)
def test_a_convolution(inputs, weights, status):
    x = torch.randn(2, 32, 9, 9).to(BF16)
    x = x if inputs == "bf16" else db.quantize(x, inputs)
    w, graph = db.quantize(torch.randn(16, 32, 3, 3), weights, axis=(1, 2, 3)), db.pygraph("l40s")
    db.cudnn_output(
        graph, db.cudnn_conv(graph, x, w, 2, (1, 0), names=("image", "filter")), "y", "bf16"
    )
    assert db.check(graph).status == status
    values = x.float() if inputs == "bf16" else x.dequantize(torch.float32)
    expected = torch.conv2d(values, w.dequantize(), None, 2, (1, 0))
    assert sqnr(expected, db.compile(graph)(image=x, filter=w)["y"]) > 45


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


def test_a_graph_for_the_frontends_own_engines_is_unknown():
    graph = db.pygraph("b200")
    ports = {name: db.cudnn_tensor(graph, meta(BF16, 128, 4, 128), name) for name in "qkv"}
    ports |= {
        name: db.cudnn_tensor(graph, meta(torch.float32, 128, 4), name) for name in ("g", "beta")
    }
    y, *_ = graph.gdn(**ports, cu_seqlens=db.cudnn_tensor(graph, meta(torch.int32, 2), "starts"))
    db.cudnn_output(graph, y, "y", "bf16")
    assert db.check(graph).status == "unknown"


def test_a_norms_mask_comes_packed():
    graph, x = db.pygraph("h100"), torch.randn(4, 64, 1, 1).to(BF16)
    given = {
        "x": x,
        "scale": torch.ones_like(x[:1]),
        "bias": torch.zeros_like(x[:1]),
        "eps": torch.zeros(1, 1, 1, 1),
    }
    *ports, zero = (
        db.cudnn_tensor(graph, t, name, is_pass_by_value=name == "eps") for name, t in given.items()
    )
    y, *_ = graph.layernorm(*ports, zero, cudnn.norm_forward_phase.INFERENCE)
    db.cudnn_output(graph, graph.cmp_gt(y, zero), "mask", "bool")
    is_positive = (x.double() > x.double().mean(1, keepdim=True)).flatten().numpy()
    assert (
        db.compile(graph)(**given)["mask"].tolist()
        == numpy.packbits(is_positive, bitorder="little").tolist()
    )


@pytest.mark.slow
@pytest.mark.parametrize("broken", [1, 99])
def test_a_wrong_kernel_fails_its_first_use_check(broken, empty_cache):
    x = torch.randn(64, 64).to(BF16)
    run, seen = db.compile(epilogue("a100", x, x, "bf16")), []
    with dry_run.on("a100"):
        real = launch.execute

        def execute(plan, bound, *rest):
            real(plan, bound, *rest)
            seen.append(plan.name)
            if plan.name in list(dict.fromkeys(seen))[:broken]:
                list(bound.values())[-1].mul_(0.9)

        with mock.patch.object(launch, "execute", execute):
            run(a=x * 0, b=x.mT)  # Zeros prove nothing, so the next call is checked.
            if broken > 1:
                with pytest.raises(db.UnsupportedGraphError, match="y is off by 0.1"):
                    run(a=x, b=x.mT)
                return
            with pytest.warns(RuntimeWarning, match="is dropped"):
                assert sqnr((x.float() @ x.float().T).relu()[None], run(a=x, b=x.mT)["y"]) > 45
            seen.clear()
            run(a=x, b=x.mT)
            assert len(seen) == 1
