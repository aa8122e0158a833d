"""A sum with a linear layer's result goes into that layer."""

from torch import fx

from dtype_bridge.graphs.ops.matmul import LINEAR, MATMUL
from dtype_bridge.models.fusion.calls import computed_by, products_in
from dtype_bridge.models.fusion.nodes import (
    addends_of,
    example,
    is_clear_between,
    is_in_place,
    only_user,
)


def _residual_in(sum_node: fx.Node, result: fx.Node) -> fx.Node | None:
    """Returns what the node adds to a product's result, or None if the product cannot add it."""
    addends = addends_of(sum_node)
    if addends is None:
        return None
    first, second = addends
    residual = second if first is result else first
    # A sum in place writes to its first addend.
    writes_to_residual = is_in_place(sum_node) and first is not result
    # A sum takes its strides from its addends, and a product's result is contiguous.
    is_dense = example(sum_node).is_contiguous()
    can_be_added = residual is not result and is_dense and not writes_to_residual
    return residual if can_be_added else None


def rewrite(graph: fx.Graph) -> None:
    """Moves each sum into the linear or matmul call whose result only it reads.

    The other addend becomes that call's `residual`, and the call takes the sum's place.
    """
    # `node` makes the call, and `result` takes the one output from the list that it returns.
    for node, call, result in products_in(graph, LINEAR, MATMUL):
        sum_node = only_user(result)
        if sum_node is None or "residual" in call.operands:
            continue
        residual = _residual_in(sum_node, result)
        # The call moves down to the sum, so no write or mode switch may lie between them.
        if residual is not None and is_clear_between(node, sum_node):
            computed_by(call.with_operands(residual=residual), sum_node)
