"""gated_linear as cuDNN graphs, computed by the reference, against float64."""

import math

import pytest
from cases import BF16, E4M3, LAYER_PAIRS, exact, gated_layers, meta
from hypothesis import given, settings
from hypothesis import strategies as st
from lowered import assert_every_graph_computes, best_graph, graphs_of
from route_problems import assert_near, varied
from torch.nn import functional

import dtype_bridge as db


@pytest.mark.slow
@pytest.mark.parametrize("kinds", LAYER_PAIRS, ids=str)
@settings(max_examples=1 + settings().max_examples // 50)
@given(st.data())
def test_every_graph_computes_any_gated_layer(kinds, data):
    assert_every_graph_computes(data.draw(gated_layers(kinds)))


@pytest.mark.parametrize("leading", [(3, 5), ()])
def test_both_products_share_the_input_and_only_the_gate_is_activated(leading):
    x, gate, up = varied(BF16, *leading, 24), varied(BF16, 7, 24), varied(BF16, 7, 24)
    whole, bare = graphs_of(db.gated_linear, x, gate, up)
    assert [port.name for port in whole.ports] == ["x", "gate", "up", "out"]
    assert whole.operations == bare.operations == ["matmul", "matmul", "swish", "mul"]
    assert whole.product == (1, math.prod(leading), 7)
    assert (whole.layouts["out"][0], bare.layouts["out"][0]) == ("bfloat16", "float32")
    for graph in whole, bare:
        assert_near(
            graph.result(),
            functional.silu(exact(x) @ exact(gate).mT) * (exact(x) @ exact(up).mT),
            2**-8,
        )


def test_a_given_scale_quantizes_the_result():
    x, gate, up = varied("fp8_row", 5, 32), varied("fp8_row", 7, 32), varied("fp8", 7, 32)
    y = best_graph(db.gated_linear, x, gate, up, None, E4M3, out_scale=64.0).result()
    assert y.scale == 64
    assert_near(y, (exact(x) @ exact(gate).mT) * (exact(x) @ exact(up).mT), 2**-4)


def test_a_method_that_only_cublas_has_is_passed_over():
    x = meta("fp8_block", 128, 128)
    assert [graph.name for graph in graphs_of(db.gated_linear, x, x, x, gpu="h100")] == [
        "dense",
        "dense, finished by torch",
    ]
