"""An activation goes into the product before it.

A product is a call of one of our linear, matmul or convolution operators.
"""

from torch import fx

from dtype_bridge.graphs.ops.conv import CONV, CONV_TRANSPOSE
from dtype_bridge.graphs.ops.matmul import LINEAR, MATMUL
from dtype_bridge.models.fusion.calls import computed_by, products_in
from dtype_bridge.models.fusion.nodes import (
    are_alike,
    hand_over,
    is_clear_between,
    is_in_place,
    name_of,
)


def _activation_of(node: fx.Node) -> str | None:
    """Returns our name for the node's activation, or None if no operator has it."""
    name = name_of(node).removesuffix("_")
    if name == "gelu":
        return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"
    return name if name in ("relu", "silu") else None


def rewrite(graph: fx.Graph) -> None:
    """Moves each activation into the product whose result only it reads."""
    # `node` makes the call, and `result` takes the one output from the list that it returns.
    for node, call, result in products_in(graph, LINEAR, MATMUL, CONV, CONV_TRANSPOSE):
        first_user = min(result.users)  # Nodes compare by their order in the graph.
        activation = _activation_of(first_user)
        if activation is None:
            continue
        if not call.ends_at_its_bias:  # It has an activation or a residual already.
            continue
        if not are_alike(first_user, result):  # The activation changes the shape, dtype or device.
            continue
        # After `relu_(y)`, later readers of y see the activated values, so they need no other y.
        overwrites_result = is_in_place(first_user) and "out" not in first_user.kwargs
        has_no_other_reader = len(result.users) == 1 or overwrites_result
        # The product moves down to the activation, so no write or mode switch may lie between.
        if has_no_other_reader and is_clear_between(node, first_user):
            # Later readers are pointed at the activation, which the new call then replaces.
            hand_over(result, first_user)
            computed_by(call.with_options(activation=activation), first_user)
