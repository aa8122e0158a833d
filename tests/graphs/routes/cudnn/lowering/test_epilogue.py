"""What follows a product: as nodes where cuDNN can, and else in torch."""

import pytest
import torch
from cases import ACTIVATIONS, BF16, E4M3, exact
from helpers import sqnr
from lowered import best_graph, graphs_of
from route_problems import assert_near, varied

import dtype_bridge as db
from dtype_bridge.graphs.runtime.route import Fusion

FLOAT, DOUBLE = torch.float32, torch.float64


def layer(columns=32, leading=(5,), kind=BF16, **options):
    """Returns a linear layer's graphs, and its sums in float32, which are exact."""
    x, w = (
        torch.randint(-4, 5, (*leading, 16)).to(kind),
        torch.randint(-4, 5, (columns, 16)).to(kind),
    )
    return graphs_of(db.linear, x, w, **options), x.float() @ w.float().mT


@pytest.mark.parametrize(
    ("activation", "nodes"),
    [
        ("relu", ["relu"]),
        ("silu", ["swish"]),
        ("gelu_tanh", ["gelu_approx_tanh"]),
        ("gelu", ["gelu", "identity"]),
    ],
)
def test_an_activation_is_a_node_or_is_left_to_torch(activation, nodes):
    (whole, bare), sums = layer(activation=activation, out_dtype=FLOAT)
    assert (whole.operations, whole.fusion, whole.final_steps) == (
        ["matmul", *nodes],
        Fusion.WHOLE,
        [],
    )
    assert (bare.operations, bare.fusion, bare.name) == (
        ["matmul"],
        Fusion.PRODUCTS,
        "dense, finished by torch",
    )
    assert bare.reason == "The GPU multiplies in bfloat16."
    for graph in whole, bare:
        assert_near(graph.result(), ACTIVATIONS[activation](sums), 1e-6)


@pytest.mark.parametrize(
    ("kind", "options", "written"),
    [
        (BF16, {"out_dtype": FLOAT}, ["float32"]),
        (BF16, {}, ["bfloat16", "float32"]),
        (BF16, {"out_dtype": FLOAT, "bias": torch.ones(32)}, ["float32", "float32"]),
        (DOUBLE, {}, ["float64"]),
        (DOUBLE, {"bias": torch.ones(32)}, ["float64", "float64"]),
    ],
)
def test_torch_finishes_a_graph_only_if_there_is_something_to_do(kind, options, written):
    graphs, _ = layer(kind=kind, **options)
    assert [graph.layouts["out"][0] for graph in graphs] == written


def test_int32_is_written_by_cudnn_alone():
    (graph,), sums = layer(kind=torch.int8)
    assert torch.equal(graph.result(), sums.int())


@pytest.mark.parametrize(
    "options", [{"out_dtype": DOUBLE}, {"bias": torch.zeros(32, dtype=DOUBLE), "out_dtype": FLOAT}]
)
def test_a_float64_result_or_bias_of_smaller_operands_is_torchs(options):
    (graph,), sums = layer(**options)
    assert graph.fusion == Fusion.PRODUCTS
    assert torch.equal(graph.result(), sums.to(options["out_dtype"]))


def test_an_amax_is_a_second_output_that_starts_at_zero():
    (graph, _), sums = layer(return_amax=True, out_dtype=FLOAT)
    assert graph.operations == ["matmul", "reduction", "identity"]
    assert [(each.port.name, each.is_zeroed) for each in graph.outputs] == [
        ("out", False),
        ("amax", True),
    ]
    assert graph.layouts["amax"] == ("float32", (1, 1, 1), (1, 1, 1))
    y, amax = graph.results()
    assert torch.equal(y, sums) and torch.equal(amax, sums.abs().max())


@pytest.mark.parametrize(("out_scale", "return_amax"), [(None, False), (4.0, False), (4.0, True)])
def test_fp8_is_written_with_an_amax_from_before_its_scale(out_scale, return_amax):
    (graph, _), sums = layer(out_dtype=E4M3, out_scale=out_scale, return_amax=return_amax)
    assert graph.operations == ["matmul", "reduction", "mul"]
    y, *amax = graph.results()
    assert amax == ([sums.abs().max()] if return_amax else [])
    assert torch.equal(y.data.float(), (sums / (out_scale or 1)).to(E4M3).float())
    assert y.dtype == E4M3 if out_scale is None else (y.dtype, y.scale) == (BF16, 4)


def test_a_convolution_writes_fp8_with_no_amax():
    x = varied(BF16, 1, 4, 3, 3)
    graph = best_graph(db.conv, x, x, out_dtype=E4M3)
    assert graph.operations == ["conv_fprop", "mul"] and graph.layouts["1/out_scale"][1] == (
        1,
        1,
        1,
        1,
    )


@pytest.mark.parametrize(
    ("scheme", "out_scale", "leading", "columns", "grid", "is_zeroed"),
    [
        ("mxfp8", None, (3, 5), 96, (128, 4), True),
        ("mxfp4", None, (130,), 384, (256, 12), False),
        ("nvfp4", 0.25, (5,), 96, (128, 8), True),
        ("nvfp4", 0.25, (5,), 64, (128, 4), False),
    ],
)
def test_blocks_are_quantized_by_a_node_and_scales_that_pad_k_are_zero(
    scheme, out_scale, leading, columns, grid, is_zeroed
):
    (graph, _), sums = layer(columns, leading, out_scheme=scheme, out_scale=out_scale)
    scales = graph.outputs[1]
    assert (scales.port.shape, scales.port.swizzled, scales.is_zeroed) == (
        (1, *grid),
        True,
        is_zeroed,
    )
    assert graph.node_of("block_scale_quantize").attributes == {
        "block_size": 16 if out_scale else 32,
        "axis": 2,
    }
    assert out_scale is None or graph.layouts["1/out_scale"][1] == (1, 1, 1)
    y, expected = graph.result(), db.quantize(sums, scheme, scale=out_scale, swizzle="rows")
    assert (y.data.shape, y.scale.shape) == (expected.data.shape, expected.scale.shape)
    assert (y.scheme, y.axis, y.dtype, y.swizzled) == (expected.scheme, expected.axis, BF16, True)
    assert (
        y.global_scale == out_scale
        and sqnr(sums, y.dequantize()) > sqnr(sums, expected.dequantize()) - 1
    )


def test_an_amax_follows_quantized_blocks():
    (graph, _), sums = layer(out_scheme="mxfp8", return_amax=True)
    y, amax = graph.results()
    assert amax == sums.abs().max()
    assert_near(y, sums, 2**-4)


@pytest.mark.parametrize(
    ("options", "is_fused", "has_advice"),
    [
        ({"out_scheme": "fp8", "out_scale": 2.0}, True, False),
        ({"out_scheme": "fp8"}, False, False),
        ({"out_scheme": "fp8_row"}, False, False),
        ({"out_scheme": "int8", "out_scale": 2.0}, False, False),
        ({"out_scheme": "mxfp8"}, True, False),
        ({"out_scheme": "mxfp8", "gpu": "h100"}, False, False),
        ({"out_scheme": "mxfp8", "columns": 16}, False, False),
        ({"out_scheme": "mxfp8", "columns": 33}, False, False),
        ({"out_scheme": "mxfp8", "leading": ()}, False, False),
        ({"out_scheme": "nvfp4", "out_scale": 2.0}, True, False),
        ({"out_scheme": "nvfp4"}, False, True),
        ({"out_scheme": "nvfp4", "gpu": "h100"}, False, False),
    ],
)
def test_quantizing_is_fused_if_the_gpu_has_the_node_and_no_scale_is_left_to_find(
    options, is_fused, has_advice
):
    (*whole, bare), sums = layer(**options)
    assert len(whole) == (1 if is_fused else 0)
    advice = " With its global scale as out_scale=, that would be fused." if has_advice else ""
    assert (
        bare.reason
        == f"The GPU multiplies in bfloat16. The result is quantized afterwards.{advice}"
    )
    expected = db.quantize(sums, options["out_scheme"], scale=options.get("out_scale"))
    assert torch.equal(exact(bare.result()), exact(expected))
