"""What a node calls, whether it writes, and what may be erased with it."""

import copy
import operator

import pytest
import torch
from torch import fx
from torch.nn import functional
from traced_graphs import (
    ROWS,
    called,
    steps_of,
    traced,
)

from dtype_bridge.models.fusion import nodes


def last_node(function, **options):
    return traced(function, ROWS, **options).graph.output_node().prev


@pytest.mark.parametrize(
    ("function", "name", "writes"),
    [
        (lambda x: x.neg(), "neg", False),
        (lambda x: x.neg_(), "neg_", True),
        (lambda x: x + x, "add", False),
        (lambda x: x.__getattr__("__neg__")(), "__neg__", False),
        (lambda x: x.__getattr__("__imul__")(2), "__imul__", True),
        (lambda x: called(operator.iadd, x, x, 1), "iadd", True),
        (lambda x: called(operator.setitem, x, x, 0, 1), "setitem", True),
        (lambda x: torch.neg(x, out=x), "neg", True),
        (lambda x: torch.neg(x, out=None), "neg", False),
        (lambda x: functional.relu(x, inplace=True), "relu", True),
        (lambda x: called(functional.relu, x, x, True), "relu", True),
        (lambda x: called(functional.dropout, x, x, 0.0, False, True), "dropout", True),
        (lambda x: called(functional.dropout, x, x, 0.0, True, False), "dropout", False),
        (lambda x: called(functional.relu, x, x), "relu", False),
        (lambda x: torch.sum(x, 0, True), "sum", False),
        (lambda x: x.sum(0, True), "sum", False),
        (lambda x: torch.ops.aten.neg.default(x), "neg", False),
        (
            lambda x: torch.ops.aten.max.dim_max(
                x[0], 0, max=x[0, 0].clone(), max_values=x[0, 0].long()
            ),
            "max",
            True,
        ),
        (lambda x: called(copy.copy, x, x), "", False),
    ],
)
def test_a_call_has_torchs_name_and_is_a_barrier_if_it_writes(function, name, writes):
    node = last_node(function)
    assert (nodes.name_of(node), nodes.is_in_place(node), nodes.is_barrier(node)) == (
        name,
        writes,
        writes,
    )


def test_modules_subgraphs_and_calls_with_no_value_are_barriers_and_checks_are_not():
    graph = fx.Graph()
    x = graph.placeholder("x")
    harmless = [x, graph.create_node("get_attr", "w"), graph.call_function(torch._check, (x,))]
    switch = graph.call_function(torch._C._set_grad_enabled, (False,))
    with_values = [
        graph.create_node("call_module", "child"),
        graph.call_function(torch.ops.higher_order.cond),
        graph.output(x),
    ]
    for node in with_values:
        node.meta["val"] = ROWS
    assert not any(map(nodes.is_barrier, harmless)) and all(
        map(nodes.is_barrier, [switch, *with_values])
    )
    assert nodes.name_of(x) == nodes.name_of(3) == ""


def test_only_what_lies_strictly_between_two_nodes_counts():
    x, first, middle, last, after, _ = traced(
        lambda x: x.neg_().abs().neg_().abs(), ROWS
    ).graph.nodes
    assert nodes.is_clear_between(first, last) and nodes.is_clear_between(last, after)
    assert not nodes.is_clear_between(x, middle) and not nodes.is_clear_between(first, after)


def test_an_argument_is_found_by_place_or_keyword():
    node = last_node(lambda x: x.sum(0, keepdim=True))
    found = [
        nodes.argument(node, *where, "default")
        for where in ((1, "dim"), (2, "keepdim"), (3, "dtype"))
    ]
    assert found == [0, True, "default"]


@pytest.mark.parametrize("other", [ROWS[:4], ROWS.T, ROWS.double(), ROWS.to("meta"), 3])
def test_tensors_are_alike_in_shape_dtype_and_device(other):
    assert nodes.are_alike(last_node(lambda x: -x), ROWS)
    assert not nodes.are_alike(ROWS, other) and not nodes.are_alike(other, ROWS)


@pytest.mark.parametrize(
    ("function", "is_plain_sum"),
    [
        (lambda x: x + x.neg(), True),
        (lambda x: x.add_(x.neg()), True),
        (lambda x: x * x, False),
        (lambda x: x + 1, False),
        (lambda x: x + x[0], False),
        (lambda x: x.add(x, alpha=2), False),
        (lambda x: x.add(other=x), False),
    ],
)
def test_addends_are_two_tensors_like_their_sum(function, is_plain_sum):
    node = last_node(function)
    assert nodes.addends_of(node) == (node.args if is_plain_sum else None)


@pytest.mark.parametrize(("exported", "key"), [(False, "example_value"), (True, "val")])
def test_a_new_node_has_its_example_where_its_tracer_puts_one(exported, key):
    before = last_node(lambda x: -x, exported=exported)
    node = nodes.add_node(before, torch.abs, before.args, ROWS)
    assert node.next is before and list(node.meta) == [key] and nodes.example(node) is ROWS


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: x.neg().abs().sin(), ""),
        (lambda x: (y := x.neg()) * y.abs() + y, ""),
        (lambda x: x.neg().abs_().sin(), "neg abs_"),
        (lambda x: functional.batch_norm(x, None, None, training=True).sin(), "batch_norm"),
        (lambda x: torch.ops.aten.rand_like.default(x).sin(), "rand_like"),
    ],
)
def test_a_replaced_node_takes_along_what_only_computed_its_inputs(function, left):
    node = last_node(function)
    x = next(iter(node.graph.nodes))
    nodes.replace(node, x)
    assert steps_of(node.graph) == left and node.graph.output_node().args == (x,)


def test_handing_over_leaves_the_writer_as_the_only_user():
    x, writer, reader, _ = traced(lambda x: (x.neg_(), x.abs()), ROWS).graph.nodes
    assert nodes.only_user(x) is None
    nodes.hand_over(x, writer)
    assert nodes.only_user(x) is writer and reader.args == (writer,)
    assert nodes.only_user(x.graph.output_node()) is None


def test_the_items_of_a_list_are_found_by_index():
    x, third, _, first, _ = traced(lambda x: (x[2], x * 1, x[0]), ROWS).graph.nodes
    assert nodes.results_of(x) == {2: third, 0: first}
