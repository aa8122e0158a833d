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


def rewrite(graph: fx.Graph) -> None:
    """Moves each sum into the linear or matmul call whose result only it reads.

    The other addend becomes that call's `residual`, and the call takes the sum's place.
    """
    for node, call, result in products_in(graph, LINEAR, MATMUL):
        total = only_user(result)
        addends = addends_of(total)
        if total is None or addends is None or "residual" in call.operands:
            continue
        first, second = addends
        residual = second if first is result else first
        # A sum in place writes to its first addend.
        writes_to_residual = is_in_place(total) and first is not result
        # A sum takes its strides from its addends, and a product's result is contiguous.
        is_dense = example(total).is_contiguous()
        can_be_added = residual is not result and is_dense and not writes_to_residual
        if can_be_added and is_clear_between(node, total):
            computed_by(call.with_operands(residual=residual), total)
