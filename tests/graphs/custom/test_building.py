"""Adding a product or a convolution to a user's graph."""

import pytest
import torch
from cases import exact, meta
from helpers import sqnr
from user_graphs import BF16, close, reference_of

import dtype_bridge as db
from dtype_bridge.graphs.custom.record import record_of
from dtype_bridge.graphs.runtime.route import Upcast

X, W = meta(BF16, 48, 128), meta(BF16, 128, 32)


def test_two_products_share_an_operand_by_its_name():
    x, gate, up = (db.quantize(torch.randn(rows, 64), "mxfp8") for rows in (5, 16, 16))
    graph = db.pygraph("b200")
    gates = db.cudnn_matmul(graph, x, gate.mT, names=("x", "gate"))
    ups = db.cudnn_matmul(graph, x, up.mT, names=["x", "up"])
    db.cudnn_output(graph, graph.sub(gates, ups), "y", "fp32")
    y = reference_of(graph)(up=up.mT, x=x, gate=gate.mT)["y"]
    assert sqnr((exact(x) @ (exact(gate) - exact(up)).mT)[None], y) > 120


def test_an_operand_is_shared_across_a_product_of_another_scheme():
    graph = db.pygraph("h100")
    db.cudnn_matmul(graph, X, W)
    db.cudnn_matmul(graph, X, meta("fp8", 32, 128).mT, ("c", "d"))
    with pytest.raises(db.ArgumentError, match="weights of one scheme"):
        db.cudnn_matmul(graph, X, meta("fp8", 32, 128).mT, ("a", "e"))
    db.cudnn_matmul(graph, X, W, ("a", "e"))
    assert list(record_of(graph).specs) == list("abcde")


def test_a_users_own_tensor_may_come_before_a_product_and_keep_its_uid():
    graph, (a, b, shift) = db.pygraph("h100"), torch.randn(3, 1, 8, 8).to(BF16)
    port = db.cudnn_tensor(graph, shift, "shift", uid=1)
    db.cudnn_output(graph, graph.add(db.cudnn_matmul(graph, a, b), port), "y", "fp32")
    close(reference_of(graph)(a=a, b=b, shift=shift)["y"], a.float() @ b.float() + shift, atol=1e-5)


@pytest.mark.parametrize(
    "names", [None, "ab", ("a",), ("a", "b", "c"), ("a", "a"), ("a", ""), (1, "b"), {"a", "b"}]
)
def test_names_are_two_different_strings(names):
    with pytest.raises(db.ArgumentError, match="two different strings"):
        db.cudnn_matmul(db.pygraph("b200"), X, W, names)


@pytest.mark.parametrize(
    ("a", "b", "names", "message"),
    [
        (X, W, ("a", "b"), "a and b are multiplied already. Pass names="),
        (X, W, ("c", "a"), "c and a are multiplied already"),
        (X[:40], W, ("a", "e"), "another operand named a"),
        (X, W[:, :8], ("e", "b"), "another operand named b"),
        (X.half(), W.half(), ("a", "e"), "another operand named a"),
        (X, meta("fp8", 32, 128).mT, ("a", "e"), "weights of one scheme"),
        (X[:0], W, ("e", "f"), "empty"),
        (X, W[:, :0], ("e", "f"), "empty"),
        (X, W.half(), ("e", "f"), "Cast one to the other"),
        (X, [1.0], ("e", "f"), "f must be a torch.Tensor"),
    ],
)
def test_a_product_that_does_not_fit_is_refused_and_adds_nothing(a, b, names, message):
    graph = db.pygraph("b200")
    db.cudnn_matmul(graph, X, W)
    db.cudnn_matmul(graph, X[:1], W, ("c", "d"))
    with pytest.raises(db.ArgumentError, match=message):
        db.cudnn_matmul(graph, a, b, names)
    assert list(record_of(graph).specs) == list("abcd") and len(graph.nodes) == 2


@pytest.mark.parametrize(
    ("kinds", "upcast", "reason"),
    [
        ([BF16], Upcast.NONE, "multiplies in bfloat16"),
        ([BF16, "fp8_row"], Upcast.IN_REGISTERS, "fp8_row"),
        (["nvfp4", "fp8_row", BF16], Upcast.IN_MEMORY, "nvfp4"),
    ],
    ids=str,
)
def test_a_graph_reports_the_worst_upcast_of_its_products(kinds, upcast, reason):
    graph = db.pygraph("a100")
    for number, kind in enumerate(kinds):
        db.cudnn_matmul(graph, X, meta(kind, 32, 128).mT, (f"x{number}", f"w{number}"))
    products = record_of(graph).products
    assert products.upcast == upcast and reason in products.reason and not products.cublas_only


def test_fp8_blocks_are_for_cublaslt_alone():
    graph = db.pygraph("h100")
    db.cudnn_matmul(graph, meta("fp8_group", 48, 128), meta("fp8_block", 128, 128).mT)
    assert record_of(graph).products.cublas_only
    db.cudnn_matmul(graph, X, meta(BF16, 32, 128).mT, ("x", "w"))
    assert record_of(graph).products.cublas_only


@pytest.mark.parametrize(
    ("rank", "options"),
    [(2, {}), (3, {"stride": 2}), (2, {"padding": (2, 1), "dilation": (1, 2), "groups": 2})],
    ids=str,
)
def test_a_convolution_is_torchs_in_float32_with_channels_last(rank, options):
    x = torch.randn(2, 16, *(5, 6, 7)[:rank]).to(BF16)
    w = torch.randn(8, 16 // options.get("groups", 1), *(3, 2, 2)[:rank]).to(BF16)
    graph = db.pygraph("h100")
    bias = db.cudnn_tensor(graph, meta(torch.float32, *[1] * x.dim()), "bias", uid=1)
    sums = db.cudnn_conv(graph, x, w, **options)
    db.cudnn_output(graph, graph.add(sums, bias), "y", "fp32")
    y = reference_of(graph)(x=x, w=w, bias=torch.ones(1))["y"]
    expected = getattr(torch, f"conv{rank}d")(x.double(), w.double(), **options) + 1
    assert sqnr(expected, y) > 120 and sums.get_stride()[1] == 1


@pytest.mark.parametrize(("x_rank", "w_rank"), [(3, 3), (6, 6), (3, 4), (5, 4)])
def test_only_batches_of_images_or_volumes_are_convolved(x_rank, w_rank):
    with pytest.raises(db.ArgumentError, match="batches of images or volumes"):
        db.cudnn_conv(db.pygraph("h100"), meta(BF16, *[8] * x_rank), meta(BF16, *[8] * w_rank))


@pytest.mark.driver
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
