"""Declaring a user's output, plain or quantized."""

from unittest import mock

import pytest
import torch
from cases import meta
from user_graphs import BF16, F64, epilogue, equal, reference_of

import dtype_bridge as db

X = meta(BF16, 16, 16)


def copying(x, dtype, scale=None):
    graph = db.pygraph("b200")
    db.cudnn_output(graph, graph.identity(db.cudnn_tensor(graph, x, "x")), "y", dtype, scale)
    return graph


def layout_of(graph, name):
    port = graph.tensors[name]
    reordering = getattr(port.reordering_type, "name", "NONE")
    return db.info(port.data_type).name, list(port.dim), list(port.stride), reordering


@pytest.mark.parametrize("dtype", ["bf16", torch.float16, torch.float8_e4m3fn, "e5m2"], ids=str)
def test_a_dtype_with_no_scale_gives_a_plain_tensor(dtype):
    x = torch.randn(1, 3, 8)
    y = reference_of(copying(x, dtype))(x=x)["y"]
    equal(y.float(), x.to(db.library_type(dtype, "torch")).float())


@pytest.mark.parametrize(
    ("shape", "scheme", "scale", "axis", "swizzled"),
    [
        ((2, 5, 96), " MXFP8 ", None, 2, True),
        ((1, 130, 48), "nvfp4", 0.25, 2, True),
        ((5, 64), db.Scheme("e5m2", 32, "e8m0"), None, 1, False),
        ((3, 64, 1, 1), "mxfp4", None, 1, False),
        ((3, 5, 1, 32), "mxfp8", None, 3, False),
        ((3, 5, 2, 1), "fp8", 0.25, 3, False),
        ((3, 5, 1, 2), "fp4", 0.5, 3, False),
        ((3, 5, 1), torch.int8, torch.tensor([0.25]), 2, False),
    ],
    ids=str,
)
def test_a_scheme_gives_what_quantize_does(shape, scheme, scale, axis, swizzled):
    x = torch.randn(shape)
    found = reference_of(copying(x, scheme, scale))(x=x)
    assert found.keys() == {"y"}
    y = found["y"]
    assert (y.shape, y.axis, y.swizzled, y.dtype) == (shape, axis, swizzled, BF16)
    scale = None if scale is None else float(scale)
    equal(y.dequantize(F64), db.quantize(x, scheme, axis, scale=scale).dequantize(F64))


def test_swizzled_scales_are_declared_as_whole_tiles():
    graph = copying(meta(BF16, 3, 130, 160), "mxfp4")
    assert layout_of(graph, "y") == ("float4_e2m1fn", [3, 130, 160], [20800, 160, 1], "NONE")
    assert layout_of(graph, "y.scale") == ("float8_e8m0fnu", [3, 256, 8], [2048, 8, 1], "F8_128x4")


def test_the_blocks_of_an_image_run_along_its_channels():
    graph = db.pygraph("b200")
    y = db.cudnn_conv(graph, meta(BF16, 2, 16, 3, 5), meta(BF16, 96, 16, 1, 1))
    db.cudnn_output(graph, y, "y", "mxfp8")
    assert layout_of(graph, "y")[1:] == ([2, 96, 3, 5], [1440, 1, 480, 96], "NONE")
    assert layout_of(graph, "y.scale")[1:] == ([2, 3, 3, 5], [45, 1, 15, 3], "NONE")


def test_a_tensor_scale_is_read_at_each_call_and_each_result_keeps_its_own():
    x, scale = torch.full((1, 2, 8), 4.0), torch.tensor(2.0)
    run = reference_of(copying(x, "fp8", scale))
    first = run(x=x)["y"]
    scale.fill_(0.5)
    second = run(x=x)["y"]
    assert [(y.scale.item(), y.data[0, 0, 0].item()) for y in (first, second)] == [(2, 2), (0.5, 8)]


@pytest.mark.parametrize(
    ("dtype", "scale", "message"),
    [
        ("nvfp4", None, "needs scale="),
        ("fp8", None, "needs scale="),
        (db.Scheme("e5m2"), None, "needs scale="),
        ("mxfp8", 1.0, "takes no scale"),
        ("fp8_row", None, "has others"),
        ("uint8", 1.0, "has others"),
        ("mxfp4", None, r"whole runs of 32, and axis 2 of \[1, 3, 47\]"),
        ("fp4", 1.0, "whole runs of 2,"),
        ("fp8", -1, "positive"),
        ("fp8", torch.ones(2), "one float32"),
        ("fp8", torch.ones(0), "one float32"),
        ("fp8", torch.ones(()).double(), "one float32"),
    ],
    ids=str,
)
def test_an_output_that_cudnn_cannot_write_is_refused(dtype, scale, message):
    with pytest.raises(db.ArgumentError, match=message):
        copying(meta(BF16, 1, 3, 47), dtype, scale)


def test_an_unknown_name_is_taken_for_a_scheme_so_that_presets_are_suggested():
    with pytest.raises(db.UnknownTypeError, match="Unknown scheme 'nvfp44'"):
        copying(X, "nvfp44")


def test_a_type_that_cudnn_lacks_is_refused_before_a_node_is_added():
    graph = db.pygraph("b200")
    y = graph.identity(db.cudnn_tensor(graph, X, "x"))
    with pytest.raises(db.NoEquivalentError):
        db.cudnn_output(graph, y, "y", "e4m3fnuz", 1.0)
    assert len(graph.nodes) == 1


def test_a_result_of_unknown_dims_cannot_be_quantized():
    graph = db.pygraph("b200")
    y = graph.identity(db.cudnn_tensor(graph, X, "x"))
    with (
        mock.patch("dtype_bridge.graphs.custom.outputs.infer_dims", return_value=[]),
        pytest.raises(db.ArgumentError, match="cannot infer the dims of y"),
    ):
        db.cudnn_output(graph, y, "y", "mxfp8")


def test_an_output_is_a_virtual_result_with_a_name_of_its_own():
    graph, other = db.pygraph("b200"), db.pygraph("b200")
    x = db.cudnn_tensor(graph, X, "x")
    y, z = graph.identity(x).set_name("y"), graph.neg(x)
    db.cudnn_output(graph, y, "y", "bf16")
    for name in "x", "y", "", None, 3:
        with pytest.raises(db.ArgumentError, match="needs a name of its own"):
            db.cudnn_output(graph, z, name, "bf16")
    for port in x, y, other.neg(db.cudnn_tensor(other, X, "x")), X:
        with pytest.raises(db.ArgumentError, match="result of one of this graph's nodes"):
            db.cudnn_output(graph, port, "z", "bf16")


@pytest.mark.parametrize(("scheme", "scale"), [("nvfp4", 0.5), ("fp8", 0.5)])
def test_out_is_a_quantized_tensor_like_the_result(scheme, scale):
    x = torch.randn(1, 5, 32)
    run, swizzle = reference_of(copying(x, scheme, scale)), scheme == "nvfp4"
    room = db.quantize(torch.ones(1, 5, 32), scheme, swizzle=swizzle)
    run(x=x, out={"y": room})
    equal(room.dequantize(F64), db.quantize(x, scheme, scale=scale).dequantize(F64))
    for other in room.data, db.quantize(x, "mxfp8"), room[:, :4], db.quantize(x, scheme, axis=1):
        with pytest.raises(
            db.ArgumentError, match="QuantizedTensor like the one that a call gives"
        ):
            run(x=x, out={"y": other})


@pytest.mark.driver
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
