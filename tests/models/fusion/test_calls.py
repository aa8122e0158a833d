"""A call of one of our operators is read from a graph, and written back to it unchanged."""

import dataclasses

import pytest
from traced_graphs import (
    ROWS,
    W,
    our_calls,
    product,
    results,
    steps_of,
    traced,
)

import dtype_bridge as db
from dtype_bridge.graphs.ops.matmul import LINEAR
from dtype_bridge.models.fusion import calls
from dtype_bridge.tensors.schemes import PRESETS


def nodes_of(function, x=ROWS):
    """Returns the graph's last call of an operator, and the node that takes its result."""
    *_, node, item, _ = traced(function, x).graph.nodes
    return node, item


@pytest.mark.parametrize(("has_proxy", "inference"), [(False, False), (True, False), (False, True)])
def test_a_call_is_read_by_name_and_written_back_as_it_was(has_proxy, inference):
    w = db.quantize(W[:7].clone().requires_grad_(has_proxy), "nvfp4")
    node, _ = nodes_of(
        lambda x: product(
            x, w, None, ROWS[:, :7], activation="relu", route="torch", inference=inference
        )
    )
    call = calls.read_call(node)
    assert (call.operator, call.route, call.strict, call.is_inference) == (
        LINEAR,
        "torch",
        False,
        inference,
    )
    assert list(call.operands) == ["x", "w", "residual"] and call.options.activation == "relu"
    spec, sizes, leaves, proxy = call.operands["w"]
    assert (spec.scheme, spec.shape, sizes, len(leaves)) == (PRESETS["nvfp4"], (0, 0), (7, 32), 3)
    assert (proxy is not None) == has_proxy
    twin = calls.add_call(node, call)
    assert (twin.target, twin.args, twin.next) == (node.target, node.args, node)


def test_a_node_with_keywords_symbolic_constants_or_another_target_is_no_call():
    node, item = nodes_of(lambda x: product(x))
    assert calls.read_call(item) is None
    node.kwargs = {"amax": False}
    assert calls.read_call(node) is None
    node.kwargs = {}
    node.update_arg(1, [node.args[0][0], *node.args[1][1:]])
    assert calls.read_call(node) is None


def test_a_call_knows_what_is_done_after_its_bias():
    call = calls.read_call(nodes_of(lambda x: product(x))[0])
    changed = [
        call.with_operands(bias="node"),
        call.with_operands(residual="node"),
        call.with_options(activation="relu"),
        call.with_operands(out_scale="node"),
        call.with_options(out_dtype=12),
        call.with_options(out_scheme=PRESETS["fp8"]),
        call.with_options(amax=True),
    ]
    assert [each.has_plain_result for each in changed] == [True] * 3 + [False] * 4
    assert [each.ends_at_its_bias for each in changed] == [True] + [False] * 6
    made = calls.GraphCall(LINEAR, call.operands, call.options)
    assert made == call
    with pytest.raises(dataclasses.FrozenInstanceError):
        made.strict = True


def test_a_product_is_found_only_behind_its_one_plain_result():
    def function(x):
        twice = results(x)
        product(x)  # Nothing uses this one.
        return (
            x[0],
            twice[0],
            twice[0],
            product(x, out_scheme="mxfp8"),
            product(x, function=db.matmul),
            product(x, activation="silu").neg(),
        )

    graph = traced(function, ROWS).graph
    (found,) = calls.products_in(graph, LINEAR)
    assert found.call.options.activation == "silu" and found.result.args == (found.node, 0)
    assert calls.product_behind(3, LINEAR) is None


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_pattern_is_replaced_by_a_call_with_autograd_if_its_result_needs_it(needs_gradient):
    graph = traced(lambda x: product(x, inference=True).relu(), ROWS).graph
    *_, node, _, relu, output = graph.nodes
    relu.meta["example_value"].requires_grad_(needs_gradient)
    calls.computed_by(calls.read_call(node).with_options(activation="relu"), relu)
    assert steps_of(graph) == "linear+relu" and our_calls(graph)[0].is_inference != needs_gradient
    assert output.args[0].args[1] == 0 and output.args[0].meta["example_value"].shape == (5, 32)
