"""Convolutions as cuDNN graphs, computed by the reference, against torch's in float64."""

import pytest
import torch
from cases import BF16, CONV_PAIRS, E4M3, convolutions, exact
from hypothesis import given, settings
from hypothesis import strategies as st
from lowered import assert_every_graph_computes, best_graph, graphs_of
from route_problems import assert_near, problem_of, varied
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.gpus import find_gpu
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.routes.cudnn.lowering import conv
from dtype_bridge.graphs.routes.cudnn.staging import staged_operands
from dtype_bridge.graphs.runtime.route import Upcast

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.slow
@pytest.mark.parametrize("kinds", CONV_PAIRS, ids=str)
@settings(max_examples=1 + settings().max_examples // 50)
@given(st.data())
def test_every_graph_computes_any_convolution(kinds, data):
    assert_every_graph_computes(data.draw(convolutions(kinds)))


FLOAT = torch.float32


def expected_of(function, x, w, bias=None, **geometry):
    name = f"{function.__name__}{w.ndim - 2}d"
    return getattr(functional, name)(
        exact(x), exact(w), None if bias is None else bias.double(), **geometry
    )


def test_an_image_is_convolved_in_its_own_format_and_then_channels_last():
    x, w, bias = varied(BF16, 2, 3, 9, 11), varied(BF16, 5, 3, 2, 4), torch.randn(5)
    geometry = {"stride": (2, 3), "padding": (1, 2), "dilation": (3, 1)}
    first, second, *_ = graphs_of(
        db.conv, x, w, bias, **geometry, activation="relu", out_dtype=FLOAT
    )
    assert (first.name, first.copied, first.final_steps) == ("dense", set(), [])
    assert first.layouts == {
        "x": ("bfloat16", (2, 3, 9, 11), (297, 99, 11, 1)),
        "w": ("bfloat16", (5, 3, 2, 4), (24, 8, 4, 1)),
        "bias": ("float32", (1, 5, 1, 1), (5, 1, 1, 1)),
        "out": ("float32", (2, 5, 4, 4), (80, 16, 4, 1)),
    }
    assert (first.operations, first.multiplies) == (["conv_fprop", "add", "relu"], "bfloat16")
    assert first.nodes[0].compute == "float32"
    assert (first.upcast, first.reason) == (Upcast.NONE, "The GPU multiplies in bfloat16.")
    assert (second.name, second.copied) == ("dense, channels last", {"x", "w"})
    assert second.layouts["x"][2] == (297, 1, 33, 3)
    for graph in first, second:
        assert graph.result().is_contiguous()
        assert_near(graph.result(), expected_of(db.conv, x, w, bias, **geometry).relu())


def test_channels_last_operands_are_read_and_written_in_place():
    x, w = (
        varied(BF16, *shape).contiguous(memory_format=torch.channels_last)
        for shape in [(2, 3, 5, 6), (4, 3, 2, 2)]
    )
    (graph,) = graphs_of(db.conv, x, w, out_dtype=FLOAT)
    assert (graph.copied, graph.final_steps) == (set(), [])
    assert graph.result().is_contiguous(memory_format=torch.channels_last)
    assert_near(graph.result(), expected_of(db.conv, x, w))


@pytest.mark.parametrize(
    ("function", "x_shape", "w_shape", "geometry", "declared"),
    [
        (db.conv, (2, 3, 9), (5, 3, 4), {"stride": 2, "padding": 3, "dilation": 2}, (2, 3, 1, 9)),
        (db.conv, (3, 9), (5, 3, 4), {"padding": "same"}, (1, 3, 1, 9)),
        (db.conv, (6, 4, 5), (4, 3, 2, 3), {"groups": 2}, (1, 6, 4, 5)),
        (db.conv, (2, 3, 4, 5, 6), (7, 3, 2, 1, 3), {}, (2, 3, 4, 5, 6)),
        (
            db.conv_transpose,
            (2, 3, 9),
            (3, 5, 4),
            {"stride": 3, "padding": 2, "output_padding": 2},
            (2, 3, 1, 9),
        ),
        (
            db.conv_transpose,
            (2, 3, 9),
            (3, 5, 2),
            {"stride": 2, "dilation": 8, "output_padding": 7},
            (2, 3, 1, 12),
        ),
        (
            db.conv_transpose,
            (3, 4, 5),
            (3, 2, 2, 2),
            {"dilation": 3, "output_padding": (0, 2)},
            (1, 3, 4, 7),
        ),
    ],
)
def test_every_input_is_posed_as_a_batch_of_images_or_volumes(
    function, x_shape, w_shape, geometry, declared
):
    x, w = varied(BF16, *x_shape), varied(BF16, *w_shape)
    graphs = graphs_of(function, x, w, **geometry, out_dtype=FLOAT)
    assert [graph.layouts["x"][1] for graph in graphs] == [declared] * 2
    for graph in graphs:
        assert_near(graph.result(), expected_of(function, x, w, **geometry))


@pytest.mark.parametrize("function", [db.conv, db.conv_transpose])
def test_the_height_of_a_signal_has_no_stride_padding_or_dilation(function):
    x = varied(BF16, 3, 3, 20)
    graph = best_graph(function, x, x[..., :2], stride=2, padding=3, dilation=4)
    assert graph.nodes[0].attributes == {
        "pre_padding": [0, 3],
        "post_padding": [0, 3],
        "stride": [1, 2],
        "dilation": [1, 4],
    }
    assert graph.layouts["x"][1] == (3, 3, 1, 20)


@pytest.mark.parametrize(
    ("function", "element", "w_axis", "groups", "scales", "compute"),
    [
        (db.conv, "fp8", (1, 2, 3), 1, 6, "float32"),
        (db.conv, "int8", (1, 2, 3), 3, 6, "int32"),
        (db.conv_transpose, "fp8", (0, 2, 3), 1, 2, "float32"),
        (db.conv_transpose, "fp8", (0, 2, 3), 2, 4, "float32"),
        (db.conv_transpose, "fp8", None, 3, 1, "float32"),
    ],
)
def test_codes_are_convolved_and_then_scaled_by_image_and_by_channel(
    function, element, w_axis, groups, scales, compute
):
    channels = 6 if function is db.conv_transpose else 2 * groups
    x = varied(f"{element}_row", 3, channels, 4, 5, axis=(1, 2, 3))
    w = varied(f"{element}_row", 6, 2, 2, 3, axis=w_axis) if w_axis else varied("e5m2", 6, 2, 2, 3)
    graph = best_graph(function, x, w, groups=groups)
    assert (graph.name, graph.upcast, graph.nodes[0].compute) == (
        f"{element}, channels last",
        Upcast.NONE,
        compute,
    )
    assert (graph.layouts["x.scale"][1], graph.layouts["w.scale"][1]) == (
        (3, 1, 1, 1),
        (1, scales, 1, 1),
    )
    assert_near(graph.result(), expected_of(function, x, w, groups=groups))


@pytest.mark.parametrize(
    ("gpu", "x_kind", "x_axis", "w_kind", "w_axis", "has_advice"),
    [
        ("a100", "fp8", -1, "fp8_row", (1, 2), False),
        ("h100", "fp8", -1, "int8", -1, False),
        ("h100", "uint8", -1, "int8", -1, False),
        ("h100", "int8", -1, "uint8", -1, False),
        ("h100", "fp8_row", 1, "fp8", -1, False),
        ("h100", "fp8_row", 2, "fp8", -1, False),
        ("h100", "fp8", -1, "fp8_row", 1, True),
        ("h100", "fp8", -1, "fp8_row", 2, True),
        ("h100", BF16, -1, "mxfp8", 1, False),
        ("h100", "fp8", -1, BF16, -1, False),
    ],
)
def test_other_operands_are_dequantized_first(gpu, x_kind, x_axis, w_kind, w_axis, has_advice):
    x, w = varied(x_kind, 2, 4, 7, axis=x_axis), varied(w_kind, 5, 4, 3, axis=w_axis)
    graph = best_graph(db.conv, x, w, out_dtype=FLOAT, gpu=gpu)
    assert (graph.upcast, graph.operations) == (Upcast.IN_MEMORY, ["conv_fprop"])
    assert graph.reason.endswith(
        "quantize with axis=(1, 2)." if has_advice else "upcast to bfloat16."
    )
    assert_near(graph.result(), expected_of(db.conv, x, w), 2**-7)


def test_int32_sums_are_never_upcast():
    x, w = varied(torch.int8, 2, 4, 7), varied(torch.int8, 5, 4, 3)
    (graph,) = graphs_of(db.conv, x, w)
    assert torch.equal(graph.result(), expected_of(db.conv, x, w).int())


@pytest.mark.parametrize(
    ("x_kind", "w_kind", "written"),
    [(BF16, BF16, "bfloat16"), (BF16, "fp8", "bfloat16"), ("fp8", "fp8", "float32")],
)
def test_a_graph_that_torch_finishes_has_no_epilogue(x_kind, w_kind, written):
    x, w, bias = varied(x_kind, 2, 4, 7), varied(w_kind, 5, 4, 3), torch.randn(5)
    options = {"activation": "relu", "out_dtype": E4M3, "out_scale": 0.5, "return_amax": True}
    first, *_, last = graphs_of(db.conv, x, w, bias, **options)
    assert last.operations == ["conv_fprop"] and last.layouts["out"][0] == written
    expected = expected_of(db.conv, x, w, bias).relu()
    for y, amax in first.results(), last.results():
        assert_near(y, expected, 2**-4)
        assert_near(amax, expected.max(), 2**-7)


@pytest.mark.parametrize(
    ("kind", "names", "upcast"),
    [
        (BF16, ["image", "kernel"], Upcast.NONE),
        ("fp8", ["image", "kernel", "image.scale", "kernel.scale"], Upcast.NONE),
        ("mxfp8", ["image.upcast", "kernel.upcast"], Upcast.IN_MEMORY),
    ],
)
def test_a_users_graph_gets_the_scaled_sums_channels_last(kind, names, upcast):
    problem = problem_of(db.conv, varied(kind, 2, 3, 5, 6), varied(kind, 4, 3, 2, 2))
    x, w, *_ = staged_operands(problem.samples)
    graph = Description("", Upcast.NONE, "")
    value = conv.add_scaled_sums(
        graph, problem.options, x, w, problem.outputs[0], ("image", "kernel"), find_gpu("h100")
    )
    assert [port.name for port in graph.ports] == names and graph.operations[0] == "conv_fprop"
    assert graph.nodes[-1].results[0][:4] == (value, "float32", (2, 4, 4, 5), (80, 1, 20, 4))
    assert (graph.upcast, graph.result_layout) == (upcast, None)
    assert ("upcast" in graph.reason) == (upcast != Upcast.NONE)
