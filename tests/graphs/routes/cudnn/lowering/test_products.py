"""The nodes and ports of a product by each method, and their result against float64."""

import pytest
import torch
from cases import BF16, E4M3, exact, meta
from lowered import best_graph
from route_problems import assert_near, varied

import dtype_bridge as db
from dtype_bridge.graphs.routes.cudnn.known_faults import Feature

FLOAT = torch.float32
DEQUANTIZE = "block_scale_dequantize"
FP8, E8M0, FP4 = "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn"


def checked(x, w, tolerance=1e-5, **options):
    """Returns the best graph of x @ w^T, once it has given the right result."""
    graph = best_graph(db.matmul, x, w.mT, out_dtype=FLOAT, **options)
    bias = options.get("bias")
    assert_near(graph.result(), exact(x) @ exact(w).mT + (0 if bias is None else bias), tolerance)
    return graph


def resized_to_rows(graph):
    return {port.name for port in graph.ports if port.has_rows}


def test_a_dense_product_reads_both_operands_in_place():
    graph = checked(varied(BF16, 3, 5, 24), varied(BF16, 7, 24))
    assert graph.layouts == {
        "a": ("bfloat16", (1, 15, 24), (360, 24, 1)),
        "b": ("bfloat16", (1, 24, 7), (168, 1, 24)),
        "out": ("float32", (1, 15, 7), (105, 7, 1)),
    }
    assert (graph.operations, graph.multiplies, graph.product) == (
        ["matmul"],
        "bfloat16",
        (1, 15, 7),
    )
    assert graph.copied == set() and resized_to_rows(graph) == {"a", "out"}
    assert graph.node_of("matmul").compute == "float32"


def test_one_matrix_is_spread_over_a_batch_by_a_stride_of_zero():
    graph = checked(varied(BF16, 5, 24), varied(BF16, 3, 7, 24))
    assert graph.layouts["a"] == ("bfloat16", (3, 5, 24), (0, 24, 1))
    assert graph.layouts["b"] == ("bfloat16", (3, 24, 7), (168, 1, 24))


def test_operands_with_no_tensor_cores_are_dequantized_first():
    graph = checked(varied("mxfp6", 5, 32), varied("nvfp4", 7, 32), 2**-7)
    assert graph.copied == {"a", "b"} and graph.multiplies == "bfloat16"


def test_fp8_codes_are_padded_to_16_and_scaled_after_the_sum():
    graph = checked(varied("fp8_row", 2, 40), varied("fp8_row", 7, 40))
    assert graph.layouts == {
        "a": (FP8, (1, 2, 48), (96, 48, 1)),
        "b": (FP8, (1, 48, 7), (336, 1, 48)),
        "a.scale": ("float32", (1, 2, 1), (2, 1, 1)),
        "b.scale": ("float32", (1, 1, 7), (7, 7, 1)),
        "out": ("float32", (1, 2, 7), (14, 7, 1)),
    }
    assert (graph.operations, graph.multiplies) == (["matmul", "mul", "mul"], "float8")
    assert resized_to_rows(graph) == {"a", "a.scale", "out"} and graph.features == set()
    assert graph.node_of("matmul").compute == "float32"


def test_plain_fp8_has_scales_of_one_as_cublas_expects():
    graph = checked(varied(E4M3, 5, 32), varied("e5m2", 7, 32))
    assert graph.layouts["a.scale"] == graph.layouts["b.scale"] == ("float32", (1, 1, 1), (1, 1, 1))
    assert resized_to_rows(graph) == {"a", "out"} and graph.copied == set()


def test_a_flipped_product_turns_every_port_round():
    graph = checked(
        varied("fp8_row", 5, 32), varied("fp8_row", 7, 32), bias=torch.randn(7), gpu="h100"
    )
    assert {name: layout[1:] for name, layout in graph.layouts.items()} == {
        "a": ((1, 32, 5), (160, 1, 32)),
        "b": ((1, 7, 32), (224, 32, 1)),
        "a.scale": ((1, 1, 5), (5, 5, 1)),
        "b.scale": ((1, 7, 1), (7, 1, 1)),
        "bias": ((1, 7, 1), (7, 1, 1)),
        "out": ((1, 7, 5), (35, 1, 7)),
    }
    assert graph.node_of("matmul").inputs == ("b", "a") and graph.product == (1, 7, 5)


SIGNED_WITH_ZERO = db.Scheme("int8", -1, zero_point=True)
UNSIGNED_ROWS = db.Scheme("uint8", -1, zero_point=True)


@pytest.mark.parametrize(
    ("x_kind", "w_kind", "operations"),
    [
        (torch.int8, torch.int8, "matmul"),
        ("int8_row", torch.int8, "matmul mul"),
        ("uint8", "int8_row", "matmul add mul mul"),
        ("int8", UNSIGNED_ROWS, "matmul add mul mul"),
        (SIGNED_WITH_ZERO, UNSIGNED_ROWS, "matmul add add mul mul"),
        (UNSIGNED_ROWS, SIGNED_WITH_ZERO, "matmul add add mul mul"),
    ],
    ids=str,
)
def test_integers_are_summed_in_int32_with_a_term_for_each_zero_point(x_kind, w_kind, operations):
    graph = checked(varied(x_kind, 5, 37), varied(w_kind, 7, 37))
    assert graph.operations == operations.split()
    assert {node.compute for node in graph.nodes if node.operation != "mul"} == {"int32"}
    assert (graph.layouts["a"][:2], graph.layouts["b"][:2]) == (
        ("int8", (1, 5, 48)),
        ("int8", (1, 48, 7)),
    )


@pytest.mark.parametrize(
    ("scheme", "element", "scale", "block", "scales"),
    [("mxfp8", FP8, E8M0, 32, 4), ("mxfp4", FP4, E8M0, 32, 4), ("nvfp4", FP4, FP8, 16, 8)],
)
def test_block_scaled_codes_are_padded_to_32_and_their_scales_to_tiles(
    scheme, element, scale, block, scales
):
    graph = checked(varied(scheme, 5, 80), varied(scheme, 130, 80))
    assert graph.layouts["a"] == (element, (1, 5, 96), (480, 96, 1))
    assert graph.layouts["b"] == (element, (1, 96, 130), (12480, 1, 96))
    assert graph.layouts["a.scale"] == (scale, (1, 128, scales), (128 * scales, scales, 1))
    assert graph.layouts["b.scale"] == (scale, (1, scales, 256), (256 * scales, 1, scales))
    assert [node.attributes["block_size"] for node in graph.nodes[:2]] == [[1, block], [block, 1]]
    assert resized_to_rows(graph) == {"a", "a.scale", "out"}
    assert (graph.multiplies, graph.node_of("matmul").compute) == ("block-scaled", "float32")


def test_block_scaled_codes_are_not_spread_over_a_batch():
    graph = checked(varied("mxfp8", 5, 32), varied("mxfp8", 3, 7, 32))
    assert graph.layouts["a"][1] == (1, 5, 32)


@pytest.mark.parametrize(
    ("x_scheme", "x_batch", "w_scheme", "w_batch", "factors"),
    [
        ("nvfp4", 0, "nvfp4", 0, {"b.global_scale": (1, 1, 1)}),
        ("nvfp4", 1, "nvfp4", 0, {"a.global_scale": (3, 1, 1), "b.global_scale": (1, 1, 1)}),
        ("nvfp4", 0, "nvfp4", 1, {"a.global_scale": (1, 1, 1), "b.global_scale": (3, 1, 1)}),
        ("nvfp4", 1, "nvfp4", 1, {"a.global_scale": (3, 1, 1), "b.global_scale": (3, 1, 1)}),
        ("nvfp4", 0, db.Scheme("fp4", 16, "e4m3"), 0, {"a.global_scale": (1, 1, 1)}),
        (db.Scheme("fp4", 16, "e4m3"), 0, "nvfp4", 0, {"b.global_scale": (1, 1, 1)}),
    ],
    ids=str,
)
def test_two_single_global_scales_become_one_factor(x_scheme, x_batch, w_scheme, w_batch, factors):
    graph = checked(
        varied(x_scheme, 3, 5, 32, batch_dims=x_batch),
        varied(w_scheme, 3, 7, 32, batch_dims=w_batch),
    )
    assert {port.name: port.shape for port in graph.ports if "global" in port.name} == factors


@pytest.mark.parametrize(
    ("scheme", "leading", "rows", "stride"),
    [
        ("fp8_group", (), 1, 4),
        ("fp8_group", (2, 3), 6, 8),
        ("fp8_group", (12,), 12, 12),
        ("fp8_block", (133,), 133, 136),
        ("fp8_block", (3, 5), 15, 16),
    ],
)
def test_the_scales_of_fp8_blocks_lie_as_cublas_reads_them(scheme, leading, rows, stride):
    graph = checked(varied(scheme, *leading, 384), varied("fp8_block", 256, 384), gpu="h100")
    assert graph.layouts["a.scale"] == ("float32", (1, rows, 3), (3 * stride, 1, stride))
    assert graph.layouts["b.scale"] == ("float32", (1, 3, 2), (8, 1, 4))
    assert [node.attributes["block_size"] for node in graph.nodes[:2]] == [[1, 128], [128, 128]]
    assert (graph.layouts["a"][1], graph.layouts["b"][1]) == ((1, rows, 384), (1, 384, 256))
    assert graph.multiplies == "float8"


@pytest.mark.parametrize(("depth", "is_copied"), [(128, True), (1024, False)])
def test_a_weights_block_scales_are_copied_unless_they_come_in_fours(depth, is_copied):
    graph = best_graph(
        db.linear, meta("fp8_group", 4, depth), meta("fp8_block", 256, depth), gpu="h100"
    )
    assert ("b.scale" in graph.copied) == is_copied


@pytest.mark.parametrize(
    ("x_kind", "w_kind", "operations", "dtype"),
    [
        (torch.float16, "fp8_row", "identity matmul mul", "float16"),
        ("int8_row", BF16, "identity matmul mul", "bfloat16"),
        ("int8_row", E4M3, "identity identity matmul mul", "bfloat16"),
        (BF16, "int4_group", f"{DEQUANTIZE} matmul", "bfloat16"),
    ],
)
def test_codes_that_are_upcast_on_load_are_not_copied(x_kind, w_kind, operations, dtype):
    graph = checked(varied(x_kind, 5, 256), varied(w_kind, 7, 256), 2**-7)
    assert graph.operations == operations.split() and graph.copied == set()
    assert graph.nodes[0].results[0].dtype == graph.multiplies == dtype
    assert graph.node_of("matmul").compute == "float32"


@pytest.mark.parametrize(
    ("kind", "operations", "compute", "features"),
    [
        (E4M3, 1, "float32", {Feature.FP8_EXPERTS}),
        (BF16, 1, "float32", set()),
        ("int8_row", 3, "int32", set()),
    ],
)
def test_experts_have_a_node_of_their_own_and_no_scales_of_one(kind, operations, compute, features):
    x, w = varied(kind, 5, 32), varied(kind, 3, 7, 32)
    graph = best_graph(db.grouped_linear, x, w, torch.tensor([0, 5, 5]), out_dtype=FLOAT)
    node = graph.node_of("moe_grouped_matmul")
    assert (node.inputs, node.compute, node.results[0].shape) == (
        ("x", "w", "starts"),
        compute,
        (1, 5, 7),
    )
    assert (len(graph.nodes), graph.features) == (operations, features)
    assert graph.layouts["w"][1] == (3, 32, 7)
    assert_near(graph.result(), exact(x) @ exact(w)[1].mT)
