"""grouped_linear as cuDNN graphs, computed by the reference, against float64."""

import itertools
from unittest import mock

import pytest
import torch
from cases import BF16, LAYER_PAIRS, exact, expert_layers
from hypothesis import given, settings
from hypothesis import strategies as st
from lowered import assert_every_graph_computes, graphs_of
from route_problems import assert_near, varied
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.runtime.route import Upcast


@pytest.mark.slow
@pytest.mark.parametrize("kinds", LAYER_PAIRS, ids=str)
@settings(max_examples=1 + settings().max_examples // 50)
@given(st.data())
def test_every_graph_computes_any_experts(kinds, data):
    assert_every_graph_computes(data.draw(expert_layers(kinds)))


def by_expert(x, w, ends, bias):
    y = torch.zeros(x.shape[0], w.shape[1], dtype=torch.float64)
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        y[start:end] = exact(x)[start:end] @ exact(w)[expert].mT + bias[expert]
    return y


@pytest.mark.parametrize(
    ("kind", "height", "starts"),
    [(BF16, 140, [0, 3, 3]), ("fp8_row", 140, [0, 3, 3]), ("nvfp4", 640, [0, 128, 128])],
)
def test_each_expert_takes_its_rows_and_block_scaled_ones_start_a_tile(kind, height, starts):
    x, w, bias, ends = (
        varied(kind, 140, 32),
        varied(kind, 3, 7, 32),
        9 * torch.randn(3, 7),
        [3, 3, 135],
    )
    graphs = graphs_of(db.grouped_linear, x, w, torch.tensor(ends), bias, "silu", torch.float32)
    whole, bare = [graph for graph in graphs if graph.upcast == Upcast.NONE]
    assert whole.layouts["starts"] == ("int32", (3, 1, 1), (1, 1, 1))
    assert whole.layouts["bias"] == ("float32", (3, 1, 7), (7, 7, 1))
    assert whole.layouts["out"][1] == (1, height, 7) and whole.product is None
    assert "swish" in whole.operations and "swish" not in bare.operations
    with mock.patch("cudnn_launch.interpret") as launch:
        whole.results()
    assert launch.call_args.args[1][1][:3].tolist() == starts
    for graph in whole, bare:
        assert_near(graph.result(), functional.silu(by_expert(x, w, ends, bias)))


def test_rows_are_cleared_from_the_highest_offset_on():
    x, w = varied(BF16, 9, 8), varied(BF16, 3, 7, 8)
    (graph,) = graphs_of(db.grouped_linear, x, w, torch.tensor([2, 6, 1]), out_dtype=torch.float32)
    assert_near(graph.result(), by_expert(x, w, [2, 6, 6], [0] * 3))


@pytest.mark.parametrize(
    ("gpu", "x", "w", "names"),
    [
        ("b200", ("mxfp8", {}), "mxfp8", ["block_scaled", "dense"]),
        ("b200", ("nvfp4", {"batch_dims": 1}), "nvfp4", ["dense"]),
        ("b200", ("int8_row", {}), "int8_row", ["int8", "upcast_on_load", "dense"]),
        ("b200", ("uint8", {}), "int8_row", ["dense"]),
        ("b200", ("int8_row", {}), "uint8", ["dense"]),
        ("b200", (torch.int8, {}), torch.int8, ["int8"]),
        ("h100", ("fp8_group", {}), "fp8_block", ["dense"]),
    ],
)
def test_experts_take_no_zero_points_cublas_or_scales_tied_to_their_rows(gpu, x, w, names):
    kind, options = x
    graphs = graphs_of(
        db.grouped_linear,
        varied(kind, 4, 128, **options),
        varied(w, 1, 128, 128),
        torch.tensor([4]),
        gpu=gpu,
    )
    assert [graph.name for graph in graphs] == names
