"""matmul and linear as cuDNN graphs, computed by the reference, against float64."""

import pytest
import torch
from cases import BF16, E4M3, LAYER_PAIRS, PAIRS, exact, linears, matmuls, meta
from hypothesis import given, settings
from hypothesis import strategies as st
from lowered import assert_every_graph_computes, best_graph, graphs_of
from route_problems import assert_near, varied

import dtype_bridge as db


@pytest.mark.slow
@pytest.mark.parametrize("kinds", PAIRS, ids=str)
@settings(max_examples=1 + settings().max_examples // 50)
@given(st.data())
def test_every_graph_computes_any_matmul(kinds, data):
    assert_every_graph_computes(data.draw(matmuls(kinds)))


@pytest.mark.slow
@pytest.mark.parametrize("kinds", LAYER_PAIRS, ids=str)
@settings(max_examples=1 + settings().max_examples // 50)
@given(st.data())
def test_every_graph_computes_any_linear_layer(kinds, data):
    assert_every_graph_computes(data.draw(linears(kinds)))


FLOAT = torch.float32


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "product"),
    [
        ((5, 8), (8, 7), (1, 5, 7)),
        ((3, 5, 8), (8, 7), (1, 15, 7)),
        ((3, 5, 8), (1, 8, 7), (1, 15, 7)),
        ((5, 8), (3, 8, 7), (3, 5, 7)),
        ((2, 1, 5, 8), (3, 8, 7), (6, 5, 7)),
        ((8,), (3, 8, 7), (3, 1, 7)),
        ((3, 5, 8), (8,), (1, 15, 1)),
        ((8,), (8,), (1, 1, 1)),
    ],
)
def test_a_batch_folds_into_the_rows_unless_the_second_operand_has_one(a_shape, b_shape, product):
    a, b = varied(BF16, *a_shape), varied(BF16, *b_shape)
    (graph,) = graphs_of(db.matmul, a, b, out_dtype=FLOAT)
    assert graph.product == product and {type(size) for size in graph.product} == {int}
    assert [port.name for port in graph.ports] == ["a", "b", "out"]
    assert_near(graph.result(), exact(a) @ exact(b))


@pytest.mark.parametrize(
    ("b_shape", "bias_shape", "declared"),
    [
        ((8, 7), (7,), (1, 1, 7)),
        ((3, 8, 7), (1, 1, 7), (1, 1, 7)),
        ((3, 8, 7), (), (1, 1, 1)),
        ((8, 7), (5, 7), (1, 15, 7)),
        ((8, 7), (3, 5, 7), (1, 15, 7)),
        ((3, 8, 5), (5, 1), (3, 5, 5)),
        ((3, 8, 3), (3, 1, 1), (3, 5, 3)),
        ((8,), (5,), (1, 15, 1)),
        ((8,), (1,), (1, 1, 1)),
    ],
)
def test_a_bias_that_is_no_row_and_no_number_is_spread_over_the_result(
    b_shape, bias_shape, declared
):
    a, b, bias = varied(BF16, 3, 5, 8), varied(BF16, *b_shape), torch.randn(bias_shape)
    graph = best_graph(db.matmul, a, b, bias, out_dtype=FLOAT)
    assert graph.layouts["bias"][1] == declared
    assert_near(graph.result(), exact(a) @ exact(b) + bias)


def test_a_layer_adds_its_residual_after_its_activation_in_cudnn_or_in_torch():
    x, w, bias, residual = (
        varied(BF16, 3, 5, 8),
        varied(BF16, 7, 8),
        torch.randn(7),
        torch.randn(3, 5, 7),
    )
    whole, bare = graphs_of(db.linear, x, w, bias, "relu", FLOAT, residual=residual)
    assert (whole.operations, bare.operations) == (["matmul", "add", "relu", "add"], ["matmul"])
    assert whole.copied == set()
    for graph in whole, bare:
        assert_near(graph.result(), (exact(x) @ exact(w).mT + bias).relu() + residual)


@pytest.mark.parametrize(
    ("gpu", "kind", "options", "is_flipped"),
    [
        ("h100", BF16, {"bias": (384,)}, True),
        ("h100", BF16, {"bias": (1, 384), "return_amax": True}, True),
        ("b200", BF16, {"bias": (384,)}, False),
        ("h100", BF16, {}, False),
        ("h100", BF16, {"bias": (1,)}, False),
        ("h100", BF16, {"bias": (4, 384)}, False),
        ("h100", BF16, {"bias": (384,), "residual": (4, 384)}, False),
        ("h100", BF16, {"bias": (384,), "out_dtype": E4M3, "out_scale": ()}, False),
        ("h100", "fp8_block", {"bias": (384,)}, False),
    ],
)
def test_a_product_is_posed_transposed_where_cublas_is_to_add_its_bias(
    gpu, kind, options, is_flipped
):
    options = {
        key: meta(FLOAT, *value) if isinstance(value, tuple) else value
        for key, value in options.items()
    }
    first, *_, last = graphs_of(
        db.linear, meta(kind, 4, 128), meta(kind, 384, 128), gpu=gpu, **options
    )
    assert first.product == ((1, 384, 4) if is_flipped else (1, 4, 384))
    assert last.product == (1, 4, 384)


def test_a_product_with_a_vector_is_never_posed_transposed():
    graph = best_graph(db.matmul, varied(BF16, 5, 8), varied(BF16, 8), torch.ones(1), gpu="h100")
    assert graph.product == (1, 5, 1)


def test_int32_sums_are_never_upcast():
    x, w = varied(torch.int8, 5, 32), varied(torch.int8, 7, 32)
    (graph,) = graphs_of(db.linear, x, w)
    assert torch.equal(graph.result(), x.int() @ w.int().mT)
    assert [each.name for each in graphs_of(db.linear, x, w, out_dtype=FLOAT)] == [
        "int8",
        "upcast_on_load",
        "dense",
    ]
