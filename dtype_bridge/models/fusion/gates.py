"""activation(x gate^T) * (x up^T) becomes one gated_linear.

A call's route names the implementation that its caller asked for. A product is a call of our linear
operator: its `node` returns a list, and its `result` takes the one output from it.
"""

import dataclasses

from torch import fx

from dtype_bridge.graphs.ops.gated import GATED_LINEAR
from dtype_bridge.graphs.ops.matmul import LINEAR
from dtype_bridge.models.fusion.calls import (
    GraphCall,
    OperandNodes,
    ProductCall,
    QuantizedNodes,
    computed_by,
    product_behind,
)
from dtype_bridge.models.fusion.nodes import are_alike, is_clear_between, name_of, only_user
from dtype_bridge.tensors.spec import QuantizedSpec


def _spec_of(w: OperandNodes) -> QuantizedSpec | None:
    """Returns a weight's scheme and layout, or None if it is unquantized."""
    return w.spec if isinstance(w, QuantizedNodes) else None


def _as_gated(gate: GraphCall, up: GraphCall) -> GraphCall | None:
    """Returns the gated_linear that multiplies these two linear calls' results, or None.

    They need the same input, route and weight format, and no bias. Only `gate` may be activated.
    """
    x = gate.operands["x"]
    gate_weight = gate.operands["w"]
    up_weight = up.operands["w"]
    have_no_addends = len(gate.operands) == len(up.operands) == 2  # Only x and w.
    have_one_route = (gate.route, gate.strict) == (up.route, up.strict)
    have_one_format = _spec_of(gate_weight) == _spec_of(up_weight)
    if not (have_no_addends and have_one_route and have_one_format):
        return None
    if up.operands["x"] != x:
        return None
    if up.options.activation:  # The fused call keeps the options of `gate`, and activates only it.
        return None
    operands = {"x": x, "gate": gate_weight, "up": up_weight}
    return dataclasses.replace(gate, operator=GATED_LINEAR, operands=operands)


def _linear_factors(node: fx.Node) -> tuple[ProductCall, ProductCall] | None:
    """Returns the two linear calls whose results the node multiplies, or None for any other node.

    The results must have one shape and dtype.
    """
    is_plain_mul = name_of(node) == "mul" and not node.kwargs
    has_two_distinct_inputs = len(set(node.all_input_nodes)) == 2
    if not (is_plain_mul and has_two_distinct_inputs):
        return None
    first_factor, second_factor = node.args
    first = product_behind(first_factor, LINEAR)
    second = product_behind(second_factor, LINEAR)
    if first is None or second is None:  # A factor is not the result of a linear call.
        return None
    if not are_alike(first.result, second.result):
        return None
    return first, second


def rewrite(graph: fx.Graph) -> None:
    """Joins two linear layers on one input whose results are only multiplied together."""
    for node in list(graph.nodes):
        factors = _linear_factors(node)
        if factors is None:
            continue
        first, second = factors
        # Either factor may be the gate.
        gated = _as_gated(first.call, second.call) or _as_gated(second.call, first.call)
        are_used_once = only_user(first.result) is node and only_user(second.result) is node
        if gated is None or not are_used_once:
            continue
        # Both products move down to the mul, which the new call replaces. So no write or mode
        # switch may lie between.
        earlier_product = min(first.node, second.node)  # Nodes compare by their order in the graph.
        if is_clear_between(earlier_product, node):
            computed_by(gated, node)
