"""A graph's ports and nodes as they are recorded, resized and printed."""

import pytest
import torch
from cases import BF16, meta

from dtype_bridge.graphs.routes.cudnn.description import (
    Description,
    EnumMember,
    GraphOutput,
    Port,
    dense_port,
    dense_strides,
)
from dtype_bridge.graphs.routes.cudnn.staging import staged_at
from dtype_bridge.graphs.runtime.route import Fusion, Upcast


@pytest.fixture
def graph():
    return Description("test", Upcast.NONE, "")


def source(*shape, dtype=BF16):
    return staged_at(0, meta(dtype, *shape))


@pytest.mark.parametrize(
    ("shape", "order", "strides"),
    [
        ((3, 5, 7), None, (35, 7, 1)),
        ((1, 5, 1), None, (5, 1, 1)),
        ((2, 3, 5, 7), (0, 2, 3, 1), (105, 1, 21, 3)),
        ((), None, ()),
    ],
)
def test_dense_strides_follow_the_order_of_the_axes(shape, order, strides):
    assert dense_strides(shape, order) == strides


@pytest.mark.parametrize(
    ("swizzled", "rows", "height"),
    [(False, 5, 5), (True, 5, 128), (True, 128, 128), (True, 129, 256), (True, 257, 384)],
)
def test_a_port_takes_other_rows_and_swizzled_scales_fill_their_tiles(swizzled, rows, height):
    port = Port("x", "int8", (1, 9, 7), (108, 12, 1), swizzled, has_rows=True)
    assert port.resized_to_rows(rows) == port._replace(
        shape=(1, height, 7), strides=(height * 12, 12, 1)
    )


def test_a_port_is_plain_and_keeps_its_size_unless_it_says_otherwise():
    assert dense_port("w", "int8", [1, 9, 7]).resized_to_rows(5) == (
        "w",
        "int8",
        (1, 9, 7),
        (63, 7, 1),
        False,
        False,
    )
    assert not Port("w", "int8").swizzled


def test_an_output_is_allocated_in_its_format_or_with_zeros():
    output = GraphOutput(Port("out", ""), "%0", (2, 3, 5, 7), BF16, torch.channels_last)
    y = output.allocate(torch.device("meta"))
    assert (y.shape, y.dtype, y.stride(), y.is_meta) == ((2, 3, 5, 7), BF16, (105, 1, 21, 3), True)
    zeros = output._replace(is_zeroed=True).allocate(torch.device("cpu"))
    assert zeros.is_contiguous() and torch.equal(zeros, torch.zeros(2, 3, 5, 7, dtype=BF16))


def test_an_input_is_declared_once(graph):
    names = [graph.dense_input(name, source(6), (2, 3)) for name in ("m", "z", "a", "m")]
    assert names == ["m", "z", "a", "m"]
    assert graph.ports == [Port(name, "bfloat16", (2, 3), (3, 1)) for name in "mza"]


def test_a_misaligned_input_is_copied(graph):
    graph.dense_input("x", source(7).then(lambda t: t[1:]), (6,))
    assert graph.inputs[0].source.is_copied


def test_a_scalar_is_one_unless_it_has_a_source(graph):
    graph.scalar("one", None, rank=3)
    graph.scalar("given", source(dtype=torch.float32), rank=2)
    assert [port.shape for port in graph.ports] == [(1, 1, 1), (1, 1)]
    assert [each.source.buffer([torch.tensor(7.0)]) for each in graph.inputs] == [1, 7]


def test_shared_values_follow_the_operands(graph):
    copy = source(3).then(torch.clone)
    first, second = graph.share(copy, 3), graph.share(source(5), 3)
    assert (first.value("abcde"), second.value("abcde")) == ("d", "e")
    assert (first.is_copied, second.is_copied) == (True, False) and graph.shared[0] is copy


@pytest.mark.parametrize(
    ("multiplies", "compute", "dtype"),
    [
        ("", "", "float32"),
        ("int8", "", "float32"),
        ("float64", "", "float64"),
        ("int8", "int32", "int32"),
    ],
)
def test_a_node_computes_in_float32_unless_its_product_is_float64(
    graph, multiplies, compute, dtype
):
    graph.multiplies = multiplies
    assert graph.node("add", "a", "b", compute=compute) == "%0"
    assert graph.nodes == [("add", ("a", "b"), {}, dtype, {}, (Port("%0", dtype),))]


def test_results_take_the_layout_that_the_graph_has_set(graph):
    graph.result_layout = dense_port("out", "int8", (3, 5))
    graph.node("relu", "a")
    assert graph.nodes[0].results == (Port("%0", "float32", (3, 5), (5, 1)),)


def test_only_an_equal_node_is_shared(graph):
    assert [graph.node("relu", name) for name in "mzazm"] == ["%0", "%1", "%2", "%1", "%0"]
    assert graph.operations == ["relu"] * 3


def test_a_call_names_each_of_its_results(graph):
    graph.node("relu", "a")
    names = graph.call("sdpa", ["q"], [Port("", "int8")] * 3, {"sink": "s"}, scale=2)
    assert names == ["%1", "%1.1", "%1.2"]
    assert graph.nodes[1][:5] == ("sdpa", ("q",), {"sink": "s"}, "float32", {"scale": 2})


@pytest.fixture
def product(graph):
    graph.input(dense_port("x", "int8", (1, 8, 5))._replace(has_rows=True), source(8, 5))
    graph.input(dense_port("w", "int8", (1, 5, 3), swizzled=True), source(5, 3).then(torch.clone))
    value = graph.node("matmul", "x", "w", mode=EnumMember("modes", "FAST"))
    port = dense_port("out", "float32", (1, 8, 3))._replace(has_rows=True)
    graph.outputs.append(GraphOutput(port, value, (2, 4, 3), torch.float32))
    return graph


def test_other_rows_resize_the_input_and_the_output_of_a_copy(product):
    resized = product.resized_to_rows(7)
    assert [port.shape for port in resized.ports] == [(1, 7, 5), (1, 5, 3), (1, 7, 3)]
    assert resized.outputs[0].shape == (7, 3) and product.ports[0].shape == (1, 8, 5)


def test_the_key_changes_only_with_what_cudnn_is_told(product):
    key = product.key
    product.name, product.reason = "other", "Another reason."
    assert product.resized_to_rows(8).key == key != product.resized_to_rows(7).key
    product.node("relu", "%0")
    assert product.key != key and not product.cublas_only


def test_a_graph_prints_a_line_for_each_input_node_and_output(product):
    lines = [
        "x: int8[1, 8, 5], strides [40, 5, 1]",
        "w: int8[1, 5, 3], strides [15, 3, 1], in 128x4 tiles, prepared first",
        "%0 = matmul(x, w, mode=FAST) -> float32",
        "out: float32[1, 8, 3], strides [24, 3, 1] <- %0",
    ]
    assert str(product).splitlines() == lines
    product.fusion = Fusion.PRODUCTS
    assert str(product).splitlines() == [*lines, "then finished by torch"]
