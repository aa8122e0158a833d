"""activation(x gate^T) * (x up^T) becomes one gated_linear."""

import dataclasses

from torch import fx

from dtype_bridge.graphs.ops.gated import GATED_LINEAR
from dtype_bridge.graphs.ops.matmul import LINEAR
from dtype_bridge.models.fusion.calls import GraphCall, QuantizedNodes, computed_by, product_behind
from dtype_bridge.models.fusion.nodes import are_alike, is_clear_between, name_of, only_user


def _as_gated(gate: GraphCall, up: GraphCall) -> GraphCall | None:
    weights = gate.operands["w"], up.operands["w"]
    kinds = [w.spec if isinstance(w, QuantizedNodes) else None for w in weights]
    have_no_addends = len(gate.operands) == len(up.operands) == 2
    are_one_way = (gate.route, gate.strict) == (up.route, up.strict) and kinds[0] == kinds[1]
    shares_input = gate.operands["x"] == up.operands["x"]
    if not (have_no_addends and are_one_way and shares_input) or up.options.activation:
        return None
    operands = {"x": gate.operands["x"], "gate": weights[0], "up": weights[1]}
    return dataclasses.replace(gate, operator=GATED_LINEAR, operands=operands)


def rewrite(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if name_of(node) != "mul" or node.kwargs or len(set(node.all_input_nodes)) != 2:
            continue
        first, second = (product_behind(factor, LINEAR) for factor in node.args)
        if first is None or second is None or not are_alike(first.result, second.result):
            continue
        gated = _as_gated(first.call, second.call) or _as_gated(second.call, first.call)
        are_used_once = only_user(first.result) is node and only_user(second.result) is node
        if gated and are_used_once and is_clear_between(min(first.node, second.node), node):
            computed_by(gated, node)
